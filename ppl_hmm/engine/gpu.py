"""`device="cuda"`: a bound chain run by the Triton kernels. Reading and checking the data is shared with the CPU."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.declaration import as_square
from ppl_hmm.chain.on_gpu import kernels_for, lay_out
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.kernels.emitters import Codes, Table

type Device = str | torch.device | None

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gpu_named(device: Device) -> "Gpu | None":
    """None stands for the CPU."""
    if device is None or str(device) == "cpu":
        return None
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", str(device))):
        raise ValueError(f'device: expected "cpu", "cuda" or a numbered GPU such as "cuda:1", got {device!r}.')
    if int(match[1] or 0) >= (count := torch.cuda.device_count()):
        cause = f"finds {count} CUDA GPU(s)" if torch.version.cuda else "was built without CUDA"
        raise RuntimeError(
            f"device={str(device)!r}: there is no such GPU, as torch {torch.__version__} {cause}. Leave device= out to "
            "get the same answer on the CPU, or check torch's build, the driver and CUDA_VISIBLE_DEVICES."
        )
    return Gpu(torch.device(device))


class Gpu(NamedTuple):
    """Each method returns a total for each sequence, which is -inf for an impossible one."""

    device: torch.device

    def log_likelihoods(self, bound: BoundChain) -> np.ndarray:
        return self._run(bound, "log_likelihood").cpu().numpy()

    def marginals(self, bound: BoundChain, smooths: bool, out: np.ndarray) -> np.ndarray:
        probs, totals = self._run(bound, "smooth" if smooths else "filter")
        torch.from_numpy(out).copy_(probs)
        return totals.cpu().numpy()

    def viterbi(self, bound: BoundChain) -> tuple[np.ndarray, np.ndarray]:
        path, totals = self._run(bound, "viterbi")
        return path.cpu().numpy(), totals.cpu().numpy()

    def draw_paths(self, bound: BoundChain, rng: np.random.Generator, out: np.ndarray) -> bool:
        """Fill `out` (draws, steps). Return only whether the data are possible."""
        paths = self._run(bound, "sample_paths", draws=len(out), seed=int(rng.integers(2**63)))
        torch.from_numpy(out).copy_(paths)
        return bool((paths[:1] >= 0).all())

    def _run(self, bound: BoundChain, kernel: str, **options: int) -> Any:
        transitions, emitter, labels = bound.chain
        with kernels_for(bound.steps, transitions.states, transitions.which, options.get("draws", 0)) as kernels:
            if isinstance(emitter, Table):
                log_probs, codes = self._sent(emitter.logs), self._codes(emitter.rows)
            else:
                log_probs, codes = self._gaussian_log_probs(emitter), None
            pi, A = self._sent(transitions.log_pi).exp(), self._sent(as_square(transitions.A, transitions.targets))
            arguments = lay_out(pi, A, transitions.which, log_probs, codes, labels, bound.steps)
            return getattr(kernels, kernel)(*arguments, **options)

    def _sent(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def _codes(self, codes: Codes) -> Tensor | None:
        """They travel at their own width. A negative one marks a missing step."""
        if not codes.size:
            return None
        signed = self._sent(codes.memory).view(_INTEGERS[codes.size]).long()
        return (signed & (2 ** min(8 * codes.size, 32) - 1)).clamp_(max=codes.limit)

    def _gaussian_log_probs(self, emitter: Any) -> Tensor:
        """Scored here, so that only the observations travel. Each pattern of seen columns has its own marginal."""
        (groups, states, size, _), whole = emitter.covariances.shape, self._sent(emitter.values).double()
        means = emitter.terms.reshape(groups, 1 + size + size * size, -1)[:, 1 : 1 + size, :states].mT
        log_probs = whole.new_zeros(states, len(whole))
        for values, group_means, covariances in zip(whole.split(size, 1), means, emitter.covariances):
            is_seen = ~values.isnan()
            for pattern in is_seen.unique(dim=0) if emitter.partial else is_seen.new_ones(1, size):
                if kept := pattern.nonzero()[:, 0].tolist():
                    rows = (is_seen == pattern).all(1).nonzero()[:, 0]
                    lowers, seen = np.linalg.cholesky(covariances[:, kept][:, :, kept]), values[rows][:, kept]
                    normalisers = np.log(np.sqrt(2 * np.pi) * lowers.diagonal(0, 1, 2)).sum(1)
                    whiteners, centres = self._sent(np.linalg.inv(lowers)), self._sent(group_means[:, kept])
                    for state in range(states):  # all at once would take a table for each column
                        squares = ((seen - centres[state]) @ whiteners[state].T).square_().sum(1)
                        log_probs[state, rows] -= 0.5 * squares + normalisers[state]
        return log_probs.T.contiguous()
