"""Prop 99 as a table of years by states, with one state's last twelve years hidden."""

import numpy as np
import panel_data
from output import publish

import jaxmc

START, DRAWS = 1989, 20
CALLS = {
    "years by states": (False, {}),
    "the same, ordered": (False, {"ordered": "rows"}),
    "states by years": (True, {}),
}


def hidden(sales, state, is_transposed, options):
    """The mean effect, the share of cells covered, and whether the draws cover it."""
    table, truth = sales.copy(), sales.loc[START:, state]
    table.loc[START:, state] = np.nan

    def block(x):
        return (x.T if is_transposed else x).loc[START:, state]

    table = table.T if is_transposed else table
    model = jaxmc.fit(table, **options)
    low, high = map(block, model.transform_interval(table, 0.9))
    effect, covers = (truth - block(model.transform(table))).mean(), np.nan
    if not options:
        means = [block(x).mean() for x in jaxmc.impute(table, DRAWS)]
        # Rubin's rule, with Student's t at 19 degrees of freedom.
        half = 2.093 * np.std(means, ddof=1) * np.sqrt(1 + 1 / DRAWS)
        covers = abs(np.mean(means) - truth.mean()) <= half
    return effect, truth.between(low, high).mean(), covers


def rows():
    sales = panel_data.wide("california_prop99.csv", "PacksPerCapita").T
    untreated = sales.drop(columns="California")
    for name, call in CALLS.items():
        found = [hidden(untreated, x, *call) for x in untreated.columns[::2]]
        errors, cells, means = np.transpose(found)
        row = {
            "table": name,
            "California": hidden(sales, "California", *call)[0],
            "RMSE of 19 untreated states": np.sqrt(np.mean(errors**2)),
            "90% covers": cells.mean(),
            "means that impute covers": means.sum(),
        }
        print(row, flush=True)
        yield row


if __name__ == "__main__":
    publish("panel_blocks", rows())
