"""From a table's entries to a model by the Gaussian method."""

import numpy as np
import scipy.linalg

from jaxmc._host import memory
from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._methods.base import NO_BLOCK, FittedAxis, find_blocks, make_axis
from jaxmc._methods.convex.losses import Loss
from jaxmc._methods.gaussian import em
from jaxmc._methods.gaussian.categories import Categories
from jaxmc._methods.gaussian.factor_selection import select_factors
from jaxmc._methods.gaussian.factor_start import first_factors
from jaxmc._methods.gaussian.leverage import fit_leverage
from jaxmc._methods.gaussian.model import TableModel, WorkingUnits, with_unknown_row
from jaxmc._methods.gaussian.posterior import FactorPosterior, Posterior, posterior_of
from jaxmc._methods.gaussian.scoring import calibrated, table_report
from jaxmc._methods.gaussian.selection import Selection, select
from jaxmc._methods.options import FitOptions
from jaxmc._methods.shared_unit import exchangeable_prior
from jaxmc._model.model import Model
from jaxmc._model.state import RowPenalty, State
from jaxmc._numerics.checks import static_count
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ROUNDING, ColumnScaling, choose_scaling

# The peak memory of a fit. A higher figure refuses jobs that would fit; with a lower
# one they are killed midway.
_BYTES_PER_CELL = 200
# No value lies more working units from its column's centre. A higher limit would give a
# column of rare events more sway over the others.
_MAX_DEVIATION = 4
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
# Where units differ, nothing is known of the means. A smaller share would cost digits.
_MEAN_SHARE = 1e-3


def train_table(
    entries: Entries,
    categories: Categories,
    indicators: np.ndarray,
    text_columns: tuple | None,
    options: FitOptions,
) -> tuple[Model, Posterior | FactorPosterior]:
    """``options.scale`` is a bool. ``text_columns`` is None for a list of entries."""
    cells = entries.shape[0] * (entries.shape[1] + indicators.shape[1])
    job = "Fitting a table of {:,} x {:,}".format(*entries.shape)
    memory.require(_BYTES_PER_CELL * cells, job, "Fit a sample of rows.")
    folds = options.folds
    if folds is not None:
        folds = static_count("folds", folds, least=2)
    scaling, is_scaled = choose_scaling(
        entries, bool(options.scale), True, options.bounds, Loss()
    )
    if not options.scale:
        scaling = _with_constants(scaling, entries)
    standard = scaling.standardised(entries)
    units = _working_units(standard, indicators, is_scaled)
    working, count = units.matrix(standard, indicators), len(units.columns)
    prior = _prior(working, units, is_scaled)
    rng = np.random.default_rng(options.seed % 2**32)
    with (
        one_thread(),
        progress_bar(
            options.progress, bar_format="{desc} [{elapsed}]", leave=False
        ) as bar,
    ):

        def on_stage(name: str) -> None:
            bar.set_description_str(f"Fitting {name}")

        selection = _by_factors(working, count, folds, rng.spawn(1)[0]) or select(
            working, count, prior, folds, rng, on_stage
        )
        estimates = with_unknown_row(selection.ensemble, working)
        known = _known_without_data(prior, selection, len(working))
        leverage = fit_leverage(estimates[0][:-1], ~np.isnan(working), known)
        freedom = (
            standard.counts()[1][units.columns] - 1 + _SHARED_FREEDOM * (not is_scaled)
        )
        ratios, calibration, liking = calibrated(
            selection, leverage, estimates[0], units, freedom
        )
        model = TableModel(units, selection.ensemble, leverage, categories, ratios)
        blocks = find_blocks(entries)
        cols = _columns(
            entries, blocks[1], model, selection.rank, estimates[1][-1], is_scaled
        )
        factors, solved = model.solve(working, cols, estimates)
    if not selection.is_settled:
        warn(
            "The Gaussian model's fills were still moving when EM stopped. There may "
            'be too few observations for it: try method="weighted".'
        )
    rows = make_axis(
        entries.row_ids,
        np.column_stack([factors, np.zeros(len(factors))]),
        entries.counts()[0],
        model.blocks(working, blocks[0]),
    )
    state = State(
        rows,
        cols,
        scaling,
        RowPenalty(0, 0, 0),
        calibration,
        observed=entries.rows * len(cols.ids) + entries.cols,
        liking=liking,
        table_model=model,
        solved=solved,
    )
    report = table_report(state, standard, selection, is_scaled, text_columns)
    return Model(report, state), posterior_of(working, prior, selection)


