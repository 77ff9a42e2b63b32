"""A user's table, read and described once: its entries out, and its fills back in."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host import memory
from jaxmc._host.warnings import warn
from jaxmc._tables import containers
from jaxmc._tables.codes import Codes, common_codes, refuse_codes, without_codes
from jaxmc._tables.columns import (
    LABEL,
    NUMBER,
    ROLES,
    TIME,
    Column,
    find_roles,
    is_named_as_share,
)
from jaxmc._tables.domains import Domain
from jaxmc._tables.dtypes import (
    as_matrix,
    assembled,
    filled_column,
    has_complex,
    has_numbers_as_text,
)
from jaxmc._tables.entries import (
    Entries,
    as_values,
    check_weights,
    checked_cells,
    number_entries,
)
from jaxmc._tables.extremes import trusted
from jaxmc._tables.ids import as_ids, text_id
from jaxmc._tables.ranges import Bounds, checked_range, find_domain, is_auto
from jaxmc._tables.summaries import summary_rows

STATUSES = np.array(["undetermined", "filled", "observed"], object)
# A number without bounds. With the roles, it is what ``columns`` may say in a word.
REAL = "real"
# Peak bytes for each cell of a dense result, and for each row and column of a fit.
# Higher figures refuse jobs that would fit; with lower ones they are killed midway.
_BYTES_PER_CELL, _BYTES_PER_LINE = 40, 1000
# The columns that a warning lists, which keeps it to a few lines.
_MAX_LISTED = 10


class Hints(NamedTuple):
    """What the user says of a table, through the options of `fit`."""

    by_column: Mapping[Any, Any] = {}  # the option columns, with the named categories
    of_all: str | None = None  # that option, if it is one word for all the numbers
    bounds: Bounds = "auto"
    missing_values: Codes = {}
    cell_weights: Any = None
    is_robust: bool = False  # whether wild values have no say in the description
    is_bare: bool = False  # whether all numbers are quantities, and all rows are data

    @property
    def roles(self) -> dict[Any, str]:
        """Return the role of each column that is named."""
        for label, x in self.by_column.items():
            if isinstance(x, str) and x not in (*ROLES, REAL):
                raise ValueError(
                    f"columns says {x!r} of {label!r}, but must say one of "
                    f"{', '.join(map(repr, (*ROLES, REAL)))}, or (low, high)."
                )
        return {
            label: x if isinstance(x, str) and x != REAL else NUMBER
            for label, x in self.by_column.items()
        }

    def vouches_for(self, ids: pd.Index) -> np.ndarray:
        """Return which of these columns' values are said to be data."""
        named = [label for label, x in self.by_column.items() if isinstance(x, str)]
        return ids.isin(named) | (self.of_all is not None)

    def unvouched(self, entries: Entries) -> Entries:
        return entries.subset(~self.vouches_for(entries.col_ids)[entries.cols])


class Table(NamedTuple):
    """A table, a sparse matrix or a list of entries, with its description."""

    source: Any  # None for a list of entries
    frame: pd.DataFrame  # all of a dense source, with NaN in its holes; otherwise empty
    roles: np.ndarray  # of the source's columns
    data_rows: np.ndarray  # the rows of the frame that are no totals or the like
    entries: Entries  # of the numbers in those rows
    has_labels: bool = True  # if not, its columns are known by their positions
    domain: Domain | None = None  # of those numbers; new rows take that of the fit
    is_doubtful: np.ndarray | None = None  # which of its bounds the data may refute

    @property
    def is_dense(self) -> bool:
        return not self.frame.empty

    @property
    def other_positions(self) -> list[int]:
        """Return the positions of the columns that are no numbers."""
        return np.flatnonzero(self.roles != NUMBER).tolist()

    @property
    def text_columns(self) -> tuple:
        return tuple(self.frame.columns[self.other_positions])

    def column(self, position: int) -> pd.Series:
        """Return a column's cells in the rows of data."""
        return self.frame.iloc[self.data_rows, position]

    def described(self, domain: Domain) -> dict[Any, Column]:
        """Return each column's `Column`, by label. Only dense tables have them."""
        assert domain.grid is not None
        parts = domain.low.tolist(), domain.high.tolist(), domain.grid.step.tolist()
        numbers = zip(*parts, strict=False)
        return {
            label: Column(role, *(next(numbers) if role == NUMBER else ()))
            for label, role in zip(self.frame.columns, self.roles, strict=False)
        }


