"""Rows that sum up others, such as totals, subtotals and averages. They are no data."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn

_TOTAL = re.compile(
    r"\b((sub-?)?total(s|es?)?|totaal|sum|\w*summe|summa|somme|suma|\w*gesamt|итого"
    r"|всего|合計|合计|总计|小計|小计)\b",
    re.IGNORECASE,
)
# These words and the statistics below have other meanings too, as SD and MIN do. So
# they count only above or below all the data, or beside a total.
_OVERALL = re.compile(r"\b(all|overall)\b", re.IGNORECASE)
_MEAN = r"averages?|avg|means?|moyenne|mittelwert|durchschnitt|promedio|среднее|平均"
# Each name of a statistic, and how to compute it from the rows that it sums up.
_STATISTICS = {
    _MEAN: np.mean,
    r"medians?": np.median,
    r"min|minimum": np.min,
    r"max|maximum": np.max,
    r"sd|std|stdev|std\.? ?dev|standard deviation": lambda x: np.std(x, ddof=1),
}
_STATISTIC = re.compile(rf"\b({'|'.join(_STATISTICS)})\b", re.IGNORECASE)
_GIVEN_NAMES = ("max", "min")
# A looser match would catch more coarsely rounded totals, and more coincidences.
_RTOL = 1e-3
# A statistic may be off by this many standard deviations of its rows: it was rounded,
# and may have been taken before the holes were made. More would catch rows of data.
_STATISTIC_TOL = 0.02
# A row that is not called a total needs this many sums, each of this many terms. With
# fewer, small tables of whole numbers would have totals by chance.
_MIN_SUMS, _MIN_TERMS = 2, 3
# A hole may hide this many times its column's largest value. More would catch the
# totals of very skewed columns, and more rows that are merely large.
_MAX_HIDDEN = 2
# A longer text is a description, and no name.
_MAX_NAME_LENGTH = 60
# A word that names this many rows, or this share of them, is a level and no summary.
_MAX_NAMED, _MAX_NAMED_SHARE = 2000, 0.4


def summary_rows(name: str, frame: pd.DataFrame, numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that sum up others, which a warning names."""
    is_summary = np.zeros(len(frame), bool)
    if not frame.attrs.get("totals", True) or len(frame) < _MIN_TERMS:
        return is_summary
    named = _named_rows(frame)
    others = np.delete(numbers, list(named), axis=0)
    # Named rows that follow each other sum up the same rows.
    places = np.array(sorted(named), int)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if named else []
    starts = [0, *(run[-1] + 1 for run in runs)]
    ends = [*(run[0] for run in runs), len(frame)]
    levels: set[str] = set()  # labels that also name rows among the data
    for k, run in enumerate(runs):
        is_outer = run[0] == 0 or run[-1] == len(frame) - 1
        if not (is_outer or any(_TOTAL.search(_spaced(named[x])) for x in run)):
            levels |= {named[x] for x in run}
            continue
        parts = [numbers[starts[x] : ends[x]] for x in (k, k + 1)] + [others]
        for row in run:
            is_summary[row] = any(_sums_up(numbers[row], x, named[row]) for x in parts)
    is_summary[[k for k, label in named.items() if label in levels]] = False
    # Max may be the best pupil, so an extreme counts only beside another summary.
    if (
        is_summary.sum() == 1
        and named[int(is_summary.argmax())].lower() in _GIVEN_NAMES
    ):
        is_summary[:] = False
    rest = np.flatnonzero(~is_summary)
    is_summary[rest[_unnamed_totals(numbers[rest])]] = True
    if is_summary.any():
        k = int(is_summary.argmax())
        label = named.get(k, str(frame.index[k])).strip()
        more = f" So do {is_summary.sum() - 1:,} more." * bool(is_summary.sum() > 1)
        outer = {0: "The first row", len(frame) - 1: "The last row"}
        place = outer.get(k, f"Row {k + 1:,}")
        warn(
            f"{place} of {name}, {label!r}, holds the sums of the columns or the "
            f"like, so it is neither fitted nor filled.{more} If it is data, set the "
            'DataFrame\'s attrs["totals"] to False, or pass --no-totals.'
        )
    return is_summary


