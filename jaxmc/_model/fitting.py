"""`fit`, `fit_entries`, `complete` and `impute`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._components.principal import lazy_signal
from jaxmc._host import memory
from jaxmc._host.progress import progress_bar
from jaxmc._host.warnings import warnings_once
from jaxmc._methods.base import Fit, Fitted, Replicate
from jaxmc._methods.choosing import Choice, choose, fit_by_method
from jaxmc._methods.losses import loss_of
from jaxmc._methods.options import FitOptions, shows_options
from jaxmc._methods.scoring import score
from jaxmc._model.model import Model
from jaxmc._model.report import Report, pattern_summary
from jaxmc._model.state import State
from jaxmc._numerics.checks import static_count
from jaxmc._ranking.liking import fit_liking
from jaxmc._ranking.top import LazyChoice, default_order
from jaxmc._tables.codes import code_limits, common_codes
from jaxmc._tables.columns import CATEGORY
from jaxmc._tables.entries import not_empty, number_entries
from jaxmc._tables.extremes import trusted, warn_if_all_equal, warn_of_extremes
from jaxmc._tables.features import as_feature_table, labelled_features, positions_in
from jaxmc._tables.ids import as_ids
from jaxmc._tables.ranges import as_bounds, is_auto
from jaxmc._tables.scaling import are_ratings
from jaxmc._tables.table import (
    Table,
    filled_like,
    read_table,
    require_dense,
    table_of_entries,
    warn_of_holes,
)
from jaxmc._tables.timelines import in_order

Replicates = Callable[[np.random.Generator], Replicate]

_TABLE_DEFAULTS, _ENTRY_DEFAULTS = FitOptions(), FitOptions(scale=False)


@warnings_once()
def complete(table: Any, *, min_count: int = 0, **options: Any) -> Any:
    """The table with its holes filled, and all else as it was.

    Args:
        table: As in `fit`. A sparse matrix comes back as an array.
        min_count: If positive, leave undetermined cells empty: see `Model`.
        options: Those of `fit`, such as ``seed`` and ``bounds``.

    Example:
        >>> table = jnp.outer(jnp.arange(1.0, 13), jnp.arange(1.0, 9))
        >>> round(float(jaxmc.complete(table.at[2, 4].set(jnp.nan))[2, 4]))
        15
    """
    settings = _TABLE_DEFAULTS.updated("complete", options)
    read = _read_to_fill(table, settings, min_count)
    if is_whole(read, settings, settings.discrete):
        return _as_it_is(read)
    # Solved anew, the rows are exactly those of `Model.transform` and the command line.
    return fit_table(read, settings)[0]._state.solved(read).filled(min_count)


@warnings_once()
def impute(
    table: Any, draws: int = 20, seed: int = 0, *, min_count: int = 0, **options: Any
) -> list[Any]:
    """Several random completions of the table, for multiple imputation.

    Each has its own draw of the model's parameters and of the noise. Analyse each one,
    and combine the results by Rubin's rules.

    Args:
        table, min_count: As in `complete`.
        draws: The number of tables.
        seed: Draws the held-out entries, the parameters and the noise.
        options: Those of `fit`, such as ``discrete`` and ``bounds``.

    Example:
        >>> table = jax.random.normal(jax.random.key(0), (50, 3))
        >>> first, second = jaxmc.impute(table.at[0, 0].set(jnp.nan), draws=2)
        >>> int((first != second).sum())
        1
    """
    settings = _TABLE_DEFAULTS.updated("impute", options | {"seed": seed})
    read = _read_to_fill(table, settings, min_count)
    check_draws(draws, read.entries.shape)
    if is_whole(read, settings, True):
        return [_as_it_is(read) for _ in range(draws)]
    return draw_tables(read, *fit_table(read, settings), draws, settings, min_count)


def check_draws(draws: int, shape: tuple[int, int]) -> None:
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise ValueError(f"draws must be a whole number from 1, but is {draws!r}.")
    size = 8 * draws * shape[0] * shape[1]
    memory.require(2 * size, f"Drawing {draws:,} tables", "Draw fewer at a time.")


@warnings_once()
def draw_tables(
    table: Table,
    model: Model,
    replicates: Replicates,
    draws: int,
    options: FitOptions,
    min_count: int,
) -> list[Any]:
    """Draw tables, each from its own random numbers, so that more begin alike."""
    solved = model._state.solved(table)
    generators = np.random.default_rng(options.seed % 2**32).spawn(draws)
    with progress_bar(
        options.progress, iterable=generators, desc="Drawing", leave=False
    ) as bar:
        return [solved.drawn(replicates(rng), rng, min_count) for rng in bar]


def _read_to_fill(source: Any, options: FitOptions, min_count: int) -> Table:
    static_count("min_count", min_count, least=0)
    if scipy.sparse.issparse(source):
        require_dense(source.shape)
    return read_table(source, options.hints)


def is_whole(table: Table, options: FitOptions, fills_categories: bool) -> bool:
    """Return whether there is nothing to fill."""
    is_named = table.frame.columns.isin(options.named_categories)
    categories = np.flatnonzero(table.roles == CATEGORY).tolist()
    wanted = (table.column(k) for k in categories if fills_categories or is_named[k])
    rows, columns = table.entries.shape
    has_holes = any(column.isna().any() for column in wanted)
    return len(table.entries.values) == rows * columns and not has_holes


def _as_it_is(table: Table) -> Any:
    warn_of_holes(table, {})
    return filled_like(table, np.empty(table.entries.shape), {})


@shows_options(_TABLE_DEFAULTS)
@warnings_once()
def fit(table: Any, **options: Any) -> Model:
    """Fit a model to a table. The ids are its labels.

    Args:
        table: A data frame of pandas, polars or Arrow, or an array of NumPy, JAX or
            xarray, with NaN, nulls or a mask on the holes; or a scipy sparse matrix,
            whose stored cells, zeros included, are the observed ones. Columns that
            are no numbers are passed through, though they may inform the numbers.
        {options}

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.report.method, model.report.rank
        ('gaussian', 1)
    """
    settings = _TABLE_DEFAULTS.updated("fit", options)
    return fit_table(read_table(table, settings.hints), settings)[0]


@shows_options(_ENTRY_DEFAULTS)
@warnings_once()
def fit_entries(row_ids: Any, col_ids: Any, values: Any, **options: Any) -> Model:
    """Fit a mean, offsets and a weighted low-rank part to a list of entries.

    λ, the mix and the offsets' penalties are chosen by `tune`, and the rank grows
    until the duality gap certifies it. Entries without a value are left out, and a
    pair that is repeated gets the mean of its values; each brings a warning.

    Args:
        row_ids, col_ids: Sequences of hashable ids, one for each value.
        values: The observed numbers; None for clicks, which have only a pattern.
        {options}

    Example:
        >>> users, films = (x.ravel().tolist() for x in jnp.indices((12, 8)))
        >>> stars = [1 + u % 3 + f % 2 for u, f in zip(users, films)]
        >>> model = jaxmc.fit_entries(users[:-1], films[:-1], stars[:-1])
        >>> print(model.predict([11], [7]).round(1))
        [4.]
    """
    settings = _ENTRY_DEFAULTS.updated("fit_entries", options)
    row_ids, hints = as_ids("row_ids", row_ids), settings.hints
    entries = number_entries(
        row_ids,
        col_ids,
        np.ones(len(row_ids)) if values is None else values,
        # A line without a value has its place in an order.
        keep_empty=settings.ordered is not None,
        weights=hints.cell_weights,
        missing_values=common_codes(hints.missing_values),
    )
    if values is not None:
        warn_if_all_equal(entries.values)
    row, row_ids = _with_listed("row_features", settings.row_features, entries.row_ids)
    col, col_ids = _with_listed("col_features", settings.col_features, entries.col_ids)
    entries = entries._replace(row_ids=row_ids, col_ids=col_ids)
    if settings.ordered_axis is not None:
        entries = in_order(entries, settings.ordered_axis)
    settings = dataclasses.replace(settings, row_features=row, col_features=col)
    if settings.named_categories:
        raise ValueError("categories is for tables. For entries, see row_features.")
    return _fitted(table_of_entries(not_empty(entries), hints), settings)[0]


def _with_listed(name: str, source: Any, ids: pd.Index) -> tuple[Any, pd.Index]:
    """Return the checked features, and the ids with those that only they list."""
    if source is None:
        return None, ids
    table = as_feature_table(name, source)
    is_listed = ids.isin(table.index)
    if not (isinstance(source, pd.DataFrame | pd.Series) or is_listed.all()):
        raise ValueError(
            f"{name} is an array of length {len(table):,}, so it has no row for the id "
            f"{ids[~is_listed][:1].tolist()[0]!r}. Give a DataFrame indexed by id."
        )
    if not is_listed.any():
        positions_in(name, table, ids)  # names the cause
    others = table.index[~table.index.isin(ids)]
    return table, as_ids("ids", ids.append(others)) if len(others) else ids


def fit_table(table: Table, options: FitOptions) -> tuple[Model, Replicates]:
    """Fit a table that was read under these options' hints."""
    entries = not_empty(table.entries)
    if not table.is_dense:
        warn_if_all_equal(entries.values)
    sides = {"row_features": entries.row_ids, "col_features": entries.col_ids}
    features = {
        name: labelled_features(name, source, ids)
        for name, ids in sides.items()
        if (source := getattr(options, name)) is not None
    }
    return _fitted(table, options.updated("fit", features))


