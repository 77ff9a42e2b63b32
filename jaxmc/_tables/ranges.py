"""The domain that a column's observed values show, and the bounds that a user gives."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.domains import Domain, Grid
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import are_ratings

Range = tuple[float | None, float | None]
Bounds = Range | Mapping[object, Range] | Literal["auto"] | None

# Numbers with at most this many values, and this many cells to each, are a closed
# scale. Looser limits would close more counts, which can exceed those that were seen.
_MAX_LEVELS, _MIN_CELLS_PER_LEVEL = 11, 3
# Among ratings, a column has a scale of its own if it has this many cells, and this
# share of them at either end. With less, it could lack a value by chance.
_MIN_OWN_COUNT, _MIN_END_SHARE = 20, 0.05
# The top of a rating scale is the second share of the values; or the first, in columns
# that hold this share of them. The largest count is rarer. Lower limits would clip more
# counts, and higher ones leave more ratings open at the top.
_TOP_SHARES, _MIN_REACH = (0.01, 0.1), 0.5
# This many values of one sign show that the column has no other. With fewer, more
# columns would be so by chance.
_MIN_COUNT_FOR_SIGN = 12
# Values are shares or percentages if this many lie within this many standard deviations
# of 1 or 100, and none beyond. Looser limits would cap more measurements.
_MIN_CROWD, _CROWD_WIDTH = 3, 0.75
# Unless they pile up there, they must also reach below this share of it.
_LOW = 0.3


class _Found(NamedTuple):
    """What one set of values shows of its domain."""

    low: float = -np.inf
    high: float = np.inf
    step: float = 0.0
    is_scale: bool = False


def find_domain(
    entries: Entries, is_pooled: bool, is_share: np.ndarray, bounds: Bounds
) -> Domain:
    """Return the domain of each column, with its grid, within the given bounds.

    Args:
        entries: The values that are trusted.
        is_pooled: Whether all the columns have one domain, as ratings do.
        is_share: Which columns are named as percentages or shares.
        bounds: Those of `fit`.
    """
    values, width = entries.values, len(entries.col_ids)
    is_rated = len(values) > 0 and are_ratings(values)
    pooled = _of_ratings(entries) if is_rated else _of_values(values, False)
    found, columns = [pooled] * (width + 1), [values] * (width + 1)
    if not is_pooled:
        order = np.argsort(entries.cols, kind="stable")
        columns[:-1] = np.split(values[order], entries.counts()[1].cumsum()[:-1])
        found[:-1] = (
            _own(x, share, pooled, is_rated)
            for x, share in zip(columns, is_share, strict=False)
        )
    shown = np.array([x[:3] for x in found])
    low, high = _limits(bounds, entries.col_ids, shown[:, :2]).T
    is_soft = np.empty((width + 1, 2), bool)
    shares: dict[tuple, list[bool]] = {}
    for k, (x, column) in enumerate(zip(found, columns, strict=True)):
        if (key := (id(column), low[k], high[k])) not in shares:
            shares[key] = [_is_seldom(column, end) for end in key[1:]]
        # A scale ends where it does, but one from 0 with a rare top may be a count.
        may_be_count = x.low == 0 and x.high > 2 * x.step > 0
        is_soft[k] = np.logical_or(not x.is_scale, [False, may_be_count]) & shares[key]
    return Domain(low, high, is_soft, _grid(shown, low, high))


def as_bounds(domain: Domain, ids: pd.Index) -> tuple | dict | None:
    """Return a domain's limits in the form of the option ``bounds``."""

    def pair(k: int) -> tuple:
        ends = domain.low[k], domain.high[k]
        return tuple(float(x) if np.isfinite(x) else None for x in ends)

    is_bounded = np.isfinite(domain.low) | np.isfinite(domain.high)
    if is_bounded[-1] and all((x == x[-1]).all() for x in domain[:2]):
        return pair(-1)
    labels = enumerate(ids.tolist())
    return {label: pair(k) for k, label in labels if is_bounded[k]} or None


def is_auto(option: object) -> bool:
    return isinstance(option, str) and option == "auto"


def _own(values: np.ndarray, is_share: bool, pooled: _Found, is_rated: bool) -> _Found:
    """Return a column's domain, or the table's where its own values say too little."""
    own = _of_values(values, is_share)
    if is_rated:
        is_count = not pooled.is_scale and own.low == 0 and own.high > 1
        shows_ends = own.is_scale and len(values) >= _MIN_OWN_COUNT and not is_count
        if shows_ends and not any(_is_seldom(values, end) for end in own[:2]):
            return own
        return pooled
    if own.is_scale or len(values) >= _MIN_COUNT_FOR_SIGN:
        return own
    return own._replace(
        low=max(own.low, 0.0 if pooled.low >= 0 else -np.inf),
        high=min(own.high, 0.0 if pooled.high <= 0 else np.inf),
    )


