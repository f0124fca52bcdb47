"""Proving that a program is a plain HMM with conjugate priors, so that EM and Gibbs can take it.

The program is traced. Two traced tensors with the same cells are the same function of the unknowns, and one with no
variable cell is a constant. A Python branch on an unknown stops the trace, so the proof holds at every point.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_hmm.chain.declaration import Declaration, as_numpy, normalised
from ppl_hmm.chain.observed import Observed
from ppl_hmm.chain.running import Message, base_of
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.sequences import Sequences
from ppl_hmm.engine.programs.declared import is_normal_mixture
from ppl_hmm.inference.coordinates import Unknown, coordinates_for
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.problem import NoClosedForm
from ppl_hmm.inference.walk import Walk
from ppl_hmm.model.families.bernoulli import Bernoulli
from ppl_hmm.model.families.binomial import Binomial
from ppl_hmm.model.families.categorical import Categorical
from ppl_hmm.model.families.each_column import EachColumn, of_one_column
from ppl_hmm.model.families.exponential import Exponential
from ppl_hmm.model.families.mixture import Mixture
from ppl_hmm.model.families.multivariate_normal import MultivariateNormal
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.families.poisson import Poisson
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.priors import InverseWishart, RootInverseGamma, is_exactly
from ppl_hmm.tape import CannotCompile, Tracer

# Each family, and the attribute of its distribution that holds each of its parameters.
_FAMILIES: dict[str, tuple[Any, dict[str, str]]] = {
    "Categorical": (Categorical, {"B": "probs"}),
    "Bernoulli": (Bernoulli, {"probs": "probs"}),
    "Binomial": (Binomial, {"total_count": "total_count", "probs": "probs"}),
    "Exponential": (Exponential, {"rate": "rate"}),
    "Poisson": (Poisson, {"rate": "rate"}),
    "Normal": (Normal, {"loc": "loc", "scale": "scale"}),
    "MultivariateNormal": (MultivariateNormal, {"loc": "loc", "covariance": "covariance_matrix"}),
    "MixtureSameFamily": (
        Normal,
        {
            "mixture_weights": "mixture_distribution.probs",
            "loc": "component_distribution.loc",
            "scale": "component_distribution.scale",
        },
    ),
}


def _through_logits(probs: Tensor) -> Tensor:
    return dist.Categorical(logits=probs.log(), validate_args=False).probs


_PROBS = ("pi", "A", "B", "mixture_weights")
# The other forms in which a site may reach a parameter, and what the site is then.
_FORMS: dict[str, dict[Callable[[Tensor], Tensor], str]] = {
    "scale": {torch.sqrt: "variance"},
    **{name: dict.fromkeys((normalised, _through_logits), name) for name in ("B", "mixture_weights")},
}
_PRIORS = ("Dirichlet", "Beta", "Gamma", "Exponential", "Normal", "MultivariateNormal", "InverseGamma")


class Recognised(NamedTuple):
    model: HMM
    data: Sequences
    sites: dict[str, str]  # the program's name for each of the HMM's unknowns


class _AtValues(Walk):
    """A run that reads the unknowns' own values from `x`. Their transforms would be most of the trace."""

    def __init__(self, unknowns: dict[str, Unknown], x: Tensor) -> None:
        ends = accumulate(math.prod(unknown.shape) for unknown in unknowns.values())
        placed = {
            name: replace(unknown, free_shape=unknown.shape, place=slice(end - math.prod(unknown.shape), end))
            for (name, unknown), end in zip(unknowns.items(), ends)
        }
        super().__init__(placed, x, {})

    def _value(self, site: Message, shape: tuple[int, ...], support: Any) -> Tensor:
        return self.free(site, tuple(shape), *coordinates_for(site["name"], support))


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise NoClosedForm(f"model: EM and Gibbs need {what}.")


