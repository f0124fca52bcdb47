"""Models to store with a release, and the answers that every later release must give from the stored files.

It uses only public names. Run it with a release's own code to write that release's folder; never write one again.
"""

import datetime
import json
import tarfile
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph
from ppl_hmm import HMM, Emission, Formula, Independent, Mixture, Normal, Partial, Poisson, Shared, ZeroInflated

STORED = Path(__file__).with_name("stored")
LENGTH = 120  # of the rows that are fitted; the rest are new data
PLANE, CELLS, STREAMS = ["y", "w"], ["cell_a", "cell_b", "cell_c"], ["step", "angle", "word"]


class Own(dist.Laplace):
    """A distribution that a file can only name."""


class Case(NamedTuple):
    model: Any
    columns: Any = "y"
    roles: Any = None  # for Sequences, in place of by="subject"
    method: str = "map"


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def program(data):
    A = pyro.sample("A", dist.Dirichlet(tensor([[8, 2], [2, 8]])).to_event(1))
    with pyro.plate("states", 2):
        loc = pyro.sample("loc", dist.Normal(tensor([0, 3]), 2.0))
    pyro.deterministic("gap", loc[1] - loc[0])
    ph.hidden_chain("z", [0.5, 0.5], A, dist.StudentT(5.0, loc, 1.0), obs=data)


