"""EM for switching regressions, mixtures, Multinomials, and diagonal or shared covariances.

All its starts climb together: `runs` hold arrays that begin with the start, both chances and the emission's units.
"""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from scipy.special import xlogy

from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.structured.leaps import Leaps
from ppl_hmm.inference.structured.regressions import Regressions, require
from ppl_hmm.inference.structured.starts import state_weights, varied_moves
from ppl_hmm.inference.structured.tallies import Tallies
from ppl_hmm.kernels.emitters import table_of_scores
from ppl_hmm.kernels.expect import expect
from ppl_hmm.kernels.moves import SAME_MATRIX, lanes_for, make_moves
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.model import multinomial
from ppl_hmm.model.composite import Mixture
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.part import Values
from ppl_hmm.model.priors import Use, dirichlet_counts
from ppl_hmm.model.structured import StructuredHMM

# Each round of the race: the updates that the runners get, and the share of the starts that go on to the next.
_ROUNDS = ((8, 1 / 2), (12, 1 / 4), (40, 1 / 8), (100, 0))
_RACE_TOL = 1e-2


class EM:
    """Raises `NoClosedForm` or `NotConjugate` for any other model, and where these data are beyond its precision."""

    def __init__(self, model: StructuredHMM, layout: Layout, use: Use) -> None:
        is_counted = multinomial.is_one(
            model.emission.family if isinstance(model.emission, Mixture) else model.emission
        )
        self._emission = Tallies(model, layout) if is_counted else Regressions(model, layout, use)
        names = [name for name in ("pi", "A", "mixture_weights", *self._emission.chances) if name in model.arguments]
        require(model.durations is None and all(model.arguments[name].is_plain for name in names))
        require(not model.is_stationary or model.recurrent.all())
        self._model, self._layout, self._states = model, layout, len(model.states)
        self._sites = {name: model.parameters[name] for name in names}
        priors = {
            n: dirichlet_counts(n, p.prior, p.free(model.shapes[n]), use, p.values) for n, p in self._sites.items()
        }
        self._added = {name: np.maximum(prior.counts, 0) for name, prior in priors.items()}
        self._with_priors = [name for name, added in self._added.items() if np.count_nonzero(added)]
        self._log_constant = sum(prior.log_constant for prior in priors.values())
        self._plan, self._lanes = layout.steps.plan(self._states, weighted=True), lanes_for(self._states)
        self._probs, products = np.zeros((len(layout.numbers), self._states)), self._emission.products
        self._table = table_of_scores(self._lanes, np.empty_like(self._probs))  # each pass writes its scores there
        # Matrix products this small stay in cache, and wake no BLAS threads to compete with the kernels'.
        size = max(64, 2**18 // (len(products) * self._emission.units))
        cuts = [slice(first, first + size) for first in range(0, products.shape[1], size)]
        self._blocks = [(rows, products[:, rows]) for rows in cuts]

    def fit(
        self, restarts: int | None, init: Values | None, max_iter: int, tol: float, rng: Any, executor: Executor | None
    ) -> Estimate:
        if init is None:
            units = self._emission.units  # more of them have more optima, and make each start dearer
            count = restarts or int(np.clip(min(12 * (units - 1) ** 2, 2e5 / units / len(self._probs)), 8, 64))
            runs, history = self._raced(self._starts(count, rng), max_iter, executor)
        else:
            require(init.keys() >= {name for name, p in self._model.parameters.items() if not p.is_fixed})
            chances = {name: site.keep_fixed(init[name])[None] for name, site in self._sites.items()}
            runs, history = chances | self._emission.units_of(init), []
        runs, found, log_likelihoods, converged = self._climbed(runs, max_iter - len(history), tol, tol > 0)
        values = {name: runs[name][0] for name in self._sites} | self._emission.values_of(runs)
        constant = self._log_constant + self._emission.log_prior_left(runs, values)
        return Estimate(values, float(log_likelihoods[0]), np.append(history, found) + constant, converged, "")

    def _starts(self, count: int, rng: np.random.Generator) -> Values:
        model, emission = self._model, self._emission
        rows, weights = state_weights(self._states, self._layout, count, rng)
        if "mixture_weights" in self._sites:
            weights = model.emission.divided(self._layout.numbers[rows], weights, rng).reshape(count, -1, len(rows))
        weights *= len(self._probs) / emission.units / weights.sum(-1, keepdims=True)
        guesses = {name: np.ones((count, *model.shapes[name])) for name in self._sites}
        guesses["A"] = varied_moves(self._states, count, rng)
        runs = guesses | emission.started(weights @ emission.products[:, rows].T)
        return runs | {name: site.keep_fixed(runs[name]) for name, site in self._sites.items()}

    @np.errstate(invalid="ignore")  # several starts may be lost, at -inf
    def _raced(self, runs: Values, max_iter: int, executor: Executor | None) -> tuple[Values, list[float]]:
        """The best start, and its objective before each update so far."""
        count = len(runs["A"])
        history = np.zeros((0, count))
        climbed: Any = self._climbed if executor is None else partial(_climbed_apart, Copies(self, executor))
        for updates, share in _ROUNDS:
            if history.shape[1] == 1:
                break
            runs, found, *_ = climbed(runs, min(updates, max_iter - len(history)), _RACE_TOL)
            order = np.argsort(-found[-1])
            is_new = np.diff(found[-1, order], prepend=np.inf) < -1e-3  # those that have met need not both go on
            best = order[is_new][: max(1, round(share * count))]
            runs = {name: values[best] for name, values in runs.items()}
            history = np.concatenate([history, found[:-1]])[:, best]
        return runs, history[:, 0].tolist()

    @np.errstate(divide="ignore", invalid="ignore")
    def _climbed(
        self, runs: Values, updates: int, tol: float, leap: bool = False, *, has_rivals: bool = False
    ) -> tuple[Values, np.ndarray, np.ndarray, bool]:
        """Also the objectives (updates + 1, starts), the last log-likelihoods, and whether all have converged."""
        history: list[np.ndarray] = []
        gain, is_lost = np.full(len(runs["A"]), np.inf), np.zeros(len(runs["A"]), bool)
        leaps, fallback, start, calm = Leaps(self._sites), None, None, 0
        while True:
            start = start or (_long_run(runs["A"]) if self._model.is_stationary else None)
            weights, precision, log_prior = self._emission.prepared(runs)
            log_likelihoods, counts, sums = self._expected(runs, start, weights)
            for name in self._with_priors:
                log_prior += xlogy(self._added[name], runs[name]).reshape(len(gain), -1).sum(1)
            if fallback and not log_likelihoods + log_prior >= history[-1]:
                leaps.forget()
                runs, fallback, start = fallback, None, None
                continue
            history.append(np.where(is_lost, -np.inf, log_likelihoods + log_prior))
            require(has_rivals or np.count_nonzero(np.isfinite(history[-1])))
            converged = False
            if len(history) > 1 and tol > 0:
                earlier, gain = gain, history[-1] - history[-2]
                calm = 0 if np.count_nonzero(_is_rising(gain, earlier, tol, leaps.slowest)) else calm + 1
                converged = calm > leap and len(history) > 2  # one leap may gain little by chance
            if converged or len(history) > updates:
                return runs, np.array(history), log_likelihoods, converged
            units, has_collapsed = self._emission.updated(sums, precision)
            is_lost, counts = is_lost | has_collapsed, counts | units
            new = {
                name: site.keep_fixed(counts[name] + self._added[name] + 1e-300) for name, site in self._sites.items()
            }
            if start is not None:
                new["A"], start = self._stationary_moves(runs["A"], start, counts["A"] + self._added["A"], counts["pi"])
            before, runs, fallback = runs, units | new, None
            if leap and (further := leaps.after(before, runs, gain[0])):
                runs, fallback, start = further, runs, None

    def _expected(self, chances: Values, start: Any, weights: np.ndarray) -> tuple[np.ndarray, Values, np.ndarray]:
        """Each start's log-likelihood, its expected counts, and its units' sums of the products."""
        states, probs, labels = self._states, self._probs, self._layout.labels
        pi, shares = np.ascontiguousarray(chances["pi"] if start is None else start[0]), chances.get("mixture_weights")
        totals, counts, sums = np.empty(len(pi)), np.empty((len(pi), 1 + states, states)), np.zeros(weights.shape)
        scores = self._table.logs
        for run in range(len(pi)):
            within = [
                _score(weights[run], None if shares is None else shares[run], products, scores[rows])
                for rows, products in self._blocks
            ]
            moves = make_moves(self._lanes, pi[run : run + 1], chances["A"][run : run + 1], SAME_MATRIX, False)
            chain = Chain(moves, self._table, NO_LABELS if labels is None else labels)
            found = expect(chain, self._plan, probs, 1 + states)
            totals[run], counts[run] = found.totals @ self._plan.weights, found.counts[:, :states]
            for (rows, products), parts in zip(self._blocks, within):
                used = probs[rows].T if parts is None else (parts * probs[rows].T[:, None]).reshape(-1, parts.shape[2])
                sums[run] += used @ products.T
        used = sums[..., -1].reshape(len(pi), states, -1)
        return totals, {"pi": counts[:, 0], "A": counts[:, 1:], "mixture_weights": used}, sums

    def _stationary_moves(
        self, A: np.ndarray, start: Any, counts: np.ndarray, firsts: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """The first states depend on A too: their gradient joins the counts, and the step is halved until it gains."""

        def height(A: np.ndarray, pi: np.ndarray) -> np.ndarray:
            return (counts * np.log(A + 1e-300)).sum((1, 2)) + (firsts * np.log(pi)).sum(1)

        pi, fundamental = start
        pull = (fundamental @ (firsts / pi)[..., None]).mT
        new = self._sites["A"].keep_fixed(counts + A * (pi[..., None] * (pull - pull.min(-1, keepdims=True)) + 1e-100))
        least = height(A, pi) - 1e-10
        for halvings in range(12):
            if (gains := height(new, (start := _long_run(new))[0]) >= least).all():
                break
            new = np.where(gains[:, None, None], new, (A + new) / 2 if halvings < 10 else A)
        return new, start


def _is_rising(gain: np.ndarray, earlier: np.ndarray, tol: float, slowest: float = 1.0) -> np.ndarray:
    """Gains shrink about geometrically, so the slower they shrink, the more is still to come."""
    return gain >= tol * np.maximum(np.minimum(1 - gain / earlier, 1 / slowest), 1e-3)


@np.errstate(divide="ignore", invalid="ignore")
def _climbed_apart(copies: Copies, runs: Values, updates: int, tol: float) -> tuple[Values, np.ndarray]:
    """The runs and objectives that climbing together would give, from a task for each start."""
    starts = [{name: values[[run]] for name, values in runs.items()} for run in range(len(runs["A"]))]
    found = copies.each(partial(EM._climbed, has_rivals=True), [(start, updates, 0.0) for start in starts])
    ends, objectives, *_ = zip(*found)
    gains = np.diff(history := np.concatenate(objectives, 1), axis=0)
    # Together they stop once none is rising, which no task can know.
    calm = 2 + np.flatnonzero(~_is_rising(gains[1:], gains[:-1], tol).any(1))
    if len(calm) and calm[0] < updates:
        return _climbed_apart(copies, runs, int(calm[0]), tol)
    require(np.isfinite(history).any(1).all())
    return {name: np.concatenate([end[name] for end in ends]) for name in ends[0]}, history


def _score(weights: np.ndarray, shares: np.ndarray | None, products: np.ndarray, out: np.ndarray) -> np.ndarray | None:
    """Write the scores (steps, K). For a mixture, return each component's part of them (K, components, steps)."""
    if shares is None:
        np.matmul(products.T, weights.T, out=out)
        return None
    parts = (weights @ products).reshape(*shares.shape, -1) + np.log(shares)[..., None]
    peaks = parts.max(1, keepdims=True)
    whole = np.exp(np.subtract(parts, peaks, out=parts), out=parts).sum(1, keepdims=True)
    out[...] = (np.log(whole) + peaks)[:, 0].T
    return np.divide(parts, whole, out=parts)


def _long_run(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stationary distribution, and the matrix Z for which a change dA moves it by pi dA Z."""
    fundamental = np.linalg.inv(np.eye(A.shape[-1]) - A + 1)
    return np.maximum(fundamental.sum(-2), 1e-300), fundamental
