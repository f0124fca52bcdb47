"""The states of several hidden sites that move together, and results by those sites' own names."""

from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from ppl_hmm.data.symbols import Alphabet


class JointStates(Alphabet):
    """Each is a tuple, with a number for each site of a step."""

    def probs_by_site(self, probs: np.ndarray, index: pd.Index) -> pd.DataFrame:
        """A state that a site lacks has probability zero."""
        digits = np.array(list(self))
        margins = np.tensordot(probs, digits[..., None] == np.arange(digits.max() + 1), 1)
        return _by_site(margins, index, pd.RangeIndex(margins.shape[-1], name="state"))

    def path_by_site(self, path: np.ndarray, index: pd.Index) -> pd.DataFrame:
        return _by_site(np.array(list(self))[path], index, ["state"])


def names_sites(states: Alphabet, index: pd.Index | None) -> TypeGuard[JointStates]:
    """Whether the index holds each step's sites. A forecast's holds its steps."""
    return isinstance(states, JointStates) and isinstance(index, pd.MultiIndex) and index.names[-1] != "step"


def _by_site(table: np.ndarray, index: pd.Index, columns: Any) -> pd.DataFrame:
    """A site that lasts for several steps is given as at the last of them."""
    sites = pd.Index(index.to_frame().to_numpy().ravel(), name="site")
    frame = pd.DataFrame(table.reshape(len(sites), -1), sites, columns)
    return frame[~sites.duplicated(keep="last")].loc[sites.unique().drop("", errors="ignore")]
