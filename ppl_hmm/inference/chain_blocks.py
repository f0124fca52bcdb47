"""The block of pi and A, whose updates need only the counts of the first states and of the transitions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl_hmm.kernels import conjugate, hdp
from ppl_hmm.kernels.conjugate import LEAST_TRANSITION, ChainPrior
from ppl_hmm.kernels.dirichlet import FIXED, TINY, Random
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.blocks.block import side_by_side
from ppl_hmm.model.blocks.newton_block import TransitionBlock
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.observations import Sample
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use, argument, dirichlet_counts, is_exactly
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.sticky_hdp import SCALARS, AboutBeta, StickyHDP, log_density_terms


class ChainBlock:
    """Under Dirichlet priors, or none. `sites` are those that have a closed form."""

    width = 0  # the columns of theta that it has after those of pi and A
    work = 0.0  # roughly, the products that it takes to tally one step in one state
    prior: Any

    def __init__(self, model: Structure, use: Use) -> None:
        self._states = states = len(model.states)
        counts, self.log_constant = {}, 0.0
        for name in ("pi", "A") if model.transitions.has_counts and model.has_blocks else ():
            link, site = model.links.get(name), model.parameters.get(name)
            if link is None or site is None or site.is_fixed or link.varies or link.argument.shared:
                continue
            if use == "mle" or is_exactly(site.prior, "Dirichlet"):
                concentration = None if use == "mle" else argument(site.prior, "concentration", model.shapes[name])
                counts[name], own = dirichlet_counts(concentration, site.values, model.shapes[name], use)
                self.log_constant += own
        pi, A = counts.get("pi", np.full(states, FIXED)), counts.get("A", np.full((states, states), FIXED))
        recurrent, self.sites = model.initial.recurrent(model.transitions), list(counts)
        self.prior = ChainPrior(pi, A, recurrent if "A" in counts else recurrent[:0], use == "draw")

    def pack(self, values: Values) -> np.ndarray:
        """(draws, K, width)."""
        return np.zeros((1, self._states, 0))

    def unpack(self, thetas: np.ndarray) -> Values:
        found = {"pi": thetas[..., 0], "A": thetas[..., 1 : 1 + self._states]}
        return {name: value for name, value in found.items() if name in self.sites}

    def statistics(self, theta: np.ndarray, moves: np.ndarray) -> list[np.ndarray]:
        """Any beyond the counts, from the moves (matrices, K, K) that each matrix made."""
        return []

    def update(self, statistics: Iterator[np.ndarray], theta: np.ndarray, rng: Random, relax: float) -> None:
        conjugate.update(self.prior, next(statistics), theta, rng, relax)

    def log_prior(self, theta: np.ndarray) -> float:
        return conjugate.log_density(self.prior, theta)


class RegressedBlock(ChainBlock):
    """Where A has a formula, whose coefficients EM moves by Newton steps."""

    def __init__(self, model: Structure, use: Use, layout: Layout, sample: Sample) -> None:
        super().__init__(model, use)
        prior = None if use == "mle" else model.parameters["A_coef"].prior
        self._moves = TransitionBlock(model.links["A"], prior, layout.matrices[0]["A"], sample.designs["A"])
        self.sites, self.width = [*self.sites, "A_coef"], self._moves.width
        self.log_constant, self.work = self.log_constant + self._moves.log_constant, 400 * self._states + self.width**2
        self._columns = slice(1 + self._states, 1 + self._states + self.width)

    def pack(self, values: Values) -> np.ndarray:
        return self._moves.pack(values)

    def unpack(self, thetas: np.ndarray) -> Values:
        return super().unpack(thetas) | self._moves.unpack(thetas[..., self._columns])

    def statistics(self, theta: np.ndarray, moves: np.ndarray) -> list[np.ndarray]:
        return [self._moves.statistics(theta[:, self._columns], moves)]

    def update(self, statistics: Iterator[np.ndarray], theta: np.ndarray, rng: Random, relax: float) -> None:
        super().update(statistics, theta, rng, relax)
        conjugate.update(self._moves.prior, next(statistics), columns := theta[:, self._columns].copy(), rng, relax)
        theta[:, self._columns] = columns

    def log_prior(self, theta: np.ndarray) -> float:
        return super().log_prior(theta) + conjugate.log_density(self._moves.prior, theta[:, self._columns].copy())


class HDPBlock(ChainBlock):
    width = hdp.WIDTH

    def __init__(self, model: Structure, use: Use) -> None:
        if use == "mle":
            raise ValueError(
                'method: "mle" ignores the priors, and a StickyHDP is the prior that chooses the number of states. '
                'Use method="map", or leave A out.'
            )
        super().__init__(model, use)
        has_pi = isinstance(getattr(model.parameters.get("pi"), "prior", None), AboutBeta)
        priors = [model.parameters[name].prior for name in SCALARS]
        terms = np.array([(0.0,) * 4 if prior is None else log_density_terms(prior) for prior in priors])
        self.sites += ["pi"] * has_pi + ["A", "A_beta", *SCALARS]
        self.log_constant += terms[:, 3].sum()
        chain = self.prior._replace(recurrent=model.initial.recurrent(model.transitions))
        self.prior = hdp.HDPPrior(chain, has_pi, np.array([own is not None for own in priors]), terms[:, :3].copy())

    def pack(self, values: Values) -> np.ndarray:
        beta = values["A_beta"][..., None].clip(TINY)
        return side_by_side([beta, beta, *(values[name][:, None, None].repeat(self._states, 1) for name in SCALARS)])

    def columns(self, thetas: np.ndarray) -> np.ndarray:
        return thetas[..., 1 + self._states : 1 + self._states + self.width]

    def unpack(self, thetas: np.ndarray) -> Values:
        own = self.columns(thetas)
        return super().unpack(thetas) | dict(zip(SCALARS, own[:, 0, hdp.SCALARS :].T)) | {"A_beta": own[..., hdp.BETA]}


def has_hdp(model: Any) -> bool:
    return isinstance(model, Structure) and isinstance(getattr(model.parameters.get("A"), "prior", None), StickyHDP)


def parameters_in_use(model: Structure, params: Params) -> int:
    """The free parameters of the HMM that has only the states that a fit uses."""
    used, total = int(np.sum(params["A_beta"] > LEAST_TRANSITION)), 0.0
    for name, site in model.parameters.items():
        if name in ("pi", "A") and not site.is_fixed:
            total += (used - 1) * used ** (name == "A")
        elif not site.is_fixed and not name.startswith("A_"):
            total += site.degrees_of_freedom(model.shapes[name]) * (used / len(model.states)) ** ("state" in site.dims)
    return round(total)


def chain_block(model: Structure, use: Use) -> ChainBlock:
    return (HDPBlock if has_hdp(model) else ChainBlock)(model, use)
