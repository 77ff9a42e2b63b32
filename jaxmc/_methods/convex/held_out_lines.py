"""Splits that hold out whole rows or columns, where such lines are to be estimated."""

import numpy as np

from jaxmc._methods.convex.design import Design
from jaxmc._methods.convex.encoding import Encoded

# With fewer observed lines, holding one out would change the problem too much.
_MIN_LINES = 10


def empty_axes(design: Design, data: Encoded) -> list[int]:
    """The sides that have a line with features, or in an order, and no observation."""
    return [
        axis
        for axis, counts in enumerate(data.entries.counts())
        if (design.is_described(axis, len(counts)) & (counts == 0)).any()
        and np.count_nonzero(counts) >= _MIN_LINES
    ]


def folds_by_line(design: Design, data: Encoded, folds: int, seed: int) -> np.ndarray:
    """The fold of each entry.

    Half of the lines go to one fold each as a whole, and the rest cell by cell.
    Along an order, lines go in stretches as long as the typical empty one.
    """
    rng, entries = np.random.default_rng(seed % 2**32), data.entries
    labels = rng.permutation(len(entries.values)) % folds
    for axis in empty_axes(design, data):
        counts = entries.counts()[axis]
        length = _stretch(counts, folds) if design.ordered_axis == axis else 1
        groups = (np.cumsum(counts > 0) - 1) // length
        drawn = (rng.permutation(groups[-1] + 1) % (2 * folds))[groups[entries[axis]]]
        labels = np.where(drawn % 2 == 0, drawn // 2, labels)
    return labels


def _stretch(counts: np.ndarray, folds: int) -> int:
    """Short enough that each fold gets one."""
    edges = np.flatnonzero(np.diff(np.r_[0, counts == 0, 0]))
    longest = np.count_nonzero(counts) // (2 * folds)
    return max(int(min(np.median(edges[1::2] - edges[::2]), longest)), 1)
