"""The chance of each level of a category, given the rest of its row.

The conditional mean of a level's indicator is one such chance. It is linear in each
component of a mixture, so it overlooks a level that lies between others. Discriminant
analysis does not: it weighs how likely the rest of the row is under each level.
"""

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians, condition, paired

# Cells that are conditioned at once: memory, for fewer Python calls.
_CHUNK = 2**20


def discriminated(
    gaussian: Gaussians,
    rows: np.ndarray,
    part: slice,
    patterns: np.ndarray,
    shares: np.ndarray,
) -> np.ndarray:
    """Return each level's chance in each row, by linear discriminant analysis.

    Args:
        gaussian: The one distribution of all the working columns.
        rows: In working units.
        part: The category's indicators among the columns.
        patterns: Those indicators' working values under each level.
        shares: The levels' shares of all rows.
    """

    def distances(table: np.ndarray) -> np.ndarray:
        """Return the squared distance of each row with each level in it."""
        tried = np.repeat(table, len(patterns), axis=0)
        tried[:, part] = np.tile(patterns, (len(table), 1))
        found = condition(gaussian, paired(tried, np.zeros(len(tried), int)))
        return found.distances.reshape(len(table), -1)

    alone = distances(np.full((1, rows.shape[1]), np.nan))
    parts = np.array_split(rows, rows.size * len(patterns) // _CHUNK + 1)
    logs = np.log(shares) - (np.vstack([distances(x) for x in parts]) - alone) / 2
    chances = np.exp(logs - logs.max(axis=1, keepdims=True))
    return chances / chances.sum(axis=1, keepdims=True)


def drawn(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a level for each row. The chances need not add up to 1."""
    sums = np.maximum(chances, 1e-12).cumsum(1)
    return np.sum(sums < rng.random((len(sums), 1)) * sums[:, -1:], axis=1)
