"""The lengths after which a series repeats itself, from its dates or from its values.

The *variogram* is the mean squared difference of values at each lag. It grows with the
lag under a trend or a drift, and dips at a season.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxmc._tables.entries import Entries
from jaxmc._tables.timelines import Timeline

# A season is found if the variogram there is below this share of its level around. A
# day, a week or a year needs only the second. Higher ones take more drifts for seasons.
_DIP, _DIP_IN_CALENDAR = 0.7, 0.97
# A season must fit so often into the series.
_MIN_CYCLES = 3
# A second season is at most this many of the first. Each is two more hyperparameters.
_MAX_MULTIPLE, MAX_SEASONS = 12, 3
# Multiples of a season dip too. The shortest one with this share of the best dip wins.
_NEARLY = 0.7
# The best observed series that are read. More would steady the variogram, in more time.
_MAX_SERIES = 64
# Fewer pairs at a lag show nothing.
_MIN_PAIRS = 20
# A smaller variogram is the rounding of the transforms.
_ROUNDING = 1e-9
# A wider margin would tie the end of a series less to its start, in more time.
_WITH_MARGIN = 1.3


def find_seasons(
    entries: Entries, axis: int, places: np.ndarray, timeline: Timeline
) -> tuple[float, ...]:
    """Return the seasons in places of the grid, from the shortest."""
    variogram, longest = _variogram(entries, axis, places), places.max() // _MIN_CYCLES
    found: list[float] = []
    for season in (x for x in timeline.cycles if 2 <= x <= longest):
        if _dip(variogram, season, found[-1] if found else 1) < _DIP_IN_CALENDAR:
            found.append(season)
    if found or longest < 2:
        return tuple(found)
    lags = np.arange(2, longest + 1)
    depths = 1 - np.maximum(_dip(variogram, lags, 1), _dip(variogram, lags, 1, 2))
    if depths.max() < 1 - _DIP:
        return ()
    # The first dip that is deep enough has its bottom less than half a season on.
    begin = int(np.argmax(depths >= _NEARLY * depths.max()))
    near = lags[begin : begin + lags[begin] // 2 + 1]
    first = _sharpened(variogram, int(near[np.nanargmin(variogram[near])]))
    multiples = first * np.arange(2, min(_MAX_MULTIPLE, longest // first) + 1)
    dips = _dip(variogram, multiples, first)
    has_second = dips.min(initial=1) < _DIP
    return (first, float(multiples[dips.argmin()])) if has_second else (first,)


def _sharpened(variogram: np.ndarray, season: int) -> float:
    """Return the best length near it by their multiples, where an error adds up."""
    reach = season // 20 + 1
    near = np.arange(max(season - reach, 2), season + reach + 1)
    turns = np.arange(1, min(_MAX_MULTIPLE, len(variogram) // 2 // near[-1]) + 1)
    sums = np.nan_to_num(variogram[near[:, None] * turns], nan=2).sum(axis=1)
    return float(near[sums.argmin()] if len(turns) > 1 else season)


def _dip(
    variogram: np.ndarray, season: np.ndarray | float, unit: float, turn: int = 1
) -> np.ndarray:
    """Return the variogram after some turns, over that half a season to either side.

    Those sides are whole multiples of a shorter season's length, ``unit``.
    """
    half = np.maximum(season / unit // 2, 1) * unit
    lags = np.round([turn * season + x * half for x in (-1, 0, 1)]).astype(int)
    before, at, after = variogram[lags]
    level = (before + after) / 2
    return np.nan_to_num(at / np.where(level > _ROUNDING, level, np.nan), nan=1)


def grid_size(places: np.ndarray, seasons: Sequence[float]) -> int:
    """Return the places of the grid. With seasons it wraps, and so needs a margin."""
    size = int(places.max()) + 1
    if not len(seasons):
        return size
    return round(max(seasons) * math.ceil(_WITH_MARGIN * size / max(seasons)))


def _variogram(entries: Entries, axis: int, places: np.ndarray) -> np.ndarray:
    """Return it for the standardised series together; NaN where pairs are too few."""
    kept = np.argsort(-entries.counts()[1 - axis], kind="stable")[:_MAX_SERIES]
    entries, size = (
        entries.subset(np.isin(entries[:2][1 - axis], kept)),
        places.max() + 1,
    )
    at = np.unique(entries[:2][1 - axis], return_inverse=True)[1], places[entries[axis]]
    seen, x = np.zeros((2, at[0].max() + 1, size))
    seen[at], x[at] = 1, entries.values / (np.abs(entries.values).max() or 1)
    x -= seen * (x.sum(1) / seen.sum(1))[:, None]
    x /= np.maximum(np.sqrt(np.sum(x**2, 1) / seen.sum(1)), 1e-12)[:, None]
    ones, values, squares = np.fft.rfft([seen, x, x**2], 2 * size)
    products = abs(ones) ** 2, 2 * (ones.conj() * squares).real - 2 * abs(values) ** 2
    pairs, sums = np.fft.irfft(np.sum(products, 1), 2 * size)[:, :size]
    return np.maximum(sums, 0) / np.where(pairs.round() >= _MIN_PAIRS, pairs, np.nan)
