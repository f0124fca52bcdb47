"""Replicated data, as the groups that ArviZ's own checks read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_hmm.data.names import as_name
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model, bind, kind_of
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.limits import Seed, check_count, check_size, generator
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.inference.output import result_of, to_arviz
from ppl_hmm.inference.problem import Problem
from ppl_hmm.model.arrays import draw_categories
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.groups import by_draw, draws_in, groups_of, with_data


@obeying_progress
def posterior_predictive(
    model: Model,
    data: Data,
    posterior: Any,
    *,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
) -> Any:
    """A copy of the posterior with a `posterior_predictive` group: at each draw, a new path and new observations.

    They have the lengths and covariates of `data`, which become the `observed_data`. Symbols that are not numbers
    are given by their place in the coordinate `symbol`.

    Beside a `log_likelihood` group of steps, `az.loo_pit` needs each step drawn given the same other observations
    as its score is. The group then holds those, and the replicates on new paths are in the group `predictions`.
    """
    bound, rng = bind(model, data, draws := draws_in(posterior), chain), generator(seed)
    bound.require_distributions("posterior_predictive")
    groups = with_data(groups_of(posterior), observed_by(problem_for(model, data, "draw", draws.one(0))))
    groups.pop("predictions", None)
    groups["posterior_predictive"] = _group(
        lambda: bound.recorded(bound.replicates(rng)), groups["posterior"], groups["observed_data"], chain
    )
    if "log_likelihood" in groups and groups["log_likelihood"].attrs.get("by") in ("step", "next"):
        groups |= held_out_replicates(bound, groups, chain, rng)
    return result_of(groups)


def held_out_replicates(
    bound: BoundModel, groups: dict[str, Any], chain: str | None, rng: np.random.Generator
) -> dict[str, Any]:
    """The groups that a result with both replicates and scores by step has in place of its replicates."""
    by, replicated = groups["log_likelihood"].attrs["by"], groups["posterior_predictive"]

    def drawn() -> np.ndarray:
        states = [draw_categories(own.held_out(by == "step")[0], rng) for own in bound.chains()]
        return bound.recorded(bound.emitted_on(np.array(states), rng))

    held_out = _group(drawn, groups["posterior"], groups["observed_data"], chain).assign_attrs(by=by)
    return {"posterior_predictive": held_out} | ({} if "by" in replicated.attrs else {"predictions": replicated})


@obeying_progress
def prior_predictive(
    model: Model,
    data: Data,
    *,
    draws: int = 500,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
) -> Any:
    """An ArviZ result with the groups `prior`, `prior_predictive` and `observed_data`.

    Default priors are those that a fit to `data` would use. Lags read the data, as a vague prior's would explode.
    """
    check_count("draws", draws)
    check_size("draws: the prior's values", (draws, 500))  # each draw is held as tensors of its own, in about 4 kB
    problem, rng = problem_for(model, data, "draw"), generator(seed)
    observed = observed_by(problem)
    check_size("The replicated data", (draws, max((each.size for each in observed.values()), default=1)))
    values, replicates = kind_of(model, chain).from_prior(problem.resolved, data, draws, chain, rng)
    variables, coords = problem.variables(values, 1, {})
    if not variables:
        raise ValueError("model: every parameter is fixed, so it has no prior. Draw data from it with ph.simulate.")
    prior = groups_of(to_arviz(variables, {}, {}, coords, {"priors": problem.record()["priors"]}))["posterior"]
    replicated = _group(lambda: replicates, prior, observed, chain)
    return result_of({"prior": prior, "prior_predictive": replicated, "observed_data": observed})


def observed_by(problem: Problem) -> Any:
    """The group `observed_data`. It is empty where a program observes only residuals."""
    import xarray as xr

    placeholder: Any = {"none": (("chain", "draw"), np.zeros((1, 1)))}
    groups = groups_of(to_arviz(placeholder, {}, problem.observed_data(), problem.params({}).coords, {}))
    return groups.get("observed_data", xr.Dataset())


def _group(drawn: Callable[[], np.ndarray], like: Any, observed: Any, chain: str | None) -> Any:
    names = [
        name for name in observed.data_vars if name == as_name(f"{chain}_obs") or (not chain and name.endswith("_obs"))
    ]
    if not names:
        raise ValueError(
            "model: what its chain observes depends on the parameters, as residuals do, so the data cannot be "
            "replicated. Pass the data themselves as obs=, and move the rest into the emission."
        )
    seen = observed[names[0]]
    check_size("The replicated data", shape := (like.sizes["chain"] * like.sizes["draw"], *seen.shape))
    return by_draw(like, names[0], drawn().reshape(shape), seen.dims, dict(observed.coords))
