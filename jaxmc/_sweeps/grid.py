"""What a sweep covers, checked before any of it runs."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np

from jaxmc._host.warnings import warn
from jaxmc._numerics import programs
from jaxmc._numerics.checks import check_number, static_count, static_rank
from jaxmc._sweeps import samplers
from jaxmc._sweeps.columns import NAMES, OUTCOMES, POINT, RESERVED
from jaxmc._sweeps.parts import (
    NAME_RULE,
    Part,
    Plugin,
    Value,
    is_list,
    is_name,
    listed,
    named_parts,
)
from jaxmc.sampling._draws import MAX_DRAWS

# Every row is held in memory and rewritten at each checkpoint, which limits a sweep.
MAX_TRIALS = 10_000_000
# Drawing takes time in proportion to the rate, and a larger one is likely a count of
# draws given by mistake.
MAX_RATE = 1000
# In the column of weightings, for a method that takes no weights.
NO_WEIGHTS = "none"
# The built-in parts' parameters, none of which is negative, and their upper limits.
_LIMITS = {"noise": np.inf, "decay": np.inf, "draws": 1e13, "uniform_share": 1}
# The names of columns, and of what a solver is offered.
_TAKEN = {*RESERVED, *OUTCOMES, "low", "high", "key", "sigma"}
# The small programs of a size and rank, beside its samplers and weightings: the matrix,
# and a certificate's stages in both precisions.
_STAGE_PROGRAMS = 15

Shape = tuple[int, int]
T = TypeVar("T", Shape, int, float, str)
Parameters = Mapping[str, Value | Sequence[Value]]


class Description(TypedDict):
    """A sweep's settings, as settings.json holds them."""

    shapes: list[list[int]]
    ranks: list[int]
    exponents: list[float]
    rates: list[float]
    seed: int
    parameters: dict[str, list[Value]]
    matrix: str | list[str]
    sampler: str | list[str]
    weights: list[str]
    method: str | list[str]
    adaptive: bool


class GridOptions(TypedDict, total=False):
    """The keyword arguments of `make_grid`."""

    exponents: float | Sequence[float]
    seed: int
    parameters: Parameters | None
    matrix: Plugin
    sampler: Plugin | Sequence[Plugin]
    weights: Plugin | Sequence[Plugin]
    method: Plugin | Sequence[Plugin]


class Setting(NamedTuple):
    """With a rate and a trial's number, this fixes an instance."""

    shape: Shape
    rank: int
    exponent: float
    sampler: str
    parameters: dict[str, Value]


class Rival(NamedTuple):
    """One of the ways that are compared on each instance."""

    weights: str
    method: str


def coordinates(setting: Setting, rival: Rival, rate: float, trial: int) -> tuple:
    """A row's values in `Grid.columns`."""
    shape, rank, exponent, sampler, parameters = setting
    return (*shape, rank, exponent, rate, *rival, sampler, *parameters.values(), trial)


