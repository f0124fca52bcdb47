"""What is given for each step beside its value, and the names and times by which steps are gathered."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array, is_sequence, read_values
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import is_blank, refuse_near_duplicates


def one_a_step(argument: str, given: Any, steps: Steps) -> np.ndarray:
    """Read something with an entry for each step: end to end, padded, or a list with None for a whole sequence."""
    lengths = steps.lengths
    if isinstance(given, pd.Series):
        given = _aligned(given, steps.index)
    is_by_sequence = steps.several and isinstance(given, list | tuple) and len(given) == steps.count
    if is_by_sequence and (steps.count != len(steps.values) or any(map(is_sequence, given))):
        given = [
            [None] * length if part is None else list(part) if isinstance(part, str | tuple) else part
            for part, length in zip(given, lengths)
        ]
    is_padded = getattr(given, "ndim", 1) == 2 and given.shape[1] > 1
    found = read_values(given, lengths if is_padded else None, 0, argument)
    if len(found.values) != len(steps.values) or (found.several and not np.array_equal(found.lengths, lengths)):
        raise ValueError(
            f"{argument}: expected an entry for each step, in lengths {_brief(lengths)}, got {_brief(found.lengths)}. "
            "Use None where there is none."
        )
    return found.values


def _aligned(given: pd.Series, index: pd.Index | None) -> pd.Series:
    """A Series that has the same rows in another order is matched by its index, as pandas would."""
    if index is None or len(given) != len(index) or given.index.equals(index):
        return given
    if index.is_unique and given.index.is_unique and (places := given.index.get_indexer(index)).min() >= 0:
        return given.iloc[places]
    return given


def _brief(lengths: np.ndarray) -> str:
    return np.array2string(lengths, threshold=12, separator=", ")


class Key(NamedTuple):
    """A column of names or times, which are then read once each however often they repeat."""

    codes: np.ndarray  # each step's place among those `found`, or -1 where it is blank
    found: pd.Index


def key_of(role: str, given: Any, steps: Steps) -> Key:
    if isinstance(given, Key):
        return given
    if isinstance(given, pd.Series) and given.dtype != object and len(given) == len(steps.values):
        return _coded(_aligned(given, steps.index))
    return _coded(one_a_step(role, given, steps))


def _coded(values: pd.Series | np.ndarray) -> Key:
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biu" and len(numbers := np.asarray(values)):
        # A sequence's rows mostly lie together, so each run of them is looked up once.
        starts = np.flatnonzero(np.concatenate([[True], numbers[1:] != numbers[:-1], [True]]))
        codes, found = pd.factorize(numbers[starts[:-1]])
        return Key(codes.repeat(starts[1:] - starts[:-1]), pd.Index(found))
    codes, found = pd.factorize(values)
    if found.dtype.kind in "mM":
        return Key(codes, pd.Index(found).rename(None))
    found = as_array(found)
    if (blanks := np.flatnonzero(is_blank(found))).size:
        codes[np.isin(codes, blanks)] = -1
    return Key(codes, pd.Index(found, tupleize_cols=False))


def joint_key(columns: list[pd.Series]) -> Key:
    keys = [_coded(column) for column in columns]
    for column, key in zip(columns, keys):
        _refuse_near_duplicates(f"by, column {column.name!r}", key.found[np.unique(key.codes[key.codes >= 0])])
    if not len(columns[0]):
        return keys[0]
    rows, codes = distinct_rows([key.codes for key in keys], len(columns[0]))
    names = pd.MultiIndex.from_arrays([column.iloc[rows] for column in columns]).to_flat_index()
    return Key(np.where(np.any([key.codes < 0 for key in keys], 0), -1, codes), names)


def _refuse_near_duplicates(argument: str, names: pd.Index) -> None:
    if names.dtype.kind == "O" and not isinstance(next(iter(names), None), tuple):
        refuse_near_duplicates(argument, names.tolist())


def grouped(steps: Steps, keys: dict[str, Key]) -> tuple[Steps, Any]:
    """Gather each sequence's rows and drop the empty ones. Also return which rows those are, in their new order."""
    kept = np.ones(len(steps.values), bool)
    for role, key in keys.items():
        lacking = np.flatnonzero(key.codes < 0)
        for step in lacking[~is_blank(steps.values[lacking]).all(tuple(range(1, steps.values.ndim)))][:1]:
            raise ValueError(
                f"{role}: {steps.where(int(step), role)} has an observation but no {role!r} "
                "value. Fill it in, or drop the row."
            )
        kept[lacking] = False
    if "by" in keys and kept.all() and ((codes := keys["by"].codes)[1:] >= codes[:-1]).all():  # no row need move
        _refuse_near_duplicates(steps.title("by"), found := keys["by"].found)
        offsets = codes.searchsorted(np.arange(len(found) + 1))
        return replace(steps, offsets=offsets, several=True, names=found), slice(None)
    rows, names = np.flatnonzero(kept), steps.names
    if "by" in keys:
        sequence, used = pd.factorize(keys["by"].codes[rows])
        _refuse_near_duplicates(steps.title("by"), names := keys["by"].found[used])
        rows, lengths = rows[np.argsort(sequence, kind="stable")], np.bincount(sequence)
    else:
        lengths = np.bincount(steps.positions()[0][rows], minlength=steps.count)
    return replace(
        steps.take(rows), offsets=offsets_of(lengths), several=steps.several or "by" in keys, names=names
    ), rows
