"""The one place that asks whether a model is an HMM or a program."""

from typing import Any

from ppl_hmm.chain.capture import Program
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.engine.params import Draws, read_params
from ppl_hmm.model.hmm import HMM

Model = HMM | Program


def kind_of(model: Any, chain: str | None = None) -> Any:
    """The class of `BoundModel` that takes it."""
    if isinstance(model, HMM):
        if chain not in (None, "z"):
            raise ValueError(f"chain: an HMM has only the chain 'z', got {chain!r}.")
        return BoundHMM
    if not callable(model):
        hint = " For a fit, pass fit.model, or the model with params=fit." if hasattr(model, "params") else ""
        raise TypeError(f"model: expected an HMM or a Pyro program, got {type(model).__name__}.{hint}")
    return BoundProgram


def bind(model: Model, data: Data, params: Any, chain: str | None = None, *, any_chain: bool = False) -> BoundModel:
    return kind_of(model, chain).of(model, data, read_params(params), chain, any_chain)


def bind_one(
    verb: str, model: Model, data: Data, params: Any, chain: str | None, *, as_logs: bool = False
) -> BoundChain:
    """For a verb whose answer has no average over a posterior."""
    if isinstance(values := read_params(params), Draws):
        raise ValueError(
            f"{verb} needs one set of parameters, and has no average over a posterior. Pass a Fit or a dict of values; "
            "or carry the uncertainty through with ph.viterbi, ph.smooth or ph.sample_paths."
        )
    return bind(model, data, values, chain).chain(0, as_logs)
