"""Many small problems: vmapped solves, gradients and searches, against loops."""

import functools

import jax
from instances import small_study
from output import publish
from timing import warm_seconds

import jaxmc


def problem(key, n):
    keys = jax.random.split(key, 6)
    left, right = (jax.random.normal(k, (n, 2)) for k in keys[:2])
    noise = jax.random.uniform(keys[2], minval=0.2) * jax.random.normal(keys[3], (n, n))
    seen = jax.random.bernoulli(keys[4], 0.6, (n, n))
    return jaxmc.split(keys[5], jaxmc.observe(left @ right.T + noise, seen), 0.2)


def race(n, count):
    keys = jax.random.split(jax.random.key(0), count)
    splits = jax.vmap(functools.partial(problem, n=n))(keys)
    each = [problem(key, n) for key in keys]
    run = jax.jit(jaxmc.Tuner().run)
    ways = {
        "a loop": lambda: [jax.block_until_ready(run(*split)) for split in each],
        "jax.vmap": functools.partial(jax.jit(jax.vmap(jaxmc.Tuner().run)), *splits),
        "tune_many": lambda: jaxmc.tune_many(*splits),
    }
    rates = []
    for way, function in ways.items():
        took, compiling, _ = warm_seconds(function, 3)
        rates.append(count / took)
        row = {"size": n, "way": way, "searches a second": rates[-1]}
        yield row | {"compile": compiling, "gain": rates[-1] / rates[0]}


def batch_against_loop(n, count, max_rank, solver):
    """In float32. The loop calls a jitted function, and waits only at its end."""
    solve, gradient, arguments = small_study(count, (n, n), max_rank, solver=solver)
    each = [[x[k] for x in arguments] for k in range(count)]
    works = {"solve": solve} | (
        {} if solver == "solve_rank" else {"gradient": gradient}
    )
    for work, function in works.items():
        one, batch = jax.jit(function), jax.jit(jax.vmap(function))
        loop, _, _ = warm_seconds(lambda f=one: [f(*x) for x in each])
        took, compiling, _ = warm_seconds(functools.partial(batch, *arguments))
        row = {"solver": solver, "size": n, "max_rank": max_rank, "work": work}
        row["compile"] = compiling
        yield row | {"loop": loop / count, "vmap": took / count, "gain": loop / took}


def main():
    sizes = [(20, 256, None, "admm"), (60, 64, None, "admm"), (60, 64, 12, "admm")]
    sizes += [(20, 256, None, "factored"), (60, 64, 12, "factored")]
    sizes += [(20, 256, None, "solve_rank"), (60, 64, None, "solve_rank")]
    publish(
        "benchmark_batches", [x for size in sizes for x in batch_against_loop(*size)]
    )
    publish("benchmark_studies", [*race(20, 96), *race(50, 48)])
