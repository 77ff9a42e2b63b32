"""From a list of entries to observations, on one device or several."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import check_indices, concrete, static_shape
from jaxmc._observations.base import (
    Observations,
    checked_observations,
    warn_of_rounding,
)
from jaxmc._observations.pattern import tile_pattern
from jaxmc._observations.sharded import spread_out
from jaxmc._observations.sparse import SparseObservations

_MAX_INDEX = 2**31 - 1


def observe_entries(
    rows: ArrayLike,
    cols: ArrayLike,
    values: ArrayLike,
    shape: tuple[int, int],
    *,
    devices: Sequence[Any] | None = None,
) -> Observations:
    """Observations on the sparse layout: ``values[k]`` is at ``rows[k], cols[k]``.

    The pattern is prepared once, on the host, so the indices must be concrete.
    The values may be traced, and ``with_values`` replaces them in the same order.

    With ``devices``, such as ``jax.devices()``, the entries are spread over them, and
    so is the work of every solver. Each process of a `jax.distributed` job passes all
    the entries. ``obs.values`` then ends with up to one unobserved entry a device.

    Example:
        >>> obs = jaxmc.observe_entries([0, 1, 1], [0, 0, 1], [1.0, 2.0, 4.0], (2, 2))
        >>> obs.shape, int(obs.count)
        ((2, 2), 3)
    """
    n_rows, n_cols = static_shape(shape)
    warn_of_rounding(values)
    i, j, values = concrete(rows), concrete(cols), as_float(values)
    if i is None or j is None:
        raise TypeError(
            "observe_entries prepares the pattern on the host, so rows and cols "
            "cannot be traced. Call it outside jit or vmap, and with_values inside."
        )
    if not (i.ndim == 1 and i.shape == j.shape == values.shape):
        raise ValueError(
            "rows, cols and values must be vectors of one length, but their shapes "
            f"are {i.shape}, {j.shape} and {values.shape}."
        )
    if i.size == 0:
        raise ValueError("There are no observations: at least one is needed.")
    if max(n_rows, n_cols, i.size) >= _MAX_INDEX:
        raise ValueError(
            f"Rows, columns and entries must each number less than {_MAX_INDEX:,}. "
            "If the indices are ids, jaxmc.fit_entries renumbers them."
        )
    check_indices("rows", i, n_rows)
    check_indices("cols", j, n_cols)
    i, j = i.astype(np.int32), j.astype(np.int32)
    _check_distinct(i, j, n_cols)
    if devices is not None:
        pattern = spread_out(i, j, values.dtype, (n_rows, n_cols), devices)
        return pattern.with_values(values)
    obs = SparseObservations(
        values=values,
        observed=jax.device_put(np.ones(i.size, bool)),
        rows=jax.device_put(i),
        cols=jax.device_put(j),
        _pattern=jax.device_put(tile_pattern(i, j, (n_rows, n_cols))),
    )
    return checked_observations(obs)


def _check_distinct(rows: np.ndarray, cols: np.ndarray, n_cols: int) -> None:
    cells = np.sort(rows.astype(np.int64) * n_cols + cols)
    repeats = cells[1:][cells[1:] == cells[:-1]]
    if repeats.size:
        raise ValueError(
            f"Cell {divmod(int(repeats[0]), n_cols)} is repeated ({repeats.size} "
            "repeats in all). Give each cell once, for example as the mean of its "
            "values; jaxmc.marginals_from_draws counts the repeats."
        )
