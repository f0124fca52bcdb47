"""Putting an HMM's interchangeable states, and each state's mixture components, in one order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.angles import about_their_mean
from ppl_hmm.inference.relabel import Symmetry
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.layout import taken
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.model.outline import Outline
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.structure import Structure

# For each support, the scales on which a draw's spread depends least on its value.
_SCALES: dict[str, list[Any]] = {"angle": [np.cos, np.sin], "positive": [np.log]}
_SCALES |= {support: [np.sqrt] for support in ("nonnegative", "simplex", "unit")}


class Relabeller:
    """States are swapped only if no prior, fixed value or label tells them apart."""

    def __init__(self, model: Structure, outline: Outline, labelled: np.ndarray, *, with_priors: bool) -> None:
        self._model, rows = model, evenly_spaced(np.arange(len(outline.rows)), 256)
        self._designs = taken(outline.excerpt.designs, rows)
        self._marks = {name: list(_marks(p, model.shapes[name], with_priors)) for name, p in model.parameters.items()}
        self.symmetry = _symmetry_of_states(model, labelled, self._marks)

    def in_order(self, values: Values, pivot: int) -> Values:
        """The free sites' draws, aligned with each other and then in order of emission mean."""
        model, sites = self._model, self._model.parameters
        values = {name: values[name] for name, site in sites.items() if not site.is_fixed}
        if not self.symmetry.is_trivial and any("state" in sites[name].dims and name != "pi" for name in values):
            features = _features(sites, values, "state")
            orders = self.symmetry.orders(features, pivot, partial(self._keys, values, features))
            values = _permuted(model, values, orders)
        for dim in {dim for p in sites.values() for dim in p.dims if dim.endswith("component")}:
            values = _with_components_in_order(model, values, self._marks, dim, pivot)
        return {name: about_their_mean(v) if sites[name].support == "angle" else v for name, v in values.items()}

    def _keys(self, values: Values, features: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Each state's emission mean, over some steps and draws. Where it has none, its other features decide."""
        model, draws = self._model, evenly_spaced(np.arange(len(orders)), 25 if self._designs else 101)
        some = (
            _permuted(model, {name: value[draws] for name, value in values.items()}, orders[draws]) | model.fixed_values
        )
        try:
            means = model.emission.expectation(model.arguments_at(model.emitted, some, self._designs), 1)
            means = np.median(means.mean(1), 0)
        except NotImplementedError:
            means = np.zeros(len(model.states))
        return np.column_stack(
            [np.where(np.isfinite(means).all(), means, 0.0), _typical(features[draws], orders[draws])]
        )


def _typical(features: np.ndarray, orders: np.ndarray) -> np.ndarray:
    return np.median(features[np.arange(len(orders))[:, None], orders][..., :8], 0)


def _marks(parameter: Parameter, shape: tuple[int, ...], with_priors: bool) -> Iterator[np.ndarray]:
    """Arrays of the site's shape that hold everything by which its entries could be told apart."""
    if parameter.values is not None:
        matrices = parameter.values.reshape(-1, *shape)  # of an A by step, a blend tells as much as all of them
        yield (
            matrices[0]
            if len(matrices) == 1
            else np.einsum("n,n...", np.sqrt(np.arange(2, len(matrices) + 2)), matrices)
        )
    if not with_priors or (prior := parameter.prior) is None:
        return
    own = (*prior.batch_shape, *prior.event_shape)
    spanned = parameter.dims[len(shape) - len(own) :]
    if not any(size > 1 and dim.endswith(("state", "component", "move")) for dim, size in zip(spanned, own)):
        return
    held = [
        getattr(prior, name, None)
        for name in prior.arg_constraints
        if name in vars(prior) or name not in ("probs", "logits")
    ]
    arguments = [as_numpy(value).reshape(value.shape) for value in held if value is not None and torch.is_tensor(value)]
    is_joint = bool(prior.event_shape) and not is_exactly(prior, "Dirichlet")  # it may order its entries
    if parameter.support == "covariance" and arguments:
        arguments = [array if array.shape == own else array[..., None, None] for array in arguments]
    elif is_joint or not arguments or any(array.shape != own for array in arguments):  # unread, so each entry differs
        arguments = [np.arange(np.prod(own, dtype=int), dtype=float).reshape(own)]
    yield from (np.broadcast_to(array, shape) for array in arguments)


def _symmetry_of_states(model: Structure, labelled: np.ndarray, marks: dict[str, list[np.ndarray]]) -> Symmetry:
    states = np.arange(len(model.states))
    by_state = [np.where(np.isin(states, labelled), states, -1.0)]
    by_transition = []
    for name, parameter in model.parameters.items():
        dims = parameter.dims
        if "move" in dims:
            link = model.links["A"]
            by_transition.append(link.is_free + 2.0 * link.allowed)  # type: ignore[attr-defined]
            for mark in marks[name]:
                for entries in np.moveaxis(mark, dims.index("move"), -1).reshape(-1, mark.shape[dims.index("move")]):
                    by_transition.append(np.zeros((len(states),) * 2))
                    by_transition[-1][link.is_free] = entries  # type: ignore[attr-defined]
        elif dims == ("state", "to_state"):
            by_transition += marks[name]
        elif {"state_logit", "to_state_logit"} & set(dims):  # the first state is the reference
            by_state.append(states.astype(float))
        else:
            by_state += [
                np.moveaxis(m, dims.index(d), 0) for d in ("state", "to_state") if d in dims for m in marks[name]
            ]
    return Symmetry(by_state, by_transition)


def _along(value: np.ndarray, axis: int, orders: np.ndarray) -> np.ndarray:
    shape = [len(orders), *[1] * (value.ndim - 1)]
    shape[axis] = -1
    return np.take_along_axis(value, orders.reshape(shape), axis)


def _permuted(model: Structure, values: Values, orders: np.ndarray) -> Values:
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


def _with_components_in_order(
    model: Structure, values: Values, marks: dict[str, list[np.ndarray]], dim: str, pivot: int
) -> Values:
    sites = {name: p for name, p in model.parameters.items() if dim in p.dims or f"{dim}_logit" in p.dims}
    if values.keys().isdisjoint(sites) or not all(p.dims[:2] == ("state", dim) for p in sites.values()):
        return values  # the states' components are tied together, or one is a reference
    moved, within = (
        {name: values[name].copy() for name in sites if name in values},
        {n: p._replace(dims=p.dims[1:]) for n, p in sites.items()},
    )
    for state in range(len(model.states)):
        own = {name: value[:, state] for name, value in moved.items()}
        features = _features(within, own, dim)
        symmetry = Symmetry([np.zeros(features.shape[1]), *[mark[state] for name in sites for mark in marks[name]]], [])
        orders = symmetry.orders(features, pivot, partial(_typical, features))
        for value in own.values():
            value[...] = _along(value, 1, orders)
    return values | moved
