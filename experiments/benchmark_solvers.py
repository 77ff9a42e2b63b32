"""The solvers against the textbook method, softImpute and cmfrec."""

import instances
import movielens
import numpy as np
import rivals
from output import publish
from timing import warm_seconds

import jaxmc


def ours(solve, obs, tol, **options):
    """The timings, and the solution. Float32 goes to its own default gap, 1e-4."""
    warm, compiling, sol = warm_seconds(lambda: solve(obs, tol=tol, **options), 15)
    single = obs.with_values(np.asarray(obs.values, np.float32))
    warm32, _, sol32 = warm_seconds(lambda: solve(single, **options))
    assert sol.converged and sol32.converged
    timings = {"seconds": warm, "compile": compiling, "float32": warm32}
    return timings | {"steps": int(sol.steps), "rank": int(sol.rank)}, sol


def layouts(matrix, seen):
    entries = (*np.nonzero(seen), matrix[seen], matrix.shape)
    dense, sparse = jaxmc.observe(matrix, seen), jaxmc.observe_entries(*entries)
    return entries, {"dense": dense, "sparse": sparse}


def row(work, timings, against, seconds):
    ratio = seconds / timings["seconds"]
    return {
        "work": work,
        **timings,
        "against": against,
        "peer": seconds,
        "ratio": ratio,
    }


def exact():
    rng = np.random.default_rng(0)
    matrix = instances.planted(rng, (500, 500), 10)
    counts = instances.power_law_counts(rng, matrix.shape, 1.2, 2)
    weights = jaxmc.smoothed_weights(jaxmc.marginals(counts))
    arguments = (matrix, counts > 0, *map(np.asarray, weights), 1e-5)
    tries = [rivals.textbook_exact(*arguments, boost) for boost in (8, 16, 24, 32)]
    print("  textbook:", tries, flush=True)
    best = min(took for took, _, reached in tries if reached)
    for layout, obs in layouts(matrix, counts > 0)[1].items():
        timings, sol = ours(jaxmc.solve_exact, obs, 2e-6, weights=weights, max_rank=12)
        assert np.linalg.norm(sol.to_dense() - matrix) <= 1e-5 * np.linalg.norm(matrix)
        yield row(f"exact, {layout}", timings, "full SVD", best)


def penalized(work, entries, obs, lam, tol, max_rank):
    """Our rows, for the penalized solve and for the scaled one that matches it."""
    timings, sol = ours(jaxmc.solve_penalized, obs, tol, lam=lam, max_rank=max_rank)
    assert rivals.penalized_gap(entries, lam, sol.left, sol.right) <= tol
    matching = float(jaxmc.scaled_lambda(obs, lam, sol.sigma))
    scaled, _ = ours(jaxmc.solve_scaled, obs, tol, lam=matching, max_rank=max_rank)
    return timings, row(f"scaled, {work}", scaled, "penalized", timings["seconds"])


def square():
    matrix = instances.noisy_square()
    entries, both = layouts(matrix, ~np.isnan(matrix))
    for layout, obs in both.items():
        work = f"1000 x 1000 {layout}"
        timings, scaled = penalized(work, entries, obs, 15.0, 1e-6, 20)
        peer = rivals.peer_seconds(
            "softImpute", f"als-{layout}", entries, 15, 12, 1e-6, 334
        )
        yield from (row(f"penalized, {work}", timings, "softImpute", peer), scaled)


def ratings():
    rows, cols, values, shape = movielens.entries(movielens.ratings())
    entries = (rows, cols, values - values.mean(), shape)
    obs = jaxmc.observe_entries(*entries)
    timings, scaled = penalized("MovieLens", entries, obs, 16.0, 1e-4, 52)
    for name, variant, sweeps in (
        ("softImpute", "als-sparse", 250),
        ("cmfrec", "cg", 180),
    ):
        peer = rivals.peer_seconds(name, variant, entries, 16, 52, 1e-4, sweeps)
        yield row("penalized, MovieLens", timings, name, peer)
    yield scaled


def main():
    publish("benchmark_solvers", [*exact(), *square(), *ratings()])
