"""A structured HMM's chains and simulations."""

from typing import Any, NamedTuple

import numpy as np
import pyro
import torch

from ppl_hmm.chain.declaration import as_numpy, moves_of
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.symbols import is_blank
from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.model.layout import Designs, Layout, designs_at, longest_lag
from ppl_hmm.model.part import Tensors
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.tables import Stepper, ages_for, chain_at, emission_values, owners_of, start_at, tables_at

_MOST_LINKED = 1e18  # of an argument under a log link: a count of that mean still fits an integer


class Setting(NamedTuple):
    """A structured HMM with its data, at one value of every site."""

    model: StructuredHMM
    layout: Layout
    sites: Tensors
    ages: int  # how far stays are followed; 0 without durations

    @property
    def owners(self) -> np.ndarray | None:
        return owners_of(self.model, self.ages)

    def chain(self, as_logs: bool = False, labels: np.ndarray | None = None) -> Chain:
        layout = self.layout if labels is None else self.layout.with_labels(labels)
        return chain_at(self.model, self.sites, layout, self.ages, as_logs)


def draw(model: StructuredHMM, layout: Layout, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A path and its observations, from a model with every parameter fixed and its layout `to_draw`."""
    with isolated(int(rng.integers(2**63))), pyro.validation_enabled(False):
        sites = model.known()
        ages = ages_for(model, sites, layout, observed=False)
        if lag := longest_lag(model, layout.covariates):
            return step_by_step(model, sites, layout.covariates, ages, lag, rng)
        tables = tables_at(model, sites, layout, ages, scored=False)
        moves = moves_of(as_numpy(tables.pi), as_numpy(tables.A), tables.which, False)
        path = draw_from_prior(moves, layout.steps.offsets, rng)
        path = path if tables.owners is None else tables.owners[path]
        return path, _emitted(model, sites, layout.emitting, layout.covariates, np.arange(len(path)), path)


def _emitted(
    model: StructuredHMM, sites: Tensors, designs: Designs, covariates: Covariates, rows: np.ndarray, path: np.ndarray
) -> np.ndarray:
    """What these rows observe in the states `path`."""
    places, states = torch.arange(len(path)), torch.from_numpy(path)  # torch reads NumPy's indices one by one
    values = {name: v[places % len(v), states] for name, v in emission_values(model, sites, designs).items()}
    for name in designs:  # before sampling, as a sampler may never return from such a value
        is_logs = model.arguments[name].support in ("positive", "nonnegative")
        _check_tame(name, values[name].numpy(), _MOST_LINKED if is_logs else np.inf, covariates, rows)
    kept = model.emission.kept_from([column[rows] for column in covariates.observed.values()])
    _check_tame("the observation", numbers := as_numpy(model.emission.sample(values | kept)), np.inf, covariates, rows)
    return model.emission.shown(numbers)


def _check_tame(name: str, values: np.ndarray, limit: float, covariates: Covariates, rows: np.ndarray) -> None:
    for place in np.argwhere(~(np.abs(values) < limit))[:1]:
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
    steady = None if model.moves_by_step else Stepper(model, sites, {}, ages)
    observations: Any = None
    for position in range(0 if first is None else lag, steps.lengths.max()):
        going = np.flatnonzero(steps.lengths > position)
        rows = steps.offsets[going] + position
        own = {
            name: v[torch.from_numpy(going)] if v.dim() > len(model.shapes[name]) else v for name, v in sites.items()
        }
        stepper = None
        if first is not None and position == lag:
            chances = first
        elif not position:
            names = model.moved if model.is_stationary else ["pi"]
            chances = as_numpy(start_at(model, own, designs_at(model, names, covariates, rows), ages))
        else:
            stepper = steady or Stepper(model, own, designs_at(model, model.moved, covariates, rows), ages)
            chances = stepper.chances(going if steady else np.arange(len(rows)), path[rows - 1])
        _check_tame("a chance of moving", totals := chances.cumsum(1), np.inf, covariates, rows)
        chosen = (totals <= rng.random((len(rows), 1)) * totals[:, -1:]).sum(1)
        path[rows] = stepper.after(path[rows - 1], chosen) if stepper else chosen
        states = path[rows] if owners is None else owners[path[rows]]
        drawn = _emitted(model, own, designs_at(model, model.emitted, covariates, rows), covariates, rows, states)
        if observations is None:
            observations = np.empty((len(path), *drawn.shape[1:]), drawn.dtype)
        for column, new in zip(covariates.observed.values(), drawn.reshape(len(rows), -1).T):
            if position < lag:
                is_kept = ~is_blank(column[rows])
                new[is_kept] = column[rows[is_kept]]
            column[rows] = new
        observations[rows] = drawn
    return path if owners is None else owners[path], observations
