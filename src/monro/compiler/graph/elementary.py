"""Elementary and special functions, expanded into branch-free arithmetic.

LLVM's own intrinsics become one library call per lane. Nothing here needs a fused multiply-add to be accurate.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from monro.compiler.graph.expression import Expr, Value, convert_to_expr
from monro.compiler.graph.functions import exp, floor, from_bits, log, log1p, sqrt, to_bits, where

# ln 2 in two parts; the first has 32 bits, so its product with an exponent is exact.
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
# Adding this leaves the nearest integer in the low bits.
_ROUNDING_SHIFT = 1.5 * 2**52


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Apply Horner's rule to the even and odd terms separately, which halves the dependency chain."""
    square = x * x
    partial_sums = []
    for terms in (coefficients[0::2], coefficients[1::2]):
        total = convert_to_expr(terms[-1])
        for term in reversed(terms[:-1]):
            total = total * square + term
        partial_sums.append(total)
    return partial_sums[0] + x * partial_sums[1]


def _economise_series(coefficients: Sequence[float], radius: float, degree: int) -> list[float]:
    """Return the polynomial of `degree` that is nearly the closest to a power series on [-radius, radius]."""
    result = list(coefficients)
    for n in range(len(result) - 1, degree, -1):
        # Subtract the multiple of the Chebyshev polynomial that cancels the leading term.
        term = result.pop()
        for k in range(1, n // 2 + 1):
            term *= -(n - 2 * k + 2) * (n - 2 * k + 1) / (4 * k * (n - k)) * radius**2
            result[n - 2 * k] -= term
    return result


# (exp(r) - 1 - r) / r**2 in r, and (2 * atanh(s) - 2 * s) / s**3 in s**2, over their reduced arguments.
_EXP_SERIES = _economise_series([1 / math.factorial(n) for n in range(2, 18)], math.log(2) / 2, 9)
_LOG_SERIES = _economise_series([(n % 2) * 2 / n for n in range(3, 30)], 3 - math.sqrt(8), 12)[::2]


def _fit_chebyshev_interpolant(function: Callable[[float], float], degree: int) -> list[float]:
    """Return the monomial coefficients of the interpolant of `function` at the Chebyshev points of [-1, 1]."""
    from numpy.polynomial import chebyshev

    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree))]


def _clip_value(x: Expr, low: float, high: float) -> Expr:
    clipped_below = where(x < low, low, x)
    return where(clipped_below > high, high, clipped_below)


def _split_exponential(x: Expr, tail: Value = 0.0) -> tuple[Expr, Expr, Expr]:
    """Return (fraction, first, second) such that exp(x + tail) = (1 + fraction) * first * second.

    The scale is split into two powers of two so that their product can be subnormal or infinite.
    """
    x = _clip_value(x, -750, 750)
    biased_shift = _ROUNDING_SHIFT + 2046  # The exponents' two biases.
    rounded = x * (1 / math.log(2)) + biased_shift
    multiple = rounded - biased_shift
    r = (x - multiple * _LN2_HIGH) + (tail - multiple * _LN2_LOW)
    fraction = r + r * r * _evaluate_polynomial(r, _EXP_SERIES)
    first = (to_bits(rounded) << 51) & -(2**52)
    return fraction, from_bits(first), from_bits((to_bits(rounded) << 52) - first)


def _expand_exp(x: Expr, tail: Value = 0.0) -> Expr:
    fraction, first, second = _split_exponential(x, tail)
    return (fraction * first + first) * second


def _expand_expm1(x: Expr) -> Expr:
    fraction, first, second = _split_exponential(x)
    reciprocal = from_bits((2046 << 52) - to_bits(second))
    return (fraction * first + (first - reciprocal)) * second


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Return (exponent, f) such that x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    is_subnormal = x < 2.0**-1022
    lower_limit_bits = to_bits(math.sqrt(0.5))
    bits = to_bits(where(is_subnormal, x * 2.0**54, x)) + (to_bits(1.0) - lower_limit_bits)
    exponent = from_bits((bits >> 52) | to_bits(2.0**52)) - where(is_subnormal, 2.0**52 + 1077, 2.0**52 + 1023)
    return exponent, from_bits((bits & (2**52 - 1)) + lower_limit_bits) - 1


