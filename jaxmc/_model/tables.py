"""Tables of every kind: their entries out, and results back in the same kind."""

import functools
import math
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host import memory
from jaxmc._host.warnings import warn
from jaxmc._model.entries import (
    Entries,
    as_ids,
    check_weights,
    checked_cells,
    number_entries,
)

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")
# Peak bytes for each cell of a dense result, and for each row and column of a fit.
# Higher figures refuse jobs that would fit; with lower ones they are killed midway.
_BYTES_PER_CELL, _BYTES_PER_LINE = 40, 1000


class Table(NamedTuple):
    source: Any  # None for a list of entries
    entries: Entries
    numeric: np.ndarray  # which of the source's columns the entries come from
    frame: pd.DataFrame  # the source's columns; none unless it is dense

    @property
    def other_positions(self) -> list[int]:
        return np.flatnonzero(~self.numeric).tolist()

    @property
    def text_columns(self) -> tuple:
        labels = getattr(self.source, "columns", range(len(self.numeric)))
        return tuple(
            x for x, keep in zip(labels, self.numeric, strict=True) if not keep
        )


def as_table(source: Any, categorical: Collection[Any] = ()) -> Table:
    """Columns with ``categorical`` labels do not count as numeric."""
    if scipy.sparse.issparse(source):
        _check_axes(source.shape)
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
    numeric = np.array(
        [k not in categorical and _is_numeric(k, x) for k, x in frame.items()], bool
    )
    if (
        not numeric.any()
        and frame.columns.isin(list(categorical)).all()
        and len(frame.T)
    ):
        raise ValueError("The table needs a numeric column besides its categories.")
    if not (numeric.any() and len(frame)):
        raise ValueError(
            "The table has no numbers to complete. Text is never coerced: convert "
            "columns with pandas.to_numeric, or read the file with its decimal mark."
        )
    matrix = np.column_stack(
        [
            column.mask(column.isna(), np.nan).to_numpy(float, na_value=np.nan)
            for _, column in frame.iloc[:, numeric].items()
        ]
    )
    observed = ~np.isnan(matrix)
    ids = as_ids("ids", frame.index), as_ids("ids", frame.columns[numeric])
    rows, cols = np.nonzero(observed)
    entries = checked_cells(rows, cols, matrix[observed], *ids)
    return Table(source, entries, numeric, frame)


def with_weights(table: Table, weights: Any) -> Table:
    """Cell weights in the shape of the table, or of its numeric columns."""
    entries = table.entries
    if isinstance(weights, pd.DataFrame) and isinstance(table.source, pd.DataFrame):
        weights = _aligned(weights, entries)
    is_sparse = scipy.sparse.issparse(weights)
    matrix = scipy.sparse.csr_array(weights) if is_sparse else np.asarray(weights)
    if matrix.shape == (entries.shape[0], len(table.numeric)):
        matrix = matrix[:, np.flatnonzero(table.numeric)]
    if matrix.shape != entries.shape:
        raise ValueError(
            f"The cell weights have shape {matrix.shape}, but the table's numbers have "
            f"shape {entries.shape}."
        )
    entries = entries._replace(weights=matrix[entries.rows, entries.cols].astype(float))
    check_weights(entries)
    return table._replace(entries=entries)


def _aligned(weights: pd.DataFrame, entries: Entries) -> np.ndarray:
    """By label. Weights that are not there become NaN, which is then refused."""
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
        return as_table(source, () if is_bare else categorical)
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
    """The source with its holes filled. The estimates are overwritten.

    If they are discrete, a frame's integer columns stay so.
    """
    source, entries = table.source, table.entries
    estimates[entries.rows, entries.cols] = entries.values
    if isinstance(source, pd.DataFrame):
        merge = functools.partial(_filled_column, is_discrete)
        return _replace_columns(table, estimates, merge)
    if source is None or scipy.sparse.issparse(source):
        return laid_out_like(table, estimates)
    array = np.asanyarray(source)
    if not table.numeric.all():
        estimates = laid_out_like(table, estimates)
    elif len(entries.values) == array.size:
        estimates = np.array(array)
    if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        estimates = estimates.astype(array.dtype)
    # Whoever has a JAX array has imported JAX. The others need not wait for it.
    if (jax := sys.modules.get("jax")) and isinstance(source, jax.Array):
        return jax.numpy.asarray(estimates)
    if np.ma.isMaskedArray(source):
        return np.ma.array(estimates, mask=pd.isna(estimates))
    return estimates


def laid_out_like(table: Table, cells: np.ndarray) -> Any:
    """The source's labels and text columns, around other cells."""
    if table.source is None:
        return pd.DataFrame(cells, table.entries.row_ids, table.entries.col_ids)
    if isinstance(table.source, pd.DataFrame):
        return _replace_columns(table, cells, lambda _, new: new)
    if table.numeric.all():
        return cells
    array = table.frame.to_numpy(object, copy=True)
    array[:, table.numeric] = cells
    return array


def _replace_columns(table: Table, cells: np.ndarray, merge: Any) -> pd.DataFrame:
    source, new = table.source, iter(cells.T)
    columns = [column for _, column in table.frame.reset_index(drop=True).items()]
    for k in np.flatnonzero(table.numeric):
        columns[k] = merge(columns[k], next(new))
    frame = pd.DataFrame(dict(enumerate(columns)))
    frame.index, frame.columns, frame.attrs = source.index, source.columns, source.attrs
    return frame


def _filled_column(is_discrete: bool, old: pd.Series, new: np.ndarray) -> Any:
    if not old.isna().any():
        return old
    if is_discrete and old.dtype.kind in "iu":
        limits = np.iinfo(getattr(old.dtype, "numpy_dtype", np.int64))
        fills = pd.Series(new)[old.isna()]
        if not np.any((fills % 1 > 0) | (fills < limits.min) | (fills > limits.max)):
            return old.fillna(fills.astype(old.dtype))
    if old.dtype.kind == "f":
        return pd.Series(new).astype(old.dtype)
    return pd.Series(new, dtype="Float64" if old.dtype.kind in "iu" else float)


def _is_numeric(label: Any, column: pd.Series) -> bool:
    if column.dtype.kind in "fiu":
        return True
    if column.dtype == object and pd.api.types.infer_dtype(column) in _NUMBERS:
        return True
    if column.dtype == object or isinstance(column.dtype, pd.StringDtype):
        typed = pd.Series(column.dropna().astype(str).unique())
        if len(typed) and looks_numeric(typed) and column.isna().any():
            warn(
                f"Column {label!r} looks numeric but holds text, so its holes are not "
                "filled. Convert it with pandas.to_numeric."
            )
    return False


def looks_numeric(distinct: pd.Series) -> bool:
    """Whether half of these texts are numbers, though perhaps with a sign like %."""
    number = r"\W*\d[\d,' ]*(\.\d*(,\d+)?)?([eE][-+]?\d+)?\W*"
    return bool(2 * distinct.str.fullmatch(number).sum() >= len(distinct))


def _check_axes(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"A table must have two axes, but has shape {shape}.")
