"""Figures. Each function returns a matplotlib Figure; install ``jaxmc[all]``.

With ``ax`` it draws on your axes: one, or a list with one for each of its panels.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("jaxmc.plots needs matplotlib: pip install matplotlib")

from jaxmc._plots.effects import effects
from jaxmc._plots.sweeps import error_curves, phase_diagram, recovery_curves
from jaxmc._plots.tuning import tuning_history, validation_surface

__all__ = [
    "effects",
    "error_curves",
    "phase_diagram",
    "recovery_curves",
    "tuning_history",
    "validation_surface",
]