def cases():
    onward = [[None, None, 0], [0, None, None], [None, 0, None]]
    by_step = [[[0.9 - t % 3 / 10, 0.1 + t % 3 / 10], [0.2, 0.8]] for t in range(40)]
    shifted = dist.TransformedDistribution(dist.Beta(2.0, 3.0), [dist.transforms.AffineTransform(0.0, 20.0)])
    sticky, wishart = dist.Dirichlet(tensor([[8, 2], [2, 8]])), ph.InverseWishart(4.0, torch.eye(2))
    animal = Independent(step=ZeroInflated(Emission(dist.Gamma)), angle=Emission(dist.VonMises), word=ph.Categorical())
    return {
        "categorical": Case(HMM(["dry", "wet"]), "word"),
        "symbols": Case(HMM(2, emission=ph.Categorical(symbols=["c", "a"], unknown="missing")), "word", method="mle"),
        "odd_names": Case(HMM([("a", 1), datetime.date(2020, 1, 2)], A=sticky), "hits"),
        "poisson": Case(HMM(3, emission=Poisson()), "count"),
        "normal": Case(HMM(2, emission=Normal())),
        "normal_mle": Case(HMM(2, emission=Normal()), method="mle"),
        "multivariate": Case(HMM(2, emission=ph.MultivariateNormal()), PLANE),
        "wishart": Case(HMM(2, emission=ph.MultivariateNormal(dist.Normal(1.0, 5.0), wishart)), PLANE),
        "variance": Case(
            HMM(2, A=sticky, emission=Normal(dist.Normal(0.0, 9.0), variance=dist.InverseGamma(2.0, 1.0)))
        ),
        "default_variance": Case(HMM(2, emission=Normal(variance=Partial([1.0, None])))),
        "other_priors": Case(HMM(2, emission=Normal(dist.StudentT(3.0, 1.0, 4.0), dist.HalfCauchy(2.0)))),
        "transformed_prior": Case(HMM(2, emission=Poisson(shifted)), "count"),
        "partial": Case(
            HMM(
                ["a", "b", "c"],
                {"a": 0.5, "b": 0.5, "c": 0},
                onward,
                Poisson(Partial([1, None, None], dist.Gamma(2.0, 0.5))),
            ),
            "count",
        ),
        "labels_weights": Case(
            HMM(2, emission=Normal()), roles={"by": "subject", "labels": "label", "weights": "weight"}
        ),
        "timing": Case(HMM(2, emission=Normal()), roles={"by": "subject", "time": "day", "gaps": "missing"}),
        "by_step": Case(HMM(2, [0.5, 0.5], [by_step], Normal([0, 3], [1, 1.5]))),
        "diagonal": Case(HMM(2, emission=ph.MultivariateNormal(covariance="diagonal")), PLANE),
        "diagonal_shared": Case(HMM(2, emission=ph.DiagonalNormal(scale=Shared())), PLANE),
        "shared_scale": Case(HMM(2, "stationary", emission=Normal(scale=Shared()))),
        "shared_covariance": Case(HMM(2, emission=ph.MultivariateNormal(covariance=Shared())), PLANE),
        "independent": Case(HMM(2, "stationary", Formula("x"), animal), STREAMS),
        "mixture": Case(HMM(2, emission=Mixture(Normal(), 2))),
        "mixture_of_planes": Case(HMM(2, emission=Mixture(ph.MultivariateNormal(covariance=Shared()), 2)), PLANE),
        "zero_inflated": Case(HMM(2, emission=ZeroInflated(Poisson())), "count"),
        "student": Case(HMM(2, emission=Emission(dist.StudentT, df=4, scale=ph.FlatInLogs(2.0)))),
        "negative_binomial": Case(HMM(2, emission=Emission(dist.NegativeBinomial)), "count"),
        "bernoulli": Case(HMM(2, emission=Emission(dist.Bernoulli)), "flag"),
        "binomial": Case(HMM(2, emission=Emission(dist.Binomial, total_count=5, logits=None)), "hits"),
        "exponential": Case(HMM(2, emission=Emission(dist.Exponential)), "wait", method="mle"),
        "multinomial": Case(HMM(2, emission=Emission(dist.Multinomial)), CELLS),
        "own_class": Case(HMM(2, emission=Emission(Own, loc=Own(1.0, 5.0)))),
        "categories": Case(HMM(2, emission=Normal(Formula("x * site + C(hits > 2) + C(flag, Sum)")))),
        "splines": Case(
            HMM(2, emission=Normal(Formula("bs(x, df=4) + cc(hour, df=3) - 1"), Formula("cr(wait, df=3) - 1")))
        ),
        "transforms": Case(
            HMM(2, emission=Poisson(Formula("poly(x, 2) + scale(hour) + center(log(wait)) + sin(2 * pi * `km/h`)"))),
            "count",
        ),
        "lags": Case(HMM(2, "stationary", emission=Normal(Formula("lag(y) + lag(x, 2)"), Shared())), method="mle"),
        "vector_lags": Case(HMM(2, emission=ph.MultivariateNormal(Formula("lag(y) + lag(w)"))), PLANE),
        "shared_formula": Case(HMM(2, emission=Normal(Shared(Formula("I(x ** 2)", dist.Normal(0.0, 2.0)))))),
        "symbol_formula": Case(HMM(2, emission=ph.Categorical(Formula("x"))), "word"),
        "weights_formula": Case(HMM(2, emission=Mixture(Poisson(), 2, Formula("x"))), "count"),
        "moves_formula": Case(HMM(3, Formula("flag"), Partial(onward, Formula("lag(x) + site")), Normal())),
        "random_emission": Case(HMM(2, emission=Normal(Formula("x + (1 + x | subject)")))),
        "random_moves": Case(
            HMM(2, Formula("(1 | site)"), Formula("(1 | sequence)", scale_prior=dist.HalfNormal(0.5)), Poisson()),
            "count",
        ),
        "durations": Case(HMM(2, emission=Normal(), durations=Poisson())),
        "durations_stationary": Case(
            HMM(3, "stationary", emission=Poisson(), durations=ph.Categorical(symbols=range(4))), "count"
        ),
        "durations_formula": Case(HMM(2, emission=Normal(), durations=Poisson(Formula("flag")))),
        "program": Case(program),
    }


def simulated():
    """Three subjects of 40 steps, and then 40 steps more of the first."""
    rng, size = np.random.default_rng(0), LENGTH + 40
    state, x = np.cumsum(rng.random(size) < 0.18) % 2, rng.uniform(-1, 1, size)
    x[:2] = -1, 1  # new data stay within a spline's knots
    y = rng.normal(3 * state + x / 2, 1 + state / 2)
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(size) + np.arange(size) // 7, "D")
    frame = {
        "subject": np.repeat(["ann", "bob", "cy", "ann"], 40),
        "weight": np.repeat([1, 2, 1, 1], 40),
        "day": days.strftime("%Y-%m-%d"),
        "label": np.where(rng.random(size) < 0.1, state, np.nan),
        "x": x,
        "hour": np.arange(size) % 24,
        "km/h": rng.random(size),
        "site": rng.choice(["north", "south", "west"], size),
        "y": np.where(np.arange(size) % 31 == 17, np.nan, y),
        "w": rng.normal(y / 2 - 2 * state),
        "count": rng.poisson(rng.gamma(6, (1 + 6 * state) / 6)),
        "flag": (rng.random(size) < 0.15 + 0.7 * state).astype(int),
        "hits": rng.binomial(5, 0.2 + 0.6 * state),
        "wait": rng.exponential(1 + 5 * state) + 0.01,
        "step": (rng.gamma(2 + 3 * state) + 0.01) * (rng.random(size) > 0.1),
        "angle": rng.vonmises(2 * state, 1 + 2 * state),
        "word": [rng.choice(list("abc"), p=[[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]][each]) for each in state],
        **dict(zip(CELLS, rng.multinomial(rng.integers(3, 8, size), np.eye(3)[state] / 2 + 1 / 6).T)),
    }
    return pd.DataFrame(frame).round(3)


