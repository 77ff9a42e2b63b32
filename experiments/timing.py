"""Clocks for the benchmarks."""

import time

import jax


def seconds(function):
    """The time of one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def warm_seconds(function, repeats=5):
    """The median warm time, what the first call took beyond it, and the result."""
    first, result = seconds(function)
    warm = sorted(seconds(function)[0] for _ in range(repeats))[repeats // 2]
    return warm, max(first - warm, 0), result
