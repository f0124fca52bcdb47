"""The block of a family that gives its own sufficient statistics and conditional distributions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import exact_log_prob, isolated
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


def _kind_of(prior: Any) -> str | None:
    return next((kind for kind in _FLAT if is_exactly(prior, kind)), None)


def is_conjugate(given: Given, defaults: dict[str, Distribution]) -> bool:
    """Whether each parameter is fixed, or free with a prior of its default's kind; and all or none are shared."""

    def fits(name: str) -> bool:
        site, kind = given.sites[name], _kind_of(defaults.get(name))
        is_alike = kind is not None and (given.prior(name) is None or _kind_of(given.prior(name)) == kind)
        return site.is_fixed or (site.values is None and is_alike)

    is_alike = len({bool(argument.shared) for argument in given.arguments.values()}) == 1
    return is_alike and all(argument.formula is None and fits(name) for name, argument in given.arguments.items())


class ConditionalBlock(Block):
    """Each parameter in turn moves to the mode of its conditional given the others, or to a draw from it."""

    def __init__(self, family: Any, given: Given) -> None:
        self._family, self._given, self.sites, self.width = family, given, tuple(given.arguments), len(given.arguments)
        self._is_shared = any(argument.shared for argument in given.arguments.values())
        self._priors = {name: self._prior(name) for name in self.sites if not given.sites[name].is_fixed}
        self._rows = np.asarray(given.observations.rows, float)

    def _prior(self, name: str) -> Distribution:
        """With an entry for each copy, or one if they share it, and such that the conditional's mode is the MAP."""
        given, kind = self._given, str(_kind_of(self._family.priors[name]))
        prior, lead, arguments = given.prior(name), () if self._is_shared else given.lead, {}
        for key, flat in _FLAT[kind].items():
            value = np.broadcast_to(flat if prior is None else as_numpy(getattr(prior, key)), lead)
            arguments[key] = torch.tensor(value).reshape(-1)
        if given.use == "map" and kind in ("Beta", "Gamma"):  # below one, the mode is taken in log or logit coordinates
            concentrations = [key for key in arguments if key != "rate"]
            is_low = torch.stack([arguments[key] for key in concentrations]).amin(0) < 1
            arguments |= {key: arguments[key] + is_low for key in concentrations}
        return getattr(dist, kind)(**arguments, validate_args=False)

    def pack(self, values: Values) -> np.ndarray:
        return side_by_side([by_copy(values[name], self._given, name)[..., None] for name in self.sites])

    def unpack(self, columns: np.ndarray) -> Values:
        return {name: by_site(columns[..., place], self._given, name) for place, name in enumerate(self.sites)}

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        return self._family.log_probs(dict(zip(self.sites, columns.T[:, None, None])), self._rows, 1)[0]

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        is_seen = self._rows == self._rows
        return [np.array(self._family.statistics(self._rows[is_seen], weights[is_seen]), float)]

    def _values(self, columns: np.ndarray) -> dict[str, torch.Tensor]:
        return dict(zip(self.sites, torch.tensor(columns[:1] if self._is_shared else columns).T))

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        sums = torch.tensor(next(statistics))
        sums = sums.sum(1, keepdim=True) if self._is_shared else sums
        for name, prior in self._priors.items():
            with isolated(None if rng is None else int(rng.integers(2**63))):
                conditional = self._family.conditional(name, prior, sums, self._values(columns))
                found, own = as_numpy(conditional.mode if rng is None else conditional.sample()), self.sites.index(name)
            columns[:, own] = np.where(np.isfinite(found), found, columns[:, own])  # a state with no steps has no mode
        return 0.0

    def log_prior(self, columns: np.ndarray) -> float:
        values, priors = self._values(columns), {} if self._given.use == "mle" else self._priors
        return float(sum(exact_log_prob(prior, values[name]).sum() for name, prior in priors.items()))
