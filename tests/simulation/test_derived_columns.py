"""Columns that are computed from earlier DVs: their detection, and sequential simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import monro as mo
from monro.population.simulation.history_detection import detect_derived_columns


@mo.model
def autoregressive(X, level=mo.Normal(5, sd=0.5), slope=mo.Real(0.3), a=mo.Positive(1)):
    return mo.observe.Normal(level + slope * X, sd=a)


@mo.model
def counts(X, level=mo.Normal(0.5, sd=0.2), slope=mo.Real(0.01)):
    return mo.observe.Poisson(mo.exp(level + slope * mo.minimum(X, 5)))


@mo.model
def markov(X, intercept=mo.Normal(-2, sd=0.1), persistence=mo.Real(4)):
    return mo.observe.Bernoulli(logit=intercept + persistence * X)


def make_table(kind, subject_count=30, visit_count=12, seed=1):
    rng, shape = np.random.default_rng(seed), (subject_count, visit_count)
    dv = {
        "continuous": rng.normal(8, 1, shape),
        "count": rng.poisson(2, shape),
        "binary": np.cumsum(rng.random(shape) < 0.2, axis=1) % 2,
    }[kind]
    subjects, times = np.indices(shape).reshape(2, -1)
    return pd.DataFrame({"ID": subjects, "TIME": times, "OCC": times // 4, "DV": dv.ravel().astype(float)})


def add_column(table, function):
    return table.assign(X=table.groupby("ID")["DV"].transform(function).fillna(0))


def compute_run_lengths(dv):
    return dv.groupby((dv != dv.shift()).cumsum()).cumcount() + 1


@pytest.mark.parametrize(
    ("model", "kind", "function"),
    [
        (autoregressive, "continuous", lambda dv: dv.shift()),
        (autoregressive, "continuous", lambda dv: dv.shift(2)),
        (autoregressive, "continuous", lambda dv: (dv.shift() - 8) / 3),
        (autoregressive, "continuous", lambda dv: np.log(dv.shift())),
        (autoregressive, "continuous", lambda dv: dv.diff().shift()),
        (autoregressive, "continuous", lambda dv: dv.cummax().shift()),
        (autoregressive, "continuous", lambda dv: dv.expanding().mean().shift()),
        (autoregressive, "continuous", lambda dv: dv.shift(fill_value=0).ewm(alpha=0.3, adjust=False).mean()),
        (counts, "count", lambda dv: dv.cumsum().shift()),
        (counts, "count", lambda dv: 1.0 * (dv.shift() > 1)),
        (counts, "count", lambda dv: (dv == 2).cumsum().shift()),
        (markov, "binary", lambda dv: dv.shift()),
        (markov, "binary", lambda dv: 1 - dv.shift()),
        (markov, "binary", lambda dv: dv.cummax().shift()),
        (counts, "binary", lambda dv: compute_run_lengths(dv).shift()),
    ],
)
def test_simulated_column_is_same_function_of_simulated_observations(model, kind, function):
    simulation = mo.simulate(model, add_column(make_table(kind), function), replicates=3, threads=1)
    records = simulation.records(2)
    np.testing.assert_allclose(records["X"], add_column(records, function)["X"], atol=1e-9)
    # The draws were made at these values of the column.
    level = simulation.individuals.loc[2].iloc[:, 0].to_numpy().repeat(12)
    expected = {
        autoregressive: level + 0.3 * records["X"],
        counts: np.exp(level + 0.01 * np.minimum(records["X"], 5)),
        markov: special.expit(level + 4 * records["X"]),
    }[model]
    np.testing.assert_allclose(simulation.ipred[2], expected)


def test_autoregression_has_closed_form_moments():
    model, table = autoregressive.starting_at({"slope": 0.8}), add_column(make_table("continuous"), pd.Series.shift)
    dv = mo.simulate(model, table, replicates=300, variability=False, threads=1).dv.reshape(-1, 12)
    steps = np.arange(1, 13)
    np.testing.assert_allclose(dv.mean(axis=0), 5 * (1 - 0.8**steps) / 0.2, atol=0.06)
    np.testing.assert_allclose(dv.var(axis=0), (1 - 0.64**steps) / 0.36, rtol=0.06)
    noise_free = mo.simulate(model, table, variability=False, residual=False, threads=1)
    np.testing.assert_allclose(noise_free.dv[0, :12], 5 * (1 - 0.8**steps) / 0.2)


def test_text_categories_and_history_that_restarts_with_occasion():
    @mo.model
    def model(X=mo.Categorical("no", "yes"), intercept=mo.Normal(-2, sd=0.01)):
        return mo.observe.Bernoulli(logit=intercept + X.effect(4))

    def add_labels(table):
        return table.assign(X=table.groupby(["ID", "OCC"])["DV"].shift(fill_value=0).map({0: "no", 1: "yes"}))

    table = mo.simulate(model, add_labels(make_table("binary")), replicates=100, threads=1).table
    assert (table["X"] == add_labels(table.assign(ID=table["REPLICATE"].astype(str) + "/" + table["ID"]))["X"]).all()
    np.testing.assert_allclose(table.groupby("X")["DV"].mean(), special.expit([-2, 2]), atol=0.015)


def test_differential_equation_uses_simulated_previous_value():
    @mo.model
    def model(X, rate=mo.Real(0.1), a=mo.Normal(1, sd=0.01)):
        return mo.observe.Normal(3 + mo.integral(rate * X), sd=a)

    table = add_column(make_table("continuous", 5, 6), pd.Series.shift)
    simulation = mo.simulate(model, table, replicates=3, threads=1)
    dv = simulation.dv.reshape(3, 5, 6)
    # A row's covariate applies until the next row, so DV acts two rows later.
    np.testing.assert_allclose(simulation.ipred.reshape(dv.shape)[..., 2:], 3 + 0.1 * dv.cumsum(axis=2)[..., :-2])


def test_dropout_hazard_uses_last_simulated_score():
    @mo.model
    def model(X, a=mo.Normal(1, sd=0.001), hazard=mo.Positive(0.5)):
        return {1: mo.observe.Normal(0, sd=a), 2: mo.observe.Event(mo.where(X > 0, hazard, 0))}

    scores = np.random.default_rng(1).normal(5, 1, 40)
    rows = [row for i, x in enumerate(scores) for row in ((i, 0, 1, x, x), (i, 2, 2, 0, x))]
    with_covariate = pd.DataFrame(rows, columns=["ID", "TIME", "DVID", "DV", "X"])
    table = mo.simulate(model, with_covariate, replicates=20, threads=1).table
    score, event = (table.loc[table["DVID"] == name, "DV"].to_numpy() for name in "12")
    assert not event[score < 0].any()
    assert event[score > 0].mean() == pytest.approx(1 - np.exp(-1), abs=0.07)


def test_column_of_other_endpoint_with_dose_rows_and_censoring():
    @mo.model
    def model(X, cl=mo.LogNormal(3), a=mo.Positive(0.3)):
        return {1: mo.observe.LogNormal(mo.pk(cl=cl, v=30), sd=a), 2: mo.observe.Normal(2 * X, sd=a)}

    def add_last_concentration(table):
        return table.assign(X=table["DV"].where(table["DVID"] == "1").groupby(table["ID"]).ffill().fillna(0))

    design = mo.simulate(model, mo.regimen(100, every=12, times=[1, 6, 13, 20], subjects=20, X=0)).records()
    simulation = mo.simulate(model, add_last_concentration(design), seed=2, lloq={1: 2.0}, threads=1)
    records = simulation.records()
    assert records["CENS"].any()
    np.testing.assert_allclose(records["X"], add_last_concentration(records)["X"])
    np.testing.assert_allclose(simulation.ipred[0, 1::2], 2 * np.maximum(simulation.dv[0, ::2], 2))


def test_rows_after_excluded_observations_keep_their_values():
    table = add_column(make_table("continuous"), pd.Series.shift).drop([5, 30, 100]).reset_index(drop=True)
    with pytest.warns(UserWarning, match="except on 3 rows"):
        records = mo.simulate(autoregressive, table, threads=1).records()
    expected = add_column(records, pd.Series.shift)["X"]
    expected[[5, 29, 98]] = table["X"][[5, 29, 98]]
    np.testing.assert_allclose(records["X"], expected)


def test_column_that_model_does_not_use_is_updated():
    model = mo.model(lambda level=mo.Normal(0): mo.observe.Normal(level, sd=1))
    records = mo.simulate(model, add_column(make_table("continuous"), pd.Series.shift), threads=1).records()
    np.testing.assert_array_equal(records["X"], add_column(records, pd.Series.shift)["X"])


def test_checks_and_power_use_rule_of_fitted_data():
    data = mo.simulate(markov, add_column(make_table("binary", 60), pd.Series.shift), threads=1).dataset()
    fit = mo.fit(markov.fixing(["sd(intercept)"]), data, threads=1, progress=False)
    diagnosis = mo.diagnose(fit, replicates=200, threads=1)
    assert diagnosis.findings[0].p_value > 0.05
    with pytest.raises(mo.InputError, match="by='X' is computed from earlier DVs"):
        mo.predictive_check(diagnosis, by="X")
    design = mo.regimen(times=range(20), subjects=50, X=0)
    precision = mo.power(fit, design, replicates=2, workers=1, progress=False).table.loc[50, "persistence"]
    assert abs(precision["bias"]) < 0.5 and precision["median_se"] < 0.5


def test_baseline_column_is_simulated_unless_it_predicts_its_own_row(tmp_path):
    @mo.model
    def model(TIME, X, a=mo.Normal(1, sd=0.01)):
        return mo.observe.Normal(mo.where(TIME == 0, 3, X), sd=a)

    table = add_column(make_table("continuous"), "first")
    simulation = mo.simulate(model, table, threads=1)
    np.testing.assert_array_equal(simulation.ipred[0].reshape(30, 12)[:, 5], simulation.dv[0, ::12])
    with pytest.raises(mo.ModelError, match=r"Column X is computed from DV.*line 2"):
        mo.simulate(autoregressive, table)
    diagnosis = mo.diagnose(mo.evaluate(autoregressive, table, threads=1), replicates=100)
    with pytest.warns(UserWarning, match="no NPDE"):
        residuals = diagnosis.residuals
    assert residuals["NPDE"].isna().all() and residuals["IWRES"].notna().all() and "Column X" in str(diagnosis)


def test_unidentified_rule_and_event_count_are_rejected():
    table = add_column(make_table("binary", 100), lambda dv: 1.0 * (dv.shift() != dv.shift(4, fill_value=0)))
    with pytest.raises(mo.ModelError, match=r"Column X.*not identified"):
        mo.simulate(markov, table)

    @mo.model
    def recurrent(X, hazard=mo.LogNormal(0.3)):
        return mo.observe.Event(hazard * (1 + 0.1 * X), repeated=True)

    events = mo.simulate(recurrent, mo.regimen(times=[10], subjects=40, X=0)).table
    with pytest.raises(mo.ModelError, match=r"Column X.*earlier events"):
        mo.simulate(recurrent, add_column(events.drop(columns=["REPLICATE", "IPRED"]), lambda dv: dv.cumsum().shift()))


@pytest.mark.parametrize("noise", [0, 0.001, 1])
@pytest.mark.parametrize("is_binary", [False, True])
def test_true_covariates_are_not_detected_however_well_they_predict(noise, is_binary):
    rng, table = np.random.default_rng(1), make_table("continuous")
    time, arm, start = table["TIME"], table["ID"] % 2, rng.integers(1, 11, 30)[table["ID"]]
    for values in (
        1.0 * (time > 5),
        1.0 * (time >= start),
        (time + arm) % 2,
        (time // 4 + arm) % 2,
        arm * time,
        rng.uniform(20, 80, 30)[table["ID"]] + time,
        rng.uniform(1, 9, 30)[table["ID"]] * 0.7**time,
        rng.normal(size=360).cumsum(),
        rng.integers(2, size=360),
    ):
        dv = values + noise * rng.normal(size=360)
        dataset = mo.read(table.assign(X=values, DV=1.0 * (dv < dv.mean()) if is_binary else 3 * dv + 1))
        assert detect_derived_columns(autoregressive, dataset) == []
