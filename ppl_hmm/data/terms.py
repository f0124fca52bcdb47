"""The design matrices of a formula's blocks. New data are coded as the first were."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.expressions import MOST_COLUMNS, looked_up
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.symbols import plain, refuse_near_duplicates
from ppl_hmm.data.syntax import Block

# What was learned from the first data, as plain JSON values: "terms", their "means", "transforms", "levels", "groups",
# the covariates' "ranges", the "columns" that y stands for, a "spline", and the "overlap" of shared terms, which is
# their regression on the others; and where `sequence` is read, how many sequences were "unnamed".
Coding = dict[str, Any]

_NUMERAL = re.compile(r"\W*\d[\d\s.,']*(e[+-]?\d+)?\W*", re.IGNORECASE)  # "1,5", "$3" and "12%" too
_PI = re.compile(r"\bpi\b")
_MOST_ENTRIES = 2**31


def read_codings(stored: Any, formulas: Mapping[str, Sequence[Block]]) -> dict[str, list[Coding]]:
    """The codings of these arguments' formulas, from JSON text that any file may have held."""
    try:
        codings = json.loads(stored)
    except (RecursionError, TypeError, ValueError):
        codings = None
    if not isinstance(codings, dict):
        raise ValueError(f"params: their coding is damaged, as {stored!r:.60} is no JSON object. Fit the model again.")
    if codings.keys() != formulas.keys():
        raise ValueError(f"params: they were learned with formulas for {list(codings)!r:.200}, unlike this model.")
    for name, blocks in formulas.items():
        is_whole = isinstance(codings[name], list) and len(codings[name]) == len(blocks)
        fault = next(filter(None, map(_fault_in, codings[name], blocks)), "") if is_whole else "its groups differ"
        if fault:
            raise ValueError(
                f"params: the coding of {name} does not match its formula, as {fault}. "
                "Pass the model that they were learned with."
            )
    return codings


def _fault_in(coding: Any, block: Block) -> str:
    """In words, the first thing in it that this block could not have learned."""
    if not isinstance(coding, dict):
        return f"{coding!r:.60} is no JSON object"
    needed = {"terms", "means", "levels", *["groups"] * bool(block.group), *["spline"] * bool(block.spline)}
    needed |= {"overlap"} if block.is_shared and block.kind == "fixed" and block.drops_intercept else set()
    if odd := (coding.keys() - {"transforms", "unnamed", "ranges", "columns"}) ^ needed:
        return f"it {'lacks the' if min(odd) in needed else 'has the unknown'} entry {min(odd)!r:.60}"
    terms, means, levels, states = coding["terms"], coding["means"], coding["levels"], coding.get("transforms", {})
    if "columns" in coding and not _are_names(coding["columns"]):
        return f"it has the columns {coding['columns']!r:.120}"
    block, ranges = block.over(coding.get("columns", ())), coding.get("ranges", {})
    learners, widths = block.terms.learners, block.terms.widths
    is_sound = {
        "terms": _holds(terms, str),
        "means": _holds(means, float) and _holds(terms, str) and len(means) == len(terms) and math.isfinite(sum(means)),
        "groups": not block.group or _are_names(coding["groups"]),
        "ranges": isinstance(ranges, dict) and all(_holds(ends, float) and len(ends) == 2 for ends in ranges.values()),
        "spline": not block.spline or (_holds(terms, str) and block.spline.is_sound(coding["spline"], len(terms))),
        "overlap": "overlap" not in coding
        or (
            _holds(coding["overlap"], list)
            and _holds(terms, str)
            and all(_holds(row, float) and len(row) == len(terms) for row in coding["overlap"])
        ),
        "unnamed": type(coding.get("unnamed", 0)) is int,
        "levels": isinstance(levels, dict)
        and levels.keys() <= widths.keys()
        and all(map(_are_levels, levels.values())),
        "transforms": isinstance(states, dict)
        and states.keys() == learners.keys()
        # A B-spline has the most to keep: its inner knots, and each end repeated by its degree.
        and all(_is_state(states[call], own.entries, 3 * widths[own.factor] + 8) for call, own in learners.items()),
    }
    return next((f"it has the {key} {coding.get(key, {})!r:.120}" for key, ok in is_sound.items() if not ok), "")


