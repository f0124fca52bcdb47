"""The marginal likelihood."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_hmm.chain.running import base_of
from ppl_hmm.data.names import as_name
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model
from ppl_hmm.engine.limits import Seed, generator
from ppl_hmm.engine.params import Draws, foreign
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.diagnostics import ConvergenceWarning, warn
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.inference.evidence import is_drawn_from, log_mass
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.problem import Problem
from ppl_hmm.progress import counting, obeying_progress
from ppl_hmm.verbs.groups import draws_in, groups_of

MOST_UNKNOWNS = 2000
_LEAST_DRAWS = 40
_SPACE_ERROR = 1e-3  # in the log-likelihood, from a state space that is cut short


@dataclass(frozen=True, repr=False)
class MarginalLikelihood:
    log: float
    se: float  # the Monte Carlo standard error of `log`
    warning: str  # why it cannot be trusted, or empty

    def __repr__(self) -> str:
        return f"log marginal likelihood {self.log:.3f} (se {self.se:.2g})\n{self.warning}".strip()


@obeying_progress
def marginal_likelihood(
    model: Model, data: Data, posterior: Any, *, seed: Seed = None, progress: bool | None = None
) -> MarginalLikelihood:
    """log p(data) under the model's priors, over all the labellings of its states, by bridge sampling.

    `posterior` is what `sample_posterior` gave for this model and these data. The difference between two models' `.log`
    is their log Bayes factor. If the estimate or its `.se` cannot be trusted, a `ConvergenceWarning` says why, and so
    does `.warning`.
    """
    draws, groups, rng = draws_in(posterior), groups_of(posterior), generator(seed)
    if has_hdp(model):
        raise ValueError(
            "model: a StickyHDP's marginal likelihood cannot be measured, as its unused transitions underflow. Its "
            "posterior already weighs the numbers of states, in ph.derived. Or compare HMMs of each size."
        )
    chains = groups["posterior"].sizes.get("chain", 1)
    if draws.count < max(_LEAST_DRAWS, 2 * chains):
        raise ValueError(f"posterior: expected {_LEAST_DRAWS} draws or more, got {draws.count}. Use about 4,000.")
    problem = problem_for(model, data, "draw", draws.one(0))
    if problem.free_parameters() > MOST_UNKNOWNS or problem.density.dimension > MOST_UNKNOWNS:
        raise ValueError(f"model: it has more unknowns than the limit of {MOST_UNKNOWNS}. Use ph.compare.")
    values = _values_for(problem, draws, groups)
    while problem.enlarge(values, _SPACE_ERROR):
        pass
    with counting("Bridge sampling", "point"):
        found = log_mass(problem, values, chains, rng)
    troubles = [*_troubles_of(problem, draws), *found.troubles]
    lp = np.ravel(groups.get("sample_stats", {}).get("lp", ()))
    if len(lp) == draws.count and not is_drawn_from(problem, values, lp, rng):
        troubles.append(
            "the posterior's log densities are not this model's, so it was drawn under other covariates or fixed "
            "values. Sample it again for this model and these data"
        )
    warning = f"This marginal likelihood is not reliable: {'. Also, '.join(troubles)}." if troubles else ""
    if warning:
        warn(warning, ConvergenceWarning)
    return MarginalLikelihood(found.log, math.sqrt(found.variance), warning)


def _values_for(problem: Problem, draws: Draws, groups: dict[str, Any]) -> dict[str, np.ndarray]:
    """The draws of its unknowns. Those of any other posterior would give a wrong answer that looks right."""
    names = list(problem.density.unknowns)
    if isinstance(problem, HMMProblem):
        draws.check_is_of(problem.model)
        names = [name for name, site in problem.model.parameters.items() if not site.is_fixed]
    if not names:
        raise ValueError("model: every parameter is fixed, so its marginal likelihood is ph.log_likelihood.")
    if lacking := [name for name in names if name not in draws.values]:
        raise foreign(f"it lacks {lacking[0]!r}")
    for name, (_, own) in problem.observed_data().items():
        seen = groups.get("observed_data", {}).get(as_name(name))
        if seen is not None and own.dtype.kind in "fiub" and not np.array_equal(seen, own, equal_nan=True):
            raise ValueError(f"data: the posterior was drawn for other data, as its {name} differs. Pass the same.")
    theirs, ours = (
        json.loads(record.get("priors", "{}"), parse_float=lambda text: f"{float(text):.5g}")
        for record in (draws.record, problem.record())
    )
    if changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        raise foreign(f"it was drawn under another prior of {changed[0]!r}")
    if not all(np.isfinite(draws.values[name]).all() for name in names):
        raise ValueError("posterior: it holds NaN or infinite draws. Drop them, or sample it again.")
    return {name: draws.values[name] for name in names}


def _troubles_of(problem: Problem, draws: Draws) -> list[str]:
    """What is known against the draws and the priors before they are used."""
    found, record = [], draws.record
    if record.get("method") in ("laplace", "svi"):
        found.append(f'the draws of method="{record["method"]}" are only approximate. Use Gibbs or NUTS')
    if record.get("divergences", 0) > draws.count / 100:
        found.append(f"{record['divergences']} draws diverged, so NUTS may have missed some mass. Raise target_accept")
    if re.search(r"\bmodes?\b", record.get("warning", "")):
        found.append("the posterior has modes that its chains could not weigh, as its own warning says")
    for name, site in problem.density.survey.priors.items():
        is_masked = site["mask"] is False or getattr(site["fn"], "_mask", None) is False
        if is_masked or type(base_of(site["fn"])).__name__ == "ImproperUniform":
            found.append(f"the prior of {name!r} is improper, which leaves it an arbitrary constant. Give a proper one")
    return found