def data_of(case, rows):
    if not isinstance(case.model, HMM):
        return tensor(rows[case.columns].dropna().tolist())
    return ph.Sequences(rows, columns=case.columns, **case.roles or {"by": "subject"})


def verbs(model, data, params=None):
    return {
        "log_likelihood": ph.log_likelihood(model, data, params),
        "smoothed": ph.smooth(model, data, params).probs[[3, 20, -1]],
    }


def priors(model, data, values):
    """The value and log density of each unknown, in a Pyro trace of the model at these values."""
    given = {name: tensor(np.asarray(value).tolist()) for name, value in values.items()}
    trace = pyro.poutine.trace(pyro.poutine.condition(ph.marginalize(model), given)).get_trace(data)
    return {
        name: {"value": site["value"].numpy(), "log_density": float(site["fn"].log_prob(site["value"]).sum())}
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and name != "z"
        and not name.startswith("z_")
        and not site["infer"].get("_deterministic")
    }


def of_fit(fit):
    names = ("log_likelihood", "aic", "bic", "converged", "method", "standard_errors")
    return {name: getattr(fit, name) for name in names} | {"params": dict(fit.params), "history": fit.history[[0, -1]]}


def streamed(model, params, rows):
    """A stream is given whole rows, so it must know which columns were observed, and which gave the times."""
    stream = ph.Stream(model, params)
    stream.update(rows.assign(sequence="ann"))
    return {"log_likelihood": stream.log_likelihood, "steps": stream.steps}


def written(name, case, frame, folder):
    """Its answers, from the objects that were saved and not from the files."""
    model, data, new = case.model, data_of(case, frame[:LENGTH]), data_of(case, frame[LENGTH:])
    if name == "by_step":
        ph.save(model, folder / f"{name}.model.json")
        return {"fixed": verbs(model, new)}
    posterior = ph.sample_posterior(model, data, draws=3, warmup=40, chains=2, seed=0)
    posterior.to_netcdf(str(folder / f"{name}.nc"))
    answers = {"posterior": verbs(model, new, posterior)}
    if not isinstance(model, HMM):
        return answers
    fit = ph.fit(model, data, method=case.method, restarts=4, seed=0)
    answers |= {"fit": of_fit(fit), "fixed": verbs(model, new, fit)}
    for kind, thing in {"model": model, "fit": fit, "fixed": fit.model}.items():
        ph.save(thing, folder / f"{name}.{kind}.json")
    if name in ("timing", "normal", "lags", "independent"):
        answers["stream"] = [streamed(model, params, frame[LENGTH:]) for params in (fit, posterior)]
    pyro.set_rng_seed(0)
    few = data_of(case, frame[LENGTH : LENGTH + 4])
    return answers | {"priors": [priors(fit.resolved, few, values) for values in (fit.params, {})]}


def write(folder):
    folder.mkdir()
    simulated().to_csv(folder / "data.csv", index=False)
    frame, lines = pd.read_csv(folder / "data.csv"), []
    with TemporaryDirectory() as files, tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
        for name, case in cases().items():
            answers = json.dumps(written(name, case, frame, Path(files)), default=lambda array: array.tolist())
            lines.append(f'"{name}": {answers}')
        for path in sorted(Path(files).iterdir(), key=lambda path: path.suffixes):
            archive.add(path, path.name)
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ph.ConvergenceWarning)
    write(STORED / ph.__version__)
