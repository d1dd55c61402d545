"""Textbook examples and exercises, each small enough to check by hand."""

import math

import numpy as np
import pytest

from monro.approximation import (
    Constant,
    Geometric,
    Linear,
    Power,
    Regime,
    check_arrival,
    check_path,
    exact_moments,
    limiting_rate,
    stationary_covariance,
    update_estimate,
)

UNIT_PROBLEM = Linear()


@pytest.mark.parametrize(
    ("estimate", "draw", "gain", "expected"),
    [(10, 14, 0.25, 11), (11, 6, 0.2, 10), (8, 12, 0.1, 8.4), (0, 80, 0.25, 20), (0, 80, 1, 80), (0, 80, 1.5, 120)],
)
def test_update_estimate_moves_by_the_gain_times_the_difference(estimate, draw, gain, expected):
    assert update_estimate(estimate, draw, gain) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "sum_diverges", "squares_converge", "expected_text"),
    [
        (Power(1, 0.7, 1), True, True, "Both"),
        (Power(1, 1), True, True, "Both"),
        (Power(1, 0.5), True, False, "slowly"),
        (Power(1, 1.2, 1), False, True, "stall"),
        (Geometric(1, 0.5), False, True, "stall"),
        (Constant(0.1), True, False, "never stops fluctuating"),
    ],
)
def test_robbins_monro_conditions_and_their_consequence(schedule, sum_diverges, squares_converge, expected_text):
    assert (schedule.sum_diverges, schedule.squares_converge) == (sum_diverges, squares_converge)
    assert expected_text in schedule.consequence


def test_halving_gains_sum_to_one_and_retain_part_of_the_initial_error():
    review = Geometric().review(2000)
    assert (review.total, review.total_of_squares) == pytest.approx((1, 1 / 3))
    # Euler's pentagonal number theorem gives the infinite product.
    product = sum((-1) ** k * 0.5 ** (k * (3 * k - 1) / 2) for k in range(-10, 11))
    assert exact_moments(Geometric(), UNIT_PROBLEM, 2000).retained == pytest.approx(product, rel=1e-12)
    assert product == pytest.approx(0.288788, abs=1e-6)


def test_inverse_square_root_gains_have_vanishing_variance_despite_divergent_squares():
    schedule, steps = Power(1, 0.5), 10**6
    assert schedule.vanishes
    assert schedule.review(steps).total_of_squares == pytest.approx(math.log(steps) + np.euler_gamma, abs=1e-6)
    assert exact_moments(schedule, UNIT_PROBLEM, steps).variance == pytest.approx(1 / (2 * math.sqrt(steps)), rel=1e-3)


@pytest.mark.parametrize("schedule", [Power(1, 0.7, 1), Power(0.3, 1), Geometric(), Constant(0.05)])
def test_gain_sums_bound_the_retained_error_and_the_variance(schedule):
    review, exact = schedule.review(200), exact_moments(schedule, Linear(noise=3), 200)
    assert 1 - review.total <= exact.retained <= math.exp(-review.total)
    assert exact.variance <= 9 * review.total_of_squares


def test_robbins_monro_conditions_do_not_imply_convergence_of_a_short_run():
    schedule = Power(0.1, 1)
    assert schedule.sum_diverges and schedule.squares_converge
    exact = math.exp(math.lgamma(2000.9) - math.lgamma(2001) - math.lgamma(0.9))
    assert exact_moments(schedule, UNIT_PROBLEM, 2000).retained == pytest.approx(exact)
    assert exact > 0.43


@pytest.mark.parametrize("gain", [0.1, 0.5, 1.0, 1.5])
def test_stationary_variance_matches_its_formula_for_all_stable_gains(gain):
    assert stationary_covariance(gain, Linear(noise=3)) == pytest.approx(gain * 9 / (2 - gain))


