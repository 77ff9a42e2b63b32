"""Logistic regression without negative slopes, on the host."""

import numpy as np
import scipy.optimize
from scipy.special import expit


def increasing_logistic(
    features: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fit boolean labels, and return the slopes, none negative, and the intercept."""
    centre, spread = features.mean(0, float), features.std(0, float)
    spread = np.where(np.ptp(features, axis=0) > 0, spread, np.inf)
    design = np.c_[(features - centre) / spread, np.ones(len(labels))]
    # Platt's targets keep the slopes finite where the classes are separable.
    targets = np.where(labels, 1 - 1 / (labels.sum() + 2), 1 / ((~labels).sum() + 2))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        deviance = np.mean(np.logaddexp(0, logits) - targets * logits)
        return deviance, (expit(logits) - targets) @ design / len(labels)

    bounds = [(0, None)] * len(centre) + [(None, None)]
    weights = scipy.optimize.minimize(
        loss, np.zeros(len(bounds)), jac=True, bounds=bounds
    ).x
    slopes = weights[:-1] / spread
    return slopes, float(weights[-1] - slopes @ centre)
