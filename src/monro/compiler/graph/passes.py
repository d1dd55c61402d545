"""Passes over the graph: substitute, differentiate, evaluate in NumPy, encode and decode."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import add, is_
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.compiler.graph.elementary import EXPANSIONS
from monro.compiler.graph.expression import (
    Expr,
    Value,
    apply_operation,
    convert_to_expr,
    is_constant,
    make_constant,
    make_symbol,
    sort_topologically,
)
from monro.compiler.graph.functions import cos, exp, log, sin, where
from monro.compiler.graph.operations import OPERATIONS, get_numpy_function


def find_symbols(roots: Iterable[Expr]) -> list[Expr]:
    """Return the symbols that `roots` depend on, in order of first use."""
    return [node for node in sort_topologically(roots) if node.op == "symbol"]


def substitute_nodes(roots: Sequence[Expr], replacements: Mapping[Expr, Value]) -> list[Expr]:
    """Return `roots` with the keys of `replacements` (usually symbols) replaced by its values."""
    results = {old: convert_to_expr(new, old.kind) for old, new in replacements.items()}
    for node in sort_topologically(roots, results):
        args = [results[a] for a in node.args]
        results[node] = node if all(map(is_, args, node.args)) else apply_operation(node.op, *args)
    return [results[root] for root in roots]


def _expand_digamma(node: Expr) -> Expr:
    argument = make_symbol("argument of log_gamma")
    return substitute_nodes(compute_derivatives([EXPANSIONS["log_gamma"](argument)], argument), {argument: node})[0]


_SQRT_TWO_PI = math.sqrt(2 * math.pi)


def _compute_inverse_mills_ratio(log_probability: Expr, z: Expr) -> Expr:
    """Far in the lower tail the two logarithms cancel, and a continued fraction converges quickly."""
    fraction = -z
    for depth in range(5, 0, -1):
        fraction = depth / fraction - z
    return where(z < -30, fraction, exp(-z * z / 2 - log_probability) / _SQRT_TWO_PI)


# The partial derivatives of the result y with respect to each operand.
_PARTIALS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y * (1 / b)),
    "negative": lambda y, a: (-1,),
    "absolute": lambda y, a: (where(a < 0, -1, 1),),
    "power": lambda y, a, b: (b * a ** (b - 1), where(a == 0, 0, y * log(a))),
    "floor": lambda y, a: (0,),
    "detach": lambda y, a: (0,),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (y + 1,),
    "log": lambda y, a: (1 / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sin": lambda y, a: (cos(a),),
    "cos": lambda y, a: (-sin(a),),
    "log_gamma": lambda y, a: (_expand_digamma(a),),
    "log_normal_cdf": lambda y, a: (_compute_inverse_mills_ratio(y, a),),
    "normal_quantile": lambda y, a: (exp(y * y / 2) * _SQRT_TWO_PI,),
}
# Operations that select one of their last two operands, and the condition under which they select the first.
SELECTION_CONDITIONS: dict[str, Callable[..., Expr]] = {
    "where": lambda condition, a, b: condition,
    "minimum": lambda a, b: a < b,
    "maximum": lambda a, b: a > b,
}


# Callers differentiate the same roots with respect to one variable after another.
_sort_roots = lru_cache(maxsize=4)(sort_topologically)


def compute_derivatives(roots: Sequence[Expr], variable: Expr) -> list[Expr]:
    """Return the derivative of each root with respect to `variable`; the constant 0 if it does not depend on it."""
    zero = make_constant(0)
    # Only those that are not 0.
    derivatives = {variable: make_constant(1)}
    for node in _sort_roots(tuple(roots)):
        if derivatives.keys().isdisjoint(node.args) or node.kind != "float":
            continue
        operand_derivatives = [derivatives.get(a, zero) for a in node.args]
        if node.op in SELECTION_CONDITIONS:
            result = where(SELECTION_CONDITIONS[node.op](*node.args), *operand_derivatives[-2:])
        else:
            factors = zip(_PARTIALS[node.op](node, *node.args), operand_derivatives, strict=True)
            result = reduce(add, (partial * derivative for partial, derivative in factors if derivative is not zero))
        if not is_constant(result, 0):
            derivatives[node] = result
    return [derivatives.get(root, zero) for root in roots]


def evaluate_graph(roots: Sequence[Expr], values: Mapping[Expr, ArrayLike]) -> list[NDArray[Any]]:
    """Evaluate `roots` in NumPy, given `values` for their symbols. For set-up and checks, not for inner loops.

    Each result has the dtype of its root's kind.
    """
    results = {node: np.asarray(value, node.kind) for node, value in values.items()}
    with np.errstate(all="ignore"):
        for node in sort_topologically(roots, results):
            results[node] = (
                np.asarray(node.data)
                if node.op == "constant"
                else get_numpy_function(node.op)(*(results[a] for a in node.args))
            )
    return [results[root] for root in roots]


def encode_graph(roots: Sequence[Expr]) -> tuple[list[list[Any]], list[int]]:
    """Return the graph as JSON data: one row per node, operands first, and the row index of each root."""
    row_indices = {node: index for index, node in enumerate(sort_topologically(roots))}
    rows = [
        [node.op, *(row_indices[a] for a in node.args)] if node.args else [node.op, node.kind, str(node.data)]
        for node in row_indices
    ]
    return rows, [row_indices[root] for root in roots]


def decode_graph(rows: Sequence[Sequence[Any]]) -> list[Expr]:
    """Return the node of each row that `encode_graph` wrote. Raise ValueError for a malformed row."""
    parsers: dict[str, Callable[[str], float]] = {"float": float, "int": int, "bool": "True".__eq__}
    nodes: list[Expr] = []
    for op, *fields in rows:
        if op == "symbol" and fields[0] in parsers:
            nodes.append(make_symbol(str(fields[1]), fields[0]))
        elif op == "constant" and fields[0] in parsers:
            nodes.append(make_constant(parsers[fields[0]](fields[1]), fields[0]))
        elif op in OPERATIONS and all(0 <= index < len(nodes) for index in fields):
            nodes.append(apply_operation(op, *(nodes[index] for index in fields)))
        else:
            raise ValueError(f"row {len(nodes)} of the expression graph is malformed")
    return nodes
