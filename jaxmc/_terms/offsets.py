"""A mean with row and column offsets, under ridge penalties."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import as_float, divide, magnitude
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Observations


class Offsets(NamedTuple):
    """The matrix ``mean + row[:, None] + col``."""

    mean: Array
    row: Array
    col: Array

    def at_cells(self, obs: Observations) -> Array:
        row, col = obs.broadcast(self.mean + self.row, self.col)
        return row + col

    def penalty(self, ridge: Array) -> Array:
        return ridge[0] * jnp.sum(self.row**2) + ridge[1] * jnp.sum(self.col**2)


def zero_offsets(obs: Observations) -> Offsets:
    n_rows, n_cols = obs.shape
    return Offsets(*(jnp.zeros(s, obs.values.dtype) for s in ((), n_rows, n_cols)))


def checked_ridge(offsets: Any, obs: Observations) -> Array | None:
    """The ``offsets`` argument as a pair of penalties, for rows and for columns."""
    if offsets is None:
        return None
    if isinstance(offsets, bool) or jnp.shape(as_float(offsets)) not in ((), (2,)):
        raise ValueError(
            "offsets must be None, one ridge penalty such as 5.0, or a pair of them "
            f"for rows and columns, but is {offsets!r}."
        )
    for penalty in jax.tree.leaves(offsets):
        for part in penalty if jnp.ndim(penalty) else [penalty]:
            check_number("The offsets' penalty", part, positive=True)
    return jnp.broadcast_to(as_float(offsets).astype(obs.values.dtype), (2,))


def centre(obs: Observations) -> Array:
    """The mean of the observed values; exactly their value if they are all equal."""
    scale = magnitude(obs.values)
    mean = scale * (jnp.sum(obs.values / scale) / jnp.maximum(obs.count, 1))
    low = jnp.min(obs.values, where=obs.observed, initial=jnp.inf)
    high = jnp.max(obs.values, where=obs.observed, initial=-jnp.inf)
    return jax.lax.stop_gradient(jnp.clip(mean, low, high))


@jax.jit
def fit_offsets(obs: Observations, ridge: Array) -> Offsets:
    """The offsets that minimise ‖r‖² + their penalty, with no low-rank part."""
    middle = centre(obs)
    values = obs.restrict(obs.values - middle)
    scale = magnitude(values)

    def sums(cells: Array) -> Offsets:
        return Offsets(cells.sum(), obs.row_sums(cells), obs.col_sums(cells))

    def add_ridge(total: Offsets, x: Offsets) -> Offsets:
        row, col = total.row + ridge[0] * x.row, total.col + ridge[1] * x.col
        return Offsets(total.mean, row, col)

    ones = jax.tree.map(jnp.ones_like, zero_offsets(obs))
    diagonal = add_ridge(sums(obs.observed.astype(values.dtype)), ones)
    fitted, _ = jax.scipy.sparse.linalg.cg(
        lambda x: add_ridge(sums(obs.restrict(x.at_cells(obs))), x),
        sums(values / scale),
        M=lambda x: jax.tree.map(jnp.divide, x, diagonal),
        tol=16 * float(jnp.finfo(values.dtype).eps),
    )
    return Offsets(middle + scale * fitted.mean, scale * fitted.row, scale * fitted.col)


def likely_ridge(obs: Observations) -> Array:
    """The variance of the residual over that of the row, and of the column, offsets.

    These are the best penalties if the offsets are Gaussian. They come from one
    expectation-maximisation step from penalties of 1.
    """
    values = obs.restrict(obs.values - centre(obs))
    obs = obs.replace(values=values / magnitude(values))
    fitted = fit_offsets(obs, jnp.ones(2, values.dtype))
    noise = jnp.mean((obs.values - fitted.at_cells(obs)) ** 2, where=obs.observed)
    spreads = [
        jnp.mean(side**2 + noise / (count + 1), where=count > 0)
        for side, count in zip(fitted[1:], obs.line_counts(), strict=True)
    ]
    return jnp.where(noise > 0, divide(noise, jnp.stack(spreads)), 1)
