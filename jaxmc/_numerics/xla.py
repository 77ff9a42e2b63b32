"""Where XLA computes, and options for its CPU compiler.

Only a call outside `jax.jit` may have options.
"""

import functools

import jax

Options = dict[str, bool | int | str]

# The older code generator takes a third less time. Later versions do not have it.
_OLD_GENERATOR: Options = {"xla_cpu_use_fusion_emitters": False}
_UNOPTIMISED: Options = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
_WIDE_VECTORS: Options = {"xla_cpu_prefer_vector_width": 512}
# Every core has a worker, so splitting an operation among threads only adds overhead.
_ONE_THREAD: Options = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# Above this many numbers in an array, that overhead is small, and the jobs may be too
# few for the cores.
MAX_ONE_THREAD_SIZE = 2**20


def chosen_device() -> jax.Device | str | None:
    """The device or platform that `jax.default_device` has set for this thread."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def default_devices() -> list[jax.Device]:
    """This process's devices, or those that `jax.default_device` has chosen."""
    chosen = chosen_device()
    if isinstance(chosen, jax.Device):
        return [chosen]
    return jax.local_devices(backend=chosen)


def is_cpu() -> bool:
    """Whether JAX computes on a CPU. `jax.default_backend` ignores a chosen device."""
    chosen = chosen_device() or jax.default_backend()
    return (chosen if isinstance(chosen, str) else chosen.platform) == "cpu"


def quick_options() -> Options:
    """For a tiny problem, whose compilation is all that counts."""
    return _UNOPTIMISED | (_OLD_GENERATOR if jax.__version_info__ < (0, 11) else {})


def worker_options(is_one_thread: bool) -> Options:
    """For a program that a worker on each core calls many times."""
    if not is_cpu():
        return {}
    wanted = _OLD_GENERATOR | _WIDE_VECTORS | (_ONE_THREAD if is_one_thread else {})
    return {name: x for name, x in wanted.items() if _is_known(name, x)}


@functools.cache
def _is_known(option: str, value: bool | int | str) -> bool:
    """Whether this version of XLA has the option."""
    options: dict = {option: value}
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def has_float64(device: jax.Device) -> bool:
    return device.platform in ("cpu", "gpu")
