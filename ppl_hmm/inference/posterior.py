"""Posteriors."""

import time
from concurrent.futures import Executor
from typing import Any, Literal

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.inference.diagnostics import (
    ConvergenceWarning,
    diagnose,
    explain,
    explain_approximation,
    explain_divergences,
    explain_swapped_labels,
    warn,
)
from ppl_hmm.inference.executors import executor_for
from ppl_hmm.inference.gibbs import FractionalWeights, Gibbs
from ppl_hmm.inference.output import Drawn, to_arviz
from ppl_hmm.inference.subject import NoClosedForm, Subject, check_columns, subject_of
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.priors import NotConjugate
from ppl_hmm.process import progress_bar
from ppl_hmm.queries.binding import Model
from ppl_hmm.queries.checks import Seed, check_count, check_sweeps, generator, recordable

MOST_OBSERVED = 2_000_000  # steps, past which a posterior holds no copy of the data
_WARMUP = {"gibbs": 300, "nuts": 300, "svi": 400, "laplace": 0}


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
    relabel: bool = True,
    seed: Seed = None,
    progress: bool | None = None,
    executor: Any = None,
) -> Any:
    """Draw from the posterior of the unknown parameters, and return the installed ArviZ's own result type.

    - "auto" is Gibbs where every prior is conjugate, else NUTS.
    - Gibbs runs `warmup` sweeps, then `thin` for each draw; by default, as many as the chains need to mix.
    - NUTS adapts for `warmup` draws, to the acceptance rate `target_accept`.
    - "laplace" is a Gaussian at the mode, and "svi" improves it by `warmup` variational steps. Trust either only if
      `posterior.attrs["pareto_k"]` is below 0.7 and `posterior.attrs["kl"]` is below 1.

    `relabel` aligns interchangeable states across draws and chains. The progress bar shows after a second, or as
    `progress` says. A `ConvergenceWarning` says why, if the result cannot be trusted: R-hat is not below 1.01, bulk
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
    subject, drawn = subject_of(model, data, "draw", executor=executor), None
    executor = executor_for(executor, data)
    check_columns(subject)
    if not subject.free_parameters():
        raise ValueError(
            "model: every parameter is fixed, so there is no posterior. Leave some out, or give them priors."
        )

    def warmup_of(engine: str) -> int:
        return _WARMUP[engine] if warmup is None or engine == "laplace" else warmup

    if method in ("auto", "gibbs"):
        try:
            drawn = _gibbs(
                subject, chains, draws, warmup_of("gibbs"), thin, relabel, generator(seed), progress, executor
            )
        except (NoClosedForm, NotConjugate, FractionalWeights) as reason:
            if method == "gibbs":
                raise ValueError(f'{reason} Or use method="nuts", which takes any model.') from None
        method = "nuts" if drawn is None else "gibbs"
    if drawn is None:
        from ppl_hmm.inference.general import engines

        if method == "nuts":
            settings = {"warmup": warmup_of(method), "target_accept": target_accept, "progress": progress}
            drawn = engines.nuts(subject, chains, draws, thin or 1, relabel, generator(seed), executor, **settings)
            trouble = _trouble_with_nuts(subject, drawn, target_accept)
        else:
            drawn = engines.approximate(subject, chains, draws, warmup_of(method), relabel, generator(seed), executor)
            trouble = explain_approximation(drawn.record["pareto_k"], drawn.record["kl"], drawn.record["modes"])
        drawn.record.update({"warning": trouble} if trouble else {})
    if "warning" in drawn.record:
        warn(drawn.record["warning"], ConvergenceWarning)
    posterior, coords = subject.variables(drawn.values, drawn.axes)
    observed = subject.observed_data() if subject.steps() <= MOST_OBSERVED else {}
    record = {"method": method, "seed": str(seed), "warmup": warmup_of(method), "priors": subject.priors()}
    record |= model.families() if isinstance(model, HMM) else {}
    record |= drawn.record | {"sampling_time": time.perf_counter() - began}
    return to_arviz(posterior, drawn.stats, observed, coords, record)


def _gibbs(
    subject: Subject,
    chains: int,
    draws: int,
    warmup: int,
    thin: int | None,
    relabel: bool,
    rng: np.random.Generator,
    progress: bool | None,
    executor: Executor | None,
) -> Drawn:
    problem = subject.conjugate()
    problem.priors("draw")  # so that no bar is shown for a model that is not conjugate
    with progress_bar("Gibbs", " sweeps", progress=progress) as bar:
        sampler = Gibbs(problem, chains, rng, bar, executor)
        sampled = sampler.sample(draws, warmup, thin, relabel)
    record: dict[str, Any] = {"thin": sampled.thin, "modes": sampled.modes}
    values = subject.from_conjugate(problem.model.unpack(sampled.thetas))
    if not sampled.diagnosis.is_good:
        slow, idle = (
            f"run more sweeps for each draw, such as thin={4 * sampled.thin}",
            sampler.idle_states(sampled.thetas),
        )
        record["warning"] = explain(
            sampled.diagnosis, subject.variables(values, {}), sampled.lp, sampled.modes, idle, slow
        )
    return Drawn(values, {"lp": sampled.lp}, {}, record)


def _trouble_with_nuts(subject: Subject, drawn: Drawn, target_accept: float) -> str:
    found = [explain_divergences(drawn.stats["diverging"], target_accept)]
    if not (diagnosis := diagnose(drawn.values)).is_good:
        swapped, slow = (
            explain_swapped_labels(drawn.values) if diagnosis.r_hat > 1.1 else "",
            "ask for more warmup and draws",
        )
        named = subject.variables(drawn.values, drawn.axes)
        found.append(swapped or explain(diagnosis, named, drawn.stats["lp"], drawn.record["modes"], 0, slow))
    return " ".join(filter(None, found))
