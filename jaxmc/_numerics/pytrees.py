"""Pytrees that JAX tells apart by their class."""

import dataclasses
from typing import Any, TypeVar

import jax

T = TypeVar("T", bound=type)


def pytree(cls: T) -> T:
    """Register a dataclass whose fields are all traced.

    In JAX 0.10 to 0.12, `register_dataclass` gives classes with as many fields equal
    structures, so now and then `jit` runs the code that it compiled for another class.
    """
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(node: Any) -> tuple[list, type]:
        return [getattr(node, name) for name in names], cls

    jax.tree_util.register_pytree_node(cls, flatten, lambda cls, leaves: cls(*leaves))
    return cls


def register_attributes(cls: type) -> None:
    """Register a class whose attributes are all traced, whatever its constructor."""

    def flatten(node: Any) -> tuple[list, tuple]:
        return list(vars(node).values()), (cls, *vars(node))

    def unflatten(names: tuple, leaves: Any) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip(names[1:], leaves, strict=True))
        return node

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
