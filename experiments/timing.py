"""Clocks for the benchmarks."""

import time

import jax


def compiled_for(obs):
    """The observations on a device, where a solver compiles whatever their size."""
    return jax.device_put(obs, jax.devices()[0])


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


def cold_seconds(function):
    """For a call too long to repeat: its time less compiling, that, and the result."""
    spent = []

    def listen(event, duration, **details):
        if event.endswith(("mlir_module_duration", "backend_compile_duration")):
            spent.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    took, result = seconds(function)
    return took - sum(spent), sum(spent), result
