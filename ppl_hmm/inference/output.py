"""Results as ArviZ objects."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.names import Respelling
from ppl_hmm.data.steps import Steps
from ppl_hmm.model.priors import describe
from ppl_hmm.version import __version__

Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]  # each with the names of its dimensions
StateAxes = dict[str, dict[str, tuple[int, ...]]]  # by chain and site, the axes that were shown to be its states


# Draws as they came, with their states matched to each other's, or with those states in order too.
type Labelling = Literal["raw", "aligned", "sorted"]


class Ordered(NamedTuple):
    values: dict[str, np.ndarray]
    axes: StateAxes
    by: str  # what the states were sorted by, if they were
    log_labellings: float = 0.0  # the log of the number of labellings that were folded into this one


class Estimate(NamedTuple):
    """What any optimiser returns."""

    values: dict[str, np.ndarray]  # as one draw
    log_likelihood: float
    history: Any
    converged: bool
    collapsed: str  # in words, what fell to zero, if anything
    ordered_by: str = ""
    times_found: int = 0  # how many starts reached it, if there was a search


class Drawn(NamedTuple):
    """What any sampler returns."""

    values: dict[str, np.ndarray]  # (draws, ...), chain after chain
    stats: dict[str, np.ndarray]
    axes: StateAxes
    record: dict[str, Any]
    points: Callable[[], np.ndarray]  # the draws in the density's coordinates, with each state in one place


def layout_of(steps: Steps, labels: np.ndarray) -> Variables:
    found = {"sequence": steps.positions()[0]} if steps.several else {}
    if isinstance(steps.index, pd.DatetimeIndex):
        found["time"] = steps.index.tz_localize(None).to_numpy()
    if len(labels):
        found["label"] = labels
    if steps.weights is not None:
        found["weight"] = np.repeat(steps.weights, steps.lengths)
    return {name: (("step",), values) for name, values in found.items()}


def describe_priors(priors: dict[str, Any], elsewhere: dict[str, Any] | None = None) -> str:
    """As JSON. Arguments that differ `elsewhere`, at other values of the unknowns, are left out."""
    found = {name: describe(prior) for name, prior in priors.items()}
    for name, prior in (elsewhere or {}).items():
        found[name] = {key: value for key, value in describe(prior).items() if found[name].get(key) == value}
    return json.dumps(found)


@cache
def _versions() -> dict[str, str]:
    return {
        f"{name.replace('-', '_')}_version": version(name) for name in ("arviz", "numba", "numpy", "pyro-ppl", "torch")
    }


def _storable(names: list[Any]) -> list[Any]:
    """netCDF takes numbers or text, but no mixture. Symbols are matched by their text too, so nothing is lost."""
    return names if all(type(name) in (int, float) and abs(name) < 2**53 for name in names) else list(map(str, names))


def _dims_of(variables: Variables) -> set[str]:
    return {dim for dims, _ in variables.values() for dim in dims}


def _respelt(variables: Variables, new: Respelling, dims: dict[str, str]) -> Variables:
    """A variable may share its name only with a dimension that it labels."""
    taken, found = _dims_of(variables), {}
    for name, (own, values) in variables.items():
        values = np.array([new.text(value) for value in values.tolist()]) if values.dtype.kind == "U" else values
        found[new.name(name, name in taken and own != (name,))] = tuple(dims.get(dim, dim) for dim in own), values
    return found


def result_of(groups: dict[str, Any]) -> Any:
    """ArviZ's `DataTree`, from datasets by name."""
    import xarray as xr

    return xr.DataTree.from_dict(groups)


def to_arviz(
    posterior: Variables,
    stats: dict[str, np.ndarray],
    observed: Variables,
    coords: dict[str, list[Any]],
    record: dict[str, Any],
) -> Any:
    import xarray as xr

    chains, draws = next(iter(posterior.values()))[1].shape[:2]
    counted = {"chain": np.arange(chains), "draw": np.arange(draws)}
    labels = {dim: _storable(names) for dim, names in coords.items()}
    every_dim = _dims_of(posterior) | _dims_of(observed)
    used = [*posterior, *observed, *labels, *every_dim, *record.values()]
    new = Respelling(text for names in (used, *labels.values()) for text in names if isinstance(text, str))
    dims = {dim: new.name(dim) for dim in [*labels, *sorted(every_dim)]}
    named = {dims[dim]: np.array([new.text(name) for name in names]) for dim, names in labels.items()}
    attrs = {"inference_library": "ppl_hmm", "inference_library_version": __version__, **_versions()}
    attrs |= {key: new.text(value) for key, value in record.items()} | {"created_at": datetime.now(UTC).isoformat()}
    posterior, observed = _respelt(posterior, new, dims), _respelt(observed, new, dims)
    layout = {name: observed[name] for name in ("sequence", "time", "label", "weight") if name in observed}
    groups = {
        "posterior": xr.Dataset(posterior, counted | named | new.coords(), attrs),
        "sample_stats": xr.Dataset({name: (("chain", "draw"), values) for name, values in stats.items()}, counted),
        "observed_data": xr.Dataset(
            {name: variable for name, variable in observed.items() if name not in layout},
            layout | {dim: named[dim] for dim in ("symbol", "feature") if dim in named},
        ),
    }
    return result_of(groups)
