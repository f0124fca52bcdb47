"""Models and fits, to and from plain JSON values. A model is stored as the call that makes it, and checked as one."""

import json
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ppl_hmm.inference.fit import Fit
from ppl_hmm.inference.uncertainty import Uncertainty, by_site, end_to_end
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.families.any_distribution import AnyDistribution
from ppl_hmm.model.families.bernoulli import Bernoulli
from ppl_hmm.model.families.binomial import Binomial
from ppl_hmm.model.families.categorical import Categorical
from ppl_hmm.model.families.each_column import EachColumn
from ppl_hmm.model.families.emission import Emission
from ppl_hmm.model.families.exponential import Exponential
from ppl_hmm.model.families.gamma import Gamma
from ppl_hmm.model.families.independent import Independent
from ppl_hmm.model.families.mixture import Mixture
from ppl_hmm.model.families.multinomial import Multinomial
from ppl_hmm.model.families.multivariate_normal import DiagonalNormal, MultivariateNormal
from ppl_hmm.model.families.negative_binomial import NegativeBinomial
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.families.observed import Observed
from ppl_hmm.model.families.poisson import Poisson
from ppl_hmm.model.families.wrapped_cauchy import WrappedCauchy
from ppl_hmm.model.families.zero_inflated import ZeroInflated
from ppl_hmm.model.formula import Formula
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.links import FromColumn
from ppl_hmm.model.parameters import Parameter, Params, Partial, Shared
from ppl_hmm.model.transitions.continuous_time import ContinuousTime
from ppl_hmm.model.transitions.markov import Markov
from ppl_hmm.storage.json_values import (
    MOST_SIZE,
    Classes,
    choose,
    expect,
    read_argument,
    read_array,
    read_class,
    read_names,
    write_argument,
    write_array,
    write_class,
    write_names,
)

Stored = dict[str, Any]

_STARTS = ("stationary", "conditional")
_GAPS = {name: name for name in ("even", "missing", "ignore")}
_FAMILIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Bernoulli, Binomial, Categorical, Exponential, Gamma, NegativeBinomial, Poisson, WrappedCauchy),
        *(Normal, MultivariateNormal, DiagonalNormal, Emission, Independent, Mixture, Observed, ZeroInflated),
    )
}


def _present(**fields: Any) -> Stored:
    return {name: value for name, value in fields.items() if value is not None}


def _write_parameter(parameter: Parameter) -> Stored:
    if isinstance(formula := parameter.formula, FromColumn):
        return {"column": formula.column}
    return _present(
        values=None if parameter.values is None else write_array(parameter.values),
        names=[names and write_names(names) for names in parameter.axes] if any(parameter.axes) else None,
        prior=write_argument(parameter.prior),
        formula=formula and _write_formula(formula),
        shared=True if parameter.shared else None,
    )


def _write_formula(formula: Formula) -> Stored:
    priors = {"coef": formula.prior, "scale": formula.scale_prior}
    priors |= {} if formula.shared_prior is None else {"shared_coef": formula.shared_prior}
    return {"text": formula.text} | {k: _write_parameter(Parameter(k, "real", ()).given(p)) for k, p in priors.items()}


def _read_parameter(stored: Any, classes: Classes) -> Any:
    """As a user would give it."""
    if "column" in expect(stored, dict):
        return expect(stored["column"], str)
    values, prior = stored.get("values"), read_argument(stored.get("prior"), classes)
    if "names" in stored:
        axes = [names and pd.Index(read_names(names), object, tupleize_cols=False) for names in stored["names"]]
        if np.ndim(values) != len(axes):  # pandas would repeat one value over the product of the names
            raise ValueError("a parameter has names, but no values under them")
        values = pd.Series(values, *axes, object) if len(axes) == 1 else pd.DataFrame(values, *axes, object)
    if "formula" in stored:
        coef, scale = (_read_parameter(stored["formula"][key], classes) for key in ("coef", "scale"))
        shared = _read_parameter(stored["formula"].get("shared_coef", {}), classes)
        prior = Formula(stored["formula"]["text"], coef, scale_prior=scale, shared_prior=shared)
    given = prior if values is None else values if prior is None else Partial(values, prior)
    return Shared(given) if stored.get("shared") else given


