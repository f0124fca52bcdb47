"""A user's program as a `Problem`."""

import json
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_hmm.chain.capture import Program
from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.fixing import Fixed
from ppl_hmm.chain.running import base_of
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.engine.limits import generator
from ppl_hmm.engine.params import FITTED_PARAMS, OVER_DRAWS
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.inference.coordinates import coordinates_for
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.diagnostics import DegenerateWarning, warn
from ppl_hmm.inference.estimates import Goal, by_gradients
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.output import Labelling, Ordered, StateAxes, Variables, describe_priors, layout_of
from ppl_hmm.inference.problem import NoClosedForm, Occupancy
from ppl_hmm.inference.recognition import Recognised, recognise
from ppl_hmm.inference.relabel_program import evident_axes, relabelled
from ppl_hmm.inference.walk import Walk
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.layout import count_seen
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use

_TRIAL_UPDATES = 50
_LAYOUT = ("step", "sequence", "time", "label", "weight")


class ProgramProblem:
    has_data = True

    def __init__(self, program: Program, data: Data, use: Use) -> None:
        self.resolved, self._declared = program, Density(WithChain(program), data, use)
        self._survey, store = self._declared.survey, pyro.get_param_store()
        self._unset = [name for name in self._survey.held if name not in store]
        self._fitted: Values = {}
        self.use = use

    @cached_property
    def density(self) -> Density:
        """A posterior holds each `pyro.param` fixed: at its value in the store, or else at a fitted one."""
        if not self._unset:
            return self._declared
        values = self._fit_unset_params()
        self._fitted = {name: values[name] for name in self._unset}
        density = Density(self._declared.program, self._declared.data, "draw", self._fitted)
        density.start = density.locate(values)[0]
        return density

    def _fit_unset_params(self) -> Params:
        """Their values, and those of the sites that go with them."""
        present = {name: as_numpy(self._survey.held[name]).copy() for name in self._unset}
        stored = {name: value for name, value in self._survey.held.items() if name not in present}
        problem = copy(self)
        problem.density = Density(self._declared.program, self._declared.data, "map", stored)
        goal = Goal(restarts=None, init=None, max_iter=1000, tol=1e-6, rng=lambda: generator(0))
        if self._survey.of_modules & present.keys():  # a module may have been loaded with a fit, which is then kept
            start = goal._replace(init=Params(present), max_iter=_TRIAL_UPDATES, sorts=False)
            if (trial := by_gradients(problem, None, start)).history[-1] - trial.history[0] < 1:
                return self.params(trial.values) | present
        found = by_gradients(problem, None, goal)
        if found.collapsed:
            warn(
                f"The parameters {self._unset} were fitted before sampling, but {found.collapsed}, so they cannot be "
                "trusted. Give them priors with pyro.sample, or put values for them in Pyro's parameter store.",
                DegenerateWarning,
            )
        return self.params(found.values)

    @cached_property
    def _recognised(self) -> Recognised:
        return recognise(self.density)

    def as_hmm(self) -> HMMProblem:
        model, data, _ = self._recognised
        problem = HMMProblem(*model.laid_out(read(data, model.emission.event_dim)), self.use)
        if numerical := problem.blocks.numerical:
            raise NoClosedForm(f"model: EM and Gibbs need a conjugate prior for the chain's {numerical[0]}.")
        return problem

    def from_hmm(self, values: Values) -> Values:
        found = {site: values[name] for name, site in self._recognised.sites.items()}
        if len(found) < len(self._survey.values):  # there are deterministic sites
            leading, parts = (max(map(len, values.values())),), []
            for name, site in self._survey.priors.items():
                free = coordinates_for(name, site["fn"].support)[0].inv(torch.tensor(found[name]))
                parts.append(as_numpy(free).reshape(*leading, -1))
            found = self.density.values(np.concatenate([np.zeros((*leading, 0)), *parts], -1)) | found
        return {name: found[name] for name in self._survey.values}

    def to_hmm(self, init: Params) -> Params:
        given = self.to_sites(init)
        return Params({name: given[site] for name, site in self._recognised.sites.items() if site in given})

    def to_sites(self, init: Params) -> Mapping[str, Any]:
        if strays := init.keys() - self._survey.values.keys():
            unknowns = list(self._survey.unknowns)
            raise ValueError(f"init: the program has the unknowns {unknowns}, but not {min(strays)!r}.")
        return init

    def values_at(self, points: np.ndarray) -> Values:
        return self.density.values(points)

    def relabelled(self, points: np.ndarray, pivot: int, labelling: Labelling) -> Ordered:
        return relabelled(self.density, points, pivot, labelling)

    def random_effects(self) -> np.ndarray:
        return np.zeros((0, 0), np.int64)

    def enlarge(self, values: Values, error: float) -> bool:
        return False

    def check_columns(self) -> None: ...

    def release(self) -> None: ...

    def occupancy(self, params: Params) -> Occupancy | None:
        name = next(iter(self._survey.chains)) if len(self._survey.chains) > 1 else None
        bound = BoundProgram(self._declared.program, self._declared.data, params, name)
        probs, steps = bound.probabilities(smooths=True), bound.steps
        return Occupancy(bound.states, np.repeat(steps.copies, steps.lengths) @ probs, steps, probs)

    def fixed_at(self, params: Params) -> Fixed:
        return Fixed(self.resolved, {name: params[name] for name in self._survey.unknowns})

    def free_parameters(self) -> int:
        return self._declared.dimension

    def observations(self) -> float:
        total = sum(site["value"].numel() for site in self._survey.observed.values() if not site["is_given"])
        for observed in (chain.observed for chain in self._survey.chains.values()):
            values = as_numpy(observed.values)
            total += count_seen(
                ~np.isnan(np.fmax.reduce(values.reshape(len(values), -1), 1)), observed.labels, observed.steps
            )
        return total

    def steps(self) -> int:
        return sum(len(chain.observed.steps.values) for chain in self._survey.chains.values())

    def params(self, values: Values) -> Params:
        return Params({name: np.array(value[0]) for name, value in values.items()})

    @cached_property
    def _elsewhere(self) -> Walk:
        """A run at a point where no two values are equal by chance."""
        noise = np.random.default_rng(0).normal(0, 0.1, self._declared.dimension)
        return self._declared.walk(self._survey.centre + noise * self._survey.spread, lambda walk: walk)

    def variables(self, values: Values, chains: int, axes: StateAxes) -> tuple[Variables, dict[str, list[Any]]]:
        values = {name: value.reshape(chains, len(value) // chains, *value.shape[1:]) for name, value in values.items()}
        names: dict[str, dict[int, str]] = {name: {} for name in values}
        evident = [(chain, evident_axes(self._elsewhere, chain)) for chain in self._survey.chains]
        for chain, by_site in [*axes.items(), *evident[::-1]]:
            prefix = f"{chain}_" if len(self._survey.chains) > 1 else ""
            for name, found in by_site.items():
                names.get(name, {}).update(zip(found, (f"{prefix}state", f"{prefix}to_state")))
        for name, site in self._survey.priors.items():
            plates = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
            names[name] |= {len(site["fn"].batch_shape) + frame.dim: frame.name for frame in plates}
        variables: Variables = {}
        sizes: dict[str, int] = {}
        for name, draws in values.items():
            dims = ["chain", "draw"]
            for axis, size in enumerate(draws.shape[2:]):
                dim = names[name].get(axis)
                spare = f"{name}_dim_{axis}"
                while dim is None or dim in (*dims, *OVER_DRAWS) or dim in values or sizes.get(dim, size) != size:
                    dim, spare = spare, f"{spare}_"
                dims.append(dim)
                sizes[dim] = size
            variables[name] = (tuple(dims), np.ascontiguousarray(draws))
        coords: dict[str, list[Any]] = {dim: list(range(size)) for dim, size in sizes.items()}
        if self._fitted:  # a coordinate, unlike an attribute, survives a selection or a mean of the draws
            coords[FITTED_PARAMS] = [json.dumps({name: value.tolist() for name, value in self._fitted.items()})]
        return variables, coords

    def observed_data(self) -> Variables:
        """Without anything that depends on the parameters, such as residuals."""
        found: Variables = {}
        for number, (name, chain) in enumerate(self._survey.chains.items()):
            observed, step = chain.observed, f"{name}_step" if number else "step"
            if _is_same(observed.values, self._elsewhere.chains[name].observed.values):
                found[f"{name}_obs"] = _variable(f"{name}_obs", observed.values, (step,))
            if not number:
                found |= layout_of(observed.steps, np.zeros(0) if observed.labels is None else observed.labels)
        for name, site in self._survey.observed.items():
            is_data = not isinstance(site["fn"], dist.Unit) and name not in self._survey.values
            if is_data and _is_same(site["value"], self._elsewhere.observed[name]["value"]):
                # Neither a chain's observations nor their layout may be overwritten.
                key = f"{name}_site" if name in (*found, *_LAYOUT) else name
                found[key] = _variable(key, site["value"], ())
        return found

    def record(self) -> dict[str, str]:
        """A prior that depends on other sites is given by its name alone."""
        here, there = (
            {name: base_of(site["fn"]) for name, site in walk.priors.items()}
            for walk in (self._survey, self._elsewhere)
        )
        return {"priors": describe_priors(here, there)}


def _is_same(a: Any, b: Any) -> bool:
    return np.array_equal(as_numpy(a), as_numpy(b), equal_nan=True)


def _variable(name: str, tensor: Any, leading: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray]:
    others = [f"{name}_dim_{axis}" for axis in range(len(leading), tensor.dim())]
    return (*leading, *others), tensor.detach().cpu().numpy().copy()
