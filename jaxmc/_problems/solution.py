"""What every solver returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics.arrays import Code, select
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import check_indices
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._observations.kernels import sample_product
from jaxmc._terms.features import Coefficients, Features, feature_counts
from jaxmc._terms.offsets import Offsets


def default_tol(dtype: DTypeLike) -> float:
    return 1e-7 if dtype == jnp.float64 else 1e-4


class Status(Code):
    """Why a solver stopped. Compare with ``sol.status``, also under jit and vmap.

    Example:
        >>> jaxmc.Status.MAX_STEPS.message[:28]
        'The solver ran out of steps.'
    """

    CONVERGED = 0
    MAX_STEPS = 1
    RANK_CAPPED = 2
    PRECISION_FLOOR = 3
    INVALID_INPUT = 4
    LARGE_RESIDUAL = 5
    OVERFLOW = 6
    NO_MINIMUM = 7
    STALLED = 8

    @property
    def message(self) -> str:
        """The cause, and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: (
        "The duality gap is within tol. Under a concave penalty the fit is stationary, "
        "and for solve_rank it is a local minimum with a small residual."
    ),
    Status.MAX_STEPS: (
        "The solver ran out of steps. Raise max_steps, or pass this solution as init "
        "to go on from it."
    ),
    Status.RANK_CAPPED: (
        "The rank cap binds, so this is not the optimum. Raise max_rank, or lower the "
        "rank with a larger lam or delta."
    ),
    Status.PRECISION_FLOOR: (
        "Rounding error keeps the gap above tol. Raise tol or, in float32, pass "
        'float64 data after jax.config.update("jax_enable_x64", True). Very large '
        "features must be scaled down, and data near the smallest numbers of their "
        "dtype scaled up."
    ),
    Status.INVALID_INPUT: (
        "The input is invalid, and the result is NaN. There must be an observation; "
        "values, features and init must be finite; lam, delta, tol and all weights "
        "finite and not negative; offsets, a penalty's scale, Huber's delta and the "
        "weights of observed rows and columns positive; an operator linear; and the "
        "values within the loss's domain. "
        "Call the solver outside jit and vmap for an error that names the fault."
    ),
    Status.LARGE_RESIDUAL: (
        "solve_rank found a local minimum, but its residual is not small against its "
        "weakest component, so a better fit may exist. Try another rank, observe more "
        "cells, or use solve_penalized, whose optimum is certified."
    ),
    Status.OVERFLOW: (
        "A step overflowed, and this is the estimate before it. The values, weights, "
        "features or lam span more decades than the dtype holds. Bring them nearer to "
        "1, or use float64."
    ),
    Status.NO_MINIMUM: (
        "The values are all 0, all 1 under the logistic loss, or all censored. The "
        "free mean would fit them only at infinity, so the solver took no steps. Pass "
        "offsets=None, or add data with another value."
    ),
    Status.STALLED: (
        "Your solver has stopped moving, but the gap is still wide. Check that its "
        "fixed point is the optimum of this problem, weights included. For the exact "
        "problem, its pair needs a dual point."
    ),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The estimate ``left @ right.T + mean + row_offsets[:, None] + col_offsets``.

    Attributes:
        left, right: Balanced factors of X: R @ left and C @ right each have
            orthogonal columns, of squared lengths ``singular_values``. Columns
            beyond ``rank`` are zero.
        singular_values: Those of RXC, in descending order.
        mean, row_offsets, col_offsets: Zero unless ``offsets`` was given.
        dual: The feasible dual point that proves the gap, shaped like ``obs.values``.
        objective: The objective at this estimate.
        gap: A bound on (objective − optimum) / objective; NaN if the problem is not
            convex. ``dual`` then proves nothing.
        sigma: The noise estimate σ̂ = ‖r‖/√q, on the scale of the data. For
            `solve_scaled` it is the σ of the objective: it counts the cell weights and
            the offsets' penalty, and is 0 in collapse.
        steps: The number of steps taken.
        status: A `Status`, as an integer array.
        coefficients: With features F, the part of ``left`` that they explain is
            ``F @ coefficients.left``, and likewise for ``right``, ``row_offsets`` and
            ``col_offsets``. Each is None on a side without features. The balanced
            factors are then R times the rest, with the coefficients below it.
        derivative_status: Under ``check_derivative=True``, a `DerivativeStatus` as an
            integer array; otherwise None.
        outliers: From `solve_robust`, the sparse part, shaped like ``obs.values``. It
            is no part of the estimate. Other solvers give None.

    Example:
        >>> sol = jaxmc.solve_penalized(jaxmc.observe(jnp.ones((2, 2))), 1.0)
        >>> bool(sol.converged), int(sol.rank), round(float(sol.predict(0, 1)), 3)
        (True, 1, 0.5)
    """

    left: Array
    right: Array
    singular_values: Array
    mean: Array
    row_offsets: Array
    col_offsets: Array
    dual: Array
    objective: Array
    gap: Array
    sigma: Array
    steps: Array
    status: Array
    coefficients: Coefficients = Coefficients()
    derivative_status: Array | None = None
    outliers: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[-2], self.right.shape[-2]

    @property
    def rank(self) -> Array:
        """The rank of X, without the offsets."""
        return (self.singular_values > 0).sum(axis=-1)

    @property
    def converged(self) -> Array:
        """Whether ``gap <= tol``; but see `jaxmc.penalties` and `solve_rank`."""
        return self.status == Status.CONVERGED

    @property
    def collapsed(self) -> Array:
        """Whether σ̂ is zero: the estimate interpolates the data."""
        return self.sigma == 0

    @property
    def message(self) -> str:
        """The message of each status that occurs. Not traceable."""
        return " ".join(Status(code).message for code in np.unique(self.status))

    def to_dense(self) -> Array:
        """The whole estimated matrix, or a stack of them after vmap."""
        return _to_dense(self)

    def predict(self, rows: ArrayLike, cols: ArrayLike) -> Array:
        """The estimate at cells; NaN where a traced index is out of range."""
        check_indices("rows", rows, self.shape[0])
        check_indices("cols", cols, self.shape[1])
        return _predict(self, jnp.asarray(rows, int), jnp.asarray(cols, int))

    @property
    def _offsets(self) -> Offsets:
        return Offsets(self.mean, self.row_offsets, self.col_offsets)

    @core_settings
    def _at_cells(self, obs: Observations) -> Array:
        return obs.sample(self.left, self.right) + self._offsets.at_cells(obs)

    def _replace(self, **changes: Any) -> "Solution":
        return dataclasses.replace(self, **changes)

    def _or_else(self, other: "Solution") -> "Solution":
        """Keep one invalid solve from spoiling the warm starts that follow it."""
        return select(self.status == Status.INVALID_INPUT, other, self)

    def _resized(self, width: int) -> "Solution":
        """With the factors cut, or padded with zeros, to a number of columns."""
        if width == self.left.shape[-1]:
            return self
        wide = self.left, self.right, self.singular_values, *self.coefficients[:2]
        left, right, values, of_left, of_right = _with_width(wide, width)
        return self._replace(
            coefficients=self.coefficients._replace(left=of_left, right=of_right),
            left=left,
            right=right,
            singular_values=values,
        )

    def _for_features(self, features: Features) -> "Solution":
        """The same estimate, with zeros for any coefficients that do not fit."""
        width, counts = self.left.shape[-1], feature_counts(features)
        shapes = [(n, width) for n in counts] + [(n,) for n in counts]

        def fitting(old: Any, shape: tuple[int, ...]) -> Any:
            if not shape[0]:
                return None
            return old if np.shape(old) == shape else np.zeros(shape, self.left.dtype)

        parts = map(fitting, self.coefficients, shapes)
        return self._replace(coefficients=Coefficients(*parts))

    def _transpose(self) -> "Solution":
        left, right, row_offsets, col_offsets = self.coefficients
        return self._replace(
            coefficients=Coefficients(right, left, col_offsets, row_offsets),
            left=self.right,
            right=self.left,
            row_offsets=self.col_offsets,
            col_offsets=self.row_offsets,
        )._with_cells(xp.transpose)

    def _with_cells(self, change: Callable[[Array], Array]) -> "Solution":
        """With a change made to each field that is shaped like the values."""
        dual, outliers = jax.tree.map(change, (self.dual, self.outliers))
        return self._replace(dual=dual, outliers=outliers)


@program("width", is_small=True)
def _with_width(arrays: tuple, width: int) -> tuple:
    def resize(x: Array) -> Array:
        missing = max(width - x.shape[-1], 0)
        return xp.pad(x[..., :width], [(0, 0)] * (x.ndim - 1) + [(0, missing)])

    return jax.tree.map(resize, arrays)


@program(is_small=True)
def _to_dense(sol: Solution) -> Array:
    rows = sol.mean[..., None] + sol.row_offsets
    return sol.left @ sol.right.mT + (
        rows[..., :, None] + sol.col_offsets[..., None, :]
    )


@program(is_small=True)
def _predict(sol: Solution, rows: Array, cols: Array) -> Array:
    if sol.left.ndim > 2:
        return jax.vmap(_predict, (0, None, None))(sol, rows, cols)
    rows, cols = jnp.broadcast_arrays(rows, cols)
    i, j = jnp.clip(rows, 0, sol.shape[0] - 1), jnp.clip(cols, 0, sol.shape[1] - 1)
    offsets = sol.mean + sol.row_offsets[i] + sol.col_offsets[j]
    estimate = sample_product(sol.left, sol.right, i, j) + offsets
    return jnp.where((i == rows) & (j == cols), estimate, jnp.nan)
