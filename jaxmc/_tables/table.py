"""Tables of every kind: their entries out, and results back in the same kind."""

import math
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host import memory
from jaxmc._tables.containers import (
    as_matrix,
    assembled,
    filled_column,
    has_complex,
    numeric_columns,
    warn_of_holes,
)
from jaxmc._tables.entries import (
    Entries,
    as_ids,
    as_values,
    check_weights,
    checked_cells,
    number_entries,
)
from jaxmc._tables.summaries import totals_row

STATUSES = np.array(["undetermined", "filled", "observed"], object)
# Peak bytes for each cell of a dense result, and for each row and column of a fit.
# Higher figures refuse jobs that would fit; with lower ones they are killed midway.
_BYTES_PER_CELL, _BYTES_PER_LINE = 40, 1000


class Table(NamedTuple):
    source: Any  # None for a list of entries
    entries: Entries
    numeric: np.ndarray  # which of the source's columns the entries come from
    frame: pd.DataFrame  # the source's columns; none unless it is dense
    totals: int | None = None  # the source's row that frame and entries leave out

    @property
    def other_positions(self) -> list[int]:
        return np.flatnonzero(~self.numeric).tolist()

    @property
    def text_columns(self) -> tuple:
        labels = getattr(self.source, "columns", range(len(self.numeric)))
        return tuple(
            x for x, keep in zip(labels, self.numeric, strict=True) if not keep
        )


def as_table(
    source: Any, categorical: Collection[Any] = (), finds_ids: bool = True
) -> Table:
    """Columns with ``categorical`` labels do not count as numeric."""
    if scipy.sparse.issparse(source):
        _check_axes(source.shape)
        if source.format in ("dia", "bsr") and source.nnz > source.count_nonzero():
            raise ValueError(
                f"The {source.format} format pads with zeros, which cannot be told "
                "from observed ones. Build the matrix as a coo_array or a csr_array."
            )
        job = "Fitting {:,} x {:,}".format(*source.shape)
        memory.require(
            _BYTES_PER_LINE * sum(source.shape), job, "Use jaxmc.fit_entries."
        )
        cells = source.tocoo()
        row_ids, col_ids = map(pd.RangeIndex, source.shape)
        entries = checked_cells(cells.row, cells.col, cells.data, row_ids, col_ids)
        return Table(source, entries, np.ones(source.shape[1], bool), pd.DataFrame())
    if isinstance(source, pd.DataFrame):
        frame = source
    else:
        array = np.asanyarray(source)
        _check_axes(array.shape)
        if array.dtype.name == "bfloat16":
            array = array.astype(float)
        frame = pd.DataFrame(array)
    is_frame = frame is source
    if frame.empty:
        raise ValueError(
            "The table is empty: it has {:,} rows and {:,} columns.".format(
                *frame.shape
            )
        )
    numeric = numeric_columns(frame, categorical, finds_ids and is_frame)
    if not numeric.any() and frame.columns.isin(list(categorical)).all():
        raise ValueError("The table needs a numeric column besides its categories.")
    if not numeric.any() and has_complex(frame):
        raise ValueError(
            "The table holds complex numbers, and jaxmc works on real numbers only. "
            "Complete its real and its imaginary part as columns of their own."
        )
    if not numeric.any():
        raise ValueError(
            "The table has no numbers to complete. Text is never coerced: convert "
            "columns with pandas.to_numeric, or read the file with its decimal mark."
        )
    matrix = as_matrix(frame.iloc[:, numeric])
    totals = totals_row("the table", frame, matrix) if is_frame else None
    if totals is not None:
        kept = np.arange(len(frame)) != totals
        frame, matrix = frame.iloc[kept], matrix[kept]
    observed = ~np.isnan(matrix)
    ids = as_ids("ids", frame.index), as_ids("ids", frame.columns[numeric])
    rows, cols = np.nonzero(observed)
    entries = checked_cells(rows, cols, matrix[observed], *ids)
    return Table(source, entries, numeric, frame, totals)


def with_weights(table: Table, weights: Any) -> Table:
    """Cell weights in the shape of the table, or of its numeric columns."""
    entries = table.entries
    if isinstance(weights, pd.DataFrame) and isinstance(table.source, pd.DataFrame):
        weights = _aligned(weights, entries)
    is_sparse = scipy.sparse.issparse(weights)
    matrix = scipy.sparse.csr_array(weights) if is_sparse else np.asarray(weights)
    if table.totals is not None and matrix.shape[:1] == (len(table.source),):
        matrix = matrix[np.flatnonzero(np.arange(len(table.source)) != table.totals)]
    if matrix.shape == (entries.shape[0], len(table.numeric)):
        matrix = matrix[:, np.flatnonzero(table.numeric)]
    if matrix.shape != entries.shape:
        raise ValueError(
            f"The cell weights have shape {matrix.shape}, but the table's numbers have "
            f"shape {entries.shape}."
        )
    cells = as_values(matrix[entries.rows, entries.cols], "cell_weights")
    entries = entries._replace(weights=cells)
    check_weights(entries)
    return table._replace(entries=entries)


