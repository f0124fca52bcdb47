"""A model of each family and structure, with true values and its densities written out in SciPy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro.distributions as dist
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import ppl_hmm as ph
from tests.support.own_families import Geometric

PI, A = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.2, 0.8]])
STATES = ["low", "high"]


@dataclass
class Case:
    """`density(y, frame, values)` is (steps, K) with NaN where nothing is seen; `y` is a column (steps, 1, ...)."""

    emission: object
    values: dict
    density: Callable
    columns: tuple = ("y",)
    structure: dict | None = None
    moves: Callable = lambda frame, values: np.broadcast_to(values["A"], (len(frame), 2, 2))
    stays: Callable | None = None  # the distribution of the draw in each state

    def __post_init__(self):
        self.model = ph.HMM(STATES, emission=self.emission, **self.structure or {})
        usual = {"pi": PI, "A": A if self.stays is None else 1 - np.eye(2)}
        self.values = {name: np.array(value, float) for name, value in self.values.items()}
        self.values |= {name: value for name, value in usual.items() if name in self.model.parameters}

    def read(self, frame, **roles):
        return ph.Sequences(frame, columns=list(self.columns), by="id", **roles)

    def simulated(self, lengths, seed):
        rng, ids = np.random.default_rng(seed), np.repeat(np.arange(len(lengths)), lengths)
        frame = pd.DataFrame({"id": ids, "x": rng.normal(size=len(ids)), "site": np.resize(["a", "b"], len(ids))})
        frame["trials"] = 3 + np.arange(len(ids)) % 7
        frame[list(self.columns)] = np.nan
        drawn = ph.simulate(self.model, self.read(frame), self.values, seed=seed)
        for name, column in zip(self.columns, drawn.observations.reshape(len(frame), -1).T):
            frame[name] = pd.Series(column).infer_objects()
        return frame.assign(truth=drawn.states).set_axis(frame.index + 100)

    def enumerated(self, frame):
        """Every path of one sequence, and its joint log-probability with the data."""
        y = frame[list(self.columns)].to_numpy()
        scores = np.nan_to_num(self.density(y if len(self.columns) == 1 else y[:, None], frame, self.values))
        moves, paths = self.moves(frame, self.values), np.array(list(itertools.product((0, 1), repeat=len(frame))))
        start = self.values.get("pi", np.array([moves[0, 1, 0], moves[0, 0, 1]]) / (moves[0, 1, 0] + moves[0, 0, 1]))
        steps = np.arange(len(frame))
        if self.stays is None:
            prior = np.log(start[paths[:, 0]]) + np.log(moves[steps[1:], paths[:, :-1], paths[:, 1:]]).sum(1)
        else:
            prior = np.array([self._semi_markov(path, start) for path in paths])
        return paths, prior + scores[steps, paths].sum(1)

    def _semi_markov(self, path, start):
        runs, counts = [(state, len(list(run))) for state, run in itertools.groupby(path)], np.arange(400)[:, None]
        chances = first = self.stays(self.values).pmf(counts)
        if "pi" not in self.values:  # what is left of a stay that is under way
            lasts = self.stays(self.values).sf(counts - 1)
            start, first = lasts.sum(0) / lasts.sum(), lasts / lasts.sum(0)
        total = np.log(start[path[0]])
        for number, (state, length) in enumerate(runs):
            law = (chances if number else first)[:, state]
            total += np.log(law[length - 1] if number < len(runs) - 1 else law[length - 1 :].sum())
        return total


def of_family(family, twin, **values):
    def density(y, frame, values):
        found = twin(values)
        return found.logpmf(y) if hasattr(found.dist, "logpmf") else found.logpdf(y)

    return Case(family, values, density)


def scalar(kind, twin, given=None, **values):
    """Of a Bernoulli, Binomial or Exponential, this is the built-in family."""
    return of_family(ph.Emission(kind, **given or {}), twin, **values)


def normal(y, frame, values):
    return stats.norm.logpdf(y, values["loc"], values["scale"])


def poisson(y, frame, values):
    return stats.poisson.logpmf(y, values["rate"])


def joint_normal(y, means, covariances):
    found, errors = np.zeros((len(y), 2)), y - means
    for state, seen in itertools.product((0, 1), np.array([[True, True], [True, False], [False, True]])):
        if (rows := (np.isnan(errors[:, state]) != seen).all(1)).any():
            covariance = np.broadcast_to(covariances, (2, 2, 2))[state][np.ix_(seen, seen)]
            found[rows, state] = stats.multivariate_normal.logpdf(errors[rows, state][:, seen], cov=covariance)
    return found


def switching(frame, values):
    terms = np.column_stack([np.ones(len(frame)), frame.site == "b", frame.x])
    leave = expit(terms @ values["A_coef"].T)
    return np.stack([1 - leave[:, 0], leave[:, 0], leave[:, 1], 1 - leave[:, 1]], 1).reshape(-1, 2, 2)


def regression(column, coef):
    return coef[..., 0] + column.to_numpy().reshape(-1, *[1] * (coef.ndim - 1)) * coef[..., 1]


def streams(y, frame, values):
    size, word = y[:, :, 0].astype(float), pd.Index(["no", "yes"]).get_indexer(y[:, 0, 1])
    positive = np.log1p(-values["size_zero_mass"]) + stats.expon.logpdf(size, scale=1 / values["size_rate"])
    sizes = np.nan_to_num(np.where(size == 0, np.log(values["size_zero_mass"]), positive))
    return sizes + np.where(word[:, None] < 0, 0, np.log(values["word_B"].T[word]))


LEVELS = {"loc": [0, 4], "scale": [1, 1.5]}
MOVES = {"A_coef": [[-2, 0.5, 1], [-1.5, -0.5, -1]]}
CASES = {
    "gamma": scalar(
        dist.Gamma, lambda v: stats.gamma(v["concentration"], scale=1 / v["rate"]), concentration=[2, 9], rate=[2, 1]
    ),
    "lognormal": scalar(dist.LogNormal, lambda v: stats.lognorm(v["scale"], scale=np.exp(v["loc"])), **LEVELS),
    "exponential": scalar(dist.Exponential, lambda v: stats.expon(scale=1 / v["rate"]), rate=[5, 0.2]),
    "weibull": scalar(
        dist.Weibull,
        lambda v: stats.weibull_min(v["concentration"], scale=v["scale"]),
        scale=[1, 6],
        concentration=[1, 3],
    ),
    "student": scalar(
        dist.StudentT, lambda v: stats.t(v["df"], v["loc"], v["scale"]), df=[3, 4], loc=[0, 7], scale=[1, 1]
    ),
    "beta": scalar(
        dist.Beta,
        lambda v: stats.beta(v["concentration1"], v["concentration0"]),
        concentration1=[2, 8],
        concentration0=[7, 2],
    ),
    "von mises": scalar(
        dist.VonMises, lambda v: stats.vonmises(v["concentration"], v["loc"]), loc=[-2.8, 0.5], concentration=[2, 5]
    ),
    "bernoulli": scalar(dist.Bernoulli, lambda v: stats.bernoulli(v["probs"]), probs=[0.05, 0.9]),
    "binomial": scalar(dist.Binomial, lambda v: stats.binom(8, v["probs"]), {"total_count": 8}, probs=[0.2, 0.7]),
    "negative binomial": scalar(
        dist.NegativeBinomial,
        lambda v: stats.nbinom(v["total_count"], 1 - v["probs"]),
        total_count=[2, 8],
        probs=[0.5, 0.8],
    ),
    "gamma by mean": of_family(
        ph.Gamma(),
        lambda v: stats.gamma((v["mean"] / v["sd"]) ** 2, scale=v["sd"] ** 2 / v["mean"]),
        mean=[1, 9],
        sd=[0.7, 3],
    ),
    "negative binomial by mean": of_family(
        ph.NegativeBinomial(),
        lambda v: stats.nbinom(v["dispersion"], v["dispersion"] / (v["dispersion"] + v["mean"])),
        mean=[2, 30],
        dispersion=[2, 8],
    ),
    "wrapped cauchy": Case(
        ph.WrappedCauchy(),
        {"loc": [-2.5, 0.5], "concentration": [0.6, 0.8]},
        lambda y, f, v: stats.wrapcauchy.logpdf((y - v["loc"]) % (2 * np.pi), v["concentration"]),
    ),
    "trials in a column": Case(
        ph.Binomial("trials"),
        {"probs": [0.2, 0.75]},
        lambda y, f, v: stats.binom.logpmf(y, f[["trials"]].to_numpy(), v["probs"]),
    ),
    "the manual's family": of_family(Geometric(), lambda v: stats.geom(v["probs"], -1), probs=[0.75, 0.08]),
    "multinomial": Case(
        ph.Emission(dist.Multinomial, total_count=5),
        {"probs": [[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]]},
        lambda y, f, v: np.where(np.isnan(y[..., 0]), 0, stats.multinomial.logpmf(np.nan_to_num(y), 5, v["probs"])),
        ("u", "v", "w"),
    ),
    "streams": Case(
        ph.Independent(size=ph.ZeroInflated(ph.Emission(dist.Exponential)), word=ph.Categorical(symbols=["no", "yes"])),
        {"size_rate": [3, 0.3], "size_zero_mass": [0.3, 0.1], "word_B": [[0.9, 0.1], [0.2, 0.8]]},
        streams,
        ("size", "word"),
    ),
    "extra zeros": Case(
        ph.ZeroInflated(ph.Poisson()),
        {"rate": [2, 12], "zero_mass": [0.4, 0.1]},
        lambda y, f, v: np.log(v["zero_mass"] * (y == 0) + (1 - v["zero_mass"]) * stats.poisson.pmf(y, v["rate"])),
    ),
    "mixture": Case(
        ph.Mixture(ph.Normal()),
        {"loc": [[-4, 0], [4, 9]], "scale": [[1, 0.7], [0.7, 1]], "mixture_weights": [[0.3, 0.7], [0.6, 0.4]]},
        lambda y, f, v: logsumexp(normal(y[..., None], f, v), -1, v["mixture_weights"]),
    ),
    "diagonal": Case(
        ph.MultivariateNormal(covariance="diagonal"),
        {"loc": [[0, 1], [3, -1]], "scale": [[1, 2], [0.5, 1]]},
        lambda y, f, v: np.nansum(normal(y, f, v), -1),
        ("u", "v"),
    ),
    "every column": Case(
        ph.Independent(ph.ZeroInflated(ph.Poisson(), ph.Shared())),
        {"rate": [[2, 9], [12, 3]], "zero_mass": [0.3, 0.1]},
        lambda y, f, v: np.nansum(
            np.log(v["zero_mass"] * (y == 0) + (1 - v["zero_mass"]) * stats.poisson.pmf(y, v["rate"])), -1
        ),
        ("u", "v"),
    ),
    "every column on inputs": Case(
        ph.Independent(ph.Poisson(ph.Formula("x"))),
        {"rate_coef": [[[0.5, 0.4], [2, 0]], [[2.5, -0.2], [1, 0.5]]]},
        lambda y, f, v: np.nansum(stats.poisson.logpmf(y, np.exp(regression(f.x, v["rate_coef"]))), -1),
        ("u", "v"),
    ),
    "shared covariance": Case(
        ph.MultivariateNormal(covariance=ph.Shared()),
        {"loc": [[0, 1], [3, -1]], "covariance": [[1, 0.6], [0.6, 2]]},
        lambda y, f, v: joint_normal(y, v["loc"], v["covariance"]),
        ("u", "v"),
    ),
    "vector regression": Case(
        ph.MultivariateNormal(ph.Formula("x")),
        {"loc_coef": [[[0, 1], [1, 0]], [[4, -1], [0, 2]]], "covariance": [[[1, 0.5], [0.5, 1]], [[2, 0], [0, 1]]]},
        lambda y, f, v: joint_normal(y, regression(f.x, v["loc_coef"]), v["covariance"]),
        ("u", "v"),
    ),
    "autoregression": Case(
        ph.Normal(ph.Formula("lag(y)"), ph.Shared()),
        {"loc_coef": [[-1, 0.6], [3, -0.3]], "scale": 0.8},
        lambda y, f, v: stats.norm.logpdf(y, regression(f.y.shift(), v["loc_coef"]), v["scale"]),
        structure={"pi": "stationary"},
    ),
    "log link": Case(
        ph.Poisson(ph.Formula("x")),
        {"rate_coef": [[0.5, 0.4], [2.5, -0.2]]},
        lambda y, f, v: stats.poisson.logpmf(y, np.exp(regression(f.x, v["rate_coef"]))),
    ),
    "logit link": Case(
        ph.Categorical(ph.Formula("x"), symbols=range(3)),
        {"B_coef": [[[-2, 1], [-2.5, 0]], [[1, 0], [1.5, -1]]]},
        lambda y, f, v: np.log(
            (
                softmax(np.pad(regression(f.x, v["B_coef"]), ((0, 0), (0, 0), (1, 0))), -1) * (y[..., None] == range(3))
            ).sum(-1)
            + np.isnan(y)
        ),
    ),
    "covariate moves": Case(
        ph.Normal(),
        LEVELS | MOVES,
        normal,
        structure={"pi": "stationary", "A": ph.Formula("C(site) + x")},
        moves=switching,
    ),
    "durations": Case(
        ph.Normal(),
        LEVELS | {"durations_rate": [3, 6]},
        normal,
        structure={"durations": ph.Poisson()},
        stays=lambda v: stats.poisson(v["durations_rate"]),
    ),
    "stationary durations": Case(
        ph.Poisson(),
        {"rate": [2, 11], "durations_probs": [0.4, 0.55]},
        poisson,
        structure={"pi": "stationary", "durations": ph.Emission(dist.NegativeBinomial, total_count=4)},
        stays=lambda v: stats.nbinom(4, 1 - v["durations_probs"]),
    ),
}
