"""A user's solver, which sees the problem as it was stated, and its adapter."""

import abc
import dataclasses
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.linalg import as_factors, factored_svd
from jaxmc._numerics.loops import fori_loop
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._problems.units import Units
from jaxmc._solvers import algorithm
from jaxmc._solvers.algorithm import Algorithm, Progress, primal_distance
from jaxmc._terms.offsets import Offsets

State = TypeVar("State")
Estimate = Array | tuple[Array, Array]

# Between two readings of the pair, each of which takes an SVD. More steps would share
# its cost, and run further past the tolerance.
_STEPS_PER_ROUND = 10


class Pair(NamedTuple):
    """What `Solver.pair` returns.

    Attributes:
        x: The matrix X, or thin factors ``(left, right)`` of ``left @ right.T``.
        dual: A dual point, shaped like ``obs.values``, times any positive number. The
            exact problem needs one, and the others take the residual by default.
        offsets: ``(mean, row_offsets, col_offsets)``, if the problem has offsets.
    """

    x: Estimate
    dual: Array | None = None
    offsets: tuple[Array, Array, Array] | None = None


class Solver(abc.ABC, Generic[State]):
    """The base of a solver of your own, for ``solver=``. It needs `init` and `step`.

    jaxmc repeats the step until it has proved the gap, and gives the solution its
    status and its derivative. The methods are traced, and see the `Problem` as it was
    stated, which must have no features. A subclass is a pytree by itself. Attributes
    that hold floats or arrays are traced, and the others must be hashable.

    Example:
        >>> class Proximal(jaxmc.solvers.Solver):
        ...     def init(self, problem, start):
        ...         return start.to_dense()
        ...
        ...     def step(self, problem, x):
        ...         return jaxmc.proximal_step(x, problem.obs, problem.lam)
        >>> obs = jaxmc.observe(jnp.ones((2, 2)))
        >>> sol = jaxmc.solve_penalized(obs, 1.0, solver=Proximal())
        >>> bool(sol.converged), round(float(sol.predict(0, 0)), 3)
        (True, 0.5)
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    @abc.abstractmethod
    def init(self, problem: Problem, start: Solution) -> State:
        """The first state, any pytree. ``start`` is the caller's ``init``, or X = 0."""

    @abc.abstractmethod
    def step(self, problem: Problem, state: State) -> State:
        """The state after one step."""

    def pair(self, problem: Problem, state: State) -> Pair:
        """The `Pair` to certify. By default the state is X, or its two factors."""
        return Pair(state)  # type: ignore[arg-type]


def _flatten(solver: Solver) -> tuple[list, tuple]:
    attributes = dict(vars(solver))
    # JAX flattens copies that hold placeholders, so a copy keeps its traced names.
    traced = attributes.pop("_traced", None)
    if traced is None:
        traced = tuple(name for name, x in attributes.items() if _holds_floats(x))
    leaves = [attributes.pop(name) for name in traced]
    return leaves, (type(solver), traced, tuple(attributes.items()))


def _holds_floats(tree: object) -> bool:
    kinds = float, np.floating, np.ndarray, jax.Array
    return any(isinstance(x, kinds) for x in jax.tree.leaves(tree))


def _unflatten(structure: tuple, leaves: object) -> Solver:
    kind, traced, static = structure
    solver = object.__new__(kind)
    vars(solver).update(static, _traced=traced)
    vars(solver).update(zip(traced, leaves, strict=True))  # type: ignore[call-overload]
    return solver


