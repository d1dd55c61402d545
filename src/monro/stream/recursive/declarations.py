"""The data, parameters and latent variables that a log-density declares in its signature."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.compiler import ComplexExpr, Expr, ExprArray, Value
from monro.errors import ModelError
from monro.models.parameters import Parameter
from monro.stream.buffers import FloatArray, InexactArray, Shape, format_element_labels

MAX_PARAMETER_COUNT, MAX_LATENT_COUNT = 40, 256

_Scalar = TypeVar("_Scalar", float, Expr)


@dataclass(frozen=True)
class VectorField:
    """A named scalar or array, stored as real numbers in a flat vector.

    Attributes
    ----------
    name
        The argument name.
    shape
        The shape; empty for a scalar.
    is_complex
        Whether each element occupies two real numbers.
    """

    name: str
    shape: Shape
    is_complex: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (1 + self.is_complex)

    @property
    def labels(self) -> list[str]:
        labels = format_element_labels(self.name, self.shape)
        return [f"{label}.{part}" for label in labels for part in ("real", "imag")] if self.is_complex else labels

    def unpack_expressions(self, reals: Sequence[Value]) -> object:
        """Return `reals` as the traced scalar or array that the user's function receives."""
        elements = np.empty(math.prod(self.shape), object)
        for i in range(len(elements)):
            elements[i] = ComplexExpr(reals[2 * i], reals[2 * i + 1]) if self.is_complex else reals[i]
        return ExprArray.from_elements(elements.reshape(self.shape))

    def unpack_values(self, reals: FloatArray) -> InexactArray:
        """Return `reals` with its last axis in this field's shape. A result with no axes is a NumPy scalar."""
        values = np.ascontiguousarray(reals).view(complex if self.is_complex else float)
        return values.reshape(reals.shape[:-1] + self.shape)[()]


@dataclass(frozen=True)
class ParameterField(VectorField):
    """The declaration of a parameter of a log-density.

    Attributes
    ----------
    starts
        The starting value of each real number, on the natural scale.
    lower_bounds
        The lower bound of each real number.
    upper_bounds
        The upper bound of each real number.
    is_simplex
        Whether the last element is one minus the sum of the others.
    """

    starts: tuple[float, ...]
    lower_bounds: tuple[float, ...]
    upper_bounds: tuple[float, ...]
    is_simplex: bool = False

    @property
    def free_count(self) -> int:
        return self.size - self.is_simplex


@dataclass(frozen=True)
class LatentDeclaration:
    """The declaration of a discrete latent variable of a log-density.

    Attributes
    ----------
    values
        The values that the variable takes.
    """

    values: tuple[object, ...]


class DensitySignature(NamedTuple):
    data_names: list[str]
    parameters: list[ParameterField]
    latent_values: dict[str, tuple[object, ...]]


def Latent(values: int | Sequence[object]) -> LatentDeclaration:
    """Declare a discrete latent variable, which EM sums over.

    Parameters
    ----------
    values
        The variable's values, or a count n for the values 0 to n - 1.

    Returns
    -------
    LatentDeclaration
        The default value for an argument of a log-density.

    Raises
    ------
    ModelError
        Unless there are 1 to 256 values.
    """
    support = range(values) if isinstance(values, int | numbers.Integral) else values
    if not 0 < len(support) <= MAX_LATENT_COUNT:
        raise ModelError(f"A latent variable takes 1 to {MAX_LATENT_COUNT} values, but values is {values!r}.")
    return LatentDeclaration(tuple(value.item() if isinstance(value, np.generic) else value for value in support))


def Complex(start: ArrayLike) -> ParameterField:
    """Declare an unbounded complex parameter, or an array of them.

    Parameters
    ----------
    start
        The starting value, which also sets the shape.

    Returns
    -------
    ParameterField
        The default value for an argument of a log-density.

    Raises
    ------
    ModelError
        If `start` is empty or not finite.
    """
    values = np.asarray(start, complex)
    if not (values.size and np.isfinite(values).all()):
        raise ModelError(f"The starting value {start!r} must be one or more finite numbers.")
    starts = tuple(values.ravel().view(float).tolist())
    return ParameterField("", values.shape, True, starts, (-math.inf,) * len(starts), (math.inf,) * len(starts))


