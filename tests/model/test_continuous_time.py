"""Continuous time, against SciPy's matrix exponential, closed forms and paths drawn jump by jump."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import expm

import ppl_hmm as ph
from ppl_hmm.inference import parted_density
from ppl_hmm.inference.dispatch import problem_for

N = None
STATES = ["well", "ill", "dead"]
Q = np.array([[-0.4, 0.3, 0.1], [0.2, -0.7, 0.5], [0, 0, 0]])
FREE = [[0, N, N], [N, 0, N], [0, 0, 0]]
LOC, PI = [0.0, 2.0, 0.0], [0.7, 0.3, 0]


def visits(frame, **roles):
    return ph.Sequences(frame, columns="y", by="id" if "id" in frame else None, time="t", **roles)


def panel(subjects, seed, slope=0.0, hidden=False):
    """Each path is drawn jump by jump, and seen at random times until a death, which is seen when it happens."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subjects):
        state, now, x = int(rng.random() < 0.3), 0.0, rng.normal()
        rates = (Q - np.diag(Q.diagonal())) * np.exp(slope * x)
        for time in np.append(0, rng.exponential(1, 5).cumsum()):
            while state < 2 and (now := now + rng.exponential(1 / rates[state].sum())) < time:
                state = rng.choice(3, p=rates[state] / rates[state].sum())
            now = now if state == 2 else time
            rows.append((subject, now, x, rng.normal(LOC[state]) if hidden and state < 2 else STATES[state]))
            if state == 2:
                break
    return pd.DataFrame(rows, columns=["id", "t", "x", "y"])


def by_every_path(frame, rates=lambda row: Q):
    """The likelihood with Normal emissions and exact deaths."""
    total = 0.0
    for _, own in frame.groupby("id"):
        rows, likelihood = list(own.itertuples()), 0.0
        for path in itertools.product(*[[2] if row.y == "dead" else [0, 1] for row in rows]):
            term = PI[path[0]]
            for before, row, i, j in zip(rows, rows[1:], path, path[1:]):
                P = expm(rates(before) * (row.t - before.t))
                term *= P[i, :2] @ rates(before)[:2, 2] if j == 2 else P[i, j]
            likelihood += term * np.prod([stats.norm.pdf(row.y, LOC[k]) for row, k in zip(rows, path) if k < 2])
        total += np.log(likelihood)
    return total


HIDDEN = ph.HMM(STATES, PI, ph.ContinuousTime(Q, exact="dead"), ph.Normal([0, 2, N], [1, 1, N]))
SEEN = ph.HMM(STATES, "conditional", ph.ContinuousTime(FREE, exact=["dead"]), ph.Observed())


@pytest.mark.parametrize("unit", [1, 1e-7, 1e5])
def test_the_likelihood_with_exact_deaths_in_any_unit(unit):
    frame = panel(12, 0, hidden=True)
    model = ph.HMM(STATES, PI, ph.ContinuousTime(Q / unit, exact="dead"), ph.Normal(LOC, 1))
    expected = by_every_path(frame) - (frame.y == "dead").sum() * np.log(unit)
    assert ph.log_likelihood(model, visits(frame.assign(t=frame.t * unit))) == pytest.approx(expected, rel=1e-10)


def test_a_label_records_a_death_as_its_name_does():
    frame = panel(12, 0, hidden=True)
    labelled = frame.assign(y=frame.y.where(frame.y != "dead"), label=frame.y.where(frame.y == "dead"))
    assert ph.log_likelihood(HIDDEN, visits(labelled, labels="label")) == pytest.approx(by_every_path(frame))
    assert ph.log_likelihood(HIDDEN, visits(frame.replace("dead", " Dead"))) == pytest.approx(by_every_path(frame))


def test_the_row_at_the_start_of_a_gap_drives_it():
    frame = panel(12, 1, hidden=True)
    frame["x"] = np.where(frame.id == frame.id.shift(-1), np.random.default_rng(0).normal(size=len(frame)), np.nan)
    model = ph.HMM(STATES, PI, ph.ContinuousTime(ph.Partial(FREE, ph.Formula("x")), exact="dead"), ph.Normal(LOC, 1))
    coef = np.column_stack([np.log([0.3, 0.1, 0.2, 0.5]), np.full(4, 0.8)])
    expected = by_every_path(frame, lambda row: Q * np.exp(0.8 * row.x))
    assert ph.log_likelihood(model, visits(frame), {"Q_coef": coef}) == pytest.approx(expected)


