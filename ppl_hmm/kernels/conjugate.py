"""The families with closed-form updates: how parameters score the data, and how counts update them.

All parameters lie in one matrix, `theta`, with a row for each state: pi, the row of A, then the emission's.
EM and Gibbs share each update. Without a generator it takes the mode, and with one it draws. A prior is given
as what it adds to the counts, which differs between the two; a negative number marks a fixed parameter.

Paths and parameters hold each other back, so plain Gibbs creeps. With `relax` between 0 and 1, a parameter is
overrelaxed: it jumps to the far side of its conditional distribution, which stays the same. That halves the sweeps.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.emitters import Codes, Emitter, Table, make_table, read_only
from ppl_hmm.kernels.floats import KINDS
from ppl_hmm.kernels.gaussian import Gaussians, make_gaussians, square_at
from ppl_hmm.kernels.jit import Pointer, compile_methods, inner, small
from ppl_hmm.kernels.matrices import cholesky, cross, invert_lower, transposed
from ppl_hmm.kernels.moves import Lanes
from ppl_hmm.kernels.simd import at

Random = np.random.Generator | None

FIXED = -1.0
_NO_BLUR = np.zeros((0, 0))
_TINY = 1e-300  # a draw is never exactly zero, which would call possible data impossible


class Observations(Protocol):
    def emitter(self, lanes: Lanes, theta: np.ndarray) -> Emitter: ...

    def condensed(self, counts: np.ndarray, first: int) -> np.ndarray:
        """`counts`, with the emitter's rows from `first` on turned into statistics that all data lay out alike."""