def _fitted(table: Table, options: FitOptions) -> tuple[Model, Replicates]:
    """Choose a method, fit by it, and report. Cells of weight zero take no part."""
    entries, domain = table.entries, table.domain
    assert domain is not None
    choice = choose(table, options)
    warn_of_extremes(
        options.hints.unvouched(entries), choice.scale, loss_of(options.loss).name
    )
    used = table._replace(
        entries=trusted(entries, False),
        domain=domain if options.discrete else domain._replace(grid=None),
    )
    chosen = {"method": choice.method, "scale": choice.scale}
    fit = fit_by_method(used, options.updated("fit", chosen))
    if (weights := fit.cell_weights) is not None and entries.weights is not None:
        weights = np.zeros(len(entries.values))
        weights[entries.weights > 0] = fit.cell_weights
    shape = len(fit.rows.axis.ids), len(fit.fitted.cols.ids)
    observed = entries.rows.astype(np.int64) * shape[1] + entries.cols
    is_vouched = options.hints.vouches_for(fit.fitted.cols.ids)
    state = State(
        _with_empty_columns(fit.fitted, table, options),
        fit.rows,
        observed,
        fit_liking(fit.held_out.estimates, fit.held_out.values),
        LazyChoice(observed, shape),
        default_order(used.entries, table.is_dense),
        weights,
        options.hints.missing_values,
        table.is_dense,
        code_limits(used.entries, fit.fitted.domain, not table.is_dense, is_vouched),
    )
    return Model(_report(table, used, fit, choice, options), state), fit.replicate


