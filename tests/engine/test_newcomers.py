"""New members of a group, against a grid over their effects and against a linear mixed model."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import ppl_hmm as ph

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")

A, LOC, SPREAD = np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([0.0, 3.0]), np.array([1.0, 1.5])
VALUES = {"loc_coef": LOC[:, None], "loc_id_scale": SPREAD[:, None], "loc_id_z": [[[1], [-1]], [[0.5], [0]]]}


def read(frame, **roles):
    return ph.Sequences(frame, columns="y", by="id", **roles)


def subject(name, effects, steps):
    own = ph.HMM(2, [0.5, 0.5], A, ph.Normal(LOC + effects, 0.8))
    return pd.DataFrame({"id": name, "y": ph.simulate(own, steps, seed=steps).observations})


KNOWN = pd.concat([subject("a", [1, -1.5], 5), subject("b", [0.5, 0], 6)], ignore_index=True)
NEW = subject("c", [1.2, 1.0], 40)
MODEL = ph.HMM(2, [0.5, 0.5], A, ph.Normal(ph.Formula("1 + (1 | id)"), 0.8)).resolve(read(KNOWN))


class Grid:
    """The joint density of the data, the states and a subject's two effects, by the forward and backward passes."""

    def __init__(self, y, loc=LOC, spread=SPREAD, labels=None):
        z = np.stack(np.meshgrid(*[np.linspace(-5, 5, 161)] * 2), -1).reshape(-1, 2)
        self.means, log_prior = loc + spread * z, stats.norm.logpdf(z).sum(1) + 2 * np.log(1 / 16)
        scores = stats.norm.pdf(np.asarray(y)[:, None, None], self.means, 0.8)
        scores *= 1 if labels is None else np.eye(2)[labels][:, None]
        self.alpha, self.beta = [0.5 * np.exp(log_prior)[:, None] * scores[0]], [np.ones((len(z), 2))]
        for ahead, behind in zip(scores[1:], scores[:0:-1]):
            self.alpha.append(self.alpha[-1] @ A * ahead)
            self.beta.insert(0, (self.beta[0] * behind) @ A.T)
        self.total = self.alpha[-1].sum()
        self.filtered = np.sum(self.alpha, 1) / np.sum(self.alpha, (1, 2))[:, None]
        self.smoothed = np.sum(np.multiply(self.alpha, self.beta), 1) / self.total
        ahead = self.alpha[-1] @ A / self.total
        self.next_mean = (ahead * self.means).sum()
        self.next_sd = np.sqrt((ahead * self.means**2).sum() - self.next_mean**2 + 0.64)


@pytest.mark.parametrize("steps", [3, 40])
def test_every_verb_averages_over_what_a_new_subject_tells_of_its_effects(steps):
    grid, data = Grid(NEW.y[:steps]), read(pd.concat([KNOWN, NEW[:steps]]))
    *others, found = ph.log_likelihood(MODEL, data, VALUES, by="sequence")
    assert_allclose(others, ph.log_likelihood(MODEL, read(KNOWN), VALUES, by="sequence"))
    assert found == pytest.approx(np.log(grid.total), abs=0.03)
    assert ph.log_likelihood(MODEL, data, VALUES) == pytest.approx(sum(others) + found)
    for verb, expected in ((ph.smooth, grid.smoothed), (ph.filter, grid.filtered)):
        probs = verb(MODEL, data, VALUES).probs
        assert_allclose(probs[:11], verb(MODEL, read(KNOWN), VALUES).probs)
        assert_allclose(probs[11:], expected, atol=0.025)
    paths = ph.sample_paths(MODEL, data, VALUES, draws=3000, seed=0)
    assert_allclose(paths.mean(0)[11:], grid.smoothed[:, 1], atol=0.04)
    ahead = ph.forecast(MODEL, data, VALUES, steps=1, seed=0).observations[:, 2]
    assert (ahead.mean(), ahead.std()) == pytest.approx((grid.next_mean, grid.next_sd), abs=0.1)
    path = ph.viterbi(MODEL, alone := read(NEW[:steps]), VALUES).path
    assert np.mean(path == grid.smoothed.argmax(1)) > 0.9
    expected = np.log(Grid(NEW.y[:steps], labels=path).total)
    assert ph.log_joint(MODEL, alone, path, VALUES) == pytest.approx(expected, abs=0.03)


def test_a_stream_learns_a_new_subject_as_it_goes():
    grid, stream = Grid(NEW.y), ph.Stream(MODEL, VALUES, lag=2)
    first = [stream.update(row) for row in NEW[:10].to_dict("records")]
    with pytest.raises(ValueError, match="expected a number"):
        stream.update({"id": "d", "y": "high"})
    stream = pickle.loads(pickle.dumps(stream))
    assert_allclose([*first, *stream.update(NEW[10:])], grid.filtered, atol=0.03)
    assert stream.log_likelihood == pytest.approx(np.log(grid.total), abs=0.15)
    assert_allclose(stream.smoothed, grid.smoothed[-3:], atol=0.03)
    ahead = stream.forecast(1, seed=0).observations
    assert (ahead.mean(), ahead.std()) == pytest.approx((grid.next_mean, grid.next_sd), abs=0.1)


