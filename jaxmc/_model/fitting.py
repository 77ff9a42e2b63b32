"""`fit`, `fit_entries` and `complete`."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from jaxmc._model.entries import Entries, number_entries
from jaxmc._model.model import Model
from jaxmc._model.options import FitOptions, shows_options
from jaxmc._model.scaling import wants_scaling
from jaxmc._model.tables import Table, as_table, filled_like, require_dense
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
    state, columns = _fit_table(read, settings)._solved(read)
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
        values: The observed numbers.
        {options}

    Example:
        >>> users, films = (x.ravel().tolist() for x in jnp.indices((12, 8)))
        >>> stars = [1 + u % 3 + f % 2 for u, f in zip(users, films)]
        >>> model = jaxmc.fit_entries(users[:-1], films[:-1], stars[:-1])
        >>> print(model.predict([11], [7]).round(1))
        [4.]
    """
    settings = _ENTRY_DEFAULTS.updated("fit_entries", options)
    entries = number_entries(row_ids, col_ids, values)
    table = Table(None, entries, np.ones(len(entries.col_ids), bool))
    return _fit_table(table, settings)


def _fit_table(table: Table, options: FitOptions) -> Model:
    entries, scale = _not_empty(table.entries), options.scale
    is_wide = not (table.source is None or scipy.sparse.issparse(table.source))
    if scale not in (True, False, "auto"):
        raise ValueError(f'scale must be True, False or "auto", but is {scale!r}.')
    if scale == "auto":
        options = dataclasses.replace(options, scale=is_wide and wants_scaling(entries))
    validation = None
    if options.validation is not None:
        validation = _numbered_like(entries, options.validation)
    return train(entries, validation, table.text_columns if is_wide else None, options)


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
