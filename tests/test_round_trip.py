"""What goes in comes out: the rule of docs/data.md, on random tables of every kind."""

import datetime
import decimal
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

import jaxmc
from jaxmc._cli import main

ROWS, SEEDS = 16, range(3)
LONG = 1234567890123456789
TEXTS = ["a, b", 'say "x"', "two\nlines", "a\rb", "Å;x|y", "=1+1", "007x", "東京"]
NUMBERS = ["float64", "float32", "Float64", "Int64", "int8", "decimal", "arrow decimal"]
OTHERS = ["long id", "text", "boolean", "date", "zoned", "levels"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def matrix(rng, columns=4):
    """With a row and perhaps a column that are empty, and all 17 digits in use."""
    values = 20 + 5 * rng.normal(size=(ROWS, 1)) + rng.normal(size=(ROWS, columns))
    values[:-1][rng.random((ROWS - 1, columns)) < 0.15] = np.nan
    values[rng.integers(ROWS - 1)] = np.nan
    return np.c_[values, np.full((ROWS, rng.integers(2)), np.nan)]


def column(kind, x, rng):
    is_hole = np.isnan(x)
    if kind == "int8":
        return pd.Series(np.nan_to_num(x, nan=20)).astype(kind)
    if "decimal" in kind:
        cells = [None if np.isnan(v) else decimal.Decimal(f"{v:.2f}") for v in x]
        is_arrow = kind != "decimal"
        return pd.Series(
            cells, dtype=pd.ArrowDtype(pa.decimal128(9, 2)) if is_arrow else object
        )
    if kind in NUMBERS:
        return pd.Series(x.round() if kind == "Int64" else x).astype(kind)
    days = pd.Series(pd.date_range("2021-03-01", periods=ROWS))
    return {
        "long id": pd.Series(LONG + np.arange(ROWS), dtype="Int64"),
        "text": pd.Series(rng.choice(TEXTS, ROWS)),
        "boolean": pd.Series(x > 20, dtype="boolean"),
        "date": days,
        "zoned": days.dt.tz_localize("Europe/Oslo"),
        "levels": pd.Series(rng.choice([10, 20], ROWS), dtype="category"),
    }[kind].mask(is_hole)


def frame(rng, kinds):
    kinds = rng.permutation(kinds).tolist()
    values = matrix(rng, len(kinds)).T
    return pd.DataFrame(
        {k: column(k, x, rng) for k, x in zip(kinds, values, strict=False)}
    )


def indexes(rng):
    years = 2000 + np.arange(ROWS)
    return [
        pd.Index(100 + rng.permutation(3 * ROWS)[:ROWS]),
        pd.MultiIndex.from_arrays([list("ab") * 8, years], names=["site", "year"]),
        pd.RangeIndex(5, 5 + ROWS),
    ]


def assert_kept(given, found, messages):
    """The rule itself."""
    assert found.index.equals(given.index) and found.columns.equals(given.columns)
    assert found.index.names == given.index.names
    for name, before in given.items():
        after, is_given = found[name], before.notna().to_numpy()
        assert after[is_given].tolist() == before[is_given].tolist(), name
        assert after.notna().all() or repr(name) in messages, name
        assert after.notna().all() or name not in NUMBERS, name


def with_messages(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        return call(*args), " ".join(str(x.message) for x in caught)


def complete(flags, capsys):
    assert main(f"complete --quiet --no-cache {flags}".split()) == 0
    return capsys.readouterr().err


@pytest.mark.parametrize("seed", SEEDS)
def test_a_frame(seed):
    rng = np.random.default_rng(seed)
    given = frame(rng, NUMBERS + OTHERS).set_axis(indexes(rng)[seed])
    before = given.copy()
    found, messages = with_messages(jaxmc.complete, given)
    assert_kept(given, found, messages)
    assert found.dtypes.equals(given.astype({"Int64": "Float64"}).dtypes)
    assert {type(x) for x in found["decimal"]} == {decimal.Decimal}
    pd.testing.assert_frame_equal(given, before)


def test_holes_are_named_even_if_no_number_is_missing():
    given = frame(np.random.default_rng(0), ["int8", *OTHERS])
    found, messages = with_messages(jaxmc.complete, given)
    assert found.equals(given) and all(repr(name) in messages for name in OTHERS)


CONTAINERS = {
    "float32": lambda x: x.astype(np.float32),
    "jax": jnp.asarray,
    "masked": np.ma.masked_invalid,
    "lists": np.ndarray.tolist,
    "sparse": lambda x: scipy.sparse.csc_array(
        (x[x == x], np.nonzero(x == x)), x.shape
    ),
}


@pytest.mark.filterwarnings("ignore:.*undetermined")
@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_array(kind):
    values = matrix(np.random.default_rng(len(kind)))
    values[-1, 0] = 0
    found = jaxmc.complete(given := CONTAINERS[kind](values), method="gaussian")
    assert type(found) is (np.ndarray if kind in ("lists", "sparse") else type(given))
    assert found.dtype == getattr(given, "dtype", float)
    expected = pd.DataFrame(values.astype(found.dtype))
    assert_kept(expected, pd.DataFrame(np.asarray(found)), "")


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet(seed, capsys):
    rng = np.random.default_rng(seed)
    frame(rng, NUMBERS + OTHERS[:-1]).set_axis(indexes(rng)[seed]).to_parquet(
        "a.parquet"
    )
    messages = complete("a.parquet -o b.parquet --save m", capsys)
    assert_kept(*map(pd.read_parquet, ("a.parquet", "b.parquet")), messages)
    before, after = (
        {x.name: x.type for x in pq.read_schema(f"{k}.parquet")} for k in "ab"
    )
    assert after == before | {"Int64": pa.float64()}
    report = jaxmc.load("m").report
    assert report.shape[1] == len(NUMBERS) and "site" not in report.categories


def test_parquet_that_pandas_did_not_write(capsys):
    x = np.arange(ROWS)
    counts, ids = (pa.array(v, mask=x == 3) for v in (x.astype(np.int16), LONG + x))
    days = [datetime.date(2021, 1, 1 + k) for k in range(ROWS)]
    table = pa.table({"x": x + 0.5, "id": ids, "count": counts, "day": days})
    pq.write_table(table, "a.parquet")
    assert "'id'" in complete("a.parquet --discrete -o b.parquet", capsys)
    assert pq.read_table("b.parquet").equals(
        table.set_column(2, "count", pa.array(x, pa.int16()))
    )


@pytest.mark.parametrize("seed, kind", enumerate(["csv", "tsv", "csv.gz", "csv.zip"]))
def test_text(seed, kind, capsys):
    given = frame(np.random.default_rng(seed), ["float64", "Int64", "decimal", *OTHERS])
    given["zip"] = [f"{k % 5:05}" for k in range(ROWS)]
    options = {"sep": "\t" if kind == "tsv" else ","}
    given.to_csv(f"a.{kind}", index=False, lineterminator="\r\n", **options)
    messages = complete(f"a.{kind} -o b.{kind} --status", capsys)
    options["dtype"] = str
    before, after, status = (
        pd.read_csv(f"{k}.{kind}", **options) for k in ("a", "b", "b.status")
    )
    exact = dict.fromkeys(["float64", "decimal", "levels"], float)
    assert_kept(before.astype(exact), after.astype(exact), messages)
    assert (status.float64 == "observed").equals(given.float64.notna())


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_a_workbook(seed, capsys):
    rng = np.random.default_rng(seed)
    given = frame(rng, ["float64", "Int64", "boolean", "date"])
    given["text"], given[2016] = rng.choice(["a, b", "007", "東京", "x"], ROWS), 1.5
    given.to_excel("a.xlsx", index=False)
    messages = complete("a.xlsx -o b.xlsx", capsys)
    assert_kept(*(pd.read_excel(f"{k}.xlsx", dtype=object) for k in "ab"), messages)


def test_a_workbook_keeps_digits_and_zones_that_it_has_no_type_for(capsys):
    given = frame(np.random.default_rng(0), ["float64", "Float64", "long id", "zoned"])
    given.to_parquet("a.parquet")
    complete("a.parquet -o b.xlsx", capsys)
    header, *rows = openpyxl.load_workbook("b.xlsx").active.values
    found = pd.DataFrame(rows, columns=header)[given.notna().all(axis=1)]
    given = given.dropna()
    assert found.float64.tolist() == given.float64.tolist()
    assert list(map(int, found["long id"])) == given["long id"].tolist()
    assert list(map(pd.Timestamp, found.zoned)) == given.zoned.tolist()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["npy", "mtx", "csv"])
def test_a_file_without_labels(kind, seed, capsys):
    values = matrix(np.random.default_rng(seed))
    values = values.astype(np.float32 if kind == "npy" else float)
    np.save("a.npy", values)
    scipy.io.mmwrite("a.mtx", CONTAINERS["sparse"](values))
    pd.DataFrame(values).to_csv("a.csv", header=False, index=False)
    complete(f"a.{kind} -o b.{kind}", capsys)
    found = {
        "npy": np.load,
        "mtx": lambda path: scipy.io.mmread(path, spmatrix=False),
        "csv": lambda path: np.loadtxt(path, delimiter=","),
    }[kind](f"b.{kind}")
    assert found.dtype == values.dtype
    assert_kept(pd.DataFrame(values), pd.DataFrame(found), "")


def test_an_empty_row_keeps_its_place_unless_it_is_after_the_last(capsys):
    Path("a.csv").write_text("a,b,c\n1.5,2,3\n,,\n2.5,3,4\n\nNA,,\n3.5,1,4\n,,\n\n")
    messages = complete("a.csv -o b.csv --status --interval 0.5", capsys).splitlines()
    assert len(set(messages)) == len(messages) and "line 6" in messages[-1]
    status = pd.read_csv("b.status.csv").a.fillna("").tolist()
    assert status == ["observed", "", "observed", "undetermined", "observed"]


@pytest.mark.parametrize("kind", ["dia", "bsr"])
def test_a_sparse_format_that_pads_with_zeros_is_refused(kind):
    eye = scipy.sparse.coo_array(np.eye(4) + np.diag([1, 0, 1], 1))
    with pytest.raises(ValueError, match=f"{kind} format.*csr_array"):
        jaxmc.fit(eye.todia() if kind == "dia" else eye.tobsr((2, 2)))


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    full = pd.DataFrame(rng.uniform(5, 9, (ROWS, 1)) * rng.uniform(1, 1.2, (ROWS, 4)))
    full.index = [f"shop {k}" for k in range(ROWS)]
    table = full.mask(np.eye(ROWS, 4, -2, bool) | np.eye(ROWS, 4, -7, bool))
    return full, table, jaxmc.complete(table)


@pytest.mark.parametrize("kind", ["of the observed", "of all", "first", "unnamed"])
def test_a_row_of_totals_changes_no_fill_and_comes_back(kind, sales):
    full, table, expected = sales
    name = 16 if kind == "unnamed" else "Grand total"
    row = (full if kind == "of all" else table).sum().round(2).to_frame(name).T
    row[3] = np.nan
    order = -1 if kind == "first" else 1
    given = pd.concat([table, row][::order]).assign(note="x")
    with pytest.warns(RuntimeWarning, match=f"'{name}', holds the sums"):
        model = jaxmc.fit(given)
        found, status = model.transform(given), model.transform_status(given)
    expected = pd.concat([expected, row][::order]).assign(note="x")
    pd.testing.assert_frame_equal(found, expected)
    assert status.loc[name].tolist() == [*["observed"] * 3, "undetermined", "x"]


@pytest.mark.filterwarnings("ignore:.*lies far from all the rest")
def test_a_row_is_data_if_it_holds_no_sums_or_the_user_says_so(sales):
    table = sales[1].rename({"shop 15": "Total"})
    assert jaxmc.fit(table).report.shape == table.shape
    table.loc["Total"] = table[:-1].sum()
    table.attrs["totals"] = False
    assert jaxmc.fit(table, method="gaussian").report.shape == table.shape


def test_filled_categories_have_a_status_and_a_decimal_point(capsys):
    rows = [f"r{k};{k},5;{k % 2},5;{k * k}" for k in range(ROWS)]
    Path("a.csv").write_text("\n".join(["id;x;size;y", *rows, "z;3;;", ""]))
    complete("a.csv --categories size --status -o b.csv", capsys)
    assert set(pd.read_csv("b.csv")["size"]) == {0.5, 1.5}
    status = pd.read_csv("b.status.csv", index_col="id")["size"]
    assert (
        status.tolist() == ["observed"] * ROWS + ["filled"] and status.index[-1] == "z"
    )