def read_table(source: Any, hints: Hints) -> Table:
    """Read a dense table or a sparse matrix for a fit, and describe it."""
    table = _undescribed(source, hints)
    if unknown := [x for x in hints.roles if x not in table.frame.columns]:
        raise ValueError(
            f"columns or categories names {unknown[0]!r}, which is no column"
            f"{'' if table.is_dense else ' of a dense table'}."
        )
    if unknown := sorted(
        set(hints.missing_values) - {None, *map(text_id, table.frame.columns)}
    ):
        raise ValueError(f"missing_values names {unknown[0]!r}, which is no column.")
    if hints.cell_weights is not None:
        table = table._replace(entries=_with_weights(table, hints.cell_weights))
    return _described(table, hints)


def table_of_entries(entries: Entries, hints: Hints | None = None) -> Table:
    """Wrap a list of entries. With ``hints`` it is described, for a fit."""
    roles = np.full(len(entries.col_ids), NUMBER, object)
    table = Table(None, pd.DataFrame(), roles, np.arange(entries.shape[0]), entries)
    if hints is not None and hints.roles:
        raise ValueError(
            "Only a table has columns with roles. For entries, see bounds and "
            'row_features, or pass columns="number" or "real".'
        )
    return table if hints is None else _described(table, hints)


def read_new_rows(source: Any, hints: Hints, col_ids: pd.Index) -> Table:
    """Read a table, or a tuple of entries, for a model with these numeric columns."""
    if not isinstance(source, tuple):
        return _undescribed(source, hints, len(col_ids))
    if len(source) != 3:
        raise ValueError(
            "A tuple must be (row_ids, col_ids, values). Pass rows as a list."
        )
    known, codes = (None, col_ids), hints.missing_values.get(None, ())
    entries = number_entries(*source, known, keep_empty=True, missing_values=codes)
    return table_of_entries(entries)


def _undescribed(source: Any, hints: Hints, width: int | None = None) -> Table:
    """Read a source into a `Table` with its roles and entries, but no domain.

    ``width`` is given for new rows: the number of the model's numeric columns.
    """
    if scipy.sparse.issparse(source):
        entries = _sparse_entries(source, common_codes(hints.missing_values))
        return table_of_entries(entries)._replace(source=source, has_labels=False)
    frame, has_labels = containers.as_frame(source)
    if frame.empty:
        shape = "{:,} rows and {:,} columns".format(*frame.shape)
        raise ValueError(f"The table is empty: it has {shape}.")
    is_guessed = has_labels and not hints.is_bare
    reads_names = is_guessed and width is None
    # An array of new rows may have been given without its other columns.
    is_numeric = not has_labels and frame.shape[1] == width
    given = {} if is_numeric else hints.roles
    roles = find_roles(frame, given, reads_names)
    if hints.missing_values:
        # The id 99 is no code. But a column may show its role only without its codes.
        frame = without_codes(
            frame, hints.missing_values, np.isin(roles, [LABEL, TIME])
        )
        roles = find_roles(frame, given, reads_names)
    if not (is_number := roles == NUMBER).any():
        _refuse_without_numbers(frame, roles)
    matrix, rows = as_matrix(frame.iloc[:, is_number]), np.arange(len(frame))
    if is_guessed and (is_summary := summary_rows("the table", frame, matrix)).any():
        rows, matrix = rows[~is_summary], matrix[~is_summary]
    observed = ~np.isnan(matrix)
    ids = as_ids("ids", frame.index[rows]), as_ids("ids", frame.columns[is_number])
    i, j = np.nonzero(observed)
    entries = checked_cells(i, j, matrix[observed], *ids)
    return Table(source, frame, roles, rows, entries, has_labels)


def _refuse_without_numbers(frame: pd.DataFrame, roles: np.ndarray) -> None:
    if has_complex(frame):
        raise ValueError(
            "The table holds complex numbers, and jaxmc works on real numbers only. "
            "Complete its real and its imaginary part as columns of their own."
        )
    if any(x.kind in "fiu" for x in frame.dtypes):
        raise ValueError(
            "The table needs a numeric column besides its categories and labels, but "
            f"{frame.columns[0]!r} is taken for a {roles[0]}, and so on. See columns."
        )
    raise ValueError(
        "The table has no numbers to complete. Text is never coerced: convert "
        "columns with pandas.to_numeric, or read the file with its decimal mark."
    )


