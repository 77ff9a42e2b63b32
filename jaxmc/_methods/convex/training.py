"""From numbered entries to a tuned, calibrated model."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxmc._host import memory
from jaxmc._host.threads import one_thread
from jaxmc._methods.base import (
    NO_BLOCK,
    FittedAxis,
    find_blocks,
    make_axis,
    pattern_summary,
)
from jaxmc._methods.convex.design import Design, make_design
from jaxmc._methods.convex.encoding import Encoded, encode, precision_for
from jaxmc._methods.convex.fitted_priors import side_prior
from jaxmc._methods.convex.held_out_lines import empty_axes
from jaxmc._methods.convex.losses import Loss
from jaxmc._methods.convex.priors import RowPrior
from jaxmc._methods.convex.propensity import inverse_propensities
from jaxmc._methods.convex.scoring import score
from jaxmc._methods.convex.selection import select_fit
from jaxmc._methods.options import FitOptions
from jaxmc._model.model import Model
from jaxmc._model.report import Report
from jaxmc._model.state import RowPenalty, State
from jaxmc._numerics.checks import check_number
from jaxmc._tables.codes import typical
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import choose_scaling
from jaxmc._tuning.tune import Tuned
from jaxmc._tuning.validation import Params

# The peak memory of a fit. A higher figure refuses jobs that would fit; with a lower
# one they are killed midway.
_BYTES_PER_ENTRY = 150
# As a multiple of the median. A cell of this weight is fitted almost exactly already,
# and a few heavier ones would make up the whole held-out error.
_MAX_SEARCH_WEIGHT = 30


def train(
    entries: Entries,
    validation: Entries | None,
    text_columns: tuple | None,
    options: FitOptions,
) -> Model:
    """``text_columns`` is None for a list of entries. ``options.scale`` is a bool."""
    job = f"Fitting {len(entries.values):,} entries"
    memory.require(_BYTES_PER_ENTRY * len(entries.values), job, "Fit a sample of rows.")
    if options.lam is not None:
        check_number("lam", options.lam, positive=True)
    if validation is not None:
        entries = entries._replace(
            row_ids=validation.row_ids, col_ids=validation.col_ids
        )
    loss = Loss(options.loss)
    for part in filter(None, (entries, validation)):
        loss.check(part)
    entries, full_weights = _weighted(entries, options)
    centred = options.offsets not in (False, None)
    scaling, is_scaled = choose_scaling(
        typical(entries, loss.name), bool(options.scale), centred, options.bounds, loss
    )
    standard = scaling.standardised(entries)
    if centred and loss.is_at_a_limit(entries):
        # No finite logit or log rate fits them, and squares fit them exactly.
        options, loss = dataclasses.replace(options, loss="squared"), Loss()
    if len(standard.values) < 2:
        raise ValueError(
            "There is one observation, but tuning needs more observations."
        )

    with precision_for(standard), one_thread():
        design = make_design(standard, options)
        data, held_out = encode(standard, standard, loss.has_link), None
        if validation is not None:
            held_out = encode(scaling.standardised(validation), standard, loss.has_link)
        tuned, fits = select_fit(data, held_out, design, options, full_weights)
        is_table = text_columns is not None
        errors, calibration, liking = score(
            fits, data, held_out, scaling, is_table, loss
        )

    values, blocks = _values(tuned, data.unit), find_blocks(entries)
    (rows, prior), (cols, _) = (
        _fitted_axis(axis, entries, blocks[axis], data, design, tuned)
        for axis in (0, 1)
    )
    covers_empty = validation is None and bool(empty_axes(design, data))
    state = State(
        rows,
        cols._replace(offsets=cols.offsets + float(tuned.solution.mean) * data.unit),
        scaling,
        _row_penalty(values, standard),
        calibration._replace(covers_empty=covers_empty),
        observed=entries.rows * len(cols.ids) + entries.cols,
        loss=loss._replace(delta=values.get("delta", loss.delta)),
        prior=prior,
        liking=liking,
        cell_weights=entries.weights,
    )
    report = _report(state, tuned, data.unit, errors, is_scaled, text_columns or ())
    return Model(report, _linked(state, design))


def _weighted(
    entries: Entries, options: FitOptions
) -> tuple[Entries, np.ndarray | None]:
    """With the search's weights, of mean 1, and the full ones if those are capped."""
    if isinstance(options.cell_weights, str):
        return entries._replace(weights=inverse_propensities(entries)), None
    if entries.weights is None:
        return entries, None
    ratios = entries.weights / np.median(entries.weights[entries.weights > 0])
    # Rounded, so that their unit cannot change the last bits, and so the search.
    full = ratios.clip(max=np.finfo(np.float32).max).astype(np.float32).astype(float)
    capped = full.clip(max=_MAX_SEARCH_WEIGHT)
    entries = entries._replace(weights=capped / capped.mean())
    return entries, full / capped.mean() if full.max() > capped.max() else None


