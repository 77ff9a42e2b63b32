"""The columns of a table of trials, and of its summary."""

import pandas as pd

POINT = ["n_rows", "n_cols", "rank", "exponent", "rate", "weights"]
NAMES = ["method", "sampler"]
RESERVED = {*POINT, *NAMES, "trial", "revealed", "trials", "undecided"}
# What the built-in methods return.
OUTCOMES = {"recovered", "failed", "invalid", "evidence", "margin", "proved_at"}
OUTCOMES |= {"steps", "error", "converged"}


def axes(table: pd.DataFrame) -> list[str]:
    """The columns that name a point of the grid.

    The sweep's parameters are those that stand between the sampler and the trial. So
    a table tells its own axes, also once it has been saved, filtered or joined.
    """
    columns = list(map(str, table))
    last = "trials" if "trials" in columns else "trial"
    parameters = []
    if "sampler" in columns and last in columns:
        parameters = columns[columns.index("sampler") + 1 : columns.index(last)]
    named = [name for name in NAMES if name in columns]
    return list(dict.fromkeys([*POINT, *named, *parameters]))


def curve_axes(table: pd.DataFrame) -> list[str]:
    """The columns that name a curve over the rates."""
    return [name for name in axes(table) if name != "rate"]
