"""Outputs are checked first and replaced together, and a stopped run costs little."""

import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxmc
from jaxmc._cli import complete as command
from jaxmc._cli import main
from jaxmc._host.atomic import replace_all

WHOLE = "name,a,b\n" + "".join(f"r{k},{k}.5,{2 * k + k % 2}\n" for k in range(12))
HOLED = WHOLE + "x,,60\ny,-9.5,\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(HOLED)
    Path("m").write_text("earlier")


@pytest.fixture
def no_fit(monkeypatch):
    for name in ("fit_table", "fit_entries"):
        monkeypatch.setattr(command, name, mock.Mock(side_effect=AssertionError))


def complete(flags):
    return main(f"complete in.csv --quiet --no-cache {flags}".split())


def files():
    return {x.name: x.read_bytes() for x in Path().iterdir() if x.is_file()}


@pytest.mark.parametrize(
    "text, flags, cause",
    [
        (HOLED, "-o out.npy", "out.npy cannot hold the result"),
        (HOLED, "-o out.mtx", "holds no labels"),
        ("a,b\n1.5,1234567890123456789\n,3\n", "-o out.npy", "holds no labels"),
        (HOLED.replace("x", "\x1b"), "-o out.xlsx", "forbidden"),
        (HOLED.replace("a,b", "a,a"), "-o out.parquet", "more than one column a"),
        (HOLED, "-o out.parquet.gz", "not written"),
        (HOLED, "-o out.csv --status", "out.status.csv must be a file"),
        (HOLED, f"-o {'x' * 250}.csv", "too long"),
        (HOLED, "--entries name,a,b --predict in.csv -o out.npy", "holds no labels"),
        (HOLED, "--bounds c=0,", "--bounds names c"),
    ],
    ids=lambda value: value[-14:],
)
def test_an_output_is_refused_before_the_fit(text, flags, cause, no_fit, capsys):
    Path("in.csv").write_text(
        text.replace("x,,60\n", "") if "--entr" in flags else text
    )
    Path("out.status.csv").mkdir()
    before = files()
    assert complete(f"{flags} --save m") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and files() == before


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "npy", "mtx"])
def test_a_full_disk_is_one_line_that_names_the_file(kind, capsys):
    import resource

    Path("in.csv").write_text("a,b\n" + "0.123456,1.5\n2.5,3.654321\n" * 200)
    Path(f"out.{kind}").write_text("earlier")
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status = complete(f"-o out.{kind}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    _, line = capsys.readouterr().err.splitlines()  # the first says it has no holes
    assert status == 1 and f"'out.{kind}'" in line and files() == before


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, ""), KeyboardInterrupt()])
def test_the_model_is_not_replaced_if_the_table_is_not(fault, monkeypatch):
    before = files()
    monkeypatch.setattr(pd.DataFrame, "to_csv", mock.Mock(side_effect=fault))
    assert complete("-o out.csv --save m") in (1, 130) and files() == before


def test_a_failed_renaming_undoes_those_before_it(monkeypatch):
    def replace(source, target, replace=os.replace):
        if Path(target).name == "in.csv" and Path(source).read_text() == "new":
            raise PermissionError(errno.EACCES, "It is open in another program")
        replace(source, target)

    before = files()
    monkeypatch.setattr(Path, "replace", replace)
    paths = map(Path, ["m", "new", "in.csv"])
    with pytest.raises(PermissionError, match="'in.csv'"):
        replace_all(dict.fromkeys(paths, lambda path: path.write_text("new")))
    assert files() == before


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_ends_a_fit_that_never_returns_to_python(user_environment):
    """Locking a mutex twice waits through signals, as compiled code does."""
    program = """
import ctypes, signal, sys, threading
from jaxmc._cli import complete, main
def fit(*_, **__):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex)
    threading.Timer(0.2, print, ["fitting"], {"flush": True}).start()
    libc.pthread_mutex_lock(mutex)
signal.signal(signal.SIGINT, signal.default_int_handler)
complete.fit_table = fit
sys.exit(main())
"""
    before = files()
    flags = ["complete", "in.csv", "-o", "out.csv", "--save", "m", "--no-cache"]
    with subprocess.Popen(
        [sys.executable, "-c", program, *flags],
        stdout=subprocess.PIPE,
        env=user_environment,
    ) as process:
        try:
            assert process.stdout.readline() == b"fitting\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and files() == before
        finally:
            process.kill()


def test_a_table_without_holes_says_so_and_is_not_fitted(no_fit, capsys):
    Path("in.csv").write_text(WHOLE)
    assert complete("-o out.csv --status --interval 0.9 --draws 1") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "no holes" in line
    for name in ("out", "out.low", "out.high", "out.draw1"):
        assert Path(f"{name}.csv").read_text() == WHOLE
    assert Path("out.status.csv").read_text().endswith("r11,observed,observed\n")


