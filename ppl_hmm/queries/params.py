"""What a verb's `params` may be: a dict of values, a Fit, or a posterior."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_hmm.data.symbols import plain
from ppl_hmm.model.hmm import Params


@dataclass(frozen=True)
class Draws:
    """A posterior, with its chains joined."""

    values: dict[str, np.ndarray]  # (draws, ...)
    coords: dict[str, list[Any]]
    count: int

    def each(self) -> Iterator[Params]:
        return (self.one(number) for number in range(self.count))

    def one(self, number: int) -> Params:
        return Params({name: draws[number] for name, draws in self.values.items()}, self.coords)

    def take(self, numbers: np.ndarray) -> "Draws":
        return replace(self, values={name: draws[numbers] for name, draws in self.values.items()}, count=len(numbers))

    def shared_among(self, count: int, rng: np.random.Generator) -> tuple["Draws", np.ndarray]:
        """The draws from which to make `count` things, as evenly as can be, and how many to make from each."""
        picked = rng.permutation(self.count)[:count]
        return self.take(picked), count // self.count + (np.arange(len(picked)) < count % self.count)


def read_params(params: Any) -> Params | Draws:
    if params is None:
        return Params()
    if isinstance(getattr(params, "params", params), Params | Draws):
        return getattr(params, "params", params)
    if hasattr(params, "posterior") or hasattr(params, "data_vars"):
        posterior = getattr(params, "posterior", params)
        if not {"chain", "draw"} <= set(posterior.dims):
            raise ValueError(f"params: a posterior needs the dimensions chain and draw, got {list(posterior.dims)}.")
        arrays = {
            str(name): array.transpose("chain", "draw", ...).to_numpy() for name, array in posterior.data_vars.items()
        }
        coords = {
            str(name): list(map(plain, coord.to_numpy().flat))
            for name, coord in posterior.coords.items()
            if name not in ("chain", "draw")
        }
        count = posterior.sizes["chain"] * posterior.sizes["draw"]
        return Draws({name: array.reshape(count, *array.shape[2:]) for name, array in arrays.items()}, coords, count)
    if isinstance(params, Mapping):
        return Params(params)
    raise TypeError(f"params: expected a dict of values by name, a Fit or a posterior, got {type(params).__name__}.")
