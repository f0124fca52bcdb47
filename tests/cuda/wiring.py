"""Sending the public interface down its GPU route, with the interpreter standing in where there is no GPU."""

from contextlib import contextmanager

import pytest
import torch

from ppl_hmm.chain import declaration
from ppl_hmm.chain import on_gpu as chain_on_gpu
from ppl_hmm.engine.gpu import Gpu
from ppl_hmm.kernels.cuda import queries
from ppl_hmm.verbs import exact
from tests.cuda.reference import DEVICE

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a real GPU")


@contextmanager
def on_gpu():
    """Fails unless the Triton kernels are called inside."""
    calls, prepare = [], queries.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queries, "prepare", lambda *arguments: calls.append(None) or prepare(*arguments))
        if DEVICE == "cpu":
            patch.setattr(exact, "gpu_named", lambda device: device and Gpu(torch.device("cpu")))
            for module in chain_on_gpu, declaration:
                patch.setattr(module, "gpu_of", lambda held: torch.device("cpu"))
        yield DEVICE
    assert calls


def error_of(call, *arguments, **options):
    with pytest.raises(ValueError) as caught:
        call(*arguments, **options)
    return caught.type, str(caught.value)
