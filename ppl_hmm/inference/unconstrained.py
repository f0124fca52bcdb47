"""A Fit's errors are taken to be Gaussian on an unconstrained scale, so its intervals and draws respect each support.

The scales treat the states alike, which the optimiser's coordinates do not, and they need no data.
"""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, gammaincinv, ndtr, ndtri

from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.random_effects import effect_sites
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Parameter, Params

type Bounds = tuple[Any, Any]  # the least and the most that each entry can be

UNBOUNDED = -np.inf, np.inf
_BOUNDS = {"positive": (0.0, np.inf), "nonnegative": (0.0, np.inf), "unit": (0.0, 1.0), "simplex": (0.0, 1.0)}
_FARTHEST = 100.0  # in logs. What the data hardly settle must still be drawn as a number


def check_prob(prob: Any) -> None:
    if not isinstance(prob, float | np.floating) or not 0 < prob < 1:
        raise ValueError(f"prob: expected a probability between 0 and 1, such as 0.9, got {prob!r}.")


def bounds_of(problem: Problem, params: Params) -> dict[str, Bounds]:
    if isinstance(model := problem.resolved, HMM):
        derived = {name: _BOUNDS["simplex" if name == "pi" else "positive"] for name in params}
        return derived | {name: site_bounds(site, np.shape(params[name])) for name, site in model.parameters.items()}
    found: dict[str, Bounds] = {}
    for name, unknown in problem.density.unknowns.items():
        if unknown.kind == "simplex":
            found[name] = _BOUNDS["simplex"]
        elif unknown.kind != "real" and unknown.shape != unknown.free_shape:
            found[name] = _matrix_bounds(unknown.shape)
        elif unknown.kind != "real":
            transform = problem.density.survey.free_values[name][1]
            least, most = (transform(torch.tensor(end, dtype=torch.float64)).numpy(force=True) for end in UNBOUNDED)
            found[name] = least, most
    return found


def site_bounds(site: Parameter, shape: tuple[int, ...]) -> Bounds:
    if site.support == "simplex" and site.values is not None:
        return 0.0, 1 - np.nansum(site.values, -1, keepdims=True)
    if site.support == "rates":  # the diagonal is minus the sum of the others
        return np.where(np.eye(shape[-1]), -np.inf, 0.0), np.where(np.eye(shape[-1]), 0.0, np.inf)
    return _matrix_bounds(shape) if site.support == "covariance" else _BOUNDS.get(site.support, UNBOUNDED)


def _matrix_bounds(shape: tuple[int, ...]) -> Bounds:
    return np.where(np.eye(shape[-1]), 0.0, -np.inf), np.inf


@np.errstate(all="ignore")
def stepped(value: np.ndarray, step: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Moved on the scale of logs or logits, as far as would be `step` to first order. Past a bound, it only adds."""
    least, most = bounds
    above, below = value - least, most - value
    if not (is_bounded := (above > 0) & (below > 0) & np.isfinite(np.minimum(above, below))).any():
        return value + step
    logs = (step / above + step / below).clip(-_FARTHEST, _FARTHEST)
    one_sided = np.where(above < np.inf, least + above * np.exp(logs), most - below * np.exp(-logs))
    between = least + (most - least) * expit(np.log(above / below) + logs)
    return np.where(is_bounded, np.where(above + below < np.inf, between, one_sided), value + step)


def interval(value: np.ndarray, error: np.ndarray, bounds: Bounds, prob: float) -> tuple[np.ndarray, np.ndarray]:
    reach = ndtri((1 + prob) / 2) * error
    return stepped(value, -reach, bounds), stepped(value, reach, bounds)


def moved_by(steps: Values, model: HMM, params: Params) -> Values:
    """Draws of its unknown sites, from Gaussian `steps` (draws, ...) of their entries."""
    sites = {name: site for name, site in model.parameters.items() if not site.is_fixed}
    found = {name: _moved(site, np.asarray(params[name]), steps[name]) for name, site in sites.items()}
    # What the data settle is an effect, scale * z. Were z Gaussian, an uncertain scale would bend it out of true.
    for name, (_, _, scale) in effect_sites(model).items():
        if scale in sites:
            along = (slice(None), *[slice(None) if dim in sites[scale].dims else None for dim in sites[name].dims])
            effects = (params[scale] + steps[scale])[along] * params[name] + params[scale][None][along] * steps[name]
            found[name] = effects / found[scale][along]
    return found


def _moved(site: Parameter, value: np.ndarray, steps: np.ndarray) -> np.ndarray:
    if site.support in ("simplex", "rates"):
        return site.keep_fixed(_amounts(value, steps))
    if site.support != "covariance":
        return stepped(value, steps, _BOUNDS.get(site.support, UNBOUNDED))
    inverse, eye = np.linalg.inv(root := np.linalg.cholesky(value)), np.eye(value.shape[-1])
    whitened = inverse @ steps @ inverse.mT
    root = root @ (np.tril(whitened, -1) + eye * np.exp(eye * whitened / 2))
    return root @ root.mT


def _amounts(value: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Rates, or probabilities before they are normalised. One that rests on less than a count is far from Gaussian in
    logs, where its long tail would crowd out the others. It gets the Gamma of its mean and variance."""
    drawn, errors = stepped(value, steps, _BOUNDS["positive"]).clip(0), np.sqrt(np.square(steps).mean(0))
    is_rare = (errors > value) & (value > 0)
    counts = np.square(value[is_rare] / errors[is_rare])
    ratios = gammaincinv(counts, ndtr(steps[:, is_rare] / errors[is_rare])) / counts
    drawn[:, is_rare] = value[is_rare] * ratios.clip(np.exp(-_FARTHEST))
    return drawn
