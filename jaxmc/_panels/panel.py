"""A long table as a checked panel of units by periods."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._methods.axes import NO_BLOCK, find_blocks
from jaxmc._tables.containers import as_frame
from jaxmc._tables.dtypes import as_matrix, holds_numbers
from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import folded, text_id, warn_of_twins
from jaxmc._tables.timelines import find_timeline, time_values

# Each of the hundreds of fits works on all cells.
MAX_CELLS = 5_000_000
_TREATMENTS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


class Names(NamedTuple):
    """The columns of the long table."""

    unit: Hashable
    time: Hashable
    outcome: Hashable
    treated: Hashable
    covariates: Sequence[Hashable] = ()


class Panel(NamedTuple):
    outcome: np.ndarray  # NaN where it is missing
    treated: np.ndarray
    covariates: np.ndarray  # a matrix for each
    units: pd.Index
    times: pd.Index
    places: np.ndarray  # of the times, on an even grid

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.outcome)


def read_panel(table: object, names: Names) -> Panel:
    frame = _columns(as_frame(table)[0], names)
    values = np.column_stack(
        [_numbers(frame[x]) for x in (names.outcome, *names.covariates)]
    )
    # A row without an outcome and its ids is a spacer.
    is_kept = frame[[names.unit, names.time]].notna().any(axis=1).to_numpy()
    is_kept = is_kept | ~np.isnan(values[:, 0])
    frame, values = frame[is_kept], values[is_kept]
    rows, units = _numbered_units(_ids(frame[names.unit]))
    cols, times, places = _numbered_times(_ids(frame[names.time]))
    if math.prod(shape := (len(units), len(times))) > MAX_CELLS:
        raise ValueError(
            f"{len(units):,} units and {len(times):,} times make more than "
            f"{MAX_CELLS:,} cells. Round the times to periods, or merge units."
        )

    def cell(k: int) -> str:
        return f"{_named(units, rows[k])} at {_named(times, cols[k])}"

    if (is_repeat := pd.Index(rows * shape[1] + cols).duplicated()).any():
        raise ValueError(
            f"There is more than one row for {cell(int(is_repeat.argmax()))} "
            f"({is_repeat.sum():,} repeats in all). Drop or average the repeats."
        )
    given = frame[names.treated]
    codes, distinct = pd.factorize(given)
    flags = np.array([*(_TREATMENTS.get(folded(x), -1) for x in distinct), np.nan])[
        codes
    ]
    if (is_bad := (flags < 0) | (np.isnan(flags) & ~np.isnan(values[:, 0]))).any():
        k = int(is_bad.argmax())
        found = "missing" if np.isnan(flags[k]) else repr(text_id(given.iloc[k]))
        raise ValueError(
            f"The treatment in column {names.treated!r} must be 0 or 1, but is {found} "
            f"for {cell(k)}. Make it 1 while a unit is under treatment, and else 0."
        )
    if (is_bad := np.isinf(values).any(axis=1)).any():
        raise ValueError(
            f"A value for {cell(int(is_bad.argmax()))} is infinite. If it is missing, "
            "make it NaN."
        )
    is_incomplete = np.isnan(values[:, 1:]).any(axis=1) & ~np.isnan(values[:, 0])
    if is_incomplete.any():
        warn(
            f"A covariate is missing for {cell(int(is_incomplete.argmax()))}, so that "
            f"outcome is left out ({is_incomplete.sum():,} such in all). To use it, "
            "fill the covariate first."
        )
        values[is_incomplete, 0] = np.nan
    cells = np.full((values.shape[1] + 1, *shape), np.nan)
    cells[:, rows, cols] = np.vstack([flags, values.T])
    # Through an absent row, a unit stays as it was.
    treated = pd.DataFrame(cells[0]).ffill(axis=1).to_numpy() == 1
    covariates = np.nan_to_num(cells[2:])
    panel = Panel(cells[1], treated, covariates, units, times, places)
    _check_design(panel, names)
    return panel


def estimable(known: np.ndarray) -> np.ndarray:
    """Return the cells whose unit and period a chain of ``known`` cells connects."""
    (i, j), (units, periods) = np.nonzero(known), map(pd.RangeIndex, known.shape)
    rows, cols = find_blocks(Entries(i, j, np.ones(len(i)), units, periods))
    return (rows[:, None] == cols) & (cols != NO_BLOCK)


def _columns(frame: pd.DataFrame, names: Names) -> pd.DataFrame:
    wanted = [*names[:4], *names.covariates]
    if len(set(wanted)) < len(wanted):
        raise ValueError(
            f"The unit, time, outcome, treatment and covariates must be different "
            f"columns, but are {wanted}."
        )
    levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    for name in wanted:
        if (count := sum(x == name for x in frame.columns)) != 1:
            raise ValueError(
                f"The table has {'more than one' if count else 'no'} column {name!r}. "
                f"Its columns are {list(frame.columns)[:30]}."
            )
    if frame.empty:
        raise ValueError("The table has no rows.")
    return frame[wanted]


def _numbers(column: pd.Series) -> np.ndarray:
    if not (holds_numbers(column) or pd.api.types.infer_dtype(column) == "boolean"):
        raise ValueError(
            f"Column {column.name!r} must hold numbers, but has dtype {column.dtype}. "
            "Convert it with pd.to_numeric or, for categories, pd.get_dummies."
        )
    return as_matrix(column.to_frame())[:, 0]


def _ids(column: pd.Series) -> pd.Series:
    if (is_missing := column.isna()).any():
        raise ValueError(
            f"Column {column.name!r} is missing in the row {is_missing.idxmax()}. "
            "Every outcome needs a unit and a time."
        )
    return column


def _numbered_units(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Sort the units as text, so that a file and a frame draw the same placebos."""
    codes, found = pd.factorize(column.astype(object))
    units = pd.Index(found.tolist(), name=column.name, tupleize_cols=False)
    warn_of_twins(units, 0)
    keys = [(len(x) if x.isdecimal() else math.inf, x) for x in map(text_id, units)]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return np.argsort(order)[codes], units[order]