@pytest.mark.parametrize("model", [HIDDEN, ph.HMM(STATES, "conditional", HIDDEN.A, HIDDEN.emission)])
def test_pyros_own_enumeration_gives_the_same_density(model):
    data = visits(panel(4, 2, hidden=True))
    loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda data: None, data)
    assert -loss == pytest.approx(ph.log_likelihood(model, data))


@pytest.mark.parametrize("pi", [None, "stationary"])
def test_equal_gaps_give_the_discrete_model(pi):
    rates, y = np.array([[-1, 1, 0], [0, -2, 2], [0.5, 0, -0.5]]), np.random.default_rng(0).normal(1, 2, 50)
    emission, pi = ph.Normal([0, 1, 3], 1), pi or [0.2, 0.3, 0.5]
    continuous, discrete = (ph.HMM(3, pi, A, emission) for A in (ph.ContinuousTime(rates), expm(rates * 0.3)))
    data = visits(pd.DataFrame({"t": np.arange(50) * 0.3, "y": y}))
    assert_allclose(ph.smooth(continuous, data).probs, ph.smooth(discrete, data).probs, atol=1e-12)
    assert ph.viterbi(continuous, data).log_prob == pytest.approx(ph.viterbi(discrete, data).log_prob)
    assert_allclose(ph.forecast(continuous, data, times=[0.3, 0.6]).probs, ph.forecast(discrete, data, steps=2).probs)
    assert_allclose(*[ph.residuals(model, data).normal for model in (continuous, discrete)])


def test_every_move_timed_over_a_long_sequence_of_high_rates():
    rng = np.random.default_rng(0)
    states, stays = np.arange(3000) % 2, rng.exponential(1, 3000) / np.tile([1e4, 1e-4], 1500)
    frame = pd.DataFrame({"t": np.append(0, stays.cumsum()[:-1]), "y": states})
    model = ph.HMM(2, "conditional", ph.ContinuousTime(exact="all"), ph.Observed())
    times = np.bincount(states[:-1], np.diff(frame.t))
    for method, tolerance in (("mle", 1e-4), ("map", 1e-3)):
        assert_allclose(
            -ph.fit(model, visits(frame), method=method).params["Q"].diagonal(), [1500, 1499] / times, tolerance
        )


def test_a_timed_state_that_can_be_left_is_never_entered_unseen():
    rates = np.array([[-0.4, 0.3, 0.1], [0.2, -0.7, 0.5], [1.0, 0, -1.0]])
    model = ph.HMM(3, [1, 0, 0], ph.ContinuousTime(rates, exact=[2]), ph.Observed())
    unentered = np.where([False, False, True] & ~np.eye(3, dtype=bool), 0, rates)
    expected = (
        expm(unentered)[0, 1] * (expm(unentered * 2)[1, :2] @ rates[:2, 2]) * np.exp(-0.5) * expm(unentered)[2, 0]
    )
    data = visits(pd.DataFrame({"t": [0, 1, 3, 3.5, 4.5], "y": [0, 1, 2, 2, 0]}))
    assert ph.log_likelihood(model, data) == pytest.approx(np.log(expected))


def test_a_censored_code_is_one_of_its_states():
    model = ph.HMM(STATES, PI, ph.ContinuousTime(Q), ph.Observed(censored={99: ["well", "ill"]}))
    data = visits(pd.DataFrame({"t": [0, 2], "y": ["ill", "99"]}))
    assert ph.log_likelihood(model, data) == pytest.approx(np.log(0.3 * expm(2 * Q)[1, :2].sum()))


def test_dates_count_in_days_and_numbers_are_never_dates():
    model = ph.HMM(STATES, [1, 0, 0], ph.ContinuousTime(Q / 100), ph.Observed())

    def scored(times):
        return ph.log_likelihood(model, visits(pd.DataFrame({"t": times, "y": ["well", "ill"]})))

    assert scored([200012, 200101]) == scored([0, 89]) == pytest.approx(np.log(expm(0.89 * Q)[0, 1]))
    assert scored(["2020-01-01", "2020-03-30"]) == pytest.approx(scored([0, 89]))
    indexed = pd.Series(["well", "ill"], pd.to_datetime(["2020-01-01", "2020-03-30"]))
    assert ph.log_likelihood(model, indexed) == pytest.approx(scored([0, 89]))


