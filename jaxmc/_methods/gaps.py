"""Holes that lie in runs: folds of their shape, and errors that grow within them.

A *run* is a stretch of neighbouring holes in one column, or in one row. It lies along
an axis: along axis 0 it spans several rows.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.entries import Entries

# Holes lie in runs if a typical one's run is this many times as long as by chance, plus
# this many cells. Lower limits would find runs in more small tables that have none.
_RUN_FACTOR, _RUN_MARGIN = 2.0, 2.0
# In sparser data without an order, neighbours are so only by how the ids were listed.
_MIN_DENSITY = 0.5
# Where neighbours correlate less, as ratings do, a run is no harder than single holes.
_MIN_PERSISTENCE = 0.3
# The candidates for a `Widening`. A finer grid would gain little likelihood.
_POWERS, _LENGTHS = np.arange(0, 1.01, 0.125), 2.0 ** np.arange(1, 12)
# The share of held-out cells within the reach. More would trust the few furthest ones.
_REACH_SHARE = 0.995


class Runs(NamedTuple):
    axis: int
    inner: np.ndarray  # the lengths of those between two observed cells
    edges: tuple[np.ndarray, np.ndarray]  # and of those at the start, and at the end

    def deal(
        self, entries: Entries, folds: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a fold for each entry, in pieces as long as the runs.

        Each line is cut from the edge that has more holes. Its pieces go to the folds
        in turn, so that two of them never merge.
        """
        lines, (places, size) = entries[1 - self.axis], _places(entries, self.axis)
        at_end = self.edges[1].sum() >= self.edges[0].sum()
        edge, other = self.edges[::-1] if at_end else self.edges
        inner = np.concatenate([self.inner, other])
        inner, edge = (x if len(x) else np.r_[inner, edge] for x in (inner, edge))
        count, longest = entries.shape[1 - self.axis], max(size // 2, 1)
        first = np.minimum(rng.choice(edge, count), longest)
        ends = np.minimum(rng.choice(inner, 2 * size + count), longest).cumsum()
        starts = rng.integers(size + count, size=count)[lines]
        beyond = (size - 1 - places if at_end else places) - first[lines]
        pieces = np.searchsorted(ends, ends[starts] + beyond, "right") - starts
        return (np.where(beyond < 0, 0, pieces) + rng.permutation(count)[lines]) % folds


def find_runs(entries: Entries, ordered_axis: int | None = None) -> Runs | None:
    """Return the runs along the ordered axis, or else either, unless by chance.

    Without an order, they count only along an axis on which neighbours are alike.
    """
    if ordered_axis is not None:
        return _runs_along(entries, ordered_axis)
    cells = np.prod([np.count_nonzero(x) for x in entries.counts()])
    if not len(entries.values) or len(entries.values) < _MIN_DENSITY * cells:
        return None
    found = {
        persistence(entries, k): x for k in (0, 1) if (x := _runs_along(entries, k))
    }
    return found[most] if (most := max(found, default=0)) > _MIN_PERSISTENCE else None


def persistence(entries: Entries, axis: int) -> float:
    """Return the correlation of neighbours along an axis, in standardised lines."""
    places, lines = entries[:2][axis], entries[:2][1 - axis]
    values = pd.Series(entries.values / (np.abs(entries.values).max() or 1))
    means, spreads = (values.groupby(lines).transform(x) for x in ("mean", "std"))
    standard = ((values - means) / spreads.where(spreads > 0)).fillna(0)
    return neighbour_correlation(lines, places, standard.to_numpy())


def _runs_along(entries: Entries, axis: int) -> Runs | None:
    lines, (places, size) = entries[:2][1 - axis], _places(entries, axis)
    order = np.lexsort((places, lines))
    places, is_first = places[order], np.diff(lines[order], prepend=-1) > 0
    inner = (np.diff(places) - 1)[~is_first[1:]]
    found = inner, places[is_first], size - 1 - places[np.roll(is_first, -1)]
    inner, before, after = (x[x > 0] for x in found)
    lengths, counts = np.concatenate([inner, before, after]), entries.counts()[1 - axis]
    holes = size - counts[counts > 0]
    # Both sums are over the holes, of the length of the run that each lies in.
    by_chance = holes @ ((size + holes) / (size - holes))
    if lengths @ lengths <= _RUN_FACTOR * by_chance + _RUN_MARGIN * holes.sum():
        return None
    return Runs(axis, inner, (before, after))


def _places(entries: Entries, axis: int) -> tuple[np.ndarray, int]:
    """Number the entries' lines along an axis, without the empty ones."""
    numbers = np.cumsum(entries.counts()[axis] > 0)
    return numbers[entries[axis]] - 1, int(numbers[-1])


def distances(
    seen: tuple[np.ndarray, np.ndarray], wanted: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Return how far cells are from the seen ones. Each pair holds lines and places.

    It is the harmonic mean of the steps to the nearest on either side, to which the
    variance of an interpolated random walk is in proportion. In an empty line it is 1.
    """
    width = max(seen[1].max(initial=0), wanted[1].max(initial=0)) + 1
    keys = np.r_[-2 * width, np.sort(seen[0].astype(np.int64) * width + seen[1])]
    keys, own = np.r_[keys, np.iinfo(np.int64).max // 2], wanted[0] * width + wanted[1]
    sides = np.searchsorted(keys, own) - 1, np.searchsorted(keys, own, "right")
    near = [(keys[k] // width == wanted[0]) / np.abs(keys[k] - own) for k in sides]
    nearness = near[0] + near[1]
    return 2 / np.where(nearness > 0, nearness, 2)


class Widening(NamedTuple):
    """The factor by which errors grow with a cell's distance d from the data.

    It is d^power at first, and levels off at ``length``. Nothing was held out beyond
    the ``reach``, so from there it grows as a random walk does, up to a ``ceiling``.
    """

    along: int  # the axis
    power: float
    length: float
    reach: float
    ceiling: float = 1.0
    correlation: float = 0.0  # of the errors of neighbouring cells

    def of(self, distances: np.ndarray) -> np.ndarray:
        known = np.minimum(distances, self.reach)
        factors = (known / (1 + (known - 1) / self.length)) ** self.power
        further = np.minimum(factors * np.sqrt(distances / known), self.ceiling)
        return np.maximum(factors, further)

    def noise(
        self, places: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """Return a matrix of standard normal numbers, with the errors' correlation."""
        noise, order = rng.standard_normal(shape), np.argsort(places)
        lines = np.moveaxis(noise, int(self.along), 0)
        for before, k in itertools.pairwise(order):
            kept = self.correlation ** (places[k] - places[before])
            lines[k] = kept * lines[before] + np.sqrt(1 - kept**2) * lines[k]
        return noise


def neighbour_correlation(
    lines: np.ndarray, places: np.ndarray, values: np.ndarray
) -> float:
    """Return the correlation about zero of values at neighbouring places of a line."""
    order = np.lexsort((places, lines))
    is_pair = (np.diff(lines[order]) == 0) & (np.diff(places[order]) == 1)
    values = values[order] / (np.abs(values).max() or 1)
    a, b = values[:-1][is_pair], values[1:][is_pair]
    return float(np.clip(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1), 0, 1))


def fit_widening(
    axis: int, distances: np.ndarray, sizes: np.ndarray, null_sizes: np.ndarray
) -> Widening:
    """Fit a widening to held-out errors, with the mean's errors as its ceiling."""
    reach = float(np.quantile(distances, _REACH_SHARE))
    candidates = (
        Widening(axis, power, length, reach)
        for power, length in itertools.product(_POWERS, _LENGTHS[8 * reach > _LENGTHS])
    )
    best = min(candidates, key=lambda x: misfit(sizes, x.of(distances)))
    typical = np.mean(sizes / best.of(distances))
    return best._replace(ceiling=float(null_sizes.mean() / typical) if typical else 1.0)


def misfit(sizes: np.ndarray, scales: np.ndarray) -> float:
    """Falls as the likelihood of Laplace errors in proportion to the scales rises."""
    return float(np.mean(sizes / scales) * np.exp(np.log(scales).mean()))
