"""A torch function of one draw, run on a block of draws at once wherever that is the same as running each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.engine.batch import MOST_ENTRIES
from ppl_hmm.process import ignoring

OfDraw = Callable[[dict[str, Tensor]], tuple[Tensor, ...]]


class _Diverged(BaseException):
    """The draws take different branches. Not an `Exception`, which a program might catch."""


class _Watch(TorchFunctionMode):
    """Lets an `if` go ahead where all the draws agree on it, and notes the largest tensor of one draw."""

    largest = 1

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].numel() == 1:
            truth = args[0] != 0
            if (for_all := _compat.all_true(truth)) != _compat.any_true(truth):
                raise _Diverged
            return for_all
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def _seeded(rng: np.random.Generator | None) -> AbstractContextManager[None]:
    return isolated(None if rng is None else int(rng.integers(2**63)))


def in_blocks(
    function: OfDraw,
    draws: Mapping[str, np.ndarray],
    count: int,
    rng: np.random.Generator | None = None,
    entries: int = 1,
) -> Iterator[tuple[range, list[np.ndarray] | None]]:
    """Each block's numbers and results (draws, ...); or None, and the caller must run those draws one at a time.

    `torch.vmap` refuses what it cannot do exactly, such as `.item()`, NumPy, and without `rng` random numbers. A true
    error gives None too, and comes back with a plain traceback. The caller makes so many `entries` more from each draw.
    """

    def run(numbers: range) -> tuple[list[np.ndarray] | None, int]:
        # With the draws last in memory, torch's inner loops run along them, and not along two or three states.
        block = {
            k: torch.tensor(np.moveaxis(v[numbers.start : numbers.stop], 0, -1)).contiguous() for k, v in draws.items()
        }
        mapped = torch.vmap(function, in_dims=-1, randomness="error" if rng is None else "different")
        try:
            with (
                ignoring(UserWarning, "There is a performance drop"),  # vmap is not the user's choice
                _seeded(rng),
                torch.no_grad(),
                serial_torch(),
                _Watch() as watch,
            ):
                results = mapped(block)
        except (Exception, _Diverged):
            return None, 0
        return [part.cpu().numpy() for part in results], max(watch.largest, *(v[0].size for v in draws.values()))

    first, largest = run(range(1)) if count > 1 else (None, 0)
    if first is None or (size := MOST_ENTRIES // max(largest, entries)) < 2:
        yield range(count), None
        return
    for start in range(0, count, size):
        yield (numbers := range(start, min(start + size, count))), run(numbers)[0]


def at_each(
    function: OfDraw, draws: Mapping[str, np.ndarray], count: int, rng: np.random.Generator | None = None
) -> list[np.ndarray]:
    """The function's results (draws, ...), by blocks where it can be and otherwise one at a time."""

    def alone(number: int) -> list[np.ndarray]:
        with _seeded(rng), torch.no_grad():
            return [
                part.cpu().numpy()[None] for part in function({k: torch.tensor(v[number]) for k, v in draws.items()})
            ]

    parts: list[list[np.ndarray]] = []
    for numbers, found in in_blocks(function, draws, count, rng):
        parts += [found] if found else map(alone, numbers)
    return [np.concatenate(each) for each in zip(*parts)]
