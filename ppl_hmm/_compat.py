"""Every private name of torch and Pyro that the package uses.

Each is looked up when it is used, so a release that drops one breaks the calls that need it, and not the import.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from threading import get_ident
from typing import Any

import pyro
import torch
from pyro.poutine import messenger, runtime, scale_messenger
from pyro.poutine.broadcast_messenger import BroadcastMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import Distribution

# Tensors and modes


def without_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> AbstractContextManager[None]:
    return (
        torch.utils._python_dispatch._disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    )


def function_mode_count() -> int:
    return torch._C._len_torch_function_stack()


def dispatching_to(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A mode in which each ATen operation is a call of `handler(operation, args, kwargs)`."""
    return _dispatch_mode()(handler)


@cache
def _dispatch_mode() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Dispatching(TorchDispatchMode):
        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # the default imports torch._dynamo, which takes seconds

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(func, args, kwargs or {})

    return Dispatching


def schema_of(operation: Any) -> Any:
    return operation._schema


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def viewed_by(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if (whole := tensor._base) is None else whole


def is_batched(tensor: Tensor) -> bool:
    """Whether `torch.vmap` has a batch behind it."""
    return torch._C._functorch.is_batchedtensor(tensor)


def all_true(flags: Tensor) -> bool:
    """`flags.all()`, which under `torch.vmap` is one answer for the whole batch."""
    return bool(torch._is_all_true(flags))


def any_true(flags: Tensor) -> bool:
    """`flags.any()`, which under `torch.vmap` is one answer for the whole batch."""
    return bool(torch._is_any_true(flags))


# Distributions


def given_parameter(distribution: Distribution) -> Tensor:
    """Its `probs` or its `logits`, whichever it was made from."""
    return distribution._param


def categorical_within(distribution: Distribution) -> Distribution:
    """Of a OneHotCategorical or a Multinomial."""
    return distribution._categorical


def dirichlet_within(beta: Distribution) -> Distribution:
    return beta._dirichlet


def mask_of(masked: Distribution) -> Tensor | bool:
    return masked._mask


def validates_by_default() -> bool:
    return Distribution._validate_args


def validate_sample(distribution: Distribution, value: Tensor) -> None:
    """As its `log_prob` would."""
    if distribution._validate_args:
        distribution._validate_sample(value)


def own_validation(distribution: Distribution) -> bool | None:
    """Its `validate_args`. None follows the default."""
    return vars(distribution).get("_validate_args")


def set_validation(distribution: Distribution, is_on: bool | None) -> None:
    if is_on is None:
        vars(distribution).pop("_validate_args", None)
    else:
        distribution._validate_args = is_on


# Pyro's runtime


def handlers() -> list[Any]:
    """The active handlers, outermost first."""
    return list(runtime._PYRO_STACK)


def enclosing_effects() -> dict[str, Any]:
    """A message with the scale, mask and plates that a site would have here."""
    return runtime._inspect()


def stored_constraint(name: str) -> Any:
    return pyro.get_param_store()._constraints[name]


def is_deterministic(site: dict[str, Any]) -> bool:
    return site["infer"].get("_deterministic", False)


def mark_deterministic(site: dict[str, Any]) -> None:
    site["infer"] = {"_deterministic": True}


# Globals, changed for one thread
#
# torch and Pyro keep their state in globals. For the length of a block, each is replaced by a stand-in that gives the
# calling thread a value of its own, and every other thread the global itself. One thread at a time has stand-ins.

LOCK = threading.RLock()

_ABSENT = object()


class _StandIn:
    def __init__(self, own: Any, shared: Any) -> None:
        self.own, self.shared = own, shared
        self.thread: int | None = get_ident()

    def current(self) -> Any:
        return self.own if get_ident() == self.thread else self.shared


class _ModuleGlobal(_StandIn):
    """A list, a generator or a function that a module refers to by name."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current(), name)

    def __call__(self) -> Any:
        return self.current()()

    def __len__(self) -> int:
        return len(self.current())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.current())

    def __getitem__(self, index: Any) -> Any:
        return self.current()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.current()[index] = value


class _ClassAttribute(_StandIn):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.current()


class _Method(_StandIn):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.current().__get__(instance, owner)


class _Field(_StandIn):
    """An attribute of one object, which `shared` is. It is installed on that object's class."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__({name: copy.copy(getattr(holder, name))}, holder)
        self.name = name

    def _fields(self, instance: Any) -> dict[str, Any]:
        return self.own if instance is self.shared and get_ident() == self.thread else vars(instance)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._fields(instance)[self.name]

    def __set__(self, instance: Any, value: Any) -> None:
        self._fields(instance)[self.name] = value


@contextmanager
def _installed(stand_ins: list[tuple[Any, str, _StandIn]]) -> Iterator[None]:
    """Each is an owner, an attribute's name and its stand-in. The caller holds the lock."""
    before = [vars(owner).get(name, _ABSENT) for owner, name, _ in stand_ins]
    try:
        for owner, name, stand_in in stand_ins:
            setattr(owner, name, stand_in)
        yield
    finally:
        for (owner, name, stand_in), old in zip(stand_ins, before):
            stand_in.thread = None
            if vars(owner).get(name) is not stand_in:
                continue  # another thread has set it meanwhile
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)


