"""Each plot draws on the axes that it is given, and shows the right numbers under the user's own names."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl_hmm as ph
from tests.support import workflow_cases as cases
from tests.support.common import GAUSSIAN, PI, A, simulated
from tests.support.workflow_cases import case, data_of, posterior_of

NAMES = ["_<b>", r"$\nope$"]  # matplotlib would hide the first, and fail to parse the second
NAMED = ph.HMM(NAMES, PI, A, GAUSSIAN.emission)
SERIES = pd.Series(simulated(GAUSSIAN, 80), pd.date_range("2020-01-01", periods=80), name=r"$\nope$")


def drawn(plot, *args, **options):
    ax = Figure(figsize=(3, 2), dpi=30).subplots()
    assert plot(*args, ax=ax, **options) is ax and ax.has_data()
    ax.figure.draw_without_rendering()
    return ax


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("name", cases.MODELS)
def test_every_kind_of_model(name):
    model, data = case(name)[0], data_of(name, 60, [7])
    column = {"column": "w"} if name in ("streams", "multivariate") else {}
    drawn(ph.plot_states, model, data, **column)
    drawn(ph.plot_transitions, model, data if name == "covariates" else None)
    future = {"x": [0.0, 1.0]} if name == "covariates" else None
    drawn(ph.plot_forecast, ph.forecast(model, data, steps=2, future=future, draws=50), **column)
    ax = drawn(ph.plot_emissions, model, data, **column)
    x, total = ax.lines[-1].get_data()
    mass = total.sum() if ax.get_ylabel() == "probability" else np.trapezoid(total, x)
    assert 0.7 < mass < 1.001  # the tails, and any exact zeros, lie outside


def test_states_lie_on_the_data_s_dates():
    frame = SERIES.rename_axis("day").reset_index()
    for data in (SERIES, ph.Sequences(frame[::-1], time="day")):
        ax = drawn(ph.plot_states, NAMED, data)
        assert_array_equal(ax.lines[0].get_xdata(), SERIES.index)
        assert_allclose(ax.lines[0].get_ydata(), SERIES)
        assert legend_of(ax) == NAMES
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert np.isin(ph.smooth(NAMED, SERIES).probs[:, 0], heights).all()
    with pytest.raises(ValueError, match="sequence: expected one of"):
        ph.plot_states(NAMED, SERIES, sequence=3)


@pytest.mark.parametrize(("model", "params"), [(NAMED, None), (cases.program, {"loc": [0, 3]})])
def test_emissions_are_densities_times_shares(model, params):
    x, second = drawn(ph.plot_emissions, model, SERIES, params).lines[1].get_data()
    assert_allclose(second, stats.norm.pdf(x, 3) * ph.smooth(NAMED, SERIES).probs[:, 1].mean())


def test_transitions_show_intervals():
    posterior = posterior_of(*[{"A": [[1 - p, p], A[1]]} for p in np.linspace(0.1, 0.5, 101)])
    ax = drawn(ph.plot_transitions, NAMED, params=posterior)
    assert [text.get_text() for text in ax.texts][1:3] == ["0.300\n0.120 to 0.480", "0.400"]
    assert [text.get_text() for text in ax.get_yticklabels()] == NAMES


def test_the_fan_follows_the_history():
    ax = drawn(ph.plot_forecast, ph.forecast(NAMED, SERIES, steps=3), history=10)
    assert_array_equal(ax.lines[0].get_xdata(), pd.date_range(SERIES.index[-1], periods=4))
    assert_allclose(ax.lines[1].get_ydata(), SERIES[-10:])
    assert legend_of(ax) == ["95%", "80%", "50%", "median"]


def test_residuals_and_history():
    found = ph.residuals(NAMED, SERIES)
    assert_allclose(drawn(ph.plot_residuals, found).lines[1].get_ydata(), np.sort(found.normal))
    assert_array_equal(drawn(ph.plot_residuals, found, kind="time").lines[0].get_xdata(), SERIES.index)
    first = drawn(ph.plot_residuals, found, kind="acf").containers[0][0].get_height()
    assert_allclose(first, found.to_frame()["residual"].autocorr(), atol=0.02)
    fit = ph.fit(cases.NORMAL, SERIES, seed=0)
    assert_array_equal(drawn(ph.plot_history, fit).lines[0].get_ydata(), fit.history)


@pytest.mark.parametrize("pi", [None, "stationary"])
@pytest.mark.parametrize("plot", [ph.plot_state_diagram, ph.plot_transitions])
def test_a_fit_alone_shows_its_moves(plot, pi):
    fit = ph.fit(model := ph.HMM(2, pi, emission=ph.Normal()), data_of("normal", 60), restarts=1, seed=0)
    texts = [[text.get_text() for text in ax.texts] for ax in (plot(fit), plot(model, params=fit))]
    assert texts[0] == texts[1] and any(f"{fit.params['A'][0, 0]:.3f}".rstrip("0") in text for text in texts[0])


@pytest.mark.parametrize("durations", [None, ph.Poisson(ph.Formula("x"))])
def test_constant_moves_need_no_data_whatever_else_has_a_formula(durations):
    model = ph.HMM(3, [1, 0, 0], emission=ph.Normal(ph.Formula("x"), 1), durations=durations)
    draws = [{"A": [[0, 1 - p, p], [0.5, 0, 0.5], [1, 0, 0]]} for p in np.linspace(0.1, 0.5, 101)]
    model = model.resolve(ph.Sequences(pd.DataFrame({"y": [1.0, 2, 4], "x": [0.0, 1, 3]}), columns="y"))
    others = {name: np.ones(shape) for name, shape in model.shapes.items() if name.endswith("_coef")}
    ax = drawn(ph.plot_transitions, model, params=posterior_of(*[draw | others for draw in draws]))
    assert ax.texts[2].get_text() == "0.300\n0.120 to 0.480"
    with pytest.raises(ValueError, match="A is unknown"):
        ph.plot_transitions(model)
    with pytest.raises(ValueError, match="Pass the data"):
        ph.plot_transitions(case("covariates")[0])


def test_one_sequence_or_column_of_several_is_named():
    model = ph.HMM(2, PI, A, ph.Independent(a=GAUSSIAN.emission, b=GAUSSIAN.emission))
    data = ph.Sequences(pd.DataFrame({"a": np.arange(6.0), "b": np.arange(6.0), "id": list("xxxyyy")}), by="id")
    axes = [
        drawn(ph.plot_forecast, ph.forecast(model, data, steps=2, draws=20), column="b"),
        drawn(ph.plot_residuals, ph.residuals(model, data)),
        drawn(ph.plot_states, model, data, sequence="y"),
        drawn(ph.plot_residuals, ph.residuals(NAMED, SERIES)),
    ]
    titles = ["sequence x, one of 2; column b, one of 2", "column a, one of 2", "sequence y, one of 2", ""]
    assert [ax.get_title("right") for ax in axes] == titles


def test_each_state_s_share_of_a_symbol_stands_clear():
    *states, total = drawn(ph.plot_emissions, case("symbols")[0], data_of("symbols", 60)).lines
    assert len({line.get_xdata()[0] for line in (*states, total)}) == 3
    assert_allclose(sum(line.get_ydata() for line in states), total.get_ydata())


def test_a_program_s_fit_has_intervals_and_a_posterior_has_an_index_plot():
    def program(values):
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        ph.hidden_chain("z", PI, moves, dist.Normal(torch.tensor([0.0, 3.0]), 1.0), obs=values)

    fit = ph.fit(program, values := SERIES.to_numpy(), restarts=1, seed=0)
    ends = drawn(ph.plot_transitions, program, values, fit).texts[1].get_text().split()[1::2]
    assert_allclose(list(map(float, ends)), fit.summary(0.9).loc["moves[0, 1]", ["lower", "upper"]], atol=0.02)
    image = drawn(ph.plot_sequences, NAMED, SERIES, posterior_of({"A": A}, {"A": A})).collections[0].get_array()
    assert_array_equal(image[0], ph.viterbi(NAMED, SERIES).path)
