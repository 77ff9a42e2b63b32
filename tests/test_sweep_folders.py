"""A sweep's folder under two writers, and after a spreadsheet has saved it again."""

import codecs
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from jaxmc import sweeps

STORED = Path(__file__).parent / "stored"


def corner(key, matrix, sample, weights, rank):
    return {"corner": matrix[0, 0]}


def run(rates=(0.5, 8), **options):
    return sweeps.run(20, 1, rates, method=corner, workers=1, **options)


def side_by_side(*calls):
    """Start a sweep for each set of options at one moment, and return the futures."""
    barrier = threading.Barrier(len(calls))

    def start(options):
        barrier.wait()
        return run(**options)

    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(start, options) for options in calls]


def test_of_several_seeds_in_a_new_folder_one_is_accepted(tmp_path):
    for attempt in range(5):
        folder = tmp_path / str(attempt)
        calls = [{"seed": seed, "folder": folder, "trials": 2} for seed in range(4)]
        futures = side_by_side(*calls)
        (accepted,) = (x.result() for x in futures if x.exception() is None)
        assert sum("other settings" in str(x.exception()) for x in futures) == 3
        stored = sweeps.load(folder)
        assert_frame_equal(stored, accepted)
        assert stored.attrs == accepted.attrs


def test_writers_with_one_seed_keep_each_others_trials(tmp_path):
    whole = run(trials=9)
    for attempt in range(5):
        folder = tmp_path / str(attempt)
        calls = [{"trials": trials, "folder": folder} for trials in (2, 9, 3, 4)]
        assert [len(x.result()) for x in side_by_side(*calls)] == [4, 18, 6, 8]
        assert_frame_equal(sweeps.load(folder), whole)
        assert pd.read_csv(folder / "summary.csv").trials.tolist() == [9, 9]


WRITER = """
import sys
from jaxmc import sweeps
for folder in sys.stdin:
    try:
        sweeps.run(20, 1, 0.5, trials=4, seed=int(sys.argv[1]), folder=folder.strip())
        print("accepted", flush=True)
    except ValueError as error:
        print(error, flush=True)
"""


@pytest.mark.slow
def test_of_two_processes_with_different_seeds_one_is_refused(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    expected = [sweeps.run(20, 1, 0.5, trials=4, seed=seed) for seed in (0, 1)]
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, "0"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", WRITER, "1"], **pipes) as second,
    ):
        for attempt in range(30):
            for writer in (first, second):
                print(tmp_path / str(attempt), file=writer.stdin, flush=True)
            answers = [writer.stdout.readline() for writer in (first, second)]
            seed = answers.index("accepted\n")
            assert f"seed is {seed} there" in answers[1 - seed]
            stored = sweeps.load(tmp_path / str(attempt))
            assert stored.attrs["seed"] == seed
            assert_frame_equal(stored, expected[seed])


def save_again(folder, sep=";", decimal=",", encoding="utf-8-sig"):
    """Write trials.csv as a spreadsheet does: rounded, and with TRUE and CRLF."""
    table = pd.read_csv(folder / "trials.csv")
    for name in table.select_dtypes(exclude="number"):
        table[name] = [str(x).upper() if type(x) is bool else x for x in table[name]]
    style = {"sep": sep, "decimal": decimal, "encoding": encoding, "index": False}
    style |= {"float_format": "%.9g", "lineterminator": "\r\n"}
    table.to_csv(folder / "trials.csv", **style)


@pytest.mark.parametrize("name", ["sweep1", "sweep2/grid", "sweep2/adaptive"])
@pytest.mark.parametrize("marks", [";,", ";.", "\t,", ",."])
def test_trials_that_a_spreadsheet_saved_again_open(name, marks, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "s")
    save_again(folder, *marks)
    assert_frame_equal(sweeps.load(folder), sweeps.load(STORED / name), rtol=1e-8)


def test_a_rate_that_a_spreadsheet_rounded_is_not_run_again(tmp_path):
    run([1 / 3], trials=2, folder=tmp_path)
    save_again(tmp_path)
    assert b";0,333333333;" in (tmp_path / "trials.csv").read_bytes()
    run([1 / 3], trials=3, folder=tmp_path)
    assert sweeps.load(tmp_path).rate.tolist() == [1 / 3] * 3
    assert_frame_equal(sweeps.load(tmp_path), run([1 / 3], trials=3), rtol=1e-8)


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda x: x.replace(b"TRUE", b"WAHR"), "'WAHR' as .* on line"),
        (lambda x: x.replace(b";0,5;", b";0.5;"), "has a point"),
        (lambda x: x.replace(b";0,5;", b";1;"), "'1' as rate on line 2 is none of"),
        (lambda x: x.replace(b";trial;", b";number;"), "lacks the column trial"),
        (lambda x: codecs.decode(x).encode("utf-16"), "not in UTF-8"),
    ],
)
def test_what_a_spreadsheet_spoiled_is_named(edit, cause, tmp_path):
    folder = shutil.copytree(STORED / "sweep1", tmp_path / "s")
    save_again(folder)
    (folder / "trials.csv").write_bytes(edit((folder / "trials.csv").read_bytes()))
    with pytest.raises(ValueError, match=cause):
        sweeps.load(folder)
