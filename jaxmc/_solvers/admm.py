"""ADMM, the augmented Lagrangian method, for all four problems under squares.

In Y = RXC the penalty is the plain nuclear norm, and the data term is cell-wise
however skewed the weights. With E = R⁻¹yC⁻¹ on the observed cells, and λ the
problem's plain_lam, a step is

    E⁺ = (R(M − offsets)C − Y + τE) / (τ + λ · R²C² / cell weight)      cell by cell
    Y⁺ = SVT_τ(Y + τ(2E⁺ − E))

The argument of SVT is low rank plus sparse, and is only ever multiplied by a thin
block, which one power step and one rotation at a time keep on its top singular vectors.
So a step holds no factorisation, and vmaps well.

A concave penalty multiplies each threshold by its slope at that singular value. For
linear measurements, RC stands for the factors that hold the operator's norm to 1.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxmc._numerics import rotations
from jaxmc._numerics.arrays import cross, divide, first_that_holds, places, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.loops import fori_loop
from jaxmc._observations import Layout
from jaxmc._problems.objectives import Sensitivity
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.algorithm import Algorithm, Pair, Progress, primal_distance
from jaxmc._solvers.start import first_pair
from jaxmc._terms.penalty import Penalty
from jaxmc._terms.spectral import Matrix

# Steps between changes of τ: fewer adapt sooner, but on a noisier measure. After
# _SHORT_ROUNDS, when τ has settled, they double, which halves the driver's overhead.
_STEPS_PER_ROUND, _SHORT_ROUNDS = 5, 20
# More power steps give a better first basis, at the cost of two products each.
_POWER_STEPS = 2
# Of the power steps, for the least singular values. More finds one just above the noise
# sooner, and from 1 on the steps would not settle.
_MOMENTUM = 0.7
# The first τ of a warm start, over ‖Y‖ / ‖E‖. Adapted values lie at 0.2 to 1.3 of that;
# a larger τ moves Y sooner, and a smaller one E.
_WARM_TAU = 0.5
# Of a solve that runs out of steps. About ten suffice, unless values nearly tie.
_LAST_TURNS = 20


class _Iterate(NamedTuple):
    pair: Pair  # with E as its multiplier
    overflow: Array  # by how much the first value cut by the rank cap exceeded τ
    drift: Array | None  # the last move of the basis; None if it spans everything


class _State(NamedTuple):
    iterate: _Iterate
    tau: Array
    rounds: Array
    norm: Array | None  # for the layout's contraction


def _init(problem: Problem, start: Solution | None, width: int) -> _State:
    if not problem.datafit.is_squared or any(problem.weighting.features):
        raise ValueError(
            'ADMM takes only the squared loss, without features. Use solver="factored".'
        )
    of_operator = problem.obs.norm_under(*problem.weights)
    w = problem.obs.contraction(*problem.weights, of_operator)[1]
    pair, _, norm = first_pair(problem, start, width, _POWER_STEPS, w**2)
    pair = pair._replace(multiplier=divide(pair.multiplier, w))
    # A cold τ lets the top singular values through. A warm one balances Y against E.
    balanced = divide(squared(pair.left), squared(pair.multiplier)) ** 0.5
    tau = xp.where(pair.multiplier.any(), _WARM_TAU * balanced, norm / 2)
    drift = xp.zeros_like(pair.basis) if width < len(pair.basis) else None
    iterate = _Iterate(pair, xp.zeros_like(tau), drift)
    tau, rounds = xp.where(tau > 0, tau, 1), xp.zeros((), xp.int32)
    return _State(iterate, tau, rounds, of_operator)


def _pair(problem: Problem, state: _State) -> Pair:
    pair, (_, w) = (
        state.iterate.pair,
        problem.obs.contraction(*problem.weights, state.norm),
    )
    return pair._replace(multiplier=pair.multiplier * w)


def _round(
    problem: Problem, state: _State, max_steps: Array, max_rank: int
) -> tuple[_State, Progress]:
    tau, rounds = state.tau, state.rounds + 1
    steps = xp.where(rounds > _SHORT_ROUNDS, 2 * _STEPS_PER_ROUND, _STEPS_PER_ROUND)
    steps = xp.minimum(max_steps, steps)
    shift = _shift(problem, state)
    iterate = fori_loop(
        0, steps, lambda _, x: _step(problem, x, state, shift, max_rank), state.iterate
    )
    is_last = (steps == max_steps) & (steps > 0)  # under vmap, some have long ended
    old, new = (
        state.iterate.pair,
        _orthogonalised(problem.penalty, iterate.pair, is_last),
    )
    primal = primal_distance(old, new)
    dual = tau * xp.sqrt(squared(new.multiplier - old.multiplier))
    size = xp.sqrt(squared(new.left) + tau**2 * squared(new.multiplier))
    progress = Progress(steps, xp.hypot(primal, dual), size, iterate.overflow)
    adapted = _adapted(tau, primal / dual, rounds)
    tau = xp.where(progress.is_at_rounding_level, tau, adapted)
    return _State(iterate._replace(pair=new), tau, rounds, state.norm), progress


def _adapted(tau: Array, ratio: Array, rounds: Array) -> Array:
    """Move τ towards ‖ΔY‖ / ‖ΔE‖, ever more seldom, so that the method converges."""
    period = first_that_holds({1: rounds < 6, 4: rounds < 200}, 40)
    is_due = (rounds % period == 0) & (xp.abs(xp.log(ratio)) > 0.4)
    return xp.where(is_due, tau * xp.clip(xp.sqrt(ratio), 0.25, 4), tau)


def _shift(problem: Problem, state: _State) -> Array | float:
    """The penalty's shift for a round, from the size of its first sparse term."""
    if not problem.penalty.is_symmetric:
        return 0.0
    view, w = problem.obs.contraction(*problem.weights, state.norm)
    x, tau = state.iterate.pair, state.tau
    offsets = problem.offsets.at_cells(problem.obs, x.offsets)
    rhs = problem.obs.restrict(_rhs(view, w, x, tau) - w * offsets)
    cells = tau * rhs * _gain(problem, w, tau, x.plain_lam)
    return problem.penalty._dual_matrix(_as_matrix(view, cells), None).shift


