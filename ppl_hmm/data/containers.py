"""Lists, arrays, tensors, strings and pandas objects, read as sequences."""

import operator
import re
import struct
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import is_blank

_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".json", ".xlsx", ".parquet", ".fa", ".fasta", ".npy")
_NUMBERS = (int, float, np.number, np.bool_)
_SEQUENCES = (list, range, np.ndarray, torch.Tensor, pd.Series, pd.DataFrame, pd.Index)
_ITERATED = (Iterator, ValuesView)
_FOR_COLUMNS = (
    "MultivariateNormal, or Independent with a family for each column, or pick one: Sequences(frame, columns=...)."
)


class AmbiguousShape(ValueError):
    """A table could be several sequences, or one with several values a step."""


@dataclass(slots=True)
class Columns:
    """Some of a DataFrame's. A new frame of them would take longer to build than a short sequence takes to decode."""

    names: tuple[Any, ...]
    each: list[pd.Series]


def is_bag(data: Any) -> bool:
    return "dask.bag" in sys.modules and isinstance(data, sys.modules["dask.bag"].Bag)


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
    if isinstance(values, bytes | bytearray):
        return np.frombuffer(values, "S1")
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif isinstance(values, pd.Series | pd.Index | pd.DataFrame):
        values = _from_pandas(values)
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)
    elif is_bag(values):
        raise TypeError(
            f"{argument}: only log_likelihood, filter, smooth, viterbi, fit and sample_posterior take a Dask bag. "
            "Anything else needs the data here: pass bag.compute(). For labels or weights, fill the bag with Sequences."
        )
    elif isinstance(values, Iterable) and not isinstance(values, Mapping | Set):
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


def _from_pandas(values: pd.Series | pd.Index | pd.DataFrame) -> np.ndarray:
    if isinstance(values, pd.DataFrame):
        if all(isinstance(dtype, np.dtype) and dtype.kind not in "mM" for dtype in set(values.dtypes)):
            return values.to_numpy()
        return _side_by_side([column for _, column in values.items()])
    if isinstance(values.dtype, np.dtype) and values.dtype.kind not in "mM":
        return values.to_numpy()
    if values.dtype.kind == "f":
        return values.to_numpy(np.float64, na_value=np.nan)
    # Text, dates, categories and nullable integers: a Python object is made only for each distinct value.
    codes, found = values.factorize()
    if found.dtype.kind in "biu" and (codes >= 0).all():
        return np.asarray(found)[codes]
    return np.append(found.astype(object).to_numpy(), np.nan)[codes]


def _side_by_side(columns: list[pd.Series]) -> np.ndarray:
    arrays = [_from_pandas(column)[:, None] for column in columns]
    if len({array.dtype.kind == "b" for array in arrays}) > 1:  # as symbols, True and False must not become numbers
        arrays = [array.astype(object) for array in arrays]
    return arrays[0] if len(arrays) == 1 else _joined(arrays, axis=1)


def _packed(values: Any) -> np.ndarray | None:
    """A list of Python's own numbers, at four times the speed of NumPy. Their sum is of any other type among them."""
    kind = type(values[0]) if values else None
    try:
        code = "q" if kind is int else "d" if kind is float and type(sum(values)) is float else None
        return None if code is None else np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), kind)
    except (TypeError, ValueError, OverflowError, RuntimeError, struct.error):
        return None


def _from_list(values: Any, argument: str) -> np.ndarray:
    if (packed := _packed(values)) is not None:
        return packed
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


def _flattened(lists: Any) -> list[Any]:
    return reduce(operator.iadd, lists, [])


def _from_rows(rows: Any, argument: str) -> np.ndarray:
    if set(map(type, rows)) <= {list, tuple} and len(set(map(len, rows))) == 1:
        with suppress(TypeError, ValueError):  # the way below says which row is at fault
            flat = _from_list(_flattened(rows), argument)
            return flat.reshape(len(rows), len(rows[0]), *flat.shape[1:])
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


def without_unnamed(frame: pd.DataFrame, taken: Container[Any] = ()) -> pd.DataFrame:
    """pandas makes up a heading for the empty column after a trailing comma, and for an index that was saved."""
    unnamed = [name for name in frame.columns if re.fullmatch(r"Unnamed: \d+", str(name)) and name not in taken]
    for name in unnamed:
        if not is_blank(as_array(frame[name])).all():
            raise ValueError(
                f"data: the column {name!r} has no heading, so it may be row numbers. Read the file with index_col=0, "
                "or name the observed columns with Sequences(frame, columns=...)."
            )
    return frame.drop(columns=unnamed) if unnamed else frame


def _joined(arrays: list[np.ndarray], axis: int = 0) -> np.ndarray:
    arrays = [array for array in arrays if array.shape[axis]] or arrays[:1]
    kinds = {array.dtype.kind for array in arrays}
    # NumPy would turn numbers into text to join them to text.
    return np.concatenate(arrays, axis, dtype=None if len(kinds) == 1 or kinds <= set("biuf") else object)


