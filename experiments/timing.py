"""Clocks and tables for the benchmarks."""

import time
from pathlib import Path

import jax
import pandas as pd

RESULTS = Path(__file__).parent / "results"


def seconds(function):
    """The time of one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def warm_seconds(function, repeats=5):
    """The median warm time, what the first call took beyond it, and the result."""
    first, result = seconds(function)
    warm = sorted(seconds(function)[0] for _ in range(repeats))[repeats // 2]
    return warm, max(first - warm, 0), result


def publish(name, rows):
    """Print a table, and keep it under results/."""
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
    RESULTS.mkdir(exist_ok=True)
    table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.4g")
    return table