LABELS = ["=1+1", "+SUM(A1)", "-2+3", "@x", "-5", "-", "a=b"]


@pytest.mark.parametrize("label", LABELS)
def test_text_stays_text(label, no_fit, capsys):
    text = f"name,{label}x,b\n{label},1.5,-2\nplain,3,4\n"
    text = text if label in LABELS[:4] else text.replace(f"{label}x", "a")
    Path("in.csv").write_text(text)
    assert (
        complete("-o out.csv --labels 1") == 0 and Path("out.csv").read_text() == text
    )
    assert ("--escape-formulas" in capsys.readouterr().err) == (label in LABELS[:4])
    assert complete("-o out.csv --labels 1 --escape-formulas") == 0
    escaped = text.replace(label, f"'{label}") if label in LABELS[:4] else text
    assert Path("out.csv").read_text() == escaped
    assert complete("-o out.xlsx --labels 1") == 0
    page = openpyxl.load_workbook("out.xlsx").active
    assert (page["A2"].value, page["A2"].data_type, page["B1"].data_type) == (
        label,
        "s",
        "s",
    )
    assert "formula" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, bounds",
    [
        ("--bounds A=,12 --bounds 3=0,", {"a": (None, 12), "b": (0, None)}),
        ("--bounds 0,5 --bounds a=none", {"b": (0, 5)}),
    ],
)
def test_each_column_may_have_its_own_bounds(flags, bounds):
    assert complete(f"-o out.csv {flags}") == 0
    expected = jaxmc.complete(pd.read_csv("in.csv"), bounds=bounds)
    assert expected.b.iloc[-1] == 0
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected, check_dtype=False)


@pytest.mark.parametrize("kind", ["parquet", "xlsx"])
def test_text_that_was_inert_stays_so(kind, no_fit, capsys):
    frame = pd.DataFrame({"name": ["=1+1", "plain"], "@a": [-1.5, 2], "b": [1, 2]})
    Path("in.csv").write_text(text := frame.to_csv(index=False).replace(".0", ""))
    assert complete(f"-o in.{kind}") == 0
    flags = f"complete in.{kind} --quiet --no-cache -o out.csv"
    assert main(flags.split()) == 0 and "formula" not in capsys.readouterr().err
    assert Path("out.csv").read_text() == text.replace("=", "'=").replace("@", "'@")
    assert main([*flags.split(), "--no-escape-formulas"]) == 0
    assert Path("out.csv").read_text() == text


def test_a_level_from_a_model_is_no_live_formula():
    table = pd.read_csv("in.csv")[:12].assign(name=["=1+1"] * 6 + ["plain"] * 6)
    jaxmc.fit(table, discrete=True).save("m")
    Path("in.csv").write_text("name,a,b\n,0.5,0\n")
    assert complete("--model m -o out.csv") == 0
    assert Path("out.csv").read_text() == "name,a,b\n'=1+1,0.5,0\n"


def test_parquet_keeps_its_metadata():
    table = pa.Table.from_pandas(pd.read_csv("in.csv"))
    fields = [x.with_metadata({"unit": f"of {x.name}"}) for x in table.schema]
    fields[0] = fields[0].with_nullable(False)
    pq.write_table(table.cast(pa.schema(fields, {"licence": "CC0"})), "in.parquet")
    assert main(["complete", "in.parquet", "--no-cache", "-o", "out.parquet"]) == 0
    found, given = (pq.read_table(f"{x}.parquet") for x in ("out", "in"))
    assert found.schema.equals(given.schema, check_metadata=True)
    assert found["a"].null_count == 0 < given["a"].null_count


def test_a_gzip_names_its_content_after_the_output():
    assert complete("-o out.csv.gz") == 0
    assert Path("out.csv.gz").read_bytes()[10:].startswith(b"out.csv\0")


def test_another_name_of_one_file_is_refused_as_an_output(no_fit, capsys):
    if not Path("In.CSV").exists():  # as it does where names ignore case
        os.link("in.csv", "In.CSV")
    assert complete("-o In.CSV") == complete("-o out.csv --save OUT.csv") == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "would replace in.csv" in first and "would replace out.csv" in second


def test_standard_output_on_windows_has_one_line_end(monkeypatch):
    Path("in.csv").write_text(WHOLE)
    monkeypatch.setattr(os, "linesep", "\r\n")
    stream = io.TextIOWrapper(io.BytesIO(), newline="\r\n")
    monkeypatch.setattr(sys, "stdout", stream)
    assert complete("") == 0
    assert stream.buffer.getvalue() == WHOLE.replace("\n", "\r\n").encode()
