"""Giving a program's unknowns values, without changing the user's modules or Pyro's parameter store."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import as_tensor
from ppl_hmm.chain.running import Message
from ppl_hmm.chain.widening import map_tensors


def is_parameter_of_module(site: Message) -> bool:
    return len(site["args"]) > 1 and isinstance(site["args"][1], torch.nn.Parameter)


class _StandIns(TorchFunctionMode):
    """A module reads its own parameters, not what `pyro.param` returns, so they are replaced wherever they are read."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_attribute = name == "__get__" and getattr(func.__self__, "__name__", "") not in ("T", "mT", "data")  # type: ignore[attr-defined]
        if not is_attribute and name not in ("__hash__", "__set__"):
            args, kwargs = map_tensors(lambda tensor: self.values.get(id(tensor), tensor), (args, kwargs))
        return func(*args, **(kwargs or {}))


class ParamSetter(Messenger):
    """A handler that can answer `pyro.param` and `pyro.module` with values of its own."""

    _stand_ins: _StandIns | None = None

    def set_param(self, site: Message, value: Tensor) -> None:
        site["value"] = value
        if is_parameter_of_module(site):
            site["value"] = parameter = site["args"][1]
            if value.shape != parameter.shape:
                raise ValueError(
                    f"params[{site['name']!r}]: expected shape {tuple(parameter.shape)}, got {tuple(value.shape)}."
                )
            self._stand_ins = self._stand_ins or _StandIns().__enter__()
            self._stand_ins.values[id(parameter)] = value

    def value_of(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.values.get(id(tensor), tensor) if self._stand_ins else tensor

    def __exit__(self, *error: Any) -> None:
        if self._stand_ins:
            self._stand_ins.__exit__(*error)
            self._stand_ins = None
        super().__exit__(*error)


class _Fixing(ParamSetter):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._values = values

    def _value(self, site: Message) -> Tensor:
        return as_tensor(self._values[site["name"]]).to(torch.get_default_dtype())

    def _pyro_param(self, site: Message) -> None:
        if site["name"] in self._values:
            self.set_param(site, self._value(site))

    def _pyro_sample(self, site: Message) -> None:
        if site["name"] in self._values and not site["is_observed"]:
            value = self._value(site)
            if value.shape != site["fn"].shape():
                raise ValueError(
                    f"{site['name']}: it was fitted with shape {tuple(value.shape)}, but these data give it shape "
                    f"{tuple(site['fn'].shape())}. Fit the program to these data, or pass params= with that shape."
                )
            # What pyro.deterministic declares: a constant that adds nothing to the density.
            site["fn"] = Delta(value, event_dim=site["fn"].event_dim).mask(False)
            site["value"], site["is_observed"] = value, True
            _compat.mark_deterministic(site)


class Fixed:
    """A program with its unknowns fixed at `params`."""

    def __init__(self, program: Callable[..., Any], params: Mapping[str, Any]) -> None:
        self.program, self.params = program, params

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Fixing(self.params):
            return self.program(*args, **kwargs)

    def __repr__(self) -> str:
        lines = [f"{getattr(self.program, '__name__', type(self.program).__name__)}, fixed at"]
        for name, given in self.params.items():
            value = as_tensor(given).detach().numpy()
            lines.append(f"  {name} = {value.round(4).tolist() if value.size <= 40 else f'an array {value.shape}'}")
        return "\n".join(lines)
