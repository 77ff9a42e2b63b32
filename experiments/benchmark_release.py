"""The work of the other parts, by this checkout and by the last release, in turn."""

from functools import partial

import benchmark_solvers
import benchmark_tuning
import instances
import jax
from output import publish
from paper_figures import RATES, SIZE, WEIGHTS
from processes import in_new_process
from timing import warm_seconds

import jaxmc

# Each further turn lowers the noise, and takes as long again.
TURNS = 2


def exact():
    matrix, seen, weights = benchmark_solvers.exact_problem()
    for layout, obs in benchmark_solvers.layouts(matrix, seen)[1].items():
        options = {"weights": weights, "tol": 2e-6, "max_rank": 12}
        yield f"exact, {layout}", partial(jaxmc.solve_exact, obs, **options), 9


def noisy():
    for work, _, obs, lam, options in benchmark_solvers.noisy_problems():
        penalized = partial(jaxmc.solve_penalized, obs, lam, **options)
        yield f"penalized, {work}", penalized, 7
        matching = float(jaxmc.scaled_lambda(obs, lam, penalized().sigma))
        yield (
            f"scaled, {work}",
            partial(jaxmc.solve_scaled, obs, matching, **options),
            7,
        )


def gradients():
    for work, loss, arguments in benchmark_tuning.validation_losses():
        both = partial(jax.jit(jax.value_and_grad(loss)), *arguments)
        yield f"value and gradient, {work}", both, 5


def tuning():
    problems = [jaxmc.observe(matrix) for matrix in instances.tuning_problems()]
    tune = partial(jaxmc.tune, benchmark_tuning.KEY, tol=benchmark_tuning.TOL)
    yield "tune, ten synthetic", lambda: [tune(obs).loss for obs in problems], 1


def sweeps():
    grid = partial(jaxmc.sweeps.run, SIZE, 10, RATES, weights=WEIGHTS, trials=1)
    yield "sweep, rank 10", grid, 1


def timings(works):
    jax.config.update("jax_enable_x64", True)
    return {work: warm_seconds(call, repeats)[:2] for work, call, repeats in works()}


def fastest(works):
    """The release's timings and ours. Taking turns keeps a busy spell off one side."""
    turns = [in_new_process(timings, works, released=r) for r in (True, False) * TURNS]
    return [
        {work: min(turn[work] for turn in side) for work in side[0]}
        for side in (turns[::2], turns[1::2])
    ]


def main():
    rows = []
    for works in (gradients, noisy, exact, tuning, sweeps):
        old, new = fastest(works)
        for work, (took, compiling) in new.items():
            row = {"work": work, "seconds": took, "compile": compiling}
            row |= {"release": old[work][0], "its compile": old[work][1]}
            rows.append(row | {"ratio": old[work][0] / took})
        publish("benchmark_release", rows)
