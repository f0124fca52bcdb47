"""A posterior's draws, divided into batches whose memory does not grow with their number."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import unvalidated
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import table_of_scores
from ppl_hmm.model.normal_scores import has_normal_scores, normal_scores
from ppl_hmm.model.part import Tensors
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.tables import (
    FIRST_LEFT,
    TRUNCATION_ERROR,
    by_pair,
    emission_values,
    enough_ages,
    least_ages,
    tables_at,
)
from ppl_hmm.process import progress_bar
from ppl_hmm.queries.batch import SHARES, Batch, Many
from ppl_hmm.queries.binding import Binder, PlainBinder, ProgramBinder, StructuredBinder, binder_for
from ppl_hmm.queries.block_runs import run_of_many
from ppl_hmm.queries.bound import Bound, Packed
from ppl_hmm.queries.gpu import Gpu
from ppl_hmm.queries.loops.draws import Stacked, Thetas
from ppl_hmm.queries.params import Draws
from ppl_hmm.queries.vectorised import MOST_ENTRIES, at_each, in_blocks

_STEPS_A_CALL = 2**22  # Ctrl-C is heard between calls
_MOST_A_CALL = 256  # draws
_SCOUTS = 16


def batches_of(binder: Binder, gpu: Gpu | None = None) -> Iterator[Batch]:
    """All its draws, in order. How they are divided never depends on the number of threads."""
    if binder.count == 1:
        yield Batch(binder.bound(0), range(1), gpu)
        return
    if isinstance(binder, StructuredBinder) and binder.ages is None:
        binder.ages = ages_over(binder)
    with progress_bar(None, " draws", total=binder.count, delay=5) as progress:
        for batch in _batches(binder, gpu):
            yield batch
            progress.update(len(batch.numbers))


def each_bound(binder: Binder) -> Iterator[Bound]:
    """The chain at each draw, cut from the batches. A program's may lack its `origin`."""
    return (batch.bound(place) for batch in batches_of(binder) for place in range(len(batch.numbers)))


def _batches(binder: Binder, gpu: Gpu | None = None) -> Iterator[Batch]:
    first = binder.bound(0)
    blocks: Iterator[tuple[range, Batch | None]]
    # Larger data keep the cores busy with one draw at a time.
    if gpu or len(first.steps.values) * first.chain.moves.states > MOST_ENTRIES:
        blocks = iter([(range(binder.count), None)])
    elif isinstance(binder, PlainBinder):
        blocks = _of_plain(binder, first)
    else:
        blocks = _of_structured(binder, first) if isinstance(binder, StructuredBinder) else _of_program(binder, first)
    for numbers, batch in blocks:
        yield from [batch] if batch else (Batch(binder.bound(n) if n else first, range(n, n + 1), gpu) for n in numbers)


