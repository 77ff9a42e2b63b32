"""Observations that are linear measurements of a matrix, and not its cells."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics import lanczos
from jaxmc._numerics.arrays import as_float, divide, fixed_noise, norm
from jaxmc._numerics.checks import concrete, static_shape
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.base import (
    Observations,
    checked_observations,
    warn_of_rounding,
)
from jaxmc._observations.dense import DenseObservations
from jaxmc._observations.layout import Layout

Operator = Callable[[Array], Array]

# The random signs that estimate a function's squares. Those only set the solvers' step
# sizes, so more would save a few steps, at two calls of the function each.
_PROBES = 64
# Over the norm that Lanczos finds from below. A step longer than its inverse diverges.
_NORM_MARGIN = 1.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LinearObservations(Observations):
    """The values ⟨A_k, X⟩."""

    _operator: Operator = dataclasses.field(repr=False)  # a pytree
    _squared_lengths: Array = dataclasses.field(repr=False)  # ‖A_k‖²
    _coverage: Array = dataclasses.field(repr=False)  # the sum of A_k², cell by cell
    _is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    holds_cells: ClassVar[bool] = False
    suits_numpy: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, int]:
        return self._coverage.shape[-2], self._coverage.shape[-1]

    def describe(self, index: tuple[int, ...]) -> str:
        return f"measurement {index[-1]}"

    def transpose(self) -> Self:
        flipped, coverage = not self._is_transposed, self._coverage.mT
        return dataclasses.replace(self, _is_transposed=flipped, _coverage=coverage)

    def gather(self, matrix: Array) -> Array:
        matrix = matrix.astype(self._coverage.dtype)
        values = self._operator(matrix.T if self._is_transposed else matrix)
        return values.astype(self.values.dtype)

    def scatter(self, cells: Array) -> Array:
        adjoint = jax.vjp(self.gather, jnp.zeros_like(self._coverage))[1]
        return adjoint(self.restrict(cells))[0].astype(cells.dtype)

    def on_cells(self, cells: Array) -> tuple[Layout, Array]:
        return self._whole(self.scatter(cells))

    def least_matrix(self, cells: Array) -> tuple[Layout, Array]:
        """It is exact if the A_k are orthogonal."""
        return self.on_cells(divide(cells, self._squared_lengths))

    def squared_on_cells(self, cells: Array) -> tuple[Layout, Array]:
        """It is exact if the cells are all equal."""
        mean = divide(cells @ self._squared_lengths, self._squared_lengths.sum())
        return self._whole((mean * self._coverage).astype(cells.dtype))

    def line_counts(self) -> tuple[Array, Array]:
        """The measurements, shared among the lines by the squares of their entries."""
        shares = divide(self._coverage, self._coverage.sum()).astype(self.values.dtype)
        counts = shares * self.observed.sum(dtype=shares.dtype)
        return counts.sum(axis=1), counts.sum(axis=0)

    def term_sizes(self, left: Array, right: Array) -> Array:
        """Terms of one sign add up, and others wander by the root of their number."""
        sizes = left @ right.T
        return abs(self.gather(sizes)) + jnp.sqrt(self._squared_lengths) * sizes.max()

    def norm_under(self, row: Array, col: Array) -> Array:
        unit = self.contraction(row, col, jnp.ones((), row.dtype))[0]

        def normal(x: Array) -> Array:
            return unit.scatter(unit.gather(x.reshape(self.shape))).ravel()

        start = fixed_noise((self._coverage.size,), self.values.dtype)
        return _NORM_MARGIN * jnp.sqrt(lanczos.top_eigenpair(normal, start, 1)[0])

    def contraction(
        self, row: Array, col: Array, norm: Array | None
    ) -> tuple[Self, Array]:
        assert norm is not None
        w = divide(1, jnp.sqrt(self._squared_lengths) * norm).astype(row.dtype)
        operator = Partial(_between, self, w, divide(1, row[:, None] * col))
        return dataclasses.replace(self, _operator=operator, _is_transposed=False), w

    def sample(self, left: Array, right: Array) -> Array:
        return self.gather(left @ right.T)

    def outer_sum(self, row: Array, col: Array) -> Array:
        return self.gather(row[:, None] + col)

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self.scatter(cells) @ thin

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self.scatter(cells).T @ thin

    def gram(self, cells: Array) -> Array:
        layout, matrix = self.on_cells(cells)
        return layout.gram(matrix)

    def row_sums(self, cells: Array) -> Array:
        return self.scatter(cells).sum(axis=1)

    def col_sums(self, cells: Array) -> Array:
        return self.scatter(cells).sum(axis=0)

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        raise ValueError(
            "This needs observed cells, but linear measurements lie in no row or "
            "column. Use jaxmc.observe or jaxmc.observe_entries."
        )

    def _whole(self, matrix: Array) -> tuple[Layout, Array]:
        return DenseObservations(matrix, jnp.ones(self.shape, bool)), matrix


def _between(obs: Observations, w: Array, scales: Array, y: Array) -> Array:
    return w * obs.gather(scales * y)


@core_settings
def observe_linear(
    operator: ArrayLike | Operator,
    values: ArrayLike,
    shape: tuple[int, int] | None = None,
) -> Observations:
    """Observations of q linear measurements of a matrix. Traceable.

    Every solver takes them, with weights, losses and penalties, but without offsets or
    features. Its residual r is then ``values`` less the measurements of X.

    Args:
        operator: An array of shape (q, n1, n2), whose matrix k gives the measurement
            ``(operator[k] * X).sum()``. Or a linear function in JAX from X to a real
            vector, whose adjoint JAX finds. A solver compiles anew for each call with
            a function, unless that is a `jax.tree_util.Partial`.
        values: The q measurements.
        shape: That of X. An array's own shape tells it.

    Example:
        >>> operator = jax.random.normal(jax.random.key(0), (30, 6, 6))
        >>> obs = jaxmc.observe_linear(operator, operator.sum(axis=(1, 2)), (6, 6))
        >>> round(float(jaxmc.solve_exact(obs).predict(2, 3)), 2)
        1.0
    """
    warn_of_rounding(values)
    values = as_float(values)
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"The values must be a vector that is not empty, but have shape "
            f"{values.shape}. Use jax.vmap for a stack of them."
        )
    if callable(operator):
        function, lengths, coverage = _of_function(operator, values, shape)
    else:
        function, lengths, coverage = _of_array(operator, values, shape)
    observed = jax.device_put(np.ones(values.shape, bool))
    obs = LinearObservations(values, observed, function, lengths, coverage)
    known = concrete(lengths)
    if known is not None and not (np.isfinite(known).all() and known.any()):
        raise ValueError(
            f"The operator must be finite and not all zero, and so must its squares in "
            f"{values.dtype}."
        )
    return checked_observations(obs)


def _of_array(
    operator: ArrayLike, values: Array, shape: tuple[int, int] | None
) -> tuple[Operator, Array, Array]:
    array = as_float(operator).astype(values.dtype)
    wanted = array.shape[1:] if shape is None else static_shape(shape)
    if array.ndim != 3 or array.shape != (len(values), *wanted):
        sides = ("n1", "n2") if shape is None else wanted
        raise ValueError(
            f"For {len(values)} values the operator must have shape ({len(values)}, "
            f"{sides[0]}, {sides[1]}), but has shape {array.shape}."
        )
    rows, lengths, coverage = _rows_and_squares(array)
    return Partial(_times_rows, rows), lengths, coverage


@program(is_small=True)
def _rows_and_squares(array: Array) -> tuple[Array, Array, Array]:
    squares = jax.lax.stop_gradient(array) ** 2
    return array.reshape(len(array), -1), squares.sum((1, 2)), squares.sum(0)


def _times_rows(rows: Array, x: Array) -> Array:
    return rows @ x.ravel()


def _of_function(
    operator: Operator, values: Array, shape: tuple[int, int] | None
) -> tuple[Operator, Array, Array]:
    if shape is None:
        raise ValueError("An operator that is a function needs the matrix's shape.")
    matrix = jax.ShapeDtypeStruct(static_shape(shape), values.dtype)
    traced, image = jax.make_jaxpr(operator, return_shape=True)(matrix)
    if getattr(image, "shape", None) != values.shape:
        raise ValueError(
            f"The operator must return a vector of shape {values.shape}, as the values "
            f"are, but returns {jax.tree.map(np.shape, image)}."
        )
    if jnp.iscomplexobj(image):
        raise TypeError(
            "The operator returns complex numbers. Concatenate their real and "
            "imaginary parts, and those of the values."
        )
    if not isinstance(operator, Partial):
        # What it closes over becomes leaves, so that it has derivatives in those.
        operator = Partial(functools.partial(_evaluated, traced.jaxpr), traced.consts)
    lengths, coverage, is_linear = _probed(
        jax.lax.stop_gradient(operator), matrix.shape, values.dtype
    )
    if (known := concrete(is_linear)) is not None and not known:
        raise ValueError(
            "The operator is not linear: it must take a sum of matrices to the sum of "
            "their measurements, and zero to zero. Take any constant off the values."
        )
    # Under jit, this gives the status of invalid input.
    return operator, lengths, jnp.where(is_linear, coverage, jnp.nan)


def _evaluated(jaxpr: Jaxpr, constants: list[Array], x: Array) -> Array:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(x)[0]


@program("shape", "dtype", is_small=True)
def _probed(
    operator: Operator, shape: tuple[int, int], dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    """Estimate ‖A_k‖² and the coverage, and test whether the operator is linear."""

    def measure(x: Array) -> Array:
        return operator(x).astype(dtype)

    at_zero, adjoint = jax.vjp(measure, jnp.zeros(shape, dtype))

    def add_probe(sums: tuple[Array, Array], key: Array) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        x = jax.random.rademacher(keys[0], shape, dtype)
        y = jax.random.rademacher(keys[1], at_zero.shape, dtype)
        image, (back,) = measure(x), adjoint(y)
        # A linear map is its own derivative, whatever the size of its argument.
        z = x * jnp.exp(3 * jax.random.normal(keys[1], (), dtype)) + fixed
        value, derivative = measure(z), jax.jvp(measure, (0 * z,), (z,))[1]
        is_near = norm(value - derivative) <= jnp.finfo(dtype).eps ** 0.5 * norm(value)
        return (sums[0] + image**2, sums[1] + back**2), is_near

    fixed, zeros = fixed_noise(shape, dtype), (0 * at_zero, jnp.zeros(shape, dtype))
    keys = jax.random.split(jax.random.key(0), _PROBES)
    (lengths, coverage), is_near = jax.lax.scan(add_probe, zeros, keys)
    return lengths / _PROBES, coverage / _PROBES, is_near.all() & ~at_zero.any()
