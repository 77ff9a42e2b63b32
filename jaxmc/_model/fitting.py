"""`fit`, `fit_entries`, `complete` and `impute`."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._host import memory
from jaxmc._host.progress import progress_bar
from jaxmc._host.warnings import warnings_once
from jaxmc._model.categories import Categories, find_categories
from jaxmc._model.discrete import find_grid
from jaxmc._model.drawing import Replicate, Replicates
from jaxmc._model.entries import Entries, as_ids, number_entries
from jaxmc._model.feature_tables import as_feature_table, positions_in
from jaxmc._model.methods import resolved
from jaxmc._model.model import Model
from jaxmc._model.options import FitOptions, shows_options
from jaxmc._model.order import in_order
from jaxmc._model.priors import labelled_features
from jaxmc._model.table_training import train_table
from jaxmc._model.tables import (
    Table,
    as_table,
    filled_like,
    require_dense,
    with_weights,
)
from jaxmc._numerics.checks import static_count

_TABLE_DEFAULTS, _ENTRY_DEFAULTS = FitOptions(), FitOptions(scale=False)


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
    state, columns = model._solved(read, None)
    cells = np.arange(len(state.rows.ids))[:, None], columns
    return model._filled(read, state, state.estimate(*cells, min_count), min_count)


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


def check_draws(draws: int, shape: tuple[int, int]) -> None:
    size = 8 * static_count("draws", draws) * shape[0] * shape[1]
    memory.require(2 * size, f"Drawing {draws:,} tables", "Draw fewer at a time.")


def draw_tables(
    table: Table,
    replicates: Replicates,
    draws: int,
    options: FitOptions,
    min_count: int,
) -> list[Any]:
    """Each draw has its own random numbers, so more draws begin with the same ones."""
    generators = np.random.default_rng(options.seed % 2**32).spawn(draws)
    with (
        warnings_once(),
        progress_bar(
            options.progress, iterable=generators, desc="Drawing", leave=False
        ) as bar,
    ):
        return [replicates(rng).draw(table, rng, min_count) for rng in bar]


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
    row, row_ids = _with_listed("row_features", settings.row_features, entries.row_ids)
    col, col_ids = _with_listed("col_features", settings.col_features, entries.col_ids)
    entries = entries._replace(row_ids=row_ids, col_ids=col_ids)
    if settings.ordered_axis is not None:
        entries = in_order(entries, settings.ordered_axis)
    settings = dataclasses.replace(settings, row_features=row, col_features=col)
    if settings.named_categories:
        raise ValueError("categories is for tables. For entries, see row_features.")
    return _fit(_not_empty(entries), None, settings)[0]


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
        _not_empty(table.entries),
        not scipy.sparse.issparse(table.source),
    )
    for name, ids in (
        ("row_features", entries.row_ids),
        ("col_features", entries.col_ids),
    ):
        if (source := getattr(options, name)) is not None:
            options = options.updated(
                "fit", {name: labelled_features(name, source, ids)}
            )
    return _fit(entries, table if is_wide else None, options)


def _fit(
    entries: Entries, table: Table | None, options: FitOptions
) -> tuple[Model, Replicates]:
    """``table`` is None unless the entries are those of a dense one."""
    options = resolved(entries, table is not None, options)
    text_columns = None if table is None else table.text_columns

    def finished(model: Model) -> Model:
        if not options.discrete:
            return model
        known = entries._replace(col_ids=model._state.cols.ids)
        grid = find_grid(known, table is not None, model._state.scaling)
        return Model(model.report, model._state._replace(grid=grid))

    if options.method != "gaussian":
        model = finished(_fit_convex(entries, text_columns, options))
        refit = functools.partial(_refitted, entries, text_columns, options, model)
        return model, lambda rng: Replicate(finished(refit(rng)), None)
    categories, indicators = Categories(), np.empty((entries.shape[0], 0))
    if table is not None and options.uses_categories:
        categories = find_categories(table, options.named_categories)
        indicators = categories.indicators(table)
    model, posterior = train_table(
        entries, categories, indicators, text_columns, options
    )
    model = finished(model)
    return model, lambda rng: Replicate(model, posterior.replicate(rng))


def _refitted(
    entries: Entries,
    text_columns: tuple | None,
    options: FitOptions,
    model: Model,
    rng: np.random.Generator,
) -> Model:
    """Under the weights of a Bayesian bootstrap, with the model's own calibration."""
    report, known = model.report, model._state.cell_weights
    weights = rng.exponential(size=len(entries.values)) * (
        1 if known is None else known
    )
    fixed: Any = {
        "method": report.method,
        "lam": report.lam,
        "mix": report.mix,
        "offsets": report.offsets or False,
    }
    options = dataclasses.replace(options, cell_weights=None, progress=False, **fixed)
    new = _fit_convex(entries._replace(weights=weights), text_columns, options)._state
    return Model(report, new._replace(calibration=model._state.calibration))


def _fit_convex(
    entries: Entries, text_columns: tuple | None, options: FitOptions
) -> Model:
    from jaxmc._model.training import train  # here, since it loads JAX

    validation = None
    if options.validation is not None:
        validation = _numbered_like(entries, options.validation)
        axis = options.ordered_axis
        if axis is not None and validation.shape[axis] > entries.shape[axis]:
            raise ValueError(
                f"The validation entries lie in {options.ordered} that have no place "
                "in the order. Add those to the data, with missing values."
            )
    return train(entries, validation, text_columns, options)


def _numbered_like(entries: Entries, validation: tuple[Any, Any, Any]) -> Entries:
    known = entries.row_ids, entries.col_ids
    if not (known[0].is_unique and known[1].is_unique):
        raise ValueError("A validation set needs a table with distinct labels.")
    row_ids, col_ids, values = validation
    return _not_empty(number_entries(row_ids, col_ids, values, known))


def _not_empty(entries: Entries) -> Entries:
    if not len(entries.values):
        raise ValueError("There are no observations: every value is missing.")
    return entries
