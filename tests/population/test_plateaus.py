"""A fit leaves a start at which the likelihood has no slope."""

import numpy as np
import pytest
from oracles import (
    assert_matches,
    compute_linear_deviance,
    find_exact_fit,
    integrate_deviance,
    log_normal_density,
    make_normal_grid,
    make_table,
)
from scipy import stats

import monro as mo

FIT_OPTIONS = {"threads": 1, "progress": False}


@pytest.mark.parametrize("time_unit", [86400, 1440, 1 / 365])
def test_rate_started_in_another_time_unit_reaches_the_maximum(time_unit):
    @mo.model
    def recovery(TIME, base=mo.Normal(20, sd=3), gain=mo.Real(10), rate=mo.Positive(0.3), a=mo.Positive(2)):
        return mo.observe.Normal(base + gain * (1 - mo.exp(-rate * TIME)), sd=a)

    rng, times = np.random.default_rng(201), time_unit * np.array([0, 1, 2, 4, 8, 14])
    y = rng.normal(25, 3, (30, 1)) - 14 * np.expm1(-0.25 / time_unit * times) + rng.normal(size=(30, 6))
    exact = find_exact_fit(
        lambda base, gain, rate, a, sd: compute_linear_deviance(
            y, base - gain * np.expm1(-rate * times), sd**2 + a**2 * np.eye(6)
        ),
        {"base": 25, "gain": 14, "rate": 0.25 / time_unit, "a": 1, "sd(base)": 3},
    )
    assert_matches(mo.fit(recovery, make_table(y, times), **FIT_OPTIONS), exact)


@pytest.mark.parametrize("start", [1e-25, 1e-9, 1e-4, 1.0])
def test_small_additive_sd_of_a_combined_error_reaches_the_maximum(start):
    @mo.model
    def decay(TIME, base=mo.LogNormal(40), rate=mo.Positive(0.5), a=mo.Positive(1), b=mo.Positive(0.2)):
        level = base * mo.exp(-rate * TIME)
        return mo.observe.Normal(level, sd=mo.sqrt(a**2 + (b * level) ** 2))

    rng, times, (z, log_weights) = np.random.default_rng(202), np.array([0, 2, 5, 9, 13, 16]), make_normal_grid()
    levels = 50 * np.exp(0.3 * rng.normal(size=(30, 1)) - 0.6 * times)
    y = rng.normal(levels, np.hypot(0.002, 0.15 * levels))

    def compute_deviance(base, rate, a, b, sd):
        level = base * np.exp(sd * z[:, None, None] - rate * times)
        return integrate_deviance(log_normal_density(y, level, np.hypot(a, b * level)), log_weights)

    exact = find_exact_fit(compute_deviance, {"base": 50, "rate": 0.6, "a": 0.002, "b": 0.15, "sd(base)": 0.3})
    assert_matches(mo.fit(decay, make_table(y, times), start={"a": start}, **FIT_OPTIONS), exact)


AGES = np.random.default_rng(203).integers(18, 85, (40, 1))


@pytest.fixture(scope="module")
def y():
    rng = np.random.default_rng(204)
    return 8 - 1.8 * (AGES > 66) + 0.7 * rng.normal(size=(40, 1)) + 0.5 * rng.normal(size=(40, 4))


@pytest.fixture(scope="module")
def profile(y):
    """-2LL for a cut-off just above each age, from the closed form of a balanced design."""
    means, within = y.mean(axis=1, keepdims=True), y.var(axis=1, ddof=1).mean()
    deviances = {}
    for age in np.unique(AGES)[:-1]:
        is_older = age < AGES
        fitted = np.where(is_older, means[is_older].mean(), means[~is_older].mean())
        between = np.mean((means - fitted) ** 2) - within / 4
        deviances[age] = compute_linear_deviance(y, fitted, between + within * np.eye(4))
    return deviances


# The last two are outside the ages, where the step has no effect either.
@pytest.mark.parametrize("start", [25, 50, 5, 120])
def test_fit_matches_the_profile_over_all_cutoffs(y, profile, start):
    @mo.model
    def stepped(AGE, base=mo.Normal(5, sd=1), step=mo.Real(0), cutoff=mo.Real(50), a=mo.Positive(1)):
        return mo.observe.Normal(base + mo.where(cutoff < AGE, step, 0), sd=a)

    fit = mo.fit(stepped, make_table(y, np.arange(4), AGE=AGES), start={"cutoff": start}, **FIT_OPTIONS)
    minimum, estimate = min(profile.values()), fit.estimates["cutoff"]
    assert fit.arrived and not fit.inseparable, fit
    assert fit.minus_2_log_likelihood == pytest.approx(minimum, abs=0.3)
    assert profile[AGES[estimate.value >= AGES].max()] == minimum
    supported = [age for age, deviance in profile.items() if deviance < minimum + stats.chi2.ppf(0.95, 1)]
    low, high = min(supported), AGES[max(supported) < AGES].min()
    assert low - 3 < estimate.low <= low + 0.1 and high - 0.1 <= estimate.high < high + 3, (low, high, fit)


