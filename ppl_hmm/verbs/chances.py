"""Two everyday questions that likelihoods answer: how likely is this future, and which model made these data?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp, softmax

from ppl_hmm.data.bags import joined
from ppl_hmm.data.numbers import as_probabilities
from ppl_hmm.data.sequences import Data, Sequences, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.engine.params import read_params
from ppl_hmm.model.hmm import HMM
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.exact import log_likelihood


@obeying_progress
def chance_of(
    model: Model,
    future: Data,
    params: Any = None,
    *,
    after: Data = None,
    log: bool = False,
    chain: str | None = None,
    progress: bool | None = None,
) -> float:
    """The probability that the next observations are `future`, from the start or `after` one sequence seen so far.

    A missing step in `future` stands for anything. For continuous emissions or exact times this is a density.
    Over a posterior it is the mean of the draws' answers. `log=True` gives the logarithm.
    A program receives `after` and `future` joined.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[1, 0], [0, 1]], ph.Categorical([[0.5, 0.5], [1, 0]], symbols="HT"))
    >>> round(ph.chance_of(coins, "HH"), 6), round(ph.chance_of(coins, "HH", after="T"), 6)
    (0.625, 0.25)
    """
    values = read_params(params)
    is_from_start = after is None or (hasattr(after, "__len__") and not len(after))
    before = []
    for past in () if is_from_start else bind(model, after, values, chain, any_chain=True).batches():
        if (steps := past.first.steps).count > 1:
            raise ValueError(f"after: expected the one sequence that the future continues, got {steps.count}.")
        before.append(past.totals())
        past.check_possible(before[-1])
    data, each = future, []
    if not is_from_start:
        is_timed = isinstance(model, HMM) and model.transitions.is_continuous
        data = _in_time(model, after, future) if is_timed else _joined(after, future, steps.values.ndim - 1)
    for whole in bind(model, data, values, chain, any_chain=True).batches():
        if before and whole.first.steps.count > 1:
            raise ValueError("future: joined to after, it makes several sequences. Give the steps of one.")
        each.append(whole.totals())
    logs = np.concatenate(each) - (np.concatenate(before) if before else 0.0)
    mean = float(logsumexp(logs) - np.log(len(logs)))
    return mean if log else float(np.exp(mean))


def _in_time(model: Any, after: Data, future: Data) -> Steps:
    """One sequence in continuous time, with the times and covariates of both."""
    before, later = model.read(after), model.read(future)
    if later.count > 1 or not later.times[0] > before.times[-1]:
        raise ValueError(f"future: expected one sequence whose times follow {before.times[-1]}, the last of after.")
    whole = joined([before, later])
    return replace(whole, offsets=whole.offsets[::2], several=False, weights=None, names=before.names)


def _joined(after: Data, future: Data, event_dim: int) -> Data:
    """One sequence of the same kind as `after`, since a program may rely on that."""
    if isinstance(after, str) and isinstance(future, str):
        return after + future
    parts = [read(part, event_dim) for part in (after, future)]
    if any(part.weights is not None and (part.weights != 1).any() for part in parts):
        raise ValueError("weights: a future continues one sequence, seen once. Give after and future without weights.")
    if parts[1].count > 1:
        raise ValueError(f"future: expected one sequence to follow after, got {parts[1].count}.")
    is_numeric = all(part.values.dtype.kind in "biuf" for part in parts)
    values = np.concatenate([part.values if is_numeric else part.values.astype(object) for part in parts])
    if any(part.labels is not None for part in parts):
        labels = [[None] * len(part.values) if part.labels is None else part.labels.tolist() for part in parts]
        return Sequences(values, labels=labels[0] + labels[1])
    if isinstance(after, torch.Tensor):
        joined = torch.tensor(values if is_numeric else np.where(pd.isna(values), np.nan, values).astype(float))
        return joined.to(after.device)
    return values.tolist() if isinstance(after, list | tuple | str) and not event_dim else values


@obeying_progress
def which_model(
    models: Mapping[Any, Model],
    data: Data,
    params: Mapping[Any, Any] | None = None,
    *,
    prior: Any = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Weigh models of known parameters against each other, with a row for each in the order given.

    The columns are `log_likelihood`, `likelihood_ratio` against the first model, `prior` and `posterior`. `prior`
    is a probability for each model, in order or by name, and is even by default. `params` goes by the model's name.

    >>> import ppl_hmm as ph
    >>> fair, bent = (ph.HMM(1, [1], [[1]], ph.Categorical([B])) for B in ([0.5, 0.5], [0, 1]))
    >>> ph.which_model({"fair": fair, "bent": bent}, [1, 1])["posterior"].round(6).to_dict()
    {'fair': 0.2, 'bent': 0.8}
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise TypeError(
            f'models: expected two or more by name, as in {{"fair": ..., "loaded": ...}}, got {models!r:.80}.'
        )
    names, params = list(models), {} if params is None else params
    if not isinstance(params, Mapping) or not params.keys() <= models.keys():
        raise ValueError(f"params: expected a dict by the models' names {names}, got {params!r:.80}.")
    probs = _prior_probs(prior, names)
    logs = np.array([log_likelihood(models[name], data, params.get(name)) for name in names])
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        weighted = logs + np.log(probs)
        ratios = np.where(logs == logs[0], 1.0, np.exp(logs - logs[0]))
    if weighted.max() == -np.inf:
        raise ValueError(
            "data: impossible under every model that the prior allows. ph.viterbi names the first bad step."
        )
    table = {"log_likelihood": logs, "likelihood_ratio": ratios, "prior": probs, "posterior": softmax(weighted)}
    return pd.DataFrame(table, pd.Index(names, name="model", tupleize_cols=False))


def _prior_probs(prior: Any, names: list[Any]) -> np.ndarray:
    if prior is None:
        return np.full(len(names), 1 / len(names))
    if isinstance(prior, Mapping) and prior.keys() == set(names):
        prior = [prior[name] for name in names]
    if np.shape(prior) != (len(names),):
        raise ValueError(f"prior: expected a probability for each of the models {names}, got {prior!r}.")
    return as_probabilities("prior", np.array(prior, float))
