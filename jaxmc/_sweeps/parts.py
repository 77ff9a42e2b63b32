"""The functions that a sweep is made of, whether JAX can trace them or not."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeGuard

import jax
import numpy as np

from jaxmc._sweeps import stacks
from jaxmc._sweeps.builtin import BUILT_IN
from jaxmc._sweeps.solvers import Solver

Function = Callable[..., object]
Plugin = str | Function | Mapping[str, Function]
Value = int | float | str

# What each kind is always given. It may name parameters after those.
_ARGUMENTS = {
    "matrix": ("key", "shape", "rank"),
    "sampler": ("key", "matrix", "rank", "rate", "exponent"),
    "weights": ("sample",),
    "method": ("key", "matrix", "sample", "weights", "rank"),
}
NAME_RULE = "starts with a letter or a digit, and may also hold spaces and _ . = + -"


class Part:
    """A matrix, sampler, weighting or method."""

    def __init__(self, kind: str, function: Function) -> None:
        self.kind, self.function = kind, function
        self._is_traceable = True

    def takes(self, parameter: str) -> bool:
        if isinstance(self.function, Solver):
            return parameter == "noise" or self.names(parameter)
        named = inspect.signature(self.function).parameters.values()
        return any(p.kind == p.VAR_KEYWORD for p in named) or self.names(parameter)

    def names(self, parameter: str) -> bool:
        """Return whether it has an argument of this name, beyond those of its kind."""
        if isinstance(self.function, Solver):
            return self.function.names(parameter)
        named = list(inspect.signature(self.function).parameters)
        return parameter in named[len(_ARGUMENTS[self.kind]) :]

    @property
    def is_weighted(self) -> bool:
        return not isinstance(self.function, Solver) or self.function.names("weights")

    def __call__(
        self, needed: np.ndarray, args: tuple, parameters: dict[str, Value], width: int
    ) -> object:
        keywords = {
            name: value if isinstance(value, float) else stacks.Static(value)
            for name, value in parameters.items()
            if self.takes(name)
        }
        if self._is_traceable:
            try:
                is_small = self.kind != "method"
                return stacks.compiled(
                    self.function,
                    needed,
                    args,
                    keywords,
                    width=width,
                    is_small=is_small,
                )
            except jax.errors.JaxRuntimeError:
                raise
            except Exception:
                if self.function in BUILT_IN[self.kind].values():
                    raise
                # Libraries refuse a tracer with errors of every type. If the fault is
                # the function's own, it comes again below, with real values.
                self._is_traceable = False
        return stacks.on_host(self.function, needed, args, keywords)


def is_list(x: object) -> TypeGuard[Iterable]:
    return isinstance(x, Iterable) and not isinstance(x, str | Mapping)


def listed(x: object) -> list:
    """Return the items of a list or an array, or else a list of this one value."""
    x = x.tolist() if hasattr(x, "tolist") else x
    return list(x) if is_list(x) else [x]


def is_name(name: object) -> bool:
    # One that began with = + - or @ would be a formula in a spreadsheet.
    return isinstance(name, str) and re.fullmatch(r"\w[\w .=+-]*", name) is not None


def named_parts(kind: str, given: Plugin | Iterable[Plugin]) -> dict[str, Part]:
    """Names of built-ins, functions, and dicts from name to function, as one dict."""
    named: dict[str, Function] = {}
    for item in listed(given):
        for name, function in _resolved(kind, item).items():
            if named.setdefault(name, function) is not function:
                raise ValueError(f"Two functions for {kind} are both named {name}.")
    if not named or (len(named) > 1 and kind == "matrix"):
        raise ValueError(f"Give one function for {kind}, not {len(named)}.")
    return {name: Part(kind, function) for name, function in named.items()}


def _resolved(kind: str, item: Plugin) -> Mapping[str, Function]:
    known = BUILT_IN[kind]
    if isinstance(item, str):
        if item not in known:
            raise ValueError(
                f"{item!r} is unknown for {kind}. Choose from {', '.join(known)}."
            )
        return {item: known[item]}
    named = item if isinstance(item, Mapping) else {getattr(item, "__name__", ""): item}
    for name, function in named.items():
        if not (is_name(name) and callable(function)):
            raise ValueError(
                f"A function for {kind} needs a name, which is stored with the "
                f"results: pass {{'my-name': function}}, not {item!r}. A name "
                f"{NAME_RULE}"
            )
        if known.get(name, function) is not function:
            raise ValueError(f"The name {name} is built in for {kind}. Choose another.")
        _check_signature(kind, name, function)
    return named


def _check_signature(kind: str, name: str, function: Function) -> None:
    try:
        inspect.signature(function).bind_partial(*_ARGUMENTS[kind])
    except TypeError:
        hint = " For a function of (data, rank), put @jaxmc.sweeps.solver above it."
        raise ValueError(
            f"A function for {kind} must take ({', '.join(_ARGUMENTS[kind])}), but "
            f"{name} does not." + hint * (kind == "method")
        ) from None
