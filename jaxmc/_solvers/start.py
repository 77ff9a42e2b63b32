"""The first primal-dual pair, cold or from an earlier solution."""

from typing import Any

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_basis, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import qr
from jaxmc._numerics.loops import fori_loop
from jaxmc._observations import Observations
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.solver import Pair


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
    obs, penalty, dtype = problem.obs, problem.penalty, problem.obs.values.dtype
    a, b = (xp.zeros((side.width, width), dtype) for side in penalty.maps)
    if start is None:
        offsets = problem.offsets.constant(obs, problem.first_mean())
        estimate = obs.restrict(problem.offsets.at_cells(obs, offsets)).astype(dtype)
        is_cold, is_active, dual = xp.array(True), xp.array(False), estimate
    else:
        a, b, offsets = problem.variables(start)
        estimate, dual = problem.estimate(a, b, offsets), obs.restrict(start.dual)
        is_cold, is_active = ~dual.any(), b.any(axis=0)
    dual = xp.where(is_cold, -cell_scale * problem.slope(estimate), dual)

    def power_step(_: Array, basis: Array) -> Array:
        image = penalty.rmatmul(obs, dual, penalty.matmul(obs, dual, basis))
        return qr(xp.where(is_active, b, image))[0]

    basis = fixed_basis(b.shape, dtype)
    if start is not None or width < len(b):
        basis = fori_loop(0, power_steps, power_step, basis)
    norm = penalty.dual_norm_on(obs, dual, basis)
    multiplier = dual * divide(1, norm)
    left = a if start is None else a @ (b.T @ basis) * is_active
    sizes = problem.sizes(estimate, offsets, xp.zeros_like(norm))
    plain_lam = problem.objective.first_lam(sizes, xp.sqrt(squared(multiplier)))
    multiplier = xp.where(is_cold, 0, multiplier)
    return Pair(left, basis, offsets, multiplier, plain_lam), estimate, norm
