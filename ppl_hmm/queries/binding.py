"""A model, its data and its parameters, bound into the chains that the kernels run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from tqdm.auto import tqdm

from ppl_hmm.chain.capture import Program, Run
from ppl_hmm.chain.declaration import Declaration, as_numpy, check_leading, matrix_of_each_step, moves_of
from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.summed import chain_of
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.kernels.forward import forward, log_messages
from ppl_hmm.kernels.learning import Evidence, chain_at
from ppl_hmm.kernels.moves import Moves
from ppl_hmm.kernels.plan import Plan, rows_for
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.normal import MultivariateNormal, Normal
from ppl_hmm.model.poisson import Poisson
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.values import read_parameter
from ppl_hmm.queries.checks import check_size
from ppl_hmm.queries.params import Draws, foreign, read_params
from ppl_hmm.queries.structured import Setting, each_setting

Model = HMM | Program


class Packed(NamedTuple):
    """An HMM whose parameters the kernels read themselves, at one of its draws."""

    model: HMM
    evidence: Evidence
    thetas: np.ndarray
    draw: int


@dataclass(slots=True)
class Bound:
    """One chain, at one setting of its parameters.

    With durations, the chain's own states are pairs of state and age. Tables and paths are in those until folded.
    """

    chain: Chain
    steps: Steps
    states: Alphabet
    rest: Callable[[], float] | None = None  # the log-likelihood of everything else that the program observes
    origin: Packed | Declaration | Setting | None = (
        None  # forecasts and residuals take the emission's distribution from it
    )

    owners: np.ndarray | None = None  # the state that each of the chain's own belongs to, if they differ

    def folded(self, table: np.ndarray, add: Any = np.add) -> np.ndarray:
        """A table (..., the chain's states), added up into (..., K)."""
        if self.owners is None:
            return table
        return np.stack([add.reduce(table[..., self.owners == state], -1) for state in range(len(self.states))], -1)

    def folded_path(self, path: np.ndarray) -> np.ndarray:
        return path if self.owners is None else self.owners[path]

    @property
    def labels(self) -> np.ndarray:
        known = self.origin.layout.labels if isinstance(self.origin, Setting) else None
        return self.chain.labels if known is None else known

    def with_labels(self, labels: np.ndarray) -> "Bound":
        if self.owners is not None and isinstance(self.origin, Setting):
            return replace(self, chain=self.origin.chain(labels=labels))
        return replace(self, chain=self.chain._replace(labels=labels))

    def plan(self, in_order: bool = False) -> Plan:
        return self.steps.plan(self.chain.moves.states, in_order=in_order, rows=rows_for(self.chain.moves))

    def by_sequence(self, totals: np.ndarray) -> np.ndarray:
        """Add up the pieces' totals."""
        return np.bincount(self.plan().sequences, totals, self.steps.count)

    def weighted(self, by_sequence: np.ndarray) -> np.ndarray:
        weights = self.steps.weights
        return by_sequence if weights is None else np.where(weights > 0, by_sequence, 0.0) * weights

    def log_likelihoods(self) -> np.ndarray:
        return self.weighted(self.by_sequence(forward(self.chain, self.plan())))

    def table(self) -> np.ndarray:
        check_size("The table of steps by states", shape := (len(self.steps.values), self.chain.moves.states))
        return np.empty(shape)

    def messages(self, backward: bool) -> np.ndarray:
        out = self.table()
        log_messages(self.chain, self.plan(in_order=True), backward, out)
        return out

    def refuse_impossible(self) -> NoReturn:
        step = int((self.messages(backward=False).max(1) == -np.inf).argmax())
        is_labelled = len(self.labels) and self.labels[step] >= 0
        found = self.steps.values[step : step + 1].tolist()[0]
        raise ImpossibleData(
            f"data, {self.steps.where(step)}: impossible under this model, as "
            + (
                f"its label {self.states[self.labels[step]]!r} cannot be reached there or cannot emit"
                if is_labelled
                else "no state that can be reached there emits"
            )
            + f" {found!r}. Check the zeros in pi, A and the emission, or mark the step as missing."
        )


class ImpossibleData(ValueError):
    """The data have probability zero."""


def check_model(model: Any, chain: str | None = None) -> None:
    if chain not in (None, "z") and isinstance(model, HMM):
        raise ValueError(f"chain: an HMM has only the chain 'z', got {chain!r}.")
    if not callable(model):
        hint = " For a fit, pass fit.model, or the model with params=fit." if hasattr(model, "params") else ""
        raise TypeError(f"model: expected an HMM or a Pyro program, got {type(model).__name__}.{hint}")


def bind_each(
    model: Model,
    data: Data,
    params: Params | Draws,
    chain: str | None,
    *,
    as_logs: bool = False,
    any_chain: bool = False,
) -> Iterator[Bound]:
    """The chain at each of a posterior's draws, or at the one set of values."""
    check_model(model, chain)
    if isinstance(model, HMM) and isinstance(params, Draws):
        params.check_is_of(model)
    if isinstance(model, StructuredHMM):
        steps = read(data, model.emission.event_dim)
        settings = each_setting(model, steps, params)
        return (Bound(at.chain(as_logs), steps, model.states, origin=at, owners=at.owners) for at in settings)
    if isinstance(model, HMM):
        return _bind_hmm(model, data, params, as_logs)
    each = tqdm(params.each(), total=params.count, unit=" draws", delay=5) if isinstance(params, Draws) else [params]
    model = WithChain(model, params.values if isinstance(params, Draws) else params, any_chain and chain is None)
    sampled = params.sampled if isinstance(params, Draws) else set()
    return (_bind_program(model, data, values, chain, as_logs, any_chain, sampled) for values in each)


def bind(verb: str, model: Model, data: Data, params: Any, chain: str | None, *, as_logs: bool = False) -> Bound:
    """For a verb whose answer has no average over a posterior."""
    if isinstance(values := read_params(params), Draws):
        raise ValueError(
            f"{verb} needs one set of parameters, and has no average over a posterior. Pass a Fit or a dict of values; "
            "or carry the uncertainty through with ph.smooth or ph.sample_paths."
        )
    return next(bind_each(model, data, values, chain, as_logs=as_logs))


def _bind_hmm(model: HMM, data: Data, params: Params | Draws, as_logs: bool) -> Iterator[Bound]:
    steps = read(data, model.emission.event_dim)
    model = model.fixed_at(params.one(0) if isinstance(params, Draws) else params, steps)
    thetas = _thetas_of(model, params) if isinstance(params, Draws) else model.theta[None]
    evidence = model.evidence(steps)
    for draw, theta in enumerate(thetas):
        bound = chain_at(evidence, theta, as_logs)
        if model.moves_by_step:
            bound = bound._replace(moves=moves_at(model, steps, theta, as_logs))
        yield Bound(bound, steps, model.states, origin=Packed(model, evidence, thetas, draw))


def _thetas_of(model: HMM, draws: Draws) -> np.ndarray:
    """Each draw, checked and packed. The model supplies what the posterior lacks."""
    values = {name: np.broadcast_to(v, (draws.count, *v.shape)) for name, v in model.unpack(model.theta).items()}
    for name, drawn in model.emission.in_own_terms(draws.values).items():
        if not np.isfinite(drawn).all():
            raise ValueError(f"{name}: the posterior holds NaN or infinite draws. Drop them, or sample it again.")
        checked = read_parameter(name, model.parameters[name].support, drawn)[0]
        is_shared = checked.ndim < values[name].ndim  # one value for all states
        values[name] = np.broadcast_to(checked[:, None] if is_shared else checked, values[name].shape)
    return np.ascontiguousarray(model.pack(values))


def moves_at(model: HMM, steps: Steps, theta: np.ndarray, as_logs: bool) -> Moves:
    """pi from `theta`, and the model's fixed A, which may change by step."""
    leading, observed = model.A.shape[:-2], from_steps(None, steps, model.states)
    check_leading("A", leading, observed, steps.several)
    which = matrix_of_each_step(leading, observed)
    return moves_of(theta[None, :, 0], model.A.reshape(-1, *model.shapes["A"]), which, as_logs)


def _bind_program(
    program: Program, data: Data, values: Params, chain: str | None, as_logs: bool, any_chain: bool, sampled: set[str]
) -> Bound:
    run = Run(values).of(program, data)
    for stray in sorted(sampled - run.values.keys()):
        raise foreign(f"it learned {stray!r}, which this program lacks")
    for stray in () if values.coords else values.keys() - run.values.keys():
        raise ValueError(
            f"params: the program has the unknowns {list(run.values)}, but not {stray!r}. "
            "Known states go in Sequences(labels=...)."
        )
    name = next(iter(run.chains)) if any_chain and chain is None else run.chosen(chain)
    bound = _bind_declared(run, name, as_logs)
    bound.origin = run.chains[name]
    others = [other for other in run.chains if other != name]
    if chain is None and (others or run.other_evidence):
        bound.rest = lambda: (
            run.other_evidence + sum(_bind_declared(run, other, False).log_likelihoods().sum() for other in others)
        )
    return bound


def _bind_declared(run: Run, name: str, as_logs: bool) -> Bound:
    declaration = run.chains[name]
    observed, states = declaration.observed, Alphabet(range(declaration.states))
    if observed.values is None:
        raise ValueError(f"hidden_chain {name!r} observes nothing. Pass it the data, as obs=data.")
    steps = replace(observed.steps, values=observed.values.detach().cpu().numpy())
    steps._plans = observed.steps._plans
    if ((scales := as_numpy(run.scales[name]).reshape(-1)) != 1).any():
        steps = replace(steps, weights=scales * (1 if steps.weights is None else steps.weights))
    with isolated(), torch.no_grad():
        moves = declaration.moves(as_logs)
        # The kernels score these families themselves, with no steps-by-states table.
        for kind in (Normal, Poisson, MultivariateNormal) if len(declaration.emission.batch_shape) == 1 else ():
            if family := kind.of(declaration.emission):
                model = HMM(len(states), moves.pi[0, : len(states)], moves.A[0], family)
                emitter = chain_at(model.evidence(replace(steps, labels=None)), model.theta, False).emitter
                return Bound(
                    Chain(moves, emitter, NO_LABELS if observed.labels is None else observed.labels), steps, states
                )
        return Bound(chain_of(moves, *declaration.scores(), observed), steps, states)
