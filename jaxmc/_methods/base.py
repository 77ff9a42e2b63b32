"""What every method gives back from a fit, and so all that the rooms above it know.

Cells are given by position. ``i`` and ``j`` are vectors of one length or, for a whole
table, a column and a row. The position −1 stands for an unknown id.
"""

import abc
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from jaxmc._methods.axes import NO_BLOCK, FittedAxis
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.losses import Loss
from jaxmc._methods.scoring import HeldOutErrors
from jaxmc._numerics.checks import static_count
from jaxmc._tables.categories import Categories
from jaxmc._tables.domains import Domain
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling
from jaxmc._tables.table import Table

# Pairs whose factors are gathered at once: memory, for fewer Python calls.
_CHUNK = 2**15
NO_ROW_FEATURES = "This model was fitted without row_features. Leave them out."


class NewRows(NamedTuple):
    """Rows for a fitted method to solve."""

    table: Table
    entries: Entries  # the table's, in the columns of the fit, and ordered by row
    features: Any = None  # the option row_features


class Rows(NamedTuple):
    """What a method makes of some rows."""

    axis: FittedAxis
    # Each cell's standard deviation, if the method has one. It ends with an unknown row
    # and column.
    spreads: np.ndarray | None = None
    digest: bytes = b""  # of the rows' cells, so that the same ones are solved once
    places: np.ndarray | None = None  # of an ordered side, if its ids do not give them


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(abc.ABC):
    """A method's model of the columns, which fills any rows."""

    cols: FittedAxis  # their offsets include the mean
    scaling: ColumnScaling
    domain: Domain
    calibration: Calibration
    loss: Loss = Loss()
    categories: Categories = Categories()

    @abc.abstractmethod
    def solve(self, new: NewRows, known: Rows) -> Rows:
        """Return the factors of new rows. ``known`` are the rows that a model has."""

    @abc.abstractmethod
    def estimate(self, rows: Rows, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Return the cells' estimates within their bounds, but not yet on a grid."""

    @abc.abstractmethod
    def interval(
        self,
        rows: Rows,
        i: np.ndarray,
        j: np.ndarray,
        middle: np.ndarray,
        level: float,
        observed: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of an interval around each estimate, whatever its domain.

        ``observed`` holds the rows' seen cells, as row · columns + column.
        """

    def with_times(
        self, rows: Rows, row_ids: pd.Index, col_ids: pd.Index
    ) -> tuple[Self, Rows]:
        """Add, after the others, the lines of an ordered side at any new times."""
        return self, rows

    def levels(self, new: NewRows) -> np.ndarray:
        """Return the code of each row's likeliest level of each of the categories."""
        return self.categories.codes(new.table)

    @property
    def orders_rows(self) -> bool:
        """Whether neighbouring rows are alike, so that new ones must be in order."""
        return False

    def without_rows(self) -> Self:
        """Return the model without anything that it holds of the rows of the fit."""
        return self

    def with_ids(self, respelled: Callable[[Any], Any]) -> Self:
        """Return the same model, with each id that it holds respelled."""
        cols = self.cols._replace(ids=self.cols.ids.map(respelled))
        return dataclasses.replace(self, cols=cols)

    def standardised(self, rows: Rows, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Return the low-rank part plus the offsets."""
        left, right = rows.axis.factors, self.cols.factors
        if i.ndim == 2:
            product = left[i[:, 0]] @ right[j].T
        else:
            parts = np.array_split(np.stack([i, j]), len(i) // _CHUNK + 1, axis=1)
            product = np.concatenate([np.vecdot(left[a], right[b]) for a, b in parts])
        return product + (rows.axis.offsets[i] + self.cols.offsets[j])

    def on_data_scale(self, standardised: np.ndarray, j: np.ndarray) -> np.ndarray:
        centre, scale = self.scaling
        return centre[j] + scale[j] * self.loss.mean(standardised)

    def is_determined(
        self, rows: Rows, i: np.ndarray, j: np.ndarray, min_count: int = 0
    ) -> np.ndarray:
        """Return whether enough observations link each cell's row to its column."""
        least, own = static_count("min_count", min_count, least=0), rows.axis
        block = np.where(own.counts[i] >= least, own.blocks[i], NO_BLOCK)
        is_linked = (block != NO_BLOCK) & (block == self.cols.blocks[j])
        return is_linked & (self.cols.counts[j] >= least)

    def half_width(
        self, rows: Rows, i: np.ndarray, j: np.ndarray, level: float, spread: np.ndarray
    ) -> np.ndarray:
        """Return the calibrated half-width of an interval, in standardised units."""
        counts = rows.axis.counts[i], self.cols.counts[j]
        is_undetermined = ~self.is_determined(rows, i, j)
        return self.calibration.half_width(level, counts, is_undetermined, spread)

    def placed(self, entries: Entries) -> tuple[Entries, np.ndarray, np.ndarray]:
        """Return the entries in fitted columns, and each row's count and block."""
        entries = entries.subset(self.cols.blocks[entries.cols] != NO_BLOCK)
        # A row that spans several blocks counts as part of the largest.
        blocks = np.full(len(entries.row_ids), len(self.cols.blocks))
        np.minimum.at(blocks, entries.rows, self.cols.blocks[entries.cols])
        counts = entries.counts()[0]
        return entries, counts, np.where(counts > 0, blocks, NO_BLOCK)

    def with_held_out_errors(
        self,
        rows: Rows,
        i: np.ndarray,
        j: np.ndarray,
        means: np.ndarray,
        noise: np.ndarray,
        widening: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """Return draws around these means, from the held-out errors, in the domain.

        ``noise`` is standard normal, and picks each cell's error.
        """
        counts = rows.axis.counts[i], self.cols.counts[j]
        is_undetermined = ~self.is_determined(rows, i, j)
        errors, spreads = (
            self.scaling.scale[j] * x
            for x in self.calibration.draw(counts, is_undetermined, noise, widening)
        )
        return self.domain.for_drawing().drawn(means, spreads, means + errors, j)


def digest(*arrays: np.ndarray) -> bytes:
    """Return what `Rows.digest` holds for these arrays of the rows."""
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest()


class Replicate(Protocol):
    """A model whose parameters were drawn from their uncertainty."""

    def draw(
        self, new: NewRows, rows: Rows, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw each row's cells in all columns and an unknown one, and its levels.

        ``rows`` is what the fitted model itself makes of ``new``.
        """


class Fit(NamedTuple):
    """The result of a method's ``fit(table, options)``."""

    fitted: Fitted
    rows: Rows
    is_scaled: bool
    held_out: HeldOutErrors
    figures: dict[str, Any]  # the fields of the report that apply to this method
    replicate: Callable[[np.random.Generator], Replicate]
    cell_weights: np.ndarray | None = None  # of the entries, as the fit counted them
