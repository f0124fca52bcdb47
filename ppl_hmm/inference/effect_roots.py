"""The covariance of random effects given all else, as a root whose size is linear in the subjects."""

from typing import NamedTuple

import numpy as np
import scipy

_WIDEST = 10.0  # standard deviation in any direction. The prior alone gives 1
# Where a mode is about to vanish, its variance and Laplace's integral have no bound, and a search would chase that.
# So past this variance the log determinant levels off, as a parabola in the curvature.
_MOST_TRUSTED = 2.0


class Root(NamedTuple):
    """R, with R R' the covariance of a vector that holds each set's own effects and then those common to all sets.

    Sets are independent given the common effects, so one direction moves a column of every set's block at once.
    """

    own: np.ndarray  # (sets, size, size)
    common: np.ndarray  # (the whole vector, common effects)
    log_determinant: float

    @classmethod
    def identity(cls, shape: tuple[int, ...], common: int) -> "Root":
        sets, size = shape
        return cls(np.tile(np.eye(size), (sets, 1, 1)), np.eye(sets * size + common, common, -sets * size), 0.0)

    def directions(self) -> np.ndarray:
        own = np.moveaxis(self.own, -1, 0).reshape(self.own.shape[-1], -1)
        return np.vstack([self._padded(own), self.common.T])

    def _padded(self, own: np.ndarray) -> np.ndarray:
        return np.concatenate([own, np.zeros((*own.shape[:-1], self.common.shape[1]))], -1)

    def parts(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(..., sets, size) and (..., common effects)."""
        end = len(self.common) - self.common.shape[1]
        return vectors[..., :end].reshape(*vectors.shape[:-1], *self.own.shape[:2]), vectors[..., end:]

    def whitened(self, slopes: np.ndarray) -> np.ndarray:
        """R' times each."""
        own = np.vecmat(self.parts(slopes)[0], self.own).reshape(*slopes.shape[:-1], -1)
        return np.concatenate([own, slopes @ self.common], -1)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        own, common = self.parts(vectors)
        return self._padded(np.matvec(self.own, own).reshape(*vectors.shape[:-1], -1)) + common @ self.common.T

    def variances(self) -> np.ndarray:
        return self._padded(np.square(self.own).sum(-1).ravel()) + np.square(self.common).sum(-1)

    def refined(self, curvature: np.ndarray) -> "Root":
        """That of a precision H, from R' H times each of its directions. It is made positive definite."""
        (own, common), size = self.parts(curvature), self.own.shape[-1]
        inner = _inverse_root(np.moveaxis(own[:size], 0, -1))
        blocks, log_determinant = _narrowed(self.own @ inner)
        if not self.common.size:
            return Root(blocks, self.common, log_determinant)
        cross = np.vecmat(own[size:], inner)
        outer = _inverse_root(common[size:] - np.einsum("asi,bsi->ab", cross, cross))
        follows = np.concatenate([-np.matvec(inner, cross).reshape(len(outer), -1), np.eye(len(outer))], 1)
        columns = self.times(follows).T @ outer
        corner, more = _narrowed(columns[-len(outer) :])
        return Root(blocks, columns @ np.linalg.solve(columns[-len(outer) :], corner), log_determinant + more)

    def rescaled(self, ratios: np.ndarray) -> "Root":
        """If each effect's scale were so many times larger, and the data told as much as before."""
        eye = Root.identity(self.own.shape[:2], self.common.shape[1]).directions()
        shrunk = Root(self.own / self.parts(ratios)[0][..., None], self.common / ratios[:, None], np.nan)
        return shrunk.refined(eye + self.whitened((ratios**-2 - 1) * self.directions()))

    def trusted(self) -> "Root":
        """With each direction as long as it counts in the slope of the log determinant."""
        corner = self.common[len(self.common) - self.common.shape[1] :]
        own, common = (_trust_in(np.linalg.norm(each, axis=-2, keepdims=True)) for each in (self.own, corner))
        return Root(self.own * own, self.common * common, np.nan)

    def as_sparse(self, is_kept: np.ndarray) -> scipy.sparse.csr_array:
        """A square root of the covariance of these entries, which include the common ones."""
        blocks = [np.linalg.qr(own[kept].T, "r").T for own, kept in zip(self.own, self.parts(is_kept)[0])]
        own = scipy.sparse.block_diag([*blocks, scipy.sparse.coo_array((self.common.shape[1], 0))])
        return scipy.sparse.csr_array(scipy.sparse.hstack([own, scipy.sparse.coo_array(self.common[is_kept])]))


def _inverse_root(precisions: np.ndarray) -> np.ndarray:
    sizes, directions = np.linalg.eigh(np.nan_to_num(precisions + precisions.mT) / 2)
    return directions / np.sqrt(np.maximum(np.abs(sizes), 1e-12))[..., None, :]


def _narrowed(roots: np.ndarray) -> tuple[np.ndarray, float]:
    """With orthogonal columns, and their log determinants' sum."""
    directions, widths, _ = np.linalg.svd(roots)
    trust = _trust_in(widths := widths.clip(1e-150, _WIDEST))
    return directions * widths[..., None, :], float((np.log(widths) + np.log(trust) / 2 + (1 - trust**2) / 4).sum())


def _trust_in(widths: np.ndarray) -> np.ndarray:
    return _MOST_TRUSTED / np.maximum(widths**2, _MOST_TRUSTED)
