"""Splits a row's formulas into linear predictors, terms that depend on the data alone, and a function of both.

A predictor is a sum of kernel inputs times design columns. Every input is at least its own predictor, so any formula
can be split; the fewer the predictors, the fewer the derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from monro.compiler import (
    AffineForm,
    Expr,
    Value,
    combine_affine_forms,
    convert_to_expr,
    find_affine_form,
    find_symbols,
    make_symbol,
    sort_topologically,
    substitute_nodes,
    sum_terms,
)
from monro.models.columns import SD_FLOOR

_OPERAND_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}


class Predictor(NamedTuple):
    """`symbol` stands for `offset` plus each input times its coefficient. Both depend on the data alone."""

    symbol: Expr
    offset: Expr
    # By input index.
    coefficients: dict[int, Expr]


class SplitFormulas(NamedTuple):
    """`formulas` depend on the predictors' symbols, the keys of `data_terms` and `SD_FLOOR`."""

    formulas: list[Expr]
    predictors: list[Predictor]
    data_terms: dict[Expr, Expr]


def split_formulas(formulas: Sequence[Expr], inputs: Sequence[Expr], arguments: Sequence[Expr]) -> SplitFormulas:
    """Split `formulas` in the symbols `inputs`. A predictor extends no further than the expressions `arguments`."""
    forms: dict[Expr, AffineForm] = {symbol: {symbol: convert_to_expr(1)} for symbol in inputs}
    mergeable, operands = set(sort_topologically(arguments)), list(formulas)
    data_nodes: set[Expr] = set()
    for node in sort_topologically(formulas, {*inputs, SD_FLOOR}):
        is_data = [operand in data_nodes for operand in node.args]
        if all(is_data):
            data_nodes.add(node)
            forms[node] = {None: node}
        elif node in mergeable and (form := combine_affine_forms(node, [forms.get(x) for x in node.args], is_data)):
            forms[node] = form
        else:
            operands += node.args
    operands = [node for node in dict.fromkeys(operands) if node in forms and node.op != "constant"]
    symbols = {node: make_symbol(f"<term {index}>", node.kind) for index, node in enumerate(operands)}
    predictors = [
        Predictor(
            symbols[node],
            forms[node].get(None, convert_to_expr(0)),
            {index: forms[node][symbol] for index, symbol in enumerate(inputs) if symbol in forms[node]},
        )
        for node in operands
        if node not in data_nodes
    ]
    data_terms = {symbols[node]: node for node in operands if node in data_nodes}
    return SplitFormulas(substitute_nodes(formulas, symbols), predictors, data_terms)


def expand_logarithms(formula: Expr) -> Expr:
    """Return `formula` with each log(c * exp(x)) as log(c) + x, which saves a count's log link its logarithm."""
    replacements: dict[Expr, Value] = {}
    for node in (x for x in sort_topologically([formula]) if x.op == "log"):
        exponents = [x.args[0] for x in sort_topologically(node.args) if x.op == "exp"]
        form = find_affine_form(node, exponents) if exponents else None
        if form and all(x.op == "constant" for key, x in form.items() if key is not None):
            replacements[node] = sum_terms(x if key is None else x * key for key, x in form.items())
    return substitute_nodes([formula], replacements)[0]


def separate_logarithms(formula: Expr, symbols: set[Expr]) -> tuple[Expr, list[Expr]]:
    """Split `formula` into remainder - sum(log(divisors)), where each divisor depends on some of `symbols`."""
    remainder, divisors, terms = convert_to_expr(0), [], [(1, formula)]
    while terms:
        sign, term = terms.pop()
        if term.op in _OPERAND_SIGNS:
            terms += [(sign * x, operand) for x, operand in zip(_OPERAND_SIGNS[term.op], term.args, strict=True)]
        elif sign < 0 and term.op in ("log", "log1p") and not symbols.isdisjoint(find_symbols([term])):
            divisors.append(term.args[0] + float(term.op == "log1p"))
        else:
            remainder = remainder + term if sign > 0 else remainder - term
    return remainder, divisors
