"""The chain rule of one node, to first and second order, for forward-mode differentiation in kernels.

A term of a nonlinear operation is 0 where its partial derivative is 0 or not finite. A finite value therefore has
finite tangents: those of `x ** 0.5` and `exp(g * log(x))` at an empty compartment are 0, and not 0 * inf.
"""

from collections.abc import Callable, Sequence
from functools import cache

from monro.compiler.graph.expression import (
    Expr,
    apply_operation,
    is_constant,
    make_constant,
    make_symbol,
    sort_topologically,
)
from monro.compiler.graph.functions import is_finite, sum_terms, where
from monro.compiler.graph.passes import SELECTION_CONDITIONS, compute_derivatives, substitute_nodes

# Their partial derivatives are finite wherever their result is.
_POLYNOMIAL_OPERATIONS = frozenset({"add", "subtract", "multiply", "negative", "absolute"})
_OPERANDS = (make_symbol("<first operand>"), make_symbol("<second operand>"))


@cache
def _differentiate_operation(op: str, operand_count: int, operand_indices: tuple[int, ...]) -> Expr:
    derivative = apply_operation(op, *_OPERANDS[:operand_count])
    for index in operand_indices:
        (derivative,) = compute_derivatives([derivative], _OPERANDS[index])
    return derivative


def compute_partial(node: Expr, operand_indices: tuple[int, ...]) -> Expr:
    """Return the partial derivative of `node`, which is not a selection, in these operands."""
    formula = _differentiate_operation(node.op, len(node.args), operand_indices)
    return substitute_nodes([formula], dict(zip(_OPERANDS, node.args, strict=False)))[0]


def _compute_term(node: Expr, operand_indices: tuple[int, ...], get_factor: Callable[[], Expr]) -> Expr:
    """Return the partial derivative of `node` in these operands times a factor, which is requested only if needed."""
    partial = compute_partial(node, operand_indices)
    if is_constant(partial, 0):
        return partial
    if node.op in _POLYNOMIAL_OPERATIONS:
        return -get_factor() if is_constant(partial, -1) else partial * get_factor()
    return where(is_finite(partial) & (abs(partial) > 0), partial * get_factor(), 0.0)


def compute_tangent(node: Expr, operand_tangents: Sequence[Expr]) -> Expr:
    """Return the directional derivative of `node`. An operand without a derivative has the constant 0."""
    if node.op in SELECTION_CONDITIONS:
        return where(SELECTION_CONDITIONS[node.op](*node.args), *operand_tangents[-2:])
    indices = [i for i, tangent in enumerate(operand_tangents) if not is_constant(tangent, 0)]
    return sum_terms(_compute_term(node, (i,), operand_tangents[i].__pos__) for i in indices)


def compute_curvature_terms(node: Expr, get_tangent_pair: Callable[[Expr], tuple[Expr, Expr]]) -> Expr:
    """Return the terms that a second derivative of `node` has besides `compute_tangent` of its operands' own.

    `get_tangent_pair(operand)` returns the operand's first derivatives in the two directions.
    """
    if node.op in SELECTION_CONDITIONS:
        return sum_terms([])

    def compute_term(i: int, j: int) -> Expr:
        def compute_product() -> Expr:
            a, b = get_tangent_pair(node.args[i]), get_tangent_pair(node.args[j])
            return a[0] * a[1] if i == j else a[0] * b[1] + b[0] * a[1]

        return _compute_term(node, (i, j), compute_product)

    return sum_terms(compute_term(i, j) for j in range(len(node.args)) for i in range(j + 1))


def compute_tangent_graphs(
    roots: Sequence[Expr], variables: Sequence[Expr], pairs: Sequence[tuple[int, int]] = ()
) -> list[list[Expr]]:
    """Return, by these rules, each root's derivative in each of `variables`, and then in each of `pairs` of them."""
    zeros = [make_constant(0)] * (len(variables) + len(pairs))
    results = {x: [make_constant(i == j) for j in range(len(zeros))] for i, x in enumerate(variables)}
    for node in sort_topologically(roots):
        if node.kind != "float" or results.keys().isdisjoint(node.args):
            continue
        results[node] = [
            compute_tangent(node, x) for x in zip(*(results.get(a, zeros) for a in node.args), strict=True)
        ]
        for index, pair in enumerate(pairs, len(variables)):
            tangent_pairs = {a: (results.get(a, zeros)[pair[0]], results.get(a, zeros)[pair[1]]) for a in node.args}
            results[node][index] += compute_curvature_terms(node, tangent_pairs.__getitem__)
    return [results.get(root, zeros) for root in roots]
