"""`effects`, as users call it."""

import math
from collections.abc import Hashable, Iterable

from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._panels.estimation import Options, estimate
from jaxmc._panels.panel import Names, read_panel
from jaxmc._panels.result import Effects

# Each method with its share of SDID.
METHODS, FITS_PER = {"blend": None, "trop": 0.0, "sdid": 1.0}, ("cohort", "cell")
_MAX_PLACEBOS = 10_000


def effects(
    frame: object,
    *,
    unit: Hashable,
    time: Hashable,
    outcome: Hashable,
    treated: Hashable,
    covariates: Iterable[Hashable] | str | None = (),
    method: str = "blend",
    per: str = "cohort",
    lam: float | None = None,
    time_decay: float | None = None,
    unit_decay: float | None = None,
    placebos: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Effects:
    """Estimate the effect of a treatment on a panel, with its interval.

    The treated cells are filled as holes, with what they would have been without
    treatment. A *placebo* does the same to units that were never treated. Placebos tune
    the method, and give the standard errors.

    Args:
        frame: A long table, with a row for each unit and time, in any order. Rows and
            outcomes may be missing.
        unit, time, outcome: The names of those columns. Times are numbers or dates.
        treated: The column that is 1 while a unit is under treatment, and else 0. Units
            may start at different times, and may stop.
        covariates: Columns of numbers that move the outcome, and that the treatment
            does not move.
        method: ``"trop"``, a low-rank fit weighted towards nearby periods and like
            units; ``"sdid"``, synthetic difference in differences; or ``"blend"``,
            their mean, in which the one that does better on placebos counts more.
        per: ``"cohort"`` makes one fit for the units that are treated together.
            ``"cell"`` makes one for each treated cell, which takes far longer.
        lam, time_decay, unit_decay: Fix TROP's λ, a or b. It minimises
            Σ exp(−a·lag − b·distance)·r² + λ‖L‖*. A λ of inf leaves L out.
        placebos: How many give the standard errors; by default 20 to 50. With one
            treated unit, there is at most one for each control.
        seed: Draws the placebos.
        progress: Whether to show a progress bar.

    Example:
        >>> import pandas as pd
        >>> rows = [(u, t, u == 0 and t > 5) for u in range(6) for t in range(9)]
        >>> frame = pd.DataFrame(rows, columns=["shop", "week", "sale"])
        >>> frame["units"] = frame.shop + frame.week**2 + 3 * frame.sale
        >>> names = {"unit": "shop", "time": "week", "outcome": "units"}
        >>> round(jaxmc.effects(frame, treated="sale", **names).average, 3)
        3.0
    """
    listed = [covariates] if isinstance(covariates, str) else covariates
    names = Names(unit, time, outcome, treated, [] if listed is None else list(listed))
    fixed = _fixed(method, per, lam=lam, time_decay=time_decay, unit_decay=unit_decay)
    if placebos is not None:
        check_number(
            "placebos", static_count("placebos", placebos, 0), at_most=_MAX_PLACEBOS
        )
    seed = static_count("seed", seed, least=0)
    options = Options(METHODS[method], per == "cell", fixed, placebos, seed)
    panel = read_panel(frame, names)
    with (
        float64(),
        in_numpy(),
        one_thread(),
        progress_bar(progress, desc="Placebos", unit=" fits", leave=False) as bar,
    ):
        result = estimate(panel, names.covariates, options, bar.update)
    if placebos != 0 and math.isnan(result.standard_error):
        warn(
            "There is no standard error, which needs two units that are never treated, "
            "or two that are. Add untreated units."
        )
    return result


def _fixed(method: str, per: str, **kernel: float | None) -> dict[str, float]:
    """Check the options, and return the hyperparameters that are not to be tuned."""
    for name, given, allowed in ("method", method, METHODS), ("per", per, FITS_PER):
        if given not in allowed:
            raise ValueError(
                f"{name} must be one of {list(allowed)}, but is {given!r}."
            )
    fixed = {name: x for name, x in kernel.items() if x is not None}
    for name, x in fixed.items():
        check_number(
            name, 1 if (name, x) == ("lam", math.inf) else x, positive=name == "lam"
        )
    if method == "sdid" and fixed:
        raise ValueError(f"{min(fixed)} belongs to TROP, so method='sdid' takes none.")
    return {name: float(x) for name, x in fixed.items()}
