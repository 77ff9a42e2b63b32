"""The augmented Lagrangian step that solves all four problems.

In Y = RXC the penalty is the plain nuclear norm, and the data term is cell-wise
however skewed the weights. With E = R⁻¹yC⁻¹ on the observed cells, a step is

    E⁺ = (R(M − offsets)C − Y + τE) / (τ + slack · R²C²)      cell by cell
    Y⁺ = SVT_τ(Y + τ(2E⁺ − E))

The argument of SVT is low rank plus sparse, and is only ever multiplied by a thin
block, which one power step at a time keeps on its top singular vectors.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._numerics.linalg import inverse_factor, thin_svd
from jaxmc._observations import Observations
from jaxmc._observations.weights import at_cells
from jaxmc._solvers.objectives import Bounded, Response, Scaled
from jaxmc._solvers.problem import Problem
from jaxmc._terms.offsets import Offsets


class Iterate(NamedTuple):
    """Y = left @ basis.T, with the variables that go with it."""

    left: Array
    basis: Array  # orthonormal; columns beyond the rank track what would enter next
    multiplier: Array  # E
    offsets: Offsets
    slack: Array
    overflow: Array  # by how much the first value cut by the rank cap exceeded τ


def step(problem: Problem, x: Iterate, tau: Array, max_rank: int) -> Iterate:
    obs = problem.obs
    w = at_cells(problem.weights, obs)
    pull = obs.restrict(
        w * obs.values - obs.sample(x.left, x.basis) + tau * x.multiplier
    )
    offsets, slack = x.offsets, x.slack
    # The offsets' shares of ‖y‖² in the dual norm, and of its rate of decay.
    square = decay = jnp.zeros_like(tau)
    if problem.ridge is not None:
        offsets, square, decay = _refit_offsets(problem, pull, w, tau, x)
        pull = obs.restrict(pull - w * offsets.at_cells(obs))
    if isinstance(problem.objective, Bounded | Scaled):
        gain = w / (tau + slack * w**2)
        y = gain * pull
        square += squared(y)
        decay += jnp.vdot(y, y * gain * w)
        count = obs.count.astype(tau.dtype)
        response = Response(count, jnp.sqrt(square), divide(decay, square))
        slack = problem.objective.next_slack(slack, response)
    multiplier = pull / (tau + slack * w**2)
    sparse = tau * (2 * multiplier - x.multiplier)
    left, basis, overflow = _threshold(obs, x, sparse, tau, max_rank)
    return Iterate(left, basis, multiplier, offsets, slack, overflow)


def distance(old: Iterate, new: Iterate) -> tuple[Array, Array]:
    """‖ΔY‖ and ‖ΔE‖, from the factors and without cancellation."""
    overlap = old.basis.T @ new.basis
    inside = new.left - old.left @ overlap
    outside = (old.basis - new.basis @ overlap.T) * jnp.linalg.norm(old.left, axis=0)
    primal = jnp.sqrt(squared(inside) + squared(outside))
    return primal, jnp.sqrt(squared(new.multiplier - old.multiplier))


def _refit_offsets(
    problem: Problem, pull: Array, w: Array, tau: Array, x: Iterate
) -> tuple[Offsets, Array, Array]:
    """Solve the multiplier's update for the mean and rows, then mean and columns."""
    obs, ridge, offsets = problem.obs, problem.ridge, x.offsets
    assert ridge is not None
    gain = w / (tau + x.slack * w**2)
    stiffness = obs.restrict(gain * w)
    square = decay = jnp.zeros_like(tau)
    for side, sums, gamma in (
        ("row", obs.row_sums, ridge[0]),
        ("col", obs.col_sums, ridge[1]),
    ):
        total = sums(stiffness)
        y = gain * pull - stiffness * offsets.at_cells(obs)
        force = sums(y) + total * getattr(offsets, side)
        give = 1 / (x.slack * total + gamma)
        shift = divide(give @ force, give @ total)
        per_slack = give * (force - total * shift)
        offsets = offsets._replace(
            mean=offsets.mean + shift, **{side: x.slack * per_slack}
        )
        square += gamma * jnp.sum(per_slack**2)
        decay += gamma * jnp.sum(per_slack**2 * total * give)
    return offsets, square, decay


def _threshold(
    obs: Observations, x: Iterate, sparse: Array, tau: Array, max_rank: int
) -> tuple[Array, Array, Array]:
    """SVT of Z = Y + sparse, after one power step on the basis.

    Only a square SVD of the block's width is taken. LAPACK's tall factorisations
    are slower, and wake threads that then compete with XLA's.
    """
    image = x.left + obs.matmul(sparse, x.basis)
    gram = image.T @ image
    back = obs.rmatmul(sparse, image)
    back += x.basis @ (gram - x.basis.T @ back)  # now Zᵀ @ image
    # Centring the spectrum beyond the block doubles the pace of the power steps. The
    # opposite shift keeps the basis whole when Z has a lower rank than the block.
    beyond = jnp.minimum(jnp.min(jnp.diagonal(gram)), tau**2)
    basis = back + ((tau / 64) ** 2 - 0.45 * beyond) * x.basis
    basis /= jnp.max(jnp.abs(basis), axis=0)
    basis @= _whitening(basis.T @ basis)
    whiten = _whitening(gram)
    turn_right, values, turn_left = thin_svd((basis.T @ back) @ whiten)
    shrunk = jnp.maximum(values - tau, 0)
    left = image @ (whiten @ turn_left.T * shrunk.at[max_rank:].set(0))
    return left, basis @ turn_right, jnp.max(shrunk[max_rank:], initial=0)


def _whitening(gram: Array) -> Array:
    """W that makes the columns of A @ W orthonormal, from AᵀA.

    A's columns are nearly orthogonal once the basis has settled. Scaled to length 1
    they are well conditioned, so the Gram matrix loses no digits. Until then,
    dependent columns come out shorter than 1, which does no harm.
    """
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    squares, limits = jnp.diagonal(gram), jnp.finfo(gram.dtype)
    # A column in Z's null space dies away. Near underflow, its products are wrong.
    is_alive = squares > limits.tiny / limits.eps**2
    unit = divide(1, jnp.sqrt(jnp.where(is_alive, squares, 0)))
    gram = gram * unit[:, None] * unit
    jitter = 4 * (len(gram) + 8) * limits.eps
    inverse = inverse_factor(gram + jitter * identity)
    # A Newton–Schulz step takes the jitter out again.
    correction = identity + jitter / 2 * inverse @ inverse.T
    return unit[:, None] * (inverse.T @ correction)
