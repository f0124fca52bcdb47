"""Forecasts of a program that reads its own earlier observations: each step's draws are written into its data."""

import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.declaration import as_numpy, as_tensor
from ppl_hmm.chain.fixing import Fixed
from ppl_hmm.chain.running import Message, base_of
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.params import first_of
from ppl_hmm.engine.programs.block_runs import run_of_many
from ppl_hmm.engine.programs.drawing import emitted_at
from ppl_hmm.engine.programs.vectorised import at_each
from ppl_hmm.graphs.loop_chain import LoopChain
from ppl_hmm.graphs.site_scores import log_probs_of_states, states_of
from ppl_hmm.model.arrays import draw_categories


def _with_each_array(change: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_each_array(change, part) for key, part in data.items()}
    if isinstance(data, pd.DataFrame):
        return pd.DataFrame({name: _with_each_array(change, column) for name, column in data.items()})
    if isinstance(data, pd.Series):
        return (
            pd.Series(np.asarray(change(data.to_numpy())), data.index, name=data.name)
            if data.dtype.kind == "f"
            else data
        )
    if isinstance(data, list | tuple) and any(np.ndim(part) for part in data[:1]):
        return getattr(data, "_make", type(data))([_with_each_array(change, part) for part in data])
    if isinstance(data, list | tuple):
        return type(data)(change(np.array(data, float)).tolist())
    is_numbers = torch.is_tensor(data) or (isinstance(data, np.ndarray) and data.dtype.kind == "f")
    return change(data) if is_numbers and data.ndim else data


