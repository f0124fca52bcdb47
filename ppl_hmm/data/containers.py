"""Lists, arrays, tensors, strings and pandas objects, read as sequences."""

from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.steps import Steps, offsets_of

_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".json", ".xlsx", ".parquet", ".fa", ".fasta", ".npy")
_NUMBERS = (int, float, np.number, np.bool_)
_SEQUENCES = (list, range, np.ndarray, torch.Tensor, pd.Series, pd.DataFrame, pd.Index)


class AmbiguousShape(ValueError):
    """A table could be several sequences, or one with several values a step."""


def as_array(values: Any, argument: str = "data") -> np.ndarray:
    """One sequence as an array, copied only if it must be. Missing entries become NaN or None."""
    if type(values) is np.ndarray and values.ndim and values.dtype.isnative:
        return values
    if isinstance(values, list | tuple):
        return _from_list(values, argument)
    if isinstance(values, str):
        if len(values) < 500 and values.lower().endswith(_FILE_ENDINGS):
            raise ValueError(
                f"{argument}: {values!r} looks like a file's name. Read the file first, as with pd.read_csv; "
                "or to use these letters as symbols, pass them as a list."
            )
        return np.frombuffer(values.encode("utf-32-le"), "<U1")
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif isinstance(values, pd.Series | pd.Index | pd.DataFrame):
        dtypes = values.dtypes if isinstance(values, pd.DataFrame) else [values.dtype]
        is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
        values = values.to_numpy() if is_plain else values.astype(object).to_numpy()
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)
    elif isinstance(values, Iterable) and not isinstance(values, Mapping | Set | bytes):
        if not hasattr(values, "__array__"):
            return _from_list(list(values), argument)
    elif not hasattr(values, "__array__"):
        raise TypeError(
            f"{argument}: expected a list, array, tensor, string or Series, got {type(values).__name__}. "
            "Put a single value in a list, and pass several sequences as a list of lists."
        )
    array = np.asarray(values)
    if array.ndim == 0:
        raise TypeError(f"{argument}: expected a sequence, got the single value {array.item()!r}. Put it in a list.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_list(values: Any, argument: str) -> np.ndarray:
    kinds = set(map(type, values))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return np.array(values)
    if any(issubclass(kind, _SEQUENCES) for kind in kinds):
        if any(map(is_sequence, values)):
            return _from_rows(values, argument)
        values = [
            None if value is np.ma.masked else value.item() if hasattr(value, "item") else value for value in values
        ]
    return np.fromiter(values, object, len(values))


def _from_rows(rows: Any, argument: str) -> np.ndarray:
    arrays = {step: as_array(row, argument) for step, row in enumerate(rows) if _is_row(row) or not pd.isna(row)}
    first = next(iter(arrays))
    for step, array in arrays.items():
        if array.shape != arrays[first].shape:
            raise ValueError(
                f"{argument}: row {step} has shape {array.shape}, but row {first} has {arrays[first].shape}. "
                "Give every row the same number of values, with None for those missing."
            )
    missing = np.full(arrays[first].shape, np.nan)
    return _joined([arrays.get(step, missing)[None] for step in range(len(rows))])


def is_sequence(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) and getattr(value, "ndim", 1) > 0


def _is_row(value: Any) -> bool:
    return isinstance(value, tuple) or is_sequence(value)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    kinds = {array.dtype.kind for array in arrays}
    # NumPy would turn numbers into text to join them to text.
    return np.concatenate(arrays, dtype=None if len(kinds) == 1 or kinds <= set("biuf") else object)


def _holds_sequences(values: Any, event_dim: int) -> bool:
    if isinstance(values, pd.Series | np.ndarray):
        if values.dtype != object or values.ndim != 1:
            return False
    elif not isinstance(values, list | tuple):
        return False
    first: Any = next((value for value in values if _is_row(value) or not pd.isna(value)), None)
    if not is_sequence(first):
        return False
    if event_dim == 0:
        return True
    return len(first) == 0 or getattr(first, "ndim", 1) > 1 or (isinstance(first, list) and any(map(_is_row, first)))


def _shaped(array: np.ndarray, event_dim: int, argument: str, columns: tuple[Any, ...] | None = None) -> np.ndarray:
    """Check one sequence's shape against the emission's."""
    if event_dim == 0 and array.shape[1:] == (1,):
        return array[:, 0]
    if event_dim == 1 and array.ndim == 1:
        holds_rows = array.dtype == object and any(map(_is_row, array))
        return _from_rows(array, argument) if holds_rows else array[:, None]
    if array.ndim == event_dim + 1:
        return array
    if event_dim == 0 and columns and all(isinstance(name, str) for name in columns):
        raise AmbiguousShape(
            f"{argument}: name the observed column with Sequences(frame, columns=...); a Formula can read the others. "
            f"This emission takes one value a step, so the columns {list(columns)!r:.200} are ambiguous. To observe "
            "them all use MultivariateNormal or Independent. If each row is a sequence, pass list(np.asarray(data))."
        )
    if event_dim == 0 and array.ndim == 2:
        raise AmbiguousShape(
            f"{argument}: shape {array.shape} is ambiguous, as this emission takes one value a step. For "
            f"{len(array)} sequences of {array.shape[1]} steps pass list(np.asarray(data)), or give lengths=. "
            f"For one sequence of {array.shape[1]} values a step use MultivariateNormal, or pick a column: "
            "Sequences(frame, columns=...)."
        )
    raise ValueError(
        f"{argument}: expected {event_dim + 1} dimension(s), steps first, got shape {array.shape}. "
        "Pass several sequences as a list."
    )


def read_values(values: Any, lengths: Any, event_dim: int, argument: str = "data") -> Steps:
    """Read one sequence or several, for an emission whose values have `event_dim` dimensions."""
    if isinstance(values, Iterator | ValuesView):
        values = list(values)
    if lengths is None and _holds_sequences(values, event_dim):
        return _read_several(list(values), event_dim, argument)
    array = as_array(values, argument)
    is_frame = isinstance(values, pd.DataFrame)
    columns = tuple(values.columns) if is_frame else None
    index = values.index if is_frame or isinstance(values, pd.Series) else None
    if lengths is None and event_dim and array.ndim == event_dim + 2:
        lengths = np.full(len(array), array.shape[1])
    if lengths is None:
        return Steps(
            _shaped(array, event_dim, argument, columns), np.array([0, len(array)]), False, index=index, columns=columns
        )
    lengths = read_lengths(lengths)
    offsets = offsets_of(lengths)
    is_column = event_dim == 0 and array.shape[1:] == (1,) and offsets[-1] == len(array)
    if array.ndim >= event_dim + 2 and not is_column:
        check_padded(array.shape, lengths)
        array, index, columns = array[np.arange(array.shape[1]) < lengths[:, None]], None, None
    elif offsets[-1] != len(array):
        raise ValueError(
            f"lengths: they sum to {offsets[-1]}, but {argument} has {len(array)} steps. Give the length of each "
            "sequence, with the sequences end to end or as the rows of a padded array."
        )
    return Steps(_shaped(array, event_dim, argument, columns), offsets, True, index=index, columns=columns)


def read_lengths(lengths: Any) -> np.ndarray:
    array = as_array([lengths] if np.ndim(lengths) == 0 else lengths, "lengths")
    if (
        array.ndim != 1
        or array.dtype.kind not in "iuf"
        or not np.all((array >= 0) & (array < 2**48) & (array == np.floor(array)))
    ):
        raise ValueError(f"lengths: expected a whole number of steps, 0 or more, for each sequence, got {array}.")
    return array.astype(np.int64)


def check_padded(shape: tuple[int, ...], lengths: np.ndarray) -> None:
    if len(lengths) != shape[0] or lengths.max(initial=0) > shape[1]:
        raise ValueError(
            f"lengths: padded data of shape {tuple(shape)} need {shape[0]} lengths of at most {shape[1]}, "
            f"got {len(lengths)}, the longest {lengths.max(initial=0)}."
        )


def _read_several(sequences: list[Any], event_dim: int, argument: str) -> Steps:
    kinds = set(map(type, sequences))
    if kinds <= {np.ndarray, list} and (joined := _joined_quickly(sequences, kinds, event_dim)) is not None:
        return Steps(joined, offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences))), True)
    index = columns = None
    if kinds == {pd.DataFrame}:
        columns = tuple(sequences[0].columns)
        sequences = [frame[list(columns)] if set(frame.columns) == set(columns) else frame for frame in sequences]
    if kinds <= {pd.Series, pd.DataFrame}:
        index = pd.concat(sequences, keys=range(len(sequences)), names=["sequence"]).index
    arrays = [
        _shaped(as_array(sequence, name := f"{argument}, sequence {number}"), event_dim, name)
        for number, sequence in enumerate(sequences)
    ]
    if len(shapes := {array.shape[1:] for array in arrays if len(array)}) > 1:
        raise ValueError(f"{argument}: every sequence needs the same number of values a step, got {sorted(shapes)}.")
    return Steps(_joined(arrays), offsets_of([len(array) for array in arrays]), True, index=index, columns=columns)


def _joined_quickly(sequences: list[Any], kinds: set[type], event_dim: int) -> np.ndarray | None:
    """Thousands of short sequences, with no Python call for each. None if they need a closer look."""
    try:
        if kinds == {list}:
            values: list[Any] = []
            for sequence in sequences:
                values += sequence
            joined = as_array(values)
        else:
            joined = np.concatenate(sequences)
    except (TypeError, ValueError):
        return None
    is_clean = kinds == {list} or joined.dtype.kind in "biuf"
    return joined if is_clean and joined.ndim == event_dim + 1 else None
