"""Run a Pyro program once, with its hidden sites set to chosen states, and score every site."""

import copy
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.util import site_is_subsample

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import as_observed, as_tensor
from ppl_hmm.chain.fixing import ParamSetter
from ppl_hmm.chain.running import Message, base_of, exact_log_prob, exact_logits, support_of
from ppl_hmm.chain.widening import COMMON
from ppl_hmm.graphs.dependence import NO_SITES, Dependence, Sites
from ppl_hmm.graphs.named_tables import MAX_STATES, suggest
from ppl_hmm.process import ignoring

MAX_LOG_PROBS = 10**8  # log probabilities from one batched run, all of which must fit in memory
PROBES = 16  # random assignments on which the tables must reproduce the program
_PLAIN = {torch.Tensor, torch.Size, bool, int, float, type(None)}
PARAMS: Sites = frozenset(["<params>"])  # the mark of all the given values, followed as if they were one hidden site


@dataclass
class Site:
    """One sample statement. Its `shape` has an axis for each plate and each other batch axis longer than one."""

    shape: tuple[int, ...]
    plates: dict[str, int]  # the axis of each plate
    support: torch.Tensor | None  # (states, *event) if the site is hidden
    log_prob: torch.Tensor  # scaled. (size, states) if hidden, for every state; else (size,) and masked
    is_parameter: bool  # continuous and fixed by `params`
    is_scaled: bool
    value: torch.Tensor
    # Only a watched run learns these two.
    parents: Sites = NO_SITES
    present: np.ndarray | bool = True  # flat; False where a mask hides the element whatever the hidden states are

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def elements(self, name: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and index of each element: "x", or "x[3]" in a plate."""
        return ((f"{name}{list(index)}" if index else name, index) for index in product(*map(range, self.shape)))

    def is_like(self, other: "Site") -> bool:
        if self.support is None or other.support is None or self.support is other.support:
            same_support = self.support is other.support
        else:
            with _compat.without_function_modes():
                same_support = torch.equal(self.support, other.support)
        return same_support and (self.shape, self.plates) == (other.shape, other.plates)


class Scored(NamedTuple):
    sites: dict[str, Site]
    escaped: Sites  # the hidden sites, and `PARAMS`, whose values reached Python and so may change the structure


def run_sites(
    program: Callable[[], Any], params: Mapping[str, Any], states: Mapping[str, torch.Tensor] | None, watch: bool
) -> Scored:
    """Run the program with each hidden site at its flat `states`, or in a first run at state 0.

    With `watch`, also learn what each site depends on. Without, the states may be batched by `torch.vmap`.
    """
    dependence = Dependence() if watch else None
    scorer = _Scorer(params, states or {}, dependence)
    # Checking parameters would double the cost of the first run, and those that follow repeat its states.
    with dependence or nullcontext(), scorer, _compat.own_validation_default(scorer.validates and states is not None):
        try:
            program()
        except Exception as error:
            reached = f"site {next(reversed(scorer.names))!r}" if scorer.names else "no site"
            error.add_note(f"The program had reached {reached}. It must run on any values of its hidden sites.")
            raise
    for name in params:
        if name not in scorer.names:
            raise ValueError(f"params: the program has no site {name!r}. {suggest(name, scorer.names)}")
    return Scored(scorer.sites, dependence.escaped if dependence else NO_SITES)


def check_same_sites(sites: dict[str, Site], first: dict[str, Site]) -> None:
    for name in first | sites:
        if name not in sites or name not in first or not sites[name].is_like(first[name]):
            raise changing_site(name)


def batched(function: Callable[..., Any], batch: torch.Tensor, **options: Any) -> Any:
    with ignoring(UserWarning, "There is a performance drop"):  # vmap is not the user's choice
        return torch.vmap(function, **options)(batch)


def is_new_variable(site: Message, seen: Container[str]) -> bool:
    """False for a plate or a deterministic site. A name among those `seen` is refused."""
    if is_whole_plate(site) or _compat.is_deterministic(site):
        return False
    if (name := site["name"]) in seen:
        raise ValueError(f"The program has two sites named {name!r}. In a loop, name them as in f'{name}_{{t}}'.")
    return True


def is_whole_plate(site: Message) -> bool:
    """Return whether the site holds a plate's indices, and refuse a random subsample of them."""
    if not site_is_subsample(site):
        return False
    if site["value"] is None and site["fn"].subsample_size is not None and site["fn"].subsample_size < site["fn"].size:
        raise ValueError(f"Plate {site['name']!r} draws a random subsample. Remove subsample_size for an exact answer.")
    return True


def first_state(site: Message) -> torch.Tensor | None:
    """Return a site's value with every element at state 0, or None if its values cannot be listed."""
    base = base_of(site["fn"])
    if not getattr(base, "has_enumerate_support", False):
        return None
    return states_of(site["name"], base)[0].expand(base.batch_shape + base.event_shape).clone()


def changing_site(name: str) -> ValueError:
    return ValueError(
        f"Site {name!r} exists, or has its shape or support, only for some values of the hidden sites before it, so "
        "the program has no one factor graph. Declare the site in every branch with the same support, and choose "
        "its parameters with torch.where or by indexing a tensor."
    )


class _Scorer(ParamSetter):
    def __init__(
        self, params: Mapping[str, Any], states: Mapping[str, torch.Tensor], dependence: Dependence | None
    ) -> None:
        super().__init__()
        self.params, self.states, self.dependence = params, states, dependence
        self.sites: dict[str, Site] = {}
        self.names: dict[str, None] = {}
        self.validates = _compat.validates_by_default()

    def _pyro_param(self, msg: Message) -> None:
        self.names[msg["name"]] = None
        if msg["name"] in self.params:
            self.set_param(msg, self._given(msg["name"], torch.float64))

    def _given(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        value = as_tensor(self.params[name])
        if dtype.is_floating_point or torch.equal(value.to(dtype), value):  # a fraction is impossible, not rounded
            value = value.to(dtype)
        if self.dependence is not None:
            self.dependence.mark(value := value.clone(), PARAMS)
        return value

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if not is_new_variable(msg, self.sites):
            return
        self.names[name] = None
        escaped = self.dependence.escaped if self.dependence else NO_SITES
        inputs = _plain_inputs(msg) if name not in self.params else []
        # Watching and widening each operation doubles the cost, and is needless if all the inputs are in plain sight.
        with _compat.without_function_modes() if inputs else nullcontext():
            site = self.sites[name] = self._score(msg, bool(inputs))
        if self.dependence:
            site.parents = self.dependence.sites([*inputs, site.log_prob, msg["mask"]]) | self.dependence.escaped
            site.parents -= {name, *PARAMS}
            # A state that escapes while a distribution scores can affect that site alone.
            self.dependence.escaped = escaped | (self.dependence.escaped & PARAMS)

    def _score(self, msg: Message, is_plain: bool) -> Site:
        # A copy, so that the program never sees validation switched off or a tensor cached without its marks.
        name, fn, mask, scale = msg["name"], copy.copy(msg["fn"]), msg["mask"], msg["scale"]
        base = base_of(fn)
        spread = len(base.batch_shape) - len(fn.batch_shape)  # the axes that `.to_event` took
        is_discrete = getattr(base, "has_enumerate_support", False)
        if name in self.params:
            msg["value"] = self._given(name, states_of(name, base).dtype if is_discrete else torch.float64)
        elif msg["value"] is None and isinstance(base, dist.Delta):
            msg["value"] = base.v

        support = None
        if msg["value"] is None:
            if not is_discrete:
                raise ValueError(
                    f"Hidden site {name!r} is {type(base).__name__}, which is continuous or has no finite list of "
                    f"values. A factor graph needs discrete hidden sites: fix it with params={{{name!r}: value}}, "
                    "observe it with obs=, or replace it by a Categorical over a grid of values."
                )
            support = states_of(name, base)
            if (count := base.batch_shape.numel()) * support.shape[0] > MAX_LOG_PROBS:
                raise ValueError(
                    f"Site {name!r} has {count:,} elements of {support.shape[0]:,} states, which is more than "
                    f"{MAX_LOG_PROBS:,} scores. Read the data in parts, or use ph.hidden_chain."
                )
            _compat.set_validation(fn, False)  # the values come from the support
            msg["value"] = value = self._choose(name, support, base.batch_shape)
            # Each element of a hidden site is a variable, within `.to_event` too.
            mask, scale = _widen(mask, spread), _widen(scale, spread + 1)
            log_prob = log_probs_of_states(name, base, support)
        else:
            value, spread = as_observed(name, fn, msg["value"]), 0
            if _compat.own_validation(fn) is None:
                _compat.set_validation(fn, self.validates)
            # Distributions within others follow the default.
            with nullcontext() if is_plain else _compat.own_validation_default(self.validates):
                log_prob = _log_prob(name, fn, value)
            if mask is not None:
                log_prob = torch.where(torch.as_tensor(mask), log_prob, 0.0)
        if is_scaled := isinstance(scale, torch.Tensor) or scale != 1:
            log_prob = log_prob * scale
        msg["done"] = True

        full = log_prob.shape if support is None else log_prob.shape[:-1]
        if support is not None and full != base.batch_shape:
            raise ValueError(f"Site {name!r} has batch shape {base.batch_shape}, but its scale or mask has {full}.")
        plates = {frame.dim - spread: frame.name for frame in msg["cond_indep_stack"] if frame.vectorized}
        dims = [dim for dim in range(-len(full), 0) if dim in plates or full[dim] != 1]
        site = Site(
            shape=tuple(full[dim] for dim in dims),
            plates={plates[dim]: axis for axis, dim in enumerate(dims) if dim in plates},
            support=support,
            log_prob=(log_prob.reshape(-1) if support is None else log_prob.reshape(full.numel(), -1)).double(),
            is_parameter=name in self.params and not is_discrete,
            is_scaled=is_scaled,
            value=value,
        )
        if mask is not None and self.dependence is not None and not self.dependence.sites(mask):
            site.present = torch.as_tensor(mask).expand(full).reshape(-1).cpu().numpy()
        return site

    def _choose(self, name: str, support: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        states = self.states[name] if name in self.states else torch.zeros(shape.numel(), dtype=torch.long)
        try:
            value = support.index_select(0, states).reshape(shape + support.shape[1:])
        except (IndexError, RuntimeError):
            raise changing_site(name) from None
        if self.dependence is not None:
            self.dependence.mark(value, frozenset([name] if len(support) > 1 else []))
        return value


def _plain_inputs(msg: Message) -> list[Any]:
    """Return all that a common distribution scores a site with, or nothing if some may be hidden or not float64."""
    if type(msg["fn"]) not in COMMON or type(msg["value"]) not in (torch.Tensor, type(None)):
        return []
    inputs = [*vars(msg["fn"]).values(), msg["value"], msg["mask"], msg["scale"]]
    with _compat.without_function_modes():
        for part in inputs:
            if type(part) not in _PLAIN or getattr(part, "dtype", None) is torch.float32:
                return []
        # Functions of integers would take torch's default dtype.
        is_integer = msg["value"] is not None and not msg["value"].is_floating_point()
        return [] if is_integer and type(msg["fn"]) not in (dist.Categorical, dist.Poisson, dist.Bernoulli) else inputs


def agree(first: Any, second: Any) -> np.ndarray:
    return np.isclose(first, second, rtol=1e-9, atol=1e-9)


def _widen(value: Any, axes: int) -> Any:
    return value[(..., *[None] * axes)] if axes and isinstance(value, torch.Tensor) else value


def states_of(name: str, fn: Any) -> torch.Tensor:
    if type(fn) is dist.Categorical:
        return _numbers(fn.param_shape[-1], _compat.given_parameter(fn).device)
    # A count is listed up to its bound, and a one-hot vector as a square matrix.
    bound: Any = getattr(support_of(fn), "upper_bound", 0)
    if (bound.max() if torch.is_tensor(bound) else bound) >= MAX_STATES or fn.event_shape.numel() ** 2 > MAX_LOG_PROBS:
        raise ValueError(f"Site {name!r} has too many values to list. Observe it, or give it a coarser grid of values.")
    try:
        return fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
    except NotImplementedError as error:
        raise ValueError(
            f"Site {name!r}: its values cannot be listed ({error}). Give all its elements the same support, for "
            "instance as a Categorical with zeros."
        ) from None


@functools.cache
def _numbers(count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.arange(count)).to(device)


def log_probs_of_states(name: str, fn: Any, support: torch.Tensor) -> torch.Tensor:
    """(*batch, states)."""
    if type(fn) is dist.Categorical:
        return exact_logits(fn)
    return _log_prob(name, fn, support.reshape(-1, *[1] * len(fn.batch_shape), *fn.event_shape)).movedim(0, -1)


def _log_prob(name: str, fn: Any, value: torch.Tensor) -> torch.Tensor:
    try:
        return exact_log_prob(fn, value)
    except ValueError as invalid:
        # Three heads are outside the support of Binomial(n=2), which rules out that n and is no mistake.
        _compat.set_validation(fn, False)
        try:
            log_prob = exact_log_prob(fn, value)
            missing = value.isnan().any() & log_prob.isnan()  # stays NaN, to be masked or reported
            return torch.where(fn.support.check(value) | missing, log_prob, -math.inf)
        except (ValueError, IndexError, RuntimeError):
            raise ValueError(f"Site {name!r}: {invalid}\nCorrect the value, or the site's distribution.") from None
