"""EM crawls near its optimum, so its updates are extrapolated from the last few (Anderson acceleration)."""

import math

import numpy as np

from ppl_hmm.inference.structured.regressions import LEAST_VARIANCE
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Values

_MEMORY = 10  # updates
_RIDGE = 1e-5
_CRAWL = 0.1  # a gain. While updates gain more, a leap could land on another hill
_LEAST_SHARE = 0.1  # that a leap leaves of a chance, as EM is slow to bring one back from near zero


class Leaps:
    """For one run. Chances leap by their square roots, and so stay chances."""

    def __init__(self, chances: dict[str, Parameter]) -> None:
        self.slowest = 1.0  # the most updates that a leap has stood for
        self._chances = chances
        self.forget()

    def forget(self) -> None:
        """After a leap that lost ground."""
        self._ends, self._steps = list[np.ndarray](), list[np.ndarray]()

    def _flat(self, run: Values) -> np.ndarray:
        return np.concatenate([np.sqrt(v) if name in self._chances else v for name, v in sorted(run.items())], None)

    def after(self, before: Values, run: Values, gain: float) -> Values | None:
        """A point to try in place of an update: the mixture of the last few whose own update would be least."""
        step = (end := self._flat(run)) - self._flat(before)
        self._ends, self._steps = [*self._ends[-_MEMORY:], end], [*self._steps[-_MEMORY:], step]
        if len(self._steps) < 3 or gain > _CRAWL or not (size := step @ step) > 1e-30:
            return None
        gram = np.inner(steps := np.array(self._steps), steps)
        gram.flat[:: len(gram) + 1] += _RIDGE * size + 1e-14 * gram.trace()
        shares = np.linalg.solve(gram, np.ones(len(gram)))
        further = shares @ self._ends / shares.sum() - end
        self.slowest = max(self.slowest, math.sqrt(further @ further / size))
        point, leap, start = end + np.sign(further @ step) * further, {}, 0  # backwards, it would make for a saddle
        for name, value in sorted(run.items()):
            part = point[start : (start := start + value.size)].reshape(value.shape)
            site = self._chances.get(name)
            leap[name] = site.keep_fixed(np.maximum(part * part, _LEAST_SHARE * value)) if site else part
        is_valid = "covariance" not in leap or np.linalg.eigvalsh(leap["covariance"]).min() > LEAST_VARIANCE
        return leap if is_valid else None
