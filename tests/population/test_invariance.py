"""A fit does not depend on the centres, scales and correlations of covariates, or on the units of the data."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracles import ExactFit, assert_matches, compute_linear_deviance, find_exact_fit, make_table
from scipy import optimize

import monro as mo

FIT_OPTIONS = {"threads": 1, "progress": False}
SUBJECT_COUNT, TIMES, DOSE = 36, np.array([0.5, 2, 4, 7, 11]), 80
# Standardised covariates, one value per subject.
Z1, Z2 = np.random.default_rng(101).normal(size=(2, SUBJECT_COUNT, 1))
NOISE = np.random.default_rng(102).normal(size=(SUBJECT_COUNT, len(TIMES) + 1))
Y = 3 + 0.6 * Z1 - 0.4 * Z2 + 0.3 * Z1**2 + 0.5 * NOISE[:, :1] + 0.3 * NOISE[:, 1:]
LOG_Y = np.log(DOSE / 12) - 0.2 * TIMES - 0.3 * Z1 + 0.25 * NOISE[:, :1] + 0.15 * NOISE[:, 1:]

centres = st.builds(lambda sign, exponent: sign * 10.0**exponent, st.sampled_from([-1, 1]), st.floats(0, 4))
scales = st.floats(-6, 6).map(lambda exponent: 10.0**exponent)


def solve_random_intercept(y, columns):
    """Return the exact coefficients of `columns`, their covariance and -2LL, with a random intercept."""
    design = np.stack([np.broadcast_to(column, y.shape) for column in columns], axis=-1)

    def solve_coefficients(sd, a):
        covariance = sd**2 + a**2 * np.eye(y.shape[1])
        weighted = np.linalg.solve(covariance, design)
        inverse = np.linalg.inv(np.einsum("sti,stj->ij", weighted, design))
        coefficients = inverse @ np.einsum("sti,st->i", weighted, y)
        return coefficients, inverse, compute_linear_deviance(y, design @ coefficients, covariance)

    exact = find_exact_fit(lambda sd, a: solve_coefficients(sd, a)[2], {"sd": 0.4, "a": 0.2})
    return solve_coefficients(*exact.values.values())


def transform_solution(solution, rows, deviance_shift=0.0):
    """Return the `ExactFit` of the linear combinations `rows` (label -> weights) of the coefficients."""
    coefficients, covariance, deviance = solution
    values = {label: np.dot(row, coefficients) for label, row in rows.items()}
    errors = {label: np.sqrt(row @ covariance @ row) for label, row in rows.items()}
    return ExactFit(values, errors, deviance + deviance_shift)


def assert_identified(fit, exact):
    assert_matches(fit, exact)
    assert not fit.inseparable and not fit.boundary, fit


@mo.model
def regression(X1, X2, b0=mo.Normal(1, sd=1), b1=mo.Real(0), b2=mo.Real(0), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * X1 + b2 * X2, sd=a)


@mo.model
def quadratic(X1, b0=mo.Normal(1, sd=1), b1=mo.Real(0), b2=mo.Real(0), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * X1 + b2 * X1**2, sd=a)


@mo.model
def shared(X1, cl=mo.Positive(2), v=mo.LogNormal(10), beta=mo.Real(0), b=mo.Positive(0.3)):
    """`beta` acts on clearance and volume alike, so it cancels in the rate and log DV is linear."""
    factor = mo.exp(beta * X1)
    return mo.observe.LogNormal(mo.pk(cl=cl * factor, v=10 * factor) * 10 / v, sd=b)


@mo.model
def power(X1, k=mo.Positive(0.1), v=mo.LogNormal(10), theta=mo.Positive(1), b=mo.Positive(0.3)):
    volume = v * theta**X1
    return mo.observe.LogNormal(mo.pk(cl=k * volume, v=volume), sd=b)


@settings(max_examples=12)
@given(centres, scales, centres, scales, st.floats(-4, 0).map(lambda exponent: 10.0**exponent))
@example(1e4, 1e-6, -1e4, 1e6, 1.0)
def test_fit_is_invariant_to_affine_and_collinear_covariates(centre1, scale1, centre2, scale2, independence):
    data = make_table(Y, TIMES, X1=scale1 * (centre1 + Z1), X2=scale2 * (centre2 + Z1 + independence * Z2))
    # The design in X is the design in Z times this matrix.
    mixing = np.array([[1, centre1, centre2], [0, 1, 1], [0, 0, independence]]) * [1, scale1, scale2]
    rows = dict(zip(("b0", "b1", "b2"), np.linalg.inv(mixing), strict=True))
    exact = transform_solution(solve_random_intercept(Y, [1, Z1, Z2]), rows)
    assert_identified(mo.fit(regression, data, **FIT_OPTIONS), exact)


@settings(max_examples=5)
@given(centres, scales)
@example(1e4, 1.0)
def test_fit_is_invariant_to_the_centre_of_a_polynomial(centre, scale):
    mixing = np.array([[1, centre, centre**2], [0, 1, 2 * centre], [0, 0, 1]]) * [1, scale, scale**2]
    rows = dict(zip(("b0", "b1", "b2"), np.linalg.inv(mixing), strict=True))
    exact = transform_solution(solve_random_intercept(Y, [1, Z1, Z1**2]), rows)
    assert_identified(mo.fit(quadratic, make_table(Y, TIMES, X1=scale * (centre + Z1)), **FIT_OPTIONS), exact)


@pytest.mark.parametrize(("centre", "scale"), [(1010, 2), (370, 0.02)])
def test_fit_is_invariant_to_the_centre_when_the_slope_is_declared_positive(centre, scale):
    @mo.model
    def increasing(X1, b0=mo.Normal(1, sd=1), b1=mo.Positive(0.01), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + b1 * X1, sd=a)

    rows = {"b0": np.array([1, -centre]), "b1": np.array([0, 1 / scale])}
    exact = transform_solution(solve_random_intercept(Y, [1, Z1]), rows)
    assert_identified(mo.fit(increasing, make_table(Y, TIMES, X1=scale * (centre + Z1)), **FIT_OPTIONS), exact)


def test_covariate_that_differs_in_two_subjects_is_centred():
    rng, is_late = np.random.default_rng(103), (np.arange(400)[:, None] % 200 == 7) * 1.0
    z = rng.normal(size=(400, 1))
    y = 3 + 0.5 * z + 3 * is_late + 0.5 * rng.normal(size=(400, 1)) + 0.3 * rng.normal(size=(400, 5))
    exact = transform_solution(solve_random_intercept(y, [1, z, is_late]), {"b2": np.array([0, 0, 1])})
    assert_identified(mo.fit(regression, make_table(y, TIMES, X1=z, X2=2020 + is_late), **FIT_OPTIONS), exact)


@cache
def solve_bolus():
    """Return the coefficients of log DV on (1, -TIME, -Z1), their covariance and the -2LL of DV."""
    coefficients, covariance, deviance = solve_random_intercept(LOG_Y, [1, -TIMES, -Z1])
    return coefficients, covariance, deviance + 2 * LOG_Y.sum()


# The intercept is a logarithm, so a larger centre would take it beyond the floating-point range.
@settings(max_examples=4)
@given(st.floats(-1500, 1500), scales)
@example(1500.0, 1e-3)
def test_fit_is_invariant_to_a_covariate_with_a_shared_coefficient(centre, scale):
    fit = mo.fit(shared, make_table(np.exp(LOG_Y), TIMES, DOSE, X1=scale * (centre + Z1)), **FIT_OPTIONS)
    assert_identified(fit, transform_solution(solve_bolus(), {"beta": np.array([0, 0, 1 / scale])}))


@settings(max_examples=4)
@given(st.floats(-1500, 1500), st.floats(-2, 6).map(lambda exponent: 10.0**exponent))
@example(1000.0, 2.0)
def test_fit_is_invariant_to_a_covariate_in_an_exponent(centre, scale):
    exact = transform_solution(solve_bolus(), {"theta": np.array([0, 0, 1 / scale]), "k": np.array([0, 1, 0])})
    fit = mo.fit(power, make_table(np.exp(LOG_Y), TIMES, DOSE, X1=scale * (centre + Z1)), **FIT_OPTIONS)
    log_theta, log_se = exact.values.pop("theta"), exact.errors["theta"]
    assert_identified(fit, exact)
    estimate = fit.estimates["theta"]
    assert np.log(estimate.value) == pytest.approx(log_theta, abs=0.25 * log_se)
    assert estimate.se / estimate.value == pytest.approx(log_se, rel=0.15)


@settings(max_examples=6)
@given(st.floats(-4, 4).map(lambda exponent: 10.0**exponent), scales)
@example(3600.0, 1e6)
@example(1 / 168, 1e-6)
def test_fit_from_the_same_start_is_invariant_to_the_units_of_time_and_dv(time_unit, dv_unit):
    jacobian = 2 * LOG_Y.size * np.log(dv_unit)
    exact = transform_solution(solve_bolus(), {"k": np.array([0, 1 / time_unit, 0])}, jacobian)
    assert_identified(
        mo.fit(power, make_table(dv_unit * np.exp(LOG_Y), time_unit * TIMES, DOSE, X1=Z1), **FIT_OPTIONS), exact
    )


@pytest.mark.parametrize(("centre", "seed"), [(0, 1), (0, 2), (1995, 3), (1995, 4)])
def test_exactly_collinear_covariates_are_not_separable(centre, seed):
    fit = mo.fit(regression, make_table(Y, TIMES, X1=centre + Z1, X2=2.54 * (centre + Z1)), seed=seed, **FIT_OPTIONS)
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(solve_random_intercept(Y, [1, Z1])[2], abs=0.5)
    assert len(fit.inseparable) == 1 and {"b1", "b2"} <= set(fit.inseparable[0]), fit
    assert np.isnan([fit.estimates["b1"].se, fit.estimates["b2"].se]).all()


YEARS = np.arange(2011.0, 2017.0)
CENTRED_DESIGN = np.column_stack([np.ones(len(YEARS)), YEARS - YEARS.mean()])
# Maps the intercept at the mean year, and the slope, to those at year 0.
UNCENTRING = np.array([[1, -YEARS.mean()], [0, 1]])


def define_trend(YEAR, b0=mo.Normal(10, sd=1), b1=mo.Normal(0, sd=0.1), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * YEAR, sd=a)


def build_covariance(sd0, sd1, correlation):
    return np.outer([sd0, sd1], [sd0, sd1]) * [[1, correlation], [correlation, 1]]


@pytest.fixture(scope="module")
def trend_y():
    rng = np.random.default_rng(103)
    effects = rng.multivariate_normal([20, 0.8], build_covariance(2, 0.5, 0.3), 50)
    return effects @ CENTRED_DESIGN.T + 0.7 * rng.normal(size=(50, len(YEARS)))


@pytest.fixture(scope="module")
def solution(trend_y):
    """The closed form of a balanced design, at year 0: the `ExactFit`, and the effects' means and covariance."""
    y = trend_y
    coefficients = np.linalg.lstsq(CENTRED_DESIGN, y.T)[0]
    variance = ((y - coefficients.T @ CENTRED_DESIGN.T) ** 2).sum() / (len(y) * (len(YEARS) - 2))
    total, mean = np.cov(coefficients, bias=True), coefficients.mean(axis=1)
    omega = total - variance * np.linalg.inv(CENTRED_DESIGN.T @ CENTRED_DESIGN)
    covariance = CENTRED_DESIGN @ omega @ CENTRED_DESIGN.T + variance * np.eye(len(YEARS))
    totals, sds = (UNCENTRING @ total @ UNCENTRING.T).diagonal(), (UNCENTRING @ omega @ UNCENTRING.T).diagonal() ** 0.5
    values = [*UNCENTRING @ mean, variance**0.5, *sds]
    residual_df = len(y) * (len(YEARS) - 2)
    variance_errors = np.sqrt(2 * totals**2 / len(y) + 2 * (totals - sds**2) ** 2 / residual_df)
    errors = [*np.sqrt(totals / len(y)), np.sqrt(variance / (2 * residual_df)), *variance_errors / (2 * sds)]
    labels, deviance = (
        ("b0", "b1", "a", "sd(b0)", "sd(b1)"),
        compute_linear_deviance(y, CENTRED_DESIGN @ mean, covariance),
    )
    gain = UNCENTRING @ omega @ np.linalg.inv(total)
    return (
        ExactFit(dict(zip(labels, values, strict=True)), dict(zip(labels, errors, strict=True)), deviance),
        (coefficients.T - mean) @ gain.T,
        gain @ (total - omega) @ UNCENTRING.T,
    )


