"""Multiple imputation, discrete fills, and categories."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxmc
from jaxmc._cli import main
from jaxmc.sklearn import LowRankImputer

pytestmark = pytest.mark.filterwarnings("ignore:.*undetermined")


def regression(seed, count):
    """y = x + noise. Where y is high, x is more often missing."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    y = x + rng.normal(size=count)
    x[rng.random(count) < 1 / (1 + np.exp(1 - y / y.std()))] = np.nan
    return np.c_[x, y]


def test_rubins_intervals_cover_a_slope():
    """The benchmark has more simulations, and more draws."""
    scores = []
    for seed in range(60):
        fits = [
            scipy.stats.linregress(*x.T)
            for x in jaxmc.impute(regression(seed, 120), 8, seed)
        ]
        slopes, within = [x.slope for x in fits], np.mean([x.stderr**2 for x in fits])
        total = within + (1 + 1 / 8) * np.var(slopes, ddof=1)
        scores.append((np.mean(slopes) - 1) / total**0.5)
    assert abs(np.mean(scores)) < 0.4 and 0.8 < np.std(scores) < 1.25


def test_draws_carry_the_uncertainty_of_the_parameters():
    """With k of n values seen, the mean's posterior variance is (1/k − 1/n) σ².

    The noise alone would give (n − k)/n² σ², which is an eighth of that.
    """
    table = np.random.default_rng(0).normal(size=(480, 1))
    table = np.c_[table, np.random.default_rng(1).normal(size=480)]
    table[60:, 0] = np.nan
    means = [x[:, 0].mean() for x in jaxmc.impute(table, 150)]
    expected = (1 / 60 - 1 / 480) * np.nanvar(table[:, 0])
    assert np.var(means) == pytest.approx(expected, rel=0.3)


def test_draws_repeat_keep_observed_cells_and_follow_a_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    frame = pd.DataFrame(
        {"x": x, "y": x**2 + 0.1 * rng.normal(size=400), "id": range(400)}
    )
    frame = frame.astype({"id": str}).assign(y=frame.y.mask(frame.index % 4 == 0))
    draws = jaxmc.impute(frame, 3, seed=1)
    assert draws[0].equals(jaxmc.impute(frame, 1, seed=1)[0])
    assert not draws[0].equals(draws[1]) and not draws[0].equals(
        jaxmc.impute(frame, 1)[0]
    )
    for drawn in draws:
        assert drawn.mask(frame.isna()).equals(frame)
        assert 0.08 < np.std((drawn.y - x**2)[::4]) < 0.5
    with pytest.raises(ValueError, match="draws"):
        jaxmc.impute(frame, 0)


def test_a_convex_model_is_drawn_from_too():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 30))
    holes = rng.random(truth.shape) < 0.2
    table = np.where(holes, np.nan, truth + 0.5 * rng.normal(size=truth.shape))
    draws = np.array(jaxmc.impute(table, 5, method="weighted", scale=False, folds=2))
    assert np.array_equal(draws[0][~holes], table[~holes])
    assert 0.5 < np.sqrt(draws.var(0, ddof=1)[holes].mean()) < 0.9
    assert np.std((draws.mean(0) - truth)[holes]) < 0.5


def test_the_imputer_samples_its_posterior():
    table = regression(0, 400)
    holes = np.isnan(table)
    one, again, other = (
        LowRankImputer(sample_posterior=True, random_state=k).fit_transform(table)
        for k in (0, 0, 1)
    )
    assert np.array_equal(one, again) and np.array_equal(one == other, ~holes)
    # Given y, x has a variance of a half.
    errors = [(x[:, 0] - table[:, 1] / 2)[holes[:, 0]] for x in (one, other)]
    assert np.var(errors) == pytest.approx(0.5, rel=0.3)


def survey(count=300):
    """The whole frame, and one with holes."""
    rng = np.random.default_rng(0)
    group, z = rng.integers(3, size=count), rng.normal(size=count)
    full = pd.DataFrame(
        {
            "size": np.array([0, 5, -5])[group] + rng.normal(size=count),
            "z": z,
            "visits": pd.array(rng.poisson(np.exp(z)), "Int64"),
            "grade": np.clip(np.round(3 + 2 * z), 1, 5),
            "rare": np.where(z + rng.normal(size=count) > 1.8, 2.5, -0.1),
            "region": pd.Categorical(np.array(["north", "south", "west"])[group]),
            "member": pd.array(z > 0, "boolean"),
        }
    )
    return full, full.mask(rng.random(full.shape) < 0.2)


