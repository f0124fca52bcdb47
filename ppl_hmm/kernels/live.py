"""Filtering a block of steps from where the last one ended, at each draw.

`entries` (draws, K) are the log probabilities of the block's first step, or with `transitions_first` of the one before.
`A` is (draws, 1 or steps, K, columns) with its `targets`, and `log_probs` are (draws, steps, stride).
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.held_out import whole_piece
from ppl_hmm.kernels.jit import Pointer, helper, kernel
from ppl_hmm.kernels.plan import PIECE, ROWS
from ppl_hmm.kernels.seams import Seams, nothing_kept
from ppl_hmm.kernels.simd import aligned, at, keep_alive, load, splat, store
from ppl_hmm.kernels.sweeps import Chain, log_sweep, make_tables, softmax_of_sum
from ppl_hmm.kernels.transitions import Lanes, Transitions, make_transitions

_LEAST_SKIMMED = 64  # steps; fewer would not repay the call
_SPAN = 128  # steps of a piece


class Filtered(NamedTuple):
    logs: np.ndarray  # (draws, last steps, K): of the filtered probabilities
    probs: np.ndarray  # (steps, K): their mean over the draws
    totals: np.ndarray  # each draw's log-likelihood
    possible: int  # how many steps come before the first impossible one


def filter_block(
    lanes: Lanes,
    entries: np.ndarray,
    transitions_first: bool,
    A: np.ndarray,
    targets: np.ndarray,
    log_probs: np.ndarray,
    kept: int,
) -> Filtered:
    """Only the last `kept` steps need their logs, so those before them go in scaled probabilities."""
    if (head := log_probs.shape[1] - kept) >= _LEAST_SKIMMED:
        exits, probs, totals = _skim(lanes, entries, transitions_first, A, targets, log_probs, head)
        later = A if A.shape[1] == 1 else A[:, head:].copy()
        tail = Filtered(*pass_messages(lanes, exits, False, later, targets, log_probs[:, head:].copy(), False))
        if tail.possible == kept:
            return Filtered(tail.logs, np.concatenate([probs, tail.probs]), totals + tail.totals, head + kept)
    return Filtered(*pass_messages(lanes, entries, transitions_first, A, targets, log_probs, False))


class _Scored(NamedTuple):
    """An emitter of one draw's scores, after `lead` steps that have been scored already."""

    log_probs: np.ndarray
    lead: Any

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        stride = self.log_probs.shape[1]
        first = (start - self.lead) * stride
        for place in range(0, count * stride, len(lanes)):
            store(out, place, splat(lanes, 0.0) if first + place < 0 else load(lanes, self.log_probs, first + place))

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan


@helper
def _transitions_of(lanes: Lanes, A: np.ndarray, targets: np.ndarray, lead: int) -> Transitions:
    which = np.zeros(lead + len(A) if len(A) > 1 else 0, np.int64)
    for step in range(lead, len(which)):
        which[step] = step - lead
    return make_transitions(lanes, np.zeros((0, A.shape[1])), A, targets, which, np.bool_(False))


@kernel
def _skim(
    lanes: Lanes,
    entries: np.ndarray,
    transitions_first: bool,
    A: np.ndarray,
    targets: np.ndarray,
    log_probs: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the logs that arrive after `count` steps, those steps' mean probabilities, and their log-likelihoods."""
    (draws, states), stride, lead = entries.shape, log_probs.shape[2], np.int64(transitions_first)
    exits, mean, totals = np.zeros((draws, states)), np.zeros((count, states)), np.zeros(draws)
    probs, group, logs = np.zeros((lead + count, states)), np.zeros(ROWS, PIECE), np.zeros((1, stride))
    # Each piece leaves where the next one enters.
    seams, piece = Seams(False, logs, logs, np.zeros(1), nothing_kept()), group[0]
    for draw in range(draws):
        emitter: Any = _Scored(log_probs[draw], lead)
        chain = Chain(_transitions_of(lanes, A[draw], targets, lead), emitter, np.zeros(0, np.int16))
        tables = make_tables(chain.transitions, _SPAN + 1)
        for state in range(stride):
            logs[0, state] = entries[draw, state] if state < states else -np.inf
        for start in range(0, lead + count, _SPAN):
            piece.start, piece.owned = start, min(_SPAN, lead + count - start)
            piece.steps = piece.owned + 1
            Summing(probs).run(0, chain, group, seams, tables)
            totals[draw] += seams.totals[0]
        for state in range(states):
            exits[draw, state] = logs[0, state]
        for index in range(mean.size):
            at(mean, index)[0] += at(probs, lead * states + index)[0] * (1 / draws)
        keep_alive(tables)
    return exits, mean, totals


@kernel
def pass_messages(
    lanes: Lanes,
    entries: np.ndarray,
    transitions_first: bool,
    A: np.ndarray,
    targets: np.ndarray,
    log_probs: np.ndarray,
    backward: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The fields of `Filtered`, all in logs. Going `backward`, its `logs` are log beta up to a constant."""
    (draws, count, stride), states, lead = log_probs.shape, entries.shape[1], np.int64(transitions_first)
    piece, size = whole_piece(0, lead + count, 0, 0), (lead + count) * stride
    memory = aligned(2 * size + 2 * stride + lead + count)
    scored, arrived, spare = at(memory, 0), at(memory, size), at(memory, 2 * size)
    logs, mean, totals, possible = np.empty((draws, count, states)), np.zeros((count, states)), np.zeros(draws), count
    for draw in range(draws):
        _Scored(log_probs[draw], lead).score(lanes, states, 0, lead + count, scored)
        transitions = _transitions_of(lanes, A[draw], targets, lead)
        shifts, level = log_sweep(transitions, piece, entries[draw : draw + 1], scored, arrived, spare, backward), 0.0
        for step in range(count):
            vector, emitted = at(arrived, (lead + step) * stride), at(scored, (lead + step) * stride)
            total = softmax_of_sum(lanes, stride, vector, emitted, spare)
            level += shifts[lead + step - 1] if lead + step and not backward else 0.0
            totals[draw], possible = level + total, possible if total > -np.inf else min(possible, step)
            for state in range(states):
                logs[draw, step, state] = vector[state] if backward else vector[state] + emitted[state] - total
                mean[step, state] += spare[state] / draws
    keep_alive(memory)
    return logs, mean, totals, possible
