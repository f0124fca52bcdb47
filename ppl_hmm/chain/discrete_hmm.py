"""Pyro's `DiscreteHMM` as a chain. It takes one transition before its first observation."""

import numpy as np
import torch
from pyro.distributions import DiscreteHMM, MaskedDistribution
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.running import scores_as, untraced


def as_hidden_markov(hmm: DiscreteHMM, value: Tensor) -> tuple[HiddenMarkov, Tensor]:
    """With the same density at the value that is returned. A masked step is missing, or past its sequence's end."""
    A, emission, lengths = hmm.transition_logits.exp(), hmm.observation_dist, None
    initial = hmm.initial_logits.exp()
    initial = initial[tuple(slice(None if stride else 1) for stride in hmm.initial_logits.stride())]  # a plate's copies
    pi = (initial[..., None] * (A if A.dim() == 2 else A[..., 0, :, :])).sum(-2)
    events = len(emission.event_shape)
    shape = np.broadcast_shapes((*hmm.batch_shape, hmm.event_shape[0]), value.shape[: value.dim() - events])
    value = value.expand(*shape, *emission.event_shape)
    if scores_as(emission, MaskedDistribution):
        with untraced():
            mask = np.atleast_1d(torch.as_tensor(_compat.mask_of(emission)).numpy(force=True))
        if (mask == mask[..., :1]).all():  # the same in every state
            is_seen, emission = np.broadcast_to(mask[..., 0], shape), emission.base_dist
            lengths = np.maximum((is_seen * np.arange(1, shape[-1] + 1)).max(-1), 1)
            is_seen = is_seen | (np.arange(shape[-1]) >= lengths[..., None])
            if not is_seen.all():
                value = torch.where(
                    torch.tensor(is_seen, device=value.device)[(..., *[None] * events)], value, torch.nan
                )
    # Its parts broadcast from the right, where a chain wants both of (sequence, step) or neither.
    states, leading = A.shape[-1], emission.batch_shape[:-1]
    if A.dim() > 2:
        A = A[(None,) * (len(shape) + 2 - A.dim())]
    if (batch := (*[1] * (len(shape) - len(leading)) * bool(leading), *leading, states)) != emission.batch_shape:
        emission = emission.expand(batch)
    pi = pi.reshape(states) if pi.numel() == states else pi
    return HiddenMarkov(pi, A, emission, lengths).expand(shape[:-1]), value
