"""Starting values for an HMM: each state is fitted to some steps, chosen afresh or near an optimum."""

from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np

from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.initialize import Points, guess_states
from ppl_hmm.inference.split_merge import MOST_ENTRIES, Proposal, Segmentation, transition_counts
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.outline import Outline, guessed_arguments
from ppl_hmm.model.scales import Basis


def _points_of(problem: HMMProblem, outline: Outline) -> Points:
    (numbers, labels, _), model = outline.excerpt, problem.model
    designs = [own for name, own in outline.sample.designs.items() if name in model.formulas and name in model.emitted]
    design = Basis.of(joined := np.concatenate(designs[:8], 1)).orthonormal(joined) if designs else None
    kinds = model.emission.column_kinds()
    are_symbols = len(kinds) == 1 and kinds[0].symbols is not None
    return Points.of(numbers, design, labels, outline.rows, problem.source.steps, are_symbols=are_symbols)


def _steps_a_state(outline: Outline) -> int:
    """The fewest that can settle its parameters."""
    return max([2, *(design.shape[1] for design in outline.sample.designs.values())])


def _sites_from(problem: HMMProblem, arguments: Values, count: int) -> Values:
    model, values = problem.model, Values()
    for name, link in model.links.items():
        is_guessed = name in arguments or f"{name}_coef" in arguments
        if is_guessed and not all(model.parameters[site].is_fixed for site in link.sites()):
            values |= link.start(arguments, problem.outline.designs.get(name, []))
    return problem.completed(values, count)


def fresh_guesses(problem: HMMProblem, count: int, rng: np.random.Generator) -> Values:
    """(count, ...) of every site."""
    outline, states = problem.outline, len(problem.model.states)
    rows, size = np.arange(len(outline.rows)), max(512, 4 * states * _steps_a_state(outline))
    rows = rows if len(rows) <= size else np.sort(rng.choice(rows, size, replace=False))
    points = _points_of(problem, outline).take(rows)
    weights, stays = map(np.array, zip(*[guess_states(points, states, number, rng) for number in range(count)]))
    weights = weights + 1e-9 * points.is_ordinary + 1e-300
    arguments = guessed_arguments(problem.model, outline.sample.take(rows), weights, stays, outline.longest, rng)
    return _sites_from(problem, arguments, count)


class Neighbours:
    """Guesses near an optimum of a problem that holds its data."""

    def __init__(self, problem: HMMProblem) -> None:
        self._problem, self._states = problem, len(problem.model.states)

    @cached_property
    def _outline(self) -> Outline:
        """Of every step."""
        rows = np.arange(self._problem.steps())
        return self._problem.outline._replace(rows=rows, excerpt=self._problem.layout.excerpt(rows))

    @cached_property
    def _points(self) -> Points:
        return _points_of(self._problem, self._outline)

    def _segmentation(self, values: Values, rng: np.random.Generator) -> Segmentation:
        problem, model = self._problem, self._problem.model
        starts = np.broadcast_to(getattr(model.parameters.get("pi"), "values", None) != 0, self._states)
        allowed = np.vstack(
            [starts, model.transitions.allowed | (np.eye(self._states, dtype=bool) & bool(model.durations))]
        )
        return Segmentation(BoundHMM(model, problem.layout, values, problem.space), self._points, allowed, rng)

    def _guesses(self, best: Values, proposals: list[Proposal], firsts: np.ndarray, rng: np.random.Generator) -> Values:
        """A state whose steps are unchanged keeps its values at the `best`."""
        problem, model, states, outline = self._problem, self._problem.model, self._states, self._outline
        paths, sources = map(np.array, zip(*proposals))
        # A sample of the steps, in which small states are whole.
        sizes = reduce(np.minimum, (np.bincount(path)[path] for path in paths))
        chances = np.minimum(max(150, 30 * _steps_a_state(outline)) / sizes, 1)
        rows = np.flatnonzero(rng.random(len(chances)) < chances)
        weights = (paths[:, None, rows] == np.arange(states)[:, None]) / chances[rows]
        weights = weights + 1e-9 * self._points.is_ordinary[rows] + 1e-300
        sample, stays = outline.sample.take(rows), np.zeros(len(paths))
        arguments = guessed_arguments(model, sample, weights, stays, outline.longest, rng)
        counts = np.array([transition_counts(path, firsts, states) for path in paths]) + 1 / states
        probs = counts / counts.sum(-1, keepdims=True)
        values = _sites_from(
            problem, arguments | {"pi": probs[:, 0]} | model.transitions.guess_from(probs[:, 1:]), len(paths)
        )
        for name in (
            site for name, link in model.links.items() if name not in ("pi", "A", "Q") for site in link.sites()
        ):
            site, old, new = model.parameters[name], best[name][0], values[name]
            if site.dims[:1] == ("state",) and not site.is_fixed:
                revived = 0.02 * (site.support in ("simplex", "unit", "nonnegative"))  # EM never leaves a zero
                is_new = (sources < 0).reshape(*sources.shape, *[1] * (old.ndim - 1))
                values[name] = np.where(is_new, new, (1 - revived) * old[sources] + revived * new)
        return problem.with_fixed(values)

    def proposed(
        self, best: Values, propose: Callable[[Segmentation], list[Proposal]], rng: np.random.Generator
    ) -> Values:
        """Empty where there are none."""
        problem = self._problem
        if self._states == 1 or not problem.has_data or problem.steps() * problem.space.size > MOST_ENTRIES:
            return {}
        proposals = propose(segmentation := self._segmentation(best, rng))
        return self._guesses(best, proposals, segmentation.firsts, rng) if proposals else {}
