"""The features of the rows and of the columns, as users give them, and their checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import as_float, is_float
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import concrete
from jaxmc._observations import Observations
from jaxmc._terms.blocks import Block, DenseBlock


class Features(NamedTuple):
    """What is known about the rows and about the columns, besides their values.

    Each side is None, an array with one row of features for each of its lines, a block
    from `jaxmc.features`, or a tuple of those. Lines with similar features share their
    factors and offsets, the more so the larger the features are. They may be traced.

    Example:
        >>> obs = jaxmc.observe([[2.0, 2.0], [float("nan"), float("nan")]])
        >>> alike = jaxmc.Features(row=jnp.full((2, 1), 3.0))
        >>> sol = jaxmc.solve_penalized(obs, 0.01, features=alike)
        >>> round(float(sol.predict(1, 0)), 1)  # from the first row
        1.8
    """

    row: Any = None
    col: Any = None


FeaturesLike = Features | Callable[[Observations], Features] | None
NO_FEATURES = Features((), ())


class Coefficients(NamedTuple):
    """Of the features, with a row for each. None on a side that has no features."""

    left: Array | None = None
    right: Array | None = None
    row_offsets: Array | None = None
    col_offsets: Array | None = None


def checked_features(features: FeaturesLike, obs: Observations) -> Features:
    """With a tuple of blocks on each side, in the dtype of ``obs``."""
    if features is None:
        return NO_FEATURES
    given = features(obs) if callable(features) else features
    if not isinstance(given, Features):
        raise TypeError(
            "features must be a jaxmc.Features(row=..., col=...), but is a "
            f"{type(given).__name__}."
        )
    return Features(
        *(
            checked_blocks(name, side, size, obs.values.dtype)
            for name, side, size in zip(
                ("row", "column"), given, obs.shape, strict=True
            )
        )
    )


def checked_blocks(name: str, side: Any, size: int, dtype: Any) -> tuple[Block, ...]:
    return tuple(_checked(name, block, size, dtype) for block in _flattened(side))


def feature_counts(features: Features) -> tuple[int, int]:
    row, col = (sum(block.shape[1] for block in side) for side in features)
    return row, col


def _flattened(side: Any) -> list[Any]:
    if isinstance(side, Features):
        raise TypeError(
            "A side of Features holds a whole Features. Pass its .row or its .col."
        )
    if isinstance(side, tuple):
        return [block for part in side for block in _flattened(part)]
    return [] if side is None else [side]


def _checked(name: str, block: Any, size: int, dtype: Any) -> Block:
    if not isinstance(block, Block):
        if hasattr(block, "tocoo"):
            raise TypeError(
                f"The {name} features are a scipy sparse matrix. Wrap it in "
                "jaxmc.features.sparse."
            )
        matrix = as_float(block)
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise ValueError(
                f"The {name} features must be a matrix with at least one column, but "
                f"have shape {matrix.shape}. For a single feature, pass x[:, None]."
            )
        block = DenseBlock(matrix)
    if block.shape[0] != size:
        raise ValueError(
            f"The {name} features have length {block.shape[0]}, but the matrix has "
            f"{size} {name}s. Give one row of features for each, in the same order."
        )
    block = jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, block)
    for leaf in filter(is_float, jax.tree.leaves(block)):
        if (known := concrete(leaf)) is not None and not np.isfinite(known).all():
            raise ValueError(
                f"The {name} features must be finite in {xp.dtype(dtype)}. Fill their "
                "holes, for example with each feature's mean."
            )
    return block
