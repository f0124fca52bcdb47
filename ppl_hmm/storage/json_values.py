"""Names, arrays and distributions, to and from plain JSON values."""

import datetime
import decimal
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch.distributions import Distribution, constraints, transforms

from ppl_hmm.model import default_priors, priors
from ppl_hmm.model.transitions import sticky_hdp

Classes = Mapping[str, type]  # the distributions that a file may name

MOST_SIZE = 10**4  # of any count in a file that sizes an array which the file does not itself hold
_MOST_ENTRIES = 2**24  # of a prior that the file does not itself hold


def _zoned(value: Any) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None)]


def _timestamp(parts: list[Any]) -> pd.Timestamp:
    return pd.Timestamp(str(parts[0])) if parts[1] is None else pd.Timestamp(str(parts[0])).tz_convert(str(parts[1]))


# By its tag in a file: each kind of name, how it is written, and how it is read.
_NAMES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "tuple": (tuple, lambda name: write_names(name), lambda parts: tuple(read_names(parts))),
    "frozenset": (frozenset, lambda name: write_names(sorted(name, key=repr)), lambda p: frozenset(read_names(p))),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, lambda text: decimal.Decimal(str(text))),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "datetime": (datetime.datetime, _zoned, lambda parts: _timestamp(parts).to_pydatetime()),
    "timestamp": (pd.Timestamp, _zoned, _timestamp),
    "timedelta": (pd.Timedelta, lambda name: name.value, lambda value: pd.Timedelta(int(value))),
    "period": (pd.Period, lambda name: [name.ordinal, name.freqstr], lambda p: pd.Period(ordinal=p[0], freq=p[1])),
    "interval": (
        pd.Interval,
        lambda name: write_names([name.left, name.right, name.closed]),
        lambda parts: pd.Interval(*read_names(parts)),
    ),
}


def write_names(names: Any) -> list[Any]:
    return [_write_name(name.item() if isinstance(name, np.generic) else name) for name in names]


def _write_name(name: Any) -> Any:
    if name is None or type(name) in (str, int, bool) or (type(name) is float and math.isfinite(name)):
        return name
    for tag, (kind, write, _) in _NAMES.items():
        if type(name) is kind:
            return {tag: write(name)}
    raise TypeError(
        f"The name {name!r} is a {type(name).__name__}, which a file cannot hold. Use strings, numbers, or any of "
        f"{list(_NAMES)}."
    )


def read_names(stored: Any) -> list[Any]:
    names = []
    for name in expect(stored, list):
        if isinstance(name, dict):
            ((tag, value),) = name.items()
            name = choose("kind of name", tag, _NAMES)[2](value)
        names.append(expect(name, Hashable))
    return names


def expect(stored: Any, kind: Any) -> Any:
    if not isinstance(stored, kind):
        raise ValueError(f"expected a {kind.__name__}, got {stored!r:.60}")
    return stored


def choose(what: str, name: Any, known: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{name!r:.60} is no {what} that this release knows")
    return known[name]


def write_array(values: Any) -> Any:
    """Nested lists, with null for NaN. Python writes each float in the fewest digits that read back exactly."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    infinite = np.where(array > 0, "inf", "-inf").astype(object)
    return np.where(np.isnan(array), None, np.where(np.isinf(array), infinite, array.astype(object))).tolist()  # type: ignore[call-overload]


def read_array(stored: Any) -> np.ndarray:
    return np.array(stored, np.float64)


@cache
def known_distributions() -> dict[str, type]:
    """Those of torch, of Pyro and of this package. Pyro's extend torch's of the same name."""
    return {
        kind.__name__: kind
        for module in (torch.distributions, dist, priors, default_priors, sticky_hdp)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Distribution) and not kind.__name__.startswith("_")
    }


def write_class(kind: type) -> str:
    """A class of the user's own is marked, so that it is never taken for a known one of the same name."""
    is_known = kind in (known_distributions().get(kind.__name__), getattr(torch.distributions, kind.__name__, None))
    return kind.__name__ if is_known else f"own.{kind.__name__}"


def read_class(name: Any, classes: Classes) -> type:
    if isinstance(name, str) and name.startswith("own.") and name not in classes:
        raise ValueError(
            f"it uses {name[4:]!r:.60}, a class that is not Pyro's or this package's, and a file holds no code. "
            "Pass the class, as in load(path, distributions=[...])"
        )
    return choose("distribution", name, classes)


_TRANSFORMS = {
    f"{name}Transform": getattr(transforms, f"{name}Transform")
    for name in ("Abs", "Affine", "Compose", "Exp", "Power", "Sigmoid", "Softplus", "Tanh")
} | {"OrderedTransform": dist.transforms.OrderedTransform}
_CONSTRAINTS = {
    name: getattr(constraints, name) for name in ("real", "real_vector", "positive", "simplex", "unit_interval")
}
_DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "int64", "int32", "bool")}
_HELD_AS = {"base_distribution": "base_dist", "mask": "_mask"}
_NOT_STORED = ("self", "validate_args", "cache_size", "args", "kwargs")


