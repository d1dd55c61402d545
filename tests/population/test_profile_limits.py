"""A fit's default limits for a weakly determined SD, against the exact profile likelihood."""

import numpy as np
import pandas as pd
import pytest
from oracles import compute_linear_deviance, make_table
from scipy import optimize, stats

import monro as mo


@mo.model
def intercepts(level=mo.Normal(3, sd=1), a=mo.Positive(2)):
    return mo.observe.Normal(level, sd=a)


def simulate_intercepts(variance_ratio):
    """`variance_ratio` is the mean square between subjects over that within them."""
    noise = np.random.default_rng(601).normal(size=(40, 3))
    means = noise.mean(axis=1, keepdims=True)
    within = (noise - means) / np.sqrt(noise.var(axis=1, ddof=1).mean())
    return 5 + within + stats.zscore(means) * np.sqrt(variance_ratio / 3)


def compute_profile(y, sd):
    return optimize.minimize_scalar(
        lambda a: compute_linear_deviance(y, 5, sd**2 + a**2 * np.eye(3)), bounds=(0.3, 3)
    ).fun


def assert_limit_is_nominal(deviance_change):
    """The one-sided level is nominally 2.5%, and a little less for a small sample."""
    assert 0.012 < stats.norm.sf(np.sqrt(deviance_change)) < 0.035


@pytest.mark.parametrize(("variance_ratio", "includes_zero"), [(1.3, True), (1.6, True), (2.2, False), (4, False)])
def test_limits_of_a_weak_sd_match_the_profile(variance_ratio, includes_zero):
    y = simulate_intercepts(variance_ratio)
    minimum = compute_profile(y, np.sqrt((variance_ratio - 1) / 3))
    assert (compute_profile(y, 0) - minimum < stats.chi2.ppf(0.95, 1)) == includes_zero
    fit = mo.fit(intercepts, make_table(y, np.arange(3)), threads=1, progress=False)
    estimate = fit.estimates["sd(level)"]
    assert fit.arrived and (estimate.low == 0) == includes_zero, fit
    for limit in [estimate.high] if includes_zero else [estimate.low, estimate.high]:
        assert_limit_is_nominal(compute_profile(y, limit) - minimum)


@pytest.mark.parametrize("variance_ratio", [0.5, 0.9])
def test_sd_on_its_boundary_has_the_upper_limit_of_the_profile(variance_ratio):
    y = simulate_intercepts(variance_ratio)
    fit = mo.fit(intercepts, make_table(y, np.arange(3)), threads=1, progress=False)
    estimate = fit.estimates["sd(level)"]
    assert fit.boundary == ("sd(level)",) and estimate.low == 0 and np.isnan(estimate.se), fit
    assert_limit_is_nominal(compute_profile(y, estimate.high) - compute_profile(y, 0))