class Feedback:
    """`longer` are the data with so many missing `steps` more. The observations' places are found by their past."""

    def __init__(self, longer: Any, past: Steps, steps: int) -> None:
        arrays: list[np.ndarray] = []

        def noted(array: Any) -> Any:
            arrays.append(as_numpy(as_tensor(array)))
            return array

        _with_each_array(noted, longer)
        columns = {
            (number, column): values[:-steps]
            for number, array in enumerate(arrays)
            for column, values in enumerate(array.reshape(len(array), -1).T)
            if np.isnan(values[-steps:]).all()
        }
        self._longer, self._steps, self._places = longer, steps, dict[int, list[tuple[int, int]]]()
        observed = np.asarray(past.values, float).reshape(len(past.values), -1)
        seen = [own for rows in np.split(observed, past.offsets[1:-1]) for own in rows.T]
        for place, own in enumerate(seen):
            found = (key for key, all_ in columns.items() if np.array_equal(all_[-len(own) :], own, equal_nan=True))
            if (key := next(found, None)) is None:
                raise ValueError(
                    f"steps: this program reads its own earlier observations, so to look {steps} steps ahead its draws "
                    "must be written into its data, yet no column of those is what its chain observes. Transform "
                    "the data before the call, or forecast 1 step."
                )
            del columns[key]
            self._places.setdefault(key[0], []).append((key[1], place))
        # (steps, sequences * columns): what stands for the steps that have not been drawn, and that no draw reads.
        self.stand_ins = np.tile([np.append(0.0, own[own == own])[-1] for own in seen], (steps, 1))

    def data_with(self, numbers: Tensor) -> Any:
        """In a block of draws, an array becomes a tensor."""
        counter = itertools.count()

        def written(array: Any) -> Any:
            if (number := next(counter)) not in self._places:
                return array
            tensor, (columns, places) = as_tensor(array), torch.tensor(self._places[number]).T
            rows = torch.arange(len(array) - self._steps, len(array))[:, None]
            flat = tensor.reshape(len(array), -1).double().index_put((rows, columns), numbers[:, places])
            is_kept = torch.is_tensor(array) or _compat.is_batched(flat)
            return flat.reshape(array.shape) if is_kept else flat.reshape(array.shape).numpy()

        return _with_each_array(written, self._longer)

    def continued(
        self, bound: Any, draws: np.ndarray, first: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A path and observations for each of these draws of a `BoundProgram`, from the states' probabilities."""
        declaration = bound.declaration()
        states = draw_categories(first.reshape(-1, first.shape[-1]), rng).reshape(first.shape[:2])
        numbers, paths = np.tile(self.stand_ins, (len(draws), 1, 1)), []
        values = {name: each[draws] for name, each in bound.drawn.items()}
        own = "_" * (1 + max(map(len, values), default=0))  # a name that no site has
        is_plain_loop = isinstance(declaration, LoopChain) and declaration.emitters is not None

        def at_draw(step: int, drawn: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            given = first_of(bound.params) | {name: drawn[name] for name in values}
            data, run = self.data_with(drawn[own]), _step_of_loop if is_plain_loop else _step_of_chain
            return run(bound, data, given, rows[:, step], drawn[own + "state"], moves=step > 0)

        for step in range(self._steps):
            given = values | {own: numbers, own + "state": states}
            states, emitted = at_each(partial(at_draw, step), given, len(draws), rng)
            numbers[:, step] = emitted.reshape(len(draws), -1)
            paths.append(states)
        observations = np.moveaxis(numbers.reshape(len(draws), self._steps, *emitted.shape[1:]), 1, 2)
        return np.stack(paths, 2).reshape(len(draws), -1), observations.reshape(len(draws), -1, *emitted.shape[2:])


def _drawn(probs: Tensor) -> Tensor:
    totals = probs.cumsum(-1)
    return (totals <= torch.rand(totals.shape[:-1])[..., None] * totals[..., -1:]).sum(-1)


def _step_of_chain(bound: Any, data: Any, values: Any, rows: np.ndarray, states: Tensor, moves: bool) -> Any:
    """The states at these rows, which are those given unless it `moves` from them, and what they emit."""

    def read(run: Run) -> tuple[Tensor, Tensor]:
        _, A, which = (declaration := run.chains[bound.chosen(run)]).transitions()
        now = _drawn(A[torch.from_numpy(which[rows]) if len(which) else 0, states]) if moves else states
        return now, emitted_at(rows[:, None], declaration, now[None])[0].double()

    return run_of_many(SimpleNamespace(program=bound.program, data=data), values, read)


def _step_of_loop(bound: Any, data: Any, values: Any, rows: np.ndarray, states: Tensor, moves: bool) -> Any:
    """The same from the loop's own sites, since a block of draws cannot be read as a chain."""
    loop = bound.declaration()
    names = loop.observed.steps.index.to_frame().to_numpy()
    digits = torch.tensor(np.array(loop.reported).reshape(loop.states, -1))
    step = _LoopStep(dict(zip(names[rows - moves].ravel(), digits[states].flatten())), set(loop.emitters[rows]))
    with step, _compat.own_validation_default(False):
        Fixed(bound.source, values)(data)
    now = torch.stack([step.states.get(name, torch.tensor(0)) for name in names[rows].ravel()])
    states = (now.reshape(len(rows), 1, -1) == digits).all(-1).long().argmax(-1)
    return states, torch.stack([step.emitted[name] for name in loop.emitters[rows]]).double()


class _LoopStep(Messenger):
    """Gives hidden sites the `states` that are known, draws the others, and draws what the `wanted` sites emit."""

    def __init__(self, states: dict[str, Tensor], wanted: set[str]) -> None:
        super().__init__()
        self.states, self._wanted, self.emitted = states, wanted, dict[str, Tensor]()

    def _pyro_sample(self, site: Message) -> None:
        if (name := site["name"]) in self._wanted:
            self.emitted[name] = site["fn"].sample().squeeze()
        elif site["value"] is None and not site_is_subsample(site):
            support = states_of(name, fn := base_of(site["fn"]))
            if name not in self.states:
                self.states[name] = _drawn(log_probs_of_states(name, fn, support).exp().flatten())
            site["value"] = support[self.states[name]].expand(fn.shape())
