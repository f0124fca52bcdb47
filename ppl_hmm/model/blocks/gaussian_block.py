"""The block of a Normal family: its means or regression coefficients, and its variances or covariances."""

import math
from typing import Any

import numpy as np
from scipy.special import multigammaln

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.scans import any_partly_missing
from ppl_hmm.kernels.regression import NO_DESIGN, GaussianPrior, Measurements, measurements_of
from ppl_hmm.model.arrays import Values, packed
from ppl_hmm.model.blocks.block import CompiledBlock, Given, by_copy, by_site, side_by_side
from ppl_hmm.model.blocks.coefficients import is_independent_normal, normal_prior
from ppl_hmm.model.default_priors import HalfStudentT, MatrixF
from ppl_hmm.model.priors import InverseWishart, RootInverseGamma, argument, is_exactly
from ppl_hmm.model.scales import Basis, bounds_of, middle_and_deviation

_MOST_COEFFICIENTS = 2000  # of one state, which are solved for together


def as_covariances(name: str, spread: np.ndarray) -> np.ndarray:
    """A `scale`, `variance` or `covariance`, with two last dimensions for the matrix."""
    return spread if name == "covariance" else (spread**2 if name == "scale" else spread)[..., None, None]


def measured(rows: np.ndarray, size: int, design: np.ndarray = NO_DESIGN) -> Measurements:
    rows = rows.reshape(len(rows), -1)
    return measurements_of(rows, size, size > 1 and rows.dtype.kind == "f" and any_partly_missing(rows), design)


def is_conjugate(given: Given, spread: str, size: int) -> bool:
    """Whether the mean is a regression without random effects, and the priors are conjugate."""
    designs = given.designs.get("loc", [])
    if given.arguments[spread].formula is not None or len(designs) > 1 or any(given.resolutions):
        return False
    name = "loc_coef" if designs else "loc"
    values, mean_prior, prior = given.sites[name].values, given.prior(name), given.prior(spread)
    slopes = size * (designs[0].matrix.shape[1] if designs else 1)
    is_free = np.isnan(values).reshape(-1, slopes) if values is not None else np.ones((1, 1), bool)
    is_joint = is_exactly(mean_prior, "MultivariateNormal") and slopes == mean_prior.event_shape[0]
    if (slopes if is_joint or given.arguments["loc"].shared else slopes // size) > _MOST_COEFFICIENTS or (
        is_free != is_free[:, :1]
    ).any():
        return False
    if not (mean_prior is None or is_independent_normal(mean_prior) or is_joint):
        return False
    if type(prior) is HalfStudentT:
        return spread != "covariance" and prior.squared == (spread == "variance")
    kinds = {"scale": (RootInverseGamma,), "covariance": (InverseWishart, MatrixF)}.get(spread, ())
    return prior is None or type(prior) in kinds or (spread == "variance" and is_exactly(prior, "InverseGamma"))


