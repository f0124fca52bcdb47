"""An HMM's components, and the parameters that they declare."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.data.terms import Coding, read_codings
from ppl_hmm.model.arrays import Arrays, Coords, Values, library_of, merged
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.links import Designs, Link, is_by_step, link_for
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.transitions.initial import Initial
from ppl_hmm.model.transitions.markov import Markov, StateSpace
from ppl_hmm.model.values import read_parameter


class Structure(Immutable):
    """Its components declare *arguments*, such as `step_rate`. Behind each stand *sites*, which are its `parameters`.

    As a rule an argument is its own site, and its component holds its values and its prior. Behind a formula stand
    coefficients, such as `step_rate_coef`, which are held here.
    """

    states: Alphabet
    initial: Initial
    transitions: Markov
    emission: Family
    coefficients: dict[str, Parameter]  # those that have been given values or priors since their formula was written
    codings: dict[str, list[Coding]]  # of each argument's formula
    resolutions: tuple[float, ...]  # of each observed column, or 0: see resolution.py
    column: str | None  # the name of the lone column that it was learned on
    order_by: str | None  # what interchangeable states are sorted by
    timing: tuple[str, str] | None  # the column that gave those data's times, and their `gaps` or "even"

    # Its arguments and sites.

    @cached_property
    def emitted(self) -> dict[str, Parameter]:
        return self.emission.arguments(("state",))

    @cached_property
    def moved(self) -> dict[str, Parameter]:
        return self.transitions.arguments()

    @cached_property
    def _own_coords(self) -> Coords:
        states = list(self.states)
        return {"state": states, "to_state": states, **self.emission.dimensions(), **self.transitions.dimensions()}

    @cached_property
    def links(self) -> dict[str, Link]:
        arguments = merged(self.initial.arguments(), {(A := self.transitions.A).name: A}, self.emitted) | self.moved
        return {
            name: (self.transitions.link_of if name == A.name else link_for)(
                p, self._own_coords, self.codings.get(name)
            )
            for name, p in arguments.items()
        }

    @property
    def is_steady(self) -> bool:
        """Whether every step is like every other, whatever the data."""
        return not self.varying and self.transitions.has_counts and not self.initial.is_conditional

    @property
    def has_blocks(self) -> bool:
        """Whether, given the states, each step's observation is a plain draw from the emission."""
        return not (self.initial.is_conditional or self.transitions.exact)

    def read(self, data: Data, lengths: Any = None) -> Steps:
        return read(data, self.emission.event_dim, lengths, is_continuous=self.transitions.is_continuous)

    @cached_property
    def varying(self) -> list[str]:
        """The arguments that change by step."""
        return [name for name, link in self.links.items() if link.varies]

    @cached_property
    def formulas(self) -> dict[str, Any]:
        """The blocks of each argument that has a formula."""
        return {name: link.blocks for name, link in self.links.items() if link.blocks}

    @cached_property
    def dimensions(self) -> Coords:
        """The names along each, as far as they are known."""
        return self._own_coords | {
            dim: names for n in self.varying for dim, names in self.links[n].dimensions().items()
        }

    @cached_property
    def _sites(self) -> dict[str, Parameter]:
        return merged(*[link.sites() for link in self.links.values()]) | self.coefficients

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Its sites by name."""
        return {name: self._shaped(site) for name, site in self._sites.items()}

    def _shaped(self, site: Parameter) -> Parameter:
        if not self.dimensions.keys() >= set(site.dims):
            return site
        site, shape = site.in_order_of(self.dimensions), self.shape_of(site)
        if site.values is not None and site.values.ndim == 2 * (site.support == "covariance"):
            fits = shape != site.values.shape == shape[len(shape) - site.values.ndim :]
            site = site._replace(values=np.broadcast_to(site.values, shape)) if fits else site
        return site.shaped((*site.given_shape[:-2], *shape) if is_by_step(site) else shape)

    def shape_of(self, parameter: Parameter) -> tuple[int, ...]:
        try:
            return tuple([len(self.dimensions[dim]) for dim in parameter.dims])
        except KeyError as dim:
            raise ValueError(
                f"{parameter.name}: its dimension {dim} comes from the data. Pass data, or use model.resolve(data)."
            ) from None

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape_of(parameter) for name, parameter in self.parameters.items()}

    def coords(self) -> Coords:
        """The formulas' coding travels with the names, so that a Fit or a posterior is all that new data need."""
        others = {"observed": self.column and [self.column], "timing": self.timing}
        others["coding"] = [json.dumps(self.codings)] if self.codings else None
        return {key: list(names) for key, names in (self.dimensions | others).items() if names}

    def families(self) -> dict[str, Family]:
        return {"emission": self.emission, **self.transitions.families()}

    def reads(self, names: Iterable[str] | None = None, *, groups: bool = True) -> list[tuple[str, int]]:
        """The columns that it reads, or that some of its arguments do, each with its lag."""
        links = [self.links[name] for name in (self.varying if names is None else names)]
        grouping = [(block.group, 0) for link in links for block in link.blocks if groups and block.group]
        return [*(read for link in links for read in link.reads()), *grouping]

    def state_space(self, reach: int = 0) -> StateSpace:
        return self.transitions.state_space(reach, self.initial.is_stationary)

    # Copies with more known.

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        """With the values and priors of these sites."""
        own = {name: site for name, site in sites.items() if name in self.links}
        return self._with(
            initial=self.initial.holding(own),
            transitions=self.transitions.holding(own),
            emission=self.emission.holding(own),
            coefficients=self.coefficients | {name: site for name, site in sites.items() if name not in own},
        )

    def _checked(self) -> Self:
        """With its components' values in their full shapes and in the order of its names."""
        changed = {name: site for name, site in self.parameters.items() if site is not self._sites[name]}
        model = self.holding(changed) if changed else self
        model.initial.recurrent(model.transitions)
        return model

    def sized_by(self, steps: Steps | None) -> Self:
        """With the symbols or dimensions that it lacks taken from the data."""
        emission = self.emission.sized_by(steps)
        return self if emission is self.emission else self._with(emission=emission)._checked()

    def named_by(self, steps: Steps) -> Self:
        """With the names of these data's columns of observations and of times."""
        timing = isinstance(steps.time_column, str) and (steps.time_column, steps.gaps or "even")
        return self._named(steps.columns, timing)

    def _named(self, names: Any, timing: Any) -> Self:
        name = names[0] if names and not self.emission.event_dim else None
        model = self._with(column=name) if isinstance(name, str) and name != self.column else self
        return model._with(timing=tuple(timing)) if timing and tuple(timing) != self.timing else model

    def with_coords(self, coords: Coords) -> Self:
        """With the symbols, columns and codings under which some parameters were learned."""
        if not coords:
            return self
        if "state" in coords and list(map(str, coords["state"])) != list(map(str, self.states)):
            raise ValueError(
                f"params: they were learned for the states {coords['state']}, but this model has {self.states}."
            )
        codings = read_codings(coords["coding"][0], self.formulas) if coords.get("coding") else self.codings
        parts = {"emission": self.emission.with_coords(coords), "transitions": self.transitions.with_coords(coords)}
        is_same = codings == self.codings and all(part is getattr(self, name) for name, part in parts.items())
        model = self if is_same else self._with(codings=codings, **parts)
        return model._named(coords.get("observed"), coords.get("timing"))

    def fixed_at(self, values: Mapping[str, Any], steps: Steps | None = None) -> Self:
        """With these parameters fixed. Symbols that it still lacks come from `steps`."""
        model = self.with_coords(getattr(values, "coords", {}))
        if not values:
            return model.sized_by(steps)
        model = model.holding({name: model._sites[name].given(v) for name, v in model.by_site(values).items()})
        return model._with(emission=model.emission.sized_by(steps))._checked()

    # Values.

    def by_site(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Under the names of its own sites, and without what follows from those."""
        found = {name: value for name, value in values.items() if name != "pi" or not self.initial.is_stationary}
        for name, site in self._sites.items():
            if site.alias and (other := site.alias.name) in found and other not in self._sites:
                converted = read_parameter(other, "positive", found.pop(other))[0] ** (1 / site.alias.power)
                if not np.allclose(
                    read_parameter(name, "positive", found.setdefault(name, converted))[0], converted, 1e-5, 0
                ):
                    raise ValueError("params: scale and variance are both given, and disagree. Give only one of them.")
        if strays := found.keys() - self._sites.keys():
            raise ValueError(
                f"params: this model has the parameters {list(self._sites)}, but not {min(strays, key=str)!r}."
            )
        return found

    def refuse_unknowns(self) -> None:
        if unknown := [name for name, parameter in self.parameters.items() if not parameter.is_fixed]:
            raise ValueError(
                f"params: the model does not fix {', '.join(unknown)}. Pass params= as a dict of values, "
                "a result of ph.fit, or a posterior from ph.sample_posterior."
            )

    @cached_property
    def fixed_values(self) -> Values:
        """Of the sites that are fixed, as one draw."""
        return {name: p.values[None] for name, p in self.parameters.items() if p.is_fixed and p.values is not None}

    def derived(self, values: Values) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """What results hold beside the sites, with its dimensions: a stationary `pi`, and the scale of a variance."""
        found = {}
        for name, site in self.parameters.items():
            if site.alias and site.alias.is_reported and name in values:
                found[site.alias.name] = site.dims, values[name] ** site.alias.power
        found |= {name: (self.parameters[name].dims, own) for name, own in self.transitions.derived(values).items()}
        if self.initial.is_stationary and len(self.moved) == 1 and self.moved.keys() <= values.keys() - self.varying:
            found["pi"] = ("state",), self.transitions.stationary(self.arguments_at(self.moved, values, {}))[:, 0]
        return found

    def reported(self, values: Values) -> Values:
        """Every site, the fixed ones too, and what is derived from them."""
        whole = {name: values[name] if name in values else self.fixed_values[name] for name in self.parameters}
        return whole | {name: value for name, (_, value) in self.derived(whole).items()}

    @cached_property
    def _argument_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape_of(link.argument) for name, link in self.links.items()}

    def arguments_at(
        self, names: Iterable[str], values: Arrays, designs: Designs, draws: np.ndarray | None = None
    ) -> Arrays:
        """These arguments, each (draws, 1 or the designs' rows, ...). `draws` gives each row a draw of its own."""
        found = {}
        for name in names:
            value, shape = self.links[name].value(values, designs.get(name, []), draws), self._argument_shapes[name]
            is_whole = value.shape[2:] == shape
            found[name] = value if is_whole else library_of(value).broadcast_to(value, (*value.shape[:2], *shape))
        return found
