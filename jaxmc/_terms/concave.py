"""Concave penalties, which shrink large singular values less than small ones."""

import dataclasses
from typing import ClassVar

from jax import Array

from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import check_number, concrete
from jaxmc._numerics.settings import under_core_settings
from jaxmc._terms.penalty import Penalty


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Log(Penalty):
    """φ(s) = c · log(1 + s/c), for the ``scale`` c. It tends to s as c grows.

    A singular value of size c is shrunk half as much as by the nuclear norm.

    Example:
        >>> float(jaxmc.penalties.Log(2.0).slope(6.0))
        0.25
    """

    scale: Array | float
    suits_numpy: ClassVar[bool] = True

    def value(self, s: Array) -> Array:
        return self.scale * xp.log1p(s / self.scale)

    def slope(self, s: Array) -> Array:
        return self.scale / (self.scale + s)

    def curvature(self, s: Array) -> Array:
        return -self.slope(s) / (self.scale + s)

    def _check(self, shape: tuple[int, int]) -> None:
        check_number("The log penalty's scale", self.scale, positive=True)

    def _is_valid(self) -> Array:
        return xp.asarray(self.scale > 0)


@under_core_settings
@dataclasses.dataclass(frozen=True)
class MCP(Penalty):
    """The minimax concave penalty: s − s²/(2c) up to the ``threshold`` c, then c/2.

    A singular value above c is not shrunk at all.

    Example:
        >>> float(jaxmc.penalties.MCP(2.0).value(5.0))
        1.0
    """

    threshold: Array | float
    suits_numpy: ClassVar[bool] = True

    def value(self, s: Array) -> Array:
        s = xp.minimum(s, self.threshold)
        return s * (1 - s / self.threshold / 2)

    def slope(self, s: Array) -> Array:
        return xp.maximum(1 - s / self.threshold, 0)

    def curvature(self, s: Array) -> Array:
        return xp.where(s < self.threshold, -1 / self.threshold, 0)

    def _check(self, shape: tuple[int, int]) -> None:
        check_number("MCP's threshold", self.threshold, positive=True)

    def _is_valid(self) -> Array:
        return xp.asarray(self.threshold > 0)


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Truncated(Penalty):
    """The nuclear norm without the ``rank`` largest singular values, which go free.

    Example:
        >>> print(jaxmc.penalties.Truncated(1).value(jnp.array([3.0, 2.0, 1.0])))
        [0. 2. 1.]
    """

    rank: Array | int
    suits_numpy: ClassVar[bool] = True

    def value(self, s: Array) -> Array:
        return s * self.slope(s)

    def slope(self, s: Array) -> Array:
        return (xp.arange(len(s)) >= self.rank).astype(s.dtype)

    def curvature(self, s: Array) -> Array:
        return xp.zeros_like(s)

    def _check(self, shape: tuple[int, int]) -> None:
        check_number("The truncated penalty's rank", self.rank)
        rank = concrete(self.rank)
        if rank is not None and (rank % 1 or rank >= min(shape)):
            raise ValueError(
                "The truncated penalty's rank must be a whole number below the "
                f"matrix's shorter side, {min(shape)}, but is {rank}."
            )

    def _is_valid(self) -> Array:
        return xp.asarray((self.rank >= 0) & (self.rank % 1 == 0))
