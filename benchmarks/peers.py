"""The same jobs in hmmlearn and in dynamax, each in its best set-up. Every job returns what can be compared."""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_filter, hmm_posterior_mode, hmm_smoother
from hmmlearn import hmm

jax.config.update("jax_enable_x64", True)
logging.getLogger("hmmlearn").setLevel(logging.ERROR)

TRIALS = 9  # of a Multinomial


def hmmlearn_model(family, params, updates=1, tol=-np.inf, pseudocount=0.0):
    """At these parameters. `pseudocount` is added to the counts of pi and A."""
    states, priors = len(params["pi"]), {"startprob_prior": 1 + pseudocount, "transmat_prior": 1 + pseudocount}
    options = {"implementation": "scaling", "init_params": "", "n_iter": updates, "tol": tol, **priors}
    if family == "symbols":
        model = hmm.CategoricalHMM(states, n_features=params["B"].shape[1], **options)
        model.emissionprob_ = params["B"]
    elif family == "Multinomial":
        model = hmm.MultinomialHMM(states, n_trials=TRIALS, **options)
        model.emissionprob_ = params["probs"]
    elif family == "Poisson":
        model = hmm.PoissonHMM(states, **options)
        model.lambdas_ = params["rate"][:, None]
    elif family == "Mixture":
        model = hmm.GMMHMM(states, params["loc"].shape[1], **options)
        model.weights_, model.n_features = params["mixture_weights"], 1
        model.means_, model.covars_ = params["loc"][..., None], params["scale"][..., None] ** 2
        # Its own start runs k-means even when no parameter is left to it.
        model._init = lambda *_: (model._init_covar_priors(), model._fix_priors_shape())
    else:
        kind = {"multivariate": "full", "shared": "tied"}.get(family, "diag")
        model = hmm.GaussianHMM(states, kind, **options)
        model.means_ = params["loc"].reshape(states, -1)
        model.covars_ = params["scale"].reshape(states, -1) ** 2 if kind == "diag" else params["covariance"]
        # Its prior on the covariance stays on: without one, it fails where a state collapses.
        model.covars_prior = 1e-6 if kind == "diag" else 1e-6 * np.eye(model.means_.shape[1])
    model.startprob_, model.transmat_ = params["pi"], params["A"]
    return model


def hmmlearn_jobs(family, params, values, lengths, updates):
    model, column = hmmlearn_model(family, params), values.reshape(len(values), -1)
    return {
        "likelihood": lambda: model.score(column, lengths),
        "smoothing": lambda: model.predict_proba(column, lengths),
        "Viterbi": lambda: model.decode(column, lengths)[1],
        "EM": lambda: hmmlearn_model(family, params, updates).fit(column, lengths).transmat_,
    }


def _scores(family, params, x):
    if family == "symbols":
        return jnp.log(params["B"]).T[x]
    if family == "Poisson":
        return x[:, None] * jnp.log(params["rate"]) - params["rate"] - jax.scipy.special.gammaln(x + 1.0)[:, None]
    if family == "Normal":
        return jax.scipy.stats.norm.logpdf(x[:, None], params["loc"], params["scale"])
    lower = jnp.linalg.cholesky(params["covariance"])
    whitened = jnp.einsum("kab,tkb->tka", jnp.linalg.inv(lower), x[:, None] - params["loc"])
    log_root = jnp.log(jnp.diagonal(lower, 0, 1, 2)).sum(1) + x.shape[1] * jnp.log(2 * jnp.pi) / 2
    return -(whitened**2).sum(-1) / 2 - log_root


def _refit(family, params, x, weights):
    totals = weights.sum(0)
    if family == "symbols":
        return {"B": jax.ops.segment_sum(weights, x, params["B"].shape[1]).T / totals[:, None]}
    if family == "Poisson":
        return {"rate": x @ weights / totals}
    if family == "Normal":
        loc = x @ weights / totals
        return {"loc": loc, "scale": jnp.sqrt(x**2 @ weights / totals - loc**2)}
    loc, squares = weights.T @ x / totals[:, None], jnp.einsum("tk,tab->kab", weights, x[:, :, None] * x[:, None])
    return {"loc": loc, "covariance": squares / totals[:, None, None] - loc[:, :, None] * loc[:, None]}


def _wait_for(job, args):
    return job(*args).block_until_ready()


def padded_for_jax(values, lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
    padded[mask] = values
    return jax.device_put((padded, mask))


def dynamax_jobs(family, params, values, lengths, updates):
    """Jitted, under vmap, on data padded beforehand. Padding is scored as missing, and left out of EM's counts."""
    args = (jax.device_put(params), *padded_for_jax(values, lengths))

    def each(inference, params, x, mask):
        def one(x, mask):
            return inference(params["pi"], params["A"], jnp.where(mask[:, None], _scores(family, params, x), 0.0))

        return jax.vmap(one)(x, mask) if len(x) > 1 else jax.tree.map(lambda part: part[None], one(x[0], mask[0]))

    def update(params, x, mask):
        found = each(hmm_smoother, params, x, mask)
        smoothed = found.smoothed_probs * mask[..., None]
        # One matrix product, which is much quicker than dynamax's own sum over steps.
        moves = jnp.einsum("nti,ntj->ij", found.filtered_probs[:, :-1], (smoothed / found.predicted_probs)[:, 1:])
        moves *= params["A"]
        emission = _refit(family, params, x.reshape(-1, *x.shape[2:]), smoothed.reshape(mask.size, -1))
        return {"pi": smoothed[:, 0].mean(0), "A": moves / moves.sum(1, keepdims=True), **emission}

    jobs = {
        "likelihood": lambda *args: each(hmm_filter, *args).marginal_loglik.sum(),
        "filtering": lambda *args: each(hmm_filter, *args).filtered_probs,
        "smoothing": lambda *args: each(hmm_smoother, *args).smoothed_probs,
        "Viterbi": lambda *args: each(hmm_posterior_mode, *args),
        "EM": lambda params, *data: jax.lax.fori_loop(0, updates, lambda _, p: update(p, *data), params)["A"],
    }
    return {name: partial(_wait_for, jax.jit(job), args) for name, job in jobs.items()}, np.asarray(args[2])


def statsmodels_model(family, params, y, x):
    """A switching regression with a stationary start, and these parameters in its own order."""
    from statsmodels.tsa.api import MarkovRegression

    states = len(params["scale"])
    y, x = (y[1:], y[:-1]) if family == "loc~lag" else (y, x)
    if family == "A~x":
        options = {"exog_tvtp": np.c_[np.ones(len(x)), x]}
        logits = np.zeros((states, states, 2))
        logits[~np.eye(states, dtype=bool)] = params["A_coef"]
        moves = (logits - logits[:, -1:])[:, :-1].reshape(states, -1)  # against the last state, not against staying
    else:
        options, moves = {"exog": x}, params["A"][:, :-1]
    model = MarkovRegression(y, states, switching_variance=True, **options)
    vector = np.empty(model.k_params)
    for state in range(states):
        vector[model.parameters[state, "regime_transition"]] = moves[state]
        vector[model.parameters[state, "exog"]] = params.get("loc_coef", params.get("loc"))[state]
        vector[model.parameters[state, "variance"]] = params["scale"][state] ** 2
    return model, vector
