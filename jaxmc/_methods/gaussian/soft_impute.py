"""The unweighted nuclear norm with offsets, solved roughly and without compiling.

It serves comparisons on held-out cells, which need no certificate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians

# The penalties of the row and column offsets. They are not tuned: these leave the rows'
# levels mostly to the low-rank part, and the columns' nearly free.
OFFSETS = (100.0, 0.1)
# λ over the largest useful one. A finer path finds the best more exactly, in more time.
_LAMBDAS = 2.5 ** -np.arange(1, 9)
# Steps at each λ, with momentum. More would come closer to the optimum, which changes
# a held-out error by less than the steps of λ do.
_STEPS = 6


class PathPoint(NamedTuple):
    lam: float
    estimates: np.ndarray
    column_means: np.ndarray
    row_offsets: np.ndarray
    low_rank: np.ndarray


def largest_lambda(table: np.ndarray) -> float:
    """Return the λ above which a centred table's fit is zero, or 1 if that is 0."""
    return float(np.sqrt(np.linalg.eigvalsh(_gram(np.nan_to_num(table)))[-1])) or 1.0


def path(table: np.ndarray, largest: float) -> Iterator[PathPoint]:
    """Yield a fit at each λ of a path, by soft-impute (Mazumder et al., 2010)."""
    is_hole, estimates = np.isnan(table), np.zeros_like(table)
    rows = np.zeros((len(table), 1))
    for lam in largest * _LAMBDAS:
        ahead = estimates
        for step in range(_STEPS):
            fit = _prox(np.where(is_hole, ahead, table), rows, lam)
            ahead = fit.estimates + step / (step + 3) * (fit.estimates - estimates)
            estimates, rows = fit.estimates, fit.row_offsets
        yield fit


def as_gaussian(fit: PathPoint, table: np.ndarray) -> Gaussians:
    """Return the Gaussian whose conditional means are the fit's estimates of a row.

    A row's factors solve a ridge regression on the columns' factors B, so its
    covariance is BBᵀ/λ + 11ᵀ/γ + I, times a variance that the residuals give.
    """
    squares, vectors = np.linalg.eigh(fit.low_rank.T @ fit.low_rank)
    shape = vectors * np.sqrt(np.maximum(squares, 0)) @ vectors.T / fit.lam
    shape += 1 / OFFSETS[0] + np.eye(len(shape))
    products = (table - fit.estimates) * (table - fit.column_means)
    variance = max(np.nansum(products), fit.lam**2 * 1e-6) / np.sum(~np.isnan(table))
    return Gaussians(fit.column_means[None], variance * shape[None])


def _prox(filled: np.ndarray, rows: np.ndarray, lam: float) -> PathPoint:
    """Update the columns' offsets, the low-rank part, and then the rows' offsets."""
    count, width = filled.shape
    means = filled.mean(0)
    means -= (means - means.mean()) * OFFSETS[1] / (count + OFFSETS[1])
    low_rank = _thresholded(filled - means - rows, lam)
    rows = (filled - means - low_rank).sum(1, keepdims=True) / (width + OFFSETS[0])
    return PathPoint(lam, means + rows + low_rank, means, rows, low_rank)


def _thresholded(matrix: np.ndarray, lam: float) -> np.ndarray:
    """Lower the matrix's singular values by λ, but not below zero."""
    squares, vectors = np.linalg.eigh(_gram(matrix))
    vectors, squares = vectors[:, squares > lam**2], squares[squares > lam**2]
    shrunk = vectors * (1 - lam / np.sqrt(squares))
    if len(matrix) < matrix.shape[1]:
        return shrunk @ (vectors.T @ matrix)
    return matrix @ shrunk @ vectors.T


def _gram(matrix: np.ndarray) -> np.ndarray:
    """Return the Gram matrix on the short side."""
    return matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
