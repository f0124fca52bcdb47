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
