"""The centre and the scale of each column."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._tables.entries import Entries

# Ratings have at most this many distinct values, and this many entries to each. Looser
# limits would admit finer scales, but also clip small tables of measurements.
_MAX_RATING_LEVELS, _MIN_ENTRIES_PER_LEVEL = 21, 10
# The fewest values from which to estimate a column's spread. With fewer, more tables
# would be scaled, by noisier estimates.
MIN_COUNT_FOR_SPREAD = 5
# Among columns with this many ratings, the spreads differ by less than this ratio. A
# lower count or ratio would scale more tables of counts, and some of ratings too.
_MIN_COUNT_TO_COMPARE, _MAX_SPREAD_RATIO = 50, 4
# A smaller spread, over a column's largest value, is rounding error. A higher limit
# would also take true differences in the last digits for none.
ROUNDING = 1e-14
# A new value says nothing if it lies this many scales from its column's centre; or the
# second number, in a column that varied by less than this share of its centre, as
# rounding error does. Lower limits would ignore more true extrapolation.
_MAX_DISTANCE, _MAX_DISTANCE_IF_FLAT, _FLAT = 1e8, 100, 1e-6


class ColumnScaling(NamedTuple):
    """A cell is centre + scale · z. Each array ends with an unknown column.

    A scale of zero marks a scaled column without any spread, which is not fitted. If it
    has no values either, nothing gives it a unit, and its centre is NaN.
    """

    centre: np.ndarray
    scale: np.ndarray

    def standardised(self, entries: Entries) -> Entries:
        entries = entries.subset(self.scale[entries.cols] > 0)
        cols = entries.cols
        values = (entries.values - self.centre[cols]) / self.scale[cols]
        return entries._replace(values=values)

    def in_reach(self, entries: Entries) -> Entries:
        """Return the new entries that scaled columns can make sense of."""
        centre, scale = self.centre[entries.cols], self.scale[entries.cols]
        distances = np.abs(entries.values - centre)
        is_flat = scale < _FLAT * np.abs(centre)
        limits = np.where(is_flat, _MAX_DISTANCE_IF_FLAT, _MAX_DISTANCE)
        is_far = (distances / limits > scale) & (scale > 0)
        if (is_wild := is_far & ~is_flat).any():
            warn(
                f"The cell {entries.describe(int(is_wild.argmax()))} lies over "
                f"{_MAX_DISTANCE:g} times as far out as those of the fit, and does not "
                f"inform its row ({is_wild.sum():,} in all). Correct it."
            )
        return entries.subset(~is_far)


def are_ratings(values: np.ndarray) -> bool:
    return len(pd.unique(values)) <= min(
        _MAX_RATING_LEVELS, len(values) / _MIN_ENTRIES_PER_LEVEL
    )


def wants_scaling(entries: Entries) -> bool:
    """Return False for ratings, and for data too sparse to show their spreads."""
    counts = entries.counts()[1]
    is_thin = counts[counts > 0] < min(MIN_COUNT_FOR_SPREAD, len(entries.row_ids) / 4)
    return not are_on_one_scale(entries) and bool(is_thin.mean() <= 0.25)


def are_on_one_scale(entries: Entries) -> bool:
    return are_ratings(entries.values) and _spreads_are_similar(entries)


def _spreads_are_similar(entries: Entries) -> bool:
    """Return whether the columns vary alike, as those of counts and pixels do not."""
    spreads = pd.Series(entries.values).groupby(entries.cols).agg(["std", "size"])
    is_compared = spreads["size"] >= _MIN_COUNT_TO_COMPARE
    narrow, wide = spreads["std"][is_compared].quantile([0.1, 0.9])
    return not wide > _MAX_SPREAD_RATIO * narrow


def find_scaling(
    entries: Entries, scaled: bool, centred: bool
) -> tuple[ColumnScaling, bool]:
    """Return the scaling for a fit, and whether it standardises: not if none varies."""
    size = len(entries.col_ids) + 1
    if not scaled:
        centre = np.full(size, np.median(entries.values) * centred)
        return ColumnScaling(centre, np.ones(size)), False
    # In units of each column's largest value, squares cannot overflow.
    largest = largest_by_group(np.abs(entries.values), entries.cols, size)
    largest = np.where(largest > 0, largest, 1)
    columns = pd.Series(entries.values / largest[entries.cols]).groupby(entries.cols)
    moments = columns.agg(["mean", "std"]).reindex(range(size))
    mean, spread = moments.to_numpy().T * largest
    scale = np.where(spread > ROUNDING * largest, spread, 0)
    is_flat = not scale.any()
    return ColumnScaling(mean * centred, scale + is_flat), not is_flat


def largest_by_group(values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    largest = np.full(size, -np.inf)
    np.maximum.at(largest, groups, values)
    return largest
