"""What users stored with a release opens, whole, in every later one.

| format | version | released at | in stored/ |
| --- | --- | --- | --- |
| jaxmc-model | 1 | 3dda71b | 1.jaxmc, model1 |
| jaxmc-model | 2 | 67d1ec2 | model2, model2_release |
| jaxmc-model | 3 | 7613b16 | model3, model3_signal |
| jaxmc-model | 4 | version 0.2.0 | model4 |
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


def test_models_of_format_4_open_whole():
    models = (jaxmc.load(STORED / f"model4/{x}.jaxmc") for x in ("table", "ratings"))
    found = recorded("model4")["answers"](*models)
    for name, frame in zip(("cells", "lists"), found, strict=True):
        expected = pd.read_csv(STORED / f"model4/{name}.csv")
        assert_frame_equal(frame, expected, check_dtype=False, rtol=1e-5)


def test_a_model_of_format_3_keeps_its_noise_level_and_components():
    model = jaxmc.load(STORED / "model3_signal/model.jaxmc")
    found = recorded("model3_signal")["answers"](model)
    with np.load(STORED / "model3_signal/answers.npz") as expected:
        assert expected["scores"].shape == (30, 2)
        for name in expected:
            assert_allclose(found[name], expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", MODELS, ids=str)
def test_a_stored_model_is_written_again_with_all_that_it_held(name, tmp_path):
    jaxmc.load(STORED / name).save(tmp_path / "m", rows=True)
    held, found = members(STORED / name), members(tmp_path / "m")
    dead = {"version", "units.floor"}
    if held.get(("report", "method")) == "gaussian":
        dead |= {"penalty.flat", "penalty.slope", "penalty.offset"}
    expected = {key: x for key, x in held.items() if key not in dead}
    np.testing.assert_equal({key: found[key] for key in expected}, expected)


def test_old_ratings_still_rank_by_estimate_and_can_rank_by_choice(tmp_path):
    old = jaxmc.load(STORED / "model1/ratings.jaxmc")
    old.save(tmp_path / "m")
    for model in (old, jaxmc.load(tmp_path / "m")):
        assert model.top_k("007").equals(old.top_k("007", by="estimate"))
        assert model.top_k("007", by="choice").equals(old.top_k("007", by="choice"))


def private_table():
    """97 rows, a length that nothing else has, of which one is empty and one thin."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(97, 2)) @ rng.normal(size=(2, 8))
    values = np.where(rng.random((97, 8)) < 0.15, np.nan, rng.normal(values, 0.1))
    values[0], values[1] = np.nan, [0.5, *[np.nan] * 7]
    ids = [f"secret {k}" for k in range(97)]
    features = pd.DataFrame({"age": rng.normal(size=97)}, ids)
    return pd.DataFrame(values, ids, list("abcdefgh")), features


@pytest.mark.filterwarnings("ignore:.*undetermined:RuntimeWarning")
@pytest.mark.parametrize("kind", ["gaussian", "weighted", "pattern", "features"])
def test_a_table_is_saved_without_its_rows_and_fills_alike(kind, tmp_path):
    table, features = private_table()
    given = {"row_features": features} if kind == "features" else {}
    model = jaxmc.fit(table, **(given or {"method": kind}))
    assert model.report.empty_rows and model.report.thin_rows
    model.save(path := tmp_path / "m")
    assert b"secret" not in path.read_bytes()
    # The ends of a column's range are values, but not those of any one row.
    inner = table.where((table > table.min()) & (table < table.max()))[2:].stack()
    for name, x in members(path).items():
        if isinstance(x, np.ndarray):
            assert not {97, 98} & set(x.shape), name
            assert not np.isin(inner.dropna(), x).any(), name

    loaded = jaxmc.load(path)
    for rows in (table, table[::-3] + 1):
        found, expected = (
            [m.transform(rows, **given), *m.transform_interval(rows, **given)]
            for m in (loaded, model)
        )
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    found, expected = loaded.components(), model.components()
    assert found.scores.empty and expected.scores.shape == (97, 2)
    for name in set(found._fields) - {"scores"}:
        assert_allclose(getattr(found, name), getattr(expected, name), err_msg=name)
    for ask in (lambda: loaded.predict("secret 5", "a"), lambda: loaded.top_k("x")):
        with pytest.raises(ValueError, match="saved without .* rows=True"):
            ask()

    model.save(path, rows=True)
    pair = table.index[2:], "a"
    assert np.array_equal(jaxmc.load(path).predict(*pair), model.predict(*pair))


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


def test_a_stored_sweep_resumes_once_its_plugin_is_renamed_in_both_files(tmp_path):
    """That is the way on for a user's function that had a built-in's name."""

    def count(key, matrix, sample, weights, rank):
        return {"cells": sample.observed.sum()}

    def rename(old, new):
        for path in (tmp_path / "settings.json", tmp_path / "trials.csv"):
            path.write_text(path.read_text().replace(old, new))

    before = sweeps.run(20, 1, 1, trials=2, method={"mine": count}, folder=tmp_path)
    rename("mine", "bounded")
    assert sweeps.load(tmp_path).cells.equals(before.cells)
    rename("bounded", "yours")
    after = sweeps.run(20, 1, 1, trials=3, method={"yours": count}, folder=tmp_path)
    assert len(after) == 3 and after.cells[:2].equals(before.cells)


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
