"""The centre, the scale and the allowed range of each column."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._model.entries import Entries

Range = tuple[float | None, float | None]
ClipRanges = Range | Mapping[Any, Range] | Literal["auto"] | None

# Ratings have at most this many distinct values, and this many entries to each. Looser
# limits would admit finer scales, but also clip small tables of measurements.
_MAX_RATING_LEVELS, _MIN_ENTRIES_PER_LEVEL = 21, 10
# The fewest values from which to estimate a column's spread. With fewer, more tables
# would be scaled, by noisier estimates.
_MIN_COUNT_FOR_SPREAD = 5
# Among columns with this many ratings, the spreads differ by less than this ratio. A
# lower count or ratio would scale more tables of counts, and some of ratings too.
_MIN_COUNT_TO_COMPARE, _MAX_SPREAD_RATIO = 50, 4
# A smaller spread, over a column's largest value, is rounding error. A higher limit
# would also take true differences in the last digits for none.
ROUNDING = 1e-14


class ColumnScaling(NamedTuple):
    """A cell is centre + scale · z, clipped. Each array ends with an unknown column.

    A scale of zero marks a scaled column without any spread, which is not fitted.
    """

    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def standardised(self, entries: Entries) -> Entries:
        entries = entries.subset(self.scale[entries.cols] > 0)
        cols = entries.cols
        values = (entries.values - self.centre[cols]) / self.scale[cols]
        return entries._replace(values=values)

    def clip(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low[cols], self.high[cols])


def are_ratings(values: np.ndarray) -> bool:
    return len(pd.unique(values)) <= min(
        _MAX_RATING_LEVELS, len(values) / _MIN_ENTRIES_PER_LEVEL
    )


def wants_scaling(entries: Entries) -> bool:
    """Not ratings, and not so sparse that the columns' spreads would be noise."""
    counts = entries.counts()[1]
    is_thin = counts[counts > 0] < min(_MIN_COUNT_FOR_SPREAD, len(entries.row_ids) / 4)
    return not are_on_one_scale(entries) and bool(is_thin.mean() <= 0.25)


def are_on_one_scale(entries: Entries) -> bool:
    return are_ratings(entries.values) and _spreads_are_similar(entries)


def _spreads_are_similar(entries: Entries) -> bool:
    """Counts and pixels take few values too, but their columns vary very unequally."""
    spreads = pd.Series(entries.values).groupby(entries.cols).agg(["std", "size"])
    is_compared = spreads["size"] >= _MIN_COUNT_TO_COMPARE
    narrow, wide = spreads["std"][is_compared].quantile([0.1, 0.9])
    return not wide > _MAX_SPREAD_RATIO * narrow


def find_scaling(
    entries: Entries, scaled: bool, centred: bool, bounds: ClipRanges
) -> ColumnScaling:
    size = len(entries.col_ids) + 1
    groups = entries.cols if scaled else np.zeros_like(entries.cols)
    _warn_of_sentinels(entries.values, groups)
    if scaled:
        # In units of each column's largest value, squares cannot overflow.
        largest = _largest(np.abs(entries.values), groups, size)
        largest = np.where(largest > 0, largest, 1)
        columns = pd.Series(entries.values / largest[groups]).groupby(groups)
        moments = columns.agg(["mean", "std"]).reindex(range(size))
        mean, spread = moments.to_numpy().T * largest
        centre = np.where(np.isnan(mean), np.nanmedian(mean), mean)
        scale = np.where(spread > ROUNDING * largest, spread, 0)
    else:
        centre, scale = np.full(size, np.median(entries.values)), np.ones(size)
    return ColumnScaling(centre * centred, scale, *_limits(bounds, entries))


def _limits(bounds: ClipRanges, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    values, ids = entries.values, entries.col_ids
    if isinstance(bounds, str) and bounds == "auto":
        bounds = (values.min(), values.max()) if are_ratings(values) else None
    limits = np.full((len(ids) + 1, 2), [-np.inf, np.inf])
    if isinstance(bounds, Mapping):
        for label, pair in bounds.items():
            if label not in ids:
                raise ValueError(f"bounds names {label!r}, which is no numeric column.")
            limits[:-1][ids.get_loc(label)] = _checked_range(pair)
    elif bounds is not None:
        limits[:] = _checked_range(bounds)
    return limits[:, 0], limits[:, 1]


def _checked_range(pair: Any) -> tuple[float, float]:
    if np.shape(pair) == (2,):
        low = -np.inf if pair[0] is None else float(pair[0])
        high = np.inf if pair[1] is None else float(pair[1])
        if low <= high:
            return low, high
    raise ValueError(
        f'bounds must be (low, high), a dict of them, "auto" or None, not {pair!r}.'
    )


def _largest(values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    largest = np.full(size, -np.inf)
    np.maximum.at(largest, groups, values)
    return largest


def _warn_of_sentinels(values: np.ndarray, groups: np.ndarray) -> None:
    """An extreme that repeats, twice as far from the rest as they are wide."""
    size = groups.max() + 1
    for signed in (values, -values):
        largest = _largest(signed, groups, size)
        is_rest = signed < largest[groups]
        rest, rest_groups = signed[is_rest], groups[is_rest]
        second = _largest(rest, rest_groups, size)
        width = second + _largest(-rest, rest_groups, size)
        is_far = np.bincount(rest_groups, minlength=size) >= _MIN_COUNT_FOR_SPREAD
        is_far &= (width > 0) & (largest > second + 2 * width)
        found, counts = np.unique(values[is_far[groups] & ~is_rest], return_counts=True)
        if counts.max(initial=0) > 1:
            marker = found[counts.argmax()]
            warn(
                f"The extreme value {marker:g} occurs {np.sum(values == marker):,} "
                "times, far from the rest, and was fitted as data. If it marks a "
                f"missing value, replace it by NaN, or pass --missing={marker:g}."
            )
