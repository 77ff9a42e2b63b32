"""What a model knows of its rows, and of its columns."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jaxmc._host.warnings import warn
from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import as_ids

NO_BLOCK = -1


class FittedAxis(NamedTuple):
    """Each array has one line more than there are ids: position −1, an unknown id."""

    ids: pd.Index
    factors: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray
    blocks: np.ndarray  # the connected block, from the largest down; or NO_BLOCK

    def positions(self, name: str, wanted: Any) -> np.ndarray:
        """Return the position of each id; −1, with a warning, if it is not there."""
        ids = as_ids(f"The {name} ids", wanted)
        if self.ids.empty and len(ids):
            raise ValueError(
                f"The model knows no {name}s, since it was saved without those of its "
                "table. Use transform or with_rows, or save it with rows=True "
                "(--save-rows)."
            )
        if not self.ids.is_unique:
            raise ValueError(
                f"The {name} label {self.ids[self.ids.duplicated()][0]!r} is repeated "
                "in the data, so labels cannot name cells. Fit with distinct ones."
            )
        positions = self.ids.get_indexer(ids)
        if len(unknown := ids[positions < 0]):
            example = unknown[:1].tolist()[0]
            message = (
                f"{len(unknown):,} of {len(ids):,} {name} ids, such as {example!r}, "
                "were not in the data. Their estimates come from the mean and offsets "
                "alone, or are NaN for want of a unit."
            )
            if str(example) in self.ids.astype(str):
                message += " Ids match by type too: '7' is not 7."
            warn(message)
        return positions


def make_axis(
    ids: pd.Index, lines: np.ndarray, counts: np.ndarray, blocks: np.ndarray
) -> FittedAxis:
    """Make an axis from each line's factors and offset. The last is an unknown id's."""
    factors, offsets = np.ascontiguousarray(lines[:, :-1]), lines[:, -1].copy()
    return FittedAxis(
        ids, factors, offsets, np.append(counts, 0), np.append(blocks, NO_BLOCK)
    )


def joined(old: FittedAxis, kept: np.ndarray, new: FittedAxis) -> FittedAxis:
    """Return the lines of ``old`` at these positions, and then all of ``new``."""
    arrays = (
        np.concatenate([a[kept], b]) for a, b in zip(old[1:], new[1:], strict=True)
    )
    ids = old.ids[kept].append(new.ids) if len(new.ids) else old.ids[kept]
    return FittedAxis(as_ids("ids", ids), *arrays)


def find_blocks(entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    """Number the sets of rows and columns that observations link, largest first."""
    n_rows, size = len(entries.row_ids), sum(entries.shape)
    links = np.ones(len(entries.rows), bool), (entries.rows, n_rows + entries.cols)
    graph = scipy.sparse.coo_array(links, (size, size))
    labels = connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    blocks = np.where(sizes > 1, ranks, NO_BLOCK)[labels]
    return blocks[:n_rows], blocks[n_rows:]
