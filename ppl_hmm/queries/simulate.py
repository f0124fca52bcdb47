"""Simulating data from a model."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppl_hmm.chain.capture import Simulation
from ppl_hmm.chain.running import isolated
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries import structured
from ppl_hmm.queries.binding import Model, check_model, moves_at
from ppl_hmm.queries.checks import Seed, check_count, check_size, generator
from ppl_hmm.queries.params import Draws, read_params
from ppl_hmm.queries.results import Simulated


def simulate(
    model: Model, like: int | Data, params: Any = None, *, seed: Seed = None, chain: str | None = None
) -> Simulated:
    """Draw `.observations`, with the `.path` and `.states` behind them and the `.params` used.

    `like` is a length, in which case a program is called with None; or data, whose lengths and covariates are kept.
    Unknowns are drawn from their priors, or from `params` if that is a posterior.

    >>> import ppl_hmm as ph
    >>> flip_flop = ph.HMM(2, [1, 0], [[0, 1], [1, 0]], ph.Categorical([[1, 0], [0, 1]], symbols="ab"))
    >>> "".join(ph.simulate(flip_flop, 5).observations)
    'ababa'
    """
    check_model(model, chain)
    rng, values = generator(seed), read_params(params)
    if isinstance(values, Draws):
        if isinstance(model, HMM):
            values.check_is_of(model)
        values = values.one(int(rng.integers(values.count)))
    length: Any = like if isinstance(like, int | float | np.number) else None
    if length is not None:
        check_count("like", length)
        check_size("The simulation", (int(length), 2))
    if isinstance(model, HMM):
        return _simulate_hmm(model, like if length is None else None, length, values, rng)
    run = Simulation(values, length).of(model, like if length is None else None, int(rng.integers(2**63)))
    name = run.chosen(chain)
    (observations, path), declaration = run.draws[name], run.chains[name]
    drawn = Params({site: value.detach().cpu().numpy() for site, value in run.values.items()})
    return Simulated(
        declaration.observed.steps, Alphabet(range(declaration.states)), path, observations.cpu().numpy(), drawn
    )


def _simulate_hmm(model: HMM, data: Data, length: Any, values: Params, rng: np.random.Generator) -> Simulated:
    if data is None:
        steps = Steps(np.full(length, np.nan), np.array([0, length], np.int64), False)
    else:
        steps = replace(read(data, model.emission.event_dim), labels=None)
    if isinstance(model, StructuredHMM):
        model = model.fixed_at(values) if data is None else model.with_coords(values.coords)
        model, layout = model.to_draw(steps, data is not None)
    model = model.fixed_at(values, None if data is None else steps)
    if not all(parameter.is_fixed for parameter in model.parameters.values()):
        if lacking := [name for name, parameter in model.parameters.items() if parameter.lacks_prior]:
            raise ValueError(
                f"simulate: {', '.join(lacking)} would be drawn from a default prior, which is not meant for that. "
                "Give values or priors, pass params=, or accept the defaults with model.resolve(data)."
            )
        model = model.adapted(None if data is None else steps)
        with isolated(int(rng.integers(2**63))), Simulation({}, None):
            drawn = model.sample_parameters()
        model = model.fixed_at(drawn)
    if isinstance(model, StructuredHMM):
        path, observations = structured.draw(model, layout, rng)
        steps = replace(steps, columns=tuple(layout.covariates.observed))
        known = {name: value.copy() for name, value in model.point.values.items()}
        return Simulated(steps, model.states, path, observations, Params(known | model.derived(known), model.coords()))
    known = model.unpack(model.theta.copy()) | {"A": model.A.copy()}
    path = draw_from_prior(moves_at(model, steps, model.theta, False), steps.offsets, rng)
    return Simulated(steps, model.states, path, model.emission.draw(known, path, rng), Params(known, model.coords()))
