import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_lyapunov
from scipy.signal import lfilter

from monro.approximation import (
    Constant,
    Custom,
    Geometric,
    Kesten,
    Linear,
    Power,
    Regime,
    WarmUp,
    averaged_covariance,
    best_tracking_gain,
    exact_moments,
    limiting_rate,
    recommend,
    stationary_covariance,
    tracking_error,
)
from monro.errors import InputError

REAL_EIGENVALUES = Linear([[1, 0.5], [-0.3, 2]], covariance=[[1, 0.3], [0.3, 0.5]])
COMPLEX_EIGENVALUES = Linear([[1, 2], [-1.5, 1]], covariance=[[1, 0.3], [0.3, 0.5]])


def compute_moments_from_weights(gains, problem, start, average):
    """Write every iterate as a linear map of the start and of each noise, and compute the moments from its weights."""
    dimension, maps = problem.dimension, []
    weights = np.eye(dimension, dimension * (len(gains) + 1))
    for step, gain in enumerate(gains, 1):
        weights = weights - gain * problem.drift @ weights
        weights[:, step * dimension : (step + 1) * dimension] += gain * np.eye(dimension)
        maps.append(weights)
    final = np.mean(maps[-max(average, 1) :], axis=0)
    noise = final[:, dimension:]
    return final[:, :dimension] @ start, noise @ np.kron(np.eye(len(gains)), problem.covariance) @ noise.T


