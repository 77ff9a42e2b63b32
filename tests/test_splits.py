"""The host's splitter and its fit of offsets, which both methods share."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmc._methods import splits
from jaxmc._methods.offsets import fit_offsets, likely_ridge, offsets_alone
from jaxmc._methods.pattern_evidence import pattern_helps
from jaxmc._numerics.cells import Cells
from jaxmc._tables.entries import Entries

i, j = np.indices((60, 40))
CHANCES = np.random.default_rng(0).random((60, 40))
MASKS = {
    "even": CHANCES < 0.5,
    "sparse, with empty lines": CHANCES < 0.05,
    "two blocks": (CHANCES < 0.6) & ((i < 20) == (j < 10)),
    "a band": np.abs(i / 1.5 - j) < 1.5,
}


def entries_of(table, mask):
    return Entries(*np.nonzero(mask), table[mask], *map(pd.RangeIndex, mask.shape))


def additive(shape, noise):
    """Return 5 plus offsets with spreads of 2 and 1/2, and that with noise."""
    rng = np.random.default_rng(1)
    signal = 5 + 2 * rng.normal(size=(shape[0], 1)) + 0.5 * rng.normal(size=shape[1])
    return signal, signal + noise * rng.normal(size=shape)


def design(cells):
    rows, cols = np.eye(60)[cells.rows], np.eye(40)[cells.cols]
    return np.column_stack([np.ones(len(rows)), rows, cols])


@pytest.mark.parametrize("name", MASKS)
def test_offsets_solve_the_dense_ridge_regression(name):
    cells, values = Cells.of(MASKS[name]), additive((60, 40), 1)[1][MASKS[name]]
    penalties = np.diag(np.repeat([0, 0.3, 4], [1, 60, 40]))
    x = design(cells)
    expected = np.linalg.solve(x.T @ x + penalties, x.T @ values)
    assert_allclose(
        np.hstack(fit_offsets(cells, values, (0.3, 4))), expected, atol=1e-6
    )


@pytest.mark.parametrize("name", MASKS)
def test_free_offsets_give_the_least_squares_estimates(name):
    cells, values = Cells.of(MASKS[name]), additive((60, 40), 1)[1][MASKS[name]]
    expected = design(cells) @ np.linalg.lstsq(design(cells), values)[0]
    found = fit_offsets(cells, values).at(cells.rows, cells.cols)
    assert_allclose(found, expected, atol=1e-4)


def test_the_likely_penalties_are_the_ratios_of_the_planted_variances():
    mask = np.random.default_rng(0).random((400, 400)) < 0.3
    ridge = likely_ridge(Cells.of(mask), additive(mask.shape, 1)[1][mask])
    assert ridge == pytest.approx((1 / 2**2, 1 / 0.5**2), rel=0.25)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_offsets_alone_fill_an_additive_table_in_any_unit(unit):
    (signal, table), mask = additive((60, 40), 0.1), MASKS["even"]
    found = offsets_alone(entries_of(unit * table, mask), entries_of(table, ~mask))
    # Each offset is a mean of 20 or of 30 values.
    best = 0.1 * np.sqrt(1 / 20 + 1 / 30)
    assert np.sqrt(np.mean((found / unit - signal[~mask]) ** 2)) < 1.3 * best


@pytest.mark.parametrize("level", [0, 1e7])
def test_the_pattern_helps_only_beyond_the_offsets_at_any_level(level):
    rng = np.random.default_rng(0)
    tastes = np.outer(rng.choice([-1, 1], 200), rng.choice([-1, 1], 100))
    mask, offsets = (
        rng.random(tastes.shape) < 0.2 + 0.12 * tastes,
        additive((200, 100), 0)[0],
    )
    assert pattern_helps(entries_of(level + offsets + tastes, mask), 0)
    assert not pattern_helps(entries_of(level + offsets, mask), 0)


def test_every_fold_gets_its_share_of_a_seldom_observed_column():
    rng = np.random.default_rng(0)
    is_hole = rng.random((103, 4)) < 0.2
    is_hole[:, 0] = rng.permutation(103) >= 10
    labels = splits.deal_rows(is_hole, 5, rng)
    assert np.bincount(labels[~is_hole[:, 0]]).tolist() == [2] * 5
    assert np.ptp(np.bincount(labels)) == 1


def test_holes_in_runs_make_the_folds_stretches():
    is_hole = (np.arange(100)[:, None] // 10 + np.arange(4)) % 4 == 0
    labels = splits.deal_rows(is_hole, 5, np.random.default_rng(0))
    assert labels.tolist() == np.repeat(np.arange(10) % 5, 10).tolist()


@pytest.mark.parametrize(("ordered_axis", "length"), [(None, 1), (0, 3)])
def test_half_of_the_rows_go_to_one_fold_whole(ordered_axis, length):
    mask = np.ones((63, 40), bool)
    mask[30:33] = False
    entries, rng = entries_of(np.ones(mask.shape), mask), np.random.default_rng(0)
    labels = splits.deal_entries(entries, 5, rng, [0], ordered_axis)
    groups = labels.reshape(-1, 40 * length)
    whole = groups[np.ptp(groups, axis=1) == 0, 0]
    assert np.bincount(whole).tolist() == [6 // length] * 5
