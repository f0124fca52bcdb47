"""Parameters as tables, and models in a notebook."""

import html
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.model.structure import Structure


def names_along(shape: tuple[int, ...], dims: tuple[str, ...], coords: Mapping[str, list[Any]]) -> list[Sequence[Any]]:
    """Each axis's names, or else its numbers."""
    dims = ("",) * (len(shape) - len(dims)) + dims[max(len(dims) - len(shape), 0) :]
    return [coords[dim] if len(coords.get(dim, ())) == size else range(size) for dim, size in zip(dims, shape)]


def entry_names(
    name: str, shape: tuple[int, ...], dims: tuple[str, ...], coords: Mapping[str, list[Any]]
) -> Iterator[str]:
    """As ArviZ writes them: "A[rain, sun]"."""
    places = itertools.product(*names_along(shape, dims, coords))
    return (f"{name}[{', '.join(map(str, place))}]" if place else name for place in places)


def is_silent(model: Structure, dims: tuple[str, ...]) -> np.ndarray:
    """Which entries of an array of the emission stand for nothing. An exactly timed state emits only its name."""
    if dims[:1] != ("state",) or dims[1:] == ("symbol",):
        return np.zeros((), bool)
    return np.array([state in model.transitions.exact for state in model.states]).reshape(-1, *[1] * len(dims[1:]))


def as_html(*parts: str | pd.DataFrame) -> str:
    """Text and tables. Names are the user's own, so "<b>" is escaped and "$x$" is kept from MathJax."""
    shown = [
        f"<pre>{html.escape(part)}</pre>"
        if isinstance(part, str)
        else part.to_html(max_rows=80, max_cols=20, na_rep="", float_format="{:.4g}".format)
        for part in parts
    ]
    text = "".join(shown).replace("$", "<span>$</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{text}</div>'


def model_as_text(model: Structure) -> str:
    def lines_of(names: Iterable[str], indent: str) -> Iterator[str]:
        for link in (model.links[name] for name in names):
            yield from [f"{indent}{link.argument}"] if link.argument.formula else []
            yield from (
                f"{indent}{model.parameters[site]}{', shared' * bool(link.argument.shared)}" for site in link.sites()
            )

    lines = [f"HMM with states {model.states}", *["pi = stationary"] * model.initial.is_stationary]
    lines += ["pi = conditional"] * model.initial.is_conditional
    lines += lines_of([*model.initial.arguments(), model.transitions.A.name], "")
    lines += [f"exactly timed: {list(model.transitions.exact)}"] * bool(model.transitions.exact)
    for role, family in model.families().items():
        lines += [
            f"{family.title()} {role}",
            *lines_of(model.emitted if role == "emission" else [*model.moved][1:], "  "),
        ]
    named = {dim: names for dim, names in model.dimensions.items() if not dim.endswith(("state", "other_feature"))}
    return "\n  ".join(lines + [f"  {dim}s = {names!r:.200}" for dim, names in named.items()])


def model_as_html(model: Structure) -> str:
    """What it prints, and below that a table with a row for each state, of the values that it fixes."""
    states = pd.Index(list(map(str, model.states)), name="state")
    columns: dict[str, np.ndarray] = {}
    fixed = {name: p for name, p in model.parameters.items() if p.is_fixed and p.dims[:1] == ("state",)}
    for name, parameter in fixed.items():
        values = np.asarray(parameter.values)
        if values.ndim == len(parameter.dims) and len(values) == len(states) and values[0].size <= 20:
            names = entry_names(name, values.shape[1:], parameter.dims[1:], model.dimensions)
            columns |= dict(zip(names, values.reshape(len(states), -1).T))
    return as_html(model_as_text(model), *([pd.DataFrame(columns, states)] if columns else []))
