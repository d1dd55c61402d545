"""One step, on problems whose Newton step is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_objectives import KEY, ExactObjective, create_coordinates, create_quadratic, create_variance_component
from scipy.optimize import lsq_linear

from monro.approximation import Constant, Kesten, Power
from monro.optimisation.coordinates import CoordinateKind
from monro.optimisation.driver import Failure
from monro.optimisation.objective import Request
from monro.optimisation.options import StepOptions, Tolerances
from monro.optimisation.quadratic import compute_whitening, solve_bounded_newton
from monro.optimisation.trust_region import OptimiserState, take_step

INFORMATION = np.array([[400.0, 150.0], [150.0, 100.0]])


def take_steps(objective, theta, count=1, order="score", **options):
    state, infos = OptimiserState(np.array(theta, float), None), []
    for _ in range(count):
        state, info = take_step(objective, state, Request(order), StepOptions(**options), Tolerances(), KEY)
        infos.append(info)
    return state, infos


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_bounded_newton_matches_scipy_bounded_least_squares(seed, size):
    generator = np.random.default_rng(seed)
    design, response = generator.normal(size=(size + 3, size)), 3 * generator.normal(size=size + 3)
    lower, upper = np.sort(generator.uniform(-2, 2, (2, size)), axis=0)
    step, is_active = solve_bounded_newton(design.T @ design, design.T @ response, lower, upper)
    expected = lsq_linear(design, response, (lower, upper), method="bvls", tol=1e-14)
    np.testing.assert_allclose(step, expected.x, atol=1e-8)
    np.testing.assert_array_equal(is_active, expected.active_mask != 0)


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_whitening_finds_the_rank_in_any_units(seed, rank):
    generator = np.random.default_rng(seed)
    design = generator.normal(size=(20, rank)) @ np.linalg.qr(generator.normal(size=(5, 5)))[0][:rank]
    design *= 10.0 ** generator.integers(-6, 7, 5)
    basis, null_basis = compute_whitening(design.T @ design)
    np.testing.assert_allclose((design @ basis).T @ (design @ basis), np.eye(rank), atol=1e-8)
    assert null_basis.shape == (5, 5 - rank)


@pytest.mark.parametrize("order", ["score", "information"])
def test_one_step_solves_a_quadratic(order):
    state, (info,) = take_steps(create_quadratic(INFORMATION, [3, -2]), [0, 0], order=order)
    np.testing.assert_allclose(state.theta, [3, -2], rtol=1e-6)
    assert info.predicted_decrease == pytest.approx(info.evaluation.deviance, rel=1e-6)


def test_newton_uses_the_observed_information_and_scoring_does_not():
    objective = create_quadratic(INFORMATION, [3, -2], scoring_information=2 * INFORMATION)
    np.testing.assert_allclose(take_steps(objective, [0, 0])[0].theta, [1.5, -1], rtol=1e-6)
    np.testing.assert_allclose(take_steps(objective, [0, 0], order="information")[0].theta, [3, -2], rtol=1e-6)


def test_newton_step_is_limited_where_the_observed_information_is_tiny():
    objective = create_quadratic([[4.0]], [1], scoring_information=[[100.0]])
    assert take_steps(objective, [0], order="information")[0].theta == pytest.approx([4 / (0.1 * 100)])


def test_gain_multiplies_the_step():
    state, infos = take_steps(create_quadratic(INFORMATION, [3, -2]), [0, 0], 3, gain=Power(0.5, 1.0))
    assert [info.gain for info in infos] == pytest.approx([1 / 2, 1 / 4, 1 / 6])
    np.testing.assert_allclose(state.theta, (1 - 1 / 2 * 3 / 4 * 5 / 6) * np.array([3, -2]), rtol=1e-6)


def test_kesten_gain_decreases_only_after_a_reversal():
    def list_gains(scoring_information):
        objective = create_quadratic([[100.0]], [1], scoring_information=[[scoring_information]])
        return [info.gain for info in take_steps(objective, [0], 3, gain=Kesten(Power(1.0, 1.0)))[1]]

    assert list_gains(200.0) == [1, 1, 1]
    assert list_gains(70.0) == [1, 1, 0.5]


@pytest.mark.parametrize("gain", [None, Constant(5.0)])
def test_logarithm_moves_by_at_most_the_radius(gain):
    objective = create_quadratic([[400.0]], [7.5], kinds=[CoordinateKind.LOG])
    assert take_steps(objective, [0], 3, gain=gain)[0].theta == pytest.approx([3.0])


def test_damping_shortens_the_step_in_a_weakly_determined_logarithm():
    objective = create_quadratic([[0.5]], [0.8], kinds=[CoordinateKind.LOG])
    assert take_steps(objective, [0])[0].theta == pytest.approx([0.8 * 0.5 / (0.5 + StepOptions().scoring_damping)])


def test_variance_steps_on_its_linear_scale():
    """Fisher scoring on a variance is exact in one step; on the log variance it would give exp(0.5)."""
    state, _ = take_steps(create_variance_component(2.5, 100_000), [0])
    assert np.exp(state.theta) == pytest.approx([1.5], rel=1e-4)


def test_correlation_stays_inside_its_bounds():
    objective = create_quadratic([[400.0]], [100.0], kinds=[CoordinateKind.CORRELATION])
    correlations = [np.tanh(info.theta[0] / 2) for info in take_steps(objective, [0], 8)[1]]
    assert np.all(np.diff(correlations) > 0)
    assert 0.99 < correlations[-1] < 1


def test_step_has_no_component_along_an_exactly_flat_direction():
    state, _ = take_steps(create_quadratic([[50.0, 50.0], [50.0, 50.0]], [2, 2]), [0, 0])
    np.testing.assert_allclose(state.theta, [2, 2], rtol=1e-6)


def test_overshoot_is_rejected_and_the_radius_shrinks():
    objective = create_quadratic([[100.0]], [1], scoring_information=[[100 / 3]])
    state, (_, rejected) = take_steps(objective, [0], 2)
    assert rejected.theta == pytest.approx([3.0])
    assert rejected.rejected_from == pytest.approx([0.0])
    assert state.theta == pytest.approx([1.0])
    assert (state.trust_region.radius, rejected.gain) == (0.5, 0)
    assert [take_steps(objective, [0], count)[0].trust_region.radius for count in (3, 4)] == [0.5, 0.75]


@pytest.mark.parametrize(("excess", "is_reference_dropped"), [(5.0, True), (50.0, False)])
def test_reference_is_dropped_after_repeated_modest_rejections(excess, is_reference_dropped):
    objective = ExactObjective(
        create_coordinates([0]), lambda theta: (-excess / 2 * (theta[0] != 0), [1.0], [[1.0]], [[1.0]])
    )
    is_rejected = [info.rejected_from is not None for info in take_steps(objective, [0], 5)[1]]
    assert is_rejected == [False, True, True, True, not is_reference_dropped]


def test_undefined_likelihood_is_rejected():
    def compute_terms(theta):
        return (np.nan, [np.nan], [[np.nan]], [[np.nan]]) if theta[0] > 2 else (0.0, [3.0], [[1.0]], [[1.0]])

    assert take_steps(ExactObjective(create_coordinates([0]), compute_terms), [0], 2)[0].theta == pytest.approx([1.0])


@pytest.mark.parametrize(
    ("score", "diagonal", "expected"),
    [([0, np.inf], [1, 1], "score of p1"), ([0, 0], [np.inf, 1], "information about p0")],
)
def test_overflow_is_a_status_that_names_the_parameter(score, diagonal, expected):
    objective = ExactObjective(create_coordinates([0, 0]), lambda _: (0.0, score, np.diag(diagonal), np.eye(2)))
    result = take_step(objective, OptimiserState(np.zeros(2), None), Request("score"), StepOptions(), Tolerances(), KEY)
    assert isinstance(result, Failure)
    assert expected in result.reason
