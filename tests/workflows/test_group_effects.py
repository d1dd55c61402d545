"""What follows a fit with random effects above the subject, against the formulas of a linear mixed model."""

import math

import numpy as np
import pandas as pd
import pytest
from group_references import build_nested_design
from scipy.stats import norm

import monro as mo
from monro.frontends.source import generate_model_file
from monro.population.problem.grouping import find_levels, take_independent_units
from monro.population.workflows.criteria import compute_corrected_bic

LEVELS = {"STUDY": "sd(a|STUDY)", "SITE": "sd(a|SITE)", "ID": "sd(a)"}


@mo.model
def nested(
    TIME, X, a=mo.Normal(10, 0.7, groups={"STUDY": 2, "SITE": 1}), b=mo.Real(1), c=mo.Real(0.5), s=mo.Positive(0.5)
):
    return mo.observe.Normal(a + b * TIME + c * X, sd=s)


@pytest.fixture(scope="module")
def data():
    design = build_nested_design(6, 3, 2, [0, 1])
    design["SITE"] = "site " + design.SITE.astype(str)
    return design.assign(DV=mo.simulate(nested, design, threads=1).dv[0])


@pytest.fixture(scope="module")
def fit(data):
    return mo.fit(nested, data, threads=1, progress=False)


def compute_conditional_moments(values, data, targets, levels=tuple(LEVELS)):
    """Return the mean and the SD of the sum of the effects at `levels` for each row of `targets`, given `data`."""

    def build_covariance(first, second, names):
        return sum(values[LEVELS[x]] ** 2 * np.equal.outer(first[x].to_numpy(), second[x].to_numpy()) for x in names)

    covariance = build_covariance(data, data, LEVELS) + values["s"] ** 2 * np.eye(len(data))
    cross = build_covariance(targets, data, levels)
    weights = np.linalg.solve(covariance, cross.T).T
    variances = sum(values[LEVELS[x]] ** 2 for x in levels) - (weights * cross).sum(axis=1)
    return weights @ (data.DV - compute_means(values, data)), np.sqrt(variances)


def compute_means(values, rows):
    return (values["a"] + values["b"] * rows.TIME + values["c"] * rows.X).to_numpy()


def test_estimated_effects_are_the_best_linear_predictors(fit, data):
    for level in ("STUDY", "SITE"):
        rows = data.drop_duplicates(level)
        table = fit.groups[level].loc[rows[level].astype(str)]
        expected = compute_conditional_moments(fit.values, data, rows, [level])
        np.testing.assert_allclose(table[["mean(a)", "sd(a)"]].T, expected, atol=1e-6)
    totals = compute_conditional_moments(fit.values, data, rows, ["STUDY", "SITE"])[0]
    np.testing.assert_allclose(table.a, fit.values["a"] + totals)
    rows, subjects = data.drop_duplicates("ID"), mo.subjects(fit)
    np.testing.assert_allclose(subjects.a, fit.values["a"] + compute_conditional_moments(fit.values, data, rows)[0])
    expected = compute_conditional_moments(fit.values, data, rows, ["ID"])
    np.testing.assert_allclose(subjects[["mean(a)", "sd(a)"]].T, expected, atol=1e-6)


def test_individual_predictions_and_draws_include_the_group_effects(fit, data):
    table, means = mo.residuals(fit, replicates=100, threads=1), compute_means(fit.values, data)
    effects, sds = compute_conditional_moments(fit.values, data, data)
    np.testing.assert_allclose(table.PRED, means)
    np.testing.assert_allclose(table.IPRED, means + effects)
    draws = mo.conditional_draws(fit, 1000, threads=1).a.groupby("ID", sort=False)
    np.testing.assert_allclose(draws.mean(), fit.values["a"] + effects[::2], atol=0.05)
    np.testing.assert_allclose(draws.std(), sds[::2], rtol=0.1)


