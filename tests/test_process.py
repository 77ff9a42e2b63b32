"""What a whole process does: its imports, cache, pipes and progress bars."""

import io
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxmc._host.progress import progress_bar

COMPILING = """
import sys, jaxmc
print(jaxmc.enable_compilation_cache(max_bytes=int(sys.argv[1])) is not None)
import jax, numpy
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
assert float(jax.jit(lambda x: x * 2)(numpy.float32(3))) == 6
print(any(event.endswith("cache_hits") for event in hits))
"""
COMMAND = "-m", "jaxmc", "complete", "in.csv"


@pytest.fixture
def python(tmp_path, user_environment):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(30, 1)) + rng.normal(size=(30, 4))
    table[np.arange(30), np.arange(30) % 4] = np.nan
    np.savetxt(tmp_path / "in.csv", table, delimiter=",", header="a,b,c,d", comments="")
    environment = dict(user_environment)
    environment.pop("PYTHONUNBUFFERED", None)

    def run(*arguments, stdout=subprocess.PIPE):
        command = [sys.executable, "-W", "error", *arguments]
        options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.PIPE}
        return subprocess.run(command, stdout=stdout, text=True, check=True, **options)

    return run


def test_filling_a_table_never_loads_jax(python):
    imports = python(
        "-X", "importtime", *COMMAND, "--quiet", "--draws", "1", "-o", "out.csv"
    )
    assert " pandas\n" in imports.stderr and " jax\n" not in imports.stderr


@pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere XDG_CACHE_HOME is not read"
)
@pytest.mark.slow
def test_the_cache_is_used_is_bounded_and_may_be_damaged_or_unwritable(
    python, tmp_path
):
    def compiled(max_bytes=10**6):
        run = python("-c", COMPILING, str(max_bytes))
        assert not run.stderr
        return [word == "True" for word in run.stdout.split()]

    def entries():
        return list(tmp_path.glob("cache/jaxmc/*/jit__lambda*"))

    assert compiled() == [True, False] and compiled() == [True, True]
    (entry,) = entries()
    entry.write_bytes(entry.read_bytes()[:50])
    assert compiled() == [True, False]
    os.utime(entry, (time.time() - 40 * 24 * 3600,) * 2)
    assert compiled() == [True, False] and entry.stat().st_size > 50
    assert compiled(max_bytes=10) == [True, False] and not entries()
    (tmp_path / "cache").rename(tmp_path / "moved")
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert compiled() == [False, False]


@pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere XDG_CACHE_HOME is not read"
)
def test_the_command_keeps_a_cache_unless_told_not_to(python, tmp_path):
    python(*COMMAND, "--no-cache")
    assert not (tmp_path / "cache").exists()
    python(*COMMAND)
    assert (tmp_path / "cache/jaxmc").is_dir()


@pytest.mark.parametrize("flags", ["--quiet", "-o out.csv", "--help"])
def test_a_closed_pipe_is_no_error_and_files_are_still_written(python, tmp_path, flags):
    reader, writer = os.pipe()
    os.close(reader)
    assert not python(*COMMAND, *flags.split(), stdout=writer).stderr
    os.close(writer)
    assert (tmp_path / "out.csv").exists() == ("-o" in flags.split())


@pytest.mark.parametrize("place", ["file", "terminal", "notebook"])
def test_progress_is_shown_only_where_it_is_watched(place, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: place == "terminal")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", io)
    for is_wanted in (False, True):
        progress_bar(is_wanted, desc="Working").close()
        assert ("Working" in stream.getvalue()) == (is_wanted and place != "file")
