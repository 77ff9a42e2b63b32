"""Sampling against its distributions, and the paper's formulas against plain loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import sampling, theory

KEY, SHAPE = jax.random.key(0), (80, 60)
KEYS = jax.random.split(KEY, 2000)
PRODUCT = sampling.power_law((5, 7), 1.2)
FULL = np.random.default_rng(0).random((5, 7)) * (np.arange(35).reshape(5, 7) % 6 > 0)
DISTRIBUTIONS = [(PRODUCT, np.outer(*PRODUCT)), (FULL, FULL / FULL.sum())]


@pytest.mark.parametrize("p, cells", DISTRIBUTIONS)
def test_draws_follow_the_distribution_and_extend_each_other(p, cells):
    draw = jax.jit(jax.vmap(lambda m: sampling.draw_counts(KEY, p, m)))
    few, many = np.asarray(draw(jnp.array([1000, 100_001])))
    assert (few.sum(), many.sum()) == (1000, 100_001) and (few <= many).all()
    assert not many[cells == 0].any()
    assert stats.chisquare(many[cells > 0], 100_001 * cells[cells > 0]).pvalue > 1e-3


@pytest.mark.parametrize("p, cells", DISTRIBUTIONS)
def test_bernoulli_masks_have_their_chances(p, cells):
    masks = jax.vmap(lambda key: sampling.bernoulli(key, p, 12).observed)(KEYS)
    chances = np.minimum(12 * cells, 1)
    spread = np.sqrt(chances * (1 - chances) / len(KEYS))
    assert (abs(np.mean(masks, axis=0, dtype=float) - chances) <= 4 * spread).all()


@pytest.mark.parametrize("p, cells", DISTRIBUTIONS)
@pytest.mark.parametrize("draws", [50, 10**10])
def test_stage_one_has_the_multinomial_mean_and_spread(p, cells, draws):
    found = jax.vmap(lambda key: sampling.stage_one(key, p, draws))(KEYS)
    for estimate, true in zip(found, (cells.sum(1), cells.sum(0)), strict=True):
        z = (np.asarray(estimate) - true) / np.sqrt(true * (1 - true) / draws)
        assert abs(z.mean(0)).max() < 0.1 and abs(z.std(0) - 1).max() < 0.08


def test_stage_one_refuses_to_count_far_in_float32(without_x64):
    with pytest.raises(ValueError, match="float64"):
        sampling.stage_one(KEY, sampling.power_law((3, 3), 1.0), 1e10)


def test_planted_matrices_have_their_rank_noise_and_coherence():
    flat, steep = (sampling.planted(KEY, SHAPE, 3, decay=d) for d in (0.0, 1.0))
    noisy = sampling.planted(KEY, SHAPE, 3, noise=0.5)
    assert np.linalg.matrix_rank(flat) == np.linalg.matrix_rank(steep) == 3
    assert np.linalg.norm(np.subtract(noisy, flat)) == pytest.approx(0.5, rel=0.05)
    assert theory.coherence(flat, 3) < 7 and theory.coherence(steep, 3) > 18


def test_leverage_scores_are_the_diagonals_of_the_projections():
    matrix = np.asarray(sampling.planted(KEY, SHAPE, 3, decay=0.5))
    inverse = np.linalg.pinv(matrix, rcond=1e-10)
    mu, nu = jax.jit(theory.leverage_scores, static_argnums=1)(1e150 * matrix, 3)
    np.testing.assert_allclose(mu, np.diag(matrix @ inverse) * 80 / 3)
    np.testing.assert_allclose(nu, np.diag(inverse @ matrix) * 60 / 3)


def test_the_chernoff_bound_keeps_its_promise_with_far_fewer_draws():
    p = sampling.power_law((500, 500), 1.2)
    assert theory.chernoff_samples(p, 0.5, 0.05) == pytest.approx(7.1e5, rel=0.01)
    draws = theory.chernoff_samples(PRODUCT, 0.3, 0.1, two_sided=True)
    found = jax.vmap(lambda key: sampling.stage_one(key, PRODUCT, draws))(KEYS)
    ratios = np.hstack(found) / np.hstack(PRODUCT)
    assert np.mean(abs(ratios - 1).max(axis=1) > 0.3) < 0.1


def test_each_margin_is_the_largest_constant_that_the_paper_allows():
    n, rank, mu0, alpha, eps = 12, 2, 1.5, 0.2, 0.1
    rng = np.random.default_rng(1)
    pr, pc, r, c, hat_r, hat_c = rng.uniform(0.2, 1, (6, n))
    p, log2, s = np.outer(pr, pc), np.log(2 * n) ** 2, int(n / (mu0 * rank))
    hat = np.outer(hat_r / hat_r.sum(), hat_c / hat_c.sum())
    matrix = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, n))
    mu, nu = map(np.asarray, theory.leverage_scores(matrix, rank))
    price = 2 * (1 + alpha) ** 2 / (1 - alpha) ** 2

    def least(x):
        return sum(sorted(x)[:s])

    def bracket(i, j):
        return r[i] ** 2 / least(r**2) + c[j] ** 2 / least(c**2)

    w, levels = jaxmc.Weights(r, c), {"alpha": alpha, "eps": eps}
    estimate = jaxmc.Marginals(hat_r, hat_c)
    for condition, ratio, chance in [
        (
            lambda p: theory.leverage_condition(p, matrix, rank),
            lambda i, j: p[i, j] * n / ((mu[i] + nu[j]) * rank),
            1,
        ),
        (
            lambda p: theory.weighted_condition(p, w, rank, mu0),
            lambda i, j: p[i, j] / bracket(i, j),
            1,
        ),
        (
            lambda p: theory.estimated_condition(p, estimate, w, rank, mu0, **levels),
            lambda i, j: hat[i, j] * p.sum() / (1 + alpha) ** 2 / bracket(i, j),
            1 - eps,
        ),
        (
            lambda p: theory.learned_condition(p, rank, mu0, **levels),
            lambda i, j: min(pc[j] * least(pr), pr[i] * least(pc)) / price,
            1 - eps,
        ),
        (
            lambda p: theory.unweighted_condition(p, rank, mu0),
            lambda i, j: p[i, j] * n / (mu0 * rank),
            1,
        ),
    ]:
        margin = min(itertools.starmap(ratio, np.ndindex(n, n))) / log2
        assert condition(p) == pytest.approx((margin, chance))
        batch = jax.jit(jax.vmap(condition))(np.stack([p, p * 1e-12, p + 1]))
        np.testing.assert_allclose(batch.margin, [margin, 0, np.nan])
        with pytest.raises(ValueError, match="largest chance"):
            condition(p + 1)


@pytest.mark.parametrize("exponent", [0.0, 1.2])
def test_the_plan_is_the_ratio_of_the_two_margins(exponent):
    p = sampling.power_law(SHAPE, exponent)
    found, chances = theory.plan(p, 2, alpha=0.1), np.outer(*p)
    learned = theory.learned_condition(chances, 2, alpha=0.1).margin
    plain = theory.unweighted_condition(chances, 2).margin
    assert found.relaxation == pytest.approx(2 * found.price * learned / plain)
    assert (found.relaxation == pytest.approx(1)) == (exponent == 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_bounds_have_the_derivatives_that_they_had_before_rounding(dtype):
    p = jaxmc.Marginals(np.array([0.1, 0.9], dtype), np.full(3, 1 / 3, dtype))
    a, eps, tol = np.array([0.2, 0.5, 0.7], dtype), 0.05, 100 * np.finfo(dtype).eps
    log = np.log(10 / eps)
    h, c = log / 2 / (0.1 * a) ** 2, (2 + a) * log / a**2 / 0.1

    def bounds(a, eps, p):
        found = theory.plan(p, 1, alpha=a, eps=eps)
        return jnp.stack([found.hoeffding, found.chernoff])

    def everything(_, a):
        slopes = jax.jacrev(bounds, (0, 1, 2))(a, dtype(eps), p)
        return None, (bounds(a, eps, p), slopes, jax.hessian(bounds)(a, eps, p))

    _, (value, (in_a, in_eps, in_p), second) = jax.lax.scan(everything, None, a)
    assert value.dtype == dtype
    np.testing.assert_array_equal(value.T, np.ceil([h, c]))
    np.testing.assert_allclose(in_a.T, [-2 * h / a, c / (2 + a) - 2 * c / a], tol)
    np.testing.assert_allclose(in_eps.T, np.array([h, c]) / -(log * eps), tol)
    # The least marginal is normalised, so it moves by 0.9 of its own change.
    np.testing.assert_allclose(in_p.row[..., 0].T, [-18 * h, -9 * c], tol)
    np.testing.assert_allclose(second[:, 0], 6 * h / a**2, tol)
