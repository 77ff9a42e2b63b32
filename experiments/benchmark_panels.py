"""First calls on panels: a tuned effect against diff-diff's TROP, and Hangzhou."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import panel_data
from benchmark_cold import run
from output import publish

HANGZHOU = """
import sys, numpy as np, jaxmc
table, truth = np.load(sys.argv[1])
print(np.sqrt(np.nanmean((jaxmc.complete(table, ordered="rows") - truth) ** 2)))
"""
# As many as Prop 99 has placebos.
REPLICATES = 38
# The peer is stopped after this many times our time.
PATIENCE = 15


def effects(folder):
    (panel := panel_data.prop99()).to_csv(folder / "in.csv", index=False)
    flags = [x for name in panel_data.NAMES for x in (f"--{name}", name)]
    flags += ["-o", folder / "out.csv", "--plot", folder / "out.png"]
    took, _, summary = run("-m", "jaxmc", "effects", folder / "in.csv", *flags)
    print(summary.decode())
    for method in ("local", "global"):
        options = {"method": method, "n_bootstrap": REPLICATES}
        start, has_ended = time.perf_counter(), True
        try:
            panel_data.diff_diff("tuned trop", [panel], PATIENCE * took, **options)
        except subprocess.TimeoutExpired:
            has_ended = False
        peer = time.perf_counter() - start
        row = {"seconds": took, "diff-diff": method, "its seconds": peer}
        yield row | {"it ended": has_ended, "ratio": peer / took}


def hangzhou(folder):
    for rate in (0.3, 0.7, 0.9):
        np.save(folder / "in.npy", list(panel_data.hangzhou(rate)))
        took, _, error = run("-c", HANGZHOU, folder / "in.npy")
        yield {"hidden": rate, "RMSE": float(error), "seconds": took}


def main():
    with tempfile.TemporaryDirectory() as folder:
        publish("benchmark_effects", effects(Path(folder)))
        publish("benchmark_hangzhou", hangzhou(Path(folder)))
