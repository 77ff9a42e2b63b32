"""Laying a sweep's results out in panels, on a new figure or on the user's axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot

from jaxmc._sweeps.builtin import BUILT_IN
from jaxmc._sweeps.columns import axes
from jaxmc._sweeps.grid import NO_WEIGHTS
from jaxmc._sweeps.samplers import DEFAULT_EXPONENT, SAMPLERS, WITH_EXPONENT

# The columns that say what is compared, and so tell the curves of a panel apart.
COMPARED = ["method", "weights", "sampler"]
_MARKERS = "osD^v<>"
# Three panels fit the width of a page. More panels in all would be too slow to lay out.
_PANEL_COLUMNS, _MAX_PANELS = 3, 60
# More settings on one line of a title would be wider than its panel.
_TITLE_WORDS = 3


def given_axes(ax: Any, count: int, remedy: str = "") -> list[Any]:
    """One Axes, or a list or array of them, as a list of this length."""
    found = list(np.ravel(ax))
    if len(found) != count:
        raise ValueError(
            f"This plot has {count} panels, but ax holds {len(found)} axes. "
            f"Pass a list of {count}{remedy}."
        )
    return found


def panels(
    table: pd.DataFrame, within: Sequence[str], ax: Any
) -> list[tuple[Any, pd.DataFrame]]:
    """A titled panel for each group of points that differ only in ``within``."""
    names = [name for name in axes(table) if name not in within]
    groups = [group for _, group in table.groupby(names)]
    remedy = "select rows, as in results.query('rank == 5')"
    if ax is not None:
        found = given_axes(ax, len(groups), f", or {remedy}")
    elif 0 < len(groups) <= _MAX_PANELS:
        found = _new_axes(len(groups))
    else:
        raise ValueError(
            f"These results make {len(groups)} panels, but a figure holds 1 to "
            f"{_MAX_PANELS}: {remedy}."
        )
    for one, group in zip(found, groups, strict=True):
        point = group.iloc[0]
        words = [f"{point.n_rows} x {point.n_cols}"]
        unused = [] if _uses_exponent(table, group) else ["exponent"]
        words += [
            f"{name} {point[name]}".removesuffix(".0")
            for name in names
            if name not in ("n_rows", "n_cols", *COMPARED, *unused)
        ]
        starts = range(0, len(words), _TITLE_WORDS)
        lines = [", ".join(words[k : k + _TITLE_WORDS]) for k in starts]
        lines += [_label(table, point)] if "weights" in names else []
        one.set_title("\n".join(lines), fontsize="medium")
    return list(zip(found, groups, strict=True))


def curves(
    table: pd.DataFrame, panel: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """A panel's curves, each with the style that it has in every panel."""
    names = [name for name in COMPARED if name in table]
    order = [key for key, _ in table.groupby(names)]
    for key, curve in panel.groupby(names):
        k = order.index(key)
        style = {"color": f"C{k}", "marker": _MARKERS[k % len(_MARKERS)]}
        label = _label(table, curve.iloc[0])
        yield curve, style | {"label": label, "fillstyle": "none", "markersize": 4}


def add_legend(drawn: list[Any], is_own_figure: bool) -> None:
    """One for all panels: above a figure of ours, or else in the first of them."""
    lines = {
        label: line
        for ax in drawn
        for line, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if is_own_figure:
        place = {"loc": "outside upper center", "ncols": 4 if len(drawn) > 1 else 3}
        drawn[0].figure.legend(lines.values(), lines, frameon=False, **place)
    else:
        drawn[0].legend(lines.values(), lines, fontsize="small")


def _uses_exponent(table: pd.DataFrame, group: pd.DataFrame) -> bool:
    """A user's sampler is given an exponent, but is taken to use only a chosen one."""
    samplers = set(group.get("sampler", WITH_EXPONENT))
    is_chosen = (table.exponent != DEFAULT_EXPONENT).any()
    return bool(samplers & WITH_EXPONENT or (samplers - set(SAMPLERS) and is_chosen))


def _label(table: pd.DataFrame, point: pd.Series) -> str:
    """The names that tell this curve from the others."""
    weighted = table.weights[table.weights != NO_WEIGHTS]
    columns = {name: table.get(name, weighted[:0]) for name in COMPARED}
    columns["weights"] = weighted
    words = [point[name] for name, column in columns.items() if column.nunique() > 1]
    words = [word for word in words if word != NO_WEIGHTS]
    if words:
        return ", ".join(words)
    # Only a built-in method is known to use its weights, and only on cells.
    is_own = point.get("method", "certificate") not in BUILT_IN["method"]
    if point.weights == NO_WEIGHTS or is_own:
        return point.method
    return "Gaussian measurements" if is_gaussian(table) else point.weights


def is_gaussian(table: pd.DataFrame) -> bool:
    return set(table.get("sampler", [])) == {"gaussian"}


def _new_axes(count: int) -> list[Any]:
    n_columns = 2 if count == 4 else min(count, _PANEL_COLUMNS)
    n_rows = -(-count // n_columns)
    size = (max(3.5 * n_columns, 5.5), 2.7 * n_rows + 0.6)
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, k + 1) for k in range(count)]
