"""The solvers against the textbook method, softImpute and cmfrec."""

import instances
import movielens
import numpy as np
import rivals
from output import publish
from timing import warm_seconds

import jaxmc


def ours(solve, obs):
    """The timings in both precisions, and the float64 solution."""
    warm, compiling, sol = warm_seconds(lambda: solve(obs))
    single = obs.with_values(np.asarray(obs.values, np.float32))
    warm32, _, sol32 = warm_seconds(lambda: solve(single))
    assert sol.converged, sol.message
    timings = {"seconds": warm, "compile": compiling, "steps": int(sol.steps)}
    timings |= {"float32": warm32, "float32 gap": float(sol32.gap)}
    return timings | {"rank": int(sol.rank)}, sol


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
    timings, sol = ours(
        lambda obs: jaxmc.solve_exact(obs, weights=weights, tol=2e-6, max_rank=12),
        jaxmc.observe(matrix, counts > 0),
    )
    assert np.linalg.norm(sol.to_dense() - matrix) <= 1e-5 * np.linalg.norm(matrix)
    arguments = (matrix, counts > 0, *map(np.asarray, weights), 1e-5)
    tries = [rivals.textbook_exact(*arguments, boost) for boost in (0.5, 1, 2)]
    best = min(took for took, _, reached in tries if reached)
    yield row("exact", timings, "full SVD", best)


def penalized(work, entries, obs, lam, tol, max_rank):
    """Our rows, for the penalized solve and for the scaled one that matches it."""
    options = {"tol": tol, "max_rank": max_rank}
    timings, sol = ours(lambda obs: jaxmc.solve_penalized(obs, lam, **options), obs)
    assert rivals.penalized_gap(entries, lam, sol.left, sol.right) <= tol
    matching = float(jaxmc.scaled_lambda(obs, lam, sol.sigma))
    scaled, _ = ours(lambda obs: jaxmc.solve_scaled(obs, matching, **options), obs)
    return timings, row(f"scaled, {work}", scaled, "penalized", timings["seconds"])


def square():
    matrix = instances.noisy_square()
    seen = ~np.isnan(matrix)
    entries = (*np.nonzero(seen), matrix[seen], matrix.shape)
    layouts = {
        "dense": jaxmc.observe(matrix),
        "sparse": jaxmc.observe_entries(*entries),
    }
    for layout, obs in layouts.items():
        work = f"1000 x 1000 {layout}"
        timings, scaled = penalized(work, entries, obs, 15.0, 1e-6, 20)
        peer = rivals.peer_seconds(
            "softImpute", f"als-{layout}", entries, 15, 12, 1e-6, 170
        )
        yield from (row(f"penalized, {work}", timings, "softImpute", peer), scaled)


def ratings():
    rows, cols, values, shape = movielens.entries(movielens.ratings())
    entries = (rows, cols, values - values.mean(), shape)
    obs = jaxmc.observe_entries(*entries)
    timings, scaled = penalized("MovieLens", entries, obs, 16.0, 1e-4, 52)
    for name, variant, sweeps in (
        ("softImpute", "als-sparse", 250),
        ("cmfrec", "cg", 250),
    ):
        peer = rivals.peer_seconds(name, variant, entries, 16, 52, 1e-4, sweeps)
        yield row("penalized, MovieLens", timings, name, peer)
    yield scaled


def main():
    publish("benchmark_solvers", [*exact(), *square(), *ratings()])
