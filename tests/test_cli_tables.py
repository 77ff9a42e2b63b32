"""``jaxmc complete`` on wide tables, in every format, and with saved models."""

import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import jaxmc
from jaxmc._cli import main

RNG = np.random.default_rng(0)
NAMES = ["Åland", "Nord, Est", "007", "NA", *"abcdefgh"]
FULL = (RNG.uniform(3, 6, (12, 1)) + RNG.random((12, 1)) * np.arange(8)).round(2)
HOLES = RNG.random(FULL.shape) < 0.15
TABLE = pd.DataFrame(FULL, pd.Index(NAMES, name="region"), map(str, range(2016, 2024)))
TABLE = TABLE.mask(HOLES)
CLEAN = TABLE.to_csv()
EUROPEAN = TABLE.to_csv(sep=";", decimal=",").replace("\n", ";;\r\n") + ";;;\r\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(CLEAN, encoding="utf-8")


@pytest.fixture(scope="module")
def expected():
    return jaxmc.complete(TABLE)


def complete(flags):
    return main(f"complete --quiet {flags}".split())


def read(path):
    return pd.read_csv(path, index_col=0, keep_default_na=False, dtype={0: str})


SPELLINGS = {
    "clean": (CLEAN, ""),
    "european": (EUROPEAN, ""),
    "titled": ("\ufeffSource,Survey,\n\nUpdated,2026-03-01,\n\n" + CLEAN, ""),
    "padded title": ("Survey,,,,,,,,\n,,,,,,,,\n" + CLEAN, ""),
    "tabs": (TABLE.to_csv(sep="\t", na_rep="NA"), ""),
    "spaces": (TABLE.to_csv(sep=" ", na_rep="NaN"), ""),
    "from R": (TABLE.to_csv(sep=" ", na_rep="NA", index_label=False), ""),
    "sentinel": (TABLE.to_csv(sep=";", decimal=",", na_rep="-200,0"), "--missing -200"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_numbers_and_labels(name, expected, capsys):
    text, flags = SPELLINGS[name]
    Path("in.csv").write_bytes(text.encode())
    assert complete(f"in.csv -o out.csv {flags}") == 0 and not capsys.readouterr().err
    assert read("out.csv").index.tolist() == NAMES
    assert read("out.csv").columns.equals(TABLE.columns)
    np.testing.assert_allclose(read("out.csv"), expected, atol=1e-4)


def test_binary_and_headerless_formats(expected):
    TABLE.to_excel("in.xlsx", startrow=2)
    TABLE.to_parquet("in.parquet")
    np.save("in.npy", TABLE.to_numpy())
    np.savetxt("in.txt", TABLE.to_numpy())
    cells = np.nonzero(~HOLES)
    scipy.io.mmwrite("in.mtx", scipy.sparse.coo_array((FULL[cells], cells)))
    for kind, load in {
        "xlsx": lambda path: pd.read_excel(path, index_col=0),
        "parquet": pd.read_parquet,
        "npy": np.load,
        "txt": lambda path: np.loadtxt(path, delimiter=","),
        "mtx": lambda path: scipy.io.mmread(path, spmatrix=False),
    }.items():
        assert complete(f"in.{kind} -o out.{kind}") == 0
        np.testing.assert_allclose(load(f"out.{kind}"), expected, atol=1e-4)


def test_label_columns_come_back_as_typed_and_formulas_stay_text(expected, capsys):
    labels = {"id": [f"{k:03}" for k in range(12)], "note": "=1+1", "zip": "0100"}
    pd.DataFrame(labels, TABLE.index).join(TABLE).to_csv("in.csv", index=False)
    assert complete("in.csv --labels ID,3 -o out.xlsx") == 0
    row = openpyxl.load_workbook("out.xlsx").active[2]
    assert [(x.value, x.data_type) for x in row[:3]] == [
        (x, "s") for x in ("000", "=1+1", "0100")
    ]
    assert complete("in.csv --labels 1,3") == 0
    out, err = capsys.readouterr()
    assert "\n000,=1+1,0100," in out and ".xlsx" in err
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(out)).iloc[:, 3:], expected, atol=1e-4
    )


def test_a_saved_model_fills_tables_and_predicts_pairs(expected):
    assert complete("in.csv --save m --save-rows") == 0
    TABLE.iloc[:3, ::-1].to_csv("new.csv")
    assert complete("new.csv --model m -o out.csv --interval 0.8 --status") == 0
    np.testing.assert_allclose(read("out.csv"), expected.iloc[:3, ::-1], atol=1e-4)
    gaps = (read("out.high.csv") - read("out.low.csv")).to_numpy()
    assert ((gaps > 0) == HOLES[:3, ::-1]).all()
    assert ((read("out.status.csv") == "filled") == HOLES[:3, ::-1]).all(axis=None)
    Path("pairs.csv").write_text("region,year\n007,2017\nz,2017\n")
    Path("z.csv").write_text("region,year,value\nz,2016,4\nz,2018,5\n")
    flags = "--entries region,year,value --predict pairs.csv --interval 0.8"
    assert complete(f"z.csv --model m {flags} -o p.csv") == 0
    model = jaxmc.load("m").with_rows((["z", "z"], ["2016", "2018"], [4, 5]))
    pairs = ["007", "z"], "2017"
    wanted = [model.predict(*pairs), *model.predict_interval(*pairs, 0.8)]
    np.testing.assert_allclose(read("p.csv")[["prediction", "low", "high"]].T, wanted)


def test_an_unnamed_sentinel_is_an_error(capsys):
    TABLE.to_csv("in.csv", na_rep="-200")
    assert complete("in.csv -o out.csv") == 1
    assert "--missing=-200" in capsys.readouterr().err


def test_a_row_of_totals_brings_a_warning(capsys):
    rows = TABLE[:-1]  # with the totals, the shape that the other tests compile
    pd.concat([rows, rows.sum().round(2).to_frame("Total").T]).to_csv("in.csv")
    assert complete("in.csv --lam 0.1 --mix 0 --offsets 1 -o out.csv") == 0
    assert "'Total', holds the sums" in capsys.readouterr().err


def test_piped_output_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert complete("in.csv") == 0
    out.flush()
    assert "\nÅland,".encode() in out.buffer.getvalue()


@pytest.mark.parametrize(
    "content, flags, cause",
    [
        (TABLE.to_csv(na_rep="?"), "", "name it with --missing"),
        ("a,b\nx,12%\ny,14%\n", "", "'12%' in column b"),
        ("a,b\nx,y\n", "", "no numeric column"),
        ("x,1.5,2.5\ny,2.5,\n", "", "--no-header"),
        ("a\n1\n", "", "--separator"),
        (CLEAN, "--labels town", "no column"),
        (CLEAN, "--interval 90", "like 0.9"),
        (CLEAN, "--model pairs", "pairs"),
        (CLEAN, "--save in.csv", "would replace"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_is_one_line_and_loses_nothing(content, flags, cause, capsys):
    Path("in.csv").write_text(content, encoding="utf-8")
    Path("out.csv").write_text("earlier")
    assert complete(f"in.csv -o out.csv {flags}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and Path("out.csv").read_text() == "earlier"
