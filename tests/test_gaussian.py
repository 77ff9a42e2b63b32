"""The Gaussian method's parts, against closed forms and the convex solver."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, multivariate_t

import jaxmc
from jaxmc._methods.gaussian import em, mixtures, soft_impute
from jaxmc._methods.gaussian.conditioning import Gaussians, condition, paired
from jaxmc._methods.gaussian.folds import HeldOut, hold_out
from jaxmc._methods.gaussian.leverage import fit_leverage
from jaxmc._methods.gaussian.stacking import stacked


def components(rng, count, width):
    roots = rng.normal(size=(count, width, width + 2))
    return Gaussians(rng.normal(size=(count, width)), roots @ roots.mT / width)


def by_textbook(mean, covariance, row):
    """The filled row and its covariance."""
    o = ~np.isnan(row)
    slopes = np.linalg.solve(covariance[np.ix_(o, o)], covariance[o])
    return mean + (row - mean)[o] @ slopes, covariance - covariance[:, o] @ slopes


def flat_prior(width):
    return em.Prior(np.zeros(width), np.eye(width), 1e-3, 1e-3, is_scale_free=False)


def maximum_likelihood(table, steps):
    data, prior = em.weighted(table, np.ones((1, len(table)))), flat_prior(len(table.T))
    fit, _ = em.fit(data, prior, 1e-12, em.start_of(prior, 1), steps, tol=0)
    return fit.means[0], fit.covariances[0]


@pytest.mark.parametrize("count, width", [(3, 2), (400, 9), (60, 70)])
def test_conditioning_equals_the_textbook_formula(count, width):
    rng = np.random.default_rng(width)
    model, which = components(rng, 3, width), np.sort(rng.integers(3, size=count))
    table = rng.normal(size=(count, width))
    table[rng.random(table.shape) < np.linspace(0, 1, count)[:, None]] = np.nan
    weights, groups = rng.random(count), rng.integers(2, size=count)
    found = condition(model, paired(table, which), (weights, groups, 2))
    sums = np.zeros((2, width, width))
    for i, (row, k) in enumerate(zip(table, which, strict=True)):
        mean, covariance, o = model.means[k], model.covariances[k], ~np.isnan(row)
        filled, left = by_textbook(mean, covariance, row)
        sums[groups[i]] += weights[i] * left
        assert_allclose(found.filled[i], filled, atol=1e-8)
        assert_allclose(found.variances[i], left.diagonal(), atol=1e-8)
        if o.any():
            density = multivariate_normal(mean[o], covariance[np.ix_(o, o)])
            terms = found.distances[i], found.log_determinants[i]
            expected = -2 * density.logpdf(row[o]) - o.sum() * np.log(2 * np.pi)
            assert_allclose(sum(terms), expected, rtol=1e-8)
    assert_allclose(found.covariance_sums, sums, atol=1e-7)


def test_draws_have_the_conditional_mean_and_covariance():
    rng = np.random.default_rng(0)
    model, row = components(rng, 1, 5), np.array([1, np.nan, np.nan, -1, np.nan])
    rows = paired(np.tile(row, (40_000, 1)), np.zeros(40_000, int))
    drawn = condition(model, rows, rng=rng).drawn
    mean, covariance = by_textbook(model.means[0], model.covariances[0], row)
    assert_allclose(drawn.mean(0), mean, atol=0.03)
    assert_allclose(np.cov(drawn.T), covariance, atol=0.04)


def test_em_reaches_the_maximum_that_a_general_optimiser_finds():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 3)) + 1
    table[rng.random(table.shape) < [0.6, 0.1, 0.3]] = np.nan
    table = table[~np.isnan(table).all(1)]
    patterns, which = np.unique(~np.isnan(table), axis=0, return_inverse=True)

    def unpacked(x):
        root = np.zeros((3, 3))
        root[np.tril_indices(3)] = x[3:]
        return x[:3], root @ root.T

    def deviance(x):
        mean, covariance = unpacked(x)
        return -sum(
            np.sum(
                multivariate_normal.logpdf(
                    table[which == k][:, o], mean[o], covariance[np.ix_(o, o)]
                )
            )
            for k, o in enumerate(patterns)
        )

    best = unpacked(scipy.optimize.minimize(deviance, [1, 1, 1, 1, 0, 1, 0, 0, 1]).x)
    for found, expected in zip(maximum_likelihood(table, 300), best, strict=True):
        assert_allclose(found, expected, atol=1e-4)


def test_a_seldom_observed_column_gets_its_regression_in_one_step():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 3))
    table[10:, 0] = np.nan
    slopes = np.linalg.lstsq(np.c_[table[:10, 1:], np.ones(10)], table[:10, 0])[0]
    filled, _ = by_textbook(*maximum_likelihood(table, 1), table[-1])
    assert_allclose(filled[0], np.r_[table[-1, 1:], 1] @ slopes, rtol=1e-6)


def test_a_mixture_weighs_its_components_by_students_density():
    rng = np.random.default_rng(0)
    mixture = mixtures.Mixture(components(rng, 3, 4), np.array([0.2, 0.3, 0.5]))
    row, o = np.array([0.3, np.nan, -0.5, np.nan]), [0, 2]
    each = list(zip(*mixture.gaussians, strict=True))
    chances = mixture.shares * [
        multivariate_t(m[o], c[np.ix_(o, o)], df=10).pdf(row[o]) for m, c in each
    ]
    chances /= chances.sum()
    means, covariances = map(
        np.array, zip(*(by_textbook(*x, row) for x in each), strict=True)
    )
    mean = chances @ means
    variance = chances @ (np.linalg.diagonal(covariances) + (means - mean) ** 2)
    assert_allclose(
        mixtures.moments(mixture, row[None])[:, 0], [mean, variance], atol=1e-9
    )
    rows = np.tile(row, (200_000, 1))
    which = mixtures.drawn_components(mixture, rows, rng)
    drawn = mixtures.sample(mixture, rows, which, rng)[0]
    assert_allclose([drawn.mean(0), drawn.var(0)], [mean, variance], atol=0.05)


def test_the_rough_nuclear_norm_agrees_with_the_certified_solver():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(24, 2)) @ rng.normal(size=(2, 16))
    table += 0.3 * rng.normal(size=table.shape)
    table[rng.random(table.shape) < 0.2] = np.nan
    table -= np.nanmean(table, 0)
    _, fit, *_ = soft_impute.path(table, soft_impute.largest_lambda(table))
    obs = jaxmc.observe(table)
    expected = jaxmc.solve_penalized(
        obs, fit.lam, offsets=soft_impute.OFFSETS
    ).to_dense()
    assert_allclose(fit.estimates, expected, atol=0.03)
    as_rows = mixtures.single(soft_impute.as_gaussian(fit, table), 0)
    holes = np.isnan(table)
    assert_allclose(
        mixtures.moments(as_rows, table)[0][holes], expected[holes], atol=0.03
    )


def test_leverage_is_that_of_least_squares():
    rng = np.random.default_rng(0)
    filled, is_observed = rng.normal(size=(30, 4)), rng.random((30, 4)) < 0.5
    filled[:, 3] = filled[:, :3].sum(1)
    found = fit_leverage(filled, is_observed, np.zeros((5, 5))).of(filled)
    design = np.c_[filled[:, :3], np.ones(30)]
    expected = np.sum((design @ np.linalg.pinv(design[is_observed[:, 1]])) ** 2, 1)
    assert_allclose(found[:, 1], expected)


@pytest.mark.parametrize(
    ("gram", "expected"),
    [
        (np.diag([1.0, 4, 1e12]), [0.8, 0.2, 0]),
        ([[1, 2, 0], [2, 4.1, 0], [0, 0, 1]], [0.5, 0, 0.5]),
    ],
)
def test_independent_errors_are_weighed_by_their_precisions(gram, expected):
    """Three models, whose errors at three cells of one column have these products."""
    cells = dict.fromkeys(HeldOut._fields)
    cells |= {"columns": np.zeros(3, int), "importance": np.ones(3)}
    errors = np.linalg.cholesky(gram)
    weights = stacked(errors, HeldOut(**cells), np.ones((1, 3)), np.array([False]))
    assert_allclose(weights[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("are_together", [False, True])
def test_held_out_cells_have_as_many_holes_around_them_as_real_ones(are_together):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(3000, 10))
    holes = rng.random((3000, 2 if are_together else 10)) < 0.2
    table[(holes := np.repeat(holes, 5 if are_together else 1, axis=1))] = np.nan
    cells = hold_out(table, np.arange(3000) % 5, 10, rng)
    assert np.isnan(cells.copies[cells.places, cells.columns]).all()
    assert np.array_equal(cells.values, table[cells.rows, cells.columns])
    assert np.array_equal(cells.folds[cells.places], cells.rows % 5)
    real = np.average(holes.sum(1), weights=holes.sum(1))
    assert np.isnan(cells.copies).sum(1).mean() == pytest.approx(real, rel=0.05)
