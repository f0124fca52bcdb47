"""Run a Pyro program once, with its hidden sites set to chosen states, and score every site."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Distribution

from ppl_hmm.chain.running import exact_log_prob
from ppl_hmm.graphs.dependence import NO_SITES, Dependence, Sites
from ppl_hmm.graphs.tables import suggest

Message = dict[str, Any]
PLAIN = (torch.Tensor, torch.Size, int, float, type(None))


@dataclass
class Site:
    """One sample statement. Its `shape` has an axis for each plate and each other batch axis longer than one."""

    shape: tuple[int, ...]
    plates: dict[str, int]  # the axis of each plate
    support: torch.Tensor | None  # (states, *event) if the site is hidden
    log_prob: torch.Tensor  # flat, scaled and, if observed, masked
    is_parameter: bool  # continuous and fixed by `params`
    is_scaled: bool
    value: torch.Tensor
    # Only a watched run learns these two.
    parents: Sites = NO_SITES
    present: np.ndarray | bool = True  # flat; False where a mask hides the element whatever the hidden states are

    def is_like(self, other: "Site") -> bool:
        if self.support is None or other.support is None or self.support is other.support:
            same_support = self.support is other.support
        else:
            with torch._C.DisableTorchFunction():
                same_support = torch.equal(self.support, other.support)
        return same_support and (self.shape, self.plates) == (other.shape, other.plates)


def run_sites(
    program: Callable[[], Any], params: Mapping[str, Any], states: Mapping[str, torch.Tensor] | None, watch: bool
) -> dict[str, Site]:
    """Run the program with each hidden site at its flat `states`, or in a first run at state 0.

    With `watch`, also learn what each site depends on. Without, the states may be batched by `torch.vmap`.
    """
    dependence = Dependence() if watch else None
    scorer = _Scorer(params, states or {}, dependence)
    # Checking parameters would double the cost of the first run, and those that follow repeat its states.
    with scorer, dependence or nullcontext(), _validating(scorer.validates and states is not None):
        try:
            program()
        except Exception as error:
            reached = f"site {next(reversed(scorer.names))!r}" if scorer.names else "no site"
            error.add_note(f"The program had reached {reached}. It must run on any values of its hidden sites.")
            raise
    for name in params:
        if name not in scorer.names:
            raise ValueError(f"params: the program has no site {name!r}. {suggest(name, scorer.names)}")
    return scorer.sites


def branches_on(program: Callable[[], Any], params: Mapping[str, Any]) -> bool:
    """Return whether a value computed from `params` reaches Python, so that other values may change the structure."""
    dependence, marked = Dependence(), {name: torch.as_tensor(value).clone() for name, value in params.items()}
    for value in marked.values():
        dependence.mark(value, frozenset(["params"]))
    with dependence, pyro.validation_enabled(False):
        run_sites(program, marked, None, False)
    return bool(dependence.escaped)


@contextmanager
def _validating(is_on: bool) -> Iterator[None]:
    was_on = Distribution._validate_args
    Distribution.set_default_validate_args(is_on)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_on)


def is_whole_plate(site: Message) -> bool:
    """Return whether the site holds a plate's indices, and refuse a random subsample of them."""
    if not site_is_subsample(site):
        return False
    if site["value"] is None and site["fn"].subsample_size is not None and site["fn"].subsample_size < site["fn"].size:
        raise ValueError(f"Plate {site['name']!r} draws a random subsample. Remove subsample_size for an exact answer.")
    return True


def first_state(site: Message) -> torch.Tensor | None:
    """Return a site's value with every element at state 0, or None if its values cannot be listed."""
    base, _ = _elementwise(site["fn"])
    if not getattr(base, "has_enumerate_support", False):
        return None
    return _support(site["name"], base)[0].expand(base.batch_shape + base.event_shape).clone()


def changing_site(name: str) -> ValueError:
    return ValueError(
        f"Site {name!r} exists, or has its shape or support, only for some values of the hidden sites before it, so "
        "the program has no one factor graph. Declare the site in every branch with the same support, and choose "
        "its parameters with torch.where or by indexing a tensor."
    )


