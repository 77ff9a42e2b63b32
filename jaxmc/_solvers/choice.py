"""Which solver takes a problem."""

from jaxmc._observations import DenseObservations
from jaxmc._problems.problem import Problem
from jaxmc._solvers.admm import ADMM
from jaxmc._solvers.factored import FACTORED
from jaxmc._solvers.solver import Solver

SOLVERS = {"admm": ADMM, "factored": FACTORED}
# A factored step costs about two of ADMM's, and takes half as long again to compile.
# But ADMM's steps multiply as a problem grows. Lower sizes would speed weighted
# problems of low rank, and slow those whose singular values lie close to λ.
_MIN_FACTORED_ENTRIES, _MIN_FACTORED_CELLS = 1_000_000, 5_000_000


def choose_solver(problem: Problem, name: str | None = None) -> Solver:
    """The solver of that name or, by default, the faster one for the problem."""
    if name is None:
        return _fastest(problem)
    if not isinstance(name, str) or name not in SOLVERS:
        names = ", ".join(map(repr, SOLVERS))
        raise ValueError(f"solver must be one of {names} or None, but is {name!r}.")
    return SOLVERS[name]


def _fastest(problem: Problem) -> Solver:
    """Only shapes and types decide, since the values may be traced."""
    if problem.objective.is_constrained:
        return ADMM
    is_dense = isinstance(problem.obs, DenseObservations)
    least = _MIN_FACTORED_CELLS if is_dense else _MIN_FACTORED_ENTRIES
    is_large = problem.obs.values.size >= least
    return FACTORED if is_large or not problem.is_plain else ADMM