def _write_part(part: Any) -> Stored:
    if isinstance(part, EachColumn):
        return _present(
            family="Independent", of=_write_part(part.family), columns=write_names(part.columns or ()) or None
        )
    is_made = type(part) in (AnyDistribution, Multinomial)
    name = "Emission" if is_made else type(part).__name__
    name = name if is_made or _FAMILIES.get(name) is type(part) else f"own.{name}"
    held, stored = vars(part), {"family": name}
    if isinstance(part, Independent):
        return stored | {"streams": [[key, _write_part(each)] for key, each in part.streams.items()]}
    if isinstance(part, Observed):
        return stored | {"censored": [write_names([code, *states]) for code, states in part.censored.items()]}
    if isinstance(part, Mixture | ZeroInflated):
        return stored | _present(
            of=_write_part(part.family), components=held.get("components"), parameter=_write_parameter(part.parameter)
        )
    return stored | _present(
        distribution=write_class(part.kind) if is_made else None,
        parameters={name: _write_parameter(parameter) for name, parameter in part.parameters.items()},
        settings={name: write_argument(value) for name, value in held.get("settings", {}).items()} or None,
        symbols=write_names(held.get("symbols") or ()) or None,
        unknown=held.get("unknown"),
        columns=write_names(held.get("columns") or ()) or None,
        size=held.get("size"),
        trials=held.get("trials"),
    )


def _read_part(stored: Any, classes: Classes) -> Any:
    name = expect(expect(stored, dict)["family"], str)
    kind = read_class(name, classes) if name.startswith("own.") else choose("family", name, _FAMILIES)
    if kind is Independent and "of" in stored:
        coords = {"feature": read_names(stored["columns"])} if "columns" in stored else {}
        return EachColumn(_read_part(stored["of"], classes)).with_coords(coords)
    if kind is Independent:
        return Independent({key: _read_part(each, classes) for key, each in stored["streams"]})
    if kind is Observed:
        return Observed({code: states for code, *states in map(read_names, expect(stored["censored"], list))})
    if kind in (Mixture, ZeroInflated):
        sizes = [_size(stored["components"])] if kind is Mixture else []
        parts: list[Any] = [_read_part(stored["of"], classes), *sizes, _read_parameter(stored["parameter"], classes)]
        return kind(*parts)
    given = {name: _read_parameter(each, classes) for name, each in expect(stored["parameters"], dict).items()}
    if kind is Categorical:
        symbols = read_names(stored["symbols"]) if "symbols" in stored else None
        return Categorical(**given, symbols=symbols, unknown=stored["unknown"])
    if kind is Emission:
        settings = {name: read_argument(value, classes) for name, value in stored.get("settings", {}).items()}
        if not all(
            0 <= expect(total, int) < 2**53 for total in (settings.get("total_count", 1), stored.get("trials", 1))
        ):
            raise ValueError("its total_count is negative or too large")
        part = Emission(read_class(stored["distribution"], classes), **given, **settings)
        part = part.with_coords({"trials": [stored["trials"]]}) if "trials" in stored else part
        return part.with_coords({"feature": list(range(_size(stored["size"])))}) if "size" in stored else part
    if "variance" in given and given["variance"] is None:  # to a constructor, that would mean a scale
        given["variance"] = Partial(None)
    part = kind(**given)
    return part.with_coords(
        {"feature": read_names(stored["columns"])} if part.event_dim and "columns" in stored else {}
    )


def _size(stored: Any) -> int:
    if not 0 < expect(stored, int) <= MOST_SIZE:
        raise ValueError(f"expected a size from 1 to {MOST_SIZE}, got {stored}")
    return stored


def _write_transitions(transitions: Markov) -> Stored:
    stored = _write_parameter(transitions.A)
    return {"rates": stored, "exact": write_names(transitions.exact)} if transitions.is_continuous else stored


def _read_transitions(stored: Any, classes: Classes) -> Any:
    if "rates" in expect(stored, dict):
        return ContinuousTime(_read_parameter(stored["rates"], classes), exact=read_names(stored["exact"]))
    return _read_parameter(stored, classes)


def write_model(model: HMM) -> Stored:
    declared = {site for link in model.links.values() for site in link.sites()}  # a fixed A drops its prior's
    return _present(
        states=write_names(model.states),
        pi=_write_parameter(pi) if (pi := model.initial.pi) else _STARTS[model.initial.is_conditional],
        A=_write_transitions(model.transitions),
        emission=_write_part(model.emission),
        durations=model.durations and _write_part(model.durations),
        order_by=model.order_by,
        column=model.column,
        timing=model.timing and list(model.timing),
        codings=model.codings or None,
        resolutions=list(model.resolutions) or None,
        sites={name: _write_parameter(site) for name, site in model.coefficients.items() if name in declared} or None,
    )


