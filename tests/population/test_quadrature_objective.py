"""The quadrature objective's values and derivatives, against SciPy's quadrature, dense grids and closed forms."""

import numpy as np
import pytest
from oracles import compute_linear_deviance, integrate_deviance, make_normal_grid, make_table
from scipy import integrate, special, stats

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.quadrature import integrator
from monro.population.objectives.quadrature.objective import QuadratureObjective
from monro.population.objectives.quadrature.rules import MAX_EFFECT_COUNT, build_rules
from monro.population.problem.problem import Problem

KEY, INFORMATION = RandomKey(0), Request("information")
TIMES = np.arange(5.0)


def create_objective(model, table):
    problem = Problem(EventTable(model, mo.read(table)), WorkerPool(1))
    return QuadratureObjective(problem, problem.observed_subjects, problem.create_settings())


def evaluate_verified(objective):
    theta = objective.problem.parameterisation.initial_theta
    evaluation, state = objective.evaluate(theta, objective.init(theta, KEY), INFORMATION, KEY)
    error, better_state = objective.verify_state(theta, state)
    assert not error.failure_reason
    return objective.evaluate(theta, better_state, INFORMATION, KEY)[0] if better_state else evaluation


def assert_derivatives_match(evaluation, compute_deviance, values, slopes, steps, tolerance):
    """Compare with central differences in `values`, whose derivatives with respect to theta are `slopes`."""
    offsets, count = np.diag(steps), len(values)
    score = np.array([compute_deviance(*values - x) - compute_deviance(*values + x) for x in offsets]) / (4 * steps)
    information = np.empty((count, count))
    for i, j in zip(*np.tril_indices(count), strict=True):
        terms = [a * b * compute_deviance(*values + a * offsets[i] + b * offsets[j]) for a in (1, -1) for b in (1, -1)]
        information[i, j] = information[j, i] = sum(terms) / (8 * steps[i] * steps[j])
    scales = np.abs(information.diagonal()) ** -0.5
    derivatives = evaluation.derivatives
    assert evaluation.deviance == pytest.approx(compute_deviance(*values), abs=tolerance)
    assert derivatives.score / slopes * scales == pytest.approx(score * scales, abs=tolerance)
    actual = derivatives.observed_information * np.outer(scales / slopes, scales / slopes)
    assert actual == pytest.approx(information * np.outer(scales, scales), abs=tolerance)


@pytest.mark.parametrize("effect_count", range(1, MAX_EFFECT_COUNT + 1))
def test_rules_give_the_normal_moments(effect_count):
    rules = build_rules(effect_count)
    for blocks in np.split(rules.blocks, rules.block_starts[1:-1]):
        *z, log_weights = blocks.transpose(1, 0, 2)
        weights = np.exp(log_weights - np.square(z).sum(axis=0) / 2)
        moments = [(weights * z[-1] ** power).sum() for power in range(7)]
        assert moments == pytest.approx([1, 0, 1, 0, 3, 0, 15], abs=1e-13, rel=1e-13)


def test_subject_likelihoods_match_adaptive_quadrature():
    @mo.model
    def model(TIME, mean=mo.Normal(-1, sd=5), slope=mo.Real(-0.4)):
        return mo.observe.Bernoulli(logit=mean + slope * TIME)

    y = np.array([[0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 1]])
    evaluation = evaluate_verified(create_objective(model, make_table(y, TIMES)))

    def compute_density(x, row):
        return stats.bernoulli.pmf(row, special.expit(x - 0.4 * TIMES)).prod() * stats.norm.pdf(x, -1, 5)

    expected = np.log([integrate.quad(compute_density, -45, 45, args=(row,), points=[-5, 0, 5])[0] for row in y])
    assert np.abs(evaluation.log_likelihoods - expected).sum() < 0.005


