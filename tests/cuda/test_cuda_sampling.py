"""The path sampler against the exact posterior over paths."""

import numpy as np
import pytest
import torch

from ppl_hmm.kernels import cuda
from tests.cuda.reference import every_path, logsumexp, random_case, single

DRAWS = 4000


def worst_deviation(draws, case):
    """Compare each path's frequency with its probability, in Monte Carlo standard errors."""
    worst = 0.0
    for _, rows, *sequence in case.sequences():
        paths, joint = every_path(*sequence)
        probs = np.exp(joint - logsumexp(joint))
        counts = (draws[:, None, rows] == paths).all(2).sum(0)
        if counts[probs == 0].any() or counts.sum() != DRAWS:
            return np.inf
        # The added one allows for the skew in the counts of rare paths.
        worst = max(worst, (abs(counts - DRAWS * probs) / np.sqrt(DRAWS * probs * (1 - probs) + 1)).max())
    return worst


@pytest.mark.parametrize("sharing", ["shared", "sequence", "step"])
def test_paths_come_with_their_posterior_probabilities(schedule, sharing):
    case = random_case(3, [4, 0, 1, 3], sharing, spread=0.7, zeros=0.2)
    draws = cuda.sample_paths(*case.tensors(), DRAWS, seed=0).cpu().numpy()
    assert worst_deviation(draws, case) < 4.5
    # Negative control: the same check tells this posterior from a slightly sharper one.
    assert worst_deviation(draws, case._replace(scores=1.5 * case.scores)) > 4.5


def test_a_state_that_underflowed_is_drawn(schedule):
    case = single([0.5, 0.5], np.eye(2), [[0, -2000], [0, 0], [0, 0], [-2000, 1]])
    draws = cuda.sample_paths(*case.tensors(), DRAWS, seed=0).cpu().numpy()
    assert worst_deviation(draws, case) < 4.5


def test_only_an_impossible_sequence_has_no_path(schedule):
    case = random_case(3, [5, 4])
    case.scores[3] = -np.inf
    draws = cuda.sample_paths(*case.tensors(), 3, seed=0)
    assert (draws[:, :5] == -1).all() and (draws[:, 5:] >= 0).all()


def test_the_seed_alone_decides_the_draws():
    arguments, before = random_case(3, [4]).tensors(), torch.get_rng_state()
    first, again, other = (cuda.sample_paths(*arguments, 50, seed) for seed in (7, 7, 2**40 + 7))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
