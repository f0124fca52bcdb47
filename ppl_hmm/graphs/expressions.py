"""Tensor expressions in which equal parts are one object, so that a loop's steps can be compared and run side by side.

Two steps are alike only if they are the very same node: the same operations on the same unknowns and on constants with
the same bytes. Steps that differ in their constants alone still share one expression, over a stack of those constants.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_hmm.graphs.dependence import NO_SITES, joined
from ppl_hmm.process import ignoring

_DEEPEST = 150  # operations between a site and its inputs that are run side by side
_SERIAL = itertools.count()


@dataclass(eq=False, slots=True)
class Node:
    """A constant `value`; or an input with a `name`; or else the result of a `call` on other nodes."""

    shape: tuple[int, ...] = ()
    call: Any = None
    inputs: tuple["Node", ...] = ()
    value: Any = None
    name: Hashable = None
    hidden: frozenset[Any] = NO_SITES  # the names of the states that it depends on
    serial: int = field(default_factory=_SERIAL.__next__)  # higher than those of its inputs


class Built(NamedTuple):
    """A distribution as it was constructed. Its arguments are nodes, other distributions or plain values."""

    kind: type
    arguments: dict[str, Any]


class Call(NamedTuple):
    """A function and all its arguments but the tensors."""

    function: Callable[..., Any]
    form: Any
    part: int | None  # of the tuple that it returns

    def __call__(self, *tensors: Tensor) -> Any:
        args, kwargs = filled(self.form, iter(tensors))
        result = self.function(*args, **kwargs)
        return result if self.part is None else result[self.part]


def form_of(value: Any, nodes: list[Node]) -> Any:
    """Nested arguments in a form that can be hashed. Their nodes are moved to `nodes`."""
    kind = type(value)
    if kind is Node:
        nodes.append(value)
        return None
    if kind is Built:
        return kind, (value.kind, form_of(value.arguments, nodes))
    if kind is dict:
        return kind, tuple([(key, form_of(part, nodes)) for key, part in value.items()])
    if kind in (list, tuple):
        return kind, tuple([form_of(part, nodes) for part in value])
    return kind, value  # with its type, as 1, 1.0 and True are equal


def filled(form: Any, tensors: Iterator[Tensor]) -> Any:
    """The arguments again, with tensors in place of the nodes."""
    if form is None:
        return next(tensors)
    kind, content = form
    if kind is Built:
        return content[0](**filled(content[1], tensors))
    if kind is dict:
        return {key: filled(part, tensors) for key, part in content}
    return kind([filled(part, tensors) for part in content]) if kind in (list, tuple) else content


class Expressions:
    """Makes nodes, each of them once."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def constant(self, tensor: Tensor) -> Node:
        """As it is now. The program may go on to write to it."""
        array = tensor.numpy(force=True)
        key = (array.shape, tensor.dtype, id(tensor) * tensor.requires_grad, sha256(array.tobytes()).digest())
        if key not in self._nodes:
            self._nodes[key] = Node(array.shape, value=tensor.clone())
        return self._nodes[key]

    def state(self, name: Hashable) -> Node:
        """A hidden variable's number."""
        return self._nodes.setdefault((name,), Node(name=name, hidden=frozenset([name])))

    def call(self, shape: Any, function: Any, args: Any, kwargs: Any = None, part: int | None = None) -> Node:
        inputs: list[Node] = []
        return self._result(tuple(shape), Call(function, form_of((args, kwargs or {}), inputs), part), tuple(inputs))

    def _result(self, shape: tuple[int, ...], call: Call, inputs: tuple[Node, ...]) -> Node:
        if (node := self._nodes.get((call, inputs))) is None:
            hidden = NO_SITES
            for each in inputs:
                hidden = joined(hidden, each.hidden)
            node = self._nodes[call, inputs] = Node(shape, call, inputs, hidden=hidden)
        return node

    def renamed(self, node: Node, names: Mapping[Any, Hashable]) -> Node:
        """With its states under other names."""
        if not node.hidden:
            return node
        if (key := (node, *[names[name] for name in node.hidden])) not in self._nodes:
            inputs = tuple([self.renamed(each, names) for each in node.inputs])
            self._nodes[key] = self._result(node.shape, node.call, inputs) if inputs else self.state(names[node.name])
        return self._nodes[key]


