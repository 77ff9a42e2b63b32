"""What makes a Hessian in the factors definite.

Changes (aK, −bKᵀ) keep the product abᵀ. The one solution that neither rotates balanced
factors nor unbalances them has aᵀda = dbᵀb. A penalty on the difference picks that one,
and cancels most of the coupling between a and b as well.
"""

import jax
from jax import Array

from jaxmc._numerics.arrays import cross, divide


def weights(values: Array, curvature: Array) -> Array:
    """For each entry of the difference, given the typical curvature in each column.

    They give the penalty about that curvature, however unlike the singular ``values``.
    """
    scaled = values * curvature
    active = curvature * (values > 0)
    result = divide(2 * active[:, None] * active, scaled[:, None] + scaled)
    return jax.lax.stop_gradient(result)


def matvec(
    weights: Array, a: Array, b: Array, da: Array, db: Array
) -> tuple[Array, Array]:
    """The penalty's Hessian times (da, db)."""
    imbalance = weights * (cross(a, da) - cross(db, b))
    return a @ imbalance, -b @ imbalance.T
