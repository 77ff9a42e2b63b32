"""Fit the candidates in folds, and average them by their held-out errors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxmc._gaussian import candidates, em
from jaxmc._gaussian.candidates import Candidate, Folds
from jaxmc._gaussian.conditioning import Gaussians
from jaxmc._gaussian.ensemble import EXACT_VARIANCE, NO_MEMBER, Ensemble, as_ensemble
from jaxmc._gaussian.exact_rank import exact_fit
from jaxmc._gaussian.held_out import HeldOut, hold_out
from jaxmc._gaussian.mixtures import Mixture, single
from jaxmc._gaussian.stacking import stacked

# More folds fit more like the final model, and each takes as long as it. Small tables
# lose the most by a fold, and pay the least.
_FOLDS, _FOLDS_IF_SMALL, _SMALL_ROWS = 5, 10, 50
# In units of `_row_cost`. Beyond the first, only some of the folds are fitted; beyond the
# second, only a sample of the rows. More of either would gain a little accuracy.
_WORK_OF_ALL_FOLDS, _WORK_OF_SAMPLE = 1.5e6, 3e6
# The sample's bounds: rows for each column, and rows in all.
_MIN_ROWS_PER_COLUMN, _MAX_ROWS = 20, 20_000
# The final fit ends once a step moves the fills by less than this share of their standard
# deviations. A smaller one would take more steps, and add nothing that their noise shows.
_TOL, _MAX_STEPS = 0.03, 300
# The slopes that a column's regression is taken to have. More would turn thin columns to
# the prior sooner.
_SLOPES = 4
# Holes lie in runs if one follows another this much more often than by chance. Then the
# folds are stretches of rows, each fold this many. Fewer are a harder test.
_MIN_PERSISTENCE, _STRETCHES = 0.5, 2
# A table of exact rank is left to that model alone if it determines this share of the
# holes, or has at most this much of the average's squared error on the others. Looser
# limits would report the rank of more tables, and fill those other holes worse.
_MIN_DETERMINED, _MAX_ERROR_RATIO = 0.9, 1.2


class Selection(NamedTuple):
    ensemble: Ensemble
    is_settled: bool  # whether EM came within its tolerance
    candidates: list[Candidate]  # the best Gaussian first
    weights: np.ndarray  # by candidate and column
    held_out: HeldOut  # its rows are numbered as in the table
    means: np.ndarray  # of the held-out cells, by the ensemble
    variances: np.ndarray
    rank: int | None  # if the table has one exactly


def select(
    table: np.ndarray,
    scored: int,
    prior: em.Prior,
    folds: int | None,
    rng: np.random.Generator,
    on_stage: Callable[[str], None],
) -> Selection:
    """``table`` is in working units: centred, and of size about 1.

    Its first ``scored`` columns are those that the held-out error is measured on.
    """
    rows = _sample(table, rng)
    split = _folds(table[rows], scored, folds, rng)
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
    weights = stacked(
        estimates[:, 0] - held_out.values, held_out, _inflations(found, table)
    )
    both = (weights[:, None, held_out.columns] * estimates).sum(0)
    selection = Selection(None, True, found, weights, held_out, *both, None)

    on_stage("all rows")
    last = _least_shrunk(found)
    near = found[last].members[0].gaussians
    numeric = Gaussians(near.means[:, :scored], near.covariances[:, :scored, :scored])
    exact = exact_fit(table[:, :scored], numeric)
    if (
        exact
        and scored == table.shape[1]
        and _stands_alone(table, exact.rank, selection)
    ):
        return _alone(selection, single(exact.gaussian, 0), exact.rank)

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
        for x, w in zip(found, weights, strict=True)
        if x is found[0] or w.any()
    ]
    is_exact, exact_member = found[last].variances < EXACT_VARIANCE, NO_MEMBER
    if exact or _is_confirmed(found[last], both[0], is_exact, held_out):
        both = np.where(is_exact, estimates[last], both)
        exact_member = sum(len(members) for members, _ in kept)
        own = (
            [_widened(exact.gaussian, table.shape[1])]
            if exact
            else on_all_rows(found[last])
        )
        kept.append((own, np.zeros(table.shape[1])))
    members = [x for own, _ in kept for x in own]
    shares = np.array([w / len(own) for own, w in kept for _ in own])
    ensemble = as_ensemble(members, shares, exact_member)
    return Selection(ensemble, all(is_settled), found, weights, held_out, *both, None)


def _stands_alone(table: np.ndarray, rank: int, selection: Selection) -> bool:
    holes = np.isnan(table).sum(1)
    determined = holes[holes <= table.shape[1] - rank].sum()
    own = selection.candidates[_least_shrunk(selection.candidates)].error
    is_as_good = own <= _MAX_ERROR_RATIO * selection.held_out.error(selection.means)
    return is_as_good or determined >= _MIN_DETERMINED * holes.sum()


def _alone(selection: Selection, exact: Mixture, rank: int) -> Selection:
    """It takes the place of the least shrunk Gaussian, and all of the weight."""
    others = list(selection.candidates)
    own = others.pop(_least_shrunk(others))._replace(members=[exact])
    weights = np.zeros_like(selection.weights)
    weights[0] = 1
    ensemble = as_ensemble([exact], weights[:1], NO_MEMBER)
    cells = selection.held_out, own.means, own.variances
    return Selection(ensemble, True, [own, *others], weights, *cells, rank)


def _widened(gaussian: Gaussians, width: int) -> Mixture:
    """With further columns that are independent of its own."""
    extra = width - gaussian.means.shape[1]
    covariance = scipy.linalg.block_diag(gaussian.covariances[0], np.eye(extra))
    return single(
        Gaussians(np.pad(gaussian.means, ((0, 0), (0, extra))), covariance[None]), 0
    )


def _inflations(found: list[Candidate], table: np.ndarray) -> np.ndarray:
    """A regression on q columns, from n rows, adds about q/n to its squared error.

    A seldom observed column has too few cells to show that, so it is told. It then
    leans on the models whose priors are worth the most rows.
    """
    counts = np.sum(~np.isnan(table), 0)[:, None]
    slopes = np.array([_SLOPES * (1 + 2 * (x.family != "gaussian")) for x in found])
    priors = np.array(
        [x.parameter * len(table) * (x.family == "gaussian") for x in found]
    )
    own, typical = (1 + slopes / (n + priors) for n in (counts, np.median(counts)))
    return np.sqrt(np.maximum(own / typical, 1))


def _least_shrunk(found: list[Candidate]) -> int:
    return int(
        np.argmin([x.parameter if x.family == "gaussian" else np.inf for x in found])
    )


def _is_confirmed(
    last: Candidate, means: np.ndarray, is_exact: np.ndarray, held_out: HeldOut
) -> bool:
    """Whether the cells that it holds to be exact are so, and gain by it."""
    if not is_exact.any():
        return False
    own, other = (np.abs(x - held_out.values)[is_exact] for x in (last.means, means))
    typical, rival = (np.quantile(x, 0.75) for x in (own, other))
    return bool(typical < EXACT_VARIANCE**0.5 / 10 and typical <= 2 * rival)


def _row_cost(table: np.ndarray) -> float:
    """Proportional to the time that conditioning takes, up to some hundred holes."""
    return np.mean((np.isnan(table).sum(1) + 3) ** 2) + table.shape[1] ** 2 / 30


def _sample(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows that are not empty. Those with a seldom observed column come first."""
    is_observed = ~np.isnan(table)
    rows = np.flatnonzero(is_observed.any(1))
    affordable = min(_WORK_OF_SAMPLE / _row_cost(table), _MAX_ROWS)
    size = int(max(affordable, _MIN_ROWS_PER_COLUMN * table.shape[1]))
    if len(rows) <= size:
        return rows
    counts = is_observed.sum(0)
    rarest = np.argsort(counts)[is_observed[:, np.argsort(counts)].argmax(1)]
    chances = np.maximum(len(rows) / 10 / counts[rarest[rows]], 1)
    return np.sort(rows[np.argsort(rng.random(len(rows)) / chances)[:size]])


