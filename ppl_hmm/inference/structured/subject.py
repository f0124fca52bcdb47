"""A structured HMM with its data, as a `Subject`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.inference.diagnostics import ConvergenceWarning, warn
from ppl_hmm.inference.estimates import Goal, estimate
from ppl_hmm.inference.output import Estimate, StateAxes, Variables, layout_of
from ppl_hmm.inference.problem import Problem, steps_seen
from ppl_hmm.inference.structured.em import EM
from ppl_hmm.inference.structured.labels import in_order
from ppl_hmm.inference.structured.starts import varied_starts
from ppl_hmm.inference.subject import NoClosedForm, _OfHMM
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.part import Values
from ppl_hmm.model.point import Point
from ppl_hmm.model.priors import NotConjugate, Use
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.tables import ages_for
from ppl_hmm.queries.checks import generator

if TYPE_CHECKING:
    from ppl_hmm.inference.general.density import Density

_MOST_EM_UPDATES = 500
_FIRST_AGES = 24
_FIT_ERROR = 1e-6  # in the log-likelihood, from following stays only so far
_DRAW_ERROR = 1e-2


class OfStructured(_OfHMM):
    _model: StructuredHMM

    def __init__(self, model: StructuredHMM, data: Data, use: Use) -> None:
        self._model, self._layout = model.laid_out(read(data, model.emission.event_dim))
        self._layout.check_scored()
        self._data, self._use = data, use
        self._longest = int(self._layout.steps.lengths.max())
        self._ages = min(_FIRST_AGES, self._longest) if model.durations else 0
        for name, designs in self._layout.designs.items() if use == "mle" else ():
            if len(designs) > 1:
                raise ValueError(
                    f'method: "mle" drops the priors, and so the random effects of {name} too. '
                    "Use ph.sample_posterior, or write C(column) for an effect of each group's own."
                )

    def conjugate(self) -> Problem:
        raise NoClosedForm("model: Gibbs needs a plain HMM of one conjugate family.")

    @cached_property
    def resolved(self) -> StructuredHMM:  # type: ignore[override]
        return self._model.with_default_priors(self._layout)

    @cached_property
    def density(self) -> "Density":
        from ppl_hmm.inference.general.density import Density

        if self._use == "draw" and 0 < self._ages < self._longest:
            mode = OfStructured(self.resolved, self._data, "map").estimate(Goal("map", 6, None, 200, 1e-2, 0))
            self._ages = min(self._longest, self._ages_at(mode.values, _FIT_ERROR) * 5 // 4 + 2)
        model, layout, ages = self.resolved, self._layout, self._ages
        return Density(lambda _: model.declare(model.sample_parameters(), layout, ages), None, self._use)

    def _ages_at(self, values: Values, error: float) -> int:
        return ages_for(Point(self._model, {name: np.asarray(v) for name, v in values.items()}), self._layout, error)

    def estimate(self, goal: Goal) -> Estimate:
        """By EM where it applies, and by gradients where it does not, or where it has slowed to a crawl."""
        goal, found = goal._replace(seed=(rng := generator(goal.seed))), None
        _, restarts, init, max_iter, tol, _, executor = goal
        with suppress(NoClosedForm, NotConjugate, np.linalg.LinAlgError):
            em = EM(self._model if self._use == "mle" else self.resolved, self._layout, self._use)
            given = init and self._model.checked(init)
            found = em.fit(restarts, given, min(max_iter, _MOST_EM_UPDATES) if tol else max_iter, tol, rng, executor)  # type: ignore[arg-type]
            found = found._replace(values=self.from_sites(found.values))
        if found is None:
            found = self._by_gradients(goal)
        elif not found.converged and (left := max_iter + 1 - len(found.history)):
            rest = self._by_gradients(goal._replace(init=Params(found.values), max_iter=left))
            found = rest._replace(history=[*found.history[:-1], *rest.history])
        return found if init is not None else found._replace(values=self._in_order(found.values))

    def _by_gradients(self, goal: Goal) -> Estimate:
        """If the stays prove longer than they were followed, it goes on with more ages."""
        from ppl_hmm.inference.general.engines import maximise

        found = maximise(self, goal)
        while self._ages and self._ages < (needed := self._ages_at(found.values, _FIT_ERROR)):
            self._ages = min(self._longest, max(needed, self._ages * 3 // 2))
            del self.density
            rest = maximise(self, goal._replace(init=Params(found.values)))
            found = rest._replace(history=[*found.history[:-1], *rest.history])
        return found

    def _in_order(self, values: Values) -> Values:
        return self.relabelled({name: value[None] for name, value in values.items()}, 0, True, ())

    def relabelled(self, values: Values, pivot: int, align: bool, shape: tuple[int, ...]) -> Values:
        """Every site's draws (count, ...), aligned with the `pivot` and in order, and then laid out in `shape`."""
        model = self._model if self._use == "mle" else self.resolved
        values = {name: values[name] for name in model.parameters}
        if shape and 0 < self._ages < self._longest:
            self._check_ages(values)
        if align:
            values = in_order(model, self._layout, values, pivot, with_priors=self._use != "mle")
        values |= model.derived(values)
        return {name: value.reshape((*shape, *value.shape[1:])) for name, value in values.items()}

    def _check_ages(self, values: Values) -> None:
        count = len(values["A"] if "A" in values else values["A_coef"])
        draws = [{name: value[n] for name, value in values.items()} for n in range(0, count, count // 8 + 1)]
        if (needed := max(self._ages_at(draw, _DRAW_ERROR) for draw in draws)) > self._ages:
            warn(
                f"durations: stays were followed for {self._ages} steps, but some draws need {needed} to bring the "
                f"log-likelihood within {_DRAW_ERROR}. Give the durations a prior that rules out such long stays.",
                ConvergenceWarning,
            )

    def starts(self, count: int, rng: np.random.Generator) -> list[Mapping[str, Any]]:
        # The search would make its other starts by guessing labels, which the pairs of state and age cannot take.
        count = 2 * count + 1 if self._ages else count
        return [self._sites(start) for start in varied_starts(self._model, self._layout, count, rng)] if count else []

    def from_sites(self, values: Values) -> Values:
        model, whole = self._model, {}
        name = next((name for name in model.parameters if name in values), "")
        leading = values[name].shape[: values[name].ndim - len(model.shapes[name])] if name else ()
        for name, p in model.parameters.items():
            whole[name] = values[name] if name in values else np.broadcast_to(p.values, leading + model.shapes[name])  # type: ignore[arg-type]
            if p.support == "angle" and not p.is_fixed:
                whole[name] = np.asarray((whole[name] + np.pi) % (2 * np.pi) - np.pi)
        return whole | model.derived(whole)

    def observations(self) -> float:
        return steps_seen(self._layout.numbers, self._layout.labels, self._layout.steps)

    def empty_columns(self) -> tuple[Steps, np.ndarray]:
        return self._layout.steps, np.atleast_1d(np.isnan(self._layout.numbers).all(0))

    def steps(self) -> int:
        return len(self._layout.steps.values)

    def variables(self, values: Values, axes: StateAxes) -> tuple[Variables, dict[str, list[Any]]]:
        parameters = self._model.parameters
        dims = {name: p.dims for name, p in parameters.items() if not p.is_fixed}
        dims |= {"pi": ("state",)} if "pi" in values and "pi" not in parameters and "A" in dims else {}
        found = {name: (("chain", "draw", *own), np.ascontiguousarray(values[name])) for name, own in dims.items()}
        return found, self._model.coords()

    def observed_data(self) -> Variables:
        numbers, labels = self._layout.numbers, self._layout.labels
        emission = self._model.emission
        dims = ("step", "feature" if "feature" in emission.dimensions() else "column")[: numbers.ndim]
        streams = np.array(list(emission.columns_in(self._layout.steps)))
        if self._model.emission.is_discrete and not np.isnan(numbers).any():
            numbers = numbers.astype(np.int64)
        return {
            "z_obs": (dims, numbers.copy()),
            **({"column": (("column",), streams)} if "column" in dims else {}),
            **layout_of(self._layout.steps, np.zeros(0) if labels is None else labels),
        }


estimate.register(OfStructured, OfStructured.estimate)
