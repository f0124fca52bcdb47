"""Formula: a parameter that depends on covariates, and the sites that stand behind it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import logit
from torch.distributions import AffineTransform, ComposeTransform, Distribution, Transform

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.transforms import Linear
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.syntax import Block, blocks_of
from ppl_hmm.data.terms import Coding, Design, design_of
from ppl_hmm.model.arrays import Array, Arrays, Coords, Values, library_of, like, sigmoid, softmax
from ppl_hmm.model.default_priors import HalfStudentT, OrthogonalNormal
from ppl_hmm.model.links import Link, Transforms, by_row
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.model.parameters import Form, Parameter
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.scales import Basis, is_ordinary

_IN_LOGS = ("positive", "nonnegative")
_MOST_ROWS = 20_000  # from which a design's basis is found
_LINKED = ("real", "angle", "unit", "simplex", *_IN_LOGS)

# The standard deviations of default priors, on the scale of logs or logits.
_LEVEL_WIDTH = 5.0  # of the value at the middle of the data
_SLOPE_WIDTH = 2.5  # of the effect of one standard deviation of a term
_CHOICE_WIDTH = 10.0  # the same on the chance of an observation, as a psychometric curve can be that steep
_SPLINE_WIDTH = 4  # of a spline's scale, in those. One with several turns is far below its scale


class Formula(Form):
    """A parameter as a regression on the data's columns, with coefficients `{name}_coef` (K, ..., terms).

    The link is the identity, log or logit, as the parameter's constraint asks. For `A` it is the multinomial logit
    against staying. `prior` is those coefficients' prior, or their values.

    - `lag(column, steps)` looks back within a sequence, and `lags(column, count)` is each lag up to `count`.
      `y` stands for all the observed columns.
    - `shared(terms)` have one coefficient for all states, in `{name}_shared_coef`, with the prior `shared_prior`.
    - `offset(number)` has a coefficient of one.
    - `(1 | column)` is a random effect, `s(x, k=10, period=None)` a penalised spline, and `ridge(terms)` shrinks
      those terms alike. Each has a scale that is learned, with the prior `scale_prior`.
    """

    text: str
    prior: Any
    scale_prior: Any
    shared_prior: Any = None

    def __init__(self, text: str, prior: Any = None, *, scale_prior: Any = None, shared_prior: Any = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Formula: expected text, such as 'x + C(site)', got {text!r:.80}.")
        own, *others = (block for block in blocks_of(text) if block.kind == "fixed")
        for shared in others if prior is None else ():  # a prior or fixed values may tell the two apart
            if twice := set(own.titled(own.terms.titles())) & set(shared.titled(shared.terms.titles())):
                raise ValueError(
                    f"Formula({text!r:.200}): the term {min(twice)!r} is both shared and each state's own. Keep one of "
                    "the two, or fix some of its coefficients with prior=."
                )
        self._set(text=text, prior=prior, scale_prior=scale_prior, shared_prior=shared_prior)

    def link(self, argument: Parameter, coords: Coords, codings: list[Coding] | None) -> Link:
        if argument.dims == ("state", "to_state") and not argument.shared:
            return TransitionRegression(argument, coords, codings)
        return (Regression if argument.values is None else RegressionWithZeros)(argument, coords, codings)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"


class Regression(Link):
    """A generalised linear predictor. It has a design for each of the formula's blocks."""

    varies = True

    def __init__(self, argument: Parameter, coords: Coords, codings: list[Coding] | None) -> None:
        super().__init__(argument)
        self.formula, self._codings, self.blocks = argument.formula, codings, blocks_of(argument.formula.text)
        self.own, self._coords = self._predictors(coords)
        if any(block.is_shared or block.kind == "offset" for block in self.blocks) and not self._has_common_origin:
            raise ValueError(
                f"{self.name}: its logits are taken against one of the states, so a term that is alike for all of them "
                "would favour the others over it. Leave out shared(...) and offset(...)."
            )

    @property
    def _has_common_origin(self) -> bool:
        """Whether adding one number to all its predictors treats the states alike."""
        return not any(dim.endswith("state_logit") for dim in self.own)

    def _predictors(self, coords: Coords) -> tuple[tuple[str, ...], Coords]:
        """The dimensions of the linear predictor, and the names along any that are new."""
        if self.argument.support not in _LINKED:
            raise ValueError(f"{self.name}: it cannot take this Formula.")
        if self.argument.support != "simplex":
            return self.dims, {}
        logits = f"{self.dims[-1]}_logit"
        return (*self.dims[:-1], logits), {logits: coords[self.dims[-1]][1:]} if self.dims[-1] in coords else {}

    def _names(self, block: Block) -> tuple[str, str, str]:
        """A block's coefficients, their scale and the dimension of their terms."""
        stem = f"{self.name}_{block.label}" if block.label else self.name
        return f"{stem}_coef" if block.kind == "fixed" else f"{stem}_z", f"{stem}_scale", f"{stem}_term"

    def _members(self, group: str) -> str:
        """The dimension of a group column's values, which must not be that of some block's terms."""
        is_taken = f"{self.name}_{group}" in [self._names(block)[2] for block in self.blocks]
        return f"{self.name}_{group}" + "_group" * is_taken

    def _tied(self, block: Block) -> int:
        """Along how many of the predictor's first dimensions the block's coefficients are one."""
        return sum(dim in ("state", "move") or dim.endswith("component") for dim in self.own) * block.is_shared

    def sites(self) -> dict[str, Parameter]:
        """Shared coefficients come first, as the others' default prior follows them."""
        found, standard = [], dist.Normal(*torch.tensor([0.0, 1.0], dtype=torch.float64))
        for block in sorted(self.blocks, key=lambda block: block is not self._shared):
            (name, scale, term), own = self._names(block), self.own[self._tied(block) :]
            if block.kind == "fixed":
                prior = self.formula.shared_prior if block.is_shared else self.formula.prior
                found.append(Parameter(name, "real", (*own, term)).given(prior))
            elif block.kind != "offset":
                dims = (self._members(block.group), *own, term) if block.group else (*own, term)
                spread = Parameter(scale, "positive", (*own, term) if block.group else own)
                found.append(spread.given(self.formula.scale_prior))
                found.append(Parameter(name, "real", dims).given(standard))
        return {site.name: site for site in found}

    def effects(self) -> dict[int, tuple[str, str]]:
        blocks = enumerate(self.blocks)
        return {number: self._names(block)[:2] for number, block in blocks if block.kind in ("random", "penalised")}

    def dimensions(self) -> Coords:
        found = dict(self._coords)
        for block, coding in zip(self.blocks, self._codings or ()):
            found |= {} if block.kind == "offset" else {self._names(block)[2]: coding["terms"]}
            found |= {} if block.group is None else {self._members(block.group): coding["groups"]}
        return found

    def reads(self) -> list[tuple[str, int]]:
        return [read for block in self.blocks for read in block.reads.values()]

    def designs(self, covariates: Covariates, rows: np.ndarray) -> list[Design]:
        codings: Any = self._codings or [None] * len(self.blocks)
        found = [design_of(self.name, block, covariates, rows, coding) for block, coding in zip(self.blocks, codings)]
        if not self._codings and self._follows_shared(f"{self.name}_coef"):
            root, own = self._joint_root(found), found[0].matrix.shape[1]
            found[1].coding["overlap"] = np.linalg.solve(root[:own, :own], root[:own, own:]).tolist()
        return found

    @np.errstate(all="ignore")
    def value(self, values: Arrays, designs: list[Design], draws: np.ndarray | None) -> Array:
        total: Any = None  # with the rows last, along which the inner loops are then long
        for block, design in zip(self.blocks, designs):
            if block.kind == "offset":
                total = total + like(total, design.matrix[:, 0])
                continue
            coefficients = self._coefficients(block, values, design.groups, draws)
            coefficients = coefficients[(slice(None), slice(None), *[None] * self._tied(block))]
            xp, matrix = library_of(coefficients), like(coefficients, design.matrix)
            if coefficients.shape[1] == 1:
                part = coefficients[:, 0] @ matrix.T
            else:
                part = xp.moveaxis(
                    (matrix.reshape(len(matrix), *[1] * len(self.own), -1) * coefficients).sum(-1), 1, -1
                )
            total = part if total is None else total + part
        return self._spread(xp.moveaxis(self._linked(total), -1, 1))

    def _coefficients(self, block: Block, values: Arrays, groups: np.ndarray | None, draws: np.ndarray | None) -> Array:
        """(draws, 1 or rows, ..., terms)."""
        name, scale, _ = self._names(block)
        if groups is None:
            own = values[name] if block.kind == "fixed" else values[name] * values[scale][..., None]
            return by_row(own, draws)
        effects = values[name] * values[scale][:, None]
        return effects[:, like(effects, groups)] if draws is None or len(effects) == 1 else effects[draws, groups][None]

    def _linked(self, linear: Array) -> Array:
        """The inverse link, with the rows last."""
        if self.argument.support == "simplex":
            return softmax(_after_zero(linear), -2)
        if self.argument.support in _IN_LOGS:
            return library_of(linear).exp(linear)
        return sigmoid(linear) if self.argument.support == "unit" else linear

    def _unlinked(self, value: np.ndarray) -> np.ndarray:
        if self.argument.support == "simplex":
            logs = _floored_logs(value)
            return logs[..., 1:] - logs[..., :1]
        if self.argument.support in _IN_LOGS:
            return np.log(value)
        return logit(value.clip(1e-4, 1 - 1e-4)) if self.argument.support == "unit" else value

    def _level(self, prior: Any, typical: Callable[[], Values]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The predictor's prior mean and width at the middle of the data, and the width of a term's effect."""
        if self.argument.support == "real" and is_exactly(prior, "Normal"):
            return prior.loc.numpy(), prior.scale.numpy(), prior.scale.numpy()
        centre = np.zeros(())
        if self.argument.support not in ("simplex", "unit"):
            # Alike for all states and components, but each column has its own units.
            dims = self.argument.dims
            copies = [axis for axis, dim in enumerate(dims, 1) if dim == "state" or dim.endswith("component")]
            centre = self._unlinked(typical()[self.name]).mean((0, *copies))
        return centre, np.array(_LEVEL_WIDTH), np.array(_SLOPE_WIDTH)

    def default_priors(
        self, prior: Any, typical: Callable[[], Values], designs: list[Design], lags: Callable[[str, int], bool]
    ) -> dict[str, Distribution]:
        """Over the data, each term may move the argument about as far as the argument's own default prior would."""
        centre, level, slope = (np.asarray(each)[..., None] for each in self._level(prior, typical))
        found: dict[str, Distribution] = {}
        is_choice = self.argument.support in ("unit", "simplex") and self.name not in ("pi", "A")
        steep = np.array(_CHOICE_WIDTH) if is_choice else slope
        has_intercept = self._shared if self.blocks[0].drops_intercept else self.blocks[0]
        for block, design in zip(self.blocks, designs):
            name, scale, _ = self._names(block)
            matrix = design.matrix[design.exists] if design.exists.any() else design.matrix
            if block.kind == "random":
                sizes = np.sqrt(np.square(matrix).mean(0))
                width = slope / _SLOPE_WIDTH / np.where(sizes > 0, sizes, 1.0)
                found[scale] = HalfStudentT(3.0, width, validate_args=False)
            elif block.kind == "penalised":
                width = _SPLINE_WIDTH * slope[..., 0] / (np.sqrt(matrix.var(0).sum()) or 1.0)
                found[scale] = dist.HalfCauchy(torch.tensor(width), validate_args=False)
            elif block.kind == "fixed":
                basis = self._basis(block, matrix, designs)
                constant = basis.orthonormal(matrix[is_ordinary(matrix)]).mean(0) * (block is has_intercept)
                slopes = np.where(self._own_lags(block, design, lags), self._lag_width(slope, basis), steep)
                widths = np.sqrt(np.square(level * constant) + np.square(slopes) * (1 - np.square(constant)).clip(0))
                means = (centre - self._offset(designs)) * constant
                found[name] = OrthogonalNormal(means, widths, basis.root, validate_args=False)
        return found

    @cached_property
    def _shared(self) -> Block | None:
        return next((block for block in self.blocks if block.is_shared and block.kind == "fixed"), None)

    def _offset(self, designs: list[Design]) -> float:
        """At the middle of the data."""
        return sum(design.coding["means"][0] for block, design in zip(self.blocks, designs) if block.kind == "offset")

    def _joint_root(self, designs: list[Design]) -> np.ndarray:
        """Of the states' own terms and then the shared ones, which come next among the blocks."""
        rows = np.flatnonzero(designs[0].exists & designs[1].exists)
        rows = evenly_spaced(rows if len(rows) else np.arange(len(designs[0].exists)), _MOST_ROWS)
        return Basis.of(np.hstack([design.matrix[rows] for design in designs[:2]])).root

    def _basis(self, block: Block, matrix: np.ndarray, designs: list[Design]) -> Basis:
        """Shared terms are measured by what they add to the states' own."""
        if block.is_shared and block.drops_intercept:
            return Basis(self._joint_root(designs)[-matrix.shape[1] :, -matrix.shape[1] :])
        return Basis.of(matrix)

    def _shared_level(self, values: Arrays, root: np.ndarray) -> torch.Tensor:
        """What the shared terms add along the states' own, as coefficients of those terms' orthonormal design."""
        assert self._codings
        return values[f"{self.name}_shared_coef"][0] @ torch.tensor(root @ self._codings[1]["overlap"]).T

    def _follows_shared(self, site: str) -> bool:
        return site == f"{self.name}_coef" and self._shared is not None and self._shared.drops_intercept

    def given(self, site: Parameter, values: Arrays) -> Parameter:
        """The default prior is of what the own and the shared terms do together, wherever a covariate's origin lies."""
        if not self._follows_shared(site.name) or type(prior := site.prior) is not OrthogonalNormal:
            return site
        loc = prior.loc - self._shared_level(values, as_numpy(prior.root))
        return site._replace(prior=OrthogonalNormal(loc, prior.scale, prior.root, validate_args=False))

    def transforms(self, designs: list[Design]) -> Transforms:
        """Gradient methods work on the coefficients of an orthonormal design."""

        def transform(site: str, basis: Basis, values: Arrays) -> Transform:
            linear = Linear(basis.root, basis.inverse)
            if not self._follows_shared(site):
                return linear
            return _Shifted([AffineTransform(-self._shared_level(values, basis.root), 1.0, 1), linear])

        found: Transforms = {}
        for block, design in zip(self.blocks, designs):
            if block.kind == "fixed":
                site, some = (
                    self._names(block)[0],
                    design.matrix[evenly_spaced(np.arange(len(design.matrix)), _MOST_ROWS)],
                )
                found[site] = partial(transform, site, self._basis(block, some, designs))
        return found

    def _lag_width(self, slope: np.ndarray, basis: Basis) -> np.ndarray:
        """A stationary series varies at least as much as any of its lags' effects. A range is about five deviations."""
        return slope / 10 if self.argument.support == "real" else np.minimum(slope, basis.root.diagonal())

    def _own_lags(self, block: Block, design: Design, is_observed: Callable[[str, int], bool]) -> np.ndarray:
        """Which terms are autoregressive: an earlier observation, on the scale of the argument's link."""
        logs = ["log({})", "log1p({})"]
        forms = ["{}", *logs] if self.argument.support == "real" else logs * (self.argument.support in _IN_LOGS)
        block = block.over(vector := design.coding.get("columns", ()))
        lags = [block.shown[key] for key, read in block.reads.items() if read[0] in vector or is_observed(*read)]
        factors = {form.format(lag) for lag in lags for form in forms}
        return np.array([not factors.isdisjoint(term.split(":")) for term in design.coding["terms"]])

    def start(self, guesses: Values, designs: list[Design]) -> Values:
        """The argument is the same at every step, unless its family has guessed at the coefficients."""
        name, shared = f"{self.name}_coef", tuple(range(1, 1 + self.argument.shared))
        if name in guesses:
            offset = self._offset(designs)
            return {name: guesses[name].mean(shared) - (offset and offset * _constant(designs[0].matrix))}
        level = (self._unlinked(guesses[self.name].mean(shared)) - self._offset(designs))[..., None]
        if not (self._shared and self.blocks[0].drops_intercept):
            return {name: level * _constant(designs[0].matrix)}
        common = level.mean(tied := tuple(range(1, 1 + self._tied(self._shared))), keepdims=True)
        intercept = common.squeeze(tied) * _constant(designs[self.blocks.index(self._shared)].matrix)
        return {name: (level - common) * _constant(designs[0].matrix), f"{self.name}_shared_coef": intercept}


class _Shifted(ComposeTransform):
    follows_other_sites = True


def _constant(design: np.ndarray) -> np.ndarray:
    """The coefficients that come nearest to a predictor of one."""
    basis = Basis.of(design)
    return basis.inverse @ basis.orthonormal(design[is_ordinary(design)]).mean(0)


class RegressionWithZeros(Regression):
    """A chance or a rate with entries that are always zero, such as the chance of catching the dead."""

    def _predictors(self, coords: Coords) -> tuple[tuple[str, ...], Coords]:
        given, states = np.asarray(self.argument.values), len(coords["state"])
        can_be_zero = self.argument.support in ("unit", "nonnegative") and not self.argument.shared
        if not can_be_zero or (given > 0).any() or given.shape[:1] != (states,) or given.ndim != len(self.dims):
            raise ValueError(
                f"{self.name}: beside a Formula, only A, a chance or a rate can have fixed entries. Expected 0 or None "
                f"for each entry over {self.dims}, got {given.tolist()}. Fix coefficients with Formula(prior=)."
            )
        self._is_zero = (given == 0)[..., None]
        return super()._predictors(coords)

    def sites(self) -> dict[str, Parameter]:
        """The coefficients of those entries are not unknowns."""
        found = super().sites()
        if self._codings:
            site, shape = found[f"{self.name}_coef"], (*self._is_zero.shape[:-1], len(self._codings[0]["terms"]))
            given = np.full(shape, np.nan) if site.values is None else site.values
            found[site.name] = site._replace(values=np.where(self._is_zero, 0.0, given))
        return found

    def _linked(self, linear: Array) -> Array:
        return library_of(linear).where(like(linear, self._is_zero), 0.0, super()._linked(linear))

    def _unlinked(self, value: np.ndarray) -> np.ndarray:
        return super()._unlinked(np.where(self._is_zero[..., 0], value.mean(), value))


class TransitionRegression(Regression):
    """Each allowed transition has a logit, but for its row's reference: staying, or else the first that is allowed."""

    def _predictors(self, coords: Coords) -> tuple[tuple[str, ...], Coords]:
        states = coords["state"]
        given = np.full((len(states),) * 2, np.nan) if self.argument.values is None else self.argument.values
        self.allowed = given != 0
        self.references = np.where(self.allowed.diagonal(), np.arange(len(states)), self.allowed.argmax(1))
        self.is_free = self.allowed & (np.arange(len(states)) != self.references[:, None])
        if not self.is_free.any() or ((given > 0) & (given < 1)).any():
            raise ValueError(
                f"{self.name}: beside a Formula, expected 0 for a forbidden move and None for the others, "
                f"with a choice of moves from some state, got {given.tolist()}."
            )
        self._places = self.is_free.cumsum().reshape(self.is_free.shape) * self.is_free
        return ("move",), {"move": [f"{states[i]} -> {states[j]}" for i, j in np.argwhere(self.is_free)]}

    @property
    def _has_common_origin(self) -> bool:
        return bool(self.allowed.diagonal()[self.is_free.any(1)].all())

    def _linked(self, linear: Array) -> Array:
        logits = _after_zero(linear)[:, like(linear, self._places)]
        if not self.allowed.all():
            logits = library_of(linear).where(like(linear, self.allowed[..., None]), logits, -np.inf)
        return softmax(logits, -2)

    def _unlinked(self, value: np.ndarray) -> np.ndarray:
        logs = _floored_logs(value)
        return (logs - logs[:, np.arange(len(self.references)), self.references, None])[:, self.is_free]

    def _level(self, prior: Any, typical: Callable[[], Values]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior chance of leaving does not grow with the ways to leave, or it would shorten long stays."""
        centre, level, slope = super()._level(prior, typical)
        return centre - 2 * np.log(self.is_free.sum(1).max()) * self.allowed.diagonal().any(), level, slope


def _after_zero(logits: Array) -> Array:
    xp = library_of(logits)
    return xp.concatenate([xp.zeros_like(logits[..., :1, :]), logits], -2)


def _floored_logs(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, 1e-4 * probs.sum(-1, keepdims=True)))
