"""A table of rows against a fitted state, and back with its holes filled."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmc._methods.convex.new_rows import condition_rows, solve_rows
from jaxmc._model.state import State
from jaxmc._tables.entries import Entries
from jaxmc._tables.table import Table, filled_like, statuses_like


def solve_table(
    state: State, table: Table, row_features: Any
) -> tuple[State, np.ndarray]:
    """The state with the table's rows for its own, and where its columns are."""
    entries, j = _numbered(state, table)
    if row_features is not None and state.prior.table is None:
        raise ValueError("This model was fitted without row_features. Leave them out.")
    keys = state.keys(entries.rows, entries.cols)
    # The table of the fit keeps its cell weights. Other rows have weights of 1.
    if entries.row_ids.equals(state.rows.ids) and np.array_equal(keys, state.observed):
        entries = entries._replace(weights=state.cell_weights)
    if state.table_model is None:
        state = state._replace(rows=solve_rows(entries, state, row_features))
    else:
        state = condition_rows(entries, state, _working(state, table, entries))
    return state._replace(observed=np.sort(keys), cell_weights=None), j


def _numbered(state: State, table: Table) -> tuple[Entries, np.ndarray]:
    """Its entries in the model's columns, and where its own columns are."""
    entries, j = table.entries, _column_positions(table, state)
    known = entries._replace(cols=j[entries.cols], col_ids=state.cols.ids)
    return known.subset(known.cols >= 0), j


def working_matrix(state: State, table: Table) -> np.ndarray:
    """The rows as the Gaussian method takes them."""
    return _working(state, table, _numbered(state, table)[0])


def _working(state: State, table: Table, entries: Entries) -> np.ndarray:
    assert state.table_model is not None
    standard = state.scaling.standardised(entries)
    indicators = state.categories.indicators(table)
    return state.table_model.units.matrix(standard, indicators)


def filled_table(
    table: Table,
    state: State,
    values: np.ndarray,
    min_count: int,
    codes: np.ndarray | None = None,
) -> Any:
    """With the numbers and, where wanted, these levels or else the likeliest."""
    table = _with_levels(table, state, min_count, codes)
    return filled_like(table, values, state.grid is not None)


def status_table(
    table: Table, state: State, statuses: np.ndarray, min_count: int
) -> Any:
    """With these statuses of the numbers, and those of categories that are filled."""
    filled = _with_levels(table, state, min_count, None).frame
    return statuses_like(table, statuses, filled)


def _with_levels(
    table: Table, state: State, min_count: int, codes: np.ndarray | None
) -> Table:
    if codes is None:
        codes = None if state.solved is None else state.solved.codes
    if codes is None:
        codes = np.empty((len(state.rows.ids), 0), int)
    codes = np.where(state.rows.counts[:-1, None] >= min_count, codes, -1)
    return state.categories.filled(table, codes, state.grid is not None)


def _column_positions(table: Table, state: State) -> np.ndarray:
    """By label; for a table without labels, by position."""
    ids, known = table.entries.col_ids, state.cols.ids
    if lost := [x for x in table.text_columns if x in known]:
        raise ValueError(
            f"Column {lost[0]!r} was numeric in the fit, but is not now. Convert it "
            "with pandas.to_numeric."
        )
    if table.source is None or isinstance(table.source, pd.DataFrame):
        if ids.equals(known):
            return np.arange(len(ids))
        if not ids.isin(known).any():
            raise ValueError(
                f"None of the columns, such as {ids[0]!r}, is among the model's, such "
                f"as {known[0]!r}. Rename them, or pass an array."
            )
        return state.cols.positions("column", ids)
    if len(ids) != len(known):
        raise ValueError(
            f"The new rows have {len(ids)} columns, but the model has {len(known)}. "
            "If it was fitted to a DataFrame with other columns too, pass one."
        )
    return np.arange(len(ids))
