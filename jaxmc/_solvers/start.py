"""The first iterate, cold or from an earlier solution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.linalg import qr
from jaxmc._observations import Observations
from jaxmc._observations.weights import at_cells, inverse
from jaxmc._solvers.admm import Iterate
from jaxmc._solvers.gap import measure
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution
from jaxmc._terms.offsets import zero_offsets
from jaxmc._terms.spectral import gram_product, norm_on

_POWER_STEPS = 2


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
        _pace=zeros(),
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
    dual = obs.restrict(init.dual) * at_cells(inverse(weights), obs)
    is_cold = ~dual.any()
    direction = jnp.where(is_cold, w * obs.values, dual)
    is_live = right.any(axis=0)

    def refine(_: Array, basis: Array) -> Array:
        spare = gram_product(obs, direction, basis)
        return qr(jnp.where(is_live, right, spare))[0]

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
