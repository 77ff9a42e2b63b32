"""The simple estimates that a fit has to beat."""

import numpy as np
import pandas as pd

from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling


def baseline_estimates(
    train: Entries, wanted: Entries, scaling: ColumnScaling, is_table: bool
) -> dict[str, np.ndarray]:
    """Each baseline's estimate of the wanted cells. All values are standardised."""
    estimates = {
        "column means": _means(train.cols, train.values, wanted.cols),
        "row means": _means(train.rows, train.values, wanted.rows),
    }
    if is_table and (positions := _positions(train.row_ids)) is not None:
        known = train.cols, positions[train.rows], train.values
        found = _interpolate(*known, wanted.cols, positions[wanted.rows])
        estimates["interpolation down columns"] = found
    if is_table and (positions := _positions(train.col_ids)) is not None:
        # Neighbouring columns share their unit, so this is done in that unit.
        raw = scaling.centre[train.cols] + scaling.scale[train.cols] * train.values
        known = train.rows, positions[train.cols], raw
        found = _interpolate(*known, wanted.rows, positions[wanted.cols])
        found = (found - scaling.centre[wanted.cols]) / scaling.scale[wanted.cols]
        estimates["interpolation along rows"] = found
    fallback = estimates["column means"]
    return {name: np.where(np.isnan(x), fallback, x) for name, x in estimates.items()}


def _means(groups: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    means = pd.Series(values).groupby(groups).mean()
    return means.reindex(wanted, fill_value=values.mean()).to_numpy()


def _positions(labels: pd.Index) -> np.ndarray | None:
    """Where the labels lie, from 0 to ½, if they are numbers or dates in order."""
    if len(labels) < 3 or labels.equals(pd.RangeIndex(len(labels))):
        return None
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    text = pd.Series(labels.astype(str))
    positions = pd.to_numeric(text, errors="coerce")
    if positions.isna().any():
        dates = pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True)
        positions = (dates - dates.min()).dt.total_seconds()
    steps = np.diff(x := positions.to_numpy(float))
    is_ordered = np.isfinite(x).all() and ((steps > 0).all() or (steps < 0).all())
    return (x - x.min()) / (2 * np.ptp(x)) if is_ordered else None


def _interpolate(
    lines: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    wanted_lines: np.ndarray,
    wanted_positions: np.ndarray,
) -> np.ndarray:
    """Linear within each line, and flat beyond its ends; NaN in an empty line."""
    # With the lines laid end to end, one call serves them all.
    at = lines + positions
    ends = pd.Series(at).groupby(lines).agg(["min", "max"]).reindex(wanted_lines)
    wanted = np.clip(wanted_lines + wanted_positions, *ends.to_numpy().T)
    order = np.argsort(at)
    return np.where(
        np.isnan(wanted), np.nan, np.interp(wanted, at[order], values[order])
    )
