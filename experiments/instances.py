"""The seeded problems that the experiments share."""

import jax
import numpy as np

import jaxmc


def planted(rng, shape, rank):
    """A product of Gaussian factors, with entries of variance 1."""
    left, right = (rng.standard_normal((n, rank)) for n in shape)
    return left @ right.T / np.sqrt(rank)


def power_law_counts(rng, shape, exponent, rate):
    """How often each cell comes up in ``rate`` draws a cell, with p_i ∝ i^−exponent."""
    p = np.outer(*(np.arange(1.0, n + 1) ** -exponent for n in shape))
    return rng.multinomial(round(rate * p.size), p.ravel() / p.sum()).reshape(shape)


def noisy_square():
    """1000 x 1000 of rank 10, with noise 0.5 and 20% observed; NaN elsewhere."""
    rng = np.random.default_rng(0)
    matrix = planted(rng, (1000, 1000), 10) + 0.5 * rng.standard_normal((1000, 1000))
    return np.where(rng.random(matrix.shape) < 0.2, matrix, np.nan)


def noisy_counts(seed, shape, rank, noise, exponent, rate):
    """A planted matrix, and its noisy copy with NaN where no draw fell."""
    rng = np.random.default_rng(seed)
    truth = planted(rng, shape, rank)
    seen = power_law_counts(rng, shape, exponent, rate) > 0
    return truth, np.where(seen, truth + noise * rng.standard_normal(shape), np.nan)


def small_study(count, shape, max_rank=None, dtype=np.float32, solver=None):
    """A solve, the gradient of its error in λ, and ``count`` problems for them.

    Each has rank 2 and noise 0.2, and half of its cells are observed.
    """
    rng = np.random.default_rng(0)
    truth = np.stack([planted(rng, shape, 2) for _ in range(count)]).astype(dtype)
    data = truth + 0.2 * rng.standard_normal(truth.shape).astype(dtype)
    data[rng.random(truth.shape) < 0.5] = np.nan
    lams = np.full(count, 0.15 * np.sqrt(np.divide(shape, 2)).sum(), dtype)

    def solve(lam, data, truth):
        obs = jaxmc.observe(data)
        if solver == "solve_rank":
            return jaxmc.solve_rank(obs, 2)
        return jaxmc.solve_penalized(obs, lam, max_rank=max_rank, solver=solver)

    def error(lam, data, truth):
        return ((solve(lam, data, truth).to_dense() - truth) ** 2).mean()

    return solve, jax.grad(error), jax.device_put((lams, data, truth))


def tuning_problems():
    """Ten 200 x 150 matrices of assorted rank, noise, skew and sampling rate."""
    settings = [
        (2, 0.1, 0.0, 0.2),
        (2, 1.0, 0.0, 0.4),
        (3, 0.3, 0.5, 0.3),
        (3, 0.03, 0.5, 0.6),
        (5, 0.5, 0.8, 0.5),
        (5, 0.1, 0.8, 1.0),
        (3, 0.5, 1.2, 1.0),
        (8, 0.3, 1.2, 4.0),
        (10, 0.7, 0.3, 1.0),
        (2, 2.0, 1.0, 2.0),
    ]
    return [noisy_counts(i, (200, 150), *s)[1] for i, s in enumerate(settings)]


def power_law_ratings(count, shape):
    """Distinct cells and their values, of rank 20 and variance 1, plus noise 0.5.

    Both marginals fall as 1 / (i + n / 100), so the first is 100 times the last.
    """
    rng, cells = np.random.default_rng(0), np.empty(0, np.int64)

    def draw(n, size):
        return (n / 100 * (101 ** rng.random(size) - 1)).astype(np.int64)

    while (missing := count - len(cells)) > 0:
        size = missing + missing // 4 + 1000
        drawn = draw(shape[0], size) * shape[1] + draw(shape[1], size)
        cells = np.sort(np.concatenate([cells, drawn]))
        cells = cells[np.r_[True, cells[1:] != cells[:-1]]]
    cells = np.delete(cells, rng.choice(len(cells), -missing, replace=False))
    rows, cols = (x.astype(np.int32) for x in np.divmod(cells, shape[1]))
    values = 0.5 * rng.standard_normal(count)
    for _ in range(20):
        left, right = (rng.standard_normal(n) / 20**0.25 for n in shape)
        values += left[rows] * right[cols]
    return rows, cols, values
