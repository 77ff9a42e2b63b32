"""What both layouts of observations offer."""

import abc
import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._arrays import as_float
from jaxmc._checks import concrete, first


@dataclasses.dataclass(frozen=True, eq=False)
class Observations(abc.ABC):
    """The observed cells of a matrix, from `observe` or `observe_entries`.

    Attributes:
        values: A matrix on the dense layout; on the sparse one, a vector in the
            order in which the entries were given. Zero where not observed.
        observed: True where ``values`` holds an observation.
        shape: The shape of the whole matrix.
        count: The number of observed cells, q.
    """

    # The methods with an underscore are what the solvers are written in. Their
    # `cells` are arrays shaped like `values`, and zero where not observed.

    values: Array
    observed: Array

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def count(self) -> Array:
        return jnp.sum(self.observed)

    def with_values(self, values: ArrayLike) -> Self:
        """The same cells with other values. Traceable; unobserved ones are unread."""
        values = as_float(values)
        if values.shape != self.observed.shape:
            raise ValueError(
                f"The values have shape {values.shape}, but these observations "
                f"need shape {self.observed.shape}."
            )
        result = self._replace(values=self._restrict(values))
        result._check_finite()
        return result

    def _replace(self, **changes: Array) -> Self:
        return dataclasses.replace(self, **changes)

    def _subset(self, keep: Array) -> Self:
        keep = keep & self.observed
        return self._replace(values=jnp.where(keep, self.values, 0), observed=keep)

    def _restrict(self, cells: Array) -> Array:
        return jnp.where(self.observed, cells, 0)

    def _counts(self) -> tuple[Array, Array]:
        """The number of observed cells in each row and in each column."""
        ones = self.observed.astype(self.values.dtype)
        return self._row_sums(ones), self._col_sums(ones)

    def _check_finite(self) -> None:
        values = concrete(self.values)
        if values is not None and (bad := ~np.isfinite(values)).any():
            raise ValueError(
                f"Observed values must be finite in {values.dtype}, but "
                f"{self._describe(first(bad))} is {values[first(bad)]} "
                f"({bad.sum()} in all). Correct it, or leave it unobserved."
            )

    def _check(self) -> None:
        self._check_finite()
        observed = concrete(self.observed)
        if observed is not None and not observed.any():
            raise ValueError("There are no observations: at least one is needed.")

    @abc.abstractmethod
    def _describe(self, index: tuple[int, ...]) -> str:
        """Name, for a message, the cell at an index into ``values``."""

    @abc.abstractmethod
    def _transpose(self) -> Self:
        """The observations of the transposed matrix; ``cells.T`` goes with them."""

    @abc.abstractmethod
    def _spread(self, row: Array, col: Array) -> tuple[Array, Array]:
        """``row[i]`` and ``col[j]`` at each cell (i, j), ready to broadcast."""

    @abc.abstractmethod
    def _gather(self, matrix: Array) -> Array:
        """``matrix`` at the cells, not yet restricted to the observed ones."""

    @abc.abstractmethod
    def _sample(self, left: Array, right: Array) -> Array:
        """``_gather(left @ right.T)``."""

    @abc.abstractmethod
    def _matmul(self, cells: Array, thin: Array) -> Array:
        """``S @ thin``, where S is the matrix that holds ``cells``."""

    @abc.abstractmethod
    def _rmatmul(self, cells: Array, thin: Array) -> Array:
        """``S.T @ thin``."""

    @abc.abstractmethod
    def _gram(self, cells: Array) -> Array:
        """``S.T @ S``."""

    @abc.abstractmethod
    def _row_sums(self, cells: Array) -> Array: ...

    @abc.abstractmethod
    def _col_sums(self, cells: Array) -> Array: ...
