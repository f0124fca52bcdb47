"""What the state diagram and the trellis show."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import ppl_hmm as ph
from models.noisy_channel import RECEIVED, noisy_channel
from models.three_dice import sticky_dice
from models.weather import DAYS, unknown_weather, weather
from ppl_hmm.inference.dispatch import problem_for


@pytest.fixture
def ax():
    return Figure().subplots()


def texts(ax):
    return [text.get_text() for text in ax.texts if text.get_text()]


def test_the_state_diagram_shows_pi_and_A(ax):
    assert ph.plot_state_diagram(weather, ax=ax) is ax
    assert texts(ax) == ["rain", "start 0.6", "sun", "start 0.4", "0.7", "0.3", "0.4", "0.6"]
    rain, sun, tip = ax.patches[0].center, ax.patches[1].center, ax.lines[1].get_xydata()[-1]
    assert np.hypot(*(tip - sun)) < np.hypot(*(tip - rain))


@pytest.mark.parametrize(("least", "arrows"), [(0, 8), (0.2, 7)])
def test_forbidden_and_rare_moves_have_no_arrow(ax, least, arrows):
    assert len(ph.plot_state_diagram(sticky_dice, least=least, ax=ax).lines) == arrows


def test_the_state_diagram_of_a_program_and_of_a_fit(ax):
    assert texts(ph.plot_state_diagram(noisy_channel, RECEIVED, ax=ax))[-4:] == ["0.9", "0.1", "0.1", "0.9"]
    fit = ph.fit(unknown_weather, DAYS * 5, seed=0)
    assert texts(ph.plot_state_diagram(unknown_weather, params=fit, ax=ax))[-1] == f"{fit.params['A'][1, 1]:.3g}"


def test_the_trellis_shows_alpha_and_the_best_path(ax):
    assert ph.plot_trellis(weather, DAYS, ax=ax) is ax
    assert texts(ax) == ["0.06", "0.24", "0.0552", "0.0486", "0.02904", "0.004572"]
    assert ax.lines[0].get_ydata()[::2].tolist() == [1, 0, 0]
    assert [label.get_text() for label in ax.get_xticklabels()] == DAYS


def test_the_trellis_leaves_out_closed_moves_and_shows_what_a_float_cannot_hold(ax):
    model = ph.HMM(2, [1, 0], [[0.5, 0.5], [0, 1]], ph.Normal([0, 50], [1, 1]))
    ph.plot_trellis(model, [0, 100, None], ax=ax)
    assert len(ax.collections[0].get_segments()) == 2 + 3
    assert texts(ax)[1:4] == ["0", "2.7e-2173", "1.1e-544"]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "100", "?"]


def test_names_stay_text(ax):
    names = [r"$\notacommand$", "<b>"]  # as a formula, the first would fail to draw
    model = ph.HMM(names, weather.pi, weather.A, ph.Categorical(np.eye(2), symbols=names))
    ph.plot_trellis(model, names, ax=ax)
    ph.plot_state_diagram(model, ax=ax.figure.add_subplot()).figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == names


def test_refusals(ax):
    by_step = ph.HMM(2, [1, 0], [np.eye(2), np.eye(2), np.eye(2)[::-1]])
    for draw, message in [
        (lambda: ph.plot_trellis(weather, DAYS * 11, ax=ax), "33 steps"),
        (lambda: ph.plot_trellis(weather, [DAYS, DAYS], ax=ax), "one sequence"),
        (lambda: ph.plot_state_diagram(ph.HMM(13, np.eye(13)[0], np.eye(13)), ax=ax), "13 states"),
        (lambda: ph.plot_state_diagram(unknown_weather, ax=ax), "needs values for pi and A"),
        (lambda: ph.plot_state_diagram(noisy_channel, ax=ax), "Pass it a few steps"),
        (lambda: ph.plot_state_diagram(by_step, ax=ax), "differs between steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


@pytest.mark.parametrize("count", [5, 12])
def test_no_label_covers_another_or_shows_a_rounded_zero(count):
    moves = 0.8 * np.eye(count) + 0.2 * np.random.default_rng(0).dirichlet(np.full(count, 3), count)
    moves[0, :2] = moves[0, :2].sum(), 1e-150
    ax = ph.plot_state_diagram(ph.HMM(count, np.eye(count)[1] + 3e-153, moves))
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) >= 2 * count + 19 and all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert not any("e-1" in text for text in texts(ax)) and len(ax.lines) == count**2 - 1


def test_the_states_that_a_sticky_hdp_does_without_are_left_out(ax):
    problem = problem_for(ph.HMM(20, A=ph.StickyHDP(), emission=ph.Normal()), np.arange(9.0), "map")
    used, A = np.arange(20) < 2, np.full((20, 20), 1e-30)
    A[:, :2], A[:2, :2] = 0.5, [[0.9, 0.1], [0.3, 0.7]]
    values = problem.completed({"A": A[None], "A_beta": np.where(used, 0.5, 1e-31)[None], "pi": A[:1]}, 1)
    fit = ph.Fit(problem.params(values), -1.0, np.zeros(1), True, "map", 9, problem)
    lines = [line.split() for line in repr(fit).splitlines()]
    assert ["1", "0.3", "0.7"] in lines and not any(line[:1] == ["2"] for line in lines)
    assert texts(ph.plot_state_diagram(fit, ax=ax))[-4:] == ["0.9", "0.1", "0.3", "0.7"]
    assert texts(ph.plot_transitions(fit, ax=ax.figure.add_subplot())) == ["0.900", "0.100", "0.300", "0.700"]
