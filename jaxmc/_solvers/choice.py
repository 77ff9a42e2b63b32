"""Which solver takes a problem."""

from jaxmc._observations import DenseObservations
from jaxmc._problems.objectives import Unconstrained
from jaxmc._problems.problem import Problem
from jaxmc._solvers.admm import ADMM
from jaxmc._solvers.algorithm import Algorithm
from jaxmc._solvers.factored import FACTORED
from jaxmc._solvers.own import Adapter, Solver

SOLVERS = {"admm": ADMM, "factored": FACTORED}
# A factored step costs about two of ADMM's, and takes half as long again to compile.
# But ADMM's steps multiply as a problem grows. Lower sizes would speed weighted
# problems of low rank, and slow those whose singular values lie close to λ.
_MIN_FACTORED_ENTRIES, _MIN_FACTORED_CELLS = 1_000_000, 5_000_000

# What the driver runs. Both are pytrees, and the first has no leaves.
Chosen = Algorithm | Adapter
Choice = str | Solver | Chosen | None


def resolved(solver: Choice) -> Chosen | None:
    """Return what a name or a user's solver stands for; None for the default."""
    if solver is None or isinstance(solver, Chosen):
        return solver
    if isinstance(solver, Solver):
        return Adapter(solver)
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise ValueError(
            f"solver must be one of {', '.join(map(repr, SOLVERS))}, None, or an "
            f"instance of your own jaxmc.solvers.Solver, but is {solver!r}."
        )
    return SOLVERS[solver]


def choose_solver(problem: Problem, solver: Choice = None) -> Chosen:
    """Return that solver or, by default, the faster one for the problem."""
    chosen = resolved(solver) or _fastest(problem)
    if isinstance(chosen, Adapter) and any(problem.weighting.features):
        raise ValueError(
            "A solver of your own gives X, and not the coefficients of features. Leave "
            'the features out, or use solver="factored".'
        )
    return chosen


def _fastest(problem: Problem) -> Algorithm:
    """Only shapes and types decide, since the values may be traced."""
    if not isinstance(problem.objective, Unconstrained):
        return ADMM
    is_dense = isinstance(problem.obs, DenseObservations)
    least = _MIN_FACTORED_CELLS if is_dense else _MIN_FACTORED_ENTRIES
    is_large = problem.obs.values.size >= least
    # Only the factored solver's steps are sure to lower a concave objective.
    is_simple = problem.is_plain and problem.penalty.is_linear
    return ADMM if is_simple and not is_large else FACTORED
