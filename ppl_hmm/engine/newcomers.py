"""Members of a group that the parameters were not learned on. Their own data tell what their effects may be.

Given the parameters, each set of members that share sequences has a small posterior of its own. Laplace's method finds
its peaks, and importance sampling about those corrects their shape. The points are fixed, so answers never vary.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import logsumexp, softmax

from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.groups import grouped_sites, tied_together
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import count_draws, draws_at
from ppl_hmm.model.transitions.markov import StateSpace

MOST_NEW = 100  # effects that share sequences. Their curvature takes half the square of that in likelihoods
_POINTS, _FEWEST_POINTS = 1024, 16  # for all the parameters' draws, and for each
_TRIALS = 64  # points of the prior. Peaks are sought from the best of each few, and from the typical member
_STEP = 0.01  # of differences, in standard deviations
_SIZES = np.array([0, 1, 0.5, 0.2, 0.05, 0.01])  # at which Newton's step is tried
_MOST_ENTRIES = 2**22
# The powers to which the data's information is raised in the proposal, and their shares. The wider guard the tails.
_GUARDED = np.array([1, 0.25, 0]), np.array([0.8, 0.15, 0.05])


def has_newcomers(known: Structure, model: Structure) -> bool:
    """Whether laying data out has added members to a model that was fixed."""
    return bool(known.codings) and any(known.shapes[site] != model.shapes[site] for site in grouped_sites(known))


def normal_points(count: int, size: int) -> np.ndarray:
    """(count, size), spread more evenly than chance would. Each run of a power of two of them is so too."""
    uniform = scipy.stats.qmc.Sobol(size, rng=0).random_base2((count - 1).bit_length())[:count]
    return scipy.special.ndtri(uniform.clip(1e-12, 1 - 1e-12))


class _Peaks(NamedTuple):
    """Each (peaks, draws, sets, ...)."""

    means: np.ndarray
    precisions: np.ndarray
    log_shares: np.ndarray


class Newcomers:
    """`known` are values for the members that it had before, and `bind` takes values and perhaps a state space.

    Points are (points, draws, sets, effects).
    """

    def __init__(self, model: Structure, layout: Layout, known: Values, bind: Callable[..., BoundModel]) -> None:
        self._model, self._steps, self.known, self._bind = model, layout.steps, known, bind
        self._places: dict[str, np.ndarray] = {}  # of each site's new entries, among those of all the sites
        self._scales, groups, total = {}, [], 0
        for site, (name, number, scale) in grouped_sites(model).items():
            if added := model.shapes[site][0] - (first := known[site].shape[1]):
                places = np.arange(total, total := total + added * known[site][0, 0].size)
                self._places[site], self._scales[site] = places.reshape(added, *known[site].shape[2:]), scale
                groups.append(layout.designs[name][number].groups - first)  # type: ignore[operator]
        rows = [places.reshape(len(places), -1) for places in self._places.values()]
        self._sets, self._owners = tied_together(layout.steps, groups, rows)
        if self._sets.shape[1] > MOST_NEW:
            raise ValueError(
                f"data: {self._sets.shape[1]} effects of new members share sequences, past the limit of {MOST_NEW}. "
                "Make each member a sequence with Sequences(by=), or fit the model with these data too."
            )
        self._order = np.argsort(self._sets, None)[-total:]  # the padding, which acts on nothing, is left out
        owned = np.flatnonzero(self._owners >= 0)
        self._totals = scipy.sparse.csr_array(
            (layout.steps.copies[owned], (owned, self._owners[owned])), (layout.steps.count, len(self._sets))
        )

    @cached_property
    def values(self) -> Values:
        """For one set of parameters the effects' mode, as a fit has it; and for many, a draw of them at each."""
        return self._with(self.known, self._own)

    @cached_property
    def _own(self) -> np.ndarray:
        return self._peaks.means[0] if count_draws(self.known) == 1 else self._sampled[0][0]

    def drawn(self) -> Values:
        """Many draws of the effects, however few the parameters have."""
        return self._at(self.known, self._sampled[0])

    def shifts(self) -> np.ndarray:
        """(draws, sequences): from the log-likelihoods at its `values` to those with the effects integrated out."""
        return self._shifts

    @cached_property
    def _shifts(self) -> np.ndarray:
        logs = self._log_likelihoods(self.known, self._own[None])[0]
        shares = np.where(logs > -1e199, self._sampled[1] - logs, 0) / np.maximum(self._totals.sum(0), 1e-300)
        return shares[:, self._owners] * (self._owners >= 0)

    def filtered(self) -> np.ndarray:
        """(steps, K). Only a member's earlier steps weigh its effects, so the proposal spans from prior to peak."""
        powers = np.append(4.0 ** -np.arange(np.log(self._peaks.precisions.max()) / np.log(4) + 1), 0)
        steps, total, rng = self._steps, np.array(-np.inf), np.random.default_rng(0)
        (sequence, _), lasts, is_new = steps.positions(), steps.offsets[1:] - 1, self._owners >= 0
        order = np.argsort(self._owners, stable=True)
        firsts = np.searchsorted(self._owners[order], self._owners[order])
        for known, noise in self._parts(max(2 * _POINTS // count_draws(self.known), 1)):
            points, log_ratios = self._proposed(known, noise, powers, np.full(len(powers), 1 / len(powers)), rng)
            chains = self._bound_at(known, points).chains()
            for chain, log_ratio in zip(chains, log_ratios.reshape(-1, len(self._sets))):
                logs = chain.space.marginal(chain.messages(backward=False), np.logaddexp).clip(-1e200)
                own = chain.weighted(np.logaddexp.reduce(logs[lasts], 1) * (steps.lengths > 0))[order].clip(-1e10)
                earlier = np.empty(steps.count)  # of the same members' sequences
                earlier[order] = (own.cumsum() - own) - (own.cumsum() - own)[firsts]
                weights = (log_ratio[self._owners] + earlier)[sequence]
                total = np.logaddexp(
                    total, logs + np.where(is_new[sequence], weights, -np.logaddexp.reduce(logs, 1))[:, None]
                )
        return softmax(total, 1)

    # The likelihood at points.

    def _with(self, known: Values, effects: np.ndarray) -> Values:
        """With these effects (draws, sets, effects) of the new members."""
        entries, found = effects.reshape(len(effects), -1)[:, self._order], dict(known)
        for site, places in self._places.items():
            before = np.broadcast_to(known[site], (len(entries), *known[site].shape[1:]))
            found[site] = np.concatenate([before, entries[:, places]], 1)
        return found

    def _at(self, known: Values, points: np.ndarray) -> Values:
        draws = np.tile(np.arange(points.shape[1]), len(points))
        return self._with(draws_at(known, draws), points.reshape(-1, *self._sets.shape))

    def _bound_at(self, known: Values, points: np.ndarray) -> BoundModel:
        return self._bind(self._at(known, points), self._space)

    @cached_property
    def _space(self) -> StateSpace:
        """Stays are followed half as far again as a typical member needs. A search at every point would be dear."""
        reach = self._bind(self._with(self._central, np.zeros((1, *self._sets.shape)))).first.space.reach
        return self._model.state_space(min(reach * 3 // 2, int(self._steps.lengths.max())))

    def _log_likelihoods(self, known: Values, points: np.ndarray) -> np.ndarray:
        """Of each set's sequences, at points (..., draws, sets, effects)."""
        flat, found = points.reshape(-1, *points.shape[-3:]), []
        size = max(1, _MOST_ENTRIES // (flat[0].size + flat.shape[1] * sum(v[0].size for v in known.values())))
        for start in range(0, len(flat), size):
            batches = self._bound_at(known, flat[start : start + size]).batches()
            found += [batch.log_likelihoods().clip(-1e200) @ self._totals for batch in batches]
        return np.concatenate(found).reshape(points.shape[:-1])

    def _heights(self, known: Values, points: np.ndarray) -> np.ndarray:
        return self._log_likelihoods(known, points) - np.square(points).sum(-1) / 2

    # Its peaks.

    @cached_property
    def _central(self) -> Values:
        return {name: value.mean(0, keepdims=True) for name, value in self.known.items()}

    @cached_property
    def _peaks(self) -> _Peaks:
        """At the mean of the parameters, the highest first."""
        (sets, size), known = self._sets.shape, self._central
        starts = 32 if size <= 4 else 8 if size <= 16 else 2  # each costs the square of the size
        trials = normal_points(_TRIALS, size).reshape(starts, -1, 1, 1, size).repeat(sets, 3)
        trials[0] = 0
        means = np.take_along_axis(trials, self._heights(known, trials).argmax(1, keepdims=True)[..., None], 1)[:, 0]
        roots, (rows, columns) = np.broadcast_to(np.eye(size) / 10, (*means.shape, size)), np.triu_indices(size, 1)
        eye = np.eye(size)
        stencil = _STEP * np.vstack([0 * eye[0], eye, -eye, eye[rows] + eye[columns]])[:, None, None, None]
        for update in range(50):
            found = np.moveaxis(self._heights(known, means + np.matvec(roots, stencil)), 0, -1)
            ahead, behind, both = np.split(found[..., 1:] - found[..., :1], [size, 2 * size], -1)
            falls = -(ahead + behind)[..., None] * eye
            falls[..., columns, rows] = ahead[..., rows] + ahead[..., columns] - both
            sizes, directions = np.linalg.eigh(falls.clip(-1e6, 1e6) / _STEP**2)
            turn = directions / np.sqrt(np.abs(sizes).clip(1e-4))[..., None, :]
            axes, widths, turn_back = np.linalg.svd(roots @ turn)
            roots = axes * widths.clip(max=1)[..., None, :] @ turn_back  # no wider than the prior
            slopes = np.vecmat((ahead - behind).clip(-1e6, 1e6) / _STEP / 2, turn)
            means, heights, gains = self._stepped(known, means, np.matvec(roots, slopes))
            if gains.max() < 1e-3 and update:
                break
        precisions = (inverse := np.linalg.inv(roots)).mT @ inverse
        log_shares = heights + np.linalg.slogdet(roots)[1]
        for peak in range(1, starts):  # a peak that was reached before has no share
            apart = np.square(np.matvec(inverse[:peak], means[peak] - means[:peak])).sum(-1)
            log_shares[peak][(apart < 1).any(0)] = -np.inf
        log_shares[log_shares < log_shares.max(0) - 7] = -np.inf
        order = np.argsort(-log_shares, 0)[: (log_shares > -np.inf).sum(0).max()]
        log_shares -= logsumexp(log_shares, 0)
        return _Peaks(*(each[order, 0, np.arange(sets)] for each in (means, precisions, log_shares)))

    def _stepped(self, known: Values, means: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """The best along these steps, its height and its gain."""
        heights = self._heights(known, means + np.multiply.outer(_SIZES, steps))
        return means + _SIZES[heights.argmax(0), None] * steps, heights.max(0), heights.max(0) - heights[0]

    def _peaks_at(self, known: Values) -> _Peaks:
        """At these draws of the parameters, where the data are taken to tell as much as at their mean."""
        means, precisions, log_shares = self._peaks
        if count_draws(self.known) == 1:
            return self._peaks
        count, eye = count_draws(known), np.eye(self._sets.shape[1])
        ratios = np.ones((count, self._sets.size))
        for site, places in self._places.items():
            ratios[:, self._order[places]] = (known[scale := self._scales[site]] / self._central[scale])[:, None]
        ratios = ratios.reshape(count, *self._sets.shape)
        pulls = ratios * np.matvec(precisions, means)
        precisions = eye + ratios[..., None] * (precisions - eye) * ratios[..., None, :]
        roots = np.linalg.inv(np.linalg.cholesky(precisions)).mT
        means, stencil = np.matvec(roots, np.vecmat(pulls, roots)), _STEP * np.vstack([0 * eye[0], eye])
        for _ in range(2):  # each follows the other parameters by Newton's method
            found = self._heights(known, means + np.matvec(roots, stencil[:, None, None, None]))
            slopes = np.moveaxis(found[1:] - found[0], 0, -1) / _STEP + _STEP / 2
            moved = means + np.matvec(roots, slopes.clip(-100, 100))
            heights = np.maximum(self._heights(known, moved), found[0])
            means = np.where((heights > found[0])[..., None], moved, means)
        log_shares = np.where(log_shares > -np.inf, heights + np.linalg.slogdet(roots)[1], -np.inf)
        return _Peaks(means, precisions, log_shares - logsumexp(log_shares, 0))

    # Importance sampling.

    def _parts(self, each: int) -> Iterator[tuple[Values, np.ndarray]]:
        """Some draws of the parameters at a time, with `each` rows of noise (each, draws, 1 + effects)."""
        count, size = count_draws(self.known), self._sets.shape[1]
        noise = normal_points(count * each, 1 + size).reshape(count, each, -1).swapaxes(0, 1)
        part = max(1, _MOST_ENTRIES // (self._sets.size * max(each, self._peaks.means[:, 0, 0].size)))
        for start in range(0, count, part):
            yield draws_at(self.known, slice(start, start + part)), noise[:, start : start + part]

    def _proposed(
        self, known: Values, noise: np.ndarray, powers: np.ndarray, shares: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points from a mixture of the peaks under these powers, and the logs of the prior's density over its own."""
        peaks, eye, parts = self._peaks_at(known), np.eye(self._sets.shape[1]), []
        for mean, precision, log_share in zip(*peaks):
            for power, share in zip(powers, shares):
                lower = np.linalg.cholesky(tempered := eye + power * (precision - eye))
                centre = np.linalg.solve(tempered, power * precision @ mean[..., None])[..., 0]
                parts.append((centre, lower, log_share + np.log(share)))
        signs = rng.choice([-1.0, 1.0], peaks.means.shape[1:])  # or the sets would all move together
        chances, points = scipy.special.ndtr(noise[..., :1]), np.zeros((len(noise), *signs.shape))
        for centre, lower, log_share in parts:
            drawn = centre + np.vecmat(noise[:, :, None, 1:] * signs, np.linalg.inv(lower))
            points, chances = np.where(chances[..., None] >= 0, drawn, points), chances - np.exp(log_share)
        density = np.array(-np.inf)
        for centre, lower, log_share in parts:
            own = np.log(lower.diagonal(0, -2, -1)).sum(-1) - np.square(np.vecmat(points - centre, lower)).sum(-1) / 2
            density = np.logaddexp(density, log_share + own)
        return points, -np.square(points).sum(-1) / 2 - density

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """Points from the effects' posterior at each draw, and each set's log-likelihood there (draws, sets)."""
        count, rng, found, totals = count_draws(self.known), np.random.default_rng(0), [], []
        each, kept = max(_POINTS >> (count - 1).bit_length(), _FEWEST_POINTS), max(_POINTS // count, 1)
        for known, noise in self._parts(each):
            points, log_ratios = self._proposed(known, noise, *_GUARDED, rng)
            logs = self._log_likelihoods(known, points) + log_ratios
            totals.append(logsumexp(logs, 0) - np.log(each))
            counts = np.floor(kept * softmax(logs, 0).cumsum(0).clip(max=1) + rng.random(logs.shape[1:]))
            counts[-1] = kept
            counts = np.moveaxis(np.diff(counts, axis=0, prepend=0), 0, -1).astype(np.int64)
            chosen = np.moveaxis(
                (np.arange(counts.size) % each).repeat(counts.ravel()).reshape(*logs.shape[1:], kept), -1, 0
            )
            found.append(np.take_along_axis(points, rng.permuted(chosen, axis=0)[..., None], 0))
        return np.concatenate(found, 1), np.concatenate(totals)
