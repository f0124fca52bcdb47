"""What follows from the parameters and the paths, with intervals: the long run, stays, shares and switches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.data.times import times_of
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.engine.limits import Seed, check_count, generator
from ppl_hmm.inference.fit import Fit
from ppl_hmm.model.transitions.stationary import recurrent_states, stationary
from ppl_hmm.model.transitions.sticky_hdp import LEAST_SHARE
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.exact import sample_paths
from ppl_hmm.verbs.groups import thinned
from ppl_hmm.verbs.intervals import interval_of


@dataclass(frozen=True, eq=False, repr=False)
class Derived:
    summary: pd.DataFrame  # by quantity and state: the mean, median and interval
    draws: dict[str, np.ndarray]  # of each quantity
    switch_probs: pd.Series  # at each step, the chance that the state differs from the one before
    switches: pd.DataFrame  # a row for each switch of the likeliest states: how sure, and when

    def __repr__(self) -> str:
        return f"{self.summary.to_string(float_format='{:.4g}'.format)}\n\n{self.switches.to_string(max_rows=20)}"


@obeying_progress
def derived(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    prob: float = 0.9,
    draws: int = 1000,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
) -> Derived:
    """Quantities with their central `prob` intervals, from `draws` paths and as many of a posterior's draws.

    - `stationary`: the long-run share of each state, if there is one matrix of moves and it has only one.
    - `mean_stay`: the expected steps in a state before leaving it, if there is one matrix of moves.
    - `time_in_state`: the share of these data's steps, and `switches`: how many there were. In continuous time they
      are `share_of_rows` and `changes_between_rows`.
    - `states_used`: how many states hold at least 1% of the steps.

    A Fit's parameters are drawn from the Gaussian that its standard errors describe. Values in a dict are certain.
    """
    check_count("draws", draws)
    rng, values = generator(seed), thinned(params, draws)
    if isinstance(params, Fit):
        values = params.draws(data, draws, rng) or values
    bound = bind(model, data, values, chain)
    steps, states = bound.steps, bound.states
    paths = sample_paths(model, data, values, draws=draws, seed=rng, chain=chain)
    sequence, place = steps.positions()
    weights = np.ones(len(place)) if steps.weights is None else steps.weights[sequence]
    switched = (paths != np.roll(paths, 1, 1)) & (place > 0)

    found = _long_run(*bound.between_states()) if bound.has_one_matrix() else {}
    found["time_in_state"] = np.stack([(paths == k) @ weights for k in range(len(states))], 1) / weights.sum()
    found["states_used"] = (found["time_in_state"] >= LEAST_SHARE).sum(1)
    found["switches"] = switched @ weights
    if bound.is_continuous:  # the paths say nothing of the time between the rows
        found["share_of_rows"], found["changes_between_rows"] = found.pop("time_in_state"), found.pop("switches")
    rows = {}
    for name, drawn in found.items():
        for state, column in zip(states if drawn.ndim > 1 else [""], drawn.reshape(len(drawn), -1).T):
            median = np.quantile(column, 0.5, method="inverted_cdf")
            rows[name, state] = (column.mean(), median, *interval_of(column, prob))
    index = pd.MultiIndex.from_tuples(list(rows), names=["quantity", "state"])
    summary = pd.DataFrame(list(rows.values()), index, ["mean", "median", "lower", "upper"], float)
    if isinstance(params, Fit) and bound.count == 1 and params.free_parameters:  # its uncertainty is not known
        summary.loc[summary.index.isin(["stationary", "mean_stay"], 0), ["lower", "upper"]] = np.nan
    probs = pd.Series(switched.mean(0), steps.frame_index(), name="switch")
    return Derived(summary, found, probs, _switches(paths, switched, steps, states, prob))


def _long_run(A: np.ndarray, stays: np.ndarray) -> dict[str, np.ndarray]:
    """From matrices (draws, K, K), and the steps (draws, K) between their transitions."""
    size = A.shape[-1]
    moving = A * (1 - np.eye(size))
    with np.errstate(divide="ignore"):
        found = {"mean_stay": stays / moving.sum(-1)}  # 1 - A[i, i] would lose a rare exit to rounding
    try:
        recurrent = recurrent_states(A.max(0) > 0)
    except ValueError:  # the long run depends on the start
        return found
    time = stationary(A, recurrent) * stays
    return {"stationary": time / time.sum(-1, keepdims=True)} | found


def _switches(paths: np.ndarray, switched: np.ndarray, steps: Steps, states: Alphabet, prob: float) -> pd.DataFrame:
    """Where the likeliest state changes: the share of paths that enter the new state between the switches on either
    side, and an interval for when they do, each path taken at its nearest such entry."""
    likeliest = np.stack([(paths == state).sum(0) for state in range(len(states))]).argmax(0)
    (sequence, place), times = steps.positions(), times_of(steps)
    times = pd.Index(place) if times is None else times
    edges = np.append(np.flatnonzero((likeliest != np.roll(likeliest, 1)) | (place == 0)), len(place))
    rows = []
    for before, step, after in zip(edges, edges[1:], edges[2:]):
        if place[step]:
            enters = switched[:, before + 1 : after] & (paths[:, before + 1 : after] == likeliest[step])
            near = np.arange(before + 1, after)
            when = near[np.where(enters, np.abs(near - step), len(place)).argmin(1)][enters.any(1)]
            lower, upper = interval_of(when, prob) if len(when) else (step, step)
            name = sequence[step] if steps.names is None else steps.names[sequence[step]]
            moved = states[likeliest[before]], states[likeliest[step]]
            rows.append((name, step, *moved, len(when) / len(paths), lower, upper))
    table = pd.DataFrame(rows, columns=["sequence", "at", "from", "to", "prob", "earliest", "latest"])
    table = table.assign(**{name: times[table[name].to_numpy(int)] for name in ("at", "earliest", "latest")})
    return table if steps.several else table.drop(columns="sequence")