def _of_values(values: np.ndarray, is_share: bool) -> _Found:
    if not len(values):
        return _Found()
    least, most, step = values.min(), values.max(), _step(values)
    # Most columns show in their first rows that they have many values.
    if len(pd.unique(values[:100])) <= _MAX_LEVELS:
        levels = np.sort(pd.unique(values))
        is_few = 1 < len(levels) <= min(_MAX_LEVELS, len(values) / _MIN_CELLS_PER_LEVEL)
        is_count = least == 0 and step and most > 10 and _is_seldom(values, most)
        if (is_few and not is_count) or levels.tolist() == [0, 1]:
            return _Found(least, most, _scale_step(levels), True)
    if least >= 0 and (is_share or len(values) >= _MIN_COUNT_FOR_SIGN):
        return _Found(0.0, _ceiling(values, is_share), step)
    is_negative = most <= 0 and len(values) >= _MIN_COUNT_FOR_SIGN
    return _Found(-np.inf, 0.0 if is_negative else np.inf, step)


def _of_ratings(entries: Entries) -> _Found:
    """Ratings stay within their scale. Counts take few values too, but have no top."""
    values = entries.values
    levels = np.sort(pd.unique(values))
    low, high, is_top = levels[0], levels[-1], values == levels[-1]
    reach = entries.counts()[1][np.unique(entries.cols[is_top])].sum() / len(values)
    share = is_top.mean()
    is_open = share < _TOP_SHARES[0] or (share < _TOP_SHARES[1] and reach < _MIN_REACH)
    if is_open and low >= 0 and high > 1 and _step(levels):
        return _Found(0.0, np.inf, 1.0)
    return _Found(low, high, _scale_step(levels), True)


def _ceiling(values: np.ndarray, is_share: bool) -> float:
    """Return 1 for shares, 100 for percentages, and otherwise infinity."""
    if (most := values.max()) > 100:
        return np.inf
    top = 1.0 if most <= 1 else 100.0
    bands = (top - values) // max(_CROWD_WIDTH * values.std(), 1e-9)
    crowd = np.sum(bands == 0)
    # A measurement whose tail happens to end there thins out, and starts far from 0.
    is_cut = crowd >= np.sum(bands == 1) or most == top or values.min() < _LOW * top
    is_capped = crowd >= _MIN_CROWD and is_cut
    return top if is_capped or (is_share and most > top / 2) else np.inf


def _step(values: np.ndarray) -> float:
    return float(not ((values[:100] % 1).any() or (values % 1).any()))


def _scale_step(levels: np.ndarray) -> float:
    """Return the step of a scale of two values, or of whole or half numbers."""
    if len(levels) == 2:
        return float(levels[1] - levels[0])
    if (levels % 0.5).any() or np.abs(levels).max() > 2**50:
        return 0.0
    return float(np.gcd.reduce(np.diff(2 * levels).astype(np.int64)) / 2)


def _is_seldom(values: np.ndarray, bound: float) -> bool:
    """Return whether the bound is finite, and few of the values lie on it."""
    on_it = np.isfinite(bound) and np.count_nonzero(values == bound)
    return bool(np.isfinite(bound) and on_it < _MIN_END_SHARE * len(values))


def _grid(shown: np.ndarray, low: np.ndarray, high: np.ndarray) -> Grid:
    """Return the steps that the values show, within their own and the given bounds."""
    floor, ceiling, step = shown.T
    origin, unit = np.where(np.isfinite(floor), floor, 0), np.where(step > 0, step, 1)
    first = origin + unit * np.ceil((low - origin) / unit)
    last = origin + unit * np.floor((high - origin) / unit)
    return Grid(
        origin,
        step,
        np.where(low > floor, first, floor),
        np.where(high < ceiling, last, ceiling),
    )


def _limits(bounds: Bounds, ids: pd.Index, shown: np.ndarray) -> np.ndarray:
    limits = shown.copy()
    if isinstance(bounds, Mapping):
        for label, pair in bounds.items():
            if label not in ids:
                raise ValueError(f"bounds names {label!r}, which is no numeric column.")
            limits[:-1][ids.get_loc(label)] = checked_range(pair)
    elif not is_auto(bounds):
        limits[:] = checked_range((None, None) if bounds is None else bounds)
    return limits


def checked_range(pair: object) -> tuple[float, float]:
    """Return ``(low, high)`` as floats, with infinities for open ends."""
    ends = np.asarray(pair, object)
    if ends.shape == (2,) and not any(map(np.iscomplexobj, ends)):
        low = -np.inf if ends[0] is None else float(ends[0])
        high = np.inf if ends[1] is None else float(ends[1])
        if low <= high:
            return low, high
    raise ValueError(
        f'bounds must be (low, high), a dict of them, "auto" or None, not {pair!r}.'
    )