def test_forecast_uses_what_the_fit_knows_of_each_group(fit, data):
    known = data[data.ID == 0]
    cases = [
        known,
        known.assign(ID=1000, DV=known.DV + 1),
        known.assign(ID=1001, DV=np.nan),
        known.assign(ID=1002, SITE="new", DV=np.nan),
        known.assign(ID=1003, SITE="newer", STUDY=99, DV=np.nan),
    ]
    table = mo.forecast(fit, pd.concat(cases), draws=20_000, threads=1)
    for rows in cases:
        given = pd.concat([data, rows.dropna()]) if rows is not known else data
        effects, sds = compute_conditional_moments(fit.values, given, rows)
        expected = compute_means(fit.values, rows) + effects + np.outer(norm.ppf([0.05, 0.5, 0.95]), sds)
        result = table[str(rows.ID.iloc[0]) == table.ID][["LOW", "IPRED", "HIGH"]].T
        np.testing.assert_allclose(result, expected, atol=0.05 * sds[0])


def test_forecast_without_the_group_columns_takes_new_groups(fit, data):
    rows = data[data.ID == 0].assign(DV=np.nan)
    table = mo.forecast(fit, rows.drop(columns=["SITE", "STUDY"]), draws=20_000, threads=1)
    sd = np.linalg.norm([fit.values[label] for label in LEVELS.values()])
    np.testing.assert_allclose(table.HIGH, compute_means(fit.values, rows) + norm.ppf(0.95) * sd, atol=0.05 * sd)


def test_simulation_draws_once_for_each_group(data):
    rows = data.drop_duplicates("ID")
    inputs = mo.simulate(nested, rows, replicates=4000, threads=1).individuals.a.to_numpy().reshape(4000, -1)
    expected = sum(nested.starts[label] ** 2 * np.equal.outer(*[rows[x].to_numpy()] * 2) for x, label in LEVELS.items())
    np.testing.assert_allclose(np.cov(inputs.T), expected, atol=0.45)
    assert (mo.simulate(nested, rows, variability=False).individuals.a == 10).all()


def test_fit_recovers_the_simulated_parameters():
    simulated = mo.simulate(nested, build_nested_design(60, 4, 3, [0, 1]), threads=1).dataset()
    fit = mo.fit(nested.starting_at({"a": 0, "sd(a|STUDY)": 0.3, "sd(a|SITE)": 3}), simulated, threads=1)
    assert all(abs(x.value - nested.starts[label]) < 3 * x.se for label, x in fit.estimates.items())


def test_saved_fit_and_written_model_keep_the_groups(fit, tmp_path):
    fit.save(tmp_path / "nested.fit")
    loaded = mo.load(tmp_path / "nested.fit")
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.groups["SITE"], fit.groups["SITE"])
    pd.testing.assert_frame_equal(loaded.individuals, fit.individuals)
    model = fit.fitted_model.fixing(["sd(a|SITE)"])
    (tmp_path / "written.py").write_text(generate_model_file(model).text)
    assert mo.load_model(tmp_path / "written.py").parameters == model.parameters


def test_bootstrap_resamples_whole_studies(fit, data):
    resample = take_independent_units(nested, fit.data, np.array([2, 2, 5]))
    assert [len(level.labels) for level in find_levels(nested, resample)] == [3, 9]
    assert len(resample) == 2 * (data.STUDY == 2).sum() + (data.STUDY == 5).sum()
    # Resampling subjects would keep every study, and give a far smaller error.
    result = mo.bootstrap(fit, 5, workers=1, progress=False)
    assert result.estimates["a"]["se"] > 0.5 * fit.estimates["a"].se


def test_corrected_bic_takes_the_size_of_each_level(fit):
    # In turn: a and sd(a|STUDY); c and sd(a|SITE); sd(a); b and s.
    penalty = 2 * math.log(6) + 2 * math.log(18) + math.log(fit.subjects) + 2 * math.log(fit.observations)
    assert compute_corrected_bic(fit) == pytest.approx(fit.minus_2_log_likelihood + penalty)
