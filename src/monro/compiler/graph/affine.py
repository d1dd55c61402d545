"""Finds whether an expression is an affine function of some of its nodes, however it is spelled.

Every rule is an identity, so a result is always right. The rules are not complete: None proves nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from monro.compiler.graph.expression import Expr, apply_operation, make_constant, sort_topologically
from monro.compiler.graph.functions import exp, log, where

# The coefficient of each variable, and the constant term under None. An absent key stands for 0.
AffineForm: TypeAlias = dict[Expr | None, Expr]


class _ExponentialForm(NamedTuple):
    """`scale * exp(exponent)`, where `scale` depends on no variable."""

    scale: Expr
    exponent: AffineForm


def find_affine_form(root: Expr, variables: Collection[Expr]) -> AffineForm | None:
    """Return `root` as an affine function of `variables`, whose coefficients do not depend on them; or else None.

    Logarithms of products and powers are expanded: `log(a * exp(b * x))` is affine in b.
    """
    variable_set = dict.fromkeys(variables)
    affine: dict[Expr, AffineForm] = {variable: {variable: make_constant(1)} for variable in variable_set}
    exponential: dict[Expr, _ExponentialForm] = {}
    constants: set[Expr] = set()
    for node in sort_topologically([root], variable_set):
        if all(operand in constants for operand in node.args):
            constants.add(node)
            affine[node], exponential[node] = {None: node}, _ExponentialForm(node, {})
            continue
        is_constant = [operand in constants for operand in node.args]
        if node.op == "log" and node.args[0] in exponential:
            scale, exponent = exponential[node.args[0]]
            affine[node] = _map_terms("add", {None: log(scale)}, exponent)
        elif form := combine_affine_forms(node, [affine.get(operand) for operand in node.args], is_constant):
            affine[node] = form
        elif product := _combine_exponential_forms(node, affine, exponential, is_constant):
            exponential[node] = product
    return affine.get(root)


def combine_affine_forms(
    node: Expr, operand_forms: Sequence[AffineForm | None], is_constant: Sequence[bool]
) -> AffineForm | None:
    """Return the form of `node` from those of its operands, or None if its operation is not linear in them."""
    forms = [form for form in operand_forms if form is not None]
    if len(forms) < len(operand_forms):
        return None
    if node.op in ("add", "subtract", "negative"):
        return _map_terms(node.op, *forms)
    if node.op == "where" and is_constant[0]:
        return _select_terms(node.args[0], *forms[1:])
    if node.op in ("multiply", "divide") and is_constant[1]:
        return {key: apply_operation(node.op, coefficient, node.args[1]) for key, coefficient in forms[0].items()}
    if node.op == "multiply" and is_constant[0]:
        return _scale_terms(node.args[0], forms[1])
    return None


def _combine_exponential_forms(
    node: Expr, affine: dict[Expr, AffineForm], exponential: dict[Expr, _ExponentialForm], is_constant: Sequence[bool]
) -> _ExponentialForm | None:
    op, first, last = node.op, node.args[0], node.args[-1]
    if op == "exp" and first in affine:
        return _ExponentialForm(make_constant(1), affine[first])
    if op == "power" and is_constant[0] and last in affine:
        return _ExponentialForm(make_constant(1), _scale_terms(log(first), affine[last]))
    if not all(operand in exponential for operand in node.args):
        return None
    scales, exponents = zip(*(exponential[operand] for operand in node.args), strict=True)
    if op in ("multiply", "divide"):
        exponent = _map_terms("add" if op == "multiply" else "subtract", *exponents)
    elif op in ("negative", "absolute"):
        exponent = exponents[0]
    elif op == "sqrt" or (op == "power" and is_constant[1]):
        exponent = _scale_terms(make_constant(0.5) if op == "sqrt" else last, exponents[0])
    elif op == "where" and is_constant[0]:
        exponent = _select_terms(first, *exponents[1:])
    elif op in ("add", "subtract") and _list_slopes(exponents[0]) == _list_slopes(exponents[1]):
        scales = tuple(scale * exp(x.get(None, 0.0)) for scale, x in zip(scales, exponents, strict=True))
        exponent = {key: slope for key, slope in exponents[0].items() if key is not None}
    else:
        return None
    return _ExponentialForm(apply_operation(op, *scales), exponent)


def _map_terms(op: str, *forms: AffineForm) -> AffineForm:
    keys = dict.fromkeys(key for form in forms for key in form)
    return {key: apply_operation(op, *(form.get(key, 0.0) for form in forms)) for key in keys}


def _select_terms(condition: Expr, if_true: AffineForm, if_false: AffineForm) -> AffineForm:
    return {key: where(condition, if_true.get(key, 0.0), if_false.get(key, 0.0)) for key in if_true | if_false}


def _scale_terms(factor: Expr, form: AffineForm) -> AffineForm:
    return {key: factor * coefficient for key, coefficient in form.items()}


def _list_slopes(form: AffineForm) -> set[tuple[int, int]]:
    """Return the identities of the variables and their coefficients. Equal nodes are identical."""
    return {(id(key), id(slope)) for key, slope in form.items() if key is not None}
