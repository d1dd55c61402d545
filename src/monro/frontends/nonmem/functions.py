"""The operators and built-in functions of abbreviated code, as operations of the expression graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from monro.compiler import (
    Expr,
    arctan,
    convert_to_expr,
    cos,
    exp,
    floor,
    log,
    log_gamma,
    maximum,
    minimum,
    normal_cdf,
    sin,
    sqrt,
    where,
)
from monro.frontends.nonmem.abbreviations import SELECT_FUNCTION

# The constants of NONMEM's protected functions.
_SMALLEST, _MAX_EXPONENT = 2.8e-103, 100.0


def truncate_value(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


def _protect_zero(x: Expr) -> Expr:
    return where(abs(x) < _SMALLEST, _SMALLEST, x)


def _select_value(index: Expr, *values: Expr) -> Expr:
    selected = convert_to_expr(0.0)
    for number, value in enumerate(values, 1):
        selected = where(floor(index) == number, value, selected)
    return selected


# Opposite comparisons share one node, so that conditions can be recognised as complementary.
BINARY_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "LT": operator.lt,
    "GT": operator.gt,
    "GE": lambda a, b: ~(a < b),
    "LE": lambda a, b: ~(a > b),
    "EQ": operator.eq,
    "NE": operator.ne,
    "AND": operator.and_,
    "OR": operator.or_,
}
UNARY_OPERATORS: dict[str, Callable[[Expr], Expr]] = {"+": operator.pos, "-": operator.neg, "NOT": operator.invert}
PROTECTED_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "/": lambda a, b: a / _protect_zero(b),
    "**": lambda a, b: _protect_zero(a) ** b,
}
_FORTRAN_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "LOG": log,
    "LOG10": lambda x: log(x) / math.log(10),
    "EXP": exp,
    "SQRT": sqrt,
    "SIN": sin,
    "COS": cos,
    "TAN": lambda x: sin(x) / cos(x),
    "ASIN": lambda x: 2 * arctan(x / (1 + sqrt(1 - x * x))),
    "ACOS": lambda x: math.pi / 2 - _FORTRAN_FUNCTIONS["ASIN"](x),
    "ATAN": arctan,
    "ABS": abs,
    "INT": truncate_value,
}
UNARY_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **{prefix + name: function for name, function in _FORTRAN_FUNCTIONS.items() for prefix in ("", "D")},
    "PHI": normal_cdf,
    "GAMLN": log_gamma,
    "PLOG": lambda x: log(maximum(x, _SMALLEST)),
    "PLOG10": lambda x: log(maximum(x, _SMALLEST)) / math.log(10),
    "PEXP": lambda x: exp(minimum(x, _MAX_EXPONENT)),
    "PSQRT": lambda x: sqrt(maximum(x, 0)),
    "PDZ": lambda x: 1 / _protect_zero(x),
    "PZR": _protect_zero,
    "PNP": lambda x: maximum(x, _SMALLEST),
    "PHE": lambda x: minimum(x, _MAX_EXPONENT),
    "PNG": lambda x: maximum(x, 0),
}
# Name -> the function, and its largest number of arguments. Each takes at least two.
MULTIARY_FUNCTIONS: dict[str, tuple[Callable[..., Expr], float]] = {
    **dict.fromkeys(("MIN", "DMIN1"), (minimum, math.inf)),
    **dict.fromkeys(("MAX", "DMAX1"), (maximum, math.inf)),
    **dict.fromkeys(("MOD", "DMOD"), (lambda a, b: a - b * truncate_value(a / b), 2)),
    SELECT_FUNCTION: (_select_value, math.inf),
}
