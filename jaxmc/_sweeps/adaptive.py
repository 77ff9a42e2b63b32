"""A sweep that spends its trials near the transition."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
from jax.typing import DTypeLike

from jaxmc._host.warnings import warn
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._sweeps import folder as disk
from jaxmc._sweeps.batch import Row
from jaxmc._sweeps.columns import curve_axes
from jaxmc._sweeps.grid import (
    GridOptions,
    Rival,
    Setting,
    Shape,
    coordinates,
    make_grid,
)
from jaxmc._sweeps.logistic import Posterior
from jaxmc._sweeps.runner import Execution, Runner

# Each round tries the rates that have these chances of recovery. Further apart they
# tell the curve's width better, and its centre worse, the more so if it is skewed.
_CHANCES = (1 / 3, 2 / 3)
# A round adds one trial at each rate for this many so far, and at least two. Longer
# rounds share more overhead, and run further past the precision that was asked for.
_ROUND_RATIO = 16
# No interval is believed before this many trials. With fewer, a lucky start ends the
# search with too narrow a one; with more, a sharp transition costs more than it needs.
_LEAST_TRIALS = 60


class Located(NamedTuple):
    """What `locate` returns.

    Attributes:
        points: A row for each curve, with the ``rate`` at which half of the trials are
            recovered, its 95% interval from ``low`` to ``high``, the share of cells
            ``revealed`` there, and the ``trials`` that it took. The point is NaN if it
            lies outside the range of rates.
        trials: Those trials, as from `run`.

    Example:
        >>> jaxmc.sweeps.Located._fields
        ('points', 'trials')
    """

    points: pd.DataFrame
    trials: pd.DataFrame


def locate(
    size: int | Shape | list[int | Shape],
    ranks: int | Sequence[int],
    rates: Sequence[float],
    *,
    precision: float = 0.03,
    trials: int = 2000,
    folder: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    workers: int | None = None,
    progress: bool = False,
    dtype: DTypeLike | None = None,
    **options: Unpack[GridOptions],
) -> Located:
    """Find the rate at which half of the trials are recovered, with an interval.

    For each setting, weighting and method, it fits a logistic curve in the logarithm
    of the rate, runs fresh trials on both sides of its centre, and fits again.
    Undecided trials count as not recovered. The other arguments are those of `run`.

    Args:
        rates: The least and the greatest rate to try.
        precision: It stops when the 95% interval is ± this share of the rate.
        trials: The most for each curve; a warning tells if they do not suffice. A
            stored search may be resumed with another ``precision`` or ``trials``.

    Example:
        >>> found = jaxmc.sweeps.locate(20, 1, [0.5, 8], precision=0.3)
        >>> bool(0.5 < found.points.low[0] < found.points.high[0] < 8)
        True
    """
    grid = make_grid(size, ranks, rates, **options)
    if len(grid.rates) < 2:
        raise ValueError("Give two rates, the least and the greatest to try.")
    grid = grid._replace(rates=[grid.rates[0], grid.rates[-1]])
    check_number("precision", precision, positive=True, at_most=1)
    total = static_count("trials", trials, least=2) * grid.curves()
    execution = Execution(folder, chunk, workers, progress, dtype)
    curves = []
    with Runner(grid, total, execution, is_adaptive=True) as runner:
        for group in grid.groups():
            new = [_Curve(x, y, *grid.rates) for x in group for y in grid.rivals()]
            _search(runner, new, trials, precision)
            curves += new
    table = runner.table(row for curve in curves for row in curve.rows)
    names = curve_axes(table)
    points = pd.DataFrame(
        {name: x.rows[0][name] for name in names} | x.point() for x in curves
    ).sort_values(names, ignore_index=True)
    if runner.path is not None:
        disk.write(runner.path / disk.POINTS, points)
    if outside := points.rate.isna().sum():
        warn(f"The 50% point lies outside the rates on {outside} curves. Widen them.")
    if unfinished := sum(curve.is_open(precision) for curve in curves):
        warn(
            f"{trials:,} trials did not reach a precision of {precision:g} on "
            f"{unfinished} curves. Their intervals are wider; allow more trials."
        )
    return Located(points, table)


class _Curve:
    def __init__(self, setting: Setting, rival: Rival, least: float, most: float):
        self.setting, self.rival, self.least, self.most = setting, rival, least, most
        self.posterior = Posterior(least, most)
        self.rows: list[Row] = []

    def next_round(self, limit: int) -> list[tuple[float, range]]:
        """Rates and their trials. They depend only on the rows, so a search resumes."""
        first, plans = len(self.rows), []
        count = max(first // _ROUND_RATIO, 2)
        for chance in _CHANCES:
            # Rounded, so that rates recur, and do not depend on the machine's rounding.
            rate = float(f"{self.posterior.rate_for(chance):.3g}")
            numbers = range(first, min(first + count, limit))
            plans += (
                [(min(max(rate, self.least), self.most), numbers)] if numbers else []
            )
            first += count
        return plans

    def add(self, rate: float, rows: list[Row]) -> None:
        if any(pd.isna(row.get("recovered")) for row in rows):
            raise ValueError(
                f"The method {self.rival.method} does not return recovered, so it has "
                "no transition to locate."
            )
        recovered = sum(bool(row["recovered"]) for row in rows)
        self.posterior.add(rate, recovered, len(rows) - recovered)
        self.rows += rows

    def is_open(self, precision: float) -> bool:
        _, low, high = self.posterior.centre()
        is_outside = high < self.least or low > self.most
        is_narrow = high / low <= (1 + precision) ** 2
        return len(self.rows) < _LEAST_TRIALS or not (is_outside or is_narrow)

    def point(self) -> Row:
        found = np.full(4, np.nan)
        rate, low, high = self.posterior.centre()
        if self.least <= rate <= self.most:
            # The later trials are near the point, where a line describes the share.
            later = pd.DataFrame(self.rows[len(self.rows) // 2 :])
            design = np.c_[np.ones(len(later)), np.log(later.rate / rate)]
            found[:] = rate, low, high, np.linalg.lstsq(design, later.revealed)[0][0]
        names = ("rate", "low", "high", "revealed")
        return dict(zip(names, found, strict=True)) | {"trials": len(self.rows)}


def _search(runner: Runner, curves: list[_Curve], limit: int, precision: float) -> None:
    """Run rounds of trials until each curve has its precision or ``limit`` trials."""
    while curves:
        plans = [(x, *plan) for x in curves for plan in x.next_round(limit)]
        runner.run(
            batch
            for x, rate, numbers in plans
            for batch in runner.batches(x.setting, [x.rival], [rate], numbers)
        )
        for x, rate, numbers in plans:
            places = (coordinates(x.setting, x.rival, rate, k) for k in numbers)
            x.add(rate, [runner.rows[place] for place in places])
        curves = [x for x in curves if len(x.rows) < limit and x.is_open(precision)]