def _apply_log_special_cases(x: Expr, regular_value: Expr) -> Expr:
    return where(x > 0, where(x < math.inf, regular_value, x), where(x == 0, -math.inf, math.nan))


def _expand_log(x: Expr) -> Expr:
    exponent, f = _split_exponent(x)
    s = f / (2 + f)
    series = s * s * _evaluate_polynomial(s * s, _LOG_SERIES)
    half_square = 0.5 * f * f
    small = s * (half_square + series) + exponent * _LN2_LOW
    return _apply_log_special_cases(x, exponent * _LN2_HIGH + (f - (half_square - small)))


def _expand_log1p(x: Expr) -> Expr:
    rounded = 1 + x
    rounding_error = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(rounding_error) < 1, rounding_error, 0)


def _extract_high_part(x: Value) -> Expr:
    """Return `x` truncated to 26 significant bits: the product of two such numbers is exact."""
    return from_bits(to_bits(x) & -(2**27))


def _split_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """Return `large + small` as a 26-bit high part and a low part."""
    high = _extract_high_part(large + small)
    return high, (large - high) + small


def _compute_extended_log(x: Expr) -> tuple[Expr, Expr]:
    """Return log(x) to about 64 bits, as a high and a low part.

    It uses log(1 + f) = (2/3) s (3 + s**2 + 3 s**4 / 5 + ...), with s = f / (2 + f).
    """
    exponent, f = _split_exponent(x)
    inverse = 1 / (2 + f)
    s = f * inverse
    s_high = _extract_high_part(s)
    denominator_high, denominator_low = _split_sum(convert_to_expr(2.0), f)
    s_low = ((f - s_high * denominator_high) - s_high * denominator_low) * inverse
    square = s * s
    series_tail = square * square * _evaluate_polynomial(square, [3 / n for n in range(5, 27, 2)]) + s_low * (
        s_high + s
    )
    sum_high = _extract_high_part(3 + s_high * s_high + series_tail)
    sum_low = ((3 - sum_high) + s_high * s_high) + series_tail
    high, low = _split_sum(s_high * sum_high, s_low * sum_high + sum_low * s)
    ratio_high = 44739242 / 2**26
    ratio_low = (2 - 3 * ratio_high) / 3
    large, small = ratio_high * high, ratio_low * high + low * (2 / 3) + exponent * _LN2_LOW
    total = _extract_high_part(exponent * _LN2_HIGH + (large + small))
    return total, ((exponent * _LN2_HIGH - total) + large) + small


def _expand_power(x: Expr, y: Expr) -> Expr:
    base = abs(x)
    high, low = _compute_extended_log(base)
    y_high = _extract_high_part(y)
    large, small = y_high * high, (y - y_high) * high + y * low
    product = large + small
    approximate_log = y * _apply_log_special_cases(base, high)
    is_in_range = abs(approximate_log) < 749
    magnitude = _expand_exp(
        where(is_in_range, product, approximate_log), where(is_in_range, (large - product) + small, 0)
    )
    is_integer = floor(y) == y
    is_odd = is_integer & (floor(y / 2) != y / 2)
    signed = where((to_bits(x) < 0) & is_odd, -magnitude, magnitude)
    is_undefined = (x < 0) & (x > -math.inf) & ~is_integer
    return where((y == 0) | (x == 1) | ((x == -1) & is_integer & ~is_odd), 1, where(is_undefined, math.nan, signed))


def _expand_fast_power(x: Expr, y: Expr) -> Expr:
    """As `_expand_power` for finite `x` and `y`, with a relative error of about `abs(y * log(x))` ulp."""
    half_remainder = y / 2 - floor(y / 2)
    sign = where(half_remainder == 0, 1.0, where(half_remainder == 0.5, -1.0, math.nan))
    magnitude = _expand_exp(where(y == 0, 0.0, y * _expand_log(abs(x))))
    return where(x < 0, sign, 1.0) * magnitude


