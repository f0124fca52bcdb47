"""The block of a family that gives its own sufficient statistics and conditional distributions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import exact_log_prob, isolated, unvalidated
from ppl_hmm.kernels.dirichlet import TINY, Random
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.blocks.block import Block, Given, by_copy, by_site, side_by_side
from ppl_hmm.model.priors import is_exactly

# Of each conjugate prior: its arguments, and the values of them at which it is flat.
_FLAT: dict[str, dict[str, float]] = {
    "Beta": {"concentration1": 1.0, "concentration0": 1.0},
    "Gamma": {"concentration": 1.0, "rate": TINY},
    "InverseGamma": {"concentration": -1.0, "rate": TINY},
    "Normal": {"loc": 0.0, "scale": 1e150},
}


_LEAST_SHARE = 1e-13  # of the largest variance; one below it is rounding error, and has collapsed


def _kind_of(prior: Any) -> str | None:
    return next((kind for kind in _FLAT if is_exactly(prior, kind)), None)


def is_conjugate(given: Given, defaults: dict[str, Distribution]) -> bool:
    """Whether each parameter is fixed, or has no formula and a prior of its default's kind."""

    def fits(name: str) -> bool:
        kind, prior = _kind_of(defaults.get(name)), given.prior(name)
        return given.sites[name].is_fixed or (kind is not None and (prior is None or _kind_of(prior) == kind))

    return all(argument.formula is None and fits(name) for name, argument in given.arguments.items())


class ConditionalBlock(Block):
    """Each parameter in turn moves to the mode of its conditional given the others, or to a draw from it."""

    def __init__(self, family: Any, given: Given) -> None:
        self._family, self._given, self.sites, self.width = family, given, tuple(given.arguments), len(given.arguments)
        self._rows = np.asarray(given.observations.rows, float)
        self._priors: dict[str, Distribution] = {}
        self._free: dict[str, np.ndarray] = {}  # by copy, or one entry if they share it
        for name in self.sites:
            if not given.sites[name].is_fixed:
                self._add_prior(name, () if given.arguments[name].shared else given.lead)

    def _add_prior(self, name: str, lead: tuple[int, ...]) -> None:
        """In such a form that the conditional's mode is the MAP."""
        given, kind = self._given, str(_kind_of(self._family.priors[name]))
        declared, free, arguments = given.prior(name), given.sites[name].free(lead).reshape(-1), {}
        for key, flat in _FLAT[kind].items():
            value = np.broadcast_to(flat if declared is None else as_numpy(getattr(declared, key)), lead)
            arguments[key] = torch.tensor(value).reshape(-1)
        prior = getattr(dist, kind)(**arguments, validate_args=False)
        if given.use == "map" and kind in ("Beta", "Gamma"):  # below one, the mode is taken in log or logit coordinates
            concentrations = [key for key in arguments if key != "rate"]
            is_low = torch.stack([arguments[key] for key in concentrations]).amin(0) < 1
            arguments |= {key: arguments[key] + is_low for key in concentrations}
            shifted, half = type(prior)(**arguments, validate_args=False), torch.tensor(0.5, dtype=torch.float64)
            jacobian = is_low * len(concentrations) * half.log()
            self.log_constant += float((prior.log_prob(half) + jacobian - shifted.log_prob(half)).numpy()[free].sum())
            prior = shifted
        self._priors[name], self._free[name] = prior, free

    def pack(self, values: Values) -> np.ndarray:
        return side_by_side([by_copy(values[name], self._given, name)[..., None] for name in self.sites])

    def unpack(self, columns: np.ndarray) -> Values:
        return {name: by_site(columns[..., place], self._given, name) for place, name in enumerate(self.sites)}

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        return self._family.log_probs(dict(zip(self.sites, columns.T[:, None, None])), self._rows, 1)[0]

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        is_seen = self._rows == self._rows
        found = self._family.statistics(self._rows[is_seen], weights[is_seen])
        if any(np.shape(each) != (len(columns),) for each in found):
            raise ValueError(
                f"{self._family.title()}.statistics: expected a tuple of arrays, each ({len(columns)},) with a number "
                f"for each column of the weights, got the shapes {[np.shape(each) for each in found]}."
            )
        return [np.array(found, float)]

    def _conditional(self, name: str, sums: torch.Tensor, columns: np.ndarray) -> Distribution:
        """A shared parameter takes in the copies one by one, with each conditional as the next one's prior."""
        found, values = self._priors[name], torch.tensor(columns.T)
        is_shared = self._given.arguments[name].shared
        for part in [slice(copy, copy + 1) for copy in range(len(columns))] if is_shared else [slice(None)]:
            found = self._family.conditional(name, found, sums[:, part], dict(zip(self.sites, values[:, part])))
        return found

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        sums, collapsed = torch.tensor(next(statistics)), 0.0
        with isolated(None if rng is None else int(rng.integers(2**63))), unvalidated():
            for name, free in self._free.items():
                conditional, own = self._conditional(name, sums, columns), self.sites.index(name)
                found = as_numpy(conditional.mode if rng is None else conditional.sample())
                is_valid = np.isfinite(found)  # a state with no steps has no mode
                if self._given.use == "mle" and _kind_of(conditional) == "InverseGamma":
                    is_valid &= found > _LEAST_SHARE * columns[:, own].max()
                    steps = 2 * as_numpy(conditional.concentration + 1)
                    collapsed = max(collapsed, steps[free & ~is_valid & (steps > 0.5)].max(initial=0.0))
                columns[:, own] = np.where(free & is_valid, found, columns[:, own])
        return collapsed

    def log_prior(self, columns: np.ndarray) -> float:
        if self._given.use == "mle":
            return 0.0
        values, total = dict(zip(self.sites, torch.tensor(columns.T))), 0.0
        for name, free in self._free.items():
            total += as_numpy(exact_log_prob(self._priors[name], values[name][: len(free)]))[free].sum()
        return float(total)
