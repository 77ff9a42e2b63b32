"""Random completions of rows by the Gaussian method, for multiple imputation."""

from typing import NamedTuple

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._methods.base import NewRows, Rows
from jaxmc._methods.gaussian import levels
from jaxmc._methods.gaussian.mixtures import Mixture, drawn_components, sample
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
        """Draw each row's levels one by one, and then its numbers jointly.

        A level that discriminant analysis draws helps to choose the row's component.
        The others are drawn within it, which keeps their shares.
        """
        model, working = self.model, self.model.working(new)
        codes = model.categories.codes(new.table)
        lacking = (codes < 0).any(axis=0)

        def draw_level(k: int, at: np.ndarray, means: np.ndarray | None) -> None:
            part, patterns = model.indicators_of(k)
            codes[at, k] = levels.drawn(model.chances(k, working[at], means), rng)
            working[at, part] = patterns[codes[at, k]]

        for k in np.flatnonzero(lacking & model.is_discriminated).tolist():
            draw_level(k, codes[:, k] < 0, None)
        components = drawn_components(self.mixture, working, rng)
        for k in np.flatnonzero(lacking & ~model.is_discriminated).tolist():
            at = codes[:, k] < 0
            draw_level(
                k, at, sample(self.mixture, working[at], components[at], None)[1]
            )

        i, j = np.arange(len(working))[:, None], np.arange(len(model.cols.counts))
        standard = model.standardised(rows, i, j)
        standard[:, model.units.columns] = self._numbers(working, components, rng)
        values, empty = model.on_data_scale(standard, j), j[model.cols.counts == 0]
        means = np.nan_to_num(values[:, empty])
        noise = rng.standard_normal(means.shape)
        values[:, empty] = model.with_held_out_errors(rows, i, empty, means, noise)
        return values, codes

    def _numbers(
        self, working: np.ndarray, components: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return standardised draws of the modelled numbers, within their domain."""
        model, units = self.model, self.model.units
        draws, means, variances = sample(self.mixture, working, components, rng)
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
