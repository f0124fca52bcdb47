"""The simpler model inside a richer one. Its optima are quick to find, and the richer one cannot do worse from them."""

from dataclasses import replace

import numpy as np

from ppl_hmm.chain.running import isolated
from ppl_hmm.data.terms import Design
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.random_effects import effect_sites
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.links import Designs
from ppl_hmm.model.parameters import Parameter


def nested_in(problem: HMMProblem) -> HMMProblem | None:
    """Without its random effects; or if it has none, without the formulas that have no closed form."""
    model, layout, numerical = problem.resolved, problem.layout, problem.blocks.numerical
    sites: dict[str, Parameter] = {}

    def parametric(name: str, designs: list[Design]) -> list[Design]:
        return designs[: min(model.links[name].effects(), default=None)] if name in model.links else designs

    for name in model.formulas:
        link, terms = model.links[name], [design.coding["terms"] for design in parametric(name, layout.designs[name])]
        effects = [site for pair in link.effects().values() for site in pair]
        if f"{name}_coef" in numerical and (terms == [["Intercept"]] or not problem.has_random_effects):
            sites[name] = link.argument._replace(prior=None)
        for effect in effects if problem.has_random_effects and name not in sites else ():
            sites[effect] = model.parameters[effect].given(model.parameters[effect].ordinary(model.shapes[effect]))
    if not sites:
        return None

    def kept(designs: Designs) -> Designs:
        return {name: parametric(name, own) for name, own in designs.items() if name not in sites}

    gone = {site for name in sites.keys() & model.links.keys() for site in model.links[name].sites()}
    simpler = model._with(
        coefficients={name: site for name, site in model.coefficients.items() if name not in gone},
        codings={name: coding for name, coding in model.codings.items() if name not in sites},
    ).holding(sites)
    own = replace(layout, emitting=kept(layout.emitting), moving=kept(layout.moving), starting=kept(layout.starting))
    return HMMProblem(simpler, own, "mle" if problem.use == "mle" else "map")


def from_nested(problem: HMMProblem, simpler: HMMProblem, values: Values) -> Values:
    """The same models in the richer one's sites."""
    model, count = problem.model, max(map(len, values.values()))
    found = {name: value for name, value in values.items() if name in model.parameters}
    for effect, (_, _, scale) in effect_sites(model).items():
        found |= {effect: np.zeros((1, *model.shapes[effect])), scale: _modest(problem.resolved, scale)}
    for name in model.formulas.keys() - simpler.model.formulas.keys():
        argument = simpler.model.arguments_at([name], values, {})[name][:, 0]
        found |= model.links[name].start({name: argument}, problem.outline.designs[name])
    return problem.completed({name: np.broadcast_to(v, (count, *v.shape[1:])) for name, v in found.items()}, count)


def _modest(model: HMM, scale: str) -> np.ndarray:
    """A scale of random effects that lets no subject's states change places."""
    if (prior := model.parameters[scale].prior) is None:
        return model.fixed_values[scale]
    with isolated(0):
        drawn = prior.sample((99,)).numpy()[(slice(None), *[None] * (len(model.shapes[scale]) - len(prior.shape())))]
    alike = [axis for axis, dim in enumerate(model.parameters[scale].dims, 1) if dim in ("state", "move")]
    return np.broadcast_to(np.median(drawn, (0, *alike), keepdims=True) / 4, (1, *model.shapes[scale]))
