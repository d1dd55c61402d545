"""The convergence check, at points whose distance to the maximum is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_objectives import KEY, NoisyObjective, create_quadratic, create_variance_component, diagnose_point

from monro.optimisation.coordinates import CoordinateKind
from monro.optimisation.diagnostics import assess_convergence
from monro.optimisation.options import StepOptions, Tolerances
from monro.optimisation.trust_region import apply_final_correction

INFORMATION = np.array([[400.0, 60.0], [60.0, 100.0]])
COVARIANCE = np.linalg.inv(INFORMATION)
STANDARD_ERRORS = np.sqrt(COVARIANCE.diagonal())


def has_arrived(objective, theta, key=KEY):
    return assess_convergence(diagnose_point(objective, theta, key), Tolerances()).arrived


@given(st.integers(0, 2**32))
def test_step_and_covariance_are_exact_for_any_scoring_information_and_units(seed):
    generator = np.random.default_rng(seed)
    units = 10.0 ** generator.integers(-4, 5, 3)
    design = np.concatenate([generator.normal(size=(9, 3)), np.eye(3)]) / units
    information, maximum = design.T @ design, generator.normal(size=3) * units
    scoring = (design.T * generator.uniform(0.5, 2, 12)) @ design
    diagnostics = diagnose_point(create_quadratic(information, maximum, units, scoring), np.zeros(3))
    np.testing.assert_allclose(diagnostics.step, maximum, rtol=1e-7)
    np.testing.assert_allclose(diagnostics.covariance, np.linalg.inv(information), rtol=1e-6)
    assert diagnostics.deviance_decrease == pytest.approx(maximum @ information @ maximum)


@pytest.mark.parametrize(("distance", "expected"), [(0.0, True), (0.24, True), (0.26, False), (-0.26, False)])
def test_arrival_is_a_quarter_of_a_standard_error(distance, expected):
    assert has_arrived(create_quadratic(INFORMATION, [0, 0]), distance * STANDARD_ERRORS * [0, 1]) is expected


def test_point_across_a_narrow_ridge_has_not_arrived_although_every_coordinate_is_near():
    covariance = np.array([[1, 0.99], [0.99, 1]])
    diagnostics = diagnose_point(create_quadratic(np.linalg.inv(covariance), [0, 0]), [0.1, -0.1])
    assert diagnostics.distance == pytest.approx(0.1)
    assert diagnostics.deviance_decrease == pytest.approx(2.0)
    assert "can still decrease by about 2" in assess_convergence(diagnostics, Tolerances()).explanation


def test_saddle_has_not_arrived():
    objective = create_quadratic(np.diag([100.0, -50.0]), [0, 0], scoring_information=np.diag([100.0, 100.0]))
    arrival = assess_convergence(diagnose_point(objective, [0, 0]), Tolerances())
    assert not arrival.arrived
    assert "positive curvature" in arrival.explanation


def test_logarithm_near_its_bound_keeps_curvature_that_the_scoring_information_lacks():
    # With the scoring information's 0.03 in place of 1, the matrix would be indefinite.
    information, kinds = np.array([[1.0, 2.0], [2.0, 9.0]]), [CoordinateKind.LOG] * 2
    objective = create_quadratic(information, [0, 0], scoring_information=np.diag([0.03, 9.0]), kinds=kinds)
    diagnostics = diagnose_point(objective, [0, 0])
    assert diagnostics.constraints.is_near_bound.tolist() == [True, False]
    assert assess_convergence(diagnostics, Tolerances()).arrived
    np.testing.assert_allclose(diagnostics.covariance, np.linalg.inv(information))


def test_monte_carlo_error_of_the_step_is_calibrated():
    objective = NoisyObjective(create_quadratic(INFORMATION, [0, 0]), noise=0.4)
    results = [diagnose_point(objective, [0, 0], KEY.derive_key(seed)) for seed in range(300)]
    expected = 0.4 / np.sqrt(4) * STANDARD_ERRORS
    np.testing.assert_allclose(np.mean([result.step_error for result in results], axis=0), expected, rtol=0.02)
    np.testing.assert_allclose(np.std([result.step for result in results], axis=0), expected, rtol=0.13)


@pytest.mark.parametrize("noise", [0.05, 0.2, 1.0])
def test_point_outside_the_tolerance_seldom_arrives_at_any_noise(noise):
    objective = NoisyObjective(create_quadratic(INFORMATION, [0, 0]), noise)
    theta = 0.3 * COVARIANCE[0] / STANDARD_ERRORS[0]
    assert sum(has_arrived(objective, theta, KEY.derive_key(seed)) for seed in range(200)) <= 2


def test_maximum_arrives_only_if_the_noise_is_small_enough_to_show_it():
    def count_arrivals(noise):
        objective = NoisyObjective(create_quadratic(INFORMATION, [0, 0]), noise)
        return sum(has_arrived(objective, [0, 0], KEY.derive_key(seed)) for seed in range(50))

    assert (count_arrivals(0.06), count_arrivals(0.4)) == (50, 0)


def test_few_effective_draws_prevent_arrival():
    objective = NoisyObjective(create_quadratic(INFORMATION, [0, 0]), noise=0.01, draws_per_replicate=4)
    arrival = assess_convergence(diagnose_point(objective, [0, 0]), Tolerances())
    assert not arrival.arrived
    assert "effective sample size, 16, is below the minimum 20" in arrival.explanation


def test_flat_directions_name_their_groups_and_leave_other_standard_errors_exact():
    """Only p0 + p1, p2 and p3 - p4 are determined."""
    design = np.array([[10.0, 10, 0, 0, 0], [0, 0, 5, 0, 0], [0, 0, 0, 20, -20]])
    objective = create_quadratic(design.T @ design, np.zeros(5), kinds=[CoordinateKind.LOG] * 5)
    diagnostics = diagnose_point(objective, [0.7, -0.7, 0, 0.3, 0.3])
    assert [group.tolist() for group in diagnostics.inseparable_groups] == [[0, 1], [3, 4]]
    assert diagnostics.scale[2] == pytest.approx(1 / 5)
    assert assess_convergence(diagnostics, Tolerances()).arrived
    assert not has_arrived(objective, [0.7, -0.6, 0, 0.3, 0.3])


@pytest.mark.parametrize(("ratio", "expected_groups"), [(0.01, [[1]]), (0.1, [])])
def test_direction_is_flat_if_the_observed_information_is_negligible(ratio, expected_groups):
    objective = create_quadratic(np.diag([100, 100 * ratio]), [0, 0], scoring_information=np.diag([100.0, 100.0]))
    assert [group.tolist() for group in diagnose_point(objective, [0, 0]).inseparable_groups] == expected_groups


def test_variance_near_zero_is_on_the_boundary_only_if_its_score_points_there():
    theta = np.log([0.005])
    at_zero = diagnose_point(create_variance_component(0.8, 200), theta)
    assert at_zero.is_on_boundary.tolist() == [True]
    assert assess_convergence(at_zero, Tolerances()).arrived
    assert np.exp(apply_final_correction(at_zero, StepOptions()))[0] < 0.0005

    interior = diagnose_point(create_variance_component(1.2, 200), theta)
    assert interior.is_on_boundary.tolist() == [False]
    assert not assess_convergence(interior, Tolerances()).arrived


def test_final_correction_reaches_the_maximum_within_its_radius():
    objective = create_quadratic(np.diag([400.0, 1.0]), [0.01, 0.2], kinds=[CoordinateKind.LOG] * 2)
    corrected = apply_final_correction(diagnose_point(objective, [0, 0]), StepOptions())
    np.testing.assert_allclose(corrected, [0.01, StepOptions().final_radius])
