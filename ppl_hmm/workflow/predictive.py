"""Replicated data, as the groups that ArviZ's own checks read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_hmm.chain.capture import Simulation
from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.running import isolated
from ppl_hmm.data.angles import nearest_to
from ppl_hmm.data.names import as_name
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.inference.output import result_of, to_arviz
from ppl_hmm.inference.subject import Subject, subject_of
from ppl_hmm.model.autoregression import own_terms
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import own_lag
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.batching import ages_to_draw, batches_of
from ppl_hmm.queries.binding import Model, PlainBinder, StructuredBinder, bind_each, binder_for
from ppl_hmm.queries.bound import Bound
from ppl_hmm.queries.checks import Seed, check_count, check_size, generator
from ppl_hmm.queries.params import Draws
from ppl_hmm.queries.simulate import simulate
from ppl_hmm.workflow.drawing import observations_from, paths_from
from ppl_hmm.workflow.emissions import holds_angles, part_at, symbols_in
from ppl_hmm.workflow.future import Ready
from ppl_hmm.workflow.groups import by_draw, draws_in, groups_of, with_data
from ppl_hmm.workflow.loops import refuse_loop
from ppl_hmm.workflow.replicas import replicas

_MOST_CELLS = 2**14  # steps times states


def posterior_predictive(
    model: Model, data: Data, posterior: Any, *, seed: Seed = None, chain: str | None = None
) -> Any:
    """A copy of the posterior with a `posterior_predictive` group: at each draw, a new path and new observations.

    They have the lengths and covariates of `data`, which become the `observed_data`. Symbols that are not numbers
    are given by their place in the coordinate `symbol`.
    """
    draws, groups, rng = draws_in(posterior), groups_of(posterior), generator(seed)
    refuse_loop("posterior_predictive", next(bind_each(model, data, draws, chain)))  # and another model's posterior
    subject = subject_of(model, data, "draw", draws.one(0))
    observed = observed_by(model, subject)
    replicated = _group(
        subject, lambda: _simulated(model, data, draws, rng, chain), groups["posterior"], observed, chain
    )
    return result_of(with_data(groups, observed) | {"posterior_predictive": replicated})


def prior_predictive(model: Model, data: Data, *, draws: int = 500, seed: Seed = None, chain: str | None = None) -> Any:
    """An ArviZ result with the groups `prior`, `prior_predictive` and `observed_data`.

    Default priors are those that a fit to `data` would use.
    """
    check_count("draws", draws)
    check_size("draws: the prior's values", (draws, 500))  # each draw is held as tensors of its own, in about 4 kB
    subject, rng = subject_of(model, data, "draw"), generator(seed)
    model, observed = subject.resolved, observed_by(model, subject)
    check_size("The replicated data", (draws, max((each.size for each in observed.values()), default=1)))
    with isolated(int(rng.integers(2**63))), Simulation({}, None):
        sites = [model.sample_parameters() for _ in range(draws)] if isinstance(model, HMM) else []
    runs = [] if sites else [simulate(model, data, seed=rng, chain=chain) for _ in range(draws)]
    each = sites or [run.params for run in runs]
    drawn = Draws({name: np.stack([np.asarray(one[name]) for one in each]) for name in each[0]}, {}, draws)
    values = {name: array[None] for name, array in drawn.values.items()}
    variables, coords = subject.variables(values, {})
    if not variables:
        raise ValueError("model: every parameter is fixed, so it has no prior. Draw data from it with ph.simulate.")
    prior = groups_of(to_arviz(variables, {}, {}, coords, {"priors": subject.priors()}))["posterior"]

    def simulated() -> np.ndarray:
        if not isinstance(model, HMM):
            return np.stack([run.observations for run in runs])
        free = {name: array for name, array in drawn.values.items() if not model.parameters[name].is_fixed}
        return _simulated(model, data, replace(drawn, values=free), rng, chain)

    replicated = _group(subject, simulated, prior, observed, chain)
    return result_of({"prior": prior, "prior_predictive": replicated, "observed_data": observed})


def observed_by(model: Model, subject: Subject) -> Any:
    """The group `observed_data`. It is empty where a program observes only residuals."""
    import xarray as xr

    coords = subject.params({}).coords if isinstance(model, HMM) else {}
    placeholder: Any = {"none": (("chain", "draw"), np.zeros((1, 1)))}
    return groups_of(to_arviz(placeholder, {}, subject.observed_data(), coords, {})).get("observed_data", xr.Dataset())


def _simulated(model: Model, data: Data, draws: Draws, rng: np.random.Generator, chain: str | None) -> np.ndarray:
    """The observations (draws, steps, ...). Labels are left out, as no new path need keep to them."""
    if isinstance(model, HMM):
        data = Ready(steps := replace(read(data, model.emission.event_dim), labels=None))
    binder = binder_for(model, data, draws, chain)
    if isinstance(binder, StructuredBinder):
        # Where a simulation must go step by step, the draws go side by side. Short data are quicker so too.
        is_stepwise = own_lag(binder.model, steps) and not own_terms(binder.model, binder.layout.covariates)
        if is_stepwise or len(steps.values) < 2 * draws.count:
            binder.ages = ages_to_draw(binder, int(steps.lengths.max()))
            return replicas(binder, np.arange(draws.count), steps, rng)[1]
    # One of several chains may read what another draws. And a block draws for every state, which suits only short data.
    elif isinstance(binder, PlainBinder) or not (chain or _cells_in(binder.bound(0)) > _MOST_CELLS):
        copies, paths = np.ones(draws.count, np.int64), []
        for batch in batches_of(binder):
            steps, own = batch.first.steps, copies[batch.numbers]
            paths.append(paths_from(batch, batch.moves()[0], np.arange(len(steps.values)), steps.lengths, own, rng))
        return observations_from(binder, Declaration.picked_on, np.concatenate(paths), copies, rng)
    return np.stack([simulate(model, data, values, seed=rng, chain=chain).observations for values in draws.each()])


def _cells_in(bound: Bound) -> int:
    return len(bound.steps.values) * len(bound.states)


def _group(subject: Subject, simulated: Callable[[], np.ndarray], like: Any, observed: Any, chain: str | None) -> Any:
    names = [
        name for name in observed.data_vars if name == as_name(f"{chain}_obs") or (not chain and name.endswith("_obs"))
    ]
    if not names:
        raise ValueError(
            "model: what its chain observes depends on the parameters, as residuals do, so the data cannot be "
            "replicated. Pass the data themselves as obs=, and move the rest into the emission."
        )
    seen, model = observed[names[0]], subject.resolved
    check_size("The replicated data", shape := (like.sizes["chain"] * like.sizes["draw"], *seen.shape))
    values = simulated().reshape(shape[0], shape[1], -1)
    if isinstance(model, HMM):
        data = seen.to_numpy().reshape(shape[1], -1)
        columns = [_as_observed(model, n, values[..., n], data[:, n]) for n in range(values.shape[-1])]
        values = np.stack(columns, -1)
    return by_draw(like, names[0], values.reshape(shape), seen.dims, dict(observed.coords))


def _as_observed(model: HMM, place: int, column: np.ndarray, seen: np.ndarray) -> np.ndarray:
    symbols = symbols_in(part := part_at(model.emission, place))
    if holds_angles(part) and (seen > np.pi).any() and not (seen < 0).any():  # the data count from 0 to 2 pi
        return nearest_to(np.pi, column.astype(float))
    if symbols is None or (symbols.array.dtype.kind in "if" and not isinstance(model, StructuredHMM)):
        return column.astype(float) if column.dtype == object else column
    return symbols.encode(column.reshape(-1), str).astype(np.int64).reshape(column.shape)