FULL, HOLED = survey()


@pytest.mark.filterwarnings("ignore:The holes of column.*'member'")
def test_text_categories_inform_the_numbers_and_stay_as_they_are():
    is_told = HOLED["size"].isna() & HOLED.region.notna()
    model = jaxmc.fit(HOLED)
    filled, blind = model.transform(HOLED), jaxmc.complete(HOLED, categories=False)
    assert filled["size"].sub(FULL["size"])[is_told].std() < 1.3
    assert blind["size"].sub(FULL["size"])[is_told].std() > 3
    assert model.report.categories == ("region", "member")
    assert filled[["region", "member"]].equals(HOLED[["region", "member"]])
    unseen = model.transform(HOLED.assign(region="east"))["size"]
    assert_allclose(unseen, model.transform(HOLED.drop(columns="region"))["size"])


def test_discrete_fills_are_valid_and_keep_their_types():
    model = jaxmc.fit(HOLED, discrete=True)
    low, high = model.transform_interval(HOLED)
    filled = model.transform(HOLED)
    for table in (filled, *jaxmc.impute(HOLED, 2, discrete=True)):
        assert table.dtypes.equals(FULL.dtypes) and table.notna().all(axis=None)
        assert table.mask(HOLED.isna()).equals(HOLED)
        assert (
            table.grade.isin(range(1, 6)).all() and table.rare.isin([2.5, -0.1]).all()
        )
        assert table.visits.min() == 0 and (table.z % 1 != 0).all()
    for name in ("region", "member"):
        assert (filled[name] == FULL[name])[HOLED[name].isna()].mean() > 0.75
    assert ((low.grade <= filled.grade) & (filled.grade <= high.grade)).all()
    assert low.grade.isin(range(1, 6)).all() and high.grade.isin(range(1, 6)).all()


def test_drawn_levels_keep_their_shares():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "rare": rng.random(2000) < 0.1})
    frame = frame.astype(float).assign(kind=rng.choice(["a", "b"], 2000, p=[0.1, 0.9]))
    frame.loc[::2, ["rare", "kind"]] = None
    drawn = pd.concat(jaxmc.impute(frame, 10, discrete=True))
    assert drawn.rare.mean() == pytest.approx(frame.rare.mean(), abs=0.01)
    assert (drawn.kind == "a").mean() == pytest.approx(
        (frame.kind == "a").sum() / 1000, abs=0.01
    )


def test_numbers_that_are_named_as_categories_get_a_level_and_no_mean():
    codes = HOLED.region.map({"north": 10, "south": 20, "west": 70}).astype(float)
    table = np.c_[HOLED["size"], HOLED.z, codes]
    filled = jaxmc.complete(table, categories=[2])
    assert filled.dtype == float and set(filled[:, 2]) == {10, 20, 70}
    assert np.array_equal(filled, LowRankImputer(categories=[2]).fit_transform(table))
    with pytest.raises(ValueError, match="names 3, which is no column"):
        jaxmc.complete(table, categories=[3])
    with pytest.raises(ValueError, match="Gaussian method, which does not take lam"):
        jaxmc.complete(table, categories=[2], lam=1)


def test_columns_of_other_objects_pass_through():
    others = {"lists": [[1, 2], [3]] * 150, "empty": pd.array([None] * 300, "string")}
    frame = HOLED.assign(**others, day=pd.Timestamp("2020-01-01"))
    model = jaxmc.fit(frame)
    with pytest.warns(RuntimeWarning, match="'empty' are not filled"):
        assert model.transform(frame).iloc[:, -3:].equals(frame.iloc[:, -3:])
    assert model.report.categories == ("region", "member")


