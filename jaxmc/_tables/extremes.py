"""Values that would mislead a fit without a word: markers, wild cells, no variety."""

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import MIN_COUNT_FOR_SPREAD, largest_by_group

# In median absolute deviations from the median: where the bulk of a column ends, and
# the least ratio of a wild value to the farthest in the bulk. Lower limits would find
# milder errors, and take more long tails for errors.
_BULK, _MIN_GAP = 30, 10
# The gap is doubled for a bulk of this many values, which shows less of its tail.
_SHORT = 30
# With fewer values in the bulk, such a gap arises by chance. With more than this share
# beyond it, they are a second group of values.
_MIN_BULK_COUNT, _MAX_WILD_SHARE = 15, 0.1
# Values that differ by less than this share of their size may differ by rounding alone.
_ROUNDING = 1e-9


def warn_of_extremes(entries: Entries, scaled: bool, loss: str) -> None:
    """Name repeated extremes and wild cells: by column if those are ``scaled``."""
    entries = trusted(entries, False)
    if not len(values := entries.values):
        return
    groups = entries.cols if scaled else np.zeros_like(entries.cols)
    markers = repeated_extremes(values, groups)
    for marker in markers:
        warn(
            f"The extreme value {marker:g} occurs {np.sum(values == marker):,} "
            "times, far from the rest, and was fitted as data. If it marks a "
            f"missing value, pass missing_values=[{marker:g}] (--missing={marker:g})."
        )
    if loss != "squared":
        return
    wild = _wild(values, groups)
    if len(wild := wild[~np.isin(values[wild], markers)]):
        more = f" So do {len(wild) - 1:,} more." * (len(wild) > 1)
        warn(
            f"The cell {entries.describe(wild[0])} lies far from all the rest, and can "
            f"spoil the other fills.{more} Correct it, mark it as missing, or use the "
            'robust loss="huber" (--loss huber).'
        )


def trusted(entries: Entries, is_robust: bool) -> Entries:
    """Return the entries that set each column's scale and domain.

    Cells of weight zero are left out, and under a robust loss so are wild ones.
    """
    if entries.weights is not None:
        entries = entries.subset(entries.weights > 0)
    if not is_robust or not len(entries.values):
        return entries
    keep = np.ones(len(entries.values), bool)
    keep[_wild(entries.values, entries.cols)] = False
    return entries.subset(keep)


def warn_if_all_equal(values: np.ndarray) -> None:
    if len(values) > 1 and values.min() == values.max():
        warn(
            f"Every value is {values[0]:g}, so every estimate is too, and their order "
            "is arbitrary. For clicks or purchases, give None as the values, and rank "
            'with top_k(by="choice").'
        )


def repeated_extremes(values: np.ndarray, groups: np.ndarray) -> list[float]:
    """Return the extremes that repeat, twice as far from the rest as those are wide."""
    size, markers = groups.max() + 1, []
    for signed in (values, -values):
        largest = largest_by_group(signed, groups, size)
        is_rest = signed < largest[groups]
        rest, rest_groups = signed[is_rest], groups[is_rest]
        second = largest_by_group(rest, rest_groups, size)
        width = second + largest_by_group(-rest, rest_groups, size)
        is_far = np.bincount(rest_groups, minlength=size) >= MIN_COUNT_FOR_SPREAD
        is_far &= (width > _ROUNDING * np.abs(second)) & (largest > second + 2 * width)
        found, counts = np.unique(values[is_far[groups] & ~is_rest], return_counts=True)
        if counts.max(initial=0) > 1:
            markers.append(found[counts.argmax()])
    return markers


def _wild(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the positions of the values far from all the rest, the farthest first.

    The gap that sets them apart must grow with the length of the bulk's own tail.
    """

    def medians(x: np.ndarray) -> np.ndarray:
        if not groups.any():
            return np.median(x)
        return pd.Series(x).groupby(groups).transform("median").to_numpy()

    centres, size = medians(values), groups.max() + 1
    unit = medians(distances := np.abs(values - centres))
    distances /= np.where(
        unit > 0, np.maximum(unit, _ROUNDING * np.abs(centres)), np.inf
    )
    far, is_bulk = np.flatnonzero(distances > _BULK), distances <= _BULK
    if not len(far):
        return far
    edge = largest_by_group(distances[is_bulk], groups[is_bulk], size).clip(1)
    nearest = -largest_by_group(-distances[far], groups[far], size)
    bulk, beyond = (np.bincount(groups[x], minlength=size) for x in (is_bulk, far))
    is_apart = nearest > edge * np.maximum(
        edge**1.5, _MIN_GAP * (1 + _SHORT / (bulk + 1))
    )
    is_apart &= (bulk >= _MIN_BULK_COUNT) & (beyond <= _MAX_WILD_SHARE * bulk)
    far = far[is_apart[groups[far]]]
    return far[np.argsort(-distances[far])]
