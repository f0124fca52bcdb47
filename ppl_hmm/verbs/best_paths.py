"""Paths in order of probability: the k best, or every one."""

import heapq
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.chain.declaration import as_square
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model, bind_one
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.limits import check_count, check_size
from ppl_hmm.engine.results import Path
from ppl_hmm.kernels.held_out import log_probs_of
from ppl_hmm.kernels.jit import helper, kernel
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.exact import best_of_chain

MOST_PATHS = 2**20


class Trellis(NamedTuple):
    """Every term of a path's log-probability. All sequences lie end to end, as if they were one."""

    log_probs: np.ndarray  # (steps, K): the emission and any label, and pi where a sequence starts
    log_A: np.ndarray  # (matrices, K, K). The last is all zeros, and leads into each start
    which: np.ndarray  # the matrix that leads into each step, and past the end
    weights: np.ndarray  # of each step's sequence


def trellis_of(bound: BoundChain) -> Trellis:
    transitions, steps = bound.chain.transitions, bound.steps
    count, starts = len(steps.values), steps.offsets[:-1][steps.lengths > 0]
    log_probs = bound.table()
    log_probs[:] = log_probs_of(bound.chain, count)[:, : transitions.states]
    log_probs[starts] += transitions.log_pi[steps.lengths > 0] if len(transitions.log_pi) > 1 else transitions.log_pi
    which = np.append(transitions.which if len(transitions.which) else np.zeros(count, np.int64), len(transitions.A))
    which[starts] = len(transitions.A)
    A = as_square(transitions.A, transitions.targets)
    with np.errstate(divide="ignore"):
        log_A = np.log(np.concatenate([A, np.ones_like(A[:1])]))
    weights = np.ones(count) if steps.weights is None else np.repeat(steps.weights, steps.lengths)
    return Trellis(log_probs, log_A, which, weights)


@obeying_progress
def best_paths(
    model: Model, data: Data, params: Any = None, *, k: int = 5, chain: str | None = None, progress: bool | None = None
) -> list[Path]:
    """The `k` most probable paths, best first, each as `viterbi` returns it; fewer if fewer are possible.

    For several sequences these are the best joint paths. Each path after the first takes time in steps times states.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical([[0.8, 0.2], [0.2, 0.8]]))
    >>> [found.path.tolist() for found in ph.best_paths(coins, [0, 0, 1], k=3)]
    [[0, 0, 0], [0, 0, 1], [1, 1, 1]]
    """
    check_count("k", k)
    bound = bind_one("best_paths", model, data, params, chain, as_logs=True)
    count, states = len(bound.steps.values), bound.chain.transitions.states
    check_size("The table of paths", (min(k, states ** min(count, 64)), count))
    found, trellis = [best_of_chain(bound)], trellis_of(bound)
    best = _best_prefixes(trellis)

    # Any path is an earlier one with a single detour: the same after some step, another state there, and the best
    # way into that state before. Detours go ever earlier, so no path is reached twice. A path queues only its
    # cheapest detour not yet taken.
    queue: list[tuple[float, int, int, float, int]] = []

    def offer(number: int, before: int, last_loss: float, last_place: int) -> None:
        loss, place = _next_detour(trellis, best, found[number].path, before, last_loss, last_place)
        if place >= 0:
            heapq.heappush(queue, (loss - found[number].log_prob, number, before, loss, place))

    offer(0, count, -1.0, -1)
    while queue and len(found) < k:
        _, number, before, loss, place = heapq.heappop(queue)
        origin, (step, state) = found[number], divmod(place, states)
        log_probs = origin._log_probs.copy()
        log_probs[np.searchsorted(bound.steps.offsets, step, "right") - 1] -= loss
        path = _with_detour(trellis, best, origin.path, step, state)
        found.append(replace(origin, path=path, log_prob=origin.log_prob - loss, _log_probs=log_probs))
        offer(number, before, loss, place)
        offer(len(found) - 1, step, -1.0, -1)
    return [replace(each, path=bound.space.path(each.path)) for each in found]


@helper
def _best_origin(trellis: Trellis, best: np.ndarray, step: int, state: int) -> tuple[int, float]:
    """The state at the step before from which to enter `state`, and the score on arriving."""
    origin, peak, matrix = 0, -np.inf, trellis.which[step]
    for other in range(best.shape[1]):
        score = best[step - 1, other] + trellis.log_A[matrix, other, state]
        if score > peak:
            origin, peak = other, score
    return origin, peak


