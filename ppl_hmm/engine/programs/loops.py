"""Loops whose observed sites are not one distribution. Their tables score the data, and say nothing of other values."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from ppl_hmm.chain.capture import Program
from ppl_hmm.chain.declaration import Declaration, as_numpy, as_tensor
from ppl_hmm.chain.fixing import Fixed
from ppl_hmm.chain.running import Message, isolated, support_of
from ppl_hmm.graphs.loop_chain import Scored


def loop_of(declaration: Declaration) -> Scored | None:
    return declaration.emission if isinstance(declaration.emission, Scored) else None


def kinds_observed(loop: Scored, program: Program, data: Any, values: Any) -> np.ndarray:
    """Whether its observed sites are discrete: one answer, or both."""
    with isolated(0), torch.no_grad():
        nodes = poutine.trace(Fixed(program, values)).get_trace(data).nodes
    return np.unique([support_of(nodes[name]["fn"]).is_discrete for name in loop.sites if name in nodes]).astype(bool)


class AsAtFirst(Messenger):
    """Has these sites score what they observed in the first run, while the program still gets its own values back."""

    def __init__(self, sites: Collection[str]) -> None:
        super().__init__()
        self._sites = sites
        self._first: dict[str, tuple[Any, Any]] = {}
        self.own: dict[str, Any] = {}  # what each would have observed, in the first run since this was cleared

    @property
    def is_changed(self) -> bool:
        pairs = ((as_tensor(value), as_tensor(self._first[name][0])) for name, value in self.own.items())
        return not all(np.array_equal(as_numpy(own), as_numpy(first), equal_nan=True) for own, first in pairs)

    def _pyro_sample(self, site: Message) -> None:
        if (name := site["name"]) in self._sites:
            self._value = site["value"]
            self.own.setdefault(name, self._value)
            site["value"], site["mask"] = self._first.setdefault(name, (site["value"], site["mask"]))

    def _pyro_post_sample(self, site: Message) -> None:
        if site["name"] in self._sites:
            site["value"] = self._value
