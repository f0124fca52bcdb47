"""A program's run at a block of draws, whose values cannot become Python's numbers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.running import exact_log_prob
from ppl_hmm.engine.batch import Batch, Many
from ppl_hmm.engine.bound import Blocks
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.programs.vectorised import in_blocks
from ppl_hmm.kernels.draws import Stacked
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.model.arrays import packed
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.priors import is_exactly


class _RunOfMany(Run):
    other_evidence: Any

    def observe(self, site: dict[str, Any]) -> None:
        if not site["is_given"]:
            density = scale_and_mask(exact_log_prob(site["fn"], site["value"]), site["scale"], site["mask"])
            self.other_evidence = self.other_evidence + density.sum()


def run_of_many(bound: Any, values: Mapping[str, Any], read: Callable[[Run], Any]) -> Any:
    """`read` of the program's run, inside `in_blocks`. Pyro's checks read numbers, so only torch's stay on."""
    validates = _compat.validates_by_default()

    def program(data: Any) -> None:
        with _compat.own_validation_default(validates):
            bound.program(data)

    return _RunOfMany(values).then(program, bound.data, read, validate=False)


def batches_by_block(bound: Any) -> Blocks:
    """A `BoundProgram`'s draws, each block of them from one run."""
    first = bound.first
    seen = torch.tensor(first.steps.values)
    found_in_run: dict[str, Any] = {}  # what is not a tensor

    def is_seen_at_first(values: Any) -> bool:
        """Residuals differ from draw to draw."""
        return _compat.all_true((values == seen) | (values.isnan() & seen.isnan()))

    def tabulate(run: Run) -> tuple[Tensor, ...]:
        declaration = run.chains[name := bound.chosen(run)]
        emission, observed, (pi, A, _) = declaration.emission, declaration.observed, declaration.transitions()
        weights = run.scales[name].reshape(-1) * torch.tensor(observed.steps.copies)
        found_in_run.update(codes=None, others=[other for other in run.chains if other != name])
        if is_exactly(emission, "Normal") and len(emission.batch_shape) == 1 and is_seen_at_first(observed.values):
            return pi, A, torch.as_tensor(run.other_evidence), weights, emission.loc[None], emission.scale[None]
        log_probs, found_in_run["codes"] = declaration.log_probs()
        return pi, A, torch.as_tensor(run.other_evidence), weights, log_probs

    def rest(numbers: range, evidence: np.ndarray, others: list[str]) -> np.ndarray:
        for other in others:
            own = bound.of(bound.source, bound.data, bound.params.take(np.array(numbers)), other)
            evidence = evidence + np.concatenate([batch.totals() for batch in own.batches()])
        return evidence

    of_draw, entries = partial(run_of_many, bound, read=tabulate), len(seen) * len(first.states)
    for numbers, found in in_blocks(of_draw, bound.drawn, bound.count, entries=entries):
        if not found:
            yield numbers, None
            continue
        pi, A, evidence, weights, *emitted = found
        if len(emitted) > 1:
            emitted = [
                Normal().log_probs(dict(zip(("loc", "scale"), emitted)), np.asarray(first.steps.values, float), 1)
            ]
        chains = _stacked(first, [pi, A, *emitted], found_in_run["codes"])
        if not chains or np.isnan(evidence).any() or (weights != first.steps.copies).any():
            yield numbers, None
            continue
        others = partial(rest, numbers, evidence, found_in_run["others"]) if bound.name is None else None
        batch = Many(first, numbers, chains, rest=others)
        if not numbers.start and not _agree(Batch(first, range(1)), batch):
            yield range(bound.count), None  # it tells a block from a draw, as by catching the error that vmap raises
            return
        yield numbers, batch


def _agree(alone: Batch, block: Many) -> bool:
    """Whether a block's first draw is as it was on its own."""
    own = Many(block.first, range(1), block.chains).log_likelihoods()
    return np.allclose(np.append(own, block.rests()[0]), np.append(alone.log_likelihoods(), alone.rests()), 1e-9)


def _stacked(first: BoundChain, found: list[np.ndarray], codes: np.ndarray | None) -> Stacked | None:
    """None if some draw is invalid, so that running it alone names the fault."""
    transitions, (pi, A, log_probs) = first.chain.transitions, map(packed, found)
    stacked = Stacked(
        transitions.lanes,
        pi,
        A,
        transitions.targets,
        transitions.which,
        log_probs,
        codes_of(codes, log_probs.shape[1] - 1),
        first.chain.labels,
    )
    return (
        stacked
        if pi.shape[1:] == transitions.log_pi.shape and A.shape[1:] == transitions.A.shape and stacked.is_valid()
        else None
    )
