"""What users stored with a release opens, whole, in every later one.

| format | version | released at | in stored/ |
| --- | --- | --- | --- |
| jaxmc-model | 1 | 3dda71b | 1.jaxmc, model1 |
| jaxmc-model | 2 | 67d1ec2 | model2, model2_release |
| jaxmc-model | 3 | 7613b16 | model3, model3_signal |
| jaxmc-sweep | 1 | 3dda71b | sweep1, sweep1_weightings |
| jaxmc-sweep | 2 | 7613b16 | sweep2 |

Beside each file lie the answers that it gave when it was written. Never renew either
from later code. A new version of a format adds a folder, and a line to this table.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jaxmc
from jaxmc import sweeps
from jaxmc._cli import main

pytestmark = pytest.mark.usefixtures("without_x64")

STORED = Path(__file__).parent / "stored"
MODELS = sorted(path.relative_to(STORED) for path in STORED.rglob("*.jaxmc"))
SWEEPS = sorted(path.parent.relative_to(STORED) for path in STORED.rglob("trials.csv"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def recorded(folder):
    """The functions of the program that wrote the folder."""
    return runpy.run_path(STORED / folder / "record.py")


def members(path):
    """The arrays of a model's file, and the items of its header and report."""
    with np.load(path) as archive:
        found = dict(archive)
    found |= json.loads(found.pop("header").tobytes())
    return found | {("report", k): x for _, k, x in found.pop("report")[1:]}


# Models


def test_a_model_of_format_1_with_dates_as_ids_opens_whole():
    model, expected = jaxmc.load(STORED / "1.jaxmc"), pd.read_csv(STORED / "1.csv")
    pairs = expected.row, pd.to_datetime(expected.column)
    found = [model.predict(*pairs), *model.predict_interval(*pairs, 0.8)]
    assert_allclose(found, expected[["estimate", "low", "high"]].T)
    assert model.predict_status(*pairs).tolist() == expected.status.tolist()
    assert (model.report.shape, model.report.mix) == ((12, 8), 0.5)


def answers_of_every_method(model):
    rows, columns = ["Åland", "007", "row 0", "row 1"], ["007", "é", *"cdefgh"]
    pairs = np.repeat([*rows, "unknown"], 8), np.tile(columns, 5)
    new = np.array([[4, 5, np.nan, 2, np.nan, 3, 1, np.nan], [3] + [np.nan] * 7])
    new = pd.DataFrame(new, ["new", "thin"], columns)
    best = model.with_rows(new).top_k(["new", *rows], k=2, min_count=1)
    found = {
        "predict": model.predict(*pairs, min_count=3),
        "predict_interval": model.predict_interval(*pairs, level=0.8, min_count=3),
        "predict_status": model.predict_status(*pairs, min_count=3),
        "transform": model.transform(new, min_count=2),
        "transform_interval": model.transform_interval(new, level=0.5, min_count=1),
        "transform_status": model.transform_status(new, min_count=2),
        "top_k": best[["row", "column"]],
        "top_k numbers": best[["place", "prediction"]],
    }
    for name in ("rows", "columns", "row_offsets", "column_offsets", "scales"):
        found[f"factors.{name}"] = getattr(model.factors, name)
    return {name: np.asarray(x).tolist() for name, x in found.items()}


@pytest.mark.filterwarnings("ignore:.*(unknown|undetermined):RuntimeWarning")
@pytest.mark.parametrize("name", ["table.jaxmc", "ratings.jaxmc"])
def test_a_model_of_format_1_opens_whole(name):
    model = jaxmc.load(STORED / "model1" / name)
    expected = read_json(STORED / "model1/answers.json")[name]
    report = {field: getattr(model.report, field) for field in expected["report"]}
    assert json.loads(json.dumps(report)) == expected.pop("report")
    found = answers_of_every_method(model)
    assert found.keys() == expected.keys()
    for key, value in found.items():
        if np.asarray(value).dtype.kind == "U":
            assert value == expected[key], key
        else:
            assert_allclose(value, expected[key], rtol=1e-7, atol=1e-9, err_msg=key)


@pytest.mark.parametrize("folder", ["model2", "model2_release"])
def test_a_model_of_format_2_opens_whole(folder):
    """One program wrote both, the first shortly before the release."""
    found = recorded("model2")["answers"](jaxmc.load(STORED / folder / "model.jaxmc"))
    for name, frame in zip(("cells", "lists"), found, strict=True):
        assert_allclose(frame, pd.read_csv(STORED / folder / f"{name}.csv"), rtol=1e-6)


def test_a_model_of_format_3_opens_whole():
    found = recorded("model3")["answers"](jaxmc.load(STORED / "model3/model.jaxmc"))
    assert_frame_equal(found, pd.read_csv(STORED / "model3/cells.csv"), rtol=1e-6)


