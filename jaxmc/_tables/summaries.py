"""A row that holds the sums of the others, and so is no observation."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn

_LABEL = re.compile(
    r"\b(total(s|es?)?|totaal|sum|summe|summa|somme|suma|\w*gesamt|all|overall|итого"
    r"|всего|合計|合计|总计)\b",
    re.IGNORECASE,
)
# A looser match would catch more coarsely rounded totals, and more coincidences.
_RTOL = 1e-3
# A row that is not called a total needs this many sums, each of this many terms. With
# fewer, small tables of whole numbers would have totals by chance.
_MIN_SUMS, _MIN_TERMS = 2, 3
# A hole may hide this many times its column's largest value. More would catch the
# totals of very skewed columns, and more rows that are merely large.
_MAX_HIDDEN = 2


def totals_row(name: str, frame: pd.DataFrame, numbers: np.ndarray) -> int | None:
    """The position of a last or first row of totals, which a warning names."""
    if not frame.attrs.get("totals", True) or len(frame) < _MIN_TERMS:
        return None
    for k, others in ((len(frame) - 1, numbers[:-1]), (0, numbers[1:])):
        labels = (frame.index[k], *frame.iloc[k : k + 1].to_numpy(object)[0])
        if holds_sums(numbers[k], others, is_called_total(labels)):
            label = str(frame.index[k]).strip()
            warn(
                f"The {'last' if k else 'first'} row of {name}, {label!r}, holds the "
                "sums of the columns, so it is neither fitted nor filled. If it is "
                'data, set the DataFrame\'s attrs["totals"] to False, or pass '
                "--no-totals."
            )
            return k
    return None


def is_called_total(labels: Iterable[Any]) -> bool:
    return any(_LABEL.search(str(x)) for x in labels if isinstance(x, str | tuple))


def holds_sums(row: np.ndarray, others: np.ndarray, is_called_so: bool) -> bool:
    """Most of its cells must fit, since rates and years have no sensible sum."""
    sizes = np.nan_to_num(np.abs(others))
    terms, largest = np.sum(sizes > 0, axis=0), sizes.max(axis=0, initial=0)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.nansum(others, axis=0)
        is_sum = np.isclose(row, sums, rtol=_RTOL, atol=0) & (terms > 1) & (sums != 0)
        # A total may include the values that are missing from its column.
        hidden = _MAX_HIDDEN * largest * np.isnan(others).sum(axis=0)
        is_above = (sums < row) & (row <= sums + hidden) & ~(others < 0).any(axis=0)
    fits, given = is_sum | (is_above & (terms > 1)), np.sum(np.abs(row) > 0)
    # Small whole numbers often add up to one of them by chance.
    is_large = np.abs(row) > largest
    if is_called_so:
        stands_out = is_large.any() or is_sum.sum() >= max(given, _MIN_SUMS)
        return bool(2 * fits.sum() >= given > 0 and stands_out)
    is_exact = is_sum & is_large & (terms >= _MIN_TERMS)
    return bool(2 * fits.sum() > given and is_exact.sum() >= _MIN_SUMS)