def _holds(values: Any, *kinds: type) -> bool:
    return isinstance(values, list) and len(values) > 0 and set(map(type, values)) <= set(kinds)


def _are_names(values: Any) -> bool:
    return _holds(values, str) and len(set(values)) == len(values)


def _are_levels(values: Any) -> bool:
    return _holds(values, str, bool, int, float) and np.asarray(values).dtype != object


def _is_state(state: Any, entries: set[str], longest: int) -> bool:
    if not isinstance(state, dict):
        return False
    if state and all(map(str.isdecimal, state)):  # a transform of a basis has a state for each of its columns
        return all(_is_state(part, entries, longest) for part in state.values())
    return state.keys() == entries and all(
        _is_numbers(value, 1 + (key == "constraints"), longest) for key, value in state.items()
    )


def _is_numbers(value: Any, depth: int, longest: int) -> bool:
    if isinstance(value, dict):  # a polynomial's, by degree
        return all(map(str.isdecimal, value)) and _is_numbers(list(value.values()), depth, longest)
    if isinstance(value, list):
        return depth > 0 and len(value) <= longest and all(_is_numbers(part, depth - 1, longest) for part in value)
    return value is None or isinstance(value, int | float)


class Design(NamedTuple):
    matrix: np.ndarray  # (rows, terms). Where a lag does not exist, the row is the first data's mean
    exists: np.ndarray
    groups: np.ndarray | None  # each row's, by number
    coding: Coding


def design_of(argument: str, block: Block, covariates: Covariates, rows: np.ndarray, coding: Coding | None) -> Design:
    """Without a `coding`, it is learned from these rows. With one, it gains any members that its groups lack."""
    reads_sequence = block.group == "sequence" or any(name == "sequence" for name, _ in block.reads.values())
    if reads_sequence and coding is not None:
        _refuse_unmatched(argument, covariates.unnamed, coding)
    block, covariates, vector = _over_observations(argument, block, covariates, coding)
    _check_width(argument, len(block.reads), len(rows))
    columns, exists = {}, rows >= 0
    for key, (name, lag) in block.reads.items():
        columns[key], found = covariates.read(argument, name, lag, rows)
        exists &= found
        if columns[key].dtype.kind in "mM" and not block.is_in_category(key):
            raise ValueError(
                f"{argument}: the covariate {name!r} holds times, which have no unit. For a trend, make it a number, "
                f"such as days since the start; for an effect of each time, write C({name})."
            )
    if "pi" not in block.reads and _PI.search(block.text) and covariates.steps.column("pi") is not None:
        raise ValueError(f"{argument}: pi could be the number or the data's column. Write 3.141592653589793, or `pi`.")
    values, kept = np.zeros((0, 1)), slice(None) if np.count_nonzero(exists) == len(rows) else exists
    if len(used := rows[kept]):
        existing = {}
        for key, (name, lag) in block.reads.items():  # a covariate may be missing where a lag is, as it has no effect
            column = columns[key][kept]
            if covariates.observation_named(name, lag) is None:
                covariates.check_given(argument, name, column, used - lag)
            elif column.dtype.kind in "OU" and not (block.is_in_category(key) or (coding and key in coding["levels"])):
                with suppress(ValueError):  # observations may be numbers that are stored as text
                    column = as_numbers(column, argument, str)
            existing[key] = _cleaned(column)
        values, learned = _values_of(argument, block, existing, coding, covariates, used)
        coding = coding or _as_json(learned | vector | {"means": values.mean(0), "ranges": _ranges(block, existing)})
    coding = coding or _coding_without_lags(argument, block, columns, covariates, rows) | vector
    coding = {"unnamed": covariates.unnamed} | coding if reads_sequence else coding
    if len(matrix := values) < len(rows):
        matrix = np.concatenate([[coding["means"]], values] if len(values) else [[coding["means"]]])
        matrix = matrix.take(exists.cumsum() * exists, 0)
    if block.group is None:
        return Design(matrix - coding["means"] if block.is_centred else matrix, exists, None, coding)
    covariates.check_given(argument, block.group, covariates.read(argument, block.group, 0, rows)[0], rows)
    codes, names = covariates.members(block.group)
    if (members := pd.Index(known := coding.get("groups", [])).get_indexer(names)).min() < 0:
        new = pd.unique(np.append(codes[rows], np.arange(len(names))))  # those of these rows first
        coding = coding | {"groups": known + names[new[members[new] < 0]].tolist()}
        refuse_near_duplicates(f"{argument}, column {block.group!r}", coding["groups"])
        members = pd.Index(coding["groups"]).get_indexer(names)
    return Design(matrix, exists, members[codes[rows]], coding)


