"""The solvers against the textbook method, softImpute and cmfrec."""

import functools

import instances
import jax
import movielens
import numpy as np
import rivals
from output import publish
from timing import seconds, warm_seconds

import jaxmc


def ours(solve, obs, tol, **options):
    """The timings, and the solution. Float32 goes to its own default gap, 1e-4."""
    first, _ = seconds(lambda: solve(obs, tol=tol, **options))
    plain, _, _ = warm_seconds(lambda: solve(obs, tol=tol, **options), 3)
    jitted = jax.jit(functools.partial(solve, **options))
    warm, compiling, sol = warm_seconds(lambda: jitted(obs, tol=tol), 15)
    single = obs.with_values(np.asarray(obs.values, np.float32))
    warm32, _, sol32 = warm_seconds(lambda: jitted(single))
    assert sol.converged and sol32.converged
    timings = {"seconds": warm, "compile": compiling, "float32": warm32}
    timings |= {"without jit": plain, "its first call": first}
    return timings | {"steps": int(sol.steps), "rank": int(sol.rank)}, sol


def layouts(matrix, seen):
    entries = (*np.nonzero(seen), matrix[seen], matrix.shape)
    dense, sparse = jaxmc.observe(matrix, seen), jaxmc.observe_entries(*entries)
    return entries, {"dense": dense, "sparse": sparse}


def row(work, timings, against, peer):
    ratio = peer / timings["seconds"]
    return {
        "work": work,
        **timings,
        "against": against,
        "peer": peer,
        "ratio": ratio,
    }


def exact_problem():
    rng = np.random.default_rng(0)
    matrix = instances.planted(rng, (500, 500), 10)
    counts = instances.power_law_counts(rng, matrix.shape, 1.2, 2)
    return matrix, counts > 0, jaxmc.smoothed_weights(jaxmc.marginals(counts))


def exact():
    matrix, seen, weights = exact_problem()
    arguments = (matrix, seen, *map(np.asarray, weights), 1e-5)
    tries = [rivals.textbook_exact(*arguments, boost) for boost in (8, 16, 24, 32)]
    print("  textbook:", tries, flush=True)
    best = min(took for took, _, reached in tries if reached)
    for layout, obs in layouts(matrix, seen)[1].items():
        timings, sol = ours(jaxmc.solve_exact, obs, 2e-6, weights=weights, max_rank=12)
        assert np.linalg.norm(sol.to_dense() - matrix) <= 1e-5 * np.linalg.norm(matrix)
        yield row(f"exact, {layout}", timings, "full SVD", best)


def noisy_problems():
    """The name, entries, observations, λ and options of each."""
    matrix = instances.noisy_square()
    entries, both = layouts(matrix, ~np.isnan(matrix))
    for layout, obs in both.items():
        yield f"1000 x 1000 {layout}", entries, obs, 15.0, {"tol": 1e-6, "max_rank": 12}
    rows, cols, values, shape = movielens.entries(movielens.ratings())
    entries = (rows, cols, values - values.mean(), shape)
    obs = jaxmc.observe_entries(*entries)
    yield "MovieLens", entries, obs, 16.0, {"tol": 1e-4, "max_rank": 52}


# For each problem: the peers, their fastest variants, and about the sweeps they need.
PEERS = {
    "1000 x 1000 dense": [("softImpute", "als-dense", 334)],
    "1000 x 1000 sparse": [("softImpute", "als-sparse", 334)],
    "MovieLens": [("softImpute", "als-sparse", 250), ("cmfrec", "cg", 180)],
}


def noisy():
    """Against the peers at the same rank cap, and against our other solvers."""
    for work, entries, obs, lam, options in noisy_problems():
        tol, cap = options["tol"], options["max_rank"]
        timings, sol = ours(jaxmc.solve_penalized, obs, lam=lam, **options)
        assert rivals.penalized_gap(entries, lam, sol.left, sol.right) <= tol
        for name, variant, sweeps in PEERS[work]:
            peer = rivals.peer_seconds(name, variant, entries, lam, cap, tol, sweeps)
            yield row(f"penalized, {work}", timings, name, peer)
        matching = float(jaxmc.scaled_lambda(obs, lam, sol.sigma))
        scaled, _ = ours(jaxmc.solve_scaled, obs, lam=matching, **options)
        yield row(f"scaled, {work}", scaled, "penalized", timings["seconds"])


def main():
    publish("benchmark_solvers", [*exact(), *noisy()])
