"""From numbered entries to a model and its replicates, by the method that suits."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxmc._components.principal import lazy_signal
from jaxmc._methods.choosing import resolved
from jaxmc._methods.gaussian.categories import Categories, find_categories
from jaxmc._methods.gaussian.drawing import Replicate, Replicates
from jaxmc._methods.gaussian.training import train_table
from jaxmc._methods.options import FitOptions
from jaxmc._model.model import Model
from jaxmc._tables.extremes import warn_of_extremes
from jaxmc._tables.domains import find_grid
from jaxmc._tables.entries import Entries, number_entries
from jaxmc._tables.scaling import as_bounds, is_auto
from jaxmc._tables.table import Table


def fit_by_method(
    entries: Entries, table: Table | None, options: FitOptions
) -> tuple[Model, Replicates]:
    """``table`` is None unless the entries are those of a dense one."""
    given, options = options, resolved(entries, table is not None, options)
    warn_of_extremes(entries, bool(options.scale), options.loss)
    text_columns = None if table is None else table.text_columns

    def finished(model: Model) -> Model:
        if not options.discrete:
            return model
        known = entries._replace(col_ids=model._state.cols.ids)
        grid = find_grid(known, table is not None, model._state.scaling)
        return Model(model.report, model._state._replace(grid=grid))

    if options.method != "gaussian":
        model = finished(_fit_convex(entries, text_columns, options))
        model = _described(model, entries, given)
        refit = functools.partial(_refitted, entries, text_columns, options, model)
        return model, lambda rng: Replicate(finished(refit(rng)), None)
    categories, indicators = Categories(), np.empty((entries.shape[0], 0))
    if table is not None and options.uses_categories:
        categories = find_categories(table, options.named_categories)
        indicators = categories.indicators(table)
    model, posterior = train_table(
        entries, categories, indicators, text_columns, options
    )
    model = _described(finished(model), entries, given)
    return model, lambda rng: Replicate(model, posterior.replicate(rng))


def _described(model: Model, entries: Entries, given: FitOptions) -> Model:
    """With what the report says under every method: the noise, and the assumptions."""
    state = model._state
    # A validation set can add ids.
    entries = entries._replace(row_ids=state.rows.ids, col_ids=state.cols.ids)
    report = dataclasses.replace(
        model.report,
        bounds=as_bounds(state.scaling, state.cols.ids),
        assumed=tuple(x for x in ("scale", "bounds") if is_auto(getattr(given, x))),
        _signal=lazy_signal(entries, state.scaling, model.report.scaled, given.loss),
    )
    return Model(report, state)


def _refitted(
    entries: Entries,
    text_columns: tuple | None,
    options: FitOptions,
    model: Model,
    rng: np.random.Generator,
) -> Model:
    """Under the weights of a Bayesian bootstrap, with the model's own calibration."""
    report, known = model.report, model._state.cell_weights
    weights = rng.exponential(size=len(entries.values)) * (
        1 if known is None else known
    )
    fixed: Any = {
        "method": report.method,
        "lam": report.lam,
        "mix": report.mix,
        "offsets": report.offsets or False,
    }
    options = dataclasses.replace(options, cell_weights=None, progress=False, **fixed)
    new = _fit_convex(entries._replace(weights=weights), text_columns, options)._state
    return Model(report, new._replace(calibration=model._state.calibration))


def _fit_convex(
    entries: Entries, text_columns: tuple | None, options: FitOptions
) -> Model:
    # Here, since they load JAX.
    from jaxmc._methods.convex.training import train
    from jaxmc._numerics.settings import core_settings

    validation = None
    if options.validation is not None:
        validation = _numbered_like(entries, options.validation)
        axis = options.ordered_axis
        if axis is not None and validation.shape[axis] > entries.shape[axis]:
            raise ValueError(
                f"The validation entries lie in {options.ordered} that have no place "
                "in the order. Add those to the data, with missing values."
            )
    return core_settings(train)(entries, validation, text_columns, options)


def _numbered_like(entries: Entries, validation: tuple[Any, Any, Any]) -> Entries:
    known = entries.row_ids, entries.col_ids
    if not (known[0].is_unique and known[1].is_unique):
        raise ValueError("A validation set needs a table with distinct labels.")
    row_ids, col_ids, values = validation
    return not_empty(number_entries(row_ids, col_ids, values, known))


def not_empty(entries: Entries) -> Entries:
    if not len(entries.values):
        raise ValueError("There are no observations: every value is missing.")
    return entries
