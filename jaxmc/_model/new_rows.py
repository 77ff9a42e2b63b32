"""New rows, solved against the columns' factors.

At the optimum, λ‖RXC‖* is ½λ(‖RA‖² + ‖CB‖²) with X = ABᵀ. So each row of A, with its
offset, solves a ridge regression on B. A training row gets its own fit back.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._model.entries import Entries
from jaxmc._model.scaling import ColumnScaling
from jaxmc._model.sides import NO_BLOCK, FittedAxis, make_axis

# Entries of the design matrices solved at once: memory, for fewer Python calls.
_CHUNK = 2**22


class RowPenalty(NamedTuple):
    """A row with c entries has λR² = intercept + slope · c."""

    intercept: float
    slope: float
    offset_variance: float  # 1 / γ; zero where there are no offsets


def solve_rows(
    entries: Entries, cols: FittedAxis, scaling: ColumnScaling, penalty: RowPenalty
) -> FittedAxis:
    """``entries`` are sorted by row, and number their columns as ``cols`` does."""
    n_rows = len(entries.row_ids)
    entries = entries.subset(cols.blocks[entries.cols] != NO_BLOCK)
    # A row that spans several blocks counts as part of the largest.
    blocks = np.full(n_rows, len(cols.blocks))
    np.minimum.at(blocks, entries.rows, cols.blocks[entries.cols])
    observed_counts = np.bincount(entries.rows, minlength=n_rows)

    entries = scaling.standardised(entries)
    counts = np.bincount(entries.rows, minlength=n_rows)
    starts = np.cumsum(counts) - counts
    targets = entries.values - cols.offsets[entries.cols]
    features = np.column_stack([cols.factors, np.ones(len(cols.factors))])
    solved = np.zeros((n_rows, features.shape[1]))
    # Rows of one length are solved together.
    order = np.argsort(counts, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
        if (count := counts[group[0]]) == 0:
            continue
        variances = np.full(
            features.shape[1], 1 / (penalty.intercept + penalty.slope * count)
        )
        prior_std = np.sqrt(np.append(variances[:-1], penalty.offset_variance))
        for rows in np.array_split(
            group, len(group) * count * len(prior_std) // _CHUNK + 1
        ):
            at = starts[rows, None] + np.arange(count)
            design = features[entries.cols[at]] * prior_std
            solved[rows] = prior_std * _ridge(design, targets[at][..., None])[..., 0]
    blocks = np.where(observed_counts > 0, blocks, NO_BLOCK)
    return make_axis(
        entries.row_ids, solved[:, :-1], solved[:, -1], observed_counts, blocks
    )


def _ridge(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """argmin ‖design · x − target‖² + ‖x‖², through the smaller Gram matrix."""
    count, width = design.shape[1:]
    if count < width:
        return design.mT @ np.linalg.solve(design @ design.mT + np.eye(count), target)
    return np.linalg.solve(design.mT @ design + np.eye(width), design.mT @ target)
