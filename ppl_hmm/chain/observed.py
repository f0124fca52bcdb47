"""A chain's observations as tensors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.running import untraced
from ppl_hmm.data.containers import check_padded, read_lengths
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.sequences import Sequences, read
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import Alphabet


@dataclass(frozen=True, eq=False)
class Observed:
    values: Tensor | None  # all sequences end to end, NaN where missing; None if they are to be drawn
    steps: Steps  # for its offsets, weights and index
    batch: tuple[int, ...]  # the shape in which the sequences are arranged; () for just one
    longest: int
    labels: np.ndarray | None = None  # the state's number at each step, or -1
    is_float32: bool = False  # whether the program gave the values so

    @cached_property
    def places(self) -> np.ndarray | slice:
        """Where each step lies once the sequences are padded and flattened."""
        if len(self.steps.values) == self.steps.count * self.longest:
            return slice(None)
        sequence, step = self.steps.positions()
        return sequence * self.longest + step

    def pad(self, flat: Tensor, fill: Any) -> Tensor:
        """(steps, ...) to (*batch, longest, ...)."""
        if not isinstance(self.places, slice):
            padded = flat.new_empty((self.steps.count * self.longest, *flat.shape[1:]))
            padded[...] = fill
            flat = padded.index_put((torch.as_tensor(self.places, device=flat.device),), flat)
        return flat.reshape(*self.batch, self.longest, *flat.shape[1:])

    def flatten(self, padded: Tensor, event_dim: int) -> Tensor:
        """Anything that broadcasts to (*batch, longest, ...), to (steps, ...)."""
        event = padded.shape[padded.dim() - event_dim :]
        flat = padded.expand(*self.batch, self.longest, *event).reshape(-1, *event)
        # Inside `isolated`, torch would look through a NumPy index one entry at a time.
        return flat if isinstance(self.places, slice) else flat[torch.from_numpy(self.places)]


def unobserved(lengths: Any) -> Observed:
    """Sequences of these lengths, with nothing seen."""
    batch, flat = np.shape(lengths), read_lengths(np.ravel(torch.as_tensor(lengths).cpu().numpy()))
    if not flat.any():
        raise ValueError("lengths: expected at least one step.")
    return Observed(None, _layout(flat, bool(batch)), tuple(batch), int(flat.max()))


def _layout(lengths: np.ndarray, several: bool) -> Steps:
    return Steps(np.broadcast_to(np.nan, int(lengths.sum())), offsets_of(lengths), several)


def from_padded(values: Tensor, lengths: Any, event_dim: int, batch: tuple[int, ...]) -> Observed:
    """Read a tensor (..., steps, *event), keeping its gradient and its device."""
    longest = values.shape[-1 - event_dim]
    if lengths is None:
        flat = np.full(math.prod(batch), longest)
    else:
        flat = read_lengths(torch.as_tensor(lengths).cpu().expand(batch).reshape(-1))
        check_padded((len(flat), longest), flat)
    layout = Observed(None, _layout(flat, bool(batch)), batch, longest)
    return replace(layout, values=layout.flatten(values, event_dim), is_float32=values.dtype is torch.float32)


def observe(obs: Any, lengths: Any, event_dim: int, states: int) -> Observed:
    """Read what `hidden_chain` was given."""
    if isinstance(obs, Observed):
        return obs
    if isinstance(obs, Tensor) and obs.numel():
        if obs.dim() == event_dim + 1 and np.ndim(lengths) == 0:
            return from_padded(obs, lengths, event_dim, ())
        if obs.dim() == event_dim + 2 and (event_dim > 0 if lengths is None else obs.shape[1] > 1):
            if lengths is not None:
                check_padded(obs.shape, read_lengths(lengths))
            return from_padded(obs, lengths, event_dim, (len(obs),))
    given = getattr(obs, "_values", None) if isinstance(obs, Sequences) else obs
    parts: Any = given if isinstance(given, list | tuple) else [given]
    kinds = {kind for kind in set(map(type, parts)) if issubclass(kind, Tensor)}  # isinstance is slow for a Tensor
    tensors = [part for part in parts if type(part) in kinds] if kinds else []
    with untraced():
        steps, shapes = read(obs, event_dim, lengths), [part.shape for part in tensors]
        is_float32 = {part.dtype for part in tensors} == {torch.float32}
    if given is obs and sum(map(math.prod, shapes)) == steps.values.size:
        are_alike = all(shapes) and len(set(map(len, shapes))) == 1  # then many sequences need no call for each
        values = torch.cat(tensors if are_alike else [part.reshape(-1) for part in tensors]).reshape(steps.values.shape)
    elif any(part.requires_grad for part in tensors):
        raise ValueError(
            "obs: these values depend on the parameters, and would lose their gradient here. "
            "Pass them as one tensor, padded if it comes with lengths=, or as a list with a tensor for each sequence."
        )
    else:
        numbers = steps.values if steps.values.dtype.kind in "biu" else as_numbers(steps.values, "obs", steps.where)
        dtype = np.float64 if numbers.dtype.kind == "f" else np.int64
        values = torch.from_numpy(np.require(numbers, dtype, ["C", "W"]))
    return replace(from_steps(values, steps, Alphabet(range(states))), is_float32=is_float32)


def from_steps(values: Tensor | None, steps: Steps, states: Alphabet | None) -> Observed:
    """Without `states`, any labels are left out."""
    labels = None if steps.labels is None or states is None else states.states_in(steps.labels, "labels", steps.where)
    return Observed(values, steps, (steps.count,) if steps.several else (), int(steps.lengths.max()), labels)
