"""The primal and dual values of a solution, in higher precision and without jaxmc.

A problem is a kind, a `cases.Case`, its λ or δ, the offsets' ridge and `Terms`.
"""

import itertools
from typing import NamedTuple

import numpy as np


class Terms(NamedTuple):
    loss: str = "squared"
    delta: float = 1.0
    features: tuple = (None, None)
    cell_weights: object = 1.0  # a matrix


PLAIN = Terms()


def true_gap(kind, c, parameter, sol, ridge=None, terms=PLAIN):
    if sol.gap >= 1:  # which zero proves, since no objective is negative
        return 1.0
    primal = primal_value(kind, c, parameter, sol, ridge, terms)
    dual = dual_value(kind, c, parameter, sol, ridge, terms)
    return float((primal - max(dual, 0)) / primal) if primal else 0.0


def primal_value(kind, c, parameter, sol, ridge=None, terms=PLAIN):
    """The objective; for exact and bounded, at the point moved to feasibility."""
    wide, known = _widener(sol), sol.coefficients
    factors = wide(sol.left), wide(sol.right)
    offsets = wide(sol.row_offsets)[:, None], wide(sol.col_offsets)[:, None]
    x = factors[0] @ factors[1].T + wide(sol.mean) + offsets[0] + offsets[1].T
    data, weights = wide(c.data), c.mask * wide(terms.cell_weights)
    loss = np.sum(weights * _loss(terms, x, data), where=weights > 0)

    def coordinates(side, thin, coefficients, own):
        if terms.features[side] is None:
            return own * thin
        coefficients = wide(coefficients).reshape(-1, thin.shape[1])
        rest = thin - wide(terms.features[side]) @ coefficients
        return np.vstack([own * rest, coefficients])

    scales = [wide(w)[:, None] for w in c.weights]
    a, b = (coordinates(k, factors[k], known[k], scales[k]) for k in (0, 1))
    for k, gamma in enumerate(() if ridge is None else wide(ridge)):
        loss += gamma * np.sum(coordinates(k, offsets[k], known[2 + k], 1) ** 2) / 2
    y = a @ b.T
    if kind in ("exact", "bounded") and loss > 0:
        share = max(1 - wide(parameter or 0) / np.sqrt(2 * loss), 0)
        y = y + share * scales[0] * np.where(c.mask, data - x, 0) * scales[1].T
    nuclear = _singular_values(y).sum()
    if kind == "penalized":
        return loss + wide(parameter) * nuclear
    if kind == "scaled":
        return 2 * np.sqrt(2 * loss / c.mask.sum()) + wide(parameter) * nuclear
    return nuclear


def dual_value(kind, c, parameter, sol, ridge=None, terms=PLAIN):
    """At ``sol.dual``, which must be feasible but for rounding; that is repaired."""
    wide, slack = _widener(sol), 16 * np.finfo(sol.dual.dtype).eps
    y, data, square = wide(c.scatter(sol.dual)), wide(c.data), 0
    features = [
        wide(np.zeros((n, 0)) if f is None else f)
        for n, f in zip(y.shape, terms.features, strict=True)
    ]
    if ridge is not None and y.any():
        assert abs(y.sum()) <= slack * np.abs(y).sum()
        prevailing = np.maximum(np.sign(y.sum()) * y, 0)
        y = y - prevailing * (y.sum() / (prevailing.sum() or 1))
    mapped = y
    for own, shared in zip(c.weights, features, strict=True):
        mapped = np.vstack([mapped / wide(own)[:, None], shared.T @ mapped]).T
    limit = wide(parameter if kind in ("penalized", "scaled") else 1)
    excess = _singular_values(mapped).max() / limit
    if ridge is not None:
        sums = y.sum(1), y.sum(0)
        for total, shared, gamma in zip(sums, features, wide(ridge), strict=True):
            square += (total @ total + np.sum((total @ shared) ** 2)) / gamma
    weights = c.mask * wide(terms.cell_weights)
    assert not y[weights == 0].any()
    y, data, weights = (x[weights > 0] for x in (y, data, weights))
    length = np.sqrt(np.sum(y**2 / weights) + square)
    if kind == "scaled":
        excess = max(excess, length * np.sqrt(wide(c.mask.sum())) / 2)
    assert excess <= 1 + slack
    y, length = y / max(excess, 1), length / max(excess, 1)
    if kind == "penalized":
        conjugate = weights @ _conjugate(terms, -y / weights, data)
        return -conjugate - square / max(excess, 1) ** 2 / 2
    return y @ data - (wide(parameter) * length if kind == "bounded" else 0)


def _widener(sol):
    dtype = np.float64 if sol.left.dtype == np.float32 else np.longdouble
    return lambda x: np.asarray(x).astype(dtype)


def _xlog(x, log):
    """x · log, and zero where x is."""
    return x * np.where(x == 0, 0, log)


@np.errstate(all="ignore")
def _loss(terms, x, m):
    if terms.loss == "logistic":
        return m * np.logaddexp(0, -x) + (1 - m) * np.logaddexp(0, x)
    if terms.loss == "poisson":
        excess = x - np.log(m)
        return np.where(m > 0, m * (np.expm1(excess) - excess), np.exp(x))
    r = abs(x - m)
    inside = np.minimum(r, terms.delta if terms.loss == "huber" else np.inf)
    return inside * (r - inside / 2)


@np.errstate(all="ignore")
def _conjugate(terms, s, m):
    """NaN or inf outside its domain."""
    if terms.loss == "logistic":
        p, q = m + s, (1 - m) - s
        small = np.minimum(p, q)
        return _xlog(small, np.log(small)) + (1 - small) * np.log1p(-small)
    if terms.loss == "poisson":
        around = _xlog(m + s, np.log1p(s / m)) + s * np.log(m)
        return np.where(m > 0, around, _xlog(s, np.log(s))) - s
    limit = terms.delta if terms.loss == "huber" else np.inf
    return np.where(abs(s) <= limit, s * (m + s / 2), np.inf)


def _singular_values(matrix):
    """Beyond float64 by Jacobi's rotations, since LAPACK has no such precision."""
    if matrix.dtype == np.float64:
        return np.linalg.svd(matrix, compute_uv=False)
    lines = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    start = np.linalg.svd(lines.astype(float), full_matrices=False)[0].T
    start = start.astype(matrix.dtype)
    lines = (1.5 * start - start @ start.T @ start / 2) @ lines
    for _ in range(2):
        for i, j in itertools.combinations(range(len(lines)), 2):
            (a, c), (_, b) = lines[[i, j]] @ lines[[i, j]].T
            angle = np.arctan2(2 * c, a - b) / 2
            cos, sin = np.cos(angle), np.sin(angle)
            lines[[i, j]] = np.array([[cos, sin], [-sin, cos]]) @ lines[[i, j]]
    return np.sqrt(np.sum(lines**2, axis=1))