def test_a_level_in_another_letter_case_is_the_same_level():
    typed = HOLED.astype({"region": object})
    typed.loc[:20, "region"] = typed.region[:21].str.upper() + " "
    found, expected = (jaxmc.complete(x, discrete=True) for x in (typed, HOLED))
    assert_allclose(found["size"], expected["size"])
    assert found.region[21:].tolist() == expected.region[21:].tolist()


def test_a_category_that_no_new_row_has_stays_a_category():
    row = HOLED.dropna().head(1).assign(size=5.0, region=np.nan)
    assert jaxmc.fit(HOLED, discrete=True).transform(row).region.item() == "south"
    with pytest.warns(RuntimeWarning, match="'region' are not filled"):
        assert jaxmc.fit(HOLED).transform(row).region.isna().all()


def test_each_column_keeps_to_its_own_values_and_its_type():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 1)) + rng.normal(size=(200, 5)) / 2
    table = np.c_[np.clip(3 + z[:, :4], 1, 5).round(), z[:, 4] > 0]
    table[rng.random(table.shape) < 0.2] = np.nan
    assert set(np.array(jaxmc.impute(table, 5, discrete=True))[..., 4].flat) == {0, 1}
    frame = pd.DataFrame({"x": np.arange(0.0, 300, 5)})
    frame["byte"] = frame.x.where(frame.x < 256).astype("UInt8")
    assert jaxmc.complete(frame, discrete=True).byte.iloc[-1] == 295


def test_an_empty_column_varies_between_draws():
    table = np.c_[regression(0, 50), np.full(50, np.nan)]
    assert np.std(jaxmc.impute(table, 10, scale=False), axis=0)[:, 2].min() > 0.1


@pytest.mark.parametrize(
    "options", [{"discrete": ["a"]}, {"seed": None}, {"categories": np.int64(5)}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxmc.impute(regression(0, 50), **options)


def test_the_command_keeps_the_types_and_places_of_categories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HOLED.to_parquet("in.parquet")
    assert (
        main(
            ["complete", "in.parquet", "--discrete", "--save", "m", "-o", "out.parquet"]
        )
        == 0
    )
    member = pd.read_parquet("out.parquet").member
    assert member.dtype.kind == "b" and member.notna().all()
    HOLED.dropna().head(1).assign(size=5.0, region=None).to_csv("new.csv", index=False)
    assert main(["complete", "new.csv", "--model", "m", "-o", "out.csv"]) == 0
    assert pd.read_csv("out.csv").region.item() == "south"
    HOLED.iloc[:, :4].dropna(how="all").to_csv("bare.csv", index=False, header=False)
    for flags in ("--categories 4 --save m -o a.csv", "--model m -o b.csv"):
        assert main(f"complete bare.csv --no-header {flags}".split()) == 0
    assert pd.read_csv("a.csv").equals(pd.read_csv("b.csv"))


def test_text_that_cannot_be_filled_is_named():
    names = pd.Series([None, *(f"name {k}" for k in range(299))])
    with pytest.warns(RuntimeWarning, match="holes of column 'name' are not filled"):
        assert jaxmc.complete(HOLED.assign(name=names), discrete=True).name.equals(
            names
        )


def test_the_command_writes_draws_and_levels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    HOLED.to_csv("in.csv", index=False, na_rep="NA")
    flags = "--discrete --categories grade --draws 10 --seed 3 --save model -o out.csv"
    assert main(f"complete in.csv {flags}".split()) == 0
    assert main(["complete", "in.csv", "--model", "model", "-o", "again.csv"]) == 0
    read, options = pd.read_csv("in.csv"), {"discrete": True, "categories": ["grade"]}
    expected = (
        jaxmc.complete(read, seed=3, **options),
        jaxmc.impute(read, 10, 3, **options)[8],
    )
    for name, frame in zip(("out", "out.draw09"), expected, strict=True):
        found = pd.read_csv(f"{name}.csv")
        pd.testing.assert_frame_equal(found, frame, check_dtype=False)
    assert pd.read_csv("again.csv").equals(pd.read_csv("out.csv"))
    for flags in (
        "--draws 2",
        "--draws 0 -o x.csv",
        "--draws 2 --model model -o x.csv",
    ):
        assert main(f"complete in.csv {flags}".split()) == 1
        assert "--draws" in capsys.readouterr().err
