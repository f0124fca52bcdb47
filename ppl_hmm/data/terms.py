"""The text of a formula, read into design matrices. New data are coded as the first were."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.expressions import DEEPEST, MOST_COLUMNS, Terms, looked_up
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.symbols import plain, refuse_near_duplicates

# What was learned from the first data, as plain JSON values: "terms", "means", "transforms", "levels", "groups"
# and "observed"; and where `sequence` is read, how many sequences were "unnamed".
Coding = dict[str, Any]

_NAME = r"[^\W\d]\w*|`[^`]+`"
_LAG = re.compile(rf"\blag\(\s*({_NAME})\s*(?:,\s*([1-9]\d*)\s*)?\)")
_RANDOM = re.compile(rf"(?:^|\+)\s*\(((?:[^()|]|\((?:[^()]|\([^()]*\))*\))+)\|\s*({_NAME})\s*\)")
_NUMERAL = re.compile(r"\W*\d[\d\s.,']*(e[+-]?\d+)?\W*", re.IGNORECASE)  # "1,5", "$3" and "12%" too
_PI = re.compile(r"\bpi\b")
_BRACKETS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_LONGEST_TEXT, _LONGEST_LAG, _MOST_ENTRIES = 10**4, 10**6, 2**31


class Block(NamedTuple):
    """The fixed terms of a formula, or those that vary by one `group` column."""

    text: str  # with a placeholder for each lag and quoted name
    group: str | None
    reads: dict[str, tuple[str, int]]  # by its name in the text, each column and its lag
    shown: dict[str, str]  # what each placeholder stands for
    terms: Terms
    titles: list[str]  # of the terms, if they are all numbers

    def is_in_category(self, key: str) -> bool:
        return re.search(rf"\bC\([^)]*\b{key}\b", self.text) is not None


def _titled(terms: Iterable[str], shown: dict[str, str]) -> list[str]:
    return [re.sub(r"_column\d+_", lambda match: shown[match[0]], term) for term in terms]


@lru_cache(maxsize=256)
def blocks_of(text: str) -> tuple[Block, ...]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"Formula({text!r:.60}): expected at most {_LONGEST_TEXT} characters, got {len(text)}.")
    if (depth := max(accumulate(_BRACKETS.get(letter, 0) for letter in text), default=0)) > DEEPEST:
        raise ValueError(
            f"Formula({text!r:.60}): it cannot be read, as it is nested {depth:,} deep, past the limit of {DEEPEST}."
        )
    side = text.strip().removeprefix("~")
    random = [(terms, group.strip("`")) for terms, group in _RANDOM.findall(side)]
    fixed = _RANDOM.sub("", side).strip().removeprefix("+") or "1"
    if "~" in side or "|" in fixed or len({group for _, group in random}) < len(random):
        raise ValueError(
            f"Formula({text!r}): expected only a right-hand side, with each group once, as in 'x + (1 + x | subject)'."
        )
    return tuple(_block(terms.strip(), group, text) for terms, group in [(fixed, None), *random])


def _block(text: str, group: str | None, whole: str) -> Block:
    reads: dict[str, tuple[str, int]] = {}
    shown: dict[str, str] = {}

    def placeholder(name: str, lag: int) -> str:
        if lag > _LONGEST_LAG:
            raise ValueError(
                f"Formula({whole!r:.200}): its lag of {name!r} is past the limit of {_LONGEST_LAG:,} steps."
            )
        label = name if not lag else f"lag({name})" if lag == 1 else f"lag({name}, {lag})"
        key = next((key for key, other in shown.items() if other == label), f"_column{len(shown)}_")
        reads[key], shown[key] = (name, lag), label
        return key

    text = _LAG.sub(lambda match: placeholder(match[1].strip("`"), int(match[2] or 1)), text)
    text = re.sub("`([^`]+)`", lambda match: placeholder(match[1], 0), text)
    text = re.sub(r"\b(?:np|numpy)\.", "", text)
    if re.search(r"\blag\(", text):
        raise ValueError(
            f"Formula({whole!r}): expected lag(column, steps), with a column's name and 1 or more steps. "
            "Put functions outside it, as in log(lag(y))."
        )
    try:
        terms = Terms(text)
    except (RecursionError, MemoryError):  # the second is how Python's parser says it
        raise ValueError(
            f"Formula({whole!r:.60}): it cannot be read, as it is nested too deeply. Compute that term as a column."
        ) from None
    except SyntaxError as error:
        raise ValueError(f"Formula({whole!r:.200}): it cannot be read. {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise ValueError(f"Formula({whole!r:.200}): {error}") from None
    reads = {name: reads.get(name, (name, 0)) for name in terms.names}
    return Block(text, group, reads, shown, terms, _titled(terms.titles(), shown))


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
    needed = {"terms", "means", "levels"} | ({"groups"} if block.group else set())
    if odd := (coding.keys() - {"transforms", "unnamed"}) ^ needed:
        return f"it {'lacks the' if min(odd) in needed else 'has the unknown'} entry {min(odd)!r:.60}"
    terms, means, levels, states = coding["terms"], coding["means"], coding["levels"], coding.get("transforms", {})
    learners, widths = block.terms.learners, block.terms.widths
    is_sound = {
        "terms": _holds(terms, str),
        "means": _holds(means, float) and _holds(terms, str) and len(means) == len(terms) and math.isfinite(sum(means)),
        "groups": not block.group or (_holds(groups := coding["groups"], str) and len(set(groups)) == len(groups)),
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
    """Without a `coding`, it is learned from these rows."""
    reads_sequence = block.group == "sequence" or any(name == "sequence" for name, _ in block.reads.values())
    if reads_sequence and coding is not None:
        _refuse_unmatched(argument, covariates.unnamed, coding)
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
        values, learned = _evaluated(argument, block, existing, coding, covariates, used)
        coding = coding or _as_json(learned | {"means": values.mean(0)})
    coding = coding or _coding_without_lags(argument, block, columns, covariates, rows)
    coding = {"unnamed": covariates.unnamed} | coding if reads_sequence else coding
    for row, term in np.argwhere(is_wild)[:1] if np.count_nonzero(is_wild := ~np.isfinite(values)) else ():
        raise ValueError(
            f"{argument}, {covariates.where(used[row])}: the term {coding['terms'][term]!r} is "
            f"{values[row, term]}, but must be finite. Check the covariate and the functions applied to it."
        )
    if len(matrix := values) < len(rows):
        matrix = np.concatenate([[coding["means"]], values] if len(values) else [[coding["means"]]])
        matrix = matrix.take(exists.cumsum() * exists, 0)
    if block.group is None:
        return Design(matrix, exists, None, coding)
    covariates.check_given(argument, block.group, groups := covariates.read(argument, block.group, 0, rows)[0], rows)
    codes, found = pd.factorize(np.asarray(groups))
    names = np.array([str(plain(value)) for value in found], object)
    if "groups" not in coding:
        refuse_near_duplicates(f"{argument}, column {block.group!r}", found.tolist())
        coding = {"groups": names.tolist()} | coding
    if ((members := pd.Index(coding["groups"]).get_indexer(names)) < 0).any():
        _refuse_unseen(argument, block.group, names[codes], coding["groups"], covariates, rows)
    return Design(matrix, exists, members[codes], coding)


def _refuse_unmatched(argument: str, unnamed: int, coding: Coding) -> None:
    learned = coding.get("unnamed", len(coding.get("groups", ())) or unnamed)
    if unnamed and unnamed != learned:
        known = f"{learned} sequences, numbered from 0" if learned else "named sequences"
        raise ValueError(
            f"{argument}: its formula was learned on {known}, and these {unnamed} have no names to match them by. "
            "Say which they are with Sequences(..., by=...), or in a stream with a column 'sequence'."
        )


def _as_json(learned: Coding) -> Coding:
    return json.loads(json.dumps(learned, default=lambda array: array.tolist()))


def _coding_without_lags(
    argument: str, block: Block, columns: dict[str, Any], covariates: Covariates, rows: np.ndarray
) -> Coding:
    """Before anything is observed, a lag counts as zero. That will not do for terms that learn from its values."""
    lagged = [key for key, (_, lag) in block.reads.items() if lag]
    columns = {key: np.zeros(len(rows)) if key in lagged else _cleaned(column) for key, column in columns.items()}
    values, learned = _evaluated(argument, block, columns, None, covariates, rows)
    if any(key in term for key in lagged for term in (*learned["levels"], *learned.get("transforms", ()))):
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
        terms = block.titles
        if block.terms.is_plain and coding is not None and terms != coding["terms"]:
            raise ValueError(f"params: {argument} was learned with the terms {coding['terms']}, but here has {terms}.")
        # Once the library has found each term to be a product of numbers, it has nothing to add but milliseconds.
        is_known = block.terms.is_plain or (coding and terms == coding["terms"])
        if is_known and (matrix := block.terms.products(columns, len(rows))) is not None:
            return matrix, {"terms": terms, "levels": {}}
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
    terms = _titled(learned.column_names, block.shown)
    if not terms or (coding is not None and terms != coding["terms"]):
        wanted = "at least one term" if coding is None else f"the terms {coding['terms']}"
        raise ValueError(f"{argument}: expected {wanted}, got {terms!r:.200}.")
    levels = {name: state["categories"] for name, (_, state) in learned.encoder_state.items() if "categories" in state}
    return np.array(found, float, order="C"), {"terms": terms, "levels": levels, "transforms": transforms}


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
    width = block.terms.width({factor: max(size, 2) for factor, size in sizes.items()})
    if width > MOST_COLUMNS or width * count > _MOST_ENTRIES:
        raise ValueError(
            f"{argument}: its formula makes about {width:,} terms at {count:,} steps, past the limit of "
            f"{MOST_COLUMNS:,} terms or {_MOST_ENTRIES:,} entries. For many levels, write (1 | column)."
        )


def _refuse_unseen(argument: str, name: str, values: Any, known: list[Any], covariates: Covariates, rows: Any) -> None:
    for row in np.flatnonzero(~pd.Index(values).isin(known))[:1]:
        raise ValueError(
            f"{argument}, {covariates.where(rows[row])}: {name!r} is {plain(values[row])!r}, a category "
            f"that has no coefficient. The model was learned on {known!r:.200}. Recode it, or learn from data with it."
        )
