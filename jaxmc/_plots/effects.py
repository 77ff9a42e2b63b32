"""The effect of a treatment, with the fit before it."""

from collections.abc import Sequence

from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from jaxmc._panels.result import Effects
from jaxmc._plots.panels import given_axes


def effects(result: Effects, *, ax: Sequence[Axes] | None = None) -> Figure | SubFigure:
    """The treated units' mean outcome and counterfactual, and below them the effect.

    Left of the treatment, the effect is the misfit. Noise explains the gray band.
    The open circles are what the method finds if it is told that the treatment began
    earlier. If those are far from zero, the effect on the right may be a misfit too.

    Example:
        >>> import pandas as pd
        >>> from jaxmc import plots
        >>> rows = [(u, t, u == 0 and t > 5) for u in range(6) for t in range(9)]
        >>> frame = pd.DataFrame(rows, columns=["shop", "week", "sale"])
        >>> frame["units"] = frame.shop + frame.week**2 + 3 * frame.sale
        >>> names = {"unit": "shop", "time": "week", "outcome": "units"}
        >>> result = jaxmc.effects(frame, treated="sale", **names)
        >>> plots.effects(result).axes[1].get_ylabel()
        'effect'
    """
    if ax is None:
        ax = pyplot.subplots(2, sharex=True, figsize=(7, 6.4), layout="constrained")[1]
    (upper, lower), table = given_axes(ax, 2), result.by_time
    upper.plot(table.outcome, color="C0", label="observed")
    upper.plot(table.counterfactual, "--", color="C1", label="without treatment")
    average, low, high = map(result._shown, (result.average, *result.interval()))
    title = f"average effect {average}, 95% interval {low} to {high}"
    upper.set(ylabel="mean outcome of the treated units", title=title)

    lower.axhline(0, color="black", linewidth=0.8)
    before, after = table.loc[:-1], table.loc[0:]
    lower.plot(before.effect, color="gray", label="misfit before treatment")
    usual = before.high - before.effect
    lower.fill_between(
        before.index, -usual, usual, color="0.92", label="95% range of noise"
    )
    if before.backdated.notna().any():
        circles = {"color": "C3", "fillstyle": "none"}
        lower.plot(before.backdated, "o", **circles, label="effect if dated back")
    spread = after.high - after.effect
    bars = {"fmt": "o", "color": "C0", "markersize": 4, "elinewidth": 1}
    lower.errorbar(
        after.index, after.effect, spread, **bars, label="effect, 95% interval"
    )
    lower.set(xlabel="periods since the treatment began", ylabel="effect")
    lower.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    for one in upper, lower:
        one.axvline(-0.5, color="black", linewidth=0.8, linestyle=":")
    upper.legend(frameon=False)
    lower.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return upper.figure
