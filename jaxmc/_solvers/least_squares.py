"""Least squares over matrices of one rank: the quadratic model at a pair of factors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._derivative.gauge import gauge
from jaxmc._numerics.arrays import fixed_noise
from jaxmc._numerics.cg import add
from jaxmc._numerics.linalg import qr, thin_svd
from jaxmc._observations import Layout
from jaxmc._problems.line_blocks import LineBlocks, line_blocks

# Wider blocks save steps, but cost more to invert than those steps do.
_MAX_BLOCK_WIDTH = 32


class Factors(NamedTuple):
    a: Array
    b: Array


def balanced(a: Array, b: Array) -> tuple[Factors, Array]:
    """U√Σ and V√Σ for the product UΣVᵀ, and its singular values."""
    (qa, ra), (qb, rb) = qr(a), qr(b)
    u, values, vt = thin_svd(ra @ rb.T)
    root = jnp.sqrt(values)
    return Factors(qa @ (u * root), qb @ (vt.T * root)), values


class LeastSquares(NamedTuple):
    """½‖M − scale · abᵀ‖² on the observed cells, near balanced factors."""

    obs: Layout
    scale: Array  # for each cell, and zero where nothing is observed
    density: Array  # the observed share of the cells: a typical matrix's curvature
    at: Factors

    def residual(self) -> Array:
        return self.obs.values - self.scale * self.obs.sample(*self.at)

    def change(self, x: Factors, end: Array | None = None) -> Array:
        """The derivative of the estimate at the cells, along x.

        Given ``end``, which is b + x.b, it is the whole change.
        """
        a, b = self.at
        left, right = jnp.hstack([x.a, a]), jnp.hstack([b if end is None else end, x.b])
        return self.scale * self.obs.sample(left, right)

    def adjoint(self, cells: Array, at: Factors | None = None) -> Factors:
        """That of `change`. Of the residual, it is minus the gradient."""
        (a, b), cells = at or self.at, self.scale * cells
        return Factors(self.obs.matmul(cells, b), self.obs.rmatmul(cells, a))

    def gauss_newton(self, x: Factors, ridge: Array) -> Factors:
        """The Hessian, made definite, with a ridge, and without the residual's term.

        That term is ``-adjoint(residual, x)``.
        """
        values = jnp.sum(self.at.a**2, axis=0)
        penalty = gauge(*self.at, values, ridge + self.density * values).penalty_matvec
        image = add(self.adjoint(self.change(x)), ridge, x)
        return add(image, 1, Factors(*penalty(*x)))

    def blocks(self) -> "Blocks":
        (a, b), obs, cells = self.at, self.obs, self.scale**2
        is_wide = a.shape[1] > _MAX_BLOCK_WIDTH
        return Blocks(
            line_blocks(lambda thin: obs.matmul(cells, thin), b, is_wide),
            line_blocks(lambda thin: obs.rmatmul(cells, thin), a, is_wide),
        )

    def probe(self) -> Factors:
        """A right-hand side with a share of each direction that the cells can see."""
        noise = (fixed_noise(x.shape, x.dtype, k) for k, x in enumerate(self.at))
        sizes = (jnp.linalg.norm(x, axis=0) * x.any(axis=1)[:, None] for x in self.at)
        return Factors(*map(jnp.multiply, noise, sizes))


class Blocks(NamedTuple):
    """The curvature in each factor while the other is fixed."""

    a: LineBlocks
    b: LineBlocks

    def times(self, x: Factors) -> Factors:
        return Factors(self.a.times(x.a), self.b.times(x.b))

    def inverse(self, ridge: Array) -> "Blocks":
        return Blocks(self.a.inverse(ridge), self.b.inverse(ridge))
