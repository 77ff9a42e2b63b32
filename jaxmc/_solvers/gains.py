"""Features in raw units, which the solver sees at a slightly different size.

Such features magnify the error of a residual, and at the optimum the dual norm has no
room for that. So the solver gets each of them times a *gain* a little above 1. Its
residual then has room under the true features, against which the gap is still proved.
The objective pays for a gain only through the feature's coefficients, which are tiny.

A feature too large for the dtype gets a gain below 1. That keeps the estimate finite
and near the optimum, though no gap can show it.
"""

import jax
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.programs import program
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.algorithm import Pair
from jaxmc._terms.blocks import Block, DenseBlock
from jaxmc._terms.features import Coefficients, Features
from jaxmc._terms.offsets import RidgeOffsets

# A gain for each feature of the rows and of the columns; None without dense features.
Gains = tuple[Array, Array] | None

# The typical size, against a line's own coordinate, from which a feature is raw. Below
# it gains save few steps, and would cost the derivative in its scale some digits.
RAW_SIZE = 8
# The largest size of a feature, or of a product of two, is eps to this power. Beyond
# it rounding leaves no gap to prove, and further on it spoils the steps.
_MAX_SIZE_EXPONENT = -0.65


def apply_to(problem: Problem) -> bool:
    return any(isinstance(x, DenseBlock) for x in sum(problem.weighting.features, ()))


@program(is_small=True)
def largest_size(problem: Problem) -> Array:
    """Of a feature of the rows times one of the columns."""
    row, col = (xp.max(x, initial=1) for x in _sizes(problem))
    return row * col


def _sizes(problem: Problem) -> tuple[Array, Array]:
    """Of each dense feature, against the lines' own coordinates; zero for others."""
    row, col = (
        xp.concatenate([side.own[:0], *(_size(x, side.own) for x in side.blocks)])
        for side in problem.weighting.maps
    )
    return row, col


def _size(block: Block, own: Array) -> Array:
    if not isinstance(block, DenseBlock):
        return xp.zeros(block.shape[1], own.dtype)
    largest = abs(block.matrix).max(axis=0)
    lengths = largest * xp.linalg.norm(divide(block.matrix, largest), axis=0)
    return divide(lengths, xp.linalg.norm(own))


def first_gains(problem: Problem, tol: Array) -> Gains:
    if not apply_to(problem):
        return None
    both, limit = _sizes(problem), xp.finfo(tol.dtype).eps ** _MAX_SIZE_EXPONENT
    largest = [xp.max(x, initial=1) for x in both]

    def for_side(k: int) -> Array:
        size, other = both[k], xp.minimum(largest[1 - k], limit**0.5)
        room = xp.minimum(tol * size * problem.obs.shape[k] ** 0.5, 1)
        gain = 1 + xp.where(size > RAW_SIZE, room, 0)
        return xp.where(size * other > limit, divide(limit / other, size), gain)

    return for_side(0), for_side(1)


def lowered(
    gains: Gains, problem: Problem, pair: Pair, objective: Array, allowed: Array
) -> Gains:
    """With less room where a gain costs more than its share of the ``allowed`` gap."""
    if gains is None:
        return None
    values, term = pair.singular_values, problem.offsets
    loss = problem.loss(problem.estimate(*pair[:3]), pair.offsets)
    count = xp.maximum(sum(xp.sum(gain > 1, dtype=gain.dtype) for gain in gains), 1)

    def for_side(k: int, unit: Array) -> Array:
        n, room = problem.obs.shape[k], gains[k] - 1
        share = divide(problem.objective.lam * unit[n:] ** 2 @ values, objective)
        if isinstance(term, RidgeOffsets):
            share = share + divide(term.ridge[k] * pair.offsets[1 + k][n:] ** 2, loss)
        is_dear = room * share * count > allowed
        return xp.where(is_dear, 1 + divide(allowed / 2, share * count), gains[k])

    return for_side(0, divide(pair.left, values)), for_side(1, pair.basis)


def applied(gains: Gains, problem: Problem) -> Problem:
    """The problem whose features are multiplied by the gains."""
    if gains is None:
        return problem
    penalty, offsets = problem.weighting, problem.offsets
    if isinstance(offsets, RidgeOffsets):
        offsets = offsets._replace(features=_scaled(offsets.features, gains))
    penalty = penalty._replace(features=_scaled(penalty.features, gains))
    return problem._replace(weighting=penalty, offsets=offsets)


def for_the_proof(gains: Gains) -> Gains:
    """Half of the room, which then absorbs the rounding of the dual norm."""
    return jax.tree.map(lambda gain: xp.sqrt(xp.maximum(gain, 1)), gains)


def start_under(gains: Gains, start: Solution) -> Solution:
    """The same estimate, in the coefficients of the features that are `applied`."""
    if gains is None:
        return start
    parts = (
        None if x is None else (x.T / gain).T
        for x, gain in zip(start.coefficients, gains * 2, strict=True)
    )
    return start._replace(coefficients=Coefficients(*parts))


def undone(gains: Gains, pair: Pair) -> Pair:
    """The same estimate, in the coefficients of the true features."""
    if gains is None:
        return pair

    def scaled(x: Array, gain: Array) -> Array:
        return (x.T * xp.pad(gain, (len(x) - len(gain), 0), constant_values=1)).T

    left, basis = map(scaled, pair[:2], gains)
    lengths, offsets = xp.linalg.norm(basis, axis=0), pair.offsets
    if offsets is not None:
        row, col = map(scaled, offsets[1:], gains)
        offsets = offsets._replace(row=row, col=col)
    return pair._replace(
        left=left * lengths, basis=divide(basis, lengths), offsets=offsets
    )


def _scaled(features: Features, gains: tuple[Array, Array]) -> Features:
    def for_side(blocks: tuple[Block, ...], gain: Array) -> tuple[Block, ...]:
        result, end = [], 0
        for block in blocks:
            begin, end = end, end + block.shape[1]
            is_dense = isinstance(block, DenseBlock)
            result.append(block.scaled(gain[begin:end]) if is_dense else block)
        return tuple(result)

    return Features(*map(for_side, features, gains))
