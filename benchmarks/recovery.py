"""Does the default answer recover the truth? `python benchmarks/recovery.py FIRST LAST METHOD... [effects]`.

Each seed from FIRST up to LAST is a problem of recovery_problems.py, or with `effects` a multilevel one. The methods
are fit, posterior, hmmlearn and dynamax. The search was tuned on seeds below 1,000.
"""

import logging
import sys
import time
import warnings

import numpy as np
import pandas as pd
from recovery_problems import multilevel, problem
from scipy import stats
from scipy.optimize import linear_sum_assignment

import ppl_hmm as ph

QUANTILE = stats.norm.ppf(0.95)


def matched(own, params):
    """For each true state, the learned one that holds most of its steps."""
    probs = ph.smooth(own.model, own.data, params, progress=False).probs
    return linear_sum_assignment(-np.eye(probs.shape[1])[own.path].T @ probs)[1]


def coverage(own, order, interval):
    """The share of the true values in their 90% intervals. A probability counts if 5 uses of it are expected."""
    visits, inside = np.bincount(own.path, minlength=len(order)), []
    for name, truth in own.truth.items():
        if name == "pi" or name.endswith("_z") or own.model.parameters[name].is_fixed:
            continue
        lower, upper = (each[order][:, order] if name == "A" else each[order] for each in interval(name))
        counts = np.minimum(truth, 1 - truth) * visits[:, None] if name in ("A", "B") else np.full(truth.shape, np.inf)
        inside += [((lower <= truth) & (truth <= upper))[(counts >= 5) & ~np.isnan(lower)]]
    return np.concatenate(inside).mean()


def of_fit(own, seed):
    began, fit = time.perf_counter(), ph.fit(own.model, own.data, seed=seed, progress=False)
    found = {"seconds": time.perf_counter() - began, "log_likelihood": fit.log_likelihood}
    if "loc_id_z" in own.truth:  # the truth's likelihood is given its effects, so the fit's must be too
        found["log_likelihood"] = ph.log_likelihood(own.model, own.data, fit)
    if fit.free_parameters <= 150 and (errors := fit.standard_errors):
        bounds = {name: fit.params[name] + np.multiply.outer([-QUANTILE, QUANTILE], errors[name]) for name in errors}
        found["coverage"] = coverage(own, matched(own, fit), bounds.get)
    return found


def of_posterior(own, seed):
    began, drawn = time.perf_counter(), ph.sample_posterior(own.model, own.data, draws=250, seed=seed, progress=False)
    seconds, posterior = time.perf_counter() - began, drawn.posterior
    order = matched(own, drawn.isel(draw=slice(None, None, 25)))
    return {
        "seconds": seconds,
        "coverage": coverage(own, order, lambda name: np.quantile(posterior[name], [0.05, 0.95], (0, 1))),
    }


def of_hmmlearn(own, seed):
    from hmmlearn import hmm

    kinds = {"symbols": hmm.CategoricalHMM, "Poisson": hmm.PoissonHMM, "multivariate": hmm.GaussianHMM}
    kinds |= {"Normal": hmm.GaussianHMM, "scales apart": hmm.GaussianHMM}
    if own.family not in kinds or "gaps" in own.quirks or "told" in own.quirks:
        return None
    options = {"covariance_type": "full"} if own.family == "multivariate" else {}
    column, began = own.values.reshape(len(own.values), -1), time.perf_counter()
    try:
        fitted = kinds[own.family](len(own.model.states), random_state=seed, **options).fit(column, own.lengths)
        return {"seconds": time.perf_counter() - began, "log_likelihood": fitted.score(column, own.lengths)}
    except ValueError:  # a state has collapsed
        return {"log_likelihood": -np.inf}


def of_dynamax(own, seed):
    """Its default start is a draw from its prior. It compiles for each shape, which its time includes."""
    import jax
    from dynamax import hidden_markov_model as hmm

    jax.config.update("jax_enable_x64", True)
    if (
        own.family in ("Gamma", "regression", "autoregression", "multilevel")
        or "gaps" in own.quirks
        or "told" in own.quirks
    ):
        return None
    states, values = len(own.model.states), own.values.reshape(len(own.lengths), own.lengths[0], -1)
    if own.family == "symbols":
        model = hmm.CategoricalHMM(states, 1, own.truth["B"].shape[1])
    else:
        model = (hmm.PoissonHMM if own.family == "Poisson" else hmm.GaussianHMM)(states, values.shape[-1])
    began, values = time.perf_counter(), jax.numpy.asarray(values)
    logs = model.fit_em(*model.initialize(jax.random.PRNGKey(seed)), values, verbose=False)
    seconds, total = (
        time.perf_counter() - began,
        jax.vmap(lambda one: model.marginal_log_prob(logs[0], one))(values).sum(),
    )
    jax.clear_caches()
    return {"seconds": seconds, "log_likelihood": float(total)}


def main(first, last, *flags):
    known = {"fit": of_fit, "posterior": of_posterior, "hmmlearn": of_hmmlearn, "dynamax": of_dynamax}
    methods = {name: known[name] for name in flags if name != "effects"}
    rows = []
    for seed in range(int(first), int(last)):
        own = (multilevel if "effects" in flags else problem)(seed)
        at_truth, states = ph.log_likelihood(own.model, own.data, own.truth), len(own.model.states)
        for name, method in methods.items():
            if (name != "posterior" or states <= 6) and (found := method(own, seed)):
                reached = float(found["log_likelihood"] >= at_truth) if "log_likelihood" in found else np.nan
                size = "2-4" if states <= 4 else "5-9" if states <= 9 else "10-25"
                rows.append({"method": name, "states": size, "reached": reached, "coverage": np.nan} | found)
                print(
                    seed,
                    own,
                    name,
                    {key: round(value, 2) for key, value in found.items()},
                    "MISS" * (reached == 0),
                    flush=True,
                )
    table = pd.DataFrame(rows)
    for keys in (["method", "states"], ["method"]):
        columns = {"problems": ("states", "size"), "reached": ("reached", "mean"), "seconds": ("seconds", "median")}
        print(
            table.groupby(keys).agg(**columns, intervals=("coverage", "count"), coverage=("coverage", "mean")).round(3)
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
