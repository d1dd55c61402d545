"""Covariate effects, target attainment and dose choice, where AUC is dose / clearance and so is log-normal."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import monro as mo


@mo.model
def bolus(
    WT,
    SEX=mo.Categorical("F", "M"),
    cl=mo.LogNormal(3, sd=0.3),
    v=mo.Positive(30),
    male=mo.Real(0.4),
    b=mo.Positive(0.1),
):
    return mo.observe.LogNormal(mo.pk(cl=cl * (WT / 70) ** 0.75 * mo.exp(SEX.effect(male)), v=v), sd=b)


WOMEN = {"covariates": {"WT": 70, "SEX": "F"}, "subjects": 2000, "threads": 1}


@pytest.fixture(scope="module")
def fit():
    design = mo.regimen(100, times=[1, 6, 12], WT=np.linspace(40, 100, 21), SEX=["F", "F", "M"] * 7)
    return mo.fit(bolus, mo.simulate(bolus, design, threads=1).dataset(), threads=1, progress=False)


def get_se(fit, label):
    return np.sqrt(fit.covariance.diagonal()[fit.free.index(label)])


def test_covariate_effects_match_the_coefficients(fit):
    effects = mo.compute_covariate_effects(fit, dose=100, every=12, reference={"WT": 70}, threads=1)
    table = effects.table.set_index(["quantity", "setting"])[["effect", "low", "high"]]
    expected = np.exp(fit.values["male"] + np.array([0, -1.96, 1.96]) * get_se(fit, "male"))
    np.testing.assert_allclose(table.loc["cl"].loc["M"], expected, rtol=0.02)
    np.testing.assert_allclose(table.loc["AUC"].loc["M"], 1 / table.loc["cl"].loc["M"].to_numpy()[[0, 2, 1]], rtol=1e-4)
    np.testing.assert_allclose(table.loc["AUC"].loc[43.0], (70 / 43) ** 0.75)
    assert effects.reference == {"WT": 70, "SEX": "F"}
    labels = [label.get_text() for label in mo.plots.forest(effects, quantities=["cl"]).axes[0].get_yticklabels()]
    assert labels == ["cl", "WT = 43", "WT = 97", "SEX = M"]


def test_attainment_matches_the_log_normal_distribution():
    options = WOMEN | {"covariates": {"WT": 70, "SEX": ["F", "M"], "MIC": 2}, "subjects": 20_000}
    result = mo.compute_attainment(bolus, "15 < AUC / MIC < 30", dose=[100, 200], every=12, by="SEX", **options)
    table = result.table.query("subgroup != 'all'")
    medians = table["dose"].to_numpy() / 3 / np.exp([0, 0.4, 0, 0.4])
    expected = stats.norm.cdf(np.log(60 / medians) / 0.3) - stats.norm.cdf(np.log(30 / medians) / 0.3)
    assert (abs(table["probability"] - expected) < 3 * table["mc_error"]).all()
    np.testing.assert_allclose(mo.plots.attainment(result).axes[2].lines[0].get_ydata(), table["probability"][1::2])


def test_attainment_command_takes_its_threshold_from_a_covariate(run_cli, tmp_path, fit):
    fit.save(tmp_path / "run.fit")
    result = run_cli(
        *("attainment", tmp_path / "run.fit", "--target", "FRACTION_ABOVE > 0.5", "--threshold", "MIC", "--by", "MIC"),
        *("--covariate", "MIC=2,3", "WT=70", "SEX=F", "--dose", 100, "--every", 12, "--threads", 1, "--json"),
    )
    cl, v, sd = (fit.values[label] for label in ("cl", "v", "sd(cl)"))
    for row, mic in zip(json.loads(result.stdout)["rows"][1:], (2, 3), strict=True):
        # The level at half of the interval is dose / (2 v sinh(6 cl / v)).
        max_clearance = v / 6 * np.arcsinh(100 / (2 * v * mic))
        assert row["probability"] == pytest.approx(stats.norm.cdf(np.log(max_clearance / cl) / sd), abs=0.02)


def test_labelled_regimens_scale_with_weight():
    regimens = {"loading": {"dose": [4, 1], "every": 12, "interval": (12, 24)}, "steady": {"dose": 2, "every": 12}}
    options = WOMEN | {"covariates": {"WT": [35, 70], "SEX": "F"}, "by": "WT", "bins": [50]}
    table = mo.compute_attainment(bolus, "CMIN > 1", regimens=regimens, per="WT", **options).table
    assert table["subgroup"].tolist() == ["all", "WT < 50", "WT >= 50"] * 2
    decays = np.exp(-12 * 0.1 * np.array([0.5, 1]) ** 0.75)
    expected = np.array([35, 70]) / 30 * [(4 * decays + 1) * decays, 2 * decays / (1 - decays)]
    np.testing.assert_allclose(table["median(CMIN)"].to_numpy().reshape(2, 3)[:, 1:], expected, rtol=0.04)


def test_attainment_interval_matches_draws_of_the_closed_form(fit):
    options = WOMEN | {"subjects": 200}
    row = mo.compute_attainment(fit, "AUC > 30", dose=100, every=12, uncertainty=True, draws=500, **options).table.iloc[
        0
    ]
    draws = np.random.default_rng(1).multivariate_normal(fit.position, fit.covariance, 50_000).T
    log_clearances, log_variances = draws[fit.free.index("cl")], draws[fit.free.index("sd(cl)")]
    probabilities = stats.norm.cdf((np.log(100 / 30) - log_clearances) / np.exp(log_variances / 2))
    np.testing.assert_allclose([row["low"], row["high"]], np.quantile(probabilities, [0.025, 0.975]), atol=0.03)


def test_chosen_doses_match_closed_forms():
    window = mo.choose_dose(bolus, "20 < 24 * CAVG < 45", dose_range=(1, 1000), every=[12, 24], **WOMEN)
    assert window.every == 24  # Both intervals are equally good.
    np.testing.assert_allclose(window.table["dose"], [45, 90], rtol=0.01)
    assert window.probability == pytest.approx(2 * stats.norm.cdf(np.log(1.5) / 0.3) - 1, abs=0.002)
    assert mo.plots.dose_choice(window).axes[0].lines[2].get_xdata() == [window.dose]

    factor = np.exp(0.3 * stats.norm.ppf(0.9))
    trough = mo.choose_dose(bolus, "CMIN > 2", dose_range=(10, 5000), every=[8, 24], **WOMEN)
    np.testing.assert_allclose(trough.table["dose"], 60 * np.expm1(0.1 * factor * np.array([8, 24])), rtol=0.01)
    assert trough.every == 8 and 0.9 <= trough.probability < 0.905
    assert mo.choose_dose(bolus, "AUC < 50", dose_range=(10, 500), every=8, **WOMEN).dose == pytest.approx(
        150 / factor, abs=1
    )
    unreached = mo.choose_dose(bolus, "AUC > 50", dose=[100, 150], every=8, **WOMEN)
    assert unreached.dose == 150 and "No regimen reaches 90%." in unreached.notes()


@pytest.mark.parametrize("upper_bound", ["", " and CMAX < 9"])
def test_equivalent_targets_give_the_same_dose(upper_bound):
    options = WOMEN | {"dose_range": (1, 1000), "every": 12, "threshold": 2, "subjects": 500}
    trough, fraction = (mo.choose_dose(bolus, x + upper_bound, **options) for x in ("CMIN > 2", "FRACTION_ABOVE >= 1"))
    assert fraction.dose == pytest.approx(trough.dose, rel=0.02 * bool(upper_bound))


def test_each_subgroup_gets_its_own_dose():
    options = WOMEN | {"covariates": {"WT": 70, "SEX": ["F", "M"]}, "subjects": 400}
    choice = mo.choose_dose(bolus, "20 < AUC < 45", dose=[60, 90, 135, 200], every=24, by="SEX", **options)
    assert choice.subgroups["dose"][1:].to_dict() == {"SEX = F": 90, "SEX = M": 135}
    assert "135 every 24 for SEX = M" in choice.format_headline()


def test_subgroup_that_never_meets_the_target_gets_no_dose():
    options = WOMEN | {"covariates": {"WT": 70, "SEX": "F", "MIC": [1, 64]}, "subjects": 400, "by": "MIC"}
    choice = mo.choose_dose(bolus, "AUC / MIC > 20", dose=[50, 100], every=[12, 24], **options)
    np.testing.assert_array_equal(choice.subgroups["dose"], [100, 100, np.nan])
    assert "none for MIC = 64" in choice.format_headline() and (choice.table["dose"] == 100).all()
    assert any("AUC covers times from 12 to 24" in note for note in choice.notes())
    assert mo.plots.dose_choice(choice).axes[2].get_title() == "MIC = 64\nnone"


def test_lists_of_covariates_are_not_confounded():
    options = WOMEN | {"covariates": {"WT": 70, "SEX": ["F", "M"], "MIC": [1, 2]}, "by": "MIC"}
    table = mo.compute_attainment(bolus, "AUC > 30", dose=100, every=12, **options).table
    expected = stats.norm.cdf((np.log(100 / 90) - np.array([0, 0.4])) / 0.3).mean()
    np.testing.assert_allclose(table["probability"], expected, atol=0.04)


def test_undetermined_parameters_are_noted(fit):
    degenerate = dataclasses.replace(fit, inseparable=(("cl", "v"),), boundary=("male",))
    notes = " ".join(mo.compute_covariate_effects(degenerate, draws=50).notes())
    assert "do not determine cl, v" in notes and "treat male, on the boundary, as known" in notes


def test_patient_dose_matches_the_posterior_by_quadrature(run_cli, tmp_path, fit):
    rows = {"ID": [7] * 2, "TIME": [0, 10], "AMT": [300, 0], "DV": [None, 2.0], "WT": [70] * 2, "SEX": ["F"] * 2}
    pd.DataFrame(rows).to_csv(tmp_path / "patient.csv", index=False)
    fit.save(tmp_path / "run.fit")
    cl, v, sd, b = (fit.values[label] for label in ("cl", "v", "sd(cl)", "b"))
    clearances = cl * np.exp(np.linspace(-6, 6, 4001) * sd)
    density = stats.norm.pdf(np.log(clearances / cl), 0, sd) * stats.norm.pdf(
        np.log(2 * v / 300), -10 * clearances / v, b
    )
    cumulative = integrate.cumulative_trapezoid(density, initial=0)
    decay = np.exp(-12 * np.interp(0.9, cumulative / cumulative[-1], clearances) / v)
    result = run_cli(
        *("dose", tmp_path / "run.fit", "--target", "CMIN > 2", "--patient", tmp_path / "patient.csv", "--start", 12),
        *("--interval", 0, 12, "--range", 50, 1000, "--threads", 1, "--json"),
    )
    assert json.loads(result.stdout)["dose"] == pytest.approx(2 * v / decay - 300 * decay, rel=0.02)
    assert "Check the units" not in result.stdout
    options = {"dose": 100, "interval": (0, 12), "subjects": 100, "threads": 1}
    outlier = mo.choose_dose(fit, "CMAX > 1", patient=rows | {"DV": [None, 0.002]}, **options)
    assert "Check the units" in outlier.notes()[0]
    with pytest.raises(mo.DataError, match="would add to this dose"):
        mo.choose_dose(fit, "CMAX > 1", patient=rows | {"AMT": [300] * 2, "DV": [None] * 2}, **options)


def test_saturable_dose_is_found_below_the_doses_without_a_steady_state():
    @mo.model
    def saturable(vmax=mo.LogNormal(10, sd=0.01)):
        body = mo.state()
        mo.ode({body: -vmax * body / (1 + body)})
        return body

    def compute_probability(dose):
        """A constant infusion has the level rate / (vmax - rate)."""
        return np.diff(stats.norm.cdf(np.log(dose * np.array([21 / 20, 11 / 10]) / 10) / 0.01))[0]

    choice = mo.choose_dose(
        saturable, "10 < CAVG < 20", dose_range=(1, 100), every=1, duration=1, subjects=64, threads=1
    )
    expected = optimize.minimize_scalar(lambda dose: -compute_probability(dose), bounds=(9, 9.6)).x
    assert choice.dose == pytest.approx(expected, rel=0.005)


def test_classes_occasions_groups_and_the_dose_level_all_act():
    @mo.model
    def model(DOSE, cl=mo.LogNormal(3, sd=0.2, between={"OCC": 0.1}, groups={"SITE": 0.2}), share=mo.Fraction(0.3)):
        factor = mo.where(mo.mixture(slow=share, fast=1 - share) == "slow", 0.8, 1)
        return mo.observe.LogNormal(mo.pk(cl=cl * factor * 100 / DOSE, v=30), sd=0.1)

    # DOSE is in mg, and AMT in µg.
    rows = {"ID": [1], "TIME": [0], "AMT": [50_000], "DV": [None], "DOSE": [50], "OCC": [1], "SITE": [1]}
    options = {"dose": 200_000, "every": 12, "threads": 1}
    table = mo.compute_attainment(model, "AUC > 150000", like=rows, by="MIXCLASS", **options).table
    assert table["subjects"].tolist() == [10_000, 3000, 7000]
    slow, fast = stats.norm.sf(np.log(150 * np.array([0.8, 1]) / (400 / 3)) / 0.3)
    np.testing.assert_allclose(table["probability"][1:], [slow, fast], atol=0.025)
    assert table["probability"][0] == pytest.approx(0.3 * slow + 0.7 * fast, abs=0.01)
    with pytest.raises(mo.InputError, match="DOSE is not the AMT"):
        mo.choose_dose(model, "AUC > 1", patient=rows | {"DOSE": [150]}, **options)


def test_regimens_inherit_the_infusion_of_the_data():
    like = mo.regimen(100, rate=50, times=[1], WT=70, SEX="F")
    options = {"dose": 300, "interval": (0, 24), "subjects": 2, "threads": 1}
    assert mo.compute_attainment(bolus, "TMAX > 1", like=like, **options).table["median(TMAX)"].item() == pytest.approx(
        2
    )
    mixed = {"ID": [1, 2], "TIME": [0, 0], "AMT": [100] * 2, "DUR": [1, 0], "WT": [70] * 2, "SEX": ["F"] * 2}
    with pytest.raises(mo.InputError, match=r"durations from 0 to 1\. Give duration="):
        mo.compute_attainment(bolus, "TMAX > 1", like=mixed, **options)


def test_steady_state_is_no_default_if_clearance_changes_with_time():
    @mo.model
    def induction(TIME, cl=mo.LogNormal(3)):
        return mo.pk(cl=cl * (2 - mo.exp(-TIME / 100)), v=30)

    with pytest.raises(mo.InputError, match="depends on TIME"):
        mo.compute_attainment(induction, "AUC > 1", dose=100, every=12)


def test_steady_state_is_no_default_for_an_accumulating_response():
    @mo.model
    def growth(cl=mo.LogNormal(3)):
        return mo.tumour("exponential", baseline=50, growth=0.01, kill=0.002 * mo.pk(cl=cl, v=30))

    with pytest.raises(mo.InputError, match="accumulates over doses"):
        mo.compute_attainment(growth, "CMAX < 60", dose=100, every=12)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("__import__('os')", {}, "is not valid"),
        ("CMIN = 3", {}, "is not valid"),
        ("WT > 3", {}, "uses no exposure metric"),
        ("TIME_ABOVE > 3", {}, "needs threshold="),
        ("AUC > 3", {"every": None}, "Give every="),
        ("AUC > 3", {"covariates": {"WTT": 70}}, "Did you mean 'WT'"),
        ("AUC > 3", {"every": 1e-9, "interval": (0, 24)}, "over 100,000 doses"),
        ("AUC > 3", {"dose": range(1, 900), "subjects": 10**6}, "limit of 100,000,000 curves"),
        ("AUC > 3", {"dose": range(1, 9000), "every": range(1, 9000)}, "give from 1 to 1,000"),
        ("AUC > 3", {"uncertainty": True}, "comes from a fit"),
    ],
)
def test_invalid_requests_are_rejected(target, options, message):
    with pytest.raises(mo.InputError, match=message):
        mo.compute_attainment(bolus, target, **{"dose": 100, "every": 12} | WOMEN | options)


def test_long_regimen_is_stored_once_per_group_of_subjects():
    options = {"dose": 100, "every": 12, "threads": 1, "subjects": 500}
    options["covariates"] = {"WT": np.linspace(40, 100, 500), "SEX": "F"}
    expected = mo.compute_attainment(bolus, "AUC > 30", **options).rows[0]["median(AUC)"]
    options["interval"] = (12 * 4999, 12 * 5000)
    assert mo.compute_attainment(bolus, "AUC > 30", **options).rows[0]["median(AUC)"] == pytest.approx(expected)
    # At a fixed rate, each amount has a duration of its own.
    with pytest.raises(mo.InputError, match=r"500 subjects with 5,001 records each are more than 2,000,000"):
        regimen = {"dose": options.pop("dose"), "every": options.pop("every"), "per": "WT", "rate": 1e4}
        mo.compute_attainment(bolus, "AUC > 30", regimens={"infusion": regimen}, **options)
