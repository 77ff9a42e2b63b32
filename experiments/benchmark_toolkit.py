"""Concave penalties, outliers, semidefinite matrices and linear measurements."""

import functools
import time

import cvxpy as cp
import instances
import jax
import numpy as np
from output import publish
from timing import warm_seconds

import jaxmc
from jaxmc import penalties

# Both sides must reach this error in X, relative to a reference.
ERROR = 1e-5


def relative_error(x, reference):
    return np.linalg.norm(x - reference) / np.linalg.norm(reference)


def row(work, ours, against, seconds):
    took, compiling, sol = ours
    assert sol.converged
    found = {"work": work, "seconds": took, "compile": compiling}
    found |= {"steps": int(sol.steps), "against": against, "peer": seconds}
    return found | {"ratio": seconds / took}


def concave():
    """Each against the nuclear norm at the same λ and tolerance, by default solvers."""
    rng = np.random.default_rng(0)
    small = 2 * instances.planted(rng, (100, 80), 4) + 0.5 * rng.normal(size=(100, 80))
    small[rng.random(small.shape) > 0.3] = np.nan
    for data, lam, scale, rank, cap in (
        (small, 6.0, 20.0, 4, None),
        (instances.noisy_square(), 15.0, 100.0, 10, 12),
    ):
        obs, shape = jaxmc.observe(data), "{} x {}".format(*data.shape)
        options = {"tol": 1e-6, "max_rank": cap}
        solve = jax.jit(functools.partial(jaxmc.solve_penalized, lam=lam, **options))
        convex, _, _ = warm_seconds(functools.partial(solve, obs))
        for penalty in (
            penalties.Log(scale),
            penalties.MCP(2 * scale),
            penalties.Truncated(rank),
        ):
            ours = warm_seconds(functools.partial(solve, obs, penalty=penalty))
            yield row(f"{type(penalty).__name__}, {shape}", ours, "nuclear", convex)


def textbook_robust(data, truth):
    """The inexact augmented Lagrangian method, with a full SVD a step.

    Its threshold starts at ‖M‖₂ / 1.25 and falls by 1.5 a step, as in Lin, Chen and Ma.
    """
    start, kappa = time.perf_counter(), max(data.shape) ** -0.5
    largest = np.linalg.norm(data, 2)
    tau, low_rank = largest / 1.25, np.zeros_like(data)
    multiplier = data / max(largest, np.abs(data).max() / kappa)
    while relative_error(low_rank, truth) > ERROR:
        rest = data - low_rank + tau * multiplier
        sparse = rest - rest.clip(-kappa * tau, kappa * tau)
        u, s, vt = np.linalg.svd(data - sparse + tau * multiplier, full_matrices=False)
        rank = np.count_nonzero(s > tau)
        low_rank = u[:, :rank] * (s[:rank] - tau) @ vt[:rank]
        multiplier += (data - low_rank - sparse) / tau
        tau /= 1.5
    return time.perf_counter() - start


def at_equal_error(solve, obs, reference):
    """Time the solve at the loosest tolerance that reaches the error."""
    solve = functools.partial(jax.jit(solve), obs)
    compiling = warm_seconds(functools.partial(solve, tol=1e-3), 1)[1]
    for tol in (10.0 ** -np.arange(3, 10, 0.5)).tolist():
        if relative_error(solve(tol=tol).to_dense(), reference) <= ERROR:
            took, _, sol = warm_seconds(functools.partial(solve, tol=tol))
            return took, compiling, sol
    raise AssertionError("No tolerance reaches the error.")


def robust():
    rng, n = np.random.default_rng(0), 1000
    for rank in (10, 50):
        truth = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, n)) / n
        data = truth + (rng.random((n, n)) < 0.1) * rng.choice([-1, 1], (n, n))
        solve = functools.partial(jaxmc.solve_robust, max_rank=rank + 2)
        ours = at_equal_error(solve, jaxmc.observe(data), truth)
        yield row(
            f"robust, rank {rank}", ours, "full SVD", textbook_robust(data, truth)
        )


def scs_seconds(make, reference):
    """The time of cvxpy's solve, at the loosest tolerance that reaches the error."""
    for eps in 10.0 ** -np.arange(4, 10):
        x, problem = make()
        start = time.perf_counter()
        problem.solve(solver="SCS", eps=eps, max_iters=200_000)
        took = time.perf_counter() - start
        if relative_error(x.value, reference) <= ERROR:
            return took, problem.solver_stats.solve_time
    raise AssertionError("No tolerance reaches the error.")


def against_scs(work, solve, obs, make):
    reference = np.asarray(solve(obs, tol=1e-12, max_steps=3000).to_dense())
    whole, inside = scs_seconds(make, reference)
    found = row(work, at_equal_error(solve, obs, reference), "cvxpy with SCS", whole)
    return found | {"in SCS itself": inside}


def semidefinite():
    rng, n = np.random.default_rng(0), 60
    factor, seen = rng.normal(size=(n, 3)), rng.random((n, n)) < 0.4
    data = factor @ factor.T + 0.3 * rng.normal(size=(n, n))
    obs, options = (
        jaxmc.observe(data, seen),
        {"penalty": penalties.PSD(), "max_rank": 12},
    )

    def make():
        x = cp.Variable((n, n), PSD=True)
        goal = cp.sum_squares((data - x)[seen]) / 2 + 2 * cp.trace(x)
        return x, cp.Problem(cp.Minimize(goal))

    solve = functools.partial(jaxmc.solve_penalized, lam=2.0, **options)
    yield against_scs("semidefinite", solve, obs, make)


def sensing():
    rng, n, count = np.random.default_rng(0), 60, 1100
    operator, truth = rng.normal(size=(count, n, n)), instances.planted(rng, (n, n), 3)
    values = np.tensordot(operator, truth)
    obs = jaxmc.observe_linear(operator, values)

    def make():
        x, rows = cp.Variable((n, n)), operator.reshape(count, -1)
        fits = rows @ cp.vec(x, order="C") == values
        return x, cp.Problem(cp.Minimize(cp.normNuc(x)), [fits])

    solve = functools.partial(jaxmc.solve_exact, max_rank=12)
    yield against_scs("sensing", solve, obs, make)


def main():
    parts = concave, robust, semidefinite, sensing
    publish("benchmark_toolkit", [row for part in parts for row in part()])
