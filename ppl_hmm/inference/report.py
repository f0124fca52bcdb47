"""A Fit as one long table, and as a person would lay it out."""

import math
import textwrap
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.inference.chain_blocks import LEAST_TRANSITION, has_hdp
from ppl_hmm.inference.random_effects import effect_sites
from ppl_hmm.inference.unconstrained import UNBOUNDED, Bounds, interval
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.display import as_html, entry_names, is_silent, names_along
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.links import Link
from ppl_hmm.model.parameters import Parameter

_MOST_ROWS, _MOST_COLUMNS, _WIDTH = 40, 12, 120
_FIXED, _BOUNDARY, _OPEN, _UNUSED = "fixed", "at a boundary", "not identified", "unused"
_NUMBERS = ["estimate", "se", "lower", "upper"]
_SCALES = {"simplex": "logits", "unit": "logits", "positive": "logs", "nonnegative": "logs", "rates": "logs"}
_RATIOS = {"estimate": "hazard_ratio", "lower": "hazard_ratio_lower", "upper": "hazard_ratio_upper"}

type Section = tuple[str, pd.DataFrame]


class Report(NamedTuple):
    fit: Any
    errors: Values
    is_open: Values  # which entries run away, or are left open by the data
    shrunk: Values  # the variance of each standard effect given the rest, where its prior has one
    bounds: dict[str, Bounds]
    prob: float

    @property
    def _model(self) -> HMM | None:
        return model if isinstance(model := self.fit.resolved, HMM) else None

    def _site(self, name: str) -> Parameter | None:
        return self._model.parameters.get(name) if self._model else None

    def _dims(self, name: str) -> tuple[str, ...]:
        return site.dims if (site := self._site(name)) else ("state",) * bool(self._model)

    def _names(self) -> list[str]:
        """Without a variance's scale, which repeats it."""
        repeated = [site.alias.name for site in self._model.parameters.values() if site.alias] if self._model else []
        return [name for name, value in self.fit.params.items() if np.size(value) and name not in repeated]

    def _columns(self, name: str) -> dict[str, np.ndarray]:
        value, site = np.asarray(self.fit.params[name]) + 0, self._site(name)  # adding turns -0 into 0
        error = self.errors.get(name, np.full(value.shape, np.nan))
        is_free = site.free(value.shape) if site else np.ones((), bool)
        if site and site.support == "rates":  # the diagonal follows from its row
            is_free = is_free | (np.eye(len(value), dtype=bool) & is_free.any(1, keepdims=True))
        unsure = np.where(self.is_open.get(name, False), _OPEN, _BOUNDARY if self.errors and site else "")
        note = np.where(is_free, np.where(np.isnan(error), unsure, ""), _FIXED)
        if site and self._model and any(name in self._model.links[own].sites() for own in self._model.emitted):
            note = np.where(is_silent(self._model, site.dims), _UNUSED, note)
        if has_hdp(self._model):
            is_unused = self.fit.params["A_beta"] <= LEAST_TRANSITION
            for axis in np.flatnonzero(np.isin(self._dims(name), ("state", "to_state"))):
                note = np.where(is_unused.reshape(-1, *[1] * (value.ndim - axis - 1)), _UNUSED, note)
        ends = interval(value, error, self.bounds.get(name, UNBOUNDED), self.prob)
        columns = dict(zip(_NUMBERS, np.broadcast_arrays(value, error, *ends)))
        return columns | self._hazard_ratios(name, columns) | {"note": np.broadcast_to(note, value.shape)}

    @np.errstate(over="ignore")
    def _hazard_ratios(self, name: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Of a formula on rates: what one unit of each term multiplies its rate by."""
        link = self._model and self._model.links[self._model.transitions.A.name]
        if not (link and link.argument.support == "rates" and name in link.sites() and name.endswith("_coef")):
            return {}
        is_term = np.array(self.fit.params.coords[self._dims(name)[-1]]) != "Intercept"
        return {title: np.where(is_term, np.exp(columns[key]), np.nan) for key, title in _RATIOS.items()}

    def _entry_names(self, name: str) -> Iterator[str]:
        return entry_names(name, np.shape(self.fit.params[name]), self._dims(name), self.fit.params.coords)

    def _rows(self, name: str, most: int | None = None) -> pd.DataFrame:
        columns = {key: column.ravel()[:most] for key, column in self._columns(name).items()}
        return pd.DataFrame(columns, list(islice(self._entry_names(name), most)))

    def table(self) -> pd.DataFrame:
        """A row for each entry of each parameter."""
        parts = [self._rows(name) for name in self._names()]
        table = pd.concat(parts) if parts else pd.DataFrame(columns=[*_NUMBERS, "note"])
        return table[[*table.columns.drop("note"), "note"]]

    def entries(self) -> np.ndarray:
        """The place of each of those rows, among the entries of `params` end to end."""
        params = self.fit.params
        return np.flatnonzero(np.repeat(np.isin(list(params), self._names()), list(map(np.size, params.values()))))

    # As a person would lay it out.

    def _index(self, name: str, axes: slice, most: int) -> pd.Index:
        shape, dims = np.shape(self.fit.params[name]), self._dims(name)
        along = [list(map(str, names)) for names in names_along(shape, dims, self.fit.params.coords)[axes]]
        return pd.MultiIndex.from_tuples(list(islice(product(*along), most))) if along else pd.Index([""])

    @np.errstate(invalid="ignore")
    def _cells(self, name: str, places: Any, *, marks_fixed: bool = True) -> np.ndarray:
        """Some entries of a parameter laid out as (rows, its last dimension), as text."""
        columns = {key: each.reshape(-1, each.shape[-1])[places] for key, each in self._columns(name).items()}
        is_probability = (site := self._site(name)) is not None and site.support in ("simplex", "unit")

        def cell(value: float, error: float, note: str) -> str:
            if note == _UNUSED:
                return ""
            value = round(value, 8) if is_probability and not error > 0 and note != _FIXED else value
            is_plain = note == _FIXED and (not marks_fixed or (is_probability and value in (0, 1)))
            remark = f"{error:.2g}" if error > 0 else "" if is_plain else note.removeprefix("at a ")
            return f"{value:.4g} ({remark})" if remark else f"{value:.4g}"

        return np.frompyfunc(cell, 3, 1)(columns["estimate"], columns["se"], columns["note"])

    def _matrix(self, name: str) -> Section:
        shape, dims, is_fixed = (
            np.shape(self.fit.params[name]),
            self._dims(name),
            getattr(self._site(name), "is_fixed", 0),
        )
        is_turned = math.prod(shape[:-1]) <= _MOST_COLUMNS // 2 < shape[-1]  # a long row reads better as a column
        rows, columns = (_MOST_COLUMNS, _MOST_ROWS) if is_turned else (_MOST_ROWS, _MOST_COLUMNS)
        cells = self._cells(name, np.s_[:rows, :columns], marks_fixed=not is_fixed)
        table = pd.DataFrame(cells, self._index(name, np.s_[:-1], rows), self._index(name, np.s_[-1:], columns))
        over = [" and ".join(dims[:-1]), *dims[-1:]][:: -1 if is_turned else 1]
        said = ["from row to column" if dims == ("state", "to_state") else " by ".join(over)] * bool(dims)
        is_cut = cells.size < math.prod(shape) and cells[-1, -1] != ""
        said += [_FIXED] * is_fixed + [f"the first of {' x '.join(map(str, shape))}"] * is_cut
        return ", ".join([name, *said]), _filled(table.T if is_turned else table)

    def _listed(self, table: pd.DataFrame) -> pd.DataFrame:
        """With the ends named by their shares, and without the columns that say nothing."""
        ends = {"lower": f"{50 * (1 - self.prob):g}%", "upper": f"{50 * (1 + self.prob):g}%"}
        ends |= {_RATIOS[end]: f"{share} " for end, share in ends.items()} | {"hazard_ratio": "hazard ratio"}
        return table.loc[:, (table.notna() & (table != "")).any()].rename(columns=ends)

    def _coefficients(self, title: str, name: str) -> Section:
        size, table = np.size(self.fit.params[name]), self._rows(name, 2 * _MOST_ROWS)
        title += f", the first of {size}" * (size > len(table))
        table = table.set_axis(self._index(name, np.s_[:], len(table)))
        return title, self._listed(table[table["note"] != _UNUSED])

    def _rates(self, name: str) -> Section:
        """Most are zero, so those that are not are listed."""
        model, table = self.fit.resolved, self._rows(name)
        moves = pd.Index([f"{i} -> {j}" for i, j in product(model.states, repeat=2)])
        table = table.set_axis(moves)[model.transitions.allowed.ravel()]
        title = f"{name}, the rates of the moves" + f", the first of {len(table)}" * (len(table) > 2 * _MOST_ROWS)
        return title, self._listed(table[: 2 * _MOST_ROWS])

    def _of_formula(self, link: Any) -> Iterator[Section]:
        scale, last = _SCALES.get(link.argument.support, ""), link.argument.dims[-1]
        if link.argument.support == "simplex":
            are_moves = "move" in link.own
            stays = "staying" if are_moves and link.allowed.diagonal().all() else "staying, or else the first move"
            scale += f" against {stays if are_moves else self.fit.params.coords[last][0]}"
        yield f"{link.name} ~ {link.formula.text}" + f", in {scale}" * bool(scale), pd.DataFrame()
        effects = link.effects()
        for name in link.sites():
            if not any(name in pair for pair in effects.values()):
                yield self._coefficients(name, name)
        for number, (name, scale) in effects.items():
            if group := link.blocks[number].group:
                members = len(self.fit.params[name])
                yield self._coefficients(f"{scale}, the standard deviation over {members} values of {group}", scale)
                continue
            title, table = self._coefficients(
                f"{scale}, the scale of its {np.shape(self.fit.params[name])[-1]} penalised terms", scale
            )
            if name in self.shrunk:
                title += "; edf is how many of them the data use"
                used = (1 - self.shrunk[name]).sum(-1).clip(0).round(1).ravel()[: 2 * _MOST_ROWS]
                table.insert(0, "edf", pd.Series(used, self._index(scale, np.s_[:], len(used))))
            yield title, table

    def _sections(self) -> Iterator[Section]:
        links: list[Link] = [link for link in self._model.links.values() if link.blocks] if self._model else []
        behind = {name for link in links for name in link.sites()}
        names = [name for name in self._names() if name not in behind]
        by_state = [name for name in names if self._dims(name) == ("state",)]
        if by_state:
            cells = {name: self._cells(name, np.s_[0, :_MOST_ROWS]) for name in by_state}
            yield "By state", _filled(pd.DataFrame(cells, self._index(by_state[0], np.s_[:], _MOST_ROWS)))
        if lone := [name for name in names if name not in by_state and np.ndim(self.fit.params[name]) < 2]:
            table = self._listed(pd.concat([self._rows(name, _MOST_ROWS) for name in lone]))
            is_cut = any(np.size(self.fit.params[name]) > _MOST_ROWS for name in lone)
            yield "In all states" * bool(self._model) + f" (the first {_MOST_ROWS} entries of each)" * is_cut, table
        for name in (name for name in names if np.ndim(self.fit.params[name]) > 1):
            yield self._rates(name) if getattr(self._site(name), "support", "") == "rates" else self._matrix(name)
        for link in links:
            yield from self._of_formula(link)

    def _pieces(self) -> Iterator[str | pd.DataFrame]:
        fit, is_marginal = self.fit, bool(self._model and effect_sites(self._model))
        yield (
            f"{fit.method.upper()} fit, {'converged' if fit.converged else 'not converged'} after "
            f"{len(fit.history) - 1} updates: {'marginal ' * is_marginal}log-likelihood {fit.log_likelihood:.4f}, "
            f"AIC {fit.aic:.2f}, BIC {fit.bic:.2f}\n"
            f"{fit.free_parameters} free parameters, {fit.observations:.10g} observations"
        )
        is_under_heading = False
        for title, table in self._sections():
            yield "\n" * bool(title and not is_under_heading) + title.strip()
            is_under_heading = table.empty
            yield from [] if table.empty else [table]
        yield "\n" + "\n".join(filter(None, self._notes(is_marginal)))

    def _notes(self, is_marginal: bool) -> Iterator[str]:
        fit = self.fit
        if is_marginal:
            yield "Random effects and splines are integrated out of the likelihood, AIC and BIC, by Laplace's method."
        if has_hdp(self._model):
            used = np.count_nonzero(fit.params["A_beta"] > LEAST_TRANSITION)
            yield f"It uses {used} of its {len(fit.params['A_beta'])} states, and the others are left out here."
        if fit.ordered_by:
            yield f"The states are in order of {fit.ordered_by}."
        if fit.times_found == 1:
            yield "Only one start reached this optimum, so another seed or more restarts may find a better."
        if self.errors:
            objective = "likelihood" if fit.method == "mle" else "posterior"
            yield f"Standard errors (se) are from the curvature of the log-{objective}. .summary() has intervals."
        elif fit.free_parameters:
            yield fit.why_no_errors()
        yield self.unsettled()

    def unsettled(self) -> str:
        names = [name for name in self._names() if np.any(self.is_open.get(name, False))]
        each = (entry for name in names for entry, own in zip(self._entry_names(name), self.is_open[name].flat) if own)
        listed = ", ".join(islice(each, 6))
        return listed and f"The data do not settle {listed}: each runs away, or trades off with another."

    def as_text(self) -> str:
        style: Any = {"float_format": "{:.4g}".format, "na_rep": "", "line_width": _WIDTH - 2}
        parts = (
            part if isinstance(part, str) else textwrap.indent(part.to_string(**style), "  ") for part in self._pieces()
        )
        return "\n".join(line.rstrip() for line in "\n".join(parts).splitlines()).strip()

    def in_notebook(self) -> str:
        return as_html(*(part.strip() if isinstance(part, str) else part for part in self._pieces()))


def _filled(cells: pd.DataFrame) -> pd.DataFrame:
    """Without the rows and columns of what is unused."""
    return cells.loc[(cells != "").any(axis=1), (cells != "").any()]
