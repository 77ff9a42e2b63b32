"""A fit's error on held-out cells, beside those of the simple estimates to beat."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._methods.losses import Loss
from jaxmc._methods.offsets import offsets_alone
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling
from jaxmc._tables.times import spelled_values


class HeldOutErrors(NamedTuple):
    """What a method estimated for cells that it had not seen. All is standardised."""

    # The cells in parts, each after the entries that a baseline may know for it.
    parts: list[tuple[Entries, Entries]]
    estimates: np.ndarray  # of the parts' cells in turn, before any link of the loss
    importance: np.ndarray  # of each of those, with a mean of 1
    # If the method saw those cells' rows with further holes: such rows, and the cells.
    # Baselines that read a cell's row get the same.
    in_rows: tuple[Entries, Entries] | None = None

    @property
    def values(self) -> np.ndarray:
        return np.concatenate([wanted.values for _, wanted in self.parts])

    def rmse(self, estimates: np.ndarray) -> float:
        """Return the root mean square error of other estimates of the same cells."""
        errors = estimates - self.values
        largest = np.abs(errors).max() or 1.0  # lest the squares overflow
        return float(
            largest * np.sqrt(np.mean(self.importance * (errors / largest) ** 2))
        )


def score(
    held_out: HeldOutErrors, loss: Loss, scaling: ColumnScaling, is_table: bool
) -> tuple[float, dict[str, float]]:
    """Return the fit's held-out RMSE, and each baseline's by its name."""
    parts = [baseline_estimates(*part, scaling, is_table) for part in held_out.parts]
    found = {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
    if held_out.in_rows is not None and len(held_out.in_rows[0].values):
        again = baseline_estimates(*held_out.in_rows, scaling, is_table)
        found |= {name: x for name, x in again.items() if "column" not in name}
    baselines = {name: held_out.rmse(x) for name, x in found.items()}
    return held_out.rmse(loss.recorded(loss.mean(held_out.estimates))), baselines


def baseline_estimates(
    train: Entries, wanted: Entries, scaling: ColumnScaling, is_table: bool
) -> dict[str, np.ndarray]:
    """Return each baseline's estimate of the wanted cells, in standardised units."""
    means = _means(train.cols, train.values, np.arange(train.shape[1]))
    # Scaled columns were centred with the wanted cells, which would give those away.
    centres = means * (scaling.scale != 1).any()
    centred = train._replace(values=train.values - centres[train.cols])
    row_means = _means(train.rows, centred.values, wanted.rows)
    estimates = {
        "offsets alone": centres[wanted.cols] + offsets_alone(centred, wanted),
        "column means": means[wanted.cols],
        "row means": centres[wanted.cols] + row_means,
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
    """Return the mean of each wanted group, or that of all values if it has none."""
    size = max(groups.max(initial=0), wanted.max(initial=0)) + 1
    counts, sums = (np.bincount(groups, x, size)[wanted] for x in (None, values))
    return np.where(counts > 0, sums / np.maximum(counts, 1), values.mean())


def _positions(labels: pd.Index) -> np.ndarray | None:
    """Return the labels' places from 0 to ½, if they are ordered numbers or dates."""
    if len(labels) < 3 or labels.equals(pd.RangeIndex(len(labels))):
        return None
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    positions = spelled_values(labels)
    if positions.dtype.kind == "M":
        positions = (positions - positions.min()).dt.total_seconds()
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
