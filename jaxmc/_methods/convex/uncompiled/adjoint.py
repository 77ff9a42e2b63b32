"""The derivative of a loss of the optimum, from one linear system.

Each hyperparameter changes the penalty on some coordinates of the point x, or their
scale, which comes to the same. If H z is the gradient of the loss, then its derivative
in the logarithm of the penalty p on a coordinate is −p · z · x.
"""

from typing import Any

import numpy as np

from jaxmc._methods.convex.uncompiled.problem import Problem, joined

# The relative residual over the root of the solve's gap, and the steps allowed: digits
# of the derivative, for time. A search needs little more than its direction.
_TOL_RATIO, _MAX_STEPS = 1.5, 100
# The share of λ added to the Hessian's diagonal. Where the optimum is barely unique,
# the exact derivative is huge, and holds only over a tiny step. More would bias it.
_DAMPING = 0.01
# As in `_solvers.hessian`.
_CORE_WEIGHT = 0.3


def by_log_penalties(
    problem: Problem, x: np.ndarray, dual: Any, gradient: np.ndarray, gap: float
) -> np.ndarray:
    """Shaped like x, the optimum to that gap, given the loss's gradient there."""
    return -problem.penalised(x) * _solve(
        problem, x, dual, gradient, _TOL_RATIO * gap**0.5
    )


def _solve(
    problem: Problem, x: np.ndarray, dual: Any, rhs: np.ndarray, tol: float
) -> np.ndarray:
    """Solve with the Hessian, made definite as in `_solvers.hessian`, by CG."""
    (a, b, _), (left, right) = problem.parts(x), problem.expand(x)
    slope = problem.cells.matrix(-dual)
    values = np.sum(b**2, axis=0)
    core = problem.core_curvature(left / np.sqrt(values), right / np.sqrt(values))
    # With features, most of a factor lies where the loss has little curvature.
    share = 0 if problem.row.features or problem.col.features else 1
    typical = problem.lam + share * values * core.diagonal()
    gauge = (typical[:, None] + typical) / (values[:, None] + values)
    damped = problem._replace(lam=(1 + _DAMPING) * problem.lam)

    def hessian(z: np.ndarray) -> np.ndarray:
        (da, db, shift), (dl, dr) = problem.parts(z), problem.expand(z)
        change = problem.cells.sample(np.hstack([dl, left]), np.hstack([right, dr]))
        change = problem.weights * (change + problem.offsets.at_cells(shift))
        matrix, imbalance = problem.cells.matrix(change), gauge * (a.T @ da - db.T @ b)
        return damped.penalised(z) + joined(
            problem.row.rmatmul(matrix @ right + slope @ dr) + a @ imbalance,
            problem.col.rmatmul(matrix.T @ left + slope.T @ dl) - b @ imbalance.T,
            problem.offsets.adjoint(change),
        )

    precondition = problem.preconditioner(x, core, _CORE_WEIGHT)
    answer, residual, direction = np.zeros_like(rhs), rhs.copy(), precondition(rhs)
    square = float(rhs @ direction)
    goal = tol**2 * square
    for _ in range(_MAX_STEPS):
        if not square > goal:
            break
        image = hessian(direction)
        # Short of the optimum, a flat direction can have negative curvature.
        if not (curvature := float(direction @ image)) > 0:
            break
        answer += square / curvature * direction
        residual -= square / curvature * image
        preconditioned = precondition(residual)
        square, last = float(residual @ preconditioned), square
        direction = preconditioned + square / last * direction
    return answer
