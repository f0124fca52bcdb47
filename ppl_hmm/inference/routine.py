"""A chain's log-likelihood as one instruction on a tape: the kernels' forward-backward, called without Python."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.kernels.emitters import Codes, codes_of, make_table
from ppl_hmm.kernels.forward_backward import count_pitch, forward_backward
from ppl_hmm.kernels.internals import array_over
from ppl_hmm.kernels.jit import Pointer, c_function, inlined
from ppl_hmm.kernels.plan import ROWS, Plan, make_plan
from ppl_hmm.kernels.simd import at, keep_alive
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.kernels.transitions import Lanes, lanes_for, make_transitions, stride_for
from ppl_hmm.tape import FOREIGN_SIGNATURE, Foreign

_MOST_WHOLE = 3 * 2**16  # steps times padded states


class _Layout(NamedTuple):
    """All that does not depend on the parameters."""

    lanes: Lanes
    states: int
    starts: int  # the rows of pi
    matrices: int
    width: int  # of a matrix
    targets: np.ndarray
    rows: Codes
    which: np.ndarray
    labels: np.ndarray
    plan: Plan


_TYPES: dict[int, Any] = {}  # Numba's type of a layout, by the number of its lanes


class SummedChain:
    """The sum of a chain's log-likelihoods times `weights`, as `.total`."""

    def __init__(self, declaration: Declaration, weights: np.ndarray) -> None:
        (pi, A, which), (log_probs, codes) = declaration.transitions(), declaration.log_probs()
        states, targets, steps = declaration.states, declaration.targets, declaration.observed.steps
        rows = codes_of(codes, len(log_probs) - 1)
        lengths, side_by_side = steps.lengths * (weights > 0), 1 if len(which) else ROWS
        # This runs on one core, where with few states a sequence is swept whole sooner than its pieces are joined.
        is_whole = states <= 8 and lengths.max() * stride_for(states) <= _MOST_WHOLE
        plan = make_plan(steps.offsets[:-1], lengths, weights, states, in_order=is_whole, rows=side_by_side)
        self._layout = _Layout(
            lanes_for(states, targets), states, len(pi), len(A), A.shape[2], targets, rows, which, NO_LABELS, plan
        )
        _TYPES[len(self._layout.lanes)] = numba.typeof(self._layout)
        self._foreign = Foreign(_routine(self._layout.lanes), list(_words(self._layout)))
        self.set_labels(declaration.observed.labels)
        self.total: Tensor = self._foreign(pi, A, log_probs)

    def set_labels(self, labels: np.ndarray | None) -> None:
        """Change the known states, also on a tape that holds this chain. No thread may be running it."""
        layout = self._layout._replace(labels=NO_LABELS if labels is None else np.array(labels, NO_LABELS.dtype))
        self._foreign.integers[:], self._foreign.owned = list(_words(layout)), layout


def _words(value: Any) -> Iterator[int]:
    """Tuples of integers and arrays, as integers and addresses. `_layout_at` is the inverse."""
    if isinstance(value, tuple):
        for part in value:
            yield from _words(part)
    elif isinstance(value, np.ndarray):
        yield from (value.ctypes.data, value.itemsize, *value.shape, *value.strides)
    else:
        yield int(value)


@intrinsic
def _layout_at(_: Any, words: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loads = (builder.load(builder.gep(args[0], [context.get_constant(numba.intp, i)])) for i in count())

        def build(kind: Any) -> Any:
            if isinstance(kind, numba.types.BaseTuple):
                return context.make_tuple(builder, kind, [build(part) for part in kind])
            if not isinstance(kind, numba.types.Array):
                return context.cast(builder, next(loads), numba.int64, kind)
            address, itemsize = next(loads), next(loads)
            shape, strides = ([next(loads) for _ in range(kind.ndim)] for _ in range(2))
            return array_over(context, builder, kind, address, itemsize, shape, strides)

        return build(signature.return_type)

    return _TYPES[len(lanes)](words, lanes), emit


@inlined
def _is_valid(values: Pointer, probs: int, log_probs: int) -> bool:
    faults = 0
    for index in range(probs):
        faults += not 0 <= values[index] <= 1
    for index in range(probs, probs + log_probs):
        faults += not values[index] < np.inf
    return faults == 0


@cache
def _routine(lanes: Lanes) -> Any:
    def summed(values: Pointer, gradient: Pointer, words: Pointer) -> float:
        layout = _layout_at(words, lanes)
        states, width, rows, plan = layout.states, layout.width, layout.rows, layout.plan
        first, scored = layout.starts + layout.matrices * width, rows.limit + 1  # vectors of pi and A, then of logs
        if not _is_valid(values, first * states, scored * states):
            return np.nan
        pi = numba.carray(values, (layout.starts, states))
        A = numba.carray(at(values, layout.starts * states), (layout.matrices, states, width))
        table = make_table(
            layout.lanes, rows, numba.carray(at(values, first * states), (scored, states)), np.bool_(False)
        )
        transitions = make_transitions(layout.lanes, pi, A, layout.targets, layout.which, np.bool_(False))
        chain = Chain(transitions, table, layout.labels)
        # A score's gradient is the chance that it was used: tallied by code, or else written step by step.
        tallied = scored if rows.size else 0
        probs = numba.carray(at(gradient, first * states), (scored - tallied, states))
        found = forward_backward(chain, plan, probs, first + tallied)
        counts, stride, total = at(found.counts, 0), found.counts.shape[1], 0.0
        pitch = count_pitch(transitions)
        for row in range(first + tallied):
            for state in range(0 if layout.starts <= row < first else states):
                gradient[row * states + state] = counts[row * stride + state]
        for matrix in range(layout.matrices):
            row = layout.starts + matrix * width
            for i in range(states):
                for column in range(width):
                    gradient[row * states + i * width + column] = counts[row * stride + i * pitch + column]
        for place in range(first * states):
            gradient[place] /= values[place] if values[place] > 0 else 1.0
        for piece in range(len(found.totals)):
            total += plan.weights[piece] * found.totals[piece]
        keep_alive(found)
        return total

    return c_function(FOREIGN_SIGNATURE, summed)
