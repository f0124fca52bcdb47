"""Read a program's loop once, as a chain, and check that chain against the program itself."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import product as each_of
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import as_numpy, check_probs, normalised
from ppl_hmm.chain.running import Message, is_validating, unvalidated
from ppl_hmm.data.joint_states import JointStates
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.graphs.cells import Cells
from ppl_hmm.graphs.loop_chain import LoopChain
from ppl_hmm.graphs.product import Product
from ppl_hmm.graphs.recording import NotOneChain, Recording, Statement, as_given
from ppl_hmm.graphs.site_scores import PROBES, agree, batched, changing_site, run_sites
from ppl_hmm.graphs.step_tables import Emission, Moves, OnlyScores, Scores, Tabulator, Values

LEAST_LOG_PROB = -700.0  # the kernels take transitions as probabilities, which end about here
_NUDGE = 5e-7  # it shows in a score, yet leaves a simplex within Pyro's tolerance


def read_loop(
    program: Callable[[], Any], values: Values, outside: Collection[str], given: Collection[str]
) -> "Unrolled":
    """`values` fix the unknowns, of which those in `given` are discrete. The sites `outside` are not scored."""
    try:
        return Unrolled(program, values, outside, given, is_narrow=True)
    except NotOneChain:
        raise
    except (ValueError, RuntimeError, IndexError, AssertionError):
        pass  # it may need its states in their full shape. A true error comes back
    return Unrolled(program, values, outside, given, is_narrow=False)


class Unrolled:
    """The chain that `program` declares site by site."""

    def __init__(
        self,
        program: Callable[[], Any],
        values: Values,
        outside: Collection[str],
        given: Collection[str],
        is_narrow: bool,
    ) -> None:
        with torch.inference_mode(False):
            recording = Recording(program, values, outside, is_narrow)
            self._sites = sites = recording.statements
            self._product = product = Product(sites)
            self._cells = Cells(sites, product)
            tabulator = Tabulator(recording.expressions, product, self._cells)
            self._moves, emitters = (
                Moves(tabulator),
                [site for site in sites.values() if site.parents and not site.states],
            )
            try:
                self._emission: Emission | Scores = Emission(tabulator, emitters)
            except OnlyScores as cause:
                self._emission = Scores(tabulator, emitters, str(cause))
            self._free = [site for site in sites.values() if site.name not in product.places]
            self._rest = tabulator.groups([(site, (site.score,)) for site in self._free], [0])
        observed = {product.places[site.name] for site in emitters}
        self._open_ends = frozenset(
            strand.steps for number, strand in enumerate(product.strands) if (number, strand.steps - 1) not in observed
        )
        is_joint = len(product.sizes) > 1
        self._reported = (
            JointStates(each_of(*map(range, product.sizes))) if is_joint else Alphabet(range(product.current))
        )
        # Whether other values could give another structure, or reach the scores by a way that was not recorded.
        self.branches_on_values = recording.branches_on_values
        self._escapes, self._outside = recording.escapes, outside
        with torch.no_grad():
            if not self.branches_on_values:
                with suppress(ValueError, RuntimeError):
                    rng = np.random.default_rng(0)
                    self._check(program, {k: v if k in given else _nudged(v, rng) for k, v in values.items()})
                    return
            self._check(program, values)
        self.branches_on_values = True

    def chain(self, values: Values) -> tuple[LoopChain, Tensor | None]:
        """With the log density of any observed sites that no state affects."""
        values = {name: as_given(value) for name, value in values.items()}
        pi, A = self._moves(values)
        if is_validating():
            check_probs("pi", normalised(pi))
            check_probs("A", normalised(A))
        rests = [group.tables(values)[0][torch.from_numpy(group.entries.ravel())].sum() for group in self._rest]
        emission, which = self._emission, self._moves.which
        chain = LoopChain(
            pi, A, emission(values), emission.observed, which, self._reported, emission.sites, self._open_ends
        )
        return chain, torch.stack(rests).sum() if rests else None

    def _check(self, program: Callable[[], Any], values: Values) -> None:
        """On random paths, each step's move and emission must be those of the program, run as Pyro would run it."""
        cells, rng = self._cells, np.random.default_rng(0)
        hidden = [site for site in self._sites.values() if site.states]
        counts = np.repeat([site.states for site in hidden], [np.prod(site.batch, dtype=int) for site in hidden])
        paths = rng.integers(counts, size=(PROBES if len(counts) < 200 else 1, len(counts)))  # a long one tells enough
        if self._escapes:  # after its last site, a state reaches Python. Any pair of them might lead to more sites
            is_odd = np.repeat(np.arange(len(hidden)) % 2, [np.prod(site.batch, dtype=int) for site in hidden])
            pairs = each_of(range(counts.max()), repeat=2)
            paths = np.array([*paths, *[np.where(is_odd, *pair) % counts for pair in pairs]])
        scores = self._scores_of(program, values, hidden, torch.from_numpy(paths))
        with unvalidated():
            chain, rest = self.chain(values)
            table, codes = chain.log_probs()
        self._check_moves(values)
        table, is_move = as_numpy(table)[slice(None) if codes is None else codes], cells.steps.positions()[1] > 0
        pi, A, which = (as_numpy(part) if torch.is_tensor(part) else part for part in chain.transitions())
        sequences, which = cells.steps.positions()[0] % len(pi), which if len(which) else 0
        self._refuse(np.isnan(table).any(1), _NAN)
        for number, path in enumerate(paths):
            states, moved, emitted = self._along(hidden, path, {name: own[number] for name, own in scores.items()})
            with np.errstate(divide="ignore"):
                ours = np.log(np.where(is_move, A[which, np.roll(states, 1), states], pi[sequences, states]))
            is_same = agree(np.maximum(ours, LEAST_LOG_PROB), np.maximum(moved, LEAST_LOG_PROB))
            self._refuse(~(is_same & agree(table[np.arange(len(states)), states], emitted)), _DIFFERS)
        total = sum(scores[site.name][0].sum() for site in self._free)
        if rest is not None and not (np.isnan(total) or agree(as_numpy(rest), total)):
            raise ValueError(f"Site {self._free[0].name!r} or another that no state affects {_DIFFERS}.")

    def _scores_of(
        self, program: Callable[[], Any], values: Values, hidden: list[Statement], paths: Tensor
    ) -> dict[str, np.ndarray]:
        gaps = _Gaps({site.name: site.gaps for site in self._sites.values() if site.gaps})

        def score(path: Tensor) -> dict[str, Tensor]:
            states = path.split([np.prod(site.batch, dtype=int) for site in hidden])
            found = run_sites(gaps(program), values, {site.name: own for site, own in zip(hidden, states)}, False).sites
            for site in self._sites.values():
                if site.name not in found or found[site.name].size != np.prod(site.batch):
                    raise changing_site(site.name)
            for name in found.keys() - self._sites.keys() - set(self._outside):
                raise changing_site(name)
            return {name: found[name].log_prob for name in self._sites}

        with suppress(Exception):  # if it is a true error, it comes back with a plain traceback
            if len(paths) > 1:
                return {name: as_numpy(own) for name, own in batched(score, paths).items()}
        each = list(map(score, paths))
        return {name: np.stack([as_numpy(own[name]) for own in each]) for name in self._sites}

    def _along(self, hidden: list[Statement], path: np.ndarray, scores: Mapping[str, np.ndarray]) -> tuple[Any, ...]:
        """The chain's state at each step, and the program's log probability of the move into it and of its emission."""
        cells, product, first = self._cells, self._product, 0
        digits, moved = np.zeros((cells.count, len(product.sizes)), int), np.zeros((cells.count, len(product.sizes)))
        for site in hidden:
            own, variable = path[first : (first := first + len(scores[site.name]))], product.variable_of(site)
            digits[cells.of(site), variable] = cells.spread(site, own.reshape(site.batch))[:, 0]
            chosen = scores[site.name][np.arange(len(own)), own]
            moved[cells.of(site), variable] = cells.spread(site, chosen.reshape(site.batch))[:, 0]
        emitted = np.zeros(cells.count)
        for site in (self._sites[name] for name in product.places if not self._sites[name].states):
            emitted[cells.of(site)] += cells.spread(site, scores[site.name].reshape(site.batch)).sum(1)
        rows, steps = np.arange(len(cells.rows)), cells.steps.positions()[1]
        digits = np.take_along_axis(digits[cells.rows], np.maximum.accumulate(cells.is_drawn * rows[:, None]), 0)
        roles = [np.where(steps >= lag, np.roll(digits[:, variable], lag), 0) for variable, lag in product.roles]
        moved = np.where(cells.is_drawn, moved[cells.rows], 0.0).sum(1)
        return np.ravel_multi_index(roles, product.shape), moved, emitted[cells.rows]

    def _check_moves(self, values: Values) -> None:
        for group in (group for groups in self._moves.groups for group in groups):
            table = as_numpy(group.tables({name: as_given(value) for name, value in values.items()})[0])
            table = table.reshape(len(table), -1, table.shape[-1])
            faults = {_NAN: np.isnan(table).any((1, 2))}
            if group.sites[0].is_log:
                faults[_UNSUMMED] = np.abs(np.exp(table).sum(-1) - 1).max(-1) > 1e-5
                faults[_RARE] = ((table < LEAST_LOG_PROB) & (table > -np.inf)).any((1, 2))
            for fault, is_found in faults.items():
                for place in np.flatnonzero((is_found[group.entries] & (self._cells.row_of[group.cells] >= 0)).any(1)):
                    name = group.sites[place].name
                    raise (
                        NotOneChain(f"site {name!r} {fault}")
                        if fault is _RARE
                        else ValueError(f"Site {name!r} {fault}.")
                    )

    def _refuse(self, is_found: np.ndarray, fault: str) -> None:
        """Name a hidden site at the first such step."""
        if is_found.any():
            cell, sites = self._cells.rows[is_found.argmax()], reversed(self._sites.values())
            site = next(own for own in sites if own.states and cell in range(self._cells.count)[self._cells.of(own)])
            raise ValueError(f"Site {site.name!r} or what it emits {fault}.")


