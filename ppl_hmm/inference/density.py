"""A program's log density as a function of one vector, with its chains summed out: compiled, or else run eagerly."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ppl_hmm.chain.capture import Program
from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.chain.summed import InvalidChain, log_likelihoods
from ppl_hmm.inference.coordinates import Kind
from ppl_hmm.inference.diagnostics import SlowProgramWarning, warn
from ppl_hmm.inference.lbfgs import Evaluator
from ppl_hmm.inference.routine import SummedChain
from ppl_hmm.inference.walk import Survey, Walk
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.priors import Use
from ppl_hmm.tape import CannotCompile, CompiledDensity, compile_density

_MOST_TRACED_PRODUCTS = 10**6  # past this, torch's matrix products beat the tape's


class Density:
    """Nothing is compiled until it is first evaluated.

    `use` says which density: "mle" has no priors, and only "draw" has the Jacobian and holds each `pyro.param` fixed.
    Any density holds those in `held`, at the values there.
    """

    # Where sampling begins, if the held values were fitted. They belong to that mode and its labelling.
    start: np.ndarray | None = None
    checks = 3  # against eager torch, once it is compiled. One does for a program that this package wrote
    needs_search = True  # unless the states are observed, which leaves one optimum

    def __init__(self, program: Program, data: Any, use: Use, held: Mapping[str, Any] | None = None) -> None:
        self.program, self.data, self.use, self._held = program, data, use, held or {}
        # Only this run validates, so that the user's mistakes are raised here, from the user's own lines.
        self.survey = self._surveyed({})
        self.unknowns, self.dimension = self.survey.unknowns, len(self.survey.centre)
        for name, declaration in self.survey.chains.items():
            if declaration.observed.values is None:
                raise ValueError(f"hidden_chain {name!r} observes nothing. Pass it the data, as obs=data.")
        self._guides: Mapping[str, np.ndarray] = {}
        self._summed: dict[str, SummedChain] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A compiled density holds addresses, so a copy compiles its own."""
        return {name: value for name, value in vars(self).items() if name != "compiled" or not value} | {"_summed": {}}

    def _surveyed(self, values: Mapping[str, Any]) -> Survey:
        survey = Survey(values, self._held, holds_params=self.use == "draw")
        with serial_torch():
            survey.then(self.program, self.data, Survey.log_evidence, seed=0)
        return survey

    def locate(self, values: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of these values, and a spread: 0 where they are given, NaN where they are not allowed."""
        survey = self._surveyed(values)
        return survey.centre, survey.spread

    def coordinates(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Of valid values of an HMM's sites, as a rule without running the program."""
        point, transforms = self.survey.centre.copy(), {name: self.survey.free_values[name][1] for name in values}
        if any(getattr(transform, "follows_other_sites", False) for transform in transforms.values()):
            return self.locate(values)[0]
        for name, value in values.items():
            free, place = as_numpy(transforms[name].inv(torch.tensor(value))).reshape(-1), self.unknowns[name].place
            point[place] = np.where(np.isnan(free), point[place], np.nan_to_num(free, posinf=30.0, neginf=-30.0))
        return point

    def of_kind(self, *kinds: Kind) -> np.ndarray:
        """Which coordinates have one of these kinds of support."""
        found = np.zeros(self.dimension, bool)
        for unknown in self.unknowns.values():
            found[unknown.place] = unknown.kind in kinds
        return found

    def walk(self, x: Any, read: Callable[[Walk], Any]) -> Any:
        """Run the program at a point, and read something from that run."""
        walk = Walk(self.unknowns, torch.as_tensor(x), self.survey.held)
        return walk.then(self.program, self.data, read, seed=0, gradients=torch.is_tensor(x), validate=False)

    def _traced(self, walk: Walk) -> tuple[Tensor, dict[str, Tensor]]:
        total = walk.log_evidence() + walk.log_prior(self.use)
        for name, declaration in walk.chains.items():
            weights = declaration.observed.steps.weights
            weights = as_numpy(walk.scales[name]).reshape(-1) * (1 if weights is None else weights)
            if weights.any():
                self._summed[name] = SummedChain(declaration, weights)
                total = total + self._summed[name].total
        return total, self._kept(walk)

    def _eager(self, walk: Walk) -> tuple[Tensor, dict[str, Tensor]]:
        return self._log_likelihood(walk) + walk.log_prior(self.use), self._kept(walk)

    def _log_likelihood(self, walk: Walk) -> Tensor:
        total = torch.as_tensor(walk.log_evidence(), dtype=torch.float64)
        for name, declaration in walk.chains.items():
            if _count_missing(declaration) != _count_missing(self.survey.chains[name]):
                return total + torch.nan  # a NaN that the parameters made is no missing value
            if name in self._guides:
                declaration = replace(declaration, observed=replace(declaration.observed, labels=self._guides[name]))
            try:
                total = (
                    total + scale_and_mask(log_likelihoods(declaration), walk.scales[name], walk.scales[name] > 0).sum()
                )
            except InvalidChain:
                return total + torch.nan
        return total

    def _kept(self, walk: Walk) -> dict[str, Tensor]:
        return {name: value for name, value in walk.values.items() if name not in self.survey.held}

    @cached_property
    def compiled(self) -> CompiledDensity | None:
        with isolated(), torch.no_grad():
            for declaration in self.survey.chains.values():
                declaration.log_probs()  # checks the observations; EM and Gibbs do without this table
        if self.survey.module_size * self.steps > _MOST_TRACED_PRODUCTS:
            return None
        if any(chain.is_too_large_to_trace for chain in self.survey.chains.values()):
            return None
        try:
            return compile_density(
                lambda x: self.walk(x, self._traced),
                self.survey.centre,
                reference=lambda x: self.walk(x, self._eager),
                checks=self.checks,
            )
        except CannotCompile as refusal:
            warn(
                "This program cannot be compiled, so it runs in Python: the same answer, tens of times slower. "
                f"The cause is that {refusal}",
                SlowProgramWarning,
            )
            return None

    @property
    def steps(self) -> int:
        return sum(len(declaration.observed.steps.values) for declaration in self.survey.chains.values())

    @property
    def seconds(self) -> float:
        """A rough cost of one evaluation. Budgets rest on this, not on the clock, so that a seed fixes the result."""
        chains = self.survey.chains.values()
        recursions = sum(len(chain.observed.steps.values) * (25 + chain.states**2 / 4) for chain in chains)
        if self.compiled is None:
            return 3e-3 + 1e-9 * (10 * recursions + self.survey.module_size * self.steps / 2)
        return 5e-5 + 1e-9 * (recursions + self.compiled.work)

    def new_evaluator(self) -> Evaluator:
        """`x -> (log density, gradient)`. Make one for each thread."""
        return self.evaluate_eagerly if self.compiled is None else self.compiled.new_evaluator()

    def evaluate_eagerly(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.tensor(point, requires_grad=True)
            try:
                total = self.walk(x, self._eager)[0]
            except torch.linalg.LinAlgError:
                return -np.inf, np.zeros_like(point)
            if not (total.requires_grad and total.isfinite()):
                return total.item(), np.zeros_like(point)
            return total.item(), torch.autograd.grad(total, x, materialize_grads=True)[0].numpy()

    @contextmanager
    def guided(self, labels: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Pretend that the chains have these labels."""
        self._label(labels)
        try:
            yield
        finally:
            self._label({})

    def _label(self, labels: Mapping[str, np.ndarray]) -> None:
        self._guides = labels
        for name, summed in self._summed.items():
            summed.set_labels(labels.get(name, self.survey.chains[name].observed.labels))

    def log_likelihood(self, point: np.ndarray) -> float:
        return float(self.walk(point, self._log_likelihood))

    def values(self, points: np.ndarray) -> Values:
        """The unknowns and deterministic sites at points (..., dimension)."""
        if (points.size > self.dimension or "compiled" in vars(self)) and self.compiled is not None:
            found = self.compiled.extras(points)
        else:
            each = [self.walk(point, self._kept) for point in points.reshape(math.prod(points.shape[:-1]), -1)]
            found = {name: np.stack([as_numpy(values[name]) for values in each]) for name in each[0]}
        return {
            name: np.ascontiguousarray(found[name], None if value.is_floating_point() else np.int64).reshape(
                (*points.shape[:-1], *value.shape)
            )
            for name, value in self._kept(self.survey).items()
        }


def _count_missing(declaration: Declaration) -> int:
    present = declaration.filled[1]
    return 0 if present is None else int((~present).sum())
