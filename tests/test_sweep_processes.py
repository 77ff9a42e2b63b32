"""A sweep within its process: memory, cores, Ctrl-C and JAX's strict modes."""

import _thread
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.extend.core import Jaxpr

import jaxmc
from jaxmc import sampling, sweeps

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits")


@on_linux
@pytest.mark.slow
def test_hundreds_of_sizes_and_ranks_run_in_bounded_memory():
    held = []

    def ones(key, shape, rank):
        if shape[0] % 4 == 0 and rank == 1:
            gc.collect()
            maps = Path("/proc/self/maps").read_bytes().count(b"\n")
            held.append((maps, sum(type(x) is Jaxpr for x in gc.get_objects())))
        return jnp.cumsum(jnp.ones(shape), axis=0)

    def whole(key, matrix, rank, rate, exponent):
        return sampling.Sample(matrix > 0, None, None)

    def total(key, matrix, sample, weights, rank):
        return {"total": matrix.sum()}

    jax.clear_caches()
    parts = {"matrix": ones, "sampler": whole, "method": total, "weights": "uniform"}
    trials = sweeps.run(list(range(4, 124)), [1, 2], 1, trials=1, workers=1, **parts)
    np.testing.assert_array_equal(
        trials.total, trials.n_rows**2 * (trials.n_rows + 1) / 2
    )
    # If nothing were freed, the second half would add as much as the first.
    first, second = (x.max(axis=0) for x in np.array_split(np.array(held) - held[0], 2))
    assert (second < 1.3 * first).all()


THREADS = """
import threading, jaxmc, numpy

def who(key, matrix, sample, weights, rank):
    return {"cells": numpy.asarray(matrix).size, "thread": threading.get_native_id()}

print(jaxmc.sweeps.run(20, 1, 0.5, trials=400, chunk=1, method=who).thread.nunique())
"""


@on_linux
@pytest.mark.slow
def test_there_is_a_worker_for_each_core_that_the_process_may_use():
    def threads(cores):
        program = f"import os; os.sched_setaffinity(0, {cores}){THREADS}"
        return int(subprocess.check_output([sys.executable, "-c", program]))

    cores = sorted(os.sched_getaffinity(0))[:2]
    assert (threads(cores[:1]), threads(cores)) == (1, len(cores))


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_sweep_beyond_the_limit_of_ulimit_is_refused(limit, tmp_path):
    # One trial needs 3.8 GiB, and the limit leaves the process 2 GiB more than it has.
    program = f"""
import resource, sys, jax, jaxmc.sweeps, psutil
from jaxmc._cli import main
jax.devices()
used = psutil.Process().memory_info()
room = (used.vms if {limit == "RLIMIT_AS"} else used.data) + 2**31
resource.setrlimit(resource.{limit}, (room, room))
sys.exit(main("sweep --size 4000 --ranks 1 --rates 0.01 --trials 1 -o s".split()))
"""
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    ended = subprocess.run([sys.executable, "-c", program], **options)
    assert ended.returncode == 1 and "this process may use 2." in ended.stderr
    assert not (tmp_path / "s").exists()


def test_ctrl_c_keeps_the_finished_trials_and_does_not_wait_for_the_others(tmp_path):
    released, waits = threading.Event(), []

    def stuck(key, matrix, sample, weights, rank):
        share = np.asarray(sample.observed).mean()
        if share > 0.4 and not released.is_set():
            _thread.interrupt_main()
            waits.append(released.wait(60))
        return {"share": share}

    options = {"trials": 2, "method": stuck, "folder": tmp_path, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        sweeps.run(20, 1, [0.5, 8], **options)
    released.set()
    assert sweeps.load(tmp_path).rate.tolist() == [0.5, 0.5]
    resumed = sweeps.run(20, 1, [0.5, 8], **options)
    assert waits == [True] and len(resumed) == 4
    assert resumed.share.equals(resumed.revealed)


ENDLESS = """
import signal, jax, jax.numpy as jnp, jaxmc

# A shell's background job starts with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def endless(key, matrix, sample, weights, rank):
    is_stuck = sample.observed.mean() > 0.4
    jax.lax.cond(is_stuck, lambda: jax.debug.callback(announce), lambda: None)
    x = jax.lax.while_loop(lambda x: is_stuck & (x < 2), jnp.cos, matrix[0, 0])
    return {"x": x}

def announce():
    print("stuck", flush=True)

if __name__ == "__main__":
    jaxmc.sweeps.run(20, 1, [0.5, 8], trials=1, method=endless, folder="s")
"""
COMMAND = "-m jaxmc sweep --size 20 --ranks 1 --rates 0.5,8 --trials 1 -o s --method"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    "words, status", [(f"{COMMAND} mine.py:endless", 130), ("mine.py", -signal.SIGINT)]
)
def test_ctrl_c_ends_a_process_whose_worker_is_in_compiled_code(
    words, status, tmp_path
):
    (tmp_path / "mine.py").write_text(ENDLESS)
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words.split()], **options) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(100) == status
        finally:
            process.kill()
    assert sweeps.load(tmp_path / "s").rate.tolist() == [0.5]


COMPILING = """
import _thread, signal, jax, jaxmc

jax.config.update("jax_enable_compilation_cache", False)
signal.signal(signal.SIGINT, signal.default_int_handler)

def dawdling(key, shape, rank):
    _thread.interrupt_main()
    for k in range(60):
        jax.jit(lambda x: x + k).lower(1.0).compile()
    return jaxmc.sampling.planted(key, shape, rank)

jaxmc.sweeps.run(20, 1, 8, matrix=dawdling, workers=1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="expects the status of SIGINT")
def test_ctrl_c_while_a_worker_compiles_does_not_abort_the_process():
    assert (
        subprocess.run([sys.executable, "-c", COMPILING]).returncode == -signal.SIGINT
    )


@pytest.mark.slow
def test_the_strict_modes_change_no_sweep_verdict_or_margin():
    """They are set for the whole process, since workers see no thread's settings."""
    matrix = np.outer(np.arange(1, 7), np.arange(1, 6)).astype(np.float32)
    masks = ~np.eye(6, 5, dtype=bool), np.eye(6, 5, dtype=int)

    def margin(row, mask):
        weights = jaxmc.Weights(row, np.ones(5))
        return jaxmc.recovery_margin(matrix, mask, weights=weights, rank=1)

    def results():
        methods = ["certificate", "solve", "bounded", "rank"]
        tables = [
            sweeps.run(20, 1, [0.5, 8], trials=2, method=methods),
            sweeps.run(20, 1, [0.5, 2, 8], trials=8, dtype="float32"),
            sweeps.locate(20, 1, [0.5, 8], precision=0.3).points,
        ]
        arrays = [
            sweeps.instance(20, 1, 0.4, sampler="leveraged"),
            [jaxmc.certify_recovery(matrix, x, max_steps=np.int64(9)) for x in masks],
            [margin(np.arange(1, 7), mask) for mask in masks],
            jax.grad(margin)(np.ones(6), masks[0]),
        ]
        return tables, jax.device_get(jax.tree.leaves(arrays))

    names = "jax_numpy_rank_promotion", "jax_numpy_dtype_promotion", "jax_debug_nans"
    before, found = [jax.config.values[name] for name in names], []
    try:
        for values in ("raise", "strict", True), ("allow", "standard", False):
            list(map(jax.config.update, names, values))
            found.append(results())
    finally:
        list(map(jax.config.update, names, before))
    for strict, plain in zip(found[0][0], found[1][0], strict=True):
        pd.testing.assert_frame_equal(strict, plain)
    np.testing.assert_equal(found[0][1], found[1][1])
