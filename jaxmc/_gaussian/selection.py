"""Fit the candidates in folds, and average them by their held-out errors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmc._gaussian import candidates, em
from jaxmc._gaussian.candidates import Candidate, Folds
from jaxmc._gaussian.ensemble import EXACT_VARIANCE, NO_MEMBER, Ensemble, as_ensemble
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


class Selection(NamedTuple):
    ensemble: Ensemble
    is_settled: bool  # whether EM came within its tolerance
    candidates: list[Candidate]  # the best Gaussian first
    weights: np.ndarray  # by candidate and column
    held_out: HeldOut  # its rows are numbered as in the table
    means: np.ndarray  # of the held-out cells, by the ensemble
    variances: np.ndarray

    def left_to_exact(self, ensemble: Ensemble) -> "Selection":
        """With all the weight on the Gaussian that is shrunk the least."""
        k = _least_shrunk(self.candidates)
        found = [self.candidates[k], *self.candidates[:k], *self.candidates[k + 1 :]]
        weights = np.zeros_like(self.weights)
        weights[0] = 1
        held_out = self.held_out, found[0].means, found[0].variances
        return Selection(ensemble, self.is_settled, found, weights, *held_out)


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
    weights = stacked(estimates[:, 0] - held_out.values, held_out, table.shape[1])
    both = (weights[:, None, held_out.columns] * estimates).sum(0)
    exact = _least_shrunk(found)
    is_exact = found[exact].variances < EXACT_VARIANCE
    if _is_confirmed(found[exact], both[0], is_exact, held_out):
        both = np.where(is_exact, estimates[exact], both)
    else:
        exact = NO_MEMBER

    on_stage("all rows")
    data, is_settled = em.weighted(table, np.ones((1, len(table)))), True
    members: list[Mixture] = []
    shares, exact_member = [], NO_MEMBER
    for k, candidate in enumerate(found):
        if not (k in (0, exact) or weights[k].any()):
            continue
        exact_member = len(members) if k == exact else exact_member
        own = candidate.members
        if candidate.family == "gaussian":
            start = own[0].gaussians
            fit, ok = em.fit(data, prior, candidate.parameter, start, _MAX_STEPS, _TOL)
            own, is_settled = [single(fit, 0)], is_settled and ok
        members += own
        shares += [weights[k] / len(own)] * len(own)
    ensemble = as_ensemble(members, np.array(shares), exact_member)
    return Selection(ensemble, is_settled, found, weights, held_out, *both)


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
    # Dealt out in the order of their rarest columns, so that every fold has its share.
    is_observed = ~np.isnan(table)
    rarest = np.where(is_observed, is_observed.sum(0), len(table)).min(1)
    labels = np.empty(len(table), int)
    labels[np.lexsort((rng.random(len(table)), rarest))] = np.arange(len(table)) % count
    labels[labels >= used] = -1
    held_out = hold_out(table, labels, scored, rng)
    return Folds(table, labels != np.arange(used + 1)[:, None], held_out)
