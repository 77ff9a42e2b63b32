"""Valid values for columns that are binary or whole numbers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling, are_on_one_scale

# Whole numbers with at most this many values are a scale, and fills keep to its range.
# A higher limit would also cut off counts, which can exceed those that were seen.
_MAX_LEVELS = 11
# With fewer cells to each value, a column may have few values by chance. A higher count
# would miss the binary columns and scales of small tables.
_MIN_CELLS_PER_LEVEL = 3
# Among ratings, a column with this many shows its own scale. With fewer, it could lack
# a value by chance; with more, a binary column among them could get other values.
_MIN_OWN_COUNT = 20


class Grid(NamedTuple):
    """Each column's values lie whole steps apart. The last column is unknown."""

    origin: np.ndarray
    step: np.ndarray  # zero for a continuous column
    low: np.ndarray
    high: np.ndarray

    @property
    def is_binary(self) -> np.ndarray:
        return (self.step > 0) & (self.high - self.low == self.step)

    def nearest(self, values: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return self._snapped(values, cols, np.round)

    def interval(
        self, low: np.ndarray, middle: np.ndarray, high: np.ndarray, cols: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The valid values that it holds, and the one nearest to its middle."""
        fill = self.nearest(middle, cols)
        low, high = (
            self._snapped(low, cols, np.ceil),
            self._snapped(high, cols, np.floor),
        )
        return np.minimum(low, fill), np.maximum(high, fill)

    def _snapped(
        self, values: np.ndarray, cols: np.ndarray, rounding: Callable
    ) -> np.ndarray:
        origin, step, low, high = (x[cols] for x in self)
        snapped = origin + step * rounding(
            (values - origin) / np.where(step > 0, step, 1)
        )
        # The ends come back as they were typed, whatever the step's rounding.
        snapped = np.where(snapped > high - step / 2, high, np.maximum(snapped, low))
        return np.where(step > 0, snapped + 0.0, values)


def find_grid(entries: Entries, is_table: bool, scaling: ColumnScaling) -> Grid:
    """Within the bounds. Entries, and the thin columns of ratings, have one for all."""
    own, pooled = (_grid(entries, x, scaling.low, scaling.high) for x in (False, True))
    is_thin = np.append(entries.counts()[1], 0) < _MIN_OWN_COUNT
    is_pooled = (is_thin & are_on_one_scale(entries)) if is_table else True
    return Grid(*np.where(is_pooled, pooled, own))


def _grid(
    entries: Entries, are_pooled: bool, low: np.ndarray, high: np.ndarray
) -> Grid:
    values, size = entries.values, len(entries.col_ids) + 1
    groups = entries.cols * (not are_pooled)
    halves = pd.DataFrame({"value": values, "part": values % 1, "half": values % 0.5})
    found = halves.groupby(groups).agg(
        {"value": ["min", "max", "nunique", "size"], "part": "max", "half": "max"}
    )
    at = np.arange(size) * (not are_pooled)
    least, most, levels, count, part, half = found.reindex(at).to_numpy(float).T
    is_repeated = count >= _MIN_CELLS_PER_LEVEL * levels
    is_binary = (levels == 2) & is_repeated
    is_scale = (levels <= _MAX_LEVELS) & is_repeated & (half == 0)
    step = np.select([is_binary, part == 0, is_scale], [most - least, 1, 0.5], 0)
    is_closed, unit = is_binary | is_scale, np.where(step > 0, step, 1)
    origin = np.where(is_binary, least, 0)
    floor = np.where(is_closed, least, np.where(least >= 0, 0, -np.inf))
    ceiling = np.where(is_closed, most, np.inf)
    first = origin + unit * np.ceil((low - origin) / unit)
    last = origin + unit * np.floor((high - origin) / unit)
    return Grid(
        origin,
        step,
        np.where(low > floor, first, floor),
        np.where(high < ceiling, last, ceiling),
    )
