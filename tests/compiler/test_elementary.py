"""Accuracy of the compiled elementary and special functions."""

import itertools
import platform

import numpy as np
import pytest
from lanes import map_lanes
from scipy import special

from monro import compiler
from monro.compiler.graph.elementary import EXPANSIONS

X, Y = compiler.make_symbol("x"), compiler.make_symbol("y")
MIN_SUBNORMAL, MAX_FLOAT = np.finfo(float).smallest_subnormal, np.finfo(float).max
SPECIAL_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    np.inf,
    -np.inf,
    np.nan,
    MIN_SUBNORMAL,
    -MIN_SUBNORMAL,
    1e-310,
    MAX_FLOAT,
    -MAX_FLOAT,
]
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@pytest.fixture(autouse=True, params=["", "x86-64-v3", "x86-64-v2"] if IS_X86 else [""])
def processor(request, monkeypatch):
    """The host processor, one without AVX-512, and one without fused multiply-add."""
    monkeypatch.setenv("MONRO_CPU", request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def measure_max_ulp_error(actual, reference, *arguments):
    with np.errstate(all="ignore"):
        expected = reference(*arguments)
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
        return np.max(
            np.abs(actual - expected)[is_finite] / np.spacing(np.minimum(np.abs(expected[is_finite]), MAX_FLOAT / 2))
        )


@pytest.mark.parametrize("name", ["exp", "expm1"])
def test_exponentials_are_within_two_ulps(name, rng):
    range_limits = [709.78, 709.79, -708.4, -745.13, -745.14]
    x = np.concatenate(
        [
            SPECIAL_VALUES,
            range_limits,
            rng.uniform(-760, 720, 20000),
            rng.normal(size=20000),
            10 ** rng.uniform(-320, 0, 2000),
        ]
    )
    assert measure_max_ulp_error(map_lanes([getattr(compiler, name)(X)], {X: x})[0], getattr(np, name), x) <= 2


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_logarithms_are_within_two_ulps(name, rng):
    x = np.concatenate(
        [
            SPECIAL_VALUES,
            10 ** rng.uniform(-323, 308, 20000),
            rng.uniform(-1, 3, 20000),
            1 + rng.normal(size=2000) * 1e-9,
        ]
    )
    assert measure_max_ulp_error(map_lanes([getattr(compiler, name)(X)], {X: x})[0], getattr(np, name), x) <= 2


def test_power_is_within_two_ulps_up_to_overflow(rng):
    x = np.concatenate([10 ** rng.uniform(-320, 308, 10000), rng.uniform(0.5, 2, 20000), -rng.uniform(0, 9, 5000)])
    y = rng.uniform(-750, 715, x.size) * rng.choice([1, 0.01], x.size) / np.log(np.abs(x))
    y = np.where(x < 0, np.round(y), y)
    assert measure_max_ulp_error(map_lanes([X**Y], {X: x, Y: y})[0], np.power, x, y) <= 2


def test_power_matches_numpy_for_all_pairs_of_special_values():
    x, y = np.array(list(itertools.product(SPECIAL_VALUES, repeat=2))).T
    assert measure_max_ulp_error(map_lanes([X**Y], {X: x, Y: y})[0], np.power, x, y) <= 2


def test_fast_power_loses_only_the_digits_of_its_exponent(rng):
    pairs = np.array(list(itertools.product([0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0], repeat=2)))
    x, y = np.concatenate([pairs, np.stack([10 ** rng.uniform(-20, 20, 5000), rng.uniform(-9, 9, 5000)], axis=1)]).T
    (actual,) = map_lanes([EXPANSIONS["fast_power"](X, Y)], {X: x, Y: y})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual[: len(pairs)], (x**y)[: len(pairs)], rtol=1e-15)
        np.testing.assert_allclose(actual, x**y, rtol=2e-13)


def test_sine_and_cosine_match_numpy(rng):
    x = np.concatenate([rng.normal(size=5000) * 3, rng.uniform(-1e6, 1e6, 5000), [0, np.nan]])
    np.testing.assert_allclose(
        map_lanes([compiler.sin(X), compiler.cos(X)], {X: x}), [np.sin(x), np.cos(x)], rtol=0, atol=4e-16
    )


def test_special_functions_match_scipy(rng):
    x = np.concatenate([10 ** rng.uniform(-20, 20, 3000), rng.uniform(0, 30, 3000), [0, 1, 2, np.inf]])
    np.testing.assert_allclose(
        map_lanes([compiler.log_gamma(X)], {X: x})[0], special.gammaln(x), rtol=2e-15, atol=2e-14
    )
    x = np.concatenate([rng.normal(size=5000) * 6, -(10 ** rng.uniform(0, 100, 1000)), [0, np.inf, -np.inf, np.nan]])
    np.testing.assert_allclose(map_lanes([compiler.log_normal_cdf(X)], {X: x})[0], special.log_ndtr(x), rtol=1e-12)
    x = np.concatenate([rng.uniform(size=5000), 2 ** rng.uniform(-54, -1, 5000), 1 - 2 ** rng.uniform(-53, -1, 5000)])
    np.testing.assert_allclose(map_lanes([compiler.normal_quantile(X)], {X: x})[0], special.ndtri(x), rtol=1e-10)
