"""HiddenMarkov: the distribution of a chain's observations, with the states summed out."""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch import distributions as dist
from torch.distributions import constraints

from ppl_hmm.chain.declaration import Declaration, as_tensor, count_states
from ppl_hmm.chain.observed import from_padded, unobserved
from ppl_hmm.chain.summed import log_likelihoods


class HiddenMarkov(TorchDistribution):
    """Sequences of shape (*batch, steps, *emission.event_shape), NaN where missing and padded beyond `lengths`.

    `pi` (*batch, K) is the distribution of the state that emits the first observation. `A` is (K, K) or
    (*batch, steps, K, K), with `A[..., t, :, :]` leading into step t. The emission's batch shape is (K,) or
    (*batch, steps, K). Any of those leading sizes may be 1. `log_prob` is differentiable once.

    >>> coins = dist.Categorical(torch.tensor([[0.5, 0.5], [0.0, 1.0]]))
    >>> HiddenMarkov(torch.tensor([1.0, 0.0]), torch.eye(2), coins).log_prob(torch.tensor([0, 1])).exp()
    tensor(0.2500)
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, pi: Any, A: Any, emission: dist.Distribution, lengths: Any = None) -> None:
        self.pi, self.A, self.emission = as_tensor(pi), as_tensor(A), emission
        self.lengths: Any = None if lengths is None else torch.as_tensor(lengths).cpu()
        count_states(self.pi, self.A, emission)
        leading = [self.A.shape[:-2], emission.batch_shape[:-1]]
        counted = () if self.lengths is None else self.lengths.shape
        batch = torch.broadcast_shapes(self.pi.shape[:-1], counted, *[shape[:-1] for shape in leading])
        steps = max(
            1 if self.lengths is None else int(self.lengths.max()), 1, *[shape[-1] for shape in leading if shape]
        )
        self._known: tuple[Declaration, Tensor | None] | None = None
        super().__init__(batch, torch.Size((steps, *emission.event_shape)), validate_args=False)

    @classmethod
    def of(cls, declaration: Declaration) -> tuple["HiddenMarkov", Tensor | None]:
        """The distribution of a declared chain, with its labels and weights, and its padded observations."""
        observed = declaration.observed
        self = cls(declaration.pi, declaration.A, declaration.emission, observed.steps.lengths.reshape(observed.batch))
        event = torch.Size((observed.longest, *declaration.emission.event_shape))
        TorchDistribution.__init__(self, self.batch_shape, event, validate_args=False)
        padded = None if observed.values is None else observed.pad(observed.values, 0)
        self._known = (declaration, padded)
        return self, padded

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "HiddenMarkov":
        expanded = copy.copy(self)
        batch = torch.broadcast_shapes(batch_shape, self.batch_shape)
        TorchDistribution.__init__(expanded, batch, self.event_shape, validate_args=False)
        return expanded

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.emission.support, 1)

    def log_prob(self, value: Tensor) -> Tensor:
        return log_likelihoods(self.declare(value))

    def declare(self, value: Tensor) -> Declaration:
        """This chain with `value` observed."""
        if self._known is not None and value is self._known[1] and self.batch_shape == self._known[0].observed.batch:
            return self._known[0]
        event_dim = len(self.emission.event_shape)
        if value.dim() <= event_dim or value.shape[-1 - event_dim] == 0:
            raise ValueError(
                f"value: expected shape (..., steps, *{tuple(self.emission.event_shape)}), got {tuple(value.shape)}."
            )
        batch = tuple(torch.broadcast_shapes(self.batch_shape, value.shape[: -1 - event_dim]))
        observed = from_padded(value, self.lengths, event_dim, batch)
        if self._known is not None and batch == (known := self._known[0].observed).batch:
            observed = replace(known, values=observed.values)
        return Declaration.checked(self.pi, self.A, self.emission, observed, bool(batch))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if self.lengths is None and self.event_shape[0] == 1:
            raise ValueError(
                "lengths: sampling needs the number of steps, as in HiddenMarkov(pi, A, emission, lengths=100)."
            )
        lengths = torch.as_tensor(self.event_shape[0] if self.lengths is None else self.lengths)
        observed = replace(unobserved(lengths.expand((*sample_shape, *self.batch_shape))), longest=self.event_shape[0])
        values, _ = Declaration.checked(self.pi, self.A, self.emission, observed, bool(self.batch_shape)).draw()
        return observed.pad(values, values[0])
