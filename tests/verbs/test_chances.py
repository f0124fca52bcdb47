"""`chance_of` and `which_model`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import ppl_hmm as ph
from models.casino import casino, how_loaded
from models.three_dice import ROLLS, swapped_dice, three_dice
from models.weather import weather

DICE = {"fair": three_dice, "swapped": swapped_dice}


def sixes_from(now, count):
    """By matrices, from the casino's state probabilities at the last roll seen."""
    return (now @ np.linalg.matrix_power(casino.A * [0.5, 1 / 6], count)).sum()


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, pd.Series, ph.Sequences])
def test_a_future_follows_on_from_the_filtered_state(kind):
    expected = sixes_from(ph.filter(casino, [1, 6, 6]).probs[-1], 10)
    assert ph.chance_of(casino, [6] * 10, after=kind([1, 6, 6])) == pytest.approx(expected)
    assert ph.chance_of(casino, kind([6] * 10), after=[1, 6, 6]) == pytest.approx(expected)


def test_futures_sum_to_one_and_a_missing_step_is_any_of_them():
    symbols, after = weather.emission.symbols, ["walk", None, "clean"]
    chances = np.array([[ph.chance_of(weather, [a, b], after=after) for b in symbols] for a in symbols])
    assert chances.sum() == pytest.approx(1)
    assert ph.chance_of(weather, [None, "shop"], after=after) == pytest.approx(chances[:, 1].sum())
    assert ph.chance_of(weather, ["walk"], after=[]) == pytest.approx(0.3)


def test_a_known_state_is_carried_into_the_future():
    after = ph.Sequences([1, 6], labels=[None, "fair"])
    assert ph.chance_of(casino, [6, 6], after=after) == pytest.approx(sixes_from(np.array([0, 1]), 2))


def test_a_long_past_and_a_future_too_rare_for_a_float():
    rolls = ph.simulate(casino, 50_000, seed=0).observations
    assert ph.chance_of(casino, [6], after=rolls) == pytest.approx(sixes_from(ph.filter(casino, rolls).probs[-1], 1))
    assert ph.chance_of(casino, [6] * 5000, log=True) == ph.log_likelihood(casino, [6] * 5000) < -1000


def test_a_program_and_a_posterior():
    each = [ph.chance_of(how_loaded, [6, 6], {"six": six}, after=[1, 6]) for six in (0.5, 0.9)]
    assert each[0] == pytest.approx(ph.chance_of(casino, [6, 6], after=[1, 6]))
    posterior = SimpleNamespace(posterior=xr.Dataset({"six": (("chain", "draw"), [[0.5, 0.9]])}))
    assert ph.chance_of(how_loaded, [6, 6], posterior, after=torch.tensor([1, 6])) == pytest.approx(np.mean(each))


def test_an_impossible_future_has_no_chance_but_an_impossible_past_is_an_error():
    model = ph.HMM(2, [1, 0], np.eye(2), ph.Categorical(np.eye(2)))
    assert ph.chance_of(model, [1], after=[0]) == 0
    with pytest.raises(ValueError, match="step 1: impossible"):
        ph.chance_of(model, [0], after=[0, 1])
    with pytest.raises(ValueError, match="after: expected the one sequence"):
        ph.chance_of(model, [0], after=[[0, 0], [0]])
    with pytest.raises(ValueError, match="future: expected one sequence"):
        ph.chance_of(model, [[0, 0], [0]], after=[0])


def test_the_posterior_odds_are_the_prior_odds_times_the_ratio():
    ratio = np.exp(-21.396263 + 20.440622)
    for prior in ([0.9, 0.1], {"swapped": 0.1, "fair": 0.9}):
        table = ph.which_model(DICE, ROLLS, prior=prior)
        assert table["likelihood_ratio"].tolist() == pytest.approx([1, ratio])
        assert table.loc["swapped", "posterior"] == pytest.approx(ratio / (9 + ratio))


def test_each_model_takes_its_own_params():
    table = ph.which_model({"known": casino, "program": how_loaded}, [1, 6, 6], {"program": {"six": 0.5}})
    assert table["posterior"].tolist() == pytest.approx([0.5, 0.5])


def test_impossible_models_give_no_nan():
    heads, coin = (ph.HMM(1, [1], [[1]], ph.Categorical([B])) for B in ([1, 0], [0.5, 0.5]))
    table = ph.which_model({"heads": heads, "coin": coin}, [1])
    assert table[["likelihood_ratio", "posterior"]].to_numpy().tolist() == [[1, 0], [np.inf, 1]]
    with pytest.raises(ValueError, match="impossible under every model"):
        ph.which_model({"heads": heads, "coin": coin}, [1], prior=[1, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": [three_dice, swapped_dice]}, "models: expected two or more by name"),
        ({"prior": [0.5, 0.6]}, "prior: expected probabilities that sum to 1"),
        ({"prior": {"fair": 1}}, "prior: expected a probability for each"),
        ({"params": {"A": 1}}, "params: expected a dict by the models' names"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ph.which_model(**{"models": DICE, "data": ROLLS, **arguments})


def test_a_weighted_past_is_refused():
    with pytest.raises(ValueError, match="without weights"):
        ph.chance_of(casino, [6], after=ph.Sequences([[1, 6]], weights=[3]))
