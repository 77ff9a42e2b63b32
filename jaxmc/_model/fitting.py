"""`fit`, `fit_entries` and `complete`."""

import inspect
from typing import Any, Literal

import numpy as np
import scipy.sparse

from jaxmc._model.entries import Entries, number_entries
from jaxmc._model.model import Model
from jaxmc._model.tables import Table, as_table, filled_like, require_dense
from jaxmc._model.training import train
from jaxmc._model.units import Bounds, wants_scaling
from jaxmc._numerics.checks import static_count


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
    settings = inspect.signature(fit).bind(table, **options)
    settings.apply_defaults()
    if scipy.sparse.issparse(table):
        require_dense(table.shape)
    read = as_table(table)
    n_rows, n_cols = shape = read.entries.shape
    if len(read.entries.values) == n_rows * n_cols:
        return filled_like(read, np.empty(shape))
    state = _fit_table(read, **settings.kwargs)._state
    cells = np.arange(n_rows)[:, None], np.arange(n_cols)
    return filled_like(read, state.estimate(*cells, min_count))


def fit(
    table: Any,
    *,
    scale: bool | Literal["auto"] = "auto",
    lam: float | None = None,
    mix: float | None = None,
    offsets: bool | float | tuple[float, float] = True,
    validation: tuple[Any, Any, Any] | None = None,
    folds: int | None = None,
    bounds: Bounds = "auto",
    max_rank: int | None = None,
    tol: float = 1e-4,
    seed: int = 0,
    progress: bool = False,
) -> Model:
    """Fit a table as `fit_entries` does its entries. The ids are its labels.

    Args:
        table: A DataFrame, or a NumPy, JAX or masked array, with NaN, NA or a mask
            on the holes; or a scipy sparse matrix, whose stored cells, zeros
            included, are the observed ones. Columns that are not numeric are left out.
        scale: Whether to give each column mean 0 and standard deviation 1 first. By
            default it is done, except to ratings and to sparse matrices.

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.report.scaled, model.report.converged
        (True, True)
    """
    return _fit_table(
        as_table(table),
        scale=scale,
        lam=lam,
        mix=mix,
        offsets=offsets,
        validation=validation,
        folds=folds,
        bounds=bounds,
        max_rank=max_rank,
        tol=tol,
        seed=seed,
        progress=progress,
    )


def fit_entries(
    row_ids: Any,
    col_ids: Any,
    values: Any,
    *,
    scale: bool = False,
    lam: float | None = None,
    mix: float | None = None,
    offsets: bool | float | tuple[float, float] = True,
    validation: tuple[Any, Any, Any] | None = None,
    folds: int | None = None,
    bounds: Bounds = "auto",
    max_rank: int | None = None,
    tol: float = 1e-4,
    seed: int = 0,
    progress: bool = False,
) -> Model:
    """Fit a mean, offsets and a weighted low-rank part to a list of entries.

    λ, the mix and the offsets' penalties are chosen by `tune`, and the rank grows
    until the duality gap certifies it. Entries without a value are left out, and a
    pair that is repeated gets the mean of its values; each brings a warning.

    Args:
        row_ids, col_ids: Sequences of hashable ids, one for each value.
        values: The observed numbers.
        scale: Whether to give each column mean 0 and standard deviation 1 first.
        lam, mix: Fix that parameter.
        offsets: A penalty or a pair of them fixes it; False fits no mean or offsets.
        validation: Your own ``(row_ids, col_ids, values)`` to tune on. They are never
            trained on.
        folds: Tune by K-fold cross-validation. By default K is 5 for up to 5,000
            entries, and beyond that a random fifth is held out.
        bounds: ``(low, high)`` for the estimates, where either may be None, or a dict
            of those by column. By default ratings (at most 21 distinct values) are
            kept within their range.
        max_rank: The most that the rank may grow to; 508 by default on sparse data.
        tol: The relative duality gap to reach.
        seed: Draws the held-out entries.
        progress: Whether to show a progress bar.

    Example:
        >>> users, films = (x.ravel().tolist() for x in jnp.indices((12, 8)))
        >>> stars = [1 + u % 3 + f % 2 for u, f in zip(users, films)]
        >>> model = jaxmc.fit_entries(users[:-1], films[:-1], stars[:-1])
        >>> print(model.predict([11], [7]).round(1))
        [4.]
    """
    entries = number_entries(row_ids, col_ids, values)
    return _fit_table(
        Table(None, entries, np.ones(len(entries.col_ids), bool)),
        scale=scale,
        lam=lam,
        mix=mix,
        offsets=offsets,
        validation=validation,
        folds=folds,
        bounds=bounds,
        max_rank=max_rank,
        tol=tol,
        seed=seed,
        progress=progress,
    )


def _fit_table(table: Table, *, scale: Any, validation: Any, **options: Any) -> Model:
    entries = _not_empty(table.entries)
    is_wide = not (table.source is None or scipy.sparse.issparse(table.source))
    if scale not in (True, False, "auto"):
        raise ValueError(f'scale must be True, False or "auto", but is {scale!r}.')
    if scale == "auto":
        scale = is_wide and wants_scaling(entries)
    if validation is not None:
        known = entries.row_ids, entries.col_ids
        if not (known[0].is_unique and known[1].is_unique):
            raise ValueError("A validation set needs a table with distinct labels.")
        row_ids, col_ids, values = validation
        validation = _not_empty(number_entries(row_ids, col_ids, values, known))
    text_columns = table.text_columns if is_wide else None
    return train(entries, validation, text_columns, scaled=bool(scale), **options)


def _not_empty(entries: Entries) -> Entries:
    if not len(entries.values):
        raise ValueError("There are no observations: every value is missing.")
    return entries
