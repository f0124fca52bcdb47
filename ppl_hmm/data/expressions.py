"""What a formula may say, and the values of its factors.

The library would run a factor as Python. It is given only their values, which are worked out here without `eval`.
"""

import ast
import math
import operator
import re
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

MOST_COLUMNS = 10**4
DEEPEST = 100  # brackets within brackets, or factors in one term

_NUMPY = {name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "log1p", "pi", "sin", "sqrt", "tanh")}
_MOST_DEGREES = 200
_BASES = ("bs", "cc", "cr", "poly")
_BOUNDS, _MOMENTS = {"knots", "lower_bound", "upper_bound"}, {"center", "ddof", "scale"}
_LEARNS = {  # what each of the library's transforms keeps of its first data
    **dict.fromkeys(("cc", "cr"), _BOUNDS | {"constraints", "cyclic"}),
    **dict.fromkeys(("center", "scale", "standardize"), _MOMENTS),
    **{"bs": _BOUNDS, "poly": {"alpha", "norms2"}},
}
_TRANSFORMS = (*_BASES, "C", "I", "center", "log10", "log2", "scale", "standardize")
_CONTRASTS = ("Diff", "Helmert", "Poly", "Sum", "Treatment")
_OF_NUMBERS: dict[str, Any] = _NUMPY | {"I": lambda number: number, "log10": np.log10, "log2": np.log2}
_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
}
_COMPARISONS: dict[type, Any] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt},
    **{ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}

States = dict[str, dict[Any, Any]]  # by the text of each call, what it has learned


class Learner(NamedTuple):
    """A call that learns from its first data, such as `center(x)`."""

    factor: str
    entries: set[str]  # of its state


