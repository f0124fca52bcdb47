"""Give a program that was written with a `pyro.markov` loop the `hidden_chain` that the verbs look for."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.running import Message, support_of
from ppl_hmm.chain.sites import _declare
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.graphs.factor_graph import FactorGraph, ImpossibleEvidence
from ppl_hmm.graphs.loop_chain import CHAIN, LoopChain, Scored
from ppl_hmm.graphs.program import read_program
from ppl_hmm.graphs.recording import NotOneChain
from ppl_hmm.graphs.site_scores import first_state, is_whole_plate
from ppl_hmm.graphs.unrolled import Unrolled, read_loop
from ppl_hmm.kernels.transitions import SAME_MATRIX


class WithChain:
    """A program of the same density as `program`, whose discrete hidden sites have become one `hidden_chain`.

    A program that declares a chain of its own, or has no such sites, runs as it is. Discrete sites named in `given`
    are parameters. With `total_only`, sites that form no chain are summed out as a factor graph. The loop is
    read in the first call and kept while the data are the same object, so later calls stop at the last unknown. If the
    program branches on an unknown, it is read again in every call. Run it inside `isolated`.

    >>> import pyro.distributions as dist
    >>> from ppl_hmm import marginalize
    >>> from ppl_hmm.chain.running import isolated
    >>> def coins(flips):
    ...     heads = pyro.sample("heads", dist.Uniform(0, 1))
    ...     z = 0
    ...     for t in pyro.markov(range(len(flips))):
    ...         z = pyro.sample(f"z_{t}", dist.Bernoulli(0.1 + 0.8 * z))
    ...         pyro.sample(f"flip_{t}", dist.Bernoulli(heads * z), obs=flips[t])
    >>> with isolated():
    ...     trace = poutine.trace(marginalize(WithChain(coins))).get_trace(torch.ones(3))
    >>> trace.stochastic_nodes, trace.observation_nodes
    (['heads'], ['markov_chain'])
    """

    def __init__(self, program: Callable[[Any], Any], given: Collection[str] = (), total_only: bool = False) -> None:
        self.program, self._given, self._total_only = program, given, total_only
        self._known: tuple[Any, Unrolled, set[str]] | None = None

    def __call__(self, data: Any) -> Any:
        known = self._known if self._known and self._known[0] is data else None
        with suppress(_NothingMoreOutside), _Divider(self._given, known and known[2]) as divider:
            result = self.program(data)
            if divider.first_hidden is None:
                return result
        try:
            with poutine.block():
                if known:
                    unrolled = known[1]
                else:
                    unrolled = read_loop(lambda: self.program(data), divider.values, divider.outside, divider.discrete)
                    if not unrolled.branches_on_values:
                        self._known = (data, unrolled, divider.outside)
                chain, rest = unrolled.chain(divider.values)
        except NotOneChain:
            if not self._total_only:
                raise
            chain, rest = _total_as_chain(_log_evidence(self.program, data, divider.values, divider.outside)), None
        _declare(chain, CHAIN)
        if rest is not None:
            pyro.factor(f"{CHAIN}_rest", rest)
        return data

    def __getstate__(self) -> dict[str, Any]:
        """A reading holds torch's own functions, so a copy makes its own."""
        return vars(self) | {"_known": None}


class _NothingMoreOutside(BaseException):
    """Ends a run early. Not an `Exception`, which the program might catch."""


class _Divider(Messenger):
    """Lets the unknowns through to the caller's handlers and notes their values, but keeps the chain from them."""

    def __init__(self, given: Collection[str], expected: set[str] | None) -> None:
        super().__init__()
        self._given, self._expected, self._declares_chain = given, expected, False
        self.first_hidden: str | None = None
        self.outside: set[str] = set()  # the sites that the caller has seen
        self.values: dict[str, Any] = {}
        self.discrete: set[str] = set()  # of those

    def _pyro_hidden_chain(self, message: Message) -> None:
        if self.first_hidden is not None:
            raise ValueError(
                f"model: site {self.first_hidden!r} is discrete and unknown, beside a hidden_chain. Give its value in "
                "params= or by poutine.condition, or make it a part of the chain's state."
            )
        self._declares_chain = True

    def _pyro_sample(self, site: Message) -> None:
        if self._declares_chain or is_whole_plate(site):
            return
        is_unknown = site["value"] is None and not site["is_observed"]
        if is_unknown and site["name"] not in self._given and (state := first_state(site)) is not None:
            self.first_hidden, site["value"] = self.first_hidden or site["name"], state
        elif is_unknown or self.first_hidden is None:  # what comes before the first state cannot depend on it
            self.outside.add(site["name"])
            if is_unknown:
                self.values[site["name"]] = None
            return
        if self.outside == self._expected:
            raise _NothingMoreOutside
        site["done"] = site["stop"] = True

    def _pyro_post_sample(self, site: Message) -> None:
        if site["name"] in self.values:
            self.values[site["name"]] = site["value"]
            if site["name"] in self._given and support_of(site["fn"]).is_discrete:
                self.discrete.add(site["name"])

    def _pyro_post_param(self, site: Message) -> None:
        self.outside.add(site["name"])
        self.values[site["name"]] = site["value"]


def _total_as_chain(log_evidence: float) -> LoopChain:
    """A chain of one step in one state, which carries the whole likelihood."""
    seen, steps = torch.zeros(1), Steps(np.zeros(1), np.arange(2), False)
    emission, observed = Scored(torch.tensor([[log_evidence]]), seen), from_steps(seen, steps, None)
    return LoopChain(torch.ones(1), torch.ones(1, 1), emission, observed, SAME_MATRIX, Alphabet([0]))


def _log_evidence(program: Callable[[Any], Any], data: Any, values: Mapping[str, Any], outside: set[str]) -> float:
    read = read_program(program, data, values)
    graph = FactorGraph(
        {name: len(support) for name, support in read.supports.items()},
        {factor.name: (factor.scope, factor.log_table) for factor in read.factors if factor.site not in outside},
        log=True,
    )
    try:
        return graph.sum_product().log_evidence
    except ImpossibleEvidence:
        return -math.inf
