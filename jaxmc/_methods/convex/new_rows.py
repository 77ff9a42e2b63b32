"""New rows, solved against the columns' factors.

At the optimum, λ‖RXC‖* is ½λ(‖RA‖² + ‖CB‖²) with X = ABᵀ. So each row of A, with its
offset, solves a ridge regression on B, around the mean that its features give it. A
training row gets its own fit back.
"""

from typing import Any

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._methods.base import NO_BLOCK, FittedAxis, make_axis
from jaxmc._methods.convex.regression import Regression
from jaxmc._methods.gaussian.model import digest
from jaxmc._methods.pattern import pattern_features
from jaxmc._model.state import State
from jaxmc._tables.entries import Entries

# Reweighting ends at a smaller move, in logits, log rates or Huber's δ. That loss gains
# a digit in a few steps, and the others converge quadratically.
_TOL, _MAX_STEPS = 1e-7, 500
# A logit or a log rate moves at most this far in a step. More would reach large counts
# sooner, but can overshoot without end.
_MAX_MOVE = 1.5
# Entries whose factors are gathered at once: memory, for fewer Python calls.
_CHUNK = 2**15


@one_thread()
def solve_rows(entries: Entries, state: State, row_features: Any) -> FittedAxis:
    """``entries`` are sorted by row, and number their columns as the model does."""
    cols, prior, n_rows = state.cols, state.prior, len(entries.row_ids)
    state.loss.check(entries)
    entries, counts, blocks = _placed(entries, cols)
    standard = state.scaling.standardised(entries)

    unknown = np.append(state.rows.factors[-1], state.rows.offsets[-1])
    means = np.tile(unknown, (n_rows, 1))
    is_described = np.full(n_rows, prior.order is not None and counts.any())
    if prior.table is not None:
        from_table = prior.table.of(entries.row_ids, row_features)
        is_described |= ~np.isnan(from_table[:, -1])
        means += np.nan_to_num(from_table)
    if prior.pattern is not None:
        means += pattern_features(standard, 0) @ prior.pattern
    solved = _reweighted(standard, state, means) if len(standard.values) else means
    blocks = np.where(counts > 0, blocks, np.where(is_described, 0, NO_BLOCK))
    return make_axis(entries.row_ids, np.vstack([solved, unknown]), counts, blocks)


def condition_rows(entries: Entries, state: State, working: np.ndarray) -> State:
    """The state with these rows for its own, by the Gaussian method."""
    model, solved = state.table_model, state.solved
    assert model is not None and solved is not None
    _, counts, blocks = _placed(entries, state.cols)
    factors = state.rows.factors
    if digest(working) != solved.digest:
        factors, solved = model.solve(working, state.cols)
    blocks = model.blocks(working, np.where(counts > 0, blocks, NO_BLOCK))
    lines = np.column_stack([factors, np.zeros(len(factors))])
    rows = make_axis(entries.row_ids, lines, counts, blocks)
    return state._replace(rows=rows, solved=solved)


def _placed(
    entries: Entries, cols: FittedAxis
) -> tuple[Entries, np.ndarray, np.ndarray]:
    """The entries in columns that the fit knows, and each row's count and block."""
    entries = entries.subset(cols.blocks[entries.cols] != NO_BLOCK)
    # A row that spans several blocks counts as part of the largest.
    blocks = np.full(len(entries.row_ids), len(cols.blocks))
    np.minimum.at(blocks, entries.rows, cols.blocks[entries.cols])
    return entries, entries.counts()[0], blocks


def _reweighted(entries: Entries, state: State, means: np.ndarray) -> np.ndarray:
    """Iteratively reweighted least squares, whose first step is exact for squares."""
    loss, cols = state.loss, state.cols
    design = np.column_stack([cols.factors, np.ones(len(cols.factors))])

    def products(x: np.ndarray) -> np.ndarray:
        parts = np.array_split(
            np.stack(entries[:2]), len(entries.rows) // _CHUNK + 1, 1
        )
        return np.concatenate([np.vecdot(x[i], design[j]) for i, j in parts])

    estimates = at_means = products(means) + cols.offsets[entries.cols]
    given, x = 1 if entries.weights is None else entries.weights, means
    unit = 1 if loss.has_link else loss.delta
    for _ in range(_MAX_STEPS):
        weights, targets = loss.linearised(estimates, entries.values)
        working = entries._replace(values=targets - at_means, weights=given * weights)
        step = means + _regressed(working, design, state) - x
        if loss.name == "squared":
            return x + step
        moves, largest = products(step), np.zeros(len(x))
        np.maximum.at(largest, entries.rows, np.abs(moves))
        share = _MAX_MOVE / np.maximum(largest * loss.has_link, _MAX_MOVE)
        x, estimates = (
            x + share[:, None] * step,
            estimates + share[entries.rows] * moves,
        )
        if largest.max() <= _TOL * unit:
            return x
    if largest.max() > _TOL**0.5 * unit:
        warn("Some new rows did not settle under the loss. Check them for wild values.")
    return x


def _regressed(entries: Entries, design: np.ndarray, state: State) -> np.ndarray:
    penalty, order, counts = state.penalty, state.prior.order, entries.counts()[0]
    ridges = np.where(counts > 0, penalty.intercept + penalty.slope * counts, np.inf)
    is_factor = np.arange(design.shape[1]) < design.shape[1] - 1
    variances = np.where(is_factor, 1 / ridges[:, None], penalty.offset_variance)
    regression = Regression(entries, design, np.sqrt(variances))
    if order is None:
        return regression.row_by_row()
    from jaxmc._terms.blocks import cosine_amplitudes  # here, since it loads JAX

    amplitudes = cosine_amplitudes(
        len(counts), order.length, order.scale, order.smoothness
    )
    std = np.sqrt(np.where(is_factor, 1 / order.lam, penalty.offset_variance))
    return regression.jointly(amplitudes[:, None] * std)
