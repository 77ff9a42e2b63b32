"""`fit`, `fit_entries` and `complete`."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._model.entries import Entries, as_ids, number_entries
from jaxmc._model.feature_tables import as_feature_table, positions_in
from jaxmc._model.losses import Loss
from jaxmc._model.model import Model
from jaxmc._model.options import FitOptions, shows_options
from jaxmc._model.order import in_order
from jaxmc._model.priors import labelled_features
from jaxmc._model.scaling import wants_scaling
from jaxmc._model.tables import (
    Table,
    as_table,
    filled_like,
    require_dense,
    with_weights,
)
from jaxmc._model.training import train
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
    static_count("min_count", min_count, least=0)
    settings = _TABLE_DEFAULTS.updated("complete", options)
    if scipy.sparse.issparse(table):
        require_dense(table.shape)
    read = as_table(table)
    n_rows, n_cols = shape = read.entries.shape
    if len(read.entries.values) == n_rows * n_cols:
        return filled_like(read, np.empty(shape))
    # Solved anew, the rows are exactly those of `Model.transform` and the command line.
    state, columns = _fit_table(read, settings)._solved(read, None)
    cells = np.arange(n_rows)[:, None], columns
    return filled_like(read, state.estimate(*cells, min_count))


@shows_options(_TABLE_DEFAULTS)
def fit(table: Any, **options: Any) -> Model:
    """Fit a table as `fit_entries` does its entries. The ids are its labels.

    Args:
        table: A DataFrame, or a NumPy, JAX or masked array, with NaN, NA or a mask
            on the holes; or a scipy sparse matrix, whose stored cells, zeros
            included, are the observed ones. Columns that are not numeric are left out.
        {options}

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.report.scaled, model.report.converged
        (True, True)
    """
    settings = _TABLE_DEFAULTS.updated("fit", options)
    return _fit_table(as_table(table), settings)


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
    return _fit(_not_empty(entries), None, settings)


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


def _fit_table(table: Table, options: FitOptions) -> Model:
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
    return _fit(entries, table.text_columns if is_wide else None, options)


def _fit(entries: Entries, text_columns: tuple | None, options: FitOptions) -> Model:
    """``text_columns`` is None unless the entries are those of a dense table."""
    is_wide = text_columns is not None
    scale, has_link = options.scale, Loss(options.loss).has_link
    if scale not in (True, False, "auto"):
        raise ValueError(f'scale must be True, False or "auto", but is {scale!r}.')
    if scale == "auto":
        # Columns that are in an order share their unit.
        may_differ = is_wide and not has_link and options.ordered != "columns"
        options = dataclasses.replace(
            options, scale=may_differ and wants_scaling(entries)
        )
    elif scale and has_link:
        raise ValueError(
            f"The {options.loss} loss needs the values as they are. Leave scale out."
        )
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
