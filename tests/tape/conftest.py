import pyro
import pytest
import torch


@pytest.fixture(autouse=True)
def double_precision_without_validation():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with pyro.validation_enabled(False):
        yield
    torch.set_default_dtype(previous)
