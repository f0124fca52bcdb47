"""What the families share that observe every column of the data, along the dimension `feature`."""

from typing import Any, ClassVar, Self

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Coords
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.observations import Column


class Features(Family):
    columns: tuple[Any, ...] | None  # a DataFrame's names, or else 0 to D - 1
    most_columns: ClassVar[int]
    event_dim = 1

    @property
    def _features(self) -> list[Any]:
        return list(self.columns or range(self.size or 0))

    def with_coords(self, coords: Coords) -> Self:
        return self._with(columns=tuple(coords["feature"])) if "feature" in coords else self

    def sized_by(self, steps: Steps | None) -> Self:
        if steps is None or self.columns or self.size not in (None, steps.values.shape[1]):
            return self
        if not 0 < (size := steps.values.shape[1]) <= self.most_columns:
            raise ValueError(
                f"data: expected from 1 to {self.most_columns} values a step, got {size}. Steps must be the rows."
            )
        if steps.columns is None and self.size:
            return self
        return self._with(columns=steps.columns or tuple(range(size)))

    def _named(self, kind: Column) -> list[Column]:
        """One of this kind for each column."""
        is_named = self.columns not in (None, tuple(range(self.size or 0)))
        return [kind._replace(name=name) for name in self.columns or ()] if is_named else [kind] * (self.size or 0)

    def _in_order(self, steps: Steps) -> np.ndarray:
        """The data's values, with the columns as the model has them."""
        values = steps.values
        if values.shape[1] != self.size or values.shape[1] > self.most_columns:
            expected = min(self.size or 0, self.most_columns)
            raise ValueError(
                f"data: expected {expected} values a step, got shape {values.shape}. Steps must be the rows."
            )
        if not steps.columns or self.columns in (None, steps.columns, tuple(range(values.shape[1]))):
            return values
        found, wanted = list(map(str, steps.columns)), list(map(str, self.columns or ()))
        if sorted(found) != sorted(wanted):
            raise ValueError(f"data: the model was learned on the columns {wanted}, got {found}. Rename them to match.")
        return values[:, [found.index(name) for name in wanted]]
