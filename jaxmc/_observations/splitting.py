"""Random partitions of the observed cells. They change masks, never shapes."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number, concrete, static_count
from jaxmc._numerics.programs import program
from jaxmc._observations.base import Observations, check_single

Split = tuple[Observations, Observations]


@program(is_small=True)
def shuffled_positions(key: Array, obs: Observations) -> Array:
    """Number the observed cells 0 to q - 1 at random, and the others after them."""
    observed = obs.observed.ravel()
    order = jax.random.permutation(key, observed.size)
    positions = jnp.cumsum(observed[order]) - 1
    positions = jnp.zeros_like(positions).at[order].set(positions)
    return jnp.where(observed, positions, observed.size).reshape(obs.observed.shape)


@program(is_small=True)
def partition(obs: Observations, held_out: Array) -> Split:
    """The cells outside a mask, and those inside it."""
    return obs.subset(~held_out), obs.subset(held_out)


def check_folds(folds: int, obs: Observations) -> int:
    folds, count = static_count("folds", folds, least=2), concrete(obs.count)
    if count is not None and count < folds:
        raise ValueError(f"{count} observations are too few for {folds} folds.")
    return folds


@program("folds", is_small=True)
def fold(obs: Observations, positions: Array, index: ArrayLike, folds: int) -> Split:
    """One of ``folds`` equal parts held out, given `shuffled_positions`."""
    return partition(obs, positions % folds == index)


def split(key: Array, obs: Observations, fraction: ArrayLike) -> Split:
    """Hold out ``round(fraction * q)`` observed cells at random. Traceable.

    Returns:
        ``train, held_out``. Both have the arrays' shapes of ``obs``, so splits can
        be vmapped over keys, and a solver compiled for one serves them all.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((5, 4)))
        >>> train, held_out = jaxmc.split(jax.random.key(0), obs, 0.25)
        >>> int(train.count), int(held_out.count)
        (15, 5)
    """
    check_single(obs)
    check_number("The held-out fraction", fraction, at_most=1)
    return _split(key, obs, fraction)


@program(is_small=True)
def _split(key: Array, obs: Observations, fraction: Array) -> Split:
    size = jnp.round(fraction * obs.count.astype(float)).astype(int)
    return partition(obs, shuffled_positions(key, obs) < size)
