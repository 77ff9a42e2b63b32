"""Which entries are held out, to tune on and to score on."""

import numpy as np
import pandas as pd

from jaxmc._methods.convex.design import Design
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.gaps import find_runs
from jaxmc._methods.options import FitOptions
from jaxmc._methods.splits import deal, deal_entries
from jaxmc._numerics.checks import static_count
from jaxmc._tables.entries import Entries

# Up to this many entries a single split is too noisy to tune on, and folds, which cost
# a solve each, are affordable.
_MAX_CROSS_VALIDATED_ENTRIES, _FOLDS = 5000, 5
# Up to this many entries, the held-out fifth is scored in parts, at a solve each. A fit
# to 95% of the data errs nearly as the final one does. On smooth tables a fit to 80%
# errs so much more that its 90% intervals would cover 93%.
_MAX_RESCORED_ENTRIES, _RESCORED_PARTS = 50_000, 4
# With fewer observed lines, holding one out would change the problem too much.
_MIN_LINES = 10


def _in_sequence(design: Design, data: Encoded) -> Entries:
    """Return the entries with the ordered lines renumbered, and any skipped ones."""
    if (order := design.order) is None:
        return data.entries
    places = order.places if order.fills_grid else order.places.argsort().argsort()
    new, ids = places[data.entries[order.axis]], pd.RangeIndex(places.max() + 1)
    if order.axis:
        return data.entries._replace(cols=new, col_ids=ids)
    return data.entries._replace(rows=new, row_ids=ids)


def axis_of_gaps(design: Design, data: Encoded) -> tuple[int, np.ndarray] | None:
    """Return the axis of the order or of runs of holes, and its lines' places."""
    if design.order is not None:
        return design.order.axis, design.order.places
    runs = find_runs(data.entries)
    return (
        None if runs is None else (runs.axis, np.arange(data.entries.shape[runs.axis]))
    )


def empty_axes(design: Design, data: Encoded) -> list[int]:
    """Return the axes with an empty line that features or an order can fill."""
    return [
        axis
        for axis, counts in enumerate(_in_sequence(design, data).counts())
        if (design.is_described(axis, len(counts)) & (counts == 0)).any()
        and np.count_nonzero(counts) >= _MIN_LINES
    ]


def held_out_masks(
    data: Encoded, design: Design, options: FitOptions
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return masks of the entries to tune on, and of any parts to score on instead.

    Where empty lines are to be estimated, some lines are held out whole. Where holes
    lie in runs, so do the held-out cells.
    """
    count, folds = len(data.entries.values), options.folds
    if folds is None and count <= _MAX_CROSS_VALIDATED_ENTRIES:
        folds = min(_FOLDS, count)
    if folds is not None and count < static_count("folds", folds, least=2):
        raise ValueError(f"{count} observations are too few for {folds} folds.")
    rng, axes = np.random.default_rng(options.seed % 2**32), empty_axes(design, data)
    runs = find_runs(entries := _in_sequence(design, data), design.ordered_axis)
    if folds or axes or runs or count > _MAX_RESCORED_ENTRIES:
        labels = deal_entries(
            entries, folds or _FOLDS, rng, axes, design.ordered_axis, runs
        )
        return [labels == fold for fold in range(folds or 1)], []
    parts = deal(count, _FOLDS * _RESCORED_PARTS, rng)
    masks = [parts == _FOLDS * k for k in range(_RESCORED_PARTS)]
    return [parts % _FOLDS == 0], masks
