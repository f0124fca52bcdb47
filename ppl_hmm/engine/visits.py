"""Simulated visits in continuous time. One that finds a final, exactly timed state is moved back to the entry."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.dates import TEMPORAL
from ppl_hmm.data.terms import Design
from ppl_hmm.engine.results import Simulated
from ppl_hmm.model.exact_times import can_name
from ppl_hmm.model.layout import Layout, taken
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import matrices_at

_HALVINGS = 40


@dataclass(frozen=True, eq=False)
class Visits(Simulated):
    times: pd.Index  # of each row. An entry has its own, and the rows after it have none

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        return super()._part(number, rows) | {"times": self.times[rows]}

    def to_frame(self) -> pd.DataFrame:
        """The rows that would be recorded, each with its `time`."""
        return super().to_frame().assign(time=self.times.array)[self.times.notna()]


def as_visits(drawn: Simulated, model: Structure, layout: Layout, rng: np.random.Generator) -> Visits:
    steps, transitions, observations = layout.steps, model.transitions, drawn.observations
    position = steps.positions()[1]
    times = pd.Index(position) if steps.times is None else steps.times
    is_over = (transitions.is_exact & transitions.is_absorbing)[drawn.path]
    is_after = np.roll(is_over, 1) & (position > 0)
    if len(rows := np.flatnonzero(is_over & ~is_after & (position > 0))):
        waits = _waits(model, layout, rows, drawn.path, rng)
        entries = times[rows - 1] + (pd.to_timedelta(waits, "D") if isinstance(times, TEMPORAL) else waits)
        places = np.arange(len(times))
        places[rows] = len(times) + np.arange(len(rows))
        times = times.append(entries)[places]
    for name in (name for name in transitions.exact if can_name(model, name)):
        observations = (
            observations.astype(object) if observations.dtype.kind == "f" and isinstance(name, str) else observations
        )
        observations[drawn.path == model.states.index(name)] = name
    return Visits(**vars(replace(drawn, observations=observations)), times=times.where(~is_after))


def _waits(
    model: Structure, layout: Layout, rows: np.ndarray, path: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """From the row before to the entry, given that it came by each of these rows. It inverts P(t) by bisection."""
    designs, space = taken(layout.moving, rows), model.state_space()
    (gap,) = designs["gap"]

    def entered_by(waits: np.ndarray) -> np.ndarray:
        shorter = Design(np.column_stack([waits, gap.matrix[:, 1:]]), *gap[1:])
        A = matrices_at(model, model.fixed_values, designs | {"gap": [shorter]}, space)[0]
        return A[np.arange(len(rows)), path[rows - 1], path[rows]]

    width = gap.matrix[:, 0]
    waits, wanted = np.zeros(len(rows)), rng.random(len(rows)) * entered_by(width)
    for _ in range(_HALVINGS):
        width = width / 2
        waits += width * (entered_by(waits + width) < wanted)
    return waits + width
