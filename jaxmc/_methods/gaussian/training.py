"""From a table's entries to a model by the Gaussian method."""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.linalg

from jaxmc._host import memory
from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._methods.axes import NO_BLOCK, FittedAxis, find_blocks, make_axis
from jaxmc._methods.base import Fit, NewRows, Rows, digest
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.gaussian import em
from jaxmc._methods.gaussian.drawing import GaussianReplicate
from jaxmc._methods.gaussian.ensemble import EXACT_VARIANCE, estimate
from jaxmc._methods.gaussian.factors import MIN_COLUMNS, first_factors, select_factors
from jaxmc._methods.gaussian.held_out_errors import calibrated, held_out_errors
from jaxmc._methods.gaussian.leverage import fit_leverage
from jaxmc._methods.gaussian.model import Gaussian, with_unknown_row
from jaxmc._methods.gaussian.posterior import FactorPosterior, Posterior, posterior_of
from jaxmc._methods.gaussian.predictors import find_predictors, indicators
from jaxmc._methods.gaussian.relations import Relations, find_relations
from jaxmc._methods.gaussian.selection import Selection, select
from jaxmc._methods.gaussian.shared_unit import exchangeable_prior
from jaxmc._methods.gaussian.skewness import choose_warps
from jaxmc._methods.gaussian.units import Warps, WorkingUnits, working_units
from jaxmc._methods.options import FitOptions
from jaxmc._numerics.checks import static_count
from jaxmc._tables.categories import Categories, find_categories
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ROUNDING, ColumnScaling, find_scaling
from jaxmc._tables.table import Table

# The peak memory of a fit. A higher figure refuses jobs that would fit; with a lower
# one they are killed midway.
_BYTES_PER_CELL = 200
# In a table of one unit, a column with this many equal values is constant. With fewer,
# ratings that agree by chance would be.
_MIN_COUNT_OF_CONSTANT = 20
# Where units differ, the prior is worth this many rows to a column's leverage. With
# more, a column that is seen in a few similar rows would get narrow intervals far from
# them.
_LEVERAGE_ROWS = 0.05
# Where they share a unit, it is worth what the shrinkage says, up to this many. More
# would rule out that a thin column is unlike the rest.
_MAX_LEVERAGE_ROWS = 3.0
# The degrees of freedom that the other columns then lend to one's variance. More narrow
# a thin column's intervals.
_SHARED_FREEDOM = 5
# The rows on which a category's two kinds of chances compete. More decide more surely.
_MAX_TESTED_ROWS = 200


@one_thread()
def fit_gaussian(table: Table, options: FitOptions) -> Fit:
    """Fit, average and calibrate the Gaussian models. ``options.scale`` is a bool."""
    entries, categories = table.entries, Categories()
    if options.uses_categories or options.named_categories:
        categories = find_categories(table, options.named_categories)
    cells = entries.shape[0] * (entries.shape[1] + sum(map(len, categories.levels)))
    job = "Fitting a table of {:,} x {:,}".format(*entries.shape)
    memory.require(_BYTES_PER_CELL * cells, job, "Fit a sample of rows.")
    scaling, is_scaled = find_scaling(entries, bool(options.scale), True)
    if not options.scale:
        scaling = _with_constants(scaling, entries)
    standard, domain = scaling.standardised(entries), table.domain
    assert domain is not None and table.is_doubtful is not None
    columns = np.flatnonzero(standard.counts()[1])
    numbers, count = standard.to_matrix()[:, columns], len(columns)
    rng = np.random.default_rng(options.seed % 2**32)
    own_rng = np.random.default_rng([options.seed % 2**32, 1])

    # Warps of their own would take from columns in one unit what they have in common.
    warps = Warps.none(count)
    if is_scaled:
        bounds = domain.take(columns).standardised(*(x[columns] for x in scaling))
        warps = choose_warps(numbers, bounds, own_rng)
    warped = warps.forward(numbers, np.arange(count))
    predictors, others = find_predictors(
        table,
        categories,
        warped,
        own_rng,
        uses_times=is_scaled and count < MIN_COLUMNS,
        uses_labels=options.uses_categories,
    )
    codes = categories.codes(table)
    others = np.hstack([indicators(categories, codes), others])
    units = working_units(columns, warped, others, is_scaled)
    working = units.working(warped, others)

    prior = _prior(working, units, is_scaled)
    selection = _selected(working, count, prior, options, rng)
    estimates = with_unknown_row(selection.ensemble, working)
    known = _known_without_data(prior, selection, len(working))
    model = Gaussian(
        cols=_columns(entries, units, selection, is_scaled),
        scaling=scaling,
        domain=domain,
        calibration=Calibration(*np.zeros((3, 2))),
        categories=categories,
        units=units,
        warps=warps,
        ensemble=selection.ensemble,
        leverage=fit_leverage(estimates[0][:-1], ~np.isnan(working), known),
        relations=_relations(numbers, units, warps, selection, is_scaled),
        predictors=predictors,
        error_ratios=np.ones(count),
        is_discriminated=np.zeros(len(categories.labels), bool),
    )
    is_wrong = _are_refuted(model, working, estimates) | _are_tops_of_totals(model)
    model = dataclasses.replace(
        model, domain=domain.opened(is_wrong & table.is_doubtful)
    )
    freedom = standard.counts()[1][columns] - 1 + _SHARED_FREEDOM * (not is_scaled)
    ratios, calibration = calibrated(model, selection, estimates[0], freedom)
    model = dataclasses.replace(
        model,
        cols=_with_means(model, estimates, is_scaled),
        calibration=calibration,
        error_ratios=ratios,
        is_discriminated=_are_discriminated(model, working, codes, own_rng),
    )
    new = NewRows(table, entries)
    rows = model.as_rows(
        new, working, *model.factors(working, estimates), digest(working)
    )
    if predictors.labels:  # a row is filled from its whole group, and not from half
        rows = model.solve(new, rows)
    errors, by_family = held_out_errors(model, selection, standard)
    figures = _figures(model, rows, standard, selection) | {"candidates": by_family}
    replicate = functools.partial(
        _replicate, model, posterior_of(working, prior, selection)
    )
    return Fit(model, rows, is_scaled, errors, figures, replicate)


