"""The first primal-dual pair, cold or from an earlier solution."""

from typing import Any

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_basis, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import as_factors, factored_svd, qr
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.algorithm import Pair


def zero_solution(obs: Observations, width: int) -> Solution:
    """A cold start. It is a Solution so that cold and warm solves compile once."""
    n_rows, n_cols = obs.shape

    # NumPy's zeros, since each new shape of JAX's would be compiled.
    def zeros(*shape: int, dtype: Any = obs.values.dtype) -> Any:
        return np.zeros(shape, dtype)

    return Solution(
        left=zeros(n_rows, width),
        right=zeros(n_cols, width),
        singular_values=zeros(width),
        mean=zeros(),
        row_offsets=zeros(n_rows),
        col_offsets=zeros(n_cols),
        dual=zeros(*obs.values.shape),
        objective=zeros(),
        gap=zeros(),
        sigma=zeros(),
        steps=zeros(dtype=np.int32),
        status=zeros(dtype=np.int32),
    )


@program("has_offsets", is_small=True)
def from_matrix(
    zero: Solution, x: Array, weights: Weights, has_offsets: bool
) -> Solution:
    """Return a start whose estimate is x, given a `zero_solution`."""
    if has_offsets:
        mean = x.mean()
        row, col = x.mean(axis=1) - mean, x.mean(axis=0) - mean
        zero = zero._replace(mean=mean, row_offsets=row, col_offsets=col)
    row, col = (side[:, None] for side in weights)
    u, values, v = factored_svd(*as_factors(row * (x - zero.to_dense()) * col.T))
    left, right = divide(u * xp.sqrt(values), row), divide(v * xp.sqrt(values), col)
    return zero._replace(left=left, right=right, singular_values=values)


def first_pair(
    problem: Problem,
    start: Solution | None,
    width: int,
    power_steps: Array | int,
    cell_scale: Array | int = 1,
) -> tuple[Pair, Array, Array]:
    """The pair, its estimate at the cells, and the dual norm of the dual point used.

    That point is the start's or, if it has none, its residual times ``cell_scale``. The
    columns of the basis beyond the start's rank come from power steps on it.
    """
    obs, dtype = problem.obs, problem.obs.values.dtype
    a, b = (xp.zeros((side.width, width), dtype) for side in problem.weighting.maps)
    if start is None:
        offsets = problem.offsets.constant(obs, problem.first_mean())
        estimate = obs.restrict(problem.offsets.at_cells(obs, offsets)).astype(dtype)
        is_cold, is_active, dual = xp.array(True), xp.array(False), estimate
    else:
        a, b, offsets = problem.variables(start)
        estimate, dual = problem.estimate(a, b, offsets), obs.restrict(start.dual)
        is_cold, is_active = ~dual.any(), b.any(axis=0)
    residual = problem.objective.first_residual(-problem.slope(estimate))
    dual = xp.where(is_cold, cell_scale * residual, dual)
    matrix = problem.dual_matrix(dual)

    def power_step(_: Array, basis: Array) -> Array:
        image = matrix.transposed_times(matrix.times(basis))
        return qr(xp.where(is_active, b, image))[0]

    basis = fixed_basis(b.shape, dtype)
    if start is not None or width < len(b):
        basis = fori_loop(0, power_steps, power_step, basis)
    norm = xp.maximum(matrix.norm_on(basis), 0)
    multiplier = dual * divide(1, norm)
    left = a if start is None else a @ (b.T @ basis) * is_active
    if problem.penalty.is_symmetric:  # the start may not be
        left = problem.penalty._left(left, basis)
        estimate = problem.estimate(left, basis, offsets)
    sizes = problem.sizes(estimate, offsets, xp.zeros_like(norm))
    plain_lam = problem.objective.first_lam(sizes, xp.sqrt(squared(multiplier)))
    multiplier = xp.where(is_cold, 0, multiplier)
    return Pair(left, basis, offsets, multiplier, plain_lam), estimate, norm
