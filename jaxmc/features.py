"""Blocks for `Features`: from the sampling pattern, an order, a graph or a table.

The rows of each block have a mean squared length of about ``scale`` squared. At a scale
of 1, a line is therefore as much its features' as its own, under weights of 1.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, root
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.checks import check_indices, check_number, static_count
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations, observe_entries
from jaxmc._observations.compressed import compressed
from jaxmc._terms.blocks import (
    Block,
    CentredBlock,
    sparse_block,
    waves,
)
from jaxmc._terms.features import Features, checked_features

__all__ = ["centred", "graph", "pattern", "smooth", "sparse"]


@core_settings
def pattern(
    obs: Observations, row: ArrayLike | None = 1.0, col: ArrayLike | None = 1.0
) -> Features:
    """Describe each row by the columns that it has, and each column by its rows.

    The row features are the mask, with each row divided by the root of its count. The
    column features come from the transposed mask in the same way.

    Args:
        obs: The observations to be fitted. Their values are not read.
        row, col: The scale of each side, which may be traced; None leaves it out.

    Example:
        >>> obs = jaxmc.observe([[2.0, 2.0], [2.0, float("nan")]])
        >>> features = jaxmc.features.pattern(obs, row=0.5)
        >>> bool(jaxmc.solve_penalized(obs, 0.5, features=features).converged)
        True
    """
    mask = checked_observations(obs).replace(
        values=obs.observed.astype(obs.values.dtype)
    )
    return Features(
        None if row is None else _of_unit_rows(mask, _scale("row", row)),
        None if col is None else _of_unit_rows(mask.transpose(), _scale("col", col)),
    )


@core_settings
def smooth(
    size: int, length: ArrayLike, scale: ArrayLike = 1.0, smoothness: ArrayLike = 1.0
) -> Block:
    """For a side whose lines are in order and evenly spaced, as in time.

    The features are all ``size`` cosines of the discrete cosine transform. That of
    angular frequency ω has an amplitude in proportion to
    (1 + (2 · length · sin(ω/2))²) ** (−smoothness/2). Products take two FFTs.

    Args:
        size: The number of rows, or of columns.
        length: The distance, in lines, over which lines stay alike.
        scale: Of the whole block.
        smoothness: At 1 the correlation falls exponentially with distance, and gaps are
            filled by nearly straight lines. At 2 they are filled by curves.

    Example:
        >>> series = jnp.arange(9.0).at[3:6].set(jnp.nan)[:, None]
        >>> in_time = jaxmc.Features(row=jaxmc.features.smooth(9, 20.0, scale=30.0))
        >>> sol = jaxmc.solve_penalized(jaxmc.observe(series), 0.5, features=in_time)
        >>> print(sol.to_dense()[3:6, 0].round())
        [3. 4. 5.]
    """
    arguments = {"length": length, "scale": scale, "smoothness": smoothness}
    checked = (_scale(name, x) for name, x in arguments.items())
    return waves(static_count("size", size), *checked)


@core_settings
def graph(
    first: ArrayLike,
    second: ArrayLike,
    size: int,
    scale: ArrayLike = 1.0,
    strengths: ArrayLike | None = None,
) -> Block:
    """For a side whose lines ``first[k]`` and ``second[k]`` are neighbours.

    The features are I + A, for the symmetric adjacency matrix A, with each row scaled
    to length 1. So lines are alike if they are neighbours or have one in common.

    Args:
        first, second: The ends of each edge, as concrete indices. Repeats, in either
            direction, count once.
        size: The number of rows, or of columns.
        scale: Of the whole block.
        strengths: One for each edge, 1 by default. Repeats get their mean.

    Example:
        >>> obs = jaxmc.observe([[2.0, 2.0], [float("nan")] * 2, [-2.0, -2.0]])
        >>> friends = jaxmc.Features(row=jaxmc.features.graph([0], [1], 3, scale=3.0))
        >>> sol = jaxmc.solve_penalized(obs, 0.01, features=friends)
        >>> round(float(sol.predict(1, 0)), 1)
        1.8
    """
    size, ends = static_count("size", size), [np.asarray(x) for x in (first, second)]
    weights = as_float(np.ones(ends[0].shape) if strengths is None else strengths)
    if not (weights.ndim == 1 and ends[0].shape == ends[1].shape == weights.shape):
        raise ValueError(
            "first, second and strengths must be vectors of one length, but their "
            f"shapes are {ends[0].shape}, {ends[1].shape} and {weights.shape}."
        )
    for name, end in zip(("first", "second"), ends, strict=True):
        check_indices(name, end, size)
    i, j, loops = *(end.astype(np.int64) for end in ends), np.arange(size)
    keys = np.concatenate([i * size + j, j * size + i, loops * (size + 1)])
    cells, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    parts = xp.concatenate([weights, weights, xp.ones(size, weights.dtype)])
    values = jnp.zeros(len(cells), weights.dtype).at[which].add(parts) / counts
    links = observe_entries(*np.divmod(cells, size), values, (size, size))
    return _of_unit_rows(links, _scale("scale", scale))


@core_settings
def sparse(matrix: Any, scale: ArrayLike = 1.0) -> Block:
    """A scipy sparse matrix of features, such as one-hot categories, times ``scale``.

    Example:
        >>> import scipy.sparse
        >>> jaxmc.features.sparse(scipy.sparse.eye_array(3, 2)).shape
        (3, 2)
    """
    cells = matrix.tocsr().tocoo()
    entries = cells.row, cells.col, as_float(cells.data), cells.shape
    layout = (
        compressed(*entries)[0] if is_numpy() else observe_entries(*entries).packed()
    )
    return sparse_block(layout, _scale("scale", scale))


@core_settings
def centred(features: Features, obs: Observations) -> Features:
    """With each feature's mean over the observed cells taken off. Sparse ones stay so.

    Use it together with ``offsets``. Features with a mean can imitate the offsets, and
    a solver takes several times as many steps to share the work out between them.

    Example:
        >>> obs = jaxmc.observe([[2.0, 2.0], [2.0, float("nan")]])
        >>> features = jaxmc.features.centred(jaxmc.features.pattern(obs), obs)
        >>> print(features.col[0].matmul(jnp.eye(2)).round(1))
        [[-0.1  0.2]
         [ 0.2 -0.5]]
    """
    sides = checked_features(features, checked_observations(obs))
    shares = (counts[:, None] / counts.sum() for counts in obs.line_counts())
    return Features(
        *(
            tuple(CentredBlock(block, block.rmatmul(share)[:, 0]) for block in side)
            for side, share in zip(sides, shares, strict=True)
        )
    )


def _of_unit_rows(matrix: Observations, scale: Array) -> Block:
    layout = matrix.packed()
    scales = divide(1, root(layout.row_sums(layout.values**2)))
    by_cell, _ = layout.broadcast(scales, xp.zeros(layout.shape[1], scales.dtype))
    return sparse_block(layout.replace(values=by_cell * layout.values), scale)


def _scale(name: str, x: ArrayLike) -> Array:
    check_number(name, x)
    return as_float(x)
