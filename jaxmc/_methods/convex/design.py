"""What a fit is made of beyond weights and offsets, and how the tuner is told of it.

Each side has up to three blocks of features, in this order: its table, the pattern, and
its order. A block is in use if there are hyperparameters of its name.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from jax import Array
from jax.tree_util import Partial

from jaxmc import features
from jaxmc._methods.convex.encoding import Encoded, Part
from jaxmc._methods.losses import Loss, loss_of
from jaxmc._methods.options import FitOptions
from jaxmc._methods.pattern import pattern_basis
from jaxmc._numerics.arrays import as_float, divide, on_device, root
from jaxmc._numerics.backend import xp
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._tables.entries import Entries
from jaxmc._tables.features import Encoding, fit_encoding, positions_in
from jaxmc._tables.seasons import find_seasons, grid_size
from jaxmc._tables.table import Table
from jaxmc._tables.timelines import Timeline, find_timeline, row_times, time_column
from jaxmc._terms.blocks import Block, DenseBlock, PlacedBlock, waves
from jaxmc._terms.concave import Log
from jaxmc._terms.datafits import Huber
from jaxmc._terms.features import Features
from jaxmc._tuning.shapes import SCALE, scale_around
from jaxmc._tuning.space import Hyperparameter
from jaxmc._tuning.terms import Terms, Values

SIDES = ("row", "col")
IN_DATA_UNITS = ("lam", "delta", SCALE)
# Up to this many cells for each that is not zero, features are held as a dense matrix,
# which takes more memory, but compiles and multiplies faster.
_MAX_CELLS_PER_ENTRY = 32
# From nearly absent to dominant. A wider range is flat at its ends.
_MIN_SCALE, _MAX_SCALE = 0.01, 100.0
# Here a line's own part is a thousandth of its variance. Across gaps, a solve's steps
# grow in proportion to this scale.
_MAX_ORDER_SCALE = 30.0
# Where the search starts: the pattern holds at most a tenth of a line's variance. A
# higher start is nearer for a telling pattern, but its solves take more steps.
_PATTERN_SCALE = 0.3
# A telling pattern is an uneven one, whose best mix is higher. A lower start would suit
# an even pattern, and take about three more evaluations on ratings.
_PATTERN_MIX = 0.65


class Description(NamedTuple):
    """A side's table of features."""

    table: pd.DataFrame
    encoding: Encoding
    encoded: scipy.sparse.csr_array  # with a row for each of the table's
    positions: np.ndarray  # in the table, of each id of the fit; −1 if it is not there

    @property
    def matrix(self) -> scipy.sparse.csr_array:
        """With a row for each id of the fit."""
        return scipy.sparse.csr_array(
            self.encoded[self.positions] * (self.positions >= 0)[:, None]
        )


class Order(NamedTuple):
    """Where the lines of the ordered side lie on an even grid."""

    axis: int
    timeline: Timeline
    places: np.ndarray
    fills_grid: bool  # whether places without a line are holes too, as for entries
    seasons: tuple[float, ...]
    column: tuple  # as `time_column` gives it


class Grid(NamedTuple):
    """The indices of a `PlacedBlock`, and the seasons by hyperparameter."""

    places: Array
    owners: Array
    seasons: dict[str, float]


class Design(NamedTuple):
    loss: Loss
    uses_pattern: bool
    pattern_bases: tuple[np.ndarray | None, np.ndarray | None]
    descriptions: tuple[Description | None, Description | None]
    order: Order | None

    @property
    def ordered_axis(self) -> int | None:
        return None if self.order is None else self.order.axis

    @property
    def has_features(self) -> bool:
        return self.uses_pattern or self.has_side_information

    @property
    def has_side_information(self) -> bool:
        return any(self.descriptions) or self.ordered_axis is not None

    def is_described(self, axis: int, size: int) -> np.ndarray:
        """Return a mask of the lines that can be estimated without an observation."""
        if self.ordered_axis == axis or (side := self.descriptions[axis]) is None:
            return np.full(size, self.ordered_axis == axis)
        return side.positions >= 0


