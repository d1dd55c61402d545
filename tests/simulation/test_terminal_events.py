"""Competing risks, dropout and delayed entry against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import monro as mo
from monro.errors import DataError, ModelError

NODES, WEIGHTS = special.roots_hermitenorm(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


@mo.model
def competing(TIME, relapse=mo.Positive(0.1), death=mo.Positive(0.15)):
    return {
        1: mo.observe.Event(cumulative=relapse * TIME, terminal=True),
        2: mo.observe.Event(cumulative=death * TIME, terminal=True),
    }


def make_dropout_model(**options):
    @mo.model
    def dropout(TIME, level=mo.Normal(0, sd=1), a=mo.Positive(0.5), h=mo.Positive(0.15), link=mo.Real(1)):
        cumulative = h * mo.exp(link * level) * TIME
        return {1: mo.observe.Normal(level, sd=a), 2: mo.observe.Event(cumulative=cumulative, terminal=True, **options)}

    return dropout


def simulate_table(model, subject_count, times, **options):
    return mo.simulate(model, mo.regimen(times=times, subjects=subject_count), threads=1, **options).table


@pytest.fixture(scope="module")
def competing_data():
    return mo.simulate(competing, mo.regimen(times=[8], subjects=2000)).records()


def test_subject_has_at_most_one_competing_event(competing_data):
    subjects = competing_data.query("MDV == 0").groupby("ID")
    assert subjects.DV.sum().max() == 1 and (subjects.TIME.nunique() == 1).all() and (subjects.size() == 2).all()
    incidences = competing_data.groupby("DVID").DV.mean()
    np.testing.assert_allclose(incidences, np.array([0.4, 0.6]) * (1 - np.exp(-2)), atol=0.03)


def test_competing_fit_matches_occurrence_exposure_rates(competing_data):
    totals = competing_data.query("MDV == 0").groupby("DVID")[["DV", "TIME"]].sum()
    rates, fit = (totals.DV / totals.TIME).to_numpy(), mo.fit(competing, competing_data, progress=False, threads=1)
    np.testing.assert_allclose([fit.estimates[name].value for name in ("relapse", "death")], rates, rtol=1e-3)
    assert fit.minus_2_log_likelihood == pytest.approx(-2 * totals.DV @ (np.log(rates) - 1), abs=0.01)
    assert mo.Model.from_dict(competing.to_dict()).event_models[0].terminal


def test_checks_show_cumulative_incidence_under_random_censoring():
    rng = np.random.default_rng(0)
    latent = rng.exponential([10, 1 / 0.15, 8], (300, 3))
    data = {"ID": np.repeat(range(300), 2), "TIME": latent.min(axis=1).repeat(2), "DVID": [1, 2] * 300}
    data["DV"] = (latent.argmin(axis=1)[:, None] == [0, 1]).ravel().astype(int)
    diagnosis = mo.diagnose(mo.evaluate(competing, data), replicates=100, threads=1)
    check = mo.predictive_check(diagnosis)
    for panel, fraction in zip(check.panels, (0.4, 0.6), strict=True):
        expected, is_followed = fraction * -np.expm1(-0.25 * panel.x), panel.counts > 30
        assert panel.kind == "incidence"
        np.testing.assert_allclose(panel.median[0, is_followed], expected[is_followed], atol=0.015)
        np.testing.assert_allclose(panel.observed[0, is_followed], expected[is_followed], atol=0.08)
    assert not check.flagged and stats.kstest(diagnosis.npde[::2], "norm").pvalue > 0.01
    assert mo.plots.data(diagnosis).axes[0].get_ylabel() == "Cumulative incidence"
    assert mo.simulate(competing, data).table.DV.sum() / 300 == pytest.approx(0.25 / 0.375, abs=0.06)


def test_forecast_survival_counts_every_cause():
    table = mo.forecast(competing, {"ID": [1, 1], "TIME": [2, 2], "DV": [0, 0], "DVID": [1, 2]}, times=[6])
    np.testing.assert_allclose(table.query("TIME == 6").SURVIVAL, np.exp(-1))


@pytest.mark.parametrize("interval_censored", [False, True])
def test_dropout_ends_samples(interval_censored):
    design = mo.regimen(times=[0, 2, 4, 6], subjects=3000)
    simulation = mo.simulate(make_dropout_model(interval_censored=interval_censored), design)
    table = simulation.table
    samples, exit_times = table.query("DVID == '1'"), table.query("DVID == '2' and DV == 1").set_index("ID").TIME
    assert not (samples.ID.map(exit_times) <= samples.TIME).any()
    survival = np.exp(-0.15 * np.exp(NODES) * np.array([[0], [2], [4], [6]]))
    np.testing.assert_allclose(samples.groupby("TIME").size() / 3000, survival @ WEIGHTS, atol=0.025)
    np.testing.assert_allclose(
        simulation.summary().MEAN, survival @ (WEIGHTS * NODES) / (survival @ WEIGHTS), atol=0.07
    )
    np.testing.assert_allclose(simulation.summary().MEAN, samples.groupby("TIME").DV.mean())


def test_dropout_fit_matches_quadrature_and_passes_checks():
    model = make_dropout_model()
    table = simulate_table(model, 150, [0, 2, 4, 6]).drop(columns="IPRED")
    codes, is_sample = pd.factorize(table.ID)[0], (table.DVID == "1").to_numpy()[:, None]
    dv, times, nodes = table.DV.to_numpy()[:, None], table.TIME.to_numpy()[:, None], np.linspace(-6, 6, 81)

    def compute_deviance(x):
        level = x[0] + x[4] * nodes
        hazard = x[2] * np.exp(x[3] * level)
        rows = np.where(is_sample, stats.norm.logpdf(dv, level, x[1]), dv * np.log(hazard) - hazard * times)
        subjects = np.add.reduceat(rows, np.flatnonzero(np.diff(codes, prepend=-1)))
        return -2 * special.logsumexp(subjects, b=0.15 * stats.norm.pdf(nodes), axis=1).sum()

    truth = [0, 0.5, 0.15, 1, 1]
    exact = optimize.minimize(compute_deviance, truth, bounds=[(-1, 1)] + [(0.05, 2)] * 4)
    fit = mo.fit(model, table, progress=False, threads=1)
    values, errors = np.transpose([(x.value, x.se) for x in map(fit.estimates.get, model.starts)])
    assert fit.minus_2_log_likelihood == pytest.approx(exact.fun, abs=0.05)
    assert (np.abs(values - exact.x) < 0.05 * errors).all() and (np.abs(values - truth) < 3 * errors).all()
    diagnosis = mo.diagnose(fit, replicates=100, threads=1)
    npde = diagnosis.npde[diagnosis.endpoint == 0]
    assert abs(npde.mean()) < 0.1 and abs(npde.std() - 1) < 0.08
    assert not any(finding.flagged for finding in diagnosis.findings)


def test_death_ends_recurrent_events_and_later_periods():
    @mo.model
    def recurrent(TIME, rate=mo.Positive(0.5), death=mo.Positive(0.2)):
        return {
            1: mo.observe.Event(cumulative=rate * TIME, repeated=True),
            2: mo.observe.Event(cumulative=death * TIME, terminal=True),
        }

    design = {"ID": np.repeat(range(1500), 3), "TIME": [5, 0, 5] * 1500, "EVID": [0, 3, 0] * 1500}
    counts = mo.simulate(recurrent, design).table.groupby("DVID").DV.sum() / 1500
    np.testing.assert_allclose(counts, np.array([2.5, 1]) * (1 - np.exp(-2)), rtol=0.06)
    data = mo.simulate(recurrent, mo.regimen(times=[10], subjects=100)).dataset()
    check = mo.predictive_check(mo.evaluate(recurrent, data), replicates=100, threads=1)
    assert [panel.kind for panel in check.panels] == ["incidence", "events", "survival"] and not check.flagged
    np.testing.assert_allclose(check.panels[1].median[0], -2.5 * np.expm1(-0.2 * check.panels[1].x), atol=0.1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"TIME": [3], "DVID": [1], "DV": [1]}, "competing endpoint '2' ends earlier or has no row"),
        ({"TIME": [3, 3], "DVID": [1, 2], "DV": [1, 1]}, "can have only one"),
        ({"TIME": [3, 5], "DVID": [1, 2], "DV": [1, 0]}, "after the subject's terminal event"),
        ({"TIME": [3, 3], "DVID": [1, 2], "DV": [1, 0], "CENS": [1, 0]}, "cannot be censored row by row"),
    ],
)
def test_rows_that_contradict_competing_events_are_rejected(columns, message):
    with pytest.raises(DataError, match=message):
        mo.fit(competing, {"ID": [1] * len(columns["DV"])} | columns, progress=False)


@pytest.mark.parametrize("option", ["repeated", "gap_times", "interval_censored"])
def test_unsupported_competing_events_are_rejected(option):
    def invalid(TIME, h=mo.Positive(1)):
        return {cause: mo.observe.Event(cumulative=h * TIME, terminal=True, **{option: True}) for cause in (1, 2)}

    with pytest.raises(ModelError, match=option):
        mo.model(invalid)


def test_delayed_entry_after_dose_counts_only_hazard_since_entry():
    @mo.model
    def delayed(TIME, ENTRY, h=mo.Positive(0.05)):
        return mo.observe.Event(h * mo.pk(cl=0.1, v=1) * (TIME >= ENTRY))

    data = {"ID": [1, 1], "TIME": [0, 9], "AMT": [10, 0], "DV": [None, 1], "ENTRY": [4, 4]}
    expected = np.log(0.5 * np.exp(-0.9)) - 5 * (np.exp(-0.4) - np.exp(-0.9))
    assert mo.evaluate(delayed, data).minus_2_log_likelihood == pytest.approx(-2 * expected, abs=1e-4)
    table = mo.simulate(delayed, mo.regimen(10, times=[9], ENTRY=4, subjects=300)).table
    assert table.TIME.min() > 3.999