def _over_observations(
    argument: str, block: Block, covariates: Covariates, coding: Coding | None
) -> tuple[Block, Covariates, Coding]:
    """Where y stands for several columns: the block written out for them, those under its names, and the names."""
    is_vector = any(len(covariates.observation_named(*read) or ()) > 1 for read in block.reads.values())
    lagged = {name for name, _ in block.reads.values() if name in covariates.observed}
    if not coding and lagged == {"y"} and len(covariates.observed) > 1 and not argument.startswith("y_"):
        warnings.warn(
            f"{argument}: one of the observed columns is named 'y', so its lags are that column's alone. For all of "
            f"{covariates.observed_names!r:.200}, name each, or rename that column.",
            stacklevel=2,
        )
    if not (names := (coding or {}).get("columns") or covariates.observed_names * is_vector):
        return block, covariates, {}
    try:
        block = block.over(names)
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None
    return block, covariates.under(argument, names), {"columns": names}


def _values_of(
    argument: str, block: Block, columns: dict[str, Any], coding: Coding | None, covariates: Covariates, rows: Any
) -> tuple[np.ndarray, Coding]:
    """Its design at rows that have all their lags, and what was learned."""
    plain_coding = coding | {"terms": block.titled(block.terms.titles())} if coding and block.spline else coding
    values, learned = _evaluated(argument, block, columns, plain_coding, covariates, rows)
    for row, term in np.argwhere(is_wild)[:1] if np.count_nonzero(is_wild := ~np.isfinite(values)) else ():
        raise ValueError(
            f"{argument}, {covariates.where(rows[row])}: the term {learned['terms'][term]!r} is "
            f"{values[row, term]}, but must be finite. Check the covariate and the functions applied to it."
        )
    if (block.spline or block.kind == "offset") and (learned["levels"] or values.shape[1] > 1):
        raise ValueError(
            f"{argument}: a spline or an offset takes one number a step, got the terms {learned['terms']!r:.200}. "
            "Make the covariate numbers, or add it as an ordinary term."
        )
    if not block.spline:
        return values, learned
    state = coding["spline"] if coding else block.spline.learned(f"{argument}, s({learned['terms'][0]})", values[:, 0])
    values = block.spline.design(values[:, 0], state)
    return values, learned | {"spline": state, "terms": [str(number + 1) for number in range(values.shape[1])]}


def _ranges(block: Block, columns: dict[str, Any]) -> dict[str, list[float]]:
    """Of the numbers that it reads, by their columns' names. An offset holds at any value, and so does a cycle."""
    if block.kind == "offset" or (block.spline and block.spline.period):
        return {}
    numbers = {key: v for key, v in columns.items() if v.dtype.kind in "iuf" and not block.is_in_category(key)}
    return {block.reads[key][0]: np.nan_to_num([v.min(), v.max()]).astype(float).tolist() for key, v in numbers.items()}


def _refuse_unmatched(argument: str, unnamed: int, coding: Coding) -> None:
    learned = coding.get("unnamed", len(coding.get("groups", ())) or unnamed)
    if unnamed and unnamed != learned:
        known = f"{learned} sequences, numbered from 0" if learned else "named sequences"
        raise ValueError(
            f"{argument}: its formula was learned on {known}, and these {unnamed} have no names to match them by. "
            "Name them with Sequences(..., by=...), or in a stream with a column 'sequence'. New names will do."
        )


