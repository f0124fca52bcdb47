"""Choose a few joint assignments among which every factor meets every assignment of its own variables.

The rows of a design count through a small odometer, and each variable copies one of its digits. Variables that share
a factor get different digits, so any number of factors over neighbouring pairs of K states need two digits: K * K rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl_hmm.graphs.clustering import Scope

# Rows are cheap next to another run of the program, so a design may grow this far to serve more factors.
CHEAP_ROWS = 256


@dataclass
class Design:
    """The digit of each variable, and the factors that this serves."""

    radices: list[int] = field(default_factory=list)  # the fastest digit first
    digits: dict[int, int] = field(default_factory=dict)
    factors: list[int] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return math.prod(self.radices)

    def stride(self, variable: int) -> int:
        """Return how many rows lie between one state of the variable and the next."""
        return math.prod(self.radices[: self.digits[variable]])

    def states(self, sizes: np.ndarray) -> np.ndarray:
        """Return the (rows, variables) assignments. A variable that no served factor needs stays at state 0."""
        strides, radices = np.ones_like(sizes), np.ones_like(sizes)
        for variable, digit in self.digits.items():
            strides[variable], radices[variable] = self.stride(variable), self.radices[digit]
        return np.arange(self.rows)[:, None] // strides % radices % sizes

    def admit(self, scope: Scope, sizes: Sequence[int], budget: int) -> bool:
        """Give the scope's variables distinct digits, if that can be done within `budget` rows."""
        radices, digits = list(self.radices), {v: self.digits[v] for v in scope if v in self.digits}
        if len(set(digits.values())) < len(digits):
            return False
        for variable in scope:
            if variable not in digits:
                free = (d for d, radix in enumerate(radices) if radix >= sizes[variable] and d not in digits.values())
                digits[variable] = next(free, len(radices))
                if digits[variable] == len(radices):
                    radices.append(sizes[variable])
        if math.prod(radices) > budget:
            return False
        self.radices = radices
        self.digits |= digits
        return True


def cover(sizes: Sequence[int], scopes: Sequence[Scope]) -> list[Design]:
    """Return designs that between them serve every scope.

    >>> [design.rows for design in cover([3] * 1000, [(t, t + 1) for t in range(999)])]
    [9]
    """
    entries = [math.prod([sizes[variable] for variable in scope]) for scope in scopes]
    budget = max([CHEAP_ROWS, *entries])
    designs: list[Design] = []
    for factor, scope in enumerate(scopes):
        design = next((design for design in designs if design.admit(scope, sizes, budget)), None)
        if design is None:
            designs.append(design := Design())
            design.admit(scope, sizes, budget)
        design.factors.append(factor)
    return designs