def _holds_sequences(values: Any, event_dim: int) -> bool:
    if isinstance(values, list | tuple):
        if values and type(values[0]) in (int, float, str) and values[0] == values[0]:
            return False
    elif not isinstance(values, pd.Series | np.ndarray) or values.dtype != object or values.ndim != 1:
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
            f"For one sequence of {array.shape[1]} values a step use {_FOR_COLUMNS}"
        )
    raise ValueError(
        f"{argument}: expected {event_dim + 1} dimension(s), steps first, got shape {array.shape}. "
        "Pass several sequences as a list."
    )


def read_values(values: Any, lengths: Any, event_dim: int, argument: str = "data") -> Steps:
    """Read one sequence or several, for an emission whose values have `event_dim` dimensions."""
    columns, index, headings = None, None, {}
    if isinstance(values, Columns):
        values, columns, index = _side_by_side(values.each), values.names, values.each[0].index
    elif isinstance(values, pd.DataFrame):
        columns, index = tuple(values.columns.tolist()), values.index
    elif isinstance(values, pd.Series):
        index, headings = values.index, {"data": values.name}
    elif isinstance(values, _ITERATED):
        values = list(values)
    if lengths is None and _holds_sequences(values, event_dim):
        return read_several(values if type(values) is list else list(values), event_dim, argument)
    array = as_array(values, argument)
    if lengths is None and event_dim and array.ndim == event_dim + 2:
        lengths = np.full(len(array), array.shape[1])
    if lengths is None:
        array, offsets = _shaped(array, event_dim, argument, columns), np.array([0, len(array)])
        return Steps(array, offsets, False, index=index, columns=columns, headings=headings)
    lengths = read_lengths(lengths)
    offsets = offsets_of(lengths)
    is_column = event_dim == 0 and array.shape[1:] == (1,) and offsets[-1] == len(array)
    if array.ndim == event_dim + 2 == 2 and not is_column and offsets[-1] == len(array) != len(lengths):
        raise AmbiguousShape(
            f"{argument}: this emission takes one value a step, but each of the {len(array)} steps that the lengths "
            f"count has {array.shape[1]}. Use {_FOR_COLUMNS}"
        )
    if array.ndim >= event_dim + 2 and not is_column:
        check_padded(array.shape, lengths)
        array, index, columns = array[np.arange(array.shape[1]) < lengths[:, None]], None, None
    elif offsets[-1] != len(array):
        raise ValueError(
            f"lengths: they sum to {offsets[-1]}, but {argument} has {len(array)} steps. Give the length of each "
            "sequence, with the sequences end to end or as the rows of a padded array."
        )
    array = _shaped(array, event_dim, argument, columns)
    return Steps(array, offsets, True, index=index, columns=columns, headings=headings)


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


def read_several(sequences: list[Any], event_dim: int, argument: str) -> Steps:
    kinds, columns = set(map(type, sequences)), None
    if kinds == {pd.DataFrame}:
        columns = tuple(sequences[0].columns)
        sequences = [_in_order(frame, sequences[0].columns) for frame in sequences]
    try:
        values = _shaped(_joined_at_once(sequences, kinds), event_dim, argument)
        offsets = offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences)))
    except (TypeError, ValueError, RuntimeError):
        arrays = [
            _shaped(as_array(sequence, name := f"{argument}, sequence {number}"), event_dim, name)
            for number, sequence in enumerate(sequences)
        ]
        if len(shapes := {array.shape[1:] for array in arrays if len(array)}) > 1:
            raise ValueError(
                f"{argument}: every sequence needs the same number of values a step, got {sorted(shapes)}."
            ) from None
        values, offsets = _joined(arrays), offsets_of([len(array) for array in arrays])
    steps = Steps(values, offsets, True, columns=columns)
    if kinds <= {pd.Series, pd.DataFrame}:
        rows = sequences[0].index.append([sequence.index for sequence in sequences[1:]])
        levels = [rows.get_level_values(level) for level in range(rows.nlevels)]
        steps.index = pd.MultiIndex.from_arrays([steps.positions()[0], *levels], names=["sequence", *rows.names])
    return steps


def _in_order(frame: pd.DataFrame, columns: pd.Index) -> pd.DataFrame:
    return frame[columns] if not frame.columns.equals(columns) and set(frame.columns) == set(columns) else frame


def _joined_at_once(sequences: list[Any], kinds: set[type]) -> np.ndarray:
    """Thousands of short sequences of one kind, without a look at each. It raises if they need one."""
    if kinds == {list}:
        return as_array(_flattened(sequences))
    if kinds == {torch.Tensor} and len({sequence.dtype for sequence in sequences}) == 1:
        return as_array(torch.cat(sequences))
    if kinds == {pd.DataFrame} and all(frame.columns.equals(sequences[0].columns) for frame in sequences):
        return as_array(pd.concat(sequences))
    if kinds == {pd.Series}:
        return _joined([_from_pandas(sequence) for sequence in sequences])
    if kinds != {np.ndarray}:
        raise TypeError
    joined = np.concatenate(sequences)
    return joined if joined.dtype.kind in "biuf" else _joined(sequences)
