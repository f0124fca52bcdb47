"""How many times each sequence counts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet


def read_weights(given: Any, steps: Steps) -> np.ndarray:
    """From a list in order, or from a dict or Series by the sequences' names."""
    if isinstance(given, pd.Series | Mapping):
        given = _by_name(given, steps)
    given = as_array([given] if np.ndim(given) == 0 else given, "weights")
    if given.shape != (steps.count,):
        raise ValueError(f"weights: expected one for each of the {steps.count} sequences, got shape {given.shape}.")
    weights = as_numbers(given, "weights", lambda number: f"sequence {number}").copy()
    if not (weights >= 0).all() or not weights.any():
        number = int(np.argmin(weights >= 0))
        raise ValueError(
            f"weights, sequence {number}: expected numbers of 0 or more, not all 0, got {weights[number]}."
        )
    return weights


def _by_name(given: pd.Series | Mapping[Any, Any], steps: Steps) -> np.ndarray:
    given = given if isinstance(given, pd.Series) else pd.Series(dict(given))
    is_unnamed = given.index.equals(pd.RangeIndex(len(given)))
    if steps.names is None or (is_unnamed and set(steps.names) != set(given.index)):
        return as_array(given)
    return as_array(given)[Alphabet(steps.names.tolist()).places_among(given.index.tolist(), "weights")]


def weights_from_rows(given: np.ndarray, steps: Steps) -> np.ndarray:
    by_sequence = pd.Series(as_numbers(given, "weights", partial(steps.where, role="weights"))).groupby(
        steps.positions()[0]
    )
    least, most = by_sequence.min(), by_sequence.max()
    for number in least.index[least < most]:
        first = steps.where(steps.offsets[number], "weights")
        raise ValueError(
            f"weights: a weight belongs to a whole sequence, but from {first} on they "
            f"run from {least[number]} to {most[number]}. Name the sequences with by=, and give each one weight."
        )
    return least.reindex(range(steps.count), fill_value=0.0).to_numpy()