def _values(tuned: Tuned, unit: float) -> dict[str, Any]:
    """The hyperparameters, out of the core's unit."""
    return {
        name: x
        if name == "offsets"
        else float(x) * (unit if name in ("lam", "delta") else 1)
        for name, x in tuned.params.items()
    }


def _fitted_axis(
    axis: int,
    entries: Entries,
    blocks: np.ndarray,
    data: Encoded,
    design: Design,
    tuned: Tuned,
) -> tuple[FittedAxis, RowPrior]:
    """One side of the solution by id, and out of the core's unit."""
    sol, unit = tuned.solution, data.unit
    rank = np.count_nonzero(sol.singular_values)

    def side_by_side(parts: tuple) -> np.ndarray:
        factors, offsets = parts[axis], parts[2 + axis]
        if factors is None:
            return np.zeros((0, rank + 1))
        factors, offsets = factors[:, :rank].astype(float), offsets.astype(float)
        return np.column_stack([factors * math.sqrt(unit), offsets * unit])

    values, coefficients = _values(tuned, unit), side_by_side(sol.coefficients)
    prior, unknown = side_prior(design, axis, data.entries, values, coefficients)
    lines = side_by_side((sol.left, sol.right, sol.row_offsets, sol.col_offsets))
    ids, counts = (entries.row_ids, entries.col_ids)[axis], entries.counts()[axis]
    return make_axis(ids, np.vstack([lines, unknown]), counts, blocks), prior


def _row_penalty(values: dict[str, Any], standard: Entries) -> RowPenalty:
    lam, mix, ridge = (values[name] for name in Params._fields)
    return RowPenalty(
        intercept=lam * (1 - mix),
        slope=lam * mix * standard.shape[0] / len(standard.values),
        offset_variance=1 / ridge[0] if ridge else 0,
    )


def _linked(state: State, design: Design) -> State:
    """Side information joins all the lines that it or an observation reaches."""
    if not design.has_side_information:
        return state

    def joined(axis: int, side: FittedAxis, is_fitted: Any) -> FittedAxis:
        is_described = np.append(design.is_described(axis, len(side.ids)), False)
        is_known = (side.counts > 0) | (is_described & is_fitted)
        return side._replace(blocks=np.where(is_known, 0, NO_BLOCK))

    # An empty column has no unit if the columns are scaled.
    cols = joined(1, state.cols, state.scaling.scale > 0)
    return state._replace(rows=joined(0, state.rows, True), cols=cols)


def _report(
    state: State,
    tuned: Tuned,
    unit: float,
    errors: dict[str, float],
    is_scaled: bool,
    text_columns: tuple,
) -> Report:
    rows, cols, sol = state.rows, state.cols, tuned.solution
    values = _values(tuned, unit)
    return Report(
        shape=(len(rows.ids), len(cols.ids)),
        count=len(state.observed),
        scaled=is_scaled,
        lam=tuned.lam * unit,
        mix=tuned.mix,
        offsets=tuned.offsets,
        rank=rows.factors.shape[1],
        sigma=float(sol.sigma) * unit,
        gap=float(sol.gap),
        converged=bool(sol.converged),
        held_out_rmse=errors["fit"],
        baselines={name: error for name, error in errors.items() if name != "fit"},
        text_columns=text_columns,
        **pattern_summary(rows, cols),
        method="weighted" if state.prior.pattern is None else "pattern",
        loss=state.loss.name,
        hyperparameters={k: x for k, x in values.items() if k not in Params._fields},
    )
