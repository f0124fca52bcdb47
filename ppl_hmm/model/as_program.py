"""An HMM with its data as a Pyro program: its sites, and then its chain."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.running import untraced
from ppl_hmm.chain.tabled import Emits, Tabled, declare_tables
from ppl_hmm.model.arrays import Arrays, merged
from ppl_hmm.model.layout import Layout, covariates_of, designs_at
from ppl_hmm.model.links import Transforms
from ppl_hmm.model.observations import EVERY
from ppl_hmm.model.resolution import Ceiling
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import LogProbs, initial_at, least_reach, log_probs_at, matrices_at, space_at
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR, StateSpace
from ppl_hmm.model.transitions.sticky_hdp import AboutBeta


def sample_sites(model: Structure, transforms: Transforms | None = None) -> Arrays:
    """Declare each unknown to Pyro, and return every site as one draw."""
    if lacking := [name for name, parameter in model.parameters.items() if parameter.lacks_prior]:
        raise ValueError(
            f"{', '.join(lacking)}: the default prior depends on data, and there are none. "
            "Give a value or a prior, or use model.resolve(data)."
        )
    values: Arrays = {}
    # Under a StickyHDP the prior of pi reads sites that come with A.
    for link in sorted(model.links.values(), key=lambda link: isinstance(link.argument.prior, AboutBeta)):
        for name in link.sites():
            hints = {"transform": transforms[name](values)} if transforms and name in transforms else {}
            values[name] = link.given(model.parameters[name], values).sample(model.shapes[name], **hints)[None]
    return values


class Program:
    """Without a `space`, each run finds one that suits its own values."""

    def __init__(
        self,
        model: Structure,
        layout: Layout,
        space: StateSpace | None = None,
        *,
        is_observed: bool = True,
        transforms: Transforms | None = None,
    ) -> None:
        self.model, self.layout, self.space, self._is_observed = model, layout, space, is_observed
        self._given = transforms or {}
        is_learned = any(
            not model.parameters[site].is_fixed for name in model.emitted for site in model.links[name].sites()
        )
        self._ceiling = Ceiling(model, layout) if is_observed and is_learned and any(model.resolutions) else None

    @cached_property
    def _transforms(self) -> Transforms:
        each = (self.model.links[name].transforms(self.layout.designs[name]) for name in self.model.varying)
        return merged(*each) | self._given

    def __call__(self, data: Any = None) -> Tensor:
        """The chain "z". With durations, its states are the pairs of state and age."""
        return declare_tables("z", self.declaration(self.sample_sites()))

    def sample_sites(self) -> Arrays:
        with untraced():
            transforms = self._transforms
        values = sample_sites(self.model, transforms)
        if self._ceiling:
            pyro.factor("resolution", self._ceiling.log_factor(values))
        return values

    def declaration(self, values: Arrays) -> Tabled:
        model, layout, space = self.model, self.layout, self.space or self._space_at(values)
        with untraced():
            designs, which = layout.matrices
        pi, A = initial_at(model, values, layout.starting, space)[0], matrices_at(model, values, designs, space)[0]
        unseen = LogProbs(torch.zeros(1), None, layout.labels)
        logs, codes, labels, _ = log_probs_at(model, values, layout, space) if self._is_observed else unseen
        observed = from_steps(torch.tensor(layout.numbers) if self._is_observed else None, layout.steps, None)
        observed = replace(observed, labels=labels if len(labels) else None)
        pi, emits, rows = pi[0] if len(pi) == 1 else pi, self._emits(values, space), codes and codes.at(EVERY)
        return Tabled(pi, None, emits, observed, A, which, logs[0], rows, targets=space.targets)

    def _space_at(self, values: Arrays) -> StateSpace:
        model = self.model
        if not model.transitions.families():
            return model.state_space()
        arrays = {name: value.numpy(force=True) for name, value in values.items()}
        if self._is_observed:
            return space_at(model, arrays, self.layout)
        return model.state_space(least_reach(model, arrays, self.layout, TRUNCATION_ERROR))

    def _emits(self, values: Arrays, space: StateSpace) -> Emits:
        model, layout, owners = self.model, self.layout, EVERY if space.owners is None else space.owners

        def draw(rows: int) -> Tensor:
            arrays = {name: value.numpy(force=True) for name, value in values.items()}
            designs = designs_at(model, model.emitted, layout.covariates, np.arange(rows))
            kept = model.emission.kept_from((layout.covariates or covariates_of(model, layout.steps)).observed.values())
            pick = (0, *np.indices((rows, space.states)).reshape(2, -1))
            rng = np.random.default_rng(int(torch.randint(2**62, ())))
            drawn = model.emission.sample(model.arguments_at(model.emitted, arrays, designs) | kept, pick, rng)
            return torch.tensor(drawn.reshape(rows, space.states, *drawn.shape[1:])[:, owners], dtype=torch.float64)

        def score(numbers: Tensor) -> Tensor:
            if layout.emitting:
                raise ValueError("An emission with a Formula scores only the model's own data. Pass them as data.")
            arguments = model.arguments_at(model.emitted, values, {})
            return model.emission.log_probs(arguments, numbers.detach().double().numpy(), 1)[0][:, owners]

        return Emits(space.size, (len(model.emission.column_kinds()),)[: model.emission.event_dim], score, draw)


def as_sampled(model: Structure, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One value of some sites, under the names by which they are declared to Pyro."""
    return {
        key: part for name, value in values.items() for key, part in model.parameters[name].as_sampled(value).items()
    }
