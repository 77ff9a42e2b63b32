"""A free mean with row and column offsets under ridge penalties, or none of them.

With features F, a side's offsets are [I, F] times its coordinates, which are penalised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._numerics import arrays
from jaxmc._numerics.arrays import as_float, divide, magnitude
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.programs import program
from jaxmc._observations import Layout, Observations
from jaxmc._terms.feature_map import FeatureMap
from jaxmc._terms.features import NO_FEATURES, Coefficients, Features

# Of `RidgeOffsets.solve`, which gives NaN beyond them. Only a long chain of rows and
# columns under a tiny penalty needs more than a few hundred.
_MAX_STEPS = 100_000


class Offsets(NamedTuple):
    """The matrix ``mean + row[:, None] + col``."""

    mean: Array
    row: Array
    col: Array

    def at_cells(self, obs: Layout) -> Array:
        return obs.outer_sum(self.mean + self.row, self.col)


class Side(NamedTuple):
    """The offsets of the rows, or those of the columns."""

    name: str
    sums: Callable[[Array], Array]
    ridge: Array


class RidgeOffsets(NamedTuple):
    """The term ½γ‖a‖² + ½γ‖b‖², with a γ for each side.

    Its variable is an `Offsets` of coordinates: without features, the offsets.
    """

    ridge: Array
    features: Features = NO_FEATURES

    @property
    def has_mean(self) -> bool:
        return True

    def transpose(self) -> "RidgeOffsets":
        return RidgeOffsets(self.ridge[::-1], Features(*self.features[::-1]))

    def is_valid(self) -> Array:
        return xp.all(xp.isfinite(self.ridge) & (self.ridge > 0))

    def centre(self, obs: Layout) -> Array:
        """What can be taken off the data without changing the problem."""
        return _mean(obs)

    def variable(self, obs: Layout, offsets: Offsets, known: Coefficients) -> Any:
        row, col = (
            side.coordinates(x[:, None], None if shared is None else shared[:, None])
            for side, x, shared in zip(
                self.maps(obs), offsets[1:], known[2:], strict=True
            )
        )
        row, col = row[:, 0], col[:, 0]
        if any(self.features):
            # An empty line has no offset of its own, whatever other features gave it.
            row, col = (
                x * xp.pad(counts > 0, (0, len(x) - len(counts)), constant_values=True)
                for x, counts in zip((row, col), obs.line_counts(), strict=True)
            )
        return Offsets(offsets.mean, row, col)

    def constant(self, obs: Layout, mean: Array) -> Any:
        return Offsets(mean, *(xp.zeros(x.width, mean.dtype) for x in self.maps(obs)))

    def expand(self, obs: Layout, x: Offsets) -> Offsets:
        """With `coefficients`, the inverse of `variable`."""
        if not any(self.features):
            return x
        row, col = self.maps(obs)
        return Offsets(
            x.mean, row.matmul(x.row[:, None])[:, 0], col.matmul(x.col[:, None])[:, 0]
        )

    def coefficients(self, obs: Layout, x: Offsets) -> tuple[Any, Any]:
        row, col = self.maps(obs)
        return row.coefficients(x.row), col.coefficients(x.col)

    def sides(self, obs: Layout) -> tuple[Side, ...]:
        row, col = self.ridge
        return Side("row", obs.row_sums, row), Side("col", obs.col_sums, col)

    def at_cells(self, obs: Layout, x: Offsets) -> Array | float:
        return self.expand(obs, x).at_cells(obs)

    def term_sizes(self, obs: Layout, x: Offsets) -> Array | float:
        """The size of the terms of `at_cells`."""
        row, col = (
            side.term_sizes(part[:, None])[:, 0]
            for side, part in zip(self.maps(obs), x[1:], strict=True)
        )
        return Offsets(abs(x.mean), row, col).at_cells(obs)

    def dual_term_sizes(self, obs: Layout, y: Array) -> Array | float:
        """The penalty of `from_dual`, if the features' terms did not cancel in it."""
        return sum(
            features.squares(side.sums(y**2)).sum() / side.ridge
            for side, features in zip(self.sides(obs), self.maps(obs), strict=True)
        )

    def inner(self, x: Offsets, z: Offsets) -> Array | float:
        """The inner product in which the penalty is half the squared norm."""
        return self.ridge[0] * (x.row @ z.row) + self.ridge[1] * (x.col @ z.col)

    def penalised(self, x: Offsets) -> Any:
        """The part that the penalty acts on."""
        return x._replace(mean=xp.zeros_like(x.mean))

    def gradient(self, obs: Layout, slope: Array, x: Offsets) -> Any:
        """Of the penalty plus a loss with this derivative at the cells."""
        mean, row, col = self.adjoint(obs, slope)
        return Offsets(mean, row + self.ridge[0] * x.row, col + self.ridge[1] * x.col)

    def preconditioner(self, obs: Layout, curvature: Array) -> Callable[[Any], Any]:
        """The sum of the inverses for the mean with each side."""
        by_row, by_col = (
            _side_preconditioner(side.sums(curvature), side.ridge, features)
            for side, features in zip(self.sides(obs), self.maps(obs), strict=True)
        )

        def apply(x: Offsets) -> Offsets:
            (shift, row), (other, col) = by_row(x.mean, x.row), by_col(x.mean, x.col)
            return Offsets(shift + other, row, col)

        return apply

    def solve(self, obs: Layout, curvature: Array, rhs: Offsets) -> Any:
        """Apply the inverse Hessian, to rounding error. Differentiable."""

        def hessian(x: Offsets) -> Offsets:
            return self.gradient(obs, curvature * self.at_cells(obs, x), x)

        def inverse(rhs: Offsets) -> Offsets:
            precondition = self.preconditioner(obs, curvature)
            tol = 16 * float(xp.finfo(curvature.dtype).eps)
            x, solved = conjugate_gradients(hessian, rhs, precondition, tol, _MAX_STEPS)
            return jax.tree.map(lambda x: xp.where(solved, x, xp.nan), x)

        return linear_solve(hessian, rhs, inverse)

    def dual_feasible(self, y: Array, curvature: Array | None) -> Array:
        """With Σy = 0, as the free mean demands, by a Newton step in the mean.

        That step can leave the domain of a loss's conjugate. So without a curvature
        the entries of the prevailing sign are scaled towards zero, which cannot.
        """
        if curvature is not None:
            return y - curvature * divide(*map(arrays.total, (y, curvature)))
        up, down = (arrays.total(xp.maximum(x, 0)) for x in (y, -y))
        return y * divide(xp.minimum(up, down), xp.where(y > 0, up, down))

    def from_dual(self, obs: Layout, y: Array) -> Any:
        """The offsets that are optimal for y; the conjugate is their penalty."""
        _, row, col = self.adjoint(obs, y)
        return Offsets(xp.zeros((), y.dtype), row / self.ridge[0], col / self.ridge[1])

    def maps(self, obs: Layout) -> tuple[FeatureMap, FeatureMap]:
        ones = (xp.ones(n, obs.values.dtype) for n in obs.shape)
        row, col = map(FeatureMap, ones, self.features)
        return row, col

    def adjoint(self, obs: Layout, cells: Array) -> Offsets:
        """The transpose of `at_cells`."""
        sums = obs.row_sums(cells), obs.col_sums(cells)
        row, col = (
            side.rmatmul(x[:, None])[:, 0] if side.blocks else x
            for side, x in zip(self.maps(obs), sums, strict=True)
        )
        return Offsets(sums[1].sum(), row, col)


