import pytest


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, on loopback."""
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(**options, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2)
    with cluster.as_current():
        yield cluster
