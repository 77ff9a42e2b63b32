"""One reading of a file, as people save it. Nothing is fitted."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxmc._cli import main
from jaxmc._files.entries import EntryFile, read_entries, read_pairs
from jaxmc._files.grids import Dialect
from jaxmc._files.layout import read_sheet
from jaxmc._files.tables import known_to_user, table_in
from jaxmc._tables.entries import number_entries
from jaxmc._tables.summaries import summary_rows

CLEAN = "name,a,b\nP1,1137.96,-23.05\nP2,2,\nP3,4.5,1\n"
VALUES = [[1137.96, -23.05], [2, np.nan], [4.5, 1]]
RATINGS = "1::1193::5::978300760\n1::661::3::978302109\n2::661::4::978300275\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="in.csv"):
    Path(name).write_bytes(text.encode())
    return Path(name)


def table(path, roles=None, **dialect):
    sheet = read_sheet(Path(path), Dialect(**dialect))
    return table_in(sheet, known_to_user(sheet, roles or {}, True), False, False).frame


def entries(text, names="1,2,3", ordered=None, **dialect):
    found = read_entries(write(text), names.split(","), Dialect(**dialect), ordered)
    return [x.tolist() for x in found[:3]]


def error(flags, capsys):
    assert main(f"complete --no-cache {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


SPELLINGS = {
    "title of two lines": '"Survey,\nsecond; wave"\n' + CLEAN,
    "bare returns": ("Survey\n\n" + CLEAN).replace("\n", "\r"),
    "wrapped header": CLEAN.replace("name", '"the\nname"'),
    "semicolons in labels": CLEAN.replace("P", "Q;P"),
    "semicolons in all labels": CLEAN.replace("P", "Q;P").replace("name", "x;y"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "named separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "typographic minus": CLEAN.replace("-", "−"),
    "full width": CLEAN.replace("4.5", "４．５"),
    "grouped by commas": CLEAN.replace("1137.96", '"1,137.96"'),
    "grouped by spaces": CLEAN.replace("1137", "1 137"),
    "grouped by no-break spaces": CLEAN.replace("1137", "1\u202f137"),
    "grouped by points": CLEAN.translate({44: ";", 46: ","}).replace("1137", "1.137"),
    "spaces after quotes": CLEAN.replace("P1", '"P1" ').replace("name", '"a,\nb" '),
    "spaces and tabs": CLEAN.replace("2,\n", "2,NA\n")
    .replace(",", " \t", 5)
    .replace(",", " "),
    "two colons": CLEAN.replace(",", "::"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_table(name):
    found = table(write(SPELLINGS[name]))
    assert found.columns[1:].tolist() == ["a", "b"]
    assert [x[-2:] for x in found.index] == ["P1", "P2", "P3"]
    np.testing.assert_array_equal(found[["a", "b"]], VALUES)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_file_is_read_and_a_cut_one_is_named(suffix, capsys):
    path = Path(f"in.csv.{suffix}")
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("in.csv", CLEAN)
    else:
        module = {"gz": gzip, "bz2": bz2, "xz": lzma}[suffix]
        path.write_bytes(module.compress(CLEAN.encode()))
    np.testing.assert_array_equal(table(path)[["a", "b"]], VALUES)
    path.write_bytes(path.read_bytes()[:-30])
    assert f"{path} cannot be read" in error(path, capsys)


def test_grouped_thousands_are_read_only_where_that_is_certain():
    path = write("a;b\n1,250;2.5\n3;4\n")
    with pytest.raises(ValueError, match="line 2: '1,250' .* --decimal"):
        table(path)
    assert table(path, decimal=".").a.tolist() == [1250, 3]
    assert table(write("a;b\n1,250;2,5\n3;4\n")).a.tolist() == [1.25, 3]
    assert table(write("a;b\n1,250;2,000.5\n3;4\n")).a.tolist() == [1250, 3]
    with pytest.raises(ValueError, match="'1.250' .* --decimal"):
        table(write("a;b\n1.250;2,5\n3,5;4\n"))


@pytest.mark.parametrize("separator", [None, "::"])
def test_movielens(separator):
    found = entries(RATINGS, separator=separator)
    assert found == [["1", "1", "2"], ["1193", "661", "661"], [5, 3, 4]]


@pytest.mark.parametrize("later", ['12" single', '12"', "plain"])
def test_a_stray_quote_never_joins_two_ratings(later):
    text = f'a\tx\t1\nb\t"Weird\t2\nc\t{later}\t3\nd\ty\t4\n'
    with pytest.raises(ValueError, match="on line 2 .* --no-quotes"):
        entries(text)
    found = entries(text, quotes=False)
    assert found[1:] == [["x", '"Weird', later, "y"], [1, 2, 3, 4]]


def test_a_header_is_skipped_where_columns_are_counted():
    assert entries("Title\n0,1,2\na,x,4\n", header=True) == [["a"], ["x"], [4]]
    known, dialect = EntryFile(["a"], ["x"], [4]), Dialect(header=True)
    pairs = read_pairs(write("u,i\na,x\n"), "12", dialect, None, known)
    assert pairs.sheet.header == ["u", "i"] and pairs.rows.tolist() == ["a"]
    with pytest.raises(ValueError, match="first line is a pair"):
        read_pairs(write("a,x\nb,x\n"), "12", dialect, None, known)


def test_a_fence_is_no_id_and_a_total_is_no_rating():
    text = "```\na,x,4\n,,\nb,y,2\nTotal,,6\n```\n"
    with pytest.warns(RuntimeWarning, match="Line 5 .* sum"):
        assert entries(text) == [["a", "b"], ["x", "y"], [4, 2]]


def test_ordered_ids_may_be_dates_in_any_clear_spelling():
    found = entries("31.01.2024,x,1\n01.02.2024,x,2\n31.01.2024,y,3\n", ordered=0)
    assert found[0] == ["2024-01-31", "2024-02-01", "2024-01-31"]
    with pytest.raises(ValueError, match="line 1.*either of two"):
        entries("01/02/2024,x,1\n", ordered=0)


@pytest.mark.parametrize("twin", ["user\xa00", "User 0", "user  0"])
def test_ids_that_look_alike_are_named(twin):
    with pytest.warns(RuntimeWarning, match="'user 0' and .* differ only in spaces"):
        assert number_entries(["user 0", twin, "b"], [1, 1, 1], [1, 2, 3]).shape[0] == 3


def test_an_id_with_a_final_zero_is_named():
    with pytest.warns(RuntimeWarning, match=r"'101' and '101.0' differ .*\(1 such"):
        number_entries(["101", "101.0", "1010", "10.10", "10.1"], [1] * 5, [1] * 5)


def test_codes_are_text_unless_they_are_called_numbers():
    path = write("a,zip,b\n1.5,02139,1\n2.5,10001,2\n")
    assert table(path).zip.tolist() == ["02139", "10001"]
    assert table(path, {1: "number"}).zip.tolist() == [2139, 10001]


@pytest.mark.parametrize(
    "text",
    [
        "name,income_to_date,day\nx,44265,45100\ny,45900,43000\n",
        "name,month,bearing,a,b\nx,01,090,1,2\ny,12,270,3,4\n",
        "name,a,b\nx,0450,1\ny,12,2\n",
        "name,a,b\nx,00450,00010\ny,12000,00200\n",
    ],
)
def test_ordinary_numbers_are_no_labels(text):
    expected = pd.read_csv(write(text), index_col=0)
    assert np.array_equal(table("in.csv").select_dtypes(float), expected)


@pytest.mark.parametrize(
    "last, others",
    [
        (("Total", 45, 44), [[44, 46], [np.nan, 45], [47, np.nan], [43, 45]]),
        (("Total", 900, 700), [[4, 6], [np.nan, 5], [7, np.nan], [3, 5], [1, 2]]),
        (("Total", 1, 2), [[2, -1], [-2, 2], [1, -1]]),
        (("x", 1, -1), [[2, -1], [-2, 1], [1, -1]]),
    ],
)
def test_ordinary_rows_are_no_totals(last, others):
    frame = pd.DataFrame([*others, last[1:]], [*range(len(others)), last[0]])
    assert not summary_rows("it", frame, frame.to_numpy(float)).any()


def test_a_quotation_within_a_cell_is_named():
    text = 'a,"Weird Al" Yankovic,1\nb,"say ""x"", ""y"" z",2\n'
    with pytest.warns(RuntimeWarning, match='"Weird Al" Yankovic.* --no-quotes'):
        assert entries(text)[1] == ["Weird Al Yankovic", 'say "x", "y" z']


@pytest.mark.parametrize("text", ['b,"x,2\nc,12" y,3\n', 'b,"x,2\n', 'b,"x,2'])
def test_an_open_quotation_between_commas_is_an_error(text):
    with pytest.raises(ValueError, match="on line 2 .* --no-quotes"):
        entries("a,x,1\n" + text)


def test_the_names_tell_the_separator():
    assert entries("u i r\na x 3,5\nb y 4,5\n", "u,i,r")[2] == [3.5, 4.5]
    assert entries("a;b x 3\nc;d y 4\n")[0] == ["a;b", "c;d"]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_whole_numbers_without_holes_reach_parquet_as_integers(kind):
    k = np.arange(12)
    given = pd.DataFrame({"id": k + 7, "n": k**2, "x": k + 0.5, "zip": "0100"})
    given["holed"] = np.where(k == 3, np.nan, k)
    write_to = given.to_csv if kind == "csv" else given.to_excel
    write_to(f"in.{kind}", index=False)
    assert main(f"complete --no-cache --quiet in.{kind} -o o.parquet".split()) == 0
    pd.testing.assert_frame_equal(pd.read_parquet("o.parquet").drop(3), given.drop(3))


def test_a_short_line_is_named():
    with pytest.warns(RuntimeWarning, match="line 3 has fewer than 3 cells"):
        found = table(write(CLEAN.replace("2,\n", "2\n")))
    np.testing.assert_array_equal(found[["a", "b"]], VALUES)


def test_a_wide_file_is_not_read_column_by_column(monkeypatch):
    values = np.random.default_rng(0).normal(size=(3, 20_000)).round(6)
    pd.DataFrame(values).add_prefix("gene").to_csv("in.csv", index=False)
    made, make = [], pd.Series.__init__
    monkeypatch.setattr(
        pd.Series, "__init__", lambda *x, **k: made.append(make(*x, **k))
    )
    assert np.array_equal(table("in.csv"), values) and len(made) < 500


def workbook(*cells, cover=False):
    book = openpyxl.Workbook()
    if cover:
        book.active.append(["A note on the data"])
    page = book.create_sheet("data") if cover else book.active
    for k, cell in enumerate(["b", *cells]):
        page.append([k + 0.125 if k else "a", cell])
    book.save("in.xlsx")


@pytest.mark.parametrize(
    "cells, cause",
    [
        ([1, "#DIV/0!", 3], "line 3: '#DIV/0!' in column b"),
        (["#REF!", "#DIV/0!", None], "line 2: '#REF!' in column b"),
        ([1, "=A2+1", 3], "cell B3 has no stored value"),
    ],
)
def test_a_cell_that_a_spreadsheet_did_not_compute_is_named(cells, cause, capsys):
    workbook(*cells)
    assert cause in error("in.xlsx", capsys)


def test_a_workbooks_numbers_have_no_decimal_mark():
    workbook("1,5", 2.5)
    assert table("in.xlsx", decimal=",").to_numpy().tolist() == [
        [1.125, 1.5],
        [2.125, 2.5],
    ]


@pytest.mark.parametrize("flags", ["", "--entries a,b,c", "--sheet other"])
def test_the_sheets_are_listed(flags, capsys):
    workbook(1, 2, cover=True)
    line = error(f"in.xlsx {flags}", capsys)
    assert "'Sheet', 'data'" in line and ("--sheet" in line or "other" in line)


@pytest.mark.parametrize("flags", ["", "-o out.csv"])
def test_a_pattern_file_has_no_values(flags, capsys):
    write("%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 1\n", "in.mtx")
    assert "has no values" in error(f"in.mtx {flags}", capsys)


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "npy", "mtx", "xls"])
@pytest.mark.parametrize("content", ["", CLEAN], ids=["empty", "text"])
def test_a_damaged_file_is_named(kind, content, capsys):
    assert f"in.{kind}" in error(write(content, f"in.{kind}"), capsys)


@pytest.mark.parametrize(
    "source, flag",
    [
        ("in.csv", "--sheet x"),
        ("in.xlsx", "--separator ;"),
        ("in.xlsx", "--encoding cp1252"),
        ("in.xlsx", "--no-quotes"),
        ("in.parquet", "--skip-rows 1"),
        ("in.parquet", "--no-header"),
        ("in.npy", "--header"),
        ("in.npy", "--decimal ,"),
        ("in.csv --save m", "--min-count 1"),
        ("in.csv --entries 1,2,3", "--labels 1"),
        ("in.csv --entries a,b,c", "--no-header"),
        ("in.csv", "--save-rows"),
        ("in.csv --model m --save n", "--save-rows"),
        ("in.csv --entries a,b,c", "--replace-rows"),
        ("in.csv --model m", "--column real"),
        ("in.csv --model m", "--bounds 0,1"),
        ("--model m --predict in.csv --entries 1,2", "--skip-rows 1"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(source, flag, capsys):
    assert f"{flag.split()[0]} cannot apply" in error(f"{source} {flag}", capsys)


@pytest.mark.parametrize("marker", ["1,000", "1.000"])
def test_a_marker_that_could_be_two_numbers_matches_only_as_typed(marker):
    path = write(f"a;b\n1;2,5\n{marker};1,0\n1000;-200,0\n")
    found = table(path, missing=(marker, "-200"))
    np.testing.assert_array_equal(found, [[1, 2.5], [np.nan, 1], [1000, np.nan]])


@pytest.mark.parametrize(
    "header, options",
    [
        ("a b c", {}),
        ("a b c", {"delimiter": ","}),
        ("a,b,c", {"delimiter": ","}),
        ("a\tb\tc", {"delimiter": "\t"}),
        ("Run 7, made on a Monday\n\na b c", {"footer": "the end of the run"}),
    ],
)
def test_the_header_of_savetxt_names_the_columns(header, options):
    values = np.array([[1.5, np.nan, 3], [4, 5, 6.5]])
    np.savetxt("in.txt", values, header=header, **options)
    assert table("in.txt").to_dict("list").keys() == set("abc")
    np.testing.assert_array_equal(table("in.txt"), values)


@pytest.mark.parametrize("header", ["#,a,b", "# of cases,a,b", "# a b"])
def test_a_column_may_be_called_a_number_sign(header):
    rows = "\n7,2.5,3\n4,5,6.5\n".replace(",", "," if "," in header else " ")
    assert table(write(header + rows)).columns[0] in ("#", "# of cases")


def test_a_merged_cell_holds_for_all_that_it_spans():
    page = (book := openpyxl.Workbook()).active
    rows = [[2000, "x", 1], [None, None, 2], [None, "y", 3], [2001, "z", 4]]
    for row in (["Harvests"], ["year", "farm", "tons"], *rows):
        page.append(row)
    for span in ("A1:C1", "A3:A5", "B3:B4"):
        page.merge_cells(span)
    book.save("in.xlsx")
    for found in (table("in.xlsx"), table("in.xlsx", skip_rows=1)):
        assert found.year.tolist() == [2000, 2000, 2000, 2001]
        assert found.farm.tolist() == list("xxyz")


def test_a_zip_that_a_mac_made_is_read(capsys):
    with zipfile.ZipFile("in.csv.zip", "w") as archive:
        archive.writestr("__MACOSX/", "")
        archive.writestr("__MACOSX/._in.csv", b"\0\5\x16\7")
        archive.writestr("in.csv", CLEAN)
    np.testing.assert_array_equal(table("in.csv.zip")[["a", "b"]], VALUES)
    with zipfile.ZipFile("in.csv.zip", "a") as archive:
        archive.writestr("other.csv", CLEAN)
    assert "holds 2 files" in error("in.csv.zip", capsys)


def test_a_repeated_cell_of_matrix_market_is_the_sum():
    lines = "%%MatrixMarket matrix coordinate real general", "2 2 3", "1 1 1", "2 2 5"
    path = write("\n".join([*lines, "1 1 2.5", ""]), "in.mtx")
    np.testing.assert_array_equal(table(path), [[3.5, np.nan], [np.nan, 5]])
    assert read_entries(path, "123", Dialect()).values.tolist() == [3.5, 5]


def test_a_note_is_no_entry_and_a_long_title_is_no_note():
    assert entries("a,x,4\nb,y,2\nSource: a survey,,\n")[0] == ["a", "b"]
    path = write("film,user,note\nUp,a,\nStar Wars: A New Hope,b,\n")
    pairs = read_pairs(path, ["user", "film"], Dialect(), None, EntryFile([], [], []))
    assert pairs.rows.tolist() == ["a", "b"]


def test_a_repeated_code_makes_text_of_whole_numbers_and_a_stray_one_is_an_error():
    text = "a,kids\n1.5,0\n2.5,1\n3.5,2\n4.5,3+\n"
    with pytest.raises(ValueError, match="line 5: .* --column kids=category"):
        table(write(text))
    with pytest.warns(RuntimeWarning, match="such as '3\\+', and is read as text"):
        assert table(write(text + "5.5,3+\n")).kids.tolist() == [*"012", "3+", "3+"]


def test_the_text_of_parquet_is_not_taken_for_numbers():
    pd.DataFrame({"a": [1.5, 2], "b": ["10", "20"]}).to_parquet("in.parquet")
    assert table("in.parquet").b.tolist() == ["10", "20"]
    assert table("in.parquet", {1: "number"}).b.tolist() == [10, 20]
