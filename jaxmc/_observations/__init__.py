"""What is known of a matrix: its cells, dense or sparse, or linear measurements."""

from jaxmc._observations.base import Observations, check_single, checked_observations
from jaxmc._observations.dense import DenseObservations, observe
from jaxmc._observations.entries import observe_entries
from jaxmc._observations.layout import Layout
from jaxmc._observations.linear import observe_linear
from jaxmc._observations.splitting import split

__all__ = [
    "DenseObservations",
    "Layout",
    "Observations",
    "check_single",
    "checked_observations",
    "observe",
    "observe_entries",
    "observe_linear",
    "split",
]
