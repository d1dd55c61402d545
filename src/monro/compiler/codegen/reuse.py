"""Loads a module's machine code from the disk cache without building its IR, which takes longer than a small fit."""

import json
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache

import numpy as np

from monro.compiler.codegen.module import CompiledModule, ModuleBuilder
from monro.compiler.graph.expression import Expr
from monro.compiler.graph.passes import encode_graph
from monro.compiler.runtime.kernel import FLOATS, INTS
from monro.compiler.runtime.native import compute_code_key, get_current_target, load_cached_library
from monro.storage.disk_cache import read_entry, write_entry
from monro.storage.fingerprint import compute_source_fingerprint

_PARAMETER_TYPES: dict[str, type] = {"int": int, "float": float, "float64": FLOATS, "int64": INTS}

_get_initial_fingerprint = cache(compute_source_fingerprint)


def _get_source_name(definition: Callable[..., object]) -> str:
    name = f"{definition.__module__}.{definition.__qualname__}"
    if not name.startswith("monro.") or "<" in name:
        raise TypeError(f"{name} is not defined at the top level of a module of monro.")
    return name


def _encode_value(value: object, expressions: list[Expr]) -> object:
    """Return built-in data that differ for unequal values, and move any expression to `expressions`."""
    if isinstance(value, Expr):
        expressions.append(value)
        return ...
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if type(value) is tuple:
        return tuple(_encode_value(item, expressions) for item in value)
    name = _get_source_name(type(value))
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value) if field.compare)
    if not isinstance(value, tuple):
        raise TypeError(f"{name} is neither a dataclass nor a named tuple.")
    return [name, _encode_value(tuple(value), expressions)]


def _describe_call(function: Callable[..., object], arguments: tuple[object, ...]) -> str | None:
    """Return text that determines the call's result, given monro's source, or None if there is no such text."""
    expressions: list[Expr] = []
    try:
        return repr((_get_source_name(function), _encode_value(arguments, expressions), encode_graph(expressions)))
    except TypeError:
        return None


def compile_static_module(build_module: Callable[..., ModuleBuilder], *arguments: object) -> CompiledModule:
    """Return `build_module(*arguments).compile_kernels()`, from the disk cache if possible.

    As for `functools.cache`, equal `arguments` must give equal IR. The cache maps them, the target and a fingerprint of
    monro's source to the keys of the IR. It is bypassed unless they consist of literals, expressions, tuples and
    monro's dataclasses, and `build_module` is a top-level function of monro.
    """
    description = _describe_call(build_module, arguments)
    if not description or not (fingerprint := _get_initial_fingerprint()):
        return build_module(*arguments).compile_kernels()
    target = get_current_target()
    key = compute_code_key(f"{fingerprint} {sys.version} {np.__version__} {description}", target)
    if entry := read_entry(key):
        code_keys, type_names, sizes = json.loads(entry)
        if library := load_cached_library(code_keys, target):
            signatures = {
                name: {parameter: _PARAMETER_TYPES[type_name] for parameter, type_name in signature.items()}
                for name, signature in type_names.items()
            }
            return CompiledModule(library, signatures, sizes)
    module = build_module(*arguments)
    kernels = module.compile_kernels()
    if compute_source_fingerprint() == fingerprint:  # Modules may have been imported since the first was computed.
        signatures = {name: dict(kernel.signature) for name, kernel in kernels.items()}
        index = [[compute_code_key(ir_text, target) for ir_text in module.render_units()], signatures, module.sizes]
        write_entry(key, json.dumps(index, default=lambda parameter_type: parameter_type.__name__).encode())
    return kernels
