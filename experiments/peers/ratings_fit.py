"""Usage: python ratings_fit.py FILE METHOD RANK SWEEPS

FILE holds training entries and test pairs, numbered together. It is replaced by the
predictions. The seconds of fitting and predicting are printed.
"""

import sys
import time

import myfm
import numpy as np
import pandas as pd
import scipy.sparse
import surprise


def with_implicit_features(lines, others, shape):
    """For each line, its indicator and then its pattern over the root of its count."""
    lengths = np.bincount(lines)[lines] ** -0.5
    pattern = scipy.sparse.csr_matrix((lengths, (lines, others)), shape)
    return scipy.sparse.hstack([scipy.sparse.eye(shape[0]), pattern], "csr")


def bayesian_fm(train, values, test, rank, sweeps):
    shape = tuple(np.hstack([train, test]).max(axis=1) + 1)
    sides = (
        with_implicit_features(*train, shape),
        with_implicit_features(*train[::-1], shape[::-1]),
    )
    known, wanted = (list(map(myfm.RelationBlock, x, sides)) for x in (train, test))
    model = myfm.MyFMRegressor(rank, random_seed=0).fit(
        None,
        values,
        X_rel=known,
        n_iter=sweeps,
        n_kept_samples=sweeps - max(sweeps // 10, 5),
        group_shapes=[*shape, *shape[::-1]],
    )
    return model.predict(None, wanted, n_workers=2)


def svd_plus_plus(train, values, test, rank, sweeps):
    table = pd.DataFrame({"row": train[0], "col": train[1], "value": values})
    reader = surprise.Reader(rating_scale=(values.min(), values.max()))
    model = surprise.SVDpp(rank, sweeps, random_state=0, cache_ratings=True)
    model.fit(surprise.Dataset.load_from_df(table, reader).build_full_trainset())
    return [model.predict(i, j).est for i, j in test.T]


path, method, *settings = sys.argv[1:]
train, values, test = np.load(path).values()
fit = {"myFM": bayesian_fm, "SVD++": svd_plus_plus}[method]
start = time.perf_counter()
predictions = fit(train, values, test, *map(int, settings))
print(time.perf_counter() - start)
np.savez(path, np.clip(predictions, values.min(), values.max()))
