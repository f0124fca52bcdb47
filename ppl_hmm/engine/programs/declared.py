"""A chain that a program declared, as the kernels run it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import given_as_probs, has_custom_log_prob, isolated
from ppl_hmm.chain.summed import chain_of
from ppl_hmm.chain.widening import COMMON
from ppl_hmm.data.scans import any_outside
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.model.families.bernoulli import Bernoulli
from ppl_hmm.model.families.categorical import Categorical
from ppl_hmm.model.families.counted import coded
from ppl_hmm.model.families.each_column import EachColumn, of_one_column
from ppl_hmm.model.families.exponential import Exponential
from ppl_hmm.model.families.mixture import Mixture
from ppl_hmm.model.families.multivariate_normal import MultivariateNormal
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.families.poisson import Poisson
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.transitions.markov import StateSpace

_FUSED: dict[Any, tuple[str, ...]] = {
    Normal: ("loc", "scale"),
    Poisson: ("rate",),
    MultivariateNormal: ("loc", "covariance_matrix"),
}
_FUSED_COLUMNS: dict[Any, tuple[str, ...]] = _FUSED | {Bernoulli: ("probs",), Exponential: ("rate",)}


def bind_declared(run: Run, name: str, as_logs: bool) -> BoundChain:
    declaration = run.chains[name]
    observed, states = declaration.observed, declaration.states
    if observed.values is None:
        raise ValueError(f"hidden_chain {name!r} observes nothing. Pass it the data, as obs=data.")
    steps = replace(observed.steps, values=observed.values.numpy(force=True))
    steps._plans = observed.steps._plans
    if np.count_nonzero((scales := as_numpy(run.scales[name])) != 1):
        steps = replace(steps, weights=scales.reshape(-1) * (1 if steps.weights is None else steps.weights))
    labels, transitions = NO_LABELS if observed.labels is None else observed.labels, declaration.for_kernels(as_logs)
    if (emitter := _emitter(declaration.emission, steps)) is not None:
        chain = Chain(transitions, emitter, labels)
    else:
        chain = chain_of(transitions, *_log_probs(declaration, steps.values), observed)
    return BoundChain(chain, steps, Alphabet(range(states)), StateSpace(states), labels)


def emission_changes(declaration: Declaration) -> bool:
    return declaration.emission.batch_shape[-2:-1] not in ((), (1,))


def changes_by_step(declaration: Declaration) -> bool:
    """Whether its transitions or emissions do."""
    return emission_changes(declaration) or declaration.A.shape[-3:-2] not in ((), (1,))


def is_normal_mixture(emission: Distribution) -> bool:
    """Of two or more components, with weights of its own in each state."""
    if not is_exactly(emission, "MixtureSameFamily"):
        return False
    weights, parts = emission.mixture_distribution, emission.component_distribution
    is_plain = is_exactly(weights, "Categorical") and is_exactly(parts, "Normal")
    return is_plain and weights.param_shape == parts.batch_shape and parts.batch_shape[-1] > 1


def _log_probs(declaration: Declaration, values: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
    emission = declaration.emission
    if len(emission.batch_shape) == 1 and is_normal_mixture(emission) and given_as_probs(emission.mixture_distribution):
        parts = emission.component_distribution
        weights, loc, scale = map(as_numpy, (emission.mixture_distribution.probs, parts.loc, parts.scale))
        is_valid = weights.min() >= 0 and scale.min() > 1e-150 and (np.abs(loc) + scale).max() < 1e150
        if is_valid and values.dtype == float and not any_outside(values, -1e150, 1e150):
            given = {"mixture_weights": weights[None, None], "loc": loc[None, None], "scale": scale[None, None]}
            return torch.from_numpy(Mixture(Normal(), loc.shape[-1]).log_probs(given, values, 1)[0]), None
    # Isolation costs a little at each of a formula's many operations, and a common family in float64 needs none.
    dtypes = {part.dtype for part in vars(emission).values() if isinstance(part, Tensor)}
    is_plain = type(emission) in COMMON and dtypes == {torch.float64} and not has_custom_log_prob(emission)
    with nullcontext() if is_plain else isolated(), torch.no_grad():
        return declaration.log_probs()


def _emitter(emission: Distribution, steps: Steps) -> Emitter | None:
    """A family's own, if the kernels can score it with no table of steps by states."""
    if len(emission.batch_shape) != 1:
        return None
    if is_exactly(emission, "Categorical") and given_as_probs(emission) and steps.values.dtype == np.int64:
        width = (B := as_numpy(emission.probs)).shape[1]
        if not B.min() >= 0 or any_outside(steps.values, 0, width - 1):
            return None  # the table's checks name the fault
        return Categorical(symbols=range(width)).emitter({"B": B[None, None]}, coded(steps.values, np.arange(width)))
    inner = of_one_column(emission)
    is_wide = inner is not emission and emission.event_shape[0] <= EachColumn.most_columns
    for kind, names in (_FUSED_COLUMNS if is_wide else _FUSED).items():
        if is_exactly(own := inner if is_wide else emission, kind.__name__) and (
            "probs" not in names or given_as_probs(own)
        ):
            family = kind(*[as_numpy(getattr(own, name)) for name in names])
            arguments = {name: p.values[None, None] for name, p in family.parameters.items()}
            family = EachColumn(family) if is_wide else family
            return family.emitter(arguments, family.observe(steps))
    return None
