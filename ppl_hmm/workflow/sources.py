"""How a stream turns what arrives into moves and scores, for each kind of model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.containers import as_array, is_sequence
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.sequences import Sequences, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.learning import Evidence
from ppl_hmm.kernels.moves import MOST_STATES, lanes_for
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.batch import Batch
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import Binder, Model, PlainBinder, StructuredBinder, binder_for
from ppl_hmm.queries.loops.steps import scores_at
from ppl_hmm.queries.params import Draws, count_of
from ppl_hmm.workflow.emissions import changes_by_step, names_in, symbols_in
from ppl_hmm.workflow.future import covariates_in, fixed_at_first, lengthened, nothing_for, reads_of
from ppl_hmm.workflow.replicas import full_ages

_MOST_ENTRIES = 2**20  # of a block's tables; a longer block is taken in parts
_MOST_REMEMBERED = 2**16  # entries of the scores of symbols and counts
_NEGLIGIBLE = np.log(1e-15)  # share of a state's stays that may be near the last age
_ONE = np.array([0, 1])


class Block(NamedTuple):
    log_pi: np.ndarray  # (draws, K)
    A: np.ndarray  # (draws, 1 or steps, K, K)
    scores: np.ndarray  # (draws, steps, stride)
    context: Any = None  # what the next block needs of this one
    steps: Any = None  # with durations, the data, which may have to be scored again


def source_for(model: Model, values: Params | Draws, columns: Any, chain: str | None) -> Any:
    if not isinstance(model, HMM):
        return _OfProgram(model, values, chain)
    model = fixed_at_first(model, values)
    return (_OfStructured if isinstance(model, StructuredHMM) else _OfPlain)(model, values, columns)


class _Source:
    """Each kind has `is_block(value)`, `one(value)`, `blocks(data)`, and `ahead(steps, future)`: at each draw, a
    chain whose last `steps` steps are those to come, or else whose last step is like them all."""

    lanes: Any = ()
    context: Any = None
    ages = 0  # how far stays are followed
    _folding: np.ndarray | None = None

    def folded(self, probs: np.ndarray) -> np.ndarray:
        return probs if self._folding is None else probs @ self._folding

    def _block_of(self, batches: list[Batch], skipped: int, context: Any) -> Block:
        """All but the first steps of these chains."""
        bound, (pi, A) = batches[0].first, map(np.concatenate, zip(*[batch.moves() for batch in batches]))
        self.lanes, which = bound.chain.moves.lanes, bound.chain.moves.which
        self._folding = None if bound.owners is None else np.eye(len(bound.states))[bound.owners]
        scores = np.concatenate([batch.scores()[:, skipped:] for batch in batches])
        with np.errstate(divide="ignore"):
            return Block(
                np.log(pi[:, 0]), np.ascontiguousarray(A[:, which[skipped:]] if len(which) else A), scores, context
            )


def _one_sequence(steps: Steps) -> Steps:
    if steps.count > 1:
        raise ValueError(f"value: a stream follows one sequence, got {steps.count}. Give each a Stream of its own.")
    return steps


class _OfHMM(_Source):
    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        self._model, self.values, self._columns = model, values, columns
        self._event_dim, self._symbols = model.emission.event_dim, symbols_in(model.emission)
        codings = [coding for each in getattr(model, "codings", {}).values() for coding in each]
        self._learned = names_in(model.emission) or tuple(c["observed"] for c in codings[:1] if "observed" in c)

    def is_block(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._symbols is not None and self._symbols._is_spelt_out(value)
        if isinstance(value, pd.Series) and (self._event_dim or self._columns or reads_of(self._model)):
            return not self._event_dim and not all(isinstance(name, str) for name in value.index)  # else it is a row
        if self._event_dim and isinstance(value, list | tuple):
            return any(is_sequence(row) or isinstance(row, tuple) for row in value)
        return isinstance(value, Sequences) or (is_sequence(value) and getattr(value, "ndim", 1) > self._event_dim)

    def _step(self, value: Any) -> Steps:
        if isinstance(value, float) and not self._event_dim:
            return Steps(np.array([value]), _ONE, False)
        if isinstance(value, dict | pd.Series):
            return self._steps(pd.DataFrame([dict(value)]))
        if not self._event_dim:
            return Steps(as_array([value], "value"), _ONE, False)
        return (
            nothing_for(self._model) if pd.isna(value) is True else Steps(as_array(value, "value")[None], _ONE, False)
        )

    def _steps(self, data: Any) -> Steps:
        if isinstance(data, pd.DataFrame):
            data = Sequences(data, columns=self._columns or self._observed_among(list(data.columns)))
        return _one_sequence(read(data, self._event_dim))

    def _observed_among(self, given: list[Any]) -> list[Any]:
        learned = [name for name in given if str(name) in map(str, self._learned)]
        if learned and len(learned) == len(self._learned):
            return learned
        covariates = {name for name, lag in reads_of(self._model) if not lag}
        others = [name for name in given if name not in covariates]
        if self._event_dim:
            return others  # the emission checks them itself
        if self._learned:
            raise ValueError(
                f"value: the model was learned on the column {self._learned[0]!r}, got {given}. Give it, as None "
                "if it is missing, or name another with Stream(columns=...)."
            )
        if len(others) != 1:
            raise ValueError(f"value: any of {others} could be the observation. Name it with Stream(columns=...).")
        return others


class _OfPlain(_OfHMM):
    """Scores observations with the kernels' own emitters."""

    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        if model.moves_by_step:
            raise ValueError(
                "A: it has a matrix for each step of one data set, and a stream has no end. Use ph.filter."
            )
        super().__init__(model, values, columns)
        self.lanes = lanes_for(len(model.states))
        self._thetas = self.ahead(1, None).thetas
        known = model.unpack(self._thetas)
        with np.errstate(divide="ignore"):
            self._log_pi, self._A = np.log(known["pi"]), known["A"][:, None].copy()
        self._remembered: dict[Any, Block] = {}

    def one(self, value: Any) -> Block:
        is_key = (
            self._model.emission.is_discrete and isinstance(value, str | int | float | np.number) and value == value
        )
        if is_key and (block := self._remembered.get(value)):
            return block
        evidence = Evidence(self.lanes, self._model.emission.observe(self._step(value)), NO_LABELS)
        block = Block(self._log_pi, self._A, scores_at(evidence, self._thetas, 0, 1))
        if is_key and len(self._remembered) * block.scores.size < _MOST_REMEMBERED and len(self._remembered) < 1024:
            self._remembered[value] = block
        return block

    def blocks(self, data: Any) -> Iterator[Block]:
        steps = self._steps(data)
        evidence, size = self._model.evidence(steps), max(1, _MOST_ENTRIES // self._log_pi.size)
        for start in range(0, len(steps.values), size):
            scores = scores_at(evidence, self._thetas, start, min(size, len(steps.values) - start))
            if len(labels := evidence.labels[start : start + size, None]):
                scores[:, (labels >= 0) & (labels != np.arange(scores.shape[-1]))] = -np.inf
            yield Block(self._log_pi, self._A, scores)

    def ahead(self, steps: int, future: Any) -> PlainBinder:
        return PlainBinder(self._model, lengthened(self._model, nothing_for(self._model), 1, future), self.values)


class _OfStructured(_OfHMM):
    """Lays out each block after the last few steps, which its lags may read."""

    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        if any(argument.formula for argument in model.arguments.values()) and not model.codings:
            raise ValueError(
                "model: its formulas learn their coding from data, and a first step is too few. "
                "Pass a Fit or a posterior, or use model.resolve(data)."
            )
        model.known()
        super().__init__(model, values, columns)
        self._kept = max([1, *(lag for _, lag in reads_of(model))])

    def one(self, value: Any) -> Block:
        return self._block(self._step(value))

    def blocks(self, data: Any) -> Iterator[Block]:
        steps, start = self._steps(data), 0
        while start < len(steps.values):
            states = len(self._model.states) * max(2 * self.ages, 1) if start else MOST_STATES
            size = max(1, _MOST_ENTRIES // (count_of(self.values) * states ** (1 + self._model.moves_by_step)))
            rows = np.arange(start, start := min(start + size, len(steps.values)))
            yield self._block(replace(steps.take(rows), offsets=len(rows) * _ONE))

    def _block(self, new: Steps) -> Block:
        whole = self._after_context(new if new.columns else self._named(new))
        count = len(whole.values)
        last = np.arange(max(count - self._kept, 0), count)
        context = replace(whole.take(last), offsets=len(last) * _ONE, frame=whole.frame.iloc[last].copy(), rows=None)  # type: ignore[union-attr]
        return self._block_of(list(batches_of(self._binder(whole))), count - len(new.values), context)._replace(
            steps=new
        )

    @property
    def _most_ages(self) -> int:
        return MOST_STATES // (len(self._model.states) * (1 + self._model.is_stationary))

    def is_short(self, block: Block, logs: np.ndarray) -> bool:
        """Whether, at these filtered `logs`, stays near the last age count among a state's, or among those that end.

        Shares are within each state, as later data can make any state likely but treat all its ages alike.
        """
        assert self._folding is not None
        states, ages = len(self._model.states), self.ages
        near = 3 * ages // 4 if ages < self._most_ages else ages - 1  # the margin is for forecasts
        ends = ((block.A @ self._folding) * (1 - self._folding)).sum(-1)[:, : logs.shape[1]]
        ends, logs = (each.reshape(*each.shape[:2], -1, states, ages) for each in (ends, logs))
        # A chance of ending that has stopped changing, as a geometric one, is exact at any greater age.
        changes = np.ptp(ends[..., near - 1 :], axis=-1) >= 1e-9 * ends[..., -1]
        with np.errstate(divide="ignore"):
            both = np.stack([logs, logs + np.log(ends)])
        is_heavy = both[..., near:].max(-1) > both.max((-3, -1))[..., None, :] + _NEGLIGIBLE
        return bool((is_heavy & changes).any())

    def longer(self, block: Block) -> tuple[Block, np.ndarray]:
        """The block with stays followed further, and the new place of each pair of state and age."""
        before, pairs = self.ages, np.arange(block.A.shape[-1])
        if before >= self._most_ages:
            raise ValueError(
                f"durations: a stay may have lasted more than {before} steps, and following it further would pass the "
                f"limit of {MOST_STATES} states. The stream is unchanged. Use coarser steps."
            )
        self.ages = min(before + before // 2 + 1, self._most_ages)
        return self._block(block.steps), pairs // before * self.ages + pairs % before

    def _named(self, bare: Steps) -> Steps:
        """Values with no names are the model's own columns, in its order, and bring no covariates."""
        steps = replace(bare, columns=self._learned) if bare.values[:1].size == len(self._learned) else bare
        covariates = Covariates(steps, self._model.emission.columns_in(steps))
        for name, lag in reads_of(self._model):
            if name != "sequence" and covariates.observation_named(name, lag) is None:
                example = ", ".join(f"{key!r}: ..." for key in (*(self._learned or ["y"]), name))
                raise ValueError(
                    f"value: the model reads the column {name!r}, so pass a dict, as in update({{{example}}}), "
                    "or a DataFrame for a block."
                )
        return steps

    def _after_context(self, new: Steps) -> Steps:
        observed, before = self._model.emission.columns_in(new), self.context
        values = np.stack(list(observed.values()), 1) if self._event_dim else new.values
        columns, frame = None if None in observed else tuple(observed), covariates_in(self._model, new)
        labels = np.full(len(values), None) if new.labels is None else new.labels
        if before is not None:
            if values.shape[1:] != before.values.shape[1:] or len(before.frame.columns.difference(frame.columns)):
                wanted = [*(before.columns or ()), *before.frame.columns]
                raise ValueError(f"value: expected the columns {wanted}, as before. Only observations may be missing.")
            if self._event_dim and set(columns or ()) == set(before.columns):
                values = np.stack([observed[name] for name in before.columns], 1)
            values, labels = (
                np.concatenate(pair, dtype=object) for pair in [(before.values, values), (before.labels, labels)]
            )
            columns, frame = before.columns, pd.concat([before.frame, frame], ignore_index=True)
        return Steps(values, len(values) * _ONE, False, labels, columns=columns, frame=frame)

    def _binder(self, steps: Steps) -> StructuredBinder:
        binder = StructuredBinder(self._model, steps, self.values)
        self.ages = binder.ages = self.ages or full_ages(binder, MOST_STATES)
        return binder

    def ahead(self, steps: int, future: Any) -> StructuredBinder:
        return self._binder(lengthened(self._model, _seen(self.context), steps, future))


def _seen(context: Any) -> Any:
    if context is None:
        raise ValueError("The stream has seen nothing yet, and this model needs a step to go on from. Call update.")
    return context


class _OfProgram(_Source):
    """Runs the program on each block, as a tensor. It must treat every step alike."""

    def __init__(self, program: Any, values: Params | Draws, chain: str | None) -> None:
        self._program, self.values, self._chain = program, values, chain

    def is_block(self, value: Any) -> bool:
        if self.context is not None:
            return np.ndim(value) >= self.context.dim()
        if np.ndim(value) != 1:
            return np.ndim(value) > 1
        try:  # the first row of values is one step, if the program's emission takes it as that
            return self._binder(_as_tensor(value)[None].repeat(3, 1)).bound(0).steps.values.ndim == 1
        except (ValueError, RuntimeError, IndexError):
            return True

    def one(self, value: Any) -> Block:
        is_gap = self.context is not None and pd.isna(value) is True
        return next(self.blocks(torch.full(self.context.shape, torch.nan) if is_gap else _as_tensor([value])))

    def blocks(self, data: Any) -> Iterator[Block]:
        values = _as_tensor(data)
        padded = torch.cat([values[:1], values[:1], values])  # so that even one step shows whether steps differ
        batches = list(batches_of(self._binder(padded)))
        if changes_by_step(batches[0].first) or len(_one_sequence(batches[0].first.steps).values) != len(padded):
            raise ValueError(
                "model: a stream needs a program that takes the observations alone and treats every step alike, but "
                "this one's moves or emissions change by step. Use an HMM with a Formula, or ph.filter on all the data."
            )
        yield self._block_of(batches, 2, values[-1:].clone())

    def _binder(self, values: torch.Tensor) -> Binder:
        return binder_for(self._program, values, self.values, self._chain)

    def ahead(self, steps: int, future: Any) -> Binder:
        if future is not None:
            raise ValueError("future: a program in a stream has no covariates. Give only steps.")
        return self._binder(torch.cat([_seen(self.context)] * 3))


def _as_tensor(values: Any) -> torch.Tensor:
    array = as_array(values, "value")
    return torch.tensor(np.where(pd.isna(array), np.nan, array).astype(float) if array.dtype == object else array)
