"""The exact verbs on a Dask bag. Each worker answers for its own sequences."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ppl_hmm.data.bags import Partition, Partitions
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import distinct_values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import binder_for, check_model
from ppl_hmm.queries.gpu import Device, gpu_named
from ppl_hmm.queries.params import count_of, first_of, read_params
from ppl_hmm.queries.results import Path, Probabilities, checked_sequence


def outline_of_bag(partitions: Partitions, model: HMM) -> Steps:
    """A few steps from which a model learns the same symbols or columns as from all."""
    lacks_symbols = getattr(model.emission, "symbols", ()) is None
    symbols, shapes, columns = zip(*partitions.gather(partial(_outline, lacks_symbols)))
    if not lacks_symbols:
        return Steps(np.zeros((1, *shapes[0])), np.array([0, 1]), True, columns=columns[0])
    distinct = np.fromiter(dict.fromkeys(symbol for part in symbols for symbol in part) or [None], object)
    # Repeated, as values that hardly ever repeat are refused as symbols.
    values = np.resize(distinct, min(3 * len(distinct), len(partitions.steps.values)))
    return Steps(values, np.array([0, len(values)]), True)


def _outline(with_symbols: bool, partition: Partition) -> tuple[Any, ...]:
    steps = partition.steps
    return distinct_values(steps.values) if with_symbols else [], steps.values.shape[1:], steps.columns


class OnBag:
    """A model and its parameters, which mean the same in every partition of a bag."""

    def __init__(self, model: Any, bag: Any, params: Any, chain: str | None, device: Device, executor: Any) -> None:
        check_model(model, chain)
        if not isinstance(model, HMM):
            raise TypeError("data: a program reads all its data at once, so it cannot take a Dask bag. Use an HMM.")
        self._parts = parts = Partitions.of(bag, model.emission.event_dim, model.states, executor)
        self._params, self._device, first = (params := read_params(params)), device, first_of(params)
        model = model.with_coords(first.coords)
        if isinstance(model, StructuredHMM):
            coords = parts.gather(partial(_coords_taken, model, first))
            if differing := [name for name in coords[0] if any(own.get(name) != coords[0][name] for own in coords)]:
                raise ValueError(
                    f"model: it takes its {differing[0]} from the data, and the bag's partitions differ in that. "
                    "Pass a Fit or a posterior as params, or use model.resolve(some data)."
                )
        elif model.moves_by_step:
            raise ValueError("A: a Dask bag needs one matrix for all steps, or a Formula.")
        elif model.emission.event_dim or model.emission.shapes(1) is None:
            outline = outline_of_bag(parts, model)
            model = model.with_coords(model.fixed_at(first, outline).adapted(outline).coords())
        self._model = model

    def log_likelihood(self, by_sequence: bool) -> Any:
        found = self._parts.gather(partial(_log_likelihoods, self._model, self._params, self._device, by_sequence))
        log_count = np.log(count_of(self._params))
        if by_sequence:
            return self._parts.by_sequence([part - log_count for part in found])
        return float(np.logaddexp.reduce(np.sum(found, 0)) - log_count)

    def result_of(self, verb: Callable[..., Path | Probabilities]) -> Any:
        return OnWorkers(self._parts.mapped(partial(verb, self._model, params=self._params, device=self._device)))


def _coords_taken(model: StructuredHMM, params: Any, partition: Partition) -> dict[str, list[Any]]:
    return model.fixed_at(params, partition.steps).coords()


def _log_likelihoods(model: HMM, params: Any, device: Device, by_sequence: bool, partition: Partition) -> np.ndarray:
    """Each draw's total, or each sequence's log of the sum over the draws."""
    batches = batches_of(binder_for(model, partition, params, None), gpu_named(device))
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

    def __getitem__(self, number: int) -> Path | Probabilities:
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
    return result[number]


def _without_data(result: Any) -> tuple[Any, Any]:
    return replace(result, _steps=None), result._steps.index
