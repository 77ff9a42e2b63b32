"""Codes such as −999 or 99, which may mark a missing value or may be data.

A wrong guess does harm either way, so a value that looks like one stops the fit.
"""

import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._tables.domains import Domain
from jaxmc._tables.dtypes import as_matrix, holds_numbers
from jaxmc._tables.entries import Entries
from jaxmc._tables.extremes import repeated_extremes
from jaxmc._tables.ids import text_id

# The numbers that mark holes: by column, and under None those of all columns.
Codes = Mapping[Any, tuple[float, ...]]

_NINES = 10.0 ** np.arange(2, 13) - 1
# What questionnaires, instruments and programs write in place of a value. The first
# kind is seldom a measurement, so one cell is enough. The second has to repeat.
_PLAIN_CODES = np.r_[
    _NINES[1:], -_NINES, 999.9, 999.99, -99.9, -99.99, -999.9, -999.99, -999.25, 9999.9,
    -9999.9, -888, -8888, -777, -7777, -998, -9998, -32767, -32768, 1e20, 1e30, -1e30,
]  # fmt: skip
_SHORT_CODES = np.r_[
    99, 98, 97, 88, 77, 998, 997, 888, 777, 9998, 9997, 8888, 7777, 99.9, 99.99, 32767,
    96, 95, 996, 995, 65535, -66, -77, -88, -97, -98, *range(-9, 0),
]  # fmt: skip
_CODES = np.union1d(_PLAIN_CODES, _SHORT_CODES)
_CODES = np.union1d(_CODES, _CODES.astype(np.float32))
# With fewer other values, a gap arises by chance.
_MIN_OTHERS = 5
# A code lies this many times the range of the other values beyond them. One that occurs
# the given number of times may be nearer. Lower limits would refuse more long tails.
_GAP, _GAP_IF_FREQUENT, _FREQUENT = 2.0, 0.5, 5
# Its distance is at least this share of their size, so that the year 99 is data.
_RELATIVE_GAP = 0.25
# Below values that are never negative, it need only be this far from them.
_NEGATIVE_GAP = 5
# The codes that an error lists, which keeps it to a few lines.
_MAX_LISTED = 6


def as_codes(option: Any) -> Codes:
    """Check the option ``missing_values``, and spell its columns as text."""
    given = option if isinstance(option, Mapping) else {None: option}
    arrays = {k: np.ravel(x) for k, x in given.items() if x is not None}
    if any(x.dtype.kind not in "fiu" for x in arrays.values()):
        raise ValueError(f"missing_values must be numbers, but is {option!r}.")
    return {
        None if k is None else text_id(k): tuple(x.astype(float).tolist())
        for k, x in arrays.items()
        if len(x)
    }


def common_codes(codes: Codes) -> tuple[float, ...]:
    """Return the codes of a list of entries or a sparse matrix."""
    if set(codes) - {None}:
        raise ValueError("Only a table has missing_values by column. Pass a list.")
    return codes.get(None, ())


def without_codes(
    frame: pd.DataFrame, codes: Codes, is_kept: np.ndarray
) -> pd.DataFrame:
    """Make holes of the codes. The common ones stay in the columns that are kept."""
    result = frame.copy(deep=False)
    for k, label in enumerate(frame.columns if codes else ()):
        own = codes.get(text_id(label), ()) + (
            () if is_kept[k] else codes.get(None, ())
        )
        if not own or (column := frame.iloc[:, k]).dtype.kind == "b":
            continue
        # A float32 column holds its code rounded.
        own += tuple(np.array(own, np.float32).tolist())
        if holds_numbers(column):
            is_code = np.isin(as_matrix(column.to_frame())[:, 0], own)
        else:
            is_code = column.astype(object).isin(own).to_numpy()
        if is_code.any():
            result.isetitem(k, column.mask(is_code).array)
    return result


def refuse_codes(entries: Entries, is_pooled: bool) -> None:
    """Raise an error if a column, or the pool of all of them, seems to hold codes."""
    groups = entries.cols * (not is_pooled)
    distinct, counts = np.unique(
        entries.values[np.isin(entries.values, _CODES)], return_counts=True
    )
    eligible = distinct[_are_plain(distinct) | (counts > 1)]
    # Real extremes repeat too, as doses and top codes do, but seldom below zero.
    if entries.values.min(initial=0) <= -_NEGATIVE_GAP:
        found = repeated_extremes(entries.values, groups)
        eligible = np.r_[eligible, [x for x in found if x < 0 and x % 1 == 0]]
    if not len(eligible):
        return
    suspects = np.isin(groups, groups[np.isin(entries.values, eligible)])
    is_code = np.zeros(len(groups), bool)
    cells = pd.Series(entries.values)[suspects]
    for _, column in cells.groupby(groups[suspects]):
        codes = _codes_in(column.to_numpy(), eligible)
        is_code[column.index[column.isin(codes)]] = True
    if is_code.any():
        is_ambiguous = np.isin(entries.values[~is_code], entries.values[is_code]).any()
        _refuse(entries.subset(is_code), is_pooled, bool(is_ambiguous))


