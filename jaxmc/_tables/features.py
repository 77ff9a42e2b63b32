"""Side information: a user's table, indexed by id, as a matrix of numbers."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host.warnings import warn
from jaxmc._tables.columns import CATEGORY, NUMBER, TIME, find_roles
from jaxmc._tables.containers import as_frame
from jaxmc._tables.dtypes import (
    as_matrix,
    has_numbers_as_text,
    holds_numbers,
    is_complex,
)
from jaxmc._tables.ids import folded, text_id
from jaxmc._tables.summaries import summary_rows

# These words are in messages, and in saved models.
NUMBERS, DATES, DURATIONS, CATEGORIES = "numbers", "dates", "durations", "categories"
TAG_SEPARATOR = "|"
# A whole number that is spelled as it prints.
_WHOLE = re.compile("0|-?[1-9][0-9]*")


class ColumnEncoding(NamedTuple):
    """How one column of features becomes columns of the matrix."""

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
            cols = self._positions(tags)
            cells = np.unique(np.stack([rows, cols])[:, cols >= 0], axis=1)
            shape = len(column), self.width
            return scipy.sparse.csr_array((np.ones(len(cells[0])), (*cells,)), shape)
        values = _numbers(column, self.kind)
        is_hole = np.isnan(values)
        parts = [is_hole] * self.has_holes
        if self.deviation > 0:
            parts.insert(0, np.where(is_hole, 0, values - self.mean) / self.deviation)
        return scipy.sparse.csr_array(np.column_stack(parts), dtype=float)

    def _positions(self, tags: np.ndarray) -> np.ndarray:
        """Return each tag's position among the categories, or −1."""
        # Models of formats 2 and 3 can hold categories that `folded` makes one.
        exact = {x: k for k, x in enumerate(self.categories)}
        alike = {folded(x): k for x, k in exact.items()}
        codes, distinct = pd.factorize(tags)
        found = [
            exact.get(text_id(x.casefold()), alike.get(folded(x), -1)) for x in distinct
        ]
        return np.array(found, int)[codes]


class Encoding(NamedTuple):
    """The map from a table of features, that of the fit or a later one, to a matrix."""

    columns: tuple[ColumnEncoding, ...]
    scale: float  # gave the fitted rows a mean squared length of 1

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def apply(self, name: str, table: pd.DataFrame) -> scipy.sparse.csr_array:
        """Encode each row of a table. Columns that the fit did not use are ignored."""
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
    """Return features as a checked DataFrame, with one row for each id.

    The ids of an array, or of a frame that has no index, are its positions.
    """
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
        table.attrs = source.attrs | {"totals": False}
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
    kinds = zip(table.items(), _kinds(table), strict=True)
    fitted = (_fit_column(label, column, kind) for (label, column), kind in kinds)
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
    """Return each id's position in the table; −1, with a warning, if it is absent."""
    if table.index.equals(ids) or ids.empty:
        return np.arange(len(ids))
    positions = table.index.get_indexer(ids)
    is_absent = positions < 0
    _check_index_holds_ids(name, table, ids, int(np.sum(~is_absent)))
    if is_absent.all():
        are_alike = ids.map(text_id).isin(table.index.map(text_id)).any()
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
    """Object if the ids lie in a column, where row numbers could be taken for them."""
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
    if len(getattr(source, "shape", ())) == 2 and not scipy.sparse.issparse(source):
        return as_frame(source)[0].reset_index(drop=True)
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
    if is_complex(column):
        raise ValueError(
            f"Column {label!r} of {name} is complex. Give its real and imaginary parts "
            "as two columns."
        )
    if holds_numbers(column) and (where := np.isinf(_numbers(column))).any():
        raise ValueError(
            f"Column {label!r} of {name} is infinite for the id "
            f"{_first(column.index[where])!r} ({where.sum():,} in all). Correct it, or "
            "mark it as missing."
        )


def _fit_column(label: Any, column: pd.Series, kind: str) -> ColumnEncoding:
    if kind == CATEGORIES:
        rows, tags = _tags(column)
        codes, distinct = pd.factorize(tags)
        levels = np.array([folded(x) for x in distinct], object)[codes]
        counts = pd.Series(rows).groupby(levels).nunique()
        is_useful = (counts > 1) & (counts < len(column))
        return ColumnEncoding(label, kind, categories=tuple(counts.index[is_useful]))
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
    if column.isna().all():
        return column
    (kind,) = _kinds(column.to_frame(), reads_names=False)
    # Codes may come as numbers, unless that has lost their leading zeros.
    are_codes = fitted.categories and all(map(_WHOLE.fullmatch, fitted.categories))
    if kind != fitted.kind and not (kind == NUMBERS and are_codes):
        raise ValueError(
            f"Column {fitted.label!r} of {name} held {fitted.kind} in the fit, but now "
            f"holds {kind}. Convert it to {fitted.kind}."
        )
    return column


def _kinds(table: pd.DataFrame, reads_names: bool = True) -> list[str]:
    """Return how each column is encoded, from the role that it would have in a table.

    The command passes the roles that its flags give in ``attrs["columns"]``.
    """
    # Text is never filled here, so it needs no warning that it looks numeric.
    given = {k: CATEGORY for k, x in table.items() if has_numbers_as_text(x)}
    roles = find_roles(table, table.attrs.get("columns", {}) | given, reads_names)
    return [_kind(x, role) for (_, x), role in zip(table.items(), roles, strict=True)]


def _kind(column: pd.Series, role: str) -> str:
    if role not in (NUMBER, TIME):
        return CATEGORIES
    if holds_numbers(column):
        return NUMBERS
    held = pd.api.types.infer_dtype(column.dropna().to_numpy(object))
    if held.startswith("timedelta"):
        return DURATIONS
    return DATES if held.startswith(("date", "period")) else CATEGORIES


def _numbers(column: pd.Series, kind: str = NUMBERS) -> np.ndarray:
    """Return a column as floats, with NaN in its holes, and times in seconds."""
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
    """Return each category or tag in a column, as text, after its row's position."""
    cells = pd.Series(column.to_numpy(object), dtype=object).explode().dropna()
    # Each distinct text is split once, however many rows hold it.
    codes, texts = pd.factorize(np.array([text_id(x) for x in cells], object))
    tags = pd.Series([_split(x) for x in texts], dtype=object).iloc[codes]
    pairs = tags.set_axis(cells.index).explode().dropna()
    return pairs.index.to_numpy(int), pairs.to_numpy(object)


def _split(text: str) -> list[str]:
    return [tag for tag in map(str.strip, text.split(TAG_SEPARATOR)) if tag]


def _first(labels: pd.Index) -> Any:
    return labels[:1].tolist()[0]
