"""Comparison of fits, and the multistart search for other maxima."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from workflows.linear_study import fit_model, minimise_deviance, random_intercept, random_slope, simulate_study

import monro as mo
from monro.population.workflows.constraints import fix_parameters
from monro.population.workflows.criteria import find_observation_level_parameters
from monro.population.workflows.likelihood_ratio import build_null_distribution
from monro.population.workflows.nesting import has_nested_parameters


def test_differences_p_values_and_criteria_match_exact_values():
    table = simulate_study(40, 1, slope_sd=0.25)
    models = {
        "intercept": random_intercept,
        "uncorrelated": fix_parameters(random_slope, {"corr(b0,b1)": 0}),
        "correlated": random_slope,
    }
    result = mo.compare({name: mo.fit(model, table, method="newton", threads=1) for name, model in models.items()})
    exact_deviances = {
        name: minimise_deviance(table, model.starts, dict.fromkeys(model.fixed, 0))[0] for name, model in models.items()
    }
    # The numbers of subject-level and observation-level parameters.
    for name, (subject_level_count, observation_level_count) in {
        "intercept": (2, 2),
        "uncorrelated": (4, 1),
        "correlated": (5, 1),
    }.items():
        row, parameter_count = result.table.loc[name], subject_level_count + observation_level_count
        assert row["difference"] == pytest.approx(exact_deviances[name] - exact_deviances["intercept"], abs=0.1)
        assert row["aic"] == pytest.approx(exact_deviances[name] + 2 * parameter_count, abs=0.1)
        assert row["bic"] == pytest.approx(exact_deviances[name] + parameter_count * math.log(40), abs=0.1)
        assert row["bicc"] == pytest.approx(
            exact_deviances[name] + subject_level_count * math.log(40) + observation_level_count * math.log(200),
            abs=0.1,
        )
    tail_probabilities = {
        ("intercept", "uncorrelated"): lambda x: stats.chi2.sf(x, 1) / 2,
        ("intercept", "correlated"): lambda x: stats.chi2.sf(x, [1, 2]).mean(),
        ("uncorrelated", "correlated"): lambda x: stats.chi2.sf(x, 1),
    }
    assert {(test["smaller"], test["larger"]) for test in result.tests} == set(tail_probabilities)
    for test in result.tests:
        reduced, full = test["smaller"], test["larger"]
        assert test["p"] == pytest.approx(
            tail_probabilities[reduced, full](exact_deviances[reduced] - exact_deviances[full]), rel=0.1
        )
        assert test["p_low"] < test["p"] < test["p_high"]


@given(st.integers(0, 3), st.integers(0, 2), st.floats(0.5, 9))
def test_null_distribution_matches_normal_vector_clipped_at_zero(variance_count, coefficient_count, deviance_decrease):
    @mo.model
    def full(x=mo.Normal(1), y=mo.Normal(1), z=mo.Normal(1), u=mo.Real(0), w=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(x + y + z + u + w, sd=a)

    reduced = fix_parameters(
        full, dict.fromkeys(["sd(x)", "sd(y)", "sd(z)"][:variance_count] + ["u", "w"][:coefficient_count], 0)
    )
    draws = np.random.default_rng(1).normal(size=(5, 40_000))
    statistic = (np.maximum(draws[:variance_count], 0) ** 2).sum(axis=0) + (draws[3 : 3 + coefficient_count] ** 2).sum(
        axis=0
    )
    assert build_null_distribution(reduced, full).compute_p_value(deviance_decrease) == pytest.approx(
        (statistic > deviance_decrease).mean(), abs=0.008
    )
    assert has_nested_parameters(reduced, full) == bool(variance_count + coefficient_count)


def test_non_nested_models_get_no_test(table, parent):
    assert not has_nested_parameters(random_intercept.fixing({"a": 2}), random_slope.fixing({"a": 3}))
    first, second = (
        fit_model(mo.add_covariates(random_slope, table, {"b0": name}), table) for name in ("WT", ["AGE", "SEX"])
    )
    assert mo.compare(first, second).tests == []
    (forced,) = mo.compare(first, second, nested=True).tests
    assert math.isnan(forced["p"])  # The larger model fits worse.
    unconverged = mo.compare(replace(parent, verdict="not arrived"), first)
    assert (unconverged.tests, unconverged.sound) == ([], False)


def test_nesting_requires_matching_formulas_and_fixed_values(table, parent):
    @mo.model
    def power_of_time(TIME, WT, b0=mo.Normal(10, sd=2), b1=mo.Real(1), beta=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + beta * (WT - 70) + b1 * TIME**1.1, sd=a)

    @mo.model
    def reparameterised(
        TIME, SEX=mo.Categorical("F", "M"), b0=mo.Normal(10), b1=mo.Real(1), k=mo.Positive(1), a=mo.Positive(1)
    ):
        return mo.observe.Normal(mo.where(SEX == "M", k, 1) * TIME * b1 + b0, sd=mo.sqrt(a * a))

    reduced, full = fit_model(random_intercept, table), fit_model(power_of_time, table)
    comparison = mo.compare(reduced, full)
    assert comparison.tests == []
    assert "formulas differ" in comparison.notes()[0]
    assert len(mo.compare(reduced, full, nested=True).tests) == 1
    assert len(mo.compare(reduced, fit_model(reparameterised, table)).tests) == 1
    assert not has_nested_parameters(random_intercept, random_slope.fixing({"sd(b1)": 0.5}))
    weight_model = mo.add_covariates(random_slope, table, {"b0": "WT"})
    constrained = mo.add_covariates(weight_model.fixing({"beta_b0_WT": 0.2}), table, {"b1": "SEX"})
    assert mo.compare(parent, fit_model(constrained, table)).tests == []
    assert (
        len(
            mo.compare(fit_model(weight_model.fixing({"beta_b0_WT": 0.2}), table), fit_model(weight_model, table)).tests
        )
        == 1
    )


def test_differing_covariate_values_prevent_the_test(table):
    reduced = mo.add_covariates(random_slope, table, {"b0": "WT"})
    full = fit_model(mo.add_covariates(reduced, table, {"b0": "SEX"}), table)
    assert len(mo.compare(fit_model(reduced, table), full).tests) == 1
    result = mo.compare(
        fit_model(reduced, table.assign(WT=table["WT"].where(table["ID"] != 3, 120))), full, nested=True
    )
    assert result.tests == []
    assert "different values of WT" in result.notes()[0]


def test_fits_of_different_data_are_rejected(table, parent):
    for other_table in (table.iloc[:-1], table.assign(DV=table["DV"] + (table.index == 7) * 0.01)):
        with pytest.raises(mo.InputError, match="different data"):
            mo.compare(parent, fit_model(random_slope, other_table))
    assert mo.compare(parent, fit_model(random_slope, table.drop(columns="WT"))).fits[1]["difference"] == pytest.approx(
        0, abs=0.1
    )


def test_corrected_bic_is_independent_of_algebraic_form(project_root):
    @mo.model
    def explicit_eta(
        WT,
        TIME,
        eta=mo.Normal(0, sd=0.3, fixed=True),
        typical=mo.Positive(2.7),
        slope=mo.Real(0.5),
        v=mo.Positive(31),
        ka=mo.LogNormal(1.5),
        beta_v=mo.Real(1),
        drift=mo.Real(0.01),
        a=mo.Positive(0.7),
    ):
        cl = mo.exp(mo.log(typical) + slope * mo.log(WT / 70) + eta)
        return mo.observe.Normal(mo.pk(ka=ka, cl=cl, v=v * (WT / 70) ** beta_v) * mo.exp(drift * TIME), sd=a)

    evaluation = mo.evaluate(explicit_eta, project_root / "examples/data/theophylline.csv", threads=1)
    assert find_observation_level_parameters(evaluation) == ["v", "beta_v", "drift", "a"]


def test_corrected_bic_is_independent_of_time_unit(table):
    @mo.model
    def growth(TIME, top=mo.LogNormal(20), middle=mo.Positive(2e4), width=mo.Positive(4e4), a=mo.Positive(2)):
        return mo.observe.Normal(top * mo.expit((TIME - middle) / width), sd=a)

    evaluation = mo.evaluate(growth, table.assign(TIME=table["TIME"] * 1e4), threads=1)
    assert find_observation_level_parameters(evaluation) == ["middle", "width", "a"]


def test_multistart_finds_single_maximum_of_linear_model(table, parent):
    result = mo.multistart(parent, 6, workers=1)
    assert [maximum["starts"] for maximum in result.maxima] == [[1, 2, 3, 4, 5, 6]]
    assert result.table["-2LL"].tolist() == pytest.approx(
        [minimise_deviance(table, random_slope.starts)[0]] * 6, abs=0.1
    )
    assert np.ptp([math.log(origin["a"]) for origin in result.origins]) > 1
    assert result.sound


def test_multistart_finds_higher_maximum():
    @mo.model
    def sinusoid(TIME, b0=mo.Normal(10, sd=2), frequency=mo.Fraction(2.6, high=3), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + 3 * mo.sin(frequency * TIME), sd=a)

    table = simulate_study(30, 1, slope_sd=0, slope_shift=-1)
    table["DV"] += 3 * np.sin(table["TIME"]) + 1.5 * np.sin(2.6 * table["TIME"])
    parent = mo.fit(sinusoid, table, starts=0, threads=1)
    result = mo.multistart(parent, 10, spread=30, workers=1)
    assert (parent.values["frequency"], result.better["frequency"]) == pytest.approx((2.8, 1), abs=0.25)
    assert not result.sound


def test_flip_flop_solution_is_not_reported_as_better(project_root):
    parent = mo.fit(
        project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv", threads=1
    )
    result = mo.multistart(parent, 12, spread=50, workers=1)
    (flip_flop,) = (maximum for maximum in result.maxima if maximum["mirrored"])
    assert flip_flop["values"]["ka"] == pytest.approx(parent.values["cl"] / parent.values["v"], rel=0.1)
    assert flip_flop["excess"] < -2
    assert result.better is None
