"""Gaussian measurements of a matrix, in place of its cells."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, standard_normal
from jaxmc._numerics.checks import check_number, static_shape
from jaxmc._numerics.linalg import qr
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, observe_linear
from jaxmc._observations.weights import Marginals
from jaxmc.sampling._base import power_law

# The operator has the square of this many numbers, which is 800 MB in float64.
MAX_GAUSSIAN_CELLS = 10_000


class Measurements(NamedTuple):
    """What `gaussian` returns. It stands for a `Sample` in a sweep.

    Attributes:
        observed: It has a place for each of n1 · n2 measurements, and is True for those
            that are taken.
        true, empirical: Uniform marginals.
        seed: The data of the key that draws the operator.
    """

    observed: Array
    true: Marginals
    empirical: Marginals
    seed: Array

    @core_settings
    def observe(self, matrix: ArrayLike) -> Observations:
        """The measurements of a matrix, as `jaxmc.observe_linear` gives them."""
        x = as_float(matrix)
        key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        rows = qr(standard_normal(key, (x.size, x.size), x.dtype))[0].T
        obs = observe_linear(rows.reshape(-1, *x.shape), rows @ x.ravel())
        return obs.subset(jnp.ravel(self.observed))


@core_settings
def gaussian(key: Array, shape: tuple[int, int], share: ArrayLike) -> Measurements:
    """Draw ``share`` · n1 · n2 Gaussian measurements, and make them orthonormal.

    That changes nothing that they tell about a matrix, and spares the solver steps.
    One key gives nested sets. The matrix may have at most 10,000 cells.

    Example:
        >>> drawn = jaxmc.sampling.gaussian(jax.random.key(0), (6, 6), 0.75)
        >>> obs = drawn.observe(jnp.ones((6, 6)))
        >>> int(obs.count), round(float(jaxmc.solve_exact(obs).predict(2, 3)), 2)
        (27, 1.0)
    """
    shape = static_shape(shape)
    check_number("share", share, at_most=1)
    if (cells := math.prod(shape)) > MAX_GAUSSIAN_CELLS:
        raise ValueError(
            f"Gaussian measurements take matrices of up to {MAX_GAUSSIAN_CELLS:,} "
            f"cells, but this one has {cells:,}. Lower the size."
        )
    taken = jnp.arange(cells).reshape(shape) < jnp.round(share * float(cells))
    uniform = power_law(shape, 0.0)
    return Measurements(taken, uniform, uniform, jax.random.bits(key, (2,), jnp.uint32))