def _folds(
    table: np.ndarray, scored: int, count: int | None, rng: np.random.Generator
) -> Folds:
    used = count
    if count is None:
        count = _FOLDS_IF_SMALL if len(table) < _SMALL_ROWS else _FOLDS
        used = round(count * _WORK_OF_ALL_FOLDS / (len(table) * _row_cost(table)))
    count = min(count, len(table))
    used = min(max(used or 1, 1), count)
    labels = _labels(np.isnan(table), count, rng)
    labels[labels >= used] = -1
    held_out = hold_out(table, labels, scored, rng)
    return Folds(table, labels != np.arange(used + 1)[:, None], held_out)


def _labels(is_hole: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold."""
    size, shares = len(is_hole), is_hole.mean(0)
    # The edges of columns that are mostly empty say nothing of how the rows drift.
    holes = is_hole[:, shares < 0.5]
    changes, by_chance = np.sum(holes[1:] != holes[:-1]), 2 * size * holes.var(0).sum()
    if changes < (1 - _MIN_PERSISTENCE) * by_chance and size >= _STRETCHES * count:
        return np.arange(size) * (_STRETCHES * count) // size % count
    # Dealt out in the order of their rarest columns, so that every fold has its share.
    rarest, labels = np.where(is_hole, 0, shares).max(1), np.empty(size, int)
    labels[np.lexsort((rng.random(size), -rarest))] = np.arange(size) % count
    return labels
