"""The Monte Carlo objective by itself, against the closed form of a one-way random-effects model."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.objective import NoiseReduction, Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives import monte_carlo
from monro.population.objectives.monte_carlo import MonteCarloObjective
from monro.population.objectives.replicates import allocate_replicates
from monro.population.problem.problem import Problem
from monro.population.sampling.runtime import SamplerRuntime

SUBJECT_COUNT, KEY = 40, RandomKey(5)
GENERATOR = np.random.default_rng(8)
OBSERVATIONS = 2 + GENERATOR.normal(size=(SUBJECT_COUNT, 1)) + 0.5 * GENERATOR.normal(size=(SUBJECT_COUNT, 3))
# The mean, the log residual SD and the log variance between subjects.
THETA = np.array([2.2, np.log(0.55), np.log(0.8)])


@mo.model
def one_way(mean=mo.Normal(2.0, sd=1.0), a=mo.Positive(0.5)):
    return mo.observe.Normal(mean, sd=a)


def create_objective():
    table = pd.DataFrame({"ID": np.repeat(np.arange(SUBJECT_COUNT), 3), "TIME": 0.0, "DV": OBSERVATIONS.ravel()})
    problem = Problem(EventTable(one_way, mo.read(table)), WorkerPool(1))
    return MonteCarloObjective(SamplerRuntime(problem), problem.observed_subjects, problem.create_settings())


def compute_exact_log_likelihoods(theta):
    covariance = np.exp(theta[2]) + np.exp(2 * theta[1]) * np.eye(3)
    return multivariate_normal(np.full(3, theta[0]), covariance).logpdf(OBSERVATIONS)


def compute_exact_scores(theta):
    steps = 1e-5 * np.eye(3)
    return (
        np.array([compute_exact_log_likelihoods(theta + s) - compute_exact_log_likelihoods(theta - s) for s in steps]).T
        / 2e-5
    )


def test_values_scores_and_information_match_the_closed_form():
    objective = create_objective()
    _, state = objective.evaluate(THETA, objective.init(THETA, KEY), Request("information"), KEY.derive_key(0))
    request = Request("information", noise_reduction=NoiseReduction(16, np.ones(SUBJECT_COUNT), 256, True))
    evaluation, _ = objective.evaluate(THETA, state, request, KEY.derive_key(1))
    np.testing.assert_array_equal(evaluation.mc_error.replicate_counts, 64)
    np.testing.assert_allclose(evaluation.log_likelihoods, compute_exact_log_likelihoods(THETA), atol=0.01)

    score = compute_exact_scores(THETA).sum(axis=0)
    np.testing.assert_allclose(evaluation.derivatives.scores, compute_exact_scores(THETA), atol=0.12)
    errors = np.linalg.norm(evaluation.mc_error.score_deviations, axis=0)
    assert np.all(np.abs(evaluation.derivatives.score - score) < 4 * errors + 1e-3)
    assert errors.max() < 0.3

    steps = 1e-3 * np.eye(3)
    hessian = (
        np.array([(compute_exact_scores(THETA + s) - compute_exact_scores(THETA - s)).sum(axis=0) for s in steps])
        / 2e-3
    )
    # The information about a variance is on its linear scale.
    expected = -hessian + np.diag([0, 0, score[2]])
    scales = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(evaluation.derivatives.observed_information / scales, expected / scales, atol=0.02)


def test_quadratic_controls_reduce_the_noise_of_the_residual_score_without_bias(monkeypatch):
    def measure_score_errors():
        objective = create_objective()
        state, errors, variances = objective.init(THETA, KEY), [], []
        for index in range(100):
            evaluation, state = objective.evaluate(THETA, state, Request("information"), KEY.derive_key(index))
            errors.append(evaluation.derivatives.score[1] - exact_score)
            variances.append((evaluation.mc_error.score_deviations[:, 1] ** 2).sum())
        return np.array(errors), np.mean(variances) ** 0.5

    exact_score = compute_exact_scores(THETA).sum(axis=0)[1]
    errors, stated_error = measure_score_errors()
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(stated_error, rel=0.25)
    assert abs(errors.mean()) < 0.4 * stated_error
    monkeypatch.setattr(monte_carlo, "MAX_EFFECT_COUNT", 0)
    assert stated_error < 0.5 * measure_score_errors()[1]


@pytest.mark.parametrize(("step", "is_reused"), [([0.02, -0.01, 0.02], True), ([0.02, -0.01, 0.4], False)])
def test_a_check_is_reused_only_after_a_short_step(step, is_reused):
    objective, theta = create_objective(), THETA + step
    reduction = NoiseReduction(2, np.ones(SUBJECT_COUNT), 256, True, max_offsets=np.full(3, 0.03))
    request = Request("information", noise_reduction=reduction)
    exact_scores, errors = compute_exact_scores(theta).sum(axis=0), []
    for index in range(40):
        key = KEY.derive_key(index)
        _, state = objective.evaluate(THETA, objective.init(THETA, key), Request("information"), key.derive_key(0))
        evaluation, _ = objective.evaluate(theta, state, request, key.derive_key(1))
        assert evaluation.mc_error.reused_replicates == 4 * is_reused
        np.testing.assert_array_equal(evaluation.mc_error.replicate_counts, 8)
        score_errors = np.linalg.norm(evaluation.mc_error.score_deviations, axis=0)
        deviance_error = evaluation.deviance + 2 * compute_exact_log_likelihoods(theta).sum()
        errors.append(
            [
                (evaluation.derivatives.score - exact_scores)[1] / score_errors[1],
                deviance_error / evaluation.deviance_error,
            ]
        )
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(errors), axis=0)), 1, atol=0.35)


@pytest.mark.parametrize(("step", "is_reused"), [([0.02, -0.01, 0.02], True), ([0.5, 0, 0], False)])
def test_a_precise_value_includes_the_last_check_only_after_a_short_step(step, is_reused):
    objective, theta, errors = create_objective(), THETA + step, []
    for index in range(40):
        key = KEY.derive_key(index)
        _, state = objective.evaluate(THETA, objective.init(THETA, key), Request("information"), key.derive_key(0))
        assert bool(state.move_state(theta).extrapolate_check()) == is_reused
        evaluation, _ = objective.evaluate(theta, state, Request("value", 0.02), key.derive_key(1))
        assert evaluation.deviance_error < 0.02
        errors.append(
            (evaluation.deviance + 2 * compute_exact_log_likelihoods(theta).sum()) / evaluation.deviance_error
        )
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("order", ["value", "score", "information"])
def test_equal_arguments_give_equal_evaluations_whatever_ran_before(order):
    def evaluate_afresh(objective, key):
        return objective.evaluate(THETA + 0.1, objective.init(THETA, KEY), Request(order), key)[0]

    used = create_objective()
    other = evaluate_afresh(used, KEY.derive_key("other"))
    first, second = evaluate_afresh(used, KEY), evaluate_afresh(create_objective(), KEY)
    np.testing.assert_array_equal(first.log_likelihoods, second.log_likelihoods)
    assert not np.array_equal(first.log_likelihoods, other.log_likelihoods)
    if order != "value":
        np.testing.assert_array_equal(first.derivatives.scores, second.derivatives.scores)


def test_warm_start_is_left_unchanged():
    objective = create_objective()
    source, control = objective.init(THETA, KEY), objective.init(THETA, KEY)
    objective.evaluate(THETA + 1, objective.init(THETA + 1, KEY, source), Request("information"), KEY)
    first, second = (objective.evaluate(THETA, state, Request("score"), KEY)[0] for state in (source, control))
    np.testing.assert_array_equal(first.derivatives.scores, second.derivatives.scores)


def test_replicate_allocation_reaches_its_variance_with_fewer_replicates_than_an_equal_one():
    counts, variances = np.full(100, 8), np.where(np.arange(100) < 5, 100.0, 1.0)
    allocated = allocate_replicates(counts, variances, 10, max_mean_count=1000)
    assert (variances * counts / allocated).sum() == pytest.approx(variances.sum() / 10, rel=0.1)
    assert allocated.sum() < 0.5 * 10 * counts.sum()
    assert allocate_replicates(counts, variances, 10, max_mean_count=16).mean() < 16 + 4
