"""An HMM's arguments at rows of covariates that the user makes up. They form no sequence, and observe nothing."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import is_blank, plain
from ppl_hmm.data.syntax import Block
from ppl_hmm.data.terms import Coding
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.links import ByStep, Designs, Link

_FAR = 0.25  # of the data's range, beyond either end of it


class GivenRows(Covariates):
    """A lag is the column of its own name, such as "lag(y, 2)", or else the plain column, as if that held steady."""

    def __init__(self, at: pd.DataFrame, filled: dict[str, Any] | None = None) -> None:
        frame = at.assign(**filled or {})
        super().__init__(Steps(np.full(len(at), np.nan), np.array([0, len(at)]), False, frame=frame), {})
        self.at = at

    @property
    def unnamed(self) -> int:
        return 0

    def where(self, step: Any) -> str:
        return f"row {plain(self.at.index[step])!r} of at"

    def under(self, argument: str, names: list[str]) -> Self:
        return self

    def given(self, name: str, lag: int = 0) -> pd.Series | None:
        names = [f"lag({name}, {lag})", *[f"lag({name})"] * (lag == 1), name]
        return next((column for column in map(self.steps.column, names) if column is not None), None)

    def read(self, argument: str, name: str, lag: int, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        if (column := self.given(name, lag)) is None:
            raise ValueError(
                f"at: {argument} reads the column {name!r}, but at has {list(self.at.columns) or 'no columns'}. "
                f"Add it, as in at.assign(**{{{name!r}: ...}})."
            )
        for row in np.flatnonzero(is_blank(column.to_numpy(object)))[:1]:
            raise ValueError(f"at: {name!r} is missing in {self.where(row)}, and {argument} reads it. Give it a value.")
        is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
        return (column.to_numpy() if is_numeric else column.array)[rows], rows >= 0

    def check_given(self, argument: str, name: str, values: Any, sources: np.ndarray) -> None:
        """`read` has."""


def coded_for(model: HMM, at: pd.DataFrame) -> HMM:
    """Values that were typed in come with no coding, so it can be learned from `at` if the rows do not affect it."""
    if any(isinstance(link, ByStep) for link in model.links.values()):
        raise ValueError("model: its A is given step by step, so it does not follow from covariates. Read model.A.")
    if not model.formulas or model.codings:
        return model
    codings = {}
    for name, blocks in model.formulas.items():
        is_plain = not model.links[name].effects()
        designs = model.links[name].designs(GivenRows(at), np.arange(len(at))) if is_plain else []
        codings[name] = [{key: own for key, own in design.coding.items() if key != "ranges"} for design in designs]
        if len(designs) < len(blocks) or any(own["levels"] or own.get("transforms") for own in codings[name]):
            raise ValueError(
                f"params: the formula of {name} takes its categories, groups or scales from data, and these values do "
                "not say which. Pass a Fit or a posterior, or model.resolve(data) as the model."
            )
    return model._with(codings=codings)._checked()


def arguments_at(model: HMM, at: pd.DataFrame, values: Values, rng: np.random.Generator) -> Values:
    """Each as (1 or draws, 1 or rows, ...)."""
    designs: Designs = {}
    for name in model.varying:
        link, codings = model.links[name], model.codings.get(name, [])
        groups = {block.group: own["groups"][0] for block, own in zip(link.blocks, codings) if block.group}
        designs[name] = _designs_of(link, at, groups)
        for number, block in enumerate(link.blocks):
            if block.group:
                site = link.effects()[number][0]
                members = GivenRows(at).given(block.group)
                effects, places = _effects_of(members, len(at), codings[number]["groups"], values[site], rng)
                values, designs[name][number] = values | {site: effects}, designs[name][number]._replace(groups=places)
    return model.arguments_at(model.links, values, designs)


def _designs_of(link: Link, at: pd.DataFrame, groups: dict[str, str]) -> list[Any]:
    """With any one member standing for each group, unless the formula also reads that column as a covariate."""
    stand_ins = {name: member for name, member in groups.items() if name not in dict(link.reads())}
    return link.designs(GivenRows(at, stand_ins), np.arange(len(at)))


def _effects_of(
    members: pd.Series | None, count: int, known: list[str], effects: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The standard effects (draws, members, ...) that these rows use, and each row's place among them.

    The typical member's are zero. An unseen member's are drawn, or with one set of values are the typical one's.
    """
    given = np.full(count, None) if members is None else members.to_numpy(object)
    places, names = pd.factorize(pd.Series([str(plain(member)) for member in given]).mask(is_blank(given)))
    numbers = pd.Index(known).get_indexer(names)
    used = effects[:, numbers]
    if (is_new := numbers < 0).any():
        used[:, is_new] = rng.standard_normal(used[:, is_new].shape) * (len(effects) > 1)
    return np.concatenate([np.zeros_like(effects[:, :1]), used], 1), places + 1


def coded_blocks(model: HMM) -> Iterator[tuple[Block, Coding]]:
    """Of all its formulas, with the lags of several observed columns written out."""
    for name, blocks in model.formulas.items():
        yield from ((block.over(own.get("columns", ())), own) for block, own in zip(blocks, model.codings[name]))


def warn_if_misspelt(model: HMM, at: pd.DataFrame) -> None:
    """A group that is absent is the typical one, so a slip in its column's name would pass in silence."""
    rows, blocks = GivenRows(at), [block for block, _ in coded_blocks(model)]
    absent = [block.group for block in blocks if block.group and rows.given(block.group) is None]
    reads = {name for name, _ in model.reads()} | {name for block in blocks for name, _ in block.reads.values()}
    if absent and (unread := [name for name in at.columns if name not in reads and not str(name).startswith("lag(")]):
        warnings.warn(
            f"at: it has no column {absent[0]!r}, so every row is the typical member, and nothing reads its columns "
            f"{unread!r:.200}. If one of them holds the members, rename it; or else drop them.",
            stacklevel=3,
        )


def warn_if_far(model: HMM, at: pd.DataFrame) -> None:
    rows, found = GivenRows(at), {}
    for block, coding in coded_blocks(model):
        for name, lag in block.reads.values():
            if name in coding.get("ranges", {}) and (column := rows.given(name, lag)) is not None:
                (least, most), given = coding["ranges"][name], pd.to_numeric(column, errors="coerce").to_numpy(float)
                if (beyond := np.fmax(least - given, given - most)).max() > _FAR * (most - least):
                    found[name] = (
                        f"at: {name!r} is {given[beyond.argmax()]:g} in {rows.where(beyond.argmax())}, far outside the "
                        f"data, which ran from {least:g} to {most:g}. Check its units: only the formula speaks for it."
                    )
    for message in found.values():
        warnings.warn(message, stacklevel=3)