@pytest.fixture(scope="module")
def fit(trend_y):
    model = mo.model(correlated=[("b0", "b1")])(define_trend)
    return mo.fit(model, make_table(trend_y, YEARS - YEARS[0], YEAR=YEARS), **FIT_OPTIONS)


def test_correlated_slope_on_calendar_years_matches_the_closed_form(fit, solution):
    assert_identified(fit, solution[0])


def test_effects_are_those_of_the_declared_parameters(fit, solution):
    _, means, covariance = solution
    assert np.abs((fit.effects.modes - means) / np.sqrt(covariance.diagonal())).max() < 0.15
    np.testing.assert_allclose(fit.effects.covariances.mean(axis=0), covariance, rtol=0.05)
    expected = build_covariance(*(fit.values[label] for label in ("sd(b0)", "sd(b1)", "corr(b0,b1)")))
    np.testing.assert_allclose(fit.effects.population, expected, rtol=1e-9)


def test_own_values_evaluate_as_the_maximum(fit, solution):
    assert_identified(mo.evaluate(fit.model, fit.data, at=fit.values, threads=1), solution[0])


def test_saved_fit_loads_and_resumes_at_the_maximum(fit, solution, tmp_path):
    fit.save(tmp_path / "trend.fit")
    loaded = mo.load(tmp_path / "trend.fit")
    assert loaded.values == fit.values
    assert_identified(loaded.resume(**FIT_OPTIONS), solution[0])


