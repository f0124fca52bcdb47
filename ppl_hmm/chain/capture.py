"""Running a program once, at given parameter values, to see the chains it declares."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.runtime import _inspect
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample

from ppl_hmm.chain.declaration import Declaration, as_tensor
from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.fixing import ParamSetter
from ppl_hmm.chain.gpu import gpu_of
from ppl_hmm.chain.handlers import ChainHandler, is_conditioned
from ppl_hmm.chain.observed import unobserved
from ppl_hmm.chain.running import Message, base_of, exact_log_prob, isolated

Program = Callable[[Any], Any]


class Run(ChainHandler, ParamSetter):
    """What one run of a program declared. Use it inside `isolated`."""

    _NO_CHAIN = "model: the program declares no chain. Call ph.hidden_chain(name, pi, A, emission, obs=data) in it."

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._given = values
        self.values: dict[str, torch.Tensor] = {}  # of the parameters and deterministic sites
        self.chains: dict[str, Declaration] = {}
        self.scales: dict[str, Any] = {}  # what `poutine.scale` and `poutine.mask` multiply each chain's sequences by
        self.other_evidence = 0.0  # the log density of the observed sites and factors outside the chains

    def handle(self, name: str, declaration: Declaration) -> Any:
        self._record(name, declaration, _inspect())
        return declaration.observed.values

    def unknown(self, site: Message) -> None:
        raise ValueError(
            f"params: the program's site {site['name']!r} has no value. Pass params= as a dict of values, "
            "a result of ph.fit, or a posterior from ph.sample_posterior."
        )

    def _record(self, name: str, declaration: Declaration, context: Message) -> None:
        if name in self.chains:
            raise ValueError(f"hidden_chain: two chains are named {name!r}. Give each its own name.")
        ones = torch.ones(declaration.observed.batch)
        self.chains[name], self.scales[name] = declaration, scale_and_mask(ones, context["scale"], context["mask"])

    def _pyro_sample(self, site: Message) -> None:
        name, distribution = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if not site["is_observed"] and name in self._given:
            site["value"] = _value_for(name, self._given[name], distribution)
        elif site["value"] is None:
            self.unknown(site)

    def _pyro_param(self, site: Message) -> None:
        if site["name"] in self._given:
            self.set_param(site, as_tensor(self._given[site["name"]]).double())

    def _pyro_post_param(self, site: Message) -> None:
        self.values[site["name"]] = self.value_of(site["value"])

    def _pyro_post_sample(self, site: Message) -> None:
        name, distribution = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if isinstance(distribution, HiddenMarkov):
            self._record(name, distribution.declare(site["value"]), site)
        elif not site["is_observed"] or site["infer"].get("_deterministic"):
            self.values[name] = site["value"]
        elif torch.is_tensor(site["value"]):
            # What `poutine.condition` fixes ahead of the chains is given, as `params` are: its density is no evidence.
            site["is_given"] = not self.chains and is_conditioned(name)
            self.observe(site)

    def observe(self, site: Message) -> None:
        if site["is_given"]:
            return
        density = exact_log_prob(site["fn"], site["value"])
        self.other_evidence += float(scale_and_mask(density, site["scale"], site["mask"]).sum())

    def then(
        self,
        program: Program,
        data: Any,
        read: Callable[[Any], Any],
        *,
        seed: int | None = None,
        gradients: bool = False,
        validate: bool = True,
    ) -> Any:
        """Run the program, and return `read(self)`, which is computed in the same isolation."""
        validation = nullcontext() if validate else pyro.validation_enabled(False)
        with isolated(seed), torch.set_grad_enabled(gradients), validation, _without_minibatches():
            with self:
                program(data)
            if not self.chains:
                raise ValueError(self._NO_CHAIN)
            return read(self)

    def of(self, program: Program, data: Any, seed: int | None = None) -> "Run":
        if np.isnan(self.then(program, data, lambda run: run.other_evidence, seed=seed)):
            raise ValueError(
                "model: an observed site or factor outside the chain has a log density of NaN. Check its data."
            )
        return self

    def chosen(self, chain: str | None) -> str:
        if chain is None and len(self.chains) == 1:
            return next(iter(self.chains))
        if chain is None or chain not in self.chains:
            raise ValueError(
                f"chain: expected one of the program's chains {list(self.chains)}, got {chain!r}. Name it with chain=."
            )
        return chain


@contextmanager
def _without_minibatches() -> Iterator[None]:
    """An exact answer takes all the data. A plate settles its size before any handler is asked, hence the patch."""
    choose = vars(SubsampleMessenger)["_subsample"]
    SubsampleMessenger._subsample = staticmethod(
        lambda name, size=None, subsample_size=None, subsample=None, *rest, **options: choose(
            name, size, None, subsample, *rest, **options
        )
    )
    try:
        yield
    finally:
        SubsampleMessenger._subsample = choose


def value_for(name: str, given: Any, shape: tuple[int, ...]) -> torch.Tensor:
    if type(given) is np.ndarray and given.dtype == float and given.shape == shape:
        return torch.from_numpy(given.copy())  # what follows would take five calls to torch
    if (value := as_tensor(given).double()).shape != shape and value.numel() != 1:
        hint = " If these are draws, pass them as an ArviZ object." if value.shape[1:] == shape else ""
        raise ValueError(f"params[{name!r}]: expected shape {tuple(shape)}, got {tuple(value.shape)}.{hint}")
    return value.expand(shape)


def _value_for(name: str, given: Any, distribution: Any) -> torch.Tensor:
    value = value_for(name, given, distribution.shape())
    value = value.to(device) if (device := gpu_of(distribution)) else value
    is_index = (
        getattr(distribution, "has_enumerate_support", False)
        and not distribution.enumerate_support(False).is_floating_point()
    )
    return value.long() if is_index else value


class Simulation(Run):
    """A run in which every unknown is drawn from its prior, and every chain draws its observations."""

    _NO_CHAIN = (
        "model: drawing new data needs a hidden_chain, and this program has none; a pyro.markov loop can only be "
        "scored. Replace the loop by ph.hidden_chain(name, pi, A, emission, obs=data)."
    )

    def __init__(self, values: Mapping[str, Any], length: int | None) -> None:
        super().__init__(values)
        self._length = length
        self.draws: dict[str, tuple[torch.Tensor, np.ndarray]] = {}

    def unknown(self, site: Message) -> None:
        try:
            site["value"] = draw_from(site["fn"])
        except NotImplementedError:
            raise ValueError(
                f"{site['name']}: its prior, {type(base_of(site['fn'])).__name__}, cannot be drawn from. Give it a "
                "proper prior or a value, or draw from a posterior with ph.posterior_predictive."
            ) from None

    def handle(self, name: str, declaration: Declaration) -> Any:
        super().handle(name, declaration)
        values, _ = self.draws[name] = declaration.draw()
        return declaration.observed.pad(values, values[0])

    def _pyro_post_sample(self, site: Message) -> None:
        super()._pyro_post_sample(site)
        if site["name"] in self.chains:
            self.draws[site["name"]] = self.chains[site["name"]].draw()

    def _pyro_chain_length(self, message: Message) -> None:
        if self._length is not None:
            message["value"], message["done"] = unobserved(self._length), True


def draw_from(prior: torch.distributions.Distribution) -> torch.Tensor:
    """A draw, from torch's generator. Its own Dirichlet sampler is wrong at small concentrations."""
    if not isinstance(base := base_of(prior), torch.distributions.Dirichlet):
        return prior.sample()
    shape = base.concentration.double()
    return (torch.distributions.Gamma(shape + 1, 1).sample().log() + torch.rand_like(shape).log() / shape).softmax(-1)
