"""What the families share whose log density is linear in one parameter and its log: the kernels do all their work."""

from typing import ClassVar

import numpy as np
import pandas as pd

from ppl_hmm.data.numbers import as_counts
from ppl_hmm.data.scans import own_codes
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import emitter_at, score_each
from ppl_hmm.kernels.emitters import Emitter, codes_of
from ppl_hmm.kernels.transitions import lanes_for
from ppl_hmm.model.arrays import Array, Arrays, Values
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.blocks.count_block import CountBlock, Terms, as_entries, is_conjugate
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.observations import Observations

MOST_EXACT = 1e8  # past this count the terms cancel to noise, and the distribution scores it instead


class Counted(Family):
    """Its conjugate prior is a Dirichlet, a Beta or a Gamma, as the support of its parameter `learned` asks."""

    learned: ClassVar[str]

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        """Of these observations. `trials` are those of each row, where a column gives them."""
        raise NotImplementedError

    def has_terms(self, rows: np.ndarray) -> bool:
        """Whether they are the whole density, and keep its digits."""
        return self.defines("terms") and not (self.is_discrete and np.fmax.reduce(rows, None, initial=0) > MOST_EXACT)

    def _entries(self, arguments: Values) -> np.ndarray:
        return as_entries(arguments[self.learned], self.parameters[self.learned].support)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        value = arguments[self.learned]
        is_steady = isinstance(value, np.ndarray) and all(each.shape[1] == 1 for each in arguments.values())
        if not (is_steady and self.has_terms(numbers)):
            return super().log_probs(arguments, numbers, depth)
        entries = self._entries(arguments)
        thetas = np.array(entries.reshape(len(entries), -1, entries.shape[-1]), order="C")
        trials = arguments["total_count"].flat[:1] if "total_count" in arguments else None
        log_probs = np.empty((len(thetas), len(numbers), thetas.shape[1]))
        score_each(
            self.terms(numbers, trials).counts(None, thetas.shape[2]), lanes_for(thetas.shape[1]), thetas, log_probs
        )
        return log_probs.reshape(*log_probs.shape[:2], *entries.shape[2:-1])

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        if observations.codes is None or not self.has_terms(observations.rows):
            return None
        theta = np.array(self._entries(arguments)[0, 0], order="C")
        counts = self.terms(observations.rows, None).counts(observations.codes, theta.shape[1])
        return emitter_at(counts, lanes_for(len(theta)), theta)

    def block(self, given: Given) -> Block:
        is_exact = self.has_terms(given.sample().extremes) and not any(given.resolutions)
        if not (is_exact and is_conjugate(given, self.learned)):
            return super().block(given)
        trials = given.designs["total_count"][0].matrix[:, 0] if "total_count" in given.designs else None
        width = {"simplex": self.size, "unit": 2}.get(self.parameters[self.learned].support) or 1
        return CountBlock(given, self.learned, width, self.terms(np.asarray(given.observations.rows, float), trials))


def observe_counts(steps: Steps) -> Observations:
    """Whole numbers from 0, each distinct one a row. Small integers are their own codes, and are not copied."""
    if (own := own_codes(steps.values) if steps.values.dtype.kind in "iuf" else None) and own[1][-1] >= 0:
        codes, values = own
    elif len(values := as_counts(steps.values, "data", steps.where)) > 64:
        codes, values = pd.factorize(values)
    else:
        codes = np.arange(len(values))
    return coded(codes, values)


def coded(codes: np.ndarray, values: np.ndarray) -> Observations:
    """The code one past the `values`, or -1, is a missing step."""
    rows = np.empty(len(values) + 1)
    rows[:-1], rows[-1] = values, np.nan
    return Observations(rows, codes_of(codes, len(values)))


def one_term(powers: np.ndarray, exposures: np.ndarray, constants: np.ndarray) -> Terms:
    return Terms(np.zeros((len(powers), 1), np.int64), powers.reshape(-1, 1), exposures.reshape(-1, 1), constants)
