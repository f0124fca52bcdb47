"""Families as a user would write them."""

import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyro.distributions as dist

import ppl_hmm as ph


def from_the_manual(name):
    page = (Path(__file__).parents[2] / "docs/families.md").read_text("utf-8")
    namespace = {"__name__": __name__, "np": np, "dist": dist, "ph": ph}
    exec(re.search(rf"^class {name}\(.*\n(?:    .*\n|\n)+", page, re.MULTILINE)[0], namespace)
    return namespace[name]


Geometric = from_the_manual("Geometric")


class LogNormal(ph.Family):
    """Two parameters, whose conditionals depend on each other."""

    priors: ClassVar = {"loc": dist.Normal(0.0, 10.0), "variance": dist.InverseGamma(1.0, 0.1)}

    def distribution(self, loc, variance):
        return dist.LogNormal(loc, variance.sqrt())

    def statistics(self, y, weights):
        return weights.sum(0), np.log(y) @ weights, np.log(y) ** 2 @ weights

    def conditional(self, name, prior, statistics, values):
        steps, total, squares = statistics
        if name == "loc":
            precision = prior.scale**-2 + steps / values["variance"]
            return dist.Normal((prior.loc / prior.scale**2 + total / values["variance"]) / precision, precision**-0.5)
        scatter = squares - 2 * values["loc"] * total + steps * values["loc"] ** 2
        return dist.InverseGamma(prior.concentration + steps / 2, prior.rate + scatter / 2)


class Pareto(ph.Family):
    """Its distribution's support is not known from the class."""

    priors: ClassVar = {"alpha": dist.Gamma(0.5, 0.1)}

    def distribution(self, alpha):
        return dist.Pareto(1.0, alpha)

    def statistics(self, y, weights):
        return weights.sum(0), np.log(y) @ weights

    def conditional(self, name, prior, statistics, values):
        return dist.Gamma(prior.concentration + statistics[0], prior.rate + statistics[1])
