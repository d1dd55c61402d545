"""Whole runs of the driver and the stages, on problems whose maximum is known."""

import numpy as np
import pytest
from known_objectives import (
    KEY,
    REFINEMENT_OPTIONS,
    ExactObjective,
    NoisyObjective,
    create_coordinates,
    create_quadratic,
    create_variance_component,
)
from scipy.optimize import minimize
from scipy.special import expit

from monro.approximation import Kesten, Power
from monro.optimisation.constraints import compute_constraints
from monro.optimisation.coordinates import CoordinateKind
from monro.optimisation.diagnostics import diagnose_convergence
from monro.optimisation.driver import REFINEMENT_PHASE, Failure, Trace, run_iterations
from monro.optimisation.objective import NoiseReduction, Request
from monro.optimisation.options import ScoringOptions, StepOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.restarts import RangeSearch
from monro.optimisation.sample_size import SampleHistory, choose_sample_size
from monro.optimisation.stages import run_fisher_scoring, run_newton_refinement
from monro.optimisation.trust_region import OptimiserState, apply_final_correction

INFORMATION, MAXIMUM = np.array([[400.0, 150.0], [150.0, 100.0]]), np.array([3.0, -2.0])
STANDARD_ERRORS = np.sqrt(np.linalg.inv(INFORMATION).diagonal())
QUADRATIC = create_quadratic(INFORMATION, MAXIMUM)
SCORING_OPTIONS = ScoringOptions(StepOptions(gain=Kesten(Power(1.0, 0.7))))


def create_start(objective, theta):
    return OptimiserState(np.array(theta, float), objective.init(theta, KEY))


def search_ranges(objective, start, trace, key):
    return RangeSearch(objective, SCORING_OPTIONS, REFINEMENT_OPTIONS).run_search(start, trace, key).refinement


def maximise_objective(objective, theta, key=KEY, max_iterations=200):
    trace = Trace(max_iterations)
    scoring = run_fisher_scoring(objective, create_start(objective, theta), SCORING_OPTIONS, trace, key.derive_key(0))
    return search_ranges(objective, scoring.optimiser, trace, key.derive_key(1)), trace


def test_driver_gives_every_iteration_its_key_and_stops_when_finished():
    keys = []
    final = run_iterations(
        lambda count, key: (count + 1, key), 0, max_iterations=9, key=KEY, record=keys.append, is_finished=(3).__eq__
    )
    assert final == 3
    assert keys == [KEY.derive_key(iteration) for iteration in range(3)]


def test_driver_converts_a_singular_matrix_to_a_status():
    result = run_iterations(
        lambda matrix, _: (np.linalg.inv(matrix), None), np.zeros((2, 2)), max_iterations=1, key=KEY, record=print
    )
    assert result == Failure("a matrix factorisation failed (Singular matrix)")


def test_derived_keys_are_reproducible_distinct_and_uncorrelated():
    keys = [RandomKey(seed).derive_key(stage, index) for seed in range(20) for stage in "ab" for index in range(50)]
    assert keys[0] == RandomKey(0).derive_key("a", 0)
    assert len(set(keys)) == len(keys)
    draws = np.array([key.create_generator().normal() for key in keys])
    assert abs(np.corrcoef(draws[:-1], draws[1:])[0, 1]) < 4 / np.sqrt(len(keys))


def test_deterministic_logistic_regression_matches_scipy():
    generator = np.random.default_rng(3)
    design = np.column_stack([np.ones(300), generator.normal(size=(300, 2)) * [1, 50]])
    outcomes = generator.random(300) < expit(design @ [0.5, -1.5, 0.02])

    def compute_terms(theta):
        predictors = design @ theta
        information = (design.T * expit(predictors) * expit(-predictors)) @ design
        log_likelihood = np.sum(outcomes * predictors - np.logaddexp(0, predictors))
        return log_likelihood, design.T @ (outcomes - expit(predictors)), information, information

    expected = minimize(lambda theta: -compute_terms(theta)[0], np.zeros(3), method="Nelder-Mead", tol=1e-10).x
    result, _ = maximise_objective(ExactObjective(create_coordinates([3, 3, 0.1]), compute_terms), [3, 3, 0.1])
    assert result.has_arrived
    np.testing.assert_allclose(apply_final_correction(result.diagnostics, StepOptions()), expected, rtol=1e-3)
    expected_errors = np.sqrt(np.linalg.inv(compute_terms(expected)[2]).diagonal())
    np.testing.assert_allclose(result.diagnostics.scale, expected_errors, rtol=0.015)


def test_scoring_averages_iterates_once_noise_dominates():
    objective, errors, gains = NoisyObjective(QUADRATIC, noise=1.5), [], []
    for seed in range(60):
        trace = Trace(200)
        result = run_fisher_scoring(objective, create_start(objective, [0, 0]), SCORING_OPTIONS, trace, RandomKey(seed))
        if len(result.noisy_iterates) == SCORING_OPTIONS.averaged_count:
            errors.append((result.optimiser.theta - MAXIMUM) / STANDARD_ERRORS)
            gains.append(trace.entries[-1].gain)
    assert len(errors) > 20
    assert max(gains) < 0.5
    # A full step would leave the noise of one evaluation, 1.5.
    assert np.sqrt(np.mean(np.square(errors))) < 0.9


