"""Give a program that was written with a `pyro.markov` loop the `hidden_chain` that the verbs look for."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints

from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.running import Message
from ppl_hmm.chain.sites import hidden_chain
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.graphs.factor_graph import FactorGraph, ImpossibleEvidence
from ppl_hmm.graphs.program import read_program
from ppl_hmm.graphs.site_scores import first_state, is_whole_plate
from ppl_hmm.graphs.unrolled import LogProbs, NotOneChain, Unrolled

CHAIN = "markov_chain"


class WithChain:
    """A program of the same density as `program`, whose discrete hidden sites have become one `hidden_chain`.

    A program that declares a chain of its own, or has no such sites, runs as it is. Discrete sites named in `given`
    are parameters. With `total_only`, sites that form no chain are summed out as a factor graph. The structure is
    found in the first call and kept while the data are the same object, so later calls can be traced. If the program
    branches on an unknown, it is found again in every call.

    >>> import pyro.distributions as dist
    >>> from ppl_hmm import marginalize
    >>> def coins(flips):
    ...     heads = pyro.sample("heads", dist.Uniform(0, 1))
    ...     z = 0
    ...     for t in pyro.markov(range(len(flips))):
    ...         z = pyro.sample(f"z_{t}", dist.Bernoulli(0.1 + 0.8 * z))
    ...         pyro.sample(f"flip_{t}", dist.Bernoulli(heads * z), obs=flips[t])
    >>> trace = poutine.trace(marginalize(WithChain(coins))).get_trace(torch.ones(3))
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
                    unrolled, log_probs = known[1], known[1].tabulate(divider.values)
                else:
                    unrolled = Unrolled(lambda: self.program(data), divider.values, divider.outside)
                    log_probs = unrolled.tabulate_and_check(divider.values)
                    if not unrolled.branches_on_values:
                        self._known = (data, unrolled, divider.outside)
        except NotOneChain:
            if not self._total_only:
                raise
            _declare_total(_log_evidence(self.program, data, divider.values, divider.outside))
        else:
            _declare(unrolled, log_probs)
        return data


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

    def _pyro_post_param(self, site: Message) -> None:
        self.outside.add(site["name"])
        self.values[site["name"]] = site["value"]


class Scored(TorchDistribution):
    """A loop's observed `sites`, as their log densities (..., steps, K) at the `seen` values (..., steps)."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, log_probs: Tensor, seen: Tensor, sites: Collection[str] = ()) -> None:
        self._log_probs, self._seen, self.sites = log_probs, seen[..., None], sites
        super().__init__(log_probs.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_probs

    @property
    def mean(self) -> Tensor:
        """Of the values that each state explains. It serves to put learned states in order."""
        return self._average(self._seen)

    @property
    def variance(self) -> Tensor:
        return self._average((self._seen - self.mean) ** 2)

    def _average(self, values: Tensor) -> Tensor:
        shares = (self._log_probs.softmax(-1) * ~self._seen.isnan()).flatten(0, -2)
        totals = (shares * values.flatten(0, -2)).nansum(0)
        return (totals / shares.nansum(0)).expand(self.batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        raise NotImplementedError("model: drawing observations needs a program that calls ph.hidden_chain.")


def _declare(unrolled: Unrolled, log_probs: LogProbs) -> None:
    steps = unrolled.steps
    places = torch.from_numpy(unrolled.places if steps.several else unrolled.places[0])
    # The values only say which steps are missing. With none seen, the scores are all zero and none need be.
    values = torch.tensor(steps.values)
    observed = from_steps(
        values.nan_to_num() if values.isnan().all() else values, steps, Alphabet(range(unrolled.states))
    )
    A = log_probs.transitions[places].exp()
    emission = Scored(log_probs.emitted[places], observed.pad(values, torch.nan), unrolled.emitting)
    hidden_chain(CHAIN, A[..., 0, 0, :], A, emission, obs=observed)
    if unrolled.free:
        pyro.factor(f"{CHAIN}_rest", log_probs.rest)


def _declare_total(log_evidence: float) -> None:
    """A chain of one step in one state, which carries the whole likelihood."""
    emission = Scored(torch.tensor([log_evidence]), seen := torch.zeros(1))
    hidden_chain(CHAIN, torch.ones(1), torch.ones(1, 1), emission, obs=seen)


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
