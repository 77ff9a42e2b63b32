"""A free mean with row and column offsets under ridge penalties, or none of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import as_float, divide, magnitude
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Layout, Observations

# Of `fit_offsets`, which gives NaN beyond them. Only a long chain of rows and columns
# under a tiny penalty needs more than a few hundred.
_MAX_STEPS = 100_000


class Offsets(NamedTuple):
    """The matrix ``mean + row[:, None] + col``."""

    mean: Array
    row: Array
    col: Array

    def at_cells(self, obs: Layout) -> Array:
        row, col = obs.broadcast(self.mean + self.row, self.col)
        return row + col


class Side(NamedTuple):
    """The offsets of the rows, or those of the columns."""

    name: str
    sums: Callable[[Array], Array]
    ridge: Array


class RidgeOffsets(NamedTuple):
    """The term ½γ‖a‖² + ½γ‖b‖², with a γ for each side. Its variable is `Offsets`."""

    ridge: Array

    def transpose(self) -> "RidgeOffsets":
        return RidgeOffsets(self.ridge[::-1])

    def is_valid(self) -> Array:
        return jnp.all(jnp.isfinite(self.ridge) & (self.ridge > 0))

    def centre(self, obs: Layout) -> Array:
        """What can be taken off the data without changing the problem."""
        return _mean(obs)

    def variable(self, offsets: Offsets) -> Any:
        return offsets

    def expand(self, obs: Layout, x: Offsets) -> Offsets:
        """The inverse of `variable`."""
        return x

    def sides(self, obs: Layout) -> tuple[Side, ...]:
        row, col = self.ridge
        return Side("row", obs.row_sums, row), Side("col", obs.col_sums, col)

    def at_cells(self, obs: Layout, x: Offsets) -> Array | float:
        return x.at_cells(obs)

    def inner(self, x: Offsets, z: Offsets) -> Array | float:
        """The inner product in which the penalty is half the squared norm."""
        return self.ridge[0] * (x.row @ z.row) + self.ridge[1] * (x.col @ z.col)

    def gradient(self, obs: Layout, slope: Array, x: Offsets) -> Any:
        """Of the penalty plus a loss with this derivative at the cells."""
        row, col = obs.row_sums(slope), obs.col_sums(slope)
        return Offsets(
            col.sum(), row + self.ridge[0] * x.row, col + self.ridge[1] * x.col
        )

    def preconditioner(self, obs: Layout, curvature: Array) -> Callable[[Any], Any]:
        """The sum of the exact inverses for the mean with each side.

        A diagonal would miss that the mean and a side can move against each other.
        """
        totals = [side.sums(curvature) for side in self.sides(obs)]

        def solve(mean: Array, rhs: Array, total: Array, ridge: Array) -> tuple:
            share = total / (total + ridge)
            shift = divide(mean - share @ rhs, ridge * share.sum())
            return shift, rhs / (total + ridge) - share * shift

        def apply(x: Offsets) -> Offsets:
            by_row, row = solve(x.mean, x.row, totals[0], self.ridge[0])
            by_col, col = solve(x.mean, x.col, totals[1], self.ridge[1])
            return Offsets(by_row + by_col, row, col)

        return apply

    def dual_feasible(self, y: Array, curvature: Array) -> Array:
        """With Σy = 0, as the free mean demands, by a Newton step in the mean."""
        return y - curvature * divide(y.sum(), curvature.sum())

    def from_dual(self, obs: Layout, y: Array) -> Any:
        """The offsets that are optimal for y; the conjugate is their penalty."""
        row, col = (side.sums(y) / side.ridge for side in self.sides(obs))
        return Offsets(jnp.zeros((), y.dtype), row, col)

    def fit(self, obs: Observations) -> Any:
        return fit_offsets(obs, self.ridge)


class NoOffsets(NamedTuple):
    """The operations of `RidgeOffsets` on the variable None, an empty pytree."""

    def transpose(self) -> "NoOffsets":
        return self

    def is_valid(self) -> Array:
        return jnp.array(True)

    def centre(self, obs: Layout) -> Array:
        return jnp.zeros((), obs.values.dtype)

    def variable(self, offsets: Offsets) -> Any:
        return None

    def expand(self, obs: Layout, x: Any) -> Offsets:
        return Offsets(*(jnp.zeros(s, obs.values.dtype) for s in ((), *obs.shape)))

    def sides(self, obs: Layout) -> tuple[Side, ...]:
        return ()

    def at_cells(self, obs: Layout, x: Any) -> Array | float:
        return 0.0

    def inner(self, x: Any, z: Any) -> Array | float:
        return 0.0

    def gradient(self, obs: Layout, slope: Array, x: Any) -> Any:
        return None

    def preconditioner(self, obs: Layout, curvature: Array) -> Callable[[Any], Any]:
        return lambda x: None

    def dual_feasible(self, y: Array, curvature: Array) -> Array:
        return y

    def from_dual(self, obs: Layout, y: Array) -> Any:
        return None

    def fit(self, obs: Observations) -> Any:
        return None


OffsetTerm = RidgeOffsets | NoOffsets


def checked_offsets(offsets: Any, obs: Observations) -> OffsetTerm:
    ridge = checked_ridge(offsets, obs)
    return NoOffsets() if ridge is None else RidgeOffsets(ridge)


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


def _mean(obs: Layout) -> Array:
    """The mean of the observed values; exactly their value if they are all equal."""
    scale = magnitude(obs.values)
    mean = scale * (jnp.sum(obs.values / scale) / jnp.maximum(obs.count, 1))
    low = jnp.min(obs.values, where=obs.observed, initial=jnp.inf)
    high = jnp.max(obs.values, where=obs.observed, initial=-jnp.inf)
    return jax.lax.stop_gradient(jnp.clip(mean, low, high))


@jax.jit
def fit_offsets(observations: Observations, ridge: Array) -> Offsets:
    """The offsets that minimise ‖r‖² + their penalty, with no low-rank part."""
    obs, term = observations.packed(), RidgeOffsets(ridge)
    centre = _mean(obs)
    values = obs.residual(centre)
    scale = magnitude(values)

    def hessian(x: Offsets) -> Offsets:
        return term.gradient(obs, obs.restrict(x.at_cells(obs)), x)

    def solve(rhs: Offsets) -> Offsets:
        precondition = term.preconditioner(obs, obs.observed.astype(values.dtype))
        tol = 16 * float(jnp.finfo(values.dtype).eps)
        x, solved = conjugate_gradients(hessian, rhs, precondition, tol, _MAX_STEPS)
        return jax.tree.map(lambda x: jnp.where(solved, x, jnp.nan), x)

    rhs = term.gradient(obs, values / scale, NoOffsets().expand(obs, None))
    fitted = linear_solve(hessian, rhs, solve)
    return Offsets(centre + scale * fitted.mean, scale * fitted.row, scale * fitted.col)


def likely_ridge(obs: Observations) -> Array:
    """The variance of the residual over that of the row, and of the column, offsets.

    These are the best penalties if the offsets are Gaussian. They come from one
    expectation-maximisation step from penalties of 1.
    """
    values = obs.residual(_mean(obs))
    obs = obs.replace(values=values / magnitude(values))
    fitted = fit_offsets(obs, jnp.ones(2, values.dtype))
    noise = jnp.mean(obs.residual(fitted.at_cells(obs)) ** 2, where=obs.observed)
    spreads = [
        jnp.mean(side**2 + noise / (count + 1), where=count > 0)
        for side, count in zip(fitted[1:], obs.line_counts(), strict=True)
    ]
    return jnp.where(noise > 0, divide(noise, jnp.stack(spreads)), 1)
