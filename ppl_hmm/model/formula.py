"""Formula: a parameter that depends on covariates, and the sites that stand behind it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import expit
from torch.distributions import Distribution
from torch.nn.functional import pad

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.terms import Block, Coding, Design, blocks_of
from ppl_hmm.model.parameters import Form, Parameter
from ppl_hmm.model.part import Coords, Tensors, Values, library_of
from ppl_hmm.model.priors import is_exactly
from ppl_hmm.model.scoring import LINKS

_ARRAY_LINKS: dict[str, Any] = {  # as LINKS, which never gives a chance of exactly 0 or 1
    "positive": np.exp,
    "nonnegative": np.exp,
    "unit": lambda linear: expit(linear).clip(np.finfo(float).tiny, 1 - np.finfo(float).eps),
}
_LINKED_WIDTH = 2.5  # of a default prior on the scale of logs or logits
_LAG_WIDTH = 0.5  # of one on a lone autoregressive coefficient, which is stable from -1 to 1


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Formula(Form):
    """A parameter as a regression on the data's columns, with coefficients `{name}_coef` (K, ..., terms).

    The link is the identity, log or logit, as the parameter's constraint asks. For `A` it is the multinomial logit
    against staying. `prior` is the coefficients' prior, or their values. `(1 | column)` adds a random effect, whose
    standard deviation has `scale_prior`. `lag(column, steps)` looks back within a sequence.
    """

    text: str
    prior: Any
    scale_prior: Any

    def __init__(self, text: str, prior: Any = None, *, scale_prior: Any = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Formula: expected text, such as 'x + C(site)', got {text!r:.80}.")
        blocks_of(text)
        self._set(text=text, prior=prior, scale_prior=scale_prior)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"


class Direct:
    """An argument that is one site: with an entry for each state, or one for all."""

    def __init__(self, argument: Parameter) -> None:
        self.argument, self.name, self.dims = argument, argument.name, argument.dims[argument.shared :]

    def sites(self) -> dict[str, Parameter]:
        return {self.name: self.argument._replace(dims=self.dims, shared=0) if self.argument.shared else self.argument}

    def dimensions(self) -> Coords:
        return {}

    def value(self, values: Tensors | Values, designs: Any) -> Any:
        """(1 or rows, ...), which broadcasts to the argument's shape: a tensor from tensors, an array from arrays."""
        value = values[self.name]  # which may itself have a row for each step
        return self._spread(value if value.ndim > len(self.dims) else value[None])

    def _spread(self, value: Any) -> Any:
        return value[(slice(None), *[None] * self.argument.shared)] if self.argument.shared else value

    def priors(self, prior: Any, typical: Any, designs: Any, covariates: Covariates) -> dict[str, Distribution]:
        return {self.name: prior}

    def start(self, guess: np.ndarray, designs: Any) -> Values:
        """From guesses (starts, ...) of the argument."""
        return {self.name: guess.mean(tuple(range(1, 1 + self.argument.shared)))}


