"""Models and fits, to and from plain JSON values. A model is stored as the call that makes it, and checked as one."""

import json
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.inference.fit import Fit
from ppl_hmm.model.categorical import Categorical
from ppl_hmm.model.composite import Independent, Mixture, ZeroInflated
from ppl_hmm.model.emission import Emission
from ppl_hmm.model.formula import Formula
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.normal import DiagonalNormal, MultivariateNormal, Normal
from ppl_hmm.model.parameters import Parameter, Partial, Shared
from ppl_hmm.model.poisson import Poisson
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.workflow.storage.values import (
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

_GAPS = {name: name for name in ("even", "missing", "ignore")}
_FAMILIES = {
    kind.__name__: kind
    for kind in (
        *(Categorical, Normal, Poisson, MultivariateNormal, DiagonalNormal, Emission),
        *(Independent, Mixture, ZeroInflated),
    )
}


def _present(**fields: Any) -> Stored:
    return {name: value for name, value in fields.items() if value is not None}


def _write_parameter(parameter: Parameter) -> Stored:
    formula = parameter.formula
    return _present(
        values=None if parameter.values is None else write_array(parameter.values),
        names=[names and write_names(names) for names in parameter.axes] if any(parameter.axes) else None,
        prior=write_argument(parameter.prior),
        formula=formula and _write_formula(formula),
        shared=True if parameter.shared else None,
    )


def _write_formula(formula: Formula) -> Stored:
    coef, scale = (
        _write_parameter(Parameter("coef", "real", ()).given(given)) for given in (formula.prior, formula.scale_prior)
    )
    return {"text": formula.text, "coef": coef, "scale": scale}


def _read_parameter(stored: Any, classes: Classes) -> Any:
    """As a user would give it."""
    values, prior = expect(stored, dict).get("values"), read_argument(stored.get("prior"), classes)
    if "names" in stored:
        axes = [names and pd.Index(read_names(names), object, tupleize_cols=False) for names in stored["names"]]
        if np.ndim(values) != len(axes):  # pandas would repeat one value over the product of the names
            raise ValueError("a parameter has names, but no values under them")
        values = pd.Series(values, *axes, object) if len(axes) == 1 else pd.DataFrame(values, *axes, object)
    if "formula" in stored:
        coef, scale = (_read_parameter(stored["formula"][key], classes) for key in ("coef", "scale"))
        prior = Formula(stored["formula"]["text"], coef, scale_prior=scale)
    given = prior if values is None else values if prior is None else Partial(values, prior)
    return Shared(given) if stored.get("shared") else given


def _write_part(part: Any) -> Stored:
    if _FAMILIES.get(name := type(part).__name__) is not type(part):
        raise TypeError(f"The family {name} is not one of this package's, and a file holds no code.")
    held, stored = vars(part), {"family": name}
    if isinstance(part, Independent):
        return stored | {"streams": [[key, _write_part(each)] for key, each in part.streams.items()]}
    if isinstance(part, Mixture | ZeroInflated):
        return stored | _present(
            of=_write_part(part.family), components=held.get("components"), parameter=_write_parameter(part.parameter)
        )
    return stored | _present(
        distribution=write_class(part.kind) if isinstance(part, Emission) else None,
        parameters={name: _write_parameter(parameter) for name, parameter in part.parameters.items()},
        settings={name: write_argument(value) for name, value in held.get("settings", {}).items()} or None,
        symbols=write_names(held.get("symbols") or ()) or None,
        unknown=held.get("unknown"),
        columns=write_names(held.get("columns") or ()) or None,
        size=held.get("size"),
        trials=held.get("trials"),
    )


def _read_part(stored: Any, classes: Classes) -> Any:
    kind = choose("family", expect(stored, dict)["family"], _FAMILIES)
    if kind is Independent:
        return Independent({key: _read_part(each, classes) for key, each in stored["streams"]})
    if kind in (Mixture, ZeroInflated):
        sizes = [_size(stored["components"])] if kind is Mixture else []
        return kind(_read_part(stored["of"], classes), *sizes, _read_parameter(stored["parameter"], classes))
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


def write_model(model: HMM) -> Stored:
    held = vars(model)
    return _present(
        states=write_names(model.states),
        pi="stationary" if held.get("is_stationary") else _write_parameter(model._pi),
        A=_write_parameter(model._A),
        emission=_write_part(model.emission),
        durations=held.get("durations") and _write_part(held["durations"]),
        column=model.column,
        timing=model.timing and list(model.timing),
        codings=held.get("codings") or None,
        sites={name: _write_parameter(site) for name, site in held.get("settled", {}).items()} or None,
    )


def read_model(stored: Any, classes: Classes) -> HMM:
    model = HMM(
        read_names(expect(stored, dict)["states"]),
        "stationary" if stored["pi"] == "stationary" else _read_parameter(stored["pi"], classes),
        _read_parameter(stored["A"], classes),
        _read_part(stored["emission"], classes),
        durations=_read_part(stored["durations"], classes) if "durations" in stored else None,
    )
    model = model.with_coords({"observed": [expect(stored["column"], str)]} if "column" in stored else {})
    if "timing" in stored:
        column, gaps = expect(stored["timing"], list)
        model = model.with_coords({"timing": [expect(column, str), choose("gaps", gaps, _GAPS)]})
    if not isinstance(model, StructuredHMM):
        return model
    coded = model.with_coords({"coding": [json.dumps(stored["codings"])]} if "codings" in stored else {})
    sites = {
        name: choose("parameter", name, coded.parameters).given(_read_parameter(site, classes))
        for name, site in stored.get("sites", {}).items()
    }
    return coded._with(settled=sites)._checked()


class _Loaded:
    """What a Fit asks of its model and data, once the data are gone."""

    has_data = False

    def __init__(self, model: HMM, free_parameters: int, observations: float) -> None:
        self.resolved, self._free_parameters, self._observations = model, free_parameters, observations

    def fixed_at(self, params: Params) -> HMM:
        return self.resolved.fixed_at(params)

    def free_parameters(self) -> int:
        return self._free_parameters

    def observations(self) -> float:
        return self._observations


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
    }


def read_fit(stored: Any, model: HMM) -> Fit:
    params, errors = (
        {name: read_array(value) for name, value in expect(stored[key], dict).items()}
        for key in ("params", "standard_errors")
    )
    if any(name not in params or error.shape != params[name].shape for name, error in errors.items()):
        raise ValueError("its standard errors do not match its parameters")
    subject: Any = _Loaded(model, expect(stored["free_parameters"], int), float(stored["observations"]))
    method = choose("method", stored["method"], {"map": "map", "mle": "mle"})
    history, converged = read_array(expect(stored["history"], list)), expect(stored["converged"], bool)
    fit = Fit(Params(params, model.coords()), float(stored["log_likelihood"]), history, converged, method, subject)
    fit.model._refuse_unknowns()
    vars(fit)["standard_errors"] = errors
    return fit
