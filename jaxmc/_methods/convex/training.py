"""From numbered entries to a tuned, calibrated model."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxmc._host import memory
from jaxmc._host.threads import one_thread
from jaxmc._methods.axes import NO_BLOCK, FittedAxis, find_blocks, make_axis
from jaxmc._methods.base import Fit, Rows
from jaxmc._methods.convex.design import (
    IN_DATA_UNITS,
    Design,
    make_design,
    search_start,
)
from jaxmc._methods.convex.encoding import (
    Encoded,
    encode,
    fit_in_quicker_library,
    precision_for,
)
from jaxmc._methods.convex.fitted_priors import side_prior
from jaxmc._methods.convex.held_out_errors import held_out_errors
from jaxmc._methods.convex.holdout import axis_of_gaps, empty_axes
from jaxmc._methods.convex.model import (
    Convex,
    ConvexReplicate,
    RowPenalty,
    ordered_digest,
)
from jaxmc._methods.convex.priors import RowPrior
from jaxmc._methods.convex.propensity import inverse_propensities
from jaxmc._methods.convex.selection import has_offsets, select_fit
from jaxmc._methods.convex.short_rows import fit_short_rows
from jaxmc._methods.losses import Loss, loss_of
from jaxmc._methods.options import FitOptions
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.settings import core_settings
from jaxmc._tables.domains import Domain
from jaxmc._tables.entries import Entries, not_empty, number_entries
from jaxmc._tables.extremes import trusted
from jaxmc._tables.ranges import is_auto
from jaxmc._tables.scaling import ColumnScaling, find_scaling
from jaxmc._tables.table import Table
from jaxmc._terms.concave import Log
from jaxmc._tuning.shapes import SCALE
from jaxmc._tuning.tune import Tuned
from jaxmc._tuning.validation import Params

# The peak memory of a fit. A higher figure refuses jobs that would fit; with a lower
# one they are killed midway.
_BYTES_PER_ENTRY = 150
# As a multiple of the median. A cell of this weight is fitted almost exactly already,
# and a few heavier ones would make up the whole held-out error.
_MAX_SEARCH_WEIGHT = 30


@core_settings
def fit_convex(
    table: Table, options: FitOptions, fixed: dict[str, float] | None = None
) -> Fit:
    """Tune, fit and calibrate. ``options`` names the method, and has a bool ``scale``.

    ``fixed`` holds ``hyperparameters`` of an earlier fit's report, to be kept.
    """
    entries, loss = table.entries, loss_of(options.loss)
    job = f"Fitting {len(entries.values):,} entries"
    memory.require(_BYTES_PER_ENTRY * len(entries.values), job, "Fit a sample of rows.")
    if options.lam is not None:
        check_number("lam", options.lam, positive=True)
    if (validation := _validation(entries, options)) is not None:
        entries = entries._replace(
            row_ids=validation.row_ids, col_ids=validation.col_ids
        )
    for part in filter(None, (entries, validation)):
        loss.check(part)
    if loss.limit is not None and entries.values.max() <= loss.limit:
        raise ValueError(
            f"Every value is at or below the limit {loss.limit:g}, so nothing can be "
            "estimated. Check the limit and its unit."
        )
    entries = entries._replace(values=loss.recorded(entries.values))
    if validation is not None:
        validation = validation._replace(values=loss.recorded(validation.values))
    entries, full_weights = _weighted(entries, options)
    domain = _domain(table, entries, loss, options)
    centred = has_offsets(options)
    scaling, is_scaled = find_scaling(
        trusted(entries, loss.name == "huber"),
        bool(options.scale),
        centred and not loss.is_in_data_units,
    )
    standard = scaling.standardised(entries)
    options = dataclasses.replace(options, scale=is_scaled)
    if full_weights is not None:
        full_weights = full_weights[scaling.scale[entries.cols] > 0]
    if centred and loss.is_at_a_limit(entries):
        # No finite logit or log rate fits them, and squares fit them exactly.
        options, loss = dataclasses.replace(options, loss="squared"), Loss()
    if len(standard.values) < 2:
        raise ValueError(
            "There is one observation, but tuning needs more observations."
        )

    with precision_for(standard), one_thread():
        design = make_design(standard, options, table)
        data, held_out = encode(standard, standard, loss.is_in_data_units), None
        if validation is not None:
            held_out = encode(
                scaling.standardised(validation), standard, loss.is_in_data_units
            )
        start = search_start(design, data, fixed or {})
        inputs = data, held_out, design, start, options, full_weights
        tuned, fits = fit_in_quicker_library(
            standard, lambda: select_fit(*inputs), loss.own is None
        )
        errors, calibration = held_out_errors(
            fits, data.unit, loss, axis_of_gaps(design, data)
        )

    values, blocks = _values(tuned, data.unit), find_blocks(entries)
    (rows, prior, own), (cols, col_prior, _) = (
        _fitted_axis(axis, entries, blocks[axis], data, design, tuned)
        for axis in (0, 1)
    )
    rows, cols = _linked(rows, cols, scaling, design)
    covers_empty = validation is None and bool(empty_axes(design, data))
    loss = loss._replace(delta=values.get("delta", loss.delta))
    penalty, short_rows = _row_penalty(values, standard), None
    if prior.order is None:
        # A likelihood has no noise level to estimate, and Huber's loss caps the errors.
        noise = 1 if loss.has_link else min(errors.rmse(errors.estimates), loss.delta)
        counts = standard.counts()[0]
        short_rows = fit_short_rows(own, counts, noise, penalty.offset_variance)
    model = Convex(
        cols=cols._replace(
            offsets=cols.offsets + float(tuned.solution.mean) * data.unit
        ),
        scaling=scaling,
        domain=domain,
        calibration=calibration._replace(covers_empty=covers_empty),
        loss=loss,
        penalty=penalty,
        prior=prior,
        short_rows=short_rows,
        col_order=col_prior.order,
    )
    figures = _figures(tuned, data.unit, rows.factors.shape[1])
    weighted = table._replace(entries=table.entries._replace(weights=entries.weights))
    replicate = functools.partial(_replicate, weighted, options, model, figures)
    places = prior.order and prior.order.places_of(table)
    own_rows = Rows(rows, None, ordered_digest(table.entries, places), places)
    return Fit(model, own_rows, is_scaled, errors, figures, replicate, entries.weights)


def _replicate(
    table: Table,
    options: FitOptions,
    model: Convex,
    figures: dict[str, Any],
    rng: np.random.Generator,
) -> ConvexReplicate:
    """Refit at the tuned hyperparameters, under a Bayesian bootstrap's weights."""
    entries = table.entries
    weights = rng.exponential(size=len(entries.values))
    weights = weights * (1 if entries.weights is None else entries.weights)
    options = dataclasses.replace(
        options,
        cell_weights=None,
        progress=False,
        lam=figures["lam"],
        mix=figures["mix"],
        offsets=figures["offsets"] or False,
    )
    table = table._replace(entries=entries._replace(weights=weights))
    fit = fit_convex(table, options, figures["hyperparameters"])
    assert isinstance(fit.fitted, Convex)
    refit = dataclasses.replace(fit.fitted, calibration=model.calibration)
    return ConvexReplicate(refit, fit.rows)


