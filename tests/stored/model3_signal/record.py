"""A model of format 3 with its noise level and floors, and the answers that it gave.

Running this file at commit 7613b16 stored both. Do not run it again: the point is that
they are old.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxmc

HERE = Path(__file__).parent


def answers(model):
    """The components, and the estimates of the first column."""
    found = model.components()._asdict()
    found["estimates"] = model.predict(range(30), "a")
    found["report"] = model.report.noise, model.report.components
    return {name: np.asarray(x, float) for name, x in found.items()}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    table = 10 + rng.normal(size=(30, 2)) @ rng.normal(size=(2, 8))
    table = pd.DataFrame(rng.normal(table, 0.1), columns=list("abcdefgh"))
    model = jaxmc.fit(table.mask(rng.random(table.shape) < 0.15), folds=2)
    model.save(HERE / "model.jaxmc")
    np.savez(HERE / "answers.npz", **answers(model))
