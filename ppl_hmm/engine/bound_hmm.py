"""An HMM as a `BoundModel`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from ppl_hmm.chain.capture import Simulation
from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import isolated
from ppl_hmm.data.angles import nearest_to
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps, without_values
from ppl_hmm.engine.batch import MOST_ENTRIES, Batch, Many
from ppl_hmm.engine.bound import Ahead, Blocks, BoundModel, shares_of_matrices
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.future import Horizon, lengthened, none_empty
from ppl_hmm.engine.gpu import Gpu
from ppl_hmm.engine.margins import NO_MARGINS
from ppl_hmm.engine.newcomers import Newcomers, has_newcomers
from ppl_hmm.engine.params import Draws, first_of
from ppl_hmm.engine.results import Simulated
from ppl_hmm.engine.simulation import Simulator
from ppl_hmm.engine.visits import as_visits
from ppl_hmm.kernels.draws import Stacked
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.model.arrays import Values, as_tensors, packed
from ppl_hmm.model.as_program import sample_sites
from ppl_hmm.model.exact_times import as_recorded, silenced
from ppl_hmm.model.families.family import Measure
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Layout, lay_out, own_lag, taken
from ppl_hmm.model.observations import Column, Observations
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.tables import (
    FIRST_LEFT,
    chain_at,
    count_draws,
    draws_at,
    enough_reach,
    initial_at,
    least_reach,
    log_probs_at,
    matrices_at,
)
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR, StateSpace
from ppl_hmm.model.values import read_parameter

_SCOUTS = 16  # draws that do most of the search for a state space


def fixed_at_first(model: HMM, params: Params | Draws, steps: Steps | None = None) -> HMM:
    """With the symbols, columns and codings that the values were learned under."""
    if isinstance(params, Draws):
        params.check_is_of(model)
    return model.fixed_at(first_of(params), steps)


def values_of(model: HMM, params: Params | Draws) -> Values:
    """Every draw, checked, for a model that is fixed at the first."""
    (model := silenced(model)).refuse_unknowns()
    if not isinstance(params, Draws):
        return model.fixed_values
    return model.fixed_values | {
        name: _checked(model, name, drawn) for name, drawn in model.by_site(params.values).items()
    }


def _checked(model: HMM, name: str, drawn: np.ndarray) -> np.ndarray:
    """A parameter's draws, in its full shape: one value may stand for all the states."""
    if not np.isfinite(drawn).all():
        raise ValueError(f"{name}: the posterior holds NaN or infinite draws. Drop them, or sample it again.")
    checked, shape = read_parameter(name, model.parameters[name].support, drawn)[0], model.shapes[name]
    return np.broadcast_to(checked[(slice(None), *[None] * (len(shape) + 1 - checked.ndim))], (len(checked), *shape))


