"""Reverse-mode differentiation. The gradient is more of the same graph, so it is simplified like the rest."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ppl_hmm.tape.foreign import ForeignMap
from ppl_hmm.tape.graph import FIRST_VARIABLE, ONE, ZERO, Cells, Graph, Node, is_variable
from ppl_hmm.tape.opcodes import Op
from ppl_hmm.tape.symbolic import Symbolic, apply, exp, log, where

_ERF_SLOPE = 2 / math.sqrt(math.pi)

# For each operand: (upstream gradient, result, *operands) -> its gradient. Ties and guards follow torch.
_RULES: dict[Op, list[Callable[..., Symbolic] | None]] = {
    Op.ADD: [lambda g, *_: g, lambda g, *_: g],
    Op.SUB: [lambda g, *_: g, lambda g, *_: g],
    Op.MUL: [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    Op.DIV: [lambda g, y, a, b: g / b, lambda g, y, a, b: g / b * y],
    Op.NEG: [lambda g, *_: g],
    Op.MAXIMUM: [
        lambda g, y, a, b: where(a < b, 0, where(a > b, g, g / 2)),
        lambda g, y, a, b: where(a > b, 0, where(a < b, g, g / 2)),
    ],
    Op.WHERE: [None, lambda g, y, test, *_: where(test, g, 0), lambda g, y, test, *_: where(test, 0, g)],
    Op.EXP: [lambda g, y, x: g * y],
    Op.LOG: [lambda g, y, x: g / x],
    Op.SQRT: [lambda g, y, x: g / (2 * y)],
    Op.LOG1P: [lambda g, y, x: g / (1 + x)],
    Op.EXPM1: [lambda g, y, x: g * (y + 1)],
    Op.SIGMOID: [lambda g, y, x: g * (1 - y) * y],
    Op.SOFTPLUS: [lambda g, y, x: g * apply(Op.SIGMOID, x)],
    Op.TANH: [lambda g, y, x: g * (1 - y * y)],
    Op.POW: [
        lambda g, y, a, b: where(b.equals(0), 0, g * b * apply(Op.POW, a, b - 1)),
        lambda g, y, a, b: g * where(a.equals(0) * (b >= 0), 0, y * log(a)),
    ],
    Op.LGAMMA: [lambda g, y, x: g * apply(Op.DIGAMMA, x)],
    Op.ERF: [lambda g, y, x: g * _ERF_SLOPE * exp(-(x * x))],
    Op.ERFC: [lambda g, y, x: g * -_ERF_SLOPE * exp(-(x * x))],
    Op.SIN: [lambda g, y, x: g * apply(Op.COS, x)],
    Op.COS: [lambda g, y, x: g * apply(Op.SIN, x)],
    Op.ATAN2: [lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: g * a / (a * a + b * b)],
}
# These rules leave out a minus sign, which is cheaper to apply after a broadcast has been summed.
_NEGATED = {(Op.SUB, 1), (Op.DIV, 1), (Op.NEG, 0), (Op.COS, 0), (Op.ATAN2, 1)}


def gradient(graph: Graph, scalar: Cells) -> Cells:
    """The derivatives of one cell with respect to the graph's inputs."""
    adjoints = np.full(graph.variable_count, ZERO)
    if is_variable(scalar):
        adjoints[scalar - FIRST_VARIABLE] = ONE
    for node in graph.nodes[::-1]:
        for targets, terms, accumulate in _contributions(graph, node, adjoints[node.outputs - FIRST_VARIABLE]):
            targets, groups = np.unique(targets - FIRST_VARIABLE, return_inverse=True)
            adjoints[targets] = graph.apply(accumulate, [adjoints[targets], graph.sum_by(groups, terms, len(targets))])
    return adjoints[graph.inputs - FIRST_VARIABLE]


def _contributions(graph: Graph, node: Node, upstream: Cells) -> Iterator[tuple[Cells, Cells, Op]]:
    """For each operand: its variables, what each receives, and whether to add or subtract that."""
    outputs, rules = node.outputs, _RULES.get(node.op, [])
    if node.op is Op.SUM:
        upstream, outputs = np.repeat(upstream, node.sizes), np.repeat(outputs, node.sizes)
        rules = [lambda g, *_: g]
    elif isinstance(node.foreign, ForeignMap) and node.foreign.adjoint and (upstream != ZERO).any():
        upstream = outputs = graph.call(node.foreign.adjoint, np.concatenate([node.operands[0], upstream[1:]]))
        rules = [lambda g, *_: g]
    elif node.op is Op.FOREIGN and upstream[0] != ZERO:
        upstream, outputs = np.repeat(upstream[0], len(outputs) - 1), outputs[1:]
        rules = [lambda g, partials, _: g * partials]
    for position, (rule, operand) in enumerate(zip(rules, node.operands)):
        active = is_variable(operand) & (upstream != ZERO)
        if rule is not None and active.any():
            terms = rule(*(Symbolic(graph, cells[active]) for cells in (upstream, outputs, *node.operands)))
            yield operand[active], terms.cells, Op.SUB if (node.op, position) in _NEGATED else Op.ADD
