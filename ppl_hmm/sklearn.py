"""An HMM as a scikit-learn estimator, for pipelines and grid searches. It needs the extra `ppl_hmm[sklearn]`."""

from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from ppl_hmm.data.sequences import Sequences
from ppl_hmm.inference.fit import fit
from ppl_hmm.model.families.multivariate_normal import MultivariateNormal
from ppl_hmm.model.hmm import HMM
from ppl_hmm.verbs.exact import log_likelihood, smooth, viterbi
from ppl_hmm.verbs.simulate import simulate


class HMMEstimator(DensityMixin, BaseEstimator):
    """`HMM(n_components, pi, A, emission)` under `fit`, whose result is `.fit_`. The emission is by default Normal.

    The rows of `X` are steps in order. `lengths` divides them into sequences, and NaN is a missing value.

    >>> from ppl_hmm import Poisson
    >>> HMMEstimator(2, Poisson()).fit_predict([[1], [0], [2], [20], [22], [18]]).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    def __init__(
        self,
        n_components: int = 2,
        emission: Any = None,
        *,
        pi: Any = None,
        A: Any = None,
        method: Literal["map", "mle"] = "map",
        restarts: int | None = None,
        max_iter: int = 5000,
        tol: float = 1e-6,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.emission, self.pi, self.A, self.method = n_components, emission, pi, A, method
        self.restarts, self.max_iter, self.tol, self.random_state = restarts, max_iter, tol, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _data(self, X: Any, lengths: Any, *, reset: bool = False) -> Sequences:
        """A frame keeps its names, by which streams are found."""
        dtype = "numeric" if self.emission is None else None
        checked = validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan")
        return Sequences(
            X if isinstance(X, pd.DataFrame) else checked, lengths=[len(checked)] if lengths is None else lengths
        )

    def fit(self, X: Any, y: Any = None, lengths: Any = None) -> Self:
        """`y` is ignored."""
        data, emission = self._data(X, lengths, reset=True), self.emission or MultivariateNormal()
        options: dict[str, Any] = {name: getattr(self, name) for name in ("method", "restarts", "max_iter", "tol")}
        self.fit_ = fit(
            HMM(self.n_components, self.pi, self.A, emission), data, seed=_seed(self.random_state), **options
        )
        self.n_iter_ = len(self.fit_.history)
        return self

    def predict(self, X: Any, lengths: Any = None) -> np.ndarray:
        """The most probable path, as the states' numbers."""
        check_is_fitted(self)
        return viterbi(self.fit_.model, self._data(X, lengths)).path

    def fit_predict(self, X: Any, y: Any = None, lengths: Any = None) -> np.ndarray:
        return self.fit(X, y, lengths).predict(X, lengths)

    def predict_proba(self, X: Any, lengths: Any = None) -> np.ndarray:
        """Each step's state probabilities, given its whole sequence."""
        check_is_fitted(self)
        return smooth(self.fit_.model, self._data(X, lengths)).probs

    def score(self, X: Any, y: Any = None, lengths: Any = None) -> float:
        """The log-likelihood of all the rows."""
        check_is_fitted(self)
        return log_likelihood(self.fit_.model, self._data(X, lengths))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """One sequence (n_samples, columns), and its states' numbers."""
        check_is_fitted(self)
        drawn = simulate(
            self.fit_.model, n_samples, seed=_seed(self.random_state if random_state is None else random_state)
        )
        return drawn.observations.reshape(n_samples, -1), drawn.path


def _seed(random_state: Any) -> int | None:
    """None leaves NumPy's global generator alone."""
    return None if random_state is None else int(check_random_state(random_state).randint(2**31))