def test_better_maximum_within_the_interval_is_reached():
    @mo.model
    def double_well(TIME, x=mo.Real(-1), e=mo.Normal(0, sd=0.01, fixed=True), a=mo.Positive(3, fixed=True)):
        return mo.observe.Normal(mo.where(TIME == 0, x, 1.8 * x**2) + e, sd=a)

    means = np.array([0.6, 1.8])
    y = means + np.linspace(-3, 3, 9)[:, None]

    def compute_deviance(x):
        return compute_linear_deviance(y, np.array([x, 1.8 * x**2]), 1e-4 + 9 * np.eye(2))

    local, best = (optimize.minimize_scalar(compute_deviance, bounds=bounds) for bounds in ((-2, -0.5), (0, 2)))
    assert local.x < -0.6 and local.fun > best.fun + 2
    fit = mo.fit(double_well.fixing({"sd(e)": 0.01}), make_table(y, np.arange(2)), starts=0, threads=1, progress=False)
    assert fit.arrived and fit.minus_2_log_likelihood == pytest.approx(best.fun, abs=0.1), fit
    assert fit.estimates["x"].low < local.x


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_maximum_without_curvature_has_the_limits_of_the_profile(method):
    """The deviance is 3.24 x**4 above its minimum."""

    @mo.model
    def quartic(TIME, x=mo.Real(2), e=mo.Normal(0, sd=0.01, fixed=True), a=mo.Positive(3, fixed=True)):
        return mo.observe.Normal(mo.where(TIME == 0, x - 2, 1.8 * (x - 2) ** 2) + e, sd=a)

    table = make_table(np.array([0, 1 / 3.6]) + np.linspace(-3, 3, 9)[:, None], np.arange(2))
    fit = mo.fit(quartic.fixing({"sd(e)": 0.01}), table, method=method, starts=0, threads=1, progress=False)
    assert fit.arrived and not fit.inseparable, fit
    for limit in (fit.estimates["x"].low, fit.estimates["x"].high):
        assert 3.3 < 3.24 * (limit - 2) ** 4 < 7, fit


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_limit_allows_another_sd_to_leave_its_boundary(method):
    @mo.model
    def lines(TIME, level=mo.Normal(3, sd=1), slope=mo.Normal(1, sd=1), a=mo.Positive(1, fixed=True)):
        return mo.observe.Normal(level + slope * TIME, sd=a)

    # The rows have exactly the covariance of an SD of 1 in the level, and a slightly negative variance of the slope.
    times, noise = np.array([0.5, 1, 1.5]), np.random.default_rng(602).normal(size=(60, 3))
    whitened = np.sqrt(60) * np.linalg.qr(noise - noise.mean(axis=0))[0]
    y = 3 + times + whitened @ np.linalg.cholesky(1 - 0.02 * np.outer(times, times) + np.eye(3)).T

    def compute_level_profile(sd):
        return optimize.minimize_scalar(
            lambda variance: compute_linear_deviance(
                y, 3 + times, sd**2 + variance * np.outer(times, times) + np.eye(3)
            ),
            bounds=(0, 3),
        ).fun

    fit = mo.fit(lines, make_table(y, times), method=method, threads=1, progress=False)
    estimate = fit.estimates["sd(level)"]
    assert fit.boundary == ("sd(slope)",), fit
    assert_limit_is_nominal(compute_level_profile(estimate.low) - compute_level_profile(estimate.value))


def test_limits_of_an_sd_with_a_standard_error_above_its_value_match_the_profile():
    """With one row per subject, Wald's limits on the log scale would span four decades."""

    @mo.model(correlated=[("level", "slope")])
    def lines(TIME, level=mo.Normal(8), slope=mo.Normal(1), a=mo.Positive(0.67, fixed=True)):
        return mo.observe.Normal(level + slope * TIME, sd=a)

    times = np.arange(402) % 6
    noise = stats.zscore(np.random.default_rng(5).normal(size=(67, 6))).ravel()

    def compute_sds(sd_level, sd_slope, correlation):
        return np.sqrt(0.67**2 + sd_level**2 + (2 * correlation * sd_level + sd_slope * times) * sd_slope * times)

    residuals = noise * compute_sds(2.2, 0.2, 0.6)

    def compute_profile_deviance(sd_slope):
        return optimize.minimize(
            lambda x: -2 * stats.norm.logpdf(residuals, 0, compute_sds(x[0], sd_slope, x[1])).sum(),
            [2.2, 0.0],
            bounds=[(1, 4), (-1, 1)],
        ).fun

    table = {"ID": np.arange(402), "TIME": times, "DV": 10 + times + residuals}
    estimate = mo.fit(lines, pd.DataFrame(table), threads=1, progress=False).estimates["sd(slope)"]
    assert estimate.se > estimate.value
    for limit in (estimate.low, estimate.high):
        assert 2.5 < compute_profile_deviance(limit) - compute_profile_deviance(0.2) < 5.5