def _most_draws(steps: Steps) -> int:
    """In one batch, however small their tables are."""
    return SHARES * max(1, min(_MOST_A_CALL, _STEPS_A_CALL // len(steps.values), MOST_ENTRIES // SHARES // steps.count))


def _of_plain(binder: PlainBinder, first: Bound) -> Iterator[tuple[range, Batch | None]]:
    model, evidence, thetas, size = binder.model, binder.evidence, binder.thetas, _most_draws(binder.steps)
    for start in range(0, binder.count, size):
        numbers, chains = range(start, min(start + size, binder.count)), Thetas(evidence, thetas[start : start + size])
        batch = Many(first, numbers, chains, lambda number: Packed(model, evidence, thetas[number]))
        yield numbers, None if model.moves_by_step else batch


def _stacked(first: Bound, found: list[np.ndarray], codes: np.ndarray | None) -> Stacked | None:
    """None if some draw is invalid, so that running it alone names the fault."""
    moves, (pi, A, scores) = first.chain.moves, (as_numpy(torch.from_numpy(table).contiguous()) for table in found[:3])
    is_alike = pi.shape[1:] == moves.log_pi.shape and A.shape[1:] == moves.A.shape
    if not (is_alike and pi.min() >= 0 and A.min() >= 0 and scores.max() < np.inf):
        return None
    rows = table_of_scores(moves.lanes, scores[0], codes).rows
    return Stacked(moves.lanes, pi, A, moves.which, scores, rows, first.chain.labels)


def _of_structured(binder: StructuredBinder, first: Bound) -> Iterator[tuple[range, Batch | None]]:
    model, layout, (rows, designs, codes) = binder.model, binder.layout, binder.layout.scored
    is_normal = has_normal_scores(model, seen := layout.numbers[rows])

    def tabulate(drawn: Tensors) -> tuple[Tensor, ...]:
        with unvalidated():  # the draws were checked as they were read
            tables = tables_at(model, sites := binder.known | drawn, layout, binder.ages or 0, scored=not is_normal)
        return tables.pi, tables.A, *(emission_values(model, sites, designs).values() if is_normal else [tables.scores])

    entries = max(len(seen) * first.chain.moves.states, MOST_ENTRIES // _most_draws(layout.steps))
    for numbers, found in in_blocks(tabulate, binder.drawn, binder.count, entries=entries):
        if found and is_normal:
            scores = torch.from_numpy(normal_scores(dict(zip(model.emitted, found[2:])), seen))
            found[2] = by_pair(scores, layout, first.owners).numpy()
        chains = found and _stacked(first, found, codes)
        yield numbers, Many(first, numbers, chains, binder.setting) if chains else None


def ages_to_draw(binder: StructuredBinder, longest: int, left: float = TRUNCATION_ERROR) -> int:
    """Ages that leave at most this share of the stays, at every draw, in a sequence of `longest` steps."""

    def least(drawn: Tensors) -> tuple[Tensor]:
        return (least_ages(binder.model, binder.known | drawn, binder.layout, longest, left, TRUNCATION_ERROR),)

    return 0 if binder.model.durations is None else int(at_each(least, binder.drawn, binder.count)[0].max())


def ages_over(binder: StructuredBinder, least: int | None = None) -> int:
    """As `ages_for`, at every draw, searching from `least`."""
    steps = binder.layout.steps
    longest, size = int(steps.lengths.max()), max(1, MOST_ENTRIES // steps.count)

    def log_likelihoods(start: int, stop: int, ages: int) -> np.ndarray:
        some = copy(binder)
        some.drawn = {name: values[start:stop] for name, values in binder.drawn.items()}
        some.count, some.ages = stop - start, ages
        return np.concatenate([batch.log_likelihoods() for batch in _batches(some)])

    ages = least or ages_to_draw(binder, longest, FIRST_LEFT)
    # A few draws do most of the search, and the others then have little more than to confirm it.
    for start, stop in pairwise([0, *range(_SCOUTS, binder.count, size), binder.count] if ages else ()):
        ages = enough_ages(ages, longest, partial(log_likelihoods, start, stop), TRUNCATION_ERROR)
    return ages


def _of_program(binder: ProgramBinder, first: Bound) -> Iterator[tuple[range, Batch | None]]:
    seen = torch.tensor(first.steps.values)
    found_in_run: dict[str, Any] = {}  # what is not a tensor

    def is_seen_at_first(values: Any) -> bool:
        """Residuals differ from draw to draw."""
        return _compat.all_true((values == seen) | (values.isnan() & seen.isnan()))

    def tabulate(run: Run) -> tuple[Tensor, ...]:
        declaration = run.chains[name := binder.chosen(run)]
        emission, observed, (pi, A, _) = declaration.emission, declaration.observed, declaration.transitions()
        weights = run.scales[name].reshape(-1) * torch.tensor(observed.steps.copies)
        found_in_run.update(codes=None, others=[other for other in run.chains if other != name])
        if is_exactly(emission, "Normal") and len(emission.batch_shape) == 1 and is_seen_at_first(observed.values):
            return pi, A, torch.as_tensor(run.other_evidence), weights, emission.loc[None], emission.scale[None]
        scores, found_in_run["codes"] = declaration.scores()
        return pi, A, torch.as_tensor(run.other_evidence), weights, scores

    def rest(numbers: range, evidence: np.ndarray, others: list[str]) -> np.ndarray:
        assert isinstance(binder.params, Draws)
        for other in others:
            own = binder_for(binder.program.program, binder.data, binder.params.take(np.array(numbers)), other)
            evidence = evidence + np.concatenate([batch.totals() for batch in _batches(own)])
        return evidence

    of_draw, entries = partial(run_of_many, binder, read=tabulate), len(seen) * len(first.states)
    for numbers, found in in_blocks(of_draw, binder.drawn, binder.count, entries=entries):
        if not found:
            yield numbers, None
            continue
        pi, A, evidence, weights, *emitted = found
        if len(emitted) > 1:
            emitted = [normal_scores(dict(zip(("loc", "scale"), emitted)), first.steps.values)]
        chains = _stacked(first, [pi, A, *emitted], found_in_run["codes"])
        if not chains or np.isnan(evidence).any() or (weights != first.steps.copies).any():
            yield numbers, None
            continue
        others = partial(rest, numbers, evidence, found_in_run["others"]) if binder.chain is None else None
        batch = Many(first, numbers, chains, rest=others)
        if not numbers.start and not _agree(Batch(first, range(1)), batch):
            yield range(binder.count), None  # it tells a block from a draw, as by catching the error that vmap raises
            return
        yield numbers, batch


def _agree(alone: Batch, block: Many) -> bool:
    """Whether a block's first draw is as it was on its own."""
    own = Many(block.first, range(1), block.chains).log_likelihoods()
    return np.allclose(np.append(own, block.rests()[0]), np.append(alone.log_likelihoods(), alone.rests()), 1e-9)
