"""Tables of side information, as matrices."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxmc
from jaxmc._tables.features import (
    Encoding,
    as_feature_table,
    fit_encoding,
    positions_in,
)

NAME = "row_features"


def fitted(source):
    return fit_encoding(NAME, as_feature_table(NAME, source))


def applied(encoding, source):
    """Without the overall scale."""
    matrix = encoding.apply(NAME, as_feature_table(NAME, source))
    return matrix.toarray() / encoding.scale


def encoded(source):
    return applied(fitted(source), source)


def random_table(rng, n=40):
    table = pd.DataFrame(
        {
            "age": rng.normal(40, 10, n),
            7: pd.array(rng.integers(0, 9, n), "Int64"),
            ("a", 1): pd.array(rng.random(n) < 0.5, "boolean"),
            "job": rng.choice(["cook", "nurse", "pilot"], n),
            "zone": pd.Categorical(rng.integers(0, 3, n)),
            "genres": ["|".join(rng.choice(list("abcd"), 2)) for _ in range(n)],
            "joined": pd.to_datetime(rng.integers(0, 9999, n), unit="D"),
        }
    )
    return table.mask(rng.random(table.shape) < 0.15).rename(index="u{}".format)


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_encoded_alike_in_any_table_and_after_saving(seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    encoding = fitted(table)
    matrix = encoding.apply(NAME, table)
    assert isinstance(matrix, scipy.sparse.csr_array) and matrix.dtype == np.float64
    assert matrix.shape == (40, encoding.width) == (40, 3 * 2 + 2 + 3 + 3 + 4)
    assert matrix.power(2).sum() == pytest.approx(40)
    loaded = Encoding.from_plain(encoding.to_plain())
    assert loaded == encoding
    for rows in (rng.permutation(40), *rng.integers(0, 40, (5, 1))):
        later = table.iloc[rows, rng.permutation(7)].assign(other=1)
        assert (loaded.apply(NAME, later) != matrix[rows]).nnz == 0
    shuffled = fitted(table.sample(frac=1, random_state=seed))
    np.testing.assert_allclose(applied(shuffled, table), encoded(table), atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_a_saved_model_reads_every_kind_of_feature_as_it_did(seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    values = encoded(table) @ rng.normal(size=(18, 6))
    fixed = {"lam": 0.1, "mix": 0.0, "offsets": 1.0, "folds": 2}
    model = jaxmc.fit(pd.DataFrame(values, table.index), row_features=table, **fixed)
    model.save(tmp_path / "m")
    features = table.rename(index="new {}".format)
    new = pd.DataFrame(np.nan, features.index, range(6))
    expected = model.transform(new, row_features=features)
    assert len(expected.drop_duplicates()) == 40
    assert (
        jaxmc.load(tmp_path / "m")
        .transform(new, row_features=features)
        .equals(expected)
    )


DAYS = pd.to_timedelta([1, 3, None, 1, 3], unit="D")
DATES = pd.Series(pd.Timestamp("2020-01-01") + DAYS)
NUMBERS = {
    **{f"{x}": np.array([1, 3, np.nan, 1, 3]) * x for x in (1, 1e20, 1e-20, 1e300)},
    "far from zero": np.array([1, 3, np.nan, 1, 3]) + 1e15,
    "list": [1, 3.0, None, 1, 3],
    "masked": np.ma.masked_equal([1, 3, 0, 1, 3], 0),
    "decimal": [x and decimal.Decimal(x) for x in (1, 3, None, 1, 3)],
    **{x: pd.Series([1, 3, None, 1, 3], dtype=x) for x in ("UInt8", "int8[pyarrow]")},
    "timestamps": DATES,
    "zoned": DATES.dt.tz_localize("Asia/Tokyo"),
    "dates": DATES.dt.date,
    "old dates": [x and datetime.date(1500, 1, x) for x in (1, 3, None, 1, 3)],
    "arrow dates": DATES.astype("timestamp[s][pyarrow]"),
    "periods": DATES.dt.to_period("D"),
    "durations": pd.Series(DAYS),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_are_standardised_and_holes_marked(name):
    expected = [[-1, 0], [1, 0], [0, 1], [-1, 0], [1, 0]]
    np.testing.assert_allclose(encoded(NUMBERS[name]), expected, atol=1e-12)


def test_a_date_is_the_same_in_any_unit_and_zone():
    later = DATES.dt.as_unit("s").dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    assert (applied(fitted(DATES), later) == encoded(DATES)).all()


CATEGORIES = {
    "text": ["é", " E\u0301 ", "ü", "Ü", None, "once"],
    "blank": pd.Series(["a", "a", "b", "b", "", " "], dtype="string"),
    "booleans": [False, False, True, True, None, np.nan],
    "nullable": pd.Series([False, False, True, True, None, None], dtype="boolean"),
    "codes": pd.Series(pd.Categorical([1, 1, 5, 5, None, 7], [9, 7, 5, 1])),
}


@pytest.mark.parametrize("name", CATEGORIES)
def test_categories_that_recur_are_one_hot(name):
    expected = [[1, 0], [1, 0], [0, 1], [0, 1], [0, 0], [0, 0]]
    np.testing.assert_allclose(encoded(CATEGORIES[name]), expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["War|Drama", "drama | Drama|", "war", "Noir|noir", None],
        [["War", "Drama"], ("drama", "Drama"), {"war"}, np.array(["Noir"]), []],
    ],
)
def test_tags_are_multi_hot(cells):
    expected = [[1, 1], [1, 0], [0, 1], [0, 0], [0, 0]]
    np.testing.assert_allclose(encoded(pd.Series(cells)), expected)


def test_columns_that_carry_nothing_are_dropped_and_not_asked_for_again():
    useless = {"name": list("abcd"), "k": 0.1, "same": "x", "no": np.nan, "nil": None}
    encoding = fitted(pd.DataFrame(useless | {"flag": [1, None, 1, None]}))
    assert applied(encoding, pd.DataFrame({"flag": [1, None]})).tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="row_features has no usable column"):
        fitted(pd.DataFrame(useless))


def test_later_holes_and_unseen_categories_are_zeros():
    zone = pd.Categorical([1, 1, 2, 2])
    encoding = fitted(pd.DataFrame({"age": [1, 1, 3, 3], "zone": zone}))
    later = pd.DataFrame({"age": [None, 5], "zone": pd.Categorical([2.0, 2.5])})
    np.testing.assert_allclose(applied(encoding, later), [[0, 0, 1], [3, 0, 0]])
    assert not applied(encoding, pd.DataFrame({"age": [None], "zone": np.nan})).any()
    with pytest.raises(ValueError, match="lacks the column 'zone'"):
        applied(encoding, later[["age"]])
    with pytest.raises(ValueError, match="'age' .* held numbers .* now holds categ"):
        applied(encoding, later.assign(age="old"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (pd.Series([1, 2, 3], [4, 5, 5]), "id 5 is repeated in row_features"),
        (pd.Series([1, 2], ["a", None]), "no id at position 1"),
        (pd.DataFrame({"x": [1, -np.inf]}, ["a", "b"]), "'x' .* infinite .* id 'b'"),
        ([[1, "a"], [np.inf, "b"]], "infinite for the id 1"),
        (pd.DataFrame(index=[1]), "no columns"),
        (np.empty((0, 2)), "no rows"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "more than one column 'x'"),
        (np.array([1j, 2]), "complex"),
        (np.ones((2, 2, 2)), r"shape \(2, 2, 2\)"),
        ("users.csv", "is a str"),
    ],
)
def test_a_bad_table_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        as_feature_table(NAME, source)


def positions(source, ids):
    ids = pd.Index(ids, tupleize_cols=False)
    return positions_in(NAME, as_feature_table(NAME, source), ids).tolist()


def test_ids_are_found_in_any_order_and_the_absent_are_counted():
    table = pd.DataFrame({"tags": [["x"], ["y"], []], "age": [0.5, 1, 1]})
    assert positions(table, [0, 1, 2]) == [0, 1, 2]
    assert positions(table, [2, 0, 2]) == [2, 0, 2]
    assert positions(pd.Series({("a", 1): 3, ("b", 2): 4}), [("b", 2)]) == [1]
    with pytest.warns(RuntimeWarning, match="2 of 3 ids, such as 'x'") as caught:
        assert positions(table.set_axis(list("abc")), list("xcy")) == [-1, 2, -1]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("source", "ids", "cause"),
    [
        (pd.Series([1, 2], ["7", "8"]), [7, 8], "match as text"),
        (pd.Series([1, 2], [7.0, 8.0]), ["7", "8"], "match as text"),
        (pd.Series([1, 2], ["a", "b"]), ["c"], "such as 'c'.* Index it"),
        (pd.DataFrame({"user": ["a", "b"]}), ["b"], r"set_index\('user'\)"),
        (pd.DataFrame({"user": [1, 2, 3]}), [1, 2, 3], r"set_index\('user'\)"),
    ],
)
def test_ids_that_do_not_match_are_explained(source, ids, cause):
    with pytest.raises(ValueError, match=cause):
        positions(source, ids)


def test_ids_in_both_the_row_numbers_and_a_column_bring_a_warning():
    table = pd.DataFrame({"user": [1, 2, 3]})
    with pytest.warns(RuntimeWarning, match="set_index"):
        positions(table, [2, 1])
    assert positions(table.rename_axis("id"), [2, 1]) == [2, 1]


def test_a_column_has_the_role_that_it_would_have_in_a_table():
    zips, years = [10001, 60614, 94110] * 2, range(2001, 2007)
    table = pd.DataFrame({"year": years, "zip": zips, "area": zips})
    encoding = fitted(table)
    assert [x.kind for x in encoding.columns] == ["numbers", "categories", "numbers"]
    later = pd.DataFrame({"year": [2001, 2001], "zip": [60614, np.nan], "area": 1})
    assert applied(encoding, later)[:, 1:4].tolist() == [[0, 1, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="held categories .* now holds numbers"):
        applied(fitted(table.assign(zip=["02139", "10001"] * 3)), later)


def test_stored_categories_match_as_they_did():
    """Format 3 told these apart, and stored them in lower case."""
    stored = "1", "1.0", "a  b", "a b", "m2", "m²", "ｗ"
    encoding = Encoding.from_plain((((0, "categories", 0, 0, False, stored),), 1.0))
    cells = pd.Series([x.upper() for x in stored])
    np.testing.assert_array_equal(applied(encoding, cells), np.eye(7))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_frames_are_encoded_as_those_of_pandas(library):
    columns = {"age": [1, 3, None, 4], "job": ["a", "b", "a", "b"]}
    columns["day"] = [datetime.date(2020, 1, k) for k in (1, 5, 6, 9)]
    module = pytest.importorskip(library)
    frame = module.DataFrame(columns) if library == "polars" else module.table(columns)
    assert fitted(frame) == fitted(pd.DataFrame(columns))
    assert fitted(frame).width == 5