@pytest.mark.parametrize("start", [-0.8, 1.5])
def test_threshold_on_a_random_effect_matches_the_exact_maximum(start):
    @mo.model
    def responders(TIME, level=mo.Normal(0, sd=1), slope=mo.Real(0.5), threshold=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(level + slope * TIME * (level > threshold), sd=a)

    rng, times = np.random.default_rng(205), np.arange(4.0)
    levels = rng.normal(size=(50, 1))
    y = levels + 0.8 * times * (levels > 0.5) + 0.6 * rng.normal(size=(50, 4))

    def compute_deviance(level, slope, threshold, a, sd):
        """On each side of the threshold, the integral is a normal density times a normal tail probability."""
        marginal, variance = stats.multivariate_normal(cov=sd**2 + a**2 * np.eye(4)), 1 / (4 / a**2 + 1 / sd**2)
        terms = []
        for sign, residuals in ((-1, y - level), (1, y - level - slope * times)):
            z = (level + variance * residuals.sum(axis=1) / a**2 - threshold) / np.sqrt(variance)
            terms.append(marginal.logpdf(residuals) + stats.norm.logcdf(sign * z))
        return -2 * np.logaddexp(*terms).sum()

    exact = find_exact_fit(compute_deviance, {"level": 0, "slope": 0.8, "threshold": 0.5, "a": 0.6, "sd(level)": 1})
    fit = mo.fit(responders, make_table(y, times), start={"threshold": start}, **FIT_OPTIONS)
    assert fit.arrived and not fit.inseparable, fit
    assert fit.minus_2_log_likelihood == pytest.approx(compute_deviance(*fit.values.values()), abs=0.5)
    assert compute_deviance(*fit.values.values()) < exact.deviance + 1, (exact, fit)
    estimate, value, se = fit.estimates["threshold"], exact.values["threshold"], exact.errors["threshold"]
    assert value - 4 * se < estimate.low < value - 1.5 * se and value + 1.5 * se < estimate.high < value + 4 * se, (
        exact,
        fit,
    )


@pytest.mark.parametrize("start", [35, 60])
def test_cutoff_is_found_when_its_jump_is_far_beyond_the_conditional_sd(start):
    @mo.model
    def stepped(AGE, TIME, k=mo.LogNormal(0.5), step=mo.Real(0.3), cutoff=mo.Real(50), b=mo.Positive(0.1)):
        f = mo.exp(-k * mo.exp(mo.where(cutoff < AGE, step, 0)) * TIME)
        return mo.observe.Normal(f, sd=b * f)

    rng, times = np.random.default_rng(205), np.array([1, 3, 6, 12])
    rates = 0.5 * np.exp(0.9 * (AGES > 66) + 0.15 * rng.normal(size=(40, 1)))
    y = np.exp(-rates * times) * (1 + 0.05 * rng.normal(size=(40, 4)))
    fit = mo.fit(stepped, make_table(y, times, AGE=AGES), start={"cutoff": start}, **FIT_OPTIONS)
    assert fit.arrived
    np.testing.assert_array_equal(fit.values["cutoff"] < AGES, AGES > 66)


def test_cutoff_beyond_the_data_returns_although_its_coefficient_is_arbitrary(y, profile):
    @mo.model
    def stepped(AGE, base=mo.Normal(5, sd=1), step=mo.Real(1e5), cutoff=mo.Real(300), a=mo.Positive(1)):
        return mo.observe.Normal(base + mo.where(cutoff < AGE, step, 0), sd=a)

    fit = mo.fit(stepped, make_table(y, np.arange(4), AGE=AGES), starts=0, **FIT_OPTIONS)
    assert fit.arrived and not fit.inseparable, fit
    assert fit.minus_2_log_likelihood == pytest.approx(min(profile.values()), abs=0.3)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_fit_from_the_same_start_does_not_depend_on_the_unit_of_dose(seed):
    @mo.model
    def bolus(cl=mo.LogNormal(2), v=mo.LogNormal(30), a=mo.Positive(0.05), b=mo.Positive(0.1)):
        f = mo.pk(cl=cl, v=v)
        return mo.observe.Normal(f, sd=a + b * f)

    rng, times = np.random.default_rng(207), np.array([0.5, 2, 6, 12, 24, 48])
    volumes, rates = 25 * rng.lognormal(0, 0.2, (28, 1)), 0.03 * rng.lognormal(0, 0.3, (28, 1))
    f = 100 / volumes * np.exp(-rates * times)
    y = f + (0.05 + 0.1 * f) * rng.normal(size=f.shape)
    expected, fit = (mo.fit(bolus, make_table(y, times, dose), seed=seed, **FIT_OPTIONS) for dose in (100, 1e8))
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(expected.minus_2_log_likelihood, abs=0.5)
    assert fit.values["v"] == pytest.approx(1e6 * volumes.mean(), rel=0.1)


def test_random_midpoint_does_not_depend_on_the_origin_of_time():
    @mo.model
    def growth(TIME, top=mo.LogNormal(40), midpoint=mo.Normal(5, sd=3), width=mo.Positive(15), a=mo.Positive(5)):
        return mo.observe.Normal(top * mo.exp(-mo.exp((midpoint - TIME) / width)), sd=a)

    rng, times = np.random.default_rng(206), np.arange(0.0, 16, 2)
    y = 90 * rng.lognormal(0, 0.2, (30, 1)) * np.exp(-np.exp((rng.normal(4, 0.8, (30, 1)) - times) / 3))
    y += 4 * rng.normal(size=y.shape)
    centred, dated = (
        mo.fit(growth, make_table(y, origin + times), start={"midpoint": origin + 5}, **FIT_OPTIONS)
        for origin in (0, 1990)
    )
    assert dated.arrived and not dated.inseparable
    assert dated.minus_2_log_likelihood == pytest.approx(centred.minus_2_log_likelihood, abs=0.5)
    assert dated.values["midpoint"] == pytest.approx(1994, abs=0.6)
