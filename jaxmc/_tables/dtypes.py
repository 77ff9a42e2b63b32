"""The types of a DataFrame's columns: which hold numbers, and how each takes fills."""

import contextlib
import decimal
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

# A number, though perhaps with grouped digits or a sign like %.
NUMBER_LIKE = re.compile(
    r"\W*(\d[\d,'’\s]*(\.\d*)?([eE][-+]?\d+)?|\d+(\.\d+)+,\d+)\W*",
)
# Float64 holds every integer up to this one.
MAX_EXACT = 2**53
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")


def is_complex(column: pd.Series) -> bool:
    if column.dtype != object:
        return column.dtype.kind == "c"
    kinds = set(map(type, column.to_numpy()))
    return any(issubclass(kind, complex | np.complexfloating) for kind in kinds)


def has_complex(frame: pd.DataFrame) -> bool:
    return any(is_complex(column) for _, column in frame.items())


def as_matrix(frame: pd.DataFrame) -> np.ndarray:
    """Numeric columns as floats, with NaN in the holes."""
    is_plain = np.array(
        [isinstance(x, np.dtype) and x.kind != "O" for x in frame.dtypes], bool
    )
    matrix = np.empty(frame.shape)
    matrix[:, is_plain] = frame.iloc[:, is_plain].to_numpy(float)
    for k in np.flatnonzero(~is_plain).tolist():
        column = frame.iloc[:, k]
        matrix[:, k] = column.mask(column.isna(), np.nan).to_numpy(
            float, na_value=np.nan
        )
    return matrix


def assembled(
    block: np.ndarray, positions: Any, others: Mapping[int, Any]
) -> pd.DataFrame:
    """Put a matrix's columns at these positions, and ``others`` between or instead."""
    frame = pd.DataFrame(block, columns=positions).drop(
        columns=list(others), errors="ignore"
    )
    rest = {k: pd.Series(x).reset_index(drop=True) for k, x in others.items()}
    return pd.concat([frame, pd.DataFrame(rest, frame.index)], axis=1).sort_index(
        axis=1
    )


def filled_column(old: pd.Series, new: np.ndarray, is_discrete: bool) -> pd.Series:
    """Fill a column in its type. Integers widen to floats unless ``is_discrete``."""
    old = old.reset_index(drop=True)
    if not old.isna().any():
        return old
    if old.dtype.kind == "O" and _holds_decimals(old):
        return _filled_decimals(old, new)
    if is_discrete and old.dtype.kind in "iu":
        limits = np.iinfo(getattr(old.dtype, "numpy_dtype", np.int64))
        fills = pd.Series(new)[old.isna()]
        if not np.any((fills % 1 > 0) | (fills < limits.min) | (fills > limits.max)):
            return old.fillna(fills.astype(old.dtype))
    if old.dtype.kind == "f":
        return pd.Series(new).astype(old.dtype)
    return pd.Series(new, dtype="Float64" if old.dtype.kind in "iu" else float)


def looks_numeric(distinct: Collection[str]) -> bool:
    """Whether half of these texts are like numbers."""
    return 2 * sum(bool(NUMBER_LIKE.fullmatch(x)) for x in distinct) >= len(distinct)


def holds_numbers(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in _NUMBERS
    return column.dtype.kind in "fiu" or column.dtype.type is decimal.Decimal


def are_long_ids(column: pd.Series) -> bool:
    """Return whether a column holds integers that a float would round."""
    given = column.dropna()
    if given.empty or pd.api.types.infer_dtype(given) != "integer":
        return False
    long = given[np.abs(given.to_numpy(float)) >= MAX_EXACT]
    return any(int(float(x)) != x for x in long.tolist())


def has_numbers_as_text(column: pd.Series) -> bool:
    """Return whether text looks numeric, and has holes that would be left."""
    is_text = column.dtype == object or column.dtype.type is str
    if not (is_text and column.isna().any()) or holds_numbers(column):
        return False
    typed = column.dropna().astype(str).unique()
    return len(typed) > 0 and looks_numeric(typed)


def _holds_decimals(column: pd.Series) -> bool:
    is_typed = column.dtype.type is decimal.Decimal
    return is_typed or pd.api.types.infer_dtype(column) == "decimal"


def _filled_decimals(old: pd.Series, new: np.ndarray) -> pd.Series:
    """Fill a column of decimals, with as many places as it has."""
    cells, is_hole = old.to_numpy(object, copy=True), old.isna().to_numpy()
    places = max((-x.as_tuple().exponent for x in cells[~is_hole]), default=0)
    places = getattr(getattr(old.dtype, "pyarrow_dtype", None), "scale", places)
    cells[is_hole] = [
        None if np.isnan(x) else decimal.Decimal(f"{x:.{max(places, 0)}f}")
        for x in new[is_hole]
    ]
    # A fill can have more digits than an Arrow type allows.
    with contextlib.suppress(ValueError):
        return pd.Series(cells, dtype=old.dtype)
    return pd.Series(cells, dtype=object)
