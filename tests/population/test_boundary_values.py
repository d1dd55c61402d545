"""Values on a bound, such as a boundary fit's own estimates, are valid input."""

import numpy as np
import pytest
from oracles import compute_linear_deviance, integrate_deviance, make_normal_grid, make_table
from scipy import stats

import monro as mo

TIMES = np.linspace(-1, 1, 6)
DESIGN = np.vander(TIMES, 3, increasing=True)
CORRELATION_LABELS = ("corr(b0,b1)", "corr(b0,b2)", "corr(b1,b2)")
FIT_OPTIONS = {"threads": 1, "progress": False}


@mo.model(correlated=[("b0", "b1", "b2")])
def curve(TIME, b0=mo.Normal(10, sd=1), b1=mo.Normal(0, sd=1), b2=mo.Normal(1, sd=1), a=mo.Positive(0.5)):
    return mo.observe.Normal(b0 + b1 * TIME + b2 * TIME**2, sd=a)


@mo.model
def counts(rate=mo.LogNormal(5, sd=0.4), dispersion=mo.Positive(0.2)):
    return mo.observe.NegativeBinomial(rate, dispersion=dispersion)


@mo.model
def inhibition(TIME, base=mo.LogNormal(100, sd=0.2), imax=mo.Fraction(0.6), rate=mo.LogNormal(1), a=mo.Positive(2)):
    return mo.observe.Normal(base * (1 - imax * (1 - np.exp(-rate * (TIME + 1)))), sd=a)


def compute_covariances(values):
    """Return the covariance of the effects, and that of a subject's observations."""
    sds, correlation = np.array([values[f"sd(b{i})"] for i in range(3)]), np.eye(3)
    correlation[np.triu_indices(3, 1)] = correlation[np.tril_indices(3, -1)] = [values[x] for x in CORRELATION_LABELS]
    omega = correlation * np.outer(sds, sds)
    return omega, DESIGN @ omega @ DESIGN.T + values["a"] ** 2 * np.eye(len(TIMES))


@pytest.fixture(scope="module")
def y():
    rng = np.random.default_rng(1)
    return rng.normal([10, 0, 1], 1, (40, 3)) @ DESIGN.T + 0.5 * rng.normal(size=(40, len(TIMES)))


@pytest.mark.parametrize(
    "at",
    [
        {"sd(b0)": 0},
        {"sd(b1)": 0, "sd(b2)": 0, "corr(b0,b1)": 0.5},
        {"corr(b0,b1)": -1},
        dict(zip(CORRELATION_LABELS, (0.6, 0.8, 0.96), strict=True)),
        # Rounded from a singular matrix, and indefinite.
        dict(zip(CORRELATION_LABELS, (0.7071, 0.5, 0.966), strict=True)),
        dict(zip(CORRELATION_LABELS, (1, -1, -1), strict=True)),
    ],
)
def test_boundary_values_give_the_exact_likelihood_and_forecast_and_a_fit_leaves_them(y, at):
    data, mean, (omega, covariance) = make_table(y, TIMES), DESIGN @ [10, 0, 1], compute_covariances(curve.starts | at)
    evaluation = mo.evaluate(curve, data, at=at, threads=1)
    assert evaluation.minus_2_log_likelihood == pytest.approx(compute_linear_deviance(y, mean, covariance), abs=0.3)
    assert not evaluation.arrived and evaluation.values == pytest.approx(curve.starts | at, abs=1e-12)
    expected = mean + DESIGN @ omega @ DESIGN.T @ np.linalg.solve(covariance, y[0] - mean)
    np.testing.assert_allclose(mo.forecast(curve.starting_at(at), make_table(y[:1], TIMES)).IPRED, expected, atol=0.04)
    # With free residual variance and a full block, the maximum has a closed form.
    coefficients = np.linalg.lstsq(DESIGN, y.T)[0]
    variance = ((y - coefficients.T @ DESIGN.T) ** 2).sum() / (3 * len(y))
    residual_projection = np.eye(len(TIMES)) - DESIGN @ np.linalg.pinv(DESIGN)
    best_covariance = DESIGN @ np.cov(coefficients, bias=True) @ DESIGN.T + variance * residual_projection
    fit = mo.fit(curve, data, start=at, **FIT_OPTIONS)
    assert fit.arrived and not fit.boundary
    minimum = compute_linear_deviance(y, DESIGN @ coefficients.mean(axis=1), best_covariance)
    assert fit.minus_2_log_likelihood == pytest.approx(minimum, abs=0.3)


