"""One set of checks, over every family and structure."""

import pickle
import warnings
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from scipy.special import logsumexp, softmax

import ppl_hmm as ph
from tests.support.structured_cases import CASES, STATES

every_case = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")
TOLERANCE = 2e-6  # torch's Bessel function is good to 1e-7


@cache
def short(name):
    """Two ragged sequences, with a step wholly missing and, where that can be, one partly."""
    case = CASES[name]
    frame = case.simulated([9, 3], seed=1)
    frame.loc[104, list(case.columns)] = np.nan
    if len(case.columns) == 2:
        frame.loc[102, case.columns[0]] = frame.loc[110, case.columns[1]] = np.nan
    return frame


@cache
def long(name):
    frame = CASES[name].simulated([700, 450, 350], seed=2)
    frame.loc[frame.index[5::40], list(CASES[name].columns)] = np.nan
    return frame


@every_case
@pytest.mark.parametrize("is_labelled", [False, True])
def test_every_verb_agrees_with_enumeration(name, is_labelled):
    case, frame = CASES[name], short(name)
    frame = frame.assign(label=frame.truth.where(frame.index.isin([100, 106, 110]) & is_labelled))
    data, weights = case.read(frame, labels="label" if is_labelled else None, weights=[2, 3]), np.array([2, 3])
    given = (case.model, data, case.values)
    smoothed, best, drawn = ph.smooth(*given), ph.viterbi(*given), ph.sample_paths(*given, draws=4000, seed=0)
    totals, peaks = [], []
    for number, (_, part) in enumerate(frame.groupby("id")):
        paths, logs = case.enumerated(part)
        known = part.label.map({"low": 0, "high": 1}).to_numpy(float)
        logs[((paths != known) & (known == known)).any(1)] = -np.inf
        totals, peaks = [*totals, logsumexp(logs)], [*peaks, logs.max()]
        assert_allclose(smoothed[number].probs[:, 1], softmax(logs) @ paths, atol=TOLERANCE)
        assert logs[int("".join(map(str, best[number].path)), 2)] == pytest.approx(logs.max())
        assert_allclose(ph.filter(*given)[number].probs[-1], smoothed[number].probs[-1], atol=1e-9)
    assert_allclose(ph.log_likelihood(*given, by="sequence"), weights * totals, atol=TOLERANCE)
    assert best.log_prob == pytest.approx(weights @ peaks, abs=TOLERANCE)
    assert ph.log_joint(case.model, data, best.states, case.values) == pytest.approx(best.log_prob)
    both = logsumexp(ph.forward(*given) + ph.backward(*given), 1)
    assert_allclose(both, np.repeat(totals, [9, 3]), atol=TOLERANCE)
    assert_allclose(drawn.mean(0), smoothed.probs[:, 1], atol=0.04)
    assert smoothed.to_frame().index.equals(frame.index) and list(smoothed.to_frame()) == STATES


@every_case
def test_paths_are_ranked_as_enumeration_ranks_them(name):
    case, frame = CASES[name], short(name).iloc[:9]
    given, logs = (case.model, case.read(frame), case.values), np.sort(case.enumerated(frame)[1])[::-1]
    found = ph.best_paths(*given, k=4)
    assert_allclose([path.log_prob for path in found], logs[:4], atol=TOLERANCE)
    assert ph.log_joint(*given[:2], found[3].states, case.values) == pytest.approx(logs[3], abs=TOLERANCE)
    assert_allclose(ph.all_paths(*given).log_joint[:50], logs[:50], atol=TOLERANCE)


@every_case
def test_pyro_enumerates_the_same_density(name):
    case, data = CASES[name], CASES[name].read(short(name))
    model = pickle.loads(pickle.dumps(case.model.fixed_at(case.values)))
    expected = ph.log_likelihood(case.model, data, case.values)
    assert -TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda _: None, data) == pytest.approx(expected, rel=1e-6)
    assert poutine.trace(ph.marginalize(model)).get_trace(data).log_prob_sum().item() == pytest.approx(expected)


@every_case
def test_what_a_fixed_model_keeps_is_never_stale_shared_or_pickled(name):
    case, frame = CASES[name], short(name).copy()
    model = case.model.resolve(case.read(long(name))).fixed_at(case.values)
    size, first = len(pickle.dumps(model)), ph.log_likelihood(model, case.read(frame))
    for value in ph.simulate(model, case.read(frame), seed=0).params.values():
        value[...] = 0
    ph.viterbi(model, case.read(frame))
    assert ph.log_likelihood(model, case.read(frame)) == first and len(pickle.dumps(model)) == size
    frame.loc[:, "x"] += 1
    expected = logsumexp(case.enumerated(part := frame.iloc[1:8])[1])
    assert ph.log_likelihood(model, case.read(part)) == pytest.approx(expected, abs=TOLERANCE)


