"""A Pyro program as a `BoundModel`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_hmm.chain.capture import Program, Run, Simulation
from ppl_hmm.chain.declaration import Declaration, as_numpy, as_square
from ppl_hmm.chain.running import base_of, isolated, support_of
from ppl_hmm.chain.summed import InvalidChain, chain_of
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.batch import Batch
from ppl_hmm.engine.bound import Ahead, Blocks, BoundModel, shares_of_matrices
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.future import Horizon, none_empty
from ppl_hmm.engine.margins import declared_log_densities, holds_angles
from ppl_hmm.engine.params import Draws, count_of, first_of, foreign
from ppl_hmm.engine.prior_paths import paths_from
from ppl_hmm.engine.programs.block_runs import batches_by_block
from ppl_hmm.engine.programs.declared import bind_declared, changes_by_step
from ppl_hmm.engine.programs.drawing import emitted_at, observations_from
from ppl_hmm.engine.programs.feedback import Feedback
from ppl_hmm.engine.programs.histories import among_present, as_reported
from ppl_hmm.engine.programs.lags import is_lagged, observes_residuals
from ppl_hmm.engine.programs.lengthening import joined, lengths_in
from ppl_hmm.engine.programs.loops import kinds_observed, loop_of
from ppl_hmm.engine.results import Simulated
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.graphs.loop_chain import LoopChain
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.families.family import Measure
from ppl_hmm.model.observations import Column
from ppl_hmm.model.parameters import Params

_MOST_CELLS = 2**14  # steps times states


class BoundProgram(BoundModel):
    """Without a `name`, it stands for all that the program observes: with `any_chain`, even several chains."""

    def __init__(
        self, program: Program, data: Data, params: Params | Draws, name: str | None, any_chain: bool = False
    ) -> None:
        self.source, self.data, self.params, self.name, self._any_chain = program, data, params, name, any_chain
        self.program, self.count = WithChain(program, first_of(params), any_chain and name is None), count_of(params)
        self.drawn = params.values if isinstance(params, Draws) else {}

    @classmethod
    def of(
        cls, program: Program, data: Data, params: Params | Draws, name: str | None, any_chain: bool = False
    ) -> Self:
        return cls(program, data, params, name, any_chain)

    @staticmethod
    def simulate(
        program: Program,
        data: Data,
        length: int | None,
        params: Params | Draws,
        name: str | None,
        rng: np.random.Generator,
    ) -> Simulated:
        values = params.one(int(rng.integers(params.count))) if isinstance(params, Draws) else params
        try:
            run = Simulation(values, length).of(_with_chain(program, values), data, int(rng.integers(2**63)))
        except TypeError as error:
            if length is not None:
                error.add_note(
                    "Given a length, the program is called with None. A pyro.markov loop needs data instead."
                )
            raise
        (observations, path), declaration = run.draws[name := run.chosen(name)], run.chains[name]
        drawn = Params({site: value.detach().cpu().numpy() for site, value in run.values.items()})
        states = declaration.reported if isinstance(declaration, LoopChain) else Alphabet(range(declaration.states))
        return Simulated(declaration.observed.steps, states, path % len(states), observations.cpu().numpy(), drawn)

    @classmethod
    def from_prior(
        cls, program: Program, data: Data, count: int, name: str | None, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        """Draws of the sites, and of the data."""
        program = _with_chain(program, Params())
        runs = [cls.simulate(program, data, None, Params(), name, rng) for _ in range(count)]
        return {site: np.stack([run.params[site] for run in runs]) for site in runs[0].params}, np.stack(
            [run.observations for run in runs]
        )

    def chosen(self, run: Run) -> str:
        return next(iter(run.chains)) if self._any_chain and self.name is None else run.chosen(self.name)

    def _run(self, draw: int) -> Run:
        params = self.params
        values, sampled = (params.one(draw), params.sampled) if isinstance(params, Draws) else (params, set())
        run = Run(values).of(self.program, self.data)
        if strays := sampled - run.values.keys():
            raise foreign(f"it learned {min(strays)!r}, which this program lacks")
        if not values.coords and (strays := values.keys() - run.values.keys()):
            raise ValueError(
                f"params: the program has the unknowns {list(run.values)}, but not {min(strays)!r}. "
                "Known states go in Sequences(labels=...)."
            )
        return run

    @cached_property
    def _first_run(self) -> Run:
        return self._run(0)

    def declaration(self, draw: int = 0) -> Declaration:
        run = self._run(draw) if draw else self._first_run
        return run.chains[self.chosen(run)]

    def chain(self, draw: int = 0, as_logs: bool = False) -> BoundChain:
        name = self.chosen(run := self._run(draw) if draw else self._first_run)
        chain, others = bind_declared(run, name, as_logs), [other for other in run.chains if other != name]
        if self.name is None and isinstance(
            declaration := run.chains[name], LoopChain
        ):  # by name, it shows its history
            chain = as_reported(chain, declaration)
        if self.name is None and (others or run.other_evidence):
            chain.rest = lambda: (
                run.other_evidence + sum(bind_declared(run, o, False).log_likelihoods().sum() for o in others)
            )
        return chain

    def _blocks(self) -> Blocks:
        return batches_by_block(self)

    def chains(self, labels: np.ndarray | None = None) -> Iterator[BoundChain]:
        if labels is None or (owners := self.first.space.owners) is None:
            return super().chains(labels)
        is_other = (labels[:, None] >= 0) & (labels[:, None] != owners)  # the kernels' own labels name whole histories

        def labelled(bound: BoundChain) -> BoundChain:
            logs = np.where(is_other, -np.inf, Batch(bound, range(1)).log_probs()[0, :, : len(owners)])
            chain = chain_of(bound.chain.transitions, torch.from_numpy(logs), None, self.declaration().observed)
            return replace(bound, chain=chain)

        return map(labelled, super().chains())

    def between_states(self) -> tuple[np.ndarray, np.ndarray]:
        transitions = self.first.chain.transitions
        shares = shares_of_matrices(self.steps, transitions.which, len(transitions.A))
        A = np.concatenate([np.tensordot(batch.transitions()[1], shares, (1, 0)) for batch in self.batches()])
        A = as_square(A, transitions.targets)
        A = A if A.shape[-1] == len(self.states) else among_present(A, len(self.states))
        return A, np.ones(A.shape[:2])

    @cached_property
    def numbers(self) -> np.ndarray:  # type: ignore[override]
        return as_numpy(self.declaration().observed.values)

    @cached_property
    def columns(self) -> list[Column]:  # type: ignore[override]
        emission = self.declaration().emission
        has_zero_mass = isinstance(base_of(emission), dist.ZeroInflatedDistribution)
        return [
            Column(None, None, support_of(emission).is_discrete, holds_angles(emission), has_zero_mass)
        ] * self.numbers[0].size

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        if (loop := loop_of(self.declaration())) is None:
            return super().atoms()
        are_discrete = np.tile(
            kinds_observed(loop, self.source, self.data, first_of(self.params)), (len(self.numbers), 1)
        )
        return are_discrete, ~are_discrete

    def is_lagged(self) -> bool:
        return is_lagged(self)

    def require_distributions(self, verb: str) -> None:
        if (loop := loop_of(self.declaration())) is not None:
            raise loop.refusal(verb)

    def measured(self, draw: int, measure: Measure, values: Tensor) -> np.ndarray:
        declaration = self.declaration(draw)
        found = measure(declaration.emission, declaration.observed.pad(values, values[0]).unsqueeze(-values.dim()))
        return np.stack([as_numpy(declaration.observed.flatten(each, values.dim())) for each in found])[
            :, :, : len(self.states)
        ]

    def log_densities(self, draw: int, column: int, grid: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return as_numpy(declared_log_densities(self.declaration(draw), column, grid))[:, rows, : len(self.states)]

    def replicates(self, rng: np.random.Generator) -> np.ndarray:
        # One of several chains may read what another draws. And a block draws for every state, which is slow.
        if self.name or len(self.numbers) * len(self.states) > _MOST_CELLS:
            each = self.params.each() if isinstance(self.params, Draws) else [self.params]
            return np.stack(
                [self.simulate(self.program, self.data, None, own, self.name, rng).observations for own in each]
            )
        which, lengths = self.first.chain.transitions.which, self.steps.lengths
        paths = [
            paths_from(*batch.transitions(), batch.targets, which, lengths, np.arange(len(batch.numbers)), rng)
            for batch in self.batches()
        ]
        return self.emitted_on(np.concatenate(paths), rng)

    def emitted_on(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return observations_from(self, Declaration.picked_on, paths, range(self.count), np.ones(self.count, int), rng)

    @classmethod
    def ahead(cls, program: Program, data: Data, params: Params | Draws, name: str | None, horizon: Horizon) -> Ahead:
        horizon.check_suits(is_continuous=False)
        steps, future, _ = horizon
        past = none_empty((bound := cls(program, data, params, name)).steps)
        bound.require_distributions("forecast")
        if observes_residuals(bound):
            raise ValueError(
                "model: what its chain observes depends on the parameters, as residuals do, so the data cannot be "
                "forecast. Pass the data themselves as obs=, and move the rest into the emission."
            )
        bound._require_no_extra_step()
        probe, feedback = bound.probed(future, steps)
        changes = changes_by_step(probe.declaration())
        if steps > 1 and changes and probe.is_lagged():
            feedback = feedback or Feedback(joined(data, future, steps), past, steps)
            return Ahead(past, _FedBack(program, params, name, feedback, past.lengths), False)
        if future is None and past.lengths.max() > 2 and not changes:
            return Ahead(past, bound, True)
        longer = cls(program, joined(data, future, steps), params, name)
        longer._check_continues(past.lengths, steps)
        if longer.is_seen[longer.steps.offsets[1:, None] - np.arange(1, steps + 1)].any():
            raise ValueError("future: it holds observations, which are what is to be forecast. Put None or NaN there.")
        return Ahead(past, longer, False)

    def _require_no_extra_step(self) -> None:
        """A last step with no observed site is a skipped one only if the data have a place for it."""
        if isinstance(loop := self.declaration(), LoopChain) and loop.open_ends - lengths_in(self.data):
            raise ValueError(
                "model: this loop draws a state after its last observed site, so the forecast would begin a step late. "
                "Draw each step's state before its observation, and mask a missing one instead of skipping it."
            )

    def probed(self, future: Data, steps: int) -> tuple["BoundProgram", Feedback | None]:
        """A loop's steps may be alike only so far, as before a branch on t. It is then tried on made-up steps."""
        if not isinstance(self.declaration(), LoopChain) or changes_by_step(self.declaration()):
            return self, None
        failures = (ValueError, TypeError, RuntimeError, IndexError)  # not all data can be lengthened
        with suppress(*failures):
            feedback = Feedback(joined(self.data, future, steps), self.steps, steps)
            # Values other than the last show a lag too, if the emission allows them.
            for stand_ins in (1.0 * (feedback.stand_ins == 0), feedback.stand_ins):
                feedback.stand_ins = stand_ins
                with suppress(*failures):
                    data = feedback.data_with(torch.from_numpy(stand_ins))
                    probe = self.of(self.source, data, first_of(self.params), self.name)
                    return (probe, feedback) if changes_by_step(probe.declaration()) else (self, None)
        return self, None

    def _check_continues(self, lengths: np.ndarray, steps: int) -> None:
        advice = (
            "This program's moves or emissions change by step, so it is run on the data followed by future=, which "
            f"must give every covariate for {steps} steps."
        )
        try:
            later = self.steps.offsets[1:, None] - np.arange(1, steps + 1)
            with isolated(0), torch.no_grad():
                tried = emitted_at(later, self.declaration(), torch.zeros((1, later.size), dtype=torch.int64))
            if np.isnan(self.first.chain.transitions.A).any() or tried.isnan().any():
                raise InvalidChain("its moves or emissions hold NaN.")
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"future: {advice} The program failed with: {error!s:.200}") from error
        if not np.array_equal(self.steps.lengths, lengths + steps):
            raise ValueError(f"future: the chain should have grown by {steps} steps, but did not. {advice}")

    def continued(
        self, batch: Batch, first: np.ndarray, rows: np.ndarray, copies: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        which, lengths = batch.first.chain.transitions.which, np.full(len(rows), rows.shape[1])
        which, draws = which[rows.reshape(-1)] if len(which) else which, np.arange(len(copies)).repeat(copies)
        paths = paths_from(first, batch.transitions()[1], batch.targets, which, lengths, draws, rng)
        observations = observations_from(self, partial(emitted_at, rows), paths, batch.numbers, copies, rng)
        return batch.first.space.path(paths), observations


class _FedBack(BoundProgram):
    """One that reads its own earlier observations, bound to its data and to stand-ins for those to come."""

    def __init__(
        self, program: Program, params: Params | Draws, name: str | None, feedback: Feedback, lengths: np.ndarray
    ) -> None:
        super().__init__(program, feedback.data_with(torch.from_numpy(feedback.stand_ins)), params, name)
        self._check_continues(lengths, len(feedback.stand_ins))
        self._feedback = feedback

    def has_lagged_transitions(self) -> bool:
        return len(self.first.chain.transitions.A) > 1

    def continued(
        self, batch: Batch, first: np.ndarray, rows: np.ndarray, copies: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        own = np.arange(len(copies)).repeat(copies)
        paths, observations = self._feedback.continued(self, batch.numbers.start + own, first[own], rows, rng)
        return batch.first.space.path(paths), observations


def _with_chain(program: Program, values: Params) -> WithChain:
    """One that has read its loop is kept."""
    return program if isinstance(program, WithChain) else WithChain(program, values)