def code_limits(
    entries: Entries, domain: Domain, is_pooled: bool, is_vouched: np.ndarray
) -> np.ndarray:
    """Return for each column the nearest codes, below and above, that lie too far out.

    ``is_vouched`` marks the columns whose values the user has called data.
    """
    ends = np.tile([entries.values.min(), entries.values.max()], (len(domain.low), 1))
    if not is_pooled:
        own = pd.Series(entries.values).groupby(entries.cols).agg(["min", "max"])
        ends[own.index] = own.to_numpy()
    signs, bounds = np.array([-1, 1]), np.column_stack(domain[:2])
    width, span = np.diff(ends), np.nan_to_num(np.diff(bounds), posinf=0)
    is_bounded = np.isfinite(bounds)
    gaps = np.maximum(np.where(is_bounded, span, _GAP * width), _NEGATIVE_GAP)
    limits = np.maximum(signs * ends, np.where(is_bounded, signs * bounds, -np.inf))
    limits += gaps
    limits[np.flatnonzero(is_vouched)] = np.inf
    # Rounded out to a code, they do not tell the extremes of the data.
    for side, sign in enumerate(signs):
        codes = np.r_[np.sort(sign * _CODES), np.inf]
        limits[:, side] = (
            sign * codes[codes[:-1].searchsorted(limits[:, side], "right")]
        )
    return limits


def refuse_new_codes(entries: Entries, domain: Domain, limits: np.ndarray) -> None:
    """Raise an error if new rows hold a code at or beyond the fit's `code_limits`."""
    values, (low, high) = entries.values, limits[entries.cols].T
    is_outside = values != domain.clip(values, entries.cols)
    is_code = ((values <= low) | (values >= high)) & np.isin(values, _CODES)
    is_code[is_code] = is_outside[is_code] | _are_plain(values[is_code])
    if is_code.any():
        raise ValueError(
            f"The new cell {entries.describe(int(is_code.argmax()))} lies far from "
            f"the values of the fit, and looks like a code ({is_code.sum():,} in all). "
            "If it marks a hole, replace it by NaN, or name it with --missing. If it "
            'is data, fit again with columns="number" (--column number).'
        )


def _are_plain(codes: np.ndarray) -> np.ndarray:
    return np.isin(codes.astype(np.float32), _PLAIN_CODES.astype(np.float32))


def _codes_in(values: np.ndarray, eligible: np.ndarray) -> list[float]:
    """Return the eligible values at either end that stand apart from all the others."""
    distinct, counts = np.unique(values, return_counts=True)
    # A rare 97 must not shield a frequent 99.
    is_suspect = np.isin(distinct, eligible) | np.isin(distinct, _CODES)
    others = distinct[~is_suspect | (np.abs(distinct) < 7)]
    # Prices may all end in 9.
    if not len(others) or (len(distinct) > 3 and (distinct % 10 == 9).all()):
        return []
    is_inside = (others[0] <= distinct) & (distinct <= others[-1])
    if counts[is_inside].sum() < _MIN_OTHERS:
        return []
    width = max(others[-1] - others[0], 1.0 * (len(others) == 1))
    gaps = np.maximum(others[0] - distinct, distinct - others[-1])
    is_code = gaps > np.where(counts >= _FREQUENT, _GAP_IF_FREQUENT, _GAP) * width
    is_code &= gaps >= max(_NEGATIVE_GAP, _RELATIVE_GAP * np.abs(others).min())
    if others[0] >= 0:
        is_code |= (distinct < 0) & (gaps >= _NEGATIVE_GAP)
    # A −1 under many values is a code if it is commoner than any of them.
    signed = distinct[(distinct < 0) & ~is_code]
    if len(others) > 20 and len(signed) and np.isin(signed, (-1, -2, -3)).all():
        most = counts[distinct > 0].max(initial=0)
        # Among fractions, a whole number repeats less by chance.
        is_odd = (counts > max(most, _FREQUENT)) | ((counts > 2) & (others % 1).any())
        is_code |= np.isin(distinct, signed) & is_odd
    if not np.isin(distinct[is_code], eligible).any():
        return []
    return distinct[is_code].tolist()


def _refuse(found: Entries, is_pooled: bool, is_ambiguous: bool) -> None:
    """Raise the error that names these codes, and how to make holes or data of them.

    ``is_ambiguous`` says that other columns hold the same numbers as data.
    """
    codes = [f"{x:.12g}" for x in np.unique(found.values).astype(float)[:_MAX_LISTED]]
    label = found.col_ids[found.cols[:1]].tolist()[0]
    more = len(np.unique(found.cols)) - 1
    where = f"Column {label!r}{f' and {more:,} more' * (more > 0)}"
    as_data = 'columns="number" (--column number)'
    if not (is_pooled or more):
        flag = shlex.quote(f"{label}=number")
        as_data = f'columns={{{label!r}: "number"}} (--column {flag})'
    as_holes = f"[{', '.join(codes)}]"
    flags = " ".join(f"--missing={x}" for x in codes)
    if is_ambiguous:
        as_holes = f"{{{label!r}: {as_holes}{', ...' * (more > 0)}}}"
        flags = " ".join(f"--missing {shlex.quote(f'{label}={x}')}" for x in codes)
    raise ValueError(
        f"{'The values' if is_pooled else where}: {', '.join(codes)} "
        f"{'lie' if len(codes) > 1 else 'lies'} far from the other values, and may "
        f"mark missing cells ({len(found.values):,} in all). To make holes of them, "
        f"pass missing_values={as_holes} ({flags}). To fit them as data, "
        f"pass {as_data}."
    )