def _expand_sine(x: Expr, quadrant_shift: int) -> Expr:
    """Return sin(x + quadrant_shift * pi / 2). Beyond |x| = 1e6, the three-part reduction by pi / 2 is inexact."""
    rounded = x * (2 / math.pi) + _ROUNDING_SHIFT
    multiple = rounded - _ROUNDING_SHIFT
    r = ((x - multiple * 1.5707963267341256) - multiple * 6.077100506303966e-11) - multiple * 2.0222662487959506e-21
    square = r * r
    odd = r - r * square * _evaluate_polynomial(square, [(-1) ** n / math.factorial(2 * n + 3) for n in range(8)])
    even = 1 - square * _evaluate_polynomial(square, [(-1) ** n / math.factorial(2 * n + 2) for n in range(8)])
    quadrant = to_bits(rounded) + quadrant_shift
    value = where((quadrant & 1) == 0, odd, even)
    return where((quadrant & 2) == 0, value, -value)


def shift_gamma_argument(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return (is_small, z, product): z is `x`, or if `is_small`, x + 10, with gamma(z) = product * gamma(x)."""
    is_small = x < 10
    product = x
    for step in range(1, 10):
        product = product * (x + step)
    return is_small, where(is_small, x + 10, x), product


def compute_stirling_series(z: Expr) -> Expr:
    """Return the error of Stirling's formula for log(gamma(z)), for z >= 10."""
    coefficients = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
    return _evaluate_polynomial(1 / (z * z), coefficients) / z


def _expand_log_gamma(x: Expr) -> Expr:
    """Use Stirling's series, after ten steps of the recurrence for small x."""
    is_small, z, product = shift_gamma_argument(x)
    series = compute_stirling_series(z)
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - log(where(is_small, product, 1))
    return where(x < 0, math.nan, value)


@cache
def _fit_normal_tail() -> list[float]:
    def compute_scaled_tail(u: float) -> float:
        t = (u + 1) / 2
        z = 3 / t - 3
        if z < 3:
            return math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / (2 * t)
        fraction = z
        for depth in range(200, 0, -1):
            fraction = z + depth / fraction
        return 1 / (fraction * math.sqrt(2 * math.pi) * t)

    return _fit_chebyshev_interpolant(compute_scaled_tail, 23)


def _expand_log_normal_cdf(x: Expr) -> Expr:
    t = 3 / (3 + abs(x))
    scaled = t * _evaluate_polynomial(2 * t - 1, _fit_normal_tail())
    return where(x < 0, log(scaled) - x * x / 2, log1p(-scaled * exp(-x * x / 2)))


# The quantile over 2u - 1 is nearly linear in sqrt(offset - log(4u(1 - u))), whose range has these limits.
_QUANTILE_OFFSET = 3.0
_QUANTILE_LOW, _QUANTILE_HIGH = math.sqrt(_QUANTILE_OFFSET), math.sqrt(_QUANTILE_OFFSET + 36.1)


@cache
def _fit_normal_quantile() -> list[float]:
    from statistics import NormalDist

    def compute_quantile_ratio(abscissa: float) -> float:
        root = _QUANTILE_LOW + (abscissa + 1) / 2 * (_QUANTILE_HIGH - _QUANTILE_LOW)
        log_term = root * root - _QUANTILE_OFFSET
        central_probability = math.sqrt(-math.expm1(-log_term))
        return -NormalDist().inv_cdf(math.exp(-log_term) / (2 + 2 * central_probability)) / central_probability

    return _fit_chebyshev_interpolant(compute_quantile_ratio, 29)


def _expand_normal_quantile(u: Expr) -> Expr:
    root = sqrt(_QUANTILE_OFFSET - log(4 * u * (1 - u)))
    abscissa = (root - _QUANTILE_LOW) * (2 / (_QUANTILE_HIGH - _QUANTILE_LOW)) - 1
    return (2 * u - 1) * _evaluate_polynomial(abscissa, _fit_normal_quantile())


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _expand_exp,
    "expm1": _expand_expm1,
    "log": _expand_log,
    "log1p": _expand_log1p,
    "power": _expand_power,
    "fast_power": _expand_fast_power,
    "sin": lambda x: _expand_sine(x, 0),
    "cos": lambda x: _expand_sine(x, 1),
    "log_gamma": _expand_log_gamma,
    "log_normal_cdf": _expand_log_normal_cdf,
    "normal_quantile": _expand_normal_quantile,
}
