"""Find the Markov chains among a program's discrete sites, and tabulate them.

One watched run shows what each site depends on. After that all the steps take the same state, under `torch.vmap`, so a
single run scores every move and every emission.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.graphs.site_scores import MAX_LOG_PROBS, PARAMS, PROBES, Site, agree, batched, check_same_sites, run_sites

LEAST_LOG_PROB = -700.0  # the kernels take transitions as probabilities, which end about here


class NotOneChain(ValueError):
    """The hidden sites do not form first-order chains over one set of states."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"model: {cause}, so the program is not one first-order hidden chain. ph.log_likelihood still gives its "
            "total, and ph.FactorGraph.from_program its marginals and best assignment. For the other verbs, combine "
            "the hidden sites of a step into one state."
        )


class LogProbs(NamedTuple):
    """Log probabilities. `transitions` and `emitted` have a row for each element of each hidden site."""

    transitions: Tensor
    emitted: Tensor
    rest: Tensor  # of the observed sites that no state affects


class Unrolled:
    """The chains that `program` declares site by site. `values` fixes its unknowns; `outside` sites are not scored."""

    def __init__(self, program: Callable[[], Any], values: Mapping[str, Any], outside: set[str]) -> None:
        self._program, self._is_batchable = program, True
        sites, self._escaped = run_sites(program, values, None, True)
        self._sites = sites
        _refuse_unscorable(sites, outside)
        self._hidden = {name: site for name, site in sites.items() if site.support is not None}
        self.free = [
            name for name, site in sites.items() if not (site.parents or name in self._hidden or name in outside)
        ]
        self.states = _count_states(self._hidden)
        self._emitters = _emitters_of(sites)
        self._runs = _runs_of(self._hidden)
        self._sizes = [site.size for site in self._hidden.values()]
        self._probes = PROBES if sum(self._sizes) < 1000 else 2  # a long path has many chances to show a fault
        if (self.states + self._probes) * sum(site.log_prob.numel() for site in sites.values()) > MAX_LOG_PROBS:
            raise ValueError(
                f"model: tabulating {sum(self._sizes):,} steps of {self.states:,} states would take more than "
                f"{MAX_LOG_PROBS:,} scores. Write the loop as ph.hidden_chain, which needs no table of moves by step."
            )
        self._rows = dict(zip(self._hidden, np.split(np.arange(sum(self._sizes)), np.cumsum(self._sizes)[:-1])))
        self.steps, self.places = self._lay_out()

    @property
    def branches_on_values(self) -> bool:
        """Whether other `values` could give another structure."""
        return bool(self._escaped & PARAMS)

    @property
    def emitting(self) -> frozenset[str]:
        """The observed sites that depend on a state."""
        return frozenset().union(*self._emitters.values())

    def tabulate(self, values: Mapping[str, Any]) -> LogProbs:
        """Moves (rows, from, to) and emissions (rows, state). A first step has pi for every `from`."""
        return self._tables_in(self._score_each(values, self._steady_paths))

    def tabulate_and_check(self, values: Mapping[str, Any]) -> LogProbs:
        """As `tabulate`, having settled how the program can be run and tried the tables on other paths."""
        rows, steady = np.arange(sum(self._sizes)), self._steady_paths
        paths = np.random.default_rng(0).integers(self.states, size=(self._probes, len(rows)))
        try:
            found = self._score_each(values, np.concatenate([steady, paths]))
        except Exception:  # if it is a true error, it comes back with a plain traceback
            self._is_batchable = False
            if self._escaped - PARAMS:  # it may branch on its states, so every pair of them is tried side by side
                is_odd = np.repeat(np.arange(len(self._sizes)) % 2, self._sizes)
                paths = np.array([*paths, *(np.where(is_odd, *pair) for pair in permutations(range(self.states), 2))])
            found = self._score_each(values, np.concatenate([steady, paths]))
        tables, before = self._tables_in(found), rows.copy()
        transitions, emitted = tables.transitions.detach().numpy(), tables.emitted.detach().numpy()
        for run in self._runs:
            for earlier, later in pairwise(run):
                before[self._rows[later]] = self._rows[earlier]
        is_predicted = agree(
            found.transitions[self.states :].detach().numpy(), transitions[rows, paths[:, before]]
        ).all(-1)
        is_predicted &= agree(found.emitted[self.states :].detach().numpy(), emitted[rows, paths])
        faults = {
            "or what it emits has a log probability of NaN. Hide missing observations with poutine.mask, and check "
            "that the parameters are valid": np.isnan(transitions).any((1, 2)) | np.isnan(emitted).any(1),
            "or what it emits reads other elements of its plate, or random numbers of its own. Use a Python loop in "
            "place of the plate, and draw only with pyro.sample": ~is_predicted.all(0),
            "has probabilities that do not sum to one. Mask a hidden site with poutine.mask, not with .mask()": (
                np.abs(np.exp(transitions).sum(-1) - 1).max(-1) > 1e-5
            ),
        }
        for fault, is_found in faults.items():
            for name in self._names_where(is_found):
                raise ValueError(f"Site {name!r} {fault}.")
        for name in self._names_where(((transitions < LEAST_LOG_PROB) & (transitions > -np.inf)).any((1, 2))):
            raise NotOneChain(f"site {name!r} has a move whose chance is too small for a float, yet not zero")
        return tables

    def _names_where(self, is_found: np.ndarray) -> list[str]:
        """The first site with such an element. Padding may hold anything."""
        rows = np.intersect1d(np.flatnonzero(is_found), self.places)
        return [name for name, own in self._rows.items() if own[0] <= rows[0] <= own[-1]] if len(rows) else []

    @property
    def _steady_paths(self) -> np.ndarray:
        return np.arange(self.states)[:, None].repeat(sum(self._sizes), 1)

    def _score_each(self, values: Mapping[str, Any], paths: np.ndarray) -> LogProbs:
        """Along each path: the transitions (paths, rows, to), and what is emitted (paths, rows)."""
        if self._is_batchable:
            return batched(partial(self._score, values), torch.from_numpy(paths))
        return LogProbs(*map(torch.stack, zip(*(self._score(values, path) for path in torch.from_numpy(paths)))))

    def _tables_in(self, found: LogProbs) -> LogProbs:
        return LogProbs(found.transitions[: self.states].transpose(0, 1), found.emitted[: self.states].T, found.rest[0])

    def _score(self, values: Mapping[str, Any], path: Tensor) -> LogProbs:
        states = dict(zip(self._hidden, path.split(self._sizes)))
        # A program that cannot be batched may branch on a state, and so use more sites than it did at first.
        sites, escaped = run_sites(self._program, values, states, not self._is_batchable)
        self._escaped |= escaped
        check_same_sites(sites, self._sites)
        for name, site in sites.items():
            if not site.parents <= self._sites[name].parents:
                raise NotOneChain(f"site {name!r} depends on {sorted(site.parents)} in one branch")

        def emitted_by(name: str, hidden: Site) -> Tensor:
            terms = [_total_by_element(sites[emitter], hidden) for emitter in self._emitters[name]]
            return reduce(torch.add, terms) if terms else torch.zeros(hidden.size, dtype=torch.float64)

        return LogProbs(
            torch.cat([sites[name].log_prob for name in self._hidden]),
            torch.cat([emitted_by(name, site) for name, site in self._hidden.items()]),
            sum((sites[name].log_prob.sum() for name in self.free), torch.zeros((), dtype=torch.float64)),
        )

    def _lay_out(self) -> tuple[Steps, np.ndarray]:
        """The sequences, each to its last unmasked step, and each step's row (sequences, longest) of the tables."""
        seen = np.concatenate([self._first_seen(name) for name in self._hidden])
        is_present = np.concatenate([np.full(site.size, site.present) for site in self._hidden.values()])
        is_present |= ~np.isnan(seen)
        sequences = [
            rows[: np.flatnonzero(is_present[rows])[-1] + 1]
            for run in self._runs
            for rows in np.stack([self._rows[name] for name in run], 1)
            if is_present[rows].any()
        ]
        if not sequences:
            raise ValueError("data: expected at least one step, but the program masks them all.")
        lengths, rows = list(map(len, sequences)), np.concatenate(sequences)
        names = pd.Index([each for name, site in self._hidden.items() for each, _ in site.elements(name)], name="site")
        several = len(sequences) > 1 or any(site.shape for site in self._hidden.values())
        places = np.stack([np.pad(rows, (0, max(lengths) - len(rows)), "edge") for rows in sequences])
        return Steps(seen[rows], offsets_of(lengths), several, index=names[rows]), places

    def _first_seen(self, name: str) -> np.ndarray:
        """For each element of a hidden site, the first number that it emits, or NaN if all are masked."""
        seen = np.full(len(self._rows[name]), np.nan)
        for site in (self._sites[emitter] for emitter in reversed(self._emitters[name])):
            numbers = site.value.numpy(force=True).ravel()
            is_whole = len(numbers) and len(numbers) % site.size == 0
            numbers = numbers[:: len(numbers) // site.size] if is_whole else np.zeros(site.size)
            shown = np.where(site.present, np.where(np.isfinite(numbers), numbers, 0.0), np.nan)
            shown = shown[_by_element(site, self._hidden[name])]
            first = shown[np.arange(len(seen)), np.isnan(shown).argmin(1)]
            seen = np.where(np.isnan(first), seen, first)
        return seen


def _by_element(site: Site, hidden: Site) -> np.ndarray:
    """The positions of an observed site's elements, in a row for each element of the hidden site that emits them."""
    axes = [site.plates[plate] for plate in sorted(hidden.plates, key=hidden.plates.__getitem__)]
    others = [axis for axis in range(len(site.shape)) if axis not in axes]
    return np.arange(site.size).reshape(site.shape).transpose(axes + others).reshape(hidden.size, -1)


def _total_by_element(site: Site, hidden: Site) -> Tensor:
    if (site.shape, site.plates) == (hidden.shape, hidden.plates):
        return site.log_prob
    return site.log_prob[torch.from_numpy(_by_element(site, hidden))].sum(1)


def _refuse_unscorable(sites: dict[str, Site], outside: set[str]) -> None:
    for name, site in sites.items():
        if site.parents and name in outside:
            raise ValueError(
                f"Site {name!r} is an unknown whose distribution depends on the hidden state {min(site.parents)!r}. "
                "Only observed sites may: give it obs=, or draw it once for each state before the loop."
            )
        if site.is_scaled and (site.parents or site.support is not None):
            raise ValueError(
                f"Site {name!r} lies in poutine.scale, which could weight its sequence or temper its states. Remove "
                "that, or use ph.hidden_chain with Sequences(weights=...)."
            )


def _count_states(hidden: dict[str, Site]) -> int:
    counts = {len(site.support): name for name, site in hidden.items() if site.support is not None}
    if len(counts) > 1:
        raise NotOneChain(
            "the sites " + " and ".join(f"{name!r} ({count} states)" for count, name in counts.items()) + " differ"
        )
    return next(iter(counts))


def _sole_parent(name: str, site: Site, sites: dict[str, Site]) -> str:
    if len(site.parents) > 1:
        first, second, *more = (other for other in sites if other in site.parents)
        raise NotOneChain(
            f"site {name!r} depends on the hidden sites {first!r}, {second!r}{' and more' * bool(more)} (every later "
            "site depends on a state that reaches Python, through `if`, `.item()` or indexing a list)"
        )
    (parent,) = site.parents
    if not _plate_sizes(sites[parent]).items() <= _plate_sizes(site).items():
        raise NotOneChain(f"site {name!r} reads {parent!r} from outside that site's plates")
    return parent


def _plate_sizes(site: Site) -> dict[str, int]:
    return {plate: site.shape[axis] for plate, axis in site.plates.items()}


def _emitters_of(sites: dict[str, Site]) -> dict[str, list[str]]:
    """The observed sites that depend on each site."""
    emitters: dict[str, list[str]] = {name: [] for name in sites}
    for name, site in sites.items():
        if site.parents and site.support is None:
            emitters[_sole_parent(name, site, sites)].append(name)
    return emitters


def _runs_of(hidden: dict[str, Site]) -> list[list[str]]:
    """The hidden sites, strung together in the order of their steps."""
    runs: list[list[str]] = []
    ending_at: dict[str, list[str]] = {}
    for name, site in hidden.items():
        if len(site.plates) < len(site.shape):
            raise NotOneChain(
                f"site {name!r} holds states of shape {site.shape} that no pyro.plate declares independent"
            )
        if not site.parents:
            runs.append(run := [])
        elif (parent := _sole_parent(name, site, hidden)) not in ending_at or site.plates != hidden[parent].plates:
            raise NotOneChain(f"site {parent!r} branches into several hidden states, {name!r} among them")
        else:
            run = ending_at.pop(parent)
        run.append(name)
        ending_at[name] = run
    return runs