@given(
    st.builds(Power, st.floats(0.1, 2), st.floats(0, 1.5), st.floats(0, 5)),
    st.sampled_from([Linear(0.7, 2), REAL_EIGENVALUES, COMPLEX_EIGENVALUES]),
    st.integers(1, 40),
    st.floats(0, 1),
)
def test_exact_moments_match_explicit_weights(schedule, problem, steps, averaged_fraction):
    start, average = np.arange(1.0, problem.dimension + 1), int(averaged_fraction * steps)
    exact = exact_moments(schedule, problem, steps, start_error=start, average=average)
    mean, covariance = compute_moments_from_weights(schedule.compute_gains(steps), problem, start, average)
    np.testing.assert_allclose(exact.mean, mean, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(exact.variance, covariance, rtol=1e-9, atol=1e-12)


def test_exact_moments_survive_transient_overflow():
    variance = Fraction(0)
    for step in range(1, 1501):
        variance = (1 - Fraction(1200, step)) ** 2 * variance + Fraction(1200, step) ** 2
    exact = exact_moments(Power(1200, 1), Linear(), 1500)
    assert exact.variance == pytest.approx(float(variance), rel=1e-9)
    assert exact.retained < 1e-300


def test_exact_moments_are_accurate_for_long_runs():
    assert exact_moments(Power(1, 1), Linear(noise=2), 10**6).variance == pytest.approx(4e-6, rel=1e-11)
    assert exact_moments(Power(1, 1, 9), Linear(), 10**6).retained == pytest.approx(9 / (10**6 + 9), rel=1e-11)
    assert exact_moments(Power(), Linear(noise=0), 100).variance == 0


@pytest.mark.parametrize(
    "problem", [Linear(2, 3), REAL_EIGENVALUES, COMPLEX_EIGENVALUES, Linear([[1, 0], [0, 1]], [1, 2])]
)
@pytest.mark.parametrize(
    ("contraction_rate", "exponent", "regime"),
    [(1, 0.4, Regime.SLOW_DECAY), (2, 0.7, Regime.SLOW_DECAY), (1.5, 1, Regime.ROOT_N), (0.1, 0, Regime.CONSTANT)],
)
def test_exact_covariance_tends_to_the_limit(problem, contraction_rate, exponent, regime):
    schedule = Power(contraction_rate / problem.slowest_drift, exponent, 30)
    rate, exact = limiting_rate(schedule, problem), exact_moments(schedule, problem, 200_000).variance
    assert rate.regime is regime
    np.testing.assert_allclose(exact * 200_000**rate.exponent, rate.covariance, atol=0.04 * np.max(rate.covariance))


@pytest.mark.parametrize("problem", [Linear(2, 3), REAL_EIGENVALUES, COMPLEX_EIGENVALUES])
def test_critical_scaled_variance_is_linear_in_log_n(problem):
    schedule = Power(0.5 / problem.slowest_drift, 1)
    rate = limiting_rate(schedule, problem)
    # Complex eigenvalues add an oscillation in ln n, so the interval is an integer number of its periods.
    ratio = math.exp(2 * math.pi / math.sqrt(3))
    early, late = (n * exact_moments(schedule, problem, n).variance for n in (10_000, round(10_000 * ratio)))
    assert rate.regime is Regime.CRITICAL
    np.testing.assert_allclose((late - early) / math.log(ratio), rate.covariance, atol=0.02 * np.max(rate.covariance))


@pytest.mark.parametrize("schedule", [Power(0.1, 1), Power(0.1, 1, 7), WarmUp(5, Power(0.1, 1), 0.3)])
@pytest.mark.parametrize("problem", [Linear(2, 3), Linear([[1, 0.5], [0, 9]], [1, 2])])
def test_weak_regime_constant_includes_the_first_steps(schedule, problem):
    rate = limiting_rate(schedule, problem)
    assert (rate.regime, rate.exponent) == (Regime.WEAK, pytest.approx(0.2 * problem.slowest_drift))
    exact = exact_moments(schedule, problem, 300_000).variance * 300_000**rate.exponent
    np.testing.assert_allclose(exact, rate.covariance, atol=0.003 * np.max(rate.covariance))


def test_limiting_rate_has_no_covariance_where_none_is_known():
    jordan = Linear([[1, 1], [0, 1]])
    for schedule, problem in [(Power(0.5, 1), jordan), (Power(0.2, 1), jordan), (Power(0.2, 1), COMPLEX_EIGENVALUES)]:
        assert limiting_rate(schedule, problem).covariance is None
    assert limiting_rate(Custom(lambda n: 1 / n), REAL_EIGENVALUES).regime is Regime.UNKNOWN
    assert (
        limiting_rate(Geometric(), REAL_EIGENVALUES).regime
        is limiting_rate(Power(1, 1.2), REAL_EIGENVALUES).regime
        is Regime.STALLS
    )


def test_stationary_covariance_solves_the_lyapunov_equation():
    expected = solve_discrete_lyapunov(
        np.eye(2) - 0.3 * COMPLEX_EIGENVALUES.drift, 0.09 * COMPLEX_EIGENVALUES.covariance
    )
    np.testing.assert_allclose(stationary_covariance(0.3, COMPLEX_EIGENVALUES), expected)
    assert stationary_covariance(1e-18, Linear()) == pytest.approx(5e-19, rel=1e-12, abs=0)


def test_averaging_attains_its_limit_and_doubles_the_variance_of_harmonic_gains():
    exact = exact_moments(Power(1, 0.6), REAL_EIGENVALUES, 200_000, average=150_000).variance
    np.testing.assert_allclose(exact, averaged_covariance(REAL_EIGENVALUES, 150_000), rtol=0.03)
    assert exact_moments(Power(1, 1), Linear(), 10**5, average=10**5).variance == pytest.approx(2e-5, rel=1e-3)


@pytest.mark.parametrize(("wander", "slope"), [(0.1, 0), (0.1, 0.05)])
def test_tracking_error_matches_a_simulation(wander, slope):
    rng, gain, drift = np.random.default_rng(0), 0.06, 2
    root = np.cumsum(rng.normal(slope, wander, (100, 5000)), axis=1)
    estimate = lfilter([gain], [1, gain * drift - 1], drift * root + rng.normal(0, 3, root.shape))
    run_errors = np.square(estimate - root)[:, 200:].mean(axis=1)
    expected = tracking_error(gain, Linear(drift, 3), wander=wander, slope=slope)
    assert abs(run_errors.mean() - expected) < 4 * run_errors.std() / 10 < 0.03 * expected


@pytest.mark.parametrize("problem", [Linear(2, 3), REAL_EIGENVALUES])
def test_best_tracking_gain_minimises_the_tracking_error(problem):
    best_gain = best_tracking_gain(problem, 0.1)
    below, minimum, above = (tracking_error(best_gain * factor, problem, wander=0.1) for factor in (0.99, 1, 1.01))
    assert below > minimum < above


def test_recommendation_for_a_known_drift_is_the_running_mean():
    recommendation = recommend(Linear(2, 3), 10_000, drift_factor=1)
    assert (recommendation.schedule, recommendation.average) == (Power(0.5, 1), 0)
    assert recommendation.error == pytest.approx(1.5 / 100, rel=0.01)


@pytest.mark.parametrize("problem", [Linear(0.01, 3), Linear(50, 1), REAL_EIGENVALUES, COMPLEX_EIGENVALUES])
def test_recommendation_is_nearly_efficient_and_stable_for_a_misspecified_drift(problem):
    recommendation = recommend(problem, 20_000, start_error=1, drift_factor=3)
    for factor in (3, 1 / 3, 1):
        true_problem = Linear(problem.drift * factor, covariance=problem.covariance)
        error = exact_moments(
            recommendation.schedule, true_problem, 20_000, start_error=1, average=recommendation.average
        ).error
        assert error < 1.3 * math.sqrt(np.trace(averaged_covariance(true_problem, 20_000)))
        assert not recommendation.schedule.review(20_000, true_problem.drift * (1 - 1e-9)).overshooting
    assert recommendation.error == pytest.approx(error, rel=0.01)


def test_recommendation_for_a_moving_root_is_a_constant_gain():
    recommendation = recommend(Linear(), 10_000, wander=0.1)
    assert [recommendation.schedule.gain, recommendation.error**2] == pytest.approx(
        [(math.sqrt(0.0401) - 0.01) / 2] * 2
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(-1), "unstable: it is -1, so from step 1"),
        (lambda: Linear([[1, 3], [3, 1]]), "eigenvalue -2"),
        (lambda: Linear([[1, np.nan], [0, 1]]), r"drift\[0, 1\] is nan"),
        (lambda: Linear([1, 2]), "square"),
        (lambda: Linear(1, -1), "noise is -1"),
        (lambda: Linear(np.eye(2), np.eye(2)), "covariance="),
        (lambda: Linear(np.eye(2), covariance=[[1, 2], [2, 1]]), "negative eigenvalue"),
        (lambda: stationary_covariance(1, Linear(2)), "gain of 1 is unstable"),
        (lambda: exact_moments(Constant(3), REAL_EIGENVALUES, 2000), "overflows"),
        (lambda: exact_moments(Power(), Linear(), 10**16), "steps is 10000000000000000"),
        (lambda: exact_moments(Kesten(), Linear(), 10), "depend on the run"),
    ],
)
def test_invalid_problem_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_theory_matches_reference_values(shared_directory):
    values = json.loads((shared_directory / "reference" / "values.json").read_text())
    for row in values["rates"]["scalar"]["rows"]:
        schedule = Power(row["a"], row["g"])
        assert limiting_rate(schedule, Linear()).covariance == pytest.approx(row["limit"], rel=1e-5)
        assert exact_moments(schedule, Linear(), 2000).variance == pytest.approx(row["var_2000"], rel=1e-10)
        averaged = exact_moments(schedule, Linear(), 2000, average=2000).variance
        assert 2000 * averaged == pytest.approx(row["avg_nvar"], rel=0.04)
    actual = {
        "gain_n_pow_minus_0p7": limiting_rate(Power(), REAL_EIGENVALUES).covariance,
        "gain_1_over_n": limiting_rate(Power(1, 1), REAL_EIGENVALUES).covariance,
        "constant_0p1": stationary_covariance(0.1, REAL_EIGENVALUES),
        "averaged": averaged_covariance(REAL_EIGENVALUES),
    }
    for name, matrix in actual.items():
        assert matrix[np.triu_indices(2)] == pytest.approx(values["rates"]["vector"][name]["theory"])
    assert best_tracking_gain(Linear(), 0.1) == pytest.approx(values["rates"]["tracking"]["best_gain"])
    schedules = Power(1, 0.7, 1), Power(1, 1), Power(0.1, 1), Geometric(), Power(0.5, 1.2, 1)
    for schedule, row in zip(schedules, values["stall"]["rows"], strict=True):
        assert exact_moments(schedule, Linear(), 2000).retained == pytest.approx(row["retained"], rel=1e-9, abs=0)
