import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import monro as mo


@mo.model(correlated={("cl", "v"): 0.6})
def bolus(cl=mo.LogNormal(1, sd=0.3), v=mo.LogNormal(10, sd=0.2), b=mo.Positive(0.1)):
    return mo.observe.LogNormal(mo.pk(cl=cl, v=v), sd=b)


@mo.model
def random_intercept(m=mo.Normal(5, sd=2), a=mo.Positive(1)):
    return mo.observe.Normal(m, sd=a)


def predict_typical_subject(design):
    return mo.simulate(bolus, design, residual=False, variability=False).table.DV.to_numpy()


@pytest.fixture(scope="module")
def fit():
    design = mo.regimen(100, times=[1, 4, 12, 24], WT=np.linspace(50, 89, 40), SEX=["f", "m"] * 20)
    return mo.fit(bolus, mo.simulate(bolus, design).dataset(), starts=0, progress=False)


def test_regimen_predictions_match_closed_forms():
    decay = np.exp(-1.2)
    actual = predict_typical_subject(mo.regimen(100, every=12, times=[0, 12, 13, 24]))
    np.testing.assert_allclose(actual, 10 * np.array([1, decay, (1 + decay) * np.exp(-0.1), (1 + decay) * decay]))
    actual = predict_typical_subject(mo.regimen(100, every=12, steady=True, times=[0, 12, 24]))
    np.testing.assert_allclose(actual, 10 / (1 - decay) * np.array([1, decay, decay]))
    np.testing.assert_allclose(
        predict_typical_subject(mo.regimen([200, 50], at=[0, 2], times=[12])), 20 * decay + 5 * np.exp(-1)
    )
    np.testing.assert_allclose(predict_typical_subject(mo.regimen(100, duration=2, times=[2])), 50 * (1 - np.exp(-0.2)))
    np.testing.assert_allclose(predict_typical_subject(mo.regimen(2, per="WT", WT=[50, 80], times=[0])), [10, 16])


@pytest.mark.parametrize(("column", "values"), [("DOSE", [1, 2]), ("ARM", [50, 200])])
def test_regimen_does_not_copy_dose_columns_from_like(column, values):
    original_data = {"ID": [1, 2], "TIME": [0, 0], "AMT": [50, 200], "WT": [50, 200], column: values}
    design = mo.regimen(100, times=[1], like=original_data)
    assert design.covariate("WT").tolist() == [50, 50, 200, 200]
    with pytest.raises(mo.DataError, match=f"--covariate {column}=VALUE"):
        design.covariate(column)
    assert set(mo.regimen(100, times=[1], like=original_data, **{column: 7}).covariate(column)) == {7}


def test_resampled_subjects_retain_joint_covariates(fit):
    table = mo.simulate(fit, mo.regimen(1, times=[1], like=fit, subjects=300)).table
    assert len(table) == 300 and table.WT.nunique() > 30
    assert ((table.WT % 2 == 0) == (table.SEX == "f")).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dose": -1}, "not negative"),
        ({"dose": 1, "doses": 3}, "every="),
        ({"dose": 1, "steady": True}, "every="),
        ({"every": 12}, "dose="),
        ({"dose": [1, 2], "at": [0, 1, 2]}, "2 amounts"),
        ({"dose": 1, "per": "WT"}, "not a covariate"),
        ({"WT": [1, 2], "subjects": 3}, "disagree"),
        ({"AMT": 5}, "cannot be a covariate"),
        ({"subjects": 10**9}, "more than"),
    ],
)
def test_invalid_regimen_raises_input_error(options, message):
    with pytest.raises(mo.InputError, match=message):
        mo.regimen(times=[1], **options)


def test_individual_parameters_match_population_moments():
    log_parameters = np.log(mo.simulate(bolus, mo.regimen(1, times=[1], subjects=20_000)).individuals)
    np.testing.assert_allclose(log_parameters.mean(), np.log([1, 10]), atol=0.008)
    np.testing.assert_allclose(log_parameters.cov(), [[0.09, 0.036], [0.036, 0.04]], rtol=0.05)


def test_occasion_effects_give_block_covariance():
    @mo.model
    def with_occasions(m=mo.Normal(0, sd=1, between={"OCC": 2})):
        return m

    subject_count = 5000
    data = {
        "ID": np.repeat(range(subject_count), 3),
        "TIME": [1, 2, 3] * subject_count,
        "OCC": [1, 1, 2] * subject_count,
    }
    values = mo.simulate(with_occasions, data).dv.reshape(subject_count, 3)
    np.testing.assert_allclose(np.cov(values.T), [[5, 5, 1], [5, 5, 1], [1, 1, 5]], atol=0.3)


def test_simulation_is_independent_of_thread_and_replicate_count(fit):
    design = mo.regimen(100, times=range(30), subjects=300)
    one_thread, two_threads, five_threads = (
        mo.simulate(fit, design, replicates=40, seed=7, threads=thread_count).dv for thread_count in (1, 2, 5)
    )
    assert one_thread.tobytes() == two_threads.tobytes() == five_threads.tobytes()
    np.testing.assert_allclose(mo.simulate(fit, design, seed=7).dv, one_thread[:1], rtol=1e-12)
    assert not np.isin(mo.simulate(fit, design, seed=8).dv, one_thread).any()


def test_parameter_uncertainty_matches_standard_errors(fit):
    simulation = mo.simulate(fit, mo.regimen(100, times=[0]), replicates=600, uncertainty=True, variability=False)
    np.testing.assert_allclose(simulation.parameters.std(), fit.table.se[simulation.parameters.columns], rtol=0.12)
    np.testing.assert_allclose(simulation.ipred[:, 0], 100 / simulation.parameters.v)
    with pytest.raises(mo.InputError, match="comes from a fit"):
        mo.simulate(bolus, fit.data, uncertainty=True)