def _side_preconditioner(
    total: Array, ridge: Array, features: FeatureMap
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """For the mean and one side, whose lines have this ``total`` curvature.

    It is exact without features. A diagonal would miss that the mean and a side can
    move against each other. Coefficients are treated as in `FeatureMap.preconditioner`.
    """
    n, share = len(total), total / (total + ridge)

    def exact(mean: Array, rhs: Array) -> tuple[Array, Array]:
        shift = divide(mean - share @ rhs, ridge * share.sum())
        return shift, rhs / (total + ridge) - share * shift

    if not features.blocks:
        return exact
    reduced = (ridge * share)[:, None]
    schur_solve = features.coefficient_preconditioner(reduced, ridge, has_mean=True)

    def apply(mean: Array, rhs: Array) -> tuple[Array, Array]:
        shift, own = exact(mean, rhs[:n])
        pulled = features.to_features((total * (shift + own))[:, None])
        coefficients = schur_solve(rhs[n:, None] - pulled)
        coupling = total * features.shared(coefficients)[:, 0]
        less_shift, less_own = exact(coupling.sum(), coupling)
        return shift - less_shift, xp.concatenate([own - less_own, coefficients[:, 0]])

    return apply


class NoOffsets(NamedTuple):
    """The operations of `RidgeOffsets` on the variable None, an empty pytree."""

    @property
    def has_mean(self) -> bool:
        return False

    def transpose(self) -> "NoOffsets":
        return self

    def is_valid(self) -> Array:
        return xp.array(True)

    def centre(self, obs: Layout) -> Array:
        return xp.zeros((), obs.values.dtype)

    def variable(self, obs: Layout, offsets: Offsets, known: Coefficients) -> Any:
        return None

    def constant(self, obs: Layout, mean: Array) -> Any:
        return None

    def coefficients(self, obs: Layout, x: Any) -> tuple[Any, Any]:
        return None, None

    def expand(self, obs: Layout, x: Any) -> Offsets:
        return Offsets(*(xp.zeros(s, obs.values.dtype) for s in ((), *obs.shape)))

    def sides(self, obs: Layout) -> tuple[Side, ...]:
        return ()

    def at_cells(self, obs: Layout, x: Any) -> Array | float:
        return 0.0

    def term_sizes(self, obs: Layout, x: Any) -> Array | float:
        return 0.0

    def dual_term_sizes(self, obs: Layout, y: Array) -> Array | float:
        return 0.0

    def inner(self, x: Any, z: Any) -> Array | float:
        return 0.0

    def penalised(self, x: Any) -> Any:
        return None

    def gradient(self, obs: Layout, slope: Array, x: Any) -> Any:
        return None

    def preconditioner(self, obs: Layout, curvature: Array) -> Callable[[Any], Any]:
        return lambda x: None

    def solve(self, obs: Layout, curvature: Array, rhs: Any) -> Any:
        return None

    def dual_feasible(self, y: Array, curvature: Array | None) -> Array:
        return y

    def from_dual(self, obs: Layout, y: Array) -> Any:
        return None

    def adjoint(self, obs: Layout, cells: Array) -> None:
        return None


OffsetTerm = RidgeOffsets | NoOffsets


def checked_offsets(offsets: Any, obs: Observations, features: Features) -> OffsetTerm:
    ridge = checked_ridge(offsets, obs)
    return NoOffsets() if ridge is None else RidgeOffsets(ridge, features)


def checked_ridge(offsets: Any, obs: Observations) -> Array | None:
    """The ``offsets`` argument as a pair of penalties, for rows and for columns."""
    if offsets is None:
        return None
    if isinstance(offsets, bool) or xp.shape(as_float(offsets)) not in ((), (2,)):
        raise ValueError(
            "offsets must be None, one ridge penalty such as 5.0, or a pair of them "
            f"for rows and columns, but is {offsets!r}."
        )
    for penalty in jax.tree.leaves(offsets):
        for part in penalty if xp.ndim(penalty) else [penalty]:
            check_number("The offsets' penalty", part, positive=True)
    return xp.broadcast_to(as_float(offsets).astype(obs.values.dtype), (2,))


def _mean(obs: Layout) -> Array:
    """The mean of the observed values; exactly their value if they are all equal."""
    scale = magnitude(obs.values)
    mean = scale * (
        xp.sum(obs.values / scale) / xp.maximum(obs.count, 1).astype(scale.dtype)
    )
    low = xp.min(obs.values, where=obs.observed, initial=xp.inf)
    high = xp.max(obs.values, where=obs.observed, initial=-xp.inf)
    return stop_gradient(xp.clip(mean, low, high))


@program(is_small=True)
def fit_offsets(observations: Observations, ridge: Array) -> Offsets:
    """The offsets that minimise ‖r‖² + their penalty, with no low-rank part."""
    obs, term = observations.packed(), RidgeOffsets(ridge)
    centre = _mean(obs)
    values = obs.residual(centre)
    scale = magnitude(values)
    rhs = term.gradient(obs, values / scale, NoOffsets().expand(obs, None))
    fitted = term.solve(obs, obs.observed.astype(values.dtype), rhs)
    return Offsets(centre + scale * fitted.mean, scale * fitted.row, scale * fitted.col)


def likely_ridge(obs: Observations) -> Array:
    """The variance of the residual over that of the row, and of the column, offsets.

    These are the best penalties if the offsets are Gaussian. They come from one
    expectation-maximisation step from penalties of 1.
    """
    values = obs.residual(_mean(obs))
    obs = obs.replace(values=values / magnitude(values))
    fitted = fit_offsets(obs, xp.ones(2, values.dtype))
    noise = xp.mean(obs.residual(fitted.at_cells(obs)) ** 2, where=obs.observed)
    spreads = [
        xp.mean(side**2 + noise / (count + 1), where=count > 0)
        for side, count in zip(fitted[1:], obs.line_counts(), strict=True)
    ]
    return xp.where(noise > 0, divide(noise, xp.stack(spreads)), 1)
