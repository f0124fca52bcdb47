"""hidden_chain: a hidden Markov chain as enumerated Pyro sites."""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Categorical, TorchDistribution
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor
from torch import distributions as dist

from ppl_hmm.chain.declaration import Declaration, as_tensor, count_states
from ppl_hmm.chain.observed import Observed, observe, unobserved
from ppl_hmm.chain.particles import for_each_particle, of_one_particle, own_plates, particles
from ppl_hmm.chain.running import exact_log_prob, safe_log


def hidden_chain(
    name: str, pi: Any, A: Any, emission: dist.Distribution, obs: Any = None, *, lengths: Any = None
) -> Any:
    """Declare hidden states `f"{name}_{t}"`, marked for enumeration, and observations `f"{name}_obs_{t}"`.

    - `pi` (K,) is the distribution of the state that emits the first observation, or (sequences, K).
    - `A[i, j]` is the chance of a move from i to j. A leading dimension is the step, `A[t]` leading into step t.
      With several sequences, give none or both of (sequence, step), either of size 1.
    - `emission` is a distribution whose last batch dimension is the state, with leading dimensions as for `A`.
    - `obs` is a tensor, padded if it comes with `lengths`, or any data that a verb takes. Without it, the chain
      draws sequences of `lengths` steps.

    Returns `obs`; or the observations as a padded tensor, if they were drawn or a handler replaced them.

    >>> def coins(flips):
    ...     emission = dist.Categorical(torch.tensor([[0.5, 0.5], [0.1, 0.9]]))
    ...     hidden_chain("z", torch.tensor([0.5, 0.5]), torch.tensor([[0.9, 0.1], [0.1, 0.9]]), emission, obs=flips)
    >>> [name for name, site in poutine.trace(coins).get_trace([1, 0]).iter_stochastic_nodes()]
    ['z_0', 'z_1']
    """
    pi, A = as_tensor(pi), as_tensor(A)
    states = count_states(pi, A, emission)
    leading = [of_one_particle(shape) for shape in (pi.shape[:-1], A.shape[:-2], emission.batch_shape[:-1])]
    if obs is not None:
        if lengths is None and _is_by_sequence(obs, leading, emission):
            lengths = np.full(len(obs), obs.shape[1])
        observed = observe(obs, lengths, len(emission.event_shape), states)
    else:
        observed = _to_draw(lengths, leading[1:])
    _is_in_plate(
        name, observed.steps.count, bool(observed.batch)
    )  # first, since a stray plate also gives pi and A puzzling shapes
    if particles():
        declaration = for_each_particle(pi, A, emission, observed)
    else:
        declaration = Declaration.checked(pi, A, emission, observed, bool(observed.batch))
    replaced = _declare(declaration, name)
    return obs if obs is not None and replaced is declaration.observed.values else replaced


def _is_by_sequence(obs: Any, leading: list[tuple[int, ...]], emission: dist.Distribution) -> bool:
    """A table of scalars is ambiguous, unless a plate or a parameter shows that its rows are sequences."""
    if not isinstance(obs, Tensor | np.ndarray) or obs.ndim != 2 or obs.shape[1] == 1 or emission.event_shape:
        return False
    has_plate = any(frame.size == len(obs) for frame in own_plates())
    return has_plate or any(len(shape) == count for shape, count in zip(leading, (1, 2, 2)))


@effectful(type="chain_length")
def _to_draw(lengths: Any, leading: list[tuple[int, ...]]) -> Observed:
    """An effect, so that `simulate` can supply the length."""
    if lengths is not None:
        return unobserved(lengths)
    *batch, steps = torch.broadcast_shapes((1,), *leading)
    if steps == 1:
        raise ValueError(
            "hidden_chain: without obs it draws the observations, and needs lengths= to know how many. "
            "Or use ph.simulate(program, steps), or run poutine.uncondition(program) on data of the right shape."
        )
    return unobserved(np.full(batch, steps))


def _is_in_plate(name: str, count: int, several: bool) -> bool:
    """Whether the caller has a plate over the sequences. Any other plate of the program's is refused."""
    if (around := own_plates()) and ([(frame.dim, frame.size) for frame in around] != [(-1, count)] or not several):
        raise ValueError(
            f"hidden_chain {name!r} has {count} sequence(s), but lies in the plates "
            f"{ {frame.name: frame.size for frame in around} }. It may lie in one plate, at dim=-1, over its sequences."
        )
    return bool(around)


def sequence_plate(name: str, observed: Observed) -> AbstractContextManager[Any]:
    """A plate over the sequences, unless there is just one or the caller's plate is that already."""
    if len(observed.batch) < len(particles()) or observed.batch[: len(particles()[:1])] != particles()[:1]:
        raise ValueError(
            f"model: the chain {name!r} of an HMM has no dimension for particles. Use parallel=False in Predictive and "
            "vectorize_particles=False in an ELBO, or write the model as a program with ph.hidden_chain."
        )
    count = observed.steps.count // math.prod(particles())
    if _is_in_plate(name, count, bool(observed.batch)) or count == 1:
        return nullcontext()
    return pyro.plate(f"{name}_sequences", count, dim=-1)