@pytest.mark.parametrize("Q_given", [FREE, ph.Partial(FREE, ph.Formula("x"))])
def test_a_change_of_unit_changes_only_the_scale_of_the_rates(Q_given):
    frame, model = panel(40, 3), ph.HMM(STATES, "conditional", ph.ContinuousTime(Q_given, exact="dead"), ph.Observed())
    years, days = (ph.fit(model, visits(frame.assign(t=frame.t * unit)), seed=0) for unit in (1, 365))
    at = pd.DataFrame({"x": [0.5]})
    assert_allclose(*[ph.parameters_at(model, at, f).estimate["Q"] * u for f, u in ((years, 1), (days, 365))], 2e-3)


def test_the_default_fit_recovers_hidden_states_and_a_shared_effect():
    rates = ph.Partial(FREE, ph.Formula("shared(x)"))
    model = ph.HMM(STATES, A=ph.ContinuousTime(rates, exact="dead"), emission=ph.Normal())
    fit = ph.fit(model, visits(panel(400, 4, slope=0.5, hidden=True)), seed=0)
    truth = {"Q_coef": np.log([[0.3], [0.1], [0.2], [0.5]]), "Q_shared_coef": [0.5], "loc": LOC}
    for name, value in truth.items():
        assert np.nanmax(np.abs(fit.params[name] - value) / fit.standard_errors[name]) < 3
    assert fit.free_parameters == 2 + 5 + 4


def test_the_posterior_of_timed_moves_is_the_conjugate_one():
    stays = np.random.default_rng(0).exponential(1, 9)
    data = visits(pd.DataFrame({"t": np.append(0, stays.cumsum()), "y": np.arange(10) % 2}))
    model = ph.HMM(2, "conditional", ph.ContinuousTime(pyro.distributions.Gamma(2.0, 3.0), exact="all"), ph.Observed())
    drawn = ph.sample_posterior(model, data, seed=0).posterior["Q"].to_numpy()[:, ::4].reshape(-1, 2, 2)
    assert stats.kstest(drawn[:, 0, 1], stats.gamma(2 + 5, scale=1 / (3 + stays[::2].sum())).cdf).pvalue > 0.001
    assert stats.kstest(drawn[:, 0, 1], stats.gamma(1 + 5, scale=1 / (3 + stays[::2].sum())).cdf).pvalue < 0.001
    assert_allclose(drawn.sum(-1), 0, atol=1e-12)


@pytest.fixture(scope="module")
def fitted():
    data = visits(frame := panel(60, 5))
    return frame, data, ph.fit(SEEN, data, seed=0), ph.sample_posterior(SEEN, data, draws=500, seed=0)


def test_forecasts_look_past_each_last_row(fitted):
    frame, data, fit, posterior = fitted
    found, lasts = ph.forecast(SEEN, data, fit, times=[1, 5], seed=0), frame.groupby("id").last()
    expected = [expm(fit.params["Q"] * time)[STATES.index(state)] for state in lasts.y for time in (1, 5)]
    assert_allclose(found.probs, expected, atol=1e-12)
    assert_allclose(found.summary(), expected, atol=0.04)
    assert_allclose(found.to_frame().loc[0].index, lasts.t[0] + np.array([1, 5]))
    assert_allclose(ph.forecast(SEEN, data, posterior, times=[1, 5], draws=10).probs, expected, atol=0.05)


def test_a_forecast_of_measurements_is_among_the_living():
    data = visits(pd.DataFrame({"t": [0.0], "y": [0.5]}))
    found = ph.forecast(HIDDEN, data, times=[3], draws=20_000, seed=0)
    assert np.isnan(found.observations).mean() == pytest.approx(found.probs[0, 2], abs=0.015)
    assert found.mean[0] == pytest.approx(2 * found.probs[0, 1] / found.probs[0, :2].sum(), abs=0.06)


def test_a_stream_follows_the_filter():
    frame = panel(8, 6, hidden=True).groupby("id").filter(lambda own: len(own) > 3 and "dead" in own.y.values)
    own = frame[frame.id == frame.id.iloc[0]].assign(x=lambda own: np.sin(own.t))[["t", "x", "y"]]
    rates = ph.Partial(FREE, ph.Formula("x", prior=[[-1, 1], [-2, 0], [-1, 0], [-1, -1]]))
    model = ph.HMM(STATES, "conditional", ph.ContinuousTime(rates, exact="dead"), HIDDEN.emission).resolve(visits(own))
    stream, rows = ph.Stream(model), own.to_dict("records")
    found = [stream.update(row) for row in rows[:2]]
    assert_allclose(stream.forecast(times=[2]).probs, ph.forecast(model, visits(own[:2]), times=[2]).probs)
    stream = pickle.loads(pickle.dumps(stream))
    assert_allclose([*found, *stream.update(own[2:])], ph.filter(model, visits(own)).probs, atol=1e-12)
    assert stream.log_likelihood == pytest.approx(ph.log_likelihood(model, visits(own)))


