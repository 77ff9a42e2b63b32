"""Entries as the core takes them: in a layout, in a precision, and near size 1."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from jaxmc._model.entries import Entries
from jaxmc._numerics.arrays import float64
from jaxmc._observations import Observations, observe, observe_entries

# Float64 allows a smaller λ, and up to this many entries it costs little more.
_MAX_FLOAT64_ENTRIES = 50_000
# The dense layout works on every cell, but without gathers. It is the faster with up to
# this many cells in all, or to an entry.
_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY = 50_000, 5


class Encoded(NamedTuple):
    """``obs`` holds the values of ``entries`` over ``unit``, in the same order."""

    entries: Entries
    obs: Observations
    unit: float

    @property
    def cell_weights(self) -> np.ndarray | None:
        if self.entries.weights is None:
            return None
        return self.as_cells(self.entries.weights).astype(self.obs.values.dtype)

    def as_cells(self, by_entry: np.ndarray) -> np.ndarray:
        """In the shape of ``obs.values``."""
        cells = np.zeros(self.obs.values.shape, by_entry.dtype)
        cells[np.asarray(self.obs.observed)] = by_entry
        return cells

    def entries_in(self, part: Observations) -> Entries:
        """Those that a part of ``obs`` holds."""
        is_entry = np.asarray(self.obs.observed)
        return self.entries.subset(np.asarray(part.observed)[is_entry])


def precision_for(entries: Entries) -> contextlib.AbstractContextManager[Any]:
    """The scope in which to encode and fit them."""
    is_small = len(entries.values) <= _MAX_FLOAT64_ENTRIES
    return float64() if is_small else contextlib.nullcontext()


def encode(entries: Entries, like: Entries, keeps_unit: bool) -> Encoded:
    """In the unit and the layout that suit the training entries, ``like``."""
    # A power of two loses no digits, and keeps the squares within float32's range.
    unit = 1.0 if keeps_unit else 2.0 ** math.frexp(np.abs(like.values).max())[1]
    rows, cols, values = entries.rows, entries.cols, entries.values / unit
    max_cells = max(_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY * len(like.values))
    if math.prod(like.shape) > max_cells:
        return Encoded(
            entries, observe_entries(rows, cols, values, entries.shape), unit
        )
    matrix = np.full(entries.shape, np.nan)
    matrix[rows, cols] = values
    return Encoded(entries, observe(matrix), unit)