def make_design(standard: Entries, options: FitOptions, table: Table) -> Design:
    """Gather the loss and the features, whose tables have been checked."""
    row = _description("row_features", options.row_features, standard.row_ids)
    col = _description("col_features", options.col_features, standard.col_ids)
    uses_pattern = options.method == "pattern"
    bases: Any = tuple(
        pattern_basis(standard, axis) if uses_pattern else None for axis in (0, 1)
    )
    order = None
    if (axis := options.ordered_axis) is not None:
        column = () if axis else time_column(table)
        ids = standard.col_ids if axis else row_times(table, column)
        timeline = find_timeline(ids)
        places, seasons = timeline.places(ids), options.seasons
        if seasons is None:
            seasons = find_seasons(standard, axis, places, timeline)
        elif max(seasons, default=0) > places.max():
            raise ValueError(
                f"The season {max(seasons):g} is longer than the series, which spans "
                f"{places.max():,} steps. Give its length in steps, or leave it out."
            )
        order = Order(axis, timeline, places, not table.is_dense, seasons, column)
    return Design(loss_of(options.loss), uses_pattern, bases, (row, col), order)


def tuning_terms(
    design: Design, data: Encoded, train: Part, held_out: Part | None = None
) -> Terms | None:
    """Return the core tuner's terms, for a fit to ``train`` that may be scored."""
    constants = {
        "datafit": design.loss.datafit(),
        "cell_weights": train.weights,
        "held_out_weights": held_out and held_out.weights,
    }
    constants = {key: x for key, x in constants.items() if x is not None}
    if not (constants or search_start(design, data, {})):
        return None
    tables = [None if x is None else _block(x.matrix) for x in design.descriptions]
    bases = jax.tree.map(as_float, design.pattern_bases)
    blocks = _blocks(train.obs, tables, bases, design.uses_pattern)
    return Partial(_terms, constants, blocks, _grid(design.order))


def _grid(order: Order | None) -> Grid | None:
    """Return None if the lines are the grid itself."""
    if order is None:
        return None
    places, size = order.places, grid_size(order.places, order.seasons)
    if np.array_equal(places, np.arange(size)):
        return None
    owners = np.full(size, len(places), np.int32)
    owners[places] = np.arange(len(places))
    indices = on_device(places, np.int32), on_device(owners, np.int32)
    return Grid(*indices, named_seasons(order))


def named_seasons(order: Order) -> dict[str, float]:
    return {f"{SIDES[order.axis]}_season_{x:g}": x for x in order.seasons}


@program("uses_pattern", is_small=True)
def _blocks(
    train: Observations,
    tables: list[Block | None],
    bases: tuple[Array | None, Array | None],
    uses_pattern: bool,
) -> list[dict[str, Block]]:
    """Return each side's centred blocks at a scale of 1, by the name of that scale."""
    sides: list[dict[str, Block]] = [{}, {}]
    for axis, obs in enumerate((train, train.transpose())):
        if (table := tables[axis]) is not None:
            sides[axis][f"{SIDES[axis]}_features"] = table
        if uses_pattern:
            sides[axis][f"{SIDES[axis]}_pattern"] = _pattern(obs, bases[axis])
    blocks = features.centred(Features(*(tuple(x.values()) for x in sides)), train)
    return [dict(zip(*pair, strict=True)) for pair in zip(sides, blocks, strict=True)]


def _description(
    name: str, table: pd.DataFrame | None, ids: pd.Index
) -> Description | None:
    if table is None:
        return None
    positions = positions_in(name, table, ids)
    encoding = fit_encoding(name, table)
    return Description(table, encoding, encoding.apply(name, table), positions)


def _block(matrix: scipy.sparse.csr_array) -> Block:
    limit = _MAX_CELLS_PER_ENTRY * max(matrix.nnz, len(matrix.indptr))
    if np.prod(matrix.shape) <= limit:
        return DenseBlock(as_float(matrix.toarray()))
    return features.sparse(matrix)


