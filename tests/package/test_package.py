"""What is declared, what is shipped and what an import loads."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

import ppl_hmm as ph

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_every_import_is_declared_and_every_dependency_is_used():
    imported = set()
    for source in (ROOT / "ppl_hmm").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    providers = {"pyro": "pyro-ppl", "distributed": "dask", "sklearn": "scikit-learn"}
    needed = {providers.get(name, name) for name in imported - sys.stdlib_module_names - {"ppl_hmm"}}
    required, optional = (
        {Requirement(line).name for line in lines}
        for lines in (PROJECT["dependencies"], EXTRAS["dask"] + EXTRAS["gpu"] + EXTRAS["sklearn"])
    )
    assert needed - optional == required - {"h5netcdf"}


def test_each_lower_bound_is_the_oldest_version_tested():
    oldest, newest = (
        dict(re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / name).read_text(), re.MULTILINE))
        for name in ("constraints-oldest.txt", "constraints.txt")
    )
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert [bound.version for bound in wanted.specifier if bound.operator == ">="] == [oldest[wanted.name]]
        assert newest[wanted.name] in wanted.specifier


def test_the_wheel_holds_the_package_and_nothing_else(tmp_path):
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("ppl_hmm", "models", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.nbc"))
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(tmp_path / "dist" / f"ppl_hmm-{ph.__version__}-py3-none-any.whl") as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {source.relative_to(ROOT).as_posix() for source in (ROOT / "ppl_hmm").rglob("*.py")}
    assert shipped == sources | {"ppl_hmm/py.typed"}


def test_importing_prints_nothing_and_leaves_the_slow_libraries_for_their_first_use():
    slow = {"arviz", "dask", "distributed", "formulaic", "matplotlib", "networkx", "nutpie", "triton", "xarray"}
    slow |= {"scipy.optimize", "scipy.spatial", "scipy.stats"}
    script = f"import sys, pyro; slow = {slow} - set(sys.modules); import ppl_hmm; print(slow & set(sys.modules))"
    found = subprocess.run(
        [sys.executable, "-Wdefault:::ppl_hmm", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (found.stdout, found.stderr) == ("set()\n", "")
