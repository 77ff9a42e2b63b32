"""Codes such as −999 or 99, which may mark a missing value or may be data.

A wrong guess does harm either way, so a value that looks like one stops the fit.
"""

import shlex

import numpy as np
import pandas as pd

from jaxmc._tables.domains import Domain
from jaxmc._tables.entries import Entries
from jaxmc._tables.extremes import repeated_extremes

_NINES = 10.0 ** np.arange(2, 13) - 1
# What questionnaires, instruments and programs write in place of a value. The first
# kind is seldom a measurement, so one cell is enough. The second has to repeat.
_PLAIN_CODES = np.r_[
    _NINES[1:], -_NINES, 999.9, 999.99, -99.9, -99.99, -999.9, -999.99, -999.25, 9999.9,
    -9999.9, -888, -8888, -777, -7777, -998, -9998, -32767, -32768, 1e20, 1e30, -1e30,
]  # fmt: skip
_SHORT_CODES = np.r_[
    99, 98, 97, 88, 77, 998, 997, 888, 777, 9998, 9997, 8888, 7777, 99.9, 99.99, 32767,
    65535, -9, -8, -7, -1, -2, -3, -66, -77, -88, -97, -98,
]  # fmt: skip
_CODES = np.union1d(_PLAIN_CODES, _SHORT_CODES)
_CODES = np.union1d(_CODES, _CODES.astype(np.float32))
# With fewer other values, a gap arises by chance.
_MIN_OTHERS = 5
# A code lies this many times the range of the other values beyond them. One that occurs
# the given number of times may be nearer. Lower limits would refuse more long tails.
_GAP, _GAP_IF_FREQUENT, _FREQUENT = 2.0, 0.5, 5
# Below values that are never negative, it need only be this far from them.
_NEGATIVE_GAP = 5
# The codes that an error lists, which keeps it to a few lines.
_MAX_LISTED = 6


def refuse_codes(entries: Entries, is_pooled: bool) -> None:
    """Raise an error if a column, or the pool of all of them, seems to hold codes."""
    groups = entries.cols * (not is_pooled)
    distinct, counts = np.unique(
        entries.values[np.isin(entries.values, _CODES)], return_counts=True
    )
    is_plain = np.isin(distinct.astype(np.float32), _PLAIN_CODES.astype(np.float32))
    eligible = distinct[is_plain | (counts > 1)]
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
    _refuse(entries.subset(is_code), is_pooled)


def refuse_codes_outside(entries: Entries, domain: Domain) -> None:
    """Raise an error if new rows hold a code that lies outside the fit's domain."""
    low, high = domain.low[entries.cols], domain.high[entries.cols]
    width = np.where(np.isfinite(high - low), high - low, 0)
    beyond = np.maximum(low - entries.values, entries.values - high)
    is_far = beyond > np.maximum(width, _NEGATIVE_GAP)
    if (is_code := is_far & np.isin(entries.values, _CODES)).any():
        raise ValueError(
            f"The new cell {entries.describe(int(is_code.argmax()))} lies far outside "
            f"its column's domain, and looks like a code ({is_code.sum():,} in all). "
            "If it marks a hole, replace it by NaN, or name it with --missing. If it "
            'is data, fit again with columns="real" (--column real).'
        )


def _codes_in(values: np.ndarray, eligible: np.ndarray) -> list[float]:
    """Return the eligible values at either end that stand apart from all the others."""
    distinct, counts = np.unique(values, return_counts=True)
    others = distinct[~np.isin(distinct, eligible) | (np.abs(distinct) < 4)]
    if not len(others):
        return []
    is_inside = (others[0] <= distinct) & (distinct <= others[-1])
    if counts[is_inside].sum() < _MIN_OTHERS:
        return []
    width = max(others[-1] - others[0], 1.0 * (len(others) == 1))
    gaps = np.maximum(others[0] - distinct, distinct - others[-1])
    is_code = gaps > np.where(counts >= _FREQUENT, _GAP_IF_FREQUENT, _GAP) * width
    is_code &= gaps >= _NEGATIVE_GAP
    if others[0] >= 0:
        is_code |= (distinct < 0) & (gaps >= _NEGATIVE_GAP)
    # A −1 under many values is a code if it is commoner than any of them.
    signed = distinct[(distinct < 0) & ~is_code]
    if len(others) > 20 and len(signed) and np.isin(signed, (-1, -2, -3)).all():
        most = counts[distinct > 0].max(initial=0)
        is_code |= np.isin(distinct, signed) & (counts > max(most, _FREQUENT))
    return distinct[is_code].tolist()


def _refuse(found: Entries, is_pooled: bool) -> None:
    if not len(found.values):
        return
    codes = [f"{x:.12g}" for x in np.unique(found.values).astype(float)[:_MAX_LISTED]]
    label = found.col_ids[found.cols[:1]].tolist()[0]
    more = len(np.unique(found.cols)) - 1
    where = f"Column {label!r}{f' and {more:,} more' * (more > 0)}"
    as_data = 'columns="number" (--column number)'
    if not (is_pooled or more):
        flag = shlex.quote(f"{label}=number")
        as_data = f'columns={{{label!r}: "number"}} (--column {flag})'
    flags = " ".join(f"--missing={x}" for x in codes)
    raise ValueError(
        f"{'The values' if is_pooled else where}: {', '.join(codes)} "
        f"{'lie' if len(codes) > 1 else 'lies'} far from the other values, and may "
        f"mark missing cells ({len(found.values):,} in all). To make holes of them, "
        f"pass missing_values=[{', '.join(codes)}] ({flags}). To fit them as data, "
        f"pass {as_data}."
    )