def _sparse_entries(source: Any, missing_values: tuple[float, ...]) -> Entries:
    containers.check_axes(source.shape)
    if source.format in ("dia", "bsr") and source.nnz > source.count_nonzero():
        raise ValueError(
            f"The {source.format} format pads with zeros, which cannot be told "
            "from observed ones. Build the matrix as a coo_array or a csr_array."
        )
    job = "Fitting {:,} x {:,}".format(*source.shape)
    memory.require(_BYTES_PER_LINE * sum(source.shape), job, "Use jaxmc.fit_entries.")
    cells = source.tocoo(copy=True)
    cells.sum_duplicates()
    kept = ~np.isin(cells.data, missing_values)
    ids = pd.RangeIndex(source.shape[0]), pd.RangeIndex(source.shape[1])
    return checked_cells(cells.row[kept], cells.col[kept], cells.data[kept], *ids)


def _described(table: Table, hints: Hints) -> Table:
    """Add the domain, unless the values seem to hold codes."""
    ids, is_pooled = table.entries.col_ids, not table.is_dense
    if hints.of_all not in (None, NUMBER, REAL):
        raise ValueError(
            f'columns must be a dict, "number" or "real", but is {hints.of_all!r}.'
        )
    ranges = {
        label: (None, None) if isinstance(x, str) else checked_range(x)
        for label, x in hints.by_column.items()
        if not isinstance(x, str) or x == REAL
    }
    bounds = None if hints.of_all == REAL and is_auto(hints.bounds) else hints.bounds
    if ranges and not (is_auto(bounds) or isinstance(bounds, Mapping)):
        bounds = dict.fromkeys(ids, bounds or (None, None))  # type: ignore[arg-type]
    if ranges:
        bounds = {**(bounds if isinstance(bounds, Mapping) else {}), **ranges}
    refuse_codes(hints.unvouched(trusted(table.entries, False)), is_pooled)
    entries = trusted(table.entries, hints.is_robust)
    is_share = np.array([table.is_dense and is_named_as_share(x) for x in ids], bool)
    domain = find_domain(entries, is_pooled, is_share, bounds)
    is_guessed = (
        ~ids.isin(list(bounds)) if isinstance(bounds, Mapping) else is_auto(bounds)
    )
    ends = np.column_stack(domain[:2])
    is_doubtful = np.isfinite(ends) & (ends != [0, 1]).any(axis=1, keepdims=True)
    is_doubtful |= domain.is_soft
    is_doubtful[:-1] &= (is_guessed & ~is_share)[:, None]
    # Below zero, a count is likelier to show a wrong total than a wrong bound.
    assert domain.grid is not None
    is_doubtful[:, 0] &= (domain.grid.step == 0) | (domain.low != 0)
    return table._replace(domain=domain, is_doubtful=is_doubtful)


def _with_weights(table: Table, weights: Any) -> Entries:
    """Attach cell weights in the shape of the table, or of its numeric columns."""
    entries = table.entries
    if scipy.sparse.issparse(weights):
        matrix = scipy.sparse.csr_array(weights)
    elif isinstance(weights, pd.DataFrame) and isinstance(table.source, pd.DataFrame):
        matrix = _aligned(weights, entries)
    else:
        matrix = np.asarray(weights)
    if table.is_dense and matrix.shape[:1] == (len(table.frame),):
        matrix = matrix[table.data_rows]
    if matrix.shape == (entries.shape[0], len(table.roles)):
        matrix = matrix[:, np.flatnonzero(table.roles == NUMBER)]
    if matrix.shape != entries.shape:
        raise ValueError(
            f"The cell weights have shape {matrix.shape}, but the table's numbers have "
            f"shape {entries.shape}."
        )
    cells = as_values(matrix[entries.rows, entries.cols], "cell_weights")
    check_weights(entries := entries._replace(weights=cells))
    return entries


def _aligned(weights: pd.DataFrame, entries: Entries) -> np.ndarray:
    """Match weights by label. Those that are not there become NaN, and are refused."""
    if has_complex(weights):
        raise ValueError("cell_weights must be real numbers, but some are complex.")
    axis: Any
    for axis, ids in enumerate((entries.row_ids, entries.col_ids)):
        labels = as_ids("ids", weights.axes[axis])
        if not labels.equals(ids):
            weights = weights.set_axis(labels, axis=axis).reindex(ids, axis=axis)
    return weights.to_numpy(float, na_value=np.nan)


def require_dense(shape: tuple[int, int]) -> None:
    memory.require(
        _BYTES_PER_CELL * math.prod(shape),
        "A full table of {:,} x {:,}".format(*shape),
        "Fit a model, and ask it for the cells that you need: predict, or top_k.",
    )


