"""Mathematical functions of traced values. They build graph nodes; with constant arguments the node is a constant."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce

from monro.compiler.graph.expression import DERIVED_UFUNCS, Expr, Value, apply_operation, convert_to_expr, make_node

LANE_INDEX = make_node("lane", (), "int")

# Reinterpret the 64 bits of a float as an integer, and the reverse.
to_bits: Callable[[Value], Expr] = partial(apply_operation, "to_bits")
from_bits: Callable[[Value], Expr] = partial(apply_operation, "from_bits")

# Reductions over the lanes. The sum has a fixed order; NaN makes the minimum and maximum unspecified.
lane_sum: Callable[[Value], Expr] = partial(apply_operation, "lane_sum")
lane_min: Callable[[Value], Expr] = partial(apply_operation, "lane_min")
lane_max: Callable[[Value], Expr] = partial(apply_operation, "lane_max")
lane_any: Callable[[Value], Expr] = partial(apply_operation, "lane_any")


def extract_lane(vector: Expr, lane_index: Value) -> Expr:
    """Return the value of `vector` in one lane, shared by all lanes."""
    return apply_operation("lane_get", vector, lane_index)


def exp(x: Value) -> Expr:
    """Return the exponential of `x`.

    Parameters
    ----------
    x
        A number or traced value.

    Returns
    -------
    Expr
        `e ** x`.
    """
    return apply_operation("exp", x)


def expm1(x: Value) -> Expr:
    """Return `exp(x) - 1`, accurately near 0.

    Parameters
    ----------
    x
        A number or traced value.

    Returns
    -------
    Expr
        `exp(x) - 1`.
    """
    return apply_operation("expm1", x)


def log(x: Value) -> Expr:
    """Return the natural logarithm of `x`.

    Parameters
    ----------
    x
        A non-negative number or traced value.

    Returns
    -------
    Expr
        The logarithm: -inf at 0, and NaN below 0.
    """
    return apply_operation("log", x)


def log1p(x: Value) -> Expr:
    """Return `log(1 + x)`, accurately near 0.

    Parameters
    ----------
    x
        A number or traced value, at least -1.

    Returns
    -------
    Expr
        The logarithm: -inf at -1, and NaN below -1.
    """
    return apply_operation("log1p", x)


def sqrt(x: Value) -> Expr:
    """Return the square root of `x`.

    Parameters
    ----------
    x
        A non-negative number or traced value.

    Returns
    -------
    Expr
        The square root; NaN below 0.
    """
    return apply_operation("sqrt", x)


def sin(x: Value) -> Expr:
    """Return the sine of `x`.

    Parameters
    ----------
    x
        An angle in radians. Compiled code is accurate for magnitudes up to 1e6.

    Returns
    -------
    Expr
        The sine.
    """
    return apply_operation("sin", x)


def cos(x: Value) -> Expr:
    """Return the cosine of `x`.

    Parameters
    ----------
    x
        An angle in radians. Compiled code is accurate for magnitudes up to 1e6.

    Returns
    -------
    Expr
        The cosine.
    """
    return apply_operation("cos", x)


def tanh(x: Value) -> Expr:
    """Return the hyperbolic tangent of `x`.

    Parameters
    ----------
    x
        A number or traced value.

    Returns
    -------
    Expr
        The hyperbolic tangent, between -1 and 1.
    """
    numerator = expm1(minimum(2 * x, 80))
    return numerator / (numerator + 2)


def floor(x: Value) -> Expr:
    """Round `x` down to an integer.

    Parameters
    ----------
    x
        A number or traced value.

    Returns
    -------
    Expr
        The largest integer that does not exceed `x`, as a float. Its derivative is 0.
    """
    return apply_operation("floor", x)


def expit(x: Value) -> Expr:
    """Return the logistic function of `x`, the inverse of `logit`.

    Parameters
    ----------
    x
        A value on the log-odds scale.

    Returns
    -------
    Expr
        `1 / (1 + exp(-x))`, between 0 and 1.
    """
    return 1 / (1 + exp(minimum(-x, 700)))


def logit(p: Value) -> Expr:
    """Return the log-odds of `p`.

    Parameters
    ----------
    p
        A probability, between 0 and 1.

    Returns
    -------
    Expr
        `log(p / (1 - p))`.
    """
    return log(p) - log1p(-p)


def log_gamma(x: Value) -> Expr:
    """Return the logarithm of the gamma function at `x`.

    Parameters
    ----------
    x
        A non-negative number or traced value.

    Returns
    -------
    Expr
        `log(gamma(x))`. Compiled code gives NaN below 0.
    """
    return apply_operation("log_gamma", x)


def normal_cdf(x: Value) -> Expr:
    """Return the standard normal distribution function at `x`.

    Parameters
    ----------
    x
        A value in standard deviations from the mean.

    Returns
    -------
    Expr
        The probability that a standard normal variable is at most `x`.
    """
    return exp(log_normal_cdf(x))


def where(condition: Value, if_true: Value, if_false: Value) -> Expr:
    """Select between two values. Use it in place of `if`, which does not accept traced values.

    Parameters
    ----------
    condition
        A comparison, or a number that counts as true if it is not 0.
    if_true
        The result where `condition` holds.
    if_false
        The result elsewhere.

    Returns
    -------
    Expr
        The selected value. NaN in the other value does not propagate.
    """
    return apply_operation("where", condition, if_true, if_false)


def minimum(*values: Value) -> Expr:
    """Return the smallest of `values`. Python's `min` does not accept traced values.

    Parameters
    ----------
    *values
        One or more numbers or traced values.

    Returns
    -------
    Expr
        The smallest value; NaN if any value is NaN.
    """
    return reduce(lambda a, b: apply_operation("minimum", a, b), values[1:], _convert_first_operand(values))


def maximum(*values: Value) -> Expr:
    """Return the largest of `values`. Python's `max` does not accept traced values.

    Parameters
    ----------
    *values
        One or more numbers or traced values.

    Returns
    -------
    Expr
        The largest value; NaN if any value is NaN.
    """
    return reduce(lambda a, b: apply_operation("maximum", a, b), values[1:], _convert_first_operand(values))


def _convert_first_operand(values: tuple[Value, ...]) -> Expr:
    is_integer = any(isinstance(x, Expr) and x.kind == "int" for x in values) and isinstance(values[0], int)
    return values[0] if isinstance(values[0], Expr) else convert_to_expr(values[0], "int" if is_integer else "float")


def log_normal_cdf(x: Value) -> Expr:
    """Return the logarithm of the standard normal distribution function."""
    return apply_operation("log_normal_cdf", x)


def normal_quantile(probability: Value) -> Expr:
    """Return the standard normal quantile, for 2**-54 <= `probability` < 1."""
    return apply_operation("normal_quantile", probability)


def softplus(x: Value) -> Expr:
    """Return log(1 + exp(x)) without overflow."""
    is_positive = convert_to_expr(x) > 0
    return where(is_positive, x, 0) + log1p(exp(where(is_positive, -x, x)))


def detach(x: Value) -> Expr:
    """Return the value of `x`, with derivatives of 0."""
    return apply_operation("detach", x)


def replace_value(x: Expr, value: Value) -> Expr:
    """Return an expression that has the value of `value` and the derivatives of `x`, which must be finite."""
    return detach(value) + (x - detach(x))


def is_finite(x: Value) -> Expr:
    return abs(convert_to_expr(x)) < math.inf


def sum_terms(terms: Iterable[Value]) -> Expr:
    """Return the sum of `terms` from left to right, as a float expression."""
    return convert_to_expr(sum(terms, convert_to_expr(0.0)))


DERIVED_UFUNCS |= {
    "greater": lambda a, b: apply_operation("less", b, a),
    "greater_equal": lambda a, b: apply_operation("less_equal", b, a),
    "not_equal": lambda a, b: ~apply_operation("equal", a, b),
    "logical_and": lambda a, b: apply_operation("and", a, b),
    "logical_or": lambda a, b: apply_operation("or", a, b),
    "logical_not": lambda a: apply_operation("not", a),
    "bitwise_and": lambda a, b: apply_operation("and", a, b),
    "bitwise_or": lambda a, b: apply_operation("or", a, b),
    "positive": operator.pos,
    "fabs": operator.abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "ceil": lambda x: -floor(-x),
    "sign": lambda x: (x > 0) - convert_to_expr(x < 0),
    "exp2": lambda x: 2**x,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda a, b: where(a > b, a, b) + log1p(exp(where(a > b, b - a, a - b))),
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "tanh": tanh,
    "expit": expit,
    "logit": logit,
    "gammaln": log_gamma,
    "ndtr": normal_cdf,
    "log_ndtr": log_normal_cdf,
}
