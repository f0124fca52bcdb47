"""The model at chosen values of its covariates, with intervals."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.bound_hmm import fixed_at_first, values_of
from ppl_hmm.engine.given_rows import arguments_at, coded_for, warn_if_far, warn_if_misspelt
from ppl_hmm.engine.limits import Seed, check_size, generator
from ppl_hmm.engine.params import Draws, count_of, read_params
from ppl_hmm.inference.diagnostics import ConvergenceWarning
from ppl_hmm.inference.fit import Fit
from ppl_hmm.inference.unconstrained import check_prob
from ppl_hmm.model.arrays import Coords, Values
from ppl_hmm.model.display import is_silent
from ppl_hmm.model.families.family import in_torch
from ppl_hmm.model.families.wrapper import Wrapper
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.transitions.markov import Reported
from ppl_hmm.verbs.intervals import interval_of

FIT_DRAWS = 4000
_ENDS = ("estimate", "lower", "upper")


@dataclass(frozen=True, eq=False, repr=False)
class ParametersAt:
    """Each is an xarray Dataset over `row`, which has the columns of `at` as coordinates."""

    estimate: Any
    lower: Any
    upper: Any
    draws: Any  # over `draw` too

    def to_frame(self, name: str | None = None) -> pd.DataFrame:
        """A line for each entry of each quantity at each row, or for those of one quantity."""
        names = list(self.estimate.data_vars)
        if name is not None and name not in names:
            raise ValueError(f"name: expected one of {names}, got {name!r}.")
        tables = []
        for each in names if name is None else [name]:
            ends = {end: getattr(self, end)[each] for end in _ENDS}
            table = ends["estimate"].to_dataframe("estimate").assign(quantity=each)
            table = table.assign(**{end: ends[end].to_numpy().ravel() for end in _ENDS[1:]}).reset_index()
            tables.append(table.astype(dict.fromkeys(ends["estimate"].dims[1:], object)))
        table = pd.concat(tables, ignore_index=True)
        first = [key for key, coord in self.estimate.coords.items() if coord.dims == ("row",) and key != "row"]
        first = ["row", *first, "quantity"]
        return table[[*first, *table.columns.drop([*first, *_ENDS]), *_ENDS]]

    def __repr__(self) -> str:
        table = self.to_frame()
        table = table.mask(table.isna() & (table.dtypes == "object"), "")
        return table.to_string(index=False, max_rows=60, float_format="{:.4g}".format, na_rep="")


def parameters_at(
    model: HMM, at: Any, params: Any = None, *, prob: float = 0.9, gap: float | None = None, seed: Seed = None
) -> ParametersAt:
    """The model at each row of the DataFrame `at`, with central `prob` intervals.

    It gives `pi`, `A`, `stationary`, `mean_stay`, the emission's arguments and its `mean`, as if the covariates stayed
    at that row's values. In continuous time it gives `Q`, and over a `gap` also `A` and `time_in_state`.

    `at` needs every column that a formula reads, and may be None if none does. A group that it does not name is the
    typical one, whose effects are zero. One that the data did not hold is a new member of the population.

    A Fit's intervals come from its covariance. A posterior's estimate is its mean, or for `mean_stay` its median.

    >>> import ppl_hmm as ph
    >>> model = ph.HMM(2, "stationary", ph.Formula("heat", [[-2, 1], [-2, 0]]), ph.Poisson([1, 5]))
    >>> ph.parameters_at(model, {"heat": [0, 2]}).estimate["stationary"].round(2).values.tolist()
    [[0.5, 0.5], [0.19, 0.81]]
    """
    check_is_hmm(model)
    model = coded_for(fixed_at_first(model, read_params(params)), at := _as_frame(at))
    found = parameters_with(None, model, at, params, prob, gap, generator(seed))
    warn_if_misspelt(model, at)
    warn_if_far(model, at)
    return found


def check_is_hmm(model: Any) -> None:
    if not isinstance(model, HMM):
        remedy = "In a program, record what you need with pyro.deterministic."
        remedy = "Pass the model first, and the fit as params." if isinstance(model, Fit) else remedy
        raise TypeError(f"model: expected an HMM, got {type(model).__name__}. {remedy}")


def _as_frame(at: Any) -> pd.DataFrame:
    if isinstance(at, pd.Series) and at.index.inferred_type == "string" and not isinstance(at.name, str):
        at = at.to_dict()  # a row of a table
    if isinstance(at, dict) and not any(map(np.ndim, at.values())):
        at = pd.DataFrame(at, [0])
    if not (at is None or isinstance(at, pd.DataFrame | pd.Series | dict)):
        raise TypeError(f"at: expected a DataFrame of covariates by name, got {type(at).__name__}.")
    if not len(frame := pd.DataFrame(index=[0]) if at is None else pd.DataFrame(at)) and len(frame.columns):
        raise ValueError("at: expected at least one row, but it is empty.")
    return frame if len(frame) else pd.DataFrame(index=[0])


def parameters_with(
    data: Data, model: HMM, at: pd.DataFrame, params: Any, prob: float, gap: float | None, rng: np.random.Generator
) -> ParametersAt:
    """For a model that is coded, and fixed at these `params`. A Fit that lacks its covariance tries the `data`."""
    check_prob(prob)
    given = read_params(params)
    drawn = _drawn(params, data, rng) if isinstance(params, Fit) else given if isinstance(given, Draws) else None
    count = count_of(drawn or given)
    widths = [math.prod(model.shape_of(model.links[name].argument)) for name in model.varying]
    check_size("The draws at these rows", (4 if gap is None else 12, count, len(at), sum(widths)))

    def quantities(values: Any) -> Reported:
        return _quantities(model, arguments_at(model, at, values_of(model, values), rng), gap)

    found = quantities(drawn or given)
    if drawn is None or drawn is given:  # a stay's mean over a posterior may be infinite
        middles = {name: (np.median if name == "mean_stay" else np.mean)(v, 0) for name, (_, v) in found.items()}
    else:
        middles = {name: value[0] for name, (_, value) in quantities(given).items()}
    ends = {name: interval_of(value, prob) for name, (_, value) in found.items()}
    is_unknown = isinstance(params, Fit) and drawn is None and params.free_parameters > 0
    lower, upper = ({name: own[end] + (np.nan if is_unknown else 0) for name, own in ends.items()} for end in (0, 1))
    dims, coords = {name: own for name, (own, _) in found.items()}, _coords(model, at, found)
    draws = _dataset({name: value for name, (_, value) in found.items()}, dims, coords, draw=count, row=len(at))
    estimate, lower, upper = (_dataset(each, dims, coords, row=len(at)) for each in (middles, lower, upper))
    return ParametersAt(estimate, lower, upper, draws)


def _drawn(fit: Fit, data: Data, rng: np.random.Generator) -> Draws | None:
    if (drawn := fit.draws(data, FIT_DRAWS, rng)) is None and fit.free_parameters:
        warnings.warn(f"params: the intervals are NaN. {fit.why_no_errors()}", ConvergenceWarning, stacklevel=4)
    elif unsettled := fit.unsettled():
        message = f"params: {unsettled} The intervals leave that out, so they are too narrow wherever it acts."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return drawn


def _quantities(model: HMM, arguments: Values, gap: float | None) -> Reported:
    found: Reported = {}
    if not model.initial.is_conditional:
        found["pi"] = ("state",), model.initial.probabilities(arguments, model.transitions)
    found |= model.transitions.reported({name: arguments[name] for name in model.moved}, gap)
    others = {name: (link.argument.dims, arguments[name]) for name, link in model.links.items() if name not in found}
    emitted = {name: own for name, own in others.items() if name in model.emitted}
    if (mean := _mean(model, {name: value for name, (_, value) in emitted.items()})) is not None:
        # Inside a mixture or beside extra zeros, an argument of that name is not the whole family's.
        is_other = "mean" in emitted and isinstance(model.emission, Wrapper)
        emitted["overall_mean" if is_other else "mean"] = ("state", "feature")[: mean.ndim - 2], mean
    for name, (dims, value) in emitted.items() if model.transitions.exact else ():
        emitted[name] = dims, np.where(is_silent(model, dims), np.nan, value)
    return found | others | emitted


def _mean(model: HMM, arguments: Values) -> np.ndarray | None:
    """Of each observed column. That of symbols that are no numbers is NaN, and if all are it is None."""
    emission, kinds = model.emission, model.emission.column_kinds()

    def mean_of(distribution: Any, place: Tensor) -> Tensor:
        if distribution is None:
            return torch.zeros(())
        if not isinstance(distribution, torch.distributions.Categorical):
            return distribution.mean
        symbols = kinds[int(place)].symbols
        numbers = np.arange(distribution.probs.shape[-1]) if symbols is None else symbols.array
        return (
            distribution.probs
            @ torch.tensor(numbers if numbers.dtype.kind in "biuf" else [np.nan] * len(numbers)).double()
        )

    def means(values: dict[str, Tensor]) -> Tensor:
        lead = torch.broadcast_shapes(*(value.shape[:2] for value in values.values()))
        places = torch.arange(len(kinds)).reshape(1, 1, 1, *[-1] * emission.event_dim)
        return emission.measured({k: v.expand(*lead, *v.shape[2:]) for k, v in values.items()}, places, mean_of)

    try:
        found = in_torch(means, arguments) if arguments else np.array(np.nan)
    except NotImplementedError:
        return None
    return None if np.isnan(found).all() else found


def _coords(model: HMM, at: pd.DataFrame, found: Reported) -> dict[str, Any]:
    """A column of `at` whose name is taken, as "state" may be, gets an underscore."""
    known: Coords = {"feature": [kind.name for kind in model.emission.column_kinds()]} | model.dimensions
    coords: dict[str, Any] = {dim: _labels(known[dim]) for dims, _ in found.values() for dim in dims}
    coords["row"] = np.arange(len(at)) if isinstance(at.index, pd.MultiIndex) else at.index.to_numpy()
    levels = {name: at.index.get_level_values(name) for name in at.index.names if name is not None}
    for name, column in (levels | dict(at.items())).items():
        while (name := str(name)) in (*coords, *found, *_ENDS, "draw", "quantity"):
            name += "_"
        coords[name] = ("row", np.asarray(column))
    return coords


def _labels(names: list[Any]) -> pd.Index:
    return pd.Index(names, tupleize_cols=False)


def _dataset(values: Values, dims: dict[str, tuple[str, ...]], coords: dict[str, Any], **lead: int) -> Any:
    """What is alike in every row or draw is repeated as a view, which takes no memory."""
    import xarray as xr

    whole = {name: np.broadcast_to(own, (*lead.values(), *own.shape[len(lead) :])) for name, own in values.items()}
    return xr.Dataset({name: ((*lead, *dims[name]), own) for name, own in whole.items()}, coords)
