"""A model, its data and its parameters, bound into the chains that the kernels run."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ppl_hmm.chain.capture import Program, Run
from ppl_hmm.chain.declaration import check_leading, matrix_of_each_step, moves_of
from ppl_hmm.chain.observed import from_steps
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.kernels.learning import chain_at
from ppl_hmm.kernels.moves import Moves
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.part import Tensors
from ppl_hmm.model.point import Point
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.tables import ages_for
from ppl_hmm.model.values import read_parameter
from ppl_hmm.queries.bound import Bound, Packed
from ppl_hmm.queries.declared import bind_declared
from ppl_hmm.queries.params import Draws, count_of, first_of, foreign, read_params
from ppl_hmm.queries.remembered import fixed_again
from ppl_hmm.queries.structured import Setting

Model = HMM | Program


def check_model(model: Any, chain: str | None = None) -> None:
    if chain not in (None, "z") and isinstance(model, HMM):
        raise ValueError(f"chain: an HMM has only the chain 'z', got {chain!r}.")
    if not callable(model):
        hint = " For a fit, pass fit.model, or the model with params=fit." if hasattr(model, "params") else ""
        raise TypeError(f"model: expected an HMM or a Pyro program, got {type(model).__name__}.{hint}")


def binder_for(
    model: Model, data: Data, params: Params | Draws, chain: str | None, any_chain: bool = False
) -> "Binder":
    """It reads the data once. Then `bound(number)` is the chain at each of its `count` draws, or at the one setting."""
    check_model(model, chain)
    if not isinstance(model, HMM):
        return ProgramBinder(model, data, params, chain, any_chain)
    if isinstance(params, Draws):
        params.check_is_of(model)
    steps = read(data, model.emission.event_dim)
    model, params = simplest(model, params, steps)
    return (
        StructuredBinder(model, steps, params)
        if isinstance(model, StructuredHMM)
        else PlainBinder(model, steps, params)
    )


def simplest(model: HMM, params: Params | Draws, steps: Steps | None) -> tuple[HMM, Params | Draws]:
    """At one setting, some structure is no more than values, which the kernels read with no table of scores."""
    if params and isinstance(params, Params) and (known := fixed_again(model, params)):
        model, params = known, Params()
    if isinstance(model, StructuredHMM) and model.only_ties_values and not isinstance(params, Draws):
        fixed = model.fixed_at(params, steps) if params or not model.emission.shapes(1) else model
        if fixed.plain is not None:
            return fixed.plain, Params()
    return model, params


def bind_each(
    model: Model, data: Data, params: Params | Draws, chain: str | None, *, any_chain: bool = False
) -> Iterator[Bound]:
    """The chain at each draw, worked out on its own. For many draws, `batches_of` is quicker."""
    binder = binder_for(model, data, params, chain, any_chain)
    return map(binder.bound, range(binder.count))


def bind(verb: str, model: Model, data: Data, params: Any, chain: str | None, *, as_logs: bool = False) -> Bound:
    """For a verb whose answer has no average over a posterior."""
    if isinstance(values := read_params(params), Draws):
        raise ValueError(
            f"{verb} needs one set of parameters, and has no average over a posterior. Pass a Fit or a dict of values; "
            "or carry the uncertainty through with ph.smooth or ph.sample_paths."
        )
    return binder_for(model, data, values, chain).bound(0, as_logs)


class PlainBinder:
    def __init__(self, model: HMM, steps: Steps, params: Params | Draws) -> None:
        self.model, self.steps = model.fixed_at(first_of(params), steps), steps
        self.thetas = _thetas_of(self.model, params) if isinstance(params, Draws) else self.model.theta[None]
        self.evidence, self.count = self.model.evidence(steps), len(self.thetas)

    def bound(self, number: int, as_logs: bool = False) -> Bound:
        model, theta = self.model, self.thetas[number]
        chain = chain_at(self.evidence, theta, as_logs)
        if model.moves_by_step:
            chain = chain._replace(moves=moves_at(model, self.steps, theta, as_logs))
        return Bound(chain, self.steps, model.states, origin=Packed(model, self.evidence, theta))


def _thetas_of(model: HMM, draws: Draws) -> np.ndarray:
    """Each draw, checked and packed. The model supplies what the posterior lacks."""
    values = {name: np.broadcast_to(v, (draws.count, *v.shape)) for name, v in model.unpack(model.theta).items()}
    values |= {name: _checked(model, name, drawn) for name, drawn in model.emission.in_own_terms(draws.values).items()}
    return np.ascontiguousarray(model.pack(values))


def _checked(model: HMM, name: str, drawn: np.ndarray) -> np.ndarray:
    """A parameter's draws, in its full shape: one value may stand for all the states."""
    if not np.isfinite(drawn).all():
        raise ValueError(f"{name}: the posterior holds NaN or infinite draws. Drop them, or sample it again.")
    checked, shape = read_parameter(name, model.parameters[name].support, drawn)[0], model.shapes[name]
    return np.broadcast_to(checked[(slice(None), *[None] * (len(shape) + 1 - checked.ndim))], (len(checked), *shape))