def _with_empty_columns(fitted: Fitted, table: Table, options: FitOptions) -> Fitted:
    """Make named columns without values stay empty, unless their unit is known."""
    is_told = options.col_features is not None or options.ordered == "columns"
    if is_told or not (table.is_dense and is_auto(options.scale)):
        return fitted
    ids = table.entries.col_ids
    empty = np.flatnonzero(table.entries.counts()[1] == 0).tolist()
    named = [k for k in empty if isinstance(ids[k], str) and not ids[k].isdecimal()]
    if not named or are_ratings(table.entries.values):
        return fitted
    centre = fitted.scaling.centre.copy()
    centre[named] = np.nan
    return dataclasses.replace(fitted, scaling=fitted.scaling._replace(centre=centre))


def _report(
    table: Table, used: Table, fit: Fit, choice: Choice, options: FitOptions
) -> Report:
    fitted, rows = fit.fitted, fit.rows.axis
    assert table.domain is not None
    # A validation set can add ids. Estimated propensities say nothing of the noise.
    entries = used.entries._replace(row_ids=rows.ids, col_ids=fitted.cols.ids)
    if entries.weights is not None:
        entries = entries._replace(weights=fit.cell_weights)
    error, baselines = score(fit.held_out, fitted.loss, fitted.scaling, table.is_dense)
    return Report(
        shape=entries.shape,
        count=len(entries.values),
        columns=table.described(fitted.domain._replace(grid=table.domain.grid)),
        text_columns=table.text_columns,
        categories=fitted.categories.labels,
        scaled=fit.is_scaled,
        bounds=as_bounds(fitted.domain, fitted.cols.ids),
        assumed=tuple(x for x in ("scale", "bounds") if is_auto(getattr(options, x))),
        method=choice.method,
        reason=choice.reason,
        loss=fitted.loss.name,
        held_out_rmse=error,
        baselines=baselines,
        **fit.figures,
        **pattern_summary(rows, fitted.cols),
        _signal=lazy_signal(entries, fitted.scaling, fit.is_scaled, fitted.loss.name),
    )
