"""An HMM with its data as EM and Gibbs take it: a matrix `theta`, passes over the data, and an update for each block.

Given the expected or the sampled states, pi, A and each of the emission's blocks are independent. Those with conjugate
priors have closed forms, and the rest are stepped together numerically. A row of theta is a state's: its entry of pi,
its row of A, any sites of A's prior, the emission's columns, and then a share of the numerical sites' coordinates.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ppl_hmm.inference.chain_blocks import RegressedBlock, chain_block, has_hdp
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.numerical import NumericalBlock
from ppl_hmm.inference.open_passes import WORTH_IT, OpenPasses
from ppl_hmm.kernels.conjugate import Passes, Priors, Statistics
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.emitters import codes_of, make_table
from ppl_hmm.kernels.forward import NO_PROBS, forward
from ppl_hmm.kernels.forward_backward import emitter_row, forward_backward
from ppl_hmm.kernels.paths import count_paths
from ppl_hmm.kernels.plan import rows_for
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.kernels.transitions import lanes_for, stride_for
from ppl_hmm.model.arrays import Values, packed
from ppl_hmm.model.blocks.block import Block, Given, side_by_side
from ppl_hmm.model.blocks.newton_block import has_newton_step
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.observations import Sample
from ppl_hmm.model.priors import Use
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import LogProbs, expanded, initial_at, transitions_at
from ppl_hmm.model.transitions.markov import StateSpace


class Blocks:
    """`data` and `learner` are what the loops take: compiled ones where every block is, and otherwise itself.

    `first` is the place of the layout's first step among all the data's, of which `sample` stands for all.
    """

    def __init__(
        self,
        model: Structure,
        layout: Layout,
        use: Use,
        sample: Callable[[], Sample],
        space: StateSpace,
        density: Callable[[], Density] | None = None,
        first: int = 0,
    ) -> None:
        self.model, self.states, self._layout, self._space, self._first = model, len(model.states), layout, space, first
        self._density, self.steps = density, len(layout.steps.values)
        self.chain = chain_block(model, use)
        resolutions = () if use == "mle" else model.resolutions
        given = Given(
            use,
            (self.states,),
            model.emitted,
            model.parameters,
            layout.observations,
            layout.emitting,
            sample,
            resolutions,
        )

        def block_of(given: Given) -> Block:
            return model.emission.block(given) if model.has_blocks else Block(model.emission.log_probs, given)

        self._emission = block_of(given)
        closed = {*self.chain.sites, *self._emission.sites}
        self.numerical = [name for name, site in model.parameters.items() if not site.is_fixed and name not in closed]
        is_last = (
            self.numerical == ["A_coef"] and model.has_blocks and model.transitions.has_counts and not layout.starting
        )
        if is_last and has_newton_step(use, model.moved["A"], model.parameters, layout.moving, self.states - 1):
            self.chain, self.numerical = RegressedBlock(model, use, layout, sample()), []
        column = 1 + self.states + self.chain.width
        self.learns_emission = any(not model.parameters[name].is_fixed for name in self._emission.sites)
        is_steady = model.transitions.has_counts and not (layout.moving or layout.starting)
        self.is_compiled = is_steady and not self.numerical and self._emission.compiled is not None
        self.data: Any = self
        self.learner: Any = self
        if self.is_compiled:
            observations, prior = self._emission.compiled or (None, None)
            plan = layout.steps.plan(self.states, weighted=True)
            self.data, self.learner = (
                Passes(lanes_for(self.states), observations, layout.labels, plan, first, column),
                Priors(self.chain.prior, prior, column),
            )
            if has_hdp(model) and self.steps * self.states >= WORTH_IT:
                self.data = OpenPasses(self.data)
        else:
            self._emission = block_of(given._replace(observations=layout.distinct[0], designs=layout.distinct[1]))
        self._columns = slice(column, column + self._emission.width)
        self.log_constant = 0.0 if self.numerical else self.chain.log_constant + self._emission.log_constant

    @cached_property
    def stepper(self) -> NumericalBlock:
        assert self._density is not None
        return NumericalBlock(self.model, self.numerical, self._density())

    @property
    def nanoseconds_a_step(self) -> float:
        """A rough cost of one pass. Budgets rest on this, not on the clock, so that a seed fixes the result."""
        stride = stride_for(self._space.size)
        return 15 + stride * stride / 16 + (self._emission.work + self.chain.work) * stride_for(self.states) / 8

    @property
    def nanoseconds_a_pass(self) -> float:
        """And that of Python."""
        return 0.0 if self.is_compiled else 1e6 if self.numerical else 2e5

    def pack(self, values: Values) -> np.ndarray:
        """Every site's values as thetas (draws, K, columns)."""
        model, states = self.model, self.states
        if model.transitions.has_counts and not (self._layout.moving or self._layout.starting):
            pi, A = initial_at(model, values, {}, self._space)[:, 0], model.arguments_at(["A"], values, {})["A"][:, 0]
        else:
            pi, A = (
                values[name] if name in self.chain.sites else np.zeros((1, *[states] * n))
                for name, n in (("pi", 1), ("A", 2))
            )
        parts = [pi[..., None], A, self.chain.pack(values), self._emission.pack(values)]
        if self.numerical:
            points = self.stepper.points_at(values)
            parts.append(np.pad(points, ((0, 0), (0, -points.shape[1] % states))).reshape(len(points), states, -1))
        return packed(side_by_side(parts))

    def _closed(self, thetas: np.ndarray) -> Values:
        return self.chain.unpack(thetas) | self._emission.unpack(thetas[..., self._columns]) | self.model.fixed_values

    def _points(self, thetas: np.ndarray) -> np.ndarray:
        return thetas[..., self._columns.stop :].reshape(len(thetas), -1)[:, : self.stepper.size]

    def unpack(self, thetas: np.ndarray) -> Values:
        """Every site's values. A fixed one has one draw for all."""
        return self._closed(thetas) | (self.stepper.values_at(self._points(thetas)) if self.numerical else {})

    @cached_property
    def free(self) -> np.ndarray:
        """Which entries of theta are unknown. There must be no numerical site."""
        shapes, sites = self.model.shapes, self.model.parameters.items()
        return np.isnan(
            self.pack({n: (np.full(shapes[n], np.nan) if p.values is None else p.values)[None] for n, p in sites})[0]
        )

    # As the loops' `Data`. Its statistics are an array of arrays, which adds and scales as one.

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        return self._pass(theta, with_statistics, None)

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        return self._pass(theta, True, key)

    def _pass(self, theta: np.ndarray, with_statistics: bool, key: int | None) -> Statistics:
        model, layout, space, values = self.model, self._layout, self._space, self.unpack(theta[None])
        (rows, codes), designs = layout.distinct
        held = [
            name
            for name in model.emitted
            if self._emission.sites == () or not model.links[name].sites().keys() & set(self._emission.sites)
        ]
        arguments, columns = model.arguments_at(held, values, designs), theta[:, self._columns].copy()
        log_probs = expanded(LogProbs(self._emission.log_probs(columns, arguments)[None], codes, layout.labels), space)
        transitions, logs = transitions_at(model, values, layout, space), packed(log_probs.logs[0])
        if not logs.max() < np.inf:
            return -np.inf, np.zeros(0)
        table = make_table(
            transitions.lanes,
            log_probs.codes or codes_of(None, len(logs) - 1),
            logs,
            with_statistics and not log_probs.codes,
        )
        chain, plan = (
            Chain(transitions, table, log_probs.labels),
            layout.steps.plan(space.size, weighted=True, rows=rows_for(transitions)),
        )
        if not with_statistics:
            return float(forward(chain, plan) @ plan.weights), np.zeros(0)
        first = emitter_row(transitions)
        if key is None:
            totals, counts = forward_backward(chain, plan, NO_PROBS, first + table.tallies())
        else:
            totals, counts = count_paths(chain, plan, key, self._first)
        weights = space.marginal((counts[first:] if log_probs.codes else table.weights)[:, : space.size])
        if isinstance(log_probs.sources, np.ndarray):
            weights = np.column_stack([np.bincount(log_probs.sources, each, len(rows)) for each in weights.T])
        rng = None if key is None else np.random.default_rng([int(key) % 2**63, self._first])
        of_chain = np.zeros((1 + self.states, counts.shape[1]))
        of_chain[0] = counts[: len(transitions.pi)].sum(0)
        of_chain[1:] = counts[len(transitions.pi) :][: self.states]  # these are read only where there is one matrix
        moves = counts[len(transitions.pi) : first].reshape(len(transitions.A), -1, counts.shape[1])[..., : self.states]
        parts = [of_chain, *self.chain.statistics(theta, moves)]
        parts += self._emission.statistics(columns, arguments, weights, rng)
        return float(totals @ plan.weights), np.fromiter(parts, object)

    # As their `Learner`.

    def step(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        """The numerical sites come last, as they move with the states summed out."""
        statistics, columns = iter(sums), theta[:, self._columns].copy()
        self.chain.update(statistics, theta, rng, relax)
        collapsed = self._emission.update(statistics, columns, rng, relax)
        theta[:, self._columns] = columns
        if self.numerical:
            point = self.stepper.step(self._closed(theta[None]), self._points(theta[None])[0], rng)
            theta[:, self._columns.stop :].flat[: len(point)] = point
        return collapsed

    def objective(self, theta: np.ndarray, log_likelihood: float) -> float:
        if self.numerical:
            return self.stepper.log_density(self._closed(theta[None]), self._points(theta[None])[0])
        log_prior = self.chain.log_prior(theta) + self._emission.log_prior(theta[:, self._columns].copy())
        return log_likelihood + log_prior

    def counts(self, theta: np.ndarray) -> np.ndarray:
        """(1 + K, K): the expected starts, and then the transitions from each state. A must have a closed form."""
        sums = self.data.expected(theta.copy(), True)[1]
        return (sums if self.is_compiled else sums[0])[: 1 + self.states, : self.states].copy()

    def visits(self, theta: np.ndarray) -> np.ndarray:
        """How many steps each state is expected to hold."""
        return self.counts(theta).sum(0)