@kernel
def _best_prefixes(trellis: Trellis) -> np.ndarray:
    """(steps, K): the score of the best path up to each step and state, less the largest at that step."""
    best = trellis.log_probs.copy()
    for step in range(len(best)):
        peak = -np.inf
        for state in range(best.shape[1]):
            best[step, state] += _best_origin(trellis, best, step, state)[1] if step else 0.0
            peak = max(peak, best[step, state])
        for state in range(best.shape[1]):
            best[step, state] -= peak
    return best


@kernel
def _next_detour(
    trellis: Trellis, best: np.ndarray, path: np.ndarray, before: int, last_loss: float, last_place: int
) -> tuple[float, int]:
    """The least (loss, step * K + state) above the last one, among the steps `before`; or a place of -1."""
    least, found, states = np.inf, -1, best.shape[1]
    for step in range(before):
        matrix, onto = trellis.which[step + 1], path[min(step + 1, len(path) - 1)]
        kept = best[step, path[step]] + trellis.log_A[matrix, path[step], onto]
        for state in range(states):
            score = best[step, state] + trellis.log_A[matrix, state, onto]
            if state != path[step] and score > -np.inf:
                loss, place = max(kept - score, 0.0) * trellis.weights[step], step * states + state
                if loss < least and (loss > last_loss or (loss == last_loss and place > last_place)):
                    least, found = loss, place
    return least, found


@kernel
def _with_detour(trellis: Trellis, best: np.ndarray, origin: np.ndarray, step: int, state: int) -> np.ndarray:
    path = origin.copy()
    path[step] = state
    for later in range(step, 0, -1):
        path[later - 1] = _best_origin(trellis, best, later, path[later])[0]
        if path[later - 1] == origin[later - 1]:  # from here back, the origin is a best way in already
            break
    return path


@obeying_progress
def all_paths(
    model: Model, data: Data, params: Any = None, *, chain: str | None = None, progress: bool | None = None
) -> pd.DataFrame:
    """Every path by brute force, best first, impossible ones too. Refused beyond 2**20 paths.

    The columns are `path` (a tuple of state names), `joint` and `log_joint` for p(data, path), and `posterior` for
    p(path | data).

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(["a", "b"], [0.5, 0.5], [[1, 0], [0.5, 0.5]], ph.Categorical([[0.8, 0.2], [0.4, 0.6]]))
    >>> ph.all_paths(coins, [0, 0])[["path", "joint"]]
         path  joint
    0  (a, a)   0.32
    1  (b, a)   0.08
    2  (b, b)   0.04
    3  (a, b)   0.00
    """
    bound = bind_one("all_paths", model, data, params, chain)
    count, states = len(bound.steps.values), len(bound.states)
    if states ** min(count, 64) > MOST_PATHS:
        raise ValueError(
            f"data: {count:,} steps in {states} states make about 10^{count * math.log10(states):.0f} paths, past the "
            f"limit of {MOST_PATHS:,}. Pass at most {int(math.log2(MOST_PATHS) / math.log2(states))} steps, or use "
            "ph.best_paths for the likeliest and ph.log_likelihood for their sum."
        )
    if bound.log_likelihoods().min() == -np.inf:
        bound.refuse_impossible()
    trellis = trellis_of(bound)
    paths = np.arange(states**count)[:, None] // states ** np.arange(count)[::-1] % states
    log_joint, reached = np.zeros(len(paths)), np.zeros(len(paths), np.int64)
    is_owner = bound.space.path(np.arange(bound.chain.transitions.states)) == np.arange(states)[:, None]
    for step, (log_probs, weight) in enumerate(zip(trellis.log_probs, trellis.weights)):
        terms = trellis.log_A[trellis.which[step]] + log_probs
        terms[terms > -np.inf] *= weight
        into = np.where(is_owner, terms[:, None], -np.inf)  # of the chain's states, at most one continues a path
        log_joint += into.max(-1)[reached, paths[:, step]]
        reached = into.argmax(-1)[reached, paths[:, step]]
    order = np.argsort(-log_joint, kind="stable")
    odds = np.exp(log_joint[order] - log_joint.max())
    log_joint = log_joint[order] + (bound.rest() if bound.rest else 0.0)
    names = np.fromiter(bound.states, object)[paths[order]]
    with np.errstate(over="ignore"):  # a density can be past the largest float
        joint = np.exp(log_joint)
    return pd.DataFrame(
        {
            "path": list(map(tuple, names.tolist())),
            "joint": joint,
            "posterior": odds / odds.sum(),
            "log_joint": log_joint,
        }
    )
