"""`fit`, `fit_entries`, `complete` and `impute`."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host.warnings import warnings_once
from jaxmc._methods.convex.priors import labelled_features
from jaxmc._methods.gaussian.drawing import Replicates, check_draws, draw_tables
from jaxmc._methods.options import FitOptions, shows_options
from jaxmc._model.dispatch import fit_by_method, not_empty
from jaxmc._model.filling import filled_table, solve_table
from jaxmc._model.model import Model
from jaxmc._numerics.checks import static_count
from jaxmc._tables.extremes import warn_if_all_equal
from jaxmc._tables.entries import as_ids, number_entries
from jaxmc._tables.features import as_feature_table, positions_in
from jaxmc._tables.table import (
    Table,
    as_table,
    filled_like,
    require_dense,
    with_weights,
)
from jaxmc._tables.times import in_order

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
    if _is_whole(read, settings):
        return filled_like(read, np.empty(read.entries.shape))
    model, _ = fit_table(read, settings)
    # Solved anew, the rows are exactly those of `Model.transform` and the command line.
    state, columns = solve_table(model._state, read, None)
    cells = np.arange(len(state.rows.ids))[:, None], columns
    return filled_table(read, state, state.estimate(*cells, min_count), min_count)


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
    if _is_whole(read, settings):
        return [filled_like(read, np.empty(read.entries.shape)) for _ in range(draws)]
    return draw_tables(read, fit_table(read, settings)[1], draws, settings, min_count)


def read_table(source: Any, options: FitOptions) -> Table:
    if options.named_categories and scipy.sparse.issparse(source):
        raise ValueError("categories needs a dense table, with NaN in its holes.")
    table = as_table(source, options.named_categories)
    if unknown := [x for x in options.named_categories if x not in table.text_columns]:
        raise ValueError(f"categories names {unknown[0]!r}, which is no column.")
    return table


def _read_to_fill(source: Any, options: FitOptions, min_count: int) -> Table:
    static_count("min_count", min_count, least=0)
    if scipy.sparse.issparse(source):
        require_dense(source.shape)
    return read_table(source, options)


def _is_whole(table: Table, options: FitOptions) -> bool:
    """Whether there is nothing to fill."""
    others = table.frame.iloc[:, table.other_positions]
    if not options.discrete:
        others = others.loc[:, others.columns.isin(options.named_categories)]
    rows, columns = table.entries.shape
    return len(table.entries.values) == rows * columns and not others.isna().any(
        axis=None
    )


@shows_options(_TABLE_DEFAULTS)
@warnings_once()
def fit(table: Any, **options: Any) -> Model:
    """Fit a model to a table. The ids are its labels.

    Args:
        table: A DataFrame, or a NumPy, JAX or masked array, with NaN, NA or a mask
            on the holes; or a scipy sparse matrix, whose stored cells, zeros
            included, are the observed ones. Columns that are not numeric are passed
            through, though categories may inform the numbers.
        {options}

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.report.method, model.report.rank
        ('gaussian', 1)
    """
    settings = _TABLE_DEFAULTS.updated("fit", options)
    return fit_table(read_table(table, settings), settings)[0]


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
    row_ids, weights = as_ids("row_ids", row_ids), settings.cell_weights
    entries = number_entries(
        row_ids,
        col_ids,
        np.ones(len(row_ids)) if values is None else values,
        # A line without a value has its place in an order.
        keep_empty=settings.ordered is not None,
        weights=None if isinstance(weights, str) else weights,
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
    return fit_by_method(not_empty(entries), None, settings)[0]


def _with_listed(name: str, source: Any, ids: pd.Index) -> tuple[Any, pd.Index]:
    """The checked features, and the ids followed by those that only they list."""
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
    if not isinstance(options.cell_weights, str | None):
        table = with_weights(table, options.cell_weights)
    entries, is_wide = (
        not_empty(table.entries),
        not scipy.sparse.issparse(table.source),
    )
    if not is_wide:
        warn_if_all_equal(entries.values)
    for name, ids in (
        ("row_features", entries.row_ids),
        ("col_features", entries.col_ids),
    ):
        if (source := getattr(options, name)) is not None:
            options = options.updated(
                "fit", {name: labelled_features(name, source, ids)}
            )
    return fit_by_method(entries, table if is_wide else None, options)
