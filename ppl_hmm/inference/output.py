"""Results as ArviZ objects, under ArviZ 0.x and 1.x alike."""

import json
import warnings
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps
from ppl_hmm.inference.problem import Problem
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.priors import describe

Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]  # each with the names of its dimensions


def variables(model: HMM, thetas: np.ndarray) -> Variables:
    """The unknowns' draws. Fixed parameters are left out, as ArviZ cannot diagnose a constant."""
    found = {}
    for name, draws in model.unpack(thetas).items():
        parameter = model.parameters.get(name) or model.parameters["variance"]
        if not parameter.is_fixed:
            found[name] = (("chain", "draw", *parameter.dims), np.ascontiguousarray(draws))
    return found


def observed_data(problem: Problem) -> Variables:
    """The observations as numbers. Symbols that are not numbers are given by their place in `symbol`."""
    emission = problem.model.emission
    numbers, symbols = emission.numbers(problem.evidence.observations), getattr(emission, "symbols", None)
    if symbols is not None and symbols.array.dtype.kind in "if":
        numbers = np.append(symbols.array, np.nan)[np.nan_to_num(numbers, nan=-1).astype(np.int64)]
    if "loc" not in emission.parameters and (numbers == np.round(numbers)).all():
        numbers = numbers.astype(np.int64)
    return {
        "z_obs": (("step", "feature")[: numbers.ndim], numbers.copy()),
        **_layout(problem.steps, problem.evidence.labels),
    }


def _layout(steps: Steps, labels: np.ndarray) -> Variables:
    found = {"sequence": steps.positions()[0]} if steps.several else {}
    if isinstance(steps.index, pd.DatetimeIndex):
        found["time"] = steps.index.tz_localize(None).to_numpy()
    if len(labels):
        found["label"] = labels
    if steps.weights is not None:
        found["weight"] = np.repeat(steps.weights, steps.lengths)
    return {name: (("step",), values) for name, values in found.items()}


def describe_priors(model: HMM) -> str:
    return json.dumps({name: describe(p.prior) for name, p in model.parameters.items() if p.prior is not None})


@cache
def _versions() -> dict[str, str]:
    return {
        f"{name.replace('-', '_')}_version": version(name) for name in ("arviz", "numba", "numpy", "pyro-ppl", "torch")
    }


def _storable(names: list[Any]) -> np.ndarray:
    """netCDF takes numbers or text, but no mixture. Symbols are matched by their text too, so nothing is lost."""
    return np.array(
        names if all(type(name) in (int, float) and abs(name) < 2**53 for name in names) else list(map(str, names))
    )


def to_arviz(
    posterior: Variables,
    stats: dict[str, np.ndarray],
    observed: Variables,
    coords: dict[str, list[Any]],
    record: dict[str, Any],
) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 0.23 announces 1.0 on import
        import arviz as az
    import xarray as xr

    from ppl_hmm import __version__

    chains, draws = next(iter(posterior.values()))[1].shape[:2]
    counted = {"chain": np.arange(chains), "draw": np.arange(draws)}
    named = {dim: _storable(names) for dim, names in coords.items()}
    attrs = {"inference_library": "ppl_hmm", "inference_library_version": __version__, **_versions(), **record}
    attrs["created_at"] = datetime.now(UTC).isoformat()
    layout = {name: observed[name] for name in ("sequence", "time", "label", "weight") if name in observed}
    groups = {
        "posterior": xr.Dataset(posterior, counted | named, attrs),
        "sample_stats": xr.Dataset({name: (("chain", "draw"), values) for name, values in stats.items()}, counted),
        "observed_data": xr.Dataset(
            {name: variable for name, variable in observed.items() if name not in layout},
            layout | {dim: named[dim] for dim in ("symbol", "feature") if dim in named},
        ),
    }
    return az.InferenceData(**groups) if az.__version__.startswith("0.") else xr.DataTree.from_dict(groups)
