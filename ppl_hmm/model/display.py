"""Parameters as tables, and models in a notebook."""

import html
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd


def entry_names(
    name: str, shape: tuple[int, ...], dims: tuple[str, ...], coords: Mapping[str, list[Any]]
) -> Iterator[str]:
    """As ArviZ writes them: "A[rain, sun]"."""
    dims = ("",) * (len(shape) - len(dims)) + dims[max(len(dims) - len(shape), 0) :]
    along = [coords[dim] if len(coords.get(dim, ())) == size else range(size) for dim, size in zip(dims, shape)]
    return (f"{name}[{', '.join(map(str, place))}]" if place else name for place in itertools.product(*along))


def as_html(*parts: str | pd.DataFrame) -> str:
    """Text and tables. Names are the user's own, so "<b>" is escaped and "$x$" is kept from MathJax."""
    shown = [
        f"<pre>{html.escape(part)}</pre>"
        if isinstance(part, str)
        else part.to_html(max_rows=60, max_cols=20, na_rep="", float_format="{:.4g}".format)
        for part in parts
    ]
    text = "".join(shown).replace("$", "<span>$</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{text}</div>'


def model_as_html(model: Any) -> str:
    """What it prints, and below that a table with a row for each state, of the values that it fixes."""
    states = pd.Index(list(map(str, model.states)), name="state")
    columns: dict[str, np.ndarray] = {}
    fixed = {name: p for name, p in model.parameters.items() if p.is_fixed and p.dims[:1] == ("state",)}
    for name, parameter in fixed.items():
        values = np.asarray(parameter.values)
        if values.ndim == len(parameter.dims) and len(values) == len(states) and values[0].size <= 20:
            try:
                coords = model.coords()
            except ValueError:  # its symbols are still to come from the data
                coords = {"to_state": list(model.states)}
            names = entry_names(name, values.shape[1:], parameter.dims[1:], coords)
            columns |= dict(zip(names, values.reshape(len(states), -1).T))
    return as_html(repr(model), *([pd.DataFrame(columns, states)] if columns else []))
