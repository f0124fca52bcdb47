"""A structured HMM's chains and simulations."""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.chain.declaration import as_numpy, moves_of
from ppl_hmm.chain.running import isolated, unvalidated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.symbols import is_blank
from ppl_hmm.kernels.moves import SAME_MATRIX
from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.model import multinomial
from ppl_hmm.model.autoregression import fed_back, own_terms
from ppl_hmm.model.layout import Layout, designs_at, longest_lag
from ppl_hmm.model.part import Tensors, Values, as_tensors
from ppl_hmm.model.point import Point
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.tables import Stepper, ages_for, owners_of, start_at

_MOST_LINKED = 1e18  # of an argument under a log link: a count of that mean still fits an integer


class Setting(NamedTuple):
    """A structured HMM with its data, at one value of every site."""

    point: Point
    layout: Layout
    ages: int  # how far stays are followed; 0 without durations

    @property
    def model(self) -> StructuredHMM:
        return self.point.model

    @property
    def sites(self) -> Tensors:
        return self.point.sites

    @property
    def owners(self) -> np.ndarray | None:
        return owners_of(self.model, self.ages)

    def chain(self, as_logs: bool = False, labels: np.ndarray | None = None) -> Chain:
        layout = self.layout if labels is None else self.layout.with_labels(labels)
        return self.point.chain(layout, self.ages, as_logs)


def draw(model: StructuredHMM, layout: Layout, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A path and its observations, from a model with every parameter fixed and its layout `to_draw`."""
    point, covariates, seed = model.point, layout.covariates, int(rng.integers(2**63))
    ages, lag = ages_for(point, layout, observed=False), longest_lag(model, covariates)
    terms = own_terms(model, covariates) if lag else []
    if multinomial.is_one(model.emission) and "probs" in point.values and not lag:  # it needs nothing of torch
        path, kept = _path(point, layout, ages, rng), model.emission.kept_from(list(covariates.observed.values()))
        return path, rng.multinomial(kept["totals"], point.emitted({})["probs"][0, path])
    with isolated(seed), unvalidated():
        if lag and not terms:
            return step_by_step(model, point.sites, covariates, ages, lag, rng)
        path, rows = _path(point, layout, ages, rng), np.arange(len(layout.numbers))
        if not lag:
            return path, _emitted(model, point.emitted(layout.emitting), covariates, rows, path)
        # Each step is drawn as if those before it were zero, and then has their part added.
        blank = Covariates(layout.steps, dict.fromkeys(covariates.observed, np.zeros(len(rows))))
        designs = designs_at(model, model.emitted, blank, rows)
        drawn = _emitted(model, point.emitted(designs), covariates, rows, path)
    drawn = fed_back(drawn, point.values["loc_coef"], terms, path, designs["loc"][0].exists, covariates, lag)
    _check_tame("the observation", drawn, np.inf, covariates, rows)
    return path, drawn


def _path(point: Point, layout: Layout, ages: int, rng: np.random.Generator) -> np.ndarray:
    if layout.moving:
        designs, which = layout.matrices
        pi, A = point.chances(layout.starting, designs, ages)
        moves = moves_of(pi, A[:1], SAME_MATRIX, False)._replace(A=A, which=which)  # a draw reads no panels
    else:
        moves = point.moves(layout, ages)
    path, owners = draw_from_prior(moves, layout.steps.offsets, rng), owners_of(point.model, ages)
    return path if owners is None else owners[path]


def _emitted(
    model: StructuredHMM, values: Values, covariates: Covariates, rows: np.ndarray, path: np.ndarray
) -> np.ndarray:
    """What these rows observe in the states `path`, given the emission's arguments (1 or rows, K, ...)."""
    values = {name: v[np.arange(len(path)) if len(v) > 1 else 0, path] for name, v in values.items()}
    # Before sampling, as a sampler may never return from such a value.
    for name in [name for name in values if name in model.formulas]:
        is_logs = model.arguments[name].support in ("positive", "nonnegative")
        _check_tame(name, values[name], _MOST_LINKED if is_logs else np.inf, covariates, rows)
    kept = model.emission.kept_from([column[rows] for column in covariates.observed.values()])
    numbers = model.emission.sample(as_tensors(values | kept)).numpy(force=True)
    _check_tame("the observation", numbers, np.inf, covariates, rows)
    return model.emission.shown(numbers)


def _check_tame(name: str, values: np.ndarray, limit: float, covariates: Covariates, rows: np.ndarray) -> None:
    if not np.abs(values).max() < limit:
        place = np.argwhere(~(np.abs(values) < limit))[0]
        raise ValueError(
            f"model: the simulation exploded at step {covariates.position[rows[place[0]]]}, where {name} reached "
            f"{values[tuple(place)]:.3g}. A lag may feed each value into a larger one: under a log link, write "
            "log1p(lag(y)) for lag(y). Or give the parameters narrower priors, as in Formula(..., prior=...)."
        )


@serial_torch()
def step_by_step(
    model: StructuredHMM,
    sites: Tensors,
    covariates: Covariates,
    ages: int,
    lag: int,
    rng: np.random.Generator,
    first: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each step reads those drawn before it. The first, which have no lags, keep any values that they were given.

    A site may have a row for each sequence. With `first`, drawing begins at step `lag`, from those probabilities.
    """
    steps, owners = covariates.steps, owners_of(model, ages)
    path = np.zeros(len(steps.values), np.int64)
    values = {name: site.numpy() for name, site in sites.items()}
    by_sequence = [name for name, value in values.items() if value.ndim > len(model.shapes[name])]
    steady = None if model.moves_by_step else Stepper(model, values, {}, ages)
    covariates.observed = {name: np.array(column, object) for name, column in covariates.observed.items()}
    observations: Any = None
    for position in range(0 if first is None else lag, (lengths := steps.lengths).max()):
        going = (lengths > position).nonzero()[0]
        rows, own = steps.offsets[going] + position, values | {name: values[name][going] for name in by_sequence}
        stepper = None
        if first is not None and position == lag:
            chances = first
        elif not position:
            names = model.moved if model.is_stationary else ["pi"]
            chances = as_numpy(start_at(model, as_tensors(own), designs_at(model, names, covariates, rows), ages))
        else:
            stepper = steady or Stepper(model, own, designs_at(model, model.moved, covariates, rows), ages)
            chances = stepper.chances(going if steady else np.arange(len(rows)), path[rows - 1])
        _check_tame("a chance of moving", totals := chances.cumsum(1), np.inf, covariates, rows)
        chosen = (totals <= rng.random((len(rows), 1)) * totals[:, -1:]).sum(1)
        path[rows] = stepper.after(path[rows - 1], chosen) if stepper else chosen
        states = path[rows] if owners is None else owners[path[rows]]
        emitted = model.values_of(model.emitted, own, designs_at(model, model.emitted, covariates, rows))
        drawn = _emitted(model, emitted, covariates, rows, states)
        if observations is None:
            observations = np.empty((len(path), *drawn.shape[1:]), drawn.dtype)
        for column, new in zip(covariates.observed.values(), drawn.reshape(len(rows), -1).T):
            if position < lag:
                is_kept = ~is_blank(column[rows])
                new[is_kept] = column[rows[is_kept]]
            column[rows] = new
        observations[rows] = drawn
    return path if owners is None else owners[path], observations
