"""The weighted ridge regressions of new rows on the columns' factors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, cg

from jaxmc._host import memory
from jaxmc._host.warnings import warn
from jaxmc._tables.entries import Entries

# Entries of the design matrices solved at once: memory, for fewer Python calls.
_CHUNK = 2**22
# Of the joint solve of ordered rows. A smaller one gives more digits in more steps.
_TOL = 1e-9


class Waves(NamedTuple):
    """Orthogonal features of ordered rows: their lengths, and products with them."""

    amplitudes: np.ndarray
    matmul: Callable[[np.ndarray], np.ndarray]
    rmatmul: Callable[[np.ndarray], np.ndarray]


class Regression(NamedTuple):
    """Minimise ½ Σ weight · (target − design[column] · x[row])² + ½ Σ (x / std)²."""

    entries: Entries  # sorted by row, with the targets for values
    design: np.ndarray
    std: np.ndarray  # in the shape of x

    def row_by_row(self) -> np.ndarray:
        entries, solved = self.entries, np.zeros_like(self.std)
        counts = entries.counts()[0]
        starts, roots = np.cumsum(counts) - counts, np.sqrt(np.asarray(entries.weights))
        # Rows of one length are solved together.
        order = np.flatnonzero(counts)[np.argsort(counts[counts > 0], kind="stable")]
        for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
            count = counts[group].max(initial=0)
            for rows in np.array_split(group, solved[group].size * count // _CHUNK + 1):
                at, std = starts[rows, None] + np.arange(count), self.std[rows]
                design = roots[at, None] * self.design[entries.cols[at]] * std[:, None]
                target = (roots[at] * entries.values[at])[..., None]
                solved[rows] = std * _ridge(design, target)[..., 0]
        return solved

    def jointly(self, features: Waves, std: np.ndarray) -> np.ndarray:
        """Solve all rows at once, with shared waves in x, times ``std`` by column.

        Each row's own part is eliminated, and conjugate gradients find the waves'.
        """
        entries, (n, width) = self.entries, self.std.shape
        job, size = (
            "Solving these rows in order",
            40 * (n + len(self.design)) * width**2,
        )
        memory.require(size, job, "Pass a shorter stretch at a time.")

        def by_row(cells: np.ndarray, columns: np.ndarray) -> np.ndarray:
            matrix = scipy.sparse.csr_array((cells, entries[:2]), (n, len(columns)))
            return matrix @ columns

        weights, outer = (
            np.asarray(entries.weights),
            self.design[:, None] * self.design[..., None],
        )
        gram = by_row(weights, outer.reshape(len(outer), -1)).reshape(n, width, width)
        moments = by_row(weights * entries.values, self.design)
        scales = self.std[:, None] * self.std[..., None]
        covariance = scales * np.linalg.inv(np.eye(width) + scales * gram)
        reduced = gram - gram @ covariance @ gram

        def waves(coefficients: np.ndarray) -> np.ndarray:
            return features.matmul(std * coefficients.reshape(n, width))

        def adjoint(x: np.ndarray) -> np.ndarray:
            return (std * features.rmatmul(x)).ravel()

        shape = n * width, n * width
        hessian = LinearOperator(
            shape, lambda p: p + adjoint(_times(reduced, waves(p))), dtype=float
        )
        amplitudes = features.amplitudes[:, None] * std
        diagonal = 1 + amplitudes**2 * reduced.mean(axis=0).diagonal()
        rhs = adjoint(moments - _times(gram, _times(covariance, moments)))
        inverse = scipy.sparse.diags_array(1 / diagonal.ravel())
        coefficients, failed = cg(hessian, rhs, rtol=_TOL, M=inverse)
        if failed:
            warn("The ordered rows were not solved exactly. Pass a shorter stretch.")
        shared = waves(coefficients)
        return shared + _times(covariance, moments - _times(gram, shared))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _ridge(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Minimise ‖design · x − target‖² + ‖x‖², through the smaller Gram matrix."""
    count, width = design.shape[1:]
    if count < width:
        return design.mT @ np.linalg.solve(design @ design.mT + np.eye(count), target)
    return np.linalg.solve(design.mT @ design + np.eye(width), design.mT @ target)
