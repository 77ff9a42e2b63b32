"""The duality gap, as in `_solvers.gap`, and the dual norm that it needs."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from jaxmc._host.starts import start_generator
from jaxmc._methods.convex.uncompiled.problem import Problem
from jaxmc._terms.spectral import FALSE_PASS, RIGOROUS_SIZE

# The columns of the Gram matrix formed at once: memory, for fewer passes.
_BLOCK = 64
# More steps prove levels closer to the norm, and take longer to refuse the others.
_LANCZOS_STEPS = 10_000


class Bounds(NamedTuple):
    """At the dual point s · y, the lower bound is s · linear − s² · quadratic / 2."""

    objective: float
    y: np.ndarray
    linear: float
    quadratic: float
    rounding: float  # of the relative gap

    def gap(self, lam: float, dual_norm: float) -> float:
        """Relative to the objective, given the dual norm of y."""
        if not self.objective > 0:
            return self.objective
        scale = lam / max(lam, dual_norm)
        lower = scale * self.linear - scale**2 * self.quadratic / 2
        return max(1 - lower / self.objective, 0) + self.rounding


def bounds(
    problem: Problem,
    errors: np.ndarray,
    offsets: np.ndarray,
    nuclear: float,
    residual: np.ndarray,
) -> Bounds:
    """Bound the objective, with a dual point made from ``residual`` ≈ −``errors``."""
    weights, term = problem.weights, problem.offsets
    residual = residual.astype(float)
    loss = (weights * errors) @ errors.astype(float) + (term.ridge * offsets) @ offsets
    if term.size and weights.any():
        residual -= np.average(residual, weights=weights)  # as the free mean demands
    y = weights * residual
    sums, objective = term.adjoint(y)[1:], float(loss / 2 + problem.lam * nuclear)
    # The sums are in float64, and their terms can be far larger than the objective.
    terms = abs(y) @ (abs(problem.values) + abs(errors)) / (objective or math.inf)
    in_sums = (4 + len(y) / 64) * (1 + terms) * np.finfo(float).eps
    return Bounds(
        objective,
        y.astype(errors.dtype),
        float(y @ problem.values),
        float(y @ residual + sums @ (sums / term.ridge[1:])),
        float(8 * np.finfo(problem.values.dtype).eps + in_sums),
    )


def proved_bounds(problem: Problem, x: np.ndarray, residual: np.ndarray) -> Bounds:
    """Return `bounds` in float64, at the rounded factors that the caller gets."""
    left, right = (factor.astype(float) for factor in problem.expand(x))
    a, b, offsets = problem.parts(x.astype(float))
    nuclear = float(np.linalg.norm(a, axis=0) @ np.linalg.norm(b, axis=0))
    errors = problem.errors(left, right, offsets)
    return bounds(problem, errors, offsets, nuclear, residual)


def dual_norm(problem: Problem, y: np.ndarray) -> float:
    """To the accuracy of an iterative eigensolver, which proves nothing."""
    n, (forward, backward) = problem.col.width, problem.operator(y)
    if n <= _BLOCK:
        return _exact_norm(problem, y)
    start = backward(forward(start_generator().standard_normal((n, 1))))
    if not start.any():
        return 0.0
    gram = LinearOperator(
        (n, n), lambda x: backward(forward(x.reshape(n, 1))), dtype=float
    )
    return math.sqrt(eigsh(gram, 1, v0=start[:, 0], tol=1e-6)[0][0])


def dual_norm_bound(
    problem: Problem, y: np.ndarray, guess: float, margin: float
) -> float:
    """Bound y's dual norm from above; inf if the guess is low by over the margin.

    For a short side the bound is the norm itself. Otherwise it is that of a Lanczos
    test, as in `spectral.is_below`. y is in float64, since the long sums lose digits.
    """
    n, (forward, backward) = problem.col.width, problem.operator(y)
    sums = 2 * math.sqrt(n) + problem.row.size / 4
    rounding = 1 + sums * float(np.finfo(float).eps)
    if n <= RIGOROUS_SIZE:
        return _exact_norm(problem, y) * rounding
    level = guess * (1 + margin)
    vector = start_generator(1).standard_normal(n)
    vector, last_vector = vector / np.linalg.norm(vector), 0 * vector
    beta, p, last_p = 0.0, 1.0, 0.0
    for _ in range(_LANCZOS_STEPS):
        image = backward(forward(vector[:, None]))[:, 0] - beta * last_vector
        alpha = float(image @ vector)
        image -= alpha * vector
        rise, beta = (level**2 - alpha) * p - beta * last_p, math.sqrt(image @ image)
        if not rise > 0:
            break
        if rise >= beta * math.sqrt(n) / FALSE_PASS:
            return level * rounding
        vector, last_vector, p, last_p = image / beta, vector, rise / beta, p
    return math.inf


def _exact_norm(problem: Problem, y: np.ndarray) -> float:
    n, (forward, backward) = problem.col.width, problem.operator(y)
    units = (np.eye(n, min(_BLOCK, n - k), -k, y.dtype) for k in range(0, n, _BLOCK))
    gram = np.hstack([backward(forward(block)) for block in units])
    return math.sqrt(np.linalg.eigvalsh(gram).max(initial=0))
