"""New observations from a program, at many draws at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.engine.margins import MOST_AT_ONCE
from ppl_hmm.engine.programs.block_runs import run_of_many
from ppl_hmm.engine.programs.declared import emission_changes
from ppl_hmm.engine.programs.vectorised import at_each

Emit = Callable[[Declaration, Tensor], Tensor]  # from paths (copies, steps) to their observations


def observations_from(
    bound: Any, emit: Emit, paths: np.ndarray, draws: range, copies: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(copies, steps, ...): so many from each of these draws of a `BoundProgram`."""
    if len(draws) == 1:
        declaration = bound.declaration(draws[0])
        with isolated(int(rng.integers(2**63))), torch.no_grad(), serial_torch():
            if declaration.is_steady:
                return declaration.emitted_on(paths.reshape(-1)).unflatten(0, paths.shape).numpy(force=True)
            return emit(declaration, torch.from_numpy(paths)).numpy(force=True)
    own = "_" + max(bound.drawn, key=len, default="")  # for the paths, a name that no site has

    def at_draw(drawn: dict[str, Tensor]) -> tuple[Tensor]:
        values = {name: value for name, value in drawn.items() if name != own}
        return (run_of_many(bound, values, lambda run: emit(run.chains[bound.chosen(run)], drawn[own])),)

    used, places, ends = np.flatnonzero(copies), np.arange(copies.max()), np.append(0, copies.cumsum())
    padded = paths[np.minimum(ends[used, None] + places, len(paths) - 1)]
    values = {name: each[draws.start + used] for name, each in bound.drawn.items()} | {own: padded}
    return at_each(at_draw, values, len(used), rng)[0][places < copies[used, None]]


def emitted_at(rows: np.ndarray, declaration: Declaration, paths: Tensor) -> Tensor:
    """As the steps `rows` (sequences, steps) emit."""
    observed, emission, changes = declaration.observed, declaration.emission, emission_changes(declaration)
    shape = (*observed.batch, observed.longest if changes else rows.shape[1], declaration.states)
    cells = np.arange(math.prod(shape[:-1]))
    cells = torch.from_numpy(cells[observed.places][rows.reshape(-1)] if changes else cells)
    expanded, parts = emission.expand(shape), []
    for part in paths.split(max(1, MOST_AT_ONCE // math.prod((*shape, *emission.event_shape)))):
        every = expanded.sample((len(part),)).reshape(len(part), -1, declaration.states, *emission.event_shape)
        parts.append(every[torch.arange(len(part))[:, None], cells, part])
    return torch.cat(parts)
