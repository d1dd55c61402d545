"""Fits by quadrature: their accuracy, when the default takes that route, and when it cannot be trusted."""

import numpy as np
import pytest
from oracles import find_exact_fit, integrate_deviance, log_normal_density, make_normal_grid, make_table
from scipy import special, stats

import monro as mo

TIMES = np.arange(5.0)
# lme4's glmer with bobyqa and tolPwrss=1e-12: -2LL, then each estimate and standard error.
LME4_FITS = {
    ("toenail", 25): (
        1250.8318,
        [-1.614589, -0.160025, -0.390831, -0.136750, 4.000386],
        [0.43276, 0.58271, 0.044353, 0.067976],
    ),
    ("toenail", 100): (
        1250.7950,
        [-1.618285, -0.160773, -0.391002, -0.136790, 4.006585],
        [0.43427, 0.58393, 0.044380, 0.068013],
    ),
    ("epilepsy", 25): (
        1330.5815,
        [1.833775, 0.884432, -0.335009, 0.484237, -0.161087, 0.338260, 0.502818],
        [0.10557, 0.13123, 0.14805, 0.34728, 0.054576, 0.20334],
    ),
}


@mo.model
def logistic(TIME, TRT, mean=mo.Normal(0, sd=1), slope=mo.Real(0), b=mo.Real(0)):
    return mo.observe.Bernoulli(logit=mean + slope * TIME + b * TRT)


def draw_binary_outcomes(seed, sd, subject_count=60):
    rng, treatments = np.random.default_rng(seed), np.arange(subject_count)[:, None] % 2
    logits = 0.5 + sd * rng.normal(size=(subject_count, 1)) - 0.3 * TIMES + 0.5 * treatments
    return (rng.random(logits.shape) < special.expit(logits)) * 1.0, treatments


def assert_matches_precisely(fit, exact):
    assert (fit.verdict, fit.route) == ("arrived", "quadrature"), fit
    for name, value in exact.values.items():
        assert abs(fit.estimates[name].value - value) < 0.03 * exact.errors[name], (name, value, fit)
        assert fit.estimates[name].se == pytest.approx(exact.errors[name], rel=0.02), name
    assert fit.minus_2_log_likelihood == pytest.approx(exact.deviance, abs=0.02)


@pytest.mark.parametrize(("name", "node_count"), LME4_FITS)
def test_default_fit_matches_lme4(shared_directory, project_root, name, node_count):
    deviance, values, errors = LME4_FITS[name, node_count]
    fit = mo.fit(project_root / f"examples/{name}.py", shared_directory / f"reference/data/{name}.csv")
    assert (fit.verdict, fit.route) == ("arrived", "quadrature")
    # On toenail, 25 nodes leave lme4 an error of 0.04.
    assert fit.minus_2_log_likelihood == pytest.approx(
        deviance, abs=0.05 if (name, node_count) == ("toenail", 25) else 0.005
    )
    assert (np.abs(fit.table.value - values) / fit.table.se).max() < 0.02
    assert fit.table.se.to_numpy()[:-1] == pytest.approx(errors, rel=0.01)


@pytest.mark.parametrize("sd", [1.0, 6.0])
def test_default_fit_matches_a_dense_grid_on_any_number_of_threads(sd):
    (y, treatments), (z, log_weights) = draw_binary_outcomes(1, sd), make_normal_grid(301)

    def compute_deviance(mean, slope, b, sd):
        logits = mean + sd * z[:, None, None] + slope * TIMES + b * treatments
        return integrate_deviance(special.log_expit((2 * y - 1) * logits), log_weights)

    fit, other = (mo.fit(logistic, make_table(y, TIMES, TRT=treatments), threads=threads) for threads in (1, 3))
    assert_matches_precisely(fit, find_exact_fit(compute_deviance, {"mean": 1, "slope": -0.3, "b": 1, "sd(mean)": sd}))
    assert fit.table.equals(other.table)


def test_model_with_an_ode_matches_its_solution_on_a_dense_grid():
    @mo.model
    def model(rate=mo.LogNormal(0.01, sd=0.5), a=mo.Positive(1)):
        amount = mo.state(cmt=1)
        mo.ode({amount: -rate * amount**2})
        return mo.observe.Normal(amount, sd=a)

    rng, times, (z, log_weights) = np.random.default_rng(2), TIMES + 1, make_normal_grid(401)
    y = 1 / (0.01 + 0.01 * np.exp(0.4 * rng.normal(size=(15, 1))) * times) + 4 * rng.normal(size=(15, 5))

    def compute_deviance(rate, a, sd):
        amounts = 1 / (0.01 + rate * np.exp(sd * z[:, None, None]) * times)
        return integrate_deviance(log_normal_density(y, amounts, a), log_weights)

    fit = mo.fit(model, make_table(y, times, dose=100), method="quadrature", starts=0)
    assert_matches_precisely(fit, find_exact_fit(compute_deviance, {"rate": 0.01, "a": 4, "sd(rate)": 0.4}))


def test_variance_of_zero_gives_the_logistic_regression():
    y, treatments = draw_binary_outcomes(3, 0.0)
    y[:, 0], y[:, 1] = np.arange(60) % 3 == 0, np.arange(60) % 3 != 0

    def compute_deviance(mean, slope, b):
        return -2 * special.log_expit((2 * y - 1) * (mean + slope * TIMES + b * treatments)).sum()

    exact, table = (
        find_exact_fit(compute_deviance, {"mean": 1, "slope": 1, "b": 1}),
        make_table(y, TIMES, TRT=treatments),
    )
    fit = mo.fit(logistic, table)
    assert fit.boundary == ("sd(mean)",)
    assert_matches_precisely(fit, exact)
    assert_matches_precisely(mo.fit(logistic.fixing({"sd(mean)": 0}), table), exact)


