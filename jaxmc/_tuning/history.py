"""The record of a search, and the warnings that it calls for."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._host.warnings import warn
from jaxmc._problems.solution import Status

# Two failures among this many last evaluations bring a warning. A longer window would
# also warn of early failures, from which the search recovered.
_FAILURE_WINDOW = 4


class History(NamedTuple):
    """Each point that the tuner evaluated, in order, as NumPy arrays.

    Attributes:
        lam, mix: The parameters, for the training part.
        offsets: The penalties for rows and columns; None without offsets.
        loss: The held-out loss, averaged over folds.
        rank, status: The largest over folds.
        steps: The solver's steps, summed over folds.
    """

    lam: np.ndarray
    mix: np.ndarray
    offsets: np.ndarray | None
    loss: np.ndarray
    rank: np.ndarray
    status: np.ndarray
    steps: np.ndarray


def stacked(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields of all evaluations, by name."""
    return jax.tree.map(lambda *column: np.array(column), *records)


def warn_of_outcome(statuses: np.ndarray, best_loss: float, done: bool) -> None:
    failures = [Status(code) for code in statuses if code != Status.CONVERGED]
    if not math.isfinite(best_loss):
        cause = failures[-1].message if failures else "The loss was never finite."
        warn(f"No fit could be scored, so the parameters are not tuned. {cause}")
    elif not done:
        warn("Tuning stopped before it had settled. Raise max_evaluations.")
    elif np.count_nonzero(statuses[-_FAILURE_WINDOW:]) > 1:
        warn(f"Fits that did not converge held the tuning back. {failures[-1].message}")
