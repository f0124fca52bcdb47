"""The exact verbs on a Dask bag. Each worker answers for its own sequences."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ppl_hmm.data.bags import Partition, Partitions
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import distinct_values
from ppl_hmm.engine.binding import bind, kind_of
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.gpu import Device, gpu_named
from ppl_hmm.engine.params import count_of, first_of, read_params
from ppl_hmm.engine.results import Path, Probabilities, checked_sequence
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.links import is_by_step
from ppl_hmm.model.parameters import Params


def sized_by_bag(model: HMM, partitions: Partitions, params: Params | None = None) -> HMM:
    """With the symbols, columns and codings that it would take from all the data."""
    symbols, firsts, columns = zip(*partitions.gather(partial(_outline, model)))
    if not model.emission.column_kinds():  # it is still to learn how many columns there are
        model = model.with_coords({"feature": list(columns[0] or range(firsts[0].shape[1]))})
        symbols = tuple(own[0] for own in partitions.gather(partial(_outline, model)))
    kinds, values = model.emission.column_kinds(), firsts[0]
    if lacking := [place for place, kind in enumerate(kinds) if kind.symbols == ()]:
        distinct = [
            list(dict.fromkeys(s for part in symbols for s in part[place])) or [None] for place in range(len(lacking))
        ]
        # Repeated, as values that hardly ever repeat are refused as symbols.
        values = np.array(values, object).repeat(min(3 * max(map(len, distinct)), len(partitions.steps.values)), 0)
        own = list(
            model.emission.columns_in(Steps(values, np.array([0, len(values)]), True, columns=columns[0])).values()
        )
        for place, found in zip(lacking, distinct):
            own[place][:] = np.resize(np.fromiter(found, object), len(values))
    outline = Steps(values, np.array([0, len(values)]), True, columns=columns[0])
    model = model.with_coords(model.fixed_at(params or {}, outline).coords())
    if not model.formulas or model.codings:
        return model
    coords = partitions.gather(partial(_coords_taken, model))
    learned = [
        {name: [coding | {"means": None, "ranges": None} for coding in own] for name, own in each.codings.items()}
        for each in map(model.with_coords, coords)
    ]
    if any(own != learned[0] for own in learned):
        raise ValueError(
            "model: it takes its coding from the data, and the bag's partitions differ in that. "
            "Pass a Fit or a posterior as params, or use model.resolve(some data)."
        )
    return model.with_coords(coords[0])


def _outline(model: HMM, partition: Partition) -> tuple[Any, ...]:
    """The distinct values of each column whose symbols are lacking, the first step, and the columns' names."""
    steps, columns = (
        partition.steps,
        zip(model.emission.column_kinds(), model.emission.columns_in(partition.steps).values()),
    )
    return (
        [distinct_values(own) for kind, own in columns if kind.symbols == ()],
        np.array(steps.values[:1]),
        steps.columns,
    )


def _coords_taken(model: HMM, partition: Partition) -> dict[str, list[Any]]:
    return model.laid_out(partition.steps)[0].coords()


class OnBag:
    """A model and its parameters, which mean the same in every partition of a bag."""

    def __init__(self, model: Any, bag: Any, params: Any, chain: str | None, device: Device, executor: Any) -> None:
        if kind_of(model, chain) is not BoundHMM:
            raise TypeError("data: a program reads all its data at once, so it cannot take a Dask bag. Use an HMM.")
        if model.transitions.is_continuous:
            raise TypeError("data: a Dask bag holds no times, which continuous time needs. Pass a Sequences in memory.")
        self._parts = parts = Partitions.of(bag, model.emission.event_dim, model.states, executor)
        self._params, self._device, first = (params := read_params(params)), device, first_of(params)
        if any(map(is_by_step, model.moved.values())):
            raise ValueError("A: a Dask bag needs one matrix for all steps, or a Formula.")
        self._model = sized_by_bag(model.with_coords(first.coords), parts, first)

    def log_likelihood(self, by_sequence: bool) -> Any:
        found = self._parts.gather(partial(_log_likelihoods, self._model, self._params, self._device, by_sequence))
        log_count = np.log(count_of(self._params))
        if by_sequence:
            return self._parts.by_sequence([part - log_count for part in found])
        return float(np.logaddexp.reduce(np.sum(found, 0)) - log_count)

    def result_of(self, verb: Callable[..., Path | Probabilities]) -> Any:
        return OnWorkers(self._parts.mapped(partial(verb, self._model, params=self._params, device=self._device)))


def _log_likelihoods(model: HMM, params: Any, device: Device, by_sequence: bool, partition: Partition) -> np.ndarray:
    """Each draw's total, or each sequence's log of the sum over the draws."""
    batches = bind(model, partition, params).batches(gpu_named(device))
    if not by_sequence:
        return np.concatenate([batch.totals() for batch in batches])
    return np.logaddexp.reduce([np.logaddexp.reduce(b.first.weighted(b.log_likelihoods())) for b in batches])


class OnWorkers:
    """A `Path` or `Probabilities` that stays on the workers until its arrays are read.

    `log_prob` and `result[i]` fetch no more than themselves, and `to_bag()` nothing.
    """

    def __init__(self, results: Partitions) -> None:
        self._results = results
        if None not in (log_probs := results.gather(_log_prob)):  # which also raises any fault in the data now
            self.log_prob = sum(log_probs)

    def __len__(self) -> int:
        return self._results.steps.count

    def __getitem__(self, number: Any) -> Path | Probabilities:
        if not isinstance(number, int | np.integer):  # only the workers know the names
            return self._whole[number]
        number = checked_sequence(number, len(self))
        for place, rows in enumerate([] if "_whole" in vars(self) else self._results.sequences):
            if rows.start <= number < rows.stop:
                return self._results.only(place).gather(_sequence, [number - rows.start])[0]
        return self._whole[number]  # which is here already, or an empty sequence

    def __iter__(self) -> Iterator[Path | Probabilities]:
        return iter(self._whole)

    def __getattr__(self, name: str) -> Any:
        if name not in ("path", "states", "probs", "lengths", "to_frame"):
            raise AttributeError(f"The result has no attribute {name!r}.")
        return getattr(self._whole, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return replace, (self._whole,)

    def __repr__(self) -> str:
        return f"A result for {len(self)} sequences, on the workers"

    def compute(self) -> Path | Probabilities:
        return self._whole

    def to_bag(self) -> Any:
        """A bag with the result for each sequence."""
        return self._results.mapped(list).to_bag()

    @cached_property
    def _whole(self) -> Path | Probabilities:
        parts, indexes = zip(*self._results.gather(_without_data))
        index = None if any(index is None for index in indexes) else indexes[0].append(list(indexes[1:]))
        whole = replace(parts[0], _steps=replace(self._results.steps, index=index))
        if isinstance(whole, Probabilities):
            return replace(whole, probs=np.concatenate([part.probs for part in parts]))
        path, log_probs = np.concatenate([part.path for part in parts]), [part._log_probs for part in parts]
        return replace(whole, path=path, log_prob=self.log_prob, _log_probs=self._results.by_sequence(log_probs))


def _log_prob(result: Path | Probabilities) -> float | None:
    return getattr(result, "log_prob", None)


def _sequence(result: Path | Probabilities, number: int) -> Path | Probabilities:
    return result._at(number)


def _without_data(result: Any) -> tuple[Any, Any]:
    return replace(result, _steps=None), result._steps.index
