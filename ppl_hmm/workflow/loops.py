"""Programs whose chain is a `pyro.markov` loop. Their tables score the data, and say nothing of other values."""

from collections.abc import Collection
from typing import Any

import numpy as np
from pyro.poutine.messenger import Messenger

from ppl_hmm.chain.declaration import Declaration, as_numpy, as_tensor
from ppl_hmm.chain.running import Message
from ppl_hmm.graphs.adapter import Scored
from ppl_hmm.queries.bound import Bound


def loop_of(bound: Bound) -> Scored | None:
    emission = bound.origin.emission if isinstance(bound.origin, Declaration) else None
    return emission if isinstance(emission, Scored) else None


def refuse_loop(verb: str, bound: Bound) -> None:
    if loop_of(bound) is not None:
        raise ValueError(
            f"model: {verb} needs the chain's moves and emission as distributions, and a pyro.markov loop gives only "
            "their scores on the data. Replace the loop by ph.hidden_chain(name, pi, A, emission, obs=data)."
        )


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
