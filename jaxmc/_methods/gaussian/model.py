"""A model by the Gaussian method, and what it makes of rows."""

import dataclasses
import functools

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._methods.axes import NO_BLOCK, make_axis
from jaxmc._methods.base import NO_ROW_FEATURES, Fitted, NewRows, Rows, digest
from jaxmc._methods.gaussian.ensemble import Ensemble, estimate
from jaxmc._methods.gaussian.levels import discriminated
from jaxmc._methods.gaussian.leverage import Leverage
from jaxmc._methods.gaussian.predictors import Predictors, indicators
from jaxmc._methods.gaussian.relations import Relations
from jaxmc._methods.gaussian.units import Warps, WorkingUnits
from jaxmc._tables.domains import Domain


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Gaussian(Fitted):
    units: WorkingUnits
    warps: Warps
    ensemble: Ensemble
    leverage: Leverage
    relations: Relations
    predictors: Predictors = Predictors()
    # Of each numeric column that is modelled: its held-out errors over their forecasts.
    error_ratios: np.ndarray
    # Of each category: whether discriminant analysis gives its levels' chances.
    is_discriminated: np.ndarray

    @functools.cached_property
    def own_domain(self) -> Domain:
        """The domain of the modelled numbers, in standardised units."""
        columns = self.units.columns
        centre, scale = (x[columns] for x in self.scaling)
        return self.domain.take(columns).standardised(centre, scale)

    def without_rows(self) -> "Gaussian":
        flags = zip(self.predictors.labels, self.predictors.is_private, strict=True)
        if labels := [label for label, x in flags if np.any(x)]:
            warn(
                f"The means of some groups of {labels[0]!r} would tell "
                "their values, and are not saved. The saved model fills those groups' "
                "rows less well. To keep them, pass rows=True (--save-rows)."
            )
        return dataclasses.replace(self, predictors=self.predictors.without_private())

    def working(self, new: NewRows) -> np.ndarray:
        """Return the rows in working units, with NaN in their holes."""
        numbers = self.scaling.standardised(new.entries).to_matrix()
        columns, codes = self.units.columns, self.categories.codes(new.table)
        warped = self.warps.forward(numbers[:, columns], np.arange(len(columns)))
        others = indicators(self.categories, codes), self.predictors.of(new.table)
        return self.units.working(warped, np.hstack(others))

    def solve(self, new: NewRows, known: Rows) -> Rows:
        if new.features is not None:
            raise ValueError(NO_ROW_FEATURES)
        working = self.working(new)
        if (key := digest(working)) == known.digest:
            return self.as_rows(new, working, known.axis.factors, known.spreads, key)
        estimates = with_unknown_row(self.ensemble, working)
        return self.as_rows(new, working, *self.factors(working, estimates), key)

    def as_rows(
        self,
        new: NewRows,
        working: np.ndarray,
        factors: np.ndarray,
        spreads: np.ndarray | None,
        key: bytes,
    ) -> Rows:
        """Label the rows' factors. A predictor alone determines a row."""
        _, counts, blocks = self.placed(new.entries)
        is_predicted = ~np.isnan(working[:, len(self.units.columns) :]).all(1)
        blocks = np.where(is_predicted & (blocks == NO_BLOCK), 0, blocks)
        lines = np.column_stack([factors, np.zeros(len(factors))])
        return Rows(make_axis(new.entries.row_ids, lines, counts, blocks), spreads, key)

    def factors(
        self, working: np.ndarray, estimates: tuple[np.ndarray, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' factors and `Rows.spreads`, given `with_unknown_row`."""
        filled, means, variances = estimates
        columns, count = self.units.columns, len(self.units.columns)
        own = np.sqrt(variances[:, :count]) * self.units.unit[:count]
        numbers = self.unwarped(self.units.split(means)[0], own, np.arange(count))
        numbers[:-1] = self.with_relations(working, numbers[:-1], own[:-1])
        factors = (numbers - self.cols.offsets[columns]) @ self.cols.factors[columns]
        factors[-1] = 0
        # Other columns are undetermined, and take their width from the calibration.
        spreads = np.zeros((len(factors), len(self.cols.counts)))
        widening = np.sqrt(1 + self.leverage.of(filled)[:, :count]) * self.error_ratios
        spreads[:, columns] = own * widening
        return factors, spreads

    def unwarped(
        self, means: np.ndarray, spreads: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """Return standardised estimates, given the moments of the warped numbers."""
        bounds = self.warps.of_domain(self.own_domain)
        # A hard bound is applied last, so that the factors keep the order beyond it.
        is_soft = bounds.is_soft | self.warps.is_used[:, None]
        low, high = np.where(is_soft.T, bounds[:2], [[-np.inf], [np.inf]])
        means = Domain(low, high, bounds.is_soft).bent(means, spreads, cols)
        return self.warps.expected(means, spreads, cols)

    def with_relations(
        self, working: np.ndarray, numbers: np.ndarray, spreads: np.ndarray
    ) -> np.ndarray:
        """Move the standardised numbers in the holes until exact relations hold."""
        if not len(self.relations.targets):
            return numbers
        given = self.units.split(working)[0]
        is_hole = np.isnan(given)
        rows = np.where(is_hole, numbers, given)
        kept = self.relations.kept(rows, is_hole, spreads, self.own_domain)
        return np.where(is_hole, kept, numbers)

    def estimate(self, rows: Rows, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self.domain.clip(self.on_data_scale(self.standardised(rows, i, j), j), j)

    def interval(
        self,
        rows: Rows,
        i: np.ndarray,
        j: np.ndarray,
        middle: np.ndarray,
        level: float,
        observed: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """An interval is symmetric after its column's warp."""
        assert rows.spreads is not None
        centre, scale = self.scaling
        scale = np.where(scale > 0, scale, 1)
        warps = Warps.none(len(scale))
        for whole, own in zip(warps, self.warps, strict=True):
            whole[self.units.columns] = own
        width = self.half_width(rows, i, j, level, rows.spreads[i, j])
        warped = warps.forward((middle - centre[j]) / scale[j], j)
        low, high = (warps.backward(warped + x, j) for x in (-width, width))
        return centre[j] + scale[j] * low, centre[j] + scale[j] * high

    @one_thread()
    def levels(self, new: NewRows) -> np.ndarray:
        codes, working = self.categories.codes(new.table), self.working(new)
        for k in np.flatnonzero((codes < 0).any(axis=0)).tolist():
            at = codes[:, k] < 0
            rows, is_linear = working[at], not self.is_discriminated[k]
            means = estimate(self.ensemble, rows)[1] if is_linear else None
            codes[at, k] = self.chances(k, rows, means).argmax(axis=1)
        return codes

    def indicators_of(self, category: int) -> tuple[slice, np.ndarray]:
        """Return a category's working columns, and their values under each level."""
        sizes = [len(self.units.columns), *map(len, self.categories.levels)]
        part = slice(*np.cumsum(sizes)[category : category + 2])
        identity = np.eye(sizes[category + 1])
        return part, (identity - self.units.centre[part]) / self.units.unit[part]

    def chances(
        self, category: int, working: np.ndarray, means: np.ndarray | None
    ) -> np.ndarray:
        """Return each level's chance in rows that lack it.

        They come from the rows' conditional ``means`` or, without those, from
        discriminant analysis.
        """
        part, patterns = self.indicators_of(category)
        shares = self.units.centre[part]
        if means is not None:
            return shares + self.units.unit[part] * means[:, part]
        gaussian = self.ensemble.member(0).gaussians
        return discriminated(gaussian, working, part, patterns, shares)


def with_unknown_row(ensemble: Ensemble, working: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the `estimate` of the rows, and of an empty one after them."""
    with one_thread():
        return estimate(
            ensemble, np.vstack([working, np.full(working.shape[1], np.nan)])
        )