@pytest.mark.parametrize(
    ("gain", "mean", "variance"), [(0.1, 0.9, 0.01), (0.5, 0.5, 0.25), (1, 0, 1), (1.5, -0.5, 2.25), (2, -1, 4)]
)
def test_one_step_scales_the_initial_error_and_the_noise(gain, mean, variance):
    exact = exact_moments(Constant(gain), UNIT_PROBLEM, 1, start_error=1)
    assert (exact.mean, exact.variance, exact.retained) == pytest.approx((mean, variance, abs(mean)))


@pytest.mark.parametrize(
    ("gain", "range_counts"), [(0.5, (0, 0, 0)), (1, (0, 0, 0)), (1.5, (1, 1, 0)), (2, (1, 1, 1)), (2.5, (1, 1, 1))]
)
@pytest.mark.parametrize("drift", [1, 4])
def test_review_classifies_a_gain_by_its_product_with_the_drift(gain, range_counts, drift):
    review = Constant(gain / drift).review(1, drift)
    assert (len(review.overshooting), len(review.amplifying), len(review.unstable)) == range_counts


def test_gain_of_two_has_linearly_growing_variance():
    assert exact_moments(Constant(2), UNIT_PROBLEM, 50).variance == pytest.approx(4 * 50)
    assert limiting_rate(Constant(2), UNIT_PROBLEM).regime is Regime.UNSTABLE


def test_overshooting_step_has_a_negative_distance():
    assert check_arrival(lambda x: 100 - x, update_estimate(0, 80, 1.5)).distance[0] == pytest.approx(-20)


def test_slow_decay_has_stretched_exponential_bias_and_power_memory():
    schedule = Power(0.5, 0.7)
    retained = exact_moments(schedule, UNIT_PROBLEM, 1000).retained
    assert retained == pytest.approx(math.prod(1 - 0.5 * k**-0.7 for k in range(1, 1001)))
    assert math.log(retained) == pytest.approx(-0.5 * 1000**0.3 / 0.3, rel=0.08)
    assert schedule.review(1000).memory == pytest.approx(1000**0.7 / 0.5)


def test_limiting_variance_is_minimal_at_c_of_one():
    limits = {c: limiting_rate(Power(c, 1), UNIT_PROBLEM).covariance for c in (0.75, 0.9, 1, 1.1, 2)}
    assert limits == pytest.approx({c: c * c / (2 * c - 1) for c in limits})
    assert min(limits, key=limits.get) == 1


def test_large_scale_causes_transient_growth_unless_offset():
    review = Power(20.5, 1).review(1000)
    assert review.peak == pytest.approx(math.prod(20.5 / k - 1 for k in range(1, 11)))
    assert review.peak == pytest.approx(1.3e5, rel=0.02)
    assert (review.unstable, review.overshooting) == ((range(1, 11),), (range(1, 21),))
    assert exact_moments(Power(20.5, 1), UNIT_PROBLEM, 1000).retained < 1e-30
    assert Power(20.5, 1, 20.5).review(1000).peak == 1


def test_check_arrival_measures_the_distance_of_a_stalled_run():
    rng = np.random.default_rng(0)
    arrival = check_arrival(lambda x: 100 - x + rng.normal(0, 10), 70, schedule=Geometric(), steps=2000)
    assert arrival.verdict == "stalled"
    assert arrival.low[0] < 30 < arrival.high[0] < arrival.low[0] + 1.5
    assert "about 30 short" in check_arrival(lambda x: 100 - x, 70, schedule=Geometric(), steps=2000).explanation


def test_constant_path_away_from_the_root_is_stalled():
    directions = 30 + np.random.default_rng(1).normal(0, 10, 2000)
    arrival = check_path(np.full(2000, 70.0), directions, drift=1)
    assert arrival.verdict == "stalled"
    assert arrival.distance[0] == pytest.approx(30, abs=1)


def test_harmonic_gains_give_the_running_mean():
    draws, estimate, stepper = np.random.default_rng(2).normal(size=50), 99.0, Power(1, 1).start()
    for draw in draws:
        estimate = update_estimate(estimate, draw, stepper.next())
    assert estimate == pytest.approx(draws.mean())
