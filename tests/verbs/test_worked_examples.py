"""The classroom problems. The expected values were computed by brute force over all paths."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import ppl_hmm as ph
from models import casino as dealer
from models.casino import casino, how_loaded, unknown_casino
from models.noisy_channel import RECEIVED, noisy_channel
from models.three_dice import ROLLS, sticky_dice, swapped_dice, three_dice
from models.weather import DAYS, SYMBOLS, unknown_weather, weather

SUN_FIRST = {"pi": weather.pi[::-1], "A": weather.A[::-1, ::-1], "B": weather.emission.B[::-1]}


def joint(model, data, path):
    return np.exp(ph.log_joint(model, data, path.split()))


def ranked(model, data, k):
    return [
        (" ".join(map(str, p.states)), approx(np.exp(p.log_prob), rel=1e-5)) for p in ph.best_paths(model, data, k=k)
    ]


def test_weather_evaluation():
    alpha, beta = np.exp(ph.forward(weather, DAYS)), np.exp(ph.backward(weather, DAYS))
    assert joint(weather, DAYS, "rain rain rain") == approx(0.00588)
    assert_allclose(alpha, [[0.06, 0.24], [0.0552, 0.0486], [0.02904, 0.004572]])
    assert_allclose(beta, [[0.1298, 0.1076], [0.38, 0.26], [1, 1]])
    totals = [ph.all_paths(weather, DAYS)["joint"].sum(), np.exp(ph.log_likelihood(weather, DAYS)), alpha[0] @ beta[0]]
    assert_allclose(totals, 0.033612)


def test_weather_decoding():
    assert_allclose(ph.filter(weather, DAYS).to_frame()["rain"], [0.2, 0.531792, 0.863977], atol=1e-6)
    assert_allclose(ph.smooth(weather, DAYS).to_frame()["rain"], [0.231703, 0.624063, 0.863977], atol=1e-6)
    best = [("sun rain rain", 0.01344), ("sun sun rain", 0.00864), ("rain rain rain", 0.00588)]
    assert ranked(weather, DAYS, 3) == best


def test_weather_from_one_long_diary_by_em():
    diary = ph.simulate(weather, 20_000, seed=0).observations
    fit = ph.fit(unknown_weather, diary, method="mle", tol=1e-3, seed=0)
    gain = fit.log_likelihood - ph.log_likelihood(weather, diary)
    assert 0 < 2 * gain < stats.chi2(fit.free_parameters).ppf(0.999)
    for name in ("A", "B"):
        assert_allclose(fit.params[name], SUN_FIRST[name], atol=0.15)


def test_weather_from_one_long_diary_as_a_posterior():
    diary = ph.simulate(weather, 1000, seed=0).observations
    posterior = ph.sample_posterior(unknown_weather, diary, draws=500, seed=0, progress=False).posterior
    for name, truth in SUN_FIRST.items():
        low, high = np.quantile(posterior[name], [0.002, 0.998], axis=(0, 1))
        assert ((low < truth) & (truth < high)).all()
    assert posterior["B"].std(("chain", "draw")).max() < 0.18  # the prior's is 0.3


def test_weather_to_two_places_from_a_tally_of_many_diaries():
    diaries = list(map(list, itertools.product(SYMBOLS, repeat=4)))
    counts = np.random.default_rng(0).multinomial(10**8, np.exp(ph.log_likelihood(weather, diaries, by="sequence")))
    fit = ph.fit(unknown_weather, ph.Sequences(diaries, weights=counts), tol=0.01, max_iter=100_000, seed=0)
    for name, truth in SUN_FIRST.items():
        assert_allclose(fit.params[name], truth, atol=0.01)


def test_three_dice_simulation():
    frame = ph.simulate(three_dice, 2000, seed=0).to_frame()
    assert frame.groupby("state")["observation"].max().to_dict() == {"D4": 4, "D6": 6, "D8": 8}


def test_three_dice_evaluation():
    assert joint(three_dice, ROLLS[:3], "D6 D8 D8") == approx(9.645062e-5)
    assert [ph.chance_of(three_dice, ROLLS[:n]) for n in (1, 2, 3)] == approx([0.180556, 0.017554, 0.0031695], rel=2e-5)
    assert ph.chance_of(three_dice, [6] * 10) == approx(7.544934e-11, rel=1e-6, abs=0)
    assert ph.log_likelihood(sticky_dice, ROLLS) == approx(-20.848563)


def test_three_dice_decoding():
    best = ph.viterbi(three_dice, ROLLS)
    assert " ".join(ph.viterbi(three_dice, ROLLS[:3]).states) == "D4 D6 D4"
    assert (" ".join(best.states), best.log_prob) == ("D4 D6 D4 D6 D4 D8 D4 D6 D4 D4", approx(-26.758609))
    assert_allclose(
        ph.smooth(three_dice, ROLLS).probs[[0, 1, 5]], [[4 / 13, 6 / 13, 3 / 13], [4 / 7, 0, 3 / 7], [0, 0, 1]]
    )
    assert " ".join(ph.viterbi(sticky_dice, ROLLS).states) == "D6 D6 D6 D6 D6 D8 D6 D6 D6 D6"


@pytest.mark.parametrize(("rolls", "logs"), [(ROLLS, [-20.440622, -21.396263]), (ROLLS[:3], [-5.754189, -5.665464])])
def test_was_the_die_swapped(rolls, logs):
    table = ph.which_model({"fair": three_dice, "swapped": swapped_dice}, rolls)
    assert_allclose(table["log_likelihood"], logs, atol=1e-6)
    assert_allclose(table["posterior"], np.exp(logs) / np.exp(logs).sum(), atol=1e-6)


def test_casino():
    assert joint(casino, dealer.ROLLS, "loaded loaded loaded") == approx(0.006125)
    assert joint(casino, dealer.ROLLS, "fair fair fair") == approx(0.00057870, rel=1e-5)
    assert ph.chance_of(casino, dealer.ROLLS) == approx(0.0184815, rel=1e-5)
    assert ph.log_likelihood(how_loaded, dealer.ROLLS, {"six": 0.5}) == approx(np.log(0.0184815))
    assert ranked(casino, dealer.ROLLS, 1) == [("fair loaded loaded", 0.0072917)]
    assert ph.chance_of(casino, [6] * 10) == approx(6.917214e-5)


@pytest.mark.parametrize(("method", "added"), [("mle", 0), ("map", 1)])
def test_watching_the_dealer_is_counting(method, added):
    evening = ph.simulate(casino, 300, seed=0)
    fit = ph.fit(unknown_casino, ph.Sequences(evening.observations, labels=evening.states), method=method)
    states, faces = np.eye(2)[evening.path], np.eye(6)[evening.observations.astype(int) - 1]
    for name, counts in {"pi": states[0], "A": states[:-1].T @ states[1:], "B": states.T @ faces}.items():
        assert_allclose(fit.params[name], (counts + added) / (counts + added).sum(-1, keepdims=True))


def test_noisy_channel():
    assert ranked(noisy_channel, RECEIVED, 2) == [("1 1 1 1", 0.0373248), ("1 1 0 0", 0.0041472)]
    assert ph.chance_of(noisy_channel, RECEIVED) == approx(0.050836)
    assert_allclose(ph.smooth(noisy_channel, RECEIVED).probs[:, 1], [0.904241, 0.896687, 0.783146, 0.828704], atol=1e-6)
    graph = ph.FactorGraph.from_program(noisy_channel, RECEIVED)
    messages = graph.max_product(root="bit3").messages.into("bit3")
    expected = {"f(bit3)": [0.0288, 0.2592], "f(bit4)": [0.18, 0.72], "heard3": [0.8, 0.2]}
    assert {sender: approx(message.tolist()) for sender, message in messages.items()} == expected
    assert_allclose([graph.max_product(root).log_prob for root in graph.variables], np.log(0.0373248))


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("weather", "sun rain rain 0.01344"),
        ("three_dice", "Ten sixes in a row: 7.544934e-11"),
        ("casino", "Ten sixes from the start: 6.917214e-05"),
        ("noisy_channel", "1 1 1 1 0.0373248"),
    ],
)
def test_the_examples_run_from_anywhere(script, printed, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is put back afterwards
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{script}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