def _as_json(learned: Coding) -> Coding:
    return json.loads(json.dumps(learned, default=lambda array: array.tolist()))


def _coding_without_lags(
    argument: str, block: Block, columns: dict[str, Any], covariates: Covariates, rows: np.ndarray
) -> Coding:
    """Before anything is observed, a lag counts as zero. That will not do for terms that learn from its values."""
    lagged = [
        key for key, (name, lag) in block.reads.items() if lag or not covariates.read(argument, name, 0, rows)[1].all()
    ]
    columns = {key: np.zeros(len(rows)) if key in lagged else _cleaned(column) for key, column in columns.items()}
    values, learned = _evaluated(argument, block, columns, None, covariates, rows)
    taught = [*learned["levels"], *learned.get("transforms", ())]
    if block.spline or any(key in term for key in lagged for term in taught):
        raise ValueError(
            f"{argument}: its formula takes levels or scales from a lag, but no step has one. "
            "Pass data with observations, or params from a fit."
        )
    return _as_json(learned | {"means": np.nan_to_num(values.mean(0), posinf=0.0, neginf=0.0)})


def _cleaned(values: Any) -> Any:
    """Numbers, or else categories as text."""
    if isinstance(values, pd.Categorical):
        return values.remove_unused_categories().rename_categories(lambda level: str(plain(level)))
    values = np.asarray(values)
    values = pd.Series(values).infer_objects().to_numpy() if values.dtype == object else values
    return values if values.dtype.kind in "biuf" else values.astype(str).astype(object)


def _evaluated(
    argument: str, block: Block, columns: dict[str, Any], coding: Coding | None, covariates: Covariates, rows: Any
) -> tuple[np.ndarray, Coding]:
    levels = {} if coding is None else coding["levels"]
    if not levels and all(values.dtype.kind in "biuf" for values in columns.values()):
        terms = block.titled(block.terms.titles())
        if block.terms.is_plain and coding is not None and terms != coding["terms"]:
            raise ValueError(f"params: {argument} was learned with the terms {coding['terms']}, but here has {terms}.")
        # Once the library has found each term to be a product of numbers, it has nothing to add but milliseconds.
        is_known = block.terms.is_plain or (coding and terms == coding["terms"])
        if is_known and (matrix := block.terms.products(columns, len(rows))) is not None:
            return np.ascontiguousarray(matrix[:, block.drops_intercept :]), {"terms": terms, "levels": {}}
    from formulaic import ModelSpec
    from formulaic.parser.types import Factor

    for key, values in columns.items():
        if values.dtype.kind in "iu":  # their powers and products would overflow in silence
            columns[key] = values.astype(np.int64 if block.is_in_category(key) else float)
        elif values.dtype.kind == "O" and key in block.terms.numeric:
            name = f"{argument}, covariate {block.reads[key][0]!r}"
            columns[key] = as_numbers(np.asarray(values), name, lambda row: covariates.where(rows[row]))
    categories, computed = block.terms.categories(), []
    _check_categories(argument, block, columns, coding, len(rows))
    for factor, known in levels.items():
        if factor in categories:
            key = categories[factor]
            if all(isinstance(level, str) for level in known):
                columns[key] = np.array([str(plain(value)) for value in columns[key]], object)
            _refuse_unseen(argument, block.reads[key][0], np.asarray(columns[key]), known, covariates, rows)
            if columns[key].dtype.kind in "biuf":  # the library would not take 1 for True
                columns[key] = columns[key].astype(np.asarray(known).dtype)
        else:
            computed.append(factor)
    transforms = json.loads(json.dumps((coding or {}).get("transforms", {})), object_hook=_as_learned)
    encoders = {factor: (Factor.Kind.CATEGORICAL, {"categories": known}) for factor, known in levels.items()}
    spec = ModelSpec(looked_up(block.text), na_action="ignore", output="numpy", encoder_state=encoders)
    spec = spec.update(ensure_full_rank=block.kind != "penalised")  # a penalty would shrink towards the reference level
    try:
        with np.errstate(all="ignore"):
            frame = pd.DataFrame(columns, range(len(rows)))
            factors = block.terms.values(dict(frame.items()), transforms)
            for factor in computed:  # the library would code a new level as the reference
                values = pd.Index(np.asarray(factors[factor])).dropna().unique()
                if unseen := [level for level in values if level not in levels[factor]]:
                    raise ValueError(f"{factor} is {plain(unseen[0])!r}, a category that has no coefficient.")
            found = spec.get_model_matrix(frame, context=factors)
    except Exception as error:  # whatever a transform makes of wrong arguments
        raise ValueError(f"{argument}: its formula cannot be applied to these data. {error}") from None
    learned: Any = found.model_spec
    terms = block.titled(learned.column_names)
    if not terms or (coding is not None and terms != coding["terms"]):
        wanted = "at least one term" if coding is None else f"the terms {coding['terms']}"
        raise ValueError(f"{argument}: expected {wanted}, got {terms!r:.200}.")
    levels = {name: state["categories"] for name, (_, state) in learned.encoder_state.items() if "categories" in state}
    matrix = np.array(np.asarray(found)[:, block.drops_intercept :], float, order="C")
    return matrix, {"terms": terms, "levels": levels, "transforms": transforms}


