"""We share the process with other libraries, threads and forks, and a disk cache with other machines."""

import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numba
import pytest

from ppl_hmm.kernels import jit
from ppl_hmm.process import ignoring

ROOT = Path(__file__).parents[2]


def test_in_a_process_of_its_own():
    done = subprocess.run(
        [sys.executable, "-m", "tests.package.neighbours"], cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert len(done.stdout.split()) == 6


def test_a_warning_is_ignored_only_on_its_own_thread_and_only_meanwhile():
    with pytest.warns(UserWarning) as heard:
        before = list(warnings.filters)
        with ignoring(UserWarning, "noise"):
            warnings.warn("noise here", stacklevel=1)
            warnings.warn("news", stacklevel=1)
            (other := threading.Thread(target=warnings.warn, args=("noise elsewhere",))).start()
            other.join()
        warnings.warn("noise later", stacklevel=1)
        assert warnings.filters == before
    assert [str(each.message) for each in heard] == ["news", "noise elsewhere", "noise later"]


@pytest.mark.parametrize("word", ["catch_warnings(", "import tqdm", "numba.core", "numba.np", "_nrt", "cache=True"])
def test_what_reaches_beyond_the_package_is_kept_in_one_place(word):
    users = {path.name for path in (ROOT / "ppl_hmm").rglob("*.py") if word in path.read_text()}
    assert users <= {"process.py", "progress.py", "internals.py", "jit.py"}


def test_each_vector_width_has_a_cache_of_its_own(monkeypatch):
    names = set()
    for width in (8, 32):
        monkeypatch.setattr(jit, "WIDEST", width)
        names.add(jit.kernel(lambda: 0).py_func.__qualname__)
    assert len(names) == 2


def test_nothing_needs_a_folder_to_write_in(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    monkeypatch.setattr(jit, "_CACHE", jit._can_cache())
    assert jit.c_function("float64(float64)", lambda x: 2 * x).ctypes(1.5) == jit.kernel(lambda: 3.0)()
