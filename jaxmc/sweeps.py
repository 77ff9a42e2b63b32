"""Many random recovery trials, to compare weightings, methods and samplers."""

from jaxmc._sweeps.adaptive import Located, locate
from jaxmc._sweeps.folder import load
from jaxmc._sweeps.results import summarize, transitions
from jaxmc._sweeps.run import instance, run
from jaxmc._sweeps.solvers import solver

__all__ = [
    "Located",
    "instance",
    "load",
    "locate",
    "run",
    "solver",
    "summarize",
    "transitions",
]