@pytest.mark.parametrize(
    ("model", "start"),
    [(counts, {"dispersion": 0}), (inhibition, {"imax": 1}), (inhibition, {"imax": 0}), (inhibition, {"rate": 0})],
)
@pytest.mark.parametrize("starts", [0, 5])
def test_fit_leaves_a_typical_value_on_its_bound(model, start, starts):
    data = mo.simulate(model, make_table(np.ones((40, len(TIMES))), TIMES)).dataset()
    fit, expected = mo.fit(model, data, start=start, starts=starts, **FIT_OPTIONS), mo.fit(model, data, **FIT_OPTIONS)
    assert fit.arrived and fit.minus_2_log_likelihood == pytest.approx(expected.minus_2_log_likelihood, abs=0.4)


def test_boundary_fit_is_reproduced_from_its_own_values():
    @mo.model
    def constant(level=mo.Normal(1e-8), a=mo.Positive(1e-9)):
        return mo.observe.Normal(level, sd=a)

    noise = np.random.default_rng(1).normal(size=(30, 6))
    y = 1e-9 * (10 + noise - 0.8 * noise.mean(axis=1, keepdims=True))
    data, expected = make_table(y, TIMES), -2 * stats.norm.logpdf(y, y.mean(), y.std()).sum()
    values = mo.fit(constant, data, **FIT_OPTIONS).values
    assert values["sd(level)"] == 0
    for result in (
        mo.evaluate(constant, data, at=values, threads=1),
        mo.fit(constant, data, start=values, **FIT_OPTIONS),
        mo.fit(constant.starting_at(values).fixing(["sd(level)"]), data, **FIT_OPTIONS),
        mo.fit(constant.fixing(["sd(level)"]), data, start=values, **FIT_OPTIONS),
    ):
        assert result.arrived and result.minus_2_log_likelihood == pytest.approx(expected, abs=0.1)
    np.testing.assert_allclose(mo.predict(constant, data, start=values).PRED, y.mean(), rtol=1e-3)


def test_zero_dispersion_has_the_poisson_likelihood():
    rng, (z, log_weights) = np.random.default_rng(1), make_normal_grid()
    y = rng.poisson(5 * np.exp(rng.normal(0, 0.4, (50, 1))), (50, len(TIMES)))
    expected = integrate_deviance(stats.poisson.logpmf(y, 5 * np.exp(0.4 * z[:, None, None])), log_weights)
    for model in (counts.fixing({"dispersion": 0}), counts.starting_at({"dispersion": 0})):
        assert mo.evaluate(model, make_table(y, TIMES)).minus_2_log_likelihood == pytest.approx(expected, abs=0.2)


def test_zero_sd_stays_zero_when_its_typical_value_changes():
    model = curve.starting_at({"sd(b0)": 0}).starting_at({"b0": 1e-3})
    assert model.starts["sd(b0)"] < 1e-12 and "sd(b0)" not in model.fixing(["sd(b0)"]).starts


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"a": 0}, "starting value of a is 0, where the likelihood"),
        ({"a": -1}, "starting value of a is -1"),
        ({"sd(b0)": -1}, "must be above 0, or 0"),
        ({"corr(b0,b1)": 1.0001}, "No correlation matrix"),
        ({"corr(b0,b1)": np.nan}, "No correlation matrix"),
        (dict(zip(CORRELATION_LABELS, (0.6, 0.8, 0.97), strict=True)), "No correlation matrix"),
    ],
)
def test_invalid_starts_are_rejected(y, start, message):
    with pytest.raises(mo.ModelError, match=message):
        mo.fit(curve, make_table(y, TIMES), start=start, **FIT_OPTIONS)


def test_declared_start_must_be_inside_its_range():
    with pytest.raises(mo.ModelError, match="above 0"):
        mo.Positive(0)
