"""The first and cheapest stage of a verdict: validity, and the test of each line."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import magnitude, squared
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights, usable
from jaxmc._recovery.search import longest_line
from jaxmc._recovery.tangent import (
    TangentSpace,
    TruncatedSVD,
    tangent_space,
    truncated_svd,
)

# Singular values beyond the rank may add up to this many rounding errors. More would
# accept noisier matrices, whose error then comes off every margin.
RANK_TOL = 128


class Screened(NamedTuple):
    """A trial as the later stages need it."""

    space: TangentSpace
    svd: TruncatedSVD
    valid: Array  # but for the rank, which does not depend on the weights
    length: Array  # of the longest line of any Y, so that above 1 the trial fails
    distance_tol: Array  # how close RXC must be to RMC for X to equal M


def has_rank(matrix: Array, rank: int) -> Array:
    svd = truncated_svd(matrix / magnitude(matrix), rank)
    rounding = RANK_TOL * jnp.finfo(matrix.dtype).eps * jnp.linalg.norm(svd.values)
    return (svd.residual_norm <= rounding) & (svd.values[-1] > rounding)


class Weighted(NamedTuple):
    """RMC, scaled so that its largest entry is near 1, and what `Screened` keeps."""

    matrix: Array
    valid: Array
    distance_tol: Array


def weigh(obs: Observations, weights: Weights) -> Weighted:
    """Form RMC, or zero if the input is invalid. ``obs`` holds M whole."""
    valid = jnp.isfinite(obs.values).all() & usable(weights, obs)
    matrix = jnp.where(valid, obs.values / magnitude(obs.values), 0)
    row, col = (jnp.where(valid, side / magnitude(side), 1) for side in weights)
    # An unobserved line is lost whatever its weight, so a zero may as well be a one.
    scale = jnp.outer(jnp.where(row > 0, row, 1), jnp.where(col > 0, col, 1))
    weighted = scale * matrix
    unit = magnitude(weighted)
    # A power nearer 1 would be stricter, and leave more degenerate trials undecided.
    distance_tol = jnp.sqrt(squared(matrix)) * row.min() * col.min() / unit
    distance_tol *= jnp.finfo(matrix.dtype).eps ** (2 / 3)
    return Weighted(weighted / unit, valid, distance_tol)


def screen(obs: Observations, weights: Weights, rank: int) -> tuple[Screened, Array]:
    """The trial, and the H of its longest line. ``obs`` holds a tall M whole."""
    weighted = weigh(obs, weights)
    svd = truncated_svd(weighted.matrix, rank)
    space = tangent_space(obs, svd)
    length, line = longest_line(space)
    return Screened(space, svd, weighted.valid, length, weighted.distance_tol), line
