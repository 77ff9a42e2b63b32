"""Entries as the solvers take them: in a precision, near size 1, and in a layout."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxmc._host import memory
from jaxmc._numerics import xla
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.backend import in_numpy, is_numpy
from jaxmc._observations import DenseObservations, Observations, observe_entries
from jaxmc._observations.compressed import compressed
from jaxmc._solvers import uncompiled
from jaxmc._tables.entries import Entries

T = TypeVar("T")

# Float64 allows a smaller λ, and up to this many entries it costs little more.
_MAX_FLOAT64_ENTRIES = 50_000
# Up to this many entries NumPy is done before an accelerator has compiled the search.
# On a CPU it stays ahead, since its factors are no wider than the rank needs. There the
# limit is on its memory, which is the larger.
_MAX_NUMPY_BESIDE_ACCELERATOR, MAX_NUMPY_ENTRIES = 300_000, 2**24
# NumPy's peak memory at a high rank. A fit that lacks so much is compiled instead.
_NUMPY_BYTES_PER_ENTRY = 500
# The dense layout works on every cell, but without gathers. It is the faster with up to
# this many cells in all, or to an entry.
_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY = 50_000, 5


class Part(NamedTuple):
    """Entries in a layout, with their weights."""

    obs: Observations
    weights: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """The solvers see the values of ``entries`` over ``unit``."""

    entries: Entries
    unit: float
    dtype: np.dtype
    is_dense: bool

    def part(self, entries: Entries, keep: np.ndarray | None = None) -> Part:
        """Encode the entries that a mask keeps, or all, with the values given here.

        Compiled parts differ only in their masks, so that they share their programs.
        """
        values = (entries.values / self.unit).astype(self.dtype)
        weights = (
            None if entries.weights is None else entries.weights.astype(self.dtype)
        )
        if is_numpy():
            obs, order = compressed(entries.rows, entries.cols, values, entries.shape)
            return Part(obs, None if weights is None else weights[order])
        keep = np.ones(len(values), bool) if keep is None else keep

        def as_cells(kept: np.ndarray) -> np.ndarray:
            cells = np.zeros(self._layout.values.shape, kept.dtype)
            cells[(entries.rows, entries.cols) if self.is_dense else keep] = kept
            return cells

        cells, observed = jax.device_put((as_cells(values), as_cells(keep[keep])))
        layout = self._layout.replace(values=cells, observed=observed)
        return Part(layout, jax.tree.map(as_cells, weights))

    @functools.cached_property
    def _layout(self) -> Observations:
        rows, cols, shape = *self.entries[:2], self.entries.shape
        if self.is_dense:
            return DenseObservations(*jax.device_put([np.zeros(shape, bool)] * 2))
        return observe_entries(rows, cols, np.zeros(len(rows), self.dtype), shape)


def precision_for(entries: Entries) -> contextlib.AbstractContextManager[object]:
    """Return a context with the precision in which to fit these entries."""
    is_few = len(entries.values) <= _MAX_FLOAT64_ENTRIES
    return float64() if is_few else contextlib.nullcontext()


def fit_in_quicker_library(
    entries: Entries, fit: Callable[[], T], suits_numpy: bool
) -> T:
    """Return ``fit()``, from NumPy unless its entries or its steps are too many."""
    most = MAX_NUMPY_ENTRIES if xla.is_cpu() else _MAX_NUMPY_BESIDE_ACCELERATOR
    most = min(most, memory.capacity() // _NUMPY_BYTES_PER_ENTRY)
    if suits_numpy and len(entries.values) <= most:
        with contextlib.suppress(uncompiled.Outgrown), in_numpy():
            return fit()
    return fit()


def encode(entries: Entries, like: Entries, keeps_unit: bool) -> Encoded:
    """Encode entries in the unit and layout that suit the training ones, ``like``."""
    # A power of two loses no digits, and keeps the squares within float32's range.
    unit = 1.0 if keeps_unit else 2.0 ** math.frexp(np.abs(like.values).max())[1]
    max_cells = max(_MAX_DENSE_CELLS, _MAX_DENSE_CELLS_PER_ENTRY * len(like.values))
    dtype = jax.dtypes.canonicalize_dtype(float)
    return Encoded(entries, unit, dtype, math.prod(like.shape) <= max_cells)
