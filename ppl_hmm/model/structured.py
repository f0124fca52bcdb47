"""An HMM with more structure than the kernels know: it works out its own tables of moves and scores."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.running import untraced
from ppl_hmm.chain.tabled import Emits, declare_tables, to_draw
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.terms import Block, Coding, blocks_of, read_codings
from ppl_hmm.model.composite import arguments_under, merged, prefixed, under
from ppl_hmm.model.defaults import default_priors
from ppl_hmm.model.emission import Emission
from ppl_hmm.model.family import Family
from ppl_hmm.model.formula import Direct, Regressed
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Designs, Layout, designs_at, longest_lag
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Coords, Part, Tensors, Values, library_of
from ppl_hmm.model.point import Point
from ppl_hmm.model.tables import Tables, ages_for, emission_values, tables_at
from ppl_hmm.model.transitions import checked_durations, recurrent_states, stationary, without_staying


@dataclass(frozen=True, init=False, eq=False, repr=False)
class StructuredHMM(HMM):
    """What `HMM(...)` returns when it is given a stationary start, durations, a Formula, Shared or a composite family.

    Its parts declare *arguments*, such as `step_rate`. Behind each stand one or more *sites*, such as
    `step_rate_coef`, which are its `parameters`. Values and priors found later are kept by site, in `settled`.
    """

    emission: Any  # a Part
    durations: Part | None
    is_stationary: bool
    codings: dict[str, list[Coding]]  # by argument
    settled: dict[str, Parameter]

    def _build(self, pi: Parameter | str, A: Parameter, emission: Part, durations: Part | None) -> None:
        if isinstance(pi, str) and pi != "stationary":
            raise ValueError(f'pi: expected probabilities, a prior or "stationary", got {pi!r}.')
        is_stationary, names = isinstance(pi, str), list(self.states)
        pi = Parameter("pi", "simplex", ("state",)) if isinstance(pi, str) else pi
        if pi.shared:
            raise ValueError("pi: it is one distribution over the states, so it cannot be Shared.")
        A = A.in_order_of({"state": names, "to_state": names})
        if durations is not None:
            A, durations = without_staying(A, len(names)), checked_durations(durations)
        if len(names) == 1:  # there is nothing to learn about a lone state's moves
            pi, A = (p if p.is_fixed else p.given(np.ones((1,) * len(p.dims))) for p in (pi, A))
        self._set(_pi=pi, _A=A, emission=emission, durations=durations, is_stationary=is_stationary)
        self._set(codings={}, settled={})._checked()

    def _checked(self) -> Self:
        if self.parameters and self.is_stationary:
            _ = self.recurrent
        return self

    @cached_property
    def arguments(self) -> dict[str, Parameter]:
        stays = {} if self.durations is None else arguments_under("durations", self.durations, ("state",))
        start = {} if self.is_stationary else {"pi": self._pi}
        return merged(start, {"A": self._A}, self.emission.arguments(("state",)), stays)

    @cached_property
    def formulas(self) -> dict[str, tuple[Block, ...]]:
        """The blocks of each argument that has a formula."""
        return {name: blocks_of(p.formula.text) for name, p in self.arguments.items() if p.formula}

    @cached_property
    def emitted(self) -> list[str]:
        return list(self.emission.arguments(("state",)))

    @cached_property
    def moved(self) -> list[str]:
        """The arguments of the transitions."""
        return [name for name in self.arguments if name != "pi" and name not in self.emitted]

    @cached_property
    def _part_coords(self) -> Coords:
        stays = {} if self.durations is None else prefixed("durations", self.durations.dimensions())
        return {"state": list(self.states), "to_state": list(self.states), **self.emission.dimensions(), **stays}

    @cached_property
    def links(self) -> dict[str, Direct]:
        return {
            name: Regressed(p, self._part_coords, self.codings.get(name)) if p.formula else Direct(p)
            for name, p in self.arguments.items()
        }

    @cached_property
    def _dimensions(self) -> Coords:
        return self._part_coords | {
            dim: names for link in self.links.values() for dim, names in link.dimensions().items()
        }

    def families(self) -> dict[str, str]:
        return super().families() | ({"durations": self.durations.title()} if self.durations else {})

    def coords(self) -> Coords:
        """The formulas' coding travels with the names, so that a Fit or a posterior is all that new data need."""
        return self._dimensions | self._observed | ({"coding": [json.dumps(self.codings)]} if self.codings else {})

    def shape_of(self, parameter: Parameter) -> tuple[int, ...]:
        try:
            return tuple([len(self._dimensions[dim]) for dim in parameter.dims])
        except KeyError as dim:
            raise ValueError(
                f"{parameter.name}: its dimension {dim} comes from the data. Pass data, or use model.resolve(data)."
            ) from None

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        sites = merged(*[link.sites() for link in self.links.values()]) | self.settled
        return {name: self._shaped(p) for name, p in sites.items()}

    def _shaped(self, parameter: Parameter) -> Parameter:
        if not self._dimensions.keys() >= set(parameter.dims):
            return parameter
        parameter, shape = parameter.in_order_of(self._dimensions), self.shape_of(parameter)
        if parameter.values is not None and parameter.values.ndim == 2 * (parameter.support == "covariance"):
            fits = shape != parameter.values.shape == shape[len(shape) - parameter.values.ndim :]
            parameter = parameter._replace(values=np.broadcast_to(parameter.values, shape)) if fits else parameter
        return parameter.shaped(shape)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape_of(parameter) for name, parameter in self.parameters.items()}

    @property
    def allowed_moves(self) -> np.ndarray:
        values = self.parameters.get("A", self._A).values
        return np.zeros((len(self.states),) * 2) != (1 if values is None else values)

    @cached_property
    def recurrent(self) -> np.ndarray:
        return recurrent_states(self.allowed_moves)

    @property
    def pi(self) -> Any:
        if not self.is_stationary:
            return self._stated("pi")
        return self.derived({"A": self.A}).get("pi", "stationary") if isinstance(self.A, np.ndarray) else "stationary"

    @property
    def A(self) -> Any:
        return self._stated("A")

    def _stated(self, name: str) -> Any:
        parameter = self.parameters.get(name, self.arguments[name])
        return parameter.formula or (parameter.values if parameter.is_fixed else parameter.prior)

    def derived(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A stationary `pi`, where it follows from A alone. Values may have any leading dimensions."""
        if not self.is_stationary or self.durations is not None or self._A.shared or "A" not in values:
            return {}
        return {"pi": stationary(np.maximum(values["A"], 1e-300), self.recurrent)}

    @property
    def moves_by_step(self) -> bool:
        return any(name in self.formulas for name in self.moved)

    @cached_property
    def only_ties_values(self) -> bool:
        """Whether its structure is no more than a stationary start, Shared values or a diagonal covariance."""
        is_known = isinstance(self.emission, Family) and not isinstance(self.emission, Emission)
        return is_known and self.durations is None and not self.formulas

    @cached_property
    def plain(self) -> HMM | None:
        """The same chain with each value written out, for a fixed model that `only_ties_values`."""
        if (family := self.emission.plain_at({name: v[0] for name, v in self.point.emitted({}).items()})) is None:
            return None
        pi, A = self.point.chances({}, {}, 0)
        return HMM(len(self.states), pi[0], A[0], family)._with(
            states=self.states, column=self.column, timing=self.timing
        )

    @property
    def theta(self) -> np.ndarray:
        raise TypeError("This model has more structure than one matrix holds. Its chain comes from ph.queries.binding.")

    def adapted(self, steps: Steps | None) -> Self:
        if steps is not None and self.formulas.keys() - self.codings.keys():
            return self.laid_out(steps)[0]
        return self._with_emission(self.emission.adapted(steps))

    def _with_emission(self, emission: Part) -> Self:
        return self if emission is self.emission else self._with(emission=emission)

    def laid_out(self, steps: Steps) -> tuple[Self, Layout]:
        """This model with the symbols and codings that it lacks taken from the data, and those data's layout."""
        model = self._with_emission(self.emission.adapted(steps))
        return model._named_by(steps)._coded(Layout(model, steps))

    def to_draw(self, steps: Steps, has_data: bool) -> tuple[Self, Layout]:
        """As `laid_out`, for drawing an observation at every step. Without data, the steps give only their lengths."""
        model = self._with_emission(self.emission.adapted(steps if has_data else None))
        names = getattr(model.emission, "streams", None) or model._dimensions.get("feature") or [None]
        observed = model.emission.columns_in(steps) if has_data else dict.fromkeys(names, steps.values)
        return model._coded(Layout(model, steps, Covariates(steps, observed)))

    def _coded(self, layout: Layout) -> tuple[Self, Layout]:
        return self if self.codings == (found := layout.codings) or not found else self._with(codings=found), layout

    def with_coords(self, coords: Coords) -> Self:
        if not coords:
            return self
        self._check_states(coords)
        codings = read_codings(coords["coding"][0], self.formulas) if coords.get("coding") else self.codings
        durations = self.durations and self.durations.with_coords(under("durations", coords))
        model = self._with(emission=self.emission.with_coords(coords), durations=durations, codings=codings)
        return model._named(coords.get("observed"), coords.get("timing"))

    def resolve(self, data: Data) -> Self:
        model, layout = self.laid_out(read(data, self.emission.event_dim))
        return model.with_default_priors(layout)

    def with_default_priors(self, layout: Layout | None) -> Self:  # type: ignore[override]
        lacking = {name: parameter for name, parameter in self.parameters.items() if parameter.lacks_prior}
        priors = default_priors(self, layout) if lacking else {}
        found = {name: p._replace(prior=priors[name]) for name, p in lacking.items() if name in priors}
        return self._settling(found)

    def _settling(self, sites: dict[str, Parameter]) -> Self:
        parameters = self.parameters | {name: self._shaped(site) for name, site in sites.items()}
        return self._with(settled=self.settled | sites, parameters=parameters)

    def _with(self, **changes: Any) -> Self:
        """What the changes leave as it was is not worked out again."""
        kept: tuple[str, ...] = ()
        if all(changes.get(name, held := getattr(self, name)) is held for name in ("emission", "durations")):
            kept = ("arguments", "formulas", "emitted", "moved", "_part_coords")
            kept += ("links", "_dimensions") if changes.get("codings", self.codings) is self.codings else ()
        return super()._with(**{name: getattr(self, name) for name in kept}, **changes)

    def fixed_at(self, values: Mapping[str, Any], steps: Steps | None = None) -> Self:
        model = self.with_coords(getattr(values, "coords", {}))
        if not values:
            return model if steps is None else model.adapted(steps)
        model = model._sized_by(values) if steps is None else model.adapted(steps)
        values = {name: value for name, value in values.items() if name != "pi" or not self.is_stationary}
        for stray in values.keys() - model.parameters.keys():
            raise ValueError(f"params: this model has the parameters {list(model.parameters)}, but not {stray!r}.")
        found = {name: model.parameters[name].given(value) for name, value in values.items()}
        if "A" in found and self.durations is not None:
            found["A"] = without_staying(found["A"], len(self.states))
        return model._settling(found)._checked() if found else model

    def _sized_by(self, values: Mapping[str, Any]) -> Self:
        """Without data, the values tell how many symbols or measurements there are."""
        lacking: Coords = {}
        for name in values.keys() & self.parameters.keys():
            for dim, size in zip(self.parameters[name].dims, np.shape(values[name])):
                lacking |= {} if dim in self._dimensions else {dim: list(range(size))}
        return self._with(emission=self.emission.with_coords(lacking)) if lacking else self

    @cached_property
    def point(self) -> Point:
        """At its fixed values."""
        self._refuse_unknowns()
        return Point(self, {name: p.values for name, p in self.parameters.items() if p.values is not None})

    def values_of(self, names: Iterable[str], sites: Tensors | Values, designs: Designs) -> dict[str, Any]:
        """These arguments, each (1 or the designs' rows, ...): tensors from tensors, and arrays from arrays."""
        found = {}
        for name in names:
            value = self.links[name].value(sites, designs.get(name))
            shape = (len(value), *self.shape_of(self.arguments[name]))
            found[name] = value if value.shape == shape else library_of(value)[0].broadcast_to(value, shape)
        return found

    def __call__(self, data: Data = None, *, lengths: Any = None) -> Any:
        with untraced():
            if data is None:
                model, layout = self.to_draw(to_draw(lengths).steps, has_data=False)
                if longest_lag(model, layout.covariates):
                    raise ValueError("model: each step reads those before it, so draw from it with ph.simulate.")
            else:
                model, layout = self.laid_out(read(data, self.emission.event_dim, lengths))
            model = model.with_default_priors(None if data is None else layout)
        sites = model.sample_parameters()
        ages = 0
        if model.durations is not None:
            point = Point(model, {name: value.numpy(force=True) for name, value in sites.items()})
            ages = ages_for(point, layout, observed=data is not None)
        drawn = model.declare(sites, layout, ages, data is not None)
        return drawn if data is None else data

    def declare(self, sites: Tensors, layout: Layout, ages: int, is_observed: bool = True) -> Tensor:
        """The chain "z". With durations, its states are the pairs of state and age."""
        tables: Tables = tables_at(self, sites, layout, ages, scored=is_observed)
        owners = slice(None) if tables.owners is None else tables.owners

        def draw(rows: int) -> Tensor:
            values = emission_values(self, sites, designs_at(self, self.emitted, layout.covariates, np.arange(rows)))
            return self.emission.sample({k: v.expand(rows, *v.shape[1:]) for k, v in values.items()})[:, owners]

        def score(numbers: Tensor) -> Tensor:
            if layout.emitting:
                raise ValueError("An emission with a Formula scores only the model's own data. Pass them as data.")
            return self.emission.scores(emission_values(self, sites, {}), numbers.detach().numpy(), 1)[:, owners]

        event = layout.numbers.shape[1:] if is_observed else draw(len(layout.numbers)).shape[2:]
        steps = layout.steps if tables.owners is None else replace(layout.steps, labels=None)
        observed = from_steps(torch.tensor(layout.numbers) if is_observed else None, steps, self.states)
        return declare_tables("z", *tables[:5], Emits(tables.pi.shape[1], event, score, draw), observed)

    def __repr__(self) -> str:
        model, lines = self.with_default_priors(None), [f"HMM with states {self.states}"]

        def describe(names: Iterable[str], indent: str) -> None:
            for name in names:
                argument = self.arguments[name]
                lines.extend([f"{indent}{name} = {argument.formula!r}"] if argument.formula else [])
                for site in self.links[name].sites():
                    lines.append(f"{indent}{model.parameters[site].summary()}{', shared' * bool(argument.shared)}")

        lines += ["pi = stationary"] * self.is_stationary
        describe([name for name in ("pi", "A") if name in self.arguments], "")
        for part, role, names in (
            (self.emission, "emission", self.emitted),
            (self.durations, "durations", self.moved[1:]),
        ):
            lines += [f"{part.title()} {role}"] if part else []
            describe(names, "  ")
        lines += [
            f"{dim} = {names!r:.200}" for dim, names in self._dimensions.items() if dim not in ("state", "to_state")
        ]
        return "\n  ".join(lines)
