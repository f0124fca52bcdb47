"""Putting a structured HMM's interchangeable states, and each state's mixture components, in one order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.angles import about_their_mean
from ppl_hmm.inference.symmetry import Symmetry
from ppl_hmm.model.layout import Layout, taken
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Values
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.scoring import evenly_spaced
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.model.tables import emission_values

_MOST_FEATURES = 12
_SCALES: dict[str, list[Any]] = {"angle": [np.cos, np.sin], "positive": [np.log], "nonnegative": [np.sqrt]}


def in_order(model: StructuredHMM, layout: Layout, values: Values, pivot: int, *, with_priors: bool) -> Values:
    """Draws (count, ...) of every site, aligned with each other and then in order of emission mean."""
    sites, count = model.parameters, len(next(iter(values.values())))
    marks = {name: list(_marks(p, model.shapes[name], with_priors)) for name, p in sites.items()}
    if not (symmetry := _symmetry_of_states(model, layout, marks)).is_trivial:
        features = _features(sites, values, "state")
        if count > 1:
            orders = symmetry.aligning(_steadiest(features), pivot)
            values, features = _permuted(model, values, orders), features[np.arange(count)[:, None], orders]
        order = symmetry.sorting(np.column_stack([_means(model, layout, values), np.median(features, 0)]))
        values = _permuted(model, values, np.tile(order, (count, 1)))
    for dim in {dim for p in sites.values() for dim in p.dims if dim.endswith("component")}:
        values = _with_components_in_order(model, values, marks, dim, pivot)
    return {name: about_their_mean(v) if sites[name].support == "angle" else v for name, v in values.items()}


def _marks(parameter: Parameter, shape: tuple[int, ...], with_priors: bool) -> Iterator[np.ndarray]:
    """Arrays of the site's shape that hold everything by which its entries could be told apart."""
    if parameter.values is not None:
        yield parameter.values
    if not with_priors or (prior := parameter.prior) is None:
        return
    own = (*prior.batch_shape, *prior.event_shape)
    arguments = [
        as_numpy(getattr(prior, name)).reshape(np.shape(getattr(prior, name))) for name in prior.arg_constraints
    ]
    is_joint = bool(prior.event_shape) and not is_exactly(prior, "Dirichlet")  # it may order its entries
    if parameter.support == "covariance" and arguments:
        arguments = [array if array.shape == own else array[..., None, None] for array in arguments]
    elif is_joint or not arguments or any(array.shape != own for array in arguments):  # unread, so each entry differs
        arguments = [np.arange(np.prod(own, dtype=int), dtype=float).reshape(own)]
    yield from (np.broadcast_to(array, shape) for array in arguments)


def _symmetry_of_states(model: StructuredHMM, layout: Layout, marks: dict[str, list[np.ndarray]]) -> Symmetry:
    states = np.arange(len(model.states))
    by_state = [np.where(np.isin(states, () if layout.labels is None else layout.labels), states, -1.0)]
    by_move = []
    for name, parameter in model.parameters.items():
        dims = parameter.dims
        if "move" in dims:
            link = model.links["A"]
            by_move.append(link.is_free + 2.0 * link.allowed)  # type: ignore[attr-defined]
            for mark in marks[name]:
                for entries in np.moveaxis(mark, dims.index("move"), -1).reshape(-1, mark.shape[dims.index("move")]):
                    by_move.append(np.zeros((len(states),) * 2))
                    by_move[-1][link.is_free] = entries  # type: ignore[attr-defined]
        elif dims == ("state", "to_state"):
            by_move += marks[name]
        elif {"state_logit", "to_state_logit"} & set(dims):  # the first state is the reference
            by_state.append(states.astype(float))
        else:
            by_state += [
                np.moveaxis(m, dims.index(d), 0) for d in ("state", "to_state") if d in dims for m in marks[name]
            ]
    return Symmetry(by_state, by_move)


