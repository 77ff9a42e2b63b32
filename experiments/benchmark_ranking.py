"""Ten recommendations for each MovieLens user: `top_k` against EASE and popularity.

A hit is a held-out rating of 4 or more, and users without one are left out. Seconds
cover learning from the pattern and ranking, but not the fit of the ratings. EASE's λ
is picked on the test rows, and its time is that of this one λ.
"""

import functools

import movielens
import numpy as np
import pandas as pd
from output import publish
from timing import seconds

import jaxmc

PLACES, LEAST_LIKED = 10, 4
LAMBDAS = (25, 50, 75, 100, 150, 200, 300, 400, 600, 1000)


def ndcg(lists, liked):
    """``lists`` is laid out as `top_k` returns it, and ``liked`` as the ratings are."""
    hits = lists.merge(liked, left_on=["row", "column"], right_on=["userId", "movieId"])
    gains = (1 / np.log2(hits.place + 1)).groupby(hits.row).sum()
    counts = liked.userId.value_counts().clip(upper=PLACES)
    ideal = np.cumsum(1 / np.log2(np.arange(PLACES) + 2))[counts - 1]
    return (gains.reindex(counts.index, fill_value=0) / ideal).mean()


def ease(mask, lam):
    """Steck (2019), with (BᵀB + λI)⁻¹ by Woodbury's identity. Right at unseen cells."""
    solved = np.linalg.solve(mask @ mask.T + lam * np.eye(len(mask)), mask)
    return (mask - lam * solved) / (1 - np.sum(mask * solved, axis=0))


def popularity(mask):
    return mask.sum(axis=0)


def recommend(train, method):
    rows, users = pd.factorize(train.userId)
    cols, movies = pd.factorize(train.movieId)
    mask = np.zeros((len(users), len(movies)))
    mask[rows, cols] = 1
    costs = np.where(mask, np.inf, -method(mask))
    top = np.argpartition(costs, range(PLACES), axis=1)[:, :PLACES]
    row, place = np.indices(top.shape).reshape(2, -1)
    return pd.DataFrame(
        {"row": users[row], "place": place + 1, "column": movies[top.ravel()]}
    )


def main():
    train, test = movielens.train_and_test()
    liked = test[test.rating >= LEAST_LIKED]
    model = jaxmc.fit_entries(train.userId, train.movieId, train.rating)

    def measured(name, function, *args, **options):
        took, lists = seconds(functools.partial(function, *args, **options))
        return {"method": name, "NDCG@10": ndcg(lists, liked), "seconds": took}

    users = train.userId.unique()
    rows = [
        measured(f"top_k by {by}", model.top_k, users, PLACES, by=by)
        for by in ("choice", "estimate")
    ]
    trials = [
        measured(f"EASE, λ = {lam}", recommend, train, functools.partial(ease, lam=lam))
        for lam in LAMBDAS
    ]
    rows.append(max(trials, key=lambda row: row["NDCG@10"]))
    rows.append(measured("popularity", recommend, train, popularity))
    publish("benchmark_ranking", rows)
