"""Reading and adding the groups of an ArviZ result."""

from typing import Any

import numpy as np

from ppl_hmm.data.names import as_name
from ppl_hmm.engine.params import Draws, read_params


def draws_in(posterior: Any) -> Draws:
    if not isinstance(draws := read_params(posterior), Draws):
        raise TypeError(
            f"posterior: expected a result of ph.sample_posterior, got {type(posterior).__name__}. "
            "With one set of parameters, use ph.log_likelihood or ph.simulate."
        )
    return draws


def groups_of(result: Any) -> dict[str, Any]:
    """Its datasets by name. A bare dataset is a posterior."""
    if hasattr(result, "children"):
        return {name: node.to_dataset() for name, node in result.children.items()} or {"posterior": result.to_dataset()}
    return {"posterior": result}


def with_data(groups: dict[str, Any], observed: Any) -> dict[str, Any]:
    """With this `observed_data`, and without the groups that were worked out from other data."""
    is_same = "observed_data" not in groups or groups["observed_data"].equals(observed)
    stale = () if is_same else ("log_likelihood", "posterior_predictive", "predictions", "prior_predictive")
    return {name: group for name, group in groups.items() if name not in stale} | {"observed_data": observed}


def by_draw(like: Any, name: str, values: np.ndarray, dims: tuple[str, ...], coords: dict[str, Any]) -> Any:
    """A dataset of `values` (draws, ...), with the chains and draws of the dataset `like`."""
    import xarray as xr

    counted = {dim: like[dim].to_numpy() for dim in ("chain", "draw")}
    values = values.reshape(*map(len, counted.values()), *values.shape[1:])
    return xr.Dataset({as_name(name): (("chain", "draw", *dims), values)}, counted | coords)


def thinned(params: Any, most: int) -> Any:
    """Parameters as the verbs read them, with at most so many evenly spaced draws of a posterior."""
    values = read_params(params)
    if not isinstance(values, Draws) or values.count <= most:
        return values
    return values.take(np.arange(most) * values.count // most)
