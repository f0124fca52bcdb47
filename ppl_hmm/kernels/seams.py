"""Joining the pieces of long sequences, so that they run side by side and need no steps-by-states table.

A piece needs the vector with which the one before it ends. Each stretch of pieces begins from a flat guess instead.
Afterwards the seams are checked in order, and a piece whose entry was wrong is run again from the right one. Most
chains forget their start within a piece, so few are rerun. A chain that never forgets is rerun whole: never wrong.
"""

from typing import NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.emitters import shift_down
from ppl_hmm.kernels.jit import Pointer, compile_methods, either_way, inlined, kernel
from ppl_hmm.kernels.plan import ROWS, Plan
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.sweeps import Chain, Kept, Piece, Tables, make_tables, rows_of
from ppl_hmm.kernels.threads import for_each_share
from ppl_hmm.kernels.transitions import Transitions, stride_of

_AGREE_WITHIN = 1e-11  # in logs, so relative; the recursion never widens such a difference
_MOST_KEPT = 2**22  # likelihoods, so that a pass's memory stays bounded


class Seams(NamedTuple):
    backward: bool
    entries: np.ndarray  # a row for each cut piece: as a rule, the logs of a vector over the states
    exits: np.ndarray
    totals: np.ndarray  # each piece's share of its sequence's log total
    kept: Kept


class Walker(Protocol):
    def run(self, share: int, chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> None:
        """Run a group from its entries, and record its exits and totals. Running it again must undo the last run."""


compile_methods(Walker)


@inlined
def leave(transitions: Transitions, piece: Piece, logs: Pointer, seams: Seams) -> float:
    """Record a cut piece's exit, shifted so that its largest is zero. Return the shift."""
    shift = shift_down(transitions.lanes, stride_of(transitions), logs)
    for state in range(transitions.states):
        seams.exits[piece.number, state] = logs[state]
    return shift


@inlined
def _feeder(piece: Piece, backward: bool) -> int:
    """The piece whose exit is this one's entry, or -1."""
    if backward:
        return -1 if piece.owned == piece.steps else piece.number + 1
    return -1 if piece.opens else piece.number - 1


@inlined
def _hand_over(seams: Seams, feeder: int, number: int) -> None:
    for state in range(seams.exits.shape[1]):
        seams.entries[number, state] = seams.exits[feeder, state]


@kernel
def walk_share(share: int, walker: Walker, chain: Chain, plan: Plan, seams: Seams, groups: int) -> None:
    """Run a share's first `groups` groups. Share -1 is the check of the seams."""
    tables, cut = make_tables(chain.transitions, plan.longest), len(plan.cut)
    for turn in range(groups if share >= 0 else cut):
        if share >= 0:
            index = groups - 1 - turn if seams.backward else turn
            group, before = plan.groups[share, index], index + 1 if seams.backward else index - 1
            for row in range(rows_of(group) if 0 <= before < groups and index < plan.stretch else 0):
                feeder = _feeder(group[row], seams.backward)
                for other in range(ROWS):
                    if plan.groups[share, before, other].number == feeder and plan.groups[share, before, other].steps:
                        _hand_over(seams, feeder, group[row].number)
        else:
            group = plan.cut[cut - 1 - turn if seams.backward else turn]
            feeder = _feeder(group[0], seams.backward)
            if feeder < 0 or _agree(seams, feeder, group[0].number):
                continue
            _hand_over(seams, feeder, group[0].number)
        walker.run(max(share, 0), chain, group, seams, tables)


@inlined
def _agree(seams: Seams, feeder: int, number: int) -> bool:
    used, right = at(seams.entries, number * seams.entries.shape[1]), at(seams.exits, feeder * seams.exits.shape[1])
    for state in range(seams.exits.shape[1]):
        if used[state] != right[state] and not abs(used[state] - right[state]) <= _AGREE_WITHIN:
            return False
    return True


_walk_shares = for_each_share(walk_share)


@either_way
def walk(walker: Walker, chain: Chain, plan: Plan, backward: bool, only_cut: bool) -> Seams:
    """Run the plan's pieces, or `only_cut` ones, until every seam is right."""
    return walk_with_seams(walker, chain, plan, backward, only_cut, chain.transitions.pi.shape[1], nothing_kept())


@either_way
def nothing_kept() -> Kept:
    return Kept(np.zeros((0, 0)), np.zeros(0))


@either_way
def room_to_keep(chain: Chain, plan: Plan) -> Kept:
    size = max(plan.longest, 1) * chain.transitions.pi.shape[1]
    pieces = min(len(plan.cut), _MOST_KEPT // size) if chain.emitter.is_dear() else 0
    return Kept(np.empty((pieces, size)), np.full(pieces, np.nan))


@either_way
def walk_with_seams(
    walker: Walker, chain: Chain, plan: Plan, backward: bool, only_cut: bool, width: int, kept: Kept
) -> Seams:
    shape = (len(plan.cut), width)
    seams = Seams(backward, np.zeros(shape), np.zeros(shape), np.zeros(len(plan.weights)), kept)
    groups = plan.stretch if only_cut else plan.groups.shape[1]
    if groups:
        _walk_shares(len(plan.groups), (walker, chain, plan, seams, groups))
    if len(plan.cut):
        walk_share(np.int64(-1), walker, chain, plan, seams, groups)
    return seams