def test_summary_percentiles_match_lognormal_quantiles_by_group():
    design = mo.regimen(1, per="WT", WT=[100, 20] * 500, times=[0, 5])
    table = mo.simulate(bolus, design, replicates=20, residual=False).summary(by="WT")
    at_time_zero = table[table.TIME == 0].set_index("WT")[["P5", "P50", "P95"]]
    expected_ratios = np.exp(0.2 * stats.norm.ppf([0.05, 0.5, 0.95]))
    np.testing.assert_allclose(at_time_zero.loc[["20", "100"]], np.outer([2, 10], expected_ratios), rtol=0.015)


def test_forecast_matches_conjugate_posterior():
    data = {"ID": ["a"] * 3 + ["new"], "TIME": [1, 2, 3, 1], "DV": [8, 9, 7, None]}
    table = mo.forecast(random_intercept, data, times=[10], draws=20_000).query("TIME == 10").set_index("ID")
    for subject_id, mean, variance in (("a", (24 + 5 / 4) / 3.25, 1 / 3.25), ("new", 5, 4)):
        posterior, predictive = stats.norm(mean, variance**0.5), stats.norm(mean, (variance + 1) ** 0.5)
        expected = [mean, *posterior.interval(0.9), *predictive.interval(0.9)]
        actual = table.loc[subject_id, ["IPRED", "LOW", "HIGH", "DV_LOW", "DV_HIGH"]].astype(float)
        np.testing.assert_allclose(actual, expected, atol=0.05 * predictive.std())


def test_forecast_intervals_have_nominal_coverage():
    simulation = mo.simulate(bolus, mo.regimen(100, every=12, doses=3, times=[1, 11, 35], subjects=1000))
    records = simulation.records()
    early_records = records.assign(DV=records.DV.where(records.TIME < 12)).drop(columns="MDV")
    forecast = mo.forecast(bolus, early_records, draws=400).query("TIME == 35").reset_index()
    actual = simulation.table.query("TIME == 35").reset_index()
    assert actual.IPRED.between(forecast.LOW, forecast.HIGH).mean() == pytest.approx(0.9, abs=0.03)
    assert actual.DV.between(forecast.DV_LOW, forecast.DV_HIGH).mean() == pytest.approx(0.9, abs=0.03)


def test_simulate_and_forecast_commands_write_csv_and_reject_invalid_options(run_cli, fit, tmp_path):
    fit.save(fit_path := tmp_path / "run.fit")
    regimen_options = ["--dose", 2, "--per", "WT", "--covariate", "WT=50", "--times", "0:2:1", "--subjects", 1]
    result = run_cli(
        "simulate", fit_path, *regimen_options, "--no-residual", "--no-variability", "--set", "cl=1", "--set", "v=10"
    )
    np.testing.assert_allclose(pd.read_csv(io.StringIO(result.stdout)).DV, 10 * np.exp([0, -0.1, -0.2]))
    assert len(pd.read_csv(io.StringIO(run_cli("simulate", fit_path, "--replicates", 3).stdout))) == 3 * 160
    data_path = tmp_path / "new.csv"
    assert run_cli("simulate", fit_path, "--records", "--seed", 4, "--out", data_path).exit_code == 0
    np.testing.assert_allclose(mo.read(data_path).dv, mo.simulate(fit, seed=4).dataset().dv, rtol=1e-14)
    table = pd.read_csv(io.StringIO(run_cli("forecast", fit_path, data_path, "--times", "48", "--draws", 100).stdout))
    assert len(table) == 200 and (table.LOW < table.HIGH).all()
    for invalid_options in (
        ["--dose", 1],
        ["--times", "3:1:1"],
        ["--replicates", 0],
        ["--out", fit_path],
        ["--lloq", "LOQ"],
    ):
        result = run_cli("simulate", fit_path, *invalid_options)
        assert result.exit_code == 2 and result.stderr.startswith("Error") and not result.stdout


def test_chunked_forecast_matches_individual_posteriors(monkeypatch):
    """Some chunks have no observation, and some have no sample row."""
    monkeypatch.setattr("monro.population.simulation.forecast._CHUNK_VALUE_COUNT", 20_000)

    @mo.model
    def decay(v=mo.LogNormal(10, sd=0.4), b=mo.Positive(0.2)):
        return mo.observe.LogNormal(mo.pk(cl=0.1 * v, v=v), sd=b)

    rows, expected = [], []
    for subject in range(24):
        dose, observation_count, shift = 50.0 * (subject + 1), subject % 4 * (subject < 16), 0.5 * np.sin(subject)
        times = np.arange(1, observation_count + 2) if subject < 19 or subject == 23 else []
        typical_values = dose / 10 * np.exp(-0.1 * np.array(times))
        rows.append((subject, 0, dose, None))
        rows += [
            (subject, t, 0, y * np.exp(shift) if t <= observation_count else None)
            for t, y in zip(times, typical_values, strict=True)
        ]
        precision = observation_count / 0.2**2 + 1 / 0.4**2
        log_quantiles = (
            observation_count * shift / 0.2**2 / precision + stats.norm.ppf([0.5, 0.05, 0.95]) / precision**0.5
        )
        expected += [np.log(y) + log_quantiles for y in typical_values]
    table = mo.forecast(decay, pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"]), draws=10_000)
    np.testing.assert_allclose(np.log(table[["IPRED", "LOW", "HIGH"]]), expected, atol=0.03)
    assert (
        table.groupby("ID")
        .apply(lambda subject_rows: (subject_rows.HIGH / subject_rows.LOW).iloc[0].round(9))
        .is_unique
    )
