"""Emission: the family of a distribution's class."""

import inspect
from typing import Any

import torch
from torch.distributions import Distribution

from ppl_hmm.model.families.any_distribution import AnyDistribution
from ppl_hmm.model.families.bernoulli import Bernoulli
from ppl_hmm.model.families.binomial import Binomial
from ppl_hmm.model.families.exponential import Exponential
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.families.multinomial import Multinomial
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.families.poisson import Poisson
from ppl_hmm.model.priors import is_class

_BUILT_IN = (Bernoulli, Binomial, Exponential, Normal, Poisson)  # with the names and arguments of torch's


def Emission(distribution: type[Distribution], /, **arguments: Any) -> Family:
    """The family of a distribution class. Its arguments are given by name, as for any family, or left out.

    Of alternatives, such as `probs` and `logits`, the one named is used, else the first. Whole numbers, such as a
    Binomial's `total_count`, must be given. Where there is a built-in family with the same arguments, it is that one.

    >>> import pyro.distributions as dist
    >>> list(Emission(dist.StudentT, df=4).parameters)
    ['df', 'loc', 'scale']
    """
    if not (isinstance(distribution, type) and issubclass(distribution, Distribution)):
        raise TypeError(f"Emission: expected a distribution's class, as in Emission(dist.Gamma), got {distribution!r}.")
    for family in _BUILT_IN:
        if is_class(distribution, family.__name__) and arguments.keys() <= inspect.signature(family).parameters.keys():
            return family(**arguments)
    kind = Multinomial if issubclass(distribution, torch.distributions.Multinomial) else AnyDistribution
    return kind(distribution, **arguments)