def test_a_model_of_format_3_keeps_its_noise_level_and_components():
    model = jaxmc.load(STORED / "model3_signal/model.jaxmc")
    found = recorded("model3_signal")["answers"](model)
    with np.load(STORED / "model3_signal/answers.npz") as expected:
        assert expected["scores"].shape == (30, 2)
        for name in expected:
            assert_allclose(found[name], expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", MODELS, ids=str)
def test_a_stored_model_is_written_again_with_all_that_it_held(name, tmp_path):
    jaxmc.load(STORED / name).save(tmp_path / "m")
    expected, found = members(STORED / name), members(tmp_path / "m")
    del expected["version"]
    np.testing.assert_equal({key: found[key] for key in expected}, expected)


def test_a_model_of_each_version_is_stored(tmp_path):
    jaxmc.load(STORED / "1.jaxmc").save(tmp_path / "m")
    versions = {members(STORED / name)["version"] for name in MODELS}
    assert versions == set(range(1, members(tmp_path / "m")["version"] + 1))


# Sweeps

VERDICTS = ["rate", "weights", "trial", "revealed", "recovered", "failed"]


@pytest.mark.parametrize("name", SWEEPS, ids=str)
def test_a_stored_sweep_opens_whole(name):
    trials = sweeps.load(STORED / name)
    for file, found in (("trials", trials), ("summary", sweeps.summarize(trials))):
        # A flag is empty where a method does not return it.
        flags = dict.fromkeys(found.select_dtypes("boolean"), "boolean")
        expected = pd.read_csv(STORED / name / f"{file}.csv", dtype=flags)
        assert_frame_equal(found[expected.columns], expected)
    settings = read_json(STORED / name / "settings.json")
    del settings["format"], settings["version"]
    assert {key: trials.attrs[key] for key in settings} == settings


def test_a_sweep_of_format_1_resumes_with_the_trials_that_its_release_ran(tmp_path):
    folder = shutil.copytree(STORED / "sweep1_weightings", tmp_path / "s")
    before = sweeps.load(folder)
    options = {"weights": ["uniform", "empirical"], "chunk": 8, "progress": True}
    after = sweeps.run(20, 1, [0.5, 2, 8], trials=16, folder=folder, **options)
    expected = read_json(STORED / "sweep1_weightings/sixteen_trials.json")
    assert after[VERDICTS].to_dict("list") == expected
    assert after.query("trial < 8").reset_index(drop=True).equals(before)
    assert sweeps.load(folder).equals(after) and after.attrs == before.attrs
    matrix, sample = sweeps.instance(20, 1, 2, trial=3)
    assert np.linalg.matrix_rank(matrix) == 1
    revealed = after.query("rate == 2 and trial == 3").revealed
    assert revealed.tolist() == [np.asarray(sample.observed).mean()] * 2
    versions = {read_json(STORED / x / "settings.json")["version"] for x in SWEEPS}
    today = read_json(folder / "settings.json")["version"]
    assert versions == set(range(1, today + 1)), "Store a sweep of each version."


def test_the_command_resumes_a_stored_sweep_under_its_own_settings(tmp_path, capsys):
    folder = shutil.copytree(STORED / "sweep1_weightings", tmp_path / "s")
    line = "sweep --size 20x20 --ranks 1 --rates 0.5,2,8 --weights uniform,empirical"
    words = [*line.split(), "--trials=16", "--chunk=8", f"--output={folder}"]
    assert main([*words, "--exponents=0.5"]) == 1
    assert "other settings" in capsys.readouterr().err
    assert main([*words, "--exponents=1.2"]) == 0
    expected = read_json(STORED / "sweep1_weightings/sixteen_trials.json")
    assert sweeps.load(folder)[VERDICTS].to_dict("list") == expected


@pytest.mark.slow
def test_a_sweep_of_format_2_resumes(tmp_path):
    folder = shutil.copytree(STORED / "sweep2/grid", tmp_path / "s")
    before, after = sweeps.load(folder), recorded("sweep2")["grid"](folder, trials=3)
    assert len(after) == 48
    assert_frame_equal(after.query("trial < 2").reset_index(drop=True), before)


def test_a_finished_search_of_format_2_gives_its_point_again(tmp_path):
    folder = shutil.copytree(STORED / "sweep2/adaptive", tmp_path / "s")
    points, trials = recorded("sweep2")["adaptive"](folder)
    expected = pd.read_csv(STORED / "sweep2/adaptive/points.csv")
    assert_frame_equal(points[expected.columns], expected)
    assert_frame_equal(trials, sweeps.load(STORED / "sweep2/adaptive"))
