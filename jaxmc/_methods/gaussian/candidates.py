"""The models that compete, each fitted in every fold and scored on held-out rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian import em, soft_impute
from jaxmc._methods.gaussian.conditioning import Gaussians
from jaxmc._methods.gaussian.folds import Folds, HeldOut
from jaxmc._methods.gaussian.mixtures import Mixture, fit_mixture, single

# EM steps at each shrinkage, from the fit at the last. More would cost time, and change
# the held-out error by less than a step of the shrinkage does.
_STEPS = 3
# Exact relations come to light slowly, so the last shrinkage is repeated in rounds.
# More rounds would find those that the data barely determine, in more time.
_ROUND_STEPS, _MAX_ROUNDS = 10, 10
# The search goes on while the squared error falls by the first share, or the errors'
# geometric mean, which notices exact relations, by the second. Less takes longer.
_MIN_FALL, _MIN_GEOMETRIC_FALL = 0.003, 0.015
# Errors below this count as equal in that mean. A lower floor would take longer to
# reach.
_NEGLIGIBLE = 1e-5
# The coarse and the fine mixture: rows to a component, and the least and the most
# components. More components follow finer structure, with noisier estimates.
_MIXTURES = ((60, 2, 16), (12, 3, 48))
# The elements of all the covariances of a size of mixture. More allow more components
# in wide tables, for a larger model.
_MAX_ELEMENTS = 2_000_000


class Candidate(NamedTuple):
    """A model with its estimates of the held-out cells."""

    family: str  # "gaussian", "mixture", "weighted" or "factors"
    parameter: float  # the shrinkage, the number of components, λ, or the rank
    members: list[Mixture]  # whose average is the model of all rows
    means: np.ndarray  # of the held-out cells
    variances: np.ndarray
    error: float


def gaussians(folds: Folds, prior: em.Prior) -> list[tuple[Candidate, Gaussians]]:
    """Fit single Gaussians with ever less shrinkage, while the held-out error falls.

    Return each as a candidate, with its fits to the folds and to all rows.
    """
    data = em.weighted(folds.table, folds.is_trained.astype(float))
    fits = em.start_of(prior, len(data.totals))
    found: list[tuple[Candidate, Gaussians]] = []
    stages = [(shrinkage, _STEPS) for shrinkage in em.SHRINKAGES]
    for shrinkage, steps in stages + [(em.SHRINKAGES[-1], _ROUND_STEPS)] * _MAX_ROUNDS:
        fits, _ = em.fit(data, prior, shrinkage, fits, steps, tol=0)
        models = [single(fits, k) for k in range(len(data.totals))]
        new = _scored("gaussian", shrinkage, models[-1:], models[:-1], folds.held_out)
        is_done = len(found) > 1 and not _improves(found[-1][0], new, folds.held_out)
        found = [x for x in found if x[0].parameter != shrinkage] + [(new, fits)]
        if is_done:
            break
    return found


def nuclear_norm(folds: Folds) -> Candidate:
    """Return the nuclear-norm fit as a Gaussian, at the best λ of its path."""
    parts = [folds.table[rows] for rows in folds.is_trained]
    per_row = soft_impute.largest_lambda(folds.table) / len(folds.table) ** 0.5
    paths = (soft_impute.path(x, per_row * len(x) ** 0.5) for x in parts)
    found: list[Candidate] = []
    for fits in zip(*paths, strict=True):
        models = [single(x, 0) for x in map(soft_impute.as_gaussian, fits, parts)]
        new = _scored(
            "weighted", fits[-1].lam, models[-1:], models[:-1], folds.held_out
        )
        found.append(new)
        if len(found) > 1 and new.error > found[-2].error * (1 - _MIN_FALL):
            break
    return min(found, key=lambda x: x.error)


def mixtures(
    folds: Folds, best: Candidate, fits: Gaussians, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Yield a coarse and a fine mixture, started from the best Gaussian's ``fits``.

    Each is the average of its folds' mixtures, whose differences then cancel.
    """
    (count, width), parts = folds.table.shape, folds.is_trained[:-1]
    limit = min(_MAX_ELEMENTS // (len(parts) * width**2), parts.sum(1).min() // 2)
    sizes = {min(max(count // rows, low), high, limit) for rows, low, high in _MIXTURES}
    for size in sorted(sizes - {0, 1}):
        models = [
            fit_mixture(
                folds.table[rows],
                np.ones(rows.sum()),
                fits.take([k]),
                best.parameter,
                size,
                rng,
            )
            for k, rows in enumerate(parts)
        ]
        yield _scored("mixture", size, models, models, folds.held_out)


def _scored(
    family: str,
    parameter: float,
    members: list[Mixture],
    by_fold: list[Mixture],
    held_out: HeldOut,
) -> Candidate:
    means, variances = held_out.estimates(by_fold)
    error = held_out.error(means)
    return Candidate(family, float(parameter), members, means, variances, error)


def _improves(old: Candidate, new: Candidate, held_out: HeldOut) -> bool:
    """Return whether the new candidate gains enough for the path to go on."""
    sizes = (np.abs(x.means - held_out.values) + _NEGLIGIBLE for x in (old, new))
    fall = float(np.log(next(sizes) / next(sizes)).mean())
    is_lower = _NEGLIGIBLE**2 < new.error < old.error * (1 - _MIN_FALL)
    return is_lower or fall > _MIN_GEOMETRIC_FALL
