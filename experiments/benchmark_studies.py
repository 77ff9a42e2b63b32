"""Many small tuning problems: `tune_many` against a loop of jitted searches."""

import functools

import jax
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
        "tune_many, chunk 16": lambda: jaxmc.tune_many(*splits, chunk=16),
        "tune_many": lambda: jaxmc.tune_many(*splits),
    }
    rates = []
    for way, function in ways.items():
        took, compiling, _ = warm_seconds(function, 1)
        rates.append(count / took)
        row = {"size": n, "way": way, "searches a second": rates[-1]}
        yield row | {"compile": compiling, "gain": rates[-1] / rates[0]}


def main():
    publish("benchmark_studies", [*race(20, 96), *race(50, 48)])
