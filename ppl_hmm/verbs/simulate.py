"""Simulating data from a model."""

from typing import Any

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model, kind_of
from ppl_hmm.engine.limits import Seed, check_count, check_size, generator
from ppl_hmm.engine.params import read_params
from ppl_hmm.engine.results import Simulated
from ppl_hmm.progress import obeying_progress


@obeying_progress
def simulate(
    model: Model,
    like: int | Data,
    params: Any = None,
    *,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
) -> Simulated:
    """Draw `.observations`, with the `.path` and `.states` behind them and the `.params` used.

    `like` is a length, in which case a program is called with None; or data, whose lengths and covariates are kept.
    Unknowns are drawn from their priors, or from `params` if that is a posterior.

    >>> import ppl_hmm as ph
    >>> flip_flop = ph.HMM(2, [1, 0], [[0, 1], [1, 0]], ph.Categorical([[1, 0], [0, 1]], symbols="ab"))
    >>> "".join(ph.simulate(flip_flop, 5).observations)
    'ababa'
    """
    kind, length = kind_of(model, chain), like if isinstance(like, int | float | np.number) else None
    if length is not None:
        check_count("like", length)
        check_size("The simulation", (int(length), 2))
    return kind.simulate(model, like if length is None else None, length, read_params(params), chain, generator(seed))
