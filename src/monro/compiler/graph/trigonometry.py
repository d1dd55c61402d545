"""Inverse trigonometric functions, as compositions of the graph's operations."""

import math

from monro.compiler.graph.expression import Expr, Value, convert_to_expr
from monro.compiler.graph.functions import cos, maximum, minimum, sin

# Beyond this magnitude, the arctangent is pi / 2 to rounding error.
_MAX_ARGUMENT = 1e17
# Each step cubes the error, which is at first under 0.08.
_STEP_COUNT = 3


def arctan(x: Value) -> Expr:
    """Return the angle in radians whose tangent is `x`."""
    tangent = convert_to_expr(x)
    tangent = minimum(_MAX_ARGUMENT, maximum(-_MAX_ARGUMENT, tangent))
    angle = math.pi / 2 * tangent / (1 + abs(tangent))
    for _ in range(_STEP_COUNT):
        angle += (tangent * cos(angle) - sin(angle)) / (cos(angle) + tangent * sin(angle))
    return angle
