"""What a solver owes the driver: ``init``, ``step`` and a primal-dual pair."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array

from jaxmc._numerics.arrays import cross, squared
from jaxmc._numerics.backend import xp
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._problems.units import Units


class Pair(NamedTuple):
    """The primal point Y = left @ basis.T with its offsets, and a dual point."""

    left: Array  # with orthogonal columns, of which at most max_rank are not zero
    basis: Array  # orthonormal; columns beyond the rank track what would enter next
    offsets: Any  # the variable of the problem's offsets
    multiplier: Array  # on the cells; zero if the solver has none but the residual
    plain_lam: Array  # the residual over the multiplier, at the optimum
    # Whether some cells are so stiff that their residual is far from the multiplier.
    has_stiff_cells: Array | None = None

    @property
    def singular_values(self) -> Array:
        return xp.linalg.norm(self.left, axis=0)


class Progress(NamedTuple):
    """Of one round of steps. The lengths are in the units of Y."""

    steps: Array
    movement: Array  # how far the round moved the iterate
    size: Array  # of the iterate, in the same norm
    overflow: Array  # the largest singular value that the rank cap cut off

    @property
    def is_at_rounding_level(self) -> Array:
        return self.movement <= 256 * xp.finfo(self.size.dtype).eps * self.size


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Functions of a standardised problem, whose columns are its short side.

    Attributes:
        init: ``init(problem, start, width)`` gives a state, any pytree. ``start`` is
            a `Solution` of that width; None, or all zeros, if it is cold.
        step: ``step(problem, state, max_steps, max_rank)`` takes a round of at least
            one step and at most ``max_steps``, and gives the state and `Progress`.
        pair: ``pair(problem, state)`` gives the `Pair` to certify.
        max_unchecked_rounds: The most rounds between estimates of the gap, each of
            which costs three products.
        suits_numpy: Whether it is written in `xp`, and so runs within `in_numpy` too.
        widens_in_numpy: Whether, in there, it adds columns as it needs them.
        may_stall: Whether it may have fixed points other than the optimum.
    """

    init: Callable[[Problem, Solution | None, int], Any]
    step: Callable[[Problem, Any, Array, int], tuple[Any, Progress]]
    pair: Callable[[Problem, Any], Pair]
    max_unchecked_rounds: int = 1
    suits_numpy: bool = False
    widens_in_numpy: bool = False
    may_stall: bool = False

    # Whether its steps are cheaper under a lower rank cap.
    gains_from_caps: ClassVar[bool] = True

    def transposed(self) -> Self:
        return self

    def bound(
        self, problem: Problem, start: Solution, units: Units, max_rank: int
    ) -> Self:
        """It needs nothing of the problem as it was before it was standardised."""
        return self


def primal_distance(old: Pair, new: Pair) -> Array:
    """‖ΔY‖, from the factors and without cancellation."""
    overlap = cross(old.basis, new.basis)
    inside = new.left - old.left @ overlap
    outside = (old.basis - new.basis @ overlap.T) * old.singular_values
    return xp.sqrt(squared(inside) + squared(outside))
