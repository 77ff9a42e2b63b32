"""Fit the candidates in folds, and average them by their held-out errors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmc._components.variational import FactorModel
from jaxmc._methods.gaussian import candidates, em
from jaxmc._methods.gaussian.candidates import Candidate
from jaxmc._methods.gaussian.conditioning import precisions
from jaxmc._methods.gaussian.ensemble import (
    EXACT_VARIANCE,
    NO_MEMBER,
    Ensemble,
    as_ensemble,
)
from jaxmc._methods.gaussian.exact_rank import find_subspace
from jaxmc._methods.gaussian.folds import HeldOut, is_scarce, make_folds, sample_rows
from jaxmc._methods.gaussian.mixtures import Mixture, moments, single
from jaxmc._methods.gaussian.stacking import stacked

# The final fit ends once a step moves the fills by less than this share of their
# standard deviations. A smaller one would take more steps, and add nothing that their
# noise shows.
_TOL, _MAX_STEPS = 0.03, 300
# The slopes that a column's regression is taken to have. More would turn scarce columns
# to the prior sooner.
_SLOPES = 4
# A table of exact rank is left to that model alone if it determines the first share of
# the holes; or the second, with at most this much of the average's squared error.
# Looser limits would report the rank of more tables, and fill their other holes worse.
_MIN_DETERMINED, _MAX_ERROR_RATIO = (0.9, 0.6), 1.2
# A mixture's variances are taken if they narrow the intervals by half this share. A
# smaller gain would not repay its time.
_MIN_DEVIANCE_GAIN = 0.03


class Selection(NamedTuple):
    """The average that fills the table, and the held-out results that chose it."""

    ensemble: Ensemble
    is_settled: bool  # whether the final fits came within their tolerance
    candidates: list[Candidate]  # the best Gaussian first
    weights: np.ndarray  # by candidate and column
    held_out: HeldOut  # its rows are numbered as in the table
    means: np.ndarray  # of the held-out cells, by the ensemble
    variances: np.ndarray
    rank: int | None  # if the table has one exactly
    factors: FactorModel | None = None  # if that model is the only candidate


def select(
    table: np.ndarray,
    scored: int,
    prior: em.Prior,
    folds: int | None,
    rng: np.random.Generator,
    on_stage: Callable[[str], None],
) -> Selection:
    """Fit and weigh the candidates, and refit to all rows those that get a weight.

    ``table`` is in working units: centred, and of size about 1. The held-out error is
    measured on its first ``scored`` columns.
    """
    rows = sample_rows(table, rng)
    split = make_folds(table[rows], scored, folds, rng)
    held_out = split.held_out._replace(rows=rows[split.held_out.rows])
    on_stage("Gaussians")
    path = candidates.gaussians(split, prior)
    path.sort(key=lambda x: x[0].error)
    found = [x for x, _ in path]
    on_stage("nuclear norm")
    found.append(candidates.nuclear_norm(split))
    on_stage("mixtures")
    found += candidates.mixtures(split, *path[0], rng)

    estimates = np.array([(x.means, x.variances) for x in found])
    errors = estimates[:, 0] - held_out.values
    weights = stacked(errors, held_out, _inflations(found, table), is_scarce(table))
    pairs = np.stack(
        [weights, _for_variances(found, estimates, weights, held_out)], axis=1
    )
    both = (pairs[..., held_out.columns] * estimates).sum(0)

    on_stage("all rows")
    last = _least_shrunk(found)
    near, best = (found[k].members[0].gaussians for k in (last, 0))
    exact = None
    if subspace := find_subspace(table[:, :scored], near):
        exact = single(subspace.confined(best), 0)
        share = _determined_share(exact, split.table)
        # The average's weights were fitted to those cells, which flatters it if few.
        ratio = _MAX_ERROR_RATIO * (1 + 4 / len(held_out.values) ** 0.5)
        is_as_good = found[last].error <= ratio * held_out.error(both[0])
        if scored == table.shape[1] and share >= _MIN_DETERMINED[is_as_good]:
            alone = single(subspace.confined(near), 0)
            return _alone(alone, subspace.rank, found, held_out)

    data, is_settled = em.weighted(table, np.ones((1, len(table)))), []

    def on_all_rows(candidate: Candidate) -> list[Mixture]:
        if candidate.family != "gaussian":
            return candidate.members
        start = candidate.members[0].gaussians
        fit, ok = em.fit(data, prior, candidate.parameter, start, _MAX_STEPS, _TOL)
        is_settled.append(ok)
        return [single(fit, 0)]

    kept = [
        (on_all_rows(x), w)
        for x, w in zip(found, pairs, strict=True)
        if x is found[0] or w.any()
    ]
    is_exact, exact_member = found[last].variances < EXACT_VARIANCE, NO_MEMBER
    if exact or _is_confirmed(found[last], both[0], is_exact, held_out):
        both = np.where(is_exact, estimates[last], both)
        exact_member = sum(len(members) for members, _ in kept)
        own = [exact] if exact else on_all_rows(found[last])
        kept.append((own, np.zeros((2, table.shape[1]))))
    members = [x for own, _ in kept for x in own]
    shares = np.array([w / len(own) for own, w in kept for _ in own])
    ensemble = as_ensemble(members, shares, exact_member)
    return Selection(
        ensemble, all(is_settled), found, weights, held_out, both[0], both[1], None
    )


def _for_variances(
    found: list[Candidate], by_cell: np.ndarray, weights: np.ndarray, held_out: HeldOut
) -> np.ndarray:
    """Return the weights of the variances: those of the means, or nearer a mixture.

    A mixture may know where the noise is large, though it predicts no better.
    """
    means = (weights[:, held_out.columns] * by_cell[:, 0]).sum(0)

    def deviance(w: np.ndarray) -> float:
        variances = (w[:, held_out.columns] * by_cell[:, 1]).sum(0)
        charge = _MIN_DEVIANCE_GAIN * (w is not weights)
        return held_out.deviance(means, variances) + charge

    mixtures = np.eye(len(found))[[x.family == "mixture" for x in found], :, None]
    blends = (weights + share * (x - weights) for x in mixtures for share in (0.5, 1))
    return min([weights, *blends], key=deviance)


def _determined_share(exact: Mixture, table: np.ndarray) -> float:
    """Return the share of the holes that follow exactly from their rows.

    In a table without holes, it is that of the cells, were they hidden one by one.
    """
    variances = moments(exact, table)[1][np.isnan(table)]
    if not len(variances):
        variances = 1 / precisions(exact.gaussians)[0][0].diagonal()
    return float(np.mean(variances < EXACT_VARIANCE))


def _alone(
    exact: Mixture, rank: int, found: list[Candidate], held_out: HeldOut
) -> Selection:
    """Return the selection in which the model of exact rank has all of the weight.

    It takes the place and the held-out errors of the least shrunk Gaussian.
    """
    others = list(found)
    own = others.pop(_least_shrunk(others))._replace(members=[exact])
    weights = np.zeros((len(found), exact.gaussians.means.shape[1]))
    weights[0] = 1
    ensemble = as_ensemble([exact], weights[None, [0, 0]], NO_MEMBER)
    cells = held_out, own.means, own.variances
    return Selection(ensemble, True, [own, *others], weights, *cells, rank)


def _inflations(found: list[Candidate], table: np.ndarray) -> np.ndarray:
    """Return by column and candidate how much the errors grow for lack of rows.

    A regression on q columns, from n rows, adds about q/n to its squared error. A
    seldom observed column has too few held-out cells to show that. With these factors
    it leans on the models whose priors are worth the most rows.
    """
    counts = np.sum(~np.isnan(table), 0)[:, None]
    slopes = np.array([_SLOPES * (1 + 2 * (x.family != "gaussian")) for x in found])
    priors = np.array(
        [x.parameter * len(table) * (x.family == "gaussian") for x in found]
    )
    own, typical = (1 + slopes / (n + priors) for n in (counts, np.median(counts)))
    return np.sqrt(np.maximum(own / typical, 1))


def _least_shrunk(found: list[Candidate]) -> int:
    """Return the position of the Gaussian with the least shrinkage."""
    return int(
        np.argmin([x.parameter if x.family == "gaussian" else np.inf for x in found])
    )


def _is_confirmed(
    last: Candidate, means: np.ndarray, is_exact: np.ndarray, held_out: HeldOut
) -> bool:
    """Return whether ``last`` is right where it claims to be exact.

    There it must also err no more than twice as much as the average's ``means``.
    """
    if not is_exact.any():
        return False
    own, other = (np.abs(x - held_out.values)[is_exact] for x in (last.means, means))
    typical, rival = (np.quantile(x, 0.75) for x in (own, other))
    return bool(typical < EXACT_VARIANCE**0.5 / 10 and typical <= 2 * rival)
