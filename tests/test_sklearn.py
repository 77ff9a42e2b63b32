"""The imputer among scikit-learn's own parts."""

import dataclasses

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxmc._model.options import FitOptions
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
