"""The results of a sweep. Both plots take its trials or their summary."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import pyplot, ticker
from matplotlib.figure import Figure

from jaxmc._sweeps.results import CURVE, as_summary, transitions

_LABELS = {"rate": "draws per cell", "revealed": "share of cells revealed"}
_MARKERS = "osD^v<>"
# Three panels fit the width of a page. More panels in all would be too slow to lay out.
_PANEL_COLUMNS, _MAX_PANELS = 3, 60
# More ticks name more ranks, until their labels overlap.
_MAX_RANK_TICKS = 12


def recovery_curves(
    results: pd.DataFrame, x: Literal["rate", "revealed"] = "rate"
) -> Figure:
    """The share of trials recovered, with 95% intervals and a dotted 50% point.

    There is a curve for each weighting, in a panel for each shape, rank and exponent.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.plots.recovery_curves(trials, x="revealed").axes[0].get_xlabel()
        'share of cells revealed'
    """
    if x not in _LABELS:
        raise ValueError(f'x must be "rate" or "revealed", but is {x!r}.')
    summary = as_summary(results)
    order, lines = sorted(set(summary.weights)), {}
    for ax, panel in _panels(summary, within="weights"):
        midpoints = transitions(panel).set_index("weights")[x]
        for name, curve in panel.groupby("weights"):
            k = order.index(name)
            colour, marker = f"C{k}", _MARKERS[k % len(_MARKERS)]
            share = curve.recovered / curve.trials
            style = {"color": colour, "marker": marker, "fillstyle": "none"}
            (lines[name],) = ax.plot(curve[x], share, markersize=4, **style)
            ax.fill_between(curve[x], curve.low, curve.high, color=colour, alpha=0.15)
            ax.vlines(midpoints[name], 0, 0.5, colour, "dotted")
        ax.set(xlabel=_LABELS[x], ylabel="share recovered", ylim=(-0.03, 1.03))
        if x == "rate":
            _log_rates(ax)
    ax.figure.legend(
        lines.values(), lines, loc="outside upper center", ncols=4, frameon=False
    )
    return ax.figure


def phase_diagram(results: pd.DataFrame) -> Figure:
    """The share recovered by rank and rate, with the line of `sweeps.transitions`.

    There is a panel for each shape, exponent and weighting.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.plots.phase_diagram(trials).axes[0].get_ylabel()
        'rank'
    """
    for ax, panel in _panels(as_summary(results), within="rank"):
        panel = panel.assign(share=panel.recovered / panel.trials)
        shares = panel.pivot(index="rank", columns="rate", values="share")
        rates, ranks = np.exp(_edges(np.log(shares.columns))), _edges(shares.index)
        mesh = ax.pcolormesh(rates, ranks, shares, vmin=0, vmax=1, cmap="Blues")
        midpoints = transitions(panel)
        ax.plot(
            midpoints.rate, midpoints["rank"], "o-", color="tab:orange", markersize=4
        )
        ax.set(xlabel=_LABELS["rate"], ylabel="rank")
        ax.set_yticks(shares.index[:: len(shares) // _MAX_RANK_TICKS + 1])
        _log_rates(ax)
    label = "share recovered (line: 50%)"
    ax.figure.colorbar(mesh, ax=ax.figure.axes, label=label, aspect=30)
    return ax.figure


def _panels(summary: pd.DataFrame, within: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """A titled panel for each curve, with those that differ in ``within`` together."""
    groups = summary.groupby([name for name in CURVE if name != within])
    if not 0 < len(groups) <= _MAX_PANELS:
        raise ValueError(
            f"These results make {len(groups)} panels, but a figure holds 1 to "
            f"{_MAX_PANELS}. Select rows, as in results.query('rank == 5')."
        )
    n_columns = 2 if len(groups) == 4 else min(len(groups), _PANEL_COLUMNS)
    n_rows = -(-len(groups) // n_columns)
    size = (max(3.5 * n_columns, 5.5), 2.7 * n_rows + 0.6)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for i, (_, panel) in enumerate(groups, 1):
        point = panel.iloc[0]
        last = f"rank {point['rank']}" if within == "weights" else point.weights
        title = f"{point.n_rows} x {point.n_cols}, exponent {point.exponent:g}, {last}"
        ax = figure.add_subplot(n_rows, n_columns, i)
        ax.set_title(title, fontsize="medium")
        yield ax, panel


def _edges(centres: Any) -> np.ndarray:
    x = np.asarray(centres, float)
    steps = np.diff(x) if len(x) > 1 else np.ones(1)
    return np.r_[x[0] - steps[0] / 2, (x[1:] + x[:-1]) / 2, x[-1] + steps[-1] / 2]


def _log_rates(ax: Any) -> None:
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