def _rhs(view: Layout, w: Array, x: Pair, tau: Array) -> Array:
    low_rank = view.sample(x.left, x.basis)
    return view.restrict(w * view.values - low_rank + tau * x.multiplier)


def _gain(problem: Problem, w: Array, tau: Array, lam: Array) -> Array:
    """Return each cell's factor from the step's right-hand side to its multiplier."""
    if (weights := problem.cell_weights) is None:
        return 1 / (tau + lam * w**2)
    return divide(weights, tau * weights + lam * w**2)


def _as_matrix(view: Layout, cells: Array) -> Matrix:
    return Matrix(*view.on_cells(cells))  # type: ignore[arg-type]


def _step(
    problem: Problem, last: _Iterate, state: _State, shift: Array | float, max_rank: int
) -> _Iterate:
    obs, x, tau, objective = problem.obs, last.pair, state.tau, problem.objective
    view, w = obs.contraction(*problem.weights, state.norm)
    rhs = _rhs(view, w, x, tau)
    gain = w * _gain(problem, w, tau, x.plain_lam)
    offsets, square, decay = _refit_offsets(problem, x, gain * rhs, gain * w)
    rhs = obs.restrict(rhs - w * problem.offsets.at_cells(obs, offsets))
    y = objective.limited(gain * rhs)
    unweighted = problem.unweighted(y)
    square = square + xp.vdot(y, unweighted)
    decay = decay + xp.vdot(unweighted, unweighted * gain * w)
    sensitivity = Sensitivity(
        problem.n_observed, xp.sqrt(square), divide(decay, square)
    )
    plain_lam = objective.next_lam(x.plain_lam, sensitivity)
    multiplier = objective.limited(rhs * _gain(problem, w, tau, plain_lam), w)
    sparse = _as_matrix(view, tau * (2 * multiplier - x.multiplier))
    sparse = problem.penalty._dual_matrix(sparse, shift)
    new = _threshold(problem.penalty, last, sparse, tau, max_rank)
    pair = Pair(new.pair.left, new.pair.basis, offsets, multiplier, plain_lam)
    return new._replace(pair=pair)


