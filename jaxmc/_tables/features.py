"""Side information: a user's table, indexed by id, as a matrix of numbers."""

import math
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import as_matrix
from jaxmc._tables.summaries import summary_rows

# These words are in messages, and in saved models.
NUMBERS, DATES, DURATIONS, CATEGORIES = "numbers", "dates", "durations", "categories"
TAG_SEPARATOR = "|"

# By what pandas infers from the cells. All others are categories.
_KINDS = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal"), NUMBERS),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), DATES),
    **dict.fromkeys(("timedelta64", "timedelta"), DURATIONS),
}


class ColumnEncoding(NamedTuple):
    """What fitting learned of one column of the table."""

    label: Any
    kind: str
    mean: float = 0.0
    deviation: float = 0.0  # 0 if the values do not vary
    has_holes: bool = False
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return (self.deviation > 0) + self.has_holes + len(self.categories)

    def apply(self, column: pd.Series) -> scipy.sparse.csr_array:
        if self.kind == CATEGORIES:
            rows, tags = _tags(column)
            cols = pd.Index(self.categories, dtype=object).get_indexer(pd.Index(tags))
            cells = rows[cols >= 0], cols[cols >= 0]
            shape = len(column), self.width
            return scipy.sparse.csr_array((np.ones(len(cells[0])), cells), shape)
        values = _numbers(column, self.kind)
        is_hole = np.isnan(values)
        parts = [is_hole] * self.has_holes
        if self.deviation > 0:
            parts.insert(0, np.where(is_hole, 0, values - self.mean) / self.deviation)
        return scipy.sparse.csr_array(np.column_stack(parts), dtype=float)


class Encoding(NamedTuple):
    """Turns the table that it was fitted to, or a later one, into a matrix."""

    columns: tuple[ColumnEncoding, ...]
    scale: float  # gave the fitted rows a mean squared length of 1

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def apply(self, name: str, table: pd.DataFrame) -> scipy.sparse.csr_array:
        """One row for each of the table's. Other columns than the fitted are unused."""
        given = dict(table.items())
        blocks = [x.apply(_column_like(name, x, given)) for x in self.columns]
        return self.scale * scipy.sparse.hstack(blocks, format="csr")

    def to_plain(self) -> tuple:
        return tuple(map(tuple, self.columns)), self.scale

    @classmethod
    def from_plain(cls, plain: tuple) -> "Encoding":
        columns, scale = plain
        return cls(tuple(map(ColumnEncoding._make, columns)), scale)


def as_feature_table(name: str, source: Any) -> pd.DataFrame:
    """Checked, with one row for each id. The ids of an array are its positions."""
    table = _as_frame(name, source)
    if table.empty:
        raise ValueError(
            f"{name} has no {'columns' if len(table) else 'rows'}. Give it a row for "
            "each id and a column for each feature, or leave it out."
        )
    if isinstance(source, pd.DataFrame):
        numbers = table.iloc[:, [x.kind in "fiu" for x in table.dtypes]]
        table = table[~summary_rows(name, source, as_matrix(numbers))]
        # A second check of this table must not find another row.
        table.attrs = {"totals": False}
    ids = table.index.to_flat_index()
    if (where := table.index.to_frame().isna().any(axis=1).to_numpy()).any():
        raise ValueError(
            f"{name} has no id at position {where.argmax()} ({where.sum():,} in all). "
            "Correct its index, or leave that row out."
        )
    if not ids.is_unique:
        raise ValueError(
            f"The id {_first(ids[ids.duplicated()])!r} is repeated in {name}. Keep one "
            "row for each id."
        )
    if not (labels := table.columns).is_unique:
        raise ValueError(
            f"{name} has more than one column {_first(labels[labels.duplicated()])!r}. "
            "Rename one."
        )
    table = table.set_axis(ids)
    for label, column in table.items():
        _check_values(name, label, column)
    return table


