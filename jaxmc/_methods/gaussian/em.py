"""Expectation-maximisation (EM) for the mean and covariance of rows with holes.

Several weightings of the rows, such as folds or bootstrap replicates, are fitted at
once.

Plain EM crawls on a column that is seldom observed, since its own fills outvote its
data. So the columns are ordered by their counts, a row is completed only up to its last
observed column, and each block of columns is regressed on those before it (Liu, 1995).
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import (
    Gaussians,
    PairedRows,
    condition,
    paired,
    runs,
)

# The prior's weight over the number of rows, from dominant to nearly absent. Shorter
# steps would find the best one more exactly, in more time. Below the last, float64
# would not hold the precision matrix.
SHRINKAGES = 4.0 ** np.array([1, 0, -1, -2, -3, -4, -5, -6, -8, -10, -13, -16])
# The moves are taken to shrink by at least this share in a step. Less would follow slow
# convergence further, in more steps.
_MIN_FALL = 0.05
# Where units differ, nothing is known of the means. A smaller share would cost digits.
_MEAN_SHARE = 1e-3


class Prior(NamedTuple):
    """What the mean and covariance are shrunk towards."""

    mean: np.ndarray
    covariance: np.ndarray
    # The mean is worth this share of the covariance's rows, up to this many.
    mean_share: float
    mean_weight: float
    # Whether only its correlations hold, while the variances rise with the fit's.
    is_scale_free: bool


def unrelated(width: int) -> Prior:
    """Return the prior of columns in different units, of which nothing is known."""
    return Prior(np.zeros(width), np.eye(width), _MEAN_SHARE, _MEAN_SHARE, True)


class WeightedRows(NamedTuple):
    """A table's rows under several weightings, laid out for `fit`."""

    rows: PairedRows  # a copy for each weighting, ordered by group
    weights: np.ndarray
    groups: np.ndarray  # weighting · number of blocks + the row's last block
    blocks: list[np.ndarray]  # columns
    totals: np.ndarray  # of each weighting


def weighted(table: np.ndarray, weights: np.ndarray) -> WeightedRows:
    """Lay out a table for `fit`, with a line of row ``weights`` for each weighting."""
    is_observed = ~np.isnan(table)
    order = np.argsort(-is_observed.sum(0), kind="stable")
    is_reached = np.logical_or.accumulate(is_observed[:, order[::-1]], axis=1)[:, ::-1]
    # A new block begins wherever the number of rows that reach it has halved.
    halvings = np.log2(len(table) / np.maximum(is_reached.sum(0), 1)).astype(int)
    levels, block_of = np.unique(halvings, return_inverse=True)
    last = (is_reached * block_of).max(1)
    weights = weights * is_observed.any(1)
    which, rows = np.nonzero(weights)
    ascending = np.argsort(groups := which * len(levels) + last[rows], kind="stable")
    which, rows = which[ascending], rows[ascending]
    return WeightedRows(
        paired(table[rows], which),
        weights[which, rows],
        groups[ascending],
        [order[block_of == k] for k in range(len(levels))],
        weights.sum(1),
    )


def start_of(prior: Prior, count: int) -> Gaussians:
    """Return ``count`` centred Gaussians with the prior's covariance, to start from."""
    one = Gaussians(np.zeros((1, len(prior.mean))), prior.covariance[None])
    return one.take([0] * count)


def fit(
    data: WeightedRows,
    prior: Prior,
    shrinkage: float,
    start: Gaussians,
    max_steps: int,
    tol: float,
) -> tuple[Gaussians, bool]:
    """Fit a Gaussian to each weighting, and return whether all of them settled.

    They did if the last step moved their fills by less than ``tol``: a root mean
    square, in units of the conditional standard deviations.
    """
    fits, last = start, None
    pseudo_counts = shrinkage * np.maximum(data.totals, 1)
    pseudo_moments = _pseudo_moments(prior, pseudo_counts, start)
    move = np.inf
    holes = np.nonzero(np.isnan(data.rows.values))
    owners = data.rows.components[holes[0]]
    counts = np.maximum(np.bincount(owners, minlength=len(data.totals)), 1)
    for _ in range(max_steps):
        moments, filled, variances = _expected_moments(data, fits)
        fits = _maximised(data.blocks, moments, pseudo_moments, pseudo_counts)
        if last is not None:
            squares = (filled[holes] - last) ** 2 / variances[holes]
            means = np.bincount(owners, squares, len(counts)) / counts
            before, move = move, np.sqrt(means.max())
            # Where the moves shrink slowly, many more like them are to come.
            fall = 1 - move / before if 0 < before < np.inf else 0
            if move <= tol * max(fall, _MIN_FALL):
                break
        last = filled[holes]
    return fits, bool(move <= tol)


def _pseudo_moments(prior: Prior, counts: np.ndarray, fits: Gaussians) -> np.ndarray:
    """Return the `prior_moments`, widened to the fits' variances if scale-free."""
    targets = prior.covariance
    if prior.is_scale_free:
        spreads = np.sqrt(np.maximum(np.linalg.diagonal(fits.covariances), 1))
        targets = targets * spreads[:, None] * spreads[:, :, None]
    return prior_moments(prior, counts, targets)


def prior_moments(prior: Prior, counts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the prior as second moments of (row, 1), worth each count of rows."""
    centre = np.append(prior.mean, 1)
    weights = np.minimum(counts * prior.mean_share, prior.mean_weight)
    moments = weights[:, None, None] * np.outer(centre, centre)
    moments[:, :-1, :-1] += counts[:, None, None] * targets
    return moments


def _expected_moments(data: WeightedRows, fits: Gaussians) -> tuple[np.ndarray, ...]:
    """Take the E-step: return the moments, the filled rows and their variances.

    The moments are those of (row, 1), for each weighting and block, over the rows that
    reach that block.
    """
    count = len(data.totals) * len(data.blocks)
    given = condition(fits, data.rows, (data.weights, data.groups, count))
    extended = np.column_stack([given.filled, np.ones(len(given.filled))])
    extended *= np.sqrt(data.weights)[:, None]
    moments = np.stack(
        [extended[k].T @ extended[k] for _, k in runs(data.groups, count)]
    )
    moments[:, :-1, :-1] += given.covariance_sums
    moments = moments.reshape(len(data.totals), -1, *moments.shape[1:])
    return moments[:, ::-1].cumsum(1)[:, ::-1], given.filled, given.variances


def _maximised(
    blocks: list[np.ndarray],
    moments: np.ndarray,
    pseudo_moments: np.ndarray,
    pseudo_counts: np.ndarray,
) -> Gaussians:
    """Take the M-step: regress each block of columns on those before it."""
    joint, earlier = np.zeros_like(pseudo_moments), np.array([-1])
    joint[:, -1, -1] = 1
    for k, block in enumerate(blocks):
        total, count = moments[:, k] + pseudo_moments, moments[:, k, -1, -1]
        cross = total[:, earlier[:, None], block]
        slopes = np.linalg.solve(total[:, earlier[:, None], earlier], cross)
        residual = total[:, block[:, None], block] - cross.mT @ slopes
        residual /= (count + pseudo_counts)[:, None, None]
        shared = joint[:, earlier[:, None], earlier] @ slopes
        joint[:, earlier[:, None], block] = shared
        joint[:, block[:, None], earlier] = shared.mT
        joint[:, block[:, None], block] = residual + slopes.mT @ shared
        earlier = np.append(earlier, block)
    means = joint[:, -1, :-1]
    covariances = joint[:, :-1, :-1] - means[:, None] * means[:, :, None]
    return Gaussians(means, (covariances + covariances.mT) / 2)
