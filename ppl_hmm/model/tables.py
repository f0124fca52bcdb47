"""An HMM's chain at given values of its sites: as tables, of arrays or tensors, and as the kernels run it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_hmm.chain.summed import checked_table
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.kernels.emitters import Codes, codes_of
from ppl_hmm.kernels.forward import forward
from ppl_hmm.kernels.plan import rows_for
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.kernels.transitions import Transitions, lanes_for, make_transitions
from ppl_hmm.model.arrays import Array, Arrays, Values, library_of, like, logsumexp, packed
from ppl_hmm.model.layout import Layout, taken
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import EVERY, Rows
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR, LogLikelihoods, StateSpace

FIRST_LEFT = 1e-3  # the share of stays beyond the reach at which the search for enough begins
_BLOCK = 2**16  # entries


class LogProbs(NamedTuple):
    logs: Array  # (draws, rows, size)
    codes: Codes | None  # each step's row, unless each has its own
    labels: np.ndarray  # those that the logs do not hold already
    sources: Rows = EVERY  # for each row, that of the layout's distinct observations


def _by_block(table_for: Callable[[slice], Array], values: Arrays, rows: int, width: int) -> Array:
    """A long table (1, rows, ...) of arrays, in blocks that go to all the cores and stay in the caches."""
    size = max(_BLOCK // width, 256)
    if rows <= size or not all(isinstance(value, np.ndarray) and len(value) == 1 for value in values.values()):
        return table_for(EVERY)
    first = table_for(slice(size))
    table = np.empty((1, rows, *first.shape[2:]))
    table[:, :size] = first

    def fill(block: int) -> None:
        table[:, (block + 1) * size : (block + 2) * size] = table_for(slice((block + 1) * size, (block + 2) * size))

    in_parallel(fill, (rows - 1) // size)
    return table


def initial_at(model: Structure, values: Arrays, designs: Designs, space: StateSpace, draws: Array = None) -> Array:
    """(draws, 1 or the designs' rows, size)."""
    arguments = model.arguments_at(model.initial.reads(model.transitions), values, designs, draws)
    probs = _like_values(values, model.initial.probabilities(arguments, model.transitions))
    return space.initial(_given_first(model, values, designs, draws, probs) if "first" in designs else probs)


def _like_values(values: Arrays, array: Array) -> Array:
    """A component with no parameters cannot tell whether they are tensors."""
    return like(next(iter(values.values())), array) if isinstance(array, np.ndarray) else array


def _given_first(model: Structure, values: Arrays, designs: Designs, draws: Array, otherwise: Array) -> Array:
    """The states' probabilities given each sequence's first observation, or zeros if that is impossible."""
    (numbers, exists, labels, _), xp = designs["first"][0], library_of(otherwise)
    assert labels is not None
    is_allowed = (labels[:, None] < 0) | (labels[:, None] == np.arange(len(model.states)))
    logs = xp.where(like(otherwise, is_allowed), _emitted(model, values, designs, numbers, draws), -np.inf)
    probs = xp.exp(logs - logsumexp(logs).clip(-1e300, None)[..., None])
    return probs if exists.all() else xp.where(like(probs, exists[:, None]), probs, otherwise)


def _emitted(model: Structure, values: Arrays, designs: Designs, numbers: np.ndarray, draws: Array = None) -> Array:
    """Log densities (draws, rows, K). An exactly timed state has those of the design "record"."""
    logs = _like_values(
        values, model.emission.log_probs(model.arguments_at(model.emitted, values, designs, draws), numbers, 1)
    )
    if "record" not in designs:
        return logs
    return library_of(logs).where(like(logs, model.transitions.is_exact), like(logs, designs["record"][0].matrix), logs)


def matrices_at(model: Structure, values: Arrays, designs: Designs, space: StateSpace) -> Array:
    """(draws, 1 or the designs' rows, size, K)."""

    def matrices(rows: slice) -> Array:
        A = space.matrices(model.arguments_at(model.moved, values, own := taken(designs, rows)), own)
        if "held" not in own:
            return A
        return library_of(A).where(like(A, own["held"][0].matrix[..., None] > 0), like(A, np.eye(space.size)), A)

    count = max((len(each[0].exists) for each in designs.values()), default=1)
    return _by_block(matrices, values, count if space.owners is None else 1, space.size * space.states)


def log_probs_at(model: Structure, values: Arrays, layout: Layout, space: StateSpace) -> LogProbs:
    (numbers, codes), designs = layout.distinct

    def log_probs(rows: slice) -> Array:
        return _emitted(model, values, taken(designs, rows), numbers[rows])

    return expanded(
        LogProbs(_by_block(log_probs, values, len(numbers), len(model.states)), codes, layout.labels), space
    )


def expanded(log_probs: LogProbs, space: StateSpace) -> LogProbs:
    """Scores by the model's states, as scores by the chain's. A label allows several of those, so it goes into them."""
    if space.owners is None:
        return log_probs
    logs, codes, labels, sources = log_probs
    if len(labels):
        rows = codes.at(EVERY) if codes else np.arange(len(labels))
        steps, places = distinct_rows([rows, labels], len(labels))
        is_allowed, sources = (labels[steps, None] < 0) | (labels[steps, None] == np.arange(space.states)), rows[steps]
        logs = library_of(logs).where(like(logs, is_allowed), logs[:, like(logs, sources)], -np.inf)
        codes = codes_of(places, len(steps) - 1)
    return LogProbs(logs[..., like(logs, space.owners)], codes, NO_LABELS, sources)


def transitions_at(
    model: Structure, values: Values, layout: Layout, space: StateSpace, as_logs: bool = False
) -> Transitions:
    """At one draw."""
    designs, which = layout.matrices
    pi, A = initial_at(model, values, layout.starting, space), matrices_at(model, values, designs, space)
    lanes = lanes_for(space.size, space.targets)
    return make_transitions(lanes, packed(pi[0]), packed(A[0]), space.targets, which, as_logs)


def chain_at(model: Structure, values: Values, layout: Layout, space: StateSpace, as_logs: bool = False) -> Chain:
    """At one draw. Where the emission has a kernel of its own, no table of steps by states is made."""
    transitions = transitions_at(model, values, layout, space, as_logs)
    if space.owners is None and not layout.emitting:
        emitter = model.emission.emitter(model.arguments_at(model.emitted, values, {}), layout.observations)
        if emitter is not None:
            return Chain(transitions, emitter, layout.labels)
    logs, codes, labels, _ = log_probs_at(model, values, layout, space)
    return Chain(transitions, checked_table(transitions.lanes, logs[0], codes, layout.steps), labels)


def least_reach(model: Structure, values: Values, layout: Layout, left: float, longest: int | None = None) -> int:
    """How far stays must be followed to leave at most this share of them, at every draw."""
    if not model.transitions.families():
        return 0
    longest, designs, count = longest or int(layout.steps.lengths.max()), layout.matrices[0], count_draws(values)
    rows = max((len(each[0].exists) for each in designs.values()), default=1)
    size = max(1, 2**22 // (rows * len(model.states) * min(longest, 4096)))
    each = (
        model.arguments_at(model.moved, draws_at(values, slice(n, n + size)), designs) for n in range(0, count, size)
    )
    return max(model.transitions.reach_for(arguments, longest, left) for arguments in each)


def enough_reach(model: Structure, reach: int, longest: int, log_likelihoods: LogLikelihoods, error: float) -> int:
    """From `reach` on, the first at which half as far again moves no draw's log-likelihoods by `error` in all."""
    before = log_likelihoods(model.state_space(reach)).clip(-1e300) if 0 < reach < longest else None
    while before is not None and (further := min(longest, math.ceil(1.5 * reach))) > reach:
        after = log_likelihoods(model.state_space(further)).clip(-1e300)
        if (np.abs(after - before).sum(-1) < error + 1e-14 * np.abs(after).sum(-1, where=after > -1e300)).all():
            break
        reach, before = further, after
    return reach


def space_at(model: Structure, values: Values, layout: Layout, error: float = TRUNCATION_ERROR) -> StateSpace:
    """At one draw, a state space that is exact or has its log-likelihood within `error`."""

    def log_likelihoods(space: StateSpace) -> np.ndarray:
        chain = chain_at(model, values, layout, space)
        plan = layout.steps.plan(space.size, rows=rows_for(chain.transitions))
        return np.bincount(plan.sequences, forward(chain, plan))

    if reach := least_reach(model, values, layout, FIRST_LEFT):
        reach = enough_reach(model, reach, int(layout.steps.lengths.max()), log_likelihoods, error)
    return model.state_space(reach)


def count_draws(values: Values) -> int:
    return max(map(len, values.values()))


def draws_at(values: Values, draws: slice | np.ndarray) -> Values:
    return {name: value[draws] if len(value) > 1 else value for name, value in values.items()}
