"""A model with every member new in format 3, and the answers that it must keep giving.

Running this file stored both. Do not run it again: the point is that they are old.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxmc

HERE = Path(__file__).parent


def rows(seed, count):
    rng = np.random.default_rng(seed)
    x, y, kind = rng.normal(size=count), rng.normal(size=count), np.arange(count) % 2
    columns = {
        "x": x,
        "y": y,
        "sum": x + y,
        "curve": x**2 + kind,
        "whole": (9 * y).round(),
    }
    frame = pd.DataFrame(columns).assign(
        code=5.0 * kind, sign=np.where(x > 0, "+", "-")
    )
    return frame.mask(rng.random(frame.shape) < 0.15)


def answers(model):
    """For some cells of the fit, and for new rows."""
    new = rows(1, 12)
    low, high = model.transform_interval(new, 0.8)
    old = model.predict_interval(range(12), "curve", 0.8)[1]
    return model.transform(new).assign(low=low.curve, high=high.whole, old=old)


if __name__ == "__main__":
    model = jaxmc.fit(rows(0, 60), discrete=True, categories=["code"], folds=2)
    model.save(HERE / "model.jaxmc")
    answers(model).to_csv(HERE / "cells.csv", index=False)
