"""A chain that a program declared, as the kernels run it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.declaration import Declaration, as_numpy, normalised
from ppl_hmm.chain.running import given_as_probs, has_custom_log_prob, isolated
from ppl_hmm.chain.summed import chain_of
from ppl_hmm.chain.widening import COMMON
from ppl_hmm.data.scans import any_outside
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.conjugate import Symbols
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.kernels.learning import Evidence, chain_at
from ppl_hmm.kernels.moves import lanes_for
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.family import Observations
from ppl_hmm.model.normal import MultivariateNormal, Normal
from ppl_hmm.model.normal_scores import normal_scores
from ppl_hmm.model.poisson import Poisson
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.queries.bound import Bound


def bind_declared(run: Run, name: str, as_logs: bool) -> Bound:
    declaration = run.chains[name]
    observed, states = declaration.observed, declaration.states
    if observed.values is None:
        raise ValueError(f"hidden_chain {name!r} observes nothing. Pass it the data, as obs=data.")
    steps = replace(observed.steps, values=observed.values.numpy(force=True))
    steps._plans = observed.steps._plans
    if np.count_nonzero((scales := as_numpy(run.scales[name])) != 1):
        steps = replace(steps, weights=scales.reshape(-1) * (1 if steps.weights is None else steps.weights))
    if packed := _packed(declaration.emission, steps):
        evidence = Evidence(lanes_for(states), packed[1], NO_LABELS if observed.labels is None else observed.labels)
        pi, A = as_numpy(declaration.pi).reshape(-1, states), as_numpy(declaration.A).reshape(-1, states)
        chances = normalised(np.concatenate([pi[:1], A[:states]]))
        chain = chain_at(evidence, np.concatenate([chances[0, :, None], chances[1:], packed[0]], 1), as_logs)
        if len(pi) + len(A) > len(chances):
            chain = chain._replace(moves=declaration.moves(as_logs))
    else:
        chain = chain_of(declaration.moves(as_logs), *_scores(declaration, steps.values), observed)
    return Bound(chain, steps, Alphabet(range(states)), origin=declaration)


def is_normal_mixture(emission: Distribution) -> bool:
    """Of two or more components, with weights of its own in each state."""
    if not is_exactly(emission, "MixtureSameFamily"):
        return False
    weights, parts = emission.mixture_distribution, emission.component_distribution
    is_plain = is_exactly(weights, "Categorical") and is_exactly(parts, "Normal")
    return is_plain and weights.param_shape == parts.batch_shape and parts.batch_shape[-1] > 1


def _scores(declaration: Declaration, values: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
    emission = declaration.emission
    if len(emission.batch_shape) == 1 and is_normal_mixture(emission) and given_as_probs(emission.mixture_distribution):
        parts = emission.component_distribution
        weights, loc, scale = map(as_numpy, (emission.mixture_distribution.probs, parts.loc, parts.scale))
        is_valid = weights.min() >= 0 and scale.min() > 1e-150 and (np.abs(loc) + scale).max() < 1e150
        if is_valid and values.dtype == float and not any_outside(values, -1e150, 1e150):
            given = {"mixture_weights": weights[None, None], "loc": loc[None, None], "scale": scale[None, None]}
            return torch.from_numpy(normal_scores(given, values)[0]), None
    # Isolation costs a little at each of a formula's many operations, and a common family in float64 needs none.
    dtypes = {part.dtype for part in vars(emission).values() if isinstance(part, Tensor)}
    is_plain = type(emission) in COMMON and dtypes == {torch.float64} and not has_custom_log_prob(emission)
    with nullcontext() if is_plain else isolated(), torch.no_grad():
        return declaration.scores()


def _packed(emission: Distribution, steps: Steps) -> tuple[np.ndarray, Observations] | None:
    """Its columns of theta and its observations, if the kernels can score it with no table of steps by states."""
    if len(emission.batch_shape) != 1:
        return None
    if is_exactly(emission, "Categorical") and given_as_probs(emission) and steps.values.dtype == np.int64:
        width = (B := as_numpy(emission.probs)).shape[1]
        if not B.min() >= 0 or any_outside(steps.values, 0, width - 1):
            return None  # the table's checks name the fault
        return B, Symbols(codes_of(steps.values, width), np.arange(width), width)
    for kind in (Normal, Poisson, MultivariateNormal):
        if family := kind.of(emission):
            values: Any = {name: parameter.values for name, parameter in family.parameters.items()}
            return family.pack(values), family.observe(steps)
    return None
