"""Message passing in log space: one rule, `send`, and the schedules that apply it.

A node is a table over some variables, and an edge carries tables over the variables its two ends share. Variables,
factors and clusters are all such nodes, so trees, clustered graphs and loopy graphs use the same rule.
"""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.jit import helper, inlined, kernel

# Around a loop a log message can double at every sweep. Held above this, it cannot overflow into a false zero.
LOWEST_LOOPY_MESSAGE = -1e200


class Wiring(NamedTuple):
    """A graph as flat arrays. Each `*_start` cuts the array named alike into rows. Tables are in C order.

    Edge e carries the messages 2e and 2e + 1, so `message ^ 1` is the one that travels the other way.
    """

    sizes: np.ndarray  # the number of states of each variable
    scope_start: np.ndarray
    scopes: np.ndarray  # the variables of each node
    separator_start: np.ndarray
    separators: np.ndarray  # the variables of each edge
    port_start: np.ndarray
    ports: np.ndarray  # the messages that leave each node
    sources: np.ndarray  # the node that each message leaves
    message_start: np.ndarray
    table_start: np.ndarray
    tables: np.ndarray  # the log table of each node; an empty row stands for zeros


class Mail(NamedTuple):
    """Every log message. The row of `values` peaks at zero, so it keeps its precision however large `offsets` grows."""

    values: np.ndarray
    offsets: np.ndarray


@helper
def _row(start: np.ndarray, values: np.ndarray, index: int) -> np.ndarray:
    return values[start[index] : start[index + 1]]


