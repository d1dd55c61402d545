"""Sums in which equal and opposite terms cancel symbolically, and so leave no rounding error."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

from monro.compiler.graph.expression import Expr, make_constant, sort_topologically
from monro.compiler.graph.functions import sum_terms

# The coefficient of each monomial, which is a set of (index of a node, integer exponent).
_Polynomial = dict[frozenset[tuple[int, int]], float]
_MAX_TERM_COUNT = 64


def cancel_terms(total: Expr, parts: Sequence[Expr]) -> Expr | None:
    """Return `total` plus `parts` if they are the negatives of some of its terms, however it is factored; else None.

    So `-(cl + q) / v` and `q / v` give `-cl / v`.
    """
    if not parts:
        return total
    in_total = set(sort_topologically([total]))
    unshared = sort_topologically(parts, in_total)
    operands = [*parts, *(operand for node in unshared for operand in node.args)]
    shared = {node for node in operands if node in in_total and node.op != "constant"}
    nodes = sort_topologically([total, *parts])
    polynomials: dict[Expr, _Polynomial] = {}
    has_shared_node = set(shared)
    for index, node in enumerate(nodes):
        polynomials[node] = {frozenset(): node.data} if node.op == "constant" else {frozenset([(index, 1)]): 1.0}
        if node not in shared and not has_shared_node.isdisjoint(node.args):
            has_shared_node.add(node)
            expanded = _expand_operation(node.op, [polynomials[operand] for operand in node.args])
            if expanded and len(expanded) <= _MAX_TERM_COUNT:
                polynomials[node] = expanded
    result = _collect_terms(term for root in (total, *parts) for term in polynomials[root].items())
    if not result.keys() <= polynomials[total].keys() or len(result) == len(polynomials[total]):
        return None
    return sum_terms(_build_term(nodes, monomial, coefficient) for monomial, coefficient in result.items())


def _expand_operation(op: str, operands: list[_Polynomial]) -> _Polynomial | None:
    first, last = operands[0], operands[-1]
    if op in ("negative", "subtract"):
        last = {monomial: -coefficient for monomial, coefficient in last.items()}
    if op == "negative":
        return last
    if op in ("add", "subtract"):
        return _collect_terms([*first.items(), *last.items()])
    if op == "divide" and len(last) == 1 and all(last.values()):
        last = {frozenset((index, -exponent) for index, exponent in key): 1 / x for key, x in last.items()}
    elif op != "multiply":
        return None
    return _collect_terms((_multiply_monomials(a, b), first[a] * last[b]) for a, b in product(first, last))


def _multiply_monomials(a: frozenset[tuple[int, int]], b: frozenset[tuple[int, int]]) -> frozenset[tuple[int, int]]:
    exponents = Counter(dict(a))
    exponents.update(dict(b))
    return frozenset(item for item in exponents.items() if item[1])


def _collect_terms(terms: Iterable[tuple[frozenset[tuple[int, int]], float]]) -> _Polynomial:
    polynomial: _Polynomial = {}
    for monomial, coefficient in terms:
        polynomial[monomial] = polynomial.get(monomial, 0.0) + coefficient
    return {monomial: coefficient for monomial, coefficient in polynomial.items() if coefficient}


def _build_term(nodes: Sequence[Expr], monomial: frozenset[tuple[int, int]], coefficient: float) -> Expr:
    numerator, denominator = (
        math.prod((nodes[index] for index, exponent in sorted(monomial) for _ in range(sign * exponent)), start=start)
        for sign, start in ((1, make_constant(coefficient)), (-1, make_constant(1)))
    )
    return numerator / denominator
