"""The way into NumPy and back, for concrete problems too small to compile for."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np

from jaxmc._numerics import xla
from jaxmc._numerics.backend import in_numpy, is_numpy
from jaxmc._numerics.programs import is_staged
from jaxmc._observations import Layout, Observations
from jaxmc._observations.compressed import compressed
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution

T = TypeVar("T")

# Up to this many numbers in an array, a first call and a repeat together take less time
# in NumPy than compiled. A higher limit would suit one call, and slow its repeats.
MAX_SIZE = 2**21
# A solve goes on in XLA after so many steps, or steps times entries, since more of them
# would outlast the compiling.
MAX_SOLVE_STEPS, _MAX_SOLVE_WORK = 5000, 2**27
# A search begins again in XLA after this many steps, if it has so few rows and columns
# that Python takes most of their time. Fewer steps would compile for searches that are
# about to end, and more delay the others.
MAX_SEARCH_STEPS, MAX_RESTARTED_LINES = 8000, 300
# A search with features takes this many times as long to compile. But solves of over so
# many steps come as λ falls towards interpolation, where later ones take yet more.
_COMPILING_FEATURES, _LONG_SOLVE = 4, 500


class Outgrown(Exception):
    """Raised by a search in NumPy that needs JAX, or has outlasted the compiling."""


def counted_steps(sol: Solution) -> int:
    """What a solve counts towards `MAX_SEARCH_STEPS`."""
    steps, has_features = int(sol.steps), jax.tree.leaves(sol.coefficients)
    return (
        steps // _COMPILING_FEATURES if has_features and steps < _LONG_SOLVE else steps
    )


def most_steps(obs: Observations) -> int:
    """Return the steps that a solve takes in NumPy, before it goes on in XLA."""
    return min(MAX_SOLVE_STEPS, _MAX_SOLVE_WORK // max(obs.values.size, 1))


def suits_numpy(data: object, *others: object) -> bool:
    """Whether the arrays of ``data`` are small, and nothing needs JAX or a device."""
    parts = jax.tree.leaves(data, lambda x: hasattr(x, "suits_numpy"))
    return (
        all(map(_is_plain, jax.tree.leaves((data, others))))
        and all(np.size(x) <= MAX_SIZE for x in jax.tree.leaves(data))
        # A user's own loss, penalty or operator is written in JAX.
        and all(getattr(x, "suits_numpy", True) for x in parts)
        and xla.is_cpu()
        and not is_staged()
    )


def _is_plain(x: object) -> bool:
    """Whether it is concrete, and the caller has not put it on a device."""
    if isinstance(x, jax.core.Tracer):
        return False
    return not (isinstance(x, jax.Array) and x.committed)


def to_numpy(tree: T) -> T:
    """With NumPy's arrays, and every layout compressed."""
    return jax.tree.map(
        lambda x: Compression.of(x).obs if isinstance(x, Layout) else np.asarray(x),
        tree,
        is_leaf=lambda x: isinstance(x, Layout),
    )


class Compression(NamedTuple):
    """Observations for NumPy, and where their entries lie in the original's values."""

    obs: Observations
    places: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout) -> "Compression":
        layout = jax.tree.map(np.asarray, layout)
        index = np.flatnonzero(layout.observed)
        rows, cols = (x[layout.observed] for x in layout.positions())
        obs, order = compressed(rows, cols, layout.values.ravel()[index], layout.shape)
        return cls(obs, index[order], layout.values.shape)

    def cells(self, cells: T) -> T:
        """Arrays shaped like the original's values, at the entries."""
        return jax.tree.map(lambda x: np.ravel(np.asarray(x))[self.places], cells)

    def start(self, init: Solution | None) -> Solution | None:
        return init and to_numpy(init._with_cells(self.cells))

    def solution(self, sol: Solution) -> Solution:
        """As a solution of the original, in JAX's arrays but for a wider dual point."""
        sol = sol._with_cells(self._spread)
        result = jax.device_put(jax.tree.map(np.asarray, sol))
        is_wider = sol.dual.dtype != sol.left.dtype
        return result._replace(dual=sol.dual) if is_wider else result

    def _spread(self, entries: T) -> T:
        """The inverse of `cells`, for one array."""
        cells = np.zeros(self.shape, np.asarray(entries).dtype)
        np.put(cells, self.places, np.asarray(entries))
        return cast(T, cells)


def compressed_problem(problem: Problem) -> tuple[Problem, Compression]:
    data = Compression.of(problem.obs)
    terms = to_numpy(problem._replace(obs=None, cell_weights=None))
    return terms._replace(
        obs=data.obs, cell_weights=data.cells(problem.cell_weights)
    ), data


def in_quicker_library(
    function: Callable[..., T], problem: Problem, *args: object
) -> T:
    """Return ``function(problem, *args)``, from NumPy if the problem suits that.

    Neither ``args`` nor the result may hold cells, whose order differs there.
    """
    if is_numpy() or not suits_numpy(problem, args):
        return function(problem, *args)
    small = compressed_problem(problem)[0], *to_numpy(args)
    with in_numpy():
        found = function(*small)
    return jax.device_put(jax.tree.map(np.asarray, found))