def fit_encoding(name: str, table: pd.DataFrame) -> Encoding:
    """Standardise numbers, and give each category or tag an indicator."""
    fitted = (_fit_column(label, column) for label, column in table.items())
    columns = tuple(column for column in fitted if column.width)
    if not columns:
        raise ValueError(
            f"{name} has no usable column: each is empty, is constant, or has no "
            "category that occurs twice. Convert numbers held as text with "
            f"pandas.to_numeric, or leave {name} out."
        )
    squares = np.square(Encoding(columns, 1.0).apply(name, table).data).sum()
    return Encoding(columns, math.sqrt(len(table) / squares))


def labelled_features(name: str, source: Any, ids: pd.Index) -> pd.DataFrame:
    """Return the checked table, with an array's rows matched to ``ids`` in order."""
    table = as_feature_table(name, source)
    if isinstance(source, pd.DataFrame | pd.Series):
        return table
    if len(table) != len(ids):
        raise ValueError(
            f"{name} has length {len(table):,}, but there are {len(ids):,} lines to "
            "describe. Give one row for each in order, or a DataFrame indexed by id."
        )
    return table.set_axis(ids)


def positions_in(name: str, table: pd.DataFrame, ids: pd.Index) -> np.ndarray:
    """The position in the table of each id; −1, with a warning, if it is not there."""
    if table.index.equals(ids) or ids.empty:
        return np.arange(len(ids))
    positions = table.index.get_indexer(ids)
    is_absent = positions < 0
    _check_index_holds_ids(name, table, ids, int(np.sum(~is_absent)))
    if is_absent.all():
        are_alike = ids.map(_text).isin(table.index.map(_text)).any()
        raise ValueError(
            f"None of the ids in the data, such as {_first(ids)!r}, is in the index of "
            f"{name}, which starts with {_first(table.index)!r}. "
            + (
                "They match as text, but '7' is not 7: convert one side with astype."
                if are_alike
                else "Index it by those ids."
            )
        )
    if is_absent.any():
        warn(
            f"{is_absent.sum():,} of {len(ids):,} ids, such as "
            f"{_first(ids[is_absent])!r}, are not in {name}, and have no features."
        )
    return positions


def _check_index_holds_ids(
    name: str, table: pd.DataFrame, ids: pd.Index, n_found: int
) -> None:
    """Without set_index, row numbers can match integer ids, each to the wrong row."""
    if n_found and not (table.index.name is None and table.index.dtype.kind == "i"):
        return
    for label, column in table.items():
        if pd.api.types.infer_dtype(column) == "mixed":  # lists cannot be hashed
            continue
        held = pd.Index(column)
        if not held.is_unique or held.equals(table.index):
            continue
        n_held = ids.isin(held).sum()
        remedy = f"pass {name}.set_index({label!r})"
        if n_held > n_found:
            raise ValueError(
                f"{name} is matched by its index, but the ids are in its column "
                f"{label!r}: {remedy}."
            )
        if n_held == len(ids):
            warn(
                f"{name} is matched by its index, but its column {label!r} holds the "
                f"ids too. If it is the id, {remedy}; if not, name the index."
            )
            return


def _as_frame(name: str, source: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame | pd.Series):
        return pd.DataFrame(source)
    # As one array, a list of numbers and text would become all text.
    array = np.asanyarray(source, object if isinstance(source, list | tuple) else None)
    if array.ndim not in (1, 2):
        given = f"has shape {array.shape}"
        given = given if array.ndim else f"is a {type(source).__name__}"
        raise ValueError(
            f"{name} must be a DataFrame indexed by id, a Series, or a dense array "
            f"with one or two axes, but {given}."
        )
    is_bfloat = array.dtype.name == "bfloat16"
    return pd.DataFrame(array.astype(float) if is_bfloat else array)


def _check_values(name: str, label: Any, column: pd.Series) -> None:
    if column.dtype.kind == "c":
        raise ValueError(
            f"Column {label!r} of {name} is complex. Give its real and imaginary parts "
            "as two columns."
        )
    if _kind(column) == NUMBERS and (where := np.isinf(_numbers(column))).any():
        raise ValueError(
            f"Column {label!r} of {name} is infinite for the id "
            f"{_first(column.index[where])!r} ({where.sum():,} in all). Correct it, or "
            "mark it as missing."
        )


