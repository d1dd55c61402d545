"""Default fits that take the closed form, against lme4 and direct minimisation of the dense normal deviance."""

import numpy as np
import pandas as pd
import pytest
from oracles import make_table
from scipy import optimize

import monro as mo

# The yields of six batches of dyestuff (Davies and Goldsmith, 1972), as in lme4.
DYESTUFF = [
    [1545, 1440, 1440, 1520, 1580],
    [1540, 1555, 1490, 1560, 1495],
    [1595, 1550, 1605, 1510, 1560],
    [1445, 1440, 1595, 1465, 1545],
    [1595, 1630, 1515, 1635, 1625],
    [1520, 1455, 1450, 1480, 1445],
]


@mo.model
def level(mean=mo.Normal(0), a=mo.Positive(1)):
    return mo.observe.Normal(mean, sd=a)


@mo.model
def regression(X, intercept=mo.Normal(0), slope=mo.Real(0), a=mo.Positive(1)):
    return mo.observe.Normal(intercept + slope * X, sd=a)


def test_dyestuff_matches_lme4():
    fit = mo.fit(level, make_table(np.array(DYESTUFF, float), np.arange(5.0)))
    assert (fit.route, fit.verdict, fit.draws) == ("closed form", "arrived", 0)
    # lmer(Yield ~ 1 + (1 | Batch), Dyestuff, REML = FALSE)
    assert fit.minus_2_log_likelihood == pytest.approx(327.32706, abs=1e-5)
    assert fit.values == pytest.approx({"mean": 1527.5, "a": 49.51010, "sd(mean)": 37.26035}, rel=1e-5)
    assert fit.estimates["mean"].se == pytest.approx(17.69455, rel=1e-3)


def test_asking_for_saem_takes_no_closed_form():
    data = make_table(np.array(DYESTUFF, float), np.arange(5.0))
    assert mo.fit(level, data, method="newton").route == "saem"


def compute_profile_deviance(x, y, log_ratio):
    """Return the least deviance of `regression` where sd(intercept) / a is exp(`log_ratio`), for balanced data."""
    factor = np.linalg.cholesky(np.eye(y.shape[1]) + np.exp(2 * log_ratio))
    ones, x, y = (np.linalg.solve(factor, values.T).ravel() for values in (np.ones_like(x), x, y))
    sum_of_squares = np.linalg.lstsq(np.column_stack([ones, x]), y)[1][0]
    log_determinant = 2 * np.log(factor.diagonal()).sum() * len(y) / len(factor)
    return len(y) * (1 + np.log(2 * np.pi * sum_of_squares / len(y))) + log_determinant


@pytest.mark.parametrize(("residual_sd", "is_within_best"), [(0.45, True), (0.6, False)])
def test_better_of_two_maxima_is_found_and_the_other_is_reported(residual_sd, is_within_best):
    """The slope is 1 within subjects, and 0 between them."""
    generator = np.random.default_rng(0)
    means, deviations = 8 * generator.normal(size=(20, 1)), generator.normal(size=(20, 4))
    x, y = means + deviations, deviations + residual_sd * generator.normal(size=(20, 4))
    pooled, within = (
        optimize.minimize_scalar(lambda r: compute_profile_deviance(x, y, r), bounds=bounds).fun
        for bounds in ((-12, 0), (1.5, 6))
    )
    assert (within < pooled) == is_within_best
    fit = mo.fit(regression, pd.DataFrame({"ID": np.repeat(range(20), 4), "X": x.ravel(), "DV": y.ravel()}))
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(min(pooled, within), abs=0.01)
    assert [other.excess for other in fit.other_maxima] == pytest.approx([abs(pooled - within)], abs=0.01)


@pytest.mark.parametrize("residual_sd", [1e-8, 1.0])
def test_estimates_match_the_analysis_of_variance_at_any_residual_sd(residual_sd):
    generator = np.random.default_rng(1)
    y = 5 + generator.normal(size=(12, 1)) + residual_sd * generator.normal(size=(12, 3))
    fit, within = mo.fit(level, make_table(y, np.arange(3.0))), y.var(axis=1, ddof=1).mean()
    expected = {"mean": y.mean(), "a": within**0.5, "sd(mean)": (y.mean(axis=1).var() - within / 3) ** 0.5}
    assert fit.arrived
    assert fit.values == pytest.approx(expected, rel=1e-5, abs=0)
    assert fit.estimates["a"].se == pytest.approx((within / 48) ** 0.5, rel=1e-3, abs=0)


def test_model_that_is_nonlinear_in_fixed_effects_matches_the_dense_deviance():
    @mo.model
    def growth(TIME, top=mo.Normal(100), middle=mo.Real(3), scale=mo.Positive(3), a=mo.Positive(1)):
        return mo.observe.Normal(top / (1 + mo.exp((middle - TIME) / scale)), sd=a)

    def compute_deviance(values):
        top, middle, scale, a, sd = values
        curve = 1 / (1 + np.exp((middle - times) / scale))
        covariance, residuals = sd**2 * np.outer(curve, curve) + a**2 * np.eye(7), y - top * curve
        log_determinant = np.linalg.slogdet(2 * np.pi * covariance)[1]
        return len(y) * log_determinant + (residuals.T * np.linalg.solve(covariance, residuals.T)).sum()

    generator, times = np.random.default_rng(2), np.linspace(1, 13, 7)
    y = generator.normal(190, 30, (9, 1)) / (1 + np.exp((6 - times) / 2)) + 8 * generator.normal(size=(9, 7))
    expected = optimize.minimize(compute_deviance, [190, 6, 2, 8, 30], tol=1e-9)
    fit = mo.fit(growth, make_table(y, times))
    assert (fit.route, fit.verdict) == ("closed form", "arrived")
    assert fit.minus_2_log_likelihood == pytest.approx(expected.fun, abs=1e-4)
    assert list(fit.values.values()) == pytest.approx(expected.x, rel=1e-3)


def test_best_cutoff_is_found_from_a_start_whose_step_has_the_wrong_sign():
    @mo.model
    def threshold(AGE, mean=mo.Normal(50, 10), step=mo.Real(-10), cut=mo.Positive(75), a=mo.Positive(3)):
        return mo.observe.Normal(mean + step * (cut < AGE), sd=a)

    generator, ages = np.random.default_rng(3), np.arange(20.0, 80, 2)
    subject_means = 50 + 10 * generator.normal(size=30) + 14 * (ages > 33) - 35 * (ages > 77)
    y = subject_means[:, None] + 3 * generator.normal(size=(30, 4))
    # In a balanced design, the best cut-off has the least sum of squares between subjects.
    sums = [k * y[:k].mean(axis=1).var() + (30 - k) * y[k:].mean(axis=1).var() for k in range(1, 30)]
    fit = mo.fit(threshold, make_table(y, np.arange(4.0)) | {"AGE": ages.repeat(4)})
    assert np.searchsorted(ages, fit.values["cut"]) == 1 + np.argmin(sums)
    assert mo.fit(threshold, fit.data, start=fit.values).values == pytest.approx(fit.values, rel=1e-2)