def filled_like(
    table: Table,
    estimates: np.ndarray,
    levels: Mapping[int, Any],
    is_discrete: bool = False,
) -> Any:
    """Return the source with its holes filled. The estimates are overwritten.

    Args:
        table: The table as it was read.
        estimates: One for each cell of its entries' rows and columns.
        levels: Whole columns of categories, by position, to replace the source's.
        is_discrete: Whether integer columns stay so where the estimates allow it.
    """
    entries, frame = table.entries, table.frame
    estimates[entries.rows, entries.cols] = entries.values
    if not table.is_dense:
        return _without_frame(table, estimates)
    if not (table.has_labels or table.other_positions):
        is_whole = len(entries.values) == frame.size
        cells = np.array(table.source) if is_whole else estimates
        return containers.array_like(table.source, cells)
    positions = np.flatnonzero(table.roles == NUMBER)
    if len(table.data_rows) < len(frame):
        whole = as_matrix(frame.iloc[:, positions])
        whole[table.data_rows], estimates = estimates, whole
    dtypes = frame.dtypes.tolist()
    typed = {
        k: filled_column(frame.iloc[:, k], new, is_discrete)
        for k, new in zip(positions.tolist(), estimates.T, strict=True)
        if dtypes[k] != np.float64
    }
    has_holes = entries.counts()[1] < len(frame)
    changed = [*positions[has_holes].tolist(), *levels]
    return _assembled(table, estimates, {**typed, **levels}, changed)


def emptied(table: Table) -> Table:
    """Return the table for `filled_like` to replace all its entries, by floats."""
    frame = table.frame.copy()
    for k in np.flatnonzero(table.roles == NUMBER).tolist() * table.is_dense:
        frame.isetitem(k, as_matrix(frame.iloc[:, [k]])[:, 0])
    entries = table.entries.subset(np.zeros(len(table.entries.values), bool))
    return table._replace(frame=frame, entries=entries)


def statuses_like(table: Table, statuses: np.ndarray, levels: Mapping[int, Any]) -> Any:
    """Return the source's labels around its numbers' statuses, which are overwritten.

    The columns in ``levels``, as `filled_like` takes them, get statuses too.
    """
    statuses[table.entries.rows, table.entries.cols] = "observed"
    if not table.is_dense:
        return _without_frame(table, statuses)
    is_given, positions = table.frame.notna().to_numpy(), table.roles == NUMBER
    whole = STATUSES[2 * is_given[:, positions]]
    whole[table.data_rows] = statuses
    others = {
        k: STATUSES[is_given[:, k].astype(int) + pd.notna(np.asarray(x, object))]
        for k, x in levels.items()
    }
    changed = [*np.flatnonzero(positions).tolist(), *levels]
    return _assembled(table, whole, others, changed)


def warn_of_holes(table: Table, levels: Mapping[int, Any]) -> None:
    """Name the columns other than numbers that keep holes, given the filled ones."""
    names = [
        repr(table.frame.columns[k])
        for k in table.other_positions
        if pd.isna(np.asarray(levels.get(k, table.frame.iloc[:, k]), object))[
            table.data_rows
        ].any()
        and not has_numbers_as_text(table.frame.iloc[:, k])
    ]
    if names:
        more = len(names) - _MAX_LISTED
        warn(
            f"The holes of column{'s' * (len(names) > 1)} "
            f"{', '.join(names[:_MAX_LISTED])}{f' and {more:,} more' * (more > 0)} are "
            "not filled. The Gaussian method fills one with its likeliest level if you "
            'call it a "category" in columns (--column) when you fit; if it is a '
            'quantity, call it a "number". Labels and times are never filled.'
        )


def _without_frame(table: Table, cells: np.ndarray) -> Any:
    """A list of entries gives a DataFrame, and a sparse matrix an array."""
    if table.source is None:
        return pd.DataFrame(cells, table.entries.row_ids, table.entries.col_ids)
    return cells


def _assembled(
    table: Table, cells: np.ndarray, given: dict[int, Any], changed: list[int]
) -> Any:
    """Put the numbers' cells between the other columns. ``given`` ones come first."""
    others = {k: table.frame.iloc[:, k] for k in table.other_positions}
    frame = assembled(cells, np.flatnonzero(table.roles == NUMBER), others | given)
    return containers.like(table.source, frame, changed)
