"""What is reported of a model in continuous time: rates, hazard ratios, P(t), stays and pictures."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad_vec
from scipy.linalg import expm

import ppl_hmm as ph
from tests.plots.test_plots import drawn

STATES, MOVES = ["well", "ill", "dead"], [[0, None, None], [0, 0, None], [0, 0, 0]]
LOG_RATES = np.array([[np.log(0.3), 0.7], [np.log(0.1), 0.0], [np.log(0.5), -0.4]])


def model_of(Q=MOVES, emission=None):
    return ph.HMM(STATES, "conditional", ph.ContinuousTime(Q, exact=["dead"]), emission or ph.Observed())


def rates_at(x):
    Q = np.zeros((3, 3))
    Q[np.triu_indices(3, 1)] = np.exp(LOG_RATES @ [1, x])
    return Q - np.diag(Q.sum(1))


@cache
def visits(count=1500):
    """About every quarter, until death or a last visit that differs by patient."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(count):
        Q, times = rates_at(x := patient % 2), np.append(0, rng.uniform(0.1, 0.4, rng.integers(2, 24)).cumsum())
        ill = rng.exponential(-1 / Q[0, 0])
        dead = ill + rng.exponential(1 / Q[1, 2]) * (rng.random() < -Q[0, 1] / Q[0, 0])
        rows += [(patient, time, x, STATES[int(time > ill)]) for time in times[times < dead]]
        rows += [(patient, dead, x, "dead")] * int(dead < times[-1])
    return pd.DataFrame(rows, columns=["id", "years", "x", "state"])


def data_of(frame):
    return ph.Sequences(frame, columns="state", by="id", time="years")


def test_a_death_rate_and_its_hazard_ratio_have_their_textbook_intervals():
    frame = visits().query("id < 200").replace("ill", "well")
    totals = (
        frame.groupby("id")
        .last()
        .groupby("x")
        .agg(years=("years", "sum"), deaths=("state", lambda s: sum(s == "dead")))
    )
    reach, moves = np.array([-1.96, 1.96]), [[0, 0, None], [0, 0, 0], [0, 0, 0]]
    table = ph.fit(model_of(moves), data_of(frame), method="mle", seed=0).summary()[["lower", "upper"]]
    ends = totals["deaths"].sum() / totals["years"].sum() * np.exp(reach / totals["deaths"].sum() ** 0.5)
    assert_allclose(table.loc[["Q[well, dead]", "Q[well, well]"]], [ends, -ends[::-1]], 1e-3)

    fit = ph.fit(model_of(ph.Partial(moves, ph.Formula("x"))), data_of(frame), method="mle", seed=0)
    rates, ratios = totals["deaths"] / totals["years"], fit.summary().filter(like="hazard_ratio").to_numpy()
    assert_allclose(ratios[1], rates[1] / rates[0] * np.exp([0, *reach * (1 / totals["deaths"]).sum() ** 0.5]), 1e-3)
    assert np.isnan(ratios[0]).all() and " ".join(map("{:.4g}".format, ratios[1])) in " ".join(repr(fit).split())


def test_probabilities_stays_and_times_over_a_gap():
    model = model_of(ph.Partial(MOVES, ph.Formula("x", LOG_RATES)))
    found, Q = ph.parameters_at(model, {"x": [0, 1]}, gap=2.5).estimate.isel(row=1), rates_at(1)
    assert_allclose([found["Q"], found["A"]], [Q, expm(2.5 * Q)], atol=1e-12)
    assert_allclose(found["time_in_state"], quad_vec(lambda t: expm(t * Q), 0, 2.5)[0], atol=1e-9)
    assert_allclose(found["mean_stay"], [*-1 / Q.diagonal()[:2], np.inf])


def test_the_limits_of_msm(published):
    frame, theirs = pd.read_csv(published / "cav/cav.csv"), json.loads((published / "cav/msm.json").read_text())
    moves = [[0, None, 0, None], [None, 0, None, None], [0, None, 0, None], [0, 0, 0, 0]]
    model = ph.HMM([1, 2, 3, 4], "conditional", ph.ContinuousTime(moves, exact=[4]), ph.Observed())
    fit = ph.fit(model, ph.Sequences(frame, columns="state", by="PTNUM", time="years"), method="mle", seed=0)
    ends = [np.ravel(theirs["cav_deaths"][end]) for end in ("Q_lower", "Q_upper")]
    assert_allclose(fit.summary()[["lower", "upper"]].fillna(0).T, ends, 2e-3)
    found, stays = ph.parameters_at(model, None, fit, prob=0.95, seed=0), theirs["cav_deaths"]["sojourn"]
    assert_allclose([found.lower["mean_stay"][0, :3], found.upper["mean_stay"][0, :3]], [stays["L"], stays["U"]], 0.04)


@pytest.mark.parametrize(("factor", "fits"), [(1, True), (1.5, False)])
def test_observed_shares_meet_the_expected_only_under_the_right_model(factor, fits):
    model = model_of(ph.Partial(MOVES, ph.Formula("x", LOG_RATES + np.array([np.log(factor), 0]))))
    lines = drawn(ph.plot_prevalence, model, data_of(visits())).lines
    times, (observed, expected) = lines[0].get_xdata(), ([line.get_ydata() for line in lines[n::2]] for n in (0, 1))
    truth = np.mean([expm(factor * rates_at(x) * times[:, None, None])[:, 0] for x in (0, 1)], 0)
    assert_allclose(expected, truth.T, atol=2e-3)
    assert (np.abs(np.subtract(observed, expected)).max() < 0.04) == fits


def test_shares_in_discrete_time_follow_the_covariates():
    model = ph.HMM(2, [0.5, 0.5], ph.Formula("x", [[0, 50], [0, -50]]), ph.Observed())
    frame = pd.DataFrame({"id": list("aaabb"), "x": [0, 0, 1, 0, -1], "y": [0, 1, 1, 1, 0]})
    lines = drawn(ph.plot_prevalence, model, ph.Sequences(frame, by="id", columns="y")).lines
    assert_allclose([line.get_ydata() for line in lines[2:]], [[0.5, 0.5, 1], [0.5, 0.25, 1]])


def test_every_plot_shows_rates_and_true_times():
    model = model_of(rates_at(0), ph.Normal([0, 3, 0], 1))
    frame = pd.DataFrame({"years": [1, 1.5, 4, 4.2], "y": [0.1, 2.9, 3.2, "dead"]})
    whole, alive = ph.Sequences(frame, time="years"), ph.Sequences(frame[:3], time="years")
    for plot in (ph.plot_state_diagram, ph.plot_transitions):
        assert [text.get_text() for text in drawn(plot, model).texts if text.get_text()][-3:] == ["0.3", "0.1", "0.5"]
    ax = drawn(ph.plot_states, model, whole)
    assert ax.get_xlabel() == "years" and ax.lines[0].get_xdata().tolist() == [1, 1.5, 4, 4.2]
    median, past = drawn(ph.plot_forecast, ph.forecast(model, alive, times=[1, 3], seed=0)).lines
    assert past.get_xdata().tolist() == [1, 1.5, 4] and median.get_xdata().tolist() == [4, 5, 7]
    assert_allclose(median.get_ydata()[1:], 3, atol=0.15)
    assert drawn(ph.plot_sequences, model, whole).collections[0].get_array().tolist() == [[0, 1, 1, 2]]
    for plot in (ph.plot_emissions, ph.plot_trellis):
        drawn(plot, model, whole)
    assert np.isnan(ph.parameters_at(model, None).estimate["mean"][0]).values.tolist() == [False, False, True]
