"""Forecasts with a very small residual error, against the exact distribution."""

import numpy as np
import pytest
from oracles import make_table
from scipy import special, stats

import monro as mo

DOSE, FORECAST_TIME = 100, 16
TYPICAL_VALUES, SDS = np.array([0.6, 6, 30]), np.array([0.8, 0.5, 0.5])


@mo.model
def oral(ka=mo.LogNormal(0.6, sd=0.8), cl=mo.LogNormal(6), v=mo.LogNormal(30), b=mo.Positive(0.1)):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


def compute_concentration(time, ka, k, v):
    return DOSE / v * ka / (ka - k) * (np.exp(-k * time) - np.exp(-ka * time))


def compute_prior_density(ka, k, v):
    return stats.norm.pdf(np.log(np.stack([ka, k * v, v], axis=-1) / TYPICAL_VALUES) / SDS).prod(axis=-1)


@pytest.mark.parametrize(("times", "b"), [([4], 1e-7), ([1, 8], 3e-3), ([1, 8], 1.2e-2), ([4], 1e-3)])
def test_forecast_matches_the_distribution_on_a_surface_or_curve(times, b):
    y = compute_concentration(np.array(times), 0.45, 0.25, 28)
    ka, k = (np.exp(axis).ravel() for axis in np.meshgrid(np.linspace(-4, 3, 500), np.linspace(-5.01, 1, 2000)))
    # Given ka and k, each observation measures log(v), so that is normal and integrates in closed form.
    log_volumes = np.log(compute_concentration(np.array(times)[:, None], ka, k, 1) / y[:, None])
    v = np.exp(log_volumes.mean(axis=0))
    weights = compute_prior_density(ka, k, v) * np.exp(-len(times) * log_volumes.var(axis=0) / (2 * b**2))
    forecast_times = [0.2, FORECAST_TIME]
    table = mo.forecast(oral, make_table(y[None], times, DOSE), times=forecast_times, at={"b": b}, threads=1)
    for time in forecast_times:
        quantiles = table.loc[time == table.TIME, ["LOW", "IPRED", "HIGH"]].to_numpy()[0]
        z = np.log(quantiles / compute_concentration(time, ka, k, v)[:, None]) / b * len(times) ** 0.5
        probabilities = weights @ special.ndtr(z) / weights.sum()
        np.testing.assert_allclose(probabilities, [0.05, 0.5, 0.95], atol=0.03)
        np.testing.assert_allclose(probabilities[::2], [0.05, 0.95], atol=0.017)


@pytest.mark.parametrize(("times", "b"), [([0.5, 3], 0.03), ([0.5, 3], 0.02), ([1, 8], 0.03)])
def test_forecast_covers_a_ridge_that_is_nearly_straight_at_its_mode(times, b):
    """Each copy of the subject has its own random numbers."""
    values, sds, copy_count = np.array([1.3, 2.2, 19]), np.array([0.5, 0.3, 0.3]), 16
    y = compute_concentration(np.array(times), 1.7, 0.12, 19)
    z = np.meshgrid(np.linspace(-2.5, 2.5, 300), np.linspace(-1.8, 1.8, 300))
    ka, k = values[0] * np.exp(z[0].ravel()), values[1] / values[2] * np.exp(z[1].ravel())
    log_volumes = np.log(compute_concentration(np.array(times)[:, None], ka, k, 1) / y[:, None])
    # Given ka and k, log(v) is normal, both in the prior and given the observations.
    prior_mean, prior_variance, variance = np.log(values[2]) - z[1].ravel() / 2, sds[2] ** 2 / 2, b**2 / len(times)
    innovations = log_volumes.mean(axis=0) - prior_mean
    squares = (z[0] ** 2 / sds[0] ** 2 + z[1] ** 2 / (sds[1:] ** 2).sum()).ravel()
    weights = np.exp(-(squares + log_volumes.var(axis=0) / variance + innovations**2 / (prior_variance + variance)) / 2)
    gain, mask = prior_variance / (prior_variance + variance), weights > 1e-6 * weights.max()
    means = np.log(compute_concentration(FORECAST_TIME, ka, k, np.exp(prior_mean + gain * innovations)))[mask]
    at = dict(zip(("ka", "cl", "v", "sd(ka)", "sd(cl)", "sd(v)", "b"), (*values, *sds, b), strict=True))
    data = make_table(np.tile(y, (copy_count, 1)), times, DOSE)
    table = mo.forecast(oral, data, times=[FORECAST_TIME], at=at, threads=1)
    limits = np.log(table.loc[table.TIME == FORECAST_TIME, ["LOW", "HIGH"]].to_numpy())
    probabilities = special.ndtr((limits[..., None] - means) / (gain * variance) ** 0.5) @ weights[mask]
    # The standard error is 0.005 for 2,000 independent draws.
    assert np.abs(probabilities / weights[mask].sum() - [0.05, 0.95]).max() < 0.017


def test_conditional_draws_weight_both_sides_of_an_individual_flip_flop():
    """Both sides give the same profile, and the map between them has unit Jacobian, so the prior weights them."""
    times, sides = np.array([1.0, 4, 8]), np.array([[0.45, 0.25, 28], [0.25, 0.45, 28 * 0.25 / 0.45]])
    data = make_table(compute_concentration(times, *sides[0])[None], times, DOSE)
    fit = mo.evaluate(oral.fixing(oral.starts | {"b": 1e-5}), data, threads=1)
    is_flipped = mo.conditional_draws(fit, 2000).ka < 0.35
    densities = compute_prior_density(*sides.T)
    assert is_flipped.mean() == pytest.approx(densities[1] / densities.sum(), abs=0.03)