def _as_learned(state: dict[str, Any]) -> dict[Any, Any]:
    """JSON has made text of the whole numbers that key a polynomial's state, and lists of a spline's constraints."""
    arrays = {"constraints": np.array(state["constraints"])} if state.get("constraints") else {}
    return {int(key) if key.isdecimal() else key: value for key, value in (state | arrays).items()}


def _check_categories(argument: str, block: Block, columns: dict[str, Any], coding: Coding | None, count: int) -> None:
    """Text is taken for categories, so one stray word or comma among numbers would make a term of every value."""
    sizes = {factor: len(known) for factor, known in coding["levels"].items()} if coding else {}
    for factor, key in block.terms.categories().items():
        if factor in sizes or (factor == key and columns[key].dtype.kind != "O"):
            continue
        name, found = block.reads[key][0], pd.unique(columns[key]).tolist()
        if factor == key:
            is_declared = isinstance(columns[key], pd.Categorical)
            numerals = 0 if is_declared else sum(_NUMERAL.fullmatch(text) is not None for text in found)
            if coding or numerals >= len(found) / 2 or len(found) > max(20, count / 2):
                odd = found[np.isnan(pd.to_numeric(found, errors="coerce")).argmax()]
                raise ValueError(
                    f"{argument}: the covariate {name!r} looks like numbers or times stored as text, such as {odd!r}. "
                    "Make it numbers, with pd.to_numeric or read_csv's decimal=, thousands= and na_values=; "
                    f"or for an effect of each value, write C({block.shown.get(key, key)})."
                )
        refuse_near_duplicates(f"{argument}, covariate {name!r}", found)
        sizes[factor] = len(found)
    # The library's work doubles with each category in a term, even one that has a single level.
    _check_width(argument, block.terms.width({factor: max(size, 2) for factor, size in sizes.items()}), count)


def _check_width(argument: str, width: int, count: int) -> None:
    if width > MOST_COLUMNS or width * count > _MOST_ENTRIES:
        raise ValueError(
            f"{argument}: its formula makes about {width:,} terms at {count:,} steps, past the limit of "
            f"{MOST_COLUMNS:,} terms or {_MOST_ENTRIES:,} entries. Use fewer lags, or for many levels (1 | column)."
        )


def _refuse_unseen(argument: str, name: str, values: Any, known: list[Any], covariates: Covariates, rows: Any) -> None:
    for row in np.flatnonzero(~pd.Index(values).isin(known))[:1]:
        raise ValueError(
            f"{argument}, {covariates.where(rows[row])}: {name!r} is {plain(values[row])!r}, a category "
            f"that has no coefficient. The model was learned on {known!r:.200}. Recode it, or learn from data with it."
        )
