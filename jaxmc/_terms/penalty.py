"""The penalty Σ φ(sᵢ) on the singular values of Y, and what it owes the core."""

import abc
import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import as_float, divide, places
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.pytrees import register_attributes
from jaxmc._numerics.settings import under_core_settings
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights
from jaxmc._terms.spectral import Matrix, Products


class Penalty(abc.ABC):
    """The base of all penalties. A penalty of your own needs only `value`.

    The penalty is λ Σ φ(sᵢ), over the singular values of RXC. φ must be concave and
    never falling, zero at zero, and have a finite, positive slope there. Each method
    takes the largest singular values in descending order, perhaps followed by zeros,
    and returns a number for each. That number may depend on the value's place, but not
    on the other values. A subclass is a pytree by itself: its attributes must be
    numbers or arrays, and they can be traced and differentiated.

    Example:
        >>> class Saturating(jaxmc.penalties.Penalty):
        ...     def value(self, s):
        ...         return s / (1 + s)
        >>> obs = jaxmc.observe(jnp.diag(jnp.array([9.0, 0.5])))
        >>> sol = jaxmc.solve_penalized(obs, 1.0, penalty=Saturating())
        >>> [round(value, 2) for value in sol.singular_values.tolist()]
        [8.99, 0.0]
    """

    # Whether φ(s) is s. Only then is the problem convex, and has a gap.
    is_linear: ClassVar[bool] = False
    # Whether it is written in `xp`. A subclass does not inherit this.
    suits_numpy: ClassVar[bool] = False
    # Whether it confines Y to symmetric matrices, which leaves no room for features.
    is_symmetric: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_attributes(cls)
        cls.suits_numpy = vars(cls).get("suits_numpy", False)
        cls.is_linear = vars(cls).get("is_linear", False)

    @abc.abstractmethod
    def value(self, s: Array) -> Array:
        """φ(s)."""

    def slope(self, s: Array) -> Array:
        """φ′(s), the share of λ by which s is shrunk; by default from `jax.grad`."""
        return jax.grad(lambda s: self.value(s).sum())(s)

    def curvature(self, s: Array) -> Array:
        """φ″(s); by default from `jax.grad`."""
        return jax.grad(lambda s: self.slope(s).sum())(s)

    def _check(self, shape: tuple[int, int]) -> None:  # noqa: B027
        """Raise on bad concrete parameters, or on a matrix that it cannot take."""

    def _is_valid(self) -> Array:
        return xp.array(True)

    def _slopes(self, values: Array) -> Array | float:
        """Return `slope` at singular values that stand in any order."""
        if self.is_linear:
            return 1.0
        order = places(values)[:, None] == xp.arange(len(values))
        slopes = self.slope(xp.where(order, values[:, None], 0).sum(axis=0))
        return xp.where(order, slopes, 0).sum(axis=1)

    def _column_slopes(self, left: Array) -> Array | float:
        """Return `_slopes` at the lengths of the columns."""
        return 1.0 if self.is_linear else self._slopes(xp.linalg.norm(left, axis=0))

    def _slope_at_zero(self, obs: Observations) -> Array | float:
        """Return what λ is multiplied by for a singular value that is to enter."""
        if self.is_linear:
            return 1.0
        zeros = xp.zeros(min(obs.shape), obs.values.dtype)
        return stop_gradient(self.slope(zeros).max())

    def _in_units(self, unit: Array, slope: Array | float) -> "Penalty":
        """Return the penalty of Y / unit, over this unit and this slope."""
        return self if self.is_linear else _InUnits(self, unit, slope, 1.0)

    def _bent_by(self, share: Array | None) -> "Penalty":
        """Return a standard penalty that lies this share of the way from s to φ."""
        return self

    def _with_tangent(self, matrix: Matrix, left: Array, basis: Array) -> Matrix:
        """Add U diag(1 − φ′) Vᵀ to the matrix of a multiplier, for Y = left @ basis.T.

        Y is stationary if the sum is a subgradient of the nuclear norm. Beyond Y's
        rank, U holds the directions in which the multiplier would raise it.
        """
        if self.is_linear:
            return matrix
        values = xp.linalg.norm(left, axis=0)
        u = xp.where(values > 0, left, matrix.times(basis))
        added = u * divide(1 - self._slopes(values), xp.linalg.norm(u, axis=0))
        return matrix._replace(products=_WithLowRank(matrix.products, added, basis))

    def _tangent_gain(self, left: Array) -> Array | float:
        """Return the inner product of Y with what `_with_tangent` adds."""
        if self.is_linear:
            return 0.0
        values = xp.linalg.norm(left, axis=0)
        return xp.sum((1 - self._slopes(values)) * values)

    # A symmetric penalty overrides the last four.

    def _weights(self, weights: Weights) -> Weights:
        """Return the weights that it uses, given the caller's."""
        return weights

    def _tied(self, row: Array, col: Array) -> tuple[Array, Array]:
        """Project changes of the two factors, or sums by line, on those allowed."""
        return row, col

    def _left(self, left: Array, basis: Array) -> Array:
        """Return the allowed left factor whose columns are as long as these."""
        return left

    def _dual_matrix(self, matrix: Matrix, shift: Array | float | None) -> Matrix:
        """Return the matrix whose leading singular vectors are those that may enter.

        ``shift`` is that of a like matrix, or None to find one.
        """
        return matrix


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Nuclear(Penalty):
    """φ(s) = s, the default. It is convex, and shrinks every singular value alike.

    Example:
        >>> float(jaxmc.penalties.Nuclear().value(3.0))
        3.0
    """

    is_linear: ClassVar[bool] = True
    suits_numpy: ClassVar[bool] = True

    def value(self, s: Array) -> Array:
        return s


