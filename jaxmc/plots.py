"""Figures. Each function returns a matplotlib Figure; install ``jaxmc[all]``."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("jaxmc.plots needs matplotlib: pip install matplotlib")

from jaxmc._plots.sweeps import phase_diagram, recovery_curves
from jaxmc._plots.tuning import tuning_history, validation_surface

__all__ = ["phase_diagram", "recovery_curves", "tuning_history", "validation_surface"]
