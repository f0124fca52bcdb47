"""How the steps are divided: into pieces that fit in cache, groups of pieces run side by side, and threads' shares.

A short sequence is one piece. A long one is cut into pieces that overlap by a step, and seams.py joins them.
A plan depends on the data's shape alone, never on the number of threads, so neither do the results.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.transitions import Transitions, stride_for

ROWS = 4

PIECE = np.dtype(
    [
        ("start", np.int64),
        ("steps", np.int64),  # 0 for an idle row
        ("owned", np.int64),  # one less than `steps` where the last step begins the next piece
        ("opens", np.int64),  # whether it begins its sequence
        ("sequence", np.int64),
        ("number", np.int64),  # cut pieces come first, in the order of their steps
        ("weight", np.float64),
    ]
)


class Plan(NamedTuple):
    groups: np.ndarray  # (shares, groups, ROWS) pieces, longest first within a group
    cut: np.ndarray  # (cut pieces, ROWS): each alone in a group
    stretch: int  # how many groups at the front of each share hold cut pieces
    longest: int
    sequences: np.ndarray  # of each piece, by number
    weights: np.ndarray  # of each piece, by number
    heaviest: int  # the largest weight of a cut piece


def rows_for(transitions: Transitions) -> int:
    """Where A changes from step to step, pieces cannot share it, and so cannot run side by side."""
    return 1 if len(transitions.which) else ROWS


def make_plan(
    starts: np.ndarray, lengths: np.ndarray, weights: np.ndarray, states: int, *, in_order: bool, rows: int = ROWS
) -> Plan:
    """Plan a pass over sequences. `in_order` keeps to one thread and guesses no seam."""
    stride, steps = stride_for(states), int(lengths.sum())
    most_whole = max(256, 2**18 // stride) if in_order else min(4096, max(256, 2**17 // stride))
    # Seams and tables then both take memory that grows as the square root of the steps.
    span = most_whole if in_order else max(128, math.isqrt(steps) // 4)
    too_small = steps * (stride * stride / 16 + stride / 2 + 8) < 4e5  # in cycles, against the cost of waking a thread
    shares = 1 if in_order or too_small or rows == 1 else min(16, max(2, 1 << (steps >> 16).bit_length()))

    long = np.flatnonzero(lengths > most_whole)
    short = np.argsort(-np.minimum(lengths, most_whole + 1).astype(np.int32 if in_order else np.int16), kind="stable")
    short = short[len(long) : np.count_nonzero(lengths)]
    counts = (lengths[long] - 2) // span + 1
    cut = int(counts.sum())
    sequences = np.concatenate([np.repeat(long, counts), short])
    skipped = np.zeros(len(sequences), np.int64)
    skipped[:cut] = (np.arange(cut) - np.repeat(counts.cumsum() - counts, counts)) * span

    pieces = np.zeros(len(sequences) + 1, PIECE)  # the last stays idle, and number -1 picks it
    used, left = pieces[:-1], lengths[sequences] - skipped
    used["start"], used["opens"], used["sequence"] = starts[sequences] + skipped, skipped == 0, sequences
    used["number"], used["weight"], used["steps"], used["owned"] = np.arange(len(used)), weights[sequences], left, left
    continued = np.flatnonzero(left[:cut] > span + 1)
    used["steps"][continued], used["owned"][continued] = span + 1, span

    # Each row of a share works through a stretch of consecutive cut pieces; whole sequences are dealt out in turn.
    columns = 1 if in_order else rows
    stretch = -(-cut // (shares * columns))
    stretches = _numbers(0, cut, (shares, columns, stretch)).transpose(0, 2, 1)
    stretches = np.take_along_axis(stretches, np.argsort(-pieces["steps"][stretches], kind="stable"), -1)
    dealt = _numbers(cut, len(used), (-(-len(short) // (shares * rows)), shares, rows)).transpose(1, 0, 2)
    numbers = np.full((shares, stretch + dealt.shape[1], ROWS), -1)
    numbers[:, :stretch, :columns], numbers[:, stretch:, :rows] = stretches, dealt
    alone = np.full((cut, ROWS), -1)
    alone[:, 0] = np.arange(cut)
    longest, heaviest = int(pieces["steps"].max()), int(min(weights[long].max(initial=0), 2**62))
    return Plan(pieces.take(numbers), pieces.take(alone), stretch, longest, sequences, weights[sequences], heaviest)


def _numbers(first: int, stop: int, shape: tuple[int, int, int]) -> np.ndarray:
    numbers = np.arange(first, first + math.prod(shape))
    numbers[stop - first :] = -1
    return numbers.reshape(shape)
