"""The text of a formula, read into blocks of terms."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

from ppl_hmm.data.expressions import DEEPEST, Terms
from ppl_hmm.data.splines import FEWEST_KNOTS, MOST_KNOTS, Spline

MOST_LAGS = 512  # lags times columns

_NAME = r"[^\W\d]\w*|`[^`]+`"
_LAG = re.compile(rf"\blag\(\s*({_NAME})\s*(?:,\s*([1-9]\d*)\s*)?\)")
_LAGS = re.compile(rf"\blags\(\s*({_NAME})\s*,\s*([1-9]\d*)\s*\)")
_RANDOM = re.compile(rf"(?:^|\+)\s*\(((?:[^()|]|\((?:[^()]|\([^()]*\))*\))+)\|\s*({_NAME})\s*\)")
_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_FACTOR = re.compile(r"[\w.]+\s*\(|\{|[\w.]+")
_PLACEHOLDER = re.compile(r"_column\d+_")
_BRACKETS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_LONGEST_TEXT, _LONGEST_LAG = 10**4, 10**6

Kind = Literal["fixed", "offset", "random", "penalised"]


class Block(NamedTuple):
    """Terms whose coefficients are of one kind. A formula's ordinary terms come first, and those with a scale last."""

    text: str  # with a placeholder for each lag and quoted name
    reads: dict[str, tuple[str, int]]  # by its name in the text, each column and its lag
    shown: dict[str, str]  # what each placeholder stands for
    terms: Terms
    kind: Kind = "fixed"
    label: str = ""  # in the names of its sites
    is_shared: bool = False  # by the states
    drops_intercept: bool = False  # which another block has. Categories are still coded against it
    spline: Spline | None = None  # of its one term
    is_centred: bool = False  # on its terms' means in the first data

    def __hash__(self) -> int:
        return hash(self.text)

    def over(self, columns: Iterable[str]) -> "Block":
        """With each lag of y as a term for each of these columns, if there are any."""
        return _over(self, names) if (names := tuple(columns)) else self

    @property
    def group(self) -> str | None:
        """The column by which a random effect varies."""
        return self.label if self.kind == "random" else None

    def titled(self, terms: Iterable[str]) -> list[str]:
        """The names of its design's columns, as the user would write them."""
        return [_PLACEHOLDER.sub(lambda match: self.shown[match[0]], term) for term in terms][self.drops_intercept :]

    def is_in_category(self, key: str) -> bool:
        return re.search(rf"\bC\([^)]*\b{key}\b", self.text) is not None