class Prior(Protocol):
    def update(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        """Update from condensed statistics. Return the weight of a state whose variance collapsed, or zero."""

    def log_density(self, theta: np.ndarray) -> float:
        """Up to a constant."""


compile_methods(Observations, allocating=("emitter", "condensed"))
compile_methods(Prior, allocating=("update", "log_density"))


@small
def _log_gamma_draw(shape: float, current: float, rng: np.random.Generator, relax: float) -> float:
    """The log of a draw from Gamma(shape), or of a move from `current` that leaves that distribution as it is."""
    if relax == 0 or shape < 10:
        draw = np.log(rng.standard_gamma(shape + (shape < 1)))
        return draw + np.log1p(-rng.random()) / shape if shape < 1 else draw  # draws of a small shape would underflow
    # The cube root is almost Normal. Reflect it through that Normal's mean, and let Metropolis correct the "almost".
    mean, scale, old = np.cbrt(shape - 1 / 3), np.cbrt(shape - 1 / 3) / np.sqrt(9 * shape - 3), np.cbrt(current)
    new = mean - relax * (old - mean) + scale * np.sqrt(1 - relax * relax) * rng.standard_normal()
    gain = (
        (3 * shape - 1) * np.log(new / old)
        - new**3
        + current
        + ((new - mean) ** 2 - (old - mean) ** 2) / (2 * scale**2)
    )
    return 3 * np.log(new if np.log(rng.random()) < gain else old)


@small
def update_chances(
    added: np.ndarray, counts: Pointer, apart: int, chances: Pointer, step: int, rng: Random, relax: float
) -> None:
    """Update a probability vector under a Dirichlet prior. Its free entries share what the fixed ones leave."""
    mass, total, peak = 1.0, 0.0, -np.inf
    for index in range(len(added)):
        if added[index] < 0:
            mass -= chances[index * step]
        else:
            total += added[index] + counts[index * apart]
    if total <= 0:  # nothing is free, or nothing was seen and there is no prior
        return
    if rng is not None:
        # A Dirichlet is independent gammas over their sum. Drawing that sum gives the gammas behind the current values.
        size = rng.standard_gamma(total) / mass if relax else 0.0
        for index in range(len(added)):
            if added[index] >= 0:
                shape = added[index] + counts[index * apart]
                chances[index * step] = _log_gamma_draw(shape, size * chances[index * step], rng, relax)
                peak = max(peak, chances[index * step])
        total = 0.0
        for index in range(len(added)):
            if added[index] >= 0:
                chances[index * step] = max(np.exp(chances[index * step] - peak), _TINY)
                total += chances[index * step]
    for index in range(len(added)):
        if added[index] >= 0:
            weight = added[index] + counts[index * apart] if rng is None else chances[index * step]
            chances[index * step] = weight / total * mass


@small
def log_density_of_chances(added: np.ndarray, chances: Pointer, step: int, is_drawn: bool) -> float:
    total = 0.0
    for index in range(len(added)):
        power = added[index] - is_drawn
        if power != 0 and added[index] >= 0:
            total += power * np.log(chances[index * step])
    return total


@inner
def _emission_of(theta: np.ndarray, state: int) -> Pointer:
    return at(theta, state * theta.shape[1] + 1 + len(theta))


@small
def _with_rows(counts: np.ndarray, first: int, rows: int) -> np.ndarray:
    """The `first` rows of `counts`, and then `rows` of zeros."""
    found = np.zeros((first + rows, counts.shape[1]))
    for index in range(first * counts.shape[1]):
        at(found, index)[0] = at(counts, index)[0]
    return found


class Symbols(NamedTuple):
    codes: Codes
    symbols: np.ndarray  # the symbol that each code stands for, or `width` for none
    width: int

    def emitter(self, lanes: Lanes, theta: np.ndarray) -> Table:
        logs = np.zeros((len(self.symbols) + 1, len(theta)))
        for code in range(len(self.symbols)):
            for state in range(len(theta) if self.symbols[code] < self.width else 0):
                logs[code, state] = np.log(_emission_of(theta, state)[self.symbols[code]])
        return make_table(lanes, self.codes, logs, self.codes)

    def condensed(self, counts: np.ndarray, first: int) -> np.ndarray:
        """A row for each symbol, and one for none."""
        found = _with_rows(counts, first, self.width + 1)
        for code in range(len(self.symbols)):
            for state in range(counts.shape[1]):
                found[first + self.symbols[code], state] += counts[first + code, state]
        return found


class DirichletPrior(NamedTuple):
    added: np.ndarray  # (K, symbols)
    is_drawn: bool  # whether `added` is the concentration itself, and so one more than the density's power

    def update(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        for state in range(len(theta)):
            update_chances(
                self.added[state], at(sums, state), sums.shape[1], _emission_of(theta, state), np.int64(1), rng, relax
            )
        return 0.0

    def log_density(self, theta: np.ndarray) -> float:
        total = 0.0
        for state in range(len(theta)):
            total += log_density_of_chances(self.added[state], _emission_of(theta, state), np.int64(1), self.is_drawn)
        return total


class Counts(NamedTuple):
    codes: Codes
    values: np.ndarray  # the count that each code stands for
    log_factorials: np.ndarray

    def emitter(self, lanes: Lanes, theta: np.ndarray) -> Table:
        logs = np.zeros((len(self.values) + 1, len(theta)))
        for state in range(len(theta)):
            rate = _emission_of(theta, state)[0]
            log_rate = np.log(rate)
            for row in range(len(self.values)):
                count = self.values[row]
                logs[row, state] = (count * log_rate if count else 0.0) - rate - self.log_factorials[row]
        return make_table(lanes, self.codes, logs, self.codes)

    def condensed(self, counts: np.ndarray, first: int) -> np.ndarray:
        """The steps, and the events."""
        found = _with_rows(counts, first, np.int64(2))
        for code in range(len(self.values)):
            for state in range(counts.shape[1]):
                found[first, state] += counts[first + code, state]
                found[first + 1, state] += counts[first + code, state] * self.values[code]
        return found


class GammaPrior(NamedTuple):
    events: np.ndarray  # (K,)
    exposure: np.ndarray  # (K,)
    is_drawn: bool

    def update(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        for state in range(len(theta)):
            events, exposure = self.events[state] + sums[1, state], self.exposure[state] + sums[0, state]
            if self.events[state] >= 0 and exposure > 0:
                rate = _emission_of(theta, state)
                if rng is not None:
                    events = max(np.exp(_log_gamma_draw(events, rate[0] * exposure, rng, relax)), _TINY * exposure)
                rate[0] = events / exposure
        return 0.0

    def log_density(self, theta: np.ndarray) -> float:
        total = 0.0
        for state in range(len(theta)):
            rate, power = _emission_of(theta, state)[0], self.events[state] - self.is_drawn
            if self.events[state] >= 0:
                total += (power * np.log(rate) if power else 0.0) - self.exposure[state] * rate
        return total


class Measurements(NamedTuple):
    """As in `Gaussians`."""

    memory: np.ndarray
    kind: int
    size: int
    partial: bool | None
    blur: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """(steps, D), in their own type."""
        return self.memory.view(KINDS[self.kind])

    def __reduce__(self) -> tuple[Any, ...]:
        return measurements_of, (self.values, self.partial, self.blur)

    def emitter(self, lanes: Lanes, theta: np.ndarray) -> Gaussians:
        return make_gaussians(lanes, self, theta, 1 + len(theta))

    def condensed(self, counts: np.ndarray, first: int) -> np.ndarray:
        return counts


def measurements_of(values: np.ndarray, partial: bool | None, blur: np.ndarray = _NO_BLUR) -> Measurements:
    return Measurements(read_only(values.view(np.uint8)), KINDS.index(values.dtype), values.shape[1], partial, blur)


class GaussianPrior(NamedTuple):
    """Independent priors: Normal on the mean and inverse Wishart on the covariance. Each is updated given the other."""

    free_mean: np.ndarray  # (K,)
    mean: np.ndarray  # (K, D)
    precision: np.ndarray  # (K, D, D)
    degrees: np.ndarray  # (K,) of freedom
    scatter: np.ndarray  # (K, D, D)
    least_scale: np.ndarray  # (D,): a smaller standard deviation has collapsed
    uncounted: float  # what the density's power has beyond `degrees`

    def update(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        size, collapsed = self.mean.shape[1], 0.0
        for state in range(len(theta)):
            row, weight, shift = _emission_of(theta, state), sums[0, state], np.zeros((size, 1))
            if rng is None and weight + max(self.degrees[state], 0.0) + self.precision[state, 0, 0] < 1e-12:
                continue
            # The joint mode takes a few rounds, unless the mean has no prior and so ignores the covariance.
            for _ in range(100 if rng is None and self.precision[state, 0, 0] > 0 else 1):
                before = square_at(at(row, size), size)
                if self.free_mean[state]:
                    shift = _shift_of_mean(self, sums, state, row, rng, relax)
                if self.degrees[state] >= 0 and not _update_covariance(self, sums, state, row, shift, rng):
                    collapsed = max(collapsed, weight)
                change = 0.0
                for a in range(size):
                    change = max(change, abs(row[size + a * size + a] / before[a, a] - 1))
                if change <= 1e-9:
                    break
            for a in range(size):
                row[a] += shift[a, 0]
        return collapsed

    def log_density(self, theta: np.ndarray) -> float:
        size, total = self.mean.shape[1], 0.0
        for state in range(len(theta)):
            row, mean = _emission_of(theta, state), self.mean[state]
            for a in range(size):
                for b in range(size):
                    total -= 0.5 * (row[a] - mean[a]) * self.precision[state, a, b] * (row[b] - mean[b])
            if self.degrees[state] > 0:
                whitener = _whitener(row, size)
                precision = cross(whitener, whitener)
                for a in range(size):
                    total += (self.degrees[state] + self.uncounted) * np.log(whitener[a, a])
                    for b in range(size):
                        total -= 0.5 * self.scatter[state, a, b] * precision[a, b]
        return total


@small
def _whitener(row: Pointer, size: int) -> np.ndarray:
    return invert_lower(cholesky(square_at(at(row, size), size)))


@small
def _shift_of_mean(
    prior: GaussianPrior, sums: np.ndarray, state: int, row: Pointer, rng: Random, relax: float
) -> np.ndarray:
    """The new mean less the old, about which the sums were taken."""
    size = prior.mean.shape[1]
    pull = np.zeros((size, 1))
    if prior.precision[state, 0, 0] == 0:  # with no prior it is the weighted mean, whatever the covariance
        for a in range(size):
            pull[a, 0] = sums[1 + a, state] / sums[0, state]
        return pull
    whitener = _whitener(row, size)
    precision = cross(whitener, whitener)
    for a in range(size):
        for b in range(size):
            pull[a, 0] += precision[a, b] * sums[1 + b, state]
            pull[a, 0] += prior.precision[state, a, b] * (prior.mean[state, b] - row[b])
            precision[a, b] = precision[a, b] * sums[0, state] + prior.precision[state, a, b]
    root = invert_lower(cholesky(precision))
    whitened = cross(transposed(root), pull)
    if rng is not None:
        for a in range(size):
            whitened[a, 0] += relax * whitened[a, 0] + np.sqrt(1 - relax * relax) * rng.standard_normal()
    return cross(root, whitened)


@small
def _update_covariance(
    prior: GaussianPrior, sums: np.ndarray, state: int, row: Pointer, shift: np.ndarray, rng: Random
) -> bool:
    """Return False, and leave the covariance as it was, if the new one would be singular."""
    size, weight = len(shift), sums[0, state]
    count, scatter = weight + prior.degrees[state], np.zeros((size, size))
    for a in range(size):
        for b in range(a + 1):
            moved = (
                weight * shift[a, 0] * shift[b, 0] - shift[a, 0] * sums[1 + b, state] - shift[b, 0] * sums[1 + a, state]
            )
            scatter[a, b] = scatter[b, a] = sums[1 + size + a * size + b, state] + moved + prior.scatter[state, a, b]
    if rng is not None:
        bartlett = np.zeros((size, size))
        for a in range(size):
            bartlett[a, a] = max(np.sqrt(2 * rng.standard_gamma((count - a) / 2)), 1e-100)
            for b in range(a):
                bartlett[a, b] = rng.standard_normal()
        root = cross(transposed(invert_lower(bartlett)), transposed(cholesky(scatter)))
        scatter, count = cross(root, root), 1.0
    lower = cholesky(scatter)
    for a in range(size):
        if not lower[a, a] ** 2 > max(count * prior.least_scale[a] ** 2, 1e-12 * scatter[a, a]):
            return False
    for index in range(size * size):
        row[size + index] = at(scatter, index)[0] / count
    return True