@dataclasses.dataclass(frozen=True)
class _InUnits(Penalty):
    """A penalty for the standard problem, in which its slope at zero is 1."""

    penalty: Penalty
    unit: Array
    slope_unit: Array | float
    share: Array | float

    def value(self, s: Array) -> Array:
        return self.penalty.value(self.unit * s) / self.unit / self.slope_unit

    def slope(self, s: Array) -> Array:
        slope = self.penalty.slope(self.unit * s) / self.slope_unit
        return self.share * slope + (1 - self.share)

    def curvature(self, s: Array) -> Array:
        return self.penalty.curvature(self.unit * s) * self.unit / self.slope_unit

    def _bent_by(self, share: Array | None) -> Penalty:
        return self if share is None else dataclasses.replace(self, share=share)


@dataclasses.dataclass(frozen=True, eq=False)
class _WithLowRank:
    """The products of S + left @ basis.T, for a second term of norm at most 1."""

    products: Products
    left: Array
    basis: Array

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self.products.matmul(cells, thin) + self.left @ (self.basis.T @ thin)

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self.products.rmatmul(cells, thin) + self.basis @ (self.left.T @ thin)

    @property
    def shape(self) -> tuple[int, int]:
        return self.products.shape

    def gram(self, cells: Array) -> None:
        """Nothing is proved of a concave penalty, so the quicker test will do."""

    def ceiling(self, cells: Array) -> Array:
        return self.products.ceiling(cells) + 1


def checked_penalty(penalty: object, obs: Observations) -> Penalty:
    """Return the penalty in the dtype of ``obs``. Faults in a concrete one raise."""
    if penalty is None:
        return Nuclear()
    if not isinstance(penalty, Penalty):
        raise TypeError(
            "penalty must be an instance such as jaxmc.penalties.Log(1.0), or of your "
            f"own subclass of jaxmc.penalties.Penalty, but is {penalty!r}."
        )
    penalty._check(obs.shape)
    cast = jax.tree.map(lambda x: as_float(x).astype(obs.values.dtype), penalty)
    if not cast.suits_numpy:  # a user's own
        _check_shape_at_zero(cast, obs)
    return cast


def _check_shape_at_zero(penalty: Penalty, obs: Observations) -> None:
    zeros, name = xp.zeros(min(obs.shape), obs.values.dtype), type(penalty).__name__
    if np.shape(value := penalty.value(zeros)) != zeros.shape:
        raise ValueError(
            f"{name}.value must return a number for each singular value, but gave "
            f"shape {np.shape(value)} for {len(zeros)} of them. Leave the sum to jaxmc."
        )
    if (known := concrete(value)) is not None and known.any():
        raise ValueError(f"{name}.value must be 0 at 0, but is {known[-1]:g} there.")
    slope = concrete(penalty._slope_at_zero(obs))
    if slope is not None and not 0 < slope < np.inf:
        raise ValueError(
            f"{name} must have a finite, positive slope at 0, but has {slope:g}. For a "
            "power below 1, take (s + c) ** p - c ** p with a small c."
        )
