"""The factor model of a wide table: a Gaussian of low rank, plus independent noise.

A row then costs the cube of the number of factors, and not that of its holes. Where the
model leaves only noise, it takes the place of all the other candidates.
"""

import numpy as np
import pandas as pd
import scipy.spatial

from jaxmc._components.search import separate
from jaxmc._components.variational import MIN_NOISE, FactorModel, refit
from jaxmc._methods.gaussian.candidates import Candidate
from jaxmc._methods.gaussian.conditioning import Gaussians, runs
from jaxmc._methods.gaussian.ensemble import NO_MEMBER, as_ensemble
from jaxmc._methods.gaussian.exact_rank import MAX_NOISE
from jaxmc._methods.gaussian.folds import FOLDS, make_folds, sample_rows
from jaxmc._methods.gaussian.mixtures import Mixture, single
from jaxmc._methods.gaussian.selection import Selection
from jaxmc._tables.entries import Entries

# The least columns, and holes in a typical row. Below either, the other models are fast
# too, and lower limits would add the search to the time of more tables that it fails.
MIN_COLUMNS, _MIN_HOLES = 40, 14
# The rows that are searched, for each column. More would show weaker components, in
# more time.
_ROWS_PER_COLUMN = 10
# The search gives up beyond this share of a typical row's values, or this many. More
# would reach higher ranks, and delay the tables that have no low one.
_MAX_SHARE, _MAX_TRIED = 0.6, 30
# A column needs this many values for each of its parameters. With fewer, the prior of
# the full covariance may serve it better.
_MIN_VALUES_PER_PARAMETER = 2
# Mixtures can only narrow down a row's scores. They get their chance if those make up
# this share of a hole's variance, in a table with this many rows for each column. Lower
# limits would serve more tables with clusters, in far more time.
_MAX_SCORE_SHARE, _MIN_ROWS_FOR_MIXTURES = 0.05, 5
# The scores must also lie this much closer to their neighbours than Gaussian ones do. A
# higher ratio would notice looser clusters, and some that are chance.
_MAX_DISTANCE_RATIO = 0.75
# The rows in that comparison. More would steady it, in a time that grows quadratically.
_MAX_COMPARED = 1000
# Pairs of columns are tested if they share this many rows. With fewer, more pairs would
# be correlated by chance.
_MIN_SHARED_ROWS = 8
# How far the mean square and the largest of their z-scores may exceed what chance
# gives. More would overlook relations that a full covariance can use.
_MEAN_MARGIN, _MAX_MARGIN = 0.1, 2.0


def first_factors(table: np.ndarray, rng: np.random.Generator) -> FactorModel | None:
    """Return a first model, from the components above the noise in a sample of rows.

    Return None unless the table is wide, has many holes, and has few components. Its
    columns must be centred, and of like size.
    """
    table, width = table[~np.isnan(table).all(1)], table.shape[1]
    holes = np.isnan(table).sum() / max(len(table), 1)
    if width < MIN_COLUMNS or holes < _MIN_HOLES:
        return None
    table = table[rng.permutation(len(table))[: _ROWS_PER_COLUMN * width]]
    if np.isnan(table).all(0).any():
        return None
    i, j = np.nonzero(~np.isnan(table))
    entries = Entries(
        i, j, table[i, j], pd.RangeIndex(len(table)), pd.RangeIndex(width)
    )
    found = separate(entries, False, min(_MAX_SHARE * (width - holes), _MAX_TRIED))
    if found is None or found.is_cut or not found.left.size:
        return None
    centre = found.left.mean(0)
    root = np.linalg.qr(found.left - centre)[1].T / len(table) ** 0.5
    means = found.means + found.right @ centre
    # A column can be constant in the sample, and callers take its noise's logarithm.
    return FactorModel(means, found.right @ root, found.levels.clip(MIN_NOISE) ** 2)


