"""Rough weighted fits of any distribution, by Fisher scoring. They give starting values and centre default priors."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from ppl_hmm.model.arrays import Arrays
from ppl_hmm.model.parameters import Parameter

# Each support's link: the map from the real numbers onto it.
LINKS = {
    "real": biject_to(constraints.real),
    "angle": biject_to(constraints.real),
    "positive": biject_to(constraints.positive),
    "nonnegative": biject_to(constraints.positive),
    "unit": biject_to(constraints.unit_interval),
    "simplex": biject_to(constraints.simplex),
}
_RESAMPLED = 96  # steps that stand for each of many fits' own
_LEAST_GAIN = 3e-4  # a step. It stops a parameter whose best value is infinite, such as the df of Normal data


class WeightedFit:
    """Points (fits, coordinates) are unconstrained. Fixed and unusual parameters are held at a typical value."""

    def __init__(
        self, density: Callable[[Arrays, Tensor], Tensor], parameters: dict[str, Parameter], size: Any, sample: Any
    ) -> None:
        self._density, self._sample = density, torch.tensor(sample)
        self._supports, self._held, self._sizes = {}, {}, {}
        for name, parameter in parameters.items():
            shape = (size,) * (len(parameter.dims) - 1)
            if parameter.is_fixed:
                rows = np.broadcast_to(parameter.values, np.broadcast_shapes(np.shape(parameter.values), shape))  # type: ignore[arg-type]
                rows = rows.reshape(-1, *shape)
                self._held[name] = torch.tensor(rows.max(0) if parameter.support == "whole" else rows.mean(0))
            elif parameter.support in LINKS:
                self._supports[name], self._sizes[name] = (
                    parameter.support,
                    LINKS[parameter.support].inverse_shape(shape),
                )
            else:
                self._held[name] = torch.eye(size, dtype=torch.float64)
        self._is_real = torch.tensor(self._by_coordinate(lambda support: support == "real"), dtype=torch.bool)

    def _by_coordinate(self, of: Callable[[str], Any]) -> list[Any]:
        return [of(self._supports[name]) for name, shape in self._sizes.items() for _ in range(math.prod(shape))]

    def _split(self, points: Tensor) -> Arrays:
        parts = points.split([math.prod(shape) for shape in self._sizes.values()], -1) if self._sizes else ()
        return {
            name: part.reshape((*part.shape[:-1], *shape)) for (name, shape), part in zip(self._sizes.items(), parts)
        }

    def values(self, points: Tensor) -> Arrays:
        return {name: LINKS[self._supports[name]](part) for name, part in self._split(points).items()}

    def _logs(self, points: Tensor, sample: Tensor) -> Tensor:
        return self._density(self.values(points) | self._held, sample).nan_to_num(-1e10, -1e10, -1e10)

    def first_guess(self, in_logs: bool, is_used: np.ndarray) -> Tensor:
        """A parameter takes the units of the data, their inverse, or none: by its name if torch's conventions tell,
        and otherwise whichever fits best. `in_logs` says that a location is that of the data's logs."""
        sample = (self._sample.log() if in_logs else self._sample)[is_used]
        middle, width = float(sample.median()), math.log(float(sample.std(correction=0)) or 1.0)
        turn = float(torch.atan2(sample.sin().mean(), sample.cos().mean()))
        by_support = {"real": (0.0, middle), "angle": (turn,), "unit": (0.0,), "simplex": (0.0,)}
        by_name = {"loc": (middle,), "scale": (width,), "df": (1.5,), "concentration": (0.0,), "rate": (width, -width)}
        by_name |= {"mean": (math.log(abs(middle) or 1.0), middle), "sd": (width,)}
        options = [
            by_name[name]
            if name in by_name and support not in ("angle", "unit")
            else by_support.get(support, (0.0, width, -width))
            for name, support in self._supports.items()
        ]
        counts = [math.prod(shape) for shape in self._sizes.values()]
        points = torch.tensor(np.array([np.repeat(choice, counts) for choice in itertools.product(*options)], float))
        return points[
            self._logs(points[:, None], self._sample).expand(len(points), len(self._sample))[:, is_used].sum(1).argmax()
        ][None]

    def _measure(self, points: Tensor, weights: Tensor, sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean log density, its gradient, and the information of one step."""
        with torch.inference_mode(False), torch.enable_grad():
            each = points[:, None].repeat(1, weights.shape[1], 1).requires_grad_()
            logs = self._logs(each, sample).expand(weights.shape)
            slopes = torch.autograd.grad(logs.sum(), each)[0].nan_to_num(0.0, 0.0, 0.0)
        weighted = slopes * weights[..., None]
        return (logs.detach() * weights).sum(1), weighted.sum(1), weighted.mT @ slopes

    def climb(self, points: Tensor, weights: np.ndarray, updates: int) -> Tensor:
        if not self._sizes:
            return points
        shares, sample, sizes = torch.tensor(weights), self._sample, points.new_ones(len(points))
        if len(weights) > 1 and len(sample) > _RESAMPLED:
            marks = (np.arange(_RESAMPLED) + 0.5) / _RESAMPLED
            sample = sample[np.array([np.searchsorted(own / own[-1], marks) for own in weights.cumsum(1)])]
            shares = shares.new_full(sample.shape[:2], 1 / _RESAMPLED)
        height, slope, information = self._measure(points, shares, sample)
        for _ in range(updates):
            damped = information + (1e-3 * information.diagonal(0, 1, 2) + 1e-300).diag_embed()
            step = sizes[:, None] * torch.linalg.solve_ex(damped, slope)[0].nan_to_num(0.0, 0.0, 0.0)
            step = step / torch.where(self._is_real, 0.0, step.abs()).amax(1, keepdim=True).clamp(min=1)
            found = self._measure(points + step, shares, sample)
            is_better = found[0] > height + _LEAST_GAIN
            points = torch.where(is_better[:, None], points + step, points)
            for held, new in zip((height, slope, information), found):
                held[is_better] = new[is_better]
            sizes = torch.where(is_better, 2 * sizes, sizes / 4)
            if sizes.max() < 1e-3:
                break
        return points

    def widths(self, point: Tensor) -> Arrays:
        """How well one step would tell each coordinate."""
        if not self._sizes:
            return {}
        shares = point.new_full((1, len(self._sample)), 1 / len(self._sample))
        information = self._measure(point, shares, self._sample)[2][0].diagonal()
        return self._split(torch.where(information > 0, information.rsqrt(), 1.0))
