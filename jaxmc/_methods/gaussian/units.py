"""The units in which the Gaussian method works: near 1, and with long tails pulled in.

A *warp* takes the logarithm of a skewed column plus a shift. Beyond the largest value
it goes on as a straight line, so that an estimate cannot grow exponentially.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._tables.domains import Domain

# No value lies more working units from its column's centre. A higher limit would give a
# column of rare events more sway over the others.
_MAX_DEVIATION = 4
# More nodes would give the mean of a wide distribution more exactly, in more time.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
# A warp also turns straight at this share of its floor, so that it takes any value.
_FOOT = 0.5


class Warps(NamedTuple):
    """For each numeric column: z = log(x + shift), between ``foot`` and ``knee``."""

    shifts: np.ndarray  # NaN in a column that has no warp
    floors: np.ndarray  # x + shift at the column's lower bound
    knees: np.ndarray

    @classmethod
    def none(cls, count: int) -> "Warps":
        return cls(*np.full((3, count), np.nan))

    @property
    def is_used(self) -> np.ndarray:
        return ~np.isnan(self.shifts)

    def forward(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        if not self.is_used.any():
            return values
        shifted = values + self.shifts[cols]
        inside = np.clip(shifted, _FOOT * self.floors[cols], self.knees[cols])
        return np.where(
            self.is_used[cols], np.log(inside) + (shifted - inside) / inside, values
        )

    def backward(self, warped: np.ndarray, cols: np.ndarray) -> np.ndarray:
        if not self.is_used.any():
            return warped
        ends = np.log(_FOOT * self.floors[cols]), np.log(self.knees[cols])
        inside = np.clip(warped, *ends)
        values = np.exp(inside) * (1 + warped - inside) - self.shifts[cols]
        return np.where(self.is_used[cols], values, warped)

    def expected(
        self, means: np.ndarray, spreads: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """Return the mean, before the warp, of values that are normal after it."""
        cols, result = np.broadcast_to(cols, means.shape), means.copy()
        at = self.is_used[cols]
        points = means[at, None] + spreads[at, None] * _NODES
        weights = _NODE_WEIGHTS / _NODE_WEIGHTS.sum()
        result[at] = self.backward(points, cols[at, None]) @ weights
        return result

    def of_domain(self, domain: Domain) -> Domain:
        """Return the bounds after the warps. Only columns without one keep a grid."""
        cols, grid = np.arange(len(self.shifts)), domain.grid
        low, high = (self.forward(x, cols) for x in domain[:2])
        grid = grid and grid._replace(step=grid.step * ~self.is_used)
        return Domain(low, high, domain.is_soft, grid)


class WorkingUnits(NamedTuple):
    """The modelled columns are some of the numeric ones, and then the predictors.

    A working value is a warped standardised one, less ``centre``, over ``unit``.
    """

    columns: np.ndarray  # the positions of those numeric ones
    centre: np.ndarray
    unit: np.ndarray

    def working(self, warped: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        return (np.hstack([warped, predictors]) - self.centre) / self.unit

    def split(self, working: np.ndarray) -> list[np.ndarray]:
        """Return the warped numbers, and the predictors."""
        return np.split(self.centre + self.unit * working, [len(self.columns)], axis=1)


def working_units(
    columns: np.ndarray, warped: np.ndarray, predictors: np.ndarray, is_scaled: bool
) -> WorkingUnits:
    """Centre each column, and scale each one alone or all the numbers together."""
    table, count = np.hstack([warped, predictors]), len(columns)
    centre = np.nanmean(table, 0)
    deviations = np.abs(table - centre)
    largest = np.nanmax(deviations, 0)
    if not is_scaled:
        largest[:count] = largest[:count].max()
    # In units of the largest, squares cannot overflow.
    largest = np.where(largest > 0, largest, 1)
    squares = (deviations / largest) ** 2
    shares = np.maximum(np.sqrt(np.nanmean(squares, 0)), 1 / _MAX_DEVIATION)
    if not is_scaled:
        shares[:count] = np.sqrt(np.nanmean(squares[:, :count])) or 1
    return WorkingUnits(columns, centre, largest * shares)
