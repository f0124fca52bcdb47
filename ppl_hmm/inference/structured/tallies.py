"""Multinomial emissions for EM. Log densities are linear in the counts, and the update is that of any chances."""

from typing import Any

import numpy as np

from ppl_hmm.inference.structured.regressions import require
from ppl_hmm.model import multinomial
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.part import Values
from ppl_hmm.model.structured import StructuredHMM


class Tallies:
    """As `Regressions`, but `updated` gives expected counts, to which EM adds the prior."""

    chances = ("probs",)

    def __init__(self, model: StructuredHMM, layout: Layout) -> None:
        require("probs" in model.parameters and model.durations is None)
        fixed, counts = model.parameters["probs"].values, np.fmax(layout.numbers, 0)
        require(fixed is None or not (fixed == 0).any())  # a matrix product cannot take the log of zero
        self._shape = model.shapes["probs"]
        self.units = int(np.prod(self._shape[:-1]))
        self.products = np.concatenate([counts.T, [multinomial.log_orders(counts), layout.is_seen]])

    def started(self, sums: np.ndarray) -> Values:
        return self.updated(sums + 0.1, None)[0]

    def units_of(self, values: Values) -> Values:
        return {}

    def values_of(self, units: Values) -> Values:
        return {}

    def prepared(self, units: Values) -> tuple[np.ndarray, Any, np.ndarray]:
        probs = units["probs"].reshape(-1, self.units, self._shape[-1])
        weights = np.zeros((len(probs), self.units, len(self.products)))
        weights[..., :-2], weights[..., -2] = np.log(np.maximum(probs, 1e-300)), 1.0
        return weights, None, np.zeros(len(probs))

    def updated(self, sums: np.ndarray, precision: Any) -> tuple[Values, Any]:
        return {"probs": sums[..., :-2].reshape(-1, *self._shape)}, False

    def log_prior_left(self, units: Values, values: Values) -> float:
        return 0.0
