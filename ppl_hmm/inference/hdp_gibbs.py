"""Gibbs under a StickyHDP. States come and go, so the chains are judged by what does not depend on their labels."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr

from ppl_hmm.inference.chain_blocks import HDPBlock
from ppl_hmm.inference.diagnostics import Diagnosis, diagnose, shortfall
from ppl_hmm.inference.gibbs import Gibbs
from ppl_hmm.inference.modes import Request
from ppl_hmm.inference.multistart import RACE_TOL
from ppl_hmm.inference.output import Drawn, Labelling, Ordered
from ppl_hmm.inference.state_search import StateSearch
from ppl_hmm.kernels import hdp
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.transitions.sticky_hdp import LEAST_SHARE, SCALARS

_RIVAL = 3.0  # in the log evidence, within which an optimum of the search starts a chain too


class HDPGibbs(Gibbs):
    """Its starts count as one mode, as their masses cannot be measured. If they stay apart, R-hat shows it."""

    def _find_modes(self, init: Params | None) -> np.ndarray:
        search = StateSearch(at_mode := self.problem.for_use("map"), 1000)
        if init is None:
            runs = search.rivals(search.optima(None, self._rng).runs, _RIVAL)
        else:
            runs = [search.advance(search.start_at(init, lambda: self._rng), 30, RACE_TOL)]
        values = at_mode.blocks.unpack(np.array([run.theta for run in runs]))
        if runs[0].log_likelihood == -np.inf:
            self.problem.refuse_impossible(values)
        if (blocks := self.problem.blocks).numerical:
            blocks.stepper.tune(self._points(values, 1)[0])
        return blocks.pack(values)

    @property
    def modes(self) -> int:
        return 1

    def sample(self, starts: Sequence[int], request: Request) -> Drawn:
        return super().sample(range(len(self._starts)), request)

    def _shares(self, thetas: np.ndarray) -> np.ndarray:
        assert isinstance(self._blocks.chain, HDPBlock)
        return self._blocks.chain.columns(thetas)[..., hdp.SHARE]

    def _aligned(
        self, thetas: np.ndarray, lp: np.ndarray, labelling: Labelling = "aligned"
    ) -> tuple[Ordered, Diagnosis]:
        """They are aligned only once they are all drawn."""
        values, shares, each = self._values(thetas), self._shares(thetas), thetas.reshape(-1, *thetas.shape[2:])
        found = {name: values[name].reshape(lp.shape) for name in SCALARS if len(values[name]) == lp.size}
        found |= {"states_used": (shares >= LEAST_SHARE).sum(-1), "the entropy of the shares": entr(shares).sum(-1)}
        if not self._blocks.numerical:  # the prior of the unused states would drown it
            log_priors = np.reshape([self._blocks.learner.objective(theta, 0.0) for theta in each], lp.shape)
            found["the log-likelihood"] = lp - log_priors
        return Ordered(values, {}, ""), diagnose(found)

    def _drawn(self, thetas: np.ndarray, lp: np.ndarray, aligned: Ordered, labelling: Labelling) -> Drawn:
        shares = self._shares(thetas)
        flat, used = shares.reshape(lp.size, -1), (shares >= LEAST_SHARE).sum(-1)
        aligned = self.problem.relabeller.in_order(aligned.values, lp.shape[1] // 2, labelling, flat)
        drawn = super()._drawn(thetas, lp, aligned, labelling)
        # Where no state is left empty, the limit is what sets their number.
        if np.mean((flat > 0).all(1)) > 0.5:
            drawn.record["warning"] = (
                f"The data use all {flat.shape[1]} states, so the limit may be what stops the StickyHDP from finding "
                f"more. Raise it, as in HMM({2 * flat.shape[1]}, A=StickyHDP(), ...)."
            )
        return drawn._replace(stats=drawn.stats | {"states_used": used})

    def _trouble(self, drawn: Drawn, thetas: np.ndarray, diagnosis: Diagnosis, thin: int, modes: int) -> str:
        used = drawn.stats["states_used"].mean(1).round(1).tolist()
        return (
            f"{shortfall(diagnosis, ({}, {}))} On average the chains use {used} states (see sample_stats.states_used). "
            "States that the data barely tell apart split and merge slowly. Ask for more draws, or for more sweeps "
            f"for each, such as thin={4 * thin}."
        )
