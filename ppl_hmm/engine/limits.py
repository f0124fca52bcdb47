"""Checks on the options that many verbs share."""

import math
from typing import Any

import numpy as np
import psutil

Seed = int | np.random.Generator | None

MOST_BYTES = 2**34
_SURELY_FITS = 2**26
_MOST_SWEEPS = 10**9
# By an option's name. Each is far above real use, and what passes it would run for days or fill the memory.
_MOST = {"chains": 10**4, "lag": 10**6, "max_iter": 10**8, "restarts": 10**4, "thin": 10**5, "warmup": 10**7}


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
    if value > _MOST.get(name, value):
        raise ValueError(f"{name}: expected at most {_MOST[name]:,}, which is the limit, got {value:,}. Ask for fewer.")


def check_sweeps(chains: int, warmup: int, draws: int, thin: int) -> None:
    """A sampler's counts together, before its model is even read."""
    check_size("The posterior", (chains, draws, 2))  # at the least, one unknown and the log density
    if (sweeps := int(chains) * (int(warmup) + int(draws) * int(thin))) > _MOST_SWEEPS:
        raise ValueError(
            f"chains, warmup, draws and thin: together they make {sweeps:,} sweeps, past the limit of "
            f"{_MOST_SWEEPS:,}. Ask for fewer."
        )


def check_size(what: str, shape: tuple[int, ...]) -> None:
    if (size := 8 * math.prod(map(int, shape))) > _SURELY_FITS:
        check_bytes(f"{what}, of shape {shape},", size)


def check_bytes(what: str, size: int) -> None:
    """The system would grant too much at first, and kill the process as it was filled."""
    if size > MOST_BYTES:
        limit = f"the limit of {MOST_BYTES >> 30} GiB"
    elif size > (free := psutil.virtual_memory().available):
        limit = f"the {free / 2**30:.1f} GiB of memory that is free"
    else:
        return
    raise ValueError(
        f"{what} would take {size / 2**30:,.{int(size < 2**33)}f} GiB, past {limit}. Ask for fewer steps, sequences or "
        "draws at a time, or spread the sequences over machines in a Dask bag."
    )


def recordable(seed: Seed) -> int:
    """A seed that can be written down, so that even an unseeded result can be made again."""
    rng = generator(seed)
    return int(seed if isinstance(seed, int | np.integer) else rng.integers(2**63))
