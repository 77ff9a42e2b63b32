"""Usage: python experiments/device_check.py TABLE.md

Runs the core's tests and a short benchmark on the device that JAX finds.
"""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import instances
import jax
import numpy as np
from timing import warm_seconds

import jaxmc

ROOT = Path(__file__).parents[1]
TESTS = "primitives", "solvers", "transformations", "derivatives", "rank", "recovery"


def run_tests():
    """Whether they passed, and pytest's last lines."""
    files = [f"tests/test_{name}.py" for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--tb=no", *files]
    # The machine's own packages may bring plugins that break the run.
    command += ["--disable-plugin-autoload", "-p", "xdist", "-p", "timeout"]
    # Each process would otherwise claim most of a GPU's memory.
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(
        command, cwd=ROOT, env=settings, capture_output=True, text=True
    )
    lines = (done.stdout or done.stderr).splitlines()
    return done.returncode == 0, [
        x for x in lines[:-1] if x.startswith("FAILED")
    ] + lines[-1:]


def work(dtype):
    """Each piece's name, and a function that says whether its result is good."""
    rng = np.random.default_rng(0)
    square = jaxmc.observe(instances.noisy_square().astype(dtype))
    rows, cols, values = instances.power_law_ratings(10**6, (20_000, 3000))
    ratings = jaxmc.observe_entries(rows, cols, values.astype(dtype), (20_000, 3000))
    truth = instances.planted(rng, (500, 500), 5).astype(dtype)
    plenty, few = (
        jaxmc.observe(truth, rng.random(truth.shape) < p) for p in (0.2, 0.05)
    )
    split = jaxmc.split(jax.random.key(0), square, 0.2)
    small = np.stack([instances.planted(rng, (50, 50), 2) for _ in range(64)])
    masks = rng.random(small.shape) < 0.5
    verdicts = jax.jit(jax.vmap(functools.partial(jaxmc.certify_recovery, rank=2)))

    @jax.jit
    @jax.grad
    def slope(lam, split):
        return jaxmc.validation_loss({"lam": lam}, *split, max_rank=20)[0]

    _, gradient, problems = instances.small_study(128, (30, 24), dtype=dtype)
    study = jax.jit(jax.vmap(gradient))
    # Enough for the search to leave NumPy, if there is an accelerator.
    some = rows[::3], cols[::3], values[::3]

    lam = 0.45 * jaxmc.lambda_max(ratings)
    return {
        "exact, 500 x 500": lambda: jaxmc.solve_exact(plenty, max_rank=20).converged,
        "fixed rank, 500 x 500": lambda: jaxmc.solve_rank(few, 5).converged,
        "penalized, 1000 x 1000": lambda: (
            jaxmc.solve_penalized(square, 15.0, max_rank=20).converged
        ),
        "the same, and its gradient": lambda: np.isfinite(slope(dtype(15), split)),
        "a million ratings": lambda: (
            jaxmc.solve_penalized(ratings, lam, max_rank=28).converged
        ),
        "128 vmapped gradients, 30 x 24": lambda: np.isfinite(study(*problems)).all(),
        "the default fit, 333,000 ratings": lambda: (
            jaxmc.fit_entries(*some).report.converged
        ),
        "64 verdicts, 50 x 50": lambda: (
            verdicts(small.astype(dtype), masks).decided.mean() > 0.9
        ),
    }


def timed(function):
    """A row's cells. One failure must not cost the rest of the table."""
    try:
        warm, compiling, is_good = warm_seconds(function, 3)
    except Exception as error:
        return "", "", f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return f"{warm:.3g}", f"{compiling:.3g}", "ok" if is_good else "wrong"


def main(path):
    print("Running the core's tests, which takes some minutes.", flush=True)
    passed, outcome = run_tests()
    device = jax.devices()[0]
    lines = [
        f"{jax.device_count()} x {device.device_kind} ({device.platform}), "
        f"jax {jax.__version__}, Python {platform.python_version()}, "
        f"{os.cpu_count()} cores",
        "",
        *(f"- {line}" for line in outcome),
        "",
        "| work | dtype | seconds | compile | result |",
        "| --- | --- | --- | --- | --- |",
    ]
    print(*lines, sep="\n", flush=True)
    for dtype in (np.float32, np.float64):
        jax.config.update("jax_enable_x64", dtype is np.float64)
        for name, function in work(dtype).items():
            cells = name, dtype.__name__, *timed(function)
            passed &= cells[-1] == "ok"
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"\nThis table is in {path}.")
    return not passed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
