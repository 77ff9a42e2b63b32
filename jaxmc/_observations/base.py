"""Observations as users see them, and the checks of their values."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._host.warnings import warn
from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import concrete, first
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.layout import Layout

# Values that span fewer rounding steps get a warning. More would warn of milder losses.
_LEAST_STEPS = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Observations(Layout):
    """What is known of a matrix: from `observe`, `observe_entries` or `observe_linear`.

    Attributes:
        values: A matrix on the dense layout; otherwise a vector in the order in
            which the entries or measurements were given. Zero where not observed.
        observed: True where ``values`` holds an observation.
        shape: The shape of the whole matrix.
        count: The number of observed cells, q.

    `jax.vmap` returns a stack of observations, whose arrays have leading axes. Its
    ``count`` has those axes too. To solve or split its members, use `jax.vmap` again.
    """

    # The axes of ``values`` in one member of a stack.
    cell_axes: ClassVar[int] = 1

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes of a stack; empty for the observations of one matrix."""
        return self.values.shape[: -self.cell_axes]

    @property
    @program(is_small=True)
    def count(self) -> Array:
        return xp.sum(self.observed, axis=tuple(range(-self.cell_axes, 0)))

    @core_settings
    def with_values(self, values: ArrayLike) -> Self:
        """The same cells with other values. Traceable; unobserved ones are unread."""
        result = self.replace(values=self.as_cells("values", values))
        check_finite(result)
        if np.shape(values) == self.observed.shape:
            warn_of_rounding(values, self.observed)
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
        """The values that a matrix would show, also where nothing is observed."""

    def scatter(self, cells: Array) -> Array:
        """The matrix that holds ``cells`` where observed: the adjoint of `gather`."""
        zeros = xp.zeros(self.shape, cells.dtype)
        return jax.vjp(self.gather, zeros)[1](self.restrict(cells))[0]


@program(is_small=True)
def _restricted(observed: Array, cells: Array) -> Array:
    return xp.where(observed, cells, 0)


def warn_of_rounding(given: Any, observed: Any = True) -> None:
    """If float64 data lose their variation on the way to JAX's float32."""
    if jax.dtypes.canonicalize_dtype(float) == np.float64 or isinstance(
        given, jax.Array
    ):
        return
    if (values := concrete(given)) is None or (mask := concrete(observed)) is None:
        return
    if values.dtype.kind not in "fiu" or values.dtype.itemsize < 8:
        return
    values = values[mask & np.isfinite(values)]
    if not values.size:
        return
    low, high, limits = float(values.min()), float(values.max()), np.finfo(np.float32)
    step = max(float(limits.eps) * max(-low, high), float(limits.tiny))
    if 0 < high - low < _LEAST_STEPS * step or 0 < max(-low, high) < step * 2:
        warn(
            f"These values lie from {low:.10g} to {high:.10g}, where float32 rounds to "
            f"steps of up to {step:.1g}, so they lose their variation. Centre and "
            'scale them first, or call jax.config.update("jax_enable_x64", True).'
        )


def check_finite(obs: Observations) -> None:
    values = concrete(obs.values)
    if values is not None and (bad := ~np.isfinite(values)).any():
        raise ValueError(
            f"Observed values must be finite in {values.dtype}, but "
            f"{obs.describe(first(bad))} is {values[first(bad)]} "
            f"({bad.sum()} in all). Correct it, or leave it unobserved."
        )


def check_values(obs: Observations) -> None:
    """Require at least one observed value, and that all are finite."""
    check_finite(obs)
    observed = concrete(obs.observed)
    if observed is not None and not observed.any():
        raise ValueError("There are no observations: at least one is needed.")


def check_single(obs: object) -> None:
    """Require the observations of one matrix, and not a stack of them."""
    if not isinstance(obs, Observations):
        raise TypeError(
            f"Expected observations, but got {type(obs).__name__}. "
            "Make them with jaxmc.observe or jaxmc.observe_entries."
        )
    if obs.stack_shape:
        raise ValueError(
            "Expected the observations of one matrix, but got a stack of shape "
            f"{obs.stack_shape}. Use jax.vmap to run over its members."
        )


def checked_observations(obs: Observations) -> Observations:
    check_single(obs)
    check_values(obs)
    return obs
