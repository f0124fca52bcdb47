"""A chain inside the plate that Pyro puts around a program, for `Predictive(parallel=True)` or an ELBO's particles.

Each particle has a copy of the sequences. A parameter that comes from a site has the particles first, then perhaps
dimensions of size 1, and then its own.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.observed import Observed
from ppl_hmm.chain.running import bounded_log_prob, support_of
from ppl_hmm.data.steps import Steps, offsets_of

_NAMES = ("_num_predictive_samples", "num_particles_vectorized")  # of that plate


def particles() -> tuple[int, ...]:
    """The shape of that plate, or () outside it."""
    return next(((frame.size, *[1] * (-frame.dim - 1)) for frame in get_plates() if frame.name in _NAMES), ())


def own_plates() -> list[Any]:
    """Those of the program itself."""
    return [frame for frame in get_plates() if frame.vectorized and frame.name not in _NAMES]


def of_one_particle(leading: tuple[int, ...]) -> tuple[int, ...]:
    """The dimensions that come before the states, without the particles'."""
    if not particles() or leading[:1] != particles()[:1]:
        return tuple(leading)
    return tuple(leading[next((place for place in range(1, len(leading)) if leading[place] > 1), len(leading)) :])


def for_each_particle(pi: Tensor, A: Tensor, emission: Distribution, observed: Observed) -> Declaration:
    (count, *spare), states = particles(), pi.shape[-1]
    if not spare and observed.steps.count > 1:
        raise ValueError("max_plate_nesting: a chain of several sequences has a plate over them. Give 1 or more.")
    batch = (count, *spare[1:], observed.steps.count) if spare else (count,)

    def ones_after_particles(name: str, leading: tuple[int, ...], own: tuple[int, ...]) -> int:
        """How many dimensions must follow the particles'. `own` are the leading sizes that it could have alone."""
        if leading[:1] != (count,):
            return 0
        if len(leading) == len(own) and count == own[0] > 1:
            raise ValueError(
                f"{name}: its first dimension could be the {count} particles, or the chain's {count} sequences or "
                "steps. Use another number of particles."
            )
        return len(batch) + len(own) - len(observed.batch) - len(leading)

    by_step = (*observed.batch, observed.longest)
    pi = pi[(slice(None), *[None] * ones_after_particles("pi", pi.shape[:-1], observed.batch))]
    A = A[(slice(None), *[None] * ones_after_particles("A", A.shape[:-2], by_step))]
    if (ones := ones_after_particles("emission", emission.batch_shape[:-1], by_step)) > 0:
        emission = _ParticlesFirst(emission.expand((*[1] * ones, *emission.batch_shape)), ones)
    pi = pi.reshape(states) if pi.numel() == states else pi
    return Declaration.checked(pi, A, emission, _tiled(observed, batch), several=False)


def _tiled(observed: Observed, batch: tuple[int, ...]) -> Observed:
    count, steps = batch[0], observed.steps
    labels, weights = (None if own is None else np.tile(own, count) for own in (observed.labels, steps.weights))
    offsets = offsets_of(np.tile(steps.lengths, count))
    values = None if observed.values is None else torch.cat([observed.values] * count)
    steps = Steps(np.broadcast_to(np.nan, offsets[-1]), offsets, True, weights=weights)
    return replace(observed, values=values, steps=steps, batch=batch, labels=labels)


class _ParticlesFirst(TorchDistribution):
    """A distribution with its batch dimension `place` moved to the front."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, inner: Distribution, place: int) -> None:
        self._inner, self._place, shape = inner, place, list(inner.batch_shape)
        super().__init__(torch.Size([shape.pop(place), *shape]), inner.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        """Bounds that are tensors would not line up, and `log_prob` keeps to them anyway."""
        support = support_of(self._inner)
        if not any(map(torch.is_tensor, vars(getattr(support, "base_constraint", support)).values())):
            return support
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "_ParticlesFirst":
        (first, *rest), place = batch_shape, self._place
        return _ParticlesFirst(self._inner.expand((*rest[:place], first, *rest[place:])), place)

    def log_prob(self, value: Tensor) -> Tensor:
        first, events = -len(self.batch_shape), len(self.event_shape)
        value = value[(None,) * (events - first - value.dim())].movedim(first - events, first - events + self._place)
        return bounded_log_prob(self._inner, value).movedim(first + self._place, first)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._inner.sample(sample_shape).movedim(len(sample_shape) + self._place, len(sample_shape))
