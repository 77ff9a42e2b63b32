"""Estimated propensities against the planted ones."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from jaxmc._methods.convex import propensity
from jaxmc._methods.convex.propensity import inverse_propensities
from jaxmc._tables.entries import Entries

SHAPE = 300, 200


def entries_of(keys, shape):
    ids = map(pd.RangeIndex, shape)
    return Entries(*np.divmod(keys, shape[1]), np.zeros(len(keys)), *ids)


def weights_of(mask):
    return inverse_propensities(entries_of(np.flatnonzero(mask), mask.shape))


def drawn(chances):
    return np.random.default_rng(1).random(chances.shape) < chances


def margins():
    rng = np.random.default_rng(0)
    return 0.7 * np.add.outer(*(rng.standard_normal(n) for n in SHAPE))


def low_rank():
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal((n, 2)) for n in SHAPE)
    return 0.7 * left @ right.T


@pytest.mark.parametrize("chance", [0.01, 0.1, 0.5, 0.95])
def test_uniform_sampling_gives_nearly_ones(chance):
    weights = weights_of(drawn(np.full(SHAPE, chance)))
    assert weights.mean() == pytest.approx(1) and weights.std() < 0.06


def test_rows_with_one_count_are_not_told_apart():
    mask = np.random.default_rng(0).random(SHAPE).argsort(axis=1) < 20
    assert weights_of(mask).std() < 0.03


@pytest.mark.parametrize("sample", [2**17, 2**12])
@pytest.mark.parametrize("logits", [margins(), low_rank(), margins() + low_rank()])
def test_planted_propensities_are_found(logits, sample, monkeypatch):
    monkeypatch.setattr(propensity, "_SAMPLE", sample)
    mask = drawn(chances := expit(logits - 1))
    weights, truth = weights_of(mask), 1 / chances[mask]
    error = np.log(weights * truth.mean() / truth)
    assert error.std() < 0.5 * np.log(truth).std()
    # High values are seen more often, and the weights undo most of that bias.
    bias = np.average(logits[mask], weights=weights) - logits.mean()
    assert abs(bias) < 0.25 * (logits[mask].mean() - logits.mean())


def test_a_cell_that_was_seen_against_the_odds_is_clipped():
    mask = np.zeros((100, 100), bool)
    mask[:50, :50] = mask[50:, 50:] = mask[0, 99] = True
    weights = weights_of(mask)
    # No chance counts as less than a tenth of the mean chance.
    limit = 10 / mask.mean()
    assert weights.argmax() == 50
    assert weights.max() / weights.min() == pytest.approx(limit, rel=0.01)


@pytest.mark.parametrize(
    "mask",
    [np.ones((1, 1)), np.ones((4, 3)), np.eye(2), np.eye(1, 5), np.eye(5, 1)]
    + [np.pad(np.ones((3, 3)), 2)],
)
def test_tiny_masks_whose_cells_are_alike(mask):
    np.testing.assert_allclose(weights_of(mask), np.ones(int(mask.sum())), rtol=1e-5)


def test_a_huge_sparse_mask_stays_sparse_and_repeats():
    shape = 60_000, 50_000
    keys = np.unique(np.random.default_rng(0).integers(0, np.prod(shape), 20_000))
    tracemalloc.start()
    weights = inverse_propensities(entries_of(keys, shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27 and weights.std() < 0.06
    assert np.array_equal(weights, inverse_propensities(entries_of(keys, shape)))
