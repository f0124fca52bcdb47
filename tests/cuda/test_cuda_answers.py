"""Every kernel against the NumPy reference, and against a listing of all paths."""

import numpy as np
import pytest
import torch

from ppl_hmm.kernels import cuda
from ppl_hmm.kernels.cuda import tiles
from tests.cuda.reference import (
    DEVICE,
    Case,
    check_against_reference,
    close,
    every_path,
    logsumexp,
    random_case,
    solve,
    tensor,
)

RAGGED = [3, 0, 7, 1, 2, 0]
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="too slow for the interpreter")


@pytest.mark.parametrize("sharing", ["shared", "sequence", "step"])
def test_answers_equal_sums_and_maxima_over_all_paths(schedule, sharing):
    case = random_case(3, [5, 1, 4], sharing, zeros=0.2)
    total, smoothed = cuda.log_likelihood(*case.tensors()), cuda.smooth(*case.tensors())
    decoded = cuda.viterbi(*case.tensors())
    for n, rows, *sequence in case.sequences():
        paths, joint = every_path(*sequence)
        close(total[n], logsumexp(joint))
        close(smoothed.probs[rows], np.tensordot(np.exp(joint - logsumexp(joint)), np.eye(3)[paths], 1))
        close(decoded.log_prob[n], joint.max())
        assert decoded.path[rows].tolist() == paths[joint.argmax()].tolist()


@pytest.mark.parametrize(
    ("K", "sharing"), [(1, "shared"), (3, "shared"), (3, "sequence"), (3, "step"), (13, "shared"), (40, "step")]
)
def test_ragged_sequences_with_underflow_in_some(schedule, K, sharing):
    case = random_case(K, [*RAGGED, 6], sharing, zeros=0.8)
    case.scores[-6:] *= 400
    check_against_reference(case)


@pytest.mark.parametrize(("K", "sharing"), [(64, "shared"), (70, "sequence"), (70, "shared"), (260, "shared")])
def test_many_states(K, sharing):
    case = random_case(K, [3, 2], sharing, zeros=0.97)
    case.scores[:3] *= 400
    case.scores[:, -1] = 5.0  # Draws the best path to the highest state, which tests the width of the pointers.
    check_against_reference(case)


@pytest.mark.parametrize("K", [7, 16])
def test_the_tiles_that_a_gpu_uses(monkeypatch, K):
    monkeypatch.setattr(tiles, "INTERPRETED", False)
    case = random_case(K, 3 * RAGGED, zeros=0.8)
    case.scores[:10] *= 400
    check_against_reference(case)


@needs_gpu
@pytest.mark.parametrize("K", [2, 8, 16, 32, 64, 128, 256, cuda.MAX_STATES])
def test_many_programs(schedule, K):
    case = random_case(K, np.random.default_rng(1).integers(0, 40, 4000 // K + 2).tolist(), zeros=0.7)
    case.scores[: len(case.scores) // 3] *= 200
    check_against_reference(case)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_steps(lengths):
    check_against_reference(random_case(3, lengths))


@pytest.mark.parametrize("K", [3, 16])
def test_float32_tables_come_back_in_float32_and_totals_in_float64(K):
    case = random_case(K, RAGGED)
    narrow = Case(*(field.astype(np.float32) for field in case[:3]), case.offsets)
    total, _, smoothed, moves, *_ = solve(Case(*(field.astype(float) for field in narrow[:3]), case.offsets), [1] * 6)
    result = cuda.expect(*narrow.tensors())
    assert result.probs.dtype == torch.float32
    close(result.log_likelihood, total)
    close(result.probs, smoothed, 1e-7)
    close(result.moves, moves)


@pytest.mark.parametrize("sharing", ["shared", "sequence", "step"])
def test_gradient_equals_autograd_through_a_plain_loop(schedule, sharing):
    *leaves, offsets = random_case(3, RAGGED, sharing).tensors()
    pi, A, scores = (leaf.requires_grad_() for leaf in leaves)
    incoming = tensor(np.linspace(-1.0, 2.0, len(RAGGED)))
    plain = 0
    for n, (start, stop) in enumerate(zip(offsets.tolist(), offsets[1:].tolist())):
        for t in range(start, stop):
            if t == start:
                alpha = pi if sharing == "shared" else pi[n]
            else:
                alpha = alpha @ (A if sharing == "shared" else A[t] if sharing == "step" else A[n, 0])
            alpha = alpha * scores[t].exp()
        plain = plain + (incoming[n] * alpha.sum().log() if stop > start else 0)
    ours = cuda.differentiable_log_likelihood(pi, A, scores, offsets) @ incoming
    close(ours, plain.item())
    for actual, expected in zip(torch.autograd.grad(ours, leaves), torch.autograd.grad(plain, leaves)):
        close(actual, expected.cpu().numpy())


def test_offsets_changed_in_place_are_planned_again():
    case = random_case(3, [4, 2])
    arguments = [field.clone() for field in case.tensors()]
    cuda.log_likelihood(*arguments)
    arguments[3][1] = 1
    close(cuda.log_likelihood(*arguments), solve(case._replace(offsets=np.array([0, 1, 6])), [1, 1])[0])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.ones(2), r"pi: expected shape \(3,\) or \(1, 3\)"),
        (1, np.ones((3, 3, 3)), r"A: expected shape .* \(4, 3, 3\)"),
        (2, np.zeros((4, 3), int), "scores: expected .* float32 or float64"),
        (2, np.zeros((4, cuda.MAX_STATES + 1)), "1 to 512 states, got 513"),
        (3, [0, 5], "offsets: expected a rise from 0 to 4"),
        (3, [0, 9, 4], "shortest sequence of -5"),
        (3, np.array([0, 4], np.int32), "offsets: expected .* int64"),
        (4, [1.0, 2.0], "weights: expected one for each of 1"),
    ],
)
def test_bad_arguments_are_refused(position, value, message):
    arguments = [*random_case(3, [4]).tensors(), None]
    arguments[position] = tensor(value)
    with pytest.raises(ValueError, match=message):
        cuda.expect(*arguments)