@pytest.mark.parametrize("slope_sd", [0.002, 0.3])
def test_uncorrelated_slope_on_calendar_years_matches_the_exact_likelihood(slope_sd, tmp_path):
    """Independent effects at year 0 are a different model from independent effects at the mean year."""
    rng, design = np.random.default_rng(104), np.column_stack([np.ones(len(YEARS)), YEARS])
    y = rng.normal([-1500, 0.8], [1500 * slope_sd, slope_sd], (50, 2)) @ design.T + 0.7 * rng.normal(size=(50, 6))

    def compute_deviance(level, b1, a, sd0, sd1):
        covariance = design @ build_covariance(sd0, sd1, 0) @ design.T + a**2 * np.eye(len(YEARS))
        return compute_linear_deviance(y, CENTRED_DESIGN @ [level, b1], covariance)

    def compute_profile_deviance(x):
        return compute_deviance(y.mean(), (y @ CENTRED_DESIGN[:, 1]).mean() / (CENTRED_DESIGN[:, 1] ** 2).sum(), *x)

    start = np.array([0.7, 1500 * slope_sd, slope_sd])
    minimum = optimize.minimize(lambda x: compute_profile_deviance(x * start), np.ones(3), method="Nelder-Mead").fun
    fit = mo.fit(mo.model(define_trend), make_table(y, YEARS - YEARS[0], YEAR=YEARS), **FIT_OPTIONS)
    fit.save(tmp_path / "trend.fit")
    evaluation = mo.evaluate(fit.model, fit.data, at=fit.values, threads=1)
    for result in (fit, evaluation, mo.load(tmp_path / "trend.fit").resume(**FIT_OPTIONS)):
        b0, b1, a, sd0, sd1 = result.values.values()
        assert result.arrived, result
        assert result.minus_2_log_likelihood == pytest.approx(minimum, abs=0.5)
        assert compute_deviance(b0 + b1 * YEARS.mean(), b1, a, sd0, sd1) == pytest.approx(minimum, abs=0.5)
        omega = build_covariance(sd0, sd1, 0)
        covariance = design @ omega @ design.T + a**2 * np.eye(len(YEARS))
        se = np.sqrt(np.linalg.inv(len(y) * CENTRED_DESIGN.T @ np.linalg.solve(covariance, CENTRED_DESIGN))[1, 1])
        assert result.estimates["b1"].se == pytest.approx(se, rel=0.15)
        modes = np.linalg.solve(covariance, (y - design @ [b0, b1]).T).T @ design @ omega
        np.testing.assert_allclose(result.effects.modes @ design.T, modes @ design.T, atol=0.02)
