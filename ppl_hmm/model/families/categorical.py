"""Symbols."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, draw_categories, flat_pick, like, log
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.default_priors import default_dirichlet
from ppl_hmm.model.families.counted import Counted, coded
from ppl_hmm.model.families.family import seen_in
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Categorical(Counted):
    """`B[i, v]` is the chance of symbol v in state i. Its conjugate prior is a Dirichlet.

    `symbols` names the columns. Without it, a given `B` means 0 to M - 1, and an unknown `B` takes the sorted values
    seen. A value that is not a symbol is an error, or with `unknown="missing"` a missing step.
    """

    symbols: Alphabet | None
    unknown: str
    learned, is_discrete = "B", True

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

    def __repr__(self) -> str:
        return f"Categorical({self.parameters['B']}; symbols = {self.symbols or 'the sorted values seen'})"

    def distribution(self, B: Tensor) -> Distribution:
        return dist.Categorical(logits=log(B), validate_args=False)

    @property
    def _alphabet(self) -> Alphabet:
        if self.symbols is None:
            raise ValueError("symbols: they come from the data, and there are none. Give Categorical(symbols=...).")
        return self.symbols

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self._alphabet)

    def dimensions(self) -> Coords:
        return {} if self.symbols is None else {"symbol": list(self.symbols)}

    def with_coords(self, coords: Coords) -> Self:
        if "symbol" not in coords:
            return self
        learned = Alphabet(coords["symbol"])
        if self.symbols is None:
            return self._with(symbols=learned)
        if learned != self.symbols and list(map(str, learned)) != list(map(str, self.symbols)):
            raise ValueError(f"params: they were learned on the symbols {learned}, but this model has {self.symbols}.")
        return self

    def sized_by(self, steps: Steps | None) -> Self:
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

    def column_kinds(self) -> list[Column]:
        return [Column(symbols=self.symbols or Alphabet(), is_discrete=True)]

    def observe(self, steps: Steps) -> Observations:
        codes, symbols = self._alphabet.coded(steps.values, steps.where, unknown_is_missing=self.unknown == "missing")
        return coded(codes, np.where(symbols < self.size, symbols, np.nan))

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return self._alphabet.array[numbers.astype(np.int64, copy=False)]

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        column, zeros = rows.reshape(-1, 1), np.zeros(len(rows))
        return Terms(np.fmax(column, 0).astype(np.int64), (column == column) * 1.0, zeros.reshape(-1, 1), zeros)

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        """Of a symbol's place in the alphabet."""
        return arguments["B"] @ like(arguments["B"], np.arange(self.size, dtype=float))

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        table, rows = flat_pick(arguments["B"], pick)
        if len(rows) * self.size < 2**22 and 100 * len(table) > len(rows) + 1000:  # too few of each to repay a loop
            return draw_categories(table[rows], rng)
        order, codes = rows.astype(np.min_scalar_type(len(table))).argsort(kind="stable"), np.empty(len(rows), np.int64)
        for totals, ends in zip(table.cumsum(1), pairwise([0, *np.bincount(rows).cumsum().tolist()])):
            codes[order[slice(*ends)]] = (totals / totals[-1]).searchsorted(rng.random(ends[1] - ends[0]), "right")
        return codes

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return {} if self.symbols is None else {"B": default_dirichlet(self.size)}

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        if sample.numbers.ndim > 1:
            return {"B": np.stack([self.guess(own, weights, rng)["B"] for own in sample.columns()], 2)}
        sample, weights = seen_in(sample, weights)
        codes, width, lead = sample.numbers.astype(np.int64), self.size, weights.shape[:2]
        overall = (np.bincount(codes, minlength=width) + 0.5) / (len(codes) + width / 2)
        places = np.arange(lead[0] * lead[1])[:, None] * width + codes
        counts = np.bincount(places.reshape(-1), weights.reshape(-1), len(places) * width).reshape(*lead, width)
        return {"B": counts + 0.05 * overall * rng.uniform(0.5, 1.5, counts.shape)}
