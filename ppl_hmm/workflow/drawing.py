"""New paths and observations at many draws at once, for a plain HMM or a program: so many `copies` from each draw."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.kernels.moves import make_moves
from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.model.part import Tensors
from ppl_hmm.queries.batch import Batch
from ppl_hmm.queries.binding import PlainBinder, ProgramBinder
from ppl_hmm.queries.block_runs import run_of_many
from ppl_hmm.queries.params import first_of
from ppl_hmm.queries.vectorised import at_each
from ppl_hmm.workflow.emissions import MOST_AT_ONCE, emission_changes

_STEPS_A_CALL = 2**16  # about so many, which stay in cache

Emit = Callable[[Declaration, Tensor], Tensor]  # from paths (copies, steps) to their observations


def paths_from(
    batch: Batch, first: np.ndarray, rows: np.ndarray, lengths: np.ndarray, copies: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(copies, rows): sequences of these `lengths`, from the chances `first` (draws, 1 or sequences, K), by the moves
    that lead into `rows`. The kernel takes each copy as further sequences, with a start and matrices of their own."""
    moves, A, owners = batch.first.chain.moves, batch.moves()[1], np.arange(len(copies)).repeat(copies)
    used, which = np.unique(moves.which[rows] if len(moves.which) else 0 * rows, return_inverse=True)
    starts = np.broadcast_to(first[owners], (len(owners), len(lengths), moves.states)).reshape(-1, moves.states)
    matrices = np.ascontiguousarray(A[:, used]).reshape(-1, moves.states, moves.states)
    joined = make_moves(moves.lanes, starts.copy(), matrices, (owners[:, None] * len(used) + which).reshape(-1), False)
    offsets = np.append(0, np.tile(lengths, len(owners)).cumsum())
    return draw_from_prior(joined, offsets, rng).reshape(len(owners), len(rows))


def observations_from(
    binder: PlainBinder | ProgramBinder, emit: Emit, paths: np.ndarray, copies: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(copies, steps, ...). Only a program needs to be told how to `emit`."""
    ends = np.append(0, copies.cumsum())
    if isinstance(binder, PlainBinder):
        model, parts, size = binder.model, [], max(1, min(32, _STEPS_A_CALL * binder.count // paths.size))
        for start in range(0, binder.count, size):  # as if the states of all these draws were one model's
            stop = min(start + size, binder.count)
            thetas = binder.thetas[start:stop, :, 1 + len(model.states) :]
            shifts = len(model.states) * np.arange(stop - start).repeat(copies[start:stop])
            states = (paths[ends[start] : ends[stop]] + shifts[:, None]).reshape(-1)
            parts.append(model.emission.draw(model.emission.unpack(thetas.reshape(-1, thetas.shape[-1])), states, rng))
        return np.concatenate(parts).reshape(*paths.shape, *parts[0].shape[1:])

    own = "_" + max(binder.drawn, key=len, default="")  # for the paths, a name that no site has

    def at_draw(drawn: Tensors) -> tuple[Tensor]:
        values = {name: value for name, value in drawn.items() if name != own} or first_of(binder.params)
        return (run_of_many(binder, values, lambda run: emit(run.chains[binder.chosen(run)], drawn[own])),)

    used, places = np.flatnonzero(copies), np.arange(copies.max())
    padded = paths[np.minimum(ends[used, None] + places, len(paths) - 1)]
    draws = {name: values[used] for name, values in binder.drawn.items()} | {own: padded}
    return at_each(at_draw, draws, len(used), rng)[0][places < copies[used, None]]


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