def mapped(function: Callable[..., Any], dims: tuple[int | None, ...], *tensors: Tensor) -> Any:
    """`torch.vmap`, or a loop where that cannot run the function. A true error then has a plain traceback."""
    try:
        with ignoring(UserWarning, "There is a performance drop"):  # vmap is not the user's choice
            return torch.vmap(function, dims)(*tensors)
    except (RuntimeError, ValueError):
        rows = range(len(tensors[dims.index(0)]))
    found = [function(*[each if dim is None else each[row] for each, dim in zip(tensors, dims)]) for row in rows]
    return torch.stack(found) if isinstance(found[0], Tensor) else tuple(map(torch.stack, zip(*found)))


def _stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


def _merged(order: Tensor, *parts: Tensor) -> Tensor:
    return torch.cat(parts)[order]


class Stacking:
    """Turns nodes of one shape into a node for their stack, in which an operation that they share is run once."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[Node, ...], Node] = {}

    def __call__(self, nodes: Sequence[Node], above: frozenset[Node] = frozenset(), depth: int = 0) -> Node:
        if (nodes := tuple(nodes)) not in self._stacks:
            self._stacks[nodes] = self._stacked(nodes, above, depth)
        return self._stacks[nodes]

    def _stacked(self, nodes: tuple[Node, ...], above: frozenset[Node], depth: int) -> Node:
        distinct, first = list(dict.fromkeys(nodes)), nodes[0]
        kinds: dict[Any, list[Node]] = {}
        for node in distinct:
            kind = (node.call, *[each.shape for each in node.inputs]) if node.call else node.value is None
            kinds.setdefault(kind, []).append(node)
        if all(node.value is not None for node in distinct):
            return Node(value=torch.stack([node.value for node in nodes]))
        # A step that reads what an earlier one computed is a recurrence, which must run in turn.
        is_in_turn = depth > _DEEPEST or not above.isdisjoint(distinct)
        if is_in_turn or len(kinds) == len(distinct) or (len(kinds) == 1 and not first.call):
            return Node(call=_stack, inputs=nodes)
        if len(kinds) > 1 or len(distinct) < len(nodes):
            places = {node: place for place, node in enumerate(itertools.chain(*kinds.values()))}
            order = Node(value=torch.tensor([places[node] for node in nodes]))
            return Node(call=_merged, inputs=(order, *[self(own, above, depth) for own in kinds.values()]))
        columns, above = list(zip(*[node.inputs for node in nodes])), above.union(nodes)
        dims = tuple([0 if len(set(column)) > 1 else None for column in columns])
        inputs = [own[0] if dim is None else self(own, above, depth + 1) for own, dim in zip(columns, dims)]
        return Node(call=lambda *tensors: mapped(first.call, dims, *tensors), inputs=tuple(inputs))


class Routine:
    """The operations behind some nodes, in order."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        found, waiting = set(outputs), list(outputs)
        while waiting:
            waiting += (new := set(waiting.pop().inputs) - found)
            found |= new
        self._outputs, self._nodes = outputs, sorted(found, key=lambda node: node.serial)

    def __call__(self, inputs: Mapping[Any, Tensor]) -> tuple[Tensor, ...]:
        values: dict[Node, Tensor] = {}
        for node in self._nodes:
            if node.call:
                values[node] = node.call(*[values[each] for each in node.inputs])
            else:
                values[node] = inputs[node.name] if node.value is None else node.value
        return tuple([values[node] for node in self._outputs])
