"""Degrees of freedom, SURE and GCV, against closed forms and planted matrices."""

import jax
import numpy as np
import pytest
from cases import case

import jaxmc

KEY = jax.random.key(0)
NOISE = 0.5
PLANTED = case((60, 40), rank=3, noise=NOISE, share=0.5)


def penalized(lam):
    return lambda obs: jaxmc.solve_penalized(obs, lam, tol=1e-11)


def test_degrees_of_freedom_of_a_whole_matrix_have_their_closed_form():
    """Candès, Sing-Long and Trzasko (2013)."""
    data, lam = case(noise=0.5).data, 2.0
    s = np.linalg.svd(data, compute_uv=False)
    f, apart = np.maximum(s - lam, 0), s[:, None] ** 2 - s**2 + np.diag([np.inf] * 16)
    expected = np.sum((s > lam) + 8 * f / s) + 2 * np.sum((s * f)[:, None] / apart)
    risk = jaxmc.estimate_risk(KEY, penalized(lam), jaxmc.observe(data), probes=400)
    assert abs(risk.degrees_of_freedom - expected) < 3 * np.sqrt(2 * expected / 400)
    assert risk.sure is None


@pytest.mark.slow
def test_sure_is_unbiased_and_the_noise_is_found_under_jit_and_vmap():
    c = case(noise=0)
    obs, noise = (
        c.obs("sparse"),
        np.random.default_rng(0).normal(0, 0.3, (60, c.mask.sum())),
    )

    def trial(key, noise):
        data = obs.with_values(obs.values + noise)
        solve = lambda obs: jaxmc.solve_rank(obs, 2)  # noqa: E731
        risk = jaxmc.estimate_risk(key, solve, data, sigma=0.3, probes=2)
        error = risk.solution.predict(obs.rows, obs.cols) - obs.values
        return risk.sure - (error**2).mean(), risk.noise, risk.degrees_of_freedom

    bias, level, freedom = jax.jit(jax.vmap(trial))(jax.random.split(KEY, 60), noise)
    assert abs(bias.mean()) < 3 * bias.std() / np.sqrt(60)
    assert level.mean() == pytest.approx(0.3, rel=0.03)
    assert freedom.mean() == pytest.approx(2 * (24 + 16 - 2), rel=0.04)


@pytest.mark.slow
def test_the_gradient_of_sure_matches_differences():
    obs = case(noise=0.5).obs()

    def sure(lam):
        return jaxmc.estimate_risk(KEY, penalized(lam), obs, sigma=0.5).sure

    expected = float(sure(2.0001) - sure(1.9999)) / 2e-4
    assert jax.grad(sure)(2.0) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"criterion": "sure", "sigma": NOISE}, {"criterion": "gcv"}]
)
@pytest.mark.slow
def test_tuning_without_held_out_cells_is_near_the_best_lambda(options):
    obs = PLANTED.obs()
    tuned = jaxmc.tune(KEY, obs, mix=0.0, **options)
    path = jaxmc.lambda_path(obs, np.geomspace(8, 1, 16))
    errors = np.linalg.norm(path.to_dense() - PLANTED.truth[None], axis=(1, 2))
    assert 0 < errors.argmin() < 15
    assert (
        np.linalg.norm(tuned.solution.to_dense() - PLANTED.truth) < 1.03 * errors.min()
    )
    assert NOISE < tuned.loss < 1.4 * NOISE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "sure"}, "sigma"),
        ({"sigma": 1.0}, "sigma"),
        ({"criterion": "aic"}, "must be"),
        ({"criterion": "gcv", "folds": 3}, "holds nothing out"),
    ],
)
def test_a_wrong_criterion_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmc.tune(KEY, PLANTED.obs(), **options)


@pytest.mark.slow
def test_gcv_warns_when_it_chooses_to_interpolate():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(24, 2)) @ rng.normal(size=(2, 16))
    obs = jaxmc.observe(rng.normal(truth, 0.3), rng.random(truth.shape) < 0.6)
    with pytest.warns(RuntimeWarning, match="degrees of freedom"):
        jaxmc.tune(KEY, obs, criterion="gcv", lam=0.013, mix=0.5)
