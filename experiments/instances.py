"""The seeded problems that the experiments share."""

import numpy as np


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
