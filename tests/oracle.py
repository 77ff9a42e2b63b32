"""The four problems in cvxpy."""

import cvxpy as cp
import numpy as np


def optimum(kind, c, parameter, ridge=None, solver="SCS"):
    """The optimal value and estimate."""
    n_rows, n_cols = c.data.shape
    scale = np.outer(*c.weights)
    weighted = cp.Variable(c.data.shape)
    estimate = cp.multiply(1 / scale, weighted)
    extra = []
    if ridge is not None:
        a, b = cp.Variable((n_rows, 1)), cp.Variable((1, n_cols))
        estimate += cp.Variable() + a @ np.ones((1, n_cols)) + np.ones((n_rows, 1)) @ b
        extra = [ridge[0] ** 0.5 * a[:, 0], ridge[1] ** 0.5 * b[0]]
    r = cp.hstack([(c.data - estimate)[c.mask], *extra])
    nuclear, constraints = cp.normNuc(weighted), []
    if kind == "exact":
        goal, constraints = nuclear, [cp.multiply(scale[c.mask], r) == 0]
    elif kind == "bounded":
        goal, constraints = nuclear, [cp.norm(r) <= parameter]
    elif kind == "penalized":
        goal = cp.sum_squares(r) / 2 + parameter * nuclear
    else:
        goal = 2 * cp.norm(r) / np.sqrt(c.mask.sum()) + parameter * nuclear
    problem = cp.Problem(cp.Minimize(goal), constraints)
    options = {"eps": 1e-9, "max_iters": 500_000} if solver == "SCS" else {}
    problem.solve(solver=solver, **options)
    assert problem.status == "optimal"
    return problem.value, estimate.value
