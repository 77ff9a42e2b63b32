"""Random completions of a table, for multiple imputation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmc._host import memory
from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warnings_once
from jaxmc._methods.gaussian.mixtures import Mixture, moments, sample
from jaxmc._methods.gaussian.model import TableModel
from jaxmc._methods.options import FitOptions
from jaxmc._model.filling import filled_table, solve_table, working_matrix
from jaxmc._model.model import Model
from jaxmc._model.state import State
from jaxmc._tables.table import Table

# A bootstrap understates what is unknown about a column with fewer values than this, if
# it also lacks most of its rows. A higher count would overstate it for more columns.
_MAX_THIN_COUNT = 40


class Replicate(NamedTuple):
    """A model with its parameters drawn from their uncertainty."""

    model: Model
    mixture: Mixture | None  # by the Gaussian method, it holds the drawn parameters

    def draw(self, table: Table, rng: np.random.Generator, min_count: int = 0) -> Any:
        """The table with a random draw in each hole."""
        state, j = solve_table(self.model._state, table, None)
        i, everywhere = (
            np.arange(len(state.rows.ids))[:, None],
            np.arange(len(state.cols.counts)),
        )
        values, codes = state.continuous(i, j, min_count), None
        if self.mixture is None:
            drawn = _with_noise(state, i, j, values, rng)
        else:
            working = working_matrix(state, table)
            standard, codes = _from_mixture(state, self.mixture, working, rng)
            drawn = state.on_data_scale(standard, everywhere)[:, j]
            if (is_empty := state.cols.counts[j] == 0).any():
                empty = j[is_empty], drawn[:, is_empty]
                drawn[:, is_empty] = _with_noise(state, i, *empty, rng)
        values = state.valid(np.where(np.isnan(values), np.nan, drawn), j)
        return filled_table(table, state, state.checked(values, i, j), min_count, codes)


Replicates = Callable[[np.random.Generator], Replicate]


def _with_noise(
    state: State,
    i: np.ndarray,
    j: np.ndarray,
    means: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """That of the loss if it is a likelihood, and else resampled held-out errors."""
    means = np.nan_to_num(means)
    if state.loss.name == "logistic":
        return (rng.random(means.shape) < means).astype(float)
    if state.loss.name == "poisson":
        return rng.poisson(means).astype(float)
    counts = state.rows.counts[i], state.cols.counts[j]
    errors = state.calibration.draw(counts, ~state.is_determined(i, j, 0), rng)
    return means + state.scaling.scale[j] * errors


def _from_mixture(
    state: State, mixture: Mixture, working: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Standardised values for all columns and an unknown one, and the levels' codes."""
    assert state.table_model is not None
    model, is_hole = state.table_model, np.isnan(working)
    columns = model.units.columns
    with one_thread():
        drawn = sample(mixture, working, rng)
        counts = state.cols.counts[columns]
        thin = np.flatnonzero(
            counts < min(_MAX_THIN_COUNT, state.cols.counts.max() / 2)
        )
        if len(thin):
            means, variances = moments(mixture, working)
            errors = np.sqrt(variances) * model.leverage.drawn(means, rng)
            drawn[:, thin] += errors[:, thin]
        is_binary = np.zeros(len(columns), bool)
        if state.grid is not None:
            is_binary = state.grid.is_binary[columns]
        # Cutting a normal draw would distort a level's share. So levels are drawn last,
        # with their conditional means as their chances.
        is_level = np.append(is_binary, np.ones(working.shape[1] - len(columns), bool))
        if (is_hole & is_level).any():
            drawn = moments(mixture, np.where(is_hole & is_level, np.nan, drawn))[0]
    numbers, indicators = model.units.split(drawn)
    if state.grid is not None:
        # Rounded after this, a mean goes to each value with the chance that it stands
        # for.
        steps = state.grid.step[columns] / state.scaling.scale[columns]
        numbers += is_binary * steps * (rng.random(numbers.shape) - 0.5)
    standard = state.standardised(
        np.arange(len(working))[:, None], np.arange(len(state.cols.counts))
    )
    standard[:, columns] = numbers
    return standard, _levels(model, indicators, rng)


def _levels(
    model: TableModel, indicators: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    codes = np.empty((len(indicators), len(model.categories.labels)), int)
    for k, chances in enumerate(model.categories.split(indicators)):
        sums = np.maximum(chances, 1e-12).cumsum(1)
        codes[:, k] = np.sum(sums < rng.random((len(sums), 1)) * sums[:, -1:], axis=1)
    return codes


def check_draws(draws: int, shape: tuple[int, int]) -> None:
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise ValueError(f"draws must be a whole number from 1, but is {draws!r}.")
    size = 8 * draws * shape[0] * shape[1]
    memory.require(2 * size, f"Drawing {draws:,} tables", "Draw fewer at a time.")


def draw_tables(
    table: Table,
    replicates: Replicates,
    draws: int,
    options: FitOptions,
    min_count: int,
) -> list[Any]:
    """Each draw has its own random numbers, so more draws begin with the same ones."""
    generators = np.random.default_rng(options.seed % 2**32).spawn(draws)
    with (
        warnings_once(),
        progress_bar(
            options.progress, iterable=generators, desc="Drawing", leave=False
        ) as bar,
    ):
        return [replicates(rng).draw(table, rng, min_count) for rng in bar]
