"""Files of side information, and the flags that choose a model. Nothing is fitted."""

from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import jaxmc
from jaxmc._cli import complete as command
from jaxmc._cli import main
from jaxmc._files.features import feature_table
from jaxmc._files.grids import Dialect
from jaxmc._files.layout import Subjects, read_sheet
from jaxmc._tables.features import as_feature_table, fit_encoding

IDS = ["007", "NA", "Åsa", "7"]
USERS = pd.DataFrame(
    {
        "age": [24.5, np.nan, 31, 60],
        "job": ["cook", "nurse", np.nan, "cook"],
        "likes": ["War|Noir", "War", "Noir|War", np.nan],
    },
    pd.Index(IDS, name="user"),
)
CLEAN = USERS.to_csv()
RATINGS = "user,film,stars,trust\n007,a,1,0.5\nNA,b,2,0\nÅsa,a,NA,\n7,b,4,2\n"
ENTRIES, WIDE = "in.csv --entries user,film,stars", "wide.csv --labels user"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("in.csv", RATINGS)
    write("users.csv", CLEAN)
    write("films.csv", "year,FILM\n1999,b\n2004,a\n")
    write("wide.csv", "user,a,b\n007,1.5,\nNA,2,3\nA\u030asa,,1\n7,4,4\n")
    write("pairs.csv", "user,film\n7,a\n")


@pytest.fixture
def calls(monkeypatch):
    """Records the calls of the fits and of the model, which leaves tables unfilled."""
    calls = mock.Mock()
    model = calls.model
    calls.fit_entries.return_value = model
    model.predict.side_effect = lambda rows, *_, **__: np.zeros(len(rows))
    model.transform.side_effect = model.transform_status.side_effect = lambda x, **_: x
    model.transform_interval.side_effect = lambda x, *_, **__: (x, x)

    def fit_table(table, options):
        calls.fit(table.frame, **vars(options))
        return model, None

    monkeypatch.setattr(command, "fit_table", fit_table)
    monkeypatch.setattr(command, "fit_entries", calls.fit_entries)
    return calls


@pytest.fixture(scope="module")
def model():
    """It was fitted to other rows than those of the files, with the same features."""
    rng = np.random.default_rng(0)
    features = pd.concat([USERS] * 5).set_axis([f"old {k}" for k in range(20)])
    values = rng.normal(features.age.fillna(30).to_numpy()[:, None] / 10, 0.1, (20, 2))
    table = pd.DataFrame(values, features.index, ["a", "b"])
    return jaxmc.fit(table, row_features=features, lam=0.1, mix=0.0, offsets=1.0)


def write(name, text):
    Path(name).write_bytes(text.encode())


def complete(flags):
    return main(f"complete --quiet {flags}".split())


def read(name="users.csv", categories=(), ids=IDS, **dialect):
    users = Subjects(pd.Index(ids), ["user"])
    sheet = read_sheet(Path(name), Dialect(**dialect), users)
    return feature_table(sheet, users, dict.fromkeys(categories, "category"))


def assert_same(table, expected):
    pd.testing.assert_frame_equal(table, expected, check_names=False)


SPELLINGS = {
    "clean": CLEAN,
    "european": USERS.to_csv(sep=";", decimal=",").replace("\n", ";;\r\n") + ";;\r\n",
    "tabs": USERS.to_csv(sep="\t", na_rep="N/A"),
    "padded": CLEAN.replace(",", " , ").replace("\n", "\n\n"),
    "titled": "\ufeffUser features\nUser,all\n,,,\n" + CLEAN,
    "titled, other name": "User features\n\n" + CLEAN.replace("user", "id"),
    "id last": USERS.assign(USER=IDS).to_csv(index=False),
    "row numbers": USERS.reset_index().to_csv(),
    "no corner": USERS.rename_axis(None).to_csv(),
    "from R": USERS.to_csv(sep=" ", na_rep="NA", index_label=False),
    "decomposed": CLEAN.replace("Å", "A\u030a"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_table(name):
    write("users.csv", SPELLINGS[name])
    assert_same(read(), USERS)


def test_named_markers_are_holes_in_numbers_and_in_text():
    write("users.csv", USERS.fillna({"age": -99}).to_csv(na_rep="?"))
    assert_same(read(missing=("?", "-99")), USERS)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
    ],
)
def test_dates_are_times(spelling):
    joined = pd.to_datetime(["2021-03-14", None, "2020-01-02", "2019-11-30"])
    USERS.assign(joined=joined).to_csv("users.csv", date_format=spelling)
    assert read().joined.tolist() == joined.tolist()
    assert read(categories=["joined"]).joined.iloc[0] == joined[0].strftime(spelling)


