"""Which method fits the data, and whether their columns are scaled first."""

import dataclasses

import numpy as np

from jaxmc._methods.convex.losses import Loss
from jaxmc._methods.options import FitOptions
from jaxmc._methods.pattern_test import pattern_helps
from jaxmc._methods.shared_unit import shares_unit
from jaxmc._tables.codes import typical
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import are_on_one_scale, wants_scaling

# The Gaussian method's time for a row grows with the cube of its holes, and its memory
# with the square of the columns. Beyond the first two limits the convex methods are the
# faster, and beyond the last it is refused.
_MAX_COLUMNS, _MAX_TYPICAL_HOLES, _MAX_COLUMNS_IF_NAMED = 400, 150, 1000
# With a smaller share observed, EM crawls, and the convex methods are as accurate.
_MIN_DENSITY = 0.15
# Ratings with a smaller share observed may owe something to their pattern. A higher
# limit would test more tables, whose holes tell little, and compile for those that
# pass.
_MAX_PATTERN_DENSITY = 0.5
# Options that mean something only to the convex methods.
_CONVEX_OPTIONS = (
    *("lam", "mix", "max_rank", "offsets", "tol", "validation", "loss", "ordered"),
    *("row_features", "col_features", "cell_weights"),
)


def resolved(entries: Entries, is_table: bool, options: FitOptions) -> FitOptions:
    """With ``scale`` a bool, and ``method`` "gaussian" if that is the one to use.

    ``is_table``: the entries are those of a dense table.
    """
    scale, has_link = options.scale, Loss(options.loss).has_link
    if scale not in (True, False, "auto"):
        raise ValueError(f'scale must be True, False or "auto", but is {scale!r}.')
    if scale != "auto" and scale and has_link:
        raise ValueError(
            f"The {options.loss} loss needs the values as they are. Leave scale out."
        )
    is_gaussian = _is_gaussian(entries, is_table, options)
    if scale == "auto":
        scale = is_table and _is_scaled(
            typical(entries, options.loss), is_gaussian, options
        )
    method = "gaussian" if is_gaussian else options.method
    return dataclasses.replace(options, scale=scale, method=method)


def _is_gaussian(entries: Entries, is_table: bool, options: FitOptions) -> bool:
    given = [name for name in _CONVEX_OPTIONS if _is_given(name, options)]
    row_counts, column_counts = (x[x > 0] for x in entries.counts())
    if options.method == "gaussian" or options.named_categories:
        _check_gaussian(len(row_counts), len(column_counts), given, options)
        return True
    if options.method != "auto" or given or not is_table or len(row_counts) < 2:
        return False
    holes = len(column_counts) - row_counts
    density = row_counts.mean() / len(column_counts)
    return bool(
        len(column_counts) <= _MAX_COLUMNS
        and np.mean(holes**3.0) <= _MAX_TYPICAL_HOLES**3
        and density >= _MIN_DENSITY
        and not (
            density < _MAX_PATTERN_DENSITY
            and are_on_one_scale(entries)
            and pattern_helps(entries, options.seed)
        )
    )


def _is_given(name: str, options: FitOptions) -> bool:
    value, default = getattr(options, name), getattr(FitOptions, name)
    return not (type(value) is type(default) and value == default)


def _check_gaussian(
    rows: int, columns: int, given: list[str], options: FitOptions
) -> None:
    subject = 'method="gaussian"'
    if options.method != "gaussian":
        subject = "Naming categories needs the Gaussian method, which"
        given = given + [f'method="{options.method}"'] * (options.method != "auto")
    if given:
        raise ValueError(f"{subject} does not take {given[0]}. Leave one of them out.")
    if rows < 2:
        raise ValueError(f"{subject} needs observations in two rows or more.")
    if columns > _MAX_COLUMNS_IF_NAMED:
        raise ValueError(
            f"{subject} takes up to {_MAX_COLUMNS_IF_NAMED:,} columns, but there are "
            f'{columns:,}. Transpose the table, or use method="weighted".'
        )


def _is_scaled(entries: Entries, is_gaussian: bool, options: FitOptions) -> bool:
    if is_gaussian:
        return not (are_on_one_scale(entries) or shares_unit(entries, options.seed))
    # Columns that are in an order share their unit.
    if Loss(options.loss).has_link or options.ordered == "columns":
        return False
    # A given λ, mix or cap is for the columns as `wants_scaling` alone has them.
    is_fixed = any(_is_given(name, options) for name in ("lam", "mix", "max_rank"))
    return wants_scaling(entries) and (
        is_fixed or not shares_unit(entries, options.seed)
    )
