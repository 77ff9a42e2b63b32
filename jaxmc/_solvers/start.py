"""The first primal-dual pair, cold or from an earlier solution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.linalg import qr
from jaxmc._numerics.loops import fori_loop
from jaxmc._observations import Observations
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution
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
    problem: Problem, start: Solution, cold_dual: Array, power_steps: Array | int
) -> tuple[Pair, Array, Array]:
    """The pair, its estimate at the cells, and the dual norm of the dual point used.

    That point is the start's or, if it has none, ``cold_dual``. The columns of the
    basis beyond the start's rank come from power steps on it.
    """
    obs, penalty = problem.obs, problem.penalty
    a, b, offsets = problem.variables(start)
    dual = obs.restrict(start.dual)
    is_cold, is_active = ~dual.any(), b.any(axis=0)
    dual = jnp.where(is_cold, cold_dual, dual)

    def power_step(_: Array, basis: Array) -> Array:
        image = penalty.rmatmul(obs, dual, penalty.matmul(obs, dual, basis))
        return qr(jnp.where(is_active, b, image))[0]

    noise = fixed_noise(b.shape, b.dtype)
    basis = fori_loop(0, power_steps, power_step, noise)
    norm = penalty.dual_norm_on(obs, dual, basis)
    multiplier = dual * divide(1, norm)
    left = a @ (b.T @ basis) * is_active
    estimate = problem.estimate(left, basis, offsets)
    sizes = problem.sizes(estimate, offsets, jnp.zeros_like(norm))
    plain_lam = problem.objective.first_lam(sizes, jnp.sqrt(squared(multiplier)))
    multiplier = jnp.where(is_cold, 0, multiplier)
    return Pair(left, basis, offsets, multiplier, plain_lam), estimate, norm
