"""A Dask bag of sequences, read and kept on the workers that hold it."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import read_several
from ppl_hmm.data.sequences import Sequences
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import Alphabet, distinct_values
from ppl_hmm.kernels.threads import one_thread


def is_client(executor: Any) -> bool:
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client)


def client_for(executor: Any) -> Any:
    if is_client(executor):
        return executor
    if executor is not None:
        raise TypeError(f"executor: a Dask bag needs a Dask client, got {type(executor).__name__}.")
    import distributed

    try:
        return distributed.get_client()
    except ValueError:
        raise ValueError(
            "data: a Dask bag needs workers. Start them with dask.distributed.Client(), or pass bag.compute()."
        ) from None


@dataclass
class _Held:
    value: Any
    size: int

    def __sizeof__(self) -> int:
        """Dask moves what it takes to be small to whichever worker is idle."""
        return self.size


@dataclass(frozen=True)
class Partitions:
    """A value on a worker for each partition that has steps. If a worker dies, Dask makes its values again."""

    client: Any
    held: list[Any]  # futures
    steps: Steps  # the lengths and weights of all the sequences, with no values
    sequences: list[slice]  # of each partition

    @classmethod
    def of(cls, bag: Any, event_dim: int, states: Alphabet, executor: Any) -> "Partitions":
        """Each value is the partition's `Sequences`."""
        import dask

        client, parts = client_for(executor), enumerate(bag.to_delayed())
        held = client.compute([dask.delayed(_read)(part, number, event_dim) for number, part in parts])
        lengths, weights = zip(*_in_order(client, client.map(_layout, held)))
        if not any(map(np.any, lengths)):
            raise ValueError("data: expected at least one step, but the bag is empty.")
        offsets, firsts = offsets_of(np.concatenate(lengths)), offsets_of(list(map(len, lengths))).tolist()
        steps = Steps(np.empty((offsets[-1], 0)), offsets, True)
        if any(part is not None for part in weights):
            steps.weights = np.concatenate([np.ones(len(n)) if w is None else w for n, w in zip(lengths, weights)])
        kept = [number for number, part in enumerate(lengths) if part.any()]
        found = cls(client, [held[n] for n in kept], steps, [slice(*firsts[n : n + 2]) for n in kept])
        return found.mapped(_numbered, found.sequences)._with_labels_among(states)

    @property
    def firsts(self) -> list[int]:
        """The place of each partition's first step among all."""
        return [int(self.steps.offsets[rows.start]) for rows in self.sequences]

    def _with_labels_among(self, states: Alphabet) -> "Partitions":
        """Labels are read as names, or else as numbers. That choice is made once, from the labels of all."""
        if states.is_range or not (found := dict.fromkeys(chain.from_iterable(self.gather(_labels)))):
            return self
        numbers = states.states_in(np.fromiter(found, object), "labels", lambda _: "somewhere in the bag")
        if all(states.number_of(label) == number for label, number in zip(found, numbers)):
            return self
        return self.mapped(partial(_renamed, {label: states[number] for label, number in zip(found, numbers)}))

    def by_sequence(self, parts: list[np.ndarray]) -> np.ndarray:
        """Join each partition's values for its sequences. Those of a partition with no steps are zero."""
        joined = np.zeros(self.steps.count)
        for rows, part in zip(self.sequences, parts):
            joined[rows] = part
        return joined

    def only(self, place: int) -> "Partitions":
        return replace(self, held=[self.held[place]], sequences=[self.sequences[place]])

    def to_bag(self) -> Any:
        """Each value must be a list."""
        import dask.bag

        return dask.bag.from_delayed([dask.delayed(attrgetter("value"))(held) for held in self.held])

    def mapped(self, function: Callable[..., Any], *each: Iterable[Any]) -> "Partitions":
        """Keep `function(value, *its own of each)` on the workers."""
        return replace(self, held=self._submit(_keeping, function, each))

    def gather(self, function: Callable[..., Any], *each: Iterable[Any]) -> list[Any]:
        """Bring `function(value, *its own of each)` here."""
        return _in_order(self.client, self._submit(_applying, function, each))

    def _submit(self, wrapper: Any, function: Callable[..., Any], each: tuple[Iterable[Any], ...]) -> list[Any]:
        if self.client.status != "running":
            raise RuntimeError("This result lay on workers whose client has closed. Call its .compute() before that.")
        # Dask would search plain arguments for tasks, and rebuild their tuples.
        own = [_Arguments(*arguments) for _, *arguments in zip(self.held, *each)]
        return self.client.map(partial(wrapper, function), self.held, own, key="ppl_hmm", pure=False)