class _Emitted(TorchDistribution):
    """The emission at one step, in a state that may be enumerated."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        emission: dist.Distribution,
        state: Tensor,
        log_probs: Callable[[Tensor], Tensor],
        draws: Callable[[], Tensor],
    ) -> None:
        self._emission, self._state, self._log_probs, self._draws = emission, state, log_probs, draws
        super().__init__(state.shape, emission.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._emission.support

    def log_prob(self, value: Tensor) -> Tensor:
        return _in_state(self._log_probs(value), self._state, 0)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if sample_shape:
            raise NotImplementedError("A chain's observation is drawn once in each run of the program.")
        return _in_state(self._draws(), self._state, len(self.event_shape))


def _in_state(table: Tensor, state: Tensor, event_dim: int) -> Tensor:
    """Index a table (*batch, K, *event) by a state whose last dimensions are the batch."""
    batch = table.shape[: -1 - event_dim]
    return table[(*map(torch.from_numpy, np.indices(batch, sparse=True)), state)]


@effectful(type="hidden_chain")
def _declare(declaration: Declaration, name: str) -> Tensor:
    """An effect, so that a handler can replace all these sites at once. Unchanged values come back as they are."""
    observed, emission, states = declaration.observed, declaration.emission, declaration.states
    event_dim, plate = len(emission.event_shape), sequence_plate(name, observed)
    # Pyro mishandles a plate of size one, so a lone sequence loses that dimension.
    batch = observed.batch if observed.steps.count > 1 or get_plates() else ()

    def by_step(padded: Tensor, trailing: int) -> Tensor:
        shape = (observed.longest, *padded.shape[padded.dim() - trailing :])
        return padded.expand(*observed.batch, *shape).reshape(*batch, *shape).movedim(len(batch), 0)

    def from_flat(flat: Tensor, fill: Any) -> Tensor:
        return by_step(observed.pad(flat, fill), flat.dim() - 1)

    dtype, values, known = torch.promote_types(declaration.pi.dtype, declaration.A.dtype), None, None
    present = within = from_flat(
        torch.ones(len(observed.steps.values), dtype=torch.bool, device=declaration.pi.device), False
    )
    if observed.values is not None:
        # A missing step's site keeps its NaN, so that nobody takes a placeholder for a draw.
        flat, seen, (log_probs, codes) = observed.values, declaration.filled[1], declaration.log_probs()
        dtype, values = torch.promote_types(dtype, log_probs.dtype), from_flat(flat, flat[0].detach()).unbind()
        known, present = (
            from_flat(log_probs if codes is None else log_probs[torch.as_tensor(codes).long()], 0),
            within if seen is None else from_flat(seen, False),
        )
    labels = (
        None if observed.labels is None else from_flat(torch.as_tensor(observed.labels).long().to(within.device), -1)
    )
    log_A, draws = by_step(safe_log(declaration.A.to(dtype)), 2), cache(declaration.draw_every_state)

    def log_probs_at(step: int, value: Tensor) -> Tensor:
        if known is not None and values is not None and value is values[step]:
            return known[step].to(dtype)
        if values is not None:
            value = torch.where(value.isnan(), declaration.filled[0][0], value)
        laid_out = value.reshape(*observed.batch, 1, 1, *emission.event_shape)
        return by_step(exact_log_prob(emission, laid_out), 1)[step].to(dtype)

    def draws_at(step: int) -> Tensor:
        return by_step(draws(), 1 + event_dim)[step]

    emitted, logits = [], safe_log(declaration.pi.to(dtype)).expand(*observed.batch, states).reshape(*batch, states)
    # Past a sequence's end the state stays put, which changes neither sums nor maxima.
    stay = safe_log(torch.eye(states, dtype=dtype, device=within.device))
    with plate, poutine.scale(scale=_common_weight(observed)):
        for step in pyro.markov(range(observed.longest)):
            state = pyro.sample(f"{name}_{step}", Categorical(logits=logits), infer={"enumerate": "parallel"})
            state = state.expand(torch.broadcast_shapes(state.shape, batch))
            if labels is not None and (labels[step] >= 0).any():
                pyro.factor(f"{name}_label_{step}", safe_log(((labels[step] < 0) | (labels[step] == state)).to(dtype)))
            site = _Emitted(emission, state, partial(log_probs_at, step), partial(draws_at, step))
            with nullcontext() if present[step].all() else poutine.mask(mask=present[step]):
                emitted.append(pyro.sample(f"{name}_obs_{step}", site, obs=None if values is None else values[step]))
            if step + 1 < observed.longest:
                logits = _in_state(torch.where(within[step + 1][..., None, None], log_A[step + 1], stay), state, 1)
    if values is not None and all(map(operator.is_, emitted, values)):
        return observed.values
    drawn = torch.stack(torch.broadcast_tensors(*emitted), -1 - event_dim)
    return drawn if batch == observed.batch else drawn[None]


def _common_weight(observed: Observed) -> float:
    weights = observed.steps.weights
    if weights is not None and weights.min() < weights.max():
        raise ValueError("weights: Pyro's enumeration needs one weight for all sequences. Use ph.marginalize(program).")
    return 1.0 if weights is None else float(weights[0])