def Weights(start: Sequence[float]) -> ParameterField:
    """Declare a vector of positive parameters that sum to 1.

    Parameters
    ----------
    start
        The starting values.

    Returns
    -------
    ParameterField
        The default value for an argument of a log-density.

    Raises
    ------
    ModelError
        Unless `start` has two or more positive numbers that sum to 1.
    """
    values = np.asarray(start, float)
    if values.ndim != 1 or len(values) < 2 or not (values.min() > 0 and abs(values.sum() - 1) < 1e-6):
        raise ModelError(f"The starting weights {start!r} must be two or more positive numbers that sum to 1.")
    starts = tuple(values.tolist())
    return ParameterField("", values.shape, False, starts, (0.0,) * len(starts), (1.0,) * len(starts), is_simplex=True)


def parse_signature(log_density: Callable[..., object]) -> DensitySignature:
    """Classify the arguments of `log_density` by their default values. Any other default is a constant."""
    data_names, parameters, latent_values = [], [], {}
    for name, argument in inspect.signature(log_density).parameters.items():
        default = argument.default
        if default is argument.empty:
            data_names.append(name)
        elif isinstance(default, LatentDeclaration):
            latent_values[name] = default.values
        elif isinstance(default, ParameterField):
            parameters.append(replace(default, name=name))
        elif any(isinstance(element, Parameter | ParameterField) for element in np.asarray(default, object).flat):
            parameters.append(_build_real_field(name, np.asarray(default, object)))
    if not data_names or not parameters:
        raise ModelError(
            "A log-density needs data, as arguments with no default, and parameters, as arguments with a default such "
            "as mo.Real(0.0), mo.Positive(1.0) or [mo.Real(0.0)] * 3. A number as a default is a constant."
        )
    if (free_count := sum(parameter.free_count for parameter in parameters)) > MAX_PARAMETER_COUNT:
        raise ModelError(f"The log-density has {free_count} real parameters, and the limit is {MAX_PARAMETER_COUNT}.")
    if (latent_count := math.prod(map(len, latent_values.values()))) > MAX_LATENT_COUNT:
        raise ModelError(f"The latent variables have {latent_count} joint values, and the limit is {MAX_LATENT_COUNT}.")
    return DensitySignature(data_names, parameters, latent_values)


def _build_real_field(name: str, declarations: NDArray[np.object_]) -> ParameterField:
    elements = [element for element in declarations.ravel().tolist() if isinstance(element, Parameter)]
    if len(elements) < declarations.size or any(element.has_random_effect or element.fixed for element in elements):
        raise ModelError(
            f"{name} must be mo.Real, mo.Positive or mo.Fraction, or a list of them: a stream has no random effects. "
            "Write a fixed value as a number, and a complex vector as Complex([...])."
        )
    starts, lower_bounds, upper_bounds = zip(
        *((element.start, element.low, element.high) for element in elements), strict=True
    )
    return ParameterField(name, declarations.shape, False, starts, lower_bounds, upper_bounds)


def expand_parameters(parameters: Sequence[ParameterField], theta: Sequence[_Scalar]) -> list[_Scalar]:
    """Return the free parameters `theta`, with the last element of each simplex inserted."""
    values: list[_Scalar] = []
    remaining = iter(theta)
    for parameter in parameters:
        values += itertools.islice(remaining, parameter.free_count)
        if parameter.is_simplex:
            values.append(1 - functools.reduce(operator.add, values[-parameter.free_count :]))
    return values


def iterate_field_slices(fields: Sequence[VectorField]) -> Iterator[tuple[VectorField, slice]]:
    """Yield each of the consecutive `fields` with its slice of the flat vector."""
    offset = 0
    for field in fields:
        yield field, slice(offset, offset + field.size)
        offset += field.size


def split_values(fields: Sequence[VectorField], values: FloatArray) -> dict[str, InexactArray]:
    """Split the last axis of `values` by field name."""
    return {field.name: field.unpack_values(values[..., span]) for field, span in iterate_field_slices(fields)}
