"""Posteriors."""

import time
import warnings
from typing import Any

from tqdm.auto import tqdm

from ppl_hmm.data.sequences import Data
from ppl_hmm.inference.diagnostics import ConvergenceWarning, explain
from ppl_hmm.inference.gibbs import Gibbs
from ppl_hmm.inference.output import describe_priors, observed_data, to_arviz, variables
from ppl_hmm.inference.problem import Problem
from ppl_hmm.model.hmm import HMM
from ppl_hmm.queries.binding import Model
from ppl_hmm.queries.checks import Seed, check_count, generator, recordable


def sample_posterior(
    model: Model,
    data: Data,
    *,
    method: str = "auto",
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    thin: int | None = None,
    relabel: bool = True,
    seed: Seed = None,
    progress: bool | None = None,
) -> Any:
    """Draw from the posterior of the unknown parameters, and return the installed ArviZ's own result type.

    Gibbs runs `warmup` sweeps, then `thin` for each draw; by default, as many as the chains need to mix. `relabel`
    aligns interchangeable states across draws and chains. The progress bar shows after a second, or as `progress`
    says. A `ConvergenceWarning` says why, if R-hat is not below 1.01 or bulk ESS not above 400.
    """
    began, seed = time.perf_counter(), recordable(seed)
    if method not in ("auto", "gibbs"):
        raise ValueError(f'method: expected "auto" or "gibbs", got {method!r}.')
    for name, value, least in (("draws", draws, 1), ("chains", chains, 1), ("warmup", warmup, 0), ("thin", thin, 1)):
        if value is not None:
            check_count(name, value, least)
    if not isinstance(model, HMM) or model.moves_by_step:
        raise TypeError("model: sample_posterior takes an HMM with one matrix A.")
    problem, warmup = Problem(model, data), 300 if warmup is None else warmup
    if not problem.free.any():
        raise ValueError(
            "model: every parameter is fixed, so there is no posterior. Leave some out, or give them priors."
        )
    with tqdm(desc="Gibbs", unit=" sweeps", disable=progress is False, delay=0 if progress else 1) as bar:
        sampler = Gibbs(problem, chains, generator(seed), bar)
        sampled = sampler.sample(draws, warmup, thin, relabel)
    record = {"method": "gibbs", "seed": str(seed), "warmup": warmup, "thin": sampled.thin, "modes": sampled.modes}
    if not sampled.diagnosis.is_good:
        slow = f"run more sweeps for each draw, such as thin={4 * sampled.thin}"
        record["warning"] = explain(
            sampled.diagnosis, sampled.lp, sampled.modes, sampler.idle_states(sampled.thetas), slow
        )
        warnings.warn(str(record["warning"]), ConvergenceWarning, stacklevel=2)
    record |= {"priors": describe_priors(problem.resolved), "sampling_time": time.perf_counter() - began}
    posterior, observed = variables(problem.model, sampled.thetas), observed_data(problem)
    return to_arviz(posterior, {"lp": sampled.lp}, observed, problem.model.coords(), record)
