"""The blocks of regressions with a log or logit link, which EM moves by Newton steps: an emission's, and that of A."""

import math
from typing import Any

import numpy as np

from ppl_hmm.data.syntax import blocks_of
from ppl_hmm.data.terms import Design
from ppl_hmm.kernels import conjugate
from ppl_hmm.kernels.glm import NewtonPrior, Responses
from ppl_hmm.kernels.transitions import lanes_for
from ppl_hmm.model.arrays import Values, packed
from ppl_hmm.model.blocks.block import CompiledBlock, Given
from ppl_hmm.model.blocks.coefficients import is_independent_normal, normal_prior
from ppl_hmm.model.links import Designs
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Use
from ppl_hmm.model.scales import Basis

_MOST_COEFFICIENTS = 200  # of one value in one state. A step's cost grows as their square, and past this L-BFGS wins
_BARRED = -1e4  # the logit of a forbidden move


def has_newton_step(use: Use, argument: Parameter, sites: dict[str, Parameter], designs: Designs, logits: int) -> bool:
    """Whether it is a regression with free coefficients for each state under a Normal prior, and perhaps an offset."""
    site, own = sites.get(f"{argument.name}_coef"), designs.get(argument.name, [])
    if use == "draw" or site is None or site.values is not None or argument.shared or not own:
        return False
    if any(block.kind != "offset" for block in blocks_of(argument.formula.text)[1 : len(own)]):
        return False
    is_small = 0 < logits * own[0].matrix.shape[1] <= _MOST_COEFFICIENTS
    return is_small and (use == "mle" or is_independent_normal(site.prior))


def _newton_prior(prior: Any, shape: tuple[int, ...], basis: Basis) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean and the precision of each predictor's coefficients, and the constant of their log density."""
    if prior is None:
        return np.zeros(shape), np.zeros((*shape, shape[-1])), 0.0
    mean, root, scales, log_constants = normal_prior(prior, shape, basis)
    return mean, (root / scales[..., None]).mT @ (root / scales[..., None]), float(log_constants.sum())


def _offsets(designs: list[Design]) -> np.ndarray:
    return sum((design.matrix[:, 0] for design in designs[1:]), np.zeros(len(designs[0].matrix)))


class NewtonBlock(CompiledBlock):
    """For the argument `name`, with so many `logits` for each value, or none under a log link."""

    def __init__(self, given: Given, name: str, logits: int, trials: Any, constants: np.ndarray) -> None:
        self._given, self.sites, rows = given, (f"{name}_coef",), given.observations.rows
        self._basis, values = Basis.of(given.sample().designs[name]), packed(rows.reshape(len(rows), -1))
        design = self._basis.orthonormal(given.designs[name][0].matrix)
        is_symbol, terms = given.arguments[name].support == "simplex", design.shape[1]
        self._shape = (*given.lead, *rows.shape[1:], *[logits] * is_symbol, terms)
        trials, lead = np.full(len(rows) if logits else 0, trials, float), (given.copies, values.shape[1], logits or 1)
        self.by_row = Responses(values, trials, constants, packed(design), _offsets(given.designs[name]), logits or 1)
        mean, precision, self.log_constant = _newton_prior(given.prior(self.sites[0]), self._shape, self._basis)
        self.compiled = self.by_row, NewtonPrior(mean.reshape(*lead, terms), precision.reshape(*lead, terms, terms))
        self.width = mean.size // given.copies
        self.work = values.shape[1] * (100 * lead[2] + (lead[2] * terms) ** 2 / 2)

    def pack(self, values: Values) -> np.ndarray:
        return (values[self.sites[0]] @ self._basis.root.T).reshape(-1, self._given.copies, self.width)

    def unpack(self, columns: np.ndarray) -> Values:
        return {self.sites[0]: columns.reshape(-1, *self._shape) @ self._basis.inverse.T}


class TransitionBlock:
    """Each row of A is a regression of the next state. Its columns are the logits of all but the row's reference.

    `designs` have a row for each distinct matrix, and `sample` stands for all the steps.
    """

    def __init__(self, link: Any, prior: Any, designs: list[Design], sample: np.ndarray) -> None:
        design, states, terms, self._basis = designs[0].matrix, len(link.references), sample.shape[1], Basis.of(sample)
        self._others = np.arange(states) != link.references[:, None]
        self._is_free = link.is_free[self._others].reshape(states, -1)
        self.width, self._design = (states - 1) * terms, self._basis.orthonormal(design)
        *own, self.log_constant = _newton_prior(prior, (int(self._is_free.sum()), terms), self._basis)
        self.prior = NewtonPrior(*(self._by_origin(each[None])[0, :, None] for each in own))
        # A last term of ones lets a forbidden move have no chance.
        rows, extended = len(design), np.column_stack([self._design, np.ones(len(design))])
        self._responses = Responses(
            np.zeros((rows, 1)), np.ones(rows), np.zeros(rows), packed(extended), _offsets(designs), states - 1
        )

    def _by_origin(self, by_move: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(by_move), *self._is_free.shape, *by_move.shape[2:]))
        whole[:, self._is_free] = by_move
        return whole

    def pack(self, values: Values) -> np.ndarray:
        return self._by_origin(values["A_coef"] @ self._basis.root.T).reshape(-1, len(self._others), self.width)

    def unpack(self, columns: np.ndarray) -> Values:
        return {
            "A_coef": columns.reshape(len(columns), *self._is_free.shape, -1)[:, self._is_free] @ self._basis.inverse.T
        }

    def statistics(self, columns: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """From the expected moves (matrices, K, K). They are tallied as moves to the reference, and then mended."""
        (states, logits), terms = self._is_free.shape, self._design.shape[1]
        theta = np.dstack([columns.reshape(states, logits, terms), _BARRED * ~self._is_free]).reshape(states, -1)
        weights = np.einsum("nij->ni", counts)
        sums = conjugate.weighted_statistics(self._responses, lanes_for(states), theta, weights, None)[:, :states]
        slopes = sums[: theta.shape[1]].reshape(logits, terms + 1, states)[:, :terms]
        moved = np.tensordot(self._design, counts, (0, 0))[:, self._others].reshape(terms, states, logits)
        information = sums[theta.shape[1] :].reshape(logits**2, terms + 1, terms + 1, states)[:, :terms, :terms]
        parts = (slopes + moved.transpose(2, 0, 1), information)
        return np.concatenate([part.reshape(math.prod(part.shape[:-1]), states) for part in parts])
