"""Why the derivative of a solution is NaN."""

from jaxmc._numerics.arrays import Code


class DerivativeStatus(Code):
    """What a solver finds under ``check_derivative=True``.

    Compare with ``sol.derivative_status``, also under jit and vmap.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((2, 2)))
        >>> sol = jaxmc.solve_penalized(obs, 0.0, check_derivative=True)
        >>> jaxmc.DerivativeStatus(sol.derivative_status).name
        'NOT_SMOOTH'
    """

    EXISTS = 0
    NOT_CONVERGED = 1
    NOT_SMOOTH = 2
    NOT_UNIQUE = 3
    MAX_STEPS = 4
    DEGENERATE = 5

    @property
    def message(self) -> str:
        """The cause, and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    DerivativeStatus.EXISTS: "The derivative can be computed.",
    DerivativeStatus.NOT_CONVERGED: (
        "The solver has not reached the optimum, so the derivative is NaN. The "
        "solution's own message names the remedy."
    ),
    DerivativeStatus.NOT_SMOOTH: (
        "This problem is not smooth where lam or delta is zero, or where solve_robust "
        "finds no noise, so the derivative is NaN. Raise lam or delta, use "
        "solve_exact, or lower mu."
    ),
    DerivativeStatus.NOT_UNIQUE: (
        "Other estimates fit as well, or nearly, so the derivative is NaN. Observe "
        "more cells or, for solve_rank, lower the rank."
    ),
    DerivativeStatus.MAX_STEPS: (
        "The derivative's linear system was not solved in time, so it is NaN. Raise "
        "derivative_steps. If that does not help, the optimum is not unique."
    ),
    DerivativeStatus.DEGENERATE: (
        "The observed values are more than a matrix of this rank can follow, so most "
        "changes to them raise the rank, and the gradient in them is NaN. Derivatives "
        "in the weights exist. Use solve_bounded, solve_rank or, for a change that "
        "keeps the rank, jax.jvp."
    ),
}
