"""One run of a program with its unknowns read from unconstrained coordinates, and the terms of its density."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, Transform

from ppl_hmm import _compat
from ppl_hmm.chain.capture import Run, value_for
from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.fixing import is_parameter_of_module
from ppl_hmm.chain.running import Message, base_of, bounded_log_prob, exact_log_prob
from ppl_hmm.chain.transforms import Sticks
from ppl_hmm.inference.coordinates import Kind, Unknown, coordinates_for
from ppl_hmm.model.priors import Use, is_exactly


class Walk(Run):
    def __init__(self, unknowns: dict[str, Unknown], x: Tensor, held: Mapping[str, Any]) -> None:
        super().__init__(held)
        self.unknowns, self._x = unknowns, x
        self.priors: dict[str, Message] = {}
        self.observed: dict[str, Message] = {}  # outside the chains, factors included
        self.free_values: dict[str, tuple[Tensor, Transform]] = {}

    def free(self, site: Message, shape: tuple[int, ...], transform: Transform, kind: Kind) -> Tensor:
        if (unknown := self.unknowns.get(site["name"])) is None or unknown.shape != shape:
            raise _unsteady(site["name"])
        return self._x[unknown.place].reshape(unknown.free_shape)

    def _value(self, site: Message, shape: tuple[int, ...], support: Any) -> Tensor:
        transform, kind = coordinates_for(site["name"], support)
        if _is_unconstrained(support):
            transform = (site["infer"] or {}).get("transform", transform)
        self.free_values[site["name"]] = self.free(site, tuple(shape), transform, kind), transform
        return transform(self.free_values[site["name"]][0])

    def unknown(self, site: Message) -> None:
        site["value"], self.priors[site["name"]] = self._value(site, site["fn"].shape(), site["fn"].support), site

    def observe(self, site: Message) -> None:
        self.observed[site["name"]] = site

    def _pyro_param(self, site: Message) -> None:
        name = site["name"]
        if name in self._given or site["value"] is not None:
            super()._pyro_param(site)
        elif name in self.values:
            self.set_param(site, self.values[name])
        else:
            declared = self.declared(site)
            self.set_param(site, self._value(site, declared[0].shape, declared[1]))

    def declared(self, site: Message) -> tuple[Tensor, Any]:
        """A `pyro.param`'s present value and its constraint."""
        name, store = site["name"], pyro.get_param_store()
        if is_parameter_of_module(site):
            return site["args"][1], torch.distributions.constraints.real
        if name not in self.unknowns or name in store:
            return site["fn"](*site["args"], **site["kwargs"]), _compat.stored_constraint(name)
        return torch.empty(self.unknowns[name].shape), site["kwargs"]["constraint"]

    def log_evidence(self) -> Any:
        """Of what is observed outside the chains."""
        return _log_density(site for site in self.observed.values() if not site["is_given"])

    def log_prior(self, use: Use) -> Any:
        if absent := self.unknowns.keys() - self.free_values.keys():
            raise _unsteady(min(absent))
        priors = () if use == "mle" else self.priors.values()
        # A site that is given may have unknowns in its prior.
        given = [
            site for site in self.observed.values() if site["is_given"] and not (use == "mle" and site["is_prior"])
        ]
        return _log_density(given) + sum(self._log_prior_of(site, use) for site in priors)

    def _log_prior_of(self, site: Message, use: Use) -> Tensor:
        (free, transform), prior, value = self.free_values[site["name"]], base_of(site["fn"]), site["value"]
        if use == "map" and "used" in site["infer"]:  # an HMM's parameter, whose fixed entries have no prior
            site = site | {"fn": prior, "mask": site["infer"]["used"].reshape(*prior.batch_shape, -1).any(-1)}
        sticks = free
        if is_exactly(prior, "Beta"):
            prior, sticks = _compat.dirichlet_within(prior), free[..., None]
        if is_exactly(prior, "Dirichlet"):
            logs, alpha = Sticks.logs(sticks), prior.concentration
            density = ((alpha - 1) * logs).sum(-1) + alpha.sum(-1).lgamma() - alpha.lgamma().sum(-1)
            density = density.reshape(*site["fn"].batch_shape, -1).sum(-1)
        else:
            density = exact_log_prob(_validated_by_default(site["fn"]), value)
        if use == "draw":
            return _total(density, site) + transform.log_abs_det_jacobian(free, value).sum()
        if hasattr(prior, "log_mode_factor"):  # it says in which coordinates its mode is taken
            return _total(density, site) + (prior.log_mode_factor(value) * site["infer"].get("used", True)).sum()
        if (least := _least_concentration(prior)) is None:
            return _total(density, site)
        # Below one the density has no mode, so that row's is taken in the unconstrained coordinates.
        has_no_mode = (least < 1) & site["infer"].get("used", True)
        return _total(density, site) + torch.where(has_no_mode, transform.log_abs_det_jacobian(free, value), 0.0).sum()


