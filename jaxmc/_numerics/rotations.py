"""Steps towards a truncated SVD that consist of matrix products alone.

An iteration that needs the SVD of a slowly changing matrix Z keeps an orthonormal
``basis`` V with its ``image`` ZV, and improves them a little at a time. Under vmap, a
CPU would take a factorisation one matrix after another, at ten times the cost.
"""

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import cross, divide
from jaxmc._numerics.backend import xp

# Bounds on the spectral norm of a rotation's angles, and on the square of that of a
# basis's move. Larger ones converge sooner from afar, but are less nearly orthogonal.
_MAX_TURN, _MAX_MOVE = 2, 0.4
# I + A + A²(I/2 + cA + c²A²) is orthogonal up to c⁴A⁸, for an antisymmetric A.
_C = (2 - 2**0.5) / 4
# With it, the formula for an angle is right both when that is small and when it is π/4.
_TIE = 2.55


def jacobi_rotation(image: Array) -> Array:
    """A rotation that brings the columns nearer to orthogonal, quadratically at last.

    It turns all pairs of columns at once, each by Jacobi's angle or less.
    """
    gram, index = cross(image, image), np.arange(image.shape[1])
    identity = np.eye(len(gram), dtype=gram.dtype)
    squares = xp.sum(gram * identity, axis=0)
    # Made exactly antisymmetric, which the product's rounding need not leave it.
    pairs = xp.where(index[:, None] < index, gram, -gram.T) * (1 - identity)
    apart = squares - squares[:, None]
    is_rising = xp.where(index[:, None] < index, apart > 0, apart < 0)
    angles = divide(2 * pairs, abs(apart) + xp.sqrt(apart**2 + (_TIE * pairs) ** 2))
    # Equal singular values would turn for ever, so the rotation's own error has to
    # vanish with the cosine between the columns.
    cosines = divide(abs(pairs), xp.sqrt(squares * squares[:, None]))
    limit = xp.sqrt(xp.sqrt(xp.sqrt(cosines)))
    angles = xp.minimum(xp.maximum(xp.where(is_rising, angles, -angles), -limit), limit)
    share = _damping(angles, _MAX_TURN)
    angles = angles * (share * share[:, None])
    second = angles @ angles
    return identity + angles + second @ (identity / 2 + _C * angles + _C**2 * second)


def moved(basis: Array, step: Array) -> Array:
    """The basis after as much of an outward step as `orthonormalised` can take."""
    result = basis + step * _damping(cross(step, step), _MAX_MOVE)
    return result / xp.linalg.norm(result, axis=0)


def orthonormalised(basis: Array) -> Array:
    """The basis after a Newton–Schulz step, which cubes its orthonormality's error."""
    identity = np.eye(basis.shape[1], dtype=basis.dtype)
    error = cross(basis, basis) - identity
    return basis @ (identity - error / 2 + 3 / 8 * (error @ error))


def _damping(matrix: Array, limit: float) -> Array:
    """Factors for the rows and columns that hold the spectral norm, by Schur's test."""
    return 1 / xp.sqrt(xp.maximum(abs(matrix).sum(axis=0) / limit, 1))
