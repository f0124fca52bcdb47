"""Whether a program's transitions or emissions depend on its own earlier observations."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import isolated
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.params import first_of
from ppl_hmm.engine.programs.declared import changes_by_step
from ppl_hmm.engine.programs.loops import AsAtFirst, loop_of
from ppl_hmm.graphs.loop_chain import LoopChain

_MOST_PARTS = 64


def is_lagged(bound: Any) -> bool:
    """A `BoundProgram` is put to the test: it is lagged if shuffling one part of its data changes both what
    the chain observes and what it expects. A lag that the user computed beforehand looks like any other covariate."""
    if observes_residuals(bound):
        return True
    if (loop := loop_of(bound.declaration())) is not None:
        return _is_loop_lagged(bound, AsAtFirst(loop.sites))
    if not changes_by_step(bound.declaration()):
        return False
    expected = _expectations(bound, bound)
    for altered in _each_part_shifted(bound.data):
        with suppress(ValueError, IndexError, RuntimeError):  # lengths, say, cannot be shuffled
            other = bound.of(bound.source, altered, first_of(bound.params), bound.name)
            is_changed = np.array_equal(other.steps.offsets, bound.steps.offsets) and not _same(
                other.numbers, bound.numbers
            )
            if is_changed and not all(map(_same, _expectations(other, bound), expected)):
                return True
    return False


def _is_loop_lagged(given: Any, as_at_first: AsAtFirst) -> bool:
    def bound_to(data: Data) -> tuple[Any, tuple[np.ndarray, ...]]:
        as_at_first.own.clear()
        bound = given.of(as_at_first(given.source), data, first_of(given.params), None)
        return bound, _expectations(bound, bound)

    bound, (transitions, log_probs) = bound_to(given.data)
    for altered in _each_part_shifted(given.data):
        with suppress(ValueError, IndexError, RuntimeError):
            other, (other_transitions, other_log_probs) = bound_to(altered)
            if as_at_first.is_changed and np.array_equal(other.steps.offsets, bound.steps.offsets):
                both = bound.is_seen & other.is_seen  # a loop may skip the site of a missing value
                if not (_same(other_transitions, transitions) and _same(other_log_probs[both], log_probs[both])):
                    return True
    return False


def observes_residuals(bound: Any) -> bool:
    """Whether the observations depend on the parameters, as `obs=y[1:] - slope * y[:-1]` does."""
    if isinstance(declaration := bound.declaration(), LoopChain) and loop_of(declaration) is None:
        return False  # its trace shows that they are constant
    values = first_of(bound.params)

    def is_moved_by(names: list[str]) -> bool:
        # Each by its own share, so that no difference or ratio of two stays as it was.
        nudged = {name: _nudged(np.asarray(values[name]), 1e-7 / np.sqrt(n)) for n, name in enumerate(names, 1)}
        try:
            return not _same(bound.of(bound.source, bound.data, values | nudged, bound.name).numbers, bound.numbers)
        except (ValueError, RuntimeError):  # a nudge may leave its parameter's support
            return len(names) > 1 and any(is_moved_by([name]) for name in names)

    return bool(values) and is_moved_by(list(values))


def _nudged(value: np.ndarray, share: float) -> np.ndarray:
    return np.where(value == 0, share / 1000, value * (1 - share))


def _expectations(bound: Any, reference: Any) -> tuple[np.ndarray, ...]:
    """The transitions of `bound`, and the scores that it gives to the observations of `reference`."""
    declaration = replace(bound.declaration(), observed=reference.declaration().observed)
    with isolated(), torch.no_grad():
        log_probs = declaration.log_probs()[0]
    return bound.first.chain.transitions.A, as_numpy(log_probs)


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
