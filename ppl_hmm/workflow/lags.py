"""Whether a chain's moves or emissions depend on its own earlier observations."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.chain.capture import Program
from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import isolated
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.layout import own_lag
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.binding import Model, bind_each
from ppl_hmm.queries.bound import Bound
from ppl_hmm.workflow.emissions import changes_by_step, is_seen, numbers_of
from ppl_hmm.workflow.loops import AsAtFirst, loop_of

_MOST_PARTS = 64


def is_lagged(model: Model, data: Data, values: Params, chain: str | None) -> bool:
    """A program is put to the test: it is lagged if shuffling one part of its data changes both what the chain
    observes and what it expects. A lag that the user computed beforehand looks like any other covariate."""
    if isinstance(model, HMM):
        return isinstance(model, StructuredHMM) and own_lag(model, read(data, model.emission.event_dim)) > 0
    bound = next(bind_each(model, data, values, chain))
    if observes_residuals(model, data, values, chain, bound):
        return True
    if (loop := loop_of(bound)) is not None:
        return _is_loop_lagged(model, data, values, AsAtFirst(loop.sites))
    if not changes_by_step(bound):
        return False
    seen, expected = numbers_of(bound), _expectations(bound, bound)
    for altered in _each_part_shifted(data):
        with suppress(ValueError, IndexError, RuntimeError):  # lengths, say, cannot be shuffled
            other = next(bind_each(model, altered, values, chain))
            is_changed = np.array_equal(other.steps.offsets, bound.steps.offsets) and not _same(numbers_of(other), seen)
            if is_changed and not all(map(_same, _expectations(other, bound), expected)):
                return True
    return False


def _is_loop_lagged(program: Program, data: Data, values: Params, as_at_first: AsAtFirst) -> bool:
    def bound_to(given: Data) -> Bound:
        as_at_first.own.clear()
        return next(bind_each(as_at_first(program), given, values, None))

    bound = bound_to(data)
    moves, scores = _expectations(bound, bound)
    for altered in _each_part_shifted(data):
        with suppress(ValueError, IndexError, RuntimeError):
            other = bound_to(altered)
            if as_at_first.is_changed and np.array_equal(other.steps.offsets, bound.steps.offsets):
                other_moves, other_scores = _expectations(other, other)
                both = is_seen(bound) & is_seen(other)  # a loop may skip the site of a missing value
                if not (_same(other_moves, moves) and _same(other_scores[both], scores[both])):
                    return True
    return False


def observes_residuals(model: Model, data: Data, values: Params, chain: str | None, bound: Bound) -> bool:
    """Whether the observations depend on the parameters, as `obs=y[1:] - slope * y[:-1]` does."""

    def is_moved_by(names: list[str]) -> bool:
        # Each by its own share, so that no difference or ratio of two stays as it was.
        nudged = {name: _nudged(np.asarray(values[name]), 1e-7 / np.sqrt(n)) for n, name in enumerate(names, 1)}
        try:
            return not _same(numbers_of(next(bind_each(model, data, values | nudged, chain))), numbers_of(bound))
        except (ValueError, RuntimeError):  # a nudge may leave its parameter's support
            return len(names) > 1 and any(is_moved_by([name]) for name in names)

    return bool(values) and is_moved_by(list(values))


def _nudged(value: np.ndarray, share: float) -> np.ndarray:
    return np.where(value == 0, share / 1000, value * (1 - share))


def _expectations(bound: Bound, reference: Bound) -> tuple[np.ndarray, ...]:
    """The moves of `bound`, and the scores that it gives to the observations of `reference`."""
    assert isinstance(bound.origin, Declaration) and isinstance(reference.origin, Declaration)
    with isolated(), torch.no_grad():
        scores = replace(bound.origin, observed=reference.origin.observed).scores()[0]
    return bound.chain.moves.A, as_numpy(scores)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=True)


def _each_part_shifted(data: Any) -> Iterator[Any]:
    """Copies of the data, each with one array or column moved on by a row."""
    if isinstance(data, pd.DataFrame):
        for name in data.columns:
            (altered := data.copy())[name] = np.roll(data[name].to_numpy(), 1)
            yield altered
    elif isinstance(data, pd.Series):
        yield pd.Series(np.roll(data.to_numpy(), 1), data.index, name=data.name)
    elif isinstance(data, np.ndarray | torch.Tensor) and data.ndim:
        roll = torch.roll if torch.is_tensor(data) else np.roll
        if data.ndim == 1 or data.shape[-1] > _MOST_PARTS:
            yield roll(data, 1, -1)
            return
        for column in range(data.shape[-1]):
            (altered := data * 1)[..., column] = roll(data[..., column], 1)
            yield altered
        if len(data) == 1:
            yield roll(data, 1, -1)
    elif isinstance(data, dict):
        yield from (data | {key: part} for key in data for part in _each_part_shifted(data[key]))
    elif isinstance(data, list | tuple) and data and np.isscalar(data[0]):
        yield type(data)([data[-1], *data[:-1]])
    elif isinstance(data, list | tuple):
        build = getattr(data, "_make", type(data))
        for place, part in enumerate(data[:_MOST_PARTS]):
            yield from (build([*data[:place], new, *data[place + 1 :]]) for new in _each_part_shifted(part))
