"""What a family gets from its distribution alone: its parameters' supports, checks on the data, priors and starts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.chain.running import bounded_log_prob, support_of, unvalidated
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Values, row_sums
from ppl_hmm.model.default_priors import HalfStudentT, default_beta, default_dirichlet
from ppl_hmm.model.families.fisher_scoring import WeightedFit
from ppl_hmm.model.observations import EVERY, Sample, evenly_spaced
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.scales import is_ordinary
from ppl_hmm.model.values import Support

Maker = Callable[..., Distribution]

_ORDINARY = {"unit": 0.4, "simplex": 0.4}
_BLOCK = 2**15  # steps that are checked at a time


def support_named(constraint: Any) -> Support | None:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint.is_discrete:
        return "whole"
    named: dict[Any, Support] = {
        constraints.real: "real",
        constraints.simplex: "simplex",
        constraints.positive_definite: "covariance",
    }
    bounds = (getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None))
    if bounds == (0, None):
        return "positive" if isinstance(constraint, constraints.greater_than) else "nonnegative"
    return "unit" if bounds == (0, 1) else named.get(constraint)


def probed_support(distribution: Maker, names: list[str], name: str) -> Support:
    """The widest in which the distribution accepts this parameter, and tells its sign."""

    def held_at(value: float) -> list[Tensor] | None:
        values = {other: torch.tensor(value if other == name else 0.4, dtype=torch.float64) for other in names}
        try:
            made = distribution(**values)
        except ValueError:
            return None
        held = {key: getattr(made, key) for key in made.arg_constraints}
        return list(held.values()) if all(made.arg_constraints[k].check(v).all() for k, v in held.items()) else None

    if (above := held_at(2.0)) is None:
        return "unit"
    below = held_at(-2.0)
    return "positive" if below is None or all(map(torch.equal, above, below)) else "real"


def example_of(distribution: Maker, parameters: dict[str, Parameter], size: int | None) -> Distribution:
    """At values under which any legal observation has a finite density."""
    values = {}
    for name, parameter in parameters.items():
        shape = (size or 2,) * (len(parameter.dims) - 1)
        value = torch.full(shape, _ORDINARY.get(parameter.support, 1.3), dtype=torch.float64)
        if parameter.support == "whole":
            value = value.new_tensor(np.max(parameter.values))  # type: ignore[arg-type]
        values[name] = value * torch.eye(shape[0]) if parameter.support == "covariance" else value
    return distribution(**values)


def refuse_partly_missing(numbers: np.ndarray, steps: Steps, title: str) -> None:
    gaps = np.isnan(row_sums(numbers)).nonzero()[0]
    if len(partial := gaps[~np.isnan(numbers.reshape(len(numbers), -1)[gaps]).all(1)]):
        raise ValueError(
            f"data, {steps.where(int(partial[0]))}: only part of this step is missing, which {title} cannot score. "
            "Mark the whole step as missing."
        )


def refuse_degrees(angles: np.ndarray, steps: Steps) -> None:
    if len(wide := np.flatnonzero(np.abs(angles) > 6.3)):  # 2 pi, however it was rounded
        raise ValueError(
            f"data, {steps.where(int(wide[0]))}: expected an angle in radians, from -2 pi to 2 pi, got "
            f"{angles[wide[0]]}. Convert degrees with np.radians, and wrap whole turns with % (2 * np.pi)."
        )


def refuse_illegal(numbers: np.ndarray, is_legal: np.ndarray, steps: Steps, expected: str, remedy: str = "") -> None:
    if len(illegal := np.flatnonzero(~(is_legal | np.isnan(row_sums(numbers))))):
        value = numbers[illegal[0]]
        usual = "NaN marks a missing value" if value.any() else "For exact zeros use ZeroInflated(...)"
        raise ValueError(
            f"data, {steps.where(int(illegal[0]))}: expected a value inside the support of {expected}, got {value}. "
            f"{remedy or usual}."
        )


def are_legal(numbers: np.ndarray, example: Distribution) -> np.ndarray:
    """Which steps some values of the parameters could emit."""
    is_discrete = support_of(example).is_discrete
    if constraints.is_dependent(type(example).support) and not is_discrete:
        return np.ones(len(numbers), bool)
    rows, codes = distinct_rows([numbers], len(numbers)) if is_discrete else (EVERY, EVERY)
    blocks = np.array_split(numbers[rows], len(numbers[rows]) // _BLOCK + 1)
    return np.concatenate([_is_legal(example, torch.tensor(block), is_discrete) for block in blocks])[codes]


def _is_legal(example: Distribution, values: Tensor, is_discrete: bool) -> np.ndarray:
    is_legal = support_of(example).check(values) & ~values.isnan().reshape(len(values), -1)[:, 0]
    if is_discrete:
        is_legal &= (values == values.round()).reshape(len(values), -1).all(1)
    found = is_legal.numpy().copy()
    if found.any():  # a density may raise an error outside its support
        found[found] = np.isfinite(example.log_prob(values if found.all() else values[is_legal]).numpy(force=True))
    return found


class Pooled:
    """One distribution, fitted to all the ordinary steps. Default priors and starting values begin from it."""

    def __init__(self, distribution: Maker, parameters: dict[str, Parameter], size: int | None) -> None:
        self._distribution, self._parameters, self._size = distribution, parameters, size
        self._example = example_of(distribution, parameters, size)
        self._is_in_logs = "loc" in parameters and self._example.support is constraints.positive

    def _fit_to(self, numbers: np.ndarray) -> tuple[WeightedFit, Tensor]:
        def density(values: dict[str, Tensor], seen: Tensor) -> Tensor:
            with unvalidated():  # the support may move with the parameters
                return bounded_log_prob(self._distribution(**values), seen)

        fit, weights = WeightedFit(density, self._parameters, self._size, numbers), is_ordinary(numbers)[None]
        return fit, fit.climb(fit.first_guess(self._is_in_logs, weights[0]), weights / weights.sum(), 40)

    def default_priors(self, sample: Sample) -> dict[str, Distribution]:
        priors = {name: default_beta() for name, p in self._parameters.items() if p.support == "unit"}
        priors |= {
            name: default_dirichlet(self._size or 1) for name, p in self._parameters.items() if p.support == "simplex"
        }
        if all(name in priors or parameter.is_fixed for name, parameter in self._parameters.items()):
            return priors  # probabilities have no scale to find
        fit, point = self._fit_to(evenly_spaced(sample.numbers[sample.is_seen], 1024))
        for (name, centre), width in zip(fit.values(point[0]).items(), fit.widths(point).values()):
            match self._parameters[name].support:
                case "real":
                    reach = np.ptp(np.log(sample.extremes) if self._is_in_logs else sample.extremes)
                    priors[name] = dist.Normal(centre, (5 * width).clamp(min=reach * (name in ("loc", "mean"))))
                case "positive" if isinstance(self._example, torch.distributions.VonMises):
                    # It has no units, and the likelihood stays flat towards zero, where a vaguer prior would pile up.
                    priors[name] = dist.LogNormal(centre.clamp(min=1).log(), centre.new_tensor(1.25))
                case "positive" if name == "df":  # the states together have lighter tails than any one of them
                    priors[name] = HalfStudentT(1.5, centre.new_tensor(4.0))
                case "positive" | "nonnegative":
                    priors[name] = HalfStudentT(4.0 if name in ("scale", "sd") else 1.5, centre)
                case "angle":
                    priors[name] = dist.VonMises(centre, centre.new_tensor(0.01))
        return priors

    def guess(self, numbers: np.ndarray, weights: np.ndarray) -> Values:
        fit, point = self._fit_to(numbers)
        floor = is_ordinary(numbers) / len(numbers)  # so that none collapses onto one value
        flat = 0.98 * weights.reshape(-1, len(numbers)) + 0.02 * floor
        values = fit.values(fit.climb(point.expand(len(flat), -1), flat, 12))
        return {name: value.numpy().reshape(*weights.shape[:2], *value.shape[1:]) for name, value in values.items()}
