"""The recursions as Triton kernels: tensors in, tensors out.

Every function takes ``(pi, A, scores, offsets)``, for N sequences of K states:

- ``scores``: (steps, K) log emission scores of all the sequences end to end, float32 or float64. They may hold
  -inf, and a missing step is a row of zeros.
- ``offsets``: (N + 1,) int64. Sequence ``i`` is rows ``offsets[i]:offsets[i + 1]``, and may be empty.
- ``pi``: (K,) or (N, K) probabilities of the state that emits the first observation.
- ``A``: probabilities, (K, K), per sequence (N, 1, K, K), or per step (steps, K, K) with ``A[t]`` leading into
  step ``t``.
"""

from .chain import MAX_STATES
from .queries import (
    BestPath,
    Expectations,
    Marginals,
    differentiable_log_likelihood,
    expect,
    filter,
    log_likelihood,
    sample_paths,
    smooth,
    viterbi,
)

__all__ = [
    "MAX_STATES",
    "BestPath",
    "Expectations",
    "Marginals",
    "differentiable_log_likelihood",
    "expect",
    "filter",
    "log_likelihood",
    "sample_paths",
    "smooth",
    "viterbi",
]
