"""The first iterate, cold or from an earlier solution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._arrays import divide, fixed_noise, squared
from jaxmc._observations import Observations
from jaxmc._offsets import zero_offsets
from jaxmc._solvers.admm import Iterate
from jaxmc._solvers.gap import measure
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution
from jaxmc._spectral import gram_product, norm_on
from jaxmc._weights import at_cells, inverse

_POWER_STEPS = 2


def zero_solution(obs: Observations, width: int) -> Solution:
    """A cold start. It is a Solution so that cold and warm solves compile once."""
    (n_rows, n_cols), dtype = obs.shape, obs.values.dtype
    zero, code = np.zeros((), dtype), np.zeros((), np.int32)
    return Solution(
        left=np.zeros((n_rows, width), dtype),
        right=np.zeros((n_cols, width), dtype),
        singular_values=np.zeros(width, dtype),
        mean=zero,
        row_offsets=np.zeros(n_rows, dtype),
        col_offsets=np.zeros(n_cols, dtype),
        dual=np.zeros(obs.values.shape, dtype),
        objective=zero,
        gap=zero,
        sigma=zero,
        steps=code,
        status=code,
        _pace=zero,
    )


def data_size(problem: Problem) -> Array:
    """‖RMC‖ on the observed cells."""
    obs = problem.obs
    return jnp.sqrt(squared(at_cells(problem.weights, obs) * obs.values))


def first_iterate(
    problem: Problem, init: Solution, width: int
) -> tuple[Iterate, Array]:
    """The iterate, and the first τ."""
    obs, weights = problem.obs, problem.weights
    init = init._resized(width)
    left, right = weights.row[:, None] * init.left, weights.col[:, None] * init.right
    w = at_cells(weights, obs)
    dual = obs._restrict(init.dual) * at_cells(inverse(weights), obs)
    is_cold = ~dual.any()
    direction = jnp.where(is_cold, w * obs.values, dual)
    is_live = right.any(axis=0)

    def refine(_: Array, basis: Array) -> Array:
        spare = gram_product(obs, direction, basis)
        return jnp.linalg.qr(jnp.where(is_live, right, spare))[0]

    noise = fixed_noise(right.shape, right.dtype)
    basis = jax.lax.fori_loop(0, _POWER_STEPS, refine, noise)
    size = norm_on(obs, direction, basis)
    direction *= divide(1, size)
    zero = jnp.zeros((), right.dtype)
    x = Iterate(
        left=left @ (right.T @ basis) * is_live,
        basis=basis,
        multiplier=jnp.where(is_cold, 0, direction),
        offsets=zero_offsets(obs) if problem.ridge is None else init._offsets,
        slack=zero,
        overflow=zero,
    )
    fit, _ = measure(problem, x)
    slack = problem.objective.first_slack(fit, jnp.sqrt(squared(w * direction)))
    tau = jnp.where(is_cold, size / 2, init._pace * data_size(problem))
    return x._replace(slack=slack), jnp.where(tau > 0, tau, 1)
