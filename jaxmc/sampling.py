"""Random matrices and sampling patterns. All of it is pure and vmappable.

A distribution ``p`` over the cells is either `jaxmc.Marginals`, for the product
p_ij = row_i · col_j, or a whole matrix. It need not be normalised.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, full_precision, norm
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._observations.weights import Marginals, marginals, normalised

__all__ = [
    "Sample",
    "bernoulli",
    "bernoulli_probabilities",
    "draw_counts",
    "planted",
    "power_law",
    "stage_one",
    "two_stage",
    "with_replacement",
]

Distribution = Marginals | ArrayLike

# The counts are int32, with room for a last block that is only partly used.
MAX_DRAWS = 2**31 - 2**16
# Draws made at once: more share the loop's overhead, and fewer stay in the cache. The
# draws of a key depend on it, so stored sweeps need it to stay as it is.
_MAX_BLOCK = 2**14


class Sample(NamedTuple):
    """A sampling pattern, with what a weighting may be made from.

    Attributes:
        observed: True where a cell is revealed.
        true: The marginals of the distribution that was sampled.
        empirical: Their estimate, from draws with their repeats where there are any.
    """

    observed: Array
    true: Marginals
    empirical: Marginals


def power_law(shape: tuple[int, int], exponent: ArrayLike) -> Marginals:
    """Marginals with p_i ∝ i^−exponent on both sides; 0 is uniform.

    Example:
        >>> print(jaxmc.sampling.power_law((2, 3), 2.0).row)
        [0.8 0.2]
    """
    check_number("exponent", exponent)
    sides = (jnp.arange(1.0, static_count("Each side", n) + 1) for n in shape)
    return normalised(Marginals(*(side ** -as_float(exponent) for side in sides)))


@full_precision
def planted(
    key: Array,
    shape: tuple[int, int],
    rank: int,
    *,
    decay: ArrayLike = 0.0,
    noise: ArrayLike = 0.0,
) -> Array:
    """A product of two Gaussian factors, scaled to Frobenius norm 1.

    Args:
        decay: Row i of each factor is multiplied by i^−decay. Zero gives an
            incoherent matrix, and 1 a very coherent one.
        noise: The standard deviation of added Gaussian noise, relative to the root
            mean square entry. One key gives one signal, whatever the noise.

    Example:
        >>> matrix = jaxmc.sampling.planted(jax.random.key(0), (8, 6), 2)
        >>> int(jnp.linalg.matrix_rank(matrix)), round(float((matrix**2).sum()), 3)
        (2, 1.0)
    """
    rank = static_rank(rank, shape)
    check_number("decay", decay)
    check_number("noise", noise)
    *factor_keys, noise_key = jax.random.split(key, 3)
    left, right = (
        jax.random.normal(key, (side.size, rank)) * side[:, None]
        for key, side in zip(factor_keys, power_law(shape, decay), strict=True)
    )
    signal = left @ right.T
    signal /= norm(signal)
    if concrete(noise) == 0:
        return signal
    return signal + noise * jax.random.normal(noise_key, shape) / signal.size**0.5


def draw_counts(key: Array, p: Distribution, draws: ArrayLike) -> Array:
    """How often each cell comes up in ``draws`` draws with replacement.

    The time grows with ``draws``, which is rounded, may be traced, and is at most
    2.1e9. With one key, more draws extend fewer. A traced ``draws`` out of range,
    or an invalid traced ``p``, gives no draws.

    Example:
        >>> p = jaxmc.sampling.power_law((4, 5), 1.2)
        >>> int(jaxmc.sampling.draw_counts(jax.random.key(0), p, 100).sum())
        100
    """
    wanted = _rounded("draws", draws, MAX_DRAWS)
    row, col = _marginals(p)
    # A row is drawn, and then a column from that row's own distribution.
    conditional = col[None] if _is_product(p) else as_float(p)
    valid = (wanted <= MAX_DRAWS) & (row >= 0).all() & (conditional >= 0).all()
    total = jnp.where(valid, wanted, 0).astype(jnp.int32)
    return _draw_counts(key, _cumulative(row[None]), _cumulative(conditional), total)


@jax.jit
def _draw_counts(key: Array, rows: Array, cols: Array, total: Array) -> Array:
    n_rows, n_cols = rows.shape[1], cols.shape[1]
    block = min(_MAX_BLOCK, n_rows * n_cols)

    def add_block(index: Array, counts: Array) -> Array:
        u, v = jax.random.uniform(
            jax.random.fold_in(key, index), (2, block), rows.dtype
        )
        i = _invert(rows, jnp.zeros(block, jnp.int32), u)
        j = _invert(cols, jnp.minimum(i, len(cols) - 1), v)
        is_drawn = jnp.arange(block, dtype=jnp.int32) < total - index * block
        return counts.at[i, j].add(is_drawn.astype(jnp.int32))

    empty = jnp.zeros((n_rows, n_cols), jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), -(-total // block), add_block, empty)


@jax.jit
def _cumulative(p: Array) -> Array:
    """Each row's distribution function, exactly flat where p is 0 and ending at 1."""
    sums = jax.lax.cummax(jnp.where(p > 0, jnp.cumsum(p, axis=1), 0), axis=1)
    return jnp.where(sums < sums[:, -1:], divide(sums, sums[:, -1:]), 1)


