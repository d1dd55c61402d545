"""Forecasts from weighted draws, and their quantiles."""

import numpy as np
import pandas as pd
import pytest
from oracles import make_table
from scipy import stats

import monro as mo
from monro.population.simulation.weighted_quantiles import compute_weighted_quantiles


@pytest.mark.parametrize("count", [1, 13, 512])
def test_weighted_quantiles_match_numpy(count):
    rng, probabilities = np.random.default_rng(count), [0.0013, 0.05, 0.5, 0.97]
    normal = rng.normal(size=count)
    rows = [
        normal,
        np.exp(200 * normal),
        1 + 1e-15 * normal,
        np.round(normal),
        np.ones(count),
        -1e308 * np.tanh(normal),
    ]
    rows += [np.where(np.abs(normal) > 1, np.inf * normal, normal), np.append(normal[:1], np.log(np.abs(normal[1:])))]
    values, weights = np.array(rows), rng.exponential(size=(2, count))
    values[-1, 1::3], weights[1, 1::2] = np.nan, 0
    weight_rows = np.arange(len(values)) % 2
    expected = [
        np.quantile(row[~np.isnan(row)], probabilities, weights=weights[index, ~np.isnan(row)], method="inverted_cdf")
        for row, index in zip(values, weight_rows, strict=True)
    ]
    np.testing.assert_array_equal(compute_weighted_quantiles(values, weights, weight_rows, probabilities).T, expected)
    assert np.isnan(compute_weighted_quantiles(values * np.nan, weights, weight_rows, probabilities)).all()


@pytest.mark.parametrize(
    ("observe", "create_distribution"),
    [
        (lambda mean, b: mo.observe.Normal(mean, sd=b * mean), lambda mean: stats.norm(mean, 0.3 * mean)),
        (lambda mean, b: mo.observe.LogNormal(mean, sd=b), lambda mean: stats.lognorm(0.3, scale=mean)),
        (lambda mean, b: mo.observe.Student(mean, b, 10 * b), lambda mean: stats.t(3, mean, 0.3)),
        (
            lambda mean, b: mo.observe.Normal(mean, sd=5 * b, truncated_below=0),
            lambda mean: stats.truncnorm(-mean / 1.5, np.inf, mean, 1.5),
        ),
    ],
)
def test_intervals_match_quadrature(observe, create_distribution):
    @mo.model
    def level(mean=mo.LogNormal(2, sd=0.5), b=mo.Positive(0.3)):
        return observe(mean, b)

    observations, means = np.array([2.4, 3.1]), 2 * np.exp(0.5 * (z := np.linspace(-6, 6, 2001)))
    distribution = create_distribution(means)
    weights = stats.norm.pdf(z) * distribution.pdf(observations[:, None]).prod(axis=0)
    weights /= weights.sum()
    row = mo.forecast(level, {"ID": [1, 1], "TIME": [1, 2], "DV": observations}, draws=6000, threads=1).iloc[0]
    np.testing.assert_allclose(
        np.interp([row.LOW, row.IPRED, row.HIGH], means, weights.cumsum()), [0.05, 0.5, 0.95], atol=0.008
    )
    np.testing.assert_allclose(
        [weights @ distribution.cdf(x) for x in (row.DV_LOW, row.DV_HIGH)], [0.05, 0.95], atol=0.008
    )


def check_square_forecasts(sd, observations=(2.0,), copy_count=20):
    """Observing its square leaves an effect two modes. Each copy of the subject has its own random numbers."""

    @mo.model
    def squares(TIME, x=mo.Normal(0.3, sd=1), y=mo.Normal(0.2, sd=1), a=mo.Positive(sd)):
        return mo.observe.Normal(mo.where(TIME == 1, x**2, mo.where(TIME == 2, y**2, x)), sd=a)

    x = np.linspace(-5, 5, 100_001)
    cumulative = (stats.norm.pdf(x, 0.3) * stats.norm.pdf(observations[0], x**2, sd)).cumsum()
    data = make_table(np.tile(observations, (copy_count, 1)), [1, 2][: len(observations)])
    table = mo.forecast(squares, data, times=[3], threads=1).query("TIME == 3")
    errors = np.interp(table[["LOW", "IPRED", "HIGH"]], x, cumulative / cumulative[-1]) - [0.05, 0.5, 0.95]
    assert np.abs(errors).max() < 0.035
    assert np.abs(errors.mean(axis=0)).max() < 0.006


def test_extended_samples_match_quadrature(monkeypatch):
    monkeypatch.setattr("monro.population.sampling.conditional._MAX_RELATIVE_WEIGHT", 0.5)
    monkeypatch.delattr("monro.population.simulation.forecast.draw_individual_effects")
    check_square_forecasts(sd=0.5)


def test_heavy_draws_get_a_local_proposal(monkeypatch):
    """With no mode search, only the prior's draws reach the second mode, and no sample may grow enough for them."""
    monkeypatch.setattr("monro.population.sampling.conditional.update_local_proposals", lambda *_: None)
    monkeypatch.setattr("monro.population.sampling.conditional._MAX_GROWTHS", (2, 4, 8, 8))
    monkeypatch.delattr("monro.population.simulation.forecast.draw_individual_effects")
    check_square_forecasts(sd=0.3)


def test_local_proposals_of_four_narrow_modes_are_retained():
    check_square_forecasts(sd=0.02, observations=(2.0, 2.0), copy_count=60)


def test_forecast_is_independent_of_thread_count(monkeypatch):
    """Some subjects have no observation, and so are not drawn with weights."""
    monkeypatch.setattr("monro.population.simulation.forecast._CHUNK_VALUE_COUNT", 10_000)

    @mo.model
    def bolus(cl=mo.LogNormal(2), v=mo.LogNormal(20), b=mo.Positive(0.2)):
        return mo.observe.LogNormal(mo.pk(cl=cl, v=v), sd=b)

    records = mo.simulate(bolus, mo.regimen(100, times=[1, 8], subjects=60), threads=1).records().drop(columns="MDV")
    records["DV"] = records.DV.where(records.ID.astype(int) % 7 > 0)
    one_thread, three_threads = (mo.forecast(bolus, records, draws=500, threads=count) for count in (1, 3))
    pd.testing.assert_frame_equal(one_thread, three_threads, check_exact=True)


def test_resampled_subset_of_subjects_uses_its_own_covariates_and_occasions(monkeypatch):
    """No weighted sample is accepted, and each subject is a chunk."""
    monkeypatch.setattr("monro.population.sampling.conditional._MAX_RELATIVE_WEIGHT", 0)
    monkeypatch.setattr("monro.population.simulation.forecast._CHUNK_VALUE_COUNT", 1)

    @mo.model
    def level(X, mean=mo.Normal(0, sd=1, between={"OCC": 0.5}), slope=mo.Real(2), a=mo.Positive(0.5)):
        return mo.observe.Normal(mean + slope * X, sd=a)

    rng, occasions = np.random.default_rng(0), np.array([[1, 1, 2], [1, 2, 2], [1, 2, 3]])
    x, y = rng.normal(size=(2, 3, 3))
    table = mo.forecast(level, make_table(y, np.arange(3), X=x, OCC=occasions), threads=1)
    covariances = 1 + 0.25 * (occasions[:, :, None] == occasions[:, None])
    shifts = covariances @ np.linalg.solve(covariances + 0.25 * np.eye(3), (y - 2 * x)[..., None])
    np.testing.assert_allclose(table.IPRED, (2 * x + shifts[..., 0]).ravel(), atol=0.04)
