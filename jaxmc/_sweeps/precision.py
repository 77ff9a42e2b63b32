"""The precision in which a sweep looks for certificates, and where float64 runs.

Instances are always drawn in float64, and a trial that float32 leaves undecided is
decided in float64. So the precision changes no instance and contradicts no verdict,
and is not among a folder's settings.
"""

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxmc._numerics import xla

# The compute capabilities of NVIDIA's P100, V100, A100, H100 and B200, whose float64
# has half the speed of their float32. On its other cards it has a 32nd or less.
_QUICK_FLOAT64 = {"6.0", "7.0", "8.0", "9.0", "10.0"}


def starts_in_float32(dtype: DTypeLike | None) -> bool:
    """Whether float32 is tried first: as asked, or else where float64 is slow."""
    if dtype is None:
        device = xla.default_devices()[0]
        capability = getattr(device, "compute_capability", None)
        return device.platform != "cpu" and capability not in _QUICK_FLOAT64
    if dtype not in (np.dtype("float32"), np.dtype("float64")):
        raise ValueError(f"dtype must be float32, float64 or None, not {dtype!r}.")
    return np.dtype(dtype) == np.float32


def float64_device(device: jax.Device) -> jax.Device:
    """Return the device, or the CPU in place of one without float64, such as a TPU."""
    return device if xla.has_float64(device) else jax.local_devices(backend="cpu")[0]