def _fit_column(label: Any, column: pd.Series) -> ColumnEncoding:
    if (kind := _kind(column)) == CATEGORIES:
        codes, tags = pd.factorize(_tags(column)[1], sort=True)
        counts = np.bincount(codes)
        is_useful = (counts > 1) & (counts < len(column))
        return ColumnEncoding(label, kind, categories=tuple(tags[is_useful]))
    values = _numbers(column, kind)
    given = values[~np.isnan(values)]
    has_holes = 0 < len(given) < len(values)
    if not len(given) or given.min() == given.max():
        return ColumnEncoding(label, kind, has_holes=has_holes)
    # A power of two loses no digits, and keeps the squares within range.
    exponent = math.frexp(np.abs(given).max())[1]
    given = np.ldexp(given, -exponent)
    mean, deviation = (math.ldexp(x, exponent) for x in (given.mean(), given.std()))
    return ColumnEncoding(label, kind, mean, deviation, has_holes)


def _column_like(
    name: str, fitted: ColumnEncoding, given: dict[Any, pd.Series]
) -> pd.Series:
    if (column := given.get(fitted.label)) is None:
        raise ValueError(
            f"{name} lacks the column {fitted.label!r}, which the fit used. Add it, "
            "with holes where it is unknown."
        )
    # A column of holes has whatever dtype pandas gave it.
    if column.notna().any() and (kind := _kind(column)) != fitted.kind:
        raise ValueError(
            f"Column {fitted.label!r} of {name} held {fitted.kind} in the fit, but now "
            f"holds {kind}. Convert it to {fitted.kind}."
        )
    return column


def _kind(column: pd.Series) -> str:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return CATEGORIES
    if column.dtype.kind in "fiu":
        return NUMBERS
    cells = column.dropna().to_numpy(object)
    return _KINDS.get(pd.api.types.infer_dtype(cells), CATEGORIES)


def _numbers(column: pd.Series, kind: str = NUMBERS) -> np.ndarray:
    """With NaN in the holes. Times are in seconds, whatever their zone or unit."""
    values, is_given = np.full(len(column), np.nan), column.notna().to_numpy()
    if not is_given.any():
        return values
    given: Any = column[is_given]
    if kind != NUMBERS:
        given = pd.Index(given.to_numpy(object))
        if isinstance(given, pd.PeriodIndex):
            given = given.to_timestamp()
        if kind == DATES:
            given = pd.to_datetime(given, utc=True).tz_localize(None)
            given = given.to_numpy() - np.datetime64(0, "s")
        given = pd.to_timedelta(given).total_seconds()
    values[is_given] = given.to_numpy(float)
    return values


def _tags(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The distinct pairs of a row's position and a category or tag that it has."""
    cells = pd.Series(column.to_numpy(object), dtype=object).explode().dropna()
    # Each distinct text is split once, however many rows hold it.
    codes, texts = pd.factorize(np.array([_text(x) for x in cells], object))
    tags = pd.Series([_split(x) for x in texts], dtype=object).iloc[codes]
    pairs = tags.set_axis(cells.index).explode().dropna().reset_index(name="tag")
    pairs = pairs.drop_duplicates()
    return pairs["index"].to_numpy(int), pairs["tag"].to_numpy(object)


def _split(text: str) -> list[str]:
    tags = unicodedata.normalize("NFC", text.casefold()).split(TAG_SEPARATOR)
    return [tag for tag in map(str.strip, tags) if tag]


def _text(cell: Any) -> str:
    """A hole elsewhere in a column turns 7 into 7.0."""
    is_whole = isinstance(cell, float | np.floating) and cell.is_integer()
    return str(int(cell) if is_whole else cell)


def _first(labels: pd.Index) -> Any:
    return labels[:1].tolist()[0]
