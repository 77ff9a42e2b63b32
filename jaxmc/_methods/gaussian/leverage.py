"""How far a row lies from those in which a column was observed.

A regression's error at a point has 1 + h times the noise's variance, where h is the
point's leverage. It is large where a column is seldom observed, or only in unlike rows.
"""

from typing import NamedTuple

import numpy as np

# The principal components in which distance is measured. More would notice finer
# extrapolation, at a cost that grows with their square.
_COMPONENTS = 8
# Rows that are worked on at once: memory, for fewer Python calls.
_CHUNK = 2**13


class Leverage(NamedTuple):
    projection: np.ndarray  # from a row and 1 to its leading components and 1
    inverses: np.ndarray  # for each column, of its rows' second moments in those

    def of(self, filled: np.ndarray) -> np.ndarray:
        """Return the leverage of each cell of these filled rows."""
        inverses = self.inverses.reshape(len(self.inverses), -1).T
        parts = np.array_split(filled, len(filled) // _CHUNK + 1)
        return np.concatenate([_products(self.projection, x) @ inverses for x in parts])

    def drawn(self, filled: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw each column's regression anew, and return the change in each cell.

        The variance of that change is the cell's leverage.
        """
        roots = np.linalg.cholesky((self.inverses + self.inverses.mT) / 2)
        slopes = roots @ rng.standard_normal((*roots.shape[:2], 1))
        return (filled @ self.projection[:-1] + self.projection[-1]) @ slopes[..., 0].T


def fit_leverage(
    filled: np.ndarray, is_observed: np.ndarray, prior: np.ndarray
) -> Leverage:
    """Fit each column's leverage to the rows in which it is observed.

    ``prior`` is what is known without data, as second moments of a row and 1.
    """
    width, mean = filled.shape[1], filled.mean(0)
    centred = filled - mean
    size = min(_COMPONENTS, width - 1)
    basis = np.linalg.eigh(centred.T @ centred)[1][:, width - size :]
    projection = np.block([[basis, np.zeros((width, 1))], [-mean @ basis, 1]])
    moments = np.zeros((width, (size + 1) ** 2))
    for start in range(0, len(filled), _CHUNK):
        part = slice(start, start + _CHUNK)
        moments += is_observed[part].T @ _products(projection, filled[part])
    moments = moments.reshape(width, size + 1, size + 1)
    return Leverage(
        projection, np.linalg.inv(moments + projection.T @ prior @ projection)
    )


def _products(projection: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Return the flattened outer product of each row's projection with itself."""
    scores = filled @ projection[:-1] + projection[-1]
    products = scores[:, None] * scores[:, :, None]
    return products.reshape(len(scores), scores.shape[1] ** 2)
