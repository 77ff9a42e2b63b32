"""What a sweep covers, checked before any of it runs."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmc._host.warnings import warn
from jaxmc._numerics import programs
from jaxmc._numerics.checks import check_number, static_count, static_rank
from jaxmc._sweeps import samplers
from jaxmc._sweeps.columns import NAMES, OUTCOMES, POINT, RESERVED
from jaxmc._sweeps.parts import NAME_RULE, Part, Value, is_list, is_name, named_parts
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
# A grid as settings.json holds it.
Description = dict[str, Any]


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
        axes: list[Any] = [
            self.shapes,
            self.ranks,
            self.exponents,
            sorted(self.sampler),
        ]
        return [
            Setting._make([*x[:4], dict(zip(self.parameters, x[4:], strict=True))])
            for x in itertools.product(*axes, *self.parameters.values())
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
        axes: list[Any] = [self.shapes, self.ranks, self.exponents, self.sampler]
        return math.prod(map(len, [*axes, *self.parameters.values(), self.rivals()]))

    def columns(self) -> list[str]:
        return [*POINT, *NAMES, *self.parameters, "trial"]

    def describe(self) -> Description:
        """What must match for stored trials to belong to this grid, as JSON."""
        names = {k: sorted(getattr(self, k)) for k in ("matrix", "sampler", "method")}
        return {
            **self._asdict(),
            "shapes": [list(shape) for shape in self.shapes],
            "weights": sorted(self.weights),
            **{kind: x if len(x) > 1 else x[0] for kind, x in names.items()},
        }


def make_grid(
    size: Any,
    ranks: Any,
    rates: Any,
    *,
    exponents: Any = 1.2,
    seed: int = 0,
    parameters: Mapping[str, Any] | None = None,
    matrix: Any = "gaussian",
    sampler: Any = "with-replacement",
    weights: Any = "empirical",
    method: Any = "certificate",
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


def _uses(grid: Grid, *functions: Any) -> bool:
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


def _values(name: str, given: Any) -> list[Value]:
    if not str(name).isidentifier() or name in _TAKEN:
        raise ValueError(
            f"A parameter cannot be named {name!r}. Its name must be an identifier, "
            f"and none of {', '.join(sorted(_TAKEN))}."
        )
    given = given.tolist() if hasattr(given, "tolist") else given
    values = list(given) if is_list(given) else [given]
    if name not in _LIMITS:
        if all(map(is_name, values)):
            return _axis(name, values, str)
        if all(isinstance(x, numbers.Integral) for x in values):
            return _axis(name, values, int)
    if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values):
        raise ValueError(
            f"The values of {name} must be all finite numbers or all names, but are "
            f"{values}. A name {NAME_RULE}"
        )
    for value in values if name in _LIMITS else ():
        check_number(name, float(value), at_most=_LIMITS[name])
    return _axis(name, values, float)


def _axis(name: str, values: Any, check: Callable[[Any], Any]) -> list[Any]:
    """The distinct values in order, so that their order as typed does not matter."""
    values = values.tolist() if hasattr(values, "tolist") else values
    checked = sorted(set(map(check, values if is_list(values) else [values])))
    if not checked:
        raise ValueError(f"{name} is empty: give at least one value.")
    return checked


def _shape(size: Any) -> Shape:
    sides = tuple(size) if is_list(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(
            f"A size is n or (rows, columns), but got {size}. Put several in a list."
        )
    return static_count("The size", sides[0]), static_count("The size", sides[1])


def _exponent(exponent: Any) -> float:
    check_number("The exponent", float(exponent))
    return float(exponent)


def _rate(rate: Any) -> float:
    name = "A rate, the number of draws for each cell,"
    check_number(name, float(rate), positive=True, at_most=MAX_RATE)
    return float(rate)
