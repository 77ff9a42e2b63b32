"""The augmented Lagrangian method for a tiny λ, as in `_solvers.factored`.

The steps then run at a larger λ, on data shifted by a multiple of the multiplier.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.convex.uncompiled.problem import Problem

# The largest ratio of the loss's curvature to the penalty's that the steps face. A
# larger one needs more steps for each multiplier, and a smaller one more multipliers.
_MAX_CONDITION = 100
# As in `_solvers.factored`.
_MAX_CURVATURE_WITH_FEATURES = 0.1


class Smoothed(NamedTuple):
    problem: Problem
    shift: np.ndarray  # its offsets less those of the original problem


def smoothed(
    problem: Problem, curvature: float, multiplier: np.ndarray, offsets: np.ndarray
) -> Smoothed:
    """Given the largest curvature of the loss along a column of a factor.

    At the optimum, the multipliers are the residual and the offsets, over λ.
    """
    if problem.row.features or problem.col.features:
        ratio = np.linalg.norm(problem.values) / (np.linalg.norm(multiplier) or np.inf)
        curvature = min(curvature, _MAX_CURVATURE_WITH_FEATURES * float(ratio))
    extra = max(curvature / _MAX_CONDITION - problem.lam, 0)
    shift = extra * offsets * (problem.offsets.ridge > 0)
    if not extra:
        return Smoothed(problem, shift)
    values = problem.values + extra * multiplier + problem.offsets.at_cells(shift)
    return Smoothed(problem._replace(values=values, lam=problem.lam + extra), shift)