@helper
def _layout(wiring: Wiring, node: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the node's shape (axes,), and how far a step along each axis moves in each message (axes, ports)."""
    scope, ports = _row(wiring.scope_start, wiring.scopes, node), _row(wiring.port_start, wiring.ports, node)
    shape, strides = np.empty(len(scope), np.int64), np.zeros((len(scope), len(ports)), np.int64)
    for axis, variable in enumerate(scope):
        shape[axis] = wiring.sizes[variable]
        for port, message in enumerate(ports):
            for shared in _row(wiring.separator_start, wiring.separators, message // 2):
                strides[axis, port] = 1 if shared == variable else strides[axis, port] * wiring.sizes[shared]
    return shape, strides


@inlined
def _advance(states: np.ndarray, shape: np.ndarray, strides: np.ndarray, positions: np.ndarray) -> None:
    """Step to a table's next entry like an odometer, keeping the position in each message in line."""
    for axis in range(len(shape) - 1, -1, -1):
        step = 1 if states[axis] + 1 < shape[axis] else -states[axis]
        states[axis] += step
        for port in range(len(positions)):
            positions[port] += step * strides[axis, port]
        if step == 1:
            break


@helper
def send(wiring: Wiring, mail: Mail, node: int, first: int, last: int, maximise: bool) -> None:
    """Send along the node's ports `first` to `last - 1`: its table times all *other* incoming messages, reduced."""
    ports, table = _row(wiring.port_start, wiring.ports, node), _row(wiring.table_start, wiring.tables, node)
    shape, strides = _layout(wiring, node)
    values, start, count = mail.values, wiring.message_start, len(ports)
    states, positions = np.zeros(len(shape), np.int64), np.zeros(count, np.int64)
    inbox, outbox = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    offset = 0.0
    for port, message in enumerate(ports):
        inbox[port] = start[message ^ 1]
        outbox[port + 1] = outbox[port] + (start[message + 1] - start[message] if first <= port < last else 0)
        offset += mail.offsets[message ^ 1]
    peaks, sums, before = np.full(outbox[count], -np.inf), np.ones(outbox[count]), np.empty(count)

    for entry in range(shape.prod()):
        # Sums from the left and from the right leave each message out without dividing, which a zero would not allow.
        total, after = table[entry] if len(table) else 0.0, 0.0
        for port in range(count):
            before[port] = total
            total += values[inbox[port] + positions[port]]
        for port in range(count - 1, first - 1, -1):
            term, slot = before[port] + after, outbox[port] + positions[port]
            if port < last and term > -np.inf:
                if not maximise:
                    ratio = np.exp(-abs(term - peaks[slot]))
                    sums[slot] = sums[slot] * ratio + 1 if term > peaks[slot] else sums[slot] + ratio
                peaks[slot] = max(peaks[slot], term)
            after += values[inbox[port] + positions[port]]
        _advance(states, shape, strides, positions)

    for port in range(first, last):
        message = ports[port]
        out = _row(start, values, message)
        for position in range(len(out)):
            out[position] = peaks[outbox[port] + position] + np.log(sums[outbox[port] + position])
        mail.offsets[message] = offset - mail.offsets[message ^ 1] + _lower_to_zero(out)


@inlined
def _lower_to_zero(message: np.ndarray) -> float:
    peak = -np.inf
    for value in message:
        peak = max(peak, value)
    if peak == -np.inf:  # shifting an impossible message would give NaN
        return 0.0
    for position in range(len(message)):
        message[position] -= peak
    return peak


@kernel
def belief(wiring: Wiring, mail: Mail, node: int) -> np.ndarray:
    """Return the node's flat log table plus all its incoming messages, without their offsets."""
    ports, table = _row(wiring.port_start, wiring.ports, node), _row(wiring.table_start, wiring.tables, node)
    shape, strides = _layout(wiring, node)
    states, positions = np.zeros(len(shape), np.int64), np.zeros(len(ports), np.int64)
    values, start, log_probs = mail.values, wiring.message_start, np.empty(shape.prod())
    for entry in range(len(log_probs)):
        log_probs[entry] = table[entry] if len(table) else 0.0
        for port, message in enumerate(ports):
            log_probs[entry] += values[start[message ^ 1] + positions[port]]
        _advance(states, shape, strides, positions)
    return log_probs


@kernel
def beliefs(wiring: Wiring, mail: Mail, start: np.ndarray) -> np.ndarray:
    """Return the beliefs of the first `len(start) - 1` nodes, as the rows that `start` cuts."""
    log_probs = np.empty(start[-1])
    for node in range(len(start) - 1):
        for entry, score in enumerate(belief(wiring, mail, node)):
            log_probs[start[node] + entry] = score
    return log_probs


@kernel
def walk(wiring: Wiring, root: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes breadth first, from `root` and then from each other part, and each one's port to its parent.

    The port of a root is -1.
    """
    count = len(wiring.port_start) - 1
    order, upward, seen = np.empty(count, np.int64), np.full(count, -1), np.zeros(count, np.bool_)
    found = unseen = 0
    for visit in range(count):
        if visit == found:
            while seen[unseen]:
                unseen += 1
            order[found] = unseen if found else root
            seen[order[found]] = True
            found += 1
        for message in _row(wiring.port_start, wiring.ports, order[visit]):
            child = wiring.sources[message ^ 1]
            if not seen[child]:
                seen[child], order[found] = True, child
                found += 1
                for port, reply in enumerate(_row(wiring.port_start, wiring.ports, child)):
                    if reply == message ^ 1:
                        upward[child] = port
    return order, upward


@kernel
def sweep_tree(wiring: Wiring, mail: Mail, order: np.ndarray, upward: np.ndarray, maximise: bool) -> None:
    """Pass messages from the leaves to the roots and back, after which all of them are exact."""
    for node in order[::-1]:
        if upward[node] >= 0:
            send(wiring, mail, node, upward[node], upward[node] + 1, maximise)
    for node in order:
        degree, up = wiring.port_start[node + 1] - wiring.port_start[node], upward[node]
        if up > 0:
            send(wiring, mail, node, np.int64(0), up, maximise)
        if up + 1 < degree:
            send(wiring, mail, node, up + 1, degree, maximise)


@kernel
def sweep_loops(wiring: Wiring, mail: Mail, order: np.ndarray, maximise: bool, damping: float) -> float:
    """Renew every message once, keeping the share `damping` of its logarithm. Return the largest undamped change."""
    old, change = mail.values.copy(), 0.0
    for node in order:
        ports = _row(wiring.port_start, wiring.ports, node)
        send(wiring, mail, node, np.int64(0), len(ports), maximise)
        for message in ports:
            new, previous = _row(wiring.message_start, mail.values, message), _row(wiring.message_start, old, message)
            for position, value in enumerate(new):
                if value > -np.inf:
                    new[position] = max(value + damping * (previous[position] - value), LOWEST_LOOPY_MESSAGE)
                if value != previous[position]:
                    change = max(change, abs(value - previous[position]))
            _lower_to_zero(new)
            mail.offsets[message] = 0.0  # the scale of a message means nothing on a loop
    return change


@kernel
def trace_back(wiring: Wiring, mail: Mail, order: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a best state for each variable, and the sum of the log tables there.

    Each node chooses given the choices before it. Choosing each variable alone could mix two tied assignments.
    """
    chosen, total = np.full(len(wiring.sizes), -1), 0.0
    for node in order:
        scope, log_probs = _row(wiring.scope_start, wiring.scopes, node), belief(wiring, mail, node)
        best = -1
        for entry in range(len(log_probs)):
            if best < 0 or log_probs[entry] > log_probs[best]:
                rest, agrees = entry, True
                for variable in scope[::-1]:
                    rest, state = divmod(rest, wiring.sizes[variable])
                    agrees &= chosen[variable] < 0 or chosen[variable] == state
                if agrees:
                    best = entry
        table = _row(wiring.table_start, wiring.tables, node)
        total += table[best] if len(table) else 0.0
        for variable in scope[::-1]:
            best, chosen[variable] = divmod(best, wiring.sizes[variable])
    return chosen, total
