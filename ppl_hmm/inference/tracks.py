"""What starts race on where the data are long: stretches from all over, and those that are explained worst."""

from dataclasses import replace
from functools import partial

import numpy as np

from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Layout

_STEPS = 50_000
_MOST_WINDOWS = 20_000
_STEPS_A_STATE = 2000
_SPAN = 2000  # steps of a stretch
_WINDOW, _WORST = 64, 24  # the steps of a stretch that is scored, and how many of those are taken


def _stretches(steps: Steps, span: int) -> np.ndarray:
    """Rows of first step, length and sequence, into which the sequences that count are cut."""
    counts = -(-steps.lengths // span) * (steps.copies > 0)
    sequence = np.repeat(np.arange(steps.count), counts)
    skipped = (np.arange(len(sequence)) - np.repeat(counts.cumsum() - counts, counts)) * span
    return np.column_stack(
        [steps.offsets[sequence] + skipped, np.minimum(steps.lengths[sequence] - skipped, span), sequence]
    )


class Track:
    """`problem` is on all the data, unless it `is_sample`."""

    def __init__(self, whole: HMMProblem, rng: np.random.Generator) -> None:
        self._whole, self.problem, self.is_sample, steps = whole, whole, False, whole.source.steps
        lengths, pi = steps.lengths * (steps.copies > 0), whole.model.parameters.get("pi")
        # A stretch from mid-sequence does not start from pi, which matters if the model rules some starts out.
        is_short, self._can_cut = lengths.sum() <= 2 * _STEPS, not (pi and np.any(pi.values == 0))
        span = _SPAN if self._can_cut and not is_short else int(lengths.max())
        if (
            (is_short and whole.has_data and steps.copies.all())
            or (span > _STEPS and not is_short)
            or whole.source.starting
        ):
            return
        self._kept, self.is_sample = _stretches(steps, span), not is_short
        if self.is_sample:
            order = rng.permutation(len(self._kept))
            self._kept = self._kept[np.sort(order[: np.searchsorted(self._kept[order, 1].cumsum(), _STEPS) + 1])]
        self._lay_out()

    def _lay_out(self) -> None:
        (firsts, sizes, sequences), source = self._kept.T, self._whole.source
        offsets = offsets_of(sizes)
        excerpt = source.excerpt(np.repeat(firsts - offsets[:-1], sizes) + np.arange(offsets[-1]))
        self.problem = self._whole.on(excerpt, offsets, source.steps.copies[sequences])

    def turn_to_worst(self, values: Values) -> None:
        """A sample misses rare states, which lie where these values explain the data worst. Part of it stays."""
        whole, steps = self._whole, self._whole.source.steps
        span = max(_WINDOW, len(steps.values) // _MOST_WINDOWS) if self._can_cut else int(steps.lengths.max())
        most = max(_WORST * _WINDOW // span, 4 if self._can_cut else 1)
        found, sizes = zip(*whole.each_layout(partial(_worst, whole.model, values, span, most, self._can_cut)))
        thinning = int(np.clip(_STEPS // (_STEPS_A_STATE * len(whole.model.states)), 1, 5))
        # Each part numbers its own steps and sequences.
        before = np.cumsum(sizes, 0) - sizes
        rows = np.concatenate(
            [own + np.array([first, 0, sequence, 0]) for own, (first, sequence) in zip(found, before)]
        )
        worst, kept = rows[np.argsort(rows[:, 3])[:most], :3].astype(np.int64), self._kept[::thinning]
        overlaps = (kept[:, None, 0] < worst[:, 0] + worst[:, 1]) & (worst[:, 0] < kept[:, None, 0] + kept[:, None, 1])
        both = np.concatenate([kept[~overlaps.any(1)], worst])
        self._kept = both[np.argsort(both[:, 0])]
        self._lay_out()


def _worst(
    model: HMM, values: Values, span: int, most: int, from_anywhere: bool, layout: Layout
) -> tuple[np.ndarray, tuple[int, int]]:
    """The stretches of least log-likelihood a step, with that as a fourth column; and its steps and sequences."""
    stretches = _stretches(steps := layout.steps, span)
    offsets = np.union1d(stretches[:, 0], steps.offsets)
    if from_anywhere and "pi" in values:
        values = values | {"pi": np.full((1, len(model.states)), 1 / len(model.states))}
    totals = BoundHMM(model, replace(layout, steps=Steps(steps.values, offsets, True)), values).first.log_likelihoods()
    scores = totals[np.searchsorted(offsets, stretches[:, 0])] / np.maximum(stretches[:, 1], span / 2)
    return np.column_stack([stretches, scores])[np.argsort(scores)[:most]], (len(steps.values), steps.count)
