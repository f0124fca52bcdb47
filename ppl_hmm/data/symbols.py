"""Symbols and state names of any kind, matched to their numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sized
from functools import cached_property
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.numbers import Where
from ppl_hmm.data.scans import codes_used, own_codes

_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*)(\.\d+)?")  # not "007", which is a code

MOST_SYMBOLS = 2**20


def plain(value: Any) -> Any:
    """A Python value in place of NumPy's or torch's, and 3 in place of 3.0."""
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _loosely(value: Any) -> Any:
    """What is left of a value without its letter case, outer spaces, or being a number written as text."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return value
    text = unicodedata.normalize("NFC", str(value)).strip().casefold() or str(value)
    if number := _NUMBER.fullmatch(text):
        return plain(float(text)) if number[2] else int(text)
    return text


def is_blank(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "OU":
        return pd.isna(values)
    codes, found = pd.factorize(values.reshape(-1))
    return np.array([*(isinstance(value, str) and not value.strip() for value in found), True])[codes].reshape(
        values.shape
    )


def _distinct(values: np.ndarray, argument: str) -> tuple[np.ndarray, list[Any]]:
    """Each step's code, and the value that each code stands for: None if it is blank or unused.

    A missing step's code is -1 or one past the end.
    """
    is_letters, is_used = values.dtype == "<U1", None
    if len(values) > 4096 and (own := own_codes(values)):
        (codes, array), is_used = own, codes_used(own[0], len(own[1]))
    else:
        try:
            codes, array = pd.factorize(values.view(np.uint32) if is_letters else values)
        except TypeError as error:
            raise TypeError(
                f"{argument}: a symbol must be hashable, like a number, a string or a tuple ({error})."
            ) from None
        if len(array) > MOST_SYMBOLS:
            raise ValueError(
                f"{argument}: {len(array):,} distinct values are past the limit of {MOST_SYMBOLS:,} symbols. Merge the "
                "rare ones, or for measurements use a Normal emission."
            )
    array = array.view("<U1") if is_letters else array
    found = [plain(value) for value in (array if is_used is None else array[is_used])]
    found = [value.decode("latin-1") for value in found] if values.dtype.kind == "S" else found
    # A space is a symbol among letters, and an empty cell among words.
    among_letters = all(isinstance(value, str) and len(value) <= 1 for value in found)
    found = [None if isinstance(v, str) and not (v if among_letters else v.strip()) else v for v in found]
    each = iter(found)
    return codes, found if is_used is None else [next(each) if used else None for used in is_used]


def distinct_values(values: np.ndarray) -> list[Any]:
    return [value for value in _distinct(values, "data")[1] if value is not None]


def refuse_near_duplicates(argument: str, found: list[Any], to_keep: str = "give them different names") -> None:
    first: dict[Any, Any] = {}
    for value in found:
        if (other := first.setdefault(_loosely(value), value)) is not value:
            raise ValueError(
                f"{argument}: {other!r} and {value!r} differ only in case, spaces or type. To merge them, clean the "
                f"data first, as with column.astype('string').str.strip().str.lower(). To keep them apart, {to_keep}."
            )


class Alphabet(tuple[Any, ...]):
    """Distinct names, numbered in order."""

    @classmethod
    def declared(cls, argument: str, names: Iterable[Any]) -> "Alphabet":
        if isinstance(names, set | frozenset) or not isinstance(names, Iterable):
            raise TypeError(f"{argument}: expected a list of names in order, got {type(names).__name__}.")
        if len(names := list(islice(names, MOST_SYMBOLS + 1))) > MOST_SYMBOLS:
            raise ValueError(f"{argument}: more than {MOST_SYMBOLS:,} names are past the limit. Merge the rare ones.")
        alphabet = cls(map(plain, names))
        texts = pd.Index([str(name) for name in alphabet], dtype=object)
        if len(alphabet._exact) < len(alphabet) or texts.has_duplicates:
            repeated = next(n for i, n in enumerate(alphabet) if alphabet._exact[n] != i or texts.duplicated()[i])
            raise ValueError(f"{argument}: expected distinct names, but {repeated!r} is repeated.")
        if not alphabet or any(pd.isna(name) is True for name in alphabet):
            raise ValueError(f"{argument}: expected at least one name, and neither None nor NaN, which mean missing.")
        return alphabet

    @classmethod
    def seen_in(cls, values: np.ndarray, argument: str = "data") -> "Alphabet":
        """The sorted distinct values."""
        if not (found := distinct_values(values)):
            raise ValueError(
                f"{argument}: every value is missing, so the symbols are unknown. Give Categorical(symbols=...)."
            )
        _refuse_if_not_symbols(found, len(values))
        loose = set(map(_loosely, found))
        if not any(isinstance(value, str) for value in loose):
            return cls(sorted(loose))
        refuse_near_duplicates(argument, found, "declare them: Categorical(symbols=sorted(set(data)))")
        try:
            return cls(sorted(found))
        except TypeError:
            return cls(
                sorted(found, key=lambda value: (0, value, "") if isinstance(value, Real) else (1, 0, str(value)))
            )

    @cached_property
    def _exact(self) -> dict[Any, int]:
        return {name: number for number, name in enumerate(self)}

    @cached_property
    def _loose(self) -> dict[Any, list[int]]:
        matches: dict[Any, list[int]] = {}
        for number, name in enumerate(self):
            matches.setdefault(_loosely(name), []).append(number)
        return matches

    @cached_property
    def is_range(self) -> bool:
        return all(type(name) is int and name == number for number, name in enumerate(self))

    @cached_property
    def array(self) -> np.ndarray:
        """The names, as numbers or strings if they all are, else as objects."""
        kinds = set(map(type, self))
        return np.array(self) if kinds <= {int, float} or kinds in ({str}, {bool}) else np.fromiter(self, object)

    def number_of(self, value: Any) -> int | None:
        number = self._exact.get(value)
        if number is None and len(matches := self._loose.get(_loosely(value), ())) == 1:
            return next(iter(matches))
        return number

    def places_among(self, given: list[Any], argument: str) -> np.ndarray:
        """Where each name lies among the `given` ones. Names that are unrelated to these are taken in order."""
        numbers = [self.number_of(plain(name)) for name in given]
        if len(numbers) == len(self) and set(numbers) == set(range(len(self))):
            return np.argsort(np.array(numbers))
        if self.is_range or set(numbers) == {None}:
            return np.arange(len(given))
        raise ValueError(
            f"{argument}: expected the names {self}, in any order, got {Alphabet(given)}. "
            "Rename them, or pass a plain array to go by position."
        )

    def encode(self, values: np.ndarray, where: Where) -> np.ndarray:
        """Each symbol's number, and `len(self)` where it is missing."""
        codes, numbers = self.coded(values, where)
        return np.append(numbers, len(self))[codes]

    def coded(
        self, values: np.ndarray, where: Where, *, unknown_is_missing: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each step's code, and the number of the symbol that each code stands for, or `len(self)` for none."""
        if self.is_range and values.dtype.kind in "iu":
            # Seen without their sign, negative numbers are large, so one pass finds both kinds of stray.
            largest = int(values.view(f"u{values.itemsize}").max())
            if largest < len(self) and (values.dtype.kind == "u" or largest < 1 << (8 * values.itemsize - 1)):
                is_sparse = largest > len(values)  # then a code for each step makes the smaller table
                return (np.arange(len(values)), values.astype(int)) if is_sparse else (values, np.arange(largest + 1))
        codes, found = _distinct(values, "data")
        if " " in found and " " not in self and any(isinstance(name, str) and len(name) > 1 for name in self):
            found[found.index(" ")] = None  # these few values are letters, but the symbols are words
        numbers = [len(self) if value is None else self.number_of(value) for value in found]
        if None in numbers and (not unknown_is_missing or self._are_of_another_kind(found)):
            stray = numbers.index(None)
            raise ValueError(
                f"data, {where(int((codes == stray).argmax()))}: {found[stray]!r:.60} is not one of the {len(self)} "
                f"symbols {self}. {self._remedy(found[stray])}"
            )
        return codes, np.array([len(self) if number is None else number for number in numbers], np.int64)

    def _are_of_another_kind(self, found: list[Any]) -> bool:
        """Whether the data as a whole were surely not meant to be read as these symbols, and so skipped."""
        found, texts = [value for value in found if value is not None], {isinstance(name, str) for name in self}
        is_foreign = (isinstance(value, str) not in texts and self.number_of(value) is None for value in found)
        return all(map(self._is_spelt_out, found)) or (len(found) > 1 and all(is_foreign))

    def _is_spelt_out(self, value: Any) -> bool:
        """Whether a value is no symbol, but a whole sequence of them."""
        is_long = isinstance(value, str | tuple) and len(value) > 1 and self.number_of(value) is None
        return is_long and all(self.number_of(part) is not None for part in value)

    def _remedy(self, stray: Any) -> str:
        if len(matches := self._loose.get(_loosely(stray), [])) > 1:
            return f"It could be any of {[self[number] for number in matches]}: spell it exactly."
        if isinstance(stray, int) and 32 < stray < 127 and self.number_of(chr(stray)) is not None:
            return 'If the data are the bytes of letters, pass data.view("S1").'
        if self._is_spelt_out(stray):
            return "If each item is a whole sequence, pass [list(item) for item in data]."
        return (
            'Declare every symbol with Categorical(symbols=[...]), or skip strays with Categorical(unknown="missing").'
        )

    def states_in(self, values: np.ndarray, argument: str, where: Where) -> np.ndarray:
        """The numbers of states given by name or, failing that, by number; -1 where one is missing."""
        codes, found = _distinct(values, argument)
        numbers = [-1 if value is None else self.number_of(value) for value in found]
        if None in numbers:
            counted = Alphabet(range(len(self)))
            by_number = [-1 if value is None else counted.number_of(value) for value in found]
            numbers = min(numbers, by_number, key=lambda reading: reading.count(None))
        if None in numbers:
            stray = numbers.index(None)
            raise ValueError(
                f"{argument}, {where(int((codes == stray).argmax()), argument)}: {found[stray]!r} is not one of the "
                f"states {self}. Give their names or their numbers from 0; HMM([...]) names them, "
                "and None is an unknown label."
            )
        return np.array([*numbers, -1], np.int16)[codes]

    def __str__(self) -> str:
        shown = map(repr, self) if len(self) <= 12 else [*map(repr, self[:8]), "...", *map(repr, self[-2:])]
        return f"[{', '.join(shown)}]"


def _refuse_if_not_symbols(found: list[Any], steps: int) -> None:
    """Catch data that would be read as symbols without complaint, but were almost surely meant otherwise."""
    if isinstance(found[0], Sized) and not isinstance(found[0], str | bytes | tuple | frozenset):
        raise TypeError(
            f"data: expected symbols, got a {type(found[0]).__name__}. Pass a simulation's .observations, "
            "and put several sequences in one Sequences."
        )
    for gap in {"nan", "NaN", "<NA>"}.intersection(found) if len(found) <= 100 else ():
        raise ValueError(
            f"data: the text {gap!r} looks like a missing value that was turned into a string. Replace it with None, "
            "or if it is a symbol, give Categorical(symbols=...)."
        )
    if all(isinstance(value, str) for value in found) and len(found) > steps / 2:
        letters = "".join(found)
        few_letters = (
            len(set(letters)) <= 5 and len(letters) >= 3 * len(found) and len(letters) >= 1.5 * len(set(letters))
        )
        is_long = len(letters) >= 20 * len(found)
        if is_long or (few_letters and len(found) == steps):
            raise ValueError(
                f"data: a list of strings is one sequence of words, but {found[0][:30]!r} looks like a sequence of "
                "letters. For several of those pass [list(item) for item in data]; "
                "for words, give Categorical(symbols=...)."
            )
    if all(isinstance(value, tuple) for value in found) and (len(set(map(len, found))) > 1 or len(found) == steps):
        raise ValueError(
            f"data: a tuple is one symbol, but {found[0][:10]!r} looks like a sequence. For several sequences pass "
            "[list(item) for item in data]; for tuples as symbols, give Categorical(symbols=...)."
        )
    if sum(isinstance(value, float) for value in found) > max(20, steps / 2):
        raise ValueError(
            f"data: {len(found)} distinct values in {steps} steps look like measurements, not symbols. "
            "Use a Normal emission, or give Categorical(symbols=...)."
        )