@pytest.mark.parametrize("noise", [0.05, 0.6])
def test_refinement_grows_the_sample_until_the_step_is_precise(noise):
    objective, errors = NoisyObjective(QUADRATIC, noise), []
    needed_count = (noise / REFINEMENT_OPTIONS.step_error) ** 2
    for seed in range(30):
        result, _ = maximise_objective(objective, [0, 0], RandomKey(seed))
        assert result.has_arrived
        assert 0.8 * needed_count <= result.evaluation.mc_error.replicate_counts[0] <= max(4, 2.2 * needed_count)
        errors.append((apply_final_correction(result.diagnostics, StepOptions()) - MAXIMUM) / STANDARD_ERRORS)
    assert np.sqrt(np.mean(np.square(errors))) < 1.2 * REFINEMENT_OPTIONS.step_error


def test_oversized_sample_shrinks_to_what_the_step_needs():
    objective, budget = NoisyObjective(QUADRATIC, noise=0.5), REFINEMENT_OPTIONS.budget
    request = Request("information", noise_reduction=NoiseReduction(1.0, np.ones(25), budget.for_step, True))
    evaluation, count = objective.evaluate(MAXIMUM, 1000, request, KEY)
    diagnostics = diagnose_convergence(
        evaluation, compute_constraints(objective.coordinates, MAXIMUM, INFORMATION), REFINEMENT_OPTIONS.tolerances
    )
    plan = choose_sample_size(diagnostics, evaluation.mc_error, SampleHistory(), REFINEMENT_OPTIONS)
    needed_count = (objective.noise / REFINEMENT_OPTIONS.step_error) ** 2
    assert needed_count < count * plan.noise_reduction.factor < 1.6 * needed_count < count


def test_noise_beyond_the_budget_ends_without_arrival():
    result, trace = maximise_objective(NoisyObjective(QUADRATIC, noise=5.0), [0, 0])
    assert not result.has_arrived
    assert result.evaluation.mc_error.replicate_counts[0] == REFINEMENT_OPTIONS.budget.for_step
    assert sum(entry.phase == "check" for entry in trace.entries) < 10


def test_iteration_limit_leaves_one_evaluation_for_the_verdict():
    objective = create_quadratic([[400.0]], [20.0], kinds=[CoordinateKind.LOG])
    result, trace = maximise_objective(objective, [0], max_iterations=5)
    assert [entry.phase for entry in trace.entries] == ["approach"] * 4 + ["check"]
    assert not result.has_arrived
    assert result.optimiser.theta + result.diagnostics.step == pytest.approx([20.0])


def test_frozen_refinement_measures_the_distance_and_does_not_move():
    objective, theta, trace = NoisyObjective(QUADRATIC, noise=0.1), MAXIMUM + 2 * STANDARD_ERRORS * [1, 0], Trace(200)
    result = run_newton_refinement(
        objective, create_start(objective, theta), REFINEMENT_OPTIONS, trace, KEY, is_frozen=True
    )
    np.testing.assert_array_equal(result.optimiser.theta, theta)
    assert result.diagnostics.distance == pytest.approx(2, abs=0.2)
    assert [entry.gain for entry in trace.entries] == [0]


@pytest.mark.parametrize(("mean_square", "expected"), [(0.7, 0.0), (1.3, 0.3), (9.0, 8.0)])
def test_variance_component_reaches_its_closed_form(mean_square, expected):
    result, _ = maximise_objective(create_variance_component(mean_square, 200), [0])
    assert result.has_arrived
    assert result.diagnostics.is_on_boundary.tolist() == [expected == 0]
    assert np.exp(apply_final_correction(result.diagnostics, StepOptions())) == pytest.approx([expected], abs=0.005)


def test_restart_leaves_a_plateau_in_an_unidentified_variance():
    """The likelihood is flat below a log variance of -2, and has its maximum at 0.5."""

    def compute_terms(theta):
        offset, is_active = max(theta[0], -2) - 0.5, theta[0] > -2
        return -5 * offset**2, [-10 * offset * is_active], [[10.0 * is_active]], [[10.0 * is_active]]

    objective = ExactObjective(create_coordinates([-5], [CoordinateKind.UNITLESS_LOG_VARIANCE]), compute_terms)
    local = run_newton_refinement(objective, create_start(objective, [-5]), REFINEMENT_OPTIONS, Trace(200), KEY)
    assert local.has_arrived
    assert local.optimiser.theta[0] < -2
    result = search_ranges(objective, create_start(objective, [-5]), Trace(200), KEY)
    assert result.optimiser.theta == pytest.approx([0.5], abs=0.05)


def test_search_stops_when_no_affordable_sample_could_show_arrival():
    result, trace = maximise_objective(NoisyObjective(QUADRATIC, noise=40.0), MAXIMUM)
    assert result.is_obstructed
    assert not result.has_arrived
    assert sum(entry.phase == REFINEMENT_PHASE for entry in trace.entries) <= 4
