"""Sampling marginals, and the row and column weights made from them."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, on_device, root
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import (
    check_indices,
    check_number,
    check_vector,
    concrete,
    first,
)
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Layout, Observations, check_single


class Marginals(NamedTuple):
    """The share of the samples in each row and in each column; each sums to 1."""

    row: Array
    col: Array


class Weights(NamedTuple):
    """The diagonals of R and C in the penalty ‖RXC‖*."""

    row: Array
    col: Array


def normalised(p: Marginals) -> Marginals:
    """Check counts or probabilities, and make each side sum to 1."""
    sides = []
    for name, side in zip(("row", "column"), map(as_float, p), strict=True):
        check_vector(f"The {name} marginals", side)
        check_number(f"The sum of the {name} marginals", side.sum(), positive=True)
        sides.append(side / side.sum())
    return Marginals(*sides)


def marginals(obs: Observations | ArrayLike) -> Marginals:
    """The empirical marginals p̂ of observations, a mask or a matrix of counts.

    Observations count each cell once. Where cells were drawn with replacement,
    pass the counts, or use `marginals_from_draws`: a mask is much flatter.

    Example:
        >>> p = jaxmc.marginals(jaxmc.observe([[1.0, float("nan")], [2.0, 4.0]]))
        >>> [round(share, 2) for share in p.row.tolist()]
        [0.33, 0.67]
    """
    if isinstance(obs, Observations):
        check_single(obs)
        return normalised(Marginals(*obs.line_counts()))
    counts = as_float(obs)
    if counts.ndim != 2:
        raise ValueError(
            f"The counts must be a matrix, but have shape {counts.shape}. "
            "Use jax.vmap for a stack of matrices."
        )
    check_vector("The counts", counts.ravel())
    return normalised(Marginals(counts.sum(axis=1), counts.sum(axis=0)))


@core_settings
def marginals_from_draws(
    rows: ArrayLike, cols: ArrayLike, shape: tuple[int, int]
) -> Marginals:
    """The empirical marginals of the draws ``rows[k], cols[k]``, repeats included.

    They are NaN if a traced index is out of range.

    Example:
        >>> p = jaxmc.marginals_from_draws([0, 0, 0, 1], [1, 1, 1, 0], (2, 2))
        >>> print(p.row)
        [0.75 0.25]
    """
    if xp.shape(xp.asarray(rows)) != xp.shape(xp.asarray(cols)):
        raise ValueError("rows and cols must have the same shape.")

    def count(name: str, draws: ArrayLike, size: int) -> Array:
        check_indices(name, draws, size)
        draws = xp.asarray(draws, int).ravel()
        in_range = xp.all((draws >= 0) & (draws < size))
        return xp.where(in_range, as_float(xp.bincount(draws, length=size)), xp.nan)

    n_rows, n_cols = shape
    return normalised(
        Marginals(count("rows", rows, n_rows), count("cols", cols, n_cols))
    )


def uniform_weights(shape: tuple[int, int]) -> Weights:
    """All ones: the plain nuclear norm.

    Example:
        >>> print(jaxmc.uniform_weights((2, 3)).col)
        [1. 1. 1.]
    """
    return Weights(xp.ones(shape[0]), xp.ones(shape[1]))


@core_settings
def smoothed_weights(p: Marginals, mix: ArrayLike = 1.0) -> Weights:
    """R_i = sqrt(n1 · mix · p_i + 1 − mix), and C likewise.

    ``mix=0`` gives all ones and ``mix=1`` the empirical weights; the mean of R² is
    always 1. A row with p_i = 0 has weight and derivative zero at ``mix=1``. A
    traced ``mix`` outside [0, 1] gives NaN, which the solvers report as invalid.

    Example:
        >>> p = jaxmc.Marginals(jnp.array([1.0, 0.0]), jnp.array([0.5, 0.5]))
        >>> [round(w**2, 2) for w in jaxmc.smoothed_weights(p, 0.5).row.tolist()]
        [1.5, 0.5]
    """
    check_number("mix", mix, at_most=1)

    def smooth(side: Array) -> Array:
        share = xp.asarray(mix, side.dtype)
        weights = root(side.size * share * side + (1 - share))
        return xp.where((share >= 0) & (share <= 1), weights, xp.nan)

    return Weights(*map(smooth, normalised(p)))


def checked_weights(weights: Weights | None, obs: Observations) -> Weights:
    """Weights that fit ``obs``, in its dtype. Faults in concrete ones raise."""
    dtype = obs.values.dtype
    if weights is None:
        return Weights(*(on_device(np.ones(n), dtype) for n in obs.shape))
    row, col = (as_float(side).astype(dtype) for side in weights)
    for axis, (name, side) in enumerate((("row", row), ("column", col))):
        check_vector(f"The {name} weights", side, obs.shape[axis])
        known = concrete(side)
        if known is None or known.all():
            continue
        counts = concrete(obs.line_counts()[axis])
        if counts is not None and (bad := (known == 0) & (counts > 0)).any():
            raise ValueError(
                f"The weight of {name} {first(bad)[0]} is zero, but that {name} has "
                "observations. Smooth the weights with a mix below 1."
            )
    return Weights(row, col)


def checked_cell_weights(weights: ArrayLike | None, obs: Observations) -> Array | None:
    """In the dtype of ``obs``, and zero where it has no observation."""
    if weights is None:
        return None
    cells = obs.as_cells("cell weights", weights).astype(obs.values.dtype)
    known = concrete(cells)
    if known is not None and (bad := ~(np.isfinite(known) & (known >= 0))).any():
        raise ValueError(
            "Cell weights must be finite and not negative, but that of "
            f"{obs.describe(first(bad))} is {known[first(bad)]} ({bad.sum()} in all)."
        )
    if known is not None and not known.any():
        raise ValueError("All cell weights are zero: at least one must be positive.")
    return cells


def usable(weights: Weights, obs: Layout) -> Array:
    """Whether the weights are finite, not negative, and positive where observed."""
    row, col = (
        xp.all(xp.isfinite(side + count) & xp.where(count > 0, side > 0, side >= 0))
        for side, count in zip(weights, obs.line_counts(), strict=True)
    )
    return row & col


def inverse(weights: Weights) -> Weights:
    """The pseudo-inverses of R and C."""
    return Weights(divide(1, weights.row), divide(1, weights.col))


def at_cells(weights: Weights, obs: Layout) -> Array:
    """R_i · C_j at each cell of ``obs``."""
    row, col = obs.broadcast(*weights)
    return row * col
