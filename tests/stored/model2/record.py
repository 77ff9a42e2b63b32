"""A model that has every member of format 2, and the answers that it must keep giving.

Running this file stored both. Do not run it again: the point is that they are old.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxmc

HERE = Path(__file__).parent


def answers(model):
    """For all cells of the fit, and of three new rows of which one is empty."""
    features = pd.DataFrame({"x": [-1, 0, 2], "kind": list("aba")}, [50, 51, 52])
    new = pd.DataFrame(np.nan, features.index, range(6))
    new.iloc[0, :3], new.iloc[2, 2:] = [1, 0, 2], [3, -1, 0, 1]
    model = model.with_rows(new, row_features=features)
    ids = [*range(24), *features.index]
    pairs = np.repeat(ids, 6), np.tile(range(6), len(ids))
    low, high = model.predict_interval(*pairs, 0.8)
    found = {"estimate": model.predict(*pairs), "low": low, "high": high}
    return pd.DataFrame(found), model.top_k(ids, 2)


if __name__ == "__main__":
    rng, time = np.random.default_rng(0), np.arange(24)
    features = pd.DataFrame({"x": rng.normal(size=24), "kind": list("ab" * 12)})
    table = np.c_[features.x, np.sin(time / 4)] @ rng.normal(size=(2, 6))
    table += 0.2 * rng.normal(size=table.shape)
    table[(rng.random(table.shape) < 0.3) | (time == 9)[:, None]] = np.nan
    model = jaxmc.fit(
        table,
        method="pattern",
        row_features=features,
        ordered="rows",
        loss="huber",
        cell_weights=rng.uniform(0.5, 2, table.shape),
    )
    model.save(HERE / "model.jaxmc")
    for name, frame in zip(("cells", "lists"), answers(model), strict=True):
        frame.to_csv(HERE / f"{name}.csv", index=False)