def _validation(entries: Entries, options: FitOptions) -> Entries | None:
    """Return the user's validation entries, with any new ids after the data's."""
    if options.validation is None:
        return None
    known, axis = (entries.row_ids, entries.col_ids), options.ordered_axis
    if not (known[0].is_unique and known[1].is_unique):
        raise ValueError("A validation set needs a table with distinct labels.")
    row_ids, col_ids, values = options.validation
    codes = options.hints.missing_values.get(None, ())
    validation = number_entries(row_ids, col_ids, values, known, missing_values=codes)
    if axis is not None and validation.shape[axis] > entries.shape[axis]:
        raise ValueError(
            f"The validation entries lie in {options.ordered} that have no place "
            "in the order. Add those to the data, with missing values."
        )
    return not_empty(validation)


def _domain(table: Table, entries: Entries, loss: Loss, options: FitOptions) -> Domain:
    """Return the table's domain, extended to new columns and cut to the loss's."""
    assert table.domain is not None
    positions = np.arange(entries.shape[1] + 1)
    domain = table.domain.take(np.minimum(positions, table.entries.shape[1]))
    if not (loss.has_link or loss.limit is not None):
        return domain
    # A link keeps the estimates within its limits, and censored data show no domain.
    ends = np.array(domain[:2]) if not is_auto(options.bounds) else None
    if ends is None:
        ends = np.outer([-np.inf, np.inf], np.ones(len(positions)))
    low, high = np.clip(ends, *loss.limits)
    return Domain(low, high, np.zeros_like(domain.is_soft), domain.grid)


