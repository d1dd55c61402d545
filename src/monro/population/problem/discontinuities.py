"""The parameters in which the likelihood may jump, so that derivatives do not show where its maximum is."""

from __future__ import annotations

from collections.abc import Sequence

from monro.compiler import Expr, compute_derivatives, find_symbols, is_constant, sort_topologically
from monro.models import Model

# A constant that replaces a value beyond a bound is a numerical guard if it is this near the bound.
_MAX_GUARD_JUMP = 1e-3


def find_discontinuous_parameters(model: Model, indices: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the parameters among `indices` that can move a jump, and those that are only in conditions and floors."""
    formulas = model.formulas if indices else []
    in_switch = set(find_symbols(x for x in sort_topologically(formulas) if x.kind == "bool" or x.op == "floor"))
    symbols = {index: symbol for index in indices if (symbol := model.parameters[index].symbol) in in_switch}
    piecewise_constant = [
        index for index, x in symbols.items() if all(is_constant(y, 0) for y in compute_derivatives(formulas, x))
    ]
    in_threshold = set(find_symbols(_list_thresholds(formulas))) if symbols else set()
    return [i for i, x in symbols.items() if x in in_threshold or i in piecewise_constant], piecewise_constant


def _list_thresholds(formulas: Sequence[Expr]) -> list[Expr]:
    """Return the inequalities and floors, except those of guards. An equality holds only at isolated values."""
    used = set(formulas)
    for node in reversed(sort_topologically(formulas)):
        if node in used:
            used.update(node.args[_is_guard(node) :])
    return [node for node in used if node.op in ("less", "less_equal", "floor")]


def _is_guard(node: Expr) -> bool:
    """Return whether `node` only clips a value, as `maximum` would, or avoids the logarithm of 0."""
    if node.op != "where" or node.args[0].op not in ("less", "less_equal"):
        return False
    (value, bound), (regular, substitute) = (
        sorted(operands, key=lambda x: x.op == "constant") for operands in (node.args[0].args, node.args[1:])
    )
    if not bound.op == substitute.op == "constant":
        return False
    if regular is value:
        return bool(abs(substitute.data - bound.data) <= _MAX_GUARD_JUMP)
    return regular.op == "log" and regular.args[0] is value and bool(abs(bound.data) <= _MAX_GUARD_JUMP)
