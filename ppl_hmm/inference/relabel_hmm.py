"""Putting an HMM's interchangeable states, and each state's mixture components, in one order."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyro.distributions as dist
import scipy
import torch

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.angles import about_their_mean
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.diagnostics import warn
from ppl_hmm.inference.ordering import default_keys, moments
from ppl_hmm.inference.output import Labelling, Ordered
from ppl_hmm.inference.relabel import Symmetry
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.default_priors import HalfStudentT, OrthogonalNormal
from ppl_hmm.model.families.family import in_torch
from ppl_hmm.model.hierarchical import Hierarchical
from ppl_hmm.model.layout import taken
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.model.outline import Outline
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.sticky_hdp import LEAST_SHARE

# For each support, the scales on which a draw's spread depends least on its value.
_SCALES: dict[str, list[Any]] = {"angle": [np.cos, np.sin], "positive": [np.log]}
_SCALES |= {support: [np.sqrt] for support in ("nonnegative", "simplex", "unit")}
_LOGITS = {"state_logit", "to_state_logit"}  # dimensions that leave out the first state, as their reference
_STEADY_DRAWS = 50  # in a row, over which a chain's states in use as a rule keep their labels


class Relabeller:
    """States are swapped only if no prior, fixed value or label tells them apart."""

    def __init__(self, model: Structure, outline: Outline, labelled: np.ndarray, *, with_priors: bool) -> None:
        self._model, rows = model, evenly_spaced(np.arange(len(outline.rows)), 256)
        self._designs, self._typical = taken(outline.excerpt.designs, rows), outline.excerpt.numbers[:1]
        self._marks = {name: list(_marks(p, model.shapes[name], with_priors)) for name, p in model.parameters.items()}
        self.symmetry = _symmetry_of_states(model, labelled, self._marks)
        if model.order_by and len(self.symmetry.classes) > 1:
            warn(
                f"order_by={model.order_by!r} orders only states that are interchangeable, but a fixed value, a prior "
                "or a label tells some of these apart. Make those alike for every state, or leave order_by out.",
                UserWarning,
            )

    def in_order(self, values: Values, pivot: int, labelling: Labelling, shares: np.ndarray | None = None) -> Ordered:
        """The free sites' draws. With `shares` (draws, K) of the steps, the states that are used come first."""
        shares = values.get("A_beta") if shares is None and has_hdp(self._model) else shares
        model, sites, ordered_by, log_count = self._model, self._model.parameters, "", 0.0
        values = {name: values[name] for name, site in sites.items() if not site.is_fixed}
        if labelling == "raw":
            return Ordered(values, {}, ordered_by)
        if not self.symmetry.is_trivial and any("state" in sites[name].dims and name != "pi" for name in values):
            features = _features(sites, values, "state")
            if shares is not None:
                features = np.concatenate([features, np.sqrt(shares)[..., None]], -1)
            orders = self.symmetry.aligned(features, pivot, 0 if shares is None else _STEADY_DRAWS)
            if labelling == "sorted":
                draws = evenly_spaced(np.arange(len(orders)), 25 if self._designs else 101)
                some = _permuted(model, {name: value[draws] for name, value in values.items()}, orders[draws])
                held = np.ones((1, orders.shape[1])) if shares is None else _along(shares, 1, orders)
                is_used = (usual := np.median(held, 0)) >= min(LEAST_SHARE, usual.max())
                own, ordered_by = self._keys(model.reported(some), is_used)
                keys = np.column_stack([np.where(is_used, -np.inf, -held.mean(0)), np.zeros((len(usual), own[0].size))])
                keys[is_used, 1:] = own.reshape(len(own), -1)
                ordered_by += "" if is_used.all() else ", with the unused states last"
                orders = orders[
                    :, self.symmetry.sorting(np.column_stack([keys, _typical(features[draws], orders[draws])]))
                ]
            values, log_count = _permuted(model, values, orders), self.symmetry.log_count
        for dim in {dim for p in sites.values() for dim in p.dims if dim.endswith("component")}:
            values, own_count = _with_components_in_order(model, values, self._marks, dim, pivot)
            log_count += own_count
        values = {name: about_their_mean(v) if sites[name].support == "angle" else v for name, v in values.items()}
        return Ordered(values, {}, ordered_by, log_count)

    def shuffled(self, values: Values, rng: np.random.Generator) -> Values:
        """The free sites' draws, each in one of its labellings at random."""
        costs = rng.random((max(map(len, values.values())), *[len(self._model.states)] * 2))
        return _permuted(self._model, values, self.symmetry.cheapest(costs))

    def _keys(self, values: Values, states: np.ndarray) -> tuple[np.ndarray, str]:
        """What to sort these states by, over these draws, and its name."""
        if (order_by := self._model.order_by) is None and (named := _by_name(self._model, values)) is not None:
            return named[states, None], "the symbol that each is named after"
        if order_by is None:
            return default_keys(*(each[states] for each in self._means_and_spreads(values)))
        aliases = {site.alias.name: name for name, site in self._model.parameters.items() if site.alias}
        if (name := order_by.removeprefix("-")) in values or name in aliases:
            key = np.median(values[aliases.get(name, name)], 0)
        elif not np.isfinite(key := self._means_and_spreads(values)[name == "spread"]).all():
            raise ValueError(f"order_by: {self._model.emission.title()} has no {name}. Name one of its parameters.")
        return (key[states], name) if name == order_by else (-key[states], f"{name}, descending")

    def _means_and_spreads(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Over some steps, of the first column but for angles, which wrap; or NaN. Symbols have no spread."""
        model, emission, kinds = self._model, self._model.emission, self._model.emission.column_kinds()
        arguments, place = (
            model.arguments_at(model.emitted, values, self._designs),
            np.argmin([k.is_angle for k in kinds]),
        )
        means = spreads = np.full(len(model.states), np.nan)
        if not (kinds[place].symbols or kinds[place].is_angle):
            about, own = (
                torch.tensor(np.nan_to_num(self._typical)).double()[None, None],
                (..., *[place] * emission.event_dim),
            )
            shifts, squares = in_torch(lambda given: emission.measured(given, about, moments)[own], arguments)
            means, spreads = (np.median(each.mean(1), 0) for each in (shifts, np.sqrt((squares - shifts**2).clip(0))))
        with suppress(NotImplementedError):
            means = means if place else np.median(emission.expectation(arguments, 1).mean(1), 0)
        return means, spreads


def _by_name(model: Structure, values: Values) -> np.ndarray | None:
    """Where the states are named after symbols, the name that suits each best."""
    if model.states.is_range or "B" not in values or model.parameters["B"].dims != ("state", "symbol"):
        return None
    if None in (own := [Alphabet(model.dimensions["symbol"]).number_of(name) for name in model.states]):
        return None
    return scipy.optimize.linear_sum_assignment(np.median(values["B"], 0)[:, np.array(own)], maximize=True)[1]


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
    if not with_priors or (prior := parameter.prior) is None or isinstance(prior, Hierarchical):
        return
    if isinstance(prior, OrthogonalNormal):  # its root is the design's
        prior = dist.Normal(prior.loc, prior.scale, validate_args=False)
    own = (*prior.batch_shape, *prior.event_shape)
    spanned = parameter.dims[len(shape) - len(own) :]
    if not any(
        size > 1 and dim.endswith(("state", "component", "move", "state_logit")) for dim, size in zip(spanned, own)
    ):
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
            link = model.links[model.transitions.A.name]
            if _is_mere_coding(model, name, marks[name], "move", link.allowed.sum(1).max()):  # type: ignore[attr-defined]
                by_transition.append(1.0 * link.allowed)  # type: ignore[attr-defined]
                continue
            by_transition.append(link.is_free + 2.0 * link.allowed)  # type: ignore[attr-defined]
            for mark in marks[name]:
                for entries in np.moveaxis(mark, dims.index("move"), -1).reshape(-1, mark.shape[dims.index("move")]):
                    by_transition.append(np.zeros((len(states),) * 2))
                    by_transition[-1][link.is_free] = entries  # type: ignore[attr-defined]
        elif dims == ("state", "to_state"):
            by_transition += marks[name]
        elif logits := _LOGITS & set(dims):
            if not _is_mere_coding(model, name, marks[name], logits.pop(), len(states)):
                by_state.append(states.astype(float))
        else:
            by_state += [
                np.moveaxis(m, dims.index(d), 0) for d in ("state", "to_state") if d in dims for m in marks[name]
            ]
    return Symmetry(by_state, by_transition)


def _is_mere_coding(model: Structure, name: str, marks: list[np.ndarray], dim: str, choices: int) -> bool:
    """Whether these logits can be taken against another reference. Among three, a user's own prior can't."""
    site = model.parameters[name]
    is_even = all(not np.ptp(mark, site.dims.index(dim)).any() for mark in marks)
    prior = site.prior
    is_centred = prior is None or isinstance(prior, OrthogonalNormal | HalfStudentT) or site.support == "positive"
    is_plain = is_exactly(prior, "Normal") and not prior.loc.any()  # type: ignore[union-attr]
    return (
        site.values is None
        and is_even
        and ((is_centred or is_plain) if choices == 2 else is_centred and name.endswith("_coef"))
    )


def _along(value: np.ndarray, axis: int, orders: np.ndarray) -> np.ndarray:
    shape = [len(orders), *[1] * (value.ndim - 1)]
    shape[axis] = -1
    return np.take_along_axis(value, orders.reshape(shape), axis)


def _permuted(model: Structure, values: Values, orders: np.ndarray) -> Values:
    found = dict(values)
    for name, site in model.parameters.items():
        for axis, dim in enumerate(site.dims, 1) if name in values else ():
            if dim in ("state", "to_state"):
                found[name] = _along(found[name], axis, orders)
            elif dim in (*_LOGITS, "move"):
                link = model.links[model.transitions.A.name] if dim == "move" else None
                logits = _permuted_logits(np.moveaxis(found[name], axis, -1), orders, link)
                found[name] = np.moveaxis(np.abs(logits) if site.support == "positive" else logits, -1, axis)
    return found


def _permuted_logits(logits: np.ndarray, orders: np.ndarray, transitions: Any) -> np.ndarray:
    """Each reference's zero is put back in, and they are taken against whatever comes to its place."""
    if transitions is None:
        whole = _along(np.insert(logits, 0, 0.0, -1), -1, orders)
        return whole[..., 1:] - whole[..., :1]
    whole = np.zeros((*logits.shape[:-1], *transitions.is_free.shape))
    whole[..., transitions.is_free] = logits
    whole = _along(_along(whole, -2, orders), -1, orders)
    return (whole - whole[..., np.arange(orders.shape[1]), transitions.references, None])[..., transitions.is_free]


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
) -> tuple[Values, float]:
    """And the log of the number of their orders."""
    sites = {name: p for name, p in model.parameters.items() if dim in p.dims or f"{dim}_logit" in p.dims}
    if values.keys().isdisjoint(sites) or not all(p.dims[:2] == ("state", dim) for p in sites.values()):
        return values, 0.0  # the states' components are tied together, or one is a reference
    moved, within = (
        {name: values[name].copy() for name in sites if name in values},
        {n: p._replace(dims=p.dims[1:]) for n, p in sites.items()},
    )
    log_count = 0.0
    for state in range(len(model.states)):
        own = {name: value[:, state] for name, value in moved.items()}
        features = _features(within, own, dim)
        symmetry = Symmetry([np.zeros(features.shape[1]), *[mark[state] for name in sites for mark in marks[name]]], [])
        orders = symmetry.aligned(features, pivot)
        orders = orders[:, symmetry.sorting(_typical(features, orders))]
        log_count += symmetry.log_count
        for value in own.values():
            value[...] = _along(value, 1, orders)
    return values | moved, log_count
