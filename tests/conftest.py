import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No deadline, as the first example pays for compiling. The same examples on every run, so that a failure repeats.
settings.register_profile(
    "seeded", deadline=None, derandomize=True, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# What `pytest -m quick` runs: something of every layer, in about a minute once the kernels are cached.
QUICK = (
    "chain/test_isolation.py",
    "data/test_times.py",
    "engine/test_kit.py::test_every_verb_agrees_with_enumeration",
    "engine/test_spellings.py",
    "graphs/test_chains.py",
    "inference/test_blocks.py::test_em",
    "kernels/test_kernel_routes.py::test_a_sparse",
    "model/test_models.py",
    "package/test_docs.py::test_links",
    "package/test_docs.py::test_the_reference",
    "plots/test_diagrams.py",
    "storage/test_names.py::test_streams",
    "tape/test_refusals.py",
    "verbs/test_worked_examples.py::test_weather",
)


@pytest.fixture(scope="session")
def published():
    """The folder of data sets with published results, which are not ours to distribute."""
    if not (folder := os.environ.get("PPL_HMM_DATA")):
        pytest.skip("PPL_HMM_DATA does not name a folder of published data sets")
    return Path(folder)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts its background jobs deaf to it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: something of every layer, in about a minute")


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(QUICK):
        item.add_marker(pytest.mark.quick)
