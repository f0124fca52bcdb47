"""Posteriors."""

import time
from typing import Any, Literal

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model
from ppl_hmm.engine.limits import Seed, check_count, check_sweeps, generator, recordable
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.diagnostics import (
    ConvergenceWarning,
    warn,
)
from ppl_hmm.inference.dispatch import problem_for, read_init, sorts_states
from ppl_hmm.inference.executors import executor_for
from ppl_hmm.inference.gibbs import Gibbs, path_steps
from ppl_hmm.inference.hdp_gibbs import HDPGibbs
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.modes import Request, across_modes
from ppl_hmm.inference.output import to_arviz
from ppl_hmm.inference.problem import NoClosedForm, Problem
from ppl_hmm.inference.samplers import Nuts, approximate, check_reach
from ppl_hmm.inference.trouble import warn_of_light_states
from ppl_hmm.model.tables import draws_at
from ppl_hmm.progress import counting, obeying_progress

MOST_OBSERVED = 2_000_000  # steps, past which a posterior holds no copy of the data
_MANY_UNKNOWNS = 100
_WARMUP = {"gibbs": 300, "nuts": 300, "svi": 400, "laplace": 0}


@obeying_progress
def sample_posterior(
    model: Model,
    data: Data,
    *,
    method: Literal["auto", "gibbs", "nuts", "svi", "laplace"] = "auto",
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    thin: int | None = None,
    target_accept: float = 0.8,
    init: Any = None,
    relabel: bool = True,
    seed: Seed = None,
    progress: bool | None = None,
    executor: Any = None,
) -> Any:
    """Draw from the posterior of the unknown parameters, and return ArviZ's `DataTree`.

    - "auto" is Gibbs where the priors are conjugate and that is the quicker, else NUTS.
    - Gibbs runs `warmup` sweeps, then `thin` for each draw; by default, as many as the chains need to mix.
    - NUTS adapts for `warmup` draws, to the acceptance rate `target_accept`.
    - "laplace" is a Gaussian at the mode, and "svi" improves it by `warmup` variational steps. Trust either only if
      `posterior.attrs["pareto_k"]` is below 0.7 and `posterior.attrs["kl"]` is below 1.

    Gibbs and NUTS give each mode that the search finds its own weight. With `init`, a dict of values or a Fit, the
    chains start from the mode that it leads to, and the states stay in its order.

    `relabel` aligns interchangeable states across draws and chains.
    A `ConvergenceWarning` says why, if the result cannot be trusted: R-hat is not below 1.01, bulk
    ESS is not above 400, NUTS diverged or an approximation is poor.

    `executor`, a `concurrent.futures.Executor` or a Dask client, runs the chains, or holds a Dask bag of data.
    """
    began, seed = time.perf_counter(), recordable(seed)
    if method not in ("auto", *_WARMUP):
        raise ValueError(f"method: expected one of {['auto', *_WARMUP]}, got {method!r}.")
    for name, value, least in (("draws", draws, 1), ("chains", chains, 1), ("warmup", warmup, 0), ("thin", thin, 1)):
        if value is not None:
            check_count(name, value, least)
    check_sweeps(chains, warmup or 0, draws, thin or 1)
    problem, rng = problem_for(model, data, "draw", init := read_init(init), executor), generator(seed)
    executor = executor_for(executor, data)
    problem.check_columns()
    if not (problem.free_parameters() or problem.density.dimension):
        raise ValueError(
            "model: every parameter is fixed, so there is no posterior. Leave some out, or give them priors."
        )
    hmm = _for_gibbs(problem, method)
    method = "gibbs" if hmm else "nuts" if method == "auto" else method
    warmup = _WARMUP[method] if warmup is None or method == "laplace" else warmup
    request = Request(
        chains, draws, warmup, thin, "raw" if not relabel else "sorted" if sorts_states(model, init) else "aligned"
    )
    with counting("Searching", " steps"):
        if hmm:
            sampler: Any = (HDPGibbs if has_hdp(hmm.model) else Gibbs)(problem, hmm, init, rng, executor)
        elif method == "nuts":
            sampler = Nuts(problem, init, target_accept, rng, executor)
        else:
            sampler, drawn = None, approximate(problem, init, request, rng, executor)
    drawn = across_modes(sampler, request, rng) if sampler else drawn
    check_reach(problem, drawn.values)
    best = draws_at(drawn.values, np.array([drawn.stats["lp"].argmax()]))
    warn_of_light_states(problem, problem.params(best), has_priors=True)
    if "warning" in drawn.record:
        warn(drawn.record["warning"], ConvergenceWarning)
    posterior, coords = problem.variables(drawn.values, chains, drawn.axes)
    observed = problem.observed_data() if problem.steps() <= MOST_OBSERVED else {}
    record = {"method": method, "seed": str(seed), "warmup": warmup, **problem.record(), **drawn.record}
    return to_arviz(posterior, drawn.stats, observed, coords, record | {"sampling_time": time.perf_counter() - began})


def _for_gibbs(problem: Problem, method: str) -> HMMProblem | None:
    """Gibbs is the quicker where all of it is compiled. With closed forms in NumPy it is so only for many unknowns."""
    if method not in ("auto", "gibbs"):
        return None
    try:
        path_steps(hmm := problem.as_hmm())
    except NoClosedForm as reason:
        if method == "gibbs":
            raise ValueError(f'{reason} Or use method="nuts", which takes any model.') from None
        return None
    if method == "gibbs" or hmm.blocks.is_compiled or not hmm.has_data or has_hdp(hmm.model):
        return hmm
    return hmm if not hmm.blocks.numerical and hmm.free_parameters() > _MANY_UNKNOWNS else None
