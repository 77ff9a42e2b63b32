"""Bounding a certificate's spectral norm without an eigendecomposition."""

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.linalg import eigh, is_definite
from jaxmc._numerics.loops import scan, while_loop

# Up to this side, an eigendecomposition costs less than an estimate and its proof.
_MAX_EXACT_SIDE = 64
# More steps bring the estimate nearer the norm, so that fewer proofs are repeated.
_LANCZOS_STEPS = 24
# The first level to be proved gives up this share of the estimate's distance from 1. A
# smaller one keeps more of the margin, and is refused more often.
_FIRST_SHARE = 1 / 64


def norm_below_one(gram: Array, terms: int) -> Array:
    """From SᵀS, a bound on ‖S‖₂ that is below 1, or else a number that is not.

    Each entry of ``gram`` is a sum of ``terms`` products.
    """
    eps = jnp.finfo(gram.dtype).eps
    # A larger allowance would be as valid, but would leave more trials undecided.
    rounding = 1 + 4 * terms * eps
    if len(gram) <= _MAX_EXACT_SIDE:
        return jnp.sqrt(jnp.maximum(eigh(gram)[0][-1], 0)) * rounding
    estimate = jnp.sqrt(jnp.maximum(_largest_ritz_value(gram), 0))
    identity = jnp.eye(len(gram), dtype=gram.dtype)

    def level(share: Array) -> Array:
        return estimate + share * (1 - estimate)

    def is_refused(share: Array) -> Array:
        return ~is_definite(level(share) ** 2 * identity - gram)

    def try_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        share = 2 * carry[0]
        return share, is_refused(share)

    share, is_unproved = while_loop(
        lambda carry: carry[1] & (carry[0] < 0.5) & (estimate < 1),
        try_next,
        (jnp.asarray(_FIRST_SHARE / 2, gram.dtype), jnp.array(True)),
    )
    return jnp.where(is_unproved, jnp.maximum(estimate, 1), level(share) * rounding)


def _largest_ritz_value(gram: Array) -> Array:
    def step(carry: tuple, _: Array) -> tuple[tuple, tuple[Array, Array]]:
        vector, last_vector, last_beta = carry
        image = gram @ vector - last_beta * last_vector
        alpha = image @ vector
        rest = image - alpha * vector
        beta = jnp.sqrt(squared(rest))
        return (divide(rest, beta), vector, beta), (alpha, beta)

    start = fixed_noise((len(gram),), gram.dtype, seed=3)
    first = (start / jnp.linalg.norm(start), 0 * start, jnp.zeros((), gram.dtype))
    alphas, betas = scan(step, first, jnp.arange(_LANCZOS_STEPS))[1]
    beside = jnp.diag(betas[:-1], 1)
    return eigh(jnp.diag(alphas) + beside + beside.T)[0][-1]