def _replicate(
    model: Gaussian, posterior: Posterior | FactorPosterior, rng: np.random.Generator
) -> GaussianReplicate:
    return GaussianReplicate(model, posterior.replicate(rng))


def _selected(
    working: np.ndarray,
    count: int,
    prior: em.Prior,
    options: FitOptions,
    rng: np.random.Generator,
) -> Selection:
    """Return a factor model if one suffices, and else the average of the candidates."""
    folds = options.folds
    if folds is not None:
        folds = static_count("folds", folds, least=2)
    form = "{desc} [{elapsed}]"
    with progress_bar(options.progress, bar_format=form, leave=False) as bar:

        def on_stage(name: str) -> None:
            bar.set_description_str(f"Fitting {name}")

        selection = _by_factors(working, count, folds, rng.spawn(1)[0]) or select(
            working, count, prior, folds, rng, on_stage
        )
    if not selection.is_settled:
        warn(
            "The Gaussian model's fills were still moving when its fit stopped. There "
            'may be too few observations for it: try method="weighted".'
        )
    return selection


def _by_factors(
    working: np.ndarray, count: int, folds: int | None, rng: np.random.Generator
) -> Selection | None:
    """Try a factor model. Predictors rule it out, as their noise is dependent."""
    start = first_factors(working, rng) if count == working.shape[1] else None
    return None if start is None else select_factors(working, start, folds, rng)


def _with_constants(scaling: ColumnScaling, entries: Entries) -> ColumnScaling:
    """Leave the constant columns of a table of one unit unfitted, unless all are."""
    table = entries.to_matrix()
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    is_constant = high - low <= ROUNDING * np.abs(high)
    is_constant &= entries.counts()[1] >= _MIN_COUNT_OF_CONSTANT
    if is_constant[~np.isnan(low)].all():
        return scaling
    is_constant, low = np.append(is_constant, False), np.append(low, 0)
    return scaling._replace(
        centre=np.where(is_constant, low, scaling.centre),
        scale=np.where(is_constant, 0, scaling.scale),
    )


def _prior(working: np.ndarray, units: WorkingUnits, is_scaled: bool) -> em.Prior:
    width, count = working.shape[1], len(units.columns)
    if is_scaled or count < 2 or not np.nanmax(np.abs(working[:, :count])):
        return em.unrelated(width)
    levels = (units.centre / units.unit)[:count]
    prior = exchangeable_prior(working[:, :count], levels)
    return prior._replace(
        mean=np.pad(prior.mean, (0, width - count)),
        covariance=scipy.linalg.block_diag(prior.covariance, np.eye(width - count)),
    )


def _known_without_data(prior: em.Prior, selection: Selection, rows: int) -> np.ndarray:
    """Return what the prior says of the leverage, as second moments of a row and 1."""
    count = _LEVERAGE_ROWS
    if not prior.is_scale_free and selection.factors is None:
        count = float(
            np.clip(selection.candidates[0].parameter * rows, count, _MAX_LEVERAGE_ROWS)
        )
    return em.prior_moments(prior, np.array([count]), prior.covariance)[0]


def _relations(
    numbers: np.ndarray,
    units: WorkingUnits,
    warps: Warps,
    selection: Selection,
    is_scaled: bool,
) -> Relations:
    """Return the exact relations between the columns that have no warp."""
    plain = np.flatnonzero(~warps.is_used)
    if selection.factors is not None:
        return Relations.none(numbers.shape[1])
    unit = np.ones(len(plain)) if is_scaled else units.unit[plain]
    covariance = selection.ensemble.covariances[0][np.ix_(plain, plain)]
    found = find_relations(numbers[:, plain] / unit, covariance)
    normals = np.zeros((len(found.targets), numbers.shape[1]))
    normals[:, plain] = found.normals
    # Columns that are not scaled have one unit, which the targets take back.
    return Relations(normals, found.targets * unit.max(initial=0))


