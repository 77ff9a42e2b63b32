"""The observed cells of a matrix, on a dense or a sparse layout."""

from jaxmc._observations.base import Observations, check_single, checked_observations
from jaxmc._observations.dense import DenseObservations, observe
from jaxmc._observations.entries import observe_entries
from jaxmc._observations.layout import Layout
from jaxmc._observations.splitting import split

__all__ = [
    "DenseObservations",
    "Layout",
    "Observations",
    "check_single",
    "checked_observations",
    "observe",
    "observe_entries",
    "split",
]
