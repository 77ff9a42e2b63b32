"""The margin of the least-squares certificate, as a differentiable function."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import magnitude, nan_unless, root
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.linalg import eigh, qr, thin_svd
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.base import check_finite
from jaxmc._observations.dense import DenseObservations, checked_mask, checked_matrix
from jaxmc._observations.weights import Weights, checked_cell_weights, checked_weights
from jaxmc._recovery.certify import _checked_rank, _has_rank
from jaxmc._recovery.tangent import TruncatedSVD, tangent_space, truncated_svd

# More steps serve nearly singular patterns, and cost time on singular ones.
_CG_STEPS = 500


@core_settings
def recovery_margin(
    matrix: ArrayLike,
    observed: ArrayLike,
    *,
    weights: Weights | None = None,
    rank: int | None = None,
    cell_weights: ArrayLike | None = None,
) -> Array:
    """1 − ‖Y − UVᵀ‖₂, for RMC = UΣVᵀ and the least Y that could certify M.

    Y lies on the observed cells, and has YV = U and YᵀU = V. Of all such, it has the
    least sum of squares. A positive margin shows that M is an optimum of `solve_exact`.
    A negative one decides nothing, since another Y may do better, but its gradient
    leads towards weights that recover M. If there is no Y at all, the margin is NaN.

    Args:
        matrix, observed, weights, rank: As in `certify_recovery`.
        cell_weights: Positive numbers, shaped like the matrix, that divide the squares
            of Y. Any choice gives a valid Y, so they too can be learned.

    Example:
        >>> seen = ~jnp.eye(4, dtype=bool)
        >>> round(float(jaxmc.recovery_margin(jnp.ones((4, 4)), seen, rank=1)), 2)
        0.67
    """
    matrix = checked_matrix(matrix)
    obs = DenseObservations(matrix, checked_mask(observed, matrix.shape))
    check_finite(obs)
    weighting = checked_weights(weights, obs), checked_cell_weights(cell_weights, obs)
    return _margin(obs, *weighting, _checked_rank(matrix, rank))


@program("rank")
def _margin(
    obs: DenseObservations, weights: Weights, cell_weights: Array | None, rank: int
) -> Array:
    matrix = obs.values / magnitude(obs.values)
    row, col = (side / magnitude(side) for side in weights)
    svd = _bases(row[:, None] * matrix * col, rank)
    space = tangent_space(obs, svd, cell_weights)
    square = space.deflated_square()

    def matvec(b: Array) -> Array:
        return b - square(b)

    def solve(rhs: Array) -> Array:
        tol = jnp.finfo(matrix.dtype).eps ** 0.6
        b, solved = conjugate_gradients(matvec, rhs, lambda b: b, tol, _CG_STEPS)
        return jnp.where(solved, b, jnp.nan)

    tangent = space.correction((svd.u, svd.v), lambda x: linear_solve(matvec, x, solve))
    normal = space.on_cells(tangent) - space.polar
    # The blocks of lines with too few cells have a ridge, so the solve cannot tell.
    error = jnp.maximum(*(jnp.abs(x).max() for x in (normal @ svd.v, svd.u.T @ normal)))
    is_valid = error < jnp.finfo(matrix.dtype).eps ** 0.4
    is_valid &= (
        _has_rank(jax.lax.stop_gradient(matrix), rank)
        & (row.min() >= 0)
        & (col.min() >= 0)
    )
    normal = normal if len(row) >= len(col) else normal.T
    margin = 1 - root(jnp.maximum(eigh(obs.gram(normal))[0][-1], 0))
    return nan_unless(is_valid, margin)


def _bases(matrix: Array, rank: int) -> TruncatedSVD:
    """U and V up to a joint rotation, with derivatives that hold at repeated values."""
    svd = truncated_svd(jax.lax.stop_gradient(matrix), rank)
    u, v = qr(matrix @ svd.v)[0], qr(matrix.T @ svd.u)[0]
    left, values, right = thin_svd(jax.lax.stop_gradient(u.T @ matrix @ v))
    u, v = u @ left, v @ right.T
    # Newton steps towards a symmetric UᵀMV. They are zero, but their derivatives are
    # not.
    for _ in range(2):
        core = u.T @ matrix @ v
        turn = (core - core.T) / (values[:, None] + values)
        u += u @ (turn + turn @ turn / 2)
    return svd._replace(u=u, v=v)
