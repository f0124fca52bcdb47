"""Checks on the options that many verbs share."""

import math
from typing import Any

import numpy as np

Seed = int | np.random.Generator | None

MOST_BYTES = 2**34


def generator(seed: Seed) -> np.random.Generator:
    """A generator of our own, so that no global one is touched."""
    if isinstance(seed, np.random.Generator):
        return seed
    if seed is not None:
        check_count("seed", seed, least=0)
    return np.random.Generator(np.random.SFC64(seed))


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name}: expected a whole number of {least} or more, got {value!r}.")


def check_size(what: str, shape: tuple[int, ...]) -> None:
    if (size := 8 * math.prod(map(int, shape))) > MOST_BYTES:
        raise ValueError(
            f"{what}, of shape {shape}, would take {size / 2**30:,.0f} GiB, past the limit of {MOST_BYTES >> 30} GiB. "
            "Ask for less at a time."
        )


def recordable(seed: Seed) -> int:
    """A seed that can be written down, so that even an unseeded result can be made again."""
    rng = generator(seed)
    return int(seed if isinstance(seed, int | np.integer) else rng.integers(2**63))
