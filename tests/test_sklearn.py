"""The imputer among scikit-learn's own parts."""

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxmc.sklearn import LowRankImputer


@parametrize_with_checks([LowRankImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_pipeline_under_cross_validation_beats_the_mean():
    rng = np.random.default_rng(0)
    full = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 10))
    X = pd.DataFrame(full, columns=list("abcdefghij")).mask(
        rng.random(full.shape) < 0.3
    )
    ours, mean = (
        cross_val_score(make_pipeline(imputer, Ridge()), X, full[:, 0], cv=2).mean()
        for imputer in (LowRankImputer(), SimpleImputer())
    )
    assert 1 - ours < (1 - mean) / 2
    imputer = LowRankImputer(bounds={"a": (0, 0)}).set_output(transform="pandas")
    filled = imputer.fit_transform(X[30:])
    assert filled.index.equals(X.index[30:]) and filled.columns.equals(X.columns)
    assert (filled.a[X.a.isna()[30:]] == 0).all()
