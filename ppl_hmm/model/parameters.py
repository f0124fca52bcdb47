"""A parameter of an HMM: fixed, unknown, or some of each."""

from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.numbers import SUM_TOLERANCE, as_chances
from ppl_hmm.model.priors import describe, is_exactly

Support = Literal["simplex", "real", "nonnegative", "positive", "covariance"]


class Partial(NamedTuple):
    """Values with None for the free entries, and the prior of those."""

    values: Any
    prior: Distribution | None = None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Immutable:
    def _set(self, **values: Any) -> Self:
        vars(self).update(values)
        return self

    def _with(self, **changes: Any) -> Self:
        return object.__new__(type(self))._set(
            **({field.name: vars(self)[field.name] for field in fields(self)} | changes)
        )


class Parameter(NamedTuple):
    """Its first dimension is the state."""

    name: str
    support: Support
    dims: tuple[str, ...]
    values: np.ndarray | None = None  # NaN where free; None if all are
    prior: Distribution | None = None
    is_fixed: bool = False

    def given(self, given: Any) -> "Parameter":
        """With what the user passed: values, a prior, a Partial or None."""
        if isinstance(given, Distribution):
            given = Partial(None, given)
        values, prior = given if isinstance(given, Partial) else (given, None)
        while isinstance(prior, Independent):
            prior = prior.base_dist
        values = None if values is None else self._checked(values)
        is_fixed = values is not None and not np.isnan(values).any()
        return Parameter(self.name, self.support, self.dims, values, None if is_fixed else prior, is_fixed)

    def _checked(self, given: Any) -> np.ndarray:
        name = self.name
        try:
            if isinstance(given, str):
                raise TypeError
            array = (
                as_array(given, name) if isinstance(given, list | tuple) or np.ndim(given) else np.asarray(float(given))
            )
            values = np.array(array.tolist() if array.dtype == object else array, np.float64, order="C")
        except (TypeError, ValueError):
            raise ValueError(
                f"{name}: expected an array of numbers with rows of one length, or a prior, got {given!r:.200}."
            ) from None
        free = np.isnan(values)
        is_partial = free.any()
        if is_partial and (
            array.dtype != object
            or self.support == "covariance"
            or any(v is not None for v in np.array(array.tolist(), object)[free])
        ):
            raise ValueError(
                f"{name}: expected numbers, got NaN. Where single entries can be left free, None marks them."
            )
        if values.size == 0 or values.ndim < (2 if self.support == "covariance" else self.support == "simplex"):
            raise ValueError(f"{name}: expected an array with dimensions {self.dims}, got shape {values.shape}.")
        if self.support == "simplex":
            values = _partial_chances(name, values, free) if is_partial else as_chances(name, values)
        else:
            _check_range(name, self.support, values)
        values.flags.writeable = False
        return values

    def shaped(self, shape: tuple[int, ...]) -> "Parameter":
        """Checked against its shape, with a single number repeated for every state."""
        if self.prior is not None:
            full, event = (*self.prior.batch_shape, *self.prior.event_shape), len(self.prior.event_shape)
            least = {"simplex": 1, "covariance": 2}.get(self.support, 0)
            fits = len(full) <= len(shape) and all(n in (1, m) for n, m in zip(full[::-1], shape[::-1]))
            if not fits or event < least or full[len(full) - event :] != shape[len(shape) - event :]:
                raise ValueError(
                    f"{self.name}: expected a prior that broadcasts to shape {shape}, over {self.dims}, got "
                    f"{type(self.prior).__name__} of shape {full}." + (" A Dirichlet suits it." if least == 1 else "")
                )
        if self.values is None or self.values.shape == shape:
            return self
        if self.support != "simplex" and self.values.shape == shape[1:] and (self.values.ndim != 1):
            return self._replace(values=np.broadcast_to(self.values, shape))
        raise ValueError(f"{self.name}: expected shape {shape}, over {self.dims}, got {self.values.shape}.")

    @property
    def last_size(self) -> int | None:
        """The size of the last dimension, where the values or the prior tell it."""
        if self.values is not None:
            return self.values.shape[-1] if self.values.ndim else None
        return self.prior.event_shape[-1] if self.prior is not None and self.prior.event_shape else None

    @property
    def lacks_prior(self) -> bool:
        return not self.is_fixed and self.prior is None

    def free(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.ones(shape, bool) if self.values is None else np.isnan(self.values)

    def degrees_of_freedom(self, shape: tuple[int, ...]) -> int:
        free = self.free(shape)
        if self.support == "simplex":
            return int(free.sum() - free.any(-1).sum())
        return int((np.tril(free) if self.support == "covariance" else free).sum())

    def keep_fixed(self, guess: np.ndarray) -> np.ndarray:
        """A guess with the fixed entries put in. Probabilities need not be normalised."""
        free = self.free(guess.shape)
        known = 0.0 if self.values is None else np.where(free, 0.0, self.values)
        if self.support != "simplex":
            return np.where(free, guess, known)
        guess = guess * free
        left = 1.0 if self.values is None else 1 - np.sum(known, -1, keepdims=True)
        return known + guess * (left / np.maximum(guess.sum(-1, keepdims=True), 1e-300)) * free

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        """Its value in a run of the model as a Pyro program."""
        if self.is_fixed:
            return torch.tensor(self.values)
        assert self.prior is not None
        prior = self.prior.expand(shape[: len(shape) - len(self.prior.event_shape)])
        if self.values is None:
            return pyro.sample(self.name, dist.Independent(prior, len(prior.batch_shape))).double()
        values, free = torch.tensor(self.values).nan_to_num(), torch.tensor(self.free(shape))
        if self.support == "simplex":
            if not is_exactly(prior, "Dirichlet"):
                raise ValueError(f"{self.name}: with some entries fixed, the prior of the others must be a Dirichlet.")
            rows, width = [], shape[-1]
            for number, (row, places, alpha) in enumerate(
                zip(*[t.reshape(-1, width) for t in (values, free, prior.concentration)])
            ):
                if places.any():
                    share = pyro.sample(f"{self.name}_{number}", dist.Dirichlet(alpha[places])).double()
                    row = row.index_put((places.nonzero()[:, 0],), share * (1 - row.sum()))
                rows.append(row)
            return pyro.deterministic(self.name, torch.stack(rows).reshape(shape))
        # The fixed entries are drawn too and then ignored, which leaves the others' posterior as it is.
        drawn = pyro.sample(f"{self.name}_free", dist.Independent(prior, len(prior.batch_shape))).double()
        return pyro.deterministic(self.name, torch.where(free, drawn, values))

    def __str__(self) -> str:
        parts = [] if self.values is None else [f"= {_brief(self.values).replace('nan', 'free')}"]
        if self.prior is not None:
            arguments = describe(self.prior)
            name = arguments.pop("distribution")
            parts.append(f"~ {name}({', '.join(f'{key}={_brief(value)}' for key, value in arguments.items())})")
        elif not self.is_fixed:
            parts.append(f"~ {_DEFAULTS[self.support]}")
        return f"{self.name} {', '.join(parts)}"


_DEFAULTS = {
    "simplex": "Dirichlet(concentration=min(0.5, 10 / symbols))",
    "real": "Normal(loc=middle of the data, scale=their range)",
    "nonnegative": "Gamma(concentration=0.5, rate=0.5 / largest count)",
    "positive": "RootInverseGamma(concentration=1, rate=spread of the data squared)",
    "covariance": "InverseWishart(df=dimensions + 1, scale=twice each column's spread squared)",
}


def _brief(values: Any) -> str:
    text = np.array2string(np.asarray(values), separator=", ", threshold=100, formatter={"all": "{:.4g}".format})
    return " ".join(text.split())


def _partial_chances(name: str, values: np.ndarray, free: np.ndarray) -> np.ndarray:
    known = np.where(free, 0.0, values)
    left, count = 1 - known.sum(-1, keepdims=True), free.sum(-1, keepdims=True)
    for row in np.argwhere((left < -SUM_TOLERANCE) & (count > 0)):
        raise ValueError(
            f"{name}{row[:-1].tolist() or ''}: the fixed entries sum to {1 - left[tuple(row)]:.9g}, past 1. Lower them."
        )
    whole = as_chances(name, np.where(free, np.maximum(left, 0) / np.maximum(count, 1), values))
    # A lone free entry, or any where nothing is left to share, has only one possible value.
    return np.where(free & (count > 1) & (left > 1e-12), np.nan, whole)


def _check_range(name: str, support: Support, values: np.ndarray) -> None:
    outside = np.isinf(values) | (
        values <= 0 if support == "positive" else values < 0 if support == "nonnegative" else False
    )
    for place in np.argwhere(outside) if outside.any() else ():
        kind = support if support in ("positive", "nonnegative") else "real"
        raise ValueError(f"{name}{place.tolist() or ''}: expected a finite {kind} number, got {values[tuple(place)]}.")
    if support != "covariance":
        return
    try:
        scales = np.linalg.norm(np.linalg.cholesky(values), axis=-1)
        is_valid = (np.abs(values - values.mT) <= 1e-5 * scales[..., None] * scales[..., None, :]).all()
    except np.linalg.LinAlgError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{name}: expected a symmetric, positive definite matrix (D, D) for each state, got shape {values.shape}: "
            f"{_brief(values)}. For independent columns, pass np.diag(variances)."
        )