def test_simulation_at_given_times():
    model = ph.HMM(STATES, [1, 0, 0], ph.ContinuousTime(Q), ph.Observed())
    like = pd.DataFrame({"id": np.arange(30_000) // 3, "t": np.tile([0, 0.5, 4], 10_000), "y": None})
    found = ph.simulate(model, visits(like), seed=0)
    assert (found.observations == found.states).all()
    for row, time in ((1, 0.5), (2, 4)):
        assert_allclose(np.bincount(found.path[row::3]) / 10_000, expm(Q * time)[0], atol=0.015)


def test_replicates_keep_the_first_observations(fitted):
    frame, data, fit, posterior = fitted
    firsts = frame.groupby("id").head(1)
    assert ph.simulate(SEEN, data, fit, seed=0).observations[firsts.index].tolist() == firsts.y.tolist()
    replicates = ph.posterior_predictive(SEEN, data, posterior.isel(draw=slice(5)), seed=0).posterior_predictive[
        "z_obs"
    ]
    assert (replicates[..., firsts.index] == [STATES.index(state) for state in firsts.y]).all()


def test_simulated_deaths_have_their_own_times_and_refit_to_the_truth():
    like = pd.DataFrame({"id": np.arange(12_000) // 4, "t": np.tile([0, 2, 5, 9.0], 3000), "y": None})
    drawn = ph.simulate(HIDDEN, visits(like), seed=0).to_frame()
    data = visits(like.loc[drawn.index].assign(t=drawn.time, y=drawn.observation))
    fit = ph.fit(ph.HMM(STATES, PI, ph.ContinuousTime(FREE, exact="dead"), HIDDEN.emission), data, restarts=1, seed=0)
    assert np.nanmax(np.abs(fit.params["Q"] - Q) / fit.standard_errors["Q"]) < 3
    deaths = drawn.time[drawn.state == "dead"]
    dead_by = np.vectorize(lambda time: PI @ expm(Q * time)[:, 2])
    assert stats.kstest(deaths, lambda times: dead_by(times) / dead_by(9)).pvalue > 0.01


def test_replicates_keep_the_deaths_that_end_the_rows(fitted):
    frame, data, _, posterior = fitted
    found = ph.posterior_predictive(SEEN, data, posterior.isel(draw=slice(50)), seed=0).posterior_predictive["z_obs"]
    assert ((found.to_numpy() == 2) == (frame.y == "dead").to_numpy()).all()
    assert stats.percentileofscore((found == 1).sum("step").to_numpy().ravel(), (frame.y == "ill").sum()) % 100 > 0


def test_scores_one_step_ahead_take_in_the_deaths(fitted):
    _, data, _, posterior = fitted
    some = posterior.isel(draw=slice(3))
    ahead, whole = (
        ph.pointwise_log_likelihood(SEEN, data, some, by=by).log_likelihood["z_obs"] for by in ("next", "sequence")
    )
    assert_allclose(ahead.sum("step"), whole.sum("sequence"))
    with pytest.raises(ValueError, match="gives a density"):
        ph.compare({"timed": SEEN, "untimed": UNTIMED}, data)


def test_the_chance_of_a_later_visit():
    model, frame = (
        ph.HMM(STATES, PI, HIDDEN.A, ph.Observed()),
        pd.DataFrame({"t": [0, 1, 3.5], "y": ["well", "ill", "well"]}),
    )
    assert ph.chance_of(model, visits(frame[2:]), after=visits(frame[:2])) == pytest.approx(expm(2.5 * Q)[1, 0])


@pytest.mark.parametrize(
    ("exact", "y"), [("dead", ["dead"]), ("dead", ["ill", "dead"]), ("all", ["well", None, "ill"])]
)
def test_rows_before_the_first_observation_are_passed_over(exact, y):
    model = ph.HMM(STATES, "conditional", ph.ContinuousTime(Q, exact=exact), ph.Observed())
    frame = pd.DataFrame({"t": np.arange(len(y) + 2) ** 1.5, "y": [None, None, *y]})
    assert ph.log_likelihood(model, visits(frame)) == pytest.approx(
        ph.log_likelihood(model, visits(frame[2:])), abs=1e-12
    )


def test_a_stream_carries_the_state_over_rows_with_no_record():
    model, y = ph.HMM(STATES, PI, ph.ContinuousTime(Q, exact="all"), ph.Observed()), ["well", None, None, "ill"]
    stream = ph.Stream(model)
    for time, state in enumerate(y):
        stream.update({"time": time, "y": state})
    assert stream.log_likelihood == pytest.approx(np.log(0.7 * 0.3) - 0.4 * 3)


def test_a_numeric_code_records_a_death_whatever_else_the_data_hold():
    frame = panel(12, 0, hidden=True)
    model = ph.HMM([1, 2, 999], PI, ph.ContinuousTime(Q, exact=999), ph.Normal(LOC, 1))
    assert ph.log_likelihood(
        model, visits(frame.assign(y=frame.y.replace("dead", 999).astype(float)))
    ) == pytest.approx(by_every_path(frame))
    with pytest.raises(ValueError, match="follows the entry into 999"):
        ph.log_likelihood(model, of_ann(0.5, 999, 1.5))
    with pytest.warns(ph.DegenerateWarning, match="No row records the exactly timed state 'dead'"):
        ph.fit(SEEN, of_ann("well", "ill", "ill"))


def test_a_forecast_moves_the_time_on_and_holds_only_what_never_changes():
    def model(term):
        rates = ph.Partial([[0, N], [0, 0]], ph.Formula(term, prior=[[-3, 0.5]]))
        return ph.HMM(2, [1, 0], ph.ContinuousTime(rates), ph.Observed())

    one = visits(pd.DataFrame({"t": [0.0], "x": 1.0, "y": 0}))
    assert_allclose(ph.forecast(model("t"), one, times=[2, 4]).probs[:, 0], np.exp(-2 * np.exp([-3, -2]).cumsum()))
    with pytest.raises(ValueError, match="future: the model reads the covariate 'x'"):
        ph.forecast(model("x"), one, times=[2, 4])
    two = visits(pd.DataFrame({"t": [0.0, 1], "x": 1.0, "y": 0}))
    assert_allclose(ph.forecast(model("x"), two, times=[2, 4]).probs[:, 0], np.exp(-np.exp(-2.5) * np.array([2, 4])))


def test_a_conditional_autoregression_goes_on_from_its_first_value():
    model = ph.HMM(1, "conditional", emission=ph.Normal(ph.Formula("lag(y)", prior=[[0, 0.9]]), 1e-6))
    assert_allclose(ph.simulate(model, [10.0, 0, 0], seed=0).observations, [10, 9, 8.1], atol=1e-4)
    flips = ph.HMM(2, "conditional", [[0, 1], [1, 0]], ph.Bernoulli([0, 1]))
    assert ph.simulate(flips, [[N, 0, 0], [], [1, 1], []], seed=0).observations[1:].tolist() == [0, 1, 1, 0]


def test_states_that_are_named_after_symbols_keep_those_names():
    frame = panel(300, 9)
    is_wrong = (np.random.default_rng(0).random(len(frame)) < 0.1) & (frame.y != "dead")
    frame["y"] = frame.y.mask(is_wrong, frame.y.map({"well": "ill", "ill": "well"}))
    fit = ph.fit(ph.HMM(STATES, A=ph.ContinuousTime(FREE, exact="dead")), visits(frame), restarts=3, seed=0)
    assert fit.summary().loc[["B[well, well]", "B[ill, ill]"], "estimate"].min() > 0.7


def test_the_time_in_each_state_for_ever_with_a_tiny_rate():
    model = ph.HMM(3, PI, ph.ContinuousTime([[0, 0.5, 1e-30], [0, 0, 0.25], [0, 0, 0]]), ph.Observed())
    found = ph.parameters_at(model, pd.DataFrame(index=[0]), gap=np.inf).estimate["time_in_state"]
    assert_allclose(found[0, 0], [2, 4, np.inf])


def test_residuals_are_normal_given_survival():
    normal = ph.residuals(HIDDEN, visits(panel(1500, 7, hidden=True)), seed=0).normal.compressed()
    assert stats.kstest(normal, "norm").pvalue > 0.01


def test_mean_stays_and_comparison(fitted):
    _, data, fit, posterior = fitted
    stays = ph.derived(SEEN, data, posterior, draws=200, seed=0).summary.loc["mean_stay", "median"]
    assert_allclose(stays[:2], -1 / fit.params["Q"].diagonal()[:2], 0.1)
    deathless = ph.HMM(
        STATES, "conditional", ph.ContinuousTime([[0, N, N], [N, 0, 1e-3], [0, 0, 0]], exact="dead"), ph.Observed()
    )
    table = ph.compare({"all": SEEN, "deathless": deathless}, data, draws=500, seed=0)
    assert table.index[0] == "all" and table["log_likelihood"].iloc[0] == pytest.approx(fit.log_likelihood, abs=0.5)
    assert set(table["by"]) == {"sequence"}


def test_models_fits_and_posteriors_are_stored(fitted, tmp_path):
    import arviz as az

    _, data, fit, posterior = fitted
    censored = ph.HMM(STATES, "conditional", ph.ContinuousTime(Q, exact="dead"), ph.Observed({9: ["well", "ill"]}))
    for stored in (censored, fit.model, fit.resolved, fit):
        ph.save(stored, tmp_path / "it.json")
        loaded = ph.load(tmp_path / "it.json")
        assert repr(loaded) == repr(stored)
    assert ph.log_likelihood(loaded.model, data) == pytest.approx(fit.log_likelihood)
    posterior.to_netcdf(tmp_path / "it.nc")
    assert ph.log_likelihood(SEEN, data, az.from_netcdf(tmp_path / "it.nc")) == ph.log_likelihood(SEEN, data, posterior)


def test_a_density_in_parts_is_the_whole_one(monkeypatch):
    rates = ph.ContinuousTime(ph.Partial(FREE, ph.Formula("x")), exact="dead")
    model, data = ph.HMM(STATES, "conditional", rates, ph.Normal()), visits(panel(50, 8, hidden=True))
    whole = problem_for(model, data, "draw").density
    monkeypatch.setattr(parted_density, "_MOST_WHOLE", 100), monkeypatch.setattr(parted_density, "_A_PART", 400)
    parted, x = problem_for(model, data, "draw").density, np.random.default_rng(0).normal(size=whole.dimension) / 2
    assert len(parted._parts) > 3
    assert_allclose(np.hstack(parted.new_evaluator()(x)), np.hstack(whole.new_evaluator()(x)), 1e-8, 1e-8)


def of_ann(*y, t=(0, 1, 2.5)):
    return visits(pd.DataFrame({"id": "ann", "t": t, "y": y}))


UNTIMED = ph.HMM(STATES, "conditional", ph.ContinuousTime(FREE), ph.Observed())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ph.fit(SEEN, of_ann("well", "dead", "dead")), "'ann', step 2 .row 2.*follows the entry into 'dead'"),
        (lambda: ph.fit(UNTIMED, of_ann("well", "dead", "ill")), "'ann', step 2 .row 2.*'ill'"),
        (lambda: of_ann("well", "ill", t=[1, 1]), "repeated.*'ann', step 1 .row 1"),
        (lambda: ph.fit(SEEN, of_ann("well", "sick", "ill")), "step 1.*'sick' is not one of the states"),
        (lambda: ph.fit(SEEN, ["well", "ill"]), "needs the time of each row"),
        (lambda: ph.HMM(2, A=ph.ContinuousTime([[0.9, 0.1], [0.2, 0.8]])), "rates, not probabilities"),
        (lambda: ph.HMM(2, A=ph.ContinuousTime([[0, -1], [1, 0]])), r"Q\[0, 1\].*nonnegative"),
        (lambda: ph.HMM(3, A=ph.ContinuousTime([[0, 1], [1, 0]])), r"Q: expected shape \(3, 3\)"),
        (lambda: ph.HMM(STATES, A=ph.ContinuousTime(exact=["death"])), "exact: .*'death'"),
        (lambda: ph.HMM(500, A=ph.ContinuousTime()), "from 2 to 128"),
        (lambda: ph.HMM(STATES, emission=ph.Observed({9: ["alive"]})), r"censored\[9\]"),
        (lambda: ph.forecast(HIDDEN, of_ann(0, 0, 0), steps=2), "times="),
        (lambda: ph.forecast(HIDDEN, of_ann(0, 0, 0), times=[2, 1]), "rising numbers"),
        (lambda: ph.Stream(HIDDEN).update(0.5), "needs its time"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