def _columns(
    entries: Entries, units: WorkingUnits, selection: Selection, is_scaled: bool
) -> FittedAxis:
    """Return the principal axes as factors: all of them, unless the rank is exact.

    In a table of one unit, an empty or unknown column is the mean of the others.
    """
    count, blocks = len(units.columns), find_blocks(entries)[1]
    unit = units.unit[:count] / units.unit[:count].max()
    values, vectors = np.linalg.eigh(selection.ensemble.covariances[0, :count, :count])
    roots = unit[:, None] * vectors * np.sqrt(np.abs(values))
    basis = np.linalg.svd(roots[:, ::-1][:, : selection.rank], full_matrices=False)[0]
    lines = np.zeros((len(blocks) + 1, basis.shape[1] + 1))
    lines[np.append(blocks, NO_BLOCK) == NO_BLOCK, :-1] = basis.mean(0) * (
        not is_scaled
    )
    lines[units.columns, :-1] = basis
    return make_axis(entries.col_ids, lines, entries.counts()[1], blocks)


def _are_refuted(
    model: Gaussian, working: np.ndarray, estimates: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Return the bounds beyond which a hole follows exactly from its row."""
    units, is_refuted = model.units, np.zeros_like(model.domain.is_soft)
    cols, (_, means, variances) = np.arange(len(units.columns)), estimates
    is_exact = (np.isnan(working) & (variances[:-1] < EXACT_VARIANCE))[:, cols]
    if not is_exact.any():
        return is_refuted
    values = model.warps.backward(units.split(means[:-1])[0], cols)
    own, margin = model.own_domain, 5 * EXACT_VARIANCE**0.5 * units.unit[cols]
    for side, x in enumerate((values < own.low - margin, values > own.high + margin)):
        is_refuted[units.columns, side] = (is_exact & x).any(axis=0)
    return is_refuted


def _are_tops_of_totals(model: Gaussian) -> np.ndarray:
    """Return the soft upper bounds that the parts of a new row could exceed.

    Items on one scale share their top, and a total has its own.
    """
    domain, related = model.domain, model.units.columns[model.relations.is_related]
    is_own = (domain.high[related, None] == domain.high[:-1]).sum(axis=1) == 1
    is_top = np.zeros_like(domain.is_soft)
    is_top[related, 1] = is_own & domain.is_soft[related, 1]
    return is_top


def _with_means(
    model: Gaussian, estimates: tuple[np.ndarray, ...], is_scaled: bool
) -> FittedAxis:
    """Return the columns, with the estimates of an unknown row as their offsets."""
    units, (_, means, variances) = model.units, estimates
    cols = np.arange(len(units.columns))
    spreads = np.sqrt(variances[-1, cols]) * units.unit[cols]
    own = model.unwarped(units.split(means[-1:])[0][0], spreads, cols)
    offsets = (model.cols.blocks == NO_BLOCK) * own.mean() * (not is_scaled)
    offsets[units.columns] = own
    return model.cols._replace(offsets=offsets)


def _are_discriminated(
    model: Gaussian, working: np.ndarray, codes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return for each category whether discriminant analysis finds more of its levels.

    With two levels, neither can lie between others.
    """
    found = np.zeros(codes.shape[1], bool)
    for k, levels in enumerate(model.categories.levels):
        rows = rng.permutation(np.flatnonzero(codes[:, k] >= 0))[:_MAX_TESTED_ROWS]
        if len(levels) > 2:
            hidden, (part, _) = working[rows], model.indicators_of(k)
            hidden[:, part] = np.nan
            is_level = codes[rows, k, None] == np.arange(len(levels))
            own, rival = (
                np.sum((model.chances(k, hidden, x) - is_level) ** 2)
                for x in (None, estimate(model.ensemble, hidden)[1])
            )
            found[k] = own < rival
    return found


def _figures(
    model: Gaussian, rows: Rows, standard: Entries, selection: Selection
) -> dict[str, Any]:
    cells = selection.held_out
    by_column = np.bincount(cells.columns, cells.importance, len(model.units.unit))
    shares: dict[str, float] = {}
    for candidate, weights in zip(selection.candidates, selection.weights, strict=True):
        share = float(weights @ by_column / by_column.sum())
        shares[candidate.family] = share + shares.get(candidate.family, 0)
    i, j = np.arange(standard.shape[0])[:, None], np.arange(standard.shape[1])
    residuals = model.standardised(rows, i, j)[standard[:2]] - standard.values
    largest = float(np.abs(residuals).max()) or 1.0
    tuned = "shrinkage" if selection.factors is None else "factors"
    return {
        "rank": selection.rank,
        "sigma": largest * float(np.sqrt(np.mean((residuals / largest) ** 2))),
        "gap": np.nan,
        "converged": selection.is_settled,
        "hyperparameters": {tuned: selection.candidates[0].parameter},
        "shares": shares,
        "skewed_columns": tuple(
            standard.col_ids[model.units.columns[model.warps.is_used]]
        ),
    }
