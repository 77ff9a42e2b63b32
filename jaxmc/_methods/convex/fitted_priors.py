"""The priors that a solution's coefficients give to the rows and to the columns."""

from typing import cast

import numpy as np

from jaxmc._methods.convex.design import Design, named_seasons, order_of, seasons_of
from jaxmc._methods.convex.priors import OrderPrior, RowPrior, TablePrior
from jaxmc._methods.pattern import pattern_features
from jaxmc._numerics.backend import in_numpy
from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import as_ids
from jaxmc._tuning.terms import Values


def side_prior(
    design: Design,
    axis: int,
    standard: Entries,
    values: Values,
    coefficients: np.ndarray,
) -> tuple[RowPrior, np.ndarray]:
    """Return one side's prior, and the mean that it gives to each line.

    A last mean is that of a line about which nothing is known. It is not zero, because
    the features were centred.
    """
    side, ids = ("row", "col")[axis], (standard.row_ids, standard.col_ids)[axis]
    counts, prior = standard.counts()[axis], RowPrior()
    means = np.zeros((len(ids), coefficients.shape[1]))
    if (described := design.descriptions[axis]) is not None:
        own, coefficients = np.split(coefficients, [described.encoding.width])
        own = own * values[f"{side}_features"]
        listed, at = described.encoded @ own, described.positions
        is_other = ~np.isin(np.arange(len(listed)), at)
        fitted = np.where(at[:, None] >= 0, listed[at], np.nan)
        all_ids = (
            as_ids("ids", ids.append(described.table.index[is_other]))
            if is_other.any()
            else ids
        )
        stacked = np.concatenate([fitted, listed[is_other]])
        prior = prior._replace(
            table=TablePrior(described.encoding, own, all_ids, stacked)
        )
        means = means + np.nan_to_num(fitted)
    if design.uses_pattern:
        basis = design.pattern_bases[axis]
        width = standard.shape[1 - axis] if basis is None else basis.shape[1]
        own = coefficients[:width] * values[f"{side}_pattern"]
        own = own if basis is None else basis @ own
        prior = prior._replace(pattern=own)
        means = means + pattern_features(standard, axis) @ own
    if design.order and design.order.axis == axis:
        scale, length, smoothness = map(float, order_of(values, side))
        numbers = scale, length, smoothness, float(values["lam"])
        with in_numpy():
            seasons = seasons_of(values, named_seasons(design.order))
        order = OrderPrior(
            *numbers,
            *design.order.timeline,
            cast(np.ndarray | None, seasons),
            design.order.column,
        )
        prior = prior._replace(order=order)
    return prior, np.vstack([means, 0 * means[0]]) - counts @ means / counts.sum()
