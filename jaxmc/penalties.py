"""Penalties for ``penalty=``. Each is λ Σ φ(s), over the singular values of RXC.

`Nuclear` and `PSD` are convex, and have a gap. Under the others ``gap`` is NaN, and
``converged`` says that the estimate is a stationary point, to within ``tol``.
"""

from jaxmc._terms.concave import MCP, Log, Truncated
from jaxmc._terms.penalty import Nuclear, Penalty
from jaxmc._terms.semidefinite import PSD

__all__ = ["MCP", "PSD", "Log", "Nuclear", "Penalty", "Truncated"]
