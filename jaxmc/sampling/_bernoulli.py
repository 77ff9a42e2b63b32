"""Each cell on its own, and the paper's model in two stages."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide
from jaxmc._numerics.checks import check_number, concrete
from jaxmc._numerics.meshes import automatically_sharded
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import Marginals, marginals, normalised
from jaxmc.sampling._base import Distribution, Sample, is_product, marginals_of, rounded


@core_settings
def bernoulli_probabilities(p: Distribution, expected: ArrayLike) -> Array:
    """min(1, expected · p_ij), with p normalised to sum to 1.

    Unless some cell reaches 1, ``expected`` is the mean number of cells revealed.

    Example:
        >>> print(jaxmc.sampling.bernoulli_probabilities(jnp.array([[3, 1]]), 2))
        [[1.  0.5]]
    """
    check_number("expected", expected)
    row, col = marginals_of(p)
    cells = jnp.outer(row, col) if is_product(p) else as_float(p) / as_float(p).sum()
    return jnp.minimum(expected * cells, 1)


def bernoulli(key: Array, p: Distribution, expected: ArrayLike) -> Sample:
    """Each cell on its own, with its `bernoulli_probabilities`.

    Example:
        >>> print(jaxmc.sampling.bernoulli(jax.random.key(0), jnp.eye(2), 2).observed)
        [[ True False]
         [False  True]]
    """
    chances = bernoulli_probabilities(p, expected)
    observed = jax.random.bernoulli(key, chances)
    return Sample(observed, marginals_of(p), marginals(observed))


@core_settings
def stage_one(key: Array, p: Distribution, draws: ArrayLike) -> Marginals:
    """The empirical marginals of ``draws`` draws, in a time that does not grow with it.

    For product marginals it is O(n1 + n2). Float32 counts a million draws; with x64
    the limit is 1e13. A traced ``draws`` beyond the limit gives NaN.
    `jax.shard_map` needs ``check_vma=False`` for it, as for `jax.random.binomial`.

    Example:
        >>> p = jaxmc.sampling.power_law((2, 3), 2.0)
        >>> found = jaxmc.sampling.stage_one(jax.random.key(0), p, 1e6)
        >>> [round(share, 2) for share in found.row.tolist()]
        [0.8, 0.2]
    """
    dtype = jnp.result_type(float)
    # Larger counts would bring rounding error into the binomial draws.
    limit = 1e13 if dtype == jnp.float64 else 1e6
    known = concrete(draws)
    if dtype != jnp.float64 and known is not None and (known > limit).any():
        raise ValueError(
            "Stage one needs float64 beyond a million draws. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    total = rounded("draws", draws, limit)

    def draw(key: Array, masses: Array) -> Array:
        inputs = key, masses.astype(dtype), jnp.minimum(total, limit)
        return automatically_sharded(_multinomial, *inputs)

    sides = marginals_of(p)
    if is_product(p):
        counts = Marginals(*map(draw, jax.random.split(key), sides))
    else:
        counts = marginals(draw(key, as_float(p)))
    return jax.tree.map(
        lambda side: jnp.where(total <= limit, side, jnp.nan), normalised(counts)
    )


@jax.jit
def _multinomial(key: Array, p: Array, total: Array) -> Array:
    """Halve the categories again and again, with one binomial draw for each halving.

    Masses are summed upwards and never subtracted, so small ones keep their digits.
    """
    levels = (p.size - 1).bit_length()
    size = 2**levels
    mass = [jnp.pad(p.ravel(), (0, size - p.size))]
    for _ in range(levels):
        mass.append(mass[-1][::2] + mass[-1][1::2])
    half = max(size // 2, 1)
    shares = [
        divide(below[::2], above) for below, above in zip(mass, mass[1:], strict=False)
    ]
    table = jnp.array([jnp.pad(x, (0, half - x.size)) for x in reversed(shares)])

    def halve(counts: Array, level: tuple[Array, Array]) -> tuple[Array, None]:
        key, share = level
        first = jax.random.binomial(key, counts[:half], share, dtype=p.dtype)
        return jnp.stack([first, counts[:half] - first], axis=1).ravel()[:size], None

    counts = jnp.zeros(size, p.dtype).at[0].set(total)
    steps = (jax.random.split(key, levels), table.reshape(levels, half).astype(p.dtype))
    return jax.lax.scan(halve, counts, steps)[0][: p.size].reshape(p.shape)


def two_stage(
    key: Array, p: Distribution, draws: ArrayLike, expected: ArrayLike
) -> Sample:
    """The paper's model: `stage_one` estimates p, and then `bernoulli` reveals cells.

    The stages are independent, so a short first one can miss a row that the second
    reveals. That row's empirical weight is zero, which is invalid: smooth it.

    Example:
        >>> p = jaxmc.sampling.power_law((4, 5), 1.2)
        >>> sample = jaxmc.sampling.two_stage(jax.random.key(0), p, 1e6, 10)
        >>> bool(jnp.allclose(sample.empirical.row, p.row, atol=0.01))
        True
    """
    first, second = jax.random.split(key)
    return bernoulli(second, p, expected)._replace(empirical=stage_one(first, p, draws))
