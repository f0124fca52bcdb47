"""marginalize: the handler that replaces each chain's sites by one."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.running import Message
from ppl_hmm.chain.sites import sequence_plate


class ChainHandler(Messenger):
    """Takes over each `hidden_chain`, so that it declares no sites of its own."""

    def handle(self, name: str, declaration: Declaration) -> Any:
        """Return the declaration's own values; or, padded, the observations that take their place."""
        raise NotImplementedError

    def inner_handlers(self) -> list[Messenger]:
        """Those that the program itself has put around the present statement."""
        handlers = _compat.handlers()
        return handlers[handlers.index(self) + 1 :]

    def _pyro_hidden_chain(self, message: Message) -> None:
        declaration, name = message["args"]
        for handler in self.inner_handlers():
            if isinstance(handler, BlockMessenger):
                _refuse_blocked_sites(name, declaration, message, handler)
        message["value"] = self.handle(name, _with_conditions(name, declaration))
        message["done"] = message["stop"] = True


def _refuse_blocked_sites(name: str, declaration: Declaration, message: Message, block: BlockMessenger) -> None:
    sample = message | {"type": "sample", "fn": declaration.emission}
    for step in range(declaration.observed.longest):
        for site, is_observed in ((f"{name}_{step}", False), (f"{name}_obs_{step}", True)):
            if block.hide_fn(sample | {"name": site, "is_observed": is_observed}):
                raise ValueError(
                    f"poutine.block hides {site!r}, which is summed out here with the rest of its chain. Leave the "
                    "chain's sites exposed, and mark a step that is not to count as missing, with NaN."
                )


def _with_conditions(name: str, declaration: Declaration) -> Declaration:
    """Other handlers never see the replaced sites, so turn their conditions into labels and refuse the rest."""
    observed = declaration.observed
    labels: Any = observed.labels
    for handler in _compat.handlers():
        given = _values_set_by(handler)
        for site in given:
            if not (match := re.fullmatch(rf"{re.escape(name)}_(obs_)?(\d+)", str(site))):
                continue
            if match[1] or not isinstance(handler, ConditionMessenger) or not isinstance(handler.data, dict):
                raise ValueError(
                    f"{type(handler).__name__} sets {site!r}, which is summed out here. Pass observations as obs=, and "
                    "known states by poutine.condition or Sequences(labels=...); or run without marginalize."
                )
            step, states = int(match[2]), torch.as_tensor(given[site]).cpu().numpy().reshape(-1)
            if (
                step >= observed.longest
                or len(states) not in (1, observed.steps.count)
                or not np.isin(states, range(declaration.states)).all()
            ):
                raise ValueError(
                    f"{site}: expected a step below {observed.longest} and, for each sequence, a state from 0 to "
                    f"{declaration.states - 1}, got {states.tolist()}."
                )
            if labels is observed.labels:
                labels = np.full(len(observed.steps.values), -1, np.int16) if labels is None else labels.copy()
            reached = observed.steps.lengths > step
            places, states = (
                observed.steps.offsets[:-1][reached] + step,
                np.broadcast_to(states, reached.shape)[reached],
            )
            if ((labels[places] >= 0) & (labels[places] != states)).any():
                raise ValueError(f"{site}: the state {states.tolist()} contradicts a label. Give only one of the two.")
            labels[places] = states
    return declaration if labels is observed.labels else replace(declaration, observed=replace(observed, labels=labels))


def is_conditioned(site: str) -> bool:
    return any(
        isinstance(handler, ConditionMessenger) and site in _values_set_by(handler) for handler in _compat.handlers()
    )


def _values_set_by(handler: Messenger) -> Any:
    given = handler.trace if isinstance(handler, ReplayMessenger) else getattr(handler, "data", None)
    return getattr(given, "nodes", given if isinstance(given, dict) else ())


class _Marginalize(ChainHandler):
    def handle(self, name: str, declaration: Declaration) -> Any:
        distribution, padded = HiddenMarkov.of(declaration)
        with sequence_plate(name, declaration.observed):
            value = pyro.sample(name, distribution, obs=padded)
        return declaration.observed.values if value is padded else value


def marginalize(program: Callable[..., Any] | None = None) -> Any:
    """Make each `hidden_chain` in a program one `HiddenMarkov` site under the chain's name, with the same density.

    Use it to run Pyro's own SVI or NUTS fast. Without a program, it is a context manager.
    """
    return _Marginalize() if program is None else _Marginalize()(program)
