"""Mixtures of Gaussians: a linear model for each region that the rows lie in."""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import (
    Conditional,
    Gaussians,
    condition,
    paired,
    precisions,
    runs,
)

# A row is conditioned on this many components, those with the nearest means. More would
# seldom change its fills, and each costs as much as a single Gaussian.
NEAREST = 3
# Components are weighed by Student's density with these degrees of freedom. With more,
# a row that fits none would be given wholly to the widest.
_DEGREES = 10
# More steps fit the rows closer, but make the mixtures of an ensemble more alike, and
# their average no better.
_K_MEANS_STEPS = 4
# EM then takes this many steps over the number of columns. A narrow table's steps are
# cheap, and it gains the most from them, since each hole there blurs its row's place.
_EM_COLUMNS, _MAX_EM_STEPS = 24, 4
# A component's ridge is the overall one, up to this many times columns over rows.
# Without a limit, a table with no linear relation would get a ridge that hides its
# curves too.
_MAX_RIDGE = 2
# The share of the overall covariance in the components' prior. The rest is their own
# average. More of it is steadier, and blurs fine structure.
_OVERALL_SHARE = 0.1
# The rows that its prior is worth to a component, for each column. More
# keep small components stable, and fewer let them differ.
_PRIOR_ROWS_PER_COLUMN = 0.15
# A component with fewer rows is dropped.
_MIN_ROWS = 2.7
# A row counts for a component from this chance on. A lower one takes more time.
_MIN_CHANCE = 0.005
# Cells that are conditioned at once: memory, for fewer Python calls.
_CHUNK = 2**18


class Mixture(NamedTuple):
    gaussians: Gaussians
    shares: np.ndarray
    nearest: int = NEAREST  # the components that a row is conditioned on


def single(gaussians: Gaussians, which: int) -> Mixture:
    return Mixture(gaussians.take([which]), np.ones(1))


