"""Observations as users see them, and the checks of their values."""

import abc
import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import concrete, first
from jaxmc._numerics.programs import program
from jaxmc._observations.layout import Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Observations(Layout):
    """The observed cells of a matrix, from `observe` or `observe_entries`.

    Attributes:
        values: A matrix on the dense layout; on the sparse one, a vector in the
            order in which the entries were given. Zero where not observed.
        observed: True where ``values`` holds an observation.
        shape: The shape of the whole matrix.
        count: The number of observed cells, q.
    """

    def with_values(self, values: ArrayLike) -> Self:
        """The same cells with other values. Traceable; unobserved ones are unread."""
        result = self.replace(values=self.as_cells("values", values))
        check_finite(result)
        return result

    def as_cells(self, name: str, cells: ArrayLike) -> Array:
        cells = as_float(cells)
        if cells.shape != self.observed.shape:
            raise ValueError(
                f"The {name} have shape {cells.shape}, but these observations "
                f"need shape {self.observed.shape}."
            )
        return _restricted(self.observed, cells)

    @abc.abstractmethod
    def describe(self, index: tuple[int, ...]) -> str:
        """Name, for a message, the cell at an index into ``values``."""

    @abc.abstractmethod
    def transpose(self) -> Self:
        """The observations of the transposed matrix; ``cells.T`` goes with them."""

    @abc.abstractmethod
    def gather(self, matrix: Array) -> Array:
        """``matrix`` at the cells, not yet restricted to the observed ones."""


@program(is_small=True)
def _restricted(observed: Array, cells: Array) -> Array:
    return jnp.where(observed, cells, 0)


def check_finite(obs: Observations) -> None:
    values = concrete(obs.values)
    if values is not None and (bad := ~np.isfinite(values)).any():
        raise ValueError(
            f"Observed values must be finite in {values.dtype}, but "
            f"{obs.describe(first(bad))} is {values[first(bad)]} "
            f"({bad.sum()} in all). Correct it, or leave it unobserved."
        )


def checked_observations(obs: Any) -> Observations:
    if not isinstance(obs, Observations):
        raise TypeError(
            f"Expected observations, but got {type(obs).__name__}. "
            "Make them with jaxmc.observe or jaxmc.observe_entries."
        )
    check_finite(obs)
    observed = concrete(obs.observed)
    if observed is not None and not observed.any():
        raise ValueError("There are no observations: at least one is needed.")
    return obs
