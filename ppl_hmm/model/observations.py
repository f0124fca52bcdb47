"""What an emission observes, as numbers; and a sample of those, for default priors and starting values."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.emitters import Codes
from ppl_hmm.model.arrays import under

Rows = slice | np.ndarray
EVERY = slice(None)


class Observations(NamedTuple):
    """With `codes`, the rows are the distinct values, and each is scored once. Without, each step has its own."""

    rows: np.ndarray  # (rows, ...), NaN where missing. A symbol is its place in the alphabet
    codes: Codes | None = None

    def numbers(self, steps: Rows = EVERY) -> np.ndarray:
        """Floats (steps, ...)."""
        return np.asarray(self.rows[steps], float) if self.codes is None else self.rows[self.codes.at(steps)]

    def column(self, place: int) -> "Observations":
        return Observations(self.rows[:, place], self.codes)


class Column(NamedTuple):
    """What one of a step's values is."""

    name: object = None  # if the model knows it by one
    symbols: Alphabet | None = None
    is_discrete: bool = False
    is_angle: bool = False
    has_zero_mass: bool = False  # whether an exact zero has a probability, beside the density of other values
    has_margin: bool = True  # whether it can be scored with the others missing


class Sample(NamedTuple):
    """Some steps that stand for all."""

    numbers: np.ndarray  # (steps, ...)
    designs: dict[str, np.ndarray]  # (steps, terms) by argument, without random effects
    extremes: np.ndarray  # (2, ...): the least and the greatest values of all the steps
    is_alone: bool  # whether the steps hold no other values

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Sample":
        return cls(numbers, {}, np.array([numbers.min(0), numbers.max(0)]), True)

    def column(self, place: int, prefix: str | None = None) -> "Sample":
        """With the designs whose names have this prefix, or with all."""
        designs = self.designs if prefix is None else under(prefix, self.designs)
        return Sample(self.numbers[:, place], designs, self.extremes[:, place], self.is_alone)

    def columns(self) -> list["Sample"]:
        return [self.column(place) for place in range(self.numbers.shape[1])]

    def take(self, rows: Rows) -> "Sample":
        return self._replace(numbers=self.numbers[rows], designs={k: v[rows] for k, v in self.designs.items()})

    @property
    def is_seen(self) -> np.ndarray:
        return (self.numbers == self.numbers).reshape(len(self.numbers), -1).any(1)


def evenly_spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(np.int64)]
