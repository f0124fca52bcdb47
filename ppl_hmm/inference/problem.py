"""A model with its data, as `fit` and `sample_posterior` see it: how to run it, and how to present the results."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.output import Labelling, Ordered, StateAxes, Variables
from ppl_hmm.model.arrays import Coords, Values
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use


class NoClosedForm(ValueError):
    """A program that cannot be shown to be an HMM with conjugate priors, or data that Gibbs cannot take."""


class Occupancy(NamedTuple):
    """How many steps each state holds."""

    states: Any  # their names
    totals: np.ndarray
    steps: Steps
    probs: np.ndarray | None  # (steps, K), unless that would be large


class Problem(Protocol):
    """`values` are by site name, with a first dimension of draws."""

    use: Use
    has_data: bool  # whether it holds them itself

    # For EM and Gibbs.

    def as_hmm(self) -> Any:
        """The `HMMProblem` that it is. Raises `NoClosedForm`."""

    def to_hmm(self, init: Params) -> Params: ...

    def from_hmm(self, values: Values) -> Values: ...

    # For the methods that follow gradients.

    @property
    def density(self) -> Density: ...

    def to_sites(self, params: Params) -> Mapping[str, Any]: ...

    def values_at(self, points: np.ndarray) -> Values:
        """At points (draws, dimension) of the density."""

    def relabelled(self, points: np.ndarray, pivot: int, labelling: Labelling) -> Ordered:
        """The same with the states aligned with the `pivot`'s and in order."""

    def random_effects(self) -> np.ndarray:
        """Their coordinates, a row for each set that the data couple, padded with -1."""

    def enlarge(self, values: Values, error: float) -> bool:
        """Make its state space large enough for these values, and say whether it was not."""

    # For the results.

    @property
    def resolved(self) -> Any: ...

    def fixed_at(self, params: Params) -> Any: ...

    def free_parameters(self) -> int: ...

    def observations(self) -> float: ...

    def steps(self) -> int: ...

    def check_columns(self) -> None:
        """Refuse to learn from a column with no value. A default prior would have no scale, yet look like a result."""

    def occupancy(self, params: Params) -> Occupancy | None:
        """None where no state's emission is learned."""

    def release(self) -> None:
        """Let go of what only the search needed. A Fit keeps its problem, which must not hold a cluster's memory."""

    def params(self, values: Values) -> Params:
        """Of one draw."""

    def variables(self, values: Values, chains: int, axes: StateAxes) -> tuple[Variables, Coords]:
        """A posterior's variables and coordinates."""

    def observed_data(self) -> Variables: ...

    def record(self) -> dict[str, str]:
        """What a posterior keeps of the model: its priors, and any families."""
