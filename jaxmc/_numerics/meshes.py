"""What lets code that is written for one device run on the caller's mesh of devices.

On a mesh with explicit axes, an array's type says how it is sharded. Inside
`jax.shard_map` it says over which axes the array *varies* from device to device.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import PartitionSpec

T = TypeVar("T")


def automatically_sharded(function: Callable[..., T], *args: object) -> T:
    """``function(*args)``, with the compiler in charge of any explicit axes.

    The result is whole on each device, but for the axes that `jax.vmap` maps over.
    """
    arrays = (x for x in jax.tree.leaves(args) if isinstance(x, Array))
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    if (mesh := next((x for x in meshes if x.explicit_axes), None)) is None:
        return function(*args)
    automatic = jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(automatic)(*args)


def _manual_axes() -> frozenset[str]:
    """The axes of the enclosing `jax.shard_map`, if there is one."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(tree: object) -> frozenset[str]:
    """The axes over which any leaf varies."""
    if not _manual_axes():
        return frozenset()
    types = map(jax.typeof, jax.tree.leaves(tree))
    # The attribute moved in JAX 0.10.
    axes = (x.mat.varying if hasattr(x, "mat") else x.vma for x in types)
    return frozenset().union(*axes)


def varying_over(axes: frozenset[str], tree: T) -> T:
    """The same values, with types that let each leaf vary over these axes."""

    def cast(x: Array) -> Array:
        missing = tuple(axes - varying_axes(x))
        if hasattr(jax.lax, "pcast"):  # from JAX 0.8.2
            return jax.lax.pcast(x, missing, to="varying") if missing else x
        return jax.lax.pvary(x, missing)  # type: ignore[attr-defined]

    return jax.tree.map(cast, tree) if axes else tree


def varying_cast(inputs: object, compute: Callable[[], object]) -> Callable:
    """A cast to every axis over which the inputs, or a result made from them, vary."""
    found = [varying_axes(inputs)]
    if found[0] != _manual_axes():
        jax.eval_shape(lambda: found.append(varying_axes(compute())))
    return lambda tree: varying_over(frozenset().union(*found), tree)