def _validated_by_default(prior: Distribution) -> Distribution:
    """A copy that validates only by default. `expand` makes that permanent, and a check cannot be compiled."""
    twin = copy.copy(prior)
    if _compat.own_validation(twin):
        _compat.set_validation(twin, None)
    parts = {name: _validated_by_default(part) for name, part in vars(prior).items() if isinstance(part, Distribution)}
    vars(twin).update(parts)
    return twin


def _least_concentration(prior: Distribution) -> Tensor | None:
    if is_exactly(prior, "Dirichlet"):
        return prior.concentration.amin(-1)
    return prior.concentration if is_exactly(prior, "Gamma") or is_exactly(prior, "Chi2") else None


def _log_density(sites: Iterable[Message]) -> Any:
    return sum(_total(bounded_log_prob(site["fn"], site["value"]), site) for site in sites)


def _total(density: Tensor, site: Message) -> Tensor:
    return scale_and_mask(density, site["scale"], site["mask"]).sum()


def _is_unconstrained(support: Any) -> bool:
    return (
        getattr(support, "base_constraint", None) is not None and _is_unconstrained(support.base_constraint)
    ) or support is torch.distributions.constraints.real


def _unsteady(name: str) -> ValueError:
    return ValueError(
        f"model: the site {name!r} comes, goes or changes shape from one run to the next. Declare the same unknowns "
        "in every run, and choose among them with torch.where."
    )


class Survey(Walk):
    """A run that finds the unknowns, and the coordinates of `values` or else of a typical point of each prior.

    The `pyro.param`s in `held` are no unknowns. With `holds_params` nor is any other, and each joins `held`.
    """

    def __init__(self, values: Mapping[str, Any], held: Mapping[str, Any], *, holds_params: bool) -> None:
        super().__init__({}, torch.zeros(0), held)
        self._starts, self._holds_params = values, holds_params
        self.held = dict(held)
        self.of_modules: set[str] = set()  # the names of the parameters that `pyro.module` declared
        self.centre, self.spread = np.zeros(0), np.zeros(0)
        self.module_size = 0

    def _pyro_param(self, site: Message) -> None:
        if is_parameter_of_module(site):
            self.of_modules.add(site["name"])
        if self._holds_params and site["value"] is None and site["name"] not in self.held:
            self._given = self.held = self.held | {site["name"]: self.declared(site)[0].detach()}
        super()._pyro_param(site)

    def free(self, site: Message, shape: tuple[int, ...], transform: Transform, kind: Kind) -> Tensor:
        name, free_shape = site["name"], tuple(transform.inverse_shape(shape))
        if site["type"] == "param":
            centre = transform.inv(self.declared(site)[0].detach().double())
            spread = torch.full(free_shape, 0.1 if is_parameter_of_module(site) else 0.5)
            self.module_size += centre.numel() * is_parameter_of_module(site)
        else:
            centre, spread = _typical(site["fn"], transform, free_shape, kind)
        if name in self._starts:
            given = transform.inv(value := value_for(name, self._starts[name], shape))
            is_left_out = value.isnan() if value.shape == given.shape else torch.tensor(False)
            spread = torch.where(is_left_out, spread, torch.where(given.isnan(), torch.nan, 0.0))
            centre = torch.where(given.isnan(), centre, given)
        centre, first = centre.nan_to_num(0.0, 30.0, -30.0), len(self.centre)
        self.unknowns[name] = Unknown(shape, free_shape, slice(first, first + math.prod(free_shape)), kind)
        self.centre, self.spread = np.append(self.centre, as_numpy(centre)), np.append(self.spread, as_numpy(spread))
        return centre


def _typical(prior: Distribution, transform: Transform, shape: tuple[int, ...], kind: Kind) -> tuple[Tensor, Tensor]:
    """Zero and one, unless the prior clearly lies elsewhere or is narrower."""
    try:
        draws = transform.inv(prior.sample((15,)))
    except (NotImplementedError, torch.linalg.LinAlgError):  # an improper prior, or a very vague one
        return torch.zeros(shape), torch.ones(shape)
    middle, width = draws.median(0).values, draws.std(0)
    is_telling = (middle.abs() > 2 * width) & ((width < 10) | (kind == "real"))
    return torch.where(is_telling, middle, 0.0), width.nan_to_num(1.0).clamp(max=1.0)
