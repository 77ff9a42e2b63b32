"""`effects` against diff-diff's SDID where the treatment does nothing, and its TROP."""

import concurrent.futures
import multiprocessing

import numpy as np
import panel_data
from output import publish
from panel_data import NAMES, diff_diff, wide

import jaxmc

PANELS = 200
DESIGNS = {
    "CPS, log wage": ("CPS.csv", "log_wage", "min_wage"),
    "Penn, log GDP": ("PENN.csv", "log_gdp", "dem"),
    "CPS, unemployment": ("CPS.csv", "urate", "min_wage"),
    "CPS, hours": ("CPS.csv", "hours", "min_wage"),
}
KERNELS = (
    ("cohort", 1.0, 0.1, 0.02),
    ("cohort", 30.0, 0.0, 0.0),
    ("cell", 10.0, 0.1, 0.02),
)


def errors(panel):
    found = jaxmc.effects(panel, **NAMES)
    kernel = {x: getattr(found, x) for x in ("lam", "time_decay", "unit_decay")}
    trop = jaxmc.effects(panel, **NAMES, method="trop", placebos=0, **kernel)
    low, high = found.interval()
    return found.average, trop.average, low <= 0 <= high


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors), axis=-1))


def designs(pool):
    for name, (file, outcome, policy) in DESIGNS.items():
        design = panel_data.design(wide(file, outcome), wide(file, policy))
        rng = np.random.default_rng(0)
        panels = [design.draw(rng) for _ in range(PANELS)]
        blend, trop, is_covered = np.transpose(list(pool.map(errors, panels)))
        sdid = diff_diff("sdid", panels)
        again = rng.integers(PANELS, size=(2000, PANELS))
        row = {
            "design": name,
            "effects": rmse(blend),
            "our TROP": rmse(trop),
            "SDID": rmse(sdid),
            "ratio": rmse(blend) / rmse(sdid),
            "its standard error": np.std(rmse(blend[again]) / rmse(sdid[again])),
            "covered": is_covered.mean(),
        }
        print(row, flush=True)
        yield row


def agreement():
    panel = panel_data.prop99()
    ours = jaxmc.effects(panel, **NAMES, method="sdid", placebos=0).average
    yield {
        "method": "sdid",
        "ours": ours,
        "less diff-diff's": ours - diff_diff("sdid", [panel])[0],
    }
    for per, lam, a, b in KERNELS:
        kernel = {"lam": lam, "time_decay": a, "unit_decay": b}
        ours = jaxmc.effects(
            panel, **NAMES, method="trop", per=per, placebos=0, **kernel
        )
        (theirs,) = diff_diff("fixed trop", [panel], per=per, **kernel)
        row = {"method": f"trop, per {per}", "ours": ours.average}
        yield row | {"less diff-diff's": ours.average - theirs} | kernel


if __name__ == "__main__":
    publish("effects_agreement", agreement())
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=spawn) as pool:
        publish("placebo_designs", designs(pool))