def select_factors(
    table: np.ndarray, start: FactorModel, folds: int | None, rng: np.random.Generator
) -> Selection | None:
    """Fit and score the factor model alone, or return None if others might do better.

    ``table`` is in working units, and ``start`` comes from `first_factors`.
    """
    rows, rank = sample_rows(table, rng), start.loadings.shape[1]
    part = table[rows]
    if np.sum(~np.isnan(part), 0).min() < _MIN_VALUES_PER_PARAMETER * (rank + 1):
        return None
    model, is_settled = refit(start, part)
    is_exact = model.noise.max() < MAX_NOISE**2
    if not is_settled or not (is_exact or _suffices(model, part, rng)):
        return None
    split = make_folds(part, table.shape[1], folds or FOLDS, rng)
    cells = split.held_out
    parts = (part[is_trained] for is_trained in split.is_trained[:-1])
    fits = [refit(model, x)[0] for x in parts]
    by_fold = [
        moments(fits[k], cells.copies[at]) for k, at in runs(cells.folds, len(fits))
    ]
    means, variances = np.concatenate(by_fold, 1)[:, cells.places, cells.columns]
    if len(whole := table[~np.isnan(table).all(1)]) > len(part):
        model, is_settled = refit(model, whole)
    members, weights = [as_mixture(model)], np.ones((1, table.shape[1]))
    return Selection(
        as_ensemble(members, weights[None, [0, 0]], NO_MEMBER),
        is_settled,
        [Candidate("factors", rank, members, means, variances, cells.error(means))],
        weights,
        cells._replace(rows=rows[cells.rows]),
        means,
        variances,
        rank if is_exact else None,
        model,
    )


def as_mixture(model: FactorModel) -> Mixture:
    covariance = model.loadings @ model.loadings.T + np.diag(model.noise)
    return single(Gaussians(model.means[None], covariance[None]), 0)


def moments(model: FactorModel, table: np.ndarray) -> np.ndarray:
    """Return the mean and variance of each hole, given its row's observed cells."""
    means, roots = _scores(model, table)
    parts = ((x @ model.loadings.T) ** 2 for x in roots.transpose(1, 0, 2))
    variances = sum(parts, model.noise)
    return np.stack([model.means + means @ model.loadings.T, variances])


def _scores(model: FactorModel, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each row's factors, and a root R of their covariance RᵀR."""
    is_observed, rank = ~np.isnan(table), model.loadings.shape[1]
    slopes = model.loadings / model.noise[:, None]
    products = slopes[:, :, None] * model.loadings[:, None]
    grams = is_observed @ products.reshape(len(slopes), -1)
    grams = grams.reshape(-1, rank, rank) + np.eye(rank)
    # A whole inverse would not stay definite where a column has hardly any noise.
    roots = np.linalg.inv(np.linalg.cholesky(grams))
    sums = np.where(is_observed, table - model.means, 0) @ slopes
    return (roots.mT @ (roots @ sums[..., None]))[..., 0], roots


def _suffices(model: FactorModel, table: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether neither a full covariance nor a mixture could do better."""
    if model.noise.min() < MAX_NOISE**2:
        return False  # some columns follow exactly from others
    if len(table) >= _MIN_ROWS_FOR_MIXTURES * table.shape[1]:
        shares = 1 - model.noise / moments(model, table)[1]
        is_uncertain = shares[np.isnan(table)].mean() > _MAX_SCORE_SHARE
        if is_uncertain and _are_clustered(_scores(model, table)[0], rng):
            return False
    return _leaves_only_noise(model, table)


def _are_clustered(scores: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether the scores lie closer to their neighbours than Gaussian ones."""
    scores = rng.permutation(scores)[:_MAX_COMPARED]
    root = np.linalg.qr(scores, mode="r") / len(scores) ** 0.5
    own, gaussian = (
        np.median(scipy.spatial.KDTree(x).query(x, [5])[0])
        for x in (scores, rng.standard_normal(scores.shape) @ root)
    )
    return bool(own < _MAX_DISTANCE_RATIO * gaussian)


def _leaves_only_noise(model: FactorModel, table: np.ndarray) -> bool:
    """Return whether the columns' residuals are no more correlated than by chance."""
    (means, roots), mask = _scores(model, table), 1.0 * ~np.isnan(table)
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
