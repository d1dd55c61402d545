"""Event times against closed forms, and the diagnostics of time-to-event models."""

import numpy as np
import pytest
from scipy import stats

import monro as mo
from monro.population.diagnostics.survival import compute_kaplan_meier


def make_weibull_model(shape=0.6, **options):
    @mo.model
    def weibull(TIME, scale=mo.Positive(20), k=mo.Positive(shape)):
        return mo.observe.Event(cumulative=(TIME / scale) ** k, **options)

    return weibull


@pytest.mark.parametrize("gap_times", [False, True])
def test_event_times_match_weibull_distribution(gap_times):
    table = mo.simulate(make_weibull_model(gap_times=gap_times), mo.regimen(times=[50], subjects=4000)).table
    expected = stats.weibull_min(0.6, scale=20)
    assert len(table) == 4000 and (table.TIME[table.DV == 0] == 50).all()
    assert table.DV.mean() == pytest.approx(expected.cdf(50), abs=0.02)
    assert stats.kstest(expected.cdf(table.TIME[table.DV == 1]) / expected.cdf(50), "uniform").statistic < 0.03


def test_event_times_resolve_hazard_peaks_after_doses():
    @mo.model
    def concentration_hazard(cl=mo.Positive(1), h=mo.Positive(0.05)):
        return mo.observe.Event(h * mo.pk(cl=cl, v=1), repeated=True)

    table = mo.simulate(concentration_hazard, mo.regimen(1, every=24, times=[2400], subjects=400)).table
    event_times = table.TIME[table.DV == 1]
    assert len(event_times) == pytest.approx(400 * 100 * 0.05, rel=0.08)
    assert stats.kstest(event_times % 24, "expon").statistic < 0.04


def test_interval_censored_rows_count_events_since_previous_visit():
    visits = mo.regimen(times=[10, 20, 40], subjects=4000)
    repeated_events = mo.simulate(make_weibull_model(1, repeated=True, interval_censored=True), visits).table
    np.testing.assert_allclose(repeated_events.groupby("TIME").DV.agg(["mean", "var"]).T, [[0.5, 0.5, 1]] * 2, rtol=0.1)
    single_events = mo.simulate(make_weibull_model(1, interval_censored=True), visits).table
    np.testing.assert_allclose(single_events.groupby("TIME").size(), 4000 * np.exp([0, -0.5, -1]), rtol=0.06)
    assert single_events.groupby("ID").DV.sum().max() == 1


@pytest.mark.parametrize("interval_censored", [False, True])
def test_observed_event_does_not_truncate_simulated_follow_up(interval_censored):
    model = make_weibull_model(1, interval_censored=interval_censored)
    observed_data = mo.simulate(model, mo.regimen(times=[10, 20, 30], subjects=3000)).dataset()
    last_rows = mo.simulate(model, observed_data, seed=2).table.groupby("ID").last()
    assert (last_rows.TIME[last_rows.DV == 0] == 30).all()
    assert last_rows.DV.mean() == pytest.approx(1 - np.exp(-1.5), abs=0.025)


def test_simulation_preserves_censoring_distribution():
    rng = np.random.default_rng(0)
    event_times, dropout_times = rng.exponential(20, 4000), rng.exponential(20, 4000)
    data = {"ID": range(4000), "TIME": np.minimum(event_times, dropout_times), "DV": 1 * (event_times < dropout_times)}
    table = mo.simulate(make_weibull_model(1), data).table
    assert table.DV.mean() == pytest.approx(0.5, abs=0.03)
    assert stats.kstest(table.TIME, stats.expon(scale=10).cdf).statistic < 0.035


def test_hazard_restarts_at_reset_and_follows_covariates():
    @mo.model
    def covariate_hazard(ON, h=mo.Positive(0.2)):
        return mo.observe.Event(h * ON, repeated=True)

    subject_count = 1000
    data = {
        "ID": np.repeat(range(subject_count), 5),
        "TIME": [0, 5, 10, 0, 3] * subject_count,
        "EVID": [2, 2, 0, 3, 0] * subject_count,
    }
    table = mo.simulate(covariate_hazard, data | {"ON": [0, 1, 1, 2, 2] * subject_count}).table
    first_period, second_period = (table.TIME[(table.DV == 1) & (multiplier == table.ON)] for multiplier in (1, 2))
    assert table.DV.sum() == len(first_period) + len(second_period)
    assert stats.kstest(first_period, stats.uniform(5, 5).cdf).statistic < 0.06 and len(first_period) == pytest.approx(
        subject_count, rel=0.1
    )
    assert second_period.max() < 3 and len(second_period) == pytest.approx(1.2 * subject_count, rel=0.1)


