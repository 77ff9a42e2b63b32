"""A certificate is a proof in float32 too: on long lines, and at any scale."""

import jax
import numpy as np
import pytest
from cases import LAYOUTS, case

import jaxmc
from jaxmc._numerics.arrays import cross


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_very_long_columns_of_equal_values_are_certified(layout):
    shape = (200_000, 2)
    c = case()._replace(
        data=np.ones(shape), mask=np.random.default_rng(0).random(shape) < 0.9
    )
    obs = c.obs(layout, np.float32)
    for share in (0.5, 0.8, 0.95):
        lam = np.float32(share * np.linalg.norm(c.mask * 1.0, 2))
        sol = jaxmc.solve_penalized(obs, lam, max_steps=100)
        dual, estimate = c.scatter(sol.dual), np.asarray(sol.to_dense(), float)
        assert sol.converged and np.linalg.norm(dual, 2) <= lam
        primal = np.sum((estimate - 1)[c.mask] ** 2) / 2 + lam * np.linalg.norm(
            estimate, "nuc"
        )
        assert primal - (dual.sum() - np.sum(dual**2) / 2) <= 1e-4 * primal


@pytest.mark.parametrize("width", [1, 3, 24, 70])
def test_a_long_gram_matrix_is_within_the_allowance_for_rounding(width):
    x = np.full((100_000, width), 0.7, np.float32)
    error = np.abs(jax.jit(cross)(x, x) / (len(x) * float(x[0, 0]) ** 2) - 1).max()
    assert error < 2 * 128 * np.finfo(np.float32).eps


def test_a_line_longer_than_a_run_is_summed_whole():
    rng = np.random.default_rng(0)
    mask = rng.random((30_000, 5)) < [0.9, 0.5, 0.001, 0, 0.2]
    c = case()._replace(data=rng.standard_normal(mask.shape), mask=mask)
    obs, thin = c.obs("sparse", np.float32), rng.random((30_000, 2), np.float32)
    assert np.array_equal(obs.line_counts()[1], mask.sum(axis=0))
    expected = (c.data * mask).T @ thin
    assert np.allclose(obs.rmatmul(obs.values, thin), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_no_start_vector_coincides_with_data_from_a_small_seed(seed):
    rng = np.random.default_rng(seed)
    v, u = (np.linalg.qr(rng.normal(size=(3, n)).T)[0] for n in (30, 40))
    assert jaxmc.lambda_max(jaxmc.observe((u * [1, 2, 3]) @ v.T)) == pytest.approx(3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("spoil", [lambda x: x + 1e9, lambda x: x * 1e-39])
def test_data_that_float32_cannot_hold_get_a_warning(layout, spoil, without_x64):
    c = case()
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        c._replace(data=spoil(c.data)).obs(layout)
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        c.obs().with_values(spoil(c.data))


@pytest.mark.usefixtures("library")
def test_data_near_underflow_are_right_or_not_converged():
    c = case()
    expected = jaxmc.solve_penalized(c.obs(), 1.0).to_dense()
    for unit in (1e-30, 1e-37):
        obs = c._replace(data=c.data * unit).obs(dtype=np.float32)
        sol = jaxmc.solve_penalized(obs, unit)
        error = np.abs(np.asarray(sol.to_dense(), float) / unit - expected).max()
        assert sol.converged == (error < 1e-2) == (unit == 1e-30)
    assert "scaled up" in sol.message
