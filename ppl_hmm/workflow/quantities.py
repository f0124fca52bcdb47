"""What follows from the parameters and the paths, with intervals: the long run, stays, shares and switches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.data.times import times_of
from ppl_hmm.model.composite import under
from ppl_hmm.model.part import Tensors
from ppl_hmm.model.transitions import recurrent_states, stationary
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import Binder, Model, StructuredBinder, binder_for
from ppl_hmm.queries.bound import Bound
from ppl_hmm.queries.checks import Seed, check_count
from ppl_hmm.queries.vectorised import at_each
from ppl_hmm.queries.verbs import sample_paths
from ppl_hmm.workflow.groups import thinned
from ppl_hmm.workflow.intervals import interval_of
from ppl_hmm.workflow.loops import loop_of


@dataclass(frozen=True, eq=False, repr=False)
class Derived:
    summary: pd.DataFrame  # by quantity and state: the mean, median and interval
    draws: dict[str, np.ndarray]  # of each quantity
    switch_probs: pd.Series  # at each step, the chance that the state differs from the one before
    switches: pd.DataFrame  # a row for each switch of the likeliest states: how sure, and when

    def __repr__(self) -> str:
        return f"{self.summary.to_string(float_format='{:.4g}'.format)}\n\n{self.switches.to_string(max_rows=20)}"


def derived(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    prob: float = 0.9,
    draws: int = 1000,
    seed: Seed = None,
    chain: str | None = None,
) -> Derived:
    """Quantities with their central `prob` intervals, from `draws` paths and as many of a posterior's draws.

    - `stationary`: the long-run share of each state, if there is one matrix of moves and it has only one.
    - `mean_stay`: the expected steps in a state before leaving it, if there is one matrix of moves.
    - `time_in_state`: the share of these data's steps, and `switches`: how many there were.

    Without a posterior, only the paths are uncertain.
    """
    check_count("draws", draws)
    values = thinned(params, draws)
    bound = (binder := binder_for(model, data, values, chain)).bound(0)
    steps, states = bound.steps, bound.states
    paths = sample_paths(model, data, values, draws=draws, seed=seed, chain=chain)
    sequence, place = steps.positions()
    weights = np.ones(len(place)) if steps.weights is None else steps.weights[sequence]
    switched = (paths != np.roll(paths, 1, 1)) & (place > 0)

    found = _long_run(*moves_between_states(binder)) if has_one_matrix(binder, bound) else {}
    found["time_in_state"] = np.stack([(paths == k) @ weights for k in range(len(states))], 1) / weights.sum()
    found["switches"] = switched @ weights
    rows = {}
    for name, drawn in found.items():
        for state, column in zip(states if drawn.ndim > 1 else [""], drawn.reshape(len(drawn), -1).T):
            median = np.quantile(column, 0.5, method="inverted_cdf")
            rows[name, state] = (column.mean(), median, *interval_of(column, prob))
    index = pd.MultiIndex.from_tuples(list(rows), names=["quantity", "state"])
    summary = pd.DataFrame(list(rows.values()), index, ["mean", "median", "lower", "upper"], float)
    chances = pd.Series(switched.mean(0), steps.frame_index(), name="switch")
    return Derived(summary, found, chances, _switches(paths, switched, steps, states, prob))


def has_one_matrix(binder: Binder, bound: Bound) -> bool:
    """Whether all the moves are alike, at every draw. A loop has a table of them even then."""
    moves, is_move = bound.chain.moves, bound.steps.positions()[1] > 0
    if loop_of(bound) is None:
        return len(moves.A) == 1
    tables = (batch.moves()[1][:, moves.which[is_move]] for batch in batches_of(binder))
    return bool(is_move.any()) and all(np.allclose(A, A[:, :1], 1e-12, 0) for A in tables)


def moves_between_states(binder: Binder) -> tuple[np.ndarray, np.ndarray]:
    """A (draws, K, K), averaged over the data's moves if it changes; and the mean steps from one move to the next."""

    def shares(steps: Steps, which: np.ndarray, count: int) -> np.ndarray:
        used = which[steps.positions()[1] > 0] if len(which) else ()
        return np.bincount(used, minlength=count) / len(used) if len(used) else np.full(count, 1 / count)

    if isinstance(binder, StructuredBinder) and (durations := binder.model.durations) is not None:
        model, (designs, which) = binder.model, binder.layout.matrices

        def at_draw(drawn: Tensors) -> tuple[torch.Tensor, ...]:
            values = model.values_of(model.moved, binder.known | drawn, designs)
            weights = torch.tensor(shares(binder.layout.steps, which, int(which.max(initial=0)) + 1))
            return (weights[:, None, None] * values.pop("A")).sum(0), 1 + durations.mean(under("durations", values), 1)[
                0
            ]

        A, stays = at_each(at_draw, binder.drawn, binder.count)
        return A, stays
    means = []
    for batch in batches_of(binder):
        matrices = batch.moves()[1]
        means.append(
            np.tensordot(matrices, shares(batch.first.steps, batch.first.chain.moves.which, matrices.shape[1]), (1, 0))
        )
    return (A := np.concatenate(means)), np.ones(A.shape[:2])


def _long_run(A: np.ndarray, stays: np.ndarray) -> dict[str, np.ndarray]:
    """From matrices (draws, K, K), and the steps (draws, K) between their moves."""
    size = A.shape[-1]
    moving = A * (1 - np.eye(size))
    with np.errstate(divide="ignore"):
        found = {"mean_stay": stays / moving.sum(-1)}  # 1 - A[i, i] would lose a rare exit to rounding
    try:
        recurrent = recurrent_states(A.max(0) > 0)
    except ValueError:  # the long run depends on the start
        return found
    time = stationary(torch.tensor(A).clamp(min=1e-300), recurrent).numpy() * stays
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
