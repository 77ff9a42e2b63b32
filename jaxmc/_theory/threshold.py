"""Where recovery from Gaussian measurements begins."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number, static_shape
from jaxmc._numerics.programs import program

# The points of the quadrature, and the thresholds among which the least is found. They
# give five digits.
_POINTS, _LEVELS = 512, 1024


def gaussian_threshold(shape: tuple[int, int], rank: ArrayLike) -> Array:
    """The measurements for each cell at which `jaxmc.solve_exact` begins to recover.

    It holds for Gaussian measurements of a large matrix of this rank, whatever its
    factors (Donoho, Gavish and Montanari, 2013; Amelunxen, Lotz, McCoy and Tropp,
    2014). Times n1 · n2 it is the least, over t, of r(n1 + n2 − r) + r t² plus the
    expected Σ max(s − t, 0)² over the singular values of an (n1 − r) x (n2 − r)
    Gaussian matrix.

    Example:
        >>> round(float(jaxmc.theory.gaussian_threshold((40, 40), 4)), 3)
        0.351
    """
    short, long = sorted(static_shape(shape))
    check_number("The rank", rank, at_most=short)
    return _threshold(float(short), float(long), jnp.asarray(rank, float))


@program(is_small=True)
def _threshold(short: Array, long: Array, rank: Array) -> Array:
    m, n = short - rank, long - rank
    # The Marchenko–Pastur law of the squares, in the angle that makes it smooth.
    angles = (np.arange(_POINTS) + 0.5) * np.pi / _POINTS
    squares = m + n + 2 * jnp.sqrt(m * n) * jnp.cos(angles)
    density = jnp.sin(angles) ** 2 / jnp.where(squares > 0, squares, 1)
    t = jnp.linspace(0, 1, _LEVELS)[:, None] * (jnp.sqrt(m) + jnp.sqrt(n))
    excess = jnp.maximum(jnp.sqrt(squares) - t, 0) ** 2 @ density / density.sum()
    least = jnp.min(rank * t[:, 0] ** 2 + m * excess)
    return (rank * (short + long - rank) + least) / (short * long)
