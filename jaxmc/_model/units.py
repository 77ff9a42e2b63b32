"""The units and the range of each column."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._model.entries import Entries

Range = tuple[float | None, float | None]
Bounds = Range | Mapping[Any, Range] | Literal["auto"] | None

# Data with no more distinct values than this, each seen often, are ratings.
_RATING_STEPS, _OFTEN = 21, 10
# The fewest values that tell a column's spread.
_ENOUGH = 5
# Among columns with many ratings, the spreads differ by less than this factor.
_MANY, _UNLIKE = 50, 4


class Units(NamedTuple):
    """A cell is centre + scale · z, clipped. Each array ends with an unknown column.

    A scale of zero marks a scaled column without any spread, which is not fitted.
    """

    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def standard(self, entries: Entries) -> Entries:
        entries = entries.subset(self.scale[entries.cols] > 0)
        cols = entries.cols
        values = (entries.values - self.centre[cols]) / self.scale[cols]
        return entries._replace(values=values)

    def clip(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low[cols], self.high[cols])


def are_ratings(values: np.ndarray) -> bool:
    return len(pd.unique(values)) <= min(_RATING_STEPS, len(values) / _OFTEN)


def wants_scaling(entries: Entries) -> bool:
    """Not ratings, and not so sparse that the columns' spreads would be guesses."""
    counts = entries.counts()[1]
    is_thin = counts[counts > 0] < min(_ENOUGH, len(entries.row_ids) / 4)
    is_one_scale = are_ratings(entries.values) and _spreads_are_alike(entries)
    return not is_one_scale and bool(is_thin.mean() <= 0.25)


def _spreads_are_alike(entries: Entries) -> bool:
    """Counts and pixels take few values too, but their columns vary very unequally."""
    spreads = pd.Series(entries.values).groupby(entries.cols).agg(["std", "size"])
    narrow, wide = spreads["std"][spreads["size"] >= _MANY].quantile([0.1, 0.9])
    return not wide > _UNLIKE * narrow


def find_units(entries: Entries, scaled: bool, centred: bool, bounds: Bounds) -> Units:
    size = len(entries.col_ids) + 1
    groups = entries.cols if scaled else np.zeros_like(entries.cols)
    _warn_of_sentinels(entries.values, groups)
    if scaled:
        # In units of each column's largest value, squares cannot overflow.
        top = _largest(np.abs(entries.values), groups, size)
        top = np.where(top > 0, top, 1)
        columns = pd.Series(entries.values / top[groups]).groupby(groups)
        moments = columns.agg(["mean", "std"]).reindex(range(size))
        mean, spread = moments.to_numpy().T * top
        centre = np.where(np.isnan(mean), np.nanmedian(mean), mean)
        scale = np.nan_to_num(spread)
    else:
        centre, scale = np.full(size, np.median(entries.values)), np.ones(size)
    return Units(centre * centred, scale, *_limits(bounds, entries))


def _limits(bounds: Bounds, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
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
    top = np.full(size, -np.inf)
    np.maximum.at(top, groups, values)
    return top


def _warn_of_sentinels(values: np.ndarray, groups: np.ndarray) -> None:
    """An extreme that repeats, twice as far from the rest as they are wide."""
    size = groups.max() + 1
    for signed in (values, -values):
        top = _largest(signed, groups, size)
        is_rest = signed < top[groups]
        rest, owners = signed[is_rest], groups[is_rest]
        second = _largest(rest, owners, size)
        width = second + _largest(-rest, owners, size)
        is_far = np.bincount(owners, minlength=size) >= _ENOUGH
        is_far &= (width > 0) & (top > second + 2 * width)
        found, counts = np.unique(values[is_far[groups] & ~is_rest], return_counts=True)
        if counts.max(initial=0) > 1:
            marker = found[counts.argmax()]
            warn(
                f"The extreme value {marker:g} occurs {np.sum(values == marker):,} "
                "times, far from the rest, and was fitted as data. If it marks a "
                f"missing value, replace it by NaN, or pass --missing={marker:g}."
            )