class Terms:
    """The checked terms of a formula, without its random effects. An error's message does not name the formula."""

    def __init__(self, text: str) -> None:
        self.names: list[str] = []  # of the columns that are read
        self.numeric: set[str] = set()  # those that are computed with
        self.widths: dict[str, int] = {}  # the columns that each factor gives, as far as its text tells
        self.learners: dict[str, Learner] = {}  # by their text
        self._factor = "1"  # that is being checked
        parts = [part.strip() for part in text.split("+")]
        self.is_plain = all(part.isidentifier() or part == "1" for part in parts)  # a sum of columns
        if self.is_plain:
            self.names = [part for part in dict.fromkeys(parts) if part != "1"]
            self._terms, self.widths = [[name] for name in ("1", *self.names)], dict.fromkeys(("1", *self.names), 1)
            return
        self._terms = _multiplied_out(text)
        for factor in dict.fromkeys(factor for term in self._terms for factor in term):
            self.widths[factor], self._factor = 1, factor
            if isinstance(tree := _parsed(factor), ast.Name):
                self.names.append(tree.id)
            else:
                with np.errstate(all="ignore"):
                    self._constant(tree, is_numeric=False)
        if self.width({}) > MOST_COLUMNS:
            raise ValueError(f"it multiplies out to too many terms, past the limit of {MOST_COLUMNS:,}.")

    @classmethod
    def number(cls, node: ast.expr) -> float:
        """The value of arithmetic on numbers alone, or NaN."""
        with np.errstate(all="ignore"):
            value = cls("1")._constant(node)
        return math.nan if value is None else value

    @property
    def has_intercept(self) -> bool:
        return self._terms[:1] == [["1"]]

    def width(self, levels: Mapping[str, int]) -> int:
        """No fewer than the design's columns, given how many levels some factors have."""
        return sum(math.prod(levels.get(factor, self.widths[factor]) for factor in term) for term in self._terms)

    def is_bare(self, name: str) -> bool:
        """Whether a placeholder is a term by itself, and in no other. A title would not tell: that of 2:x is x."""
        return [term for term in self._terms if any(name in factor for factor in term)] == [[name]]

    def titles(self) -> list[str]:
        """Of the design's columns, if every factor is one column of numbers."""
        return ["Intercept" if term == ["1"] else ":".join(term) for term in self._terms]

    @np.errstate(all="ignore")
    def products(self, columns: dict[str, np.ndarray], count: int) -> np.ndarray | None:
        """Those columns, or None if the library must say why not."""
        if self.learners:
            return None
        names = {key: v.astype(float) if v.dtype.kind in "iu" else v for key, v in columns.items()} | {"1": 1.0}
        matrix = np.empty((count, len(self._terms)))
        try:
            for place, term in enumerate(self._terms):
                factors = [names[f] if f in names else _value(_parsed(f), names, _OF_NUMBERS, {}) for f in term]
                matrix[:, place] = reduce(operator.mul, factors)
        except (ArithmeticError, KeyError, TypeError, ValueError):
            return None
        return matrix

    def values(self, columns: Mapping[str, Any], states: States) -> dict[str, Any]:
        """Each factor's, by its text. What the `states` lack is learned, and added to them."""
        from formulaic.transforms import TRANSFORMS

        known = {name: TRANSFORMS[name] for name in (*_TRANSFORMS, *_CONTRASTS)} | _OF_NUMBERS
        return {f: columns[f] if f in columns else _value(_parsed(f), columns, known, states) for f in self.widths}

    def categories(self) -> dict[str, str]:
        """The column behind each factor that is a bare column or C(column)."""
        matches = [re.fullmatch(r"(\w+)|C\((\w+)(?:,.*)?\)", factor) for factor in self.widths]
        return {match[0]: name for match in matches if match and (name := match[1] or match[2]) in self.names}

    def _constant(self, node: ast.expr, is_numeric: bool = True) -> Any:
        """The value of arithmetic on numbers alone, or None where it reads a column."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return _bounded(node, _OF_NUMBERS["I"], number)
            case ast.Name(id="pi"):
                return math.pi
            case ast.Name(id=name):
                self.names.append(name)
                self.numeric |= {name} if is_numeric else set()
                return None
            case ast.UnaryOp() | ast.BinOp() if type(node.op) in _OPERATORS:
                sides = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
                values = [self._constant(side) for side in sides]
                return None if None in values else _bounded(node, _OPERATORS[type(node.op)], *values)
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                sides = [side for side in (left, right) if not _is_text(side)]
                is_numeric = len(sides) == 2 and not all(isinstance(side, ast.Name) for side in sides)
                if None in [self._constant(side, is_numeric) for side in sides]:
                    return None
            case ast.Call(func=ast.Name(id=name), args=[first], keywords=[]) if name in _OF_NUMBERS:
                value = self._constant(first, is_numeric or name != "I")
                return None if value is None else _bounded(node, _OF_NUMBERS[name], value)
            case ast.Call(func=ast.Name(id=name), args=[first, *others]) if name in _TRANSFORMS:
                for key, option in [("df", other) for other in others] + [(k.arg, k.value) for k in node.keywords]:
                    if key is None or key.startswith("_"):  # the library's own, such as `_state`
                        raise _unknown(node)
                    self._option(option, is_size=name in _BASES and key in ("df", "degree"))
                if name in _LEARNS:
                    self.learners[ast.unparse(node)] = Learner(self._factor, set() if _is_raw(node) else _LEARNS[name])
                if self._constant(first, is_numeric or name != "C") is None:
                    return None
        raise _unknown(node)

    def _option(self, node: ast.expr, is_size: bool = False) -> None:
        """A later argument of a function, such as a number of knots, a list of levels or a contrast."""
        width = 1
        match node:
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                width = len(parts)
            case ast.Call(func=ast.Name(id=name)) if name in _CONTRASTS and all(k.arg for k in node.keywords):
                parts = [*node.args, *[keyword.value for keyword in node.keywords]]
            case _ if _is_text(node) or ast.unparse(node) in ("None", *_CONTRASTS):
                parts = []
            case _:
                if (value := self._constant(node)) is None:
                    raise _unknown(node)
                if is_size and not value <= _MOST_DEGREES:
                    raise ValueError(f"expected a df or degree of at most {_MOST_DEGREES}, got {value:g}.")
                parts, width = [], int(max(value, 1)) if is_size else 1
        self.widths[self._factor] = max(self.widths[self._factor], width)
        for part in parts:
            self._option(part)


@lru_cache(maxsize=1024)
def _parsed(factor: str) -> ast.expr:
    return ast.parse(factor, mode="eval").body


def _value(tree: ast.expr, columns: Mapping[str, Any], known: Mapping[str, Any], states: States) -> Any:
    """Of a factor that `Terms` has checked. Calls with the same text share one state."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name(id=name):
                return columns[name] if name in columns else known[name]
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.Compare(ops=[op], comparators=[right]):
                return _COMPARISONS[type(op)](value(node.left), value(right))
            case ast.Call(func=ast.Name(id=name)):
                options = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
                state = {"_state": states.setdefault(ast.unparse(node), {})} if name in _LEARNS else {}
                return known[name](*map(value, node.args), **options, **state)
            case ast.List():
                return list(map(value, node.elts))
            case ast.Tuple():
                return tuple(map(value, node.elts))
        raise _unknown(node)

    return value(tree)