def recognise(density: Density) -> Recognised:
    """Raises `NoClosedForm`, with the reason."""
    survey = density.survey
    _require(len(survey.chains) == 1, "a program with one chain")
    _require(not survey.observed, f"a program that observes nothing but its chain, not {list(survey.observed)}")
    _require(not survey.held and survey.priors.keys() == survey.unknowns.keys(), "a program without pyro.param")
    ((name, chain),) = survey.chains.items()
    kind = next((kind for kind in _FAMILIES if is_exactly(of_one_column(chain.emission), kind)), "")
    is_known = is_normal_mixture(chain.emission) if kind == "MixtureSameFamily" else kind
    _require(is_known, f"an emission among {list(_FAMILIES)[:-1]}")
    is_steady = (chain.pi.dim(), chain.A.dim(), len(chain.emission.batch_shape)) == (1, 2, 1)
    _require(is_steady, "the same pi, A and emission at every step of every sequence")
    for site in survey.priors.values():
        prior = base_of(site["fn"])
        is_known = type(prior) in (InverseWishart, RootInverseGamma) or any(is_exactly(prior, n) for n in _PRIORS)
        _require(is_known, f"a conjugate prior for {site['name']!r}, not {type(prior).__name__}")

    values = np.concatenate([np.zeros(0), *(as_numpy(site["value"]).ravel() for site in survey.priors.values())])

    def run(x: Tensor) -> Any:
        walk = _AtValues(survey.unknowns, x)
        return walk.then(
            density.program, density.data, partial(_read, name, kind), seed=0, gradients=True, validate=False
        )

    try:
        with torch.inference_mode(False), serial_torch():
            # A MultivariateNormal's own factorisation is no part of the proof, and would be half of the trace.
            tracer = Tracer(torch.tensor(values, requires_grad=True), opaque=["linalg_cholesky_ex"])
            walk, received, constants = tracer.run(run)
    except CannotCompile as refusal:
        raise NoClosedForm(f"model: EM and Gibbs need a program that can be traced, but {refusal}") from None
    _require(not tracer.depends_on_input(constants), "priors and observations that depend on no other site")
    weights = [walk.scales[name], *[site["scale"] for site in walk.priors.values()]]
    is_plain = all(
        site["mask"] is None or site["mask"] is True for site in walk.priors.values()
    ) and not tracer.depends_on_input(weights)
    _require(is_plain and all((torch.as_tensor(weight) == 1).all() for weight in weights), "no scale and no mask")

    given, sites = {}, {}
    # A loop that starts from `x = 0` has a row of A for pi: a chain in that state, one unseen step earlier.
    is_row = (tracer.cells(received["A"]) == tracer.cells(received["pi"])).all(1)
    if starts_early := bool(tracer.depends_on_input(received["pi"]) and is_row.any()):
        received["pi"] = torch.eye(chain.states)[is_row.argmax()]
    for parameter, tensor in received.items():
        if not tracer.depends_on_input(tensor):
            given[parameter] = normalised(as_numpy(tensor)) if parameter in _PROBS else as_numpy(tensor)
            continue
        role, sites[role] = _source_of(parameter, tensor, walk, tracer)
        given[role] = base_of(survey.priors[sites[role]]["fn"])
    _require(sorted(sites.values()) == sorted(survey.priors), "each sampled site to be one parameter of the chain")
    return Recognised(_model(chain, _FAMILIES[kind][0], given), _data(chain.observed, starts_early), sites)


def _read(name: str, kind: str, walk: Walk) -> tuple[Walk, dict[str, Tensor], list[Any]]:
    """What the chain received, and what must be constant."""
    chain, priors = walk.chains[name], [base_of(site["fn"]) for site in walk.priors.values()]
    emission = of_one_column(chain.emission)
    received = {parameter: attrgetter(held)(emission) for parameter, held in _FAMILIES[kind][1].items()}
    constants = [getattr(prior, argument) for prior in priors for argument in prior.arg_constraints]
    return walk, {"pi": chain.pi, "A": chain.A, **received}, [*constants, chain.observed.values]


def _source_of(parameter: str, tensor: Tensor, walk: Walk, tracer: Tracer) -> tuple[str, str]:
    """The HMM's name for the unknown that this parameter is, and its site."""
    cells, forms = tracer.cells(tensor), _FORMS.get(parameter, {})
    sites = [
        (name, site["value"])
        for name, site in walk.priors.items()
        if site["value"].shape == tensor.shape and is_exactly(base_of(site["fn"]), "Dirichlet") == (parameter in _PROBS)
    ]
    for name, value in sites:
        if np.array_equal(tracer.cells(value), cells):
            return parameter, name
    for (form, role), (name, value) in product(forms.items(), sites[::-1]):
        with torch.inference_mode(False):
            formed = tracer.run(lambda _: form(value))  # noqa: B023
        if np.array_equal(tracer.cells(formed), cells):
            return role, name
    raise NoClosedForm(
        f"model: EM and Gibbs need the chain's {parameter} to be a constant, or a sampled site as it is."
    )


def _model(chain: Declaration, family: Any, given: dict[str, Any]) -> HMM:
    pi, A, weights = (given.pop(name, None) for name in ("pi", "A", "mixture_weights"))
    if family is Categorical:
        given["symbols"] = range(of_one_column(chain.emission).param_shape[-1])
    if of_one_column(chain.emission) is not chain.emission:
        return HMM(chain.states, pi, A, EachColumn(family(**given)))
    if weights is None:
        return HMM(chain.states, pi, A, family(**given))
    is_conjugate = is_exactly(given.get("variance"), "InverseGamma") or type(given.get("scale")) is RootInverseGamma
    _require(is_conjugate and is_exactly(given["loc"], "Normal"), "conjugate priors for a mixture's means and spreads")
    return HMM(
        chain.states, pi, A, Mixture(family(**given), chain.emission.mixture_distribution.param_shape[-1], weights)
    )


def _data(observed: Observed, starts_early: bool) -> Sequences:
    assert observed.values is not None
    values, steps = observed.values.numpy(force=True), observed.steps
    labels = None if observed.labels is None else np.where(observed.labels < 0, np.nan, observed.labels)
    if starts_early:
        values = np.insert(values.astype(float), steps.offsets[:-1], np.nan, 0)
        labels = None if labels is None else np.insert(labels, steps.offsets[:-1], np.nan)
    return Sequences(values, lengths=steps.lengths + starts_early, labels=labels, weights=steps.weights)
