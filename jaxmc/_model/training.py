"""From numbered entries to a tuned, calibrated model."""

import math
from typing import Any

import numpy as np

from jaxmc._host import memory
from jaxmc._model.encoding import Encoded, encode, precision_for
from jaxmc._model.entries import Entries
from jaxmc._model.intervals import Calibration
from jaxmc._model.model import Model
from jaxmc._model.new_rows import RowPenalty
from jaxmc._model.options import FitOptions
from jaxmc._model.report import THIN_COUNT, Report
from jaxmc._model.scaling import ColumnScaling, find_scaling
from jaxmc._model.scoring import score
from jaxmc._model.selection import select_fit
from jaxmc._model.sides import FittedAxis, find_blocks, make_axis
from jaxmc._model.state import State
from jaxmc._numerics.checks import check_number
from jaxmc._tuning.tune import Tuned

# The peak memory of a fit. A higher figure refuses jobs that would fit; with a lower
# one they are killed midway.
_BYTES_PER_ENTRY = 150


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
    scaling, is_scaled = _scaling(entries, options)
    standard = scaling.standardised(entries)
    if len(standard.values) < 2:
        raise ValueError(
            "There is one observation, but tuning needs more observations."
        )

    with precision_for(standard):
        data, held_out = encode(standard, standard), None
        if validation is not None:
            held_out = encode(scaling.standardised(validation), standard)
        tuned, fits = select_fit(data, held_out, options)
        is_table = text_columns is not None
        errors, calibration = score(fits, data, held_out, scaling, is_table)

    state = _state(entries, data, tuned, scaling, calibration)
    report = _report(state, tuned, data.unit, errors, is_scaled, text_columns or ())
    return Model(report, state)


def _scaling(entries: Entries, options: FitOptions) -> tuple[ColumnScaling, bool]:
    """The scaling, and whether it standardises the columns: not if none varies."""
    centred = options.offsets not in (False, None)
    scaling = find_scaling(entries, bool(options.scale), centred, options.bounds)
    if not scaling.scale.any():
        return scaling._replace(scale=np.ones_like(scaling.scale)), False
    return scaling, bool(options.scale)


def _state(
    entries: Entries,
    data: Encoded,
    tuned: Tuned,
    scaling: ColumnScaling,
    calibration: Calibration,
) -> State:
    """The solution by id, and out of the core's unit."""
    sol, unit = tuned.solution, data.unit
    rank = np.count_nonzero(sol.singular_values)
    factors = (
        x[:, :rank].astype(float) * math.sqrt(unit) for x in (sol.left, sol.right)
    )
    offsets = (x.astype(float) * unit for x in (sol.row_offsets, sol.col_offsets))
    ids = entries.row_ids, entries.col_ids
    rows, cols = map(
        make_axis, ids, factors, offsets, entries.counts(), find_blocks(entries)
    )
    cols = cols._replace(offsets=cols.offsets + float(sol.mean) * unit)
    lam, mix, ridge = tuned.lam * unit, tuned.mix, tuned.offsets
    penalty = RowPenalty(
        intercept=lam * (1 - mix),
        slope=lam * mix * len(rows.ids) / len(data.entries.values),
        offset_variance=1 / ridge[0] if ridge else 0,
    )
    observed = entries.rows * len(cols.ids) + entries.cols
    return State(rows, cols, scaling, penalty, calibration, observed)


def _report(
    state: State,
    tuned: Tuned,
    unit: float,
    errors: dict[str, float],
    is_scaled: bool,
    text_columns: tuple,
) -> Report:
    rows, cols, sol = state.rows, state.cols, tuned.solution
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
        **_pattern_summary(rows, cols),
    )


def _pattern_summary(rows: FittedAxis, cols: FittedAxis) -> dict[str, Any]:
    """The report's empty and thin rows and columns, and its connected blocks."""
    found, sizes = {}, []
    for name, axis, other in (("rows", rows, cols), ("columns", cols, rows)):
        counts = axis.counts[:-1]
        is_thin = (counts > 0) & (counts < min(THIN_COUNT, len(other.ids)))
        found[f"empty_{name}"] = tuple(axis.ids[counts == 0])
        found[f"thin_{name}"] = tuple(axis.ids[is_thin])
        sizes.append(np.bincount(axis.blocks[axis.counts > 0]).tolist())
    return found | {"blocks": tuple(zip(*sizes, strict=True))}
