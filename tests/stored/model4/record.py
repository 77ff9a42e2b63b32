"""Models with every member new in format 4, and the answers that they must keep giving.

Running this file stored both. Do not run it again: the point is that they are old.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxmc

HERE = Path(__file__).parent


def rows(seed, count):
    """A skewed column, a total, a category on a grid, a repeated label and a year."""
    rng, shop = np.random.default_rng(seed), np.arange(count) % 35
    a, b, place = *rng.poisson(4, (2, count)), rng.integers(4, size=count)
    x = place + 0.1 * rng.normal(size=count)
    columns = {
        "x": x,
        "sales": np.exp(x + 3 * np.sin(shop) + 0.1 * rng.normal(size=count)),
        "a": a,
        "b": b,
        "total": a + b,
        "floor": np.array(list("pqrs"))[place],
    }
    frame = pd.DataFrame(columns).mask(rng.random((count, 6)) < 0.15)
    frame.insert(0, "year", 1800 + np.arange(count))
    return frame.assign(shop_id=shop).fillna({"x": -999})


def ratings():
    rng = np.random.default_rng(0)
    i, j = np.nonzero(rng.random((30, 40)) < 0.6)
    stars = 3 + rng.normal(size=30)[i] * rng.normal(size=40)[j] + np.sin(i)
    return i, j, stars.round().clip(1, 5)


def answers(table, entries):
    """For new rows of the table, and for a user of the ratings and a very short one."""
    new = rows(1, 12)
    low, high = table.transform_interval(new, 0.8)
    cells = table.transform(new).assign(low=low.sales, high=high.a)
    return cells, entries.with_rows(([99], [0], [5])).top_k([0, 99], 4)


if __name__ == "__main__":
    models = {
        "table": jaxmc.fit(rows(0, 175), discrete=True, missing_values=-999, folds=2),
        "ratings": jaxmc.fit_entries(*ratings()),
    }
    for name, model in models.items():
        model.save(HERE / f"{name}.jaxmc")
    for name, frame in zip(("cells", "lists"), answers(*models.values()), strict=True):
        frame.to_csv(HERE / f"{name}.csv", index=False)
