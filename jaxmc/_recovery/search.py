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
from jaxmc._recovery.tangent import Side, Tangent
from jaxmc._recovery.uniqueness import repair_cost

_ROUND = 4
_RELAXATION = 1.8
# The nuclear norm of the multiplier, for each column of the short side.
_PULL = 0.1
_STEP_TOL = 1e-2


class Bracket(NamedTuple):
    full: Array  # Y on the observed cells, and −H on the others
    lower: Array
    norm: Array  # ‖Y − UVᵀ‖₂
    repair: Array
    steps: Array


def longest_line(space: Tangent) -> tuple[Array, Array]:
    """A lower bound on the longest row or column of any Y, and the H that shows it."""
    by_row = _longest_row(space.rows, space.cols.basis, space.obs.observed, space.doubt)
    length, line = _longest_row(
        space.cols, space.rows.basis, space.obs.observed.T, space.doubt
    )
    is_row = by_row[0] >= length
    return jnp.where(is_row, by_row[0], length), jnp.where(is_row, by_row[1], line.T)


def _longest_row(
    side: Side, other: Array, observed: Array, doubt: Array
) -> tuple[Array, Array]:
    """Row i of Y has ⟨y_i, Vx⟩ = ⟨u_i, x⟩ for any x; the best x is G_i⁻¹ u_i."""
    x = side.unwhiten(side.whiten(side.basis))
    x = divide(x, jnp.linalg.norm(x, axis=1, keepdims=True))
    lines = x @ other.T
    seen = jnp.where(observed, lines, 0)
    reach = jnp.sqrt(jnp.einsum("ij,ij->i", seen, seen))
    lengths = (jnp.sum(side.basis * x, axis=1) - 2 * doubt) / (reach + 2 * doubt)
    lengths = jnp.nan_to_num(lengths)
    is_longest = jnp.arange(len(x)) == jnp.argmax(lengths)
    return lengths.max(), jnp.where(is_longest[:, None], seen - lines, 0)


def bracket(space: Tangent, max_steps: Array) -> Bracket:
    """Start from the least-squares Y, and go on until the bracket leaves 1 out.

    The iteration is Douglas–Rachford, between the constraints and the spectral norm.
    """
    polar, obs = space.polar, space.obs
    dtype, short = polar.dtype, polar.shape[1]
    look_tol = jnp.maximum(1e-7, 64 * jnp.finfo(dtype).eps).astype(dtype)

    def step(_: Array, carry: tuple) -> tuple:
        full, lead, _ = carry  # the iterate is Y − UVᵀ + lead
        normal = obs.restrict(full) - polar
        excess, basis = _excess(normal - lead, _PULL * short)
        move = -_RELAXATION * (lead + excess)
        full = space.corrected(full + move, _STEP_TOL * jnp.sqrt(squared(move)))
        return full, lead + move + normal + polar - obs.restrict(full), basis

    def advance(carry: tuple) -> tuple:
        seen, lead, basis = carry
        length = jnp.where(seen.steps < 8 * _ROUND, _ROUND, 2 * _ROUND)
        length = jnp.minimum(length, max_steps - seen.steps)
        length = jnp.where(seen.steps < 0, 0, length)
        # H is the search's multiplier, and has no use for that of least squares.
        full = jnp.where(seen.steps == 0, obs.restrict(seen.full), seen.full)
        full, lead, basis = jax.lax.fori_loop(0, length, step, (full, lead, basis))
        full = space.corrected(full, look_tol)
        return (
            _look(space, full, basis, jnp.maximum(seen.steps, 0) + length),
            lead,
            basis,
        )

    def is_open(carry: tuple) -> Array:
        seen = carry[0]
        may_fail = (seen.norm >= 1) | (seen.repair > 1)
        may_recover = seen.repair < 1 - seen.lower
        unsettled = (seen.lower <= 1) & (seen.norm + seen.repair >= 1)
        return unsettled & (may_fail | may_recover) & (seen.steps < max_steps)

    zero = jnp.zeros((), dtype)
    unseen = Bracket(polar, zero, zero + jnp.inf, zero, jnp.int32(-1))
    first = (unseen, jnp.zeros_like(polar), jnp.eye(short, dtype=jnp.float32))
    return jax.lax.while_loop(is_open, advance, first)[0]


def _excess(x: Array, total: float) -> tuple[Array, Array]:
    """The projection on the nuclear ball of this radius, and the right vectors of x.

    It only steers the search, so float32 will do.
    """
    single = x.astype(jnp.float32)
    squares, basis = eigh(single.T @ single)
    values = jnp.sqrt(jnp.maximum(squares, 0))
    levels = (jnp.cumsum(values[::-1]) - total) / jnp.arange(1, values.size + 1)
    level = jnp.maximum(levels.max(), 0).astype(jnp.float32)
    shares = divide(jnp.maximum(values - level, 0), values)
    return (single @ (basis * shares) @ basis.T).astype(x.dtype), basis


def _look(space: Tangent, full: Array, basis: Array, steps: Array) -> Bracket:
    y, polar = space.obs.restrict(full), space.polar
    n, eps = len(full), jnp.finfo(full.dtype).eps
    gram = space.obs.gram(y - polar)
    top = eigh(gram)[0][-1]
    norm = jnp.sqrt(jnp.maximum(top, 0)) * (1 + 4 * n * eps) + 2 * space.doubt

    descent = y - full
    blur = (4 * space.doubt + 4 * n**0.5 * eps) * jnp.sqrt(squared(descent))
    # In any orthonormal basis, the lengths of the columns bound the nuclear norm.
    turned = space.normal_part(descent) @ basis.astype(full.dtype)
    nuclear = jnp.sqrt(jnp.einsum("ij,ij->j", turned, turned)).sum()
    nuclear *= 1 + (len(basis) + 16) * float(jnp.finfo(basis.dtype).eps)
    lower = divide(-jnp.vdot(polar, descent) - blur, nuclear + blur)
    return Bracket(full, lower, norm, repair_cost(space, y), steps)
