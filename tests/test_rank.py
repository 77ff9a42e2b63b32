"""`solve_rank`: recovery near the information limit, and what its statuses mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import LAYOUTS, TALL, WIDE, case, relative_error, with_empty_lines
from scipy.optimize import least_squares

import jaxmc
from jaxmc import Status


def planted(seed, n, rank, oversampling, condition):
    """Cells at random, with at least ``rank`` in each line."""
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((n, rank)))[0] for _ in range(2))
    matrix = (u * np.geomspace(condition, 1, rank)) @ v.T
    while True:
        cells = rng.choice(n * n, int(oversampling * rank * (2 * n - rank)), False)
        rows, cols = np.divmod(cells, n)
        if min(np.bincount(x, minlength=n).min() for x in (rows, cols)) >= rank:
            return matrix, jaxmc.observe_entries(rows, cols, matrix[rows, cols], (n, n))


@pytest.mark.parametrize("condition", [1, 1e5])
def test_recovery_near_the_information_limit(condition, compiled, compilations):
    recovered = 0
    for seed in range(4):
        matrix, obs = planted(seed, 150, 5, 1.6, condition)
        sol = jaxmc.solve_rank(obs, 5, max_steps=150)
        error = relative_error(sol.to_dense(), matrix)
        assert sol.converged == (error < 1e-6)
        recovered += error < 1e-6
        if seed == 0:
            compilations.clear()
    assert recovered >= 3
    assert not compilations, "patterns of one size share a program"


@pytest.mark.parametrize(("layout", "shape"), [("dense", TALL), ("sparse", WIDE)])
@pytest.mark.usefixtures("library")
def test_the_noisy_fit_is_scipys_least_squares(layout, shape):
    c = case(shape, noise=0.3)
    u, values, vt = np.linalg.svd(c.truth)
    start = np.vstack([u[:, :2] * values[:2], vt[:2].T])

    def product(x):
        a, b = np.split(x.reshape(-1, 2), [shape[0]])
        return a @ b.T

    best = least_squares(
        lambda x: (product(x) - c.data)[c.mask], start.ravel(), ftol=1e-15, gtol=1e-12
    )
    sol = jaxmc.solve_rank(c.obs(layout), 2)
    assert sol.converged and np.isnan(sol.gap) and sol.rank == 2
    assert relative_error(sol.to_dense(), product(best.x)) < 1e-6
    assert sol.objective == pytest.approx(best.cost)
    assert sol.sigma == pytest.approx(np.sqrt(np.mean(best.fun**2)))
    expected = np.linalg.svd(product(best.x), compute_uv=False)[:2]
    assert np.allclose(sol.singular_values, expected)
    assert np.allclose(sol.left.T @ sol.left, np.diag(expected), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_convergence_with_a_large_residual_under_jit_and_vmap(dtype):
    """From about as many cells as parameters, many of these end in a false minimum."""
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((150, 14, 1)) * rng.standard_normal((150, 1, 14))
    masks = rng.random(matrices.shape) < 1.25 * 27 / 14**2

    def solve(matrix, mask):
        return jaxmc.solve_rank(jaxmc.observe(matrix, mask), 1, max_steps=120)

    sol = jax.jit(jax.vmap(solve))(matrices.astype(dtype), masks)
    sizes = [
        np.linalg.norm(x * masks, axis=(1, 2))
        for x in (np.asarray(sol.to_dense()) - matrices, matrices)
    ]
    residual = sizes[0] / sizes[1]
    assert sol.left.dtype == dtype and (residual > 1e-3).sum() > 5
    assert sol.converged.sum() > 75
    assert residual[sol.converged].max() < (1e-4 if dtype == np.float32 else 1e-9)


@pytest.mark.usefixtures("library")
def test_too_low_a_rank_leaves_a_large_residual_and_too_high_a_one_is_harmless():
    u, v = (np.linalg.qr(x)[0][:, :3] for x in (case().data, case().data.T))
    matrix = (u * [3, 2, 1.9]) @ v.T
    sol = jaxmc.solve_rank(jaxmc.observe(matrix), 2)
    assert sol.status == Status.LARGE_RESIDUAL and "another rank" in sol.message
    assert relative_error(sol.to_dense(), (u * [3, 2, 0]) @ v.T) < 1e-6
    c = case(rank=1, noise=0)
    sol = jaxmc.solve_rank(c.obs(), 2)
    assert sol.converged and relative_error(sol.to_dense(), c.truth) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("unit", [0, 1e-100, 1e100])
@pytest.mark.usefixtures("library")
def test_any_scale_and_empty_lines(layout, unit):
    c = case(TALL if layout == "dense" else WIDE, noise=0)
    keep = with_empty_lines(c).mask
    obs = c._replace(data=c.data * unit).obs(layout)
    sol = jaxmc.solve_rank(obs.subset(keep if layout == "dense" else keep[c.mask]), 2)
    expected = c.truth * np.outer(keep.any(1), keep.any(0)) * unit
    assert sol.converged and np.abs(sol.to_dense() - expected).max() <= 1e-7 * unit


@pytest.mark.usefixtures("library")
def test_limits_starts_and_bad_input():
    c = case(noise=0)
    early = jaxmc.solve_rank(c.obs(), 2, max_steps=3)
    assert early.status == Status.MAX_STEPS and early.steps == 3
    cold = jaxmc.solve_rank(c.obs(), 2)
    for init in (cold, jaxmc.solve_exact(c.obs())):
        warm = jaxmc.solve_rank(c.obs(), 2, init=init)
        assert warm.converged and warm.steps < cold.steps
    assert jaxmc.solve_penalized(c.obs(), 1.0, init=cold).converged
    with pytest.raises(ValueError, match="at most 16"):
        jaxmc.solve_rank(c.obs(), 17)
    with pytest.raises(TypeError, match="static"):
        jax.jit(jaxmc.solve_rank)(c.obs(), 2)
    spoilt = jax.jit(lambda x: jaxmc.solve_rank(jaxmc.observe(x, c.mask), 2))
    sol = spoilt(jnp.full(TALL, jnp.inf))
    assert sol.status == Status.INVALID_INPUT and np.isnan(sol.left).all()
