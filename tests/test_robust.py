"""Low rank plus sparse, and values below a detection limit."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.optimize
from cases import TALL, WIDE, assert_gradient, case, relative_error
from scipy.special import log_ndtr

import jaxmc
from jaxmc.datafits import Censored, DataFit, Huber


def corrupted(shape=TALL, noise=0.05, size=10.0, **options):
    """A case in which a twentieth of the cells is far off, and those errors."""
    c, rng = (
        case(shape, noise=noise, **{"share": 0.9} | options),
        np.random.default_rng(1),
    )
    errors = size * (rng.random(shape) < 0.05) * rng.choice([-1, 1], shape) * c.mask
    return c._replace(data=c.data + errors), errors


@pytest.mark.parametrize("layout, shape", [("dense", TALL), ("sparse", WIDE)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_optimum_is_cvxpys_with_a_true_gap(noise, layout, shape, library):
    c, _ = corrupted(shape, noise, skew=1.5)
    w, mu = np.outer(*c.weights), np.sqrt(min(shape) / 2)
    kappa = 1 / np.sqrt(c.mask.mean() * max(shape))
    x, s = cp.Variable(shape), cp.Variable(shape)
    goal = cp.normNuc(cp.multiply(w, x)) + kappa * cp.sum(cp.abs(s))
    goal += mu * cp.norm((c.data - x - s)[c.mask])
    best = oracle.solved(goal)
    sol = jaxmc.solve_robust(c.obs(layout), weights=c.weights)
    x.value, s.value = np.asarray(sol.to_dense()), c.scatter(sol.outliers)
    y = c.scatter(sol.dual)
    assert sol.converged and sol.objective == pytest.approx(best, rel=1e-6)
    assert sol.objective == pytest.approx(goal.value, rel=1e-12)
    assert np.linalg.norm(y / w, 2) <= 1 and abs(y).max() <= kappa
    assert np.linalg.norm(y) <= mu * (1 + 1e-14)
    assert 1 - np.sum(y * c.data) / goal.value <= sol.gap


@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-6), (np.float32, 1e-3)])
@pytest.mark.parametrize("size", [1.0, 1e6])
def test_the_size_of_the_outliers_does_not_matter(size, dtype, tol):
    c, errors = corrupted((100, 80), 0, size, share=0.8)
    sol = jaxmc.solve_robust(c.obs(dtype=dtype))
    assert sol.converged and sol.collapsed and sol.rank == 2
    assert relative_error(sol.to_dense(), c.truth) < tol
    assert relative_error(sol.outliers, errors) < 10 * tol


def test_one_setting_serves_every_noise_level():
    for noise in (0.003, 0.03, 0.3):
        c, _ = corrupted((100, 80), noise)
        sol = jaxmc.solve_robust(c.obs())
        assert sol.converged and np.std(np.asarray(sol.to_dense()) - c.truth) < noise


@pytest.mark.slow
def test_the_published_matrix_is_recovered():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(500, 25)) @ rng.normal(size=(25, 500)) / 500
    errors = (rng.random(truth.shape) < 0.1) * rng.choice([-1, 1], truth.shape)
    sol = jaxmc.solve_robust(jaxmc.observe(truth + errors), max_rank=28)
    assert sol.converged and relative_error(sol.to_dense(), truth) < 1e-5
    assert np.array_equal(np.sign(sol.outliers), errors)


@pytest.mark.slow
def test_robust_gradients_match_differences():
    c, _ = corrupted(WIDE, 0.2)

    def error(values, kappa, mu, row):
        obs, weights = c.obs().with_values(values), jaxmc.Weights(row, c.weights.col)
        sol = jaxmc.solve_robust(obs, kappa=kappa, mu=mu, weights=weights, tol=1e-12)
        error = jnp.mean((sol.to_dense() - c.truth) ** 2) + sol.sigma
        return error + (sol.objective + jnp.sum(jnp.sin(sol.outliers))) / 100

    assert_gradient(error, c.data, 0.22, 2.4, c.weights.row, step=1e-6)


@pytest.mark.slow
def test_a_batch_starts_from_any_solution_and_its_solution_starts_any_solve():
    obs = corrupted()[0].obs()
    start = jaxmc.solve_penalized(obs, 5.0)
    fit = jax.vmap(lambda mu: jaxmc.solve_robust(obs, mu=mu, init=start))
    batch, alone = jax.jit(fit)(jnp.array([2.0, 2.5])), jaxmc.solve_robust(obs, mu=2.5)
    assert batch.converged.all()
    assert relative_error(batch.outliers[1], np.asarray(alone.outliers)) < 1e-4
    assert jaxmc.solve_penalized(obs, 5.0, init=alone).outliers is None


@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_the_censored_loss_and_its_conjugate_keep_their_digits(dtype, tol):
    loss, z = Censored(1.0, 0.5), np.r_[-8:8:33j, 30, 1000]
    x, data = jnp.asarray(1 + z / 2, dtype), jnp.zeros(len(z), dtype)
    value, slope = np.asarray(loss.value(x, data)), loss.derivative(x, data)
    np.testing.assert_allclose(value, -log_ndtr(-z) / 4, rtol=tol)
    np.testing.assert_allclose(slope, DataFit.derivative(loss, x, data), 1e3 * tol)
    curvature = DataFit.curvature(loss, x, data)
    np.testing.assert_allclose(loss.curvature(x, data), curvature, 1e3 * tol)
    # Fenchel's equality.
    expected = np.asarray(slope * x, float) - value
    error = abs(np.asarray(loss.conjugate(slope, data)) - expected)
    assert np.all(error <= 10 * tol * (abs(np.asarray(slope * x)) + value))


def censored(shape=TALL, **options):
    c = case(shape, noise=0.3, **options)
    limit = np.quantile(c.data, 0.2)
    return c._replace(data=np.maximum(c.data, limit)), float(limit)


@pytest.mark.parametrize("layout, ridge", [("dense", None), ("sparse", 2.0)])
def test_the_censored_optimum_is_that_of_another_method(layout, ridge, library):
    c, limit = censored()
    loss = Censored(limit, 0.3)
    sol = jaxmc.solve_penalized(c.obs(layout), 1.5, datafit=loss, offsets=ridge)

    def objective(p):
        a, b = p[:144].reshape(24, 6), p[144:240].reshape(16, 6)
        offsets = p[240] + p[241:265, None] + p[None, 265:] if ridge else 0
        x = a @ b.T + offsets
        tail = -0.09 * jax.scipy.special.log_ndtr((limit - x) / 0.3)
        fit = jnp.where(c.data <= limit, tail, (x - c.data) ** 2 / 2)[c.mask].sum()
        return fit + 0.75 * p[:240] @ p[:240] + (ridge or 1) / 2 * p[241:] @ p[241:]

    start, both = np.cos(np.arange(281.0) ** 2), jax.jit(jax.value_and_grad(objective))
    options = {"jac": True, "method": "L-BFGS-B", "tol": 1e-14}
    best = scipy.optimize.minimize(both, start, **options).fun
    assert sol.converged and sol.objective == pytest.approx(best, rel=1e-6)
    assert (sol.objective - best) / sol.objective <= sol.gap


@pytest.mark.slow
def test_censored_gradients_match_differences():
    c, limit = censored()
    obs = jaxmc.observe(np.where(c.data <= limit, -9, c.data), c.mask)

    def error(lam, limit, sigma):
        sol = jaxmc.solve_penalized(obs, lam, datafit=Censored(limit, sigma), tol=1e-12)
        return jnp.mean((sol.to_dense() - c.truth) ** 2)

    assert_gradient(error, 1.5, limit, 0.3, step=1e-6)


def estimates(model, shape):
    return model.predict(*np.indices(shape).reshape(2, -1)).reshape(shape)


def test_censoring_removes_most_of_the_bias_of_holes():
    c, limit = censored((100, 60), rank=3)
    is_low = c.data <= limit
    model = jaxmc.fit(c.data, loss=Censored(limit, 0.3))
    options = {"method": "weighted", "scale": False, "bounds": None}
    holes = jaxmc.fit(np.where(is_low, np.nan, c.data), **options)
    ours, theirs = (
        np.mean((estimates(x, (100, 60)) - c.truth)[is_low]) for x in (model, holes)
    )
    assert abs(ours) < abs(theirs) / 3 and model.report.loss == "censored"


def test_a_censored_model_gives_a_row_of_the_fit_its_own_estimate(tmp_path):
    c, limit = censored((60, 30))
    table = np.where(c.mask, c.data, np.nan)
    model = jaxmc.fit(table, loss=Censored(limit, 0.3), tol=1e-8)
    model.save(tmp_path / "model")
    filled = jaxmc.load(tmp_path / "model").transform(table + 0.0)[~c.mask]
    np.testing.assert_allclose(filled, estimates(model, (60, 30))[~c.mask], atol=1e-3)
    assert filled.min() < limit - 1


class OwnHuber(DataFit):
    def value(self, x, data):
        return Huber(0.4).value(x, data)

    def conjugate(self, slope, data):
        return Huber(0.4).conjugate(slope, data)


@pytest.mark.slow
def test_a_fit_takes_a_loss_of_ones_own(tmp_path):
    c, _ = corrupted((40, 20), 0.2)
    table = np.where(c.mask, c.data + 100, np.nan)
    options = {"lam": 1.5, "mix": 0.0, "offsets": 2.0, "bounds": None, "tol": 1e-7}
    own, given = (jaxmc.fit(table, loss=x, **options) for x in (OwnHuber(), Huber(0.4)))
    np.testing.assert_allclose(own.transform(table), given.transform(table), atol=1e-3)
    assert np.std((own.transform(table) - c.truth)[~c.mask]) < 0.6
    with pytest.raises(ValueError, match="OwnHuber, is your own code"):
        own.save(tmp_path / "model")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"loss": Censored(0.0, -1.0)}, "sigma must be finite and positive"),
        ({"loss": Censored(np.zeros(16), 1.0)}, "limit must be one number"),
        ({"loss": Censored(0.0, 1.0), "scale": True}, "needs the values as they are"),
        ({"loss": Censored(9e9, 1.0)}, "Every value is at or below"),
        ({"loss": Censored}, "or a data fit"),
    ],
)
def test_a_bad_loss_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmc.fit(case().data, **options)
