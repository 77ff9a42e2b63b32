"""Weights, proximal steps and the landmarks of λ."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import LAYOUTS, TALL, WIDE, case, relative_error

import jaxmc
from jaxmc import theory
from jaxmc._numerics.settings import core_settings
from jaxmc._terms import spectral

C = case(skew=10)
KEY = jax.random.key(0)


def power_law(n):
    p = np.arange(1.0, n + 1) ** -1.2
    return jaxmc.Marginals(p / p.sum(), p / p.sum())


def _observe(z):
    return jaxmc.observe(z, C.mask)


def _marginals(z):
    return jaxmc.marginals(z**2)


PURE = {
    "svt": lambda z, t: jaxmc.svt(z, t),
    "weighted_prox": lambda z, t: jaxmc.weighted_prox(z, t, C.weights),
    "sigma_update": lambda z, t: jaxmc.sigma_update(_observe(z), t * z),
    "hoeffding": lambda z, t: jaxmc.hoeffding_samples(_marginals(z), t, 0.05, True),
    "lambda_max": lambda z, t: jaxmc.lambda_max(_observe(z), offsets=t, scaled=True),
    "noise_free": lambda z, t: jaxmc.noise_free_lambda(KEY, jaxmc.observe(z, z > t)),
    "plain_lambda": lambda z, t: jaxmc.plain_lambda(_observe(z), t, z.std()),
    "scaled_lambda": lambda z, t: jaxmc.scaled_lambda(_observe(z), t, z.std()),
    "smoothed": lambda z, t: jaxmc.smoothed_weights(_marginals(z), t).row,
    "split": lambda z, t: jaxmc.split(KEY, _observe(z), t)[1].values,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", PURE)
def test_jit_of_vmap_matches_a_loop(name, dtype):
    z = np.random.default_rng(0).standard_normal((3, *TALL)).astype(dtype)
    t = np.array([0.2, 0.5, 0.9], dtype)
    batch = jax.jit(jax.vmap(PURE[name]))(z, t)
    loop = np.stack([PURE[name](*pair) for pair in zip(z, t, strict=True)])
    assert batch.dtype == dtype
    assert relative_error(batch, loop) < 100 * np.finfo(dtype).eps


def test_weighted_prox_is_the_prox_in_the_weighted_metric_only():
    c = case(skew=4)
    x, scale = cp.Variable(TALL), np.outer(*c.weights)
    misfit = cp.sum_squares(cp.multiply(scale, x - c.data)) / 2
    problem = cp.Problem(cp.Minimize(misfit + 2 * cp.normNuc(cp.multiply(scale, x))))
    problem.solve(solver="SCS", eps=1e-9)
    step = jaxmc.weighted_prox(c.data, 2.0, c.weights)
    assert relative_error(step, x.value) < 1e-6
    euclidean = jaxmc.solve_penalized(jaxmc.observe(c.data), 2.0, weights=c.weights)
    assert relative_error(step, euclidean.to_dense()) > 1e-2


def test_svt_of_traced_inf_is_nan_and_returns():
    assert np.isnan(jax.jit(jaxmc.svt)(jnp.full((3, 3), jnp.inf), 1.0)).all()


def test_smoothing_runs_from_ones_to_the_empirical_weights():
    p = power_law(50)
    assert (jaxmc.smoothed_weights(p, 0.0).row == 1).all()
    assert np.allclose(jaxmc.smoothed_weights(p, 1.0).col, np.sqrt(50 * p.col))
    assert np.mean(jaxmc.smoothed_weights(p, 0.3).row ** 2) == pytest.approx(1)
    assert np.allclose(theory.paper_smoothed_weights(p).col, np.sqrt(p.col) / 2 + 0.01)


def test_marginals_count_repeats_and_a_mask_is_flatter():
    rows, cols = np.random.default_rng(0).choice(20, (2, 2000), p=power_law(20).row)
    counts = np.zeros((20, 20))
    np.add.at(counts, (rows, cols), 1)
    drawn = jaxmc.marginals_from_draws(rows, cols, (20, 20))
    assert np.allclose(drawn.row, counts.sum(1) / 2000)
    assert np.allclose(drawn, jaxmc.marginals(counts))
    assert jaxmc.marginals(counts > 0).row.max() < drawn.row.max() / 3


def test_theorem_weights_are_a_multiple_of_the_empirical_ones():
    p = power_law(50)
    ratio = theory.theorem_weights(p, 5, 2.0).row / np.sqrt(p.row)
    assert np.allclose(ratio, np.sqrt(p.col[-5:].sum() / 50))


def test_hoeffding_bound_does_not_overflow(without_x64):
    p = power_law(500)
    assert jaxmc.hoeffding_samples(p, 0.5, 0.05) == pytest.approx(1.024e9, rel=1e-3)
    assert jaxmc.hoeffding_samples(p, 0.1, 0.05) == pytest.approx(2.56e10, rel=1e-3)
    both = jaxmc.hoeffding_samples(p, 0.5, 0.05, two_sided=True)
    assert both == pytest.approx(1.024e9 * np.log(4e4) / np.log(2e4), rel=1e-3)
    unsampled = jaxmc.Marginals(np.array([1.0, 0.0]), p.col)
    assert jaxmc.hoeffding_samples(unsampled, 0.5, 0.05) == np.inf


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [WIDE, (90, 70)])
def test_lambda_max_is_the_spectral_norm(layout, shape):
    c = case(shape, noise=10, skew=3)
    expected = np.linalg.norm(c.mask * c.data / np.outer(*c.weights), 2)
    found = jaxmc.lambda_max(c.obs(layout), weights=c.weights)
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("scaled", [False, True])
def test_rank_appears_just_below_lambda_max(scaled):
    c = case(WIDE, skew=10)
    options = {"weights": c.weights, "offsets": (2.0, 0.5)}
    largest = jaxmc.lambda_max(c.obs(), scaled=scaled, **options)
    solve = jaxmc.solve_scaled if scaled else jaxmc.solve_penalized
    above, below = (solve(c.obs(), f * largest, **options) for f in (1.01, 0.99))
    assert (above.rank, below.rank) == (0, 1)


def test_noise_free_lambda_matches_random_matrix_theory():
    obs = jaxmc.observe(np.ones((300, 200)))
    expected = 2 * (300**0.5 + 200**0.5) / 60_000
    assert jaxmc.noise_free_lambda(KEY, obs) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_partitions_the_cells(layout):
    obs = C.obs(layout)
    keys = jax.random.split(KEY, 400)
    parts = jax.vmap(lambda key: jaxmc.split(key, obs, 0.25))(keys)
    obs, (train, held) = jax.device_get((obs, parts))
    assert (train.values + held.values == obs.values).all()
    assert ((train.observed ^ held.observed) == obs.observed).all()
    assert (held.observed.reshape(400, -1).sum(1) == round(0.25 * C.mask.sum())).all()
    assert np.ptp(held.observed.mean(0)[obs.observed]) < 0.15


@pytest.mark.parametrize("rigorous_size", [0, 1000])
def test_spectral_bound_survives_a_poor_basis(rigorous_size, monkeypatch):
    monkeypatch.setattr(spectral, "RIGOROUS_SIZE", rigorous_size)

    @jax.jit
    @core_settings
    def bound(obs, cells, *arguments):
        products = jaxmc.problems.exact(obs).dual_matrix(cells).products
        return spectral.upper_bound(products, cells, *arguments)

    for seed in range(10):
        data = np.random.default_rng(seed).standard_normal((150, 100))
        _, values, vt = np.linalg.svd(data)
        obs = jaxmc.observe(data)
        misses_the_top = bound(obs, data, vt[1:9].T, values[1], 1e-6)
        assert values[0] <= misses_the_top <= values[1] + 4.1 * (values[0] - values[1])
        tight = bound(obs, data, vt[:8].T, values[0], 1e-9)
        assert values[0] <= tight <= values[0] * (1 + 2e-9)