def moves_at(model: HMM, steps: Steps, theta: np.ndarray, as_logs: bool) -> Moves:
    """pi from `theta`, and the model's fixed A, which may change by step."""
    leading, observed = model.A.shape[:-2], from_steps(None, steps, model.states)
    check_leading("A", leading, observed, steps.several)
    which = matrix_of_each_step(leading, observed)
    return moves_of(theta[None, :, 0], model.A.reshape(-1, *model.shapes["A"]), which, as_logs)


class StructuredBinder:
    ages: int | None = None  # how far stays are followed, if that is settled for all the draws

    def __init__(self, model: StructuredHMM, steps: Steps, params: Params | Draws) -> None:
        first = first_of(params)
        model, self.layout = model.with_coords(first.coords).laid_out(steps)
        self.model, self.count = model.fixed_at(dict(first)), count_of(params)
        self.point = self.model.point
        self.drawn = {
            name: _checked(self.model, name, values)
            for name, values in (params.values.items() if isinstance(params, Draws) else ())
            if name in self.point.values
        }

    @property
    def known(self) -> Tensors:
        return self.point.sites

    def sites(self, numbers: int | np.ndarray) -> Tensors:
        """At one draw, or with a row for each of several."""
        drawn = {name: torch.tensor(values[numbers]) for name, values in self.drawn.items()}
        return self.known | drawn

    def setting(self, number: int) -> Setting:
        drawn = {name: values[number, ...] for name, values in self.drawn.items()}
        point = Point(self.model, self.point.values | drawn) if drawn else self.point
        return Setting(point, self.layout, self.ages or ages_for(point, self.layout))

    def bound(self, number: int, as_logs: bool = False) -> Bound:
        at = self.setting(number)
        return Bound(at.chain(as_logs), self.layout.steps, self.model.states, origin=at, owners=at.owners)


class ProgramBinder:
    def __init__(
        self, program: Program, data: Data, params: Params | Draws, chain: str | None, any_chain: bool
    ) -> None:
        self.drawn = params.values if isinstance(params, Draws) else {}
        self.program = WithChain(program, first_of(params), any_chain and chain is None)
        self.data, self.params, self.count = data, params, count_of(params)
        self.chain, self._any_chain = chain, any_chain

    def chosen(self, run: Run) -> str:
        return next(iter(run.chains)) if self._any_chain and self.chain is None else run.chosen(self.chain)

    def run(self, number: int) -> Run:
        params = self.params
        values, sampled = (params.one(number), params.sampled) if isinstance(params, Draws) else (params, set())
        run = Run(values).of(self.program, self.data)
        for stray in sorted(sampled - run.values.keys()):
            raise foreign(f"it learned {stray!r}, which this program lacks")
        for stray in () if values.coords else values.keys() - run.values.keys():
            raise ValueError(
                f"params: the program has the unknowns {list(run.values)}, but not {stray!r}. "
                "Known states go in Sequences(labels=...)."
            )
        return run

    @cached_property
    def _first(self) -> Run:
        return self.run(0)

    def bound(self, number: int, as_logs: bool = False) -> Bound:
        name = self.chosen(run := self.run(number) if number else self._first)
        bound = bind_declared(run, name, as_logs)
        others = [other for other in run.chains if other != name]
        if self.chain is None and (others or run.other_evidence):
            bound.rest = lambda: (
                run.other_evidence + sum(bind_declared(run, other, False).log_likelihoods().sum() for other in others)
            )
        return bound


Binder = PlainBinder | StructuredBinder | ProgramBinder
