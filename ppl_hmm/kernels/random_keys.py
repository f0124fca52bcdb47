"""Random numbers that depend on a key and a place alone, so that draws do not depend on how the steps are divided."""

import numpy as np

from ppl_hmm.kernels.jit import either_way, inlined

Key = int | None  # None where nothing is drawn


@either_way
def new_key(rng: np.random.Generator) -> int:
    return int(rng.random() * 2.0**53)


@inlined
def subkey(key: int, place: int) -> int:
    """Number `place` of the SplitMix64 stream `key`. A call to NumPy's generator would cost as much as a step."""
    bits = np.uint64(key) + np.uint64(place + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))  # type: ignore[return-value]


@inlined
def skipped(key: int, places: int) -> int:
    """The same stream, without its first `places` numbers."""
    return np.int64(np.uint64(key) + np.uint64(places) * np.uint64(0x9E3779B97F4A7C15))  # type: ignore[return-value]


@inlined
def uniform(key: int, place: int) -> float:
    return (subkey(key, place) & (2**53 - 1)) * 2.0**-53


@inlined
def normal(key: int, place: int) -> float:
    return np.sqrt(-2 * np.log1p(-uniform(key, 2 * place))) * np.cos(2 * np.pi * uniform(key, 2 * place + 1))