class GaussianBlock(CompiledBlock):
    """Of values that fall into `groups` of `size`. Its coefficients are those of the orthonormal design."""

    def __init__(self, given: Given, spread: str, event: tuple[int, ...], size: int) -> None:
        self._given, self._spread, self._event, self._size = given, spread, event, size
        self._groups, self._mean, self._basis, design = math.prod(event) // size, "loc", None, NO_DESIGN
        if "loc" in given.designs:
            self._mean, self._basis = "loc_coef", Basis.of(given.sample().designs["loc"])
            design = self._basis.orthonormal(given.designs["loc"][0].matrix)[:, None]
        self._terms = design.shape[2]
        self.sites, self.width = (self._mean, spread), self._groups * size * (self._terms + size)
        self.work = self.width + self._groups
        self.by_row = measured(given.observations.rows, size, design)
        self.compiled = self.by_row, self._prior()

    def _grouped(self, name: str, values: np.ndarray) -> np.ndarray:
        """A site's values (draws, ...), or anything of their shape, as (draws, copies, groups, entries)."""
        values = by_copy(values, self._given, "loc" if name == self._mean else name)
        return values.reshape(*values.shape[:2], self._groups, -1)

    def _by_group(self, name: str, values: np.ndarray) -> np.ndarray:
        """Something of a site's shape as (groups, copies, entries)."""
        return np.array(self._grouped(name, values[None])[0].swapaxes(0, 1), order="C")

    def _shape(self, name: str) -> tuple[int, ...]:
        lead = () if self._given.arguments["loc" if name == self._mean else name].shared else self._given.lead
        return (*lead, *self._event, *{"loc_coef": (self._terms,), "covariance": self._event}.get(name, ()))

    def pack(self, values: Values) -> np.ndarray:
        mean = values[self._mean] if self._basis is None else values[self._mean] @ self._basis.root.T
        spread = as_covariances(self._spread, values[self._spread])
        columns = side_by_side([self._grouped(self._mean, mean), self._grouped(self._spread, spread)])
        return columns.reshape(*columns.shape[:2], -1)

    def unpack(self, columns: np.ndarray) -> Values:
        lead, slopes = columns.shape[:2], self._size * self._terms
        groups = columns.reshape(*lead, self._groups, -1)
        mean, spread = groups[..., :slopes].reshape(*lead, *self._event, -1), groups[..., slopes:]
        mean = mean[..., 0] if self._basis is None else mean @ self._basis.inverse.T
        spread = spread.reshape(*lead, *self._event * (1 + (self._spread == "covariance")))
        return {
            self._mean: by_site(mean, self._given, "loc"),
            self._spread: by_site(np.sqrt(spread) if self._spread == "scale" else spread, self._given, self._spread),
        }

    def _prior(self) -> GaussianPrior:
        given, groups, size = self._given, self._groups, self._size
        is_free, lead = np.ones((groups, given.copies, 2), bool), (groups, given.copies)
        for place, name in enumerate(self.sites):
            if (values := given.sites[name].values) is not None:
                is_free[..., place] = self._by_group(name, np.isnan(values))[..., 0]
        is_shared = np.array([[bool(given.arguments[name].shared) for name in ("loc", self._spread)]] * groups)
        mean, precision, multiples, log_constants = self._read_mean_prior(given.prior(self._mean), is_free[..., 0])
        prior = GaussianPrior(
            *(is_free, is_shared, mean, precision, multiples, np.zeros(lead)),
            *(np.zeros(groups), np.zeros((*lead, size, size)), np.zeros(lead), np.zeros((*lead, size))),
            self._collapses() if given.use == "mle" else np.zeros((groups, size)),
        )
        of_spreads = given.prior(self._spread) and self._read_spread_prior(
            given.prior(self._spread), prior, is_free[..., 1]
        )
        for place, each in enumerate((log_constants, of_spreads)):
            if each is not None:
                self.log_constant += float(
                    (each * is_free[..., place])[:, 0 if is_shared[0, place] else slice(None)].sum()
                )
        return prior

    def _collapses(self) -> np.ndarray:
        sample = self._given.sample()
        deviations = [middle_and_deviation(column)[1] for column in sample.numbers.reshape(len(sample.numbers), -1).T]
        return 1e-10 * np.where(deviations, deviations, bounds_of(sample)[1]).reshape(self._groups, -1)

    def _read_mean_prior(self, given: Any, is_free: np.ndarray) -> tuple[Any, ...]:
        """Its mean, its precision and the multiples of that; and any log constants (groups, copies)."""
        shape, size, terms, lead = self._shape(self._mean), self._size, self._terms, is_free.shape
        basis, blocks = self._basis or Basis(np.eye(1)), 1 if self._given.arguments["loc"].shared else size
        if given is None:
            order = size * terms // blocks
            return np.zeros((*lead, size * terms)), np.zeros((*lead, order, order)), np.zeros((*lead, blocks)), None
        multiples = np.ones((*lead, 1))
        if is_exactly(given, "MultivariateNormal"):
            root = np.linalg.inv(as_numpy(given.scale_tril))
            root = self._by_group(self._mean, np.broadcast_to(root, (*shape, root.shape[-1]))).reshape(
                *lead, size * terms, -1
            )
            mean = (argument(given, "loc", shape).reshape(-1, terms) @ basis.root.T).reshape(shape)
            log_constants = np.log(np.abs(root.diagonal(0, -2, -1))) - math.log(2 * math.pi) / 2
            root = root @ np.kron(np.eye(size), basis.inverse)
        else:
            mean, root, scales, log_constants = normal_prior(given, shape, basis)
            scales = self._by_group(self._mean, scales).reshape(*lead, size, terms)
            log_constants, ratios = self._by_group(self._mean, log_constants), scales[..., :1, :] / scales
            if blocks > 1 and np.allclose(ratios, ratios[..., :1], 1e-12, 0):  # as with the default, or one scale
                root, multiples = root / scales[..., 0, :, None], ratios[..., 0] ** 2
            else:
                root = np.kron(np.eye(size), root) / scales.reshape(*lead, -1, 1)
        precision = root.mT @ root * is_free[..., None, None]
        return self._by_group(self._mean, mean), packed(precision), packed(multiples), log_constants.sum(-1)

    def _read_spread_prior(self, given: Any, prior: GaussianPrior, is_free: np.ndarray) -> np.ndarray:
        """Fill in the covariances' prior, and return its log constants.

        A scale's density is twice the scale times its square's.
        """
        size, shape, is_mode = self._size, self._shape(self._spread), self._given.use == "map"
        scalars = shape[:-2] if self._spread == "covariance" else shape

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            return self._by_group(self._spread, argument(given, name, shape))

        beyond, log_constant = (1, math.log(2)) if self._spread == "scale" else (size + 1, 0.0)
        if type(given) in (HalfStudentT, MatrixF):
            df = read("df", scalars)[..., 0]
            scale = read("scale", shape).reshape(prior.scatter.shape) ** (1 + (type(given) is HalfStudentT))
            scale, degrees = df[..., None, None] * scale, df + size - 1
            prior.scatter[:], prior.mixing[:] = np.linalg.inv(scale), degrees + size
            prior.floors[:] = read("least", shape[:-1] if self._spread == "covariance" else shape)
            log_constant += multigammaln((degrees + size) / 2, size) - multigammaln(size / 2, size)
            log_constant -= size / 2 * np.linalg.slogdet(scale)[1]
            at_mode = degrees + 1 - (np.maximum(df - 2, 1) if type(given) is HalfStudentT else df - 2)
        else:
            if type(given) is InverseWishart:
                degrees, scale = read("df", scalars)[..., 0], read("scale", shape)
            else:
                degrees, scale = 2 * read("concentration", shape)[..., 0], 2 * read("rate", shape)
            prior.scatter[:], at_mode = scale.reshape(prior.scatter.shape), degrees + beyond
            log_constant += degrees / 2 * (np.linalg.slogdet(prior.scatter)[1] - size * math.log(2))
        prior.degrees[:], prior.uncounted[:] = (at_mode if is_mode else degrees) * is_free, 0 if is_mode else beyond
        return log_constant - multigammaln(degrees / 2, size)


def joined_gaussians(parts: list[tuple[Measurements, GaussianPrior]]) -> tuple[Measurements, GaussianPrior] | None:
    """Several streams as the groups of one, if their regressions are of one size."""
    if len(parts) == 1:
        return parts[0]
    each, priors = zip(*parts)
    if len({own.design.shape for own in each}) > 1:
        return None
    design = np.concatenate([own.design for own in each], 1) if len(each[0].design) else NO_DESIGN
    values = np.concatenate([own.values for own in each], 1, dtype=float)
    return measured(values, 1, design), GaussianPrior(*map(np.concatenate, zip(*priors)))
