"""Running a program once, at given parameter values, to see the chains it declares."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta, Dirichlet, DiscreteHMM, MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import Declaration, as_observed, as_tensor
from ppl_hmm.chain.discrete_hmm import as_hidden_markov
from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.fixing import ParamSetter
from ppl_hmm.chain.handlers import ChainHandler, is_conditioned
from ppl_hmm.chain.observed import unobserved
from ppl_hmm.chain.on_gpu import gpu_of
from ppl_hmm.chain.running import Message, base_of, exact_log_prob, is_masked_out, isolated, scores_as, unvalidated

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
        self._sampled: list[str] = []
        self._params: set[str] = set()  # which, as in a trace, may be declared again
        self._observed: set[str] = set()

    def handle(self, name: str, declaration: Declaration) -> Any:
        if any(isinstance(handler, UnconditionMessenger) for handler in self.inner_handlers()):
            raise ValueError(
                f"model: poutine.uncondition leaves the chain {name!r} with no observations. Pass the program "
                "itself, or draw new data from it with ph.simulate."
            )
        self._record(name, declaration, _compat.enclosing_effects())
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
        for shape in (part.shape for part in (context["scale"], context["mask"]) if isinstance(part, torch.Tensor)):
            sizes = zip(shape[::-1], (*ones.shape[::-1], *[1] * len(shape)))
            if any(size not in (1, wanted) for size, wanted in sizes):
                raise ValueError(
                    f"chain {name!r}: a mask or scale around it takes one value for each sequence, of shape "
                    f"{tuple(ones.shape)}, got {tuple(shape)}. Mark single steps as missing, with NaN."
                )
        self.chains[name], self.scales[name] = declaration, scale_and_mask(ones, context["scale"], context["mask"])

    def _pyro_sample(self, site: Message) -> None:
        name, distribution = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        self._sampled.append(name)
        # What a handler fixes ahead of the chains is given, as `params` are: its density is no evidence.
        site["is_given"] = False
        if site["is_observed"]:
            site["is_given"] = not self.chains and is_conditioned(name)
        elif name in self._given:
            site["value"] = _value_for(name, self._given[name], distribution)
        elif site["value"] is not None:  # by `poutine.replay`, say
            site["is_given"] = True
        elif scores_as(base_of(distribution), Delta):
            site["value"], site["is_given"] = base_of(distribution).v, True
        else:
            self.unknown(site)

    def _pyro_param(self, site: Message) -> None:
        if site["name"] in self._given:
            self.set_param(site, as_tensor(self._given[site["name"]]).double())

    def _pyro_post_param(self, site: Message) -> None:
        self._params.add(site["name"])
        self.values[site["name"]] = self.value_of(site["value"])

    def _pyro_post_sample(self, site: Message) -> None:
        name, distribution = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if (chain := _as_chain(site)) is not None:
            self._record(name, chain["fn"].declare(chain["value"]), chain)
            return
        if not site["is_observed"] and not site["is_given"]:
            self.values[name] = site["value"]
            return
        # A copy, as the program gets back the very object that it passed.
        site = site | {"value": as_observed(name, distribution, site["value"])}
        base = base_of(distribution)
        is_constant = is_masked_out(base) and _is_delta(base)  # as from `pyro.deterministic`
        site["is_prior"] = not is_constant and self._is_reparameterised(site)
        site["is_given"] |= site["is_prior"]
        is_by_hand = isinstance(base, Delta) and base.v is site["value"]
        if is_constant or is_by_hand or site["is_prior"] or not site["is_observed"]:
            self.values[name] = site["value"]
        if not is_constant:
            self._observed.add(name)
            self.observe(site)

    def _is_reparameterised(self, site: Message) -> bool:
        """Whether `poutine.reparam` has made an unknown into this observed Delta, whose density is then its prior."""
        if not (_is_delta(site["fn"]) and any(isinstance(each, ReparamMessenger) for each in self.inner_handlers())):
            return False
        return not any(name.startswith(f"{site['name']}_") for name in self._observed)  # the parts of an observation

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
        validation = nullcontext() if validate else unvalidated()
        with isolated(seed), torch.set_grad_enabled(gradients), validation, _compat.whole_plates():
            with self:
                program(data)
            if len(set(names := [*self._sampled, *self._params])) < len(names):
                twin = max(counts := Counter(names), key=counts.__getitem__)
                raise ValueError(f"model: two sites are named {twin!r}. Give each its own name.")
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


def _is_delta(distribution: Any) -> bool:
    while isinstance(distribution, MaskedDistribution | torch.distributions.Independent):
        distribution = distribution.base_dist
    return isinstance(distribution, Delta)


def _as_chain(site: Message) -> Message | None:
    """A `HiddenMarkov` or `DiscreteHMM` site, with any `.to_event` and `.mask` moved into its scale and mask."""
    distribution, scale, mask = site["fn"], site["scale"], site["mask"]
    inner = distribution
    while scores_as(inner, MaskedDistribution, torch.distributions.Independent):
        inner = inner.base_dist
    if not (isinstance(inner, HiddenMarkov) or scores_as(inner, DiscreteHMM)):
        return None
    if not scores_as(inner, HiddenMarkov, DiscreteHMM):
        raise ValueError(
            f"model: the site {site['name']!r} is a HiddenMarkov with a log_prob of its own, which need not be that of "
            "any chain. Use ph.HiddenMarkov itself, and add the difference with pyro.factor."
        )
    while distribution is not inner:
        if isinstance(distribution, MaskedDistribution):
            own = torch.as_tensor(_compat.mask_of(distribution))
            mask = own if mask is None else own & mask
        else:
            events = (..., *[None] * distribution.reinterpreted_batch_ndims)
            scale, mask = (part[events] if torch.is_tensor(part) else part for part in (scale, mask))
        distribution = distribution.base_dist
    value = as_observed(site["name"], inner, site["value"])
    inner, value = as_hidden_markov(inner, value) if isinstance(inner, DiscreteHMM) else (inner, value)
    return site | {"fn": inner, "value": value, "scale": scale, "mask": mask}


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
        self._record(name, declaration, _compat.enclosing_effects())
        values, _ = self.draws[name] = declaration.draw()
        given = declaration.observed.values  # which the rest of the program goes on to read, as covariates
        return declaration.observed.pad(values, values[0]) if given is None else given

    def _pyro_post_sample(self, site: Message) -> None:
        super()._pyro_post_sample(site)
        if site["name"] in self.chains:
            self.draws[site["name"]] = self.chains[site["name"]].draw()

    def _pyro_chain_length(self, message: Message) -> None:
        if self._length is not None:
            message["value"], message["done"] = unobserved(self._length), True


def draw_from(prior: torch.distributions.Distribution) -> torch.Tensor:
    """A draw, from torch's generator. Its own Dirichlet sampler is wrong at small concentrations."""
    if type(base := base_of(prior)) not in (Dirichlet, torch.distributions.Dirichlet):
        return prior.sample()
    shape = base.concentration.double()
    return (torch.distributions.Gamma(shape + 1, 1).sample().log() + torch.rand_like(shape).log() / shape).softmax(-1)
