"""The imputer among scikit-learn's own parts."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxmc._methods.options import FitOptions
from jaxmc.sklearn import LowRankImputer


@parametrize_with_checks([LowRankImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_defaults_are_those_of_fit():
    expected = dataclasses.asdict(FitOptions())
    expected["random_state"] = expected.pop("seed")
    # Those that describe one table cannot follow it through a pipeline's splits.
    for name in ("validation", "row_features", "col_features", "cell_weights"):
        del expected[name]
    del expected["progress"]
    expected["sample_posterior"] = False
    expected |= {"missing_values": np.nan, "add_indicator": False, "copy": True}
    expected["keep_empty_features"] = False
    assert LowRankImputer().get_params() == expected


def test_a_pipeline_under_cross_validation_beats_the_mean():
    rng = np.random.default_rng(0)
    # Each half has the shape that the other tests of `fit` compile.
    full = rng.normal(size=(120, 2)) @ rng.normal(size=(2, 30))
    X = pd.DataFrame(full, columns=["a", *(f"c{k}" for k in range(29))])
    X = X.mask(rng.random(full.shape) < 0.3)
    ours, mean = (
        cross_val_score(make_pipeline(imputer, Ridge()), X, full[:, 0], cv=2).mean()
        for imputer in (LowRankImputer(), SimpleImputer())
    )
    assert 1 - ours < (1 - mean) / 2
    imputer = LowRankImputer(bounds={"a": (0, 0)}).set_output(transform="pandas")
    filled = imputer.fit_transform(X[60:])
    assert filled.index.equals(X.index[60:]) and filled.columns.equals(X.columns)
    assert (filled.a[X.a.isna()[60:]] == 0).all()


@pytest.mark.parametrize("marker", [np.nan, -1, None, pd.NA])
def test_the_shared_arguments_act_as_in_the_simple_imputer(marker):
    full = np.outer(np.arange(1.0, 21), [1, 2, 3, 4]) + 1
    holed = pd.DataFrame(full, columns=list("abcd"), copy=True)
    holed.loc[[4, 9], "b"] = holed["c"] = np.nan
    given = holed.fillna(-1) if marker is not pd.NA and marker == -1 else holed
    given = given.astype("Float64") if marker is pd.NA else given
    shared = {"add_indicator": True, "keep_empty_features": False}
    ours = LowRankImputer(missing_values=marker, **shared)
    found = ours.set_output(transform="pandas").fit_transform(given)
    with pytest.warns(UserWarning, match="without any observed values"):
        simple = SimpleImputer(**shared).set_output(transform="pandas")
        expected = simple.fit_transform(holed)
    assert found.columns.equals(expected.columns)
    assert found.drop(columns="b").equals(expected.drop(columns="b"))
    np.testing.assert_allclose(found.b, full[:, 1], atol=0.1)


def test_only_without_a_copy_is_the_input_filled_and_sums_are_samples():
    X = np.outer([1.0, 2, 3, 4, 5, 6, 7, 28], [1, 2, 3, 4])
    X[-1, 0] = np.nan
    assert LowRankImputer().fit_transform(X)[-1, 0] == pytest.approx(28, rel=0.05)
    with pytest.raises(ValueError, match="NaN"):
        LowRankImputer(missing_values=-1).fit(X)
    assert LowRankImputer(copy=False).fit_transform(X) is X and X[-1, 0] > 0
