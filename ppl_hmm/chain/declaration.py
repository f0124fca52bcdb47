"""One chain as a program declared it: checked, and turned into the arrays that the kernels take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from ppl_hmm import _compat
from ppl_hmm.chain.observed import Observed
from ppl_hmm.chain.on_gpu import gpu_of, rows_at
from ppl_hmm.chain.running import (
    base_of,
    bounded_log_prob,
    exact_log_prob,
    exact_logits,
    has_custom_log_prob,
    in_float32,
    is_in_support,
    is_validating,
    isolated,
    onto_bounds,
    scores_as,
    support_of,
    untraced,
    unvalidated,
)
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.numbers import SUM_TOLERANCE, as_probabilities
from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.kernels.transitions import MOST_STATES, SAME_MATRIX, SQUARE, Transitions, lanes_for, make_transitions

_MOST_DRAWN = 2**20  # entries at a time
_MOST_SQUARED = 2**27
_MOST_TRACED_ENTRIES = 2**19


def as_numpy(tensor: Tensor) -> np.ndarray:
    return np.asarray((tensor if tensor.dtype is torch.float64 else tensor.double()).numpy(force=True), order="C")


def as_tensor(given: Any) -> Tensor:
    if isinstance(given, (list, tuple)) and any(isinstance(part, Tensor | list | tuple) for part in given):
        return torch.stack([as_tensor(part) for part in given])  # torch.tensor would cut the gradient
    tensor = given if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
    return tensor if tensor.dtype.is_floating_point else tensor.double()


def as_observed(name: str, distribution: dist.Distribution, value: Any) -> Tensor:
    """An observed site's value, which may be a number, a list or an array, as the tensor to score."""
    if not isinstance(value, Tensor):
        try:
            value = as_tensor(value).double()
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"obs, site {name!r}: expected a tensor, or numbers that form one, got {value!r:.80}."
            ) from None
        value = value.to(device) if (device := gpu_of(distribution)) else value
    return onto_bounds(distribution, value)


def _takes_integers(emission: dist.Distribution, values: Tensor) -> bool:
    """A user's own discrete distribution may index by its values. Some of torch's need them as floats."""
    is_own = has_custom_log_prob(emission) and not isinstance(emission, dist.Bernoulli | dist.Binomial)
    return is_own and values.dtype == torch.int64 and support_of(emission).is_discrete


def check_probs(name: str, probs: Tensor) -> None:
    """A per-step A is as large as the data, so it leaves its GPU only to have a fault named.

    In a block of draws, where only torch's checks are on, it cannot become an array at all.
    """
    stays = gpu_of(probs) or not is_validating()
    if not (stays and (probs.min() >= 0) & ((probs.sum(-1) - 1).abs().max() <= SUM_TOLERANCE)):
        as_probabilities(name, as_numpy(probs))


def count_states(pi: Tensor, A: Tensor, emission: dist.Distribution) -> int:
    if not isinstance(emission, dist.Distribution):
        raise TypeError(
            "emission: expected a torch or Pyro distribution, such as dist.Categorical(B), "
            f"got {type(emission).__name__}. Families such as ph.Categorical belong in ph.HMM."
        )
    states = (0, *pi.shape)[-1]
    if not 0 < states <= MOST_STATES or A.shape[-2:] != (states, states):
        raise ValueError(
            f"pi and A: expected shapes (..., K) and (..., K, K) for 1 to {MOST_STATES} states, "
            f"got {tuple(pi.shape)} and {tuple(A.shape)}."
        )
    if emission.batch_shape[-1:] != (states,):
        raise ValueError(
            f"emission: its last batch dimension must be the {states} states, got batch shape "
            f"{tuple(emission.batch_shape)} and event shape {tuple(emission.event_shape)}. "
            "Give its parameters an entry for each state, and keep .to_event() off that dimension."
        )
    return states


def check_leading(name: str, shape: tuple[int, ...], observed: Observed, several: bool) -> None:
    """Check the dimensions of A or of the emission that come before the state."""
    if not shape:
        return
    full = (*observed.batch, observed.longest)
    if several and len(shape) == 1 and shape != (1,):
        raise ValueError(
            f"{name}: with several sequences, one leading dimension ({shape[0]}) could be the sequence or the step. "
            "Give both, either of size 1: index with [:, None] for one a sequence, or [None] for one a step."
        )
    if name == "A" and 1 != shape[-1] == observed.longest - 1:
        raise ValueError(
            f"A: expected a matrix for each of the {observed.longest} steps, got {shape[-1]}. A[t] leads into step t, "
            "and the first is unused, so put any matrix in front: torch.cat([A[:1], A])."
        )
    if len(shape) > len(full) or any(size not in (1, wanted) for size, wanted in zip(shape[::-1], full[::-1])):
        meaning = "(sequence, step)" if observed.batch else "(step,)"
        raise ValueError(f"{name}: its leading dimensions {shape} must be {meaning} = {full}, each or 1, or absent.")