def search_start(design: Design, data: Encoded, fixed: dict[str, float]) -> Values:
    """Return the start of the design's hyperparameters, and of the mix if it needs one.

    Those in ``fixed``, which has the unit of the data, get no room to move.
    """

    def positive(start: float, low: float, high: float, step: float) -> Hyperparameter:
        return Hyperparameter(start, True, low, high, step)

    start: Values = {"mix": _PATTERN_MIX} if design.uses_pattern else {}
    for axis, side in enumerate(SIDES):
        if design.descriptions[axis]:
            start[f"{side}_features"] = positive(1.0, _MIN_SCALE, _MAX_SCALE, 1.0)
        if design.uses_pattern:
            start[f"{side}_pattern"] = positive(
                _PATTERN_SCALE, _MIN_SCALE, _MAX_SCALE, 0.7
            )
        if design.order and design.order.axis == axis:
            size = int(design.order.places.max()) + 1
            start[f"{side}_order"] = positive(3.0, _MIN_SCALE, _MAX_ORDER_SCALE, 1.0)
            # Midway, in ratio, between one line and all of them.
            start[f"{side}_order_length"] = positive(size**0.5, 0.3, 10.0 * size, 1.0)
            start[f"{side}_order_smoothness"] = positive(1.4, 0.7, 4.0, 0.35)
            for name in named_seasons(design.order):
                start[name] = positive(1.0, 0.001, 1000.0, 0.7)
                start[f"{name}_memory"] = positive(10.0, 0.5, 1000.0, 0.7)
    if design.loss == Loss("huber"):  # and so δ is not given
        deviations = np.abs(data.entries.values - np.median(data.entries.values))
        spread = float(np.median(deviations) or deviations.mean() or 1) / data.unit
        start["delta"] = positive(spread / 2, spread / 100, 100 * spread, 1.0)
    if design.loss.limit is not None:
        # Censored cells cannot resist the nuclear norm's shrinkage, which biases them.
        spread = float(data.entries.values.std()) / data.unit or 1.0
        start[SCALE] = scale_around(spread * np.prod(data.entries.shape) ** 0.5 / 2)
    for name, value in fixed.items():
        value = value / (data.unit if name in IN_DATA_UNITS else 1)
        start[name] = positive(value, value, value, 1.0)
    return start


def _terms(
    constants: dict[str, object],
    blocks: list[dict[str, Block]],
    grid: Grid | None,
    values: Values,
    train: Observations,
) -> dict[str, object]:
    """Scale each side's blocks by the hyperparameters of their names."""
    sides = (
        (
            *(x.scaled(values[name]) for name, x in sorted(named.items())),
            _order(values, side, size, grid),
        )
        for named, side, size in zip(blocks, SIDES, train.shape, strict=True)
    )
    terms = constants | {"features": Features(*sides)}
    terms = terms | ({"penalty": Log(values[SCALE])} if SCALE in values else {})
    return terms | ({"datafit": Huber(values["delta"])} if "delta" in values else {})


def _pattern(obs: Observations, basis: Array | None) -> Block:
    """Return the rows' `features.pattern`, in the basis if there is one."""
    if basis is None:
        return features.pattern(obs, 1.0, None).row
    basis = basis.astype(obs.values.dtype)
    sums = obs.matmul(obs.observed.astype(basis.dtype), basis)
    return DenseBlock(divide(sums, root(obs.line_counts()[0])[:, None]))


def _order(values: Values, side: str, size: int, grid: Grid | None) -> Block | None:
    if f"{side}_order" not in values:
        return None
    scale, length, smoothness = order_of(values, side)
    if grid is None:
        return features.smooth(size, length, scale, smoothness)
    seasons = seasons_of(values, grid.seasons)
    block = waves(len(grid.owners), length, scale, smoothness, seasons)
    return PlacedBlock(block, grid.places, grid.owners)


def seasons_of(values: Values, named: dict[str, float]) -> Array | None:
    """Return a row for each season, as `waves` takes them."""
    rows = [(x, values[name], values[f"{name}_memory"]) for name, x in named.items()]
    return xp.asarray(rows, xp.result_type(rows[0][1])) if rows else None


def order_of(values: Values, side: str) -> list[Any]:
    """Return the scale, the length and the smoothness of a side's order."""
    return [values[f"{side}_order{part}"] for part in ("", "_length", "_smoothness")]
