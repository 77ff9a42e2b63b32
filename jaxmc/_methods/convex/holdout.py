"""Which entries are held out, to tune on and to score on."""

import numpy as np

from jaxmc._methods.convex.design import Design
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.options import FitOptions
from jaxmc._methods.splits import deal, deal_entries
from jaxmc._numerics.checks import static_count

# Up to this many entries a single split is too noisy to tune on, and folds, which cost
# a solve each, are affordable.
_MAX_CROSS_VALIDATED_ENTRIES, _FOLDS = 5000, 5
# Up to this many entries, the held-out fifth is scored in parts, at a solve each. A fit
# to 95% of the data errs nearly as the final one does. On smooth tables a fit to 80%
# errs so much more that its 90% intervals would cover 93%.
_MAX_RESCORED_ENTRIES, _RESCORED_PARTS = 50_000, 4
# With fewer observed lines, holding one out would change the problem too much.
_MIN_LINES = 10


def empty_axes(design: Design, data: Encoded) -> list[int]:
    """Return the axes with an empty line that features or an order can fill."""
    return [
        axis
        for axis, counts in enumerate(data.entries.counts())
        if (design.is_described(axis, len(counts)) & (counts == 0)).any()
        and np.count_nonzero(counts) >= _MIN_LINES
    ]


def held_out_masks(
    data: Encoded, design: Design, options: FitOptions
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return masks of the entries to tune on, and of any parts to score on instead.

    Where empty lines are to be estimated, some lines are held out whole.
    """
    count, folds = len(data.entries.values), options.folds
    if folds is None and count <= _MAX_CROSS_VALIDATED_ENTRIES:
        folds = min(_FOLDS, count)
    if folds is not None and count < static_count("folds", folds, least=2):
        raise ValueError(f"{count} observations are too few for {folds} folds.")
    rng, axes = np.random.default_rng(options.seed % 2**32), empty_axes(design, data)
    if folds or axes or count > _MAX_RESCORED_ENTRIES:
        labels = deal_entries(
            data.entries, folds or _FOLDS, rng, axes, design.ordered_axis
        )
        return [labels == fold for fold in range(folds or 1)], []
    parts = deal(count, _FOLDS * _RESCORED_PARTS, rng)
    masks = [parts == _FOLDS * k for k in range(_RESCORED_PARTS)]
    return [parts % _FOLDS == 0], masks
