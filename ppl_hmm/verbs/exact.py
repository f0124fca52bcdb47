"""Exact answers. Each verb is `verb(model, data, params=None)`, and `chain=` picks one of a program's chains.

`model` is an HMM or a Pyro program. `params` is a dict of values by name, a Fit, or a posterior, whose draws count
equally. Labels in the data are evidence: they are part of the likelihood, and every probability is given them.
`device="cuda"` runs the recursions on a GPU. Data in a Dask bag stay on the workers of the client `executor`, or of
the current one.
"""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.special import logsumexp

from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data, one_a_step
from ppl_hmm.engine.average_path import likeliest
from ppl_hmm.engine.binding import Model, bind, bind_one
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.gpu import Device, Gpu, gpu_named
from ppl_hmm.engine.limits import Seed, check_bytes, check_count, check_size, generator
from ppl_hmm.engine.on_bag import OnBag
from ppl_hmm.engine.params import Draws, read_params
from ppl_hmm.engine.results import Path, Probabilities
from ppl_hmm.kernels import viterbi as decoding
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.kernels.transitions import make_transitions
from ppl_hmm.progress import obeying_progress

_MOST_SAMPLED = 200  # draws whose best paths compete
_SAMPLED_STEPS = 2**23  # in all those paths


@obeying_progress
def log_likelihood(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    by: Literal["sequence"] | None = None,
    chain: str | None = None,
    device: Device = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Any:
    """log p(data): a float, or with `by="sequence"` an array. Each sequence's is multiplied by its weight.

    An impossible sequence gives -inf. Over a posterior this is the log of the mean likelihood. For a program the
    total takes in everything that it observes, unless `chain` is named.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical([[0.8, 0.2], [0.2, 0.8]]))
    >>> np.exp(ph.log_likelihood(coins, [[0, 0], [1]], by="sequence")).round(3).tolist()
    [0.322, 0.5]
    """
    if by not in (None, "sequence"):
        raise ValueError(f'by: expected None or "sequence", got {by!r}.')
    if is_bag(data):
        return OnBag(model, data, params, chain, device, executor).log_likelihood(by is not None)
    bound = bind(model, data, params, chain, any_chain=by is None)
    bound.check_scored()  # zero is right for a prefix, but seldom what was meant
    total: Any = None
    for batch in bound.batches(gpu_named(device)):
        logs = batch.first.weighted(batch.log_likelihoods()) if by else batch.totals()
        total = np.logaddexp.reduce(logs if total is None else np.concatenate([logs, total]), keepdims=True)
    mean = total[0] - math.log(bound.count)
    return mean if by else float(mean)


@obeying_progress
def log_joint(
    model: Model, data: Data, path: Any, params: Any = None, *, chain: str | None = None, progress: bool | None = None
) -> float:
    """log p(data, path), with the path given as state names or numbers. Missing entries of it are summed over."""
    bound = bind(model, data, params, chain)
    first, path = bound.first, bound.states.array[path.path] if isinstance(path, Path) else path
    states = bound.states.states_in(one_a_step("path", path, bound.steps), "path", bound.steps.where)
    if len(labels := first.labels):
        differs = (labels != states) & (labels >= 0) & (states >= 0)
        if first.weighted(np.bincount(bound.steps.positions()[0], differs, bound.steps.count)).any():
            return -np.inf
        states = np.maximum(states, labels)
    each = [own.log_likelihoods().sum() + (own.rest() if own.rest else 0.0) for own in bound.chains(states)]
    return float(each[0] if len(each) == 1 else logsumexp(each) - np.log(len(each)))


@obeying_progress
def forward(
    model: Model, data: Data, params: Any = None, *, chain: str | None = None, progress: bool | None = None
) -> np.ndarray:
    """log alpha (steps, K): row t is log p(observations up to t, state at t)."""
    bound = bind_one("forward", model, data, params, chain)
    return bound.space.marginal(bound.messages(backward=False), np.logaddexp)


@obeying_progress
def backward(
    model: Model, data: Data, params: Any = None, *, chain: str | None = None, progress: bool | None = None
) -> np.ndarray:
    """log beta (steps, K): row t is log p(observations after t | state at t).

    With durations the future depends on the age of the stay too, which is averaged over, given the past.
    """
    bound = bind_one("backward", model, data, params, chain)
    if bound.space.owners is None:
        return bound.messages(backward=True)
    log_alpha = np.maximum(bound.messages(backward=False), -1e300)
    log_ages = log_alpha - bound.space.marginal(log_alpha, np.logaddexp)[:, bound.space.owners]
    return bound.space.marginal(
        np.where(log_ages > -1e299, log_ages, -np.inf) + bound.messages(backward=True), np.logaddexp
    )


@obeying_progress
def filter(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    chain: str | None = None,
    device: Device = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Probabilities:
    """Each step's state probabilities (steps, K), given the observations up to that step."""
    if is_bag(data):
        return OnBag(model, data, params, chain, device, executor).result_of(filter)
    return _averaged(model, data, params, chain, device, smooths=False)


@obeying_progress
def smooth(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    chain: str | None = None,
    device: Device = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Probabilities:
    """Each step's state probabilities (steps, K), given its whole sequence."""
    if is_bag(data):
        return OnBag(model, data, params, chain, device, executor).result_of(smooth)
    return _averaged(model, data, params, chain, device, smooths=True)


def _averaged(model: Model, data: Data, params: Any, chain: str | None, device: Device, smooths: bool) -> Probabilities:
    bound = bind(model, data, params, chain)
    return Probabilities(bound.steps, bound.states, bound.probabilities(smooths, gpu_named(device)))


@obeying_progress
def viterbi(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    chain: str | None = None,
    device: Device = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Path:
    """The most probable path: `.path` has the states' numbers, `.states` their names.

    Over a posterior, the best paths of a sample of its draws compete, and each sequence gets the one that is most
    probable on average. `.log_prob` is then its `log_joint` over all the draws.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical([[0.8, 0.2], [0.2, 0.8]]))
    >>> ph.viterbi(coins, [0, 0, 1, 0, 0, 1, 1, 1]).path.tolist()  # a lone 1 is noise, a run is a switch
    [0, 0, 0, 0, 0, 1, 1, 1]
    """
    if is_bag(data):
        return OnBag(model, data, params, chain, device, executor).result_of(viterbi)
    gpu, bound = gpu_named(device), bind(model, data, params, chain)
    if bound.count > 1:
        return _best_on_average(bound, gpu)
    found = best_of_chain(one := bound.chain(0, as_logs=True), gpu)
    return found if one.space.owners is None else replace(found, path=one.space.path(found.path))


def _best_on_average(bound: BoundModel, gpu: Gpu | None) -> Path:
    """A draw flatters its own best path, so the judges are other draws, where there are enough."""
    first, steps = bound.first, len(bound.steps.values)
    count = min(bound.count, int(np.clip(_SAMPLED_STEPS // steps, 16, _MOST_SAMPLED)))
    check_size("The table of paths", (count, steps))
    sampled = np.arange(count) * bound.count // count
    found = (best_of_chain(bound.chain(draw, as_logs=True), gpu).path for draw in sampled.tolist())
    paths = np.array(list({path.tobytes(): path for path in found}.values()))
    if len(paths) > 1:
        paths = likeliest(paths, map(bound.chain, (sampled + bound.count // count // 2).tolist()))[None]
    path, by_sequence, total = first.space.path(paths[0]), -np.inf, -np.inf
    for own in bound.chains(path.astype(NO_LABELS.dtype)):
        logs = own.log_likelihoods()
        by_sequence = np.logaddexp(by_sequence, logs - math.log(bound.count))
        total = np.logaddexp(total, logs.sum() + (own.rest() if own.rest else 0.0) - math.log(bound.count))
    return Path(first.steps, first.states, path, float(total), np.asarray(by_sequence))


def best_of_chain(bound: BoundChain, gpu: Gpu | None = None) -> Path:
    """The best path in the chain's own states, from transitions that are laid out `as_logs`."""
    steps, states = len(bound.steps.values), bound.chain.transitions.states
    if steps > 10**6:
        long = int(bound.plan().cut["owned"].sum())  # only long sequences keep their back-pointers
        check_bytes(
            f"The path and back-pointers of {steps:,} steps",
            8 * steps + long * states * decoding.pointer_type(states).itemsize,
        )
    path, totals = gpu.viterbi(bound) if gpu else decoding.viterbi(bound.chain, bound.plan(), steps)
    if totals.min() == -np.inf:
        transitions = bound.chain.transitions
        transitions = make_transitions(
            transitions.lanes, np.exp(transitions.log_pi), transitions.A, transitions.targets, transitions.which, False
        )
        replace(bound, chain=bound.chain._replace(transitions=transitions)).refuse_impossible()
    log_probs = bound.weighted(totals if gpu else bound.by_sequence(totals))
    return Path(
        bound.steps, bound.states, path, float(log_probs.sum()) + (bound.rest() if bound.rest else 0.0), log_probs
    )


@obeying_progress
def sample_paths(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    draws: int = 1000,
    seed: Seed = None,
    chain: str | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Independent paths given the data, as state numbers (draws, steps).

    Over a posterior, each path comes from one of its draws, and those are used as evenly as they can be.
    """
    check_count("draws", draws)
    check_size("The table of paths", (draws,))
    rng, values, copies = generator(seed), read_params(params), np.array([draws])
    if isinstance(values, Draws):
        values, copies = values.shared_among(draws, rng)
    if (bound := bind(model, data, values, chain).over_newcomers()).count > len(copies):
        copies = draws // bound.count + (np.arange(bound.count) < draws % bound.count)
    paths, ends = np.zeros(0), np.append(0, copies.cumsum())
    for batch in bound.batches(gpu_named(device)):
        if not len(paths):
            check_size("The table of paths", shape := (draws, len(batch.first.steps.values)))
            paths = np.empty(shape, np.int64)
        own = ends[batch.numbers.start : batch.numbers.stop + 1]
        batch.draw_paths(own, rng, paths)
        paths[own[0] : own[-1]] = batch.first.space.path(paths[own[0] : own[-1]])
    if len(copies) > 1:
        rng.shuffle(paths)
    return paths
