"""Confidence limits and range scans, on likelihoods whose profiles are known."""

import numpy as np
import pytest
from known_objectives import (
    KEY,
    ExactObjective,
    create_coordinates,
    create_quadratic,
    create_variance_component,
    diagnose_point,
)
from scipy import optimize, stats

from monro.optimisation.coordinates import CoordinateKind, Coordinates
from monro.optimisation.interval_paths import IntervalPaths
from monro.optimisation.intervals import LimitSearch, compute_critical_values
from monro.optimisation.profiling import optimise_other_coordinates
from monro.optimisation.range_scan import RangeScanner

Z_95 = stats.norm.ppf(0.975)


@pytest.fixture(params=[None, 0.01, 1.0], ids=["exact", "slope removed", "slope retained"])
def noise(request):
    return request.param


def find_limits(objective, theta, noise, is_additive=False, sample_slope=0.0):
    """Return the limits (2, coordinates) in theta, and which coordinates' are not Wald's."""
    theta, diagnostics, indices = np.array(theta, float), diagnose_point(objective, theta), np.arange(len(theta))
    errors = np.sqrt(diagnostics.covariance.diagonal())
    directions = diagnostics.covariance / errors[:, None]
    is_additive, nothing = np.full(len(theta), is_additive), np.zeros(len(theta), bool)
    paths = IntervalPaths(diagnostics, theta, directions, indices, is_additive, nothing, nothing)

    def compute_changes(points):
        changes = objective.compare_points(theta, points, None, "near", KEY).changes
        return changes + sample_slope * (points - theta).sum(axis=1)

    def optimise_points(points, indices):
        points = optimise_other_coordinates(objective, None, diagnostics.constraints, points, indices, KEY)
        return points, compute_changes(points)

    search = LimitSearch(paths, compute_changes, optimise_points, noise and np.full(len(theta), noise))
    with np.errstate(all="ignore"):
        distances, is_adjusted = search.find_limits(np.full(len(theta), Z_95))
    return theta + distances * errors, is_adjusted


def scan_ranges(objective, theta):
    theta = np.array(theta, float)
    with np.errstate(all="ignore"):
        return RangeScanner(
            diagnose_point(objective, theta),
            lambda points, mode: objective.compare_points(theta, points, None, mode, KEY).changes,
            unit_count=1,
        ).scan_ranges()


def measure_roots(objective, theta, points):
    return np.sqrt(objective.compare_points(np.array(theta), points, None, "near", KEY).changes)


@pytest.mark.parametrize("sample_size", [4, 5, 8, 12, 30, 200, 10**6])
def test_critical_values_give_the_t_interval_of_a_normal_mean(sample_size):
    expected = stats.t.ppf(0.975, sample_size - 1) * np.sqrt(sample_size / (sample_size - 1))
    assert compute_critical_values(np.array([sample_size])) == pytest.approx(
        expected, rel=0.01 if sample_size < 8 else 1e-3
    )


def test_quadratic_likelihood_keeps_wald_limits(noise):
    information, maximum = np.array([[9.0, 5], [5, 4]]), np.array([2.0, -1])
    limits, is_adjusted = find_limits(create_quadratic(information, maximum), maximum, noise)
    np.testing.assert_allclose(limits, maximum + np.outer([-Z_95, Z_95], np.linalg.inv(information).diagonal() ** 0.5))
    assert not is_adjusted.any()


def test_slope_of_a_sample_at_the_maximum_does_not_move_the_limits():
    limits, is_adjusted = find_limits(create_quadratic([[4.0]], [1.0]), [1.0], 0.01, sample_slope=1.5)
    np.testing.assert_allclose(limits[:, 0], [1 - Z_95 / 2, 1 + Z_95 / 2])
    assert not is_adjusted.any()


@pytest.mark.parametrize("count", [1, 3, 10])
def test_limits_of_a_poisson_mean_are_the_likelihood_ratio_limits(count, noise):
    def compute_terms(theta):
        mean = np.exp(theta[0])
        return count * theta[0] - mean, [count - mean], [[mean]], [[mean]]

    objective, theta = ExactObjective(create_coordinates([0.0], [CoordinateKind.LOG]), compute_terms), [np.log(count)]
    limits, is_adjusted = find_limits(objective, theta, noise)
    assert is_adjusted.all() and limits[0] < theta < limits[1]
    np.testing.assert_allclose(measure_roots(objective, theta, limits), Z_95, rtol=0.05)