def _by_factors(
    working: np.ndarray, count: int, folds: int | None, rng: np.random.Generator
) -> Selection | None:
    """Not with categories, whose indicators exclude each other."""
    start = first_factors(working, rng) if count == working.shape[1] else None
    return None if start is None else select_factors(working, start, folds, rng)


def _with_constants(scaling: ColumnScaling, entries: Entries) -> ColumnScaling:
    """In a table of one unit too, a constant column is not fitted, unless all are."""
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


def _working_units(
    standard: Entries, indicators: np.ndarray, is_scaled: bool
) -> WorkingUnits:
    columns = np.flatnonzero(standard.counts()[1])
    table = np.hstack([standard.to_matrix()[:, columns], indicators])
    centre = np.nanmean(table, 0)
    deviations = np.abs(table - centre)
    largest = np.nanmax(deviations, 0)
    if not is_scaled:
        largest[: len(columns)] = largest[: len(columns)].max()
    # In units of the largest, squares cannot overflow.
    largest = np.where(largest > 0, largest, 1)
    squares = (deviations / largest) ** 2
    shares = np.maximum(np.sqrt(np.nanmean(squares, 0)), 1 / _MAX_DEVIATION)
    if not is_scaled:
        shares[: len(columns)] = np.sqrt(np.nanmean(squares[:, : len(columns)])) or 1
    return WorkingUnits(columns, centre, largest * shares)


def _prior(working: np.ndarray, units: WorkingUnits, is_scaled: bool) -> em.Prior:
    width, count = working.shape[1], len(units.columns)
    if is_scaled or count < 2 or not np.nanmax(np.abs(working[:, :count])):
        return em.Prior(np.zeros(width), np.eye(width), _MEAN_SHARE, _MEAN_SHARE, True)
    levels = (units.centre / units.unit)[:count]
    prior = exchangeable_prior(working[:, :count], levels)
    return prior._replace(
        mean=np.pad(prior.mean, (0, width - count)),
        covariance=scipy.linalg.block_diag(prior.covariance, np.eye(width - count)),
    )


def _known_without_data(prior: em.Prior, selection: Selection, rows: int) -> np.ndarray:
    """As second moments of a row and 1."""
    count = _LEVERAGE_ROWS
    if not prior.is_scale_free and selection.factors is None:
        count = float(
            np.clip(selection.candidates[0].parameter * rows, count, _MAX_LEVERAGE_ROWS)
        )
    return em.prior_moments(prior, np.array([count]), prior.covariance)[0]


def _columns(
    entries: Entries,
    blocks: np.ndarray,
    model: TableModel,
    rank: int | None,
    means: np.ndarray,
    is_scaled: bool,
) -> FittedAxis:
    """Their factors are the principal axes: all of them, unless the rank is exact.

    In a table of one unit, an empty or unknown column is the mean of the others.
    """
    count = len(model.units.columns)
    unit = model.units.unit[:count] / model.units.unit[:count].max()
    values, vectors = np.linalg.eigh(model.ensemble.covariances[0, :count, :count])
    roots = (unit[:, None] * vectors * np.sqrt(np.abs(values)))[:, ::-1][:, :rank]
    basis = np.linalg.svd(roots, full_matrices=False)[0]
    own = np.column_stack([basis, model.units.split(means[None])[0][0]])
    lines = np.zeros((len(blocks) + 1, own.shape[1]))
    lines[np.append(blocks, NO_BLOCK) == NO_BLOCK] = 0 if is_scaled else own.mean(0)
    lines[model.units.columns] = own
    return make_axis(entries.col_ids, lines, entries.counts()[1], blocks)
