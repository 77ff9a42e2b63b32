"""Many random recovery trials over a grid, each with a proved verdict."""

from jaxmc._sweeps.folder import load
from jaxmc._sweeps.results import summarize, transitions
from jaxmc._sweeps.run import instance, run

__all__ = ["instance", "load", "run", "summarize", "transitions"]
