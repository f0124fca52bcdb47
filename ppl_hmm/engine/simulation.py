"""Paths and observations from an HMM, at one draw of its parameters or at many side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import is_blank
from ppl_hmm.data.times import gaps_into
from ppl_hmm.engine.autoregression import fed_back, linear_lags
from ppl_hmm.engine.prior_paths import paths_from
from ppl_hmm.model.arrays import Pick, Values, draw_categories, picked
from ppl_hmm.model.layout import Layout, covariates_of, designs_at, designs_into, own_lag, taken
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import count_draws, draws_at, initial_at, least_reach, matrices_at
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR, StateSpace

_MOST_LINKED = 1e18  # of an argument under a log link: a count of that mean still fits an integer
_MOST_ENTRIES = 2**21  # of the steps, or of the matrices, that are held at once

Drawn = tuple[np.ndarray, np.ndarray]  # paths (copies, steps), and the numbers observed on them


class Simulator:
    """`draws` say for each copy which draw of the values it takes, in order."""

    def __init__(
        self,
        model: Structure,
        layout: Layout,
        values: Values,
        rng: np.random.Generator,
        space: StateSpace | None = None,
    ) -> None:
        self._model, self._layout, self._values, self._rng = model, layout, values, rng
        self._covariates = layout.covariates or covariates_of(model, layout.steps)
        self._space = space or model.state_space(least_reach(model, values, layout, TRUNCATION_ERROR))
        self._lag = own_lag(model, self._covariates)

    def from_start(self, feeds_back: bool = True) -> Drawn:
        """One copy of the layout's sequences at each draw. First steps, which have no lags, keep given values."""
        model, steps, draws = self._model, self._layout.steps, np.arange(count_draws(self._values))
        terms = linear_lags(model, self._covariates) if self._lag and feeds_back else []
        if self._lag and feeds_back and not terms:
            return self._step_by_step(steps, draws, 0)
        rows = np.arange(len(steps.values))
        paths = self._paths(rows, steps.lengths, draws)
        if not terms:
            return paths, self.emitted_on(paths, draws, rows)
        # Each step is drawn as if those before it were zero, and then has their part added.
        blank = Covariates(steps, dict.fromkeys(self._covariates.observed, np.zeros(len(rows))))
        numbers = self.emitted_on(paths, draws, rows, blank)
        numbers = fed_back(model, self._values, numbers, paths, terms, self._covariates, self._lag)
        self._check_tame("the observation", numbers.reshape(paths.size, -1), np.inf, np.tile(rows, len(draws)))
        return paths, numbers

    def from_ends(self, first: np.ndarray, rows: np.ndarray, copies: np.ndarray) -> Drawn:
        """So many `copies` at each draw of the `rows` (sequences, steps), from the probabilities at the `first`."""
        draws, steps, covariates = np.arange(len(copies)).repeat(copies), self._layout.steps, self._covariates
        if not self._lag:
            paths = self._paths(rows.reshape(-1), np.full(len(rows), rows.shape[1]), draws, first)
            return paths, self.emitted_on(paths, draws, rows.reshape(-1), is_new=True)
        reach = max(lag for _, lag in self._model.reads())
        wider = rows[:, :1] + np.arange(-reach, rows.shape[1])
        if len(short := np.flatnonzero(wider[:, 0] < steps.offsets[:-1])):
            raise ValueError(
                f"data: sequence {short[0]} is shorter than the model's longest lag, {reach}. Give more steps."
            )
        for name, lag in self._model.reads():
            read_back = wider[:, reach - lag : reach][:, : rows.shape[1]]
            for column in covariates.observation_named(name, lag) or ():
                for step in read_back[is_blank(column[read_back])][:1]:
                    raise ValueError(
                        f"data, {steps.where(int(step))}: it is missing, but the forecast reads it as a lag. "
                        "Forecast from an earlier step, and further ahead."
                    )
        ends = replace(steps.take(wider.reshape(-1)), offsets=np.arange(len(rows) + 1) * wider.shape[1])
        paths, numbers = self._step_by_step(ends, draws, reach, first)
        return paths[:, is_later := (wider >= rows[:, :1]).reshape(-1)], numbers[:, is_later]

    def _in_parts(self, draws: np.ndarray, a_copy: int, a_draw: int) -> Iterator[tuple[slice, slice]]:
        """The copies of each part, and the draws that they span. So many entries are held for each of those."""
        start = 0
        while start < len(draws):
            stop = np.searchsorted(draws, draws[start] + max(1, _MOST_ENTRIES // max(a_draw, 1)))
            stop = min(stop, start + max(1, _MOST_ENTRIES // a_copy))
            yield slice(start, stop), slice(draws[start], draws[stop - 1] + 1)
            start = stop

    def _paths(
        self, rows: np.ndarray, lengths: np.ndarray, draws: np.ndarray, first: np.ndarray | None = None
    ) -> np.ndarray:
        model, space, (designs, which), parts = self._model, self._space, self._layout.matrices, []
        if len(which):
            used, which = np.unique(which[rows], return_inverse=True)
            designs = taken(designs, used)
        for copies, span in self._in_parts(draws, len(rows), (which.max(initial=0) + 1) * space.size * space.states):
            values = draws_at(self._values, span)
            starts = initial_at(model, values, self._layout.starting, space) if first is None else first[span]
            A = matrices_at(model, values, designs, space)
            places = paths_from(starts, A, space.targets, which, lengths, draws[copies] - span.start, self._rng)
            parts.append(space.path(places))
        return _joined(parts)

    def emitted_on(
        self,
        paths: np.ndarray,
        draws: np.ndarray,
        rows: np.ndarray,
        covariates: Covariates | None = None,
        is_new: bool = False,
    ) -> np.ndarray:
        """What these rows observe on each path. Rows that are `new` keep nothing of the data's."""
        model, covariates, parts = self._model, covariates or self._covariates, []
        designs = designs_at(model, model.emitted, covariates, rows)
        kept = model.emission.kept_from(
            np.full(len(rows), np.nan) if is_new else own[rows] for own in covariates.observed.values()
        )
        size = sum(
            np.prod(model.shape_of(p)) * (len(rows) if name in designs else 1) for name, p in model.emitted.items()
        )
        for copies, span in self._in_parts(draws, len(rows), int(size)):
            arguments, own = model.arguments_at(model.emitted, draws_at(self._values, span), designs), paths[copies]
            places = np.tile(np.arange(len(rows)), len(own)) if designs or kept else 0
            pick = (
                (draws[copies] - span.start).repeat(len(rows)) if span.stop > span.start + 1 else 0,
                places,
                own.reshape(-1),
            )
            numbers = self._sample(arguments | kept, pick, rows[places] if designs else rows)
            parts.append(numbers.reshape(*own.shape, *numbers.shape[1:]))
        return _joined(parts)

    def _sample(self, arguments: Values, pick: Pick, rows: np.ndarray) -> np.ndarray:
        model = self._model
        for name in model.formulas.keys() & arguments.keys():  # first, as a sampler may never return from such a value
            is_logs = model.emitted[name].support in ("positive", "nonnegative")
            self._check_tame(name, picked(arguments[name], pick), _MOST_LINKED if is_logs else np.inf, rows)
        numbers = model.emission.sample(arguments, pick, self._rng)
        if model.formulas:
            self._check_tame("the observation", numbers, np.inf, rows)
        return numbers

    def _check_tame(self, name: str, values: np.ndarray, limit: float, rows: np.ndarray) -> None:
        if not np.abs(values).max() < limit:
            place, position = np.argwhere(~(np.abs(values) < limit))[0], self._covariates.position
            raise ValueError(
                f"model: the simulation exploded at step {position[rows[place[0] % len(rows)] % len(position)]}, where "
                f"{name} reached {values[tuple(place)]:.3g}. A lag may feed each value into a larger one: under a log "
                "link, write log1p(lag(y)) for lag(y). Or give narrower priors, as in Formula(..., prior=...)."
            )

    def _step_by_step(self, steps: Steps, draws: np.ndarray, start: int, first: np.ndarray | None = None) -> Drawn:
        """Each step reads those drawn before it. The copies go side by side, as further sequences."""
        count, parts = len(steps.values), []
        for copies, _ in self._in_parts(draws, max(count, steps.count * self._space.size * self._space.states), 1):
            own = draws[copies]
            rows, offsets = np.tile(np.arange(count), len(own)), offsets_of(np.tile(steps.lengths, len(own)))
            tiled = replace(steps.take(rows), offsets=offsets, names=None, weights=None)
            observed = self._covariates.observed if first is None else self._model.emission.columns_in(steps)
            covariates = Covariates(tiled, {name: np.array(column[rows], object) for name, column in observed.items()})
            covariates.sequence %= steps.count
            covariates.names, covariates.count = steps.names, steps.count
            starts = None if first is None else np.concatenate(first[own])
            parts.append(self._side_by_side(covariates, own.repeat(steps.count), start, starts))
        paths, numbers = map(_joined, zip(*parts))
        return paths.reshape(-1, count), numbers.reshape(-1, count, *numbers.shape[1:])

    def _side_by_side(self, covariates: Covariates, draws: np.ndarray, start: int, first: np.ndarray | None) -> Drawn:
        """From the step `start` on, with a draw of the values for each sequence."""
        model, values, space, steps = self._model, self._values, self._space, covariates.steps
        path, lengths = np.zeros(len(steps.values), np.int64), steps.lengths
        numbers = np.zeros((len(path), len(covariates.observed))[: 1 + model.emission.event_dim])
        gaps = gaps_into(steps) if model.transitions.is_continuous else np.ones(len(path))
        steady = None if self._layout.moving else matrices_at(model, values, {}, space)
        for position in range(start, lengths.max()):
            going = (lengths > position).nonzero()[0]
            rows, own, each = steps.offsets[going] + position, draws[going], np.arange(len(going))
            if position > start:
                if steady is None:
                    designs = designs_into(model, covariates, rows, gaps)
                    A = space.matrices(model.arguments_at(model.moved, values, designs, own), designs)
                    probs = picked(A, (0, each, path[rows - 1]))
                else:
                    probs = picked(steady, (own, 0, path[rows - 1]))
                self._check_tame("a chance of moving", probs, np.inf, rows)
                path[rows] = space.after(path[rows - 1], draw_categories(probs, self._rng))
            elif first is None:
                designs = designs_at(model, model.initial.reads(model.transitions), covariates, rows)
                if "first" in self._layout.starting:
                    designs = taken(self._layout.starting, covariates.sequence[rows])
                probs = initial_at(model, values, designs, space, own)[0]
                path[rows] = draw_categories(np.broadcast_to(probs, (len(rows), space.size)), self._rng)
            else:
                path[rows] = draw_categories(first, self._rng)
            arguments = model.arguments_at(
                model.emitted, values, designs_at(model, model.emitted, covariates, rows), own
            )
            arguments |= model.emission.kept_from(column[rows] for column in covariates.observed.values())
            numbers[rows] = self._sample(arguments, (0, each, space.path(path[rows])), rows)
            if position < self._lag and first is None:
                numbers[rows] = self._with_given(numbers[rows], covariates, rows)
            for column, new in zip(
                covariates.observed.values(), model.emission.shown(numbers[rows]).reshape(len(rows), -1).T
            ):
                column[rows] = new
        return space.path(path), numbers

    def _with_given(self, numbers: np.ndarray, covariates: Covariates, rows: np.ndarray) -> np.ndarray:
        given = np.stack([column[rows] for column in covariates.observed.values()], -1).reshape(numbers.shape)
        names = None if None in covariates.observed else tuple(covariates.observed)
        kept = self._model.emission.observe(Steps(given, np.array([0, len(rows)]), False, columns=names)).numbers()
        return np.where(np.isnan(kept), numbers, kept)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
