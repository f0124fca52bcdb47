"""Run a program once, and keep each site's score as an expression of the unknowns and of the hidden states."""

import copy
import inspect
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions.distribution import COERCIONS
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import as_observed
from ppl_hmm.chain.fixing import ParamSetter
from ppl_hmm.chain.running import Message, base_of, bounded_log_prob, has_custom_log_prob, support_of
from ppl_hmm.graphs.dependence import BLIND, SHAPED_BY_VALUES, tensors_in
from ppl_hmm.graphs.expressions import Built, Expressions, Node
from ppl_hmm.graphs.site_scores import is_new_variable, log_probs_of_states, states_of

_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_fill_", "masked_fill_"}
_RESIZES = {"expand", "narrow", "new_ones", "new_zeros", "repeat", "repeat_interleave", "split", "tile", "topk"}
_PLAIN = (Node, Built, bool, int, float, type(None))


class NotOneChain(ValueError):
    """The hidden sites cannot be strung into chains over one set of states."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"model: {cause}. ph.log_likelihood may still give the program's total, and ph.FactorGraph.from_program "
            "its marginals and best assignment."
        )


@dataclass
class Statement:
    """One sample site."""

    name: str
    batch: tuple[int, ...]
    plates: dict[str, int]  # the dimension of each, counted from the right of `batch`
    score: Node  # of a hidden site, its states' (..., K); else the masked log density, in the shape `batch`
    states: int = 0  # if it is hidden
    is_log: bool = True  # else the score is a Categorical's `probs`, as they were given
    present: Any = True  # False, in an array that broadcasts to `batch`, where a constant mask hides an element
    value: Any = None  # an array of what it observes
    event: tuple[int, ...] = ()
    built: Built | None = None  # its distribution, if that and `present` are all that score a constant `value`
    gaps: tuple[Tensor, Tensor] | None = None  # where the value is not NaN, and the value with those filled in

    @property
    def parents(self) -> frozenset[str]:
        return self.score.hidden


class _Recorder(TorchFunctionMode):
    """Gives a node to each tensor that is computed from an unknown or a state."""

    def __init__(self, expressions: Expressions) -> None:
        super().__init__()
        self.expressions = expressions
        self.escaped: tuple[str, str] | None = None  # a state whose value has reached Python, and how
        self.branches = False  # whether an unknown's has
        # By id, with the tensor itself so that the id stays its own, and with how often it had been written to.
        self._followed: dict[int, tuple[Tensor, Node, int]] = {}
        self._constants: dict[int, tuple[Tensor, Node, int]] = {}

    def follow(self, tensor: Tensor, node: Node) -> Tensor:
        self._followed[id(tensor)] = tensor, node, _compat.write_count(tensor)
        return tensor

    def _is_followed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._followed or id(_compat.viewed_by(tensor)) in self._followed

    def nodes(self, value: Any) -> Any:
        """Nested arguments, with a node for each array."""
        if isinstance(value, Tensor | np.ndarray):
            with _compat.without_function_modes():
                return self._node(torch.as_tensor(value))
        if type(value) in (list, tuple):
            return type(value)(map(self.nodes, value))
        if type(value) is slice:
            return slice(*[end if end is None else int(end) for end in (value.start, value.stop, value.step)])
        return {key: self.nodes(part) for key, part in value.items()} if type(value) is dict else value

    def _node(self, tensor: Tensor) -> Node:
        writes, whole = _compat.write_count(tensor), _compat.viewed_by(tensor)
        known = self._followed.get(id(tensor))
        if (known is None or known[2] != writes) and whole is not tensor and id(whole) in self._followed:
            places = self.expressions.constant(_places(tensor, whole))
            return self.expressions.call(tensor.shape, _taken, (self._followed[id(whole)][1], places))
        if known is None and ((known := self._constants.get(id(tensor))) is None or known[2] != writes):
            known = self._constants[id(tensor)] = tensor, self.expressions.constant(tensor), writes
        return known[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            func, args = getattr, (args[0], func.__self__.__name__)
        elif name in BLIND:
            return func(*args, **kwargs)
        inputs = tensors_in((args, *kwargs.values()))
        with _compat.without_function_modes():
            if is_followed := any(map(self._is_followed, inputs)):
                before = [(_compat.write_count(tensor), self._node(tensor)) for tensor in inputs]
                given = self.nodes((args, kwargs))
                whole = self._node(_compat.viewed_by(inputs[0])) if _may_write(name) else None
        result = func(*args, **kwargs)
        if not is_followed:
            return result
        with _compat.without_function_modes():
            outputs = tensors_in((result,))
            written = [place for place, each in enumerate(inputs) if _compat.write_count(each) != before[place][0]]
            if written:
                self._write(inputs[written[0]], whole, self._changed(func, given, before[written[0]][1]))
            elif not outputs or name in SHAPED_BY_VALUES:
                self._escape(inputs, name)
            self._escape(tensors_in(_sizing(name, args, kwargs)), name)
            for part, output in enumerate(outputs):
                if not any(output is tensor for tensor in inputs):  # `constant.type_as(z)` is the constant itself
                    self._note(output, func, given, None if output is result else part)
        return result

    def _note(self, output: Tensor, func: Any, given: Any, part: int | None) -> None:
        args, kwargs = given
        if func is torch.broadcast_tensors:  # each result depends on its own argument alone
            func, args, part = torch.broadcast_to, (args[part], output.shape), None
        elif func.__name__ == "unbind":  # or each result would compute all the others
            func, args, kwargs, part = torch.select, (args[0], (*args, kwargs.get("dim", 0))[1], part), {}, None
        self.follow(output, self.expressions.call(output.shape, func, args, kwargs, part))

    def _changed(self, func: Any, given: Any, target: Node) -> Node:
        args, kwargs = given
        if "out" in kwargs:
            return self.expressions.call(target.shape, func, args, {k: v for k, v in kwargs.items() if k != "out"})
        if func.__name__ in _SCATTERS:  # vmap has rules only for their twins that make a copy
            return self.expressions.call(target.shape, getattr(Tensor, func.__name__[:-1]), args, kwargs)
        return self.expressions.call(target.shape, _on_a_copy, (func, *args), kwargs)

    def _write(self, target: Tensor, before: Node | None, changed: Node) -> None:
        """A write through a view shows in the whole, from which its other views are then taken."""
        if (whole := _compat.viewed_by(target)) is not target and before is not None:
            places = self.expressions.constant(_places(target, whole))
            self.follow(whole, self.expressions.call(whole.shape, _put, (before, places, changed)))
        self.follow(target, changed)

    def _escape(self, tensors: list[Tensor], how: str) -> None:
        for node in map(self._node, filter(self._is_followed, tensors)):
            self.branches |= not node.hidden
            self.escaped = self.escaped or ((min(node.hidden), how) if node.hidden else None)


def _may_write(name: str) -> bool:
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _sizing(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments whose values decide a shape or the ends of a slice, which an expression holds as they were."""
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        selects = [own for own in indices if name == "__getitem__" and getattr(own, "dtype", None) == torch.bool]
        return [*selects, *[own for own in indices if type(own) is slice]]
    if name in ("full", "unique_consecutive") or (name == "where" and len(args) + len(kwargs) == 1):
        return args[:1]
    return (*args[1:], *kwargs.values()) if name in _RESIZES else ()


