"""The weights with which to average several models, from their held-out errors."""

import numpy as np
import scipy.optimize

from jaxmc._methods.gaussian.folds import HeldOut

# All columns together count as this many held-out cells of each one. More steady the
# weights, and fewer let each column have the models that suit it.
_POOLED_CELLS = 100
# A model must lower the squared error by this share to be kept. A smaller gain would
# not repay the time that it adds to every fill.
_MIN_GAIN = 0.002


def stacked(
    errors: np.ndarray, held_out: HeldOut, inflations: np.ndarray, is_scarce: np.ndarray
) -> np.ndarray:
    """Return a weight for each model and column: not negative, and summing to 1.

    ``inflations`` says, by column and model, how much larger its errors are expected
    to be there than in the other columns. A scarce column takes the best model alone.
    """
    columns, (width, count) = held_out.columns, inflations.shape
    errors = errors / max(np.abs(errors).max(), 1e-300)
    cells = np.bincount(columns, minlength=width)
    own = np.stack([(x := errors[:, columns == j]) @ x.T for j in range(width)])
    pooled = errors * held_out.importance @ errors.T / len(columns)
    least = np.linalg.diagonal(own).min(1) / np.maximum(cells, 1)
    ratios = np.where(least > 0, least, 1) / max(pooled.diagonal().min(), 1e-300)
    ratios = np.where(is_scarce, np.maximum(ratios, 1), ratios)
    grams = own + _POOLED_CELLS * ratios[:, None, None] * pooled
    shares = np.bincount(columns, held_out.importance, width) + 1e-9
    grams *= inflations[:, None] * inflations[:, :, None]
    grams *= (shares / (cells + _POOLED_CELLS))[:, None, None]

    def solved(kept: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the best weights of the kept models, and their squared error."""
        weights = np.zeros((count, width))
        weights[kept] = _on_simplex(grams[:, kept][:, :, kept]).T
        diagonals = np.where(kept, np.linalg.diagonal(grams[is_scarce]), np.inf)
        weights[:, is_scarce] = np.eye(count)[:, diagonals.argmin(1)]
        return weights, np.einsum("aj,jab,bj->", weights, grams, weights)

    weights, loss = solved(np.ones(count, bool))
    for model in np.argsort(weights @ shares)[:-1]:
        kept = weights.any(1) & (np.arange(count) != model)
        if weights[model].any() and kept.any() and not weights[model, is_scarce].any():
            fewer, higher = solved(kept)
            if higher <= loss * (1 + _MIN_GAIN):
                weights, loss = fewer, higher
    return weights


def _on_simplex(grams: np.ndarray) -> np.ndarray:
    """Minimise wᵀGw for each G, over weights that are not negative and sum to 1.

    Non-negative least squares gives the solution up to a factor.
    """
    # In units of each model's own error, so that a very poor one costs no digits.
    lengths = np.sqrt(np.maximum(np.linalg.diagonal(grams), 1e-300))
    unit = grams / lengths[:, None] / lengths[:, :, None]
    roots = np.linalg.cholesky(unit + 1e-9 * np.eye(unit.shape[1])).mT
    sums = lengths.min(1, keepdims=True) / lengths
    target = np.eye(unit.shape[1] + 1)[-1]
    weights = sums * np.array(
        [
            scipy.optimize.nnls(np.vstack([root, row]), target, maxiter=1000)[0]
            for root, row in zip(roots, sums, strict=True)
        ]
    )
    return weights / weights.sum(1, keepdims=True)
