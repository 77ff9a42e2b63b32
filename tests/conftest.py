import contextlib
import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib
import pytest

# The problems are tiny, so the time goes to compiling. These settings cut that to a
# quarter, and let all the test processes share what they compile. A command started in
# `user_environment` runs without them, as users' do.
USER_ENVIRONMENT = dict(os.environ)
SETTINGS = {
    "jax_disable_most_optimizations": True,
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / "build" / "compiled"),
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_traceback_in_locations_limit": 0,
    # Users who turn these on must be able to call anything.
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}
# Each core has a test process already.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__[:2] == (0, 10):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
for name, value in SETTINGS.items():
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
matplotlib.use("agg")
jax.config.update("jax_enable_x64", True)
# Tracing makes millions of objects, which frequent collections would walk in vain.
gc.set_threshold(100_000, 50, 100)
# Each compiled kernel holds memory maps, and Linux ends a process at 65,530 of them.
# What lies between is room for the hungriest test.
MAPS, MAX_MAPS = Path("/proc/self/maps"), 40_000


@pytest.fixture
def user_environment(tmp_path):
    ours = ("XLA_FLAGS", *map(str.upper, SETTINGS))
    kept = {k: v for k, v in USER_ENVIRONMENT.items() if k not in ours}
    return kept | {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def on_two_hosts():
    """Runs a program in two processes that `jax.distributed` joins on loopback."""

    def run(program):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        start = (
            "import sys, jax, jaxmc\n"
            f"jax.distributed.initialize({address!r}, 2, int(sys.argv[1]), "
            f"coordinator_bind_address={address!r}, "
            "cluster_detection_method='deactivate')\n"
        )
        command = [sys.executable, "-c", start + program]
        hosts = [subprocess.Popen([*command, i]) for i in "01"]
        try:
            assert [host.wait(200) for host in hosts] == [0, 0]
        finally:
            for host in hosts:
                host.kill()

    return run


@pytest.fixture(autouse=True)
def _forget_programs_near_the_limit():
    """Later tests reuse what earlier ones compiled, until the memory maps run short."""
    with _listening() as compiled:
        yield
    if compiled and MAPS.exists() and MAPS.read_bytes().count(b"\n") > MAX_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def without_x64():
    """JAX as a new user finds it."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def compiled(monkeypatch):
    """Sends even the smallest problems to XLA."""
    from jaxmc._solvers import uncompiled

    monkeypatch.setattr(uncompiled, "MAX_SIZE", 0)
    monkeypatch.setattr("jaxmc._methods.convex.encoding.MAX_NUMPY_ENTRIES", 0)


@pytest.fixture(params=["numpy", pytest.param("compiled", marks=pytest.mark.slow)])
def library(request):
    """Runs a test of concrete input in NumPy, and again by XLA."""
    if request.param == "compiled":
        request.getfixturevalue("compiled")
    return request.param


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    with _listening() as seen:
        yield seen


_listeners = []


@contextlib.contextmanager
def _listening():
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def _record(event, duration, **details):
    if event.endswith("backend_compile_duration"):
        for seen in _listeners:
            seen.append(details)


jax.monitoring.register_event_duration_secs_listener(_record)
