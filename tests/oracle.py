"""The four problems in cvxpy."""

import cvxpy as cp
import numpy as np


def optimum(
    kind, c, parameter, ridge=None, solver="SCS", *, psd=False, linear=None, delta=None
):
    """The optimal value and estimate.

    ``linear`` holds an operator and its values, and ``delta`` is Huber's.
    """
    n_rows, n_cols = c.data.shape
    scale = np.outer(*c.weights)
    weighted = cp.Variable(c.data.shape, PSD=psd)
    estimate = cp.multiply(1 / scale, weighted)
    extra = []
    if ridge is not None:
        a, b = cp.Variable((n_rows, 1)), cp.Variable((1, n_cols))
        estimate += cp.Variable() + a @ np.ones((1, n_cols)) + np.ones((n_rows, 1)) @ b
        extra = [ridge[0] ** 0.5 * a[:, 0], ridge[1] ** 0.5 * b[0]]
    r = cp.hstack([(c.data - estimate)[c.mask], *extra])
    nuclear, constraints = cp.trace(weighted) if psd else cp.normNuc(weighted), []
    scale = scale[c.mask]
    if linear is not None:
        rows, scale = linear[0].reshape(len(linear[0]), -1), 1
        r = linear[1] - rows @ cp.vec(estimate, order="C")
    if kind == "exact":
        goal, constraints = nuclear, [cp.multiply(scale, r) == 0]
    elif kind == "bounded":
        goal, constraints = nuclear, [cp.norm(r) <= parameter]
    elif kind == "penalized":
        count = r.size - sum(x.size for x in extra)
        loss = cp.sum_squares(r)
        if delta is not None:
            loss = cp.sum(cp.huber(r[:count], delta)) + sum(map(cp.sum_squares, extra))
        goal = loss / 2 + parameter * nuclear
    else:
        count = c.mask.sum() if linear is None else r.size
        goal = 2 * cp.norm(r) / np.sqrt(count) + parameter * nuclear
    return solved(goal, constraints, solver), estimate.value


def solved(goal, constraints=(), solver="SCS"):
    """The least value of a goal."""
    problem = cp.Problem(cp.Minimize(goal), list(constraints))
    options = {"eps": 1e-9, "max_iters": 500_000} if solver == "SCS" else {}
    problem.solve(solver=solver, **options)
    assert problem.status == "optimal"
    return problem.value