def is_called_total(labels: Iterable[object]) -> bool:
    texts = (_spaced(x) for x in labels if isinstance(x, str | tuple))
    return any(_TOTAL.search(x) or _OVERALL.search(x) for x in texts)


def holds_sums(row: np.ndarray, others: np.ndarray, is_called_so: bool) -> bool:
    """Return whether a row holds the sums of the others.

    Only most of its cells must, since rates and years have no sensible sum.
    """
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


def _named_rows(frame: pd.DataFrame) -> dict[int, str]:
    """Return the label of each row that is called a total or a statistic."""
    texts = [frame.iloc[:, k] for k, x in enumerate(frame.dtypes) if x.kind == "O"]
    named: dict[int, str] = {}
    for cells in (*texts[::-1], frame.index.to_flat_index()):
        labels = [x if isinstance(x, str | tuple) else None for x in cells.tolist()]
        found = {x for x in set(labels) if x and _is_summary_name(str(x))}
        rows = {k: str(x) for k, x in enumerate(labels) if x in found} if found else {}
        if len(rows) <= min(_MAX_NAMED, _MAX_NAMED_SHARE * len(frame) + 1):
            named |= rows
    return named


def _spaced(label: object) -> str:
    return str(label).replace("_", " ")


def _is_summary_name(label: str) -> bool:
    return len(label) <= _MAX_NAME_LENGTH and _statistic(label) is not None


def _statistic(label: str) -> str | None:
    """Return the key in `_STATISTICS` of the one that a label names.

    A row that is called a total may hold means.
    """
    if not (found := _STATISTIC.search(_spaced(label))):
        return _MEAN if is_called_total([label]) else None
    return next(x for x in _STATISTICS if re.fullmatch(x, found[1], re.IGNORECASE))


def _sums_up(row: np.ndarray, others: np.ndarray, label: str) -> bool:
    """Return whether a row is the total or the statistic that its label names."""
    if is_called_total([label]) and holds_sums(row, others, True):
        return True
    if (key := _statistic(label)) is None or len(others) < _MIN_TERMS:
        return False
    fits = []
    for value, column in zip(row, others.T, strict=True):
        known = column[np.isfinite(column)]
        if np.isfinite(value) and len(known) > 1 and (spread := known.std()) > 0:
            hidden = 3 * np.sqrt(len(column) - len(known)) / len(column)
            error = abs(value - _STATISTICS[key](known))  # type: ignore[operator]
            fits.append(error <= (_STATISTIC_TOL + hidden) * spread + _rounding(value))
    return bool(2 * sum(fits) > len(fits) > 0)


def _rounding(value: float) -> float:
    """Return half a unit of a value's last decimal."""
    return 0.5 * 10.0 ** -next((k for k in range(4) if round(value, k) == value), 9)


def _unnamed_totals(numbers: np.ndarray) -> np.ndarray:
    """Return the positions of a first or last total, or of subtotals, by value alone.

    Subtotals must divide the whole table, but for a grand total after them.
    """
    found, start, count = [], 0, len(numbers)
    while (k := _next_subtotal(numbers[start:])) is not None:
        found.append(start + k)
        start += k + 1
    if found and start == count - 1:
        if holds_sums(numbers[-1], np.delete(numbers[:-1], found, axis=0), True):
            return np.array([*found, start])
    elif found and start == count:
        return np.array(found)
    for k, others in ((count - 1, numbers[:-1]), (0, numbers[1:])):
        if len(others) and holds_sums(numbers[k], others, False):
            return np.array([k])
    return np.zeros(0, int)


def _next_subtotal(numbers: np.ndarray) -> int | None:
    """Return the first row that holds the sums of those before it, within a limit."""
    for length in (64, 4096):
        part = numbers[:length]
        with np.errstate(over="ignore", invalid="ignore"):
            sums = np.nancumsum(part[:-1], axis=0)
            is_sum = np.isclose(part[1:], sums, rtol=_RTOL, atol=0) & (sums != 0)
        for k in np.flatnonzero(is_sum.sum(axis=1) >= _MIN_SUMS)[:20] + 1:
            if holds_sums(part[k], part[:k], False):
                return int(k)
    return None
