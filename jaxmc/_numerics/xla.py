"""Options for XLA's CPU compiler. Only a call outside `jax.jit` may have them."""

import functools
from typing import Any

import jax

# The older code generator takes a third less time. Later versions do not have it.
_OLD_GENERATOR = {"xla_cpu_use_fusion_emitters": False}
_UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# Every core has a worker, so splitting an operation among threads only adds overhead.
_ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# Above this many numbers in an array, that overhead is small, and the jobs may be too
# few for the cores.
MAX_ONE_THREAD_SIZE = 2**20


def quick_options() -> dict[str, Any]:
    """For a tiny problem, whose compilation is all that counts."""
    return _UNOPTIMISED | (_OLD_GENERATOR if jax.__version_info__ < (0, 11) else {})


def worker_options(is_one_thread: bool) -> dict[str, Any]:
    """For a program that a worker on each core calls many times."""
    wanted = _OLD_GENERATOR | _WIDE_VECTORS | (_ONE_THREAD if is_one_thread else {})
    return {name: x for name, x in wanted.items() if _is_known(name, x)}


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    """Whether this version of XLA has the option, and computes on a CPU."""
    try:
        jax.jit(lambda: None).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return jax.default_backend() == "cpu"
