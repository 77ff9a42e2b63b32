"""All that a model holds, and what follows from it for cells and for whole tables.

Cells are given by position, as in `_methods.base`.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.special

from jaxmc._components.principal import Signal
from jaxmc._host.warnings import warn
from jaxmc._methods.axes import FittedAxis, joined
from jaxmc._methods.base import Fitted, NewRows, Replicate, Rows
from jaxmc._ranking.liking import Liking
from jaxmc._ranking.top import LazyChoice
from jaxmc._tables.codes import Codes, refuse_new_codes
from jaxmc._tables.table import (
    STATUSES,
    Table,
    emptied,
    filled_like,
    statuses_like,
    warn_of_holes,
)


class State(NamedTuple):
    """A fitted method, the rows that it knows, and which of their cells it has seen."""

    fitted: Fitted
    rows: Rows
    observed: np.ndarray  # the observed cells, as ascending `keys`
    liking: Liking
    choice: LazyChoice
    default_order: str  # of top_k
    cell_weights: np.ndarray | None = None  # of the observed cells
    missing_values: Codes = {}
    is_table: bool = False  # whether the rows are those of a dense table
    code_limits: np.ndarray | None = None

    def keys(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return i.astype(np.int64) * len(self.fitted.cols.ids) + j

    def is_observed(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        keys = np.where((i >= 0) & (j >= 0), self.keys(i, j), -1)
        first = np.searchsorted(self.observed, keys)
        return np.searchsorted(self.observed, keys, "right") > first

    def status(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        is_filled = self.fitted.is_determined(self.rows, i, j, min_count)
        return STATUSES[np.where(self.is_observed(i, j), 2, is_filled)]

    def estimate(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        """Return the cells' estimates, each a valid value of its column."""
        return self.fitted.domain.valid(self.continuous(i, j, min_count), j)

    def continuous(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        """Return the estimates before any rounding.

        Undetermined cells are NaN or, if ``min_count`` is 0, bring a warning.
        """
        estimates = self.fitted.estimate(self.rows, i, j)
        undetermined = ~self.fitted.is_determined(self.rows, i, j, min_count)
        if min_count > 0:
            estimates[undetermined] = np.nan
            return estimates
        # Unknown ids have had a warning of their own.
        cells, is_empty = undetermined & (i >= 0) & (j >= 0), np.isnan(estimates)
        if (cells & is_empty).any():
            column = _first_id(self.fitted.cols, j, cells & is_empty)
            more = len(np.unique(np.broadcast_to(j, cells.shape)[cells & is_empty])) - 1
            warn(
                f"Column {column!r}{f' and {more:,} more' * (more > 0)}: there is no "
                "value, and nothing shows its unit, so it stays empty. If all "
                "columns share a unit, pass scale=False (--no-scale)."
            )
        if (cells := cells & ~is_empty).any():
            row = _first_id(self.rows.axis, i, cells)
            col = _first_id(self.fitted.cols, j, cells)
            warn(
                f"{cells.sum():,} cells, such as ({row}, {col}), are undetermined: "
                "their row or column is empty, or the two lie in disconnected blocks. "
                "They were filled from means and offsets; min_count=1 (--min-count 1) "
                "leaves them empty."
            )
        return estimates

    def interval(
        self,
        i: np.ndarray,
        j: np.ndarray,
        level: float,
        min_count: int,
        signal: Signal | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return intervals for new values or, given a ``signal``, noiseless ones."""
        fitted, middle = self.fitted, self.continuous(i, j, min_count)
        low, high = fitted.interval(self.rows, i, j, middle, level, self.observed)
        domain = fitted.domain
        if signal is not None:
            counts = self.rows.axis.counts[i], fitted.cols.counts[j]
            deviations = (high - low) / (2 * scipy.special.ndtri((1 + level) / 2))
            with np.errstate(invalid="ignore"):
                share = signal.noiseless_share(deviations, j, counts)
            low, high = (middle + share * (x - middle) for x in (low, high))
            domain = domain._replace(grid=None)
        # A column without spread is its own calibration set, if it is long enough.
        count, is_constant = fitted.cols.counts[j], fitted.scaling.scale[j] == 0
        width = np.where(count >= level * (count + 1), 0, np.inf)
        low = np.where(is_constant, middle - width, low)
        high = np.where(is_constant, middle + width, high)
        return domain.valid_interval(low, middle, high, j)

    def at_pairs(
        self, row_ids: pd.Index, col_ids: pd.Index
    ) -> tuple["State", np.ndarray, np.ndarray]:
        """Return a state that knows any new times among the ids, and the positions."""
        fitted, rows = self.fitted.with_times(self.rows, row_ids, col_ids)
        state = self._replace(fitted=fitted, rows=rows)
        if (width := len(self.fitted.cols.ids)) != len(fitted.cols.ids):
            state = state._replace(
                observed=state.keys(*np.divmod(self.observed, width))
            )
        i = rows.axis.positions("row", row_ids)
        j = fitted.cols.positions("column", col_ids)
        if len(i) != len(j) and 1 not in (len(i), len(j)):
            raise ValueError(f"There are {len(i)} row ids, but {len(j)} column ids.")
        i, j = np.broadcast_arrays(i, j)
        return state, i, j

    def solved(self, table: Table, row_features: Any = None) -> "Solved":
        """Return a table's rows as this model makes them out."""
        fitted, j = self.fitted, _column_positions(table, self.fitted)
        entries = table.entries._replace(cols=j[table.entries.cols], weights=None)
        entries = entries._replace(col_ids=fitted.cols.ids).subset(entries.cols >= 0)
        keys = self.keys(entries.rows, entries.cols)
        # The table of the fit keeps its cell weights. Other rows have weights of 1.
        is_own = entries.row_ids.equals(self.rows.axis.ids)
        if (
            self.cell_weights is not None
            and is_own
            and np.array_equal(keys, self.observed)
        ):
            entries = entries._replace(weights=self.cell_weights)
            entries = entries.subset(self.cell_weights > 0)
        if self.code_limits is not None:
            refuse_new_codes(entries, fitted.domain, self.code_limits)
        if (fitted.scaling.scale != 1).any():
            entries = fitted.scaling.in_reach(entries)
        new = NewRows(table, entries, row_features)
        rows = fitted.solve(new, self.rows)
        state = self._replace(rows=rows, observed=np.sort(keys), cell_weights=None)
        return Solved(state, new, j)

    def with_rows(self, new: "State", replace: bool) -> "State":
        """Return a state with the rows of ``new`` last, in place of any namesakes."""
        own, width = self.rows.axis, len(self.fitted.cols.ids)
        is_kept = ~own.ids.isin(new.rows.axis.ids)
        if not (replace or is_kept.all()):
            self._refuse_forgetting(new)
        i, j = np.divmod(self.observed, width)
        renumbered = self.keys(np.cumsum(is_kept)[i] - 1, j)[is_kept[i]]
        observed = np.concatenate([renumbered, new.observed + is_kept.sum() * width])
        if (weights := self.cell_weights) is not None:
            weights = np.concatenate([weights[is_kept[i]], np.ones(len(new.observed))])
        if (spreads := self.rows.spreads) is not None and new.rows.spreads is not None:
            spreads = np.vstack([spreads[:-1][is_kept], new.rows.spreads])
        rows = Rows(joined(own, np.flatnonzero(is_kept), new.rows.axis), spreads)
        return self._replace(rows=rows, observed=observed, cell_weights=weights)

    def without_rows(self) -> "State":
        """Return the state with nothing by row, except the line of an unknown one."""
        (ids, *arrays), spreads = self.rows[:2]
        axis = FittedAxis(ids[:0], *(x[-1:] for x in arrays))
        fitted, observed = self.fitted, self.observed[:0]
        return self._replace(
            fitted=fitted.without_rows(),
            rows=Rows(axis, None if spreads is None else spreads[-1:]),
            observed=observed,
            choice=LazyChoice(observed, (0, len(fitted.cols.ids)), self.choice.model),
            cell_weights=None,
        )

    def _refuse_forgetting(self, new: "State") -> None:
        """Raise if a row of ``new`` lacks a cell that its namesake has here."""
        own, width = self.rows.axis, len(self.fitted.cols.ids)
        # Ids may be repeated, so number them by their distinct values.
        numbers = own.ids.append(new.rows.axis.ids).factorize()[0]
        had, given = np.split(numbers, [len(own.ids)])
        i, j = np.divmod(self.observed, width)
        is_replaced = np.isin(had, given)[i]
        i, j = i[is_replaced], j[is_replaced]
        new_i, new_j = np.divmod(new.observed, width)
        is_lost = ~np.isin(self.keys(had[i], j), self.keys(given[new_i], new_j))
        if is_lost.any():
            is_first, others = i == i[is_lost][0], len(np.unique(i[is_lost])) - 1
            raise ValueError(
                f"The row {_first_id(own, i, is_lost)!r} is known, and the new data "
                f"lack {np.sum(is_lost & is_first):,} of its {is_first.sum():,} cells"
                + f" (likewise {others:,} more)"
                * (others > 0)
                + ". The model holds no values, so give all of a known row's. To "
                "forget the others, pass replace=True (--replace-rows); to add a row, "
                "give it a new id."
            )


class Solved(NamedTuple):
    """A table against a model. Its results come in the container that came in."""

    state: State  # with the table's rows for its own
    new: NewRows
    columns: np.ndarray  # the position in the model of each of the table's numbers

    @property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(self.state.rows.axis.ids))[:, None], self.columns

    def filled(self, min_count: int) -> Any:
        estimates = self.state.estimate(*self.cells, min_count)
        return self._with_all(estimates, self._levels(min_count))

    def intervals(
        self, level: float, min_count: int, signal: Signal | None
    ) -> tuple[Any, Any]:
        low, high = self.state.interval(*self.cells, level, min_count, signal)
        # An observed value has noise too.
        table = self.new.table if signal is None else emptied(self.new.table)
        return filled_like(table, low, {}), filled_like(table, high, {})

    def statuses(self, min_count: int) -> Any:
        statuses = self.state.status(*self.cells, min_count)
        return statuses_like(self.new.table, statuses, self._levels(min_count))

    def drawn(
        self, replicate: Replicate, rng: np.random.Generator, min_count: int = 0
    ) -> Any:
        """Return the table with a random draw in each hole, its categories' too."""
        is_empty = np.isnan(self.state.continuous(*self.cells, min_count))
        values, codes = replicate.draw(self.new, self.state.rows, rng)
        values = np.where(is_empty, np.nan, values[:, self.columns])
        values = self.state.fitted.domain.valid(values, self.columns)
        return self._with_all(values, self._levels(min_count, codes))

    def _levels(
        self, min_count: int, codes: np.ndarray | None = None
    ) -> dict[int, Any]:
        """Return the categories to fill, with these codes or else the likeliest."""
        fitted, table = self.state.fitted, self.new.table
        fills_all = codes is not None or fitted.domain.grid is not None
        if not (wanted := fitted.categories.wanted(table, fills_all)):
            return {}
        codes = fitted.levels(self.new) if codes is None else codes
        codes = np.where(self.state.rows.axis.counts[:-1, None] >= min_count, codes, -1)
        return fitted.categories.filled(table, wanted, codes)

    def _with_all(self, numbers: np.ndarray, levels: dict[int, Any]) -> Any:
        warn_of_holes(self.new.table, levels)
        is_discrete = self.state.fitted.domain.grid is not None
        return filled_like(self.new.table, numbers, levels, is_discrete)


def _first_id(axis: FittedAxis, at: np.ndarray, cells: np.ndarray) -> object:
    """Return the id along this axis of the first of these cells."""
    position = np.broadcast_to(at, cells.shape).flat[cells.argmax()]
    return axis.ids[[position]].tolist()[0]


def _column_positions(table: Table, fitted: Fitted) -> np.ndarray:
    """Match a table's numbers with the model's: by label, or else by position."""
    ids, known = table.entries.col_ids, fitted.cols.ids
    if lost := [x for x in table.text_columns if x in known and x not in ids]:
        raise ValueError(
            f"Column {lost[0]!r} was numeric in the fit, but is not now. Convert it "
            "with pandas.to_numeric."
        )
    if table.has_labels:
        if ids.equals(known):
            return np.arange(len(ids))
        if not ids.isin(known).any():
            raise ValueError(
                f"None of the columns, such as {ids[0]!r}, is among the model's, such "
                f"as {known[0]!r}. Rename them, or pass an array."
            )
        return fitted.cols.positions("column", ids)
    if len(ids) != len(known):
        raise ValueError(
            f"The new rows have {len(ids)} columns, but the model has {len(known)}. "
            "If it was fitted to a DataFrame with other columns too, pass one."
        )
    return np.arange(len(ids))
