"""Which entries are held out, to tune on and to score on."""

import numpy as np

from jaxmc._methods.convex.design import Design
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.convex.held_out_lines import empty_axes, folds_by_line
from jaxmc._methods.options import FitOptions
from jaxmc._numerics.checks import static_count

# Up to this many entries a single split is too noisy to tune on, and folds, which cost
# a solve each, are affordable.
_MAX_CROSS_VALIDATED_ENTRIES, _FOLDS = 5000, 5
# Up to this many entries, the held-out fifth is scored in parts, at a solve each. A fit
# to 95% of the data errs nearly as the final one does. On smooth tables a fit to 80%
# errs so much more that its 90% intervals would cover 93%.
_MAX_RESCORED_ENTRIES, _RESCORED_PARTS = 50_000, 4


def held_out_masks(
    data: Encoded, design: Design, options: FitOptions
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Masks of the entries to tune on, and of any parts to score on instead."""
    count, folds = len(data.entries.values), options.folds
    if folds is None and count <= _MAX_CROSS_VALIDATED_ENTRIES:
        folds = min(_FOLDS, count)
    if folds is not None and count < static_count("folds", folds, least=2):
        raise ValueError(f"{count} observations are too few for {folds} folds.")
    if empty_axes(design, data):
        labels = folds_by_line(design, data, folds or _FOLDS, options.seed)
        return [labels == fold for fold in range(folds or 1)], []
    positions = np.random.default_rng(options.seed % 2**32).permutation(count)
    masks = [positions % (folds or _FOLDS) == fold for fold in range(folds or 1)]
    if folds or count > _MAX_RESCORED_ENTRIES:
        return masks, []
    parts = positions // _FOLDS % _RESCORED_PARTS
    return masks, [masks[0] & (parts == part) for part in range(_RESCORED_PARTS)]
