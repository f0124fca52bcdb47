"""A program's data, lengthened by steps that are still to come."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.sequences import Sequences


def joined(data: Any, future: Any, count: int) -> Any:
    """A program's data, then `future` of the same form. Where that or a part of it is None, missing steps follow."""
    if isinstance(data, dict):
        if not isinstance(future := {} if future is None else future, dict) or not future.keys() <= data.keys():
            raise ValueError(f"future: expected a dict with keys among {list(data)}, as the data, got {future!r:.80}.")
        return {key: joined(part, future.get(key), count) for key, part in data.items()}
    if isinstance(data, list | tuple) and any(np.ndim(part) for part in data[:1]):
        parts = [None] * len(data) if future is None else future
        if not isinstance(parts, list | tuple) or len(parts) != len(data):
            raise ValueError(
                f"future: expected {len(data)} parts, as in the data, with None for the observations; "
                f"got {future!r:.80}."
            )
        return getattr(data, "_make", type(data))([joined(*pair, count) for pair in zip(data, parts)])
    if isinstance(data, pd.DataFrame | pd.Series):
        tail = data.iloc[:0].reset_index(drop=True).reindex(range(count)) if future is None else type(data)(future)
        return pd.concat([data, tail], ignore_index=True)
    if isinstance(data, list | tuple):
        return type(data)([*data, *([np.nan] * count if future is None else future)])
    if isinstance(data, np.ndarray | torch.Tensor) and data.ndim:
        return _joined_arrays(data, future, count)
    if future is not None or isinstance(data, Sequences | str):
        raise TypeError(
            f"data: to forecast, this program must be run on longer data, and a {type(data).__name__} cannot be "
            "lengthened. Give it arrays, tensors or pandas objects, or a tuple or dict of them."
        )
    return data


def lengths_in(data: Any) -> set[int]:
    """Of all its arrays, along each dimension."""
    if isinstance(data, dict):
        return set().union(*map(lengths_in, data.values()))
    if isinstance(data, list | tuple):
        return {len(data)}.union(*map(lengths_in, data))
    return set(getattr(data, "shape", ()))


def _joined_arrays(data: Any, future: Any, count: int) -> Any:
    tail = np.full((count, *data.shape[1:]), np.nan) if future is None else np.asarray(future)
    if tail.shape[1:] != data.shape[1:] or tail.ndim != data.ndim:
        raise ValueError(f"future: expected rows like the data's, of shape {tuple(data.shape[1:])}, got {tail.shape}.")
    whole = np.concatenate([data.detach().cpu().numpy() if torch.is_tensor(data) else data, tail])
    return torch.tensor(whole, device=data.device) if torch.is_tensor(data) else whole
