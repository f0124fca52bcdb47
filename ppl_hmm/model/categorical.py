"""Symbols."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.running import safe_log
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.conjugate import DirichletPrior, Symbols
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.model.family import EVERY, Family, Rows, Values, decoded, steps_by_state
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Added, Use, default_dirichlet, dirichlet_counts


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Categorical(Family):
    """`B[i, v]` is the chance of symbol v in state i. Its conjugate prior is a Dirichlet.

    `symbols` names the columns. Without it, a given `B` means 0 to M - 1, and an unknown `B` takes the sorted values
    seen. A value that is not a symbol is an error, or with `unknown="missing"` a missing step.
    """

    symbols: Alphabet | None
    unknown: str
    is_discrete: ClassVar[bool] = True

    def __init__(
        self, B: Any = None, symbols: Iterable[Any] | None = None, *, unknown: Literal["error", "missing"] = "error"
    ) -> None:
        if unknown not in ("error", "missing"):
            raise ValueError(f'unknown: expected "error" or "missing", got {unknown!r}.')
        parameter = Parameter("B", "simplex", ("state", "symbol")).given(B)
        symbols = parameter.column_names if symbols is None else symbols
        alphabet = None if symbols is None else Alphabet.declared("symbols", symbols)
        if alphabet is None and parameter.values is not None:
            alphabet = Alphabet(range(parameter.values.shape[-1]))
        self._set(parameters={"B": parameter}, symbols=alphabet, unknown=unknown)

    def describe(self) -> list[str]:
        return [*super().describe(), f"symbols = {self.symbols or 'the sorted values seen'}"]

    @property
    def _alphabet(self) -> Alphabet:
        if self.symbols is None:
            raise ValueError("symbols: they come from the data, and there are none. Give Categorical(symbols=...).")
        return self.symbols

    def shapes(self, states: int) -> dict[str, tuple[int, ...]] | None:
        return None if self.symbols is None else {"B": (states, len(self.symbols))}

    def coords(self) -> dict[str, list[Any]]:
        return {"symbol": list(self._alphabet)}

    def with_coords(self, coords: dict[str, list[Any]]) -> Self:
        if "symbol" not in coords:
            return self
        learned = Alphabet(coords["symbol"])
        if self.symbols is None:
            return self._with(symbols=learned)
        if learned != self.symbols and list(map(str, learned)) != list(map(str, self.symbols)):
            raise ValueError(f"params: they were learned on the symbols {learned}, but this model has {self.symbols}.")
        return self

    def adapted(self, steps: Steps | None) -> Self:
        if self.symbols is not None:
            return self
        if names := self.parameters["B"].column_names:
            return self._with(symbols=Alphabet.declared("B", names))
        width = self.parameters["B"].last_size
        if steps is None:
            return self if width is None else self._with(symbols=Alphabet(range(width)))
        seen = Alphabet.seen_in(steps.values, steps.title("data"))
        if width is not None and width != len(seen):
            if not set(seen) <= set(range(width)):
                raise ValueError(
                    f"B: it has {width} columns, but the data hold {len(seen)} symbols, {seen}. "
                    "Say what each column means with Categorical(symbols=[...])."
                )
            seen = Alphabet(range(width))
        return self._with(symbols=seen)

    def observe(self, steps: Steps) -> Symbols:
        codes, symbols = self._alphabet.coded(steps.values, steps.where, unknown_is_missing=self.unknown == "missing")
        return Symbols(codes_of(codes, len(symbols)), symbols, len(self._alphabet))

    def numbers(self, observations: Symbols, rows: Rows = EVERY) -> np.ndarray:
        codes, symbols, width = observations
        return decoded(codes, np.where(symbols < width, symbols, np.nan), rows)

    def from_numbers(self, numbers: np.ndarray) -> Symbols:
        codes, symbols = pd.factorize(numbers)
        return Symbols(codes_of(codes, len(symbols)), symbols.astype(np.int64), len(self._alphabet))

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return self._alphabet.array[numbers.astype(np.int64)]

    def default_priors(self, observations: Symbols, states: int) -> dict[str, Distribution]:
        return {"B": default_dirichlet(len(self._alphabet))}

    def prior_counts(self, observations: Symbols, states: int, use: Use) -> Added:
        B = self.parameters["B"]
        added, log_constant = dirichlet_counts("B", B.prior, B.free((states, len(self._alphabet))), use, B.values)
        return Added(DirichletPrior(added, use == "draw"), log_constant)

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        codes, width = sample.astype(np.int64), len(self._alphabet)
        overall = (np.bincount(codes, minlength=width) + 0.5) / (len(codes) + width / 2)
        places = np.arange(weights[..., 0].size)[:, None] * width + codes
        counts = np.bincount(places.reshape(-1), weights.reshape(-1), len(places) * width).reshape(
            *weights.shape[:2], width
        )
        return {"B": counts + 0.05 * overall * rng.uniform(0.5, 1.5, counts.shape)}

    def pack(self, values: Values) -> np.ndarray:
        return values["B"]

    def unpack(self, columns: np.ndarray) -> Values:
        return {"B": columns}

    def features(self, values: Values) -> np.ndarray:
        B = values["B"]
        return np.concatenate([B @ np.arange(B.shape[-1], dtype=float)[:, None], np.sqrt(B)], -1)

    def distribution(self, **values: Tensor) -> Distribution:
        return dist.Categorical(logits=safe_log(values["B"]), validate_args=False)

    def draw(self, values: Values, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        codes = np.empty(len(path), np.int64)
        for totals, steps in zip(values["B"].cumsum(1), steps_by_state(path, len(values["B"]))):
            codes[steps] = (totals / totals[-1]).searchsorted(rng.random(len(steps)), "right")
        return self._alphabet.array[codes]