def _weighted(
    entries: Entries, options: FitOptions
) -> tuple[Entries, np.ndarray | None]:
    """Return the entries with capped weights, and the full ones if any was capped."""
    if isinstance(options.cell_weights, str):
        return entries._replace(weights=inverse_propensities(entries)), None
    if entries.weights is None:
        return entries, None
    ratios = entries.weights / np.median(entries.weights)
    # Rounded, so that their unit cannot change the last bits, and so the search.
    full = ratios.clip(max=np.finfo(np.float32).max).astype(np.float32).astype(float)
    capped = full.clip(max=_MAX_SEARCH_WEIGHT)
    entries = entries._replace(weights=capped / capped.mean())
    return entries, full / capped.mean() if full.max() > capped.max() else None


def _values(tuned: Tuned, unit: float) -> dict[str, Any]:
    """Return the hyperparameters, out of the core's unit."""
    return {
        name: x
        if name == "offsets"
        else float(x) * (unit if name in IN_DATA_UNITS else 1)
        for name, x in tuned.params.items()
    }


def _fitted_axis(
    axis: int,
    entries: Entries,
    blocks: np.ndarray,
    data: Encoded,
    design: Design,
    tuned: Tuned,
) -> tuple[FittedAxis, RowPrior, np.ndarray]:
    """Return one side of the solution by id, its prior, and the lines less their means.

    All are out of the core's unit.
    """
    sol, unit = tuned.solution, data.unit
    rank = np.count_nonzero(sol.singular_values)
    # A concave penalty's slopes move into the factors, so that new rows need no others.
    slopes = np.ones(rank)
    if SCALE in tuned.params:
        with in_numpy():
            penalty = Log(float(tuned.params[SCALE]))
            slopes = np.asarray(penalty.slope(sol.singular_values[:rank]), float)

    def side_by_side(parts: tuple) -> np.ndarray:
        factors, offsets = parts[axis], parts[2 + axis]
        if factors is None:
            return np.zeros((0, rank + 1))
        factors, offsets = (
            factors[:, :rank] * slopes ** (0.5 - axis),
            offsets.astype(float),
        )
        return np.column_stack([factors * math.sqrt(unit), offsets * unit])

    values, coefficients = _values(tuned, unit), side_by_side(sol.coefficients)
    prior, means = side_prior(design, axis, data.entries, values, coefficients)
    lines = side_by_side((sol.left, sol.right, sol.row_offsets, sol.col_offsets))
    ids, counts = (entries.row_ids, entries.col_ids)[axis], entries.counts()[axis]
    fitted = make_axis(ids, np.vstack([lines, means[-1]]), counts, blocks)
    return fitted, prior, lines - means[:-1]


def _row_penalty(values: dict[str, Any], standard: Entries) -> RowPenalty:
    lam, mix, ridge = (values[name] for name in Params._fields)
    return RowPenalty(
        intercept=lam * (1 - mix),
        slope=lam * mix * standard.shape[0] / len(standard.values),
        offset_variance=1 / ridge[0] if ridge else 0,
    )


def _linked(
    rows: FittedAxis, cols: FittedAxis, scaling: ColumnScaling, design: Design
) -> tuple[FittedAxis, FittedAxis]:
    """Join in one block all lines that side information or an observation reaches."""
    if not design.has_side_information:
        return rows, cols

    def joined(axis: int, side: FittedAxis, is_fitted: np.ndarray | bool) -> FittedAxis:
        is_described = np.append(design.is_described(axis, len(side.ids)), False)
        is_known = (side.counts > 0) | (is_described & is_fitted)
        return side._replace(blocks=np.where(is_known, 0, NO_BLOCK))

    # An empty column has no unit if the columns are scaled.
    return joined(0, rows, True), joined(1, cols, scaling.scale > 0)


def _figures(tuned: Tuned, unit: float, rank: int) -> dict[str, Any]:
    sol, values = tuned.solution, _values(tuned, unit)
    return {
        "lam": tuned.lam * unit,
        "mix": tuned.mix,
        "offsets": tuned.offsets,
        "rank": rank,
        "sigma": float(sol.sigma) * unit,
        "gap": float(sol.gap),
        "converged": bool(sol.converged),
        "hyperparameters": {k: x for k, x in values.items() if k not in Params._fields},
    }