def _places(view: Tensor, whole: Tensor) -> Tensor:
    """Where each entry of a view lies in the flattened whole."""
    memory = torch.arange(whole.untyped_storage().nbytes() // whole.element_size(), device=whole.device)
    own, all_ = (memory.as_strided(each.shape, each.stride(), each.storage_offset()) for each in (view, whole))
    return memory.index_put((all_.flatten(),), memory[: whole.numel()])[own]


def _taken(whole: Tensor, places: Tensor) -> Tensor:
    return whole.flatten()[places]


def _put(whole: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return whole.flatten().index_put((places.flatten(),), values.flatten()).reshape(whole.shape)


def _on_a_copy(func: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = target.clone()
    for other in tensors_in((args, *kwargs.values())):  # under vmap, a target needs every batch that it is sent
        target = target + torch.zeros_like(other).sum().to(target.dtype)
    func(target, *args, **kwargs)
    return target


def _in_state(support: Tensor, state: Tensor, shape: tuple[int, ...]) -> Tensor:
    return support[state].expand(shape)


def _density(fn: Any, value: Tensor, mask: Any, scale: Any, batch: tuple[int, ...]) -> Tensor:
    density = bounded_log_prob(fn, value).double()
    density = density if mask is None else torch.where(torch.as_tensor(mask), density, 0.0)
    return (density if isinstance(scale, int | float) and scale == 1 else density * scale).expand(batch)


def _log_probs(fn: Any, support: Tensor) -> Tensor:
    return log_probs_of_states("", base_of(fn), support).double()


@cache
def _parameters(kind: type) -> list[str]:
    return list(inspect.signature(kind.__init__).parameters)[1:]  # type: ignore[misc]


def as_given(value: Tensor) -> Tensor:
    """An unknown's value, as the expressions take it."""
    return value.double() if value.is_floating_point() else value


class Recording(ParamSetter):
    """The `statements` of one run, but for those of the sites `outside`, which the caller scores.

    With `is_narrow`, a hidden site's value has size 1 in its plates, as under Pyro's enumeration. What then comes out
    with size 1 is the same for all the sequences.
    """

    def __init__(
        self, program: Callable[[], Any], values: Mapping[str, Tensor], outside: Collection[str], is_narrow: bool
    ) -> None:
        super().__init__()
        self._values, self._outside, self._is_narrow = values, outside, is_narrow
        self.expressions, self.statements = Expressions(), dict[str, Statement]()
        self._recorder, self._thread = _Recorder(self.expressions), threading.get_ident()
        self._unknowns: dict[str, Tensor] = {}
        self._built: dict[int, tuple[Any, Built]] = {}
        COERCIONS.append(self._build)
        try:
            with self._recorder, self, _compat.own_validation_default(False), _compat.unbroadcast_sites():
                program()
        finally:
            COERCIONS.remove(self._build)
        self.branches_on_values, self.escapes = self._recorder.branches, self._recorder.escaped is not None

    def _build(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Construct a distribution, and note its arguments."""
        if threading.get_ident() != self._thread or not kind.__module__.startswith("pyro.distributions."):
            return None
        given = dict(zip(_parameters(kind), args)) | kwargs
        if given.pop("validate_args", None):  # a check would look like a branch
            args, kwargs = (), given
        fn = type.__call__(kind, *args, **kwargs)
        for name, value in given.items():
            if isinstance(value, int | float) and name in fn.arg_constraints:
                with _compat.without_function_modes():
                    value = torch.tensor(value, dtype=torch.float64)
            given[name] = self._described(value) or self._recorder.nodes(value)
        if all(type(value) in _PLAIN for value in given.values()):
            self._built[id(fn)] = fn, Built(kind, {name: value for name, value in given.items() if value is not None})
        return fn

    def _described(self, fn: Any) -> Built | None:
        return self._built[id(fn)][1] if id(fn) in self._built and not has_custom_log_prob(fn) else None

    def _unknown(self, name: str) -> Tensor:
        if name not in self._unknowns:
            value = as_given(self._values[name]).clone()
            self._unknowns[name] = self._recorder.follow(value, Node(tuple(value.shape), name=name))
        return self._unknowns[name]

    def _pyro_param(self, site: Message) -> None:
        if site["name"] in self._values:
            self.set_param(site, self._unknown(site["name"]))

    def _pyro_sample(self, site: Message) -> None:
        name = site["name"]
        if not is_new_variable(site, self.statements):
            return
        site["done"] = True
        if name in self._values:
            site["value"] = self._unknown(name)
        if name in self._outside and not self.statements:
            return
        if self._recorder.escaped:
            state, how = self._recorder.escaped
            raise NotOneChain(
                f"the state {state!r} reaches Python, through {_ESCAPES.get(how, how)}, so {name!r} and every later "
                "site may depend on it. Index a tensor, or use torch.where"
            )
        frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        shapes = [site["fn"].batch_shape, *[(frame.size, *[1] * (-frame.dim - 1)) for frame in frames]]
        read = self._hidden if site["value"] is None else self._observed
        statement = read(site, np.broadcast_shapes(*shapes), {frame.name: frame.dim for frame in frames})
        if name not in self._outside:
            self.statements[name] = statement
        elif statement.parents:
            raise ValueError(
                f"Site {name!r} is an unknown whose distribution depends on the hidden state "
                f"{min(statement.parents)!r}. Only observed sites may: give it obs=, or draw it once for each state "
                "before the loop."
            )
        if (statement.states or statement.parents) and (torch.is_tensor(site["scale"]) or site["scale"] != 1):
            raise ValueError(
                f"Site {name!r} lies in poutine.scale, which could weight its sequence or temper its states. Remove "
                "that, or use ph.hidden_chain with Sequences(weights=...)."
            )

    def _score(self, shape: tuple[int, ...], function: Callable[..., Tensor], fn: Any, *args: Any) -> Node:
        """`function(fn, *args)`. A distribution that cannot be built again is run now, and its operations kept."""
        recorder = self._recorder
        if built := self._described(fn):
            return self.expressions.call(shape, function, (built, *recorder.nodes(args)))
        _compat.set_validation(fn := copy.copy(fn), False)
        node = recorder.nodes(function(fn, *args))
        if not recorder.escaped:
            return node
        # Its own log_prob branches on a state, so it must run in each. Whatever else it reads is only good for now.
        recorder.escaped, recorder.branches = None, True
        return self.expressions.call(shape, _with_fields, (function, fn, *recorder.nodes((_fields(fn), *args))))

    def _present(self, mask: Any) -> Any:
        if not torch.is_tensor(mask):
            return mask is None or bool(mask)
        known = self._recorder.nodes(mask).value
        return True if known is None else known.numpy(force=True)

    def _hidden(self, site: Message, batch: tuple[int, ...], plates: dict[str, int]) -> Statement:
        name, fn = site["name"], site["fn"]
        free = [size for dim, size in enumerate(batch, -len(batch)) if dim not in plates.values()]
        if np.prod(free) * fn.event_shape.numel() > base_of(fn).event_shape.numel():
            shape = (*batch, *fn.event_shape)
            raise NotOneChain(f"site {name!r} holds states of shape {shape} that no pyro.plate declares independent")
        support, built = states_of(name, base_of(fn)), self._described(fn)
        shape = (*[1 if self._is_narrow else size for size in batch], *fn.event_shape)
        state = (self._recorder.nodes(support), self.expressions.state(name), shape)
        with _compat.without_function_modes():
            site["value"] = support[0].expand(shape).clone()
            self._recorder.follow(site["value"], self.expressions.call(shape, _in_state, state))
        score = built.arguments.get("probs") if built and built.kind is dist.Categorical else None
        is_log, shape = score is None, (*fn.batch_shape, len(support))
        score = score or self._score(shape, _log_probs, fn, support)
        return Statement(name, batch, plates, score, len(support), is_log, self._present(site["mask"]))

    def _observed(self, site: Message, batch: tuple[int, ...], plates: dict[str, int]) -> Statement:
        name, fn, mask, gaps = site["name"], site["fn"], site["mask"], None
        value = as_observed(name, fn, site["value"])
        is_constant = self._recorder.nodes(value).value is not None
        with _compat.without_function_modes():
            array, events = value.numpy(force=True).copy(), len(fn.event_shape)
        if is_constant and array.dtype.kind == "f" and np.isnan(array).any():
            is_seen = ~value.isnan().reshape(*value.shape[: value.dim() - events], -1).all(-1)
            filler = 0.0 if support_of(fn).is_discrete else 0.5
            gaps = is_seen, torch.where(is_seen[(..., *[None] * events)], value, filler)
            mask, value = is_seen if mask is None else is_seen & mask, gaps[1]
        masks = [each.shape for each in (mask, site["scale"]) if torch.is_tensor(each)]
        batch = np.broadcast_shapes(batch, array.shape[: max(array.ndim - events, 0)], *masks)
        score = self._score(batch, _density, fn, value, mask, site["scale"], batch)
        is_plain = is_constant and not (torch.is_tensor(mask) and self._recorder.nodes(mask).value is None)
        built = self._described(fn) if is_plain else None
        event = tuple(fn.event_shape)
        return Statement(name, batch, plates, score, 0, True, self._present(mask), array, event, built, gaps)


_ESCAPES = {"__bool__": "`if`", "item": "`.item()`", "__int__": "`int()`", "__index__": "indexing a list"}
_ESCAPES |= {"__getitem__": "a slice or a boolean index", "__setitem__": "a slice"}


def _fields(fn: Any) -> dict[str, Any]:
    """Its tensors, and those of the distributions within it."""
    found = {
        name: _fields(part) for name, part in vars(fn).items() if isinstance(part, torch.distributions.Distribution)
    }
    return found | {name: part for name, part in vars(fn).items() if tensors_in((part,))}


def _with_fields(function: Callable[..., Tensor], first: Any, fields: dict[str, Any], *args: Any) -> Tensor:
    def rebuilt(fn: Any, own: dict[str, Any]) -> Any:
        parts = {name: rebuilt(vars(fn)[name], part) if type(part) is dict else part for name, part in own.items()}
        vars(fn := copy.copy(fn)).update(parts)
        return fn

    return function(rebuilt(first, fields), *args)
