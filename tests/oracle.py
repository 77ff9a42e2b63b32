"""The four problems in cvxpy, and their objectives from full SVDs in NumPy."""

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


def primal_value(kind, c, parameter, sol, ridge=None):
    """The objective; for exact and bounded, at the point moved to feasibility."""
    x = np.asarray(sol.left, float) @ np.asarray(sol.right, float).T
    a, b = np.asarray(sol.row_offsets, float), np.asarray(sol.col_offsets, float)
    r = c.mask * (c.data - x - float(sol.mean) - a[:, None] - b)
    square = np.sum(r**2) + (0 if ridge is None else np.dot(ridge, [a @ a, b @ b]))
    if kind in ("exact", "bounded") and square > 0:
        x = x + r * max(1 - (parameter or 0) / np.sqrt(square), 0)
    nuclear = np.linalg.norm(np.outer(*c.weights) * x, "nuc")
    if kind == "penalized":
        return square / 2 + parameter * nuclear
    if kind == "scaled":
        return 2 * np.sqrt(square / c.mask.sum()) + parameter * nuclear
    return nuclear


def dual_value(kind, c, parameter, sol, ridge=None):
    """The dual objective at ``sol.dual``, which must be feasible as it stands."""
    y = c.scatter(sol.dual)
    slack = 1 + 16 * np.finfo(sol.dual.dtype).eps
    limit = parameter if kind in ("penalized", "scaled") else 1
    assert np.linalg.norm(y / np.outer(*c.weights), 2) <= limit * slack
    square = np.sum(y**2)
    if ridge is not None:
        assert abs(y.sum()) <= (slack - 1) * np.abs(y).sum()
        square += np.sum(y.sum(1) ** 2) / ridge[0] + np.sum(y.sum(0) ** 2) / ridge[1]
    value = np.sum(y * c.data)
    if kind == "scaled":
        assert np.sqrt(square) <= 2 / np.sqrt(c.mask.sum()) * slack
    if kind == "bounded":
        return value - parameter * np.sqrt(square)
    return value - square / 2 if kind == "penalized" else value


def true_gap(kind, c, parameter, sol, ridge=None):
    primal = primal_value(kind, c, parameter, sol, ridge)
    return (primal - dual_value(kind, c, parameter, sol, ridge)) / primal
