"""Without a GPU the kernels run under Triton's interpreter, which must be chosen before Triton is imported."""

import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


def pytest_itemcollected(item):
    # The interpreter computes in NumPy, which warns of the log(0) that stands for a forbidden move.
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"))


@pytest.fixture(params=["whole", "chunked"])
def schedule(request, monkeypatch):
    """Run a test once with whole sequences and once in parallel over time, whatever its size."""
    from ppl_hmm.kernels.cuda import lanes

    monkeypatch.setattr(lanes, "SHORTEST_SPLIT", 1 if request.param == "chunked" else float("inf"))
    monkeypatch.setattr(lanes, "BUSY_THREADS", float("inf"))
    monkeypatch.setattr(lanes, "_plan", lanes._plan.__wrapped__)
