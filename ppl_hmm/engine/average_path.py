"""Which of some paths is the most probable on average over a posterior's draws."""

from collections.abc import Iterable

import numpy as np

from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.kernels.forward import forward
from ppl_hmm.kernels.held_out import log_probs_of


def likeliest(paths: np.ndarray, chains: Iterable[BoundChain]) -> np.ndarray:
    """For each sequence, the one of `paths` (count, steps) with the greatest mean of p(path | data, draw).

    They are in the chains' own states. Only the steps at which they differ are scored for each.
    """
    differs = (paths != paths[0]).any(0)
    steps, total = np.flatnonzero(differs | np.roll(differs, 1)), -np.inf
    shared = np.setdiff1d(np.arange(paths.shape[1]), steps, assume_unique=True)
    for bound in chains:
        table, (sequence, place) = log_probs_of(bound.chain, paths.shape[1]), bound.steps.positions()
        logs = _log_terms(bound, table, paths, steps, sequence, place)
        logs += _log_terms(bound, table, paths[:1], shared, sequence, place)
        evidence = bound.by_sequence(forward(bound.chain, bound.plan()))
        total = np.logaddexp(total, logs - np.where(evidence > -np.inf, evidence, 0.0))
    return paths[np.argmax(total, 0)[sequence], np.arange(paths.shape[1])]


@np.errstate(divide="ignore")
def _log_terms(
    bound: BoundChain, table: np.ndarray, paths: np.ndarray, steps: np.ndarray, sequence: np.ndarray, place: np.ndarray
) -> np.ndarray:
    """(paths, sequences): what these steps, and the moves into them, add to log p(path, data)."""
    moves, now, before, own = bound.chain.transitions, paths[:, steps], paths[:, steps - 1], sequence[steps]
    matrix, column = moves.which[steps] if len(moves.which) else 0, moves.columns[now] if len(moves.targets) else now
    entering = np.where(
        place[steps], np.log(moves.A[matrix, before, column]), moves.log_pi[own % len(moves.log_pi), now]
    )
    count = bound.steps.count
    cells = np.arange(len(paths))[:, None] * count + own
    return (
        np.bincount(cells.ravel(), (entering + table[steps, now]).ravel(), len(paths) * count).reshape(-1, count) * 1.0
    )