def test_kaplan_meier_matches_scipy():
    rng = np.random.default_rng(1)
    exit_times, has_event, grid = rng.integers(1, 15, 60).astype(float), rng.random(60) < 0.7, np.arange(0, 16, 0.5)
    expected = stats.ecdf(stats.CensoredData.right_censored(exit_times, ~has_event)).sf.evaluate(grid)
    np.testing.assert_allclose(compute_kaplan_meier(exit_times, has_event, grid), expected, atol=1e-12)


def test_model_check_accepts_true_hazard_and_flags_misspecified_hazard():
    @mo.model
    def frailty(TIME, scale=mo.LogNormal(15, sd=0.4), k=mo.Positive(2)):
        return mo.observe.Event(cumulative=(TIME / scale) ** k, repeated=True)

    data = mo.simulate(frailty, mo.regimen(times=[25], subjects=200)).dataset()
    diagnosis = mo.diagnose(mo.evaluate(frailty, data), replicates=200)
    assert stats.kstest(diagnosis.npde, "norm").pvalue > 0.01 and not diagnosis.findings[0].flagged
    assert [panel.kind for panel in mo.predictive_check(diagnosis).panels] == ["survival", "events"]
    assert mo.diagnose(mo.evaluate(frailty, data, at={"k": 1, "scale": 7}), replicates=200).findings[0].flagged


def test_forecast_survival_matches_exponential_distribution():
    model = make_weibull_model(1, repeated=True)
    without_history = mo.forecast(model, {"ID": [1], "TIME": [10]}, times=[20, 40])
    np.testing.assert_allclose(without_history.SURVIVAL, np.exp([-0.5, -1, -2]))
    after_event = mo.forecast(model, {"ID": [1], "TIME": [10], "DV": [1]}, times=[20, 40])
    np.testing.assert_allclose(after_event.SURVIVAL, [np.nan, np.exp(-0.5), np.exp(-1.5)])


@pytest.mark.parametrize("repeated", [False, True])
def test_predictive_check_with_cens_1_flags_only_misspecified_hazard(repeated):
    visits = mo.regimen(times=[10, 20, 30, 40], subjects=400)
    data = mo.simulate(make_weibull_model(1.5, interval_censored=True, repeated=repeated), visits).records()
    data["CENS"] = (data.DV > 0).astype(int)
    true_fit, misspecified_fit = (
        mo.evaluate(make_weibull_model(shape, repeated=repeated), data) for shape in (1.5, 0.8)
    )
    assert mo.predictive_check(true_fit, replicates=200).p_values[None] > 0.05
    assert mo.predictive_check(misspecified_fit, replicates=200).flagged


def test_survival_axis_is_time_since_entry_for_late_entry():
    @mo.model(start_time="first row")
    def late_entry(h=mo.Positive(0.1)):
        return mo.observe.Event(h)

    data = {"ID": [1, 1, 2, 2], "TIME": [50, 55, 60, 68], "DV": [0, 1, 0, 0]}
    check = mo.predictive_check(mo.evaluate(late_entry, data), replicates=100)
    assert check.panels[0].x.max() == 8
    assert mo.plots.predictive_check(check).axes[0].get_xlabel() == "Time since entry"


@pytest.mark.parametrize("subjects", [40, 2000])
def test_event_times_stay_within_narrow_hazard_window(subjects):
    """Small and large batches use different refinement schedules. The window is far narrower than a grid step."""

    @mo.model
    def window(TIME, rate=mo.Positive(2000)):
        return mo.observe.Event(cumulative=rate * mo.minimum(mo.maximum(TIME - 6.3, 0), 0.001), repeated=True)

    times = mo.simulate(window, mo.regimen(times=[0, 10], subjects=subjects)).table.query("DV > 0").TIME
    assert times.between(6.3 - 2e-5, 6.301 + 2e-5).all()
    assert stats.kstest(times, stats.uniform(6.3, 0.001).cdf).pvalue > 0.001
