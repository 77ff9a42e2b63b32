"""Bracket t = min ‖Y − UVᵀ‖₂, over Y on the observed cells with YV = U and YᵀU = V.

M is recovered if t < 1, and is not an optimum if t > 1. Any such Y bounds t from
above. Any H that is zero on the observed cells bounds it from below, by −⟨UVᵀ, H⟩
over the nuclear norm of its part outside T. Each bound allows for its own rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._numerics.linalg import eigh
from jaxmc._numerics.loops import fori_loop, when
from jaxmc._recovery.norms import norm_below_one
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


class Search(NamedTuple):
    """The state of Douglas–Rachford, between the constraints and the spectral norm."""

    iterate: Array  # Y on the observed cells, and −H on the others
    shift: Array  # the splitting's variable is Y − UVᵀ + shift
    basis: Array  # the right singular vectors of the last projection


class Bracket(NamedTuple):
    lower: Array  # the bound on t from H
    norm: Array  # a bound on ‖Y − UVᵀ‖₂, if that is below 1
    correction: Array  # the most that making Y exact can add to that norm

    @property
    def upper(self) -> Array:
        return self.norm + self.correction

    @property
    def is_open(self) -> Array:
        """Whether it holds 1, and more steps could change that."""
        may_fail = (self.norm >= 1) | (self.correction > 1)
        may_recover = self.correction < 1 - self.lower
        return (self.lower <= 1) & (self.upper >= 1) & (may_fail | may_recover)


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


def start(space: TangentSpace) -> Search:
    """`evaluate` takes this to the least-squares Y, which decides most trials."""
    polar = space.polar
    basis = jnp.eye(polar.shape[1], dtype=jnp.float32)
    return Search(polar, jnp.zeros_like(polar), basis)


def interval(steps: Array) -> Array:
    """How many steps to take before the next evaluation, after this many."""
    return _CHECK_INTERVAL * (1 + (steps >= _LONG_SEARCH))


def advance(space: TangentSpace, search: Search, first: Array, last: Array) -> Search:
    """Take the steps from number ``first`` up to ``last``."""
    polar, obs = space.polar, space.obs

    def step(_: Array, search: Search) -> Search:
        iterate, shift, _ = search
        normal = obs.restrict(iterate) - polar
        projection, basis = _project_nuclear(
            normal - shift, _STEP_SIZE * polar.shape[1]
        )
        update = -_RELAXATION * (shift + projection)
        tol = _STEP_TOL * jnp.sqrt(squared(update))
        iterate = space.corrected(iterate + update, tol)
        shift += update + normal + polar - obs.restrict(iterate)
        return Search(iterate, shift, basis)

    # H is the search's multiplier, so that of least squares is dropped.
    iterate = jnp.where(first == 0, obs.restrict(search.iterate), search.iterate)
    return fori_loop(first, last, step, search._replace(iterate=iterate))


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


def evaluate(space: TangentSpace, search: Search) -> tuple[Array, Bracket]:
    """The iterate, moved onto the constraints, and the bounds that it gives."""
    tol = max(_CHECK_TOL, 64 * float(jnp.finfo(search.iterate.dtype).eps))
    iterate = space.corrected(search.iterate, tol)
    y = space.obs.restrict(iterate)
    norm = norm_below_one(space.obs.gram(y - space.polar), len(y))
    norm += 2 * space.basis_error
    correction = correction_bound(space, y)
    lower = when(
        norm + correction >= 1,
        lambda: _lower_bound(space, y - iterate, search.basis),
        jnp.zeros_like(norm),
    )
    return iterate, Bracket(lower, norm, correction)


def _lower_bound(space: TangentSpace, descent: Array, basis: Array) -> Array:
    n, eps = len(descent), jnp.finfo(descent.dtype).eps
    # The multiples of eps bound rounding errors: larger ones would be as valid, but
    # would leave more trials undecided.
    rounding = (4 * space.basis_error + 4 * n**0.5 * eps) * jnp.sqrt(squared(descent))
    # In any orthonormal basis, the lengths of the columns bound the nuclear norm.
    rotated = space.normal_part(descent) @ basis.astype(descent.dtype)
    nuclear = jnp.sqrt(jnp.einsum("ij,ij->j", rotated, rotated)).sum()
    nuclear *= 1 + (len(basis) + 16) * float(jnp.finfo(basis.dtype).eps)
    return divide(-jnp.vdot(space.polar, descent) - rounding, nuclear + rounding)
