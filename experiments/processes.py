"""Run a function in a process of its own, on this checkout or on the last release."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# peers/install.sh unpacks it.
RELEASE = Path(__file__).parents[1] / ".peers" / "release"


def in_new_process(function, *arguments, released=False):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _use_release if released else None) as pool:
        return pool.submit(function, *arguments).result()


def _use_release():
    sys.path.insert(0, str(RELEASE))
    import jaxmc

    assert Path(jaxmc.__file__).is_relative_to(RELEASE), "Run peers/install.sh."
