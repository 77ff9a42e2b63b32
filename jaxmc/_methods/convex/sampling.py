"""A sample of the lines of large data, on which a search can begin."""

import math
from typing import NamedTuple

import numpy as np

from jaxmc._methods.convex import thin
from jaxmc._methods.convex.design import Design
from jaxmc._tables.entries import Entries

# A larger sample would end nearer to the best point for all the data, and take longer.
_ENTRIES = 250_000
# The entries that the other side's typical line keeps. With fewer, the sample would
# show too low a rank.
_MIN_LINE = 100
# A larger share of the entries saves less than the second search costs.
_MAX_SHARE = 0.4


class Sample(NamedTuple):
    entries: Entries
    design: Design
    growth: float  # a good λ for all the data, over one for the sample


def sample_of(entries: Entries, design: Design, seed: int) -> Sample | None:
    """Return a sample to begin a search on, or None if one would save too little.

    It holds random rows with all their entries, or columns if those are the shorter.
    """
    count = len(entries.values)
    if design.order is not None or _MAX_SHARE * count < _ENTRIES:
        return None
    counts = entries.counts()
    typical = [np.median(counts[k][entries[k]]) for k in (0, 1)]
    share = max(_ENTRIES / count, _MIN_LINE / max(typical))
    if share > _MAX_SHARE:
        return None
    axis = int(np.argmin(typical))
    is_drawn = np.random.default_rng(seed % 2**32).random(len(counts[axis])) < share
    part = entries.subset(is_drawn[entries[axis]])
    # Lines that only the sample leaves empty would pass for ones to be estimated.
    is_left = (part.counts()[1 - axis] > 0) | (counts[1 - axis] == 0)
    kept = (is_left, is_drawn) if axis else (is_drawn, is_left)
    part = _renumbered(part, *kept)
    if thin.is_thin(part) or thin.is_thin(entries):
        return None
    growth = _noise_norm(entries) / _noise_norm(part)
    return Sample(part, _of_lines(design, kept, axis), growth)


def _renumbered(entries: Entries, rows: np.ndarray, cols: np.ndarray) -> Entries:
    """Return the entries among the lines that two masks keep, which hold them all."""
    return entries._replace(
        rows=(rows.cumsum() - 1)[entries.rows],
        cols=(cols.cumsum() - 1)[entries.cols],
        row_ids=entries.row_ids[rows],
        col_ids=entries.col_ids[cols],
    )


def _of_lines(design: Design, kept: tuple[np.ndarray, np.ndarray], axis: int) -> Design:
    """Return the design for the kept lines, where those of ``axis`` were drawn."""
    row, col = (
        side and side._replace(positions=side.positions[mask])
        for side, mask in zip(design.descriptions, kept, strict=True)
    )

    def basis(k: int) -> np.ndarray | None:
        # A line's pattern is a sum over its entries, over the root of their count.
        whole, share = design.pattern_bases[k], 1 if k == axis else kept[axis].mean()
        return None if whole is None else whole[kept[1 - k]] / math.sqrt(share)

    return design._replace(descriptions=(row, col), pattern_bases=(basis(0), basis(1)))


def _noise_norm(entries: Entries) -> float:
    """Return the spectral norm of unit noise at as many evenly spread cells."""
    return sum(math.sqrt(len(entries.values) / n) for n in entries.shape)
