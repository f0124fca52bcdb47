"""What the families share whose log density is linear in one parameter and its log: the kernels do all their work."""

import math
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.numbers import as_counts
from ppl_hmm.data.scans import own_codes
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.columns import Columns
from ppl_hmm.kernels.conjugate import emitter_at, score_each
from ppl_hmm.kernels.emitters import Codes, Emitter, codes_of, read_only
from ppl_hmm.kernels.floats import KINDS
from ppl_hmm.kernels.transitions import lanes_for
from ppl_hmm.model.arrays import Array, Arrays, Values, row_sums
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.blocks.count_block import CountBlock, Terms, as_entries, is_conjugate
from ppl_hmm.model.blocks.newton_block import NewtonBlock, has_newton_step
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.observations import EVERY, Observations

MOST_EXACT = 1e8  # past this count the terms cancel to noise, and the distribution scores it instead
_BLOCK = 2**18  # values that are read at a time


class Counted(Family):
    """Its conjugate prior is a Dirichlet, a Beta or a Gamma, as the support of its parameter `learned` asks."""

    learned: ClassVar[str]

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        """Of these observations. `trials` are those of each row, where a column gives them."""
        raise NotImplementedError

    def has_terms(self, rows: np.ndarray) -> bool:
        """Whether they are the whole density, and keep its digits."""
        return self.defines("terms") and not (self.is_discrete and np.fmax.reduce(rows, None, initial=0) > MOST_EXACT)

    def takes_columns(self, rows: np.ndarray) -> bool:
        return self.has_terms(rows)

    def trials_of(self, by_row: np.ndarray | None) -> Any:
        """How many each value stands for."""
        return 1

    @property
    def _support(self) -> Any:
        return self.parameters[self.learned].support

    @property
    def _width(self) -> int:
        """The entries of one column's parameter."""
        return {"simplex": self.size, "unit": 2}.get(self._support) or 1

    def _read(self, observations: Observations, trials: np.ndarray | None = None) -> Any:
        """As the kernels take them. Several columns are a table if their rows repeat, and else a matrix product."""
        (rows, codes), width = observations, self._width
        if rows.ndim == 1 or self.event_dim:
            return self.terms(np.asarray(rows, float), trials).counts(codes, width)
        if codes is None and trials is None:
            rows, codes = _patterns_in(rows)
            if codes is None and self._support != "simplex" and not np.ndim(self.trials_of(None)):
                return self._columns(rows)
        count, size = rows.shape
        each = np.broadcast_to(self.trials_of(None if trials is None else trials[:, None]), rows.shape)
        flat = self.terms(np.asarray(rows, float).ravel(), each.ravel())
        entries, powers, exposures, constants = (part.reshape(count, -1) for part in flat)
        entries = entries + np.arange(size).repeat(entries.shape[1] // size) * width
        return Terms(entries, powers, exposures, row_sums(constants)).counts(codes, size * width)

    def _columns(self, rows: np.ndarray) -> Columns:
        rows, size = np.ascontiguousarray(rows, None if rows.dtype in KINDS else float), rows.shape[1]
        places = (0, 1) if self._support == "unit" else (0, size) if self.is_discrete else (size, 0)
        values = (read_only(rows.view(np.uint8)), KINDS.index(rows.dtype), size, self._constants(rows, None))
        return Columns(
            *values, float(self.trials_of(None)), 1.0 * (self._support == "unit"), places, size * self._width
        )

    def _constants(self, rows: np.ndarray, trials: np.ndarray | None) -> np.ndarray:
        """Of each row's terms. Few values are distinct."""
        rows = rows.reshape(len(rows), -1)
        if trials is not None:
            return row_sums(self.terms(rows.ravel(), trials.repeat(rows.shape[1])).constants.reshape(rows.shape))
        found, size = np.zeros(len(rows)), _BLOCK // rows.shape[1]
        for first in range(0, len(rows) if self.is_discrete else 0, size):
            block = rows[first : first + size]
            values, codes = observe_counts(Steps(block.ravel(), np.array([0, block.size]), False))
            assert codes
            found[first : first + size] = row_sums(
                self.terms(values, None).constants[codes.at(EVERY)].reshape(block.shape)
            )
        return found

    def _thetas(self, arguments: Values, depth: int) -> np.ndarray:
        """(draws, copies, entries)."""
        entries = as_entries(arguments[self.learned], self._support)
        return np.array(entries.reshape(len(entries), math.prod(entries.shape[2 : 2 + depth]), -1), order="C")

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        value = arguments[self.learned]
        is_steady = isinstance(value, np.ndarray) and all(each.shape[1] == 1 for each in arguments.values())
        if not (is_steady and self.has_terms(numbers)):
            return super().log_probs(arguments, numbers, depth)
        is_given = "total_count" in arguments and self.parameters["total_count"].formula
        trials = np.full(len(numbers), arguments["total_count"].flat[0]) if is_given else None
        thetas = self._thetas(arguments, depth)
        log_probs = np.empty((len(thetas), len(numbers), thetas.shape[1]))
        score_each(self._read(Observations(numbers), trials), lanes_for(thetas.shape[1]), thetas, log_probs)
        return log_probs.reshape(*log_probs.shape[:2], *value.shape[2 : 2 + depth])

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        has_columns = observations.rows.ndim > 1 + self.event_dim
        if not ((observations.codes or has_columns) and self.has_terms(observations.rows)):
            return None
        theta = self._thetas(arguments, 1)[0]
        return emitter_at(self._read(observations), lanes_for(len(theta)), theta)

    def block(self, given: Given) -> Block:
        if not self.has_terms(given.sample().extremes) or any(given.resolutions):
            return super().block(given)
        name, logits = self.learned, self._width - 1
        trials = given.designs["total_count"][0].matrix[:, 0] if "total_count" in given.designs else None
        if is_conjugate(given, name):
            return CountBlock(given, name, self._width, lambda observations: self._read(observations, trials))
        is_glm = self.is_discrete and not self.event_dim and (logits or self._support != "simplex")
        is_glm = is_glm and (trials is not None or not np.ndim(self.trials_of(None)))
        if is_glm and has_newton_step(given.use, given.arguments[name], given.sites, given.designs, logits or 1):
            constants = self._constants(given.observations.rows, trials)
            return NewtonBlock(given, name, logits, self.trials_of(trials), constants)
        return super().block(given)


def _patterns_in(rows: np.ndarray) -> tuple[np.ndarray, Codes | None]:
    """The distinct rows and each step's, if they are few; or else the rows as they are."""
    most = min(max(len(rows) // 16, 256), _BLOCK // rows.shape[1], 2**16 - 1)
    known, codes = rows[:0], np.empty(len(rows), np.uint16)
    for first in range(0, len(rows), 2 * most):
        both = np.concatenate([known, rows[first : first + 2 * most]])
        firsts, places = distinct_rows([both], len(both))  # in order of appearance, so the known keep their codes
        if len(firsts) > most:
            return rows, None
        codes[first : first + 2 * most], known = places[len(known) :], both[firsts]
    return known, codes_of(codes, len(known) - 1)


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
