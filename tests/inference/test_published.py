"""Published figures on real data."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support.common import dirichlet


@pytest.fixture(scope="module")
def earthquakes(published):
    return ph.Sequences(pd.read_csv(published / "earthquakes/earthquakes.csv"), time="year")


@pytest.fixture(scope="module")
def genome(published):
    return "".join((published / "lambda_phage/lambda_virus.fa").read_text().splitlines()[1:])


@pytest.mark.parametrize(
    ("start", "iterates", "limit", "rate", "first_row"),
    [
        ([10, 30], [413.27542, 343.76023, 343.13618], 341.87870, [15.421, 26.018], [0.928374, 0.071626]),
        (
            [10, 20, 30],
            [342.90781, 332.12143, 330.63689],
            328.52748,
            [13.134, 19.713, 29.710],
            [0.9393, 0.0321, 0.0286],
        ),
    ],
)
def test_earthquakes_by_em(earthquakes, start, iterates, limit, rate, first_row):
    states = len(start)
    init = {"pi": np.ones(states) / states, "A": 0.1 + (1 - 0.1 * states) * np.eye(states), "rate": start}
    fit = ph.fit(ph.HMM(states, emission=ph.Poisson()), earthquakes, method="mle", init=init, tol=1e-10)
    assert_allclose([*fit.history[:3], fit.log_likelihood], -np.array([*iterates, limit]), rtol=0, atol=1e-5)
    assert_allclose(fit.params["rate"], rate, atol=1e-3)
    assert_allclose(fit.params["A"][0], first_row, atol=1e-4)


@pytest.mark.parametrize(("states", "limit"), [(1, 391.91893), (2, 341.87870), (3, 328.52748)])
def test_default_starts_find_the_earthquakes_optimum(earthquakes, states, limit):
    model = ph.HMM(states, emission=ph.Poisson())
    found = [ph.fit(model, earthquakes, method="mle", seed=seed).log_likelihood for seed in range(10)]
    assert_allclose(found, -limit, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("fair", "likelihood", "joint"),
    [(0.5, -516.927712, -539.494003), (0.99, -516.452530, -538.810906), (2 / 3, -516.739651, -539.206321)],
)
def test_casino(published, fair, likelihood, joint):
    frame = pd.read_csv(published / "casino/casino.csv")
    dice = ph.Categorical([[1 / 6] * 6, [0.1] * 5 + [0.5]], range(1, 7))
    model = ph.HMM(["F", "L"], [fair, 1 - fair], [[0.95, 0.05], [0.1, 0.9]], dice)
    best = ph.viterbi(model, frame["roll"])
    assert best.states.tolist() == frame["viterbi"].tolist()
    found = [
        ph.log_likelihood(model, frame["roll"]),
        best.log_prob,
        ph.log_joint(model, frame["roll"], frame["viterbi"]),
    ]
    assert_allclose(found, [likelihood, joint, joint], rtol=0, atol=1e-6)


def test_lambda_phage(genome):
    assert_allclose(ph.fit(ph.HMM(1), genome, method="mle").log_likelihood, -67191.38279, rtol=0, atol=1e-5)
    init = {"pi": [0.5, 0.5], "A": [[0.999, 0.001], [0.001, 0.999]], "B": [[0.3, 0.2, 0.2, 0.3], [0.2, 0.3, 0.3, 0.2]]}
    fit = ph.fit(ph.HMM(2), genome, method="mle", init=init)
    assert_allclose(fit.history[[0, -1]], [-66925.27763, -66678.07128], rtol=0, atol=2e-5)
    assert_allclose(fit.params["B"][0], [0.26970, 0.20846, 0.19839, 0.32345], atol=2e-5)
    segments = np.flatnonzero(np.diff(ph.viterbi(fit.model, genome).path)) + 2
    assert segments.tolist() == [177, 22500, 31225, 33187, 38366, 46494]


@pytest.mark.parametrize("seed", range(4))
def test_default_starts_find_the_lambda_phage_optimum(genome, seed):
    assert ph.fit(ph.HMM(2), genome, method="mle", seed=seed).log_likelihood > -66678.0714


def test_tagging_english(published):
    dev, test = (
        pd.read_csv(published / f"ud_english_ewt/{part}.tsv", sep="\t", quoting=csv.QUOTE_NONE, na_filter=False)
        for part in ("dev", "test")
    )
    tags, words = sorted(set(dev["upos"])), [*sorted(set(dev["word"])), "<other>"]
    test["word"] = test["word"].where(test["word"].isin(words), "<other>")
    plus_a_tenth = [dirichlet([1.1] * size) for size in (len(tags), len(tags), len(words))]
    model = ph.HMM(tags, *plus_a_tenth[:2], ph.Categorical(plus_a_tenth[2], words))
    fit = ph.fit(model, ph.Sequences(dev, by="sentence", labels="upos"))
    sentences = ph.Sequences(test, columns="word", by="sentence")
    assert_allclose(ph.log_likelihood(model, sentences, fit), -170567.7089, rtol=0, atol=1e-4)
    assert (ph.viterbi(model, sentences, fit).to_frame()["state"] == test["upos"]).sum() == 20_479
