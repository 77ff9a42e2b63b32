"""``jaxmc complete`` on files as people save them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from cases import ratings

import jaxmc
from jaxmc._cli import main

pytestmark = pytest.mark.usefixtures("without_x64")

USERS, FILMS, VALUES, HIDDEN = ratings()
TABLE = pd.DataFrame({"user": USERS, "film": FILMS, "stars": VALUES})
CLEAN = TABLE[~HIDDEN].to_csv(index=False)
PAIRS = TABLE[HIDDEN].assign(note="NA")[["note", "film", "user"]].to_csv(index=False)
BODY = CLEAN.split("\n", 1)[1]
COMMAND = "complete in.csv --entries user,film,stars --predict pairs.csv -o out.csv"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(CLEAN)
    Path("pairs.csv").write_text(PAIRS)


def complete(flags=""):
    return main(f"{COMMAND} --lam 1 --mix 0 --offsets 5 --quiet {flags}".split())


def test_the_installed_command_tunes_reports_and_predicts(user_environment):
    command = [Path(sys.executable).with_name("jaxmc"), *COMMAND.split()]
    run = subprocess.run(command, capture_output=True, text=True, env=user_environment)
    assert run.returncode == 0 and not run.stderr
    assert "certified" in run.stdout and "offsets alone" in run.stdout
    lines = Path("out.csv").read_text().splitlines()
    assert [line.rsplit(",", 1)[0] for line in lines] == PAIRS.splitlines()
    assert np.std(pd.read_csv("out.csv").prediction - VALUES[HIDDEN]) < 0.14


SPELLINGS = {
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "spaces": (CLEAN.replace(",", "   "), ""),
    "padded": (CLEAN.replace(",", " , "), ""),
    "european": (CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";;\r\n"), ""),
    "titled": ("\ufeffOur ratings\n\n" + CLEAN + "\n,,\n", ""),
    "upper case": ("USER,Film,Stars\n\n" + BODY, ""),
    "quoted": (TABLE[~HIDDEN].to_csv(quoting=1), ""),
    "marked": (CLEAN + "u0,x,NA\nu0,y,-99.0\nu0,z,?\n", "--missing -99 --missing ?"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_give_the_same_result(name):
    assert complete() == 0
    expected = Path("out.csv").read_text()
    text, flags = SPELLINGS[name]
    Path("in.csv").write_bytes(text.encode())
    assert complete(flags) == 0 and Path("out.csv").read_text() == expected


def test_a_file_in_another_encoding_is_read_with_its_flags():
    complete()
    expected = pd.read_csv("out.csv").prediction
    for name, text in (("in.csv", CLEAN), ("pairs.csv", PAIRS)):
        Path(name).write_bytes(
            text.replace("u", "é").replace(",", "|").encode("cp1252")
        )
    assert complete("--entries éser,film,stars --encoding cp1252 --separator |") == 0
    assert pd.read_csv("out.csv").prediction.equals(expected)


HELD_OUT = USERS[HIDDEN], FILMS[HIDDEN], VALUES[HIDDEN]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--scale --folds 2 --seed 1", {"scale": True, "folds": 2, "seed": 1}),
        ("--no-scale --validation held.csv", {"scale": False, "validation": HELD_OUT}),
        ("--max-rank 30 --tol 1e-9", {"max_rank": 30, "tol": 1e-9}),
    ],
)
def test_flags_are_the_keywords_of_a_fit(flags, options):
    TABLE[HIDDEN].to_csv("held.csv", index=False)
    assert complete(f"{flags} --save model") == 0
    entries = USERS[~HIDDEN], FILMS[~HIDDEN], VALUES[~HIDDEN]
    expected = jaxmc.fit_entries(*entries, lam=1, mix=0, offsets=5, **options).report
    found = jaxmc.load("model").report
    assert found.scaled == expected.scaled and found.gap <= options.get("tol", 1e-4)
    assert found.held_out_rmse == pytest.approx(expected.held_out_rmse)


def test_the_command_gives_its_version(capsys):
    with pytest.raises(SystemExit) as end:
        main(["--version"])
    assert not end.value.code and re.match(r"\d+\.\d+", capsys.readouterr().out)


def test_an_accent_is_the_same_id_however_it_is_encoded():
    complete()
    expected = pd.read_csv("out.csv").prediction
    Path("in.csv").write_bytes(CLEAN.replace("u", "u\u0308").encode())
    Path("pairs.csv").write_bytes(PAIRS.replace("u", "\xfc").encode())
    assert complete("--entries \xfcser,film,stars") == 0
    assert pd.read_csv("out.csv").prediction.equals(expected)


def test_columns_of_a_headerless_file_count_from_one():
    complete()
    expected = pd.read_csv("out.csv").prediction
    Path("in.csv").write_text(BODY.replace(",", "\t"))
    TABLE[HIDDEN][["user", "film"]].to_csv("pairs.csv", header=False, index=False)
    assert complete("--entries 1,2,3") == 0
    assert pd.read_csv("out.csv", header=None)[2].equals(expected)


def test_matrix_market_entries_count_from_one():
    complete()
    expected = pd.read_csv("out.csv").prediction
    rows, cols = (pd.factorize(TABLE[name])[0] for name in ("user", "film"))
    seen = scipy.sparse.coo_array((VALUES[~HIDDEN], (rows[~HIDDEN], cols[~HIDDEN])))
    scipy.io.mmwrite("in.mtx", seen)
    np.savetxt("pairs.csv", np.c_[rows, cols][HIDDEN] + 1, "%d", ",")
    flags = "--predict pairs.csv -o out.csv --lam 1 --mix 0 --offsets 5 --quiet"
    assert main(f"complete in.mtx {flags}".split()) == 0
    predicted = pd.read_csv("out.csv", header=None)[2]
    np.testing.assert_allclose(predicted, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "is empty"),
        ("user,film,stars\n", "", "no rows"),
        ("a,b,c\n1,2,3\n", "", "line 1 is 'a,b,c'"),
        ("user,film,stars\n\na,b,good\n", "", "line 3: 'good'"),
        ("user,film,stars\na,b,inf\n", "", "line 2: 'inf'"),
        ("user;film;stars\na;b;1,250\n", "", "--decimal"),
        ("user,film,stars\n,b,1\n", "", "line 2: the row id is empty"),
        ("user,film,stars\na,b,1,5\n", "", "line 2"),
        ("user,film,stars,stars\na,b,1,2\n", "", "more than one column"),
        ("user,film,stars\n\xe9,b,1\n", "", "--encoding"),
        (CLEAN, "--entries 1,2,3", "If this is a header"),
        (CLEAN, "--lam -1", "lam must be"),
        (CLEAN, "-o in.csv", "would replace"),
        (CLEAN, "-o nowhere/out.csv", "folder"),
        (CLEAN, "--predict absent.csv", "absent.csv"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_is_one_line_and_loses_nothing(content, flags, message, capsys):
    Path("in.csv").write_bytes(content.encode("latin-1"))
    Path("out.csv").write_text("earlier")
    assert complete(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("out.csv").read_text() == "earlier"


def test_a_failed_write_keeps_the_earlier_output(monkeypatch):
    def fail(self, path, **options):
        Path(path).write_text("half")
        raise OSError("The disk is full.")

    Path("out.csv").write_text("earlier")
    monkeypatch.setattr(pd.DataFrame, "to_csv", fail)
    assert complete() == 1 and Path("out.csv").read_text() == "earlier"
    assert len(list(Path().iterdir())) == 3
