"""Formulas, most from Jo, *Learning Parameters for Weighted Matrix Completion*.

The conditions take ``chances``, the matrix of Bernoulli probabilities, which is not
normalised: see `jaxmc.sampling.bernoulli_probabilities`. The paper states them for
n x n. For n1 x n2, 2n becomes n1 + n2, and n the side that it counts or else the
shorter one, as in Chen, Bhojanapalli, Sanghavi and Ward.
"""

from jaxmc._theory.conditions import (
    Condition,
    estimated_condition,
    learned_condition,
    leverage_condition,
    unweighted_condition,
    weighted_condition,
)
from jaxmc._theory.leverage import coherence, leverage_scores
from jaxmc._theory.samples import Plan, chernoff_samples, hoeffding_samples, plan
from jaxmc._theory.threshold import gaussian_threshold
from jaxmc._theory.weights import paper_smoothed_weights, theorem_weights

__all__ = [
    "Condition",
    "Plan",
    "chernoff_samples",
    "coherence",
    "estimated_condition",
    "gaussian_threshold",
    "hoeffding_samples",
    "learned_condition",
    "leverage_condition",
    "leverage_scores",
    "paper_smoothed_weights",
    "plan",
    "theorem_weights",
    "unweighted_condition",
    "weighted_condition",
]