@lru_cache(maxsize=256)
def blocks_of(text: str) -> tuple[Block, ...]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"Formula({text!r:.60}): expected at most {_LONGEST_TEXT} characters, got {len(text)}.")
    if (depth := max(_depths(text), default=0)) > DEEPEST:
        raise ValueError(
            f"Formula({text!r:.60}): it cannot be read, as it is nested {depth:,} deep, past the limit of {DEEPEST}."
        )
    try:
        return _blocks(text.strip().removeprefix("~"))
    except (RecursionError, MemoryError):  # the second is how Python's parser says it
        raise ValueError(
            f"Formula({text!r:.60}): it cannot be read, as it is nested too deeply. Compute that term as a column."
        ) from None
    except SyntaxError as error:
        raise ValueError(f"Formula({text!r:.200}): it cannot be read. {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise ValueError(f"Formula({text!r:.200}): {error}") from None


def _blocks(side: str) -> tuple[Block, ...]:
    text, shared = _taken_out("shared", side)
    shared = [f"({each})" if "|" in _masked(_RANDOM.sub("", each.strip()))[0] else each.strip() for each in shared]
    parts = [(text.strip(), False), *((each, True) for each in shared)]
    random = [
        _block(terms)._replace(kind="random", label=group.strip("`"), is_shared=is_shared)
        for part, is_shared in parts
        for terms, group in _RANDOM.findall(part)
    ]
    text, *shared = (_RANDOM.sub("", part).strip().removeprefix("+") for part, _ in parts)
    is_stray = "~" in _masked(side)[0] or "|" in _masked(text + "".join(shared))[0]
    if is_stray or len({block.group for block in random}) < len(random):
        raise ValueError("expected only a right-hand side, with each group once, as in 'x + (1 + x | subject)'.")
    text, offsets = _taken_out("offset", text)
    fixed, penalised = _parametric(text, is_shared=False)
    blocks, has_intercept = [fixed], fixed.terms.has_intercept
    if shared := list(filter(None, shared)):
        common, more = _parametric(text := " + ".join(shared), is_shared=True)
        penalised += more
        if "1" in map(str.strip, text.split("+")):
            blocks[0] = fixed = _without_intercept(fixed)
        else:
            common = _without_intercept(common)
        own, others = (block.titled(block.terms.titles()) for block in (fixed, common))
        if not own:
            raise ValueError("none of its terms is each state's own. For that, write Shared(Formula(...)).")
        blocks += [common._replace(label="shared", is_shared=True)] * bool(others)
    if offsets:
        total = offsets[0] if len(offsets) == 1 else " + ".join(f"({each})" for each in offsets)
        if _LAGS.search(total):
            raise ValueError("an offset is one number a step, so it cannot hold lags(...). Add up lag(column, steps).")
        blocks.append(_without_intercept(_block(_as_one_term(total)))._replace(kind="offset", label="offset"))
    blocks += random
    labels = [block.label for block in blocks + penalised]
    if twice := {label for label in labels if labels.count(label) > 1}:
        raise ValueError(f"two of its parts would both be named {min(twice)!r}. Drop one, or rename its column.")
    # A penalty on terms that could stand in for the intercept would depend on their origin.
    return (*blocks, *(own._replace(is_centred=has_intercept and not own.spline) for own in penalised))


def _parametric(text: str, *, is_shared: bool) -> tuple[Block, list[Block]]:
    """The terms without a penalty, a spline's straight line among them; and a block for each penalty."""
    text, ridges = _taken_out("ridge", text)
    text, splines = _taken_out("s", _spread(_with_lags_written_out(text), _with_its_line))
    text, found = text.strip().removeprefix("+") or "1", []
    for number, terms in enumerate(ridges, 1):
        found.append(_block(terms)._replace(label="ridge" if len(ridges) == 1 else f"ridge{number}"))
    for covariate, spline in map(_read_spline, splines):
        label = "_".join(["s", *re.findall(r"\w+", covariate, re.ASCII)])
        label = label if covariate.isascii() else f"s_{len(found) + 1}"  # not every netCDF reader takes other letters
        found.append(_block(_as_one_term(covariate))._replace(label=label, spline=spline))
    return _block(text), [_without_intercept(b)._replace(kind="penalised", is_shared=is_shared) for b in found]


def _with_its_line(factor: str) -> list[str]:
    if not (call := re.fullmatch(r"s\s*\((.*)\)", factor, re.DOTALL)):
        return [factor]
    covariate, spline = _read_spline(call[1])
    return [factor] if spline.period else [_as_one_term(covariate), factor]


def _read_spline(inside: str) -> tuple[str, Spline]:
    ends = (place for place, (letter, depth) in enumerate(zip(*_masked(inside))) if letter == "," and not depth)
    end = next(ends, len(inside))
    match ast.parse(f"s(x{inside[end:]})", mode="eval").body:
        case ast.Call(args=[_], keywords=given) if inside[:end].strip():
            options = {keyword.arg: Terms.number(keyword.value) for keyword in given}
            k, period = options.pop("k", Spline().k), options.pop("period", math.inf)
            if not options and k in range(FEWEST_KNOTS, MOST_KNOTS + 1) and period > 0:
                return inside[:end].strip(), Spline(int(k), None if period == math.inf else float(period))
    raise ValueError(
        f"expected s(x), s(x, k=20) or s(x, period=24), with one covariate, a whole k from {FEWEST_KNOTS} to "
        f"{MOST_KNOTS} and a positive period, got {f's({inside})'!r:.100}."
    )


def _as_one_term(arithmetic: str) -> str:
    is_one = next(_factors(text := arithmetic.strip()), None) == slice(0, len(text)) and not text[0].isdigit()
    return text if is_one else f"I({text})"


def _without_intercept(block: Block) -> Block:
    return block._replace(drops_intercept=block.terms.has_intercept)


def _block(text: str) -> Block:
    reads: dict[str, tuple[str, int]] = {}
    shown: dict[str, str] = {}

    def placeholder(name: str, lag: int) -> str:
        if lag > _LONGEST_LAG:
            raise ValueError(f"its lag of {name!r} is past the limit of {_LONGEST_LAG:,} steps.")
        return _placeholder(name, lag, reads, shown)

    def replacement(match: re.Match[str]) -> str:
        if match[1] or match[0][0] == "`":
            return placeholder((match[1] or match[0]).strip("`"), int(match[2] or 1) if match[1] else 0)
        return match[0] if match[0][0] in "'\"" else ""

    text = re.sub(
        rf"{_LAG.pattern}|{_QUOTED.pattern}|\b(?:np|numpy)\.", replacement, _with_lags_written_out(text.strip())
    )
    if re.search(r"\blags?\(", _masked(text)[0]):
        raise ValueError(
            "expected lag(column, steps) or lags(column, count), with a column's name and a number of 1 or more. "
            "Put functions outside it, as in log(lag(y))."
        )
    if nested := re.search(r"\b(s|ridge|shared|offset)\s*\(", _masked(text)[0]):
        raise ValueError(
            f"{nested[1]}(...) must be added as a term of its own, as in 'x + {nested[1]}(w)'. It cannot be in a "
            "product, a function or a random effect."
        )
    _check_lags(sum(lag > 0 for _, lag in reads.values()))
    terms = Terms(text)
    return Block(text, {name: reads.get(name, (name, 0)) for name in terms.names}, shown, terms)


def _placeholder(name: str, lag: int, reads: dict[str, tuple[str, int]], shown: dict[str, str]) -> str:
    label = name if not lag else f"lag({name})" if lag == 1 else f"lag({name}, {lag})"
    key = next((key for key, other in shown.items() if other == label), f"_column{len(shown)}_")
    reads[key], shown[key] = (name, lag), label
    return key


def _check_lags(count: int) -> None:
    if count > MOST_LAGS:
        raise ValueError(
            f"its lags times columns come to {count:,}, past the limit of {MOST_LAGS}. Use fewer lags, or fewer "
            "columns, such as the first principal components."
        )


def _with_lags_written_out(text: str) -> str:
    _check_lags(sum(int(count[:18]) for _, count in _LAGS.findall(text)))

    def versions(factor: str) -> list[str]:
        if not (match := _LAGS.search(factor)):
            return [factor]
        return [factor.replace(match[0], f"lag({match[1]}, {lag})") for lag in range(1, int(match[2]) + 1)]

    return _spread(text, versions)


@lru_cache(maxsize=64)
def _over(block: Block, columns: tuple[str, ...]) -> Block:
    reads, shown = dict(block.reads), dict(block.shown)
    lags = {key: lag for key, (name, lag) in reads.items() if name == "y" and lag}
    _check_lags(sum(lag > 0 for _, lag in reads.values()) + len(lags) * (len(columns) - 1))
    if block.spline or block.kind == "offset":
        raise ValueError(f"a spline or an offset takes one column, but y stands for {len(columns)}. Name one of them.")
    keys = [{key: _placeholder(name, lag, reads, shown) for key, lag in lags.items()} for name in columns]

    def versions(factor: str) -> list[str]:
        return list(dict.fromkeys(_PLACEHOLDER.sub(lambda key: own.get(key[0], key[0]), factor) for own in keys))  # noqa: B023

    terms = Terms(text := _spread(block.text, versions))
    return block._replace(text=text, reads={n: reads.get(n, (n, 0)) for n in terms.names}, shown=shown, terms=terms)


def _spread(text: str, versions: Callable[[str], list[str]]) -> str:
    """With each factor replaced by the sum of its versions."""
    parts, end = [], 0
    for place in _factors(text):
        total = " + ".join(each := versions(text[place]))
        is_bare = len(each) == 1 or _is_term(text, place)  # a plain sum is read without the library
        parts += [text[end : place.start], total if is_bare else f"({total})"]
        end = place.stop
    return "".join(parts) + text[end:]


def _taken_out(function: str, text: str) -> tuple[str, list[str]]:
    """The text without the terms that are calls of this function, and what is inside each."""
    found, depths = list[str](), _masked(text)[1]
    for place in reversed(list(_factors(text))):
        call = re.fullmatch(rf"{function}\s*\((.*)\)", text[place], re.DOTALL)
        if call and call[1].strip() and not depths[place.start] and _is_term(text, place):
            found.insert(0, call[1])
            text = text[: place.start].rstrip().removesuffix("+") + text[place.stop :]
    return text, found


def _is_term(text: str, place: slice) -> bool:
    return text[: place.start].rstrip()[-1:] in ("", "+") and text[place.stop :].lstrip()[:1] in ("", "+", "-")


def _factors(text: str) -> Iterator[slice]:
    """The places of its names and calls, but for those within a call."""
    (masked, depths), end = _masked(text), 0
    while match := _FACTOR.search(masked, end):
        end = match.end()
        if match[0][-1] in "({":
            end = next((place for place in range(end, len(text)) if depths[place] < depths[end - 1]), len(text)) + 1
        yield slice(match.start(), end)


def _masked(text: str) -> tuple[str, list[int]]:
    """With whatever is quoted made a plain name; and how many brackets are open after each letter."""
    masked = _QUOTED.sub(lambda match: "_" * len(match[0]), text)
    return masked, list(_depths(masked))


def _depths(text: str) -> Iterator[int]:
    return accumulate(_BRACKETS.get(letter, 0) for letter in text)