class Regressed(Direct):
    """Its `designs` are one for each of the formula's blocks."""

    def __init__(self, argument: Parameter, coords: Coords, codings: list[Coding] | None) -> None:
        super().__init__(argument)
        self.formula, self._codings, self._coords = argument.formula, codings, {}
        self.blocks, self.own = blocks_of(self.formula.text), self.dims
        if argument.support not in LINKS or (argument.values is not None and self.dims != ("state", "to_state")):
            raise ValueError(f"{self.name}: it cannot take this Formula. Only A can have fixed entries beside one.")
        if self.dims == ("state", "to_state"):
            self._lay_out_moves(coords["state"])
        elif argument.support == "simplex":
            self.own = (*self.dims[:-1], f"{self.dims[-1]}_logit")
            self._coords = {self.own[-1]: coords[self.dims[-1]][1:]} if self.dims[-1] in coords else {}

    def _lay_out_moves(self, states: list[Any]) -> None:
        """Each allowed move has a logit, but for its row's reference: staying, or else the first that is allowed."""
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
        self.own, self._coords = (
            ("move",),
            {"move": [f"{states[i]} -> {states[j]}" for i, j in np.argwhere(self.is_free)]},
        )

    def _names(self, group: str | None) -> tuple[str, str, str]:
        """A block's coefficients, their scale and the dimension of their terms."""
        stem = self.name if group is None else f"{self.name}_{group}"
        return f"{stem}_coef" if group is None else f"{stem}_z", f"{stem}_scale", f"{stem}_term"

    def _members(self, group: str) -> str:
        """The dimension of a group column's values, which must not be that of some block's terms."""
        is_taken = f"{self.name}_{group}" in [self._names(block.group)[2] for block in self.blocks]
        return f"{self.name}_{group}" + "_group" * is_taken

    def sites(self) -> dict[str, Parameter]:
        found = []
        for block in self.blocks:
            name, scale, term = self._names(block.group)
            if block.group is None:
                found.append(Parameter(name, "real", (*self.own, term)).given(self.formula.prior))
            else:
                standard = dist.Normal(*torch.tensor([0.0, 1.0], dtype=torch.float64))
                found.append(Parameter(scale, "positive", (*self.own, term)).given(self.formula.scale_prior))
                found.append(Parameter(name, "real", (self._members(block.group), *self.own, term)).given(standard))
        return {site.name: site for site in found}

    def dimensions(self) -> Coords:
        found = dict(self._coords)
        for block, coding in zip(self.blocks, self._codings or ()):
            found[self._names(block.group)[2]] = coding["terms"]
            found |= {} if block.group is None else {self._members(block.group): coding["groups"]}
        return found

    @np.errstate(all="ignore")
    def value(self, values: Tensors | Values, designs: list[Design]) -> Any:
        total: Any = None  # with the rows last, along which the inner loops are then long
        for block, design in zip(self.blocks, designs):
            name, scale, _ = self._names(block.group)
            coefficients: Any = values[name]
            xp, convert = library_of(coefficients)
            matrix = convert(design.matrix)
            if design.groups is not None:
                rows = (xp.arange(len(design.groups)),) if coefficients.ndim > len(self.own) + 2 else ()
                coefficients = coefficients[(*rows, convert(design.groups))] * values[scale]
            if coefficients.ndim == len(self.own) + 1:
                part = coefficients @ matrix.T
            else:  # each row has its own
                part = xp.moveaxis(
                    (matrix.reshape(len(matrix), *[1] * len(self.own), -1) * coefficients).sum(-1), 0, -1
                )
            total = part if total is None else total + part
        if xp is torch:
            return self._spread(self._linked(total).movedim(-1, 0))
        linked = self._linked_array(total)
        return self._spread(linked.transpose(-1, *range(linked.ndim - 1)))

    def _linked(self, linear: torch.Tensor) -> torch.Tensor:
        if self.argument.support != "simplex":
            return LINKS[self.argument.support](linear)
        logits = pad(linear, (0, 0, 1, 0))
        if self.own != ("move",):
            return logits.softmax(-2)
        return torch.where(torch.tensor(self.allowed[..., None]), logits[self._places], -torch.inf).softmax(-2)

    def _linked_array(self, linear: np.ndarray) -> np.ndarray:
        if self.argument.support != "simplex":
            return _ARRAY_LINKS.get(self.argument.support, np.asarray)(linear)
        logits = np.concatenate([np.zeros((*linear.shape[:-2], 1, linear.shape[-1])), linear], -2)
        if self.own == ("move",):
            logits = logits[self._places]
            logits[~self.allowed] = -np.inf
        logits -= logits.max(-2, keepdims=True)
        return np.divide(np.exp(logits, out=logits), logits.sum(-2, keepdims=True), out=logits)

    def _unlinked(self, guess: np.ndarray) -> np.ndarray:
        guess = super().start(guess, None)[self.name]
        if self.argument.support != "simplex":
            return LINKS[self.argument.support].inv(torch.tensor(guess)).numpy()
        logs = np.log(np.maximum(guess, 1e-4 * guess.sum(-1, keepdims=True)))
        if self.own != ("move",):
            return logs[..., 1:] - logs[..., :1]
        return (logs - logs[:, np.arange(len(self.references)), self.references, None])[:, self.is_free]

    def priors(
        self, prior: Any, typical: Any, designs: list[Design], covariates: Covariates
    ) -> dict[str, Distribution]:
        """Over the data, each term may move the argument about as far as the argument's own default prior would."""
        centre, width = np.zeros(1), np.full(1, _LINKED_WIDTH)
        if self.argument.support == "real" and is_exactly(prior, "Normal"):
            centre, width = prior.loc.numpy()[..., None], prior.scale.numpy()[..., None]
        elif self.argument.support not in ("simplex", "unit"):
            # Alike for all states and components, but each column has its own units.
            copies = [axis for axis, dim in enumerate(self.dims, 1) if dim == "state" or dim.endswith("component")]
            centre = self._unlinked(typical()[self.name]).mean((0, *copies))[..., None]
        found = {}
        for block, design in zip(self.blocks, designs):
            name, scale, _ = self._names(block.group)
            matrix = design.matrix[design.exists]
            sizes, spreads = np.sqrt(np.square(matrix).mean(0)), matrix.std(0)
            if block.group is not None:
                found[scale] = dist.HalfNormal(torch.tensor(width / _LINKED_WIDTH / np.where(sizes > 0, sizes, 1.0)))
                continue
            varies = spreads > 1e-12 * sizes
            if (feeds_back := self._own_lags(block, design, covariates)).any():
                # A real argument's width is about the range of its column, so the units cancel.
                unit = np.ptp(matrix, 0) if self.argument.support == "real" else _LINKED_WIDTH
                spreads = np.where(feeds_back, unit * np.sqrt(feeds_back.sum()) / _LAG_WIDTH, spreads)
            # The intercept lies where the covariates are zero, which may be far from the data.
            reach = np.sqrt(1 + np.sum(np.square(matrix.mean(0)[varies] / spreads[varies])))
            scales = np.where(varies, 1 / np.where(varies, spreads, 1.0), reach / np.where(sizes > 0, sizes, 1.0))
            found[name] = dist.Normal(torch.tensor(centre * _constant(matrix)), torch.tensor(width * scales))
        return found

    def _own_lags(self, block: Block, design: Design, covariates: Covariates) -> np.ndarray:
        """Which terms are autoregressive: an earlier observation, on the scale of the argument's link."""
        logs = ["log({})", "log1p({})"]
        forms = {"real": ["{}", *logs], "positive": logs, "nonnegative": logs}.get(self.argument.support, [])
        own = [key for key, read in block.reads.items() if covariates.observation_named(*read) is not None]
        factors = {form.format(block.shown[key]) for key in own for form in forms}
        return np.array([not factors.isdisjoint(term.split(":")) for term in design.coding["terms"]])

    def start(self, guess: np.ndarray, designs: list[Design]) -> Values:
        constant = _constant(designs[0].matrix[designs[0].exists])
        return {f"{self.name}_coef": self._unlinked(guess)[..., None] * constant}


def _constant(matrix: np.ndarray) -> np.ndarray:
    """The coefficients that come nearest to giving one at every step."""
    is_one = (matrix == 1).all(0)
    return np.eye(len(is_one))[is_one.argmax()] if is_one.any() else np.linalg.lstsq(matrix, np.ones(len(matrix)))[0]
