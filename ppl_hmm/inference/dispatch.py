"""The `Problem` of a model and its data."""

from typing import Any

from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import kind_of
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.params import Draws, read_params
from ppl_hmm.inference.bag_problem import NEEDS_SUMS, BagProblem
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.program_problem import ProgramProblem
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use


def read_init(init: Any) -> Params | None:
    if isinstance(given := read_params(init), Draws):
        raise TypeError("init: expected a dict of values or a Fit, got a posterior.")
    return None if init is None else given


def sorts_states(model: Any, init: Params | None) -> bool:
    """They stay in the order of `init`, unless the model names one."""
    return init is None or getattr(model, "order_by", None) is not None


def problem_for(model: Any, data: Data, use: Use, init: Params | None = None, executor: Any = None) -> Problem:
    """An HMM takes its symbols and codings from `init`, where that has them."""
    if kind_of(model) is not BoundHMM:
        if is_bag(data):
            raise ValueError(NEEDS_SUMS)
        return ProgramProblem(model, data, use)
    model = model.with_coords(init.coords) if init else model
    if is_bag(data):
        return BagProblem(model, data, use, executor)
    model, layout = model.laid_out(model.read(data))
    return HMMProblem(model, layout, use)