def _invert(tables: Array, which: Array, u: Array) -> Array:
    """For each u, how many entries of its table are at most u, by bisection."""
    n = tables.shape[1]
    found = jnp.zeros_like(which)
    for bit in reversed(range((n - 1).bit_length())):
        probe = jnp.minimum(found + 2**bit, n)
        found = jnp.where(tables[which, probe - 1] <= u, probe, found)
    return found


def with_replacement(key: Array, p: Distribution, draws: ArrayLike) -> Sample:
    """The cells that `draw_counts` reveals: the sampling of the paper's figures.

    Example:
        >>> p = jaxmc.sampling.power_law((4, 5), 1.2)
        >>> jaxmc.sampling.with_replacement(jax.random.key(0), p, 30).observed.shape
        (4, 5)
    """
    counts = draw_counts(key, p, draws)
    return Sample(counts > 0, _marginals(p), marginals(counts))


def bernoulli_probabilities(p: Distribution, expected: ArrayLike) -> Array:
    """min(1, expected · p_ij), with p normalised to sum to 1.

    Unless some cell reaches 1, ``expected`` is the mean number of cells revealed.

    Example:
        >>> print(jaxmc.sampling.bernoulli_probabilities(jnp.array([[3, 1]]), 2))
        [[1.  0.5]]
    """
    check_number("expected", expected)
    row, col = _marginals(p)
    cells = jnp.outer(row, col) if _is_product(p) else as_float(p) / as_float(p).sum()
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
    return Sample(observed, _marginals(p), marginals(observed))


def stage_one(key: Array, p: Distribution, draws: ArrayLike) -> Marginals:
    """The empirical marginals of ``draws`` draws, in a time that does not grow with it.

    For product marginals it is O(n1 + n2). Float32 counts a million draws; with x64
    the limit is 1e13. A traced ``draws`` beyond the limit gives NaN.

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
    total = _rounded("draws", draws, limit)
    sides = _marginals(p)
    if _is_product(p):
        counts = Marginals(
            *(
                _multinomial(key, side.astype(dtype), jnp.minimum(total, limit))
                for key, side in zip(jax.random.split(key), sides, strict=True)
            )
        )
    else:
        cells = as_float(p).astype(dtype)
        drawn = _multinomial(key, cells.ravel(), jnp.minimum(total, limit))
        counts = marginals(drawn.reshape(cells.shape))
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
    mass = [jnp.pad(p, (0, size - p.size))]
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
    return jax.lax.scan(halve, counts, steps)[0][: p.size]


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


def _is_product(p: Distribution) -> bool:
    return isinstance(p, Marginals)


def _marginals(p: Distribution) -> Marginals:
    return normalised(p) if isinstance(p, Marginals) else marginals(p)


def _rounded(name: str, count: ArrayLike, limit: float) -> Array:
    # A Python integer may be too large for JAX's.
    count = float(count) if isinstance(count, int) else count
    check_number(name, count, at_most=limit)
    return jnp.round(as_float(count))