@pytest.mark.parametrize(
    "cells, message",
    [
        (["01/01/2020", "01/02/2020", "", "03/04/2021"], "line 3.*either of two"),
        (["2020-01-01", "2020-02-30", "", "2021-03-04"], "line 3.*is no date"),
        (["2020-01-01", "2020-02-03", "", "soon"], "line 5.*is no date"),
    ],
)
def test_unclear_dates_are_named(cells, message):
    USERS.assign(other=cells).to_csv("users.csv")
    with pytest.raises(ValueError, match=message):
        read()


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p"])
def test_dates_may_have_a_time_of_day(spelling):
    seen = pd.Timestamp("2021-03-14 10:00") + pd.to_timedelta([0, 5, None, 900], "h")
    USERS.assign(seen=seen).to_csv("users.csv", date_format=spelling)
    assert read().seen.tolist() == seen.tolist()


def test_a_feature_has_the_role_that_the_flags_or_its_name_give_it(calls):
    write("users.csv", "user,zip,job\n007,10001,1\nNA,60614,1\n7,10001,2\n8,94110,2\n")
    for flags, kinds in (
        ("", ["categories", "numbers"]),
        ("--column zip=number --column job=category", ["numbers", "categories"]),
    ):
        for source, fit in ((ENTRIES, calls.fit_entries), (WIDE, calls.fit)):
            assert complete(f"{source} --row-features users.csv {flags}") == 0
            table = as_feature_table("", fit.call_args.kwargs["row_features"])
            assert [x.kind for x in fit_encoding("", table).columns] == kinds


def test_digits_may_be_grouped_by_any_space():
    cells = ["1\xa0520.5", "2\u202f210", "980", "3 105"]
    USERS.assign(other=cells).to_csv("users.csv")
    assert read().other.tolist() == [1520.5, 2210, 980, 3105]


def test_a_row_of_totals_is_named_and_left_out():
    write("users.csv", "user,a,b\n007,1,2\nNA,2,2\n7,3,5\nTotal,6,9\n")
    with pytest.warns(RuntimeWarning, match="row_features, 'Total', holds the sums"):
        table = as_feature_table("row_features", read())
    assert table.index.tolist() == ["007", "NA", "7"]


def test_binary_formats():
    USERS.to_excel("users.xlsx", startrow=2)
    assert_same(read("users.xlsx"), USERS)
    USERS.assign(likes=USERS.likes.str.split("|")).to_parquet("users.parquet")
    assert_same(read("users.parquet"), USERS)
    np.save("users.npy", [[7, 0.5], [8, np.nan]])
    assert_same(read("users.npy"), pd.DataFrame({"2": [0.5, np.nan]}, ["7", "8"]))


@pytest.mark.parametrize("title", ["", "Users\n"])
@pytest.mark.parametrize("columns", [["age", "job"], ["job", "likes"]])
def test_a_line_that_starts_with_a_known_id_is_no_header(title, columns):
    write("users.csv", title + USERS[columns].to_csv(header=False))
    assert_same(read(), USERS[columns].set_axis(["2", "3"], axis=1))


def test_the_name_of_the_ids_among_the_data_makes_no_header():
    write("users.csv", "id,role\n7,user\n007,admin\n")
    assert read().role.to_dict() == {"7": "user", "007": "admin"}