class _Scorer(Messenger):
    def __init__(
        self, params: Mapping[str, Any], states: Mapping[str, torch.Tensor], dependence: Dependence | None
    ) -> None:
        super().__init__()
        self.params, self.states, self.dependence = params, states, dependence
        self.sites: dict[str, Site] = {}
        self.names: dict[str, None] = {}
        self.validates = Distribution._validate_args

    def _pyro_param(self, msg: Message) -> None:
        self.names[msg["name"]] = None
        if msg["name"] in self.params:
            msg["value"] = torch.as_tensor(self.params[msg["name"]], dtype=torch.float64)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if is_whole_plate(msg) or msg["infer"].get("_deterministic"):
            return
        if name in self.sites:
            raise ValueError(f"The program has two sites named {name!r}. In a loop, name them as in f'{name}_{{t}}'.")
        self.names[name] = None
        escaped = self.dependence.escaped if self.dependence else NO_SITES
        with torch._C.DisableTorchFunction():
            inputs = _plain_inputs(msg)
        # Watching and widening each operation doubles the cost, and is needless if all the inputs are in plain sight.
        with torch._C.DisableTorchFunction() if inputs else nullcontext():
            site = self.sites[name] = self._score(msg)
        if self.dependence:
            site.parents = self.dependence.sites([*inputs, site.log_prob, msg["mask"]]) | self.dependence.escaped
            site.parents -= {name}
            self.dependence.escaped = escaped  # what escapes while a distribution scores can affect that site alone

    def _score(self, msg: Message) -> Site:
        # A copy, so that the program never sees validation switched off or a tensor cached without its marks.
        name, fn, mask, scale = msg["name"], copy.copy(msg["fn"]), msg["mask"], msg["scale"]
        base, spread = _elementwise(fn)
        is_discrete = getattr(base, "has_enumerate_support", False)
        if name in self.params:
            msg["value"] = _as_value(self.params[name], _support(name, base).dtype if is_discrete else torch.float64)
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
            support = _support(name, base)
            fn._validate_args = False  # the value comes from the support
            msg["value"] = self._choose(name, support, base.batch_shape)
            # Each element of a hidden site is a variable, within `.to_event` too.
            mask, scale = (_widen(part, spread) for part in (mask, scale))
            log_prob = _log_prob(name, base, msg["value"])
        else:
            msg["value"], spread = torch.as_tensor(msg["value"]), 0
            with _validating(self.validates):
                log_prob = _log_prob(name, fn, msg["value"])
            if mask is not None:
                log_prob = torch.where(torch.as_tensor(mask), log_prob, 0.0)
        if is_scaled := isinstance(scale, torch.Tensor) or scale != 1:
            log_prob = log_prob * scale
        msg["done"] = True

        full = log_prob.shape
        if support is not None and full != base.batch_shape:
            raise ValueError(f"Site {name!r} has batch shape {base.batch_shape}, but its scale or mask has {full}.")
        plates = {frame.dim - spread: frame.name for frame in msg["cond_indep_stack"] if frame.vectorized}
        dims = [dim for dim in range(-len(full), 0) if dim in plates or full[dim] != 1]
        site = Site(
            shape=tuple(full[dim] for dim in dims),
            plates={plates[dim]: axis for axis, dim in enumerate(dims) if dim in plates},
            support=support,
            log_prob=log_prob.reshape(-1).double(),
            is_parameter=name in self.params and not is_discrete,
            is_scaled=is_scaled,
            value=msg["value"],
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
    """Return all that a library distribution scores a site with, or nothing if some may be hidden or float32."""
    if not type(msg["fn"]).__module__.startswith(("torch.distributions", "pyro.distributions")):
        return []
    inputs = [*vars(msg["fn"]).values(), msg["value"], msg["mask"], msg["scale"]]
    for part in inputs:
        if not isinstance(part, PLAIN):
            return []
        if getattr(part, "dtype", None) == torch.float32:
            return []
    return inputs


def _elementwise(fn: Any) -> tuple[Any, int]:
    """Undo `.to_event`: return the distribution within, and how many axes that frees."""
    spread = 0
    while isinstance(fn, torch.distributions.Independent):
        fn, spread = fn.base_dist, spread + fn.reinterpreted_batch_ndims
    return fn, spread


def _widen(value: Any, axes: int) -> Any:
    return value[(..., *[None] * axes)] if axes and isinstance(value, torch.Tensor) else value


def _support(name: str, fn: Any) -> torch.Tensor:
    if type(fn) is dist.Categorical:
        return _numbers(fn.param_shape[-1], fn._param.device)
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


def _as_value(given: Any, dtype: torch.dtype) -> torch.Tensor:
    value = torch.as_tensor(given)
    # A fraction given for a whole number must be reported as impossible, not rounded.
    return value.to(dtype) if dtype.is_floating_point or torch.equal(value.to(dtype), value) else value


def _log_prob(name: str, fn: Any, value: torch.Tensor) -> torch.Tensor:
    try:
        return exact_log_prob(fn, value)
    except ValueError as invalid:
        # Three heads are outside the support of Binomial(n=2), which rules out that n and is no mistake.
        fn._validate_args = False
        try:
            log_prob = exact_log_prob(fn, value)
            missing = value.isnan().any() & log_prob.isnan()  # stays NaN, to be masked or reported
            return torch.where(fn.support.check(value) | missing, log_prob, -math.inf)
        except (ValueError, IndexError, RuntimeError):
            raise ValueError(f"Site {name!r}: {invalid}\nCorrect the value, or the site's distribution.") from None
