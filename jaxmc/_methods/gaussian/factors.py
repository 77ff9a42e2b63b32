"""Factor analysis: a Gaussian whose covariance is of low rank, plus a diagonal.

A row costs the cube of the number of factors, and not that of its holes. EM does not
crawl either, since each column is regressed on the scores in its observed rows alone.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians
from jaxmc._methods.gaussian.em import SHRINKAGES

# EM ends once a step changes the noise variances by less than this share. A smaller one
# would take more steps, for a change that their sampling error hides.
_TOL, _MAX_STEPS = 1e-3, 100
# Below this variance, float64 would not hold the precision matrix.
_MIN_NOISE = SHRINKAGES[-1]
# Pairs of columns are tested if they share this many rows. With fewer, more pairs would
# be correlated by chance.
_MIN_SHARED_ROWS = 8
# How far the mean square and the largest of their z-scores may exceed what chance
# gives. More would overlook relations that a full covariance can use.
_MEAN_MARGIN, _MAX_MARGIN = 0.1, 2.0


class Factors(NamedTuple):
    """A row is ``means + loadings @ z`` plus noise, where z is standard normal."""

    means: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray  # each column's variance

    def as_gaussian(self) -> Gaussians:
        covariance = self.loadings @ self.loadings.T + np.diag(self.noise)
        return Gaussians(self.means[None], covariance[None])


def scores(model: Factors, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each row's z, and a root R of its covariance RᵀR."""
    is_observed, rank = ~np.isnan(table), model.loadings.shape[1]
    slopes = model.loadings / model.noise[:, None]
    grams = is_observed @ _outer(slopes, model.loadings)
    grams = grams.reshape(-1, rank, rank) + np.eye(rank)
    # A whole inverse would not stay definite where a column has hardly any noise.
    roots = np.linalg.inv(np.linalg.cholesky(grams))
    sums = np.where(is_observed, table - model.means, 0) @ slopes
    return (roots.mT @ (roots @ sums[..., None]))[..., 0], roots


def moments(model: Factors, table: np.ndarray) -> np.ndarray:
    """The mean and the variance of each hole, given the observed cells of its row."""
    means, roots = scores(model, table)
    variances = _signal_variances(model.loadings, roots) + model.noise
    return np.stack([model.means + means @ model.loadings.T, variances])


def fit(table: np.ndarray, weights: np.ndarray, start: Factors) -> tuple[Factors, bool]:
    """With a weight for each row; and whether EM settled."""
    model = start._replace(noise=np.maximum(start.noise, _MIN_NOISE))
    for _ in range(_MAX_STEPS):
        last, model = model, _step(table, weights, model)
        if np.abs(np.log(model.noise / last.noise)).mean() < _TOL:
            return model, True
    return model, False


def leaves_only_noise(model: Factors, table: np.ndarray) -> bool:
    """Whether the columns' residuals are no more correlated than chance makes them."""
    (means, roots), mask = scores(model, table), 1.0 * ~np.isnan(table)
    counts, levels = mask.T @ mask, np.sqrt(model.noise)
    is_tested = np.triu(counts >= _MIN_SHARED_ROWS, 1)
    if not (pairs := is_tested.sum()):
        return False
    residuals = np.nan_to_num(table - model.means - means @ model.loadings.T) / levels
    products, squares = residuals.T @ residuals, residuals**2
    # Fitting the loadings, too, makes the products vary more.
    by_chance = squares.T @ squares * (1 + means.shape[1] / counts.diagonal().mean())
    # Fitting the scores correlates a row's residuals. Their covariance undoes that.
    for root in roots.transpose(1, 0, 2):
        part = mask * (root @ model.loadings.T) / levels
        products += part.T @ part
        squares += part**2
    products, sums = products[is_tested], squares.T @ mask
    correlations = products / np.sqrt((sums * sums.T)[is_tested])
    z = np.arctanh(correlations * (1 - 1e-9)) * np.sqrt(counts[is_tested] - 2)
    ratio = np.sum(products**2) / by_chance[is_tested].sum()
    return bool(
        ratio < 1 + 3 * np.sqrt(2 / pairs) + _MEAN_MARGIN
        and np.abs(z).max() < np.sqrt(2 * np.log(pairs)) + _MAX_MARGIN
    )


def _step(table: np.ndarray, weights: np.ndarray, model: Factors) -> Factors:
    (means, roots), rank = scores(model, table), model.loadings.shape[1]
    cells, values = weights[:, None] * ~np.isnan(table), np.nan_to_num(table)
    extended = np.column_stack([means, np.ones(len(table))])
    seconds = extended[:, None] * extended[:, :, None]
    seconds[:, :-1, :-1] += roots.mT @ roots
    grams = (cells.T @ seconds.reshape(len(table), -1)).reshape(-1, rank + 1, rank + 1)
    # The prior of each column's loadings has the covariance of all of them.
    spread = model.loadings.T @ model.loadings / len(model.noise)
    prior = np.linalg.inv(spread + _MIN_NOISE * np.eye(rank))
    grams[:, :-1, :-1] += model.noise[:, None, None] * prior
    solved = np.linalg.solve(grams, ((cells * values).T @ extended)[..., None])[..., 0]
    loadings = solved[:, :-1]
    squares = (values - extended @ solved.T) ** 2
    squares += _signal_variances(loadings, roots)
    noise = _pooled(np.sum(cells * squares, 0), cells.sum(0) - rank - 1)
    # Standardising the scores saves the many steps in which EM would do so.
    total = np.average(seconds, 0, weights)
    centre = total[-1, :-1]
    root = np.linalg.cholesky(total[:-1, :-1] - np.outer(centre, centre))
    return Factors(solved[:, -1] + loadings @ centre, loadings @ root, noise)


def _pooled(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Variances, drawn together as far as chance explains their differences."""
    freedom = np.maximum(freedom, 1)
    logs = np.log(np.maximum(squares / freedom, _MIN_NOISE))
    # The logarithm of a sample variance has a bias of about −1/ν, and a variance 2/ν.
    errors, centre = 2 / freedom, np.mean(logs + 1 / freedom)
    between = max(logs.var() - errors.mean(), 0)
    return np.exp(centre + (logs - centre) * between / (between + errors))


def _signal_variances(loadings: np.ndarray, roots: np.ndarray) -> np.ndarray:
    parts = ((x @ loadings.T) ** 2 for x in roots.transpose(1, 0, 2))
    return sum(parts, np.zeros(1))


def _outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each pair of lines, flattened."""
    return (a[:, :, None] * b[:, None]).reshape(len(a), -1)