def test_each_draw_of_a_posterior_has_effects_of_its_own():
    settings = [(LOC, SPREAD), (LOC + np.array([0.8, -0.6]), SPREAD * [1.5, 0.5])]
    loc, spread = (np.tile(each, (200, 1))[None, ..., None] for each in zip(*settings))
    dims = ("chain", "draw", "state", "term")
    effects = ("chain", "draw", "member", *dims[2:]), np.zeros((1, 400, 2, 2, 1))
    posterior = xr.Dataset({"loc_coef": (dims, loc), "loc_id_scale": (dims, spread), "loc_id_z": effects})
    grids, data = [Grid(NEW.y, *own) for own in settings], read(NEW)
    logs = ph.pointwise_log_likelihood(MODEL, data, xr.DataTree.from_dict({"posterior": posterior}), by="sequence")
    logs = logs.log_likelihood["z_obs"].to_numpy().reshape(200, 2)
    assert_allclose(logsumexp(logs, 0) - np.log(200), np.log([grid.total for grid in grids]), atol=0.03)
    assert logs.std(0).max() < 0.2
    assert_allclose(ph.smooth(MODEL, data, posterior).probs, np.mean([g.smoothed for g in grids], 0), atol=0.04)


def test_one_state_is_a_linear_mixed_model_with_weights_and_several_sequences():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat([7, 8, 9], 60), "visit": np.arange(180) // 30, "x": rng.normal(size=180)})
    frame["y"] = 4 * rng.normal(size=3).repeat(60) + frame.x + rng.normal(0, 0.05, 180)
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("x + (1 + x | id)"), 0.05)).resolve(read(frame[:60]))
    values = {"loc_coef": [[0, 1]], "loc_id_scale": [[3, 0.5]], "loc_id_z": np.zeros((1, 1, 2))}

    def expected(rows):
        covariance = 9 + 0.25 * np.outer(rows.x, rows.x) + 0.0025 * np.eye(len(rows))
        return stats.multivariate_normal(rows.x, covariance).logpdf(rows.y)

    data = ph.Sequences(frame[60:], columns="y", by="visit", weights=[1, 2, 0, 1])
    total = expected(pd.concat([frame[60:120], frame[90:120]])) + expected(frame[150:])
    assert ph.log_likelihood(model, data, values) == pytest.approx(total, abs=0.02)


def test_simulated_subjects_are_drawn_from_the_population():
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("1 + (1 | id)"), 1e-6)).resolve(read(KNOWN))
    like = pd.DataFrame({"id": np.repeat(["b", *map(str, range(500))], 2), "y": np.nan})
    values = {"loc_coef": [[5]], "loc_id_scale": [[2]], "loc_id_z": [[[0]], [[3]]]}
    y = ph.simulate(model, read(like), values, seed=0).observations.reshape(-1, 2)
    assert_allclose(y[:, 0], y[:, 1], atol=1e-4)
    assert y[0, 0] == pytest.approx(11, abs=1e-4)
    assert stats.kstest(y[1:, 0], stats.norm(5, 2).cdf).pvalue > 0.01


def test_a_fit_takes_new_subjects():
    panel = pd.concat([subject(str(n), [n % 3 - 1, n % 2], 30 + n) for n in range(6)], ignore_index=True)
    model = ph.HMM(2, [0.5, 0.5], A, ph.Normal(ph.Formula("1 + (1 | id)")))
    fit, more = ph.fit(model, read(panel), method="mle", seed=0), read(pd.concat([panel, NEW]))
    assert ph.fit(model, more, init=fit, method="mle").params.coords["loc_id"] == [*"012345", "c"]
    own = ph.fit(fit.model, read(NEW), method="mle").params  # with all else fixed, only its effects are unknown
    loc, spread = fit.params["loc_coef"][:, 0], fit.params["loc_id_scale"][:, 0]
    assert_allclose(own["loc_id_z"][:6], fit.params["loc_id_z"])
    grid = Grid(NEW.y, loc, spread)
    assert_allclose(
        loc + spread * own["loc_id_z"][6, :, 0], softmax(np.log(grid.alpha[-1].sum(1) + 1e-300)) @ grid.means, atol=0.15
    )


def test_too_many_new_members_in_one_sequence_are_refused():
    with pytest.raises(ValueError, match=r"120 effects of new members share sequences.*limit of 100"):
        ph.smooth(MODEL, ph.Sequences(pd.DataFrame({"id": np.arange(60), "y": 0.0}), columns="y"), VALUES)