class _State(NamedTuple):
    own: object
    pair: algorithm.Pair


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A user's solver, for a problem that the driver may have transposed."""

    solver: Solver
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    suits_numpy: ClassVar[bool] = False
    widens_in_numpy: ClassVar[bool] = False
    # Its steps cost the same under any rank cap, and a restart would lose its state.
    gains_from_caps: ClassVar[bool] = False

    def transposed(self) -> Self:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def bound(
        self, problem: Problem, start: Solution, units: Units, max_rank: int
    ) -> Algorithm:
        """Return the algorithm for the standard form of this problem and start."""
        solver, stated = self.solver, problem
        if self.is_transposed:
            stated, start = problem.transpose(), start._transpose()

        def read(standard: Problem, own: object, width: int) -> tuple[_State, Array]:
            found = _checked_pair(solver.pair(stated, own), stated, type(solver))
            found = _transposed(found) if self.is_transposed else found
            found = found._replace(dual=jax.tree.map(problem.obs.pack, found.dual))
            pair, overflow = _standard_pair(standard, found, units, width, max_rank)
            return _State(own, pair), overflow

        def init(standard: Problem, _: Solution | None, width: int) -> _State:
            own = jax.tree.map(jnp.asarray, solver.init(stated, start))
            return read(standard, own, width)[0]

        def take_round(
            standard: Problem, state: _State, max_steps: Array, _: int
        ) -> tuple[_State, Progress]:
            steps, old = jnp.minimum(max_steps, _STEPS_PER_ROUND), state.pair
            own = fori_loop(0, steps, lambda _, x: solver.step(stated, x), state.own)
            state, overflow = read(standard, own, old.basis.shape[1])
            size = jnp.sqrt(squared(state.pair.left))
            movement = primal_distance(old, state.pair)
            return state, Progress(steps, movement, size, overflow)

        return Algorithm(init, take_round, lambda _, x: x.pair, may_stall=True)


def _checked_pair(found: object, problem: Problem, kind: type) -> Pair:
    """Return the pair in the problem's dtype, and X as two factors."""
    obs, name = problem.obs, f"{kind.__name__}.pair"
    if not isinstance(found, Pair):
        raise TypeError(f"{name} must return a jaxmc.solvers.Pair.")
    found = jax.tree.map(lambda x: jnp.asarray(x, obs.values.dtype), found)
    shapes = [x.shape for x in jax.tree.leaves(found.x)]
    width = shapes[-1][-1:] if shapes else ()
    if shapes not in ([obs.shape], [(n, *width) for n in obs.shape]):
        raise ValueError(
            f"{name} must give a matrix of shape {obs.shape}, or its two factors, but "
            f"gives shapes {shapes}. Define it if the state holds more than X."
        )
    if found.dual is not None and found.dual.shape != obs.values.shape:
        raise ValueError(f"The dual point of {name} must be shaped like obs.values.")
    if (found.offsets is not None) != problem.offsets.has_mean:
        raise ValueError(f"{name} must give offsets if, and only if, the problem has.")
    return found._replace(x=as_factors(*jax.tree.leaves(found.x)))


def _transposed(found: Pair) -> Pair:
    (left, right), offsets = found.x, found.offsets
    offsets = offsets and (offsets[0], offsets[2], offsets[1])
    return Pair((right, left), jax.tree.map(jnp.transpose, found.dual), offsets)


def _standard_pair(
    problem: Problem, found: Pair, units: Units, width: int, max_rank: int
) -> tuple[algorithm.Pair, Array]:
    """Return the pair in the driver's terms, and the first value that the cap cuts."""
    (left, right), (row, col) = found.x, problem.weights
    a, b = row[:, None] * left / units.data, col[:, None] * right
    if (lack := width - b.shape[1]) > 0:
        a = jnp.pad(a, ((0, 0), (0, lack)))
        b = jnp.hstack([b, fixed_noise((len(b), lack), b.dtype)])
    u, values, v = factored_svd(a, b)
    kept = jnp.where(jnp.arange(len(values)) < max_rank, values, 0)
    basis = v[:, :width]
    left = problem.penalty._left((u * kept)[:, :width], basis)
    offsets = None
    if found.offsets is not None:
        mean, *sides = found.offsets
        offsets = Offsets(*(x / units.data for x in (mean - units.centre, *sides)))
    estimate = problem.estimate(left, basis, offsets)
    y = -problem.slope(estimate) if found.dual is None else found.dual
    y = problem.obs.restrict(y)
    y = y * divide(1, jnp.maximum(problem.dual_matrix(y).norm_on(basis), 0))
    sizes = problem.sizes(estimate, offsets, kept.sum())
    plain_lam = problem.objective.first_lam(sizes, jnp.sqrt(squared(y)))
    return algorithm.Pair(left, basis, offsets, y, plain_lam), jnp.max(values - kept)