def write_argument(value: Any) -> Any:
    """A distribution, or anything that one is made of."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.number):
        return {"number": write_array(float(value))}
    if isinstance(value, torch.Tensor):
        return {"tensor": write_array(value.detach().cpu().numpy()), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, list | tuple):
        return [write_argument(part) for part in value]
    if isinstance(value, Distribution):
        return {"distribution": write_class(type(value)), "arguments": _arguments_of(value)}
    if type(value) in _TRANSFORMS.values():
        return {"transform": type(value).__name__, "arguments": _arguments_of(value)}
    for name, constraint in _CONSTRAINTS.items():
        if value is constraint:
            return {"constraint": name}
    raise TypeError(f"A prior is made with {value!r:.80}, which a file cannot hold. Use a prior of numbers alone.")


def _arguments_of(made: Any) -> dict[str, Any]:
    """What its constructor was given. Of alternatives, such as probs and logits, it holds the given one first."""
    accepted = {k: p for k, p in inspect.signature(type(made).__init__).parameters.items() if k not in _NOT_STORED}
    holder = vars(made).get("_categorical", made)
    optional = [
        name for name, p in accepted.items() if p.default is None and name in getattr(made, "arg_constraints", ())
    ]
    given = next((name for name in vars(holder) if name in optional), None)
    found = {}
    for name in accepted:
        if name == given or name not in optional or given is None:
            if not hasattr(made, held := _HELD_AS.get(name, name)):
                raise TypeError(
                    f"{type(made).__name__} has no attribute for its argument {name!r}, so a file cannot hold it."
                )
            found[name] = write_argument(getattr(made, held))
    return found


def read_argument(stored: Any, classes: Classes) -> Any:
    if isinstance(stored, list):
        parts = [read_argument(part, classes) for part in stored]
        if not all(isinstance(part, int) for part in parts):
            return parts
        _check_entries(parts)
        return torch.Size(parts)
    if not isinstance(stored, dict):
        return stored
    if "number" in stored:
        return float(stored["number"])
    if "tensor" in stored:
        return torch.tensor(read_array(stored["tensor"])).to(choose("dtype", stored["dtype"], _DTYPES))
    if "constraint" in stored:
        return choose("constraint", stored["constraint"], _CONSTRAINTS)
    arguments = {name: read_argument(value, classes) for name, value in expect(stored["arguments"], dict).items()}
    _check_sizes(arguments)
    if "transform" in stored:
        for value in arguments.values():  # transforms check nothing themselves
            for part in value if isinstance(value, list) and "parts" in arguments else [value]:
                if not isinstance(part, int | float | torch.Tensor | transforms.Transform):
                    raise ValueError(f"a transform is made with {part!r:.60}, which is no number")
        return choose("transform", stored["transform"], _TRANSFORMS)(**arguments)
    made = read_class(stored["distribution"], classes)(**arguments)
    if isinstance(made, torch.distributions.Categorical):  # normalising them once more may have moved a last bit
        given = arguments.get("probs", arguments.get("logits"))
        made._param.copy_(given if torch.allclose(given, made._param) else made._param)
    return made


def _check_sizes(arguments: dict[str, Any]) -> None:
    """A constructor broadcasts its arguments, and some add a dimension: LKJ's `dim`, or a low-rank factor's square."""
    shapes = [tuple(value.shape) for value in arguments.values() if torch.is_tensor(value)]
    counts = [abs(value) for name, value in arguments.items() if type(value) is int and name != "total_count"]
    if max(counts, default=0) > MOST_SIZE:
        raise ValueError(f"a prior asks for a size past {MOST_SIZE}")
    shape = tuple(max(axis) for axis in zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1))[::-1]
    if (shape := (*shape, *counts, *shape[-1:] * ("cov_factor" in arguments))) not in shapes:
        _check_entries(shape)


def _check_entries(shape: Any) -> None:
    if math.prod(max(size, 1) for size in shape) > _MOST_ENTRIES:
        raise ValueError(f"a prior asks for more than {_MOST_ENTRIES:,} entries")
