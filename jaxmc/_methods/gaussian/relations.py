"""Exact linear relations between columns, such as a total, and fills that keep them."""

from typing import NamedTuple

import numpy as np

from jaxmc._tables.domains import Domain

# A direction with less than this standard deviation, in standardised units, is exact. A
# higher limit would take in relations that only nearly hold.
_MAX_NOISE = 1e-3
# The next direction must vary this many times more. A smooth table, whose directions
# fade one by one, has no exact ones.
_MIN_GAP = 30
# The whole rows needed beyond the number of columns: in general, and for a relation
# that holds to the last digits among columns of many values. Fewer would admit chance.
_MIN_SURPLUS, _MIN_SURPLUS_IF_EXACT = 8, 3
# More rows would cost time, and tell nothing new.
_MAX_ROWS = 2000
# A column that varies less among those rows than this may be constant there by chance.
_MIN_SPREAD = 1e-2
# A row costs the cube of the relations. A table with more has a low rank, not totals.
_MAX_RELATIONS = 50
# Each projection may run into a bound, which the next works around.
_PROJECTIONS = 8
# Elements that are worked on at once: memory, for fewer Python calls.
_CHUNK = 2**22


class Relations(NamedTuple):
    """Each row x of standardised numbers has ``normals @ x = targets``."""

    normals: np.ndarray  # orthonormal
    targets: np.ndarray

    @classmethod
    def none(cls, count: int) -> "Relations":
        return cls(np.zeros((0, count)), np.zeros(0))

    @property
    def is_related(self) -> np.ndarray:
        return np.abs(self.normals).sum(axis=0) > 0

    def kept(
        self,
        values: np.ndarray,
        is_hole: np.ndarray,
        spreads: np.ndarray,
        domain: Domain,
    ) -> np.ndarray:
        """Move the holes' values, within their domain, until the relations hold."""
        rows = np.flatnonzero((is_hole & self.is_related).any(axis=1))
        if not len(rows) or len(self.targets) > _MAX_RELATIONS:
            return values
        cols, values = np.flatnonzero(self.is_related), values.copy()
        own, domain = self._replace(normals=self.normals[:, cols]), domain.take(cols)
        for part in np.array_split(rows, len(rows) * own.normals.size // _CHUNK + 1):
            at = np.ix_(part, cols)
            values[at] = own._rounded(values[at], is_hole[at], spreads[at], domain)
        return values

    def _rounded(
        self, x: np.ndarray, is_free: np.ndarray, spreads: np.ndarray, domain: Domain
    ) -> np.ndarray:
        """Put one hole of each row on its grid at a time, and let the others follow."""
        cols, rows = np.arange(x.shape[1]), np.arange(len(x))
        has_grid = domain.grid.step > 0 if domain.grid else np.zeros(len(cols), bool)
        while len(rows):
            x[rows] = self._projected(x[rows], is_free[rows], spreads[rows], domain)
            is_open = is_free & has_grid
            is_next = is_open & (is_open.cumsum(axis=1) == 1)
            x, is_free = np.where(is_next, domain.valid(x, cols), x), is_free & ~is_next
            rows = np.flatnonzero(is_next.any(axis=1) & is_free.any(axis=1))
        return x

    def _projected(
        self, x: np.ndarray, is_free: np.ndarray, spreads: np.ndarray, domain: Domain
    ) -> np.ndarray:
        """Each value moves by its spread, or by its distance from a bound if less."""
        cols, identity = np.arange(x.shape[1]), np.eye(len(self.targets))
        for _ in range(_PROJECTIONS):
            misfits = x @ self.normals.T - self.targets
            if np.abs(misfits).max() < 1e-12:
                break
            room = np.minimum(x - domain.low, domain.high - x).clip(0)
            weights = is_free * (np.minimum(spreads, room) + 1e-3 * spreads + 1e-12)
            weights /= weights.max(axis=1, keepdims=True)
            grams = (self.normals * weights[:, None]) @ self.normals.T
            grams += 1e-9 * np.einsum("rii->r", grams)[:, None, None] * identity
            pulls = np.linalg.solve(grams, misfits[..., None])[..., 0] @ self.normals
            x = np.where(is_free, domain.clip(x - weights * pulls, cols), x)
        return x


def find_relations(table: np.ndarray, covariance: np.ndarray) -> Relations:
    """Return the relations that hold in all the rows without holes.

    If those rows are too few, the search keeps to the columns that a rough fit with
    this covariance finds best determined.
    """
    residuals = 1 / np.linalg.inv(covariance).diagonal() / covariance.diagonal()
    is_observed, found = ~np.isnan(table), Relations.none(table.shape[1])
    for surplus in (_MIN_SURPLUS, _MIN_SURPLUS_IF_EXACT):
        cols, is_whole = list[int](), np.ones(len(table), bool)
        for k in np.argsort(residuals).tolist():
            if np.sum(rows := is_whole & is_observed[:, k]) > len(cols) + surplus:
                cols, is_whole = [*cols, k], rows
        found = _relations_among(table, np.array(sorted(cols), int))
        # The related columns alone have more whole rows, which may refute it.
        if 0 < found.is_related.sum() < len(cols):
            found = _relations_among(table, np.flatnonzero(found.is_related))
        if len(found.targets) or len(cols) == table.shape[1]:
            break
    return found


def _relations_among(table: np.ndarray, cols: np.ndarray) -> Relations:
    whole = table[:, cols][~np.isnan(table[:, cols]).any(axis=1)]
    whole = whole[:: len(whole) // _MAX_ROWS + 1]
    is_usable = whole.std(axis=0) > _MIN_SPREAD
    if is_short := len(whole) < len(cols) + _MIN_SURPLUS:
        is_usable &= np.array([len(np.unique(x)) > 3 for x in whole.T], bool)
    whole, cols = whole[:, is_usable], cols[is_usable]
    if len(cols) < 2:
        return Relations.none(table.shape[1])
    centre, spreads = whole.mean(axis=0), whole.std(axis=0)
    _, values, vectors = np.linalg.svd((whole - centre) / spreads, False)
    is_small = values[1:] < (1e-9 if is_short else _MAX_NOISE) * np.sqrt(len(whole))
    gaps = np.flatnonzero(is_small & (values[:-1] > _MIN_GAP * values[1:]))
    rank = gaps[0] + 1 if len(gaps) else len(values)
    null, noise = vectors[rank:], values[rank:].max(initial=0)
    # Rounding gives every column a part, which must not count as one.
    null[:, np.linalg.norm(null, axis=0) < max(noise, 1e-7)] = 0
    normals = np.zeros((len(null), table.shape[1]))
    if len(null):
        normals[:, cols] = np.linalg.qr((null / spreads).T)[0].T * null.any(axis=0)
    return Relations(normals, normals[:, cols] @ centre)
