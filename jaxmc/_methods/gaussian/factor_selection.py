"""A factor model in place of all the candidates, where it leaves nothing to them."""

import numpy as np
import scipy.spatial

from jaxmc._methods.gaussian import factors
from jaxmc._methods.gaussian.candidates import Candidate
from jaxmc._methods.gaussian.conditioning import runs
from jaxmc._methods.gaussian.ensemble import NO_MEMBER, as_ensemble
from jaxmc._methods.gaussian.exact_rank import MAX_NOISE
from jaxmc._methods.gaussian.factors import Factors
from jaxmc._methods.gaussian.folds import FOLDS, make_folds, sample_rows
from jaxmc._methods.gaussian.mixtures import single
from jaxmc._methods.gaussian.selection import Selection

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


def select_factors(
    table: np.ndarray, start: Factors, folds: int | None, rng: np.random.Generator
) -> Selection | None:
    """None if other models might do better. ``table`` is in working units."""
    rows, rank = sample_rows(table, rng), start.loadings.shape[1]
    part = table[rows]
    if np.sum(~np.isnan(part), 0).min() < _MIN_VALUES_PER_PARAMETER * (rank + 1):
        return None
    model, is_settled = factors.fit(part, np.ones(len(part)), start)
    is_exact = model.noise.max() < MAX_NOISE**2
    if not is_settled or not (is_exact or _suffices(model, part, rng)):
        return None
    split = make_folds(part, table.shape[1], folds or FOLDS, rng)
    cells = split.held_out
    parts = (part[is_trained] for is_trained in split.is_trained[:-1])
    fits = [factors.fit(x, np.ones(len(x)), model)[0] for x in parts]
    by_fold = [
        factors.moments(fits[k], cells.copies[at])
        for k, at in runs(cells.folds, len(fits))
    ]
    means, variances = np.concatenate(by_fold, 1)[:, cells.places, cells.columns]
    if len(whole := table[~np.isnan(table).all(1)]) > len(part):
        model, is_settled = factors.fit(whole, np.ones(len(whole)), model)
    members, weights = [single(model.as_gaussian(), 0)], np.ones((1, table.shape[1]))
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


def _suffices(model: Factors, table: np.ndarray, rng: np.random.Generator) -> bool:
    if model.noise.min() < MAX_NOISE**2:
        return False  # some columns follow exactly from others
    if len(table) >= _MIN_ROWS_FOR_MIXTURES * table.shape[1]:
        shares = 1 - model.noise / factors.moments(model, table)[1]
        is_uncertain = shares[np.isnan(table)].mean() > _MAX_SCORE_SHARE
        if is_uncertain and _are_clustered(factors.scores(model, table)[0], rng):
            return False
    return factors.leaves_only_noise(model, table)


def _are_clustered(scores: np.ndarray, rng: np.random.Generator) -> bool:
    scores = rng.permutation(scores)[:_MAX_COMPARED]
    root = np.linalg.qr(scores, mode="r") / len(scores) ** 0.5
    own, gaussian = (
        np.median(scipy.spatial.KDTree(x).query(x, [5])[0])
        for x in (scores, rng.standard_normal(scores.shape) @ root)
    )
    return bool(own < _MAX_DISTANCE_RATIO * gaussian)
