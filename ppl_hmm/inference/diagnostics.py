"""R-hat and bulk ESS, as ArviZ defines them, for many quantities at once: its own take milliseconds for each."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

from ppl_hmm.inference.output import Variables

GOOD_R_HAT = 1.01
GOOD_ESS = 400
GOOD_PARETO_K = 0.7
GOOD_KL = 1.0
_MOST_CHECKED = 600
_HELD: ContextVar[list[Warning] | None] = ContextVar("held", default=None)

Named = tuple[Variables, dict[str, list[Any]]]  # a posterior's variables and coordinates


class ConvergenceWarning(UserWarning):
    """A fit or a posterior cannot be trusted as it is."""


class DegenerateWarning(UserWarning):
    """The objective has no maximum, as a variance can shrink to zero."""


class SlowProgramWarning(UserWarning):
    """A program cannot be compiled, and runs in Python."""


@contextmanager
def held_warnings() -> Iterator[list[Warning]]:
    """The list of what `warn` is given on this thread, none of which is shown."""
    token = _HELD.set(held := list[Warning]())
    try:
        yield held
    finally:
        _HELD.reset(token)


def warn(message: str, category: type[Warning]) -> None:
    """Warn from the line that called into this package."""
    if (held := _HELD.get()) is not None:
        return held.append(category(message))
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("ppl_hmm", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class Entry(NamedTuple):
    """One number among a posterior's variables."""

    name: str = ""
    shape: tuple[int, ...] = ()
    number: int = 0

    def label(self, variables: Variables, coords: dict[str, list[Any]]) -> str:
        """As ArviZ's summaries write it."""
        places: Any = np.unravel_index(self.number, self.shape)
        if self.name in variables and variables[self.name][1].shape[2:] == self.shape:
            dims = variables[self.name][0][2:]
            places = [coords[dim][place] if dim in coords else place for dim, place in zip(dims, places)]
        return f"{self.name}[{', '.join(map(str, places))}]" if self.shape else self.name


class Diagnosis(NamedTuple):
    r_hat: float
    r_hat_of: Entry  # the one with the worst
    ess: float
    ess_of: Entry

    @property
    def is_good(self) -> bool:
        return self.r_hat < GOOD_R_HAT and self.ess > GOOD_ESS


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], 1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    flat = draws.reshape(len(draws), -1)
    size = flat.shape[1]
    shuffle = np.random.default_rng(0).permutation(size)  # so that ties are not broken by chain
    log_probs = np.empty(flat.shape)
    np.put_along_axis(
        log_probs, shuffle[flat[:, shuffle].argsort()], ndtri((np.arange(size) + 5 / 8) / (size + 1 / 4)), 1
    )
    return log_probs.reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within chains, and overall."""
    within = draws.var(-1, ddof=1).mean(-1)
    return within, within * (1 - 1 / draws.shape[-1]) + draws.mean(-1).var(-1, ddof=1)


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For draws (quantities, chains, draws), of which there are at least 8 in a chain."""
    draws = _split(draws)
    bulk, length = _normal_scores(draws), draws.shape[-1]
    tail = _normal_scores(np.abs(draws - np.median(draws, (1, 2), keepdims=True)))
    (within, overall), (tail_within, tail_overall) = _variances(bulk), _variances(tail)
    r_hat = np.sqrt(np.maximum(overall / within, tail_overall / tail_within))

    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(bulk - bulk.mean(-1, keepdims=True), size)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), size)[:, :length] / length
    correlation = 1 - (within[:, None] - covariance) / overall[:, None]
    correlation[:, 0] = 1
    # Geyer's estimate: add pairs of lags while they stay positive, and never let them rise.
    pairs = correlation[:, : length - 2 : 2] + correlation[:, 1 : length - 1 : 2]
    time = 2 * np.minimum.accumulate(np.maximum(pairs, 0), 1).sum(1) - 1
    return r_hat, bulk[0].size / np.maximum(time, 1 / np.log10(bulk[0].size))