def _global(module: Any, name: str, own: Any) -> tuple[Any, str, _StandIn]:
    return module, name, _ModuleGlobal(own, getattr(module, name))


def _attribute(kind: type, name: str, own: Any) -> tuple[Any, str, _StandIn]:
    current = vars(kind)[name]
    return kind, name, _ClassAttribute(own, current.shared if type(current) is _ClassAttribute else getattr(kind, name))


@contextmanager
def own_runtime(generator: torch.Generator) -> Iterator[None]:
    """For this thread: no handlers and no plates, a copy of the parameter store, and `generator` as the one that
    `torch.manual_seed` seeds."""
    with LOCK:
        stack = [messenger.Messenger()]  # with none at all, Pyro warns of each observation
        store, plates = pyro.get_param_store(), runtime._DIM_ALLOCATOR
        with _installed(
            [
                _global(runtime, "_PYRO_STACK", stack),
                _global(messenger, "_PYRO_STACK", stack),
                _global(torch.random, "default_generator", generator),
                (type(plates), "_stack", _Field(plates, "_stack")),
                *[(type(store), name, _Field(store, name)) for name in ("_params", "_param_to_name", "_constraints")],
            ]
        ):
            plates._stack = []
            yield


@contextmanager
def own_validation_default(is_on: bool) -> Iterator[None]:
    """For this thread: whether torch's distributions, and `poutine.scale`, check their arguments."""
    with LOCK, ExitStack() as stack:
        if type(flag := vars(Distribution)["_validate_args"]) is _ClassAttribute:
            stack.callback(setattr, flag, "own", flag.own)  # quicker, as a change to the class reaches every subclass
            flag.own = is_on
        else:
            stand_ins = [
                _attribute(Distribution, "_validate_args", is_on),
                _attribute(Distribution, "set_default_validate_args", lambda _: None),
                _global(scale_messenger, "is_validation_enabled", validates_by_default),
            ]
            stack.enter_context(_installed(stand_ins))
        yield


def own_method(kind: type, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For this thread, which holds the lock, a method is `wrapper(the method itself, instance, ...)`."""
    method = vars(kind)[name]
    return _installed([(kind, name, _Method(lambda *args, **kwargs: wrapper(method, *args, **kwargs), method))])


@contextmanager
def whole_plates() -> Iterator[None]:
    """For this thread, plates ignore their `subsample_size`. A plate settles its size before any handler is asked."""

    def whole(name: str, size: Any = None, subsample_size: Any = None, *rest: Any, **options: Any) -> Any:
        return choose(name, size, None, *rest, **options)

    with LOCK:
        choose = SubsampleMessenger._subsample
        with _installed([_attribute(SubsampleMessenger, "_subsample", whole)]):
            yield


@contextmanager
def unbroadcast_sites() -> Iterator[None]:
    """For this thread, plates leave each site's distribution as the program made it."""
    with LOCK, _installed([_attribute(BroadcastMessenger, "_pyro_sample", lambda _: None)]):
        yield
