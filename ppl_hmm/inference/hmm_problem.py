"""An HMM with its data, as a `Problem`."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from ppl_hmm.data.angles import nearest_to
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.diagnostics import DegenerateWarning, warn
from ppl_hmm.inference.output import Labelling, Ordered, StateAxes, Variables, describe_priors, layout_of
from ppl_hmm.inference.parted_density import PartedDensity, is_parted
from ppl_hmm.inference.problem import Occupancy
from ppl_hmm.inference.random_effects import coupled_effects, effect_sites
from ppl_hmm.inference.relabel_hmm import Relabeller
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.arrays import Coords, Values
from ppl_hmm.model.as_program import Program, Transforms, as_sampled
from ppl_hmm.model.default_priors import HalfStudentT, MatrixF
from ppl_hmm.model.families.observed import Observed
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Excerpt, Layout, own_reads
from ppl_hmm.model.observations import Observations
from ppl_hmm.model.outline import Outline, with_default_priors
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use
from ppl_hmm.model.tables import draws_at, space_at
from ppl_hmm.model.transitions.markov import StateSpace

_FIRST_REACH = 24  # steps for which stays are followed, until an estimate tells how long they are
_MOST_SMOOTHED = 2**24  # steps times states


class HMMProblem:
    """`source` is all that reads the data. For data on a cluster, bag_problem.py replaces it."""

    has_data = True

    def __init__(self, model: HMM, layout: Layout, use: Use) -> None:
        layout.check_scored()
        self.model, self.layout, self.use = model, layout, use
        self.source: Any = layout
        self.space: StateSpace = model.state_space(
            min(_FIRST_REACH, int(layout.steps.lengths.max())) if model.durations else 0
        )
        self.transforms: Transforms = {}  # from the density's coordinates to random effects

    def __getstate__(self) -> dict[str, Any]:
        """A copy works out again what is large or compiled."""
        return {name: value for name, value in vars(self).items() if name not in ("density", "blocks")}

    def for_use(self, use: Use) -> Self:
        other = object.__new__(type(self))
        vars(other).update(self.__getstate__(), use=use, resolved=self.resolved)
        return other

    @cached_property
    def outline(self) -> Outline:
        return Outline.of(self.source)

    @cached_property
    def resolved(self) -> HMM:
        if not any(site.lacks_prior for site in self.model.parameters.values()):
            return self.model
        return with_default_priors(self.model, self.outline, self.own_reads())

    @property
    def has_random_effects(self) -> bool:
        return bool(effect_sites(self.model))

    def own_reads(self) -> frozenset[tuple[str, int]]:
        return own_reads(self.model, self.layout.covariates)

    def forget(self) -> None:
        """What it has worked out, once its state space or its transforms have changed."""
        vars(self).pop("density", None), vars(self).pop("blocks", None)

    def release(self) -> None:
        vars(self).pop("blocks", None)

    @property
    def _learned(self) -> HMM:
        """With the priors that count."""
        return self.model if self.use == "mle" else self.resolved

    # For EM and Gibbs.

    def as_hmm(self) -> Self:
        return self

    def to_hmm(self, init: Params) -> Params:
        return init

    def from_hmm(self, values: Values) -> Values:
        return self.model.reported(values)

    def _blocks_on(self, layout: Layout) -> Blocks:
        return Blocks(self._learned, layout, self.use, lambda: self.outline.sample, self.space, lambda: self.density)

    @cached_property
    def blocks(self) -> Blocks:
        return self._blocks_on(self.layout)

    def on(self, excerpt: Excerpt, offsets: np.ndarray, weights: np.ndarray) -> "HMMProblem":
        """With the same priors, on some of its steps."""
        other = HMMProblem(self.model, self._layout_of(excerpt, offsets, weights), self.use)
        other.outline, other.resolved, other.space = self.outline, self._learned, self.space
        return other

    def each_layout[Result](self, function: Callable[[Layout], Result]) -> list[Result]:
        return [function(self.layout)]

    def _layout_of(self, excerpt: Excerpt, offsets: np.ndarray, weights: np.ndarray | None = None) -> Layout:
        (numbers, labels, designs), emitted = excerpt, self.model.emitted
        emitting, observations = {name: own for name, own in designs.items() if name in emitted}, Observations(numbers)
        if self.model.emission.is_discrete and numbers[0].size == 1 and not emitting:
            rows, codes = distinct_rows([numbers], len(numbers))
            observations = Observations(numbers[rows], codes_of(codes, len(rows) - 1))
        moving = {name: own for name, own in designs.items() if name not in emitted}
        steps = Steps(numbers, offsets, True, weights=weights)
        return Layout(steps, observations, labels if labels.max() >= 0 else NO_LABELS, emitting, moving)

    @property
    def labelled(self) -> np.ndarray:
        """The labels in use, with -1 if some step has none."""
        if isinstance(self.model.emission, Observed):
            return np.arange(len(self.model.states))
        return np.unique(self.layout.labels) if len(self.layout.labels) else np.array([-1])

    def completed(self, values: Values, count: int) -> Values:
        """With ordinary values for the sites that are lacking, such as random effects."""
        sites, shapes = self.model.parameters, self.model.shapes
        lacking = {name: sites[name].ordinary(shapes[name])[None] for name in sites if name not in values}
        return self.with_fixed({name: value.repeat(count, 0) for name, value in lacking.items()} | values)

    def with_fixed(self, values: Values) -> Values:
        """With the fixed entries put in, and probabilities normalised."""
        sites = self.model.parameters
        return {
            name: sites[name].keep_fixed(v) for name, v in values.items() if not sites[name].is_fixed
        } | self.model.fixed_values

    def checked(self, given: Params) -> Values:
        """The values that a user gave, as one draw."""
        fixed = self.model.fixed_at(dict(given))
        return {name: fixed.fixed_values[name] for name in fixed.by_site(given) if name in fixed.fixed_values}

    def refuse_impossible(self, values: Values) -> None:
        """Name the first impossible step, if there is one."""
        BoundHMM(self.model, self.layout, values).check_possible()

    @cached_property
    def relabeller(self) -> Relabeller:
        return Relabeller(self._learned, self.outline, self.labelled, with_priors=self.use != "mle")

    # For the methods that follow gradients.

    @cached_property
    def density(self) -> Density:
        model = _without_floors(self.resolved) if self.use == "mle" else self.resolved
        program = Program(model, self.layout, self.space, transforms=self.transforms)
        is_large = is_parted(self.layout, self.space)
        density = PartedDensity(program, self.use) if is_large else Density(program, None, self.use)
        density.checks, density.needs_search = 1, bool(model.emitted) or self.labelled[0] < 0
        return density

    def sites_of(self, values: Values, draw: int) -> dict[str, np.ndarray]:
        return as_sampled(self.model, {name: value[draw % len(value)] for name, value in values.items()})

    def to_sites(self, params: Params) -> Mapping[str, Any]:
        return self.sites_of(self.checked(params), 0)

    def values_at(self, points: np.ndarray) -> Values:
        values, sites = self.density.values(points), self.model.parameters
        return self.model.reported(
            {n: nearest_to(0, v) if sites[n].support == "angle" else v for n, v in values.items() if n in sites}
        )

    def relabelled(self, points: np.ndarray, pivot: int, labelling: Labelling) -> Ordered:
        found = self.relabeller.in_order(self.values_at(points), pivot, labelling)
        return found._replace(values=self.model.reported(found.values))

    def random_effects(self) -> np.ndarray:
        return coupled_effects(self.model, self.layout, self.density.unknowns)[0]

    def enlarge(self, values: Values, error: float) -> bool:
        if not 0 < (reach := self.space.reach) < (longest := int(self.layout.steps.lengths.max())):
            return False
        count = max(map(len, values.values()))
        each = (draws_at(values, slice(draw, draw + 1)) for draw in range(0, count, count // 8 + 1))
        if (needed := max(space_at(self.model, own, self.layout, error).reach for own in each)) <= reach:
            return False
        self.space = self.model.state_space(min(longest, max(needed * 5 // 4 + 2, reach * 3 // 2)))
        self.forget()
        return True

    # For the results.

    def fixed_at(self, params: Params) -> HMM:
        return self.model.fixed_at(params)

    def free_parameters(self) -> int:
        """Random effects are integrated out, so they are none."""
        model, effects = self.model, effect_sites(self.model)
        free = {name: site for name, site in model.parameters.items() if not site.is_fixed and name not in effects}
        return sum(site.degrees_of_freedom(model.shapes[name]) for name, site in free.items())

    def observations(self) -> float:
        return self.source.count_seen()

    def steps(self) -> int:
        return len(self.source.steps.values)

    def check_columns(self) -> None:
        model, kinds = self.model, self.model.emission.column_kinds()
        is_empty = np.isnan(self.outline.extremes[0]) if len(kinds) > 1 else [not self.outline.sample.is_seen.any()]
        sites = [site for name in model.emitted for site in model.links[name].sites()]
        for state in np.flatnonzero(model.transitions.is_exact & model.transitions.allowed.any(0)):
            if state not in self.layout.labels:
                warn(
                    f"No row records the exactly timed state {model.states[state]!r}, so nobody is taken to have "
                    "entered it. A record is its name as the observation, or a label: Sequences(labels=...).",
                    DegenerateWarning,
                )
        for place in np.flatnonzero(is_empty).tolist():
            name = kinds[place].name if kinds[place].name is not None else place if len(kinds) > 1 else model.column
            # All the emission's sites, unless they are named after the columns. The longest name that fits owns one.
            owners = {
                s: max((str(k.name) for k in kinds if s.startswith(f"{k.name}_")), key=len, default=None) for s in sites
            }
            own = [model.parameters[site] for site in [site for site in sites if owners[site] == name] or sites]
            if any(not p.is_fixed if self.use == "mle" else p.lacks_prior and p.support != "simplex" for p in own):
                column = "" if name is None else f", column {name!r}"
                raise ValueError(
                    f"data{column}: every value is missing, so there is nothing to learn its parameters from. "
                    "Check the column, leave it out, or give them values or priors."
                )

    def occupancy(self, params: Params) -> Occupancy | None:
        model, steps = self.model, self.source.steps
        if all(model.parameters[site].is_fixed for name in model.emitted for site in model.links[name].sites()):
            return None
        values = {name: np.asarray(params[name])[None] for name in model.parameters}
        if self.has_data and len(steps.values) * self.space.size <= _MOST_SMOOTHED:
            probs = BoundHMM(model, self.layout, values, self.space).probabilities(smooths=True)
            return Occupancy(model.states, np.repeat(steps.copies, steps.lengths) @ probs, steps, probs)
        return (
            Occupancy(model.states, self.blocks.visits(self.blocks.pack(values)[0]), steps, None)
            if self.blocks.is_compiled
            else None
        )

    def params(self, values: Values) -> Params:
        return Params({name: np.array(value[0]) for name, value in values.items()}, self.model.coords())

    def variables(self, values: Values, chains: int, axes: StateAxes) -> tuple[Variables, Coords]:
        """Fixed parameters are left out, as ArviZ cannot diagnose a constant."""
        free = {name: values[name] for name, site in self.model.parameters.items() if not site.is_fixed}
        found = {name: (self.model.parameters[name].dims, value) for name, value in free.items()} | self.model.derived(
            free
        )
        by_chain = {
            name: (("chain", "draw", *dims), np.ascontiguousarray(v).reshape(chains, -1, *v.shape[1:]))
            for name, (dims, v) in found.items()
        }
        return by_chain, self.model.coords()

    def observed_data(self) -> Variables:
        emission = self.model.emission
        numbers = emission.recorded(self.layout.numbers)
        dims = ("step", "feature" if "feature" in emission.dimensions() else "column")[: numbers.ndim]
        streams = {"column": (("column",), np.array([kind.name for kind in emission.column_kinds()]))}
        return {
            "z_obs": (dims, numbers),
            **(streams if "column" in dims else {}),
            **layout_of(self.layout.steps, self.layout.labels),
        }

    def record(self) -> dict[str, str]:
        priors = describe_priors({name: p.prior for name, p in self.resolved.parameters.items() if p.prior is not None})
        return {"priors": priors} | {role: family.title() for role, family in self.model.families().items()}


def _without_floors(model: HMM) -> HMM:
    """A prior's support would bind the likelihood's maximum too, and hide a scale that collapses."""
    floored = {name: site for name, site in model.parameters.items() if type(site.prior) in (HalfStudentT, MatrixF)}
    priors = {name: copy.copy(site.prior) for name, site in floored.items()}
    for prior in priors.values():
        vars(prior)["least"] = 0 * vars(prior)["least"]
    return model.holding({name: floored[name]._replace(prior=own) for name, own in priors.items()})._with(
        resolutions=()
    )
