"""A model with its data, as `fit` and `sample_posterior` see it: how to run it, and how to present the results."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.inference.output import StateAxes, Variables, describe_priors, observed_data
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import varied_starts
from ppl_hmm.model.family import Values
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Use
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.binding import Model, check_model

if TYPE_CHECKING:
    from ppl_hmm.inference.general.density import Density


class NoClosedForm(ValueError):
    """A model whose structure EM and Gibbs cannot take."""


class Subject(Protocol):
    """`values` are by site name, with any dimensions of chains and draws in front."""

    # For EM and Gibbs.

    def conjugate(self) -> Problem:
        """As an HMM with closed-form updates, given conjugate priors. Raises `NoClosedForm`."""

    def from_conjugate(self, values: Values) -> Values: ...

    def to_conjugate(self, init: Params) -> Params: ...

    # For the general path.

    @property
    def density(self) -> "Density": ...

    def starts(self, count: int, rng: np.random.Generator) -> list[Mapping[str, Any]]:
        """Up to `count` starting values by site name. The search adds its own."""

    def to_sites(self, init: Params) -> Mapping[str, Any]: ...

    def from_sites(self, values: Values) -> Values: ...

    # For the results.

    @property
    def resolved(self) -> Model: ...

    def fixed_at(self, params: Params) -> Model: ...

    def free_parameters(self) -> int: ...

    def observations(self) -> float: ...

    def steps(self) -> int: ...

    def params(self, values: Values) -> Params: ...

    def variables(self, values: Values, axes: StateAxes) -> tuple[Variables, dict[str, list[Any]]]:
        """A posterior's variables and coordinates."""

    def observed_data(self) -> Variables: ...

    def priors(self) -> str: ...


def subject_of(model: Model, data: Data, use: Use, init: Params | None = None, executor: Any = None) -> Subject:
    if is_bag(data):
        from ppl_hmm.inference.bags import OfBag

        return OfBag(model, data, use, init, executor)
    if isinstance(model, StructuredHMM):
        from ppl_hmm.inference.structured.subject import OfStructured

        return OfStructured(model.with_coords(init.coords) if init else model, data, use)
    if isinstance(model, HMM):
        return _OfHMM(model.with_coords(init.coords) if init else model, data, use)
    check_model(model)
    from ppl_hmm.inference.general.program import OfProgram

    return OfProgram(model, data, use)


def check_columns(subject: Subject) -> None:
    """Refuse to learn from a column with no value. A default prior would have no scale, and yet look like a result."""
    if not isinstance(subject, _OfHMM):
        return
    steps, is_empty = subject.empty_columns()
    model = subject._model
    for place in np.flatnonzero(is_empty):
        name = (names := list(model.emission.dimensions().get("feature") or model.emission.columns_in(steps)))[place]
        own = _parameters_of(name, names, model)
        if any(not p.is_fixed if subject._use == "mle" else p.lacks_prior and p.support != "simplex" for p in own):
            column = "" if name is None else f", column {name!r}"
            raise ValueError(
                f"data{column}: every value is missing, so there is nothing to learn its parameters from. "
                "Check the column, leave it out, or give them values or priors."
            )


def _parameters_of(column: Any, columns: list[Any], model: HMM) -> list[Parameter]:
    """All the emission's, unless they are named after the columns. The longest name that fits is then the owner."""
    if not isinstance(model, StructuredHMM):
        return list(model.emission.parameters.values())
    sites = [site for argument in model.emitted for site in model.links[argument].sites()]
    owners = {site: max((str(c) for c in columns if site.startswith(f"{c}_")), key=len, default=None) for site in sites}
    return [model.parameters[site] for site in [site for site in sites if owners[site] == str(column)] or sites]


class _OfHMM:
    def __init__(self, model: HMM, data: Data, use: Use) -> None:
        self._problem, self._data, self._use = Problem(model, data), data, use
        self._model = self._problem.model

    def __getstate__(self) -> dict[str, Any]:
        """A compiled density holds addresses, so a copy compiles its own."""
        return {name: value for name, value in vars(self).items() if name != "density"}

    def conjugate(self) -> Problem:
        if self._model.moves_by_step:
            raise NoClosedForm("A: EM and Gibbs need one matrix for all steps.")
        return self._problem

    def from_conjugate(self, values: Values) -> Values:
        return values

    def to_conjugate(self, init: Params) -> Params:
        return init

    @cached_property
    def density(self) -> "Density":
        from ppl_hmm.inference.general.density import Density

        return Density(self.resolved, self._data, self._use)

    def starts(self, count: int, rng: np.random.Generator) -> list[Mapping[str, Any]]:
        if self._model.moves_by_step or not count:
            return []
        return [self._sites(self._model.unpack(theta)) for theta in varied_starts(self._problem, count, rng)]

    def to_sites(self, init: Params) -> Mapping[str, Any]:
        return self._sites(self._model.checked(init))

    def _sites(self, values: Values) -> Values:
        """Under the names that `Parameter.sample` gives them."""
        sites = {}
        for name, parameter in self._model.parameters.items():
            if parameter.is_fixed or name not in values:
                continue
            if parameter.values is None:
                sites[name] = values[name]
            elif parameter.support != "simplex":
                sites[f"{name}_free"] = np.where(np.isnan(parameter.values), values[name], np.nan)
            else:
                rows, are_free = (v.reshape(-1, v.shape[-1]) for v in (values[name], np.isnan(parameter.values)))
                for number, (row, free) in enumerate(zip(rows, are_free)):
                    if free.any():
                        sites[f"{name}_{number}"] = (row[free] + 1e-12) / (row[free] + 1e-12).sum()
        return sites

    def from_sites(self, values: Values) -> Values:
        model = self._model
        name = next((name for name in model.parameters if name in values), "")
        leading = values[name].shape[: -len(model.shapes[name])] if name else ()
        whole = {
            name: values[name]
            if p.values is None or name in values
            else np.broadcast_to(p.values, leading + p.values.shape)
            for name, p in model.parameters.items()
        }
        return whole | model.emission.unpack(model.emission.pack(whole))

    @property
    def resolved(self) -> HMM:
        return self._problem.resolved

    def fixed_at(self, params: Params) -> HMM:
        return self._model.fixed_at(params)

    def free_parameters(self) -> int:
        model = self._model
        return sum(p.degrees_of_freedom(model.shapes[name]) for name, p in model.parameters.items() if not p.is_fixed)

    def observations(self) -> float:
        return self._problem.steps_seen()

    def empty_columns(self) -> tuple[Steps, np.ndarray]:
        return self._problem.steps, self._problem.empty_columns()

    def steps(self) -> int:
        return len(self._problem.steps.values)

    def params(self, values: Values) -> Params:
        return Params({name: value.copy() for name, value in values.items()}, self._model.coords())

    def variables(self, values: Values, axes: StateAxes) -> tuple[Variables, dict[str, list[Any]]]:
        """Fixed parameters are left out, as ArviZ cannot diagnose a constant."""
        found, parameters = {}, self._model.parameters
        for name, draws in values.items():
            if not (parameter := parameters.get(name) or parameters["variance"]).is_fixed:
                found[name] = (("chain", "draw", *parameter.dims), np.ascontiguousarray(draws))
        return found, self._model.coords()

    def observed_data(self) -> Variables:
        return observed_data(self._problem)

    def priors(self) -> str:
        return describe_priors({name: p.prior for name, p in self.resolved.parameters.items() if p.prior is not None})
