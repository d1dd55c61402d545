"""Special functions as compositions of graph operations, in forms that do not cancel for extreme arguments."""

import math

from monro.compiler.graph.elementary import compute_stirling_series, shift_gamma_argument
from monro.compiler.graph.expression import Expr, Value, convert_to_expr
from monro.compiler.graph.functions import log, sqrt, where

_CONTINUED_FRACTION_DEPTH = 30


def compute_stirling_error(x: Value, squared_factor: Value = 1.0) -> Expr:
    """Return `log_gamma(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2)` for x > 0. It tends to 0 as x grows.

    `log(squared_factor) / 2` is added, at no cost of another logarithm.
    """
    x = convert_to_expr(x)
    is_small, z, product = shift_gamma_argument(x)
    cube = z * z * z
    recurrence_root = where(is_small, cube * cube * cube / product, 1)
    log_factor = log(recurrence_root * sqrt(squared_factor * where(is_small, z * x, 1)))
    return compute_stirling_series(z) + where(is_small, x * log(z / x) - 10, 0) + log_factor


def log_scaled_factorial(x: Value) -> Expr:
    """Return `log(x!) - x log(x) + x` for x >= 0, which grows only as log(x) / 2."""
    return where(convert_to_expr(x) == 0, 0, compute_stirling_error(x, 2 * math.pi * x))


def compute_ratio_divergence(ratio: Expr) -> Expr:
    """Return `ratio - 1 - log(ratio)`. Near 1, the rounding error of `ratio` cancels between the two terms."""
    return (ratio - 1) - log(ratio)


def compute_beta_fraction(a: Value, b: Value, odds: Value) -> Expr:
    """Return F such that the incomplete beta function is `I_x(a, b) = x**a (1 - x)**(b - 1) / (a B(a, b) F)`.

    `odds` is x / (1 - x). This is Gauss's continued fraction for 1 / 2F1(1 - b, 1; a + 1; -odds), which never forms
    1 - x, and so holds for a huge `a`. It converges for x well below the mean, a / (a + b).
    """
    fraction = convert_to_expr(1)
    for m in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
        fraction = 1 + m * (a + b + (m - 1)) * odds / ((a + (2 * m - 1)) * (a + 2 * m) * fraction)
        fraction = 1 + (a + (m - 1)) * (m - b) * odds / ((a + (2 * m - 2)) * (a + (2 * m - 1)) * fraction)
    return fraction
