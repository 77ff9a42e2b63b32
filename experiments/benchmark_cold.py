"""First calls: whole processes, with their imports and an empty compilation cache."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import instances
import movielens
import numpy as np
import pandas as pd
import real_tables
from output import publish

ITERATIVE = """
import sys, pandas as pd
from sklearn.experimental import enable_iterative_imputer
from sklearn.impute import IterativeImputer
table = pd.read_csv(sys.argv[1])
table[:] = IterativeImputer().fit_transform(table)
table.to_csv("out.csv", index=False)
"""
# The next five print the seconds that count.
MORE_TABLES = """
import sys, time, numpy as np, jaxmc
rng, times = np.random.default_rng(0), []
for k in range(11):
    n, p = 100 + 37 * k, 8 + 2 * k
    table = rng.normal(size=(n, 3)) @ rng.normal(size=(3, p)) + rng.normal(size=(n, p))
    table[rng.random((n, p)) < 0.2] = np.nan
    start = time.perf_counter()
    jaxmc.complete(table, method=sys.argv[1])
    times.append(time.perf_counter() - start)
print(np.mean(times[1:]))
"""
PIPELINE = """
import time, numpy as np
from jaxmc.sklearn import LowRankImputer
from sklearn import datasets, linear_model, model_selection, pipeline
X, y = datasets.load_diabetes(return_X_y=True)
X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
start = time.perf_counter()
steps = pipeline.make_pipeline(LowRankImputer(), linear_model.Ridge())
model_selection.cross_val_score(steps, X, y, cv=5, error_score="raise")
print((time.perf_counter() - start) / 5)
"""
SOLVER = """
import sys, time, numpy as np, jaxmc
rng = np.random.default_rng(0)
matrix = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 24))
obs = jaxmc.observe(matrix, rng.random(matrix.shape) < 0.6)
solve, start = getattr(jaxmc, "solve_" + sys.argv[1]), time.perf_counter()
assert solve(obs, *map(float, sys.argv[2:])).converged
print(time.perf_counter() - start)
"""
STUDY = f"""
import sys, time, jax
sys.path.append({str(Path(__file__).absolute().parent)!r})
from instances import small_study
_, gradient, arguments = small_study(128, (30, 24))
study = jax.jit(jax.vmap(gradient))
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    assert jax.numpy.isfinite(study(*arguments)).all()
print(time.perf_counter() - start)
"""
CONVEX_FIT = """
import sys, time
start = time.perf_counter()
import numpy as np, jaxmc
rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 3)).cumsum(axis=0) / 15 @ rng.normal(size=(3, 12))
table, options = {
    "huber": (x + 0.3 * rng.standard_t(2, x.shape), {"loss": "huber"}),
    "logistic": (x > rng.logistic(size=x.shape), {"loss": "logistic"}),
    "poisson": (rng.poisson(np.exp(1 + x / 3)), {"loss": "poisson"}),
    "ordered": (x + 0.3 * rng.normal(size=x.shape), {"ordered": "rows"}),
}[sys.argv[1]]
table = np.where(rng.random(x.shape) < 0.2, np.nan, table)
assert jaxmc.fit(table, **options).report.converged
print(time.perf_counter() - start)
"""
JESTER = Path(__file__).absolute().parents[1] / ".peers" / "jester.csv"
# The least time of this many counts. More lower the noise, and take longer.
TURNS = 2


def run(*arguments):
    """The seconds, the peak GiB and the output of Python with these arguments.

    The peak is at least this process's own size, which the new one starts from.
    """
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    # As after an install, the modules' bytecode is at hand.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as empty:
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-W", "ignore", *arguments],
            stdout=subprocess.PIPE,
            env=environment | {"XDG_CACHE_HOME": empty},
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, arguments
        return time.perf_counter() - start, usage.ru_maxrss / 2**20, output


def complete(line):
    return run("-m", "jaxmc", "complete", "--quiet", *line.split())


def against_iterative(work, table, turns):
    pd.DataFrame(table).add_prefix("c").to_csv("in.csv", index=False)
    pairs = [
        (complete("in.csv -o out.csv"), run("-c", ITERATIVE, "in.csv"))
        for _ in range(turns)
    ]
    (took, peak, _), (peer, *_) = map(min, zip(*pairs, strict=True))
    row = {"work": work, "seconds": took, "peak GiB": peak}
    return row | {"IterativeImputer": peer, "ours over its": took / peer}


def tables():
    for name, full in real_tables.first_five():
        hidden = real_tables.hidden_cells(full, "random", 0)
        yield against_iterative(name, np.where(hidden, np.nan, full), TURNS)


def long_table():
    rng = np.random.default_rng(0)
    table = np.tanh(instances.planted(rng, (100_000, 50), 5))
    table = (table + 0.2 * rng.normal(size=table.shape)).round(4)
    table[rng.random(table.shape) < 0.2] = np.nan
    yield against_iterative("100,000 x 50", table, 1)


def within_a_process():
    works = {
        f"each of ten more tables, {x}": (MORE_TABLES, x) for x in ("auto", "weighted")
    }
    works["each fold of a pipeline"] = (PIPELINE,)
    for solver in ("exact", "bounded 1", "penalized 1", "scaled 0.02"):
        works[f"first solve_{solver.split()[0]}"] = SOLVER, *solver.split()
    works["a vmapped study, first"] = STUDY, "1"
    works["a vmapped study, warm"] = STUDY, "3"
    for kind in ("huber", "logistic", "poisson", "ordered"):
        works[f"1,000 x 12, {kind}"] = CONVEX_FIT, kind
    for work, arguments in works.items():
        took = min(float(run("-c", *arguments)[2]) for _ in range(TURNS))
        yield {"work": work, "seconds": took}


def ratings():
    rng = np.random.default_rng(0)
    for users, items in ((2000, 1000), (20_000, 10_000)):
        i = np.repeat(np.arange(users), 3)
        j = np.concatenate([rng.choice(items, 3, replace=False) for _ in range(users)])
        left, right = rng.normal(size=(users, 3)), rng.normal(size=(items, 3))
        taste = np.vecdot(left[i, :2], right[j, :2]) + left[i, 2] + right[j, 2]
        stars = np.clip(3 + (taste + rng.normal(size=len(i))) / 2, 1, 5).round()
        pd.DataFrame({"u": i, "i": j, "r": stars}).to_csv("in.csv", index=False)
        took, peak, _ = complete("in.csv --entries u,i,r --save model")
        yield {
            "work": f"{len(i):,} ratings, three a user",
            "seconds": took,
            "peak GiB": peak,
        }
    took, peak, _ = complete(f"{JESTER} --entries u,i,r --save model")
    yield {"work": "Jester", "seconds": took, "peak GiB": peak}
    run(movielens.__file__, ".")
    line = "ratings.csv --entries userId,movieId,rating --predict pairs.csv -o out.csv"
    took, peak, _ = min(complete(line) for _ in range(TURNS))
    yield {"work": "the demo's fit", "seconds": took, "peak GiB": peak}


def main():
    parts, rows = (tables, within_a_process, ratings, long_table), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for row in (row for part in parts for row in part()):
            print(row, flush=True)
            rows.append(row)
    publish("benchmark_cold", rows)
