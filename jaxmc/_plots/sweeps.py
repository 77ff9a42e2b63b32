"""The results of a sweep. Each plot takes its trials or their summary."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from jaxmc._plots.panels import COMPARED, add_legend, curves, is_gaussian, panels
from jaxmc._sweeps.columns import NAMES, POINT, axes
from jaxmc._sweeps.results import as_summary, transitions
from jaxmc.theory import gaussian_threshold

_LABELS = {"rate": "draws per cell", "revealed": "share of cells revealed"}
# More ticks name more ranks, until their labels overlap.
_MAX_RANK_TICKS = 12


def recovery_curves(
    results: pd.DataFrame, x: Literal["rate", "revealed"] = "rate", *, ax: Any = None
) -> Figure:
    """The share of trials recovered, with 95% intervals and a dotted 50% point.

    There is a curve for each method, weighting and sampler, in a panel for each shape,
    rank, exponent and value of a parameter.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.plots.recovery_curves(trials, x="revealed").axes[0].get_xlabel()
        'share of cells revealed'
    """
    if x not in _LABELS:
        raise ValueError(f'x must be "rate" or "revealed", but is {x!r}.')
    summary = as_summary(results)
    drawn = panels(summary, ["rate", *COMPARED], ax)
    for one, panel in drawn:
        for curve, style in curves(summary, panel):
            colour = style["color"]
            one.plot(curve[x], curve.recovered / curve.trials, **style)
            one.fill_between(curve[x], curve.low, curve.high, color=colour, alpha=0.15)
            one.vlines(transitions(curve)[x], 0, 0.5, colour, "dotted")
        one.set(xlabel=_label(x, panel), ylabel="share recovered", ylim=(-0.03, 1.03))
        if x == "rate":
            _log_rates(one)
    add_legend([one for one, _ in drawn], ax is None)
    return one.figure


def error_curves(
    results: pd.DataFrame, x: str | None = None, y: str = "error", *, ax: Any = None
) -> Figure:
    """Any number that the trials record, against the rate or another axis.

    Trials give their median, in a band between the quartiles; a summary gives its mean.
    There is a curve for each method, weighting and sampler that records ``y``, in a
    panel for each value of the remaining axes.

    Args:
        x: "rate", "revealed", "rank", "exponent" or a parameter, such as "noise". By
            default it is the rate or, if there is only one, a parameter that varies.
        y: The column to draw. Its scale is logarithmic if it is positive.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.plots.error_curves(trials, y="margin").axes[0].get_ylabel()
        'median margin'
    """
    names = axes(results)
    parameters = [name for name in names if name not in (*POINT, *NAMES)]
    choices = ["rate", *parameters, "rank", "exponent", "revealed"]
    x = x or next(
        (name for name in choices[:-1] if results[name].nunique() > 1), "rate"
    )
    recorded = [name for name in results.columns if name not in (*names, "trial")]
    for letter, name, known in (("x", x, choices), ("y", y, recorded)):
        if name not in known:
            raise ValueError(f"{letter} is {name!r}. Choose from {', '.join(known)}.")
    along, is_summary = "rate" if x == "revealed" else x, "trials" in results
    table = results.astype({y: float})
    compared = [name for name in COMPARED if name in table]
    table = table[table.groupby(compared)[y].transform("count") > 0]
    drawn = panels(table, [along, *COMPARED], ax)
    for one, panel in drawn:
        for curve, style in curves(table, panel):
            groups = curve.groupby(along)
            xs = groups.revealed.mean() if x == "revealed" else groups.size().index
            # NumPy's quantiles, since a NaN should leave a gap, and not drop out.
            low, middle, high = np.transpose(
                [np.quantile(values, [0.25, 0.5, 0.75]) for _, values in groups[y]]
            )
            one.plot(xs, middle, **style)
            one.fill_between(xs, low, high, color=style["color"], alpha=0.15)
        one.set_xlabel(_label(x, panel))
        one.set_ylabel(f"{'mean' if is_summary else 'median'} {y}")
        if table[y].min() > 0:
            one.set_yscale("log")
        if x == "rate":
            _log_rates(one)
        elif table[x].dtype.kind in "if" and 0 < 10 * table[x].min() <= table[x].max():
            one.set_xscale("log")
    add_legend([one for one, _ in drawn], ax is None)
    return one.figure


def phase_diagram(results: pd.DataFrame, *, ax: Any = None) -> Figure:
    """The share recovered by rank and rate, with the line of `sweeps.transitions`.

    A dashed line marks where the cells revealed equal the r (n1 + n2 − r) degrees of
    freedom, below which no method recovers a generic matrix. Under the Gaussian sampler
    a curve shows `jaxmc.theory.gaussian_threshold`. There is a panel for each value of
    the other axes.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.plots.phase_diagram(trials).axes[0].get_ylabel()
        'rank'
    """
    drawn = panels(as_summary(results), ["rate", "rank"], ax)
    for one, panel in drawn:
        panel = panel.assign(share=panel.recovered / panel.trials)
        shares = panel.pivot(index="rank", columns="rate", values="share")
        rates, ranks = np.exp(_edges(np.log(shares.columns))), _edges(shares.index)
        mesh = one.pcolormesh(rates, ranks, shares, vmin=0, vmax=1, cmap="Blues")
        midpoints = transitions(panel)
        style = {"color": "tab:orange", "markersize": 4, "label": "half recovered"}
        one.plot(midpoints.rate, midpoints["rank"], "o-", **style)
        limits = [_information_limit(curve) for _, curve in panel.groupby("rank")]
        if np.isfinite(limits).any():
            one.plot(limits, shares.index, "k.--", label="degrees of freedom")
        if is_gaussian(panel):
            shape = int(panel.n_rows.iloc[0]), int(panel.n_cols.iloc[0])
            between = np.linspace(max(ranks[0], 0), min(ranks[-1], *shape), 40)
            theory = [float(gaussian_threshold(shape, rank)) for rank in between]
            one.plot(theory, between, color="tab:red", label="theory", scalex=False)
        one.set(xlabel=_label("rate", panel), ylabel="rank")
        one.set_yticks(shares.index[:: len(shares) // _MAX_RANK_TICKS + 1])
        _log_rates(one)
    used = [one for one, _ in drawn]
    one.figure.colorbar(mesh, ax=used, label="share recovered", aspect=30)
    add_legend(used, ax is None)
    return one.figure


def _label(x: str, panel: pd.DataFrame) -> str:
    if x in _LABELS and is_gaussian(panel):
        return "measurements per cell"
    return _LABELS.get(x, x)


def _information_limit(curve: pd.DataFrame) -> float:
    """The rate that reveals as many cells as there are degrees of freedom, or NaN."""
    n_rows, n_cols, rank = curve[["n_rows", "n_cols", "rank"]].iloc[0]
    share = rank * (n_rows + n_cols - rank) / (n_rows * n_cols)
    revealed, rates = np.log(curve.revealed.cummax()), np.log(curve.rate)
    return float(np.exp(np.interp(np.log(share), revealed, rates, np.nan, np.nan)))


def _edges(centres: Any) -> np.ndarray:
    x = np.asarray(centres, float)
    steps = np.diff(x) if len(x) > 1 else np.ones(1)
    return np.r_[x[0] - steps[0] / 2, (x[1:] + x[:-1]) / 2, x[-1] + steps[-1] / 2]


def _log_rates(ax: Any) -> None:
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