@pytest.mark.parametrize(("mean_square", "is_open"), [(1.3, True), (1.5, True), (1.7, False), (2.5, False)])
def test_lower_limit_of_a_variance_is_zero_if_zero_fits_as_well(mean_square, is_open, noise):
    objective, theta = create_variance_component(mean_square, 30), [np.log(mean_square - 1)]
    assert (30 * (mean_square - 1 - np.log(mean_square)) < Z_95**2) == is_open
    limits, _ = find_limits(objective, theta, noise, is_additive=True)
    assert (limits[0, 0] == -np.inf) == is_open
    np.testing.assert_allclose(measure_roots(objective, theta, limits[int(is_open) :]), Z_95, rtol=0.07)


def test_limits_of_two_variance_components_match_their_profiles(noise):
    """Mean squares of 1 on 60 degrees of freedom and of 3 on 15, as in a one-way analysis of variance."""
    counts, mean_squares, loadings = np.array([60, 15]), np.array([1.0, 3]), np.array([[1.0, 0], [1, 1]])

    def compute_terms(theta):
        totals = loadings @ np.exp(theta)
        jacobian = loadings * np.exp(theta) / totals[:, None]
        information, ratios = jacobian.T * counts / 2 @ jacobian, mean_squares / totals
        return -counts / 2 @ (np.log(totals) + ratios), counts / 2 * (ratios - 1) @ jacobian, information, information

    theta = np.log([1.0, 2])
    objective = ExactObjective(create_coordinates([0.0, 0.0], [CoordinateKind.LOG_VARIANCE] * 2), compute_terms)
    limits, _ = find_limits(objective, theta, noise, is_additive=True)
    for (_, index), limit in np.ndenumerate(limits):
        profile = optimize.minimize_scalar(
            lambda other, index=index, limit=limit: -2 * compute_terms(np.insert([other], index, limit))[0]
        ).fun
        assert np.sqrt(profile + 2 * compute_terms(theta)[0]) == pytest.approx(Z_95, rel=0.08)


def test_scan_leaves_the_plateau_of_a_saturated_rate():
    def compute_terms(theta):
        rate = np.exp(theta[0])
        residual, slope = 0.5 - np.exp(-rate), -rate * np.exp(-rate)
        return -50 * residual**2, [100 * residual * slope], [[100 * slope**2]], [[100 * slope**2]]

    (scan,) = scan_ranges(ExactObjective(create_coordinates([6.0], [CoordinateKind.LOG]), compute_terms), [6.0])
    assert scan.best_point == pytest.approx([np.log(np.log(2))], abs=0.4)
    assert scan.changes.min() < -23


def test_scan_finds_a_cutoff_and_its_limits():
    rng = np.random.default_rng(501)
    x = np.sort(rng.uniform(0, 100, 60))
    y = (x > 71) + 0.4 * rng.normal(size=60)

    def compute_terms(theta):
        return -np.sum((y - (x > theta[0])) ** 2) / 0.32, [0.0], [[0.0]], [[0.0]]

    objective = ExactObjective(Coordinates(["cutoff"], [CoordinateKind.REAL], np.array([20.0]), [0]), compute_terms)
    deviances = np.array([-2 * compute_terms([cutoff])[0] for cutoff in x])
    best_point = scan_ranges(objective, [20.0])[0].best_point
    assert -2 * compute_terms(best_point)[0] == deviances.min()
    first, last = np.flatnonzero(deviances < deviances.min() + Z_95**2)[[0, -1]]
    (low,), (high,) = scan_ranges(objective, best_point)[0].find_limits()
    assert x[first] - 1 < low <= x[first] and x[last + 1] <= high < x[last + 1] + 1


def test_scan_follows_a_flat_direction_and_skips_a_determined_maximum():
    assert scan_ranges(create_quadratic([[4, 1], [1, 2]], [1, 2], [1, 1]), [1, 2]) == []
    (scan,) = scan_ranges(create_quadratic([[4, 8], [8, 16]], [1, 2], [1, 1]), [1, 2])
    assert scan.direction[0] / scan.direction[1] == pytest.approx(-2)
    assert np.abs(scan.changes).max() < 1e-3 and scan.find_limits() is None


def test_limit_follows_a_ridge_that_leaves_the_path(noise):
    """The second logarithm follows the first at half the rate, and then turns back."""

    def compute_terms(theta):
        x, y = theta
        residuals = np.array([1.2 * np.tanh(x) + 0.6 * x, 6 * (y - x / 2 + 0.4 * x**2)])
        jacobian = np.array([[1.2 / np.cosh(x) ** 2 + 0.6, 0], [6 * (0.8 * x - 0.5), 6]])
        return -residuals @ residuals / 2, -residuals @ jacobian, jacobian.T @ jacobian, jacobian.T @ jacobian

    objective = ExactObjective(create_coordinates([0, 0], [CoordinateKind.LOG] * 2), compute_terms)
    limits, _ = find_limits(objective, [0, 0], noise)
    assert 1.2 * np.tanh(limits[:, 0]) + 0.6 * limits[:, 0] == pytest.approx([-Z_95, Z_95], rel=0.08)
