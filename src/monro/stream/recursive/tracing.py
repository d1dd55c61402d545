"""Conversion of a user's log-density, statistics and M-step from Python functions to expression graphs."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from monro.compiler import ComplexExpr, Expr, convert_to_expr, find_symbols, sort_topologically, substitute_nodes
from monro.errors import ModelError
from monro.frontends.python import locate_errors
from monro.stream.recursive.declarations import (
    ParameterField,
    VectorField,
    expand_parameters,
    iterate_field_slices,
    parse_signature,
)
from monro.stream.recursive.density import ROW_PREFIX, STATISTIC_PREFIX, THETA_PREFIX, TracedDensity, make_symbols

TraceableFunction: TypeAlias = Callable[..., object]
_Result = TypeVar("_Result")


def trace_density(
    log_density: TraceableFunction,
    data_fields: Sequence[VectorField],
    statistics: TraceableFunction | None,
    maximise: TraceableFunction | None,
) -> TracedDensity:
    """Call the user's functions on symbols, once for each joint value of the latent variables."""
    _, parameters, latent_values = parse_signature(log_density)
    theta = make_symbols(THETA_PREFIX, sum(parameter.free_count for parameter in parameters))
    arguments = _split_expressions(data_fields, make_symbols(ROW_PREFIX, sum(field.size for field in data_fields)))
    arguments |= _split_expressions(parameters, expand_parameters(parameters, theta))
    argument_sets = [
        arguments | dict(zip(latent_values, values, strict=True))
        for values in itertools.product(*latent_values.values())
    ]
    log_joints = [_call_user_function(log_density, arguments, _convert_log_density) for arguments in argument_sets]
    log_joints = _remove_squared_roots(log_joints)
    used_symbols = set(find_symbols(log_joints))
    free_labels = [label for parameter in parameters for label in parameter.labels[: parameter.free_count]]
    if unused := [label for label, symbol in zip(free_labels, theta, strict=True) if symbol not in used_symbols]:
        raise ModelError(f"The log-density never uses the parameter {', '.join(unused)}. Use it or remove it.")
    if statistics is None and maximise is None:
        return TracedDensity(tuple(data_fields), tuple(parameters), tuple(log_joints))
    if not (callable(statistics) and callable(maximise)):
        raise ModelError("statistics and maximise must be passed together, and both must be functions.")
    statistic_fields, flat_statistics = _trace_statistics(statistics, argument_sets)
    m_step = _trace_m_step(maximise, statistic_fields, parameters)
    return TracedDensity(tuple(data_fields), tuple(parameters), tuple(log_joints), flat_statistics, m_step)


def _trace_statistics(
    statistics: TraceableFunction, argument_sets: Sequence[Mapping[str, object]]
) -> tuple[list[VectorField], tuple[Expr, ...]]:
    """Return the fields of the statistics, and their real parts for each latent value consecutively."""
    results = [_call_user_function(statistics, arguments, _convert_named_arrays) for arguments in argument_sets]

    def is_complex_statistic(name: str) -> bool:
        return any(isinstance(element, ComplexExpr | complex) for result in results for element in result[name].flat)

    fields = [VectorField(name, array.shape, is_complex_statistic(name)) for name, array in results[0].items()]
    reals = (real for result in results for field in fields for real in _flatten_elements(field, result[field.name]))
    return fields, tuple(reals)


def _trace_m_step(
    maximise: TraceableFunction, statistic_fields: Sequence[VectorField], parameters: Sequence[ParameterField]
) -> tuple[Expr, ...]:
    """Return each free parameter as an expression of the mean statistics."""

    def extract_free_parameters(result: object) -> tuple[Expr, ...]:
        arrays, expected_shapes = _convert_named_arrays(result), {field.name: field.shape for field in parameters}
        if {name: array.shape for name, array in arrays.items()} != expected_shapes:
            raise ModelError(f"maximise must return these parameters, with these shapes: {expected_shapes}.")
        return tuple(
            real for field in parameters for real in _flatten_elements(field, arrays[field.name])[: field.free_count]
        )

    symbols = make_symbols(STATISTIC_PREFIX, sum(field.size for field in statistic_fields))
    return _call_user_function(maximise, _split_expressions(statistic_fields, symbols), extract_free_parameters)


def _split_expressions(fields: Sequence[VectorField], reals: Sequence[Expr]) -> dict[str, object]:
    return {field.name: field.unpack_expressions(reals[span]) for field, span in iterate_field_slices(fields)}


def _call_user_function(
    function: TraceableFunction, available_arguments: Mapping[str, object], convert_result: Callable[[object], _Result]
) -> _Result:
    """Call `function` with the arguments that it names. Errors get the location in the user's source."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    with locate_errors(code.co_filename if code else repr(function), code.co_firstlineno if code else None):
        names = inspect.signature(function).parameters
        arguments = {name: available_arguments[name] for name in names if name in available_arguments}
        return convert_result(function(**arguments))


def _convert_log_density(result: object) -> Expr:
    if result is None or isinstance(result, ComplexExpr | np.ndarray):
        raise ModelError("A log-density must return one real number. Sum an array, and take .real of a complex value.")
    return convert_to_expr(result)


def _convert_named_arrays(result: object) -> dict[str, NDArray[np.object_]]:
    if not isinstance(result, Mapping):
        raise ModelError("The function must return a dict from names to values.")
    return {name: np.asarray(value, object) for name, value in result.items()}


def _flatten_elements(field: VectorField, elements: NDArray[np.object_]) -> list[Expr]:
    """Return the real numbers of `elements`, with real and imaginary parts interleaved if `field` is complex."""
    if not field.is_complex:
        return [convert_to_expr(element) for element in elements.flat]
    pairs = ((element, 0) if isinstance(element, Expr) else (element.real, element.imag) for element in elements.flat)
    return [convert_to_expr(part) for pair in pairs for part in pair]


def _remove_squared_roots(roots: Sequence[Expr]) -> list[Expr]:
    """Rewrite sqrt(x) * sqrt(x) as x, so that abs(z) ** 2 is differentiable at z = 0."""
    replacements = {
        node: node.args[0].args[0]
        for node in sort_topologically(roots)
        if node.op == "multiply" and node.args[0] is node.args[1] and node.args[0].op == "sqrt"
    }
    return substitute_nodes(roots, replacements)
