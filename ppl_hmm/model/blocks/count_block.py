"""The block of one parameter with a Dirichlet, Beta or Gamma prior, under which the log density is linear."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.kernels.counts import CountPrior, Counts
from ppl_hmm.kernels.dirichlet import FIXED
from ppl_hmm.kernels.emitters import Codes, codes_of
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.blocks.block import CompiledBlock, Given, by_copy, by_site
from ppl_hmm.model.observations import Observations
from ppl_hmm.model.priors import argument, dirichlet_counts, is_exactly
from ppl_hmm.model.values import Support

_RATE_PRIORS = ("Gamma", "Exponential")
_CONJUGATE = {"simplex": ("Dirichlet",), "unit": ("Beta",), "positive": _RATE_PRIORS, "nonnegative": _RATE_PRIORS}


class Terms(NamedTuple):
    """Each row's log density: `constants` + the sum of `powers` log(parameter) - `exposures` parameter.

    The parameter of each term (rows, terms) is the one at its place in `entries`. A missing row is all zeros.
    """

    entries: np.ndarray
    powers: np.ndarray
    exposures: np.ndarray
    constants: np.ndarray

    def counts(self, codes: Codes | None, width: int) -> Counts:
        return Counts(codes or codes_of(None, len(self.constants) - 1), *self, width)


def as_entries(value: np.ndarray, support: Support) -> np.ndarray:
    """A parameter with a last dimension of its entries. A probability has two: itself and its complement."""
    if support == "unit":
        return np.stack([value, 1 - value], -1)
    return value if support == "simplex" else value[..., None]


def is_conjugate(given: Given, name: str) -> bool:
    if given.arguments[name].formula is not None:
        return False
    prior = given.prior(name)
    return prior is None or any(is_exactly(prior, kind) for kind in _CONJUGATE[given.sites[name].support])


class CountBlock(CompiledBlock):
    """For the parameter `name`, of `size` entries in each column. `read` gives observations as the kernels take them.

    Without that, its statistics come from the block around it.
    """

    def __init__(self, given: Given, name: str, size: int, read: Callable[[Observations], Any] | None = None) -> None:
        self._given, self._name, self._support = given, name, given.sites[name].support
        self.sites, self.by_row = (name,), read and read(Observations(given.observations.rows))
        self.width, data = self.by_row.width if read else size, self.by_row
        data = read(given.observations) if read and given.observations.codes else data
        dims = given.sites[name].dims[: -1 if self._support == "simplex" else None]
        self._shape = (self.width // size, size) if "feature" in dims else (size,)
        is_table = not read or (type(data) is Counts and data.codes.size)
        self.work = 0.0 if is_table else data.powers[0].size if type(data) is Counts else 2 * data.size
        self.compiled = data, self._prior()

    def _prior(self) -> CountPrior:
        given, site, prior = self._given, self._given.sites[self._name], self._given.prior(self._name)
        is_rate, is_shared = self._support not in ("simplex", "unit"), bool(given.arguments[self._name].shared)
        (*columns, size), shape = self._shape, (given.copies, self.width)
        lead = (*(() if is_shared else given.lead), *columns)
        values = None if site.values is None else as_entries(site.values, self._support)
        exposures = np.zeros((*lead, size))
        if prior is None or not is_rate:
            concentration = None if prior is None else _concentration(prior, exposures.shape)
            added, self.log_constant = dirichlet_counts(concentration, values, exposures.shape, given.use)
        else:
            free = site.free(lead)[..., None]
            events = argument(prior, "concentration", lead)[..., None] if is_exactly(prior, "Gamma") else free * 1.0
            rates = argument(prior, "rate", lead)[..., None]
            self.log_constant = float((events * np.log(rates) - gammaln(events))[free].sum())
            # Below one the density has no mode, so it is taken in log coordinates.
            added, exposures = np.where(free, events - (given.use == "map") * (events >= 1), FIXED), rates * free
        added, exposures = (np.broadcast_to(each.reshape(-1, self.width), shape).copy() for each in (added, exposures))
        runs = np.array([[first, size, is_rate, is_shared] for first in range(0, self.width, size)])
        return CountPrior(added, exposures, runs, given.use == "draw")

    def pack(self, values: Values) -> np.ndarray:
        entries = by_copy(as_entries(values[self._name], self._support), self._given, self._name)
        return entries.reshape(*entries.shape[:2], self.width)

    def unpack(self, columns: np.ndarray) -> Values:
        entries = columns.reshape(*columns.shape[:2], *self._shape)
        value = entries if self._support == "simplex" else entries[..., 0]
        return {self._name: by_site(value, self._given, self._name)}

    def from_counts(self, counts: np.ndarray) -> np.ndarray:
        """Its statistics, from each entry's count (copies, width)."""
        return np.concatenate([counts.T, np.zeros(counts.T.shape)]).copy()


def _concentration(prior: Any, shape: tuple[int, ...]) -> np.ndarray:
    if is_exactly(prior, "Dirichlet"):
        return argument(prior, "concentration", shape)
    return np.stack([argument(prior, name, shape[:-1]) for name in ("concentration1", "concentration0")], -1)


def joined_counts(parts: list[tuple[Counts, CountPrior]]) -> tuple[Counts, CountPrior]:
    """Several streams as one, in which equal rows are scored once. Each has a row for each step."""
    if len(parts) == 1 and parts[0][0].codes.size:
        return parts[0]
    counts, priors = zip(*parts)
    firsts = np.cumsum([0, *[each.width for each in counts]]).tolist()
    entries = np.concatenate([each.entries + first for each, first in zip(counts, firsts)], 1)
    powers, exposures = (np.concatenate(each, 1) for each in zip(*[(c.powers, c.exposures) for c in counts]))
    terms, codes = Terms(entries, powers, exposures, np.sum([each.constants for each in counts], 0)), None
    rows, places = distinct_rows(list(terms), len(entries))
    if 4 * len(rows) < len(places):
        terms, codes = Terms(*[each[rows] for each in terms]), codes_of(places, len(rows) - 1)
    runs = np.concatenate([prior.runs + np.array([first, 0, 0, 0]) for prior, first in zip(priors, firsts)])
    added, exposed = (np.concatenate(each, 1) for each in zip(*[prior[:2] for prior in priors]))
    return terms.counts(codes, firsts[-1]), CountPrior(added, exposed, runs, priors[0].is_drawn)
