"""A mean plus an offset for each row and column, by ridge regression on the host."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from jaxmc._numerics.cells import Cells
from jaxmc._tables.entries import Entries

# A penalty that only settles what the data leave open.
_FREE = 1e-6, 1e-6
# Of the conjugate gradients. More would serve patterns that are nearly disconnected.
_TOL, _MAX_STEPS = 1e-8, 100


class OffsetFit(NamedTuple):
    mean: float
    rows: np.ndarray
    columns: np.ndarray

    def at(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the estimates of these cells."""
        return self.mean + self.rows[rows] + self.columns[cols]


def fit_offsets(
    cells: Cells, values: np.ndarray, ridge: tuple[float, float] = _FREE
) -> OffsetFit:
    """Minimise the squared error plus each side's penalty times its squared offsets."""
    mask, size = cells.matrix(np.ones(len(values))), cells.shape[0]
    counts = np.concatenate(cells.counts)
    diagonal = counts + np.repeat(ridge, cells.shape)

    def product(x: np.ndarray) -> np.ndarray:
        """Multiply by the Hessian, from which the free mean has been eliminated."""
        coupled = np.concatenate([mask @ x[size:], x[:size] @ mask])
        return diagonal * x + coupled - counts * (counts @ x / len(values))

    centre = float(values.mean(dtype=float))
    hessian, inverse = (
        LinearOperator((len(counts),) * 2, f, dtype=float)
        for f in (product, lambda x: x / diagonal)
    )
    sums = np.concatenate(cells.sums(values - centre))
    x = cg(hessian, sums, rtol=_TOL, maxiter=_MAX_STEPS, M=inverse)[0]
    return OffsetFit(centre - counts @ x / len(values), x[:size], x[size:])


def likely_ridge(cells: Cells, values: np.ndarray) -> tuple[float, float]:
    """Return each side's penalty: the noise's variance over that of its offsets."""
    fit = fit_offsets(cells, values, (1.0, 1.0))
    noise = float(np.mean((values - fit.at(cells.rows, cells.cols)) ** 2))
    if not (noise > 0 and np.ptp(values)):
        return 1.0, 1.0
    row, col = (
        noise / float(np.mean(side**2 + noise / (count + 1), where=count > 0))
        for side, count in zip(fit[1:], cells.counts, strict=True)
    )
    return row, col


def offsets_alone(known: Entries, wanted: Entries) -> np.ndarray:
    """Estimate the wanted cells by offsets with their likely penalties."""
    cells, unit = Cells(known.rows, known.cols, known.shape), np.abs(known.values).max()
    values = known.values / (unit or 1)
    fit = fit_offsets(cells, values, likely_ridge(cells, values))
    return unit * fit.at(wanted.rows, wanted.cols)
