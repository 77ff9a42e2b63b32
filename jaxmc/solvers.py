"""What a solver of your own is made of. Pass it as ``solver=``."""

from jaxmc._solvers.own import Pair, Solver

__all__ = ["Pair", "Solver"]
