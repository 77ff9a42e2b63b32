"""Bracket t = min ‖Y − UVᵀ‖₂, over Y on the observed cells with YV = U and YᵀU = V.

M is recovered if t < 1, and is not an optimum if t > 1. Any such Y bounds t from
above. Any H that is zero on the observed cells bounds it from below, by −⟨UVᵀ, H⟩
over the nuclear norm of its part outside T. Each bound allows for its own rounding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._numerics.linalg import eigh
from jaxmc._recovery.tangent import GramBlocks, TangentSpace
from jaxmc._recovery.uniqueness import correction_bound

# Steps between evaluations of the bounds: fewer stop sooner, and more save evaluations.
# The interval doubles once a search has shown itself to be a long one.
_CHECK_INTERVAL, _LONG_SEARCH = 4, 32
# Over-relaxation speeds the iteration up, but from 2 on it need not converge.
_RELAXATION = 1.8
# The step size, for each column of the short side; it is the multiplier's nuclear norm.
# A larger one lowers the norm faster, and a smaller one stays nearer the constraints.
_STEP_SIZE = 0.1
# The residual that a projection may leave, relative to the step. A smaller one takes
# more conjugate gradients, and a larger one more steps.
_STEP_TOL = 1e-2
# The same before the bounds are evaluated, where the residual comes off the margin.
_CHECK_TOL = 1e-7


class Bracket(NamedTuple):
    iterate: Array  # Y on the observed cells, and −H on the others
    lower: Array  # the bound on t from H
    norm: Array  # ‖Y − UVᵀ‖₂
    correction: Array  # the most that making Y exact can add to that norm
    steps: Array


def longest_line(space: TangentSpace) -> tuple[Array, Array]:
    """A lower bound on the longest row or column of any Y, and the H that shows it."""
    by_row = _longest_row(
        space.rows, space.cols.basis, space.obs.observed, space.basis_error
    )
    length, line = _longest_row(
        space.cols, space.rows.basis, space.obs.observed.T, space.basis_error
    )
    is_row = by_row[0] >= length
    return jnp.where(is_row, by_row[0], length), jnp.where(is_row, by_row[1], line.T)


def _longest_row(
    blocks: GramBlocks, other: Array, observed: Array, basis_error: Array
) -> tuple[Array, Array]:
    """Row i of Y has ⟨y_i, Vx⟩ = ⟨u_i, x⟩ for any x; the best x is G_i⁻¹ u_i."""
    x = blocks.unwhiten(blocks.whiten(blocks.basis))
    x = divide(x, jnp.linalg.norm(x, axis=1, keepdims=True))
    lines = x @ other.T
    sampled = jnp.where(observed, lines, 0)
    norms = jnp.sqrt(jnp.einsum("ij,ij->i", sampled, sampled))
    products = jnp.sum(blocks.basis * x, axis=1)
    lengths = jnp.nan_to_num((products - 2 * basis_error) / (norms + 2 * basis_error))
    is_longest = jnp.arange(len(x)) == jnp.argmax(lengths)
    return lengths.max(), jnp.where(is_longest[:, None], sampled - lines, 0)


def bracket(space: TangentSpace, max_steps: Array) -> Bracket:
    """Start from the least-squares Y, and go on until the bracket leaves 1 out.

    The iteration is Douglas–Rachford, between the constraints and the spectral norm.
    """
    polar, obs = space.polar, space.obs
    dtype, short = polar.dtype, polar.shape[1]
    check_tol = jnp.maximum(_CHECK_TOL, 64 * jnp.finfo(dtype).eps).astype(dtype)

    def step(_: Array, carry: tuple) -> tuple:
        iterate, shift, _ = carry  # the splitting's variable is Y − UVᵀ + shift
        normal = obs.restrict(iterate) - polar
        projection, basis = _project_nuclear(normal - shift, _STEP_SIZE * short)
        update = -_RELAXATION * (shift + projection)
        tol = _STEP_TOL * jnp.sqrt(squared(update))
        iterate = space.corrected(iterate + update, tol)
        return iterate, shift + update + normal + polar - obs.restrict(iterate), basis

    def advance(carry: tuple) -> tuple:
        bounds, shift, basis = carry
        length = jnp.where(
            bounds.steps < _LONG_SEARCH, _CHECK_INTERVAL, 2 * _CHECK_INTERVAL
        )
        length = jnp.minimum(length, max_steps - bounds.steps)
        length = jnp.where(bounds.steps < 0, 0, length)
        # H is the search's multiplier, so that of least squares is dropped.
        iterate = jnp.where(
            bounds.steps == 0, obs.restrict(bounds.iterate), bounds.iterate
        )
        iterate, shift, basis = jax.lax.fori_loop(
            0, length, step, (iterate, shift, basis)
        )
        iterate = space.corrected(iterate, check_tol)
        steps = jnp.maximum(bounds.steps, 0) + length
        return _evaluate(space, iterate, basis, steps), shift, basis

    def is_undecided(carry: tuple) -> Array:
        bounds = carry[0]
        may_fail = (bounds.norm >= 1) | (bounds.correction > 1)
        may_recover = bounds.correction < 1 - bounds.lower
        contains_one = (bounds.lower <= 1) & (bounds.norm + bounds.correction >= 1)
        return contains_one & (may_fail | may_recover) & (bounds.steps < max_steps)

    zero = jnp.zeros((), dtype)
    initial = Bracket(polar, zero, zero + jnp.inf, zero, jnp.int32(-1))
    first = (initial, jnp.zeros_like(polar), jnp.eye(short, dtype=jnp.float32))
    return jax.lax.while_loop(is_undecided, advance, first)[0]


def _project_nuclear(x: Array, radius: float) -> tuple[Array, Array]:
    """The projection on the nuclear ball of this radius, and the right vectors of x.

    No bound depends on its accuracy, so float32 will do.
    """
    single = x.astype(jnp.float32)
    squares, basis = eigh(single.T @ single)
    values = jnp.sqrt(jnp.maximum(squares, 0))
    thresholds = (jnp.cumsum(values[::-1]) - radius) / jnp.arange(1, values.size + 1)
    threshold = jnp.maximum(thresholds.max(), 0).astype(jnp.float32)
    shrinkage = divide(jnp.maximum(values - threshold, 0), values)
    return (single @ (basis * shrinkage) @ basis.T).astype(x.dtype), basis


def _evaluate(
    space: TangentSpace, iterate: Array, basis: Array, steps: Array
) -> Bracket:
    y, polar = space.obs.restrict(iterate), space.polar
    n, eps = len(iterate), jnp.finfo(iterate.dtype).eps
    gram = space.obs.gram(y - polar)
    # The multiples of eps bound rounding errors: larger ones would be as valid, but
    # would leave more trials undecided.
    largest = eigh(gram)[0][-1]
    norm = jnp.sqrt(jnp.maximum(largest, 0)) * (1 + 4 * n * eps) + 2 * space.basis_error

    descent = y - iterate
    rounding = (4 * space.basis_error + 4 * n**0.5 * eps) * jnp.sqrt(squared(descent))
    # In any orthonormal basis, the lengths of the columns bound the nuclear norm.
    rotated = space.normal_part(descent) @ basis.astype(iterate.dtype)
    nuclear = jnp.sqrt(jnp.einsum("ij,ij->j", rotated, rotated)).sum()
    nuclear *= 1 + (len(basis) + 16) * float(jnp.finfo(basis.dtype).eps)
    lower = divide(-jnp.vdot(polar, descent) - rounding, nuclear + rounding)
    return Bracket(iterate, lower, norm, correction_bound(space, y), steps)
