"""Covariate effects, the source text that describes them, and the search."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workflows.linear_study import TIMES, fit_model, minimise_deviance, random_intercept, random_slope, simulate_study

import monro as mo
from monro.frontends.source import generate_model_file
from monro.population.workflows import refit


@mo.model(correlated={("x", "y"): 0.3})
def all_scales(
    TIME,
    WT,
    x=mo.LogNormal(2, between={"OCC": 0.1}),
    y=mo.Normal(-1, fixed_sd=True),
    z=mo.LogitNormal(0.5, low=-1, high=3),
    f=mo.Fraction(0.3),
    k=2.0,
):
    """The docstring stays first."""
    # So does this comment stay.
    Age = np.exp(0.0)
    return mo.observe.Normal(Age * x + y * TIME + z * TIME**2 + f * k * WT, sd=1)


COVARIATES = {
    "WT": [50, 70, 80, 100, 64],
    "Age (years)": [20, 30, 45, 50, 60],
    "CHANGE": [-3, -1.5, -1, 0, 7],
    "class": ['a"b', "x y", "x y", "X Y", "=1+1"],
    "FLAG": [1, 1, 0, 1, 1],
    "OCC": [1, 1, 1, 1, 1],
}


def write_and_load_model(model, directory):
    (directory / "chosen.py").write_text(generate_model_file(model).text, encoding="utf-8")
    return mo.load_model(directory / "chosen.py")


def test_predictions_match_effect_formulas():
    table = simulate_study(5, 1, **COVARIATES)
    model = mo.add_covariates(all_scales, table, {"x": ["age", "CHANGE"], "y": "class", "z": "FLAG", "f": "WT"})
    betas = [name for name in model.starts if name.startswith("beta")]
    model = model.starting_at(dict(zip(betas, [0.5, 0.1, 2, 3, 0.7, 0.02], strict=True)))
    x = 2 * (table["Age (years)"] / 45) ** 0.5 * np.exp(0.1 * (table["CHANGE"] + 1))
    y = -1 + table["class"].map({"=1+1": 2, 'a"b': 3}).fillna(0)
    z = -1 + 4 / (1 + (2.5 / 1.5) * np.exp(-0.7 * table["FLAG"]))
    f = 1 / (1 + (0.7 / 0.3) * np.exp(-0.02 * (table["WT"] - 70)))
    expected = x + y * table["TIME"] + z * table["TIME"] ** 2 + f * 2 * table["WT"]
    np.testing.assert_allclose(mo.predict(model, table)["PRED"], expected, rtol=1e-12)


@settings(max_examples=8)
@given(
    st.dictionaries(st.sampled_from("xyzfk"), st.sets(st.sampled_from(list(COVARIATES)[:5]), min_size=1), min_size=1)
)
def test_generated_source_defines_the_same_model(tmp_path, effects):
    table = simulate_study(5, 1, **COVARIATES)
    base = all_scales.fixing({"corr(x,y)": 0.123456, "sd(x|OCC)": 0.25})
    model = mo.add_covariates(base, table, {name: sorted(columns) for name, columns in effects.items()})
    loaded_model = write_and_load_model(model, tmp_path)
    assert (loaded_model.starts, loaded_model.fixed) == (model.starts, model.fixed)
    assert '):\n    """The docstring stays first."""' in str(model)
    assert "# So does this comment stay." in str(model)
    values = {name: 0.01 * index for index, name in enumerate(model.starts) if name.startswith("beta")}
    expected, actual = (mo.predict(candidate.starting_at(values), table)["PRED"] for candidate in (model, loaded_model))
    np.testing.assert_allclose(expected, actual, rtol=1e-12)


@pytest.mark.parametrize(
    "fixed",
    [{}, {"corr(x,y)": 0.9, "corr(x,z)": 0.9}, {"sd(w)": 0}, {"sd(x)": 0, "sd(x|OCC)": 1 / 7}, {"f": 3, "sd(y)": 1e-9}],
)
@pytest.mark.parametrize("on_bounds", [{}, {"f": -1, "z": 3, "w": 0, "sd(y)": 0, "sd(x|OCC)": 0, "corr(y,z)": 1}])
def test_written_model_has_exact_values(tmp_path, fixed, on_bounds):
    @mo.model(correlated=[("x", "y", "z")])
    def block(
        TIME,
        UNUSED=mo.Categorical("a", "b"),
        x=mo.LogNormal(2, between={"OCC": 0.1}),
        y=mo.Normal(-2021.123456),
        z=mo.LogitNormal(0.5, low=-1, high=3),
        w=mo.LogNormal(1, fixed_sd=True),
        f=mo.Fraction(0.3, low=-1, high=3),
    ):
        return mo.observe.Normal(x + y + z * TIME + f * w + UNUSED.effect(0), sd=1)

    table = simulate_study(5, 1, **COVARIATES)
    values = {"corr(x,y)": 0.9, "corr(x,z)": 0.9, "corr(y,z)": 0.6200001, "x": 1 / 3, "beta_y_WT": 1 / 7}
    model = mo.add_covariates(block, table, {"y": "WT"}).starting_at(values | on_bounds).fixing(fixed)
    loaded_model = write_and_load_model(model, tmp_path)
    assert (loaded_model.starts, loaded_model.fixed) == (model.starts, model.fixed)
    assert loaded_model.structure() == model.structure()


def test_coefficient_names_encode_levels(tmp_path):
    levels = {"CHANGE": [0, 0, -1, 1], "BAND": ["mid", "mid", "<65", ">65"], "SEX": ["女", "女", "男", "non-binary"]}
    table = simulate_study(4, 1, **levels | {"\N{MICRO SIGN}g": [1.5, 2, 3, 7]})
    model = mo.add_covariates(random_intercept, table, {"b0": ["CHANGE:categorical", "BAND", "SEX", "\N{MICRO SIGN}g"]})
    names = ["CHANGE_minus_1", "CHANGE_1", "BAND_below_65", "BAND_above_65", "SEX_non_binary", "SEX_男"]
    for name, subject in zip(names, [3, 4, 3, 4, 4, 3], strict=True):
        is_shifted = mo.predict(model.starting_at({f"beta_b0_{name}": 1}), table)["PRED"] != 10 + table["TIME"]
        assert set(table["ID"][is_shifted]) == {subject}
    assert write_and_load_model(model, tmp_path).starts == model.starts


def pk(time):
    return 2 * time


def test_user_helper_is_not_replaced_by_monro_function_of_same_name(table):
    @mo.model
    def uses_helper(TIME, b0=mo.Normal(10), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + pk(TIME), sd=a)

    text, undefined_names = generate_model_file(mo.add_covariates(uses_helper, table, {"b0": "WT"}))
    assert (undefined_names, "from monro import" in text) == (["pk"], False)


def test_generated_source_lists_undefined_names(table, tmp_path):
    @mo.model
    def uses_helper(b0=mo.Normal(10), a=mo.Positive(1)): return mo.observe.Normal(b0 * len(TIMES), sd=a)  # fmt: skip

    text, undefined_names = generate_model_file(mo.add_covariates(uses_helper, table, {"b0": "WT"}))
    assert undefined_names == ["TIMES"]
    assert "definitions of: TIMES" in text
    without_source = mo.add_covariates(replace(uses_helper, source=""), table, {"b0": "SEX"})
    assert "# b0 = b0 + SEX.effect(beta_b0_SEX_F)" in str(without_source)
    extended_twice = mo.add_covariates(mo.add_covariates(random_slope, table, {"b0": "SEX"}), table, {"b1": "SEX"})
    assert write_and_load_model(extended_twice, tmp_path).starts == extended_twice.starts


def test_search_selects_true_effect_with_exact_deviance_decrease(table, parent, tmp_path):
    result = mo.covariate_search(parent, ["b0", "b1"], ["WT", "SEX", "AGE"], workers=1)
    assert result.effects == [("b0", "WT")]
    beta = result.model.starts["beta_b0_WT"]
    adjusted = table.assign(DV=table["DV"] - beta * table["WT"] + beta * 70)
    exact_decrease = (
        minimise_deviance(table, random_slope.starts)[0] - minimise_deviance(adjusted, random_slope.starts)[0]
    )
    assert result.steps[0]["fall"] == pytest.approx(exact_decrease, abs=0.15)
    assert beta == pytest.approx(0.2, abs=0.08)
    result.write_model(tmp_path / "chosen.py")
    for model in (result.model, tmp_path / "chosen.py"):
        assert fit_model(model, table).minus_2_log_likelihood == pytest.approx(result.last["deviance"], abs=0.1)

    steps = result.table.reset_index()
    last_forward_tests = steps[steps["step"] == steps.loc[steps["direction"] == "forward", "step"].max()]
    assert len(last_forward_tests) + (steps["decision"] == "added").sum() == 6  # Screening excluded no candidate.
    weak_tests = last_forward_tests[last_forward_tests["fall"] < 4]
    np.testing.assert_allclose(weak_tests["screen"], weak_tests["fall"], atol=0.25, rtol=0.25)


def test_backward_elimination_removes_effects_added_at_loose_threshold(parent):
    result = mo.covariate_search(parent, {"b0": ["WT", "AGE"], "a": "SEX"}, forward=0.99, backward=0.001, workers=1)
    decisions = result.table["decision"].value_counts()
    assert (decisions["added"], decisions["removed"], result.effects) == (3, 2, [("b0", "WT")])


def test_search_is_independent_of_covariate_units(table, parent):
    deviance_decreases = [
        mo.covariate_search(fit_model(random_slope, table.assign(WT=table["WT"] * unit)), "b0", "WT", workers=1).steps[
            0
        ]["fall"]
        for unit in (1e-6, 1, 1e6)
    ]
    assert np.ptp(deviance_decreases) < 0.2


def test_time_varying_covariate_is_fitted_without_screening():
    table = simulate_study(30, 2, slope_sd=0)
    table["FED"] = np.random.default_rng(1).integers(2, size=len(table))
    table["DV"] += 1.5 * table["FED"]
    result = mo.covariate_search(fit_model(random_intercept, table), "b0", "FED", workers=1)
    assert np.isnan(result.steps[0]["screen"])
    assert result.model.starts["beta_b0_FED_1"] == pytest.approx(1.5, abs=0.5)


def test_unconverged_candidate_is_not_selected(parent, monkeypatch):
    monkeypatch.setattr(
        refit, "fit", lambda *arguments, **options: replace(mo.fit(*arguments, **options), verdict="not arrived")
    )
    result = mo.covariate_search(parent, "b0", "WT", workers=1)
    assert (result.effects, result.sound) == ([], False)
    assert "did not arrive" in result.notes()[0]


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        ({"b9": "WT"}, "no parameter 'b9'.*It has b0, b1, a"),
        ({"b0": "BMI"}, "no column 'BMI'. The covariates are: WT, SEX"),
        ({"b0": "SITE"}, r"SITE is constant \(always 1\)"),
        ({"b0": "DV"}, "not a covariate"),
        ({"b0": "WT:cubic"}, "no known form"),
        ({"b0": "SEX:linear"}, "line 2.*column SEX holds"),
        ({"b0": "RACE"}, "RACE:categorical or RACE:linear"),
        ({"b0": "RACE:power"}, "holds 0, and a power needs"),
        ({"b0": "AGE:categorical"}, "40 levels"),
        ({"b0": ["WT", "WT:power"]}, "two forms"),
        ({"b0": "GAPS"}, "empty on every row of subject 1"),
        ({}, "at least one"),
    ],
)
def test_invalid_candidates_are_rejected(table, effects, message):
    extended_table = table.assign(RACE=table["ID"] % 3, GAPS=table["WT"].where(table["ID"] > 1))
    with pytest.raises(mo.InputError, match=message):
        mo.add_covariates(random_slope, extended_table, effects)