class _Arguments:
    def __init__(self, *values: Any) -> None:
        self.values = values


def _applying(function: Callable[..., Any], held: _Held, arguments: _Arguments) -> Any:
    with one_thread():  # Dask gives a worker as many tasks as it has cores
        return function(held.value, *arguments.values)


def _keeping(function: Callable[..., Any], held: _Held, arguments: _Arguments) -> _Held:
    value = _applying(function, held, arguments)
    arrays = [field for field in getattr(value, "__dict__", {}).values() if isinstance(field, np.ndarray)]
    return _Held(value, held.size + sum(array.nbytes for array in arrays))


def _in_order(client: Any, futures: list[Any]) -> list[Any]:
    try:
        return client.gather(futures)
    except ValueError:  # of several faults in the data, name the first
        return [future.result() for future in futures]


class Partition(Sequences):
    """Steps that have been read already."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self._read = steps, {steps.values.ndim - 1: steps}


def _read(items: Iterable[Any], number: int, event_dim: int) -> _Held:
    argument, items = f"data, partition {number}", list(items)
    if len(items) > 20 and all(isinstance(item, str) and len(item) == 1 for item in items):
        raise ValueError(
            f"{argument}: each item must be a sequence, but all are single letters. "
            "A partition is a list of sequences, even if it has only one."
        )
    if any(isinstance(item, Sequences) for item in items):
        parts = [
            i.read(event_dim) if isinstance(i, Sequences) else read_several([i], event_dim, argument) for i in items
        ]
        steps = joined(parts)
    else:
        steps = read_several(items, event_dim, argument) if items else Steps(np.zeros(0), np.zeros(1, int), True)
    return _Held(Partition(steps), steps.values.nbytes)


def _layout(held: _Held) -> tuple[np.ndarray, np.ndarray | None]:
    return held.value.steps.lengths, held.value.steps.weights


def _numbered(partition: Partition, rows: slice) -> Partition:
    """Number the sequences by their place in the whole bag."""
    steps = replace(partition.steps)
    if steps.names is None:
        steps.names = pd.RangeIndex(rows.start, rows.stop)
    if isinstance(steps.index, pd.MultiIndex) and steps.frame is None and steps.index.names[0] == "sequence":
        steps.index = steps.index.set_levels(steps.index.levels[0] + rows.start, level=0)
    return Partition(steps)


def _labels(partition: Partition) -> list[Any]:
    return [] if partition.steps.labels is None else distinct_values(partition.steps.labels)


def _renamed(names: dict[Any, Any], partition: Partition) -> Partition:
    labels = partition.steps.labels
    return (
        partition
        if labels is None
        else Partition(replace(partition.steps, labels=pd.Series(labels).map(names).to_numpy()))
    )


def joined(parts: list[Steps]) -> Steps:
    """Several `Steps`, end to end. Names, an index or covariates are kept if all have them."""
    if len(parts) == 1:
        return replace(parts[0], several=True)
    if len(found := {part.columns for part in parts if part.columns}) > 1:
        raise ValueError(
            f"data: every sequence needs the same columns in the same order, got {sorted(found, key=str)}."
        )

    def end_to_end(field: str, lacking: Callable[[Steps], np.ndarray]) -> np.ndarray | None:
        given = [getattr(part, field) for part in parts]
        filled = [lacking(part) if values is None else values for part, values in zip(parts, given)]
        return (
            None if all(values is None for values in given) else read_several(filled, filled[0].ndim - 1, field).values
        )

    def appended(field: str) -> pd.Index | None:
        first, *rest = given = [getattr(part, field) for part in parts]
        return None if any(index is None for index in given) else first.append(rest)

    steps = replace(
        parts[0],
        values=end_to_end("values", lambda part: part.values),  # type: ignore[arg-type]
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        several=True,
        labels=end_to_end("labels", lambda part: np.full(len(part.values), np.nan)),
        weights=end_to_end("weights", lambda part: np.ones(part.count)),
        names=appended("names"),
        index=appended("index"),
        times=appended("times"),
        frame=None,
        rows=None,
    )
    if len(frames := [part.frame for part in parts if part.frame is not None]) == len(parts):
        rows = [np.arange(len(part.values)) if part.rows is None else part.rows for part in parts]
        firsts = offsets_of(list(map(len, frames)))
        steps.frame = pd.concat(frames)
        steps.rows = np.concatenate([np.where(own < 0, -1, own + first) for own, first in zip(rows, firsts)])
    return steps