def _along(value: np.ndarray, axis: int, orders: np.ndarray) -> np.ndarray:
    shape = [len(orders), *[1] * (value.ndim - 1)]
    shape[axis] = -1
    return np.take_along_axis(value, orders.reshape(shape), axis)


def _permuted(model: StructuredHMM, values: Values, orders: np.ndarray) -> Values:
    by_dim, found = {"state": orders, "to_state": orders}, {}
    if (is_free := getattr(model.links["A"], "is_free", None)) is not None:
        origins, targets = np.nonzero(is_free)
        by_dim["move"] = (is_free.cumsum().reshape(is_free.shape) - 1)[orders[:, origins], orders[:, targets]]
    for name, value in values.items():
        for axis, dim in enumerate(model.parameters[name].dims, 1):
            value = _along(value, axis, by_dim[dim]) if dim in by_dim else value
        found[name] = value
    return found


def _features(sites: dict[str, Parameter], values: Values, dim: str) -> np.ndarray:
    """(count, size of `dim`, features). They do not depend on the order of any other dimension's components."""
    parts = []
    for name, value in sorted(values.items(), key=lambda item: item[0] in ("pi", "A") or "weights" in item[0]):
        dims = sites[name].dims
        if dim not in dims or name == "pi":
            continue
        if "to_state" in dims:
            value, dims = value.diagonal(0, 1, 2), dims[:1]
        for part in [function(value) for function in _SCALES.get(sites[name].support, [np.asarray])]:
            for axis in (axis for axis, other in enumerate(dims, 1) if other.endswith("component") and other != dim):
                part = np.sort(part, axis)
            part = np.moveaxis(part, 1 + dims.index(dim), 1)
            parts.append(part.reshape(*part.shape[:2], -1))
    return np.concatenate(parts, -1)


def _steadiest(features: np.ndarray) -> np.ndarray:
    """Those that most steadily differ between states. Many weak ones would drown them."""
    apart = features.std(1)
    return features[..., np.argsort(-apart.mean(0) / (apart.std(0) + 1e-300))[:_MOST_FEATURES]]


def _means(model: StructuredHMM, layout: Layout, values: Values) -> np.ndarray:
    """Each state's emission mean, over some steps and draws. Where it has none, its other features decide."""
    designs, found = taken(layout.emitting, evenly_spaced(np.flatnonzero(layout.is_seen), 256)), []
    for draw in evenly_spaced(np.arange(len(next(iter(values.values())))), 25):
        sites = {name: torch.tensor(value[draw]) for name, value in values.items()}
        try:
            found.append(as_numpy(model.emission.mean(emission_values(model, sites, designs), 1).mean(0)))
        except NotImplementedError:
            return np.zeros(len(model.states))
    means = np.median(found, 0)
    return means if np.isfinite(means).all() else np.zeros(len(means))


def _with_components_in_order(
    model: StructuredHMM, values: Values, marks: dict[str, list[np.ndarray]], dim: str, pivot: int
) -> Values:
    sites = {name: p for name, p in model.parameters.items() if dim in p.dims or f"{dim}_logit" in p.dims}
    if not all(p.dims[:2] == ("state", dim) for p in sites.values()):
        return values  # the states' components are tied together, or one is a reference
    moved, within = (
        {name: values[name].copy() for name in sites},
        {n: p._replace(dims=p.dims[1:]) for n, p in sites.items()},
    )
    for state in range(len(model.states)):
        own = {name: value[:, state] for name, value in moved.items()}
        features = _features(within, own, dim)
        symmetry = Symmetry([np.zeros(features.shape[1]), *[mark[state] for name in sites for mark in marks[name]]], [])
        orders = (
            symmetry.aligning(_steadiest(features), pivot) if len(features) > 1 else np.arange(features.shape[1])[None]
        )
        orders = orders[:, symmetry.sorting(np.median(features[np.arange(len(orders))[:, None], orders], 0))]
        for value in own.values():
            value[...] = _along(value, 1, orders)
    return values | moved
