"""Saved files, and ways to damage them."""

import copy
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch

import ppl_hmm as ph
from tests.support.common import WEATHER

STORED = Path(__file__).with_name("stored")
FRAME = pd.DataFrame({"y": np.sin(np.arange(40.0)) * 3, "x": np.arange(40.0) % 7, "site": list("ab") * 20})
ODD = [
    *(None, True, 0, -1, 3, 9999, 10**9, 10**400, 0.5, -1e308, float("nan"), "", "inf", "x", "Normal", "a" * 1000),
    *([], [[]], [None], [0.5, 0.5], [10**4] * 2, [10**4] * 3, [[1.0]] * 50, ["a", "a"], {}, {"tuple": []}),
    {"number": 1e300},
    {"tensor": [1.0] * 50, "dtype": "bool"},
    json.loads("[" * 200 + "]" * 200),
]


@cache
def samples():
    """Pairs of a file's JSON, less its checksum, and data that its model takes."""
    mixed = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([1.0, 9.0]), 1.0))
    moved = dist.TransformedDistribution(dist.Beta(2.0, 3.0), [dist.transforms.AffineTransform(0.0, 5.0)])
    plane, covariates = FRAME[["y", "x"]], ph.Sequences(FRAME, columns="y")
    pairs = [
        (WEATHER, ["walk", "shop"]),
        (ph.load(STORED / "fit_v1.json"), covariates),
        (
            ph.load(STORED / "structured_v1.json"),
            ph.Sequences(FRAME.assign(step=FRAME["x"], kind=FRAME["site"]), columns=["step", "kind"]),
        ),
        (ph.HMM(["a", "b"], {"b": 0.4, "a": 0.6}, emission=ph.Poisson(mixed), durations=ph.Poisson(moved)), [1, 4]),
        (ph.HMM(2, emission=ph.MultivariateNormal()).resolve(plane), plane),
        (ph.HMM(2, emission=ph.Emission(dist.Multinomial)).resolve(np.eye(3)), np.eye(3)),
        (ph.HMM(2, emission=ph.Normal(ph.Formula("bs(x, df=4) + (1 | site)"))).resolve(covariates), covariates),
    ]
    with TemporaryDirectory() as folder:
        found = []
        for model, data in pairs:
            ph.save(model, path := Path(folder, "model.json"))
            stored = json.loads(path.read_text())
            del stored["sha256"]
            found.append((stored, data))
    return found


def places_in(stored):
    """Each container with each of its keys, but for the later entries of a list."""
    for key in stored if isinstance(stored, dict) else range(min(len(stored), 2)) if isinstance(stored, list) else ():
        yield stored, key
        yield from places_in(stored[key])


def damaged(stored, rng):
    """With one entry dropped, wrapped, repeated, or replaced by an odd value or by a part of any file."""
    stored = copy.deepcopy(stored)
    holder, key = rng.choice(list(places_in(stored)))
    other, name = rng.choice(list(places_in(rng.choice(samples())[0])))
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = rng.choice([[holder[key]], [holder[key]] * 3, other[name], other[name], *rng.sample(ODD, 6)])
    return stored