def _as_seen(model: HMM, layout: Layout, paths: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """What was drawn (draws, steps, ...). A conditional start keeps the data's first observations and none before."""
    numbers = as_recorded(model, paths, numbers)
    if "first" not in layout.starting:
        return numbers
    (first,), numbers, steps = layout.starting["first"], numbers.astype(float), layout.steps
    numbers[:, np.arange(len(steps.values)) < layout.firsts.repeat(steps.lengths)] = np.nan
    rows, kept = layout.firsts[first.exists], first.matrix[first.exists]
    numbers[:, rows] = np.where(np.isnan(kept), numbers[:, rows], kept)
    return numbers


def _shown(model: HMM, numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind != "f" or not (is_missing := np.isnan(numbers)).any():
        return model.emission.shown(numbers)
    return without_values(model.emission.shown(np.where(is_missing, 0.0, numbers)), is_missing)


class BoundHMM(BoundModel):
    knows_columns = True
    _newcomers: Newcomers | None = None

    def __init__(self, model: HMM, layout: Layout, values: Values, space: StateSpace | None = None) -> None:
        self.model, self.layout, self.values, self.count = model, layout, values, count_draws(values)
        self._space = space

    @classmethod
    def of(
        cls, model: HMM, data: Data, params: Params | Draws, chain: str | None = None, any_chain: bool = False
    ) -> Self:
        steps = data if isinstance(data, Steps) else model.read(data)
        return cls._laid_out(fixed_at_first(model, params, steps), steps, params)

    @classmethod
    def _laid_out(cls, known: HMM, steps: Steps, params: Params | Draws) -> Self:
        model, layout = lay_out(known, steps)
        if has_newcomers(known, model):
            newcomers = Newcomers(model, layout, values_of(known, params), partial(cls, model, layout))
            bound = cls(model, layout, newcomers.values)
            bound._newcomers = newcomers
            return bound
        return cls(model, layout, values_of(model, params))

    def over_newcomers(self) -> "BoundHMM":
        return BoundHMM(self.model, self.layout, self._newcomers.drawn()) if self._newcomers else self

    def batches(self, gpu: Gpu | None = None) -> Iterator[Batch]:
        for batch in super().batches(gpu):
            batch.shifts = self._newcomers.shifts if self._newcomers else None
            yield batch

    def probabilities(self, smooths: bool, gpu: Gpu | None = None) -> np.ndarray:
        if not self._newcomers:
            return super().probabilities(smooths, gpu)
        self.check_possible()
        return self.over_newcomers().probabilities(smooths, gpu) if smooths else self._newcomers.filtered()

    @staticmethod
    def simulate(
        model: HMM, data: Data, length: int | None, params: Params | Draws, chain: str | None, rng: np.random.Generator
    ) -> Simulated:
        if isinstance(params, Draws):
            params.check_is_of(model)
            params = params.one(int(rng.integers(params.count)))
        if length is not None:
            steps = Steps(np.full(length, np.nan), np.array([0, length], np.int64), False)
        else:
            steps = model.read(data)
        model, layout = model.fixed_at(params, steps if length is None else None).laid_out_to_draw(
            steps, length is None
        )
        if lacking := [name for name, parameter in model.parameters.items() if parameter.lacks_prior]:
            raise ValueError(
                f"simulate: {', '.join(lacking)} would be drawn from a default prior, which is not meant for that. "
                "Give values or priors, pass params=, or accept the defaults with model.resolve(data)."
            )
        if len(model.fixed_values) < len(model.parameters):
            with isolated(int(rng.integers(2**63))), Simulation({}, None):
                model = model.fixed_at({name: value[0] for name, value in sample_sites(model).items()})
        paths, numbers = Simulator(model, layout, model.fixed_values, rng).from_start()
        numbers = _as_seen(model, layout, paths, numbers)
        known = Params(
            {name: np.array(value[0]) for name, value in model.reported(model.fixed_values).items()}, model.coords()
        )
        steps = replace(steps, columns=tuple(layout.covariates.observed)) if model.emission.event_dim else steps
        drawn = Simulated(steps, model.states, paths[0], _shown(model, numbers[0]), known)
        return as_visits(drawn, model, layout, rng) if model.transitions.is_continuous else drawn

    @classmethod
    def from_prior(
        cls, model: HMM, data: Data, count: int, chain: str | None, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        """Draws of the sites, and of the data as they are recorded."""
        with isolated(int(rng.integers(2**63))), Simulation({}, None):
            each = [sample_sites(model) for _ in range(count)]
        values = {name: as_numpy(torch.cat([own[name] for own in each])) for name in each[0]}
        bound = cls(*model.laid_out(model.read(data)), values | model.fixed_values)
        return values, bound.recorded(bound.replicates(rng, feeds_back=False))

    @property
    def steps(self) -> Steps:
        return self.layout.steps

    @property
    def space(self) -> StateSpace:
        """One that is large enough at every draw."""
        if self._space is None:
            self._space = self.space_from(least_reach(self.model, self.values, self.layout, FIRST_LEFT))
        return self._space

    def space_from(self, reach: int) -> StateSpace:
        def log_likelihoods(draws: slice, space: StateSpace) -> np.ndarray:
            some = BoundHMM(self.model, self.layout, draws_at(self.values, draws), space)
            return np.concatenate([batch.log_likelihoods() for batch in some.batches()])

        firsts = [0, *range(_SCOUTS, self.count, max(1, MOST_ENTRIES // self.steps.count)), self.count] if reach else []
        for draws in map(lambda ends: slice(*ends), pairwise(firsts)):  # noqa: C417
            longest = int(self.steps.lengths.max())
            reach = enough_reach(self.model, reach, longest, partial(log_likelihoods, draws), TRUNCATION_ERROR)
        return self.model.state_space(reach)

    def _at(self, draws: range) -> Values:
        return self.values if self.count == 1 else draws_at(self.values, slice(draws.start, draws.stop))

    def chain(self, draw: int = 0, as_logs: bool = False) -> BoundChain:
        chain = chain_at(self.model, self._at(range(draw, draw + 1)), self.layout, self.space, as_logs)
        return BoundChain(chain, self.steps, self.model.states, self.space, self.layout.labels)

    def _blocks(self) -> Blocks:
        model, layout, space, transitions = self.model, self.layout, self.space, self.first.chain.transitions
        (rows, _), designs = layout.distinct
        widest = max(
            [space.size, *(math.prod(model.shape_of(p)) for name, p in model.emitted.items() if name in designs)]
        )
        entries = max(rows.size * widest, transitions.A.size, max(value[0].size for value in self.values.values()) // 8)
        size = int(np.clip(MOST_ENTRIES // entries, 1, self._most_draws()))
        for start in range(0, self.count, size):
            values = self._at(draws := range(start, min(start + size, self.count)))
            pi, A = (
                initial_at(model, values, layout.starting, space),
                matrices_at(model, values, layout.matrices[0], space),
            )
            logs, codes, labels, _ = log_probs_at(model, values, layout, space)
            codes = codes or codes_of(None, logs.shape[1] - 1)
            stacked = Stacked(
                transitions.lanes, packed(pi), packed(A), space.targets, transitions.which, packed(logs), codes, labels
            )
            yield draws, Many(self.first, draws, stacked) if stacked.is_valid() else None

    def chains(self, labels: np.ndarray | None = None) -> Iterator[BoundChain]:
        if labels is None:
            return super().chains()
        layout = replace(self.layout, labels=labels)
        if not self._newcomers:
            return BoundHMM(self.model, layout, self.values, self.space).chains()
        newcomers = Newcomers(self.model, layout, self._newcomers.known, partial(BoundHMM, self.model, layout))
        chains, rests = BoundHMM(self.model, layout, newcomers.values).chains(), newcomers.shifts() @ self.steps.copies
        return (replace(chain, rest=rest.item) for chain, rest in zip(chains, rests))

    def check_scored(self) -> None:
        self.layout.check_scored(only_warn=True)

    def has_one_matrix(self) -> bool:
        designs = {name: own for name, own in self.layout.moving.items() if name in self.model.moved}
        return not designs or len(self.layout.distinct_in(designs)[0]) == 1

    def between_states(self) -> tuple[np.ndarray, np.ndarray]:
        (designs, which), parts = self.layout.matrices, []
        shares = shares_of_matrices(self.steps, which, int(which.max(initial=0)) + 1)
        size = max(1, MOST_ENTRIES // (len(shares) * len(self.states) ** 2))
        for start in range(0, self.count, size):
            arguments = self.model.arguments_at(
                self.model.moved, self._at(draws := range(start, min(start + size, self.count))), designs
            )
            A, dwell = (
                (self.model.transitions.between_states(arguments) * shares[:, None, None]).sum(1),
                self.model.transitions.mean_dwell(arguments)[:, 0],
            )
            parts.append([np.broadcast_to(each, (len(draws), *each.shape[1:])) for each in (A, dwell)])
        A, dwell = map(np.concatenate, zip(*parts))
        return A, dwell

    @property
    def numbers(self) -> np.ndarray:
        return self.layout.numbers

    @cached_property
    def columns(self) -> list[Column]:  # type: ignore[override]
        return self.model.emission.column_kinds()

    @property
    def is_seen(self) -> np.ndarray:
        return super().is_seen | self.layout.is_record(self.model)

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        probabilities, densities = super().atoms()
        return probabilities, densities | self.layout.is_record(self.model)[:, None]

    @property
    def is_continuous(self) -> bool:  # type: ignore[override]
        return self.model.transitions.is_continuous

    def is_lagged(self) -> bool:
        return own_lag(self.model, self.layout.covariates) > 0

    def _emission_at(self, draw: int, designs: Any) -> Values:
        return self.model.arguments_at(self.model.emitted, self._at(range(draw, draw + 1)), designs)

    def measured(self, draw: int, measure: Measure, values: torch.Tensor) -> np.ndarray:
        arguments = as_tensors(
            {name: value[0] for name, value in self._emission_at(draw, self.layout.emitting).items()}
        )
        return as_numpy(self.model.emission.measured(arguments, values[:, None], measure))

    def log_densities(self, draw: int, column: int, grid: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if not self.columns[column].has_margin:
            raise ValueError(NO_MARGINS.format(self.model.emission.title()))
        rows = rows if self.layout.emitting else rows[:1]
        numbers = np.full((len(grid) * len(rows), *self.numbers.shape[1:]), np.nan)  # the other columns are summed out
        numbers.reshape(len(numbers), -1)[:, column] = grid.repeat(len(rows))
        arguments = self._emission_at(draw, taken(self.layout.emitting, np.tile(rows, len(grid))))
        return self.model.emission.log_probs(arguments, numbers, 1).reshape(len(grid), len(rows), -1)

    def _layout_to_draw(self) -> Layout:
        return self.model.laid_out_to_draw(self.steps, has_data=True)[1]

    def replicates(self, rng: np.random.Generator, *, feeds_back: bool = True) -> np.ndarray:
        layout = self._layout_to_draw()
        if self.model.transitions.exact:
            paths = self._paths_given_records(rng)
            return _as_seen(self.model, layout, paths, self.emitted_on(paths, rng))
        return _as_seen(self.model, layout, *Simulator(self.model, layout, self.values, rng).from_start(feeds_back))

    def _paths_given_records(self, rng: np.random.Generator) -> np.ndarray:
        """The rows' own times tell of exactly timed states, so a replicate on those rows must keep their records."""
        labels = np.where(self.layout.is_record(self.model), self.layout.labels, -1).astype(self.layout.labels.dtype)
        blank = replace(self.layout, observations=Observations(np.full_like(self.numbers, np.nan)), labels=labels)
        paths, ends = np.empty((self.count, len(labels)), np.int64), np.arange(self.count + 1)
        for batch in BoundHMM(self.model, blank, self.values, self.space).batches():
            batch.draw_paths(ends[batch.numbers.start : batch.numbers.stop + 1], rng, paths)
        return paths

    def emitted_on(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        simulator = Simulator(self.model, self._layout_to_draw(), self.values, rng)
        return simulator.emitted_on(paths, np.arange(self.count), np.arange(paths.shape[1]))

    @classmethod
    def ahead(cls, model: HMM, data: Data, params: Params | Draws, chain: str | None, horizon: Horizon) -> Ahead:
        horizon.check_suits(model.transitions.is_continuous)
        past = none_empty(model.read(data))
        if horizon.future is None and model.is_steady:
            return Ahead(past, cls.of(model, past, params), True)
        model = fixed_at_first(model, params, past)
        model = lay_out(model, past)[0] if model.formulas and not model.codings else model
        longer = cls._laid_out(model, lengthened(model, past, horizon), params).over_newcomers()
        # The verbs follow stays only as far as the data need, which is not enough for what is still to come.
        longer._space = longer.space_from(least_reach(model, longer.values, longer.layout, TRUNCATION_ERROR))
        return Ahead(past, longer, False)

    def continued(
        self, batch: Batch, first: np.ndarray, rows: np.ndarray, copies: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        simulator = Simulator(self.model, self.layout, self._at(batch.numbers), rng, self.space)
        paths, numbers = simulator.from_ends(first, rows, copies)
        return paths, as_recorded(self.model, paths, numbers)

    def has_lagged_transitions(self) -> bool:
        return own_lag(self.model, self.layout.covariates, self.model.moved) > 0

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return _shown(self.model, numbers.reshape(-1, *numbers.shape[2:])).reshape(numbers.shape)

    def recorded(self, numbers: np.ndarray) -> np.ndarray:
        """Angles count from 0 to 2 pi, if the data's do."""
        seen = self.numbers.reshape(len(self.numbers), -1)
        is_turned = np.array([c.is_angle for c in self.columns]) & (seen > np.pi).any(0) & ~(seen < 0).any(0)
        if is_turned.any():
            numbers = np.where(is_turned.reshape(numbers.shape[2:]), nearest_to(np.pi, numbers), numbers)
        return self.model.emission.recorded(numbers)