def diagnose(values: dict[str, np.ndarray]) -> Diagnosis:
    """The worst R-hat and ESS among variables (chains, draws, ...). Of a large one, entries from all over it count."""
    columns, places = [], []
    for name, draws in values.items():
        flat = draws.reshape(*draws.shape[:2], -1)
        entries = np.arange(0, flat.shape[-1], flat.shape[-1] // _MOST_CHECKED + 1)
        picked = np.moveaxis(flat, -1, 0)[entries]
        varies = picked.min((1, 2)) < picked.max((1, 2))
        columns.append(picked[varies])
        places += [Entry(name, draws.shape[2:], entry) for entry in entries[varies]]
    if not places:
        return Diagnosis(1.0, Entry(), np.inf, Entry())
    if columns[0].shape[-1] < 8:
        return Diagnosis(np.inf, places[0], 0.0, places[0])
    r_hat, ess = r_hat_and_ess(np.concatenate(columns))
    return Diagnosis(float(r_hat.max()), places[r_hat.argmax()], float(ess.min()), places[ess.argmin()])


def shortfall(diagnosis: Diagnosis, named: Named) -> str:
    worst, least = diagnosis.r_hat_of.label(*named), diagnosis.ess_of.label(*named)
    return (
        f"This posterior is not reliable yet: the worst R-hat is {diagnosis.r_hat:.3f}, for {worst}, "
        f"and the least bulk ESS is {diagnosis.ess:.0f}, for {least} "
        f"(wanted: below {GOOD_R_HAT} and above {GOOD_ESS})."
    )


def explain(diagnosis: Diagnosis, named: Named, lp: np.ndarray, modes: int, idle_states: int, slow: str) -> str:
    """Why a posterior falls short, in plain words. `lp` is (chains, draws), and `slow` the remedy for slow mixing."""
    found = shortfall(diagnosis, named)
    if (lp.size < 2000 and diagnosis.ess > lp.size / 10) or lp.shape[1] < 8:
        return f"{found} {lp.size} draws are too few to tell. Ask for more draws."
    if diagnosis.r_hat > 1.1 and (modes > 1 or np.ptp(lp.mean(1)) > lp.std(1).mean()):
        return (
            f"{found} The posterior has several modes: the chains settled on different explanations of the data, not "
            "just different labels, and rarely move between them, so the modes' weights are unknown. Look at each "
            "chain, and choose among them with stronger priors, some labels or another number of states."
        )
    if idle_states:
        return (
            f"{found} {idle_states} of the states explain almost no data, so they are not identified. Try fewer states."
        )
    return (
        f"{found} The chains mix slowly, which happens when the data barely tell the states apart. "
        f"Try fewer states or stronger priors, or {slow}."
    )


def explain_divergences(diverging: np.ndarray, target_accept: float) -> str:
    if not diverging.any():
        return ""
    return (
        f"{diverging.sum()} of {diverging.size} draws diverged (see sample_stats.diverging), so NUTS may have missed "
        f"part of the posterior. Try target_accept={1 - (1 - target_accept) / 4:.3g}, stronger priors, or for a "
        "hierarchy its non-centred form."
    )


def explain_approximation(pareto_k: float, kl: float, modes: int) -> str:
    found = [f"its Pareto k is {pareto_k:.2f} (wanted: below {GOOD_PARETO_K})"] if pareto_k >= GOOD_PARETO_K else []
    if kl == np.inf:
        found.append("some of its draws are impossible under the model")
    elif kl >= GOOD_KL:
        found.append(f"its KL divergence from the posterior is {kl:.3g} (wanted: below {GOOD_KL:g})")
    found += [f"it covers only the best of {modes} modes of similar height"] if modes > 1 else []
    return f'This approximation is not reliable: {" and ".join(found)}. Use method="nuts".' if found else ""
