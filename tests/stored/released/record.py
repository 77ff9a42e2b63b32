"""Write this folder: what the release at commit 3dda71b stores, answers and offers.

The files are evidence of that release, so never renew them from later code. To add
an answer, run this from tests/, with a checkout of that commit first on the path:

    PYTHONPATH=CHECKOUT:. python stored/released/record.py
"""

import json
import pkgutil
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd

jax.config.update("jax_enable_x64", True)

import test_released as program  # noqa: E402

import jaxmc  # noqa: E402

HERE = Path(__file__).parent


def models():
    rng = np.random.default_rng(0)
    full = rng.normal(size=(12, 2)) @ rng.normal(size=(2, 8))
    full += rng.normal(size=(12, 1)) + 0.1 * rng.normal(size=full.shape)
    holes = rng.random(full.shape) < 0.15
    holes[3, 2:] = True
    table = pd.DataFrame(full * np.arange(1, 9) + 10, program.ROWS, program.COLUMNS)
    table = table.mask(holes).assign(note=["a", None, "b"] * 4)
    yield "table", jaxmc.fit(table, bounds={"007": (None, 11), "h": (5, 15)})
    i, j = np.nonzero(~holes)
    stars = np.clip(full.round() + 3, 1, 5)[i, j]
    yield "ratings", jaxmc.fit_entries(program.ROWS[i], program.COLUMNS[j], stars)


def answers():
    found = {}
    for name, model in models():
        model.save(HERE / f"{name}.jaxmc")
        found[f"{name}.jaxmc"] = program.answers_of(model)
    shutil.rmtree(HERE / "sweep", ignore_errors=True)
    jaxmc.sweeps.run(**program.GRID, trials=8, folder=HERE / "sweep")
    trials = jaxmc.sweeps.run(**program.GRID, trials=16)
    found["sweep"] = trials[program.VERDICTS].to_dict("list")

    obs, options = program.OBS, {"weights": program.WEIGHTS, "tol": 1e-12}
    found["objectives"] = {
        "exact": jaxmc.solve_exact(obs, **options).objective,
        "bounded": jaxmc.solve_bounded(obs, 2.0, **options).objective,
        "penalized": jaxmc.solve_penalized(obs, 1.0, **options).objective,
        "scaled": jaxmc.solve_scaled(obs, 0.04, **options).objective,
    }
    train, held_out = program.train_and_held_out()
    found["least loss"] = jaxmc.tune(program.KEY, train, validation=held_out).loss
    for name, model in (("fit", program.fit_table()), ("entries", program.fit_list())):
        found[name] = {
            "predictions": model.predict(*program.PAIRS),
            "rank": model.report.rank,
            "sigma": model.report.sigma,
        }
    return found


def interface():
    page = Path(jaxmc.__file__).parents[1] / "docs/reference.md"
    found = {}
    for section in page.read_text(encoding="utf-8").split("\n### ")[1:]:
        name, body = section.split("\n", 1)
        item, entry = pkgutil.resolve_name(name), {}
        # The constructor of a class is public only if the reference shows it.
        if body.startswith(f"\n`{item.__name__}("):
            entry["parameters"] = program.parameters(item)
        if hasattr(item, "__members__"):
            entry["values"] = {x.name: x.value for x in item}
        if hasattr(item, "_fields"):
            entry["tuple"] = [x for x in item._fields if x != "internal"]
        if isinstance(item, type):
            entry["attributes"] = attributes(item, body)
        found[name] = entry
        for method in re.findall(r"^- \*\*`(\w+)\(", body, re.MULTILINE):
            parameters = program.parameters(getattr(item, method))
            found[f"{name}.{method}"] = {"parameters": parameters}
    flags = {command: program.flags(command) for command in ("", "complete", "sweep")}
    return {"names": found, "flags": flags}


def attributes(kind, body):
    """Those that the reference lists, and those that only its prose or examples use."""
    listed = re.findall(r"^- (?:\*\*)?`([\w, ]+)`", body, re.MULTILINE)
    others = {"Verdict": ["recovered", "failed", "decided"], "Report": ["scaled"]}
    names = [name for line in listed for name in line.split(", ")]
    if kind.__name__ == "Tuner":
        return []  # what it lists are its parameters
    return names + others.get(kind.__name__, [])


def write(name, sections):
    """One line for each item, so that the files can be read and compared."""

    def lines(section):
        if not isinstance(section, dict):
            return json.dumps(section)
        items = (
            f"  {json.dumps(key)}: "
            + json.dumps(value, default=lambda x: np.asarray(x).tolist())
            for key, value in section.items()
        )
        return "{\n" + ",\n".join(items) + "\n}"

    text = ",\n".join(f'"{key}": {lines(x)}' for key, x in sections.items())
    (HERE / name).write_text("{\n" + text + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write("interface.json", interface())
    write("answers.json", answers())