def _numbered_times(column: pd.Series) -> tuple[np.ndarray, pd.Index, np.ndarray]:
    """Return each row's period, the times in order, and their places on a grid."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        codes, found = pd.factorize(column, sort=True)
        return codes, pd.Index(list(found), name=column.name), np.arange(len(found))
    codes, found = pd.factorize(column)
    times = pd.Index(list(found), name=column.name)
    if (values := time_values(times)).isna().any():
        raise ValueError(
            f"The times in column {column.name!r} must be numbers or dates such as "
            f"2024-01-31, but one is {times[int(values.isna().argmax())]!r}. Convert "
            "them, or make them an ordered Categorical."
        )
    # Two spellings of a time are one period.
    _, firsts, periods = np.unique(values, return_index=True, return_inverse=True)
    times = times[firsts]
    return periods[codes], times, find_timeline(times).places(times)


def _check_design(panel: Panel, names: Names) -> None:
    wanted, known = panel.observed & panel.treated, panel.observed & ~panel.treated
    if not wanted.any():
        raise ValueError(
            f"No row with an outcome is treated. Column {names.treated!r} must be 1 "
            "while a unit is under treatment."
        )
    if (is_bad := wanted.any(axis=1) & ~known.any(axis=1)).any():
        raise ValueError(
            f"There is no untreated period with an outcome for "
            f"{_listed(panel.units[is_bad])}, so its level without treatment is "
            f"unknown. Leave it out or, if column {names.treated!r} marks the treated "
            "group, make it 1 only from the start of the treatment."
        )
    if (is_bad := wanted.any(axis=0) & ~known.any(axis=0)).any():
        raise ValueError(
            f"There is no untreated unit with an outcome at "
            f"{_listed(panel.times[is_bad])}, so nothing shows what would have "
            "happened then. Leave those periods out."
        )
    if (is_bad := wanted & ~estimable(known)).any():
        row, col = np.argwhere(is_bad)[0]
        raise ValueError(
            f"No unit that is untreated at {_named(panel.times, col)} shares an "
            f"untreated period with {_named(panel.units, row)}, even through other "
            "units. Leave that unit or that period out."
        )


def _named(ids: pd.Index, position: int) -> str:
    return f"{ids.name} {text_id(ids[position])}"


def _listed(ids: pd.Index) -> str:
    more = f" and {len(ids) - 3:,} more" * (len(ids) > 3)
    return f"{ids.name} {', '.join(map(text_id, ids[:3]))}{more}"
