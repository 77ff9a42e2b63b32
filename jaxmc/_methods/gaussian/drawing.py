"""Random completions of rows by the Gaussian method, for multiple imputation."""

from typing import NamedTuple

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._methods.base import NewRows, Rows
from jaxmc._methods.gaussian import levels
from jaxmc._methods.gaussian.mixtures import Mixture, moments, sample
from jaxmc._methods.gaussian.model import Gaussian

# A bootstrap understates what is unknown about a column with fewer values than this, if
# it also lacks most of its rows. A higher count would overstate it for more columns.
_MAX_THIN_COUNT = 40


class GaussianReplicate(NamedTuple):
    model: Gaussian
    mixture: Mixture  # with the drawn parameters

    @one_thread()
    def draw(
        self, new: NewRows, rows: Rows, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw each row's levels one by one, and then its numbers jointly."""
        model, working = self.model, self.model.working(new)
        codes = model.categories.codes(new.table)
        for k in np.flatnonzero((codes < 0).any(axis=0)).tolist():
            at, (part, patterns) = codes[:, k] < 0, model.indicators_of(k)
            chances = model.chances(k, working[at], self._means)
            codes[at, k] = levels.drawn(chances, rng)
            working[at, part] = patterns[codes[at, k]]

        i, j = np.arange(len(working))[:, None], np.arange(len(model.cols.counts))
        standard = model.standardised(rows, i, j)
        standard[:, model.units.columns] = self._numbers(working, rng)
        values, empty = model.on_data_scale(standard, j), j[model.cols.counts == 0]
        means = np.nan_to_num(values[:, empty])
        values[:, empty] = model.with_held_out_errors(rows, i, empty, means, rng)
        return values, codes

    def _means(self, working: np.ndarray) -> np.ndarray:
        return moments(self.mixture, working)[0]

    def _numbers(self, working: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return standardised draws of the modelled numbers, within their domain."""
        model, units = self.model, self.model.units
        draws, means, variances = sample(self.mixture, working, rng)
        counts = model.cols.counts[units.columns]
        is_thin = counts < min(_MAX_THIN_COUNT, model.cols.counts.max() / 2)
        if len(thin := np.flatnonzero(is_thin)):
            errors = (np.sqrt(variances) * model.leverage.drawn(means, rng))[:, thin]
            draws[:, thin] += errors
            means[:, thin] += errors
        cols = np.arange(len(counts))
        spreads = np.sqrt(variances[:, cols]) * units.unit[cols]
        bounds = model.warps.of_domain(model.own_domain.for_drawing())
        warped = bounds.drawn(
            units.split(means)[0], spreads, units.split(draws)[0], cols
        )
        return model.with_relations(
            working, model.warps.backward(warped, cols), spreads
        )