@pytest.mark.parametrize("is_row_wise", [True, False])
def test_derivatives_of_counts_with_a_dispersion_match_a_dense_grid(monkeypatch, is_row_wise):
    @mo.model
    def model(TIME, X, rate=mo.LogNormal(2, sd=0.6), slope=mo.Real(-0.2), b=mo.Real(0.3), k=mo.Positive(0.2)):
        return mo.observe.NegativeBinomial(rate * mo.exp(slope * TIME + b * X), k)

    monkeypatch.setattr(integrator, "has_independent_rows", lambda _: is_row_wise)
    rng = np.random.default_rng(1)
    x = rng.normal(size=(30, 5))
    y = rng.poisson(3 * np.exp(0.7 * rng.normal(size=(30, 1)) - 0.2 * TIMES + 0.2 * x))
    z, log_weights = make_normal_grid(61)

    def compute_deviance(log_rate, slope, b, log_k, variance):
        mean, k = np.exp(log_rate + variance**0.5 * z[:, None, None] + slope * TIMES + b * x), np.exp(log_k)
        return integrate_deviance(stats.nbinom.logpmf(y, 1 / k, 1 / (1 + k * mean)), log_weights)

    evaluation = evaluate_verified(create_objective(model, make_table(y, TIMES, X=x)))
    values, slopes = np.array([np.log(2), -0.2, 0.3, np.log(0.2), 0.36]), np.array([1, 1, 1, 1, 0.36])
    assert_derivatives_match(evaluation, compute_deviance, values, slopes, np.full(5, 1e-3), 2e-3)


@pytest.mark.parametrize(
    ("first_sd", "second_sd", "correlation"), [(1.0, 0.5, 0.3), (0.01, 0.5, 0.5), (1.5, 0.4, 0.99998)]
)
def test_derivatives_of_two_correlated_effects_hold_next_to_the_bounds(first_sd, second_sd, correlation):
    @mo.model(correlated=[("mean", "slope")])
    def model(TIME, mean=mo.Normal(0.5, sd=first_sd), slope=mo.Normal(-0.3, sd=second_sd)):
        return mo.observe.Bernoulli(logit=mean + slope * TIME)

    rng = np.random.default_rng(2)
    y = rng.random((20, 5)) < special.expit(rng.normal(size=(20, 1)) + rng.normal(-0.3, 0.5, (20, 1)) * TIMES)
    z, log_weights = make_normal_grid(41)
    first_z, second_z = (x.reshape(-1, 1, 1) for x in np.meshgrid(z, z))

    def compute_deviance(mean, slope, first_variance, second_variance, correlation):
        # Complex arithmetic continues the likelihood beyond a correlation of 1.
        slope_z = correlation * first_z + np.sqrt(1 - correlation**2 + 0j) * second_z
        odds = np.exp(mean + first_variance**0.5 * first_z + (slope + second_variance**0.5 * slope_z) * TIMES)
        likelihoods = (np.where(y, odds, 1) / (1 + odds)).prod(axis=2).real
        return -2 * np.log(np.exp(np.add.outer(log_weights, log_weights)).ravel() @ likelihoods).sum()

    start = model.starting_at({"corr(mean,slope)": correlation})
    evaluation = evaluate_verified(create_objective(start, make_table(y * 1.0, TIMES)))
    values = np.array([0.5, -0.3, first_sd**2, second_sd**2, correlation])
    slopes = np.array([1, 1, first_sd**2, second_sd**2, (1 - correlation**2) / 2])
    steps = np.array([1e-3, 1e-3, first_sd**2 / 100, 1e-3, 1e-2])
    assert_derivatives_match(evaluation, compute_deviance, values, slopes, steps, 0.01)


