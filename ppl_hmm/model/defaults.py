"""A structured HMM's default priors and starting values, gathered from its parts."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.composite import prefixed
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.part import Values
from ppl_hmm.model.priors import default_dirichlet
from ppl_hmm.model.scoring import evenly_spaced

if TYPE_CHECKING:
    from ppl_hmm.model.structured import StructuredHMM


def plausible_stays(model: "StructuredHMM", layout: Layout) -> Steps:
    """Stays are never seen, so these stand in for their data: draws spread evenly in logs, up to 100 steps."""
    assert model.durations is not None
    limits = [len(names) for dim, names in model.durations.dimensions().items() if dim != "component"]
    totals = [model.arguments[name] for name in model.moved if model.arguments[name].support == "whole"]
    limits += [int(np.asarray(total.values).max()) + 1 for total in totals]
    draws = np.round(np.geomspace(1, min(max(layout.steps.lengths.max(), 3), 100, *limits), 64)) - 1
    return Steps(draws, np.array([0, len(draws)]), False)


def guesses(model: "StructuredHMM", layout: Layout, rows: Any, weights: Any, stays: Any, rng: Any) -> Values:
    """The parts' arguments (starts, ...), from weights (starts, K, rows) and rough lengths of stay (starts, K)."""
    found = model.emission.start(layout.numbers[rows], weights / weights.sum(-1, keepdims=True), rng)
    if model.durations is not None:
        draws = plausible_stays(model, layout).values
        near = np.exp(-2 * np.log((draws + 1) / stays[..., None]) ** 2) + 1e-4
        found |= prefixed("durations", model.durations.start(draws, near / near.sum(-1, keepdims=True), rng))
    return {name: value.reshape(len(weights), *model.shape_of(model.arguments[name])) for name, value in found.items()}


def default_priors(model: "StructuredHMM", layout: Layout | None) -> dict[str, Distribution]:
    """By site. Without data, only those that do not depend on them."""
    count = len(model.states)
    priors = dict.fromkeys({"pi", "A"} & model.arguments.keys(), default_dirichlet(count))
    if layout is None:
        return priors
    layout.check_scored()
    lacking = {name for name, link in model.links.items() if any(model.parameters[s].lacks_prior for s in link.sites())}
    if lacking & set(model.emitted):
        priors |= model.emission.priors_for(layout.steps, count)
    if model.durations is not None and lacking & set(model.moved[1:]):
        priors |= prefixed("durations", model.durations.priors_for(plausible_stays(model, layout), count))

    @cache
    def typical() -> Values:
        rows = evenly_spaced(np.flatnonzero(layout.is_seen), 1024)
        return guesses(
            model, layout, rows, np.ones((1, count, len(rows))), np.full((1, count), 5), np.random.default_rng(0)
        )

    found: dict[str, Distribution] = {}
    for name in lacking:
        found |= model.links[name].priors(priors.get(name), typical, layout.designs.get(name), layout.covariates)
    return found