def fit_mixture(
    table: np.ndarray,
    weights: np.ndarray,
    overall: Gaussians,
    shrinkage: float,
    size: int,
    rng: np.random.Generator,
    nearest: int = NEAREST,
) -> Mixture:
    """Fit a mixture by EM, from k-means on the rows as ``overall`` fills them."""
    zeros = np.zeros(len(table), int)
    first = condition(overall, paired(table, zeros), (weights, zeros, 1))
    shrinkage = min(shrinkage, _MAX_RIDGE * table.shape[1] / len(table))
    labels = _k_means(first.filled, size, rng)
    order, shares = np.argsort(labels), np.bincount(labels, weights) / weights.sum()
    sums = shares[:, None, None] * np.asarray(first.covariance_sums)
    members = first.filled[order], labels[order], weights[order]
    mixture = _maximised(*members, sums, overall, shrinkage)
    for _ in range(int(np.clip(_EM_COLUMNS // table.shape[1], 1, _MAX_EM_STEPS))):
        rows, components, chances, _ = _responsibilities(
            mixture._replace(nearest=nearest), table
        )
        kept = chances > _MIN_CHANCE
        rows, components = rows[kept], components[kept]
        chances = chances[kept] * weights[rows]
        pairs, wanted = (
            paired(table[rows], components),
            (chances, components, len(sums)),
        )
        given = condition(mixture.gaussians, pairs, wanted)
        sums = np.asarray(given.covariance_sums)
        mixture = _maximised(
            given.filled, components, chances, sums, overall, shrinkage
        )
    # One or two rows could be worked out from their moments in the model's file.
    least = min(_MIN_ROWS / weights.sum(), mixture.shares.max())
    large = np.flatnonzero(mixture.shares >= least)
    shares = mixture.shares[large]
    return Mixture(mixture.gaussians.take(large), shares / shares.sum(), nearest)


def moments(mixture: Mixture, table: np.ndarray) -> np.ndarray:
    """Return each cell's mean and variance, given the observed cells of its row."""
    result = np.empty((2, *table.shape))
    step = max(_CHUNK // table.shape[1], 1)
    for start in range(0, len(table), step):
        part = table[start : start + step]
        if len(mixture.shares) == 1:
            given = condition(mixture.gaussians, paired(part, np.zeros(len(part), int)))
            result[:, start : start + step] = given.filled, given.variances
            continue
        rows, _, chances, given = _responsibilities(mixture, part)
        by_row = np.argsort(rows, kind="stable").reshape(len(part), -1)
        chances, filled = chances[by_row, None], given.filled[by_row]
        mean = (chances * filled).sum(1)
        squares = given.variances[by_row] + (filled - mean[:, None]) ** 2
        result[:, start : start + step] = mean, (chances * squares).sum(1)
    return result


def drawn_components(
    mixture: Mixture, table: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a component for each row, given its observed cells."""
    drawn, step = np.zeros(len(table), int), max(_CHUNK // table.shape[1], 1)
    for start in range(0, len(table) * (len(mixture.shares) > 1), step):
        part = table[start : start + step]
        rows, components, chances, _ = _responsibilities(mixture, part)
        by_row = np.argsort(rows, kind="stable").reshape(len(part), -1)
        is_past = chances[by_row].cumsum(1)[:, :-1] < rng.random((len(part), 1))
        chosen = by_row[np.arange(len(part)), is_past.sum(1)]
        drawn[start : start + step] = components[chosen]
    return drawn


def sample(
    mixture: Mixture,
    table: np.ndarray,
    components: np.ndarray,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Draw each row's holes jointly in its component. Add their means and variances."""
    found, order = np.empty((3, *table.shape)), np.argsort(components, kind="stable")
    for part in np.array_split(order, table.size // _CHUNK + 1):
        rows = paired(table[part], components[part])
        given = condition(mixture.gaussians, rows, rng=rng)
        found[:, part] = given.drawn, given.filled, given.variances
    return found


def _responsibilities(
    mixture: Mixture, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Conditional]:
    """Return pairs of a row and a near component, their chances and conditionals."""
    means, is_observed = mixture.gaussians.means, ~np.isnan(table)
    squares = is_observed @ (means**2).T - 2 * np.where(is_observed, table, 0) @ means.T
    count = min(mixture.nearest, len(means))
    nearest = np.argpartition(squares, count - 1, axis=1)[:, :count].ravel()
    order = np.argsort(nearest, kind="stable")
    rows, components = order // count, nearest[order]
    given = condition(mixture.gaussians, paired(table[rows], components))
    power = (_DEGREES + is_observed.sum(1)[rows]) / 2
    logs = np.empty((len(table), count))
    logs.flat[order] = (
        np.log(mixture.shares[components])
        - given.log_determinants / 2
        - power * np.log1p(given.distances / _DEGREES)
    )
    chances = np.exp(logs - logs.max(1, keepdims=True))
    return (
        rows,
        components,
        (chances / chances.sum(1, keepdims=True)).flat[order],
        given,
    )


def _k_means(points: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    centres = points[rng.choice(len(points), size, replace=False)]
    for _ in range(_K_MEANS_STEPS):
        nearest = (np.vecdot(centres, centres) - 2 * points @ centres.T).argmin(1)
        labels = np.unique(nearest, return_inverse=True)[1]
        is_member = labels == np.arange(labels.max() + 1)[:, None]
        centres = is_member @ points / is_member.sum(1, keepdims=True)
    return labels


def _maximised(
    filled: np.ndarray,
    components: np.ndarray,
    weights: np.ndarray,
    covariance_sums: np.ndarray,
    overall: Gaussians,
    shrinkage: float,
) -> Mixture:
    (mean,), (covariance,) = overall
    prior_rows = 1 + _PRIOR_ROWS_PER_COLUMN * len(mean)
    # A tenth of a row keeps a component defined if it has lost all of its own.
    totals = np.bincount(components, weights, len(covariance_sums)) + 0.1
    means, scatters = np.empty(covariance_sums.shape[:2]), covariance_sums.copy()
    for k, part in runs(components, len(totals)):
        means[k] = mean + weights[part] @ (filled[part] - mean) / totals[k]
        centred = (filled[part] - means[k]) * np.sqrt(weights[part, None])
        scatters[k] += centred.T @ centred
    # The part of the overall covariance that its own prior put there.
    residual = 1 / precisions(overall)[0][0].diagonal()
    ridge = np.diag(np.minimum(shrinkage * covariance.diagonal(), residual))
    scatters += totals[:, None, None] * ridge
    within = scatters.sum(0) / totals.sum()
    scatters += prior_rows * (within + _OVERALL_SHARE * (covariance - within))
    covariances = scatters / (totals + prior_rows)[:, None, None]
    return Mixture(Gaussians(means, covariances), totals / totals.sum())