def _aligned(weights: pd.DataFrame, entries: Entries) -> np.ndarray:
    """By label. Weights that are not there become NaN, which is then refused."""
    if has_complex(weights):
        raise ValueError("cell_weights must be real numbers, but some are complex.")
    axis: Any
    for axis, ids in enumerate((entries.row_ids, entries.col_ids)):
        labels = as_ids("ids", weights.axes[axis])
        if not labels.equals(ids):
            weights = weights.set_axis(labels, axis=axis).reindex(ids, axis=axis)
    return weights.to_numpy(float, na_value=np.nan)


def as_new_rows(source: Any, col_ids: pd.Index, categorical: Collection[Any]) -> Table:
    """A table, or a tuple of entries, which then gets at least these columns."""
    if not isinstance(source, tuple):
        # An array has no labels, and may have been given without its other columns.
        is_labelled = isinstance(source, pd.DataFrame)
        is_bare = not is_labelled and np.shape(source)[1:] == (len(col_ids),)
        return as_table(source, () if is_bare else categorical, finds_ids=False)
    if len(source) != 3:
        raise ValueError(
            "A tuple must be (row_ids, col_ids, values). Pass rows as a list."
        )
    entries = number_entries(*source, known=(None, col_ids), keep_empty=True)
    return Table(None, entries, np.ones(len(entries.col_ids), bool), pd.DataFrame())


def require_dense(shape: tuple[int, int]) -> None:
    memory.require(
        _BYTES_PER_CELL * math.prod(shape),
        "A full table of {:,} x {:,}".format(*shape),
        "Fit a model, and ask it for the cells that you need: predict, or top_k.",
    )


def filled_like(table: Table, estimates: np.ndarray, is_discrete: bool = False) -> Any:
    """`numbers_like`, with a warning that names the other columns that have holes."""
    warn_of_holes(table.frame.iloc[:, table.other_positions])
    return numbers_like(table, estimates, is_discrete)


def numbers_like(table: Table, estimates: np.ndarray, is_discrete: bool = False) -> Any:
    """The source with the holes of its numbers filled. The estimates are overwritten.

    If they are discrete, a frame's integer columns stay so.
    """
    source, entries = table.source, table.entries
    estimates[entries.rows, entries.cols] = entries.values
    if isinstance(source, pd.DataFrame):
        if table.totals is not None:
            row = as_matrix(source.iloc[[table.totals], table.numeric])
            estimates = np.insert(estimates, table.totals, row, axis=0)
        positions, dtypes = np.flatnonzero(table.numeric), source.dtypes.tolist()
        typed = {
            k: filled_column(source.iloc[:, k], new, is_discrete)
            for k, new in zip(positions.tolist(), estimates.T, strict=True)
            if dtypes[k] != np.float64
        }
        return _frame_like(table, estimates, typed)
    if source is None or scipy.sparse.issparse(source):
        return _laid_out(table, estimates)
    array = np.asanyarray(source)
    if not table.numeric.all():
        estimates = _laid_out(table, estimates)
    elif len(entries.values) == array.size:
        estimates = np.array(array)
    if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        estimates = estimates.astype(array.dtype)
    # Whoever has a JAX array has imported JAX. The others need not wait for it.
    if (jax := sys.modules.get("jax")) and isinstance(source, jax.Array):
        return jax.device_put(estimates)
    if np.ma.isMaskedArray(source):
        return np.ma.array(estimates, mask=pd.isna(estimates))
    return estimates


def statuses_like(table: Table, statuses: np.ndarray, filled: pd.DataFrame) -> Any:
    """The source's labels around these statuses of its numbers. They are overwritten.

    A column of categories gets statuses too, if ``filled`` has levels in its holes.
    """
    statuses[table.entries.rows, table.entries.cols] = "observed"
    others = {}
    for k in table.other_positions:
        before, after = (x.iloc[:, k].notna().to_numpy() for x in (table.frame, filled))
        if (after > before).any():
            others[k] = STATUSES[before.astype(int) + after]
    if table.totals is not None:
        row = STATUSES[2 * table.source.iloc[table.totals].notna().to_numpy()]
        statuses = np.insert(statuses, table.totals, row[table.numeric], axis=0)
        others = {k: np.insert(x, table.totals, row[k]) for k, x in others.items()}
    if isinstance(table.source, pd.DataFrame):
        return _frame_like(table, statuses, others)
    laid_out = _laid_out(table, statuses)
    for k, column in others.items():
        laid_out[:, k] = column
    return laid_out


def _laid_out(table: Table, cells: np.ndarray) -> Any:
    """For a source that is no DataFrame: its other columns, around these cells."""
    if table.source is None:
        return pd.DataFrame(cells, table.entries.row_ids, table.entries.col_ids)
    if table.numeric.all():
        return cells
    array = table.frame.to_numpy(object, copy=True)
    array[:, table.numeric] = cells
    return array


def _frame_like(table: Table, cells: np.ndarray, given: dict[Any, Any]) -> pd.DataFrame:
    """``cells`` are the numeric columns. Those that are ``given`` take precedence."""
    source, row = table.source, table.totals
    others = {k: table.frame.iloc[:, k] for k in table.other_positions}
    if row is not None:
        for k, column in others.items():
            cell = source.iloc[[row], k].astype(column.dtype)
            others[k] = pd.concat([column, cell] if row else [cell, column])
    frame = assembled(cells, np.flatnonzero(table.numeric), others | given)
    frame.index, frame.columns, frame.attrs = source.index, source.columns, source.attrs
    return frame


def _check_axes(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"A table must have two axes, but has shape {shape}.")