_NAN = (
    "has a log probability of NaN. Hide missing observations with poutine.mask, and check that the parameters are valid"
)
_DIFFERS = (
    "reads other elements of its plate, random numbers of its own, or a state by a way that torch does not show. Use "
    "a Python loop in place of the plate, and draw only with pyro.sample"
)
_UNSUMMED = "has probabilities that do not sum to one. Mask a hidden site with poutine.mask, not with .mask()"
_RARE = "has a move whose chance is too small for a float, yet not zero"


def _nudged(value: Tensor, rng: np.random.Generator) -> Tensor:
    """Each entry by its own share, so that no ratio or difference of two stays as it was."""
    value = as_given(value).detach()
    if not value.is_floating_point():
        return value
    shares = torch.as_tensor(rng.uniform(_NUDGE / 10, _NUDGE, tuple(value.shape)), device=value.device)
    return value * (1 - shares) if _compat.any_true(value != 0) else value + shares


class _Gaps(Messenger):
    """Masks what these sites observe as NaN."""

    def __init__(self, gaps: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._gaps = gaps

    def _pyro_sample(self, site: Message) -> None:
        if site["name"] in self._gaps:
            self._own, (is_seen, site["value"]) = site["value"], self._gaps[site["name"]]
            site["mask"] = is_seen if site["mask"] is None else is_seen & site["mask"]

    def _pyro_post_sample(self, site: Message) -> None:
        if site["name"] in self._gaps:
            site["value"] = self._own
