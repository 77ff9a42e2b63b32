"""The penalty as a smooth function of the factors, near balanced ones.

It is tr φ(M), for M = (aᵀa + bᵀb)/2, which is diagonal at the optimum and holds the
singular values. Its gradient is (aW, bW), for the matrix W = φ′(M).
"""

from jax import Array

from jaxmc._numerics.arrays import cross, divide, squared
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.cg import add
from jaxmc._problems.smooth import Point
from jaxmc._terms.penalty import Penalty

Factors = tuple[Array, Array]


class Straight:
    """A linear penalty, whose W is the identity."""

    slopes: Array | float = 1.0  # the diagonal of W

    def __init__(self, point: Point) -> None:
        self.point = point

    def value(self) -> Array:
        return (squared(self.point.a) + squared(self.point.b)) / 2

    def gradient(self) -> Factors:
        return self.point.a, self.point.b

    def with_gradient_rest(self, x: Point, lam: Array) -> Point:
        """Add λ times what the gradient has beyond the slopes times the factors."""
        return x

    def with_hessian_rest(self, x: Point, lam: Array, along: Point) -> Point:
        """Add the same for the Hessian's product with a change of the factors."""
        return x


class Bent(Straight):
    """Any other. Its formulas hold to first order in the part of M off its diagonal."""

    def __init__(self, point: Point, penalty: Penalty) -> None:
        self.point, self.penalty = point, penalty
        gram = (cross(point.a, point.a) + cross(point.b, point.b)) / 2
        self.values = values = xp.diagonal(gram)
        self.slopes = slopes = penalty.slope(values)
        gaps, curvature = values - values[:, None], penalty.curvature(values)
        rounding = xp.finfo(gaps.dtype).eps ** 0.5 * (values + values[:, None])
        gaps = xp.where(abs(gaps) > rounding, gaps, 0)
        tied = (curvature + curvature[:, None]) / 2
        # The divided differences of φ′, by which each entry of M changes that of W.
        self.rates = xp.where(gaps == 0, tied, divide(slopes - slopes[:, None], gaps))
        off_diagonal = gram * (1 - xp.eye(len(gram), dtype=gram.dtype))
        self.rest = self.rates * off_diagonal
        # How M's eigenvectors turn. It is zero, and only a second derivative needs it.
        self.turn = divide(off_diagonal - stop_gradient(off_diagonal), gaps)

    def value(self) -> Array:
        return self.penalty.value(self.values).sum()

    def gradient(self) -> Factors:
        a, b = (x * self.slopes + x @ self.rest for x in self.point[:2])
        return a, b

    def with_gradient_rest(self, x: Point, lam: Array) -> Point:
        rest = self.point.a @ self.rest, self.point.b @ self.rest
        return Point(*add(x[:2], lam, rest), x.offsets)

    def with_hessian_rest(self, x: Point, lam: Array, along: Point) -> Point:
        (a, b, _), turn = self.point, self.turn
        change = cross(a, along.a) + cross(b, along.b)
        change = (change + change.T) / 2
        of_slopes = self.rates * (change + change @ turn - turn @ change)
        of_slopes = of_slopes + turn @ of_slopes - of_slopes @ turn
        rest = along.a @ self.rest + a @ of_slopes, along.b @ self.rest + b @ of_slopes
        return Point(*add(x[:2], lam, rest), x.offsets)


def bend(penalty: Penalty, point: Point) -> Straight:
    return Straight(point) if penalty.is_linear else Bent(point, penalty)