@every_case
def test_a_stream_of_single_steps_filters_and_forecasts_as_enumeration_does(name):
    case, frame = CASES[name], short(name).iloc[:9]
    model = case.model.resolve(case.read(long(name))).fixed_at(case.values)
    stream, has_covariates = ph.Stream(model), any(not lag for _, lag in model.reads())
    for _, row in frame.iterrows():
        bare = row[list(case.columns)].tolist() if len(case.columns) > 1 else row[case.columns[0]]
        probs = stream.update(row[["x", "site", "trials", *case.columns]] if has_covariates else bare)
    paths, logs = case.enumerated(frame)
    assert stream.log_likelihood == pytest.approx(logsumexp(logs), abs=TOLERANCE)
    assert probs[1] == pytest.approx(softmax(logs) @ paths[:, -1], abs=TOLERANCE)
    ahead = {
        "future": frame[["x", "site", "trials"]][:2].reset_index(drop=True) if has_covariates else None,
        "draws": 5,
    }
    expected = ph.forecast(model, case.read(frame), steps=2, **ahead).probs
    assert_allclose(stream.forecast(2, **ahead).probs, expected.reshape(2, 2), atol=TOLERANCE)


def is_near(found, values):
    """A Student's tail is measured by the inverse of its df, as large ones can hardly be told apart."""
    return all(
        np.allclose(1 / found[name], 1 / value, 0.4)
        if name == "df"
        else np.allclose(found[name], value, 0.4, 0.35 if "coef" in name else 0.1 + 0.2 * ("loc" in name))
        for name, value in values.items()
        if name != "pi"
    )


@every_case
def test_a_default_fit_recovers_the_parameters(name):
    case, data = CASES[name], CASES[name].read(long(name))
    fit = pickle.loads(pickle.dumps(ph.fit(case.model, data, seed=0)))
    assert fit.converged and np.diff(fit.history).min(initial=0) > -1e-8
    assert fit.log_likelihood == pytest.approx(ph.log_likelihood(fit.model, data), abs=1e-5)
    assert 0 < fit.log_likelihood - ph.log_likelihood(case.model, data, case.values) + 2 < 2 * fit.free_parameters + 6
    assert is_near(fit.params, case.values)
    # Negative control: the check can tell the states from each other.
    assert not is_near({name: value[::-1] if value.ndim else value for name, value in fit.params.items()}, case.values)


@pytest.mark.parametrize("name", ["gamma", "streams", "mixture", "autoregression", "covariate moves", "durations"])
def test_weights_and_labels_count_in_a_fit(name):
    case, frame = CASES[name], long(name).groupby("id").head(100)
    frame = frame.assign(label=frame.truth.where(frame.index % 7 == 0))
    repeated = frame.iloc[np.r_[0:100, 0:200]].assign(id=np.repeat([0, 1, 2], 100))
    weighted, copied = (
        ph.fit(case.model, data, method="mle", init=case.values, tol=1e-9)
        for data in (case.read(frame, labels="label", weights=[2, 1, 0]), case.read(repeated, labels="label"))
    )
    assert weighted.log_likelihood == pytest.approx(copied.log_likelihood, abs=1e-4)
    assert weighted.log_likelihood > weighted.history[0]


@every_case
def test_the_posterior_is_compiled_aligned_and_usable(name):
    case, frame = CASES[name], long(name).groupby("id").head(200)
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):  # the run is short
        posterior = ph.sample_posterior(case.model, case.read(frame), draws=150, warmup=150, chains=2, seed=0)
    draws = posterior.posterior
    assert (draws.attrs["method"] == "gibbs" or draws.attrs["compiled"]) and list(draws.state.values) == STATES
    for site in set(case.values) & set(draws.data_vars) - {"pi"}:
        errors = (draws[site].mean("draw") - case.values[site]) / draws[site].std("draw")
        assert np.abs(errors).max() < 4.5, site
    smoothed = ph.smooth(case.model, case.read(frame), draws.isel(draw=slice(5))).probs
    assert np.mean((smoothed[:, 1] > 0.5) == (frame.truth == "high")) > 0.85
