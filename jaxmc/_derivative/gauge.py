"""The changes (aK, −bKᵀ) of balanced factors, which keep the product abᵀ.

A change that is orthogonal to all of them has aᵀda = dbᵀb: it neither rotates the
factors nor unbalances them. A penalty on the difference makes a Hessian in the factors
definite.
"""

from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import cross, divide
from jaxmc._numerics.backend import stop_gradient


class Gauge(NamedTuple):
    a: Array
    b: Array
    sums: Array  # of each pair of singular values
    weights: Array  # the penalty's, for each entry of the difference

    def along(self, k: Array) -> tuple[Array, Array]:
        return self.a @ k, -self.b @ k.T

    def imbalance(self, da: Array, db: Array) -> Array:
        return cross(self.a, da) - cross(db, self.b)

    def coordinates(self, da: Array, db: Array) -> Array:
        """The K of the orthogonal projection on these changes."""
        return divide(self.imbalance(da, db), self.sums)

    def penalty_matvec(self, da: Array, db: Array) -> tuple[Array, Array]:
        return self.along(self.weights * self.imbalance(da, db))


def gauge(a: Array, b: Array, values: Array, curvature: Array) -> Gauge:
    """Given the singular values, and the typical curvature in each column.

    The penalty gets about that curvature, however unlike the singular values are.
    """
    scaled, active = values * curvature, curvature * (values > 0)
    weights = divide(2 * active[:, None] * active, scaled[:, None] + scaled)
    return Gauge(a, b, *stop_gradient((values[:, None] + values, weights)))
