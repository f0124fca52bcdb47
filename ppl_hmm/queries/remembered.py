"""Each HMM at the values that it was last given. On short data, checking them again takes as long as the answer."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ppl_hmm.model.hmm import HMM, Params

_MOST_ENTRIES = 2**17  # of one parameter


class _Latest(NamedTuple):
    contents: list[Any]
    coords: dict[str, list[Any]]
    fixed: HMM


_LATEST: WeakKeyDictionary[HMM, _Latest] = WeakKeyDictionary()


def fixed_again(model: HMM, params: Params) -> HMM | None:
    """`model.fixed_at(params)`, for small arrays whose meaning needs no data. They are known by their contents."""
    if not all(type(v) is np.ndarray and v.dtype == float and v.size <= _MOST_ENTRIES for v in params.values()):
        return None
    contents, latest = [(name, value.shape, value.tobytes()) for name, value in params.items()], _LATEST.get(model)
    if latest and latest.contents == contents and latest.coords == params.coords:
        return latest.fixed
    if not (named := model.with_coords(params.coords)).has_shapes:
        return None
    if (fixed := named.fixed_at(dict(params))) is not model:  # which would keep its own key alive
        _LATEST[model] = _Latest(contents, {dim: list(names) for dim, names in params.coords.items()}, fixed)
    return fixed