def test_codes_are_categories():
    write("users.csv", "user,zip,job,mass\n7,02139,1,1e3\n8,T8H1N,2,2\n9,10001,1,3\n")
    with pytest.warns(RuntimeWarning, match="zip of users.csv .* 'T8H1N'"):
        assert read().iloc[0].tolist() == ["02139", 1, 1000]
    assert read(categories=["ZIP", "job"]).iloc[0].tolist() == ["02139", "1", 1000]


def test_entries_reach_the_fit_with_their_features_and_weights(calls):
    features = "--row-features users.csv --col-features films.csv"
    assert complete(f"{ENTRIES} {features} --cell-weights Trust") == 0
    (rows, _, _), options = calls.fit_entries.call_args
    assert rows.tolist() == IDS and options["cell_weights"].tolist() == [0.5, 0, 0, 2]
    assert_same(options["row_features"], USERS)
    assert options["col_features"].year.to_dict() == {"a": 2004, "b": 1999}
    assert complete(f"{ENTRIES} --cell-weights 4") == 0
    assert calls.fit_entries.call_args.kwargs["cell_weights"].sum() == 2.5


@pytest.mark.parametrize("source, fit", [(ENTRIES, "fit_entries"), (WIDE, "fit")])
def test_the_flags_that_choose_a_model_take_any_case(source, fit, calls):
    flags = "--method Pattern --loss HUBER --ordered Rows --cell-weights Propensity"
    assert complete(f"{source} {flags}") == 0
    options = getattr(calls, fit).call_args.kwargs
    found = [options[name] for name in ("method", "loss", "ordered", "cell_weights")]
    assert found == ["pattern", "huber", "rows", "propensity"]


def test_a_column_named_propensity_is_not_passed_over_in_silence(calls, capsys):
    write("in.csv", RATINGS.replace("trust", "propensity"))
    assert complete(f"{ENTRIES} --cell-weights propensity") == 0
    assert "give its number" in capsys.readouterr().err


def test_features_of_a_table_go_by_its_labels(calls):
    write("wide.csv", "Skipped\n" + Path("wide.csv").read_text(encoding="utf-8"))
    write("films.csv", "name,year\nb,1999\na,2004\n")
    flags = "--row-features users.csv --col-features films.csv --skip-rows 1"
    assert complete(f"{WIDE} {flags}") == 0
    (table,), options = calls.fit.call_args
    assert_same(options["row_features"].loc[table.index], USERS)
    assert options["col_features"].year[table.columns[1:]].tolist() == [2004, 1999]


def test_several_labels_make_one_id(calls):
    write("wide.csv", "town,sex,a,b\nOslo,f,1,2\nOslo,m,3,\n")
    write("users.csv", "sex,age,town\nm,30,Oslo\nf,40,Oslo\n")
    assert complete("wide.csv --row-features users.csv") == 0
    (table,), options = calls.fit.call_args
    assert options["row_features"].loc[table.index].to_numpy().tolist() == [[40], [30]]


@pytest.mark.parametrize(
    "text", ["age\n30\n20\n", "30.0\n20.0\n", ",age\n0,30\n1,20\n"]
)
def test_rows_without_labels_are_matched_in_order(text, calls):
    write("wide.csv", "a,b\n1.5,\n\n2.5,3\n")
    write("users.csv", text)
    assert complete("wide.csv --row-features users.csv") == 0
    (table,), options = calls.fit.call_args
    assert options["row_features"].loc[table.index].to_numpy().tolist() == [[30], [20]]


@pytest.mark.parametrize("file, count", [("in.csv", 4), ("", 0)])
@pytest.mark.filterwarnings("ignore:.*no value:RuntimeWarning")
def test_a_saved_model_gets_the_features_of_new_entries(file, count, model):
    model.save("m")
    flags = "--entries user,film,stars --predict pairs.csv --row-features users.csv"
    assert complete(f"{file} --model m {flags} -o out.csv") == 0
    entries = IDS[:count], list("abab")[:count], [1, 2, np.nan, 4][:count]
    expected = model.with_rows(entries, row_features=USERS).predict("7", "a")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected, rtol=1e-6)