class Grid(NamedTuple):
    shapes: list[Shape]
    ranks: list[int]
    exponents: list[float]
    rates: list[float]
    seed: int
    parameters: dict[str, list[Value]]
    matrix: dict[str, Part]
    sampler: dict[str, Part]
    weights: dict[str, Part]
    method: dict[str, Part]

    def settings(self) -> list[Setting]:
        axes = self.shapes, self.ranks, self.exponents, sorted(self.sampler)
        return [
            Setting(*place, dict(zip(self.parameters, values, strict=True)))
            for place in itertools.product(*axes)
            for values in itertools.product(*self.parameters.values())
        ]

    def groups(self) -> list[list[Setting]]:
        """Split the settings into groups whose compiled programs can all be kept.

        Taking turns among more would drop each program before its next use.
        """
        alike: dict[tuple, list[Setting]] = {}
        for setting in self.settings():
            static = (x for x in setting.parameters.values() if type(x) is not float)
            alike.setdefault((setting.shape, setting.rank, *static), []).append(setting)
        places = _STAGE_PROGRAMS + len(self.sampler) + len(self.weights)
        # A method has a program of its own, and may call a solver's.
        places += 2 * programs.LARGE_PLACES * len(self.method.keys() - {"certificate"})
        sets, step = list(alike.values()), max(programs.PLACES // places, 1)
        return [
            list(itertools.chain.from_iterable(sets[first : first + step]))
            for first in range(0, len(sets), step)
        ]

    def rivals(self) -> list[Rival]:
        return [
            Rival(weights, name)
            for name, method in sorted(self.method.items())
            for weights in (
                sorted(self.weights) if method.is_weighted else [NO_WEIGHTS]
            )
        ]

    def curves(self) -> int:
        """The number of settings, with each rival counted."""
        axes: list[Sized] = [self.shapes, self.ranks, self.exponents, self.sampler]
        return math.prod(map(len, [*axes, *self.parameters.values(), self.rivals()]))

    def columns(self) -> list[str]:
        return [*POINT, *NAMES, *self.parameters, "trial"]

    def describe(self, is_adaptive: bool) -> Description:
        """Return the settings that stored trials must share to belong to this grid."""

        def names(parts: dict[str, Part]) -> str | list[str]:
            return sorted(parts) if len(parts) > 1 else next(iter(parts))

        return Description(
            shapes=[list(shape) for shape in self.shapes],
            ranks=self.ranks,
            exponents=self.exponents,
            rates=self.rates,
            seed=self.seed,
            parameters=self.parameters,
            matrix=names(self.matrix),
            sampler=names(self.sampler),
            weights=sorted(self.weights),
            method=names(self.method),
            adaptive=is_adaptive,
        )


def make_grid(
    size: int | Shape | list[int | Shape],
    ranks: int | Sequence[int],
    rates: float | Sequence[float],
    *,
    exponents: float | Sequence[float] = 1.2,
    seed: int = 0,
    parameters: Parameters | None = None,
    matrix: Plugin = "gaussian",
    sampler: Plugin | Sequence[Plugin] = "with-replacement",
    weights: Plugin | Sequence[Plugin] = "empirical",
    method: Plugin | Sequence[Plugin] = "certificate",
) -> Grid:
    is_one_shape = isinstance(size, tuple) and np.ndim(size[0] if size else 0) == 0
    shapes = _axis("size", [size] if is_one_shape else size, _shape)
    smallest = min(shapes, key=min)
    grid = Grid(
        shapes,
        _axis("ranks", ranks, lambda rank: static_rank(rank, smallest)),
        _axis("exponents", exponents, _exponent),
        _axis("rates", rates, _rate),
        static_count("seed", seed, least=0),
        {name: _values(name, x) for name, x in sorted((parameters or {}).items())},
        named_parts("matrix", matrix),
        named_parts("sampler", sampler),
        named_parts("weights", weights),
        named_parts("method", method),
    )
    check_number("seed", float(seed), at_most=2**63)
    cells = min(map(math.prod, shapes))
    if _uses(grid, *samplers.SAMPLERS.values()) and round(grid.rates[0] * cells) == 0:
        raise ValueError(
            f"The rate {grid.rates[0]:g} gives no draw from {cells:,} cells. "
            "A rate is the number of draws divided by the number of cells."
        )
    _check_parameters(grid)
    return grid


def check_size(grid: Grid, total: int) -> None:
    if total > MAX_TRIALS:
        raise ValueError(
            f"The grid has {total:,} trials, but a sweep holds at most {MAX_TRIALS:,} "
            "in memory. Split it into several."
        )
    draws = grid.rates[-1] * max(map(math.prod, grid.shapes))
    if _uses(grid, samplers.with_replacement) and draws > MAX_DRAWS:
        raise ValueError(
            f"A trial would take {draws:.2g} draws, but the limit is {MAX_DRAWS:.2g}. "
            "Lower the rate or the size."
        )


def _uses(grid: Grid, *functions: object) -> bool:
    return any(part.function in functions for part in grid.sampler.values())


def _check_parameters(grid: Grid) -> None:
    kinds = grid.matrix, grid.sampler, grid.weights, grid.method
    for name in grid.parameters:
        if not any(part.takes(name) for kind in kinds for part in kind.values()):
            hint = "Name it among the arguments of one of your functions."
            if name == "noise":
                hint = "The methods bounded and rank do, and any made by sweeps.solver."
            raise ValueError(
                f"No part of this sweep takes the parameter {name}. {hint}"
            )
    (matrix,) = grid.matrix.values()
    if any(grid.parameters.get("noise", ())) and not matrix.takes("noise"):
        for name, method in grid.method.items():
            if not method.takes("noise"):
                warn(f"The method {name} takes no noise, so its trials are noiseless.")


def _values(name: str, given: object) -> list[Value]:
    if not str(name).isidentifier() or name in _TAKEN:
        raise ValueError(
            f"A parameter cannot be named {name!r}. Its name must be an identifier, "
            f"and none of {', '.join(sorted(_TAKEN))}."
        )
    values = listed(given)
    if name not in _LIMITS:
        if all(map(is_name, values)):
            return [*_axis(name, values, str)]
        if all(isinstance(x, numbers.Integral) for x in values):
            return [*_axis(name, values, int)]
    if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values):
        raise ValueError(
            f"The values of {name} must be all finite numbers or all names, but are "
            f"{values}. A name {NAME_RULE}"
        )
    for value in values if name in _LIMITS else ():
        check_number(name, float(value), at_most=_LIMITS[name])
    return [*_axis(name, values, float)]


def _axis(name: str, values: object, check: Callable[..., T]) -> list[T]:
    """The distinct values in order, so that their order as typed does not matter."""
    checked = sorted(set(map(check, listed(values))))
    if not checked:
        raise ValueError(f"{name} is empty: give at least one value.")
    return checked


def _shape(size: object) -> Shape:
    sides = tuple(size) if is_list(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(
            f"A size is n or (rows, columns), but got {size}. Put several in a list."
        )
    return static_count("The size", sides[0]), static_count("The size", sides[1])


def _exponent(exponent: float) -> float:
    check_number("The exponent", float(exponent))
    return float(exponent)


def _rate(rate: float) -> float:
    name = "A rate, the number of draws for each cell,"
    check_number(name, float(rate), positive=True, at_most=MAX_RATE)
    return float(rate)
