"""Elementwise ATen operations in terms of the instruction set. Each rule takes its operation's arguments."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ppl_hmm.tape.opcodes import Op
from ppl_hmm.tape.symbolic import Symbolic, apply, exp, log, where


def truth(x: Symbolic) -> Symbolic:
    return 1 - x.equals(0)


def truncate(x: Symbolic) -> Symbolic:
    return where(x < 0, -apply(Op.FLOOR, -x), apply(Op.FLOOR, x))


def minimum(a: Symbolic, b: Symbolic) -> Symbolic:
    return -apply(Op.MAXIMUM, -a, -b)


def power(base: Any, exponent: Any) -> Symbolic:
    if isinstance(exponent, Symbolic) or exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return apply(Op.POW, base, exponent)
    if exponent < 0:
        return 1 / power(base, -exponent)
    if exponent == 0.5:
        return apply(Op.SQRT, base)
    return base if exponent == 1 else base * power(base, exponent - 1)


def _divide(a: Symbolic, b: Any, rounding_mode: str | None = None) -> Symbolic:
    if rounding_mode is None:
        return a / b
    return truncate(a / b) if rounding_mode == "trunc" else apply(Op.FLOOR, a / b)


with torch.inference_mode(False), torch.enable_grad():  # torch's versions differ on the slope at a bound
    _IS_FLAT_AT_BOUND = not torch.autograd.grad((_zero := torch.zeros((), requires_grad=True)).clamp(min=0), _zero)[0]


def _clamp(x: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    x = x if min is None else where(x <= min if _IS_FLAT_AT_BOUND else x < min, min, x)
    return x if max is None else where(x >= max if _IS_FLAT_AT_BOUND else x > max, max, x)


def _softplus(x: Symbolic, beta: float = 1, threshold: float = 20) -> Symbolic:
    return where(x * beta > threshold, x, apply(Op.SOFTPLUS, x * beta) / beta)


def _log_sigmoid(x: Symbolic) -> Symbolic:
    return -apply(Op.SOFTPLUS, -x)


def _logit(x: Symbolic, eps: float | None = None) -> Symbolic:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _logaddexp(a: Symbolic, b: Symbolic) -> Symbolic:
    return apply(Op.MAXIMUM, a, b) + apply(Op.SOFTPLUS, -abs(where(a.equals(b), 0, a - b)))  # inf - inf is NaN


def _times_log(logarithm: Op, root: float, x: Any, y: Any) -> Symbolic:
    """Zero times a log that is not finite is zero: there y is replaced by the `root`. Elsewhere x keeps its slope."""
    y = x.like(y) if isinstance(x, Symbolic) else y
    with_finite_log = where((y > root - 1) * (y < math.inf), y, root)
    return x * apply(logarithm, where(y.like(x).equals(0), with_finite_log, y))


def _nan_to_num(x: Symbolic, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Symbolic:
    largest = math.nextafter(math.inf, 0)
    x = where(x.equals(x), x, nan or 0)
    x = where(x.equals(math.inf), largest if posinf is None else posinf, x)
    return where(x.equals(-math.inf), -largest if neginf is None else neginf, x)


def _elu(x: Symbolic, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbolic:
    return scale * where(x > 0, x, alpha * apply(Op.EXPM1, _clamp(x, max=0) * input_scale))


_PRIMITIVES = "neg maximum where exp log sqrt log1p expm1 sigmoid tanh lgamma erf erfc sin cos atan2 floor"

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, Op[name.upper()]) for name in _PRIMITIVES.split()},
    **{name: getattr(operator, name) for name in ("mul", "abs", "lt", "le", "gt", "ge")},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda a, b: a - b * _divide(a, b, "floor"),
    "fmod": lambda a, b: a - b * _divide(a, b, "trunc"),
    "reciprocal": lambda x: 1 / x,
    "pow": power,
    "rsqrt": lambda x: power(x, -0.5),
    "hypot": lambda a, b: power(a * a + b * b, 0.5),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "eq": Symbolic.equals,
    "ne": lambda a, b: 1 - a.equals(b),
    "isnan": lambda x: 1 - x.equals(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda a, b: truth(a) * truth(a.like(b)),
    "logical_or": lambda a, b: 1 - a.equals(0) * a.like(b).equals(0),
    "logical_xor": lambda a, b: a.equals(0).equals(truth(a.like(b))),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda x, value: x.like(value),
    "zero": lambda x: x.like(0),
    "nan_to_num": _nan_to_num,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, bound: _clamp(x, max=bound),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "sign": lambda x: (x > 0) - (x < 0),
    "ceil": lambda x: -apply(Op.FLOOR, -x),
    "trunc": truncate,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, slope * x),
    "elu": _elu,
    "silu": lambda x: x * apply(Op.SIGMOID, x),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x),),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "xlogy": partial(_times_log, Op.LOG, 1),
    "special_xlog1py": partial(_times_log, Op.LOG1P, 0),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "exp2": lambda x: exp(x * math.log(2)),
    "mvlgamma": lambda x, p: sum(apply(Op.LGAMMA, x - i / 2) + i / 2 * math.log(math.pi) for i in range(p)),
    "tan": lambda x: apply(Op.SIN, x) / apply(Op.COS, x),
    "atan": lambda x: apply(Op.ATAN2, x, 1),
    "asin": lambda x: apply(Op.ATAN2, x, power((1 - x) * (1 + x), 0.5)),
    "acos": lambda x: apply(Op.ATAN2, power((1 - x) * (1 + x), 0.5), x),
    "sinh": lambda x: (apply(Op.EXPM1, x) - apply(Op.EXPM1, -x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "atanh": lambda x: (apply(Op.LOG1P, x) - apply(Op.LOG1P, -x)) / 2,
}
