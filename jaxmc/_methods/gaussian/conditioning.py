"""The distribution of a row's holes, given its other cells, under a Gaussian.

With the precision P = Σ⁻¹, the holes h have the covariance (P_hh)⁻¹. So a row costs the
cube of its number of holes, and rows with about as many are solved together.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Matrix elements that are worked on at once. More would leave the cache, and fewer take
# more Python calls.
_BATCH = 2**17
# Up to this size, substitution across a batch is faster than products of blocks.
_MAX_SUBSTITUTED = 16
# With fewer elements in all, its Python calls cost more than it saves.
_MIN_SUBSTITUTED_ELEMENTS = 2000
# The numbers of holes that rows are padded to. Finer steps would waste less arithmetic,
# and take more Python calls.
_SIZES = np.unique(np.r_[0, np.ceil(1.25 ** np.arange(3, 40))].astype(int))


class Gaussians(NamedTuple):
    """A stack of components."""

    means: np.ndarray
    covariances: np.ndarray

    def take(self, which: np.ndarray | list[int]) -> "Gaussians":
        return Gaussians(self.means[which], self.covariances[which])


class PairedRows(NamedTuple):
    """Rows with holes, each paired with one component."""

    values: np.ndarray  # NaN in the holes
    components: np.ndarray  # ascending
    # Rows, and their holes' columns. Padding is one past the last.
    batches: list[tuple[np.ndarray, np.ndarray]]


class Conditional(NamedTuple):
    filled: np.ndarray  # the rows, with the conditional means in their holes
    variances: np.ndarray  # zero at observed cells
    distances: np.ndarray  # of the observed cells: squared, by Mahalanobis
    log_determinants: np.ndarray  # of the observed cells' covariance
    covariance_sums: np.ndarray | None
    drawn: np.ndarray  # with a joint draw in the holes, or else as ``filled``


def paired(values: np.ndarray, components: np.ndarray) -> PairedRows:
    """Pair each row with a component, and batch the rows by their numbers of holes."""
    is_hole, width = np.isnan(values), values.shape[1]
    counts = is_hole.sum(1)
    sizes = np.minimum(_SIZES[np.searchsorted(_SIZES, counts)], counts.max(initial=0))
    batches = []
    for size in np.unique(sizes[sizes > 0]):
        rows = np.flatnonzero(sizes == size)
        columns = np.full((len(rows), size), width)
        columns[np.arange(size) < counts[rows, None]] = np.nonzero(is_hole[rows])[1]
        step = max(_BATCH // size**2, 1)
        batches += [
            (rows[k : k + step], columns[k : k + step])
            for k in range(0, len(rows), step)
        ]
    return PairedRows(values, components, batches)


def runs(labels: np.ndarray, count: int) -> Iterator[tuple[int, slice]]:
    """Yield each label below ``count`` with its slice of the ascending ``labels``."""
    edges = np.searchsorted(labels, np.arange(count + 1)).tolist()
    return enumerate(itertools.starmap(slice, itertools.pairwise(edges)))


def precisions(gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision matrices, and the covariances' log-determinants.

    Each is formed as LᵀL, so that it stays positive definite when rounded.
    """
    factors = np.linalg.cholesky(gaussians.covariances)
    inverses = _inverted(factors)
    return inverses.mT @ inverses, 2 * np.log(np.linalg.diagonal(factors)).sum(1)


def condition(
    gaussians: Gaussians,
    rows: PairedRows,
    sums: tuple[np.ndarray, np.ndarray, int] | None = None,
    rng: np.random.Generator | None = None,
) -> Conditional:
    """Condition each row's holes on its other cells. With ``rng``, also draw them.

    ``sums`` has a weight and a group for each row, and the number of groups. It asks
    for the weighted sum of the conditional covariances in each group.
    """
    (count, width), components = rows.values.shape, rows.components
    size = width + 1
    padded = np.zeros((len(gaussians.means), size, size))
    padded[:, :-1, :-1], log_determinants = precisions(gaussians)
    log_determinants = log_determinants[components]
    means, is_hole = gaussians.means[components], np.isnan(rows.values)
    residuals, slopes, variances, noise = np.zeros((4, count, size))
    np.subtract(rows.values, means, out=residuals[:, :-1], where=~is_hole)
    for k, part in runs(components, len(padded)):
        slopes[part] = residuals[part] @ padded[k]
    distances = np.vecdot(residuals, slopes)
    totals = np.zeros(sums[2] * size**2 if sums else 0)
    for i, j in rows.batches:
        cells, diagonal = j[:, :, None] * size + j[:, None], np.arange(j.shape[1])
        blocks = padded.take(cells + components[i, None, None] * size**2)
        blocks[:, diagonal, diagonal] += j == width
        # A product with the whole inverse would lose the digits that its root keeps.
        roots = _inverted(np.linalg.cholesky(blocks))
        white = (roots @ slopes[i[:, None], j, None]).mT
        distances[i] -= np.vecdot(white, white)[:, 0]
        log_determinants[i] -= 2 * np.log(np.linalg.diagonal(roots)).sum(1)
        if rng is not None:
            noise[i[:, None], j] = (rng.standard_normal(white.shape) @ roots)[:, 0]
        residuals[i[:, None], j] = -(white @ roots)[:, 0]
        variances[i[:, None], j] = np.einsum("nab,nab->nb", roots, roots)
        if sums:
            cells += sums[1][i, None, None] * size**2
            covariances = roots.mT @ (roots * sums[0][i, None, None])
            np.add.at(totals, cells.ravel(), covariances.ravel())
    filled = np.where(is_hole, means + residuals[:, :-1], rows.values)
    return Conditional(
        filled,
        variances[:, :-1],
        np.maximum(distances, 0),
        log_determinants,
        totals.reshape(-1, size, size)[:, :-1, :-1] if sums else None,
        filled if rng is None else filled + noise[:, :-1],
    )


def _inverted(lower: np.ndarray) -> np.ndarray:
    """Invert lower triangular matrices, which NumPy would treat as full ones."""
    size = lower.shape[1]
    if lower.size < _MIN_SUBSTITUTED_ELEMENTS:
        return np.linalg.inv(lower)
    if size > _MAX_SUBSTITUTED:
        a, b, inverse = slice(size // 2), slice(size // 2, None), np.zeros_like(lower)
        inverse[:, a, a], inverse[:, b, b] = (_inverted(lower[:, k, k]) for k in (a, b))
        inverse[:, b, a] = -(inverse[:, b, b] @ lower[:, b, a] @ inverse[:, a, a])
        return inverse
    lower, k = lower.transpose(1, 2, 0).copy(), np.arange(size)
    inverse = np.zeros_like(lower)
    inverse[k, k] = 1 / lower[k, k]
    lower *= -inverse[k, k][:, None]
    for row in range(1, size):
        known = lower[row, :row], inverse[:row, :row]
        np.einsum("an,abn->bn", *known, out=inverse[row, :row])
    return inverse.transpose(2, 0, 1).copy()
