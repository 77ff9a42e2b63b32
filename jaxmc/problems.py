"""The four convex problems as pytrees, for `jaxmc.solve` and `jaxmc.certify`.

Their arguments are those of `jaxmc.solve_penalized`, and all of them may be traced.
"""

from jaxmc._problems.making import bounded, exact, penalized, scaled
from jaxmc._problems.problem import Problem

__all__ = ["Problem", "bounded", "exact", "penalized", "scaled"]
