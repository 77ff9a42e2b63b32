"""Cut a sparse pattern into tiles, on the host.

A tile holds up to ``TILE_SIZE`` entries of one row or of one column, its owner. The
other index of an entry is its partner. Only an owner's last tile is padded, so one
long row costs the others nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmc._numerics.arrays import SUM_BLOCK

# Larger tiles leave fewer partial sums to add, but pad more and compile more slowly.
TILE_SIZE = 8
# The tiles that a product takes at once. Their partial sums stay in the cache; smaller
# chunks pay more for the loop. Below _MIN_CHUNKS, whole chunks would pad too much.
CHUNK, _MIN_CHUNKS = 8192, 8
# Tiles are ordered by blocks of this many owners, and within those by blocks of
# partners. Larger blocks reuse more rows of the factors, until they overflow the cache.
_OWNER_BLOCK, _PARTNER_BLOCK = 4096, 1024
# Tiles owned by the long side gather from the small factor, which stays in the cache.
# That is worth up to this many times the tiles that the short side would need.
_MAX_TILE_RATIO = 1.6
# The padding allowed to reach a usual length: time in each product, for compilations.
_MAX_LENGTH_RATIO = 1.06


class Tiles(NamedTuple):
    owner: Any  # (tiles,)
    partner: Any  # (TILE_SIZE, tiles)
    entry: Any  # (TILE_SIZE, tiles): where to read the cell's value
    # A long sum in sequence loses digits in float32, so a long line is summed in runs.
    run: Any = None  # (tiles,): the owner for its first run, and beyond all lines after
    run_owner: Any = None  # for each of those later runs


def major_axis(rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]) -> int:
    """The axis whose tiles the solvers keep their cells in."""
    long = int(shape[1] > shape[0])
    tiles = [_tile_counts(np.bincount(index)).sum() for index in (rows, cols)]
    return long if tiles[long] <= _MAX_TILE_RATIO * tiles[1 - long] else 1 - long


def both_tilings(
    owners: list[np.ndarray], partners: list[np.ndarray], lines: tuple[int, int]
) -> tuple[Tiles, Tiles]:
    """The major and the minor tiles of each device's entries, side by side.

    Major tiles read from the list of entries, and their padding from beyond its end.
    Minor tiles read from the flattened major ones, and their padding from the last
    of those, which is empty. ``lines`` counts the possible owners and partners.
    """
    size = len(owners[0])
    major = _of_one_length(list(map(_make_tiles, owners, partners)), size, lines[0])
    minor = _of_one_length(list(map(_make_tiles, partners, owners)), size, lines[1])
    for first, second in zip(major, minor, strict=True):
        position = np.empty(size + 1, np.int32)
        position[first.entry.ravel()] = np.arange(first.entry.size, dtype=np.int32)
        position[size] = first.entry.size - 1
        second.entry[...] = position[second.entry]
    return _side_by_side(major), _side_by_side(minor)


def _tile_counts(counts: np.ndarray) -> np.ndarray:
    return -(-counts // TILE_SIZE)


def _make_tiles(owners: np.ndarray, partners: np.ndarray) -> Tiles:
    order = np.argsort(owners.astype(np.int64) << 31 | partners, kind="stable")
    counts = np.bincount(owners)
    tiles = _tile_counts(counts)
    # Each owner's entries, and then its padding.
    lengths = np.stack([counts, tiles * TILE_SIZE - counts], axis=1).ravel()
    entry = np.full(tiles.sum() * TILE_SIZE, order.size, np.int32)
    entry[np.repeat(np.tile([True, False], counts.size), lengths)] = order
    entry = entry.reshape(-1, TILE_SIZE)
    owner = np.repeat(np.arange(counts.size, dtype=np.int32), tiles)
    order = np.lexsort((partners[entry[:, 0]] // _PARTNER_BLOCK, owner // _OWNER_BLOCK))
    entry = np.ascontiguousarray(entry[order].T)
    return Tiles(owner[order], np.append(partners, np.int32(0))[entry], entry)


def _of_one_length(each: list[Tiles], size: int, lines: int) -> list[Tiles]:
    """Lengthened by at least one empty tile, to whole chunks or blocks."""
    longest = max(len(tiles.owner) for tiles in each)
    # Random patterns of one size then share a length, and so their compiled programs.
    usual = size // TILE_SIZE + lines // 2 + SUM_BLOCK
    if longest < usual <= _MAX_LENGTH_RATIO * longest + SUM_BLOCK:
        longest = usual
    block = CHUNK if longest > _MIN_CHUNKS * CHUNK else SUM_BLOCK
    length = (longest // block + 1) * block

    def padded(tiles: Tiles) -> Tiles:
        end = (0, length - len(tiles.owner))
        run, run_owner = _runs(tiles.owner, lines, length)
        return Tiles(
            np.pad(tiles.owner, end),
            np.pad(tiles.partner, ((0, 0), end)),
            np.pad(tiles.entry, ((0, 0), end), constant_values=size),
            np.pad(run, end),
            run_owner,
        )

    return list(map(padded, each))


def _runs(owner: np.ndarray, lines: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The longest run is as long as the most runs of one line, which loses least."""
    longest = math.isqrt(length)
    counts, run_owner = np.bincount(owner), np.zeros(length // longest, np.int32)
    later = np.maximum(counts - 1, 0) // longest
    run_owner[: later.sum()] = np.repeat(np.arange(counts.size), later)
    (long,) = np.nonzero(later[owner])
    long = long[np.argsort(owner[long], kind="stable")]
    owners, run = owner[long], owner.copy()
    number = (np.arange(long.size) - np.searchsorted(owners, owners)) // longest
    first = lines + np.cumsum(later) - later
    run[long] = np.where(number > 0, first[owners] + number - 1, owners)
    return run, run_owner


def _side_by_side(each: list[Tiles]) -> Tiles:
    return Tiles(*(np.concatenate(x, axis=-1) for x in zip(*each, strict=True)))
