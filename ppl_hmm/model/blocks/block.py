"""What EM and Gibbs ask of an emission."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels import conjugate
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.random_keys import new_key
from ppl_hmm.kernels.transitions import lanes_for
from ppl_hmm.model.arrays import Values, under
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Use


class Given(NamedTuple):
    """What a family makes its block from. Names are the family's own, without any stream's prefix."""

    use: Use
    lead: tuple[int, ...]  # its copies: the states, and within a mixture their components
    arguments: dict[str, Parameter]
    sites: dict[str, Parameter]  # with their priors, unless `use` is "mle"
    observations: Observations
    designs: Designs  # with a row for each of the observations'
    sample: Callable[[], Sample]  # of all the data, of which these may be a part
    resolutions: tuple[float, ...]  # of each column, where a factor keeps its density below their inverse

    @property
    def copies(self) -> int:
        return math.prod(self.lead)

    def column(self, place: int, prefix: str) -> "Given":
        arguments, sites, designs = (under(prefix, each) for each in (self.arguments, self.sites, self.designs))
        return self._replace(
            arguments=arguments,
            sites=sites,
            observations=self.observations.column(place),
            designs=designs,
            sample=lambda: self.sample().column(place, prefix),
            resolutions=self.resolutions[place : place + 1],
        )

    def prior(self, name: str) -> Any:
        """None if it is fixed, or priors are ignored."""
        return None if self.use == "mle" else self.sites[name].prior


class Block:
    """Some of a family's sites, laid out as `columns` (copies, width) of the matrix that EM and Gibbs work on.

    `arguments` (1, 1 or rows, ...) are those that have no closed form, which the learner steps numerically.
    This one has only such arguments.
    """

    sites: tuple[str, ...] = ()  # that it updates in closed form
    width = 0
    work = 100.0  # roughly, the products that it takes to score and tally one step in one state
    log_constant = 0.0  # that completes `log_prior`
    compiled: tuple[Any, Any] | None = None  # its `Observations` and `Prior`, if the kernels can do all of it

    def __init__(self, score: Callable[[Values, np.ndarray, int], np.ndarray], given: Given) -> None:
        self._score, self._given = score, given

    def pack(self, values: Values) -> np.ndarray:
        """(draws, copies, width)."""
        return np.zeros((1, self._given.copies, 0))

    def unpack(self, columns: np.ndarray) -> Values:
        return {}

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        """Log densities (rows, copies)."""
        given, own = self._given, {name: arguments[name] for name in self._given.arguments if name in arguments}
        log_probs = self._score(own, np.asarray(given.observations.rows, float), len(given.lead))
        return log_probs.reshape(len(given.observations.rows), given.copies)

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        """Sufficient statistics, from the weight (rows, copies) of each row. With a generator, those are counts."""
        return []

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        """Take its own statistics, and move `columns` to the conditional mode, or with a generator to a draw.

        Return the weight of a state whose variance collapsed, or 0.
        """
        return 0.0

    def log_prior(self, columns: np.ndarray) -> float:
        return 0.0


class CompiledBlock(Block):
    """A block that the kernels score, tally and update. `by_row` are its observations, with each row as a step."""

    compiled: tuple[Any, Any]
    by_row: Any

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        log_probs = np.empty((1, len(self._given.observations.rows), len(columns)))
        conjugate.score_each(self.by_row, lanes_for(len(columns)), columns[None], log_probs)
        return log_probs[0]

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        def tallied(weights: np.ndarray, key: int | None) -> np.ndarray:
            return conjugate.weighted_statistics(self.by_row, lanes_for(len(columns)), columns, weights, key)

        if rng is None or not getattr(self.by_row, "partial", None):
            return [tallied(np.ascontiguousarray(weights), None)]
        # Each copy of a partly missing row is filled in on its own.
        return [np.sum([tallied(1.0 * (weights > copy), new_key(rng)) for copy in range(int(weights.max()) or 1)], 0)]

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        return conjugate.update(self.compiled[1], next(statistics), columns, rng, relax)

    def log_prior(self, columns: np.ndarray) -> float:
        return conjugate.log_density(self.compiled[1], columns)


def by_copy(value: np.ndarray, given: Given, argument: str) -> np.ndarray:
    """A site's values (draws, ...) as (draws, copies, ...). One that is shared is repeated."""
    if not given.arguments[argument].shared:
        return value.reshape(len(value), given.copies, *value.shape[1 + len(given.lead) :])
    return np.broadcast_to(value[:, None], (len(value), given.copies, *value.shape[1:]))


def by_site(value: np.ndarray, given: Given, argument: str) -> np.ndarray:
    """The inverse of `by_copy`."""
    return value[:, 0] if given.arguments[argument].shared else value.reshape(len(value), *given.lead, *value.shape[2:])


def side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    """Columns (draws, copies, width), of which some may have one draw for all."""
    draws = max(map(len, parts))
    return np.concatenate([p if len(p) == draws else p.repeat(draws, 0) for p in parts], -1)
