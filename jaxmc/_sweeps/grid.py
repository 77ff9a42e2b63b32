"""What a sweep covers, checked before any of it runs."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmc._numerics.checks import check_number, static_count, static_rank
from jaxmc._sweeps.builtin import BUILT_IN
from jaxmc.sampling import MAX_DRAWS

# Every row is held in memory and rewritten at each checkpoint, which limits a sweep.
MAX_TRIALS = 10_000_000
# Drawing takes time in proportion to the rate, and a larger one is likely a count of
# draws given by mistake.
MAX_RATE = 1000
POINT = ["n_rows", "n_cols", "rank", "exponent", "rate", "weights"]
TRIAL = [*POINT, "trial"]

Function = Callable[..., Any]
Plugin = str | Function | Mapping[str, Function]
Shape = tuple[int, int]


class GridPoint(NamedTuple):
    """A place in the grid. All weightings share its instances."""

    shape: Shape
    rank: int
    exponent: float
    rate: float


class Grid(NamedTuple):
    shapes: list[Shape]
    ranks: list[int]
    exponents: list[float]
    rates: list[float]
    seed: int
    matrix: dict[str, Function]
    sampler: dict[str, Function]
    weights: dict[str, Function]
    method: dict[str, Function]

    def points(self) -> Iterator[GridPoint]:
        return itertools.starmap(GridPoint, itertools.product(*self[:4]))

    def size(self) -> int:
        """The number of points, with each weighting counted."""
        return math.prod(len(axis) for axis in self[:4]) * len(self.weights)

    def settings(self) -> dict[str, Any]:
        """What must match for stored trials to belong to this grid, as JSON."""
        return {
            **self._asdict(),
            "shapes": [list(shape) for shape in self.shapes],
            "weights": sorted(self.weights),
            **{k: min(getattr(self, k)) for k in ("matrix", "sampler", "method")},
        }


def make_grid(
    size: Any, ranks: Any, rates: Any, exponents: Any, seed: int, **plugins: Any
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
        **{kind: _named(kind, given) for kind, given in plugins.items()},
    )
    check_number("seed", float(seed), at_most=2**63)
    if grid.sampler == BUILT_IN["sampler"]:
        cells = [math.prod(shape) for shape in shapes]
        if round(grid.rates[0] * min(cells)) == 0:
            raise ValueError(
                f"The rate {grid.rates[0]:g} gives no draw from {min(cells):,} cells. "
                "A rate is the number of draws divided by the number of cells."
            )
    return grid


def check_trials(grid: Grid, trials: int) -> int:
    total = static_count("trials", trials) * grid.size()
    if total > MAX_TRIALS:
        raise ValueError(
            f"The grid has {total:,} trials, but a sweep holds at most {MAX_TRIALS:,} "
            "in memory. Split it into several."
        )
    draws = grid.rates[-1] * max(math.prod(shape) for shape in grid.shapes)
    if grid.sampler == BUILT_IN["sampler"] and draws > MAX_DRAWS:
        raise ValueError(
            f"A trial would take {draws:.2g} draws, but the limit is {MAX_DRAWS:.2g}. "
            "Lower the rate or the size."
        )
    return int(trials)


def _axis(name: str, values: Any, check: Callable[[Any], Any]) -> list[Any]:
    """The distinct values in order, so that their order as typed does not matter."""
    values = values.tolist() if hasattr(values, "tolist") else values
    checked = sorted(set(map(check, values if _is_list(values) else [values])))
    if not checked:
        raise ValueError(f"{name} is empty: give at least one value.")
    return checked


def _is_list(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str | Mapping)


def _shape(size: Any) -> Shape:
    sides = tuple(size) if _is_list(size) else (size, size)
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


def _named(kind: str, given: Any) -> dict[str, Function]:
    """Names of built-ins, functions, and dicts from name to function, as one dict."""
    named: dict[str, Function] = {}
    for item in given if _is_list(given) else [given]:
        for name, function in _resolved(kind, item).items():
            if named.setdefault(name, function) is not function:
                raise ValueError(f"Two functions for {kind} are both named {name}.")
    if not named or (len(named) > 1 and kind != "weights"):
        raise ValueError(f"Give one function for {kind}, not {len(named)}.")
    return named


def _resolved(kind: str, item: Any) -> Mapping[str, Function]:
    known = BUILT_IN[kind]
    if isinstance(item, str):
        if item not in known:
            raise ValueError(
                f"{item!r} is unknown for {kind}. Choose from {', '.join(known)}."
            )
        return {item: known[item]}
    named = item if isinstance(item, Mapping) else {getattr(item, "__name__", ""): item}
    for name, function in named.items():
        # A name that began with = or + would be a formula in a spreadsheet.
        is_name = isinstance(name, str) and re.fullmatch(r"\w[\w .=+-]*", name)
        if not (is_name and callable(function)):
            raise ValueError(
                f"A function for {kind} needs a name, which is stored with the "
                f"results: pass {{'my-name': function}}, not {item!r}. A name starts "
                "with a letter or a digit, and may also hold spaces and _ . = + -"
            )
        if known.get(name, function) is not function:
            raise ValueError(f"The name {name} is built in for {kind}. Choose another.")
    return named
