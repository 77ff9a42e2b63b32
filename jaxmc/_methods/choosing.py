"""Which method fits the data, and whether their columns are scaled first."""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.base import Fit
from jaxmc._methods.gaps import find_runs, persistence
from jaxmc._methods.gaussian.shared_unit import shares_unit
from jaxmc._methods.gaussian.training import fit_gaussian
from jaxmc._methods.losses import loss_of
from jaxmc._methods.options import FitOptions
from jaxmc._methods.pattern_evidence import pattern_helps
from jaxmc._tables.entries import Entries
from jaxmc._tables.extremes import trusted
from jaxmc._tables.scaling import are_on_one_scale, wants_scaling
from jaxmc._tables.table import Table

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
# A panel has at most this many rows for each column, and at least this many columns. In
# a longer or narrower table, the Gaussian method is the more accurate in runs too.
_MAX_PANEL_RATIO, _MIN_PANEL_WIDTH = 3, 10
# A short random walk has more, and a wide table that is merely sorted has less.
_MIN_PERSISTENCE = 0.6
_PANEL = 'the table is a panel with runs of holes, which ordered="rows" may fill better'
# Options that mean something only to the convex methods.
_CONVEX_OPTIONS = (
    *("lam", "mix", "max_rank", "offsets", "tol", "validation", "loss", "ordered"),
    *("row_features", "col_features", "cell_weights"),
)


class Choice(NamedTuple):
    method: str
    scale: bool
    reason: str


def choose(table: Table, options: FitOptions) -> Choice:
    """Choose the method and the scaling. This is the whole rule."""
    entries = trusted(table.entries, loss_of(options.loss).name == "huber")
    row_counts, column_counts = (x[x > 0] for x in entries.counts())
    width, given = (
        len(column_counts),
        [x for x in _CONVEX_OPTIONS if _is_given(x, options)],
    )
    density = row_counts.mean() / width

    def chosen(method: str, reason: str) -> Choice:
        return Choice(method, _is_scaled(table, entries, method, options), reason)

    if options.method == "gaussian" or options.named_categories:
        _check_gaussian(len(row_counts), width, given, options)
        asked = "it was asked for" if options.method == "gaussian" else None
        return chosen("gaussian", asked or "categories were named")
    if options.method != "auto":
        return chosen(options.method, "it was asked for")
    obstacles = {
        "the data are a list of entries": not table.is_dense,
        f"{given[0] if given else ''} was given": bool(given),
        "only one row has values": len(row_counts) < 2,
        f"the table has over {_MAX_COLUMNS} columns": width > _MAX_COLUMNS,
        f"under {_MIN_DENSITY:.0%} of the cells are observed": density < _MIN_DENSITY,
        f"a typical row has over {_MAX_TYPICAL_HOLES} holes": (
            np.mean((width - row_counts) ** 3.0) > _MAX_TYPICAL_HOLES**3
        ),
    }
    if reason := next((x for x, holds in obstacles.items() if holds), None):
        weighted = chosen("weighted", f"{reason}, and the pattern does not help")
        if weighted.scale:
            return weighted._replace(reason=f"{reason}, and the columns are scaled")
        # Runs of holes tell their lines apart, but say nothing of the values in them.
        if not find_runs(entries) and pattern_helps(entries, options.seed):
            return Choice("pattern", False, f"{reason}, and the pattern helps")
        return weighted
    if _is_panel(entries) and not (weighted := chosen("weighted", _PANEL)).scale:
        return weighted
    are_sparse_ratings = density < _MAX_PATTERN_DENSITY and are_on_one_scale(entries)
    if are_sparse_ratings and pattern_helps(entries, options.seed):
        return chosen("pattern", "the table holds sparse ratings whose pattern helps")
    return chosen("gaussian", f"the data are a table of up to {_MAX_COLUMNS} columns")


def fit_by_method(table: Table, options: FitOptions) -> Fit:
    """Fit by the method that ``options`` names, whose ``scale`` is a bool."""
    if options.method == "gaussian":
        return fit_gaussian(table, options)
    from jaxmc._methods.convex.training import fit_convex  # here, since it loads JAX

    return fit_convex(table, options)


def _is_panel(entries: Entries) -> bool:
    """Return whether the rows are a short stretch of time, with runs of holes in it.

    The Gaussian method takes rows for independent, so it would be too sure there.
    """
    count, width = (np.count_nonzero(x) for x in entries.counts())
    if count > _MAX_PANEL_RATIO * width or width < _MIN_PANEL_WIDTH:
        return False
    runs = find_runs(entries)
    return bool(runs and runs.axis == 0 and persistence(entries, 0) > _MIN_PERSISTENCE)


def _is_given(name: str, options: FitOptions) -> bool:
    """Return whether an option asks for more than the Gaussian method does anyway."""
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


def _is_scaled(
    table: Table, entries: Entries, method: str, options: FitOptions
) -> bool:
    scale, loss = options.scale, loss_of(options.loss)
    if scale not in (True, False, "auto"):
        raise ValueError(f'scale must be True, False or "auto", but is {scale!r}.')
    if scale != "auto" and scale and loss.is_in_data_units:
        raise ValueError(
            f"The {loss.name} loss needs the values as they are. Leave scale out."
        )
    if scale != "auto":
        return bool(scale)
    # Columns that are in an order share their unit.
    if not table.is_dense or loss.is_in_data_units or options.ordered == "columns":
        return False
    # The Gaussian method estimates a column's spread with the model, so few values do.
    differ = (
        not are_on_one_scale(entries)
        if method == "gaussian"
        else wants_scaling(entries)
    )
    return differ and not shares_unit(entries, options.seed, _is_panel(entries))
