"""Sampling where it matters (Chen, Bhojanapalli, Sanghavi and Ward, 2015)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import fixed_noise, magnitude
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._numerics.linalg import qr, thin_svd
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.meshes import automatically_sharded
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.dense import DenseObservations, checked_matrix
from jaxmc._observations.sparse import SparseObservations
from jaxmc._observations.weights import marginals
from jaxmc.sampling._base import Sample, rounded

# Added to each estimated score, whose mean is 1. More guards the lines that the first
# phase underrates, and leaves fewer cells for those of high leverage.
_FLOOR = 0.05
# The subspace iteration's passes and spare columns. More of either give truer singular
# vectors, which matters little beside the noise of sampling.
_PASSES, _SPARE_COLUMNS = 8, 8
# The fewest draws at once on the sparse layout: more waste draws, and fewer take more
# rounds to find the last free cells.
_LEAST_DRAWS = 2**14


@core_settings
def next_cells(
    key: Array, obs: Observations, rank: int, count: int
) -> tuple[Array, Array]:
    """The rows and columns of ``count`` unobserved cells that are worth measuring.

    The leverage scores μ_i and ν_j are estimated from the observed cells, which should
    be spread evenly. New cells are then drawn one after another, with chances in
    proportion to μ_i + ν_j, so the first of them are a fair choice for a smaller count.
    On the dense layout it is traceable; cells asked for beyond the last free one are
    then (−1, −1). On the sparse layout it runs on the host, and forms no whole matrix.

    Example:
        >>> obs = jaxmc.observe([[9.0, 3.0], [float("nan"), 1.0]])
        >>> rows, cols = jaxmc.sampling.next_cells(jax.random.key(0), obs, 1, count=1)
        >>> print(rows, cols)
        [1] [0]
    """
    obs, count = checked_observations(obs), static_count("count", count)
    rank, seen = static_rank(rank, obs.shape), concrete(obs.observed)
    free = obs.shape[0] * obs.shape[1] - (0 if seen is None else int(seen.sum()))
    if count > free:
        raise ValueError(f"count is {count:,}, but only {free:,} cells are unobserved.")
    if isinstance(obs, SparseObservations):
        return _next_entries(key, obs, *_estimated_scores(obs, rank), count)
    draw = functools.partial(_next_dense, rank=rank, count=count)
    return automatically_sharded(draw, key, obs)


def _next_dense(
    key: Array, obs: Observations, rank: int, count: int
) -> tuple[Array, Array]:
    row, col = _estimated_scores(obs, rank)
    times = _arrival_times(key, row[:, None] + col, obs.observed)
    earliest, cells = jax.lax.top_k(-times.ravel(), count)
    rows, cols = jnp.divmod(cells, obs.shape[1])
    is_free = jnp.isfinite(earliest)
    return jnp.where(is_free, rows, -1), jnp.where(is_free, cols, -1)


@core_settings
def leveraged(
    key: Array,
    matrix: ArrayLike,
    rank: int,
    budget: ArrayLike,
    *,
    uniform_share: ArrayLike = 2 / 3,
) -> Sample:
    """Reveal ``budget`` distinct cells in two phases: evenly, then as `next_cells`.

    The second phase reads ``matrix`` only where the first has revealed it.

    Args:
        budget: It is rounded, and may be traced. Beyond the size, all are revealed.
        uniform_share: The part of the budget that the first phase takes.

    Example:
        >>> matrix = jaxmc.sampling.planted(jax.random.key(0), (8, 6), 1, decay=1)
        >>> sample = jaxmc.sampling.leveraged(jax.random.key(1), matrix, 1, 24)
        >>> int(sample.observed.sum())
        24
    """
    matrix = checked_matrix(matrix)
    rank = static_rank(rank, matrix.shape)
    check_number("uniform_share", uniform_share, at_most=1)
    total = jnp.minimum(rounded("budget", budget, np.inf), matrix.size)
    inputs = key, matrix, total, uniform_share
    return automatically_sharded(functools.partial(_two_phases, rank=rank), *inputs)


def _two_phases(
    key: Array, matrix: Array, total: Array, uniform_share: ArrayLike, rank: int
) -> Sample:
    keys, even = jax.random.split(key), jnp.ones_like(matrix)
    first = without_replacement(keys[0], even, jnp.round(uniform_share * total))
    obs = DenseObservations(jnp.where(first, matrix, 0), first)
    row, col = _estimated_scores(obs, rank)
    scores = row[:, None] + col
    second = _earliest(_arrival_times(keys[1], scores, first), total - first.sum())
    mixture = uniform_share + (1 - uniform_share) * scores / scores.mean()
    return Sample(first | second, marginals(mixture), marginals(first | second))


def without_replacement(key: Array, chances: Array, count: ArrayLike) -> Array:
    """The mask of ``count`` distinct cells. With one key, more cells extend fewer."""
    return _earliest(_arrival_times(key, chances, jnp.array(False)), count)


def _arrival_times(key: Array, chances: Array, taken: Array) -> Array:
    """In order of these times, the cells are a draw without replacement."""
    times = jax.random.exponential(key, chances.shape, chances.dtype) / chances
    return jnp.where(taken, jnp.inf, times)


def _earliest(times: Array, count: ArrayLike) -> Array:
    is_early = jnp.arange(times.size) < count
    chosen = jnp.zeros(times.size, bool).at[jnp.argsort(times.ravel())].set(is_early)
    return chosen.reshape(times.shape)


@core_settings
def _estimated_scores(obs: Observations, rank: int) -> tuple[Array, Array]:
    """The leverage scores of the matrix that is zero on the unobserved cells."""
    cells = obs.values / magnitude(obs.values)
    width = min(rank + _SPARE_COLUMNS, *obs.shape)

    def iterate(_: Array, u: Array) -> Array:
        return qr(obs.matmul(cells, obs.rmatmul(cells, u)))[0]

    start = fixed_noise((obs.shape[0], width), cells.dtype, seed=4)
    u = fori_loop(0, _PASSES, iterate, start)
    v, _, rotation = thin_svd(obs.rmatmul(cells, u))
    row, col = (
        len(side) * jnp.mean(side[:, :rank] ** 2, axis=1) + _FLOOR
        for side in (u @ rotation.T, v)
    )
    return row, col


def _next_entries(
    key: Array, obs: SparseObservations, row: Array, col: Array, count: int
) -> tuple[Array, Array]:
    """Draw with replacement, and pass over the cells that are taken."""
    if concrete(row) is None:
        raise TypeError(
            "On the sparse layout, next_cells cannot be traced. Call it outside "
            "jax.jit and jax.vmap, or make the observations with jaxmc.observe."
        )
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    entries = np.array([obs.rows, obs.cols])[:, np.asarray(obs.observed)]
    taken = np.ravel_multi_index(tuple(entries), obs.shape)
    cells, draws = np.empty(0, np.intp), max(2 * count, _LEAST_DRAWS)
    while cells.size < count:
        # The scores of both sides have one mean, so half of the draws follow each.
        by_row, sides = rng.random(draws) < 0.5, []
        for scores, follows in ((row, by_row), (col, ~by_row)):
            p = np.asarray(scores, float)
            by_score = rng.choice(p.size, draws, p=p / p.sum())
            sides.append(np.where(follows, by_score, rng.integers(p.size, size=draws)))
        drawn = np.ravel_multi_index(tuple(sides), obs.shape)
        cells = np.r_[cells, drawn[~np.isin(drawn, taken)]]
        cells = cells[np.sort(np.unique(cells, return_index=True)[1])]
    rows, cols = np.unravel_index(cells[:count], obs.shape)
    return jnp.asarray(rows), jnp.asarray(cols)
