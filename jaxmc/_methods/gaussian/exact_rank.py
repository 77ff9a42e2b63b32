"""The subspace that a table's rows lie in exactly, if there is one.

EM comes near it, but slowly, and can stall. Gauss–Newton steps with the rows' scores
eliminated (Wiberg, 1976) then converge quadratically. A fit without residual proves
itself, so long as there are more cells than parameters.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians
from jaxmc._methods.gaussian.em import SHRINKAGES

# A rank is tried if the next eigenvalue is this many times smaller. A lower ratio would
# spend time on more tables that have noise.
_MIN_GAP, _MAX_RANKS_TRIED = 30, 2
# The largest noise that counts as none, in working units. It admits values rounded to
# six digits. A larger one would take from tables with little noise their mixtures.
MAX_NOISE = 1e-4
# Cells beyond the number of parameters. With fewer, noise could vanish by chance.
_MIN_SURPLUS = 3
# A step solves for all parameters at once, and holds a matrix for each row. Higher
# limits would reach larger tables, where EM alone does well.
_MAX_PARAMETERS, _MAX_ELEMENTS = 1500, 2**24
# The search ends after this many steps that do not halve the residual's square. More
# would find some barely determined subspaces, and cost every noisy table time.
_PATIENCE = 6
# Keeps a row's regression defined. More would bias it.
_JITTER = 1e-13


class Subspace(NamedTuple):
    basis: np.ndarray  # orthonormal
    point: np.ndarray
    noise: float  # the variance off it, which rounding leaves

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def confined(self, gaussian: Gaussians) -> Gaussians:
        """Project a Gaussian on the subspace. Further columns become independent."""
        width, count = gaussian.means.shape[1], len(self.point)
        onto = self.basis @ self.basis.T
        mean, covariance = np.zeros(width), np.eye(width)
        mean[:count] = self.point + (gaussian.means[0, :count] - self.point) @ onto
        covariance[:count, :count] *= self.noise
        covariance[:count, :count] += (
            onto @ gaussian.covariances[0, :count, :count] @ onto
        )
        return Gaussians(mean[None], covariance[None])


class _Projection(NamedTuple):
    scores: np.ndarray  # of each row, and a 1
    residuals: np.ndarray
    roots: np.ndarray  # of each row's projection on the subspace
    loss: float


def find_subspace(table: np.ndarray, near: Gaussians) -> Subspace | None:
    """Return the affine subspace that holds all the rows, or None.

    ``near`` is a fit with little shrinkage, of these columns and perhaps further ones.
    """
    width = table.shape[1]
    covariance = near.covariances[0, :width, :width]
    values, vectors = (x[..., ::-1] for x in np.linalg.eigh(covariance))
    gaps = values[:-1] / np.maximum(values[1:], 1e-300)
    for rank in np.sort(np.argsort(-gaps)[:_MAX_RANKS_TRIED]) + 1:
        if gaps[rank - 1] < _MIN_GAP or width * (rank + 1) > _MAX_PARAMETERS:
            continue
        start = np.column_stack([vectors[:, :rank], near.means[0, :width]])
        if (found := _at_rank(table, start)) is not None:
            return found
    return None


def _at_rank(table: np.ndarray, model: np.ndarray) -> Subspace | None:
    """Refine a subspace until no residual is left, or return None.

    ``model`` has a line for each column: its loadings, and then its mean.
    """
    width, rank = len(model), model.shape[1] - 1
    table = table[np.sum(~np.isnan(table), 1) > rank]
    part = table[:: table.size * width // _MAX_ELEMENTS + 1]
    is_observed = ~np.isnan(part)
    surplus = is_observed.sum() - len(part) * rank - (rank + 1) * (width - rank)
    if surplus < _MIN_SURPLUS or is_observed.sum(0).min() <= rank:
        return None
    fit, damping, slow_steps = _projected(part, model), 1e-4, 0
    while slow_steps < _PATIENCE and fit.loss > surplus * SHRINKAGES[-1] ** 2:
        moved = model + _step(fit, is_observed, damping)
        moved[:, :-1] = np.linalg.qr(moved[:, :-1])[0]
        new = _projected(part, moved)
        slow_steps += not new.loss < fit.loss / 2
        if new.loss < fit.loss:
            model, fit, damping = moved, new, max(damping / 10, 1e-12)
        else:
            damping *= 100
    if fit.loss > surplus * MAX_NOISE**2:
        return None
    for rest in np.array_split(table, len(table) // len(part)):
        if _projected(rest, model).loss > rest.size * MAX_NOISE**2:
            return None
    return Subspace(
        model[:, :-1], model[:, -1], max(fit.loss / surplus, SHRINKAGES[-1])
    )


def _projected(table: np.ndarray, model: np.ndarray) -> _Projection:
    """Regress each row's observed cells on the model's loadings."""
    is_observed = ~np.isnan(table)
    loadings = is_observed[:, :, None] * model[:, :-1]
    centred = np.where(is_observed, table - model[:, -1], 0)[..., None]
    grams = loadings.mT @ loadings + _JITTER * np.eye(loadings.shape[2])
    inverses = np.linalg.inv(np.linalg.cholesky(grams)).mT
    roots = loadings @ inverses
    scores = inverses @ (roots.mT @ centred)
    residuals = (centred - loadings @ scores)[..., 0]
    scores = np.column_stack([scores[..., 0], np.ones(len(table))])
    return _Projection(scores, residuals, roots, float(np.sum(residuals**2)))


def _step(fit: _Projection, is_observed: np.ndarray, damping: float) -> np.ndarray:
    """Return the damped Gauss–Newton step of the loadings and means."""
    (count, width), size = is_observed.shape, fit.scores.shape[1]
    complements = is_observed[:, None] * np.eye(width) - fit.roots @ fit.roots.mT
    products = fit.scores[:, None] * fit.scores[:, :, None]
    hessian = complements.reshape(count, -1).T @ products.reshape(count, -1)
    hessian = hessian.reshape(width, width, size, size).transpose(0, 2, 1, 3)
    hessian = hessian.reshape(width * size, -1)
    hessian = hessian + damping * hessian.diagonal().mean() * np.eye(len(hessian))
    gradient = fit.residuals.T @ fit.scores
    return np.linalg.solve(hessian, gradient.ravel()).reshape(width, size)
