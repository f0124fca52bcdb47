"""Pointwise log-likelihoods against leaving each observation out by brute force, and the ranking built on them."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from tests.support import brute_force
from tests.support import workflow_cases as cases
from tests.support.common import GAUSSIAN, PI, A, simulated
from tests.support.workflow_cases import NORMAL, as_posterior, case, data_of, posterior_of, random_draws


def scored(model, data, posterior, **options):
    return ph.pointwise_log_likelihood(model, data, posterior, **options).log_likelihood["z_obs"][0]


def enumerated(draw, values, labels):
    scores = brute_force.with_labels(brute_force.normal_scores(draw["loc"], draw["scale"], values), labels)
    return brute_force.by_enumeration(draw["pi"], draw["A"], scores).log_likelihood


LEFT_TO_RIGHT = {"pi": [1, 0, 0], "A": [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], "loc": [0, 50, 100], "scale": [1] * 3}


@pytest.mark.parametrize(
    ("draws", "values", "labels"),
    [
        (random_draws(3), [0.2, np.nan, 3.0, 1.5, -1.0], [np.nan] * 5),
        (random_draws(3), [0.2, 2.0, 3.0, 1.5, -1.0], [np.nan, 0, np.nan, 1, np.nan]),
        (random_draws(2), [0.0, 1000.0, 3.0], [np.nan] * 3),
        ([LEFT_TO_RIGHT], [0.0, 100, 100, 0, 0], [np.nan] * 5),
    ],
)
def test_each_step_left_out_of_an_enumeration(draws, values, labels):
    model, rows = ph.HMM(len(draws[0]["pi"]), emission=ph.Normal()), np.flatnonzero(~np.isnan(values))
    found = scored(model, ph.Sequences(values, labels=labels), posterior_of(*draws))
    without = [np.where(np.arange(len(values)) == row, np.nan, values) for row in rows]
    expected = [[enumerated(d, values, labels) - enumerated(d, rest, labels) for rest in without] for d in draws]
    assert_allclose(found, expected, rtol=1e-10, atol=1e-9)
    assert found["step"].to_numpy().tolist() == rows.tolist()


@pytest.mark.filterwarnings("ignore:data. no observed step has")  # the shortest prefix of an autoregression
@pytest.mark.parametrize("name", cases.MODELS)
def test_every_kind_of_model(name):
    model, data, first = case(name)[0], data_of(name, 7, lengths=[4, 3]), int(name == "lags")
    whole, posterior = ph.log_likelihood(model, data), as_posterior(model)
    assert_allclose(scored(model, data, posterior, by="sequence")[0], ph.log_likelihood(model, data, by="sequence"))
    growing = [ph.log_likelihood(model, data_of(name, 4, range(rows, 4))) for rows in range(first, 5)]
    assert_allclose(scored(model, data, posterior, by="next")[0, : 4 - first], np.diff(growing))
    if name == "lags":
        with pytest.raises(ValueError, match='Use by="next"'):
            scored(model, data, posterior)
        return
    expected = [whole - ph.log_likelihood(model, data_of(name, 7, [row], lengths=[4, 3])) for row in range(7)]
    assert_allclose(scored(model, data, posterior)[0], expected)


def test_a_label_stays_known_under_durations():
    model, labels = case("durations")[0], [None, 1, None, 0]
    totals = [ph.log_likelihood(model, data_of("durations", 4, hidden, labels=labels)) for hidden in ([], [1])]
    found = scored(model, data_of("durations", 4, labels=labels), as_posterior(model))
    assert_allclose(found[0, 1], totals[0] - totals[1])


@pytest.mark.parametrize("by", ["step", "sequence"])
def test_a_weight_counts_as_copies(by):
    parts, posterior = [[0.0, 1.0], [3.0], [2.0]], posterior_of(*random_draws(2))
    weighted = scored(NORMAL, ph.Sequences(parts, weights=[2, 0, 1]), posterior, by=by)
    assert_allclose(np.sort(weighted), np.sort(scored(NORMAL, [parts[0], parts[0], parts[2]], posterior, by=by)))
    with pytest.raises(ValueError, match="weights, sequence 1: expected a whole number"):
        scored(NORMAL, ph.Sequences(parts, weights=[1, 0.5, 1]), posterior, by=by)


def test_a_program_is_refused_only_if_it_reads_its_own_past():
    def of_residuals(y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        ph.hidden_chain("z", PI, A, dist.Normal(torch.zeros(2), 1.0), obs=y[1:] - slope[0] * y[:-1])

    posterior, (x, y) = (
        posterior_of({"slope": [0.5, -0.5]}),
        torch.randn(2, 6, generator=torch.Generator().manual_seed(0)),
    )
    for lagged in (cases.autoregression, of_residuals):
        with pytest.raises(ValueError, match="lagged observations"):
            scored(lagged, y, posterior)
        assert_allclose(scored(lagged, y, posterior, by="next").sum(), ph.log_likelihood(lagged, y, posterior))
    without = torch.where(torch.arange(6) == 2, torch.nan, y)
    totals = [ph.log_likelihood(cases.regression, (x, each), posterior) for each in (y, without)]
    assert_allclose(scored(cases.regression, (x, y), posterior)[0, 2], totals[0] - totals[1])


def test_arviz_finds_the_exact_leave_one_out_density():
    counts, model = np.array([3, 5, 2, 4, 6, 3, 1, 4, 5, 3]), ph.HMM(1, emission=ph.Poisson(dist.Gamma(2.0, 0.5)))
    posterior = ph.sample_posterior(model, counts, draws=4000, seed=0)
    loo = az.loo(ph.pointwise_log_likelihood(model, counts, posterior))
    exposure = 0.5 + len(counts) - 1
    exact = stats.nbinom.logpmf(counts, 2 + counts.sum() - counts, exposure / (exposure + 1)).sum()
    in_sample = stats.nbinom.logpmf(counts, 2 + counts.sum(), (exposure + 1) / (exposure + 2)).sum()
    assert abs((loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) - exact) < 0.08 < abs(in_sample - exact) / 4
    assert "log_likelihood" not in posterior


def test_compare_agrees_with_arviz_and_with_the_fits():
    values, models = simulated(GAUSSIAN, 300), {"one": ph.HMM(1, emission=ph.Normal()), "two": NORMAL}
    with warnings.catch_warnings(action="ignore"):
        table = ph.compare(models, values, seed=0, draws=300)
        theirs = az.compare(
            {
                name: ph.pointwise_log_likelihood(model, values, ph.sample_posterior(model, values, seed=0, draws=300))
                for name, model in models.items()
            }
        )
    assert list(table.index) == list(theirs.index) == ["two", "one"]
    assert_allclose(table["elpd_loo"], theirs["elpd" if "elpd" in theirs else "elpd_loo"], rtol=0.02)
    assert_allclose(table["dse"], theirs["dse"], rtol=0.05)  # ArviZ 1 rounds
    best = ph.fit(NORMAL, values, method="mle", seed=0)
    assert_allclose(table.loc["two", ["aic", "bic"]].astype(float), [best.aic, best.bic])


def test_compare_scores_lagged_models_on_the_same_rows():
    values = pd.Series(case("lags")[1]["y"][:80])
    models = {
        "plain": ph.HMM(1, emission=ph.Normal()),
        "lagged": ph.HMM(1, emission=ph.Normal(ph.Formula("lag(y, 3)"))),
    }
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):
        table = ph.compare(models, values, seed=0, draws=100, chains=2)
    assert set(table["by"]) == {"next"} and list(table["points"]) == [77, 77]
    expected = stats.norm.logpdf(values[3:], values.mean(), values.std(ddof=0)).sum()
    assert_allclose(table.loc["plain", "log_likelihood"], expected, rtol=1e-6)


def test_compare_reports_an_influential_point():
    values = np.append(np.random.default_rng(0).normal(size=20), 40.0)
    row = ph.compare({"one": ph.HMM(1, emission=ph.Normal())}, values, seed=0).iloc[0]
    assert row["warning"] and row["unreliable"] == 1 and row["pareto_k"] > 0.7


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_compare_refuses_models_of_different_columns():
    models = {
        "one": ph.HMM(1, emission=ph.Independent(y=ph.Normal())),
        "both": ph.HMM(1, emission=ph.MultivariateNormal()),
    }
    with pytest.raises(ValueError, match=r"same columns.*'one': \('w',\)"):
        ph.compare(models, data_of("multivariate", 30), seed=0, draws=20, warmup=20, chains=1)


QUICK = {"seed": 0, "method": "laplace", "draws": 50, "chains": 1}
TALLIES = pd.DataFrame(np.random.default_rng(0).poisson(2, (30, 2)), columns=["a", "b"])
EXPONENTIAL = ph.Emission(dist.Exponential)


def one_state(emission):
    return ph.HMM(1, emission=emission)


def declared(emission):
    def program(y):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        ph.hidden_chain("z", PI, A, emission(rate * torch.tensor([1.0, 2.0])), obs=y)

    return program


def looped(emission):
    def program(y):
        rate, z = pyro.sample("rate", dist.Gamma(2.0, 1.0)), 0
        for t in pyro.markov(range(len(y))):
            z = pyro.sample(f"z_{t}", dist.Categorical(torch.tensor(A)[z]))
            pyro.sample(f"y_{t}", emission(rate * (1 + z)), obs=y[t])

    return program


def inflated(rate):
    return dist.ZeroInflatedDistribution(dist.Normal(rate, 1.0), gate=torch.tensor(0.2))


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
@pytest.mark.parametrize(
    ("density", "probability", "alike"),
    [
        (one_state(EXPONENTIAL), one_state(ph.Categorical()), one_state(ph.ZeroInflated(ph.Poisson()))),
        (one_state(ph.Normal()), one_state(ph.ZeroInflated(EXPONENTIAL)), declared(inflated)),
        (declared(dist.Exponential), declared(dist.Poisson), one_state(ph.Poisson())),
        (looped(dist.Exponential), looped(dist.Poisson), one_state(ph.Poisson())),
    ],
)
def test_compare_never_ranks_a_density_against_probabilities(density, probability, alike):
    counts = torch.tensor([3.0, 0, 1, 2, 0, 4, 1, 2])
    with pytest.raises(ValueError, match="'d' gives a density and 'p' a probability"):
        ph.compare({"p": probability, "d": density}, counts, **QUICK)
    assert len(ph.compare({"p": probability, "alike": alike}, counts, **QUICK)) == 2


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_compare_matches_densities_column_by_column():
    first = one_state(ph.Independent(a=ph.Poisson(), b=ph.Normal()))
    assert (
        len(ph.compare({1: first, 2: one_state(ph.Independent(b=EXPONENTIAL, a=ph.Poisson()))}, TALLIES, **QUICK)) == 2
    )
    for other in (ph.Independent(b=ph.Poisson(), a=ph.Normal()), ph.MultivariateNormal()):
        with pytest.raises(ValueError, match=r"30 steps of the column .* a density"):
            ph.compare({1: first, 2: one_state(other)}, TALLIES, **QUICK)
    without_zeros = {1: one_state(EXPONENTIAL), 2: one_state(ph.ZeroInflated(EXPONENTIAL))}
    assert len(ph.compare(without_zeros, TALLIES["a"] + 1, **QUICK)) == 2


@pytest.mark.parametrize("trouble", ["unconverged", "degenerate"])
def test_compare_leaves_a_doubtful_likelihood_blank(trouble, monkeypatch):
    values, models = simulated(GAUSSIAN, 100), {"one": one_state(ph.Normal()), "two": NORMAL}
    if trouble == "unconverged":
        monkeypatch.setattr("ppl_hmm.verbs.comparison.fit", partial(ph.fit, max_iter=4, tol=1e-12))
    else:
        values[30:70] = 1.0
    with pytest.warns(UserWarning) as heard:
        table = ph.compare(models, values, seed=0, draws=50, chains=1)
    assert any(str(each.message).startswith("Model 'two': its log_likelihood, aic and bic") for each in heard)
    assert table.loc["two", ["log_likelihood", "aic", "bic"]].isna().all()
    assert table["elpd_loo"].notna().all() and np.isfinite(table.loc["one", "aic"])


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_compare_is_deaf_to_the_settings_of_arviz():
    def table():
        return ph.compare({"one": one_state(ph.Normal()), "two": NORMAL}, simulated(GAUSSIAN, 40), seed=0, draws=50)

    with az.rc_context({"stats.ic_pointwise": False, "data.index_origin": 1}):
        found = table()
    pd.testing.assert_frame_equal(found, table())


def test_compare_on_threads_gives_each_warning_to_its_own_model():
    def compare(name):
        return ph.compare({name: NORMAL}, simulated(GAUSSIAN, 40), seed=0, draws=20, chains=1)

    with pytest.warns(ph.ConvergenceWarning) as heard, ThreadPoolExecutor(3) as pool:
        list(pool.map(compare, range(6)))
        warnings.warn("Later: still heard", stacklevel=1)
    starts = [str(each.message).partition(":")[0] for each in heard]
    assert sorted(starts) == ["Later", *[f"Model {name}" for name in range(6)]]


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning", "ignore::ppl_hmm.DegenerateWarning")
def test_the_simplest_model_near_the_best_is_chosen_and_the_posteriors_are_kept():
    models = {states: ph.HMM(states, emission=ph.Normal()) for states in (1, 2, 3)}
    tables = [ph.compare(models, simulated(GAUSSIAN, 200, seed), seed=0, draws=100, thin=1) for seed in range(4)]
    assert [table.index[table["chosen"]].tolist() for table in tables] == [[2]] * 4
    assert tables[0].posteriors[3].posterior.sizes["state"] == 3
