"""Entries as the solvers take them: in a precision, near size 1, and in a layout."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxmc._numerics.arrays import float64
from jaxmc._observations import DenseObservations, Observations, observe_entries
from jaxmc._tables.entries import Entries

# Float64 allows a smaller λ, and up to this many entries it costs little more.
_MAX_FLOAT64_ENTRIES = 50_000
# Beyond this many entries, compiled code saves more time than it takes to compile.
MAX_UNCOMPILED_ENTRIES = 300_000
# SciPy sums a line in sequence. In float32 a longer one can keep the gap above 1e-4.
_MAX_FLOAT32_LINE = 10_000
# The dense layout works on every cell, but without gathers. It is the faster with up to
# this many cells in all, or to an entry.
_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY = 50_000, 5


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """The solvers see the values of ``entries`` over ``unit``."""

    entries: Entries
    unit: float
    dtype: np.dtype
    is_dense: bool

    @functools.cached_property
    def obs(self) -> Observations:
        """For the core, with the entries in the same order."""
        rows, cols, values = self.entries[:3]
        values = (values / self.unit).astype(self.dtype)
        with _scope(self.dtype == np.float64):
            if not self.is_dense:
                return observe_entries(rows, cols, values, self.entries.shape)
            cells = self.as_cells(values), self.as_cells(np.ones(len(values), bool))
            return DenseObservations(*jax.device_put(cells))

    @property
    def cell_weights(self) -> np.ndarray | None:
        if self.entries.weights is None:
            return None
        return self.as_cells(self.entries.weights.astype(self.dtype))

    def as_cells(self, by_entry: np.ndarray) -> np.ndarray:
        """Arrange one value for each entry in the shape of ``obs.values``."""
        if not self.is_dense:
            return by_entry
        cells = np.zeros(self.entries.shape, by_entry.dtype)
        cells[self.entries.rows, self.entries.cols] = by_entry
        return cells

    def part(self, keep: np.ndarray, kept_values: np.ndarray) -> Observations:
        """Return ``obs`` with only some entries, and with these values for them.

        This is done in NumPy, since JAX would compile each step of `subset`.
        """
        values = np.zeros(len(keep), self.dtype)
        values[keep] = kept_values / self.unit
        values, observed = jax.device_put((self.as_cells(values), self.as_cells(keep)))
        return self.obs.replace(values=values, observed=observed)


def precision_for(entries: Entries) -> contextlib.AbstractContextManager[Any]:
    """Return a context with the precision in which to fit these entries."""
    count, longest = len(entries.values), max(map(np.max, entries.counts()))
    is_rounded = count <= MAX_UNCOMPILED_ENTRIES and longest > _MAX_FLOAT32_LINE
    return _scope(count <= _MAX_FLOAT64_ENTRIES or is_rounded)


def _scope(needs_float64: bool) -> contextlib.AbstractContextManager[Any]:
    return float64() if needs_float64 else contextlib.nullcontext()


def encode(entries: Entries, like: Entries, keeps_unit: bool) -> Encoded:
    """Encode entries in the unit and layout that suit the training ones, ``like``."""
    # A power of two loses no digits, and keeps the squares within float32's range.
    unit = 1.0 if keeps_unit else 2.0 ** math.frexp(np.abs(like.values).max())[1]
    max_cells = max(_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY * len(like.values))
    dtype = jax.dtypes.canonicalize_dtype(float)
    return Encoded(entries, unit, dtype, math.prod(like.shape) <= max_cells)