def read_model(stored: Any, classes: Classes) -> HMM:
    model = HMM(
        read_names(expect(stored, dict)["states"]),
        stored["pi"] if stored["pi"] in _STARTS else _read_parameter(stored["pi"], classes),
        _read_transitions(stored["A"], classes),
        _read_part(stored["emission"], classes),
        durations=_read_part(stored["durations"], classes) if "durations" in stored else None,
        order_by=stored.get("order_by"),
    )
    model = model.with_coords({"observed": [expect(stored["column"], str)]} if "column" in stored else {})
    if "timing" in stored:
        column, gaps = expect(stored["timing"], list)
        model = model.with_coords({"timing": [expect(column, str), choose("gaps", gaps, _GAPS)]})
    coded = model.with_coords({"coding": [json.dumps(stored["codings"])]} if "codings" in stored else {})
    sites = {
        name: choose("parameter", name, coded.parameters).given(_read_parameter(site, classes))
        for name, site in stored.get("sites", {}).items()
    }
    resolutions = tuple(expect(each, float) for each in expect(stored.get("resolutions", []), list))
    if len(resolutions) not in (0, len(coded.emission.column_kinds())) or not all(
        0 <= each < np.inf for each in resolutions
    ):
        raise ValueError("its resolutions are not a width for each observed column")
    return coded.holding(sites)._with(resolutions=resolutions)._checked()


class _Loaded:
    """What a Fit asks of its model and data, once the data are gone."""

    has_data = False

    def __init__(self, model: HMM, free_parameters: int) -> None:
        self.resolved, self._free_parameters = model, free_parameters

    def fixed_at(self, params: Params) -> HMM:
        return self.resolved.fixed_at(params)

    def free_parameters(self) -> int:
        return self._free_parameters


def write_fit(fit: Fit) -> Stored:
    return {
        "method": fit.method,
        "params": {name: write_array(value) for name, value in fit.params.items()},
        "standard_errors": {name: write_array(value) for name, value in fit.quick_errors().items()},
        "log_likelihood": write_array(fit.log_likelihood),
        "history": write_array(fit.history),
        "converged": bool(fit.converged),
        "free_parameters": int(fit.free_parameters),
        "observations": float(fit.observations),
    } | _present(
        ordered_by=fit.ordered_by or None,
        times_found=int(fit.times_found) or None,
        covariance=_write_uncertainty(fit._uncertainty, fit.params) if fit.quick_errors() else None,
    )


def _write_uncertainty(uncertainty: Uncertainty | None, params: Params) -> Stored | None:
    """A sparse root of the covariance of the entries of `params`, end to end; and which of those are open."""
    if uncertainty is None:
        return None
    root, is_open = uncertainty.root.tocoo(), end_to_end(uncertainty.is_open, params)
    parts = {"rows": root.row, "columns": root.col, "values": root.data, "open": np.flatnonzero(is_open)}
    return {key: write_array(part) for key, part in parts.items()}


def _read_uncertainty(stored: Any, params: Params, errors: Values) -> Uncertainty:
    count, values = sum(map(np.size, params.values())), read_array(expect(expect(stored, dict)["values"], list))
    rows, columns, unsettled = (
        np.array([expect(place, int) for place in expect(stored[key], list)], np.int64)
        for key in ("rows", "columns", "open")
    )
    if not (
        np.isfinite(values).all() and all(((own >= 0) & (own < count)).all() for own in (rows, columns, unsettled))
    ):
        raise ValueError("its covariance does not match its parameters")
    root = scipy.sparse.csr_array((values, (rows, columns)), (count, columns.max(initial=0) + 1))
    return Uncertainty(root, errors, by_site(np.isin(np.arange(count), unsettled), params))


def read_fit(stored: Any, model: HMM) -> Fit:
    params, errors = (
        {name: read_array(value) for name, value in expect(stored[key], dict).items()}
        for key in ("params", "standard_errors")
    )
    if any(name not in params or error.shape != params[name].shape for name, error in errors.items()):
        raise ValueError("its standard errors do not match its parameters")
    problem: Any = _Loaded(model, expect(stored["free_parameters"], int))
    method = choose("method", stored["method"], {"map": "map", "mle": "mle"})
    history, converged = read_array(expect(stored["history"], list)), expect(stored["converged"], bool)
    fit = Fit(
        Params(params, model.coords()),
        float(stored["log_likelihood"]),
        history,
        converged,
        method,
        float(stored["observations"]),
        problem,
        expect(stored.get("ordered_by", ""), str),
        expect(stored.get("times_found", 0), int),
    )
    fit.model.refuse_unknowns()
    vars(fit)["standard_errors"] = errors
    if "covariance" in stored:
        vars(fit)["_uncertainty"] = _read_uncertainty(stored["covariance"], fit.params, errors)
    return fit
