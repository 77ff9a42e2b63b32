"""The centre, the scale and the allowed range of each column."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._methods.convex.losses import Loss
from jaxmc._tables.entries import Entries

Range = tuple[float | None, float | None]
ClipRanges = Range | Mapping[Any, Range] | Literal["auto"] | None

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
# The top of a rating scale is the second share of the values; or the first, in columns
# that hold this share of them. The largest count is rarer. Lower limits would clip more
# counts, and higher ones leave more ratings open at the top.
_TOP_SHARES, _MIN_REACH = (0.01, 0.1), 0.5
# A column with this many values, none negative, is not expected to get negative fills.
# With fewer, more columns would be so by chance.
_MIN_COUNT_FOR_SIGN = 15
# Such a fill is ignored within this share of the column's largest value. A smaller one
# would warn of true zeros that are filled to the solver's accuracy.
_NEGLIGIBLE = 1e-3


class ColumnScaling(NamedTuple):
    """A cell is centre + scale · z, clipped. Each array ends with an unknown column.

    A scale of zero marks a scaled column without any spread, which is not fitted.
    """

    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # A fill below this brings a warning. Files of versions 1 and 2 have none.
    floor: np.ndarray | None = None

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
    is_thin = counts[counts > 0] < min(MIN_COUNT_FOR_SPREAD, len(entries.row_ids) / 4)
    return not are_on_one_scale(entries) and bool(is_thin.mean() <= 0.25)


def are_on_one_scale(entries: Entries) -> bool:
    return are_ratings(entries.values) and _spreads_are_similar(entries)


def _spreads_are_similar(entries: Entries) -> bool:
    """Counts and pixels take few values too, but their columns vary very unequally."""
    spreads = pd.Series(entries.values).groupby(entries.cols).agg(["std", "size"])
    is_compared = spreads["size"] >= _MIN_COUNT_TO_COMPARE
    narrow, wide = spreads["std"][is_compared].quantile([0.1, 0.9])
    return not wide > _MAX_SPREAD_RATIO * narrow


def is_auto(option: Any) -> bool:
    return isinstance(option, str) and option == "auto"


def choose_scaling(
    entries: Entries, scaled: bool, centred: bool, bounds: ClipRanges, loss: Loss
) -> tuple[ColumnScaling, bool]:
    """For a fit; and whether it standardises the columns: not if none varies."""
    bounds = None if is_auto(bounds) and loss.has_link else bounds
    scaling = find_scaling(entries, scaled, centred and not loss.has_link, bounds)
    low, high = np.clip([scaling.low, scaling.high], *loss.limits)
    scaling = scaling._replace(low=low, high=high)
    if not scaling.scale.any():
        return scaling._replace(scale=np.ones_like(scaling.scale)), False
    return scaling, scaled


def find_scaling(
    entries: Entries, scaled: bool, centred: bool, bounds: ClipRanges
) -> ColumnScaling:
    size = len(entries.col_ids) + 1
    groups = entries.cols if scaled else np.zeros_like(entries.cols)
    if scaled:
        # In units of each column's largest value, squares cannot overflow.
        largest = largest_by_group(np.abs(entries.values), groups, size)
        largest = np.where(largest > 0, largest, 1)
        columns = pd.Series(entries.values / largest[groups]).groupby(groups)
        moments = columns.agg(["mean", "std"]).reindex(range(size))
        mean, spread = moments.to_numpy().T * largest
        centre = np.where(np.isnan(mean), np.nanmedian(mean), mean)
        scale = np.where(spread > ROUNDING * largest, spread, 0)
    else:
        centre, scale = np.full(size, np.median(entries.values)), np.ones(size)
    limits = _limits(bounds, entries)
    floor = _floor(entries, scaled, bounds)
    return ColumnScaling(centre * centred, scale, *limits, floor)


def as_bounds(scaling: ColumnScaling, ids: pd.Index) -> tuple | dict | None:
    """Its limits, in the form of the option."""

    def pair(k: int) -> tuple:
        ends = scaling.low[k], scaling.high[k]
        return tuple(float(x) if np.isfinite(x) else None for x in ends)

    is_bounded = np.isfinite(scaling.low) | np.isfinite(scaling.high)
    if is_bounded[-1] and all((x == x[-1]).all() for x in (scaling.low, scaling.high)):
        return pair(-1)
    return {ids[k]: pair(k) for k in np.flatnonzero(is_bounded[:-1]).tolist()} or None


def _floor(entries: Entries, scaled: bool, bounds: ClipRanges) -> np.ndarray:
    """Just below 0 where no value is negative, and the caller has said nothing."""
    size, values = len(entries.col_ids) + 1, entries.values
    groups = entries.cols if scaled else np.zeros_like(entries.cols)
    is_signed = largest_by_group(-values, groups, size) > 0
    is_signed |= np.bincount(groups, minlength=size) < _MIN_COUNT_FOR_SIGN
    largest = largest_by_group(values, groups, size)
    floor = np.where(is_signed, -np.inf, -_NEGLIGIBLE * largest)
    floor = floor[np.arange(size) * scaled]
    if isinstance(bounds, Mapping):
        floor[:-1][entries.col_ids.isin(list(bounds))] = -np.inf
    elif not is_auto(bounds):
        floor[:] = -np.inf
    return floor


def _assumed_range(entries: Entries) -> Range | None:
    """Ratings stay within their scale. Counts take few values too, but have no top."""
    values = entries.values
    if not are_ratings(values):
        return None
    low, high = values.min(), values.max()
    is_top = values == high
    reach = entries.counts()[1][np.unique(entries.cols[is_top])].sum() / len(values)
    share = is_top.mean()
    is_open = share < _TOP_SHARES[0] or (share < _TOP_SHARES[1] and reach < _MIN_REACH)
    are_counts = is_open and low >= 0 and high > 1 and not (values % 1).any()
    return (0, None) if are_counts else (low, high)


def _limits(bounds: ClipRanges, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    ids, bounds = (
        entries.col_ids,
        _assumed_range(entries) if is_auto(bounds) else bounds,
    )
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
    if np.shape(pair) == (2,) and not any(map(np.iscomplexobj, pair)):
        low = -np.inf if pair[0] is None else float(pair[0])
        high = np.inf if pair[1] is None else float(pair[1])
        if low <= high:
            return low, high
    raise ValueError(
        f'bounds must be (low, high), a dict of them, "auto" or None, not {pair!r}.'
    )


def largest_by_group(values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    largest = np.full(size, -np.inf)
    np.maximum.at(largest, groups, values)
    return largest
