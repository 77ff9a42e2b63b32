"""The values that each numeric column can take, and how estimates are kept to them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

# A soft bound starts to bend an estimate this many standard deviations before it. More
# would keep estimates further from the bound, and bias more of them.
_BEND = 0.5
# A bound this many standard deviations away does not shape a draw.
_FAR = 4.5
# Beside a soft bound, a draw's standard deviation is at most this share of its mean's
# distance. With more, draws would crowd against the bound.
_MAX_SOFT_SPREAD = 0.8
# Between two bounds, the variance is at most this share of that of the bounds alone.
_MAX_VARIANCE_SHARE = 0.9


class Grid(NamedTuple):
    """Each column's values lie whole steps from its origin, and from low to high."""

    origin: np.ndarray
    step: np.ndarray  # zero for a continuous column
    low: np.ndarray
    high: np.ndarray

    def snapped(
        self, values: np.ndarray, cols: np.ndarray, rounding: Callable = np.round
    ) -> np.ndarray:
        origin, step, low, high = (x[cols] for x in self)
        steps = rounding((values - origin) / np.where(step > 0, step, 1))
        snapped = origin + step * steps
        # The ends come back as they were typed, whatever the step's rounding.
        snapped = np.where(snapped > high - step / 2, high, np.maximum(snapped, low))
        return np.where(step > 0, snapped + 0.0, values)


class Domain(NamedTuple):
    """The bounds of each column, and lastly those of a column that is unknown.

    A bound is *soft* if the data seldom lie on it. Estimates then approach it smoothly.
    """

    low: np.ndarray
    high: np.ndarray
    is_soft: np.ndarray  # for each column, of its low and of its high bound
    grid: Grid | None = None  # if the values are to be discrete

    def take(self, cols: np.ndarray) -> "Domain":
        grid = self.grid and Grid(*(x[cols] for x in self.grid))
        return Domain(self.low[cols], self.high[cols], self.is_soft[cols], grid)

    def opened(self, is_dropped: np.ndarray) -> "Domain":
        """Return the domain without the bounds in a mask, shaped as ``is_soft``."""

        def ends(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            return np.where(is_dropped, [-np.inf, np.inf], np.c_[low, high]).T

        (low, high), grid = ends(self.low, self.high), self.grid
        grid = grid and Grid(*grid[:2], *ends(grid.low, grid.high))
        return Domain(low, high, self.is_soft & ~is_dropped, grid)

    def standardised(self, centre: np.ndarray, scale: np.ndarray) -> "Domain":
        """Return the domain of ``(values - centre) / scale``."""

        def moved(*points: np.ndarray) -> list[np.ndarray]:
            return [(x - centre) / scale for x in points]

        if (grid := self.grid) is not None:
            origin, low, high = moved(grid.origin, grid.low, grid.high)
            grid = Grid(origin, grid.step / scale, low, high)
        low, high = moved(self.low, self.high)
        return Domain(low, high, self.is_soft, grid)

    def clip(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low[cols], self.high[cols])

    def valid(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the nearest values in the domain."""
        values = self.clip(values, cols)
        return values if self.grid is None else self.grid.snapped(values, cols)

    def valid_interval(
        self, low: np.ndarray, middle: np.ndarray, high: np.ndarray, cols: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the part that is in the domain. It holds the valid middle."""
        low, high = self.clip(low, cols), self.clip(high, cols)
        if self.grid is not None:
            low = self.grid.snapped(low, cols, np.ceil)
            high = self.grid.snapped(high, cols, np.floor)
        fill = self.valid(middle, cols)
        return np.minimum(low, fill), np.maximum(high, fill)

    def bent(
        self, means: np.ndarray, spreads: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """Bring estimates with these standard deviations within their bounds.

        Near a soft bound, the distance from it decays exponentially and never ends.
        """
        width = np.minimum(_BEND * spreads, (self.high - self.low)[cols] / 4)
        width = np.broadcast_to(width, means.shape)
        for k, (bound, sign) in enumerate(((self.low, 1), (self.high, -1))):
            if self.is_soft[:, k].any():
                distance = sign * (means - bound[cols])
                near = self.is_soft[cols, k] & (distance < width) & (width > 0)
                decayed = width[near] * np.exp(distance[near] / width[near] - 1)
                means = means.copy()
                means[near] = np.broadcast_to(bound[cols], near.shape)[near]
                means[near] += sign * decayed
        return self.clip(means, cols)

    def for_drawing(self) -> "Domain":
        """Move each hard bound out by half a step, which rounding will take back."""
        if self.grid is None:
            return self
        step, is_hard = self.grid.step, ~self.is_soft
        is_wide = (step > 0) & (self.grid.high - self.grid.low > 1.5 * step)
        low = np.where(is_hard[:, 0] & is_wide, self.grid.low - step / 2, self.low)
        high = np.where(is_hard[:, 1] & is_wide, self.grid.high + step / 2, self.high)
        return self._replace(low=low, high=high)

    def drawn(
        self,
        means: np.ndarray,
        spreads: np.ndarray,
        draws: np.ndarray,
        cols: np.ndarray,
    ) -> np.ndarray:
        """Carry draws from normal distributions into the domain, with their moments.

        Each keeps its quantile, in a gamma distribution beside one bound or a beta
        distribution between two. So draws that were made jointly stay correlated.
        """
        means, spreads, cols = np.broadcast_arrays(means, spreads, cols)
        low, high = self.low[cols], self.high[cols]
        room = np.minimum(means - low, high - means)
        result = np.clip(draws, low, high)
        near = (room < _FAR * spreads) & (spreads > 0) & (high > low)
        shares = scipy.special.ndtr((draws[near] - means[near]) / spreads[near])
        result[near] = self._quantiles(
            means[near], spreads[near], shares.clip(1e-9, 1 - 1e-9), cols[near]
        )
        return result

    def _quantiles(
        self,
        means: np.ndarray,
        spreads: np.ndarray,
        shares: np.ndarray,
        cols: np.ndarray,
    ) -> np.ndarray:
        means, low, high = self.bent(means, spreads, cols), *self.take(cols)[:2]
        distances = np.maximum([means - low, high - means], 1e-9 * spreads)
        limits = np.where(self.is_soft[cols].T, _MAX_SOFT_SPREAD * distances, np.inf)
        spreads = np.minimum(spreads, limits.min(axis=0))
        (below, above), result = distances, np.empty(len(means))

        one = np.isinf(high - low)
        distance, is_low = distances.min(axis=0)[one], np.isfinite(low[one])
        shape = (distance / spreads[one]) ** 2
        tail = np.where(is_low, shares[one], 1 - shares[one])
        moves = distance / shape * scipy.special.gammaincinv(shape, tail)
        result[one] = np.where(is_low, low[one] + moves, high[one] - moves)

        two = ~one
        width, mean = (high - low)[two], below[two] / (below + above)[two]
        ratio = spreads[two] ** 2 / (below * above)[two]
        count = 1 / np.minimum(ratio, _MAX_VARIANCE_SHARE) - 1
        place = scipy.special.betaincinv(mean * count, (1 - mean) * count, shares[two])
        if self.grid is not None:
            # Of two values, the higher has the chance that gives the mean.
            is_binary = self.grid.step[cols[two]] > width / 1.5
            place = np.where(is_binary, shares[two] > 1 - mean, place)
        result[two] = low[two] + width * place
        return result
