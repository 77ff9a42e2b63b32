"""Preconditioned nonlinear conjugate gradients, at a fixed rank."""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.convex.uncompiled.problem import Problem, joined

# The weight of the core step in the preconditioner. More speeds small singular values,
# but overshoots on large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.15
# Preconditioned steps are near 1. A search from a shorter one is less likely to pass
# the first minimum, and a lower tolerance keeps the directions more nearly conjugate.
_FIRST_LENGTH, _LENGTH_TOL = 2**-6, 1e-4


class Conjugacy(NamedTuple):
    """What the next conjugate direction needs of the last."""

    direction: np.ndarray
    preconditioned: np.ndarray  # the gradient
    square: float  # of the gradient, in the preconditioner's norm


def rotated(
    problem: Problem,
    conjugacy: Conjugacy | None,
    old: np.ndarray,
    new: np.ndarray,
    was_active: np.ndarray,
) -> Conjugacy | None:
    """Carried over to the rebalanced factors. A restart would double the steps."""
    if conjugacy is None:
        return None
    left, _, right = np.linalg.svd(old.T @ new * was_active, full_matrices=False)
    rotation = left @ right * was_active
    direction, preconditioned = (
        joined(a @ rotation, b @ rotation, offsets)
        for a, b, offsets in map(problem.parts, conjugacy[:2])
    )
    return Conjugacy(direction, preconditioned, conjugacy.square)


def descend(
    problem: Problem,
    x: np.ndarray,
    core: np.ndarray,
    last: Conjugacy | None,
    steps: int,
) -> Conjugacy | None:
    """Polak–Ribière steps, which move x in place."""
    precondition = problem.preconditioner(x, core, _CORE_WEIGHT)
    left, right = problem.expand(x)
    errors = problem.errors(left, right, problem.parts(x)[2])
    for _ in range(steps):
        slope = problem.weights * errors
        gradient = problem.adjoint(slope, left, right)
        gradient += problem.penalised(x)
        preconditioned = precondition(gradient)
        square = float(gradient @ preconditioned)
        if not square > 0:
            return None
        direction, descent = -preconditioned, -square
        if last is not None:
            beta = (square - float(gradient @ last.preconditioned)) / last.square
            uphill = beta * float(gradient @ last.direction)
            if beta > 0 and uphill < square / 2:
                direction += beta * last.direction
                descent += uphill
        dl, dr = problem.expand(direction)
        linear, quadratic = problem.cells.expansion(left, right, dl, dr)
        linear += problem.offsets.at_cells(problem.parts(direction)[2])
        weighted = problem.weights * linear
        length = _first_root(
            descent,
            weighted @ linear
            + 2 * (slope @ quadratic)
            + direction @ problem.penalised(direction),
            3 * (weighted @ quadratic),
            2 * (problem.weights * quadratic @ quadratic),
        )
        x += length * direction
        left += length * dl
        right += length * dr
        errors += length * (linear + length * quadratic)
        last = Conjugacy(direction, preconditioned, square)
    return last


def _first_root(*coefficients: float) -> float:
    """Find the first root of the objective's slope on a line, a cubic below 0 at 0."""
    c0, c1, c2, c3 = map(float, coefficients)

    def is_falling(t: float) -> bool:
        return c0 + t * (c1 + t * (c2 + t * c3)) < 0

    low, high = 0.0, _FIRST_LENGTH
    while is_falling(high) and high < 1 / _FIRST_LENGTH**2:
        low, high = high, 2 * high
    while high - low > _LENGTH_TOL * high > 1e-30:
        middle = (low + high) / 2
        low, high = (middle, high) if is_falling(middle) else (low, middle)
    return low
