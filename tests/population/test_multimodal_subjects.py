"""Subjects whose conditional distribution has several ridges or modes, against quadratures that cover them all."""

import numpy as np
import pytest
from oracles import integrate_deviance, log_normal_density, make_normal_grid, make_table
from scipy import special

import monro as mo

TIMES = np.array([0.4, 1.3, 2.7, 5, 9, 14, 23])


@mo.model
def oral(ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), b=mo.Positive(0.17)):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


def log_concentrations(ka, ke, v):
    return np.log(100 / v * ka / (ka - ke) * (np.exp(-ke * TIMES) - np.exp(-ka * TIMES)))


def integrate_posterior(log_y, ka, cl, v, b, sd_ka, sd_cl, sd_v):
    """Each subject's -2LL, and the mean effect on ka. Given the two rates, log v is normal and integrates exactly."""
    steps, log_ke_variance = (0.02, 0.01), sd_cl**2 + sd_v**2
    x, z = (nodes.reshape(-1, 1) for nodes in np.meshgrid(*(np.arange(-4, 4, step) for step in steps)))
    means = log_concentrations(ka * np.exp(x), cl / v * np.exp(z), v) + z * sd_v**2 / log_ke_variance
    whitening_matrix = np.linalg.inv(
        np.linalg.cholesky(b**2 * np.eye(len(TIMES)) + sd_cl**2 * sd_v**2 / log_ke_variance)
    )
    means, whitened = means @ whitening_matrix.T, log_y @ whitening_matrix.T
    log_prior = -((x / sd_ka) ** 2 + z**2 / log_ke_variance) / 2 + np.log(
        np.prod(steps) / (2 * np.pi * sd_ka * log_ke_variance**0.5)
    )
    log_terms = log_prior - (means**2).sum(axis=1, keepdims=True) / 2 + means @ whitened.T
    log_constant = np.log(whitening_matrix.diagonal()).sum() - (whitened**2 / 2 + np.log(2 * np.pi) / 2 + log_y).sum(
        axis=1
    )
    log_integral = special.logsumexp(log_terms, axis=0)
    return -2 * (log_integral + log_constant), x.ravel() @ np.exp(log_terms - log_integral)


@pytest.mark.parametrize("changes", [{"ka": 0.3, "b": 0.1}, {"sd(ka)": 0.9, "sd(cl)": 0.7, "sd(v)": 0.7}])
def test_likelihood_and_conditional_means_match_quadrature_for_bimodal_posteriors(changes):
    values, rng = oral.starts | changes, np.random.default_rng(5)
    ka, cl, v = (values[x] * np.exp(values[f"sd({x})"] * rng.normal(size=(40, 1))) for x in ("ka", "cl", "v"))
    log_y = log_concentrations(ka, cl / v, v) + values["b"] * rng.normal(size=(40, len(TIMES)))
    deviances, means = integrate_posterior(log_y, *values.values())
    copy_count = 5
    evaluation = mo.evaluate(oral, make_table(np.tile(np.exp(log_y), (copy_count, 1)), TIMES, 100), at=values)
    error = evaluation.minus_2_log_likelihood - copy_count * deviances.sum()
    assert abs(error) < 4 * evaluation.minus_2_log_likelihood_error < 0.5
    assert np.abs(evaluation.effects.contributions - np.tile(deviances, copy_count)).max() < 0.1
    assert np.abs(evaluation.effects.means[:, 0] - np.tile(means, copy_count)).max() < 0.1


def test_subject_deviance_matches_quadrature_for_two_distant_modes():
    y = np.array([[1.51, 3.89, 1.86, 0.765, 0.135, 0.0169, 0.000398]])
    exact, _ = integrate_posterior(np.log(y), *oral.starts.values())
    evaluation = mo.evaluate(oral, make_table(np.tile(y, (400, 1)), TIMES, 100))
    assert np.abs(evaluation.effects.contributions - exact).max() < 0.3


def test_likelihood_matches_quadrature_for_modes_one_period_apart():
    @mo.model
    def rhythm(TIME, phase=mo.Normal(8, sd=7), a=mo.Positive(0.5)):
        return mo.observe.Normal(4 * np.cos(2 * np.pi * (TIME - phase) / 24), sd=a)

    def predict_response(z):
        return 4 * np.cos(2 * np.pi * (times - 8 - 7 * z) / 24)

    rng, times, (z, log_weights) = np.random.default_rng(2), np.arange(0, 24, 3.0), make_normal_grid(4001)
    y = predict_response(rng.normal(size=(150, 1))) + 0.5 * rng.normal(size=(150, len(times)))
    exact = integrate_deviance(log_normal_density(y, predict_response(z[:, None, None]), 0.5), log_weights)
    assert mo.evaluate(rhythm, make_table(y, times)).minus_2_log_likelihood == pytest.approx(exact, abs=0.4)


@pytest.mark.parametrize("b", [0.01, 1e-6])
def test_nearly_exact_observations_give_the_correct_interval(b):
    """With three effects the posterior concentrates on a curve. At the observed times its SD is the residual SD."""
    y = np.exp(log_concentrations(np.array([[1.0], [0.3], [2]]), 0.2, 19))[:, 1:3]
    forecast = mo.forecast(oral, make_table(y, TIMES[1:3], 100), at={"b": b})
    assert np.abs(np.log(forecast[["LOW", "HIGH"]].to_numpy() / y.reshape(-1, 1)) / b - [-1.645, 1.645]).max() < 0.4
