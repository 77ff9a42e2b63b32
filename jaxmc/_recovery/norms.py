"""Bounding a certificate's spectral norm without an eigendecomposition."""

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import fixed_noise
from jaxmc._numerics.lanczos import top_eigenpair
from jaxmc._numerics.linalg import eigh, is_definite
from jaxmc._numerics.loops import while_loop

# Up to this side, an eigendecomposition costs less than an estimate and its proof.
_MAX_EXACT_SIDE = 64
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
    start = fixed_noise((len(gram),), gram.dtype, seed=3)
    estimate = jnp.sqrt(jnp.maximum(top_eigenpair(gram.dot, start, restarts=1)[0], 0))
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