def _is_raw(call: Any) -> bool:
    """Whether it is a `poly` of plain powers, which learns nothing."""
    given = [*call.args[2:], *[keyword.value for keyword in call.keywords if keyword.arg == "raw"]]
    return call.func.id == "poly" and any(_value(option, {}, _OF_NUMBERS, {}) for option in given)


def _is_text(node: ast.expr) -> bool:
    if not isinstance(node, ast.Constant) or not isinstance(node.value, str):
        return False
    # The library finds the ends of text by its own rules, and these characters could set them apart from Python's.
    if re.search(r'["`\\]', ast.unparse(node)):
        raise ValueError(
            f"expected text without quotes or backslashes inside it, got {node.value!r}. "
            "Compute that term as a column of the frame."
        )
    return True


def _unknown(node: ast.expr) -> ValueError:
    return ValueError(
        f"expected columns, arithmetic, lag(column, steps) and {[*_NUMPY, *_TRANSFORMS, *_CONTRASTS]}, got "
        f"{ast.unparse(node)!r:.100}. Compute anything else as a column of the frame."
    )


def _bounded(node: ast.expr, function: Any, *numbers: Any) -> Any:
    """Python's whole numbers have no limit, so 9 ** 9 ** 9 would run for hours."""
    try:
        if (function is not operator.pow or abs(numbers[1]) <= 1000) and abs(value := function(*numbers)) < 1e150:
            return value
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ValueError(f"expected {ast.unparse(node)!r:.100} to be a finite number below 1e150.")


def _multiplied_out(text: str) -> list[list[str]]:
    """Each term's factors."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    try:
        _check_size(DefaultFormulaParser().get_ast(text))
        return [[factor.expr for factor in term.factors] for term in looked_up(text)]
    except FormulaicError as error:
        raise SyntaxError(error) from None


@lru_cache(maxsize=256)
def looked_up(text: str) -> Any:
    """The library's formula, which looks each factor up by its text where it would have run it."""
    from formulaic import Formula

    formula: Any = Formula(text)
    for term in formula:
        for factor in term.factors:
            if factor.eval_method is factor.EvalMethod.PYTHON:
                factor.eval_method = factor.EvalMethod.LOOKUP
    return formula


def _check_size(tree: Any) -> None:
    """Bound the terms that the library's syntax tree multiplies out to, and the factors in each, before it does so."""
    nodes, found = [tree], dict[int, tuple[float, float]]()
    for node in nodes:  # a long sum is too deep for recursion
        nodes.extend(getattr(node, "args", ()))
    for node in reversed(nodes):
        sizes, orders = ([found[id(part)][place] for part in getattr(node, "args", ())] for place in (0, 1))
        count, order = sum(sizes) or 1, max(orders, default=1)
        match symbol := node.operator.symbol if sizes else None:
            case ":" | "*":
                count, order = math.prod(sizes) + count * (symbol == "*"), sum(orders)
            case "/" | "in":  # all the factors of the outer side are joined to each term of the inner
                outer = int(symbol == "in")
                order = max(sizes[outer], orders[outer]) + orders[1 - outer]
            case "**" | "^":
                power = getattr(node.args[1], "token", "")
                count = max(sizes[0], 2) ** int(power) if re.fullmatch("[1-9][0-9]?", power) else math.inf
        if count > MOST_COLUMNS:
            raise ValueError(
                "it multiplies out to too many terms, or has a power that is not a small whole number. "
                "For a power of a column, write I(x ** 2)."
            )
        if order > DEEPEST:
            raise ValueError(f"it is nested too deeply, past the limit of {DEEPEST} factors in one term.")
        found[id(node)] = count, order
