"""Complex numbers and arrays of traced values. The graph contains only their real components."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from monro.compiler.graph.expression import (
    DERIVED_UFUNCS,
    CompoundDispatch,
    Expr,
    Value,
    apply_operation,
    convert_to_expr,
)
from monro.compiler.graph.functions import cos, exp, sin, sqrt, where
from monro.compiler.graph.operations import OPERATIONS
from monro.errors import ModelError

Traced: TypeAlias = "Expr | ComplexExpr | ExprArray"

_MAX_COMPLEX_POWER = 16


class ComplexExpr(NDArrayOperatorsMixin):
    """A traced complex number: supports arithmetic, integer powers, `abs`, `np.exp`, `np.conj`, `.real` and `.imag`."""

    def __init__(self, real: Value, imag: Value) -> None:
        self.real, self.imag = convert_to_expr(real), convert_to_expr(imag)

    def conjugate(self) -> ComplexExpr:
        return ComplexExpr(self.real, -self.imag)

    conj = conjugate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> Traced:
        return apply_compound_operation(ufunc.__name__, *inputs)


class ExprArray(np.ndarray):
    """An object array of traced values. NumPy's ufuncs apply element by element; `@` and `.sum()` work as usual."""

    @classmethod
    def from_elements(cls, elements: object) -> Traced:
        """Return `elements` as an `ExprArray`, or the single element of a zero-dimensional input."""
        array = _convert_to_object_array(elements)
        result: Traced = array.view(cls) if array.ndim else array.item()
        return result

    real = property(lambda self: _map_elements(lambda z: _convert_to_complex(z).real, self))
    imag = property(lambda self: _map_elements(lambda z: _convert_to_complex(z).imag, self))

    def conjugate(self) -> ExprArray:
        return cast(ExprArray, np.conjugate(self))  # The ufunc dispatches to `__array_ufunc__`.

    conj = conjugate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> Traced:
        if method == "__call__" and ufunc is not np.matmul:
            return apply_compound_operation(ufunc.__name__, *inputs)
        return ExprArray.from_elements(getattr(ufunc, method)(*map(_convert_to_object_array, inputs), **options))


def _convert_to_object_array(value: object) -> NDArray[np.object_]:
    return np.asarray(value, object)


def _map_elements(function: Callable[..., Traced], *operands: object) -> Traced:
    ufunc: Callable[..., object] = np.frompyfunc(function, len(operands), 1)
    return ExprArray.from_elements(ufunc(*map(_convert_to_object_array, operands)))


def _convert_to_complex(z: object) -> ComplexExpr:
    if isinstance(z, ComplexExpr | complex | np.complexfloating):
        return ComplexExpr(convert_to_expr(z.real), convert_to_expr(z.imag))
    return ComplexExpr(convert_to_expr(z), 0)


def _compute_product(a: ComplexExpr, b: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _compute_squared_modulus(z: ComplexExpr) -> Expr:
    return z.real * z.real + z.imag * z.imag


def _compute_reciprocal(z: ComplexExpr) -> ComplexExpr:
    squared_modulus = _compute_squared_modulus(z)
    return ComplexExpr(z.real / squared_modulus, -z.imag / squared_modulus)


_COMPLEX_RULES: dict[str, Callable[..., Expr | ComplexExpr]] = {
    "add": lambda a, b: ComplexExpr(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: ComplexExpr(a.real - b.real, a.imag - b.imag),
    "multiply": _compute_product,
    "divide": lambda a, b: _compute_product(a, _compute_reciprocal(b)),
    "negative": lambda z: ComplexExpr(-z.real, -z.imag),
    "positive": lambda z: z,
    "square": lambda z: _compute_product(z, z),
    "conjugate": ComplexExpr.conjugate,
    "absolute": lambda z: sqrt(_compute_squared_modulus(z)),
    "exp": lambda z: ComplexExpr(exp(z.real) * cos(z.imag), exp(z.real) * sin(z.imag)),
}


def apply_compound_operation(op: str, *operands: object) -> Traced:
    """Apply `op`, the name of a ufunc or a graph operation, to `operands` that may be complex numbers or arrays."""
    if any(isinstance(x, np.ndarray) and x.ndim for x in operands):
        return _map_elements(lambda *elements: apply_compound_operation(op, *elements), *operands)
    operands = tuple(x.item() if isinstance(x, np.ndarray) else x for x in operands)
    if not any(isinstance(x, ComplexExpr | complex) for x in operands):
        return _apply_real_operation(op, operands)
    if op == "where":
        condition = convert_to_expr(operands[0], "bool")
        a, b = map(_convert_to_complex, operands[1:])
        return ComplexExpr(where(condition, a.real, b.real), where(condition, a.imag, b.imag))
    if op == "power" and isinstance(operands[1], int) and 0 <= operands[1] <= _MAX_COMPLEX_POWER:
        base, power = _convert_to_complex(operands[0]), _convert_to_complex(1)
        for _ in range(operands[1]):
            power = _compute_product(power, base)
        return power
    if op not in _COMPLEX_RULES:
        raise ModelError(f"{op} cannot take a complex value. Use its .real, its .imag or abs() of it.")
    return _COMPLEX_RULES[op](*map(_convert_to_complex, operands))


def _apply_real_operation(op: str, operands: tuple[object, ...]) -> Expr:
    if op == "conjugate":
        return cast(Expr, operands[0])  # A Python number stays one, and is converted where it is used.
    if op not in OPERATIONS and op not in DERIVED_UFUNCS:
        raise ModelError(f"The function {op} cannot be traced; write it out with arithmetic.")
    return DERIVED_UFUNCS[op](*operands) if op in DERIVED_UFUNCS else apply_operation(op, *operands)


CompoundDispatch.types = (ComplexExpr, ExprArray, complex)
CompoundDispatch.handler = apply_compound_operation