def matrix_of_each_step(leading: tuple[int, ...], observed: Observed) -> np.ndarray:
    """For an A with these leading dimensions, the number of the matrix that leads into each step."""
    if math.prod(leading) == 1:
        return SAME_MATRIX
    numbers = np.broadcast_to(np.arange(math.prod(leading)).reshape(leading), (*observed.batch, observed.longest))
    return np.array(numbers.reshape(-1)[observed.places])


@dataclass(frozen=True, eq=False)
class Declaration:
    """`pi` and `A` are as they were given. `transitions` and `for_kernels` take out their rounding."""

    pi: Tensor  # (K,) or (*batch, K)
    A: Tensor  # (K, K) or (*batch, step, K, K), where any of those may be 1
    emission: dist.Distribution
    observed: Observed
    targets: np.ndarray = field(default_factory=lambda: SQUARE, kw_only=True)  # of the matrices of `transitions`

    @classmethod
    def checked(
        cls, pi: Tensor, A: Tensor, emission: dist.Distribution, observed: Observed, several: bool
    ) -> "Declaration":
        rows, matrices = pi.shape[-2::-1], tuple(A.shape[:-2])
        check_leading("A", matrices, observed, several)
        check_leading("emission", tuple(emission.batch_shape[:-1]), observed, several)
        if len(rows) > len(observed.batch) or any(n not in (1, m) for n, m in zip(rows, observed.batch[::-1])):
            raise ValueError(f"pi: expected shape {pi.shape[-1:]}, or a row for each sequence, got {tuple(pi.shape)}.")
        if observed.values is not None and observed.values.shape[1:] != emission.event_shape:
            raise ValueError(
                f"obs: the emission takes values of shape {tuple(emission.event_shape)} at each step, "
                f"got {tuple(observed.values.shape[1:])}."
            )
        if device := gpu_of(emission):  # lists and Sequences are read on the CPU
            pi, A, values = (part if part is None else part.to(device) for part in (pi, A, observed.values))
            observed = replace(observed, values=values)
        if matrices and matrices[-1] > 1:  # unused matrices may hold anything
            lengths = (
                observed.steps.lengths.reshape(*observed.batch, 1)
                if A.shape[:-3] == observed.batch
                else observed.longest
            )
            step = np.arange(observed.longest)
            is_used = torch.as_tensor((step > 0) & (step < lengths), device=A.device)
            A = torch.where(is_used[..., None, None], A, 1 / A.shape[-1])
        if is_validating() or _compat.validates_by_default():
            check_probs("pi", pi)
            check_probs("A", A)
        return cls(pi.clone(), A.clone(), emission, observed)  # the program may go on to change its own

    @property
    def states(self) -> int:
        return self.emission.batch_shape[-1]

    @property
    def is_steady(self) -> bool:
        """Whether the emission is the same at every step of every sequence."""
        return math.prod(self.emission.batch_shape[:-1]) == 1

    @property
    def is_too_large_to_trace(self) -> bool:
        """Compiling takes about 1 kB for each entry that each state scores."""
        columns = self.emission.event_shape.numel()
        return columns > 1 and len(self.observed.steps.values) * columns * self.states > _MOST_TRACED_ENTRIES

    def transitions(self) -> tuple[Tensor, Tensor, np.ndarray]:
        """pi (1 or sequences, K), A (matrices, K, columns), and which of several matrices leads into each step."""
        pi, A, which = self._laid_out()
        return normalised(pi), normalised(A), which

    def for_kernels(self, as_logs: bool = False) -> Transitions:
        pi, A, which = self._laid_out()
        return transitions_of(as_numpy(pi), as_numpy(A), self.targets, which, as_logs)

    def _laid_out(self) -> tuple[Tensor, Tensor, np.ndarray]:
        states, observed = self.states, self.observed
        pi = self.pi if self.pi.numel() == states else self.pi.expand(*observed.batch, states)
        return (
            pi.reshape(-1, states),
            self.A.reshape(-1, states, states),
            matrix_of_each_step(self.A.shape[:-2], observed),
        )

    @cached_property
    def filled(self) -> tuple[Tensor, Tensor | None]:
        """The values with a legal one in place of each that is missing, and which are present if not all are."""
        values, where = self.observed.values, self.observed.steps.where
        assert values is not None
        if not values.is_floating_point():
            return values, None
        with untraced():
            # One pass with no table of flags, and one answer for a whole block of draws.
            if not _compat.any_true(values.detach().sum().isnan()):
                return values, None
            missing = values.isnan().reshape(len(values), -1)
        if not missing.any():
            return values, None
        if self._has_columns and (missing.any(1) != missing.all(1)).any():
            legal = values.detach().gather(0, missing.byte().argmin(0, keepdim=True))  # each column's first
            return torch.where(missing, legal.nan_to_num(float(values[~missing][0])), values), ~missing.all(1)
        present = ~missing.any(1)
        if partial := torch.nonzero(~present & ~missing.all(1)).flatten().tolist():
            raise ValueError(
                f"obs, {where(partial[0])}: only part of this step is missing, which this distribution cannot score. "
                "Use ph.HMM with ph.MultivariateNormal in a verb, or mark the whole step as missing."
            )
        if self._is_counted:
            legal = values.new_zeros(())
        else:
            legal = values[present][0].detach() if present.any() else self._any_legal_value().to(values.dtype)
        return torch.where(present.reshape(-1, *[1] * (values.dim() - 1)), values, legal), present

    @property
    def _has_columns(self) -> bool:
        """Whether a step's values are independent, so that each may be missing on its own."""
        emission = self.emission
        is_independent = scores_as(emission, dist.Independent) and len(emission.event_shape) == 1
        return is_independent and not emission.base_dist.event_shape

    @property
    def _is_counted(self) -> bool:
        """Whether each observation is one whole number."""
        return not self.emission.event_shape and support_of(self.emission).is_discrete

    def _any_legal_value(self) -> Tensor:
        with isolated(0):
            return self._sample().reshape(-1, *self.emission.event_shape)[0]

    def log_probs(self) -> tuple[Tensor, np.ndarray | None]:
        """Log scores (rows, K), and each step's row; or None where there is a row for each step."""
        values, present = self.filled
        if self.is_steady and scores_as(self.emission, dist.Categorical):
            log_probs, codes = exact_logits(self.emission).reshape(self.states, -1).T, values.long()
            least, most = map(int, codes.aminmax())
            if least < 0 or most >= len(log_probs) or not (codes is values or torch.equal(codes, values)):
                self._refuse_strays(values, self.emission.support.check(values))
        elif self.is_steady and self._is_counted and not values.requires_grad and len(values) > 64:
            distinct, codes = values.unique(return_inverse=True)  # each is scored once
            log_probs = self._log_probs(distinct, present, codes)
        elif self.is_too_large_to_trace and self.is_steady and self._has_flags:
            return self._log_probs_of_flags(), None
        else:
            log_probs = self._log_probs(values, present)
            return log_probs if present is None else torch.where(present[:, None], log_probs, 0.0), None
        codes = codes if present is None else torch.where(present, codes, len(log_probs))
        log_probs = torch.cat([log_probs, torch.zeros_like(log_probs[:1])])
        return (rows_at(log_probs, codes), None) if gpu_of(log_probs) else (log_probs, codes.cpu().numpy())

    @property
    def _has_flags(self) -> bool:
        """Whether a step is a row of independent zeros and ones."""
        values: Any = self.observed.values
        if not (self._has_columns and scores_as(self.emission.base_dist, dist.Bernoulli)) or values.requires_grad:
            return False
        return not _compat.any_true((values != 0) & (values != 1) & (values == values))

    def _log_probs_of_flags(self) -> Tensor:
        """By matrix products, with no table of steps by states by columns."""
        flags, values = self.emission.base_dist, self.observed.values
        both = torch.arange(2, dtype=self.pi.dtype, device=self.pi.device)
        logs = exact_log_prob(flags, both.reshape(2, *[1] * len(flags.batch_shape))).reshape(2, self.states, -1)
        seen, logs = torch.cat([values == 0, values == 1], 1).to(logs.dtype), logs.transpose(1, 2).flatten(0, 1)
        table = seen @ torch.where(is_impossible := logs == -torch.inf, 0.0, logs)
        if _compat.any_true(is_impossible):
            return torch.where(seen @ is_impossible.to(logs.dtype) > 0, -torch.inf, table)
        return table

    def _log_probs(self, values: Tensor, present: Tensor | None, codes: Any = slice(None)) -> Tensor:
        emission, observed = self.emission, self.observed
        if values.dtype != torch.float64 and not _takes_integers(emission, values):
            values = values.to(self.pi.dtype)
        laid_out = (values if self.is_steady else observed.pad(values, values[0].detach())).unsqueeze(-values.dim())
        laid_out = onto_bounds(emission, laid_out)
        if observed.is_float32 and has_custom_log_prob(base_of(emission)):
            laid_out = in_float32(laid_out)  # the user's own code may compare them with numbers

        def by_step(table: Tensor) -> Tensor:
            return table.reshape(len(values), -1) if self.is_steady else observed.flatten(table, 1)

        def scored(log_prob: Callable[[Any, Tensor], Tensor]) -> Tensor:
            if present is None or not self._has_columns:
                return by_step(log_prob(emission, laid_out))
            with untraced():
                is_seen = ~observed.values.isnan()  # type: ignore[union-attr]
                is_seen = (is_seen if self.is_steady else observed.pad(is_seen, False)).unsqueeze(-2)
            return by_step(torch.where(is_seen, log_prob(emission.base_dist, laid_out), 0.0).sum(-1))

        if not is_validating():
            return scored(bounded_log_prob)
        if (inside := is_in_support(emission, laid_out)).all():
            return scored(exact_log_prob)
        # A value beyond one state's bounds is impossible there. One that no parameters could allow is bad input.
        if inside.shape[-1] == 1 < self.states:
            self._refuse_strays(values[codes], by_step(inside)[codes, 0] | (False if present is None else ~present))
        with unvalidated():
            return scored(bounded_log_prob)

    def _refuse_strays(self, values: Tensor, inside: Tensor) -> None:
        if not inside.all():
            step = int(torch.nonzero(~inside)[0])
            raise ValueError(
                f"obs, {self.observed.steps.where(step)}: {values[step].tolist()} is outside the support of "
                f"{type(self.emission).__name__}, {self.emission.support}. Symbols count from 0, and NaN is missing."
            )

    def _sample(self, *shape: int) -> Tensor:
        emission = self.emission
        if scores_as(emission, dist.MixtureSameFamily):  # torch cannot draw with weights that the states share
            emission = emission.expand(emission.batch_shape)
        return emission.sample(shape)

    def draw_every_state(self) -> Tensor:
        """What each state would emit at each step: (*batch, longest, K, *event)."""
        shape = (*self.observed.batch, self.observed.longest)
        if self.is_steady:
            return self._sample(*shape).reshape(*shape, self.states, *self.emission.event_shape)
        return self.emission.expand((*shape, self.states)).sample()

    def draw(self) -> tuple[Tensor, np.ndarray]:
        """Observations end to end, and the path that made them. Randomness comes from torch's generator."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        path = draw_from_prior(self.for_kernels(), self.observed.steps.offsets, rng)
        with serial_torch():  # torch draws on one thread anyway
            return self.emitted_on(path), path

    def emitted_on(self, path: np.ndarray) -> Tensor:
        if not self.is_steady:
            return self.picked_on(torch.from_numpy(path).long())
        size = max(1, _MOST_DRAWN // (self.states * self.emission.event_shape.numel()))
        return torch.cat([self._dealt(path[start : start + size]) for start in range(0, len(path), size)])

    def picked_on(self, paths: Tensor) -> Tensor:
        """(..., steps, *event), from one draw of what each state would emit at each step."""
        every = self.observed.flatten(self.draw_every_state(), 1 + len(self.emission.event_shape))
        return every[torch.arange(len(every), device="cpu"), paths]

    def _dealt(self, path: np.ndarray) -> Tensor:
        """A distribution draws for all its states at once, so draw as often as the commonest state needs."""
        counts, order = np.bincount(path), path.astype(np.int16).argsort(kind="stable")
        turns = np.empty_like(order)  # how often each step's state has come before
        turns[order] = np.arange(len(path)) - np.repeat(counts.cumsum() - counts, counts)
        drawn = self._sample(int(counts.max())).reshape(-1, *self.emission.event_shape)
        return drawn[torch.from_numpy(turns * self.states + path)]


def transitions_of(pi: np.ndarray, A: np.ndarray, targets: np.ndarray, which: np.ndarray, as_logs: bool) -> Transitions:
    return make_transitions(lanes_for(pi.shape[-1], targets), normalised(pi), normalised(A), targets, which, as_logs)


def as_square(A: Any, targets: np.ndarray) -> Any:
    """Matrices (..., K, columns), of arrays or tensors, as (..., K, K)."""
    if not len(targets):
        return A
    shape = (*A.shape[:-1], len(targets))
    if math.prod(shape) > _MOST_SQUARED:
        raise ValueError(
            f"durations: this needs every pair of state and age against every other, in a table of shape {shape}, past "
            f"the limit of {_MOST_SQUARED:,} entries. Use fewer or coarser steps, or another verb, on the CPU."
        )
    square = A.new_zeros(shape) if torch.is_tensor(A) else np.zeros(shape)
    square[..., np.arange(len(targets))[:, None], targets] = A
    return square


def normalised(rows: Any) -> Any:
    """Rows normalised in float32 would be off by 1e-8, and a million steps would add that up."""
    return rows / rows.sum(-1, keepdims=True)