def _refit_offsets(
    problem: Problem, x: Pair, y_at_zero: Array, curvature: Array
) -> tuple[Any, Array, Array]:
    """Solve the multiplier's update for the mean and rows, then mean and columns.

    The next multiplier is y_at_zero − curvature · offsets. With the offsets come their
    shares of its squared length, and of the rate at which that decays in plain_lam.
    """
    obs, offsets = problem.obs, x.offsets
    square = decay = xp.zeros_like(x.plain_lam)
    for side in problem.offsets.sides(obs):
        total = side.sums(obs.restrict(curvature))
        y = y_at_zero - obs.restrict(curvature) * offsets.at_cells(obs)
        rhs = side.sums(y) + total * getattr(offsets, side.name)
        inverse_diagonal = 1 / (x.plain_lam * total + side.ridge)
        shift = divide(inverse_diagonal @ rhs, inverse_diagonal @ total)
        per_lam = inverse_diagonal * (rhs - total * shift)
        offsets = offsets._replace(
            mean=offsets.mean + shift, **{side.name: x.plain_lam * per_lam}
        )
        square = square + side.ridge * xp.sum(per_lam**2)
        decay = decay + side.ridge * xp.sum(per_lam**2 * total * inverse_diagonal)
    return offsets, square, decay


def _threshold(
    penalty: Penalty, last: _Iterate, sparse: Matrix, tau: Array, max_rank: int
) -> _Iterate:
    """SVT of Z = Y + sparse, by one step towards its singular vectors."""
    x, drift = last.pair, last.drift
    image = x.left + sparse.times(x.basis)
    rotation = rotations.jacobi_rotation(image)
    image, basis = image @ rotation, x.basis @ rotation
    squares = xp.sum(image**2, axis=0)
    if drift is not None:
        # Centring the spectrum beyond the block doubles the rate of the power steps.
        # The floor keeps the basis still when Z has a lower rank than the block.
        unwanted = xp.minimum(squares.min(), (tau + sparse.shift) ** 2)
        floored = squares + (tau / 64) ** 2
        step = sparse.transposed_times(image) / (floored - 0.45 * unwanted)
        step = step + drift @ (rotation * (_MOMENTUM * (unwanted / floored) ** 2))
        new = rotations.moved(basis, step - basis @ cross(basis, step))
        basis, drift = new, new - basis
    values = xp.sqrt(squares)
    shrunk = xp.maximum(
        values - (tau * penalty._column_slopes(x.left) + sparse.shift), 0
    )
    kept = shrunk * (places(values) < max_rank) if max_rank < len(values) else shrunk
    basis = rotations.orthonormalised(basis)
    x = x._replace(left=penalty._left(image * divide(kept, values), basis), basis=basis)
    return _Iterate(x, xp.max(shrunk - kept), drift)


def _orthogonalised(penalty: Penalty, x: Pair, is_wanted: Array) -> Pair:
    """The same Y with orthogonal columns, which the steps reach only as they settle."""

    def turn(_: Array, x: Pair) -> Pair:
        rotation = rotations.jacobi_rotation(x.left)
        basis = rotations.orthonormalised(x.basis @ rotation)
        return x._replace(left=penalty._left(x.left @ rotation, basis), basis=basis)

    return fori_loop(0, xp.where(is_wanted, _LAST_TURNS, 0), turn, x)


# A step costs three products, so the gap is estimated only when it may have arrived.
ADMM = Algorithm(_init, _round, _pair, max_unchecked_rounds=4, suits_numpy=True)