def test_a_saved_model_gets_the_features_of_a_new_table(model):
    model.save("m")
    write("wide.csv", "user,a,b\n007,1.5,\nNA,2,3\nA\u030asa,,1\n7,,\n")
    flags = "--row-features users.csv -o out.csv --interval 0.9 --status"
    assert complete(f"{WIDE} --model m {flags}") == 0
    table = pd.read_csv("wide.csv").set_axis(IDS)[["a", "b"]]
    low, high = model.transform_interval(table, 0.9, row_features=USERS)
    filled = model.transform(table, row_features=USERS)
    for name, expected in (("out", filled), ("out.low", low), ("out.high", high)):
        found = pd.read_csv(f"{name}.csv")[["a", "b"]]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    # Only its features determine the empty row.
    assert pd.read_csv("out.status.csv").iloc[3, 1:].tolist() == ["filled"] * 2


WITH_X = f"{ENTRIES} --row-features x.csv"
WEIGHTED = "x.csv --entries user,film,stars --cell-weights"


@pytest.mark.parametrize(
    "content, flags, cause",
    [
        (CLEAN + "\n7,1,a,b\n", WITH_X, "x.csv, line 7: the id '7' in column user"),
        (CLEAN + ",1,a,b\n", WITH_X, "x.csv, line 6: the id is empty"),
        (CLEAN + "8,?,a,b\n", WITH_X, "line 6: '?' in column age"),
        (CLEAN + "8,#DIV/0!,a,b\n", WITH_X, "line 6: '#DIV/0!'"),
        (CLEAN + "8,inf,a,b\n", WITH_X, "line 6: 'inf'"),
        ("user;pay\n7;1,250\n", WITH_X, "--decimal"),
        ("id,age\nu7,1\n", WITH_X, "none of the ids in the data, such as '007'"),
        ("user,age,age\n7,1,2\n", WITH_X, "more than one column age"),
        ("user\n7\n", WITH_X, "does not split"),
        ("user,\n7,\n", WITH_X, "no features"),
        ("z,1.5,a\nÅsa,2.5,b\n", WITH_X, "Give the file a header"),
        (CLEAN, f"{WITH_X} --categories zip", "--categories names zip"),
        ("", f"{ENTRIES} --categories zip", "--categories names zip"),
        (CLEAN, f"{WITH_X} --save x.csv", "would replace x.csv"),
        ("", "wide.csv --col-features x.csv -o x.csv", "would replace x.csv"),
        ("", f"{WIDE} --col-features absent.csv", "absent.csv"),
        ("a,b\n1.5,2\n", "x.csv --row-features users.csv", "4 rows for the table's 1"),
        (RATINGS, f"{WEIGHTED} mass", "no column of x.csv"),
        (RATINGS, f"{WEIGHTED} film", "holds ids"),
        (RATINGS + "7,a,1,-1\n", f"{WEIGHTED} 4", "line 6: the weight in column trust"),
        (RATINGS + "7,a,1,\n", f"{WEIGHTED} 4", "is missing"),
        ("", "x.mtx --cell-weights 4", "no column 4"),
        ("", "wide.csv --cell-weights a", "lists of entries"),
        ("", "wide.csv --model m --row-features users.csv --save n", "Give -o"),
        ("", "wide.csv --model m --col-features films.csv", "--col-features cannot"),
        ("", "wide.csv --model m --cell-weights propensity", "--cell-weights cannot"),
        ("", "wide.csv --model m --row-features users.csv --loss huber", "--loss can"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_error_is_one_line_and_precedes_the_fit(
    content, flags, cause, calls, model, capsys
):
    model.save("m")
    write("x.csv", content)
    assert complete(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (calls.fit.called or calls.fit_entries.called)