def test_complete_separation_is_on_the_boundary():
    y, treatments = draw_binary_outcomes(4, 1.0)
    fit = mo.fit(logistic, make_table(y * (1 - treatments), TIMES, TRT=treatments))
    assert (fit.verdict, fit.route, fit.boundary) == ("arrived", "quadrature", ("b",))
    assert "mean" in mo.fit(logistic, make_table(0 * y, TIMES, TRT=treatments)).boundary


@pytest.mark.parametrize("start", [{"sd(mean)": 1e-8}, {"sd(mean)": 1e3}, {"mean": 300}, {"slope": -50, "b": 100}])
def test_large_study_arrives_from_an_extreme_start(start):
    y, treatments = draw_binary_outcomes(8, 1.5, subject_count=1500)
    data = mo.read(make_table(y, TIMES, TRT=treatments))
    expected, fit = (mo.fit(logistic, data, start=x, method="quadrature", starts=0) for x in ({}, start))
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(expected.minus_2_log_likelihood, abs=0.02)


def test_censored_rows_match_a_dense_grid():
    @mo.model
    def model(TIME, mean=mo.Normal(0, sd=1), slope=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(mean + slope * TIME, sd=a)

    rng, (z, log_weights) = np.random.default_rng(9), make_normal_grid(121)
    y = np.maximum(rng.normal(1, 1, (30, 1)) - 0.3 * TIMES + 0.6 * rng.normal(size=(30, 5)), 0.1)

    def compute_deviance(mean, slope, a, sd):
        x = mean + sd * z[:, None, None] + slope * TIMES
        log_densities = np.where(y == 0.1, special.log_ndtr((y - x) / a), log_normal_density(y, x, a))
        return integrate_deviance(log_densities, log_weights)

    exact = find_exact_fit(compute_deviance, {"mean": 1, "slope": -0.3, "a": 0.6, "sd(mean)": 1})
    assert_matches_precisely(mo.fit(model, make_table(y, TIMES, CENS=(y == 0.1) * 1)), exact)


@pytest.mark.parametrize(
    "transform",
    [lambda x: x + 1.5 * (x > 0.3), lambda x: mo.maximum(x, 0) * 2, abs],
    ids=["jump", "kink", "fold"],
)
def test_likelihood_that_is_not_smooth_in_an_effect_is_left_to_saem(transform):
    @mo.model
    def model(TIME, mean=mo.Normal(0.3, sd=0.6), base=mo.Real(0, fixed=True)):
        return mo.observe.Poisson(mo.exp(base + transform(mean)))

    rng = np.random.default_rng(5)
    table = make_table(rng.poisson(np.exp(2 * np.maximum(rng.normal(0.3, 0.6, (40, 1)), 0) + 0 * TIMES)), TIMES)
    result = mo.evaluate(model, table, method="quadrature")
    assert not result.arrived
    assert "Quadrature is inaccurate" in result.explanation
    assert mo.evaluate(model, table).route == "saem"


def test_distant_second_mode_is_reported():
    @mo.model
    def model(root=mo.Normal(0.2, sd=1), a=mo.Positive(0.01, fixed=True)):
        return mo.observe.Normal(root**2, sd=a)

    rng = np.random.default_rng(6)
    table = make_table(rng.uniform(0.5, 2, (20, 1)) + 0.01 * rng.normal(size=(20, 5)), TIMES)
    result = mo.fit(model.fixing({"sd(root)": 1}), table, method="quadrature", starts=0)
    assert not result.arrived
    assert "second mode" in result.explanation


def test_dose_of_zero_under_a_logarithm_has_finite_derivatives():
    @mo.model
    def model(DOSE, mean=mo.Normal(0, sd=1), power=mo.Positive(0.5)):
        return mo.observe.Bernoulli(logit=mean + DOSE**power)

    @mo.model
    def logarithmic(DOSE, mean=mo.Normal(0, sd=1), power=mo.Real(0.5)):
        return mo.observe.Bernoulli(logit=mean + mo.exp(power * mo.log(DOSE)))

    rng = np.random.default_rng(7)
    y = rng.random((80, 5)) < special.expit(rng.normal(-1, 1, (80, 1)) + TIMES**0.6)
    first, second = (mo.fit(x, make_table(y * 1.0, TIMES, DOSE=TIMES), starts=0) for x in (model, logarithmic))
    assert first.route == second.route == "quadrature"
    assert first.table.value.to_numpy() == pytest.approx(second.table.value.to_numpy(), abs=0.005)


def test_too_many_effects_are_refused_with_an_alternative():
    effect = mo.Normal(0, sd=1)

    @mo.model
    def model(TIME, a=effect, b=effect, c=effect, d=effect, e=effect):
        return mo.observe.Poisson(mo.exp(a + b * TIME + c * TIME**2 + d * TIME**3 + e * TIME**4))

    with pytest.raises(mo.ModelError, match=r"at most 4 random effects.*default method"):
        mo.fit(model, make_table(stats.poisson.rvs(2, size=(10, 5), random_state=1), TIMES), method="quadrature")