# At the first SD, rounding the residuals costs 1e-11 of a complete-data information that is 1e8 times the result.
@pytest.mark.parametrize(("residual_sd", "tolerance"), [(1e-4, 1e-3), (1.0, 1e-6), (100.0, 1e-6)])
def test_linear_model_matches_its_closed_form_however_informative_the_data(residual_sd, tolerance):
    @mo.model
    def model(TIME, a=mo.Normal(1, sd=1), b=mo.Normal(0, sd=0.5), c=mo.Normal(0, sd=0.1), s=mo.Positive(residual_sd)):
        return mo.observe.Normal(a + b * TIME + c * TIME**2, sd=s)

    rng, design = np.random.default_rng(3), TIMES ** np.arange(3)[:, None]
    y = rng.normal([1, 0, 0], [1, 0.5, 0.1], (10, 3)) @ design + residual_sd * rng.normal(size=(10, 5))
    covariance = design.T @ np.diag([1, 0.25, 0.01]) @ design + residual_sd**2 * np.eye(5)
    evaluation = evaluate_verified(create_objective(model, make_table(y, TIMES)))
    assert evaluation.deviance == pytest.approx(compute_linear_deviance(y, 1, covariance), abs=1e-5)
    expected = 10 * design @ np.linalg.solve(covariance, design.T)
    for information in (evaluation.derivatives.observed_information, evaluation.derivatives.scoring_information):
        assert information[:3, :3] == pytest.approx(expected, abs=tolerance * expected.max())


def test_repeated_events_match_a_dense_grid_with_a_shape_below_one():
    @mo.model
    def model(TIME, rate=mo.LogNormal(0.8, sd=0.5), shape=mo.Positive(0.7)):
        return mo.observe.Event(cumulative=(rate * TIME) ** shape, repeated=True)

    rng = np.random.default_rng(4)
    times = np.sort(rng.exponential(2, (15, 3)), axis=1) * rng.lognormal(0, 1.5, (15, 1))
    z, log_weights = make_normal_grid(61)

    def compute_deviance(log_rate, log_shape, variance):
        shape, rates = np.exp(log_shape), np.exp(log_rate + variance**0.5 * z[:, None, None])
        log_hazards = np.log(shape * rates) + (shape - 1) * np.log(rates * times[:, :2])
        return integrate_deviance(np.concatenate([log_hazards, -((rates * times[:, 2:]) ** shape)], 2), log_weights)

    evaluation = evaluate_verified(create_objective(model, make_table(np.tile([1.0, 1, 0], (15, 1)), times)))
    values, slopes = np.array([np.log(0.8), np.log(0.7), 0.25]), np.array([1, 1, 0.25])
    assert_derivatives_match(evaluation, compute_deviance, values, slopes, np.full(3, 1e-3), 2e-3)


@pytest.mark.parametrize(
    ("build_observation_model", "has_k", "expected"),
    [
        (lambda x, k, time: mo.observe.Bernoulli(logit=x), False, True),
        (lambda x, k, time: mo.observe.Bernoulli(1 / (1 + mo.exp(-x))), False, True),
        (lambda x, k, time: mo.observe.Bernoulli(mo.normal_cdf(x)), False, True),
        (lambda x, k, time: mo.observe.NegativeBinomial(mo.exp(x), k), True, True),
        (lambda x, k, time: mo.observe.Event(cumulative=time**k * mo.exp(x), gap_times=True), True, True),
        (lambda x, k, time: mo.observe.Bernoulli(0.2 + 0.8 * mo.expit(x)), False, False),
        (lambda x, k, time: mo.observe.Poisson(mo.exp(x + time / (k + time))), True, False),
        (lambda x, k, time: mo.observe.Student(x, sd=k, df=4), True, False),
    ],
)
def test_only_a_log_concave_likelihood_has_a_single_maximum(build_observation_model, has_k, expected):
    @mo.model
    def model(TIME, mean=mo.Normal(0, sd=1), slope=mo.Real(0), k=mo.Positive(1, fixed=not has_k)):
        return build_observation_model(mean + slope * TIME, k, TIME)

    y = np.random.default_rng(5).integers(2, size=(10, 5))
    assert create_objective(model, make_table(y, TIMES + 1)).has_single_maximum == expected
