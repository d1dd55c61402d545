"""Whether the separate IFs that assign a variable in $DES leave any case unassigned."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from monro.compiler import (
    Expr,
    Value,
    compute_derivatives,
    convert_to_expr,
    is_constant,
    sort_topologically,
    substitute_nodes,
    where,
)
from monro.frontends.nonmem.evaluator import has_only_items
from monro.frontends.nonmem.symbols import RECORD_TIME, SOLVER_TIME, find_leaves

_MAX_CASE_COUNT = 15_000


def complete_selection(value: Expr, previous: Expr, holds_somewhere: Callable[[Expr], bool]) -> dict[Expr, Value]:
    """Return the replacements that remove the leaf `previous` from `value`, or none if it can be selected.

    The conditions may leave single points uncovered, as T.LT.2 and T.GT.2 do: no integral depends on those.
    `holds_somewhere` is as for `Interpreter`.
    """
    never = convert_to_expr(False, "bool")
    is_selected, replacements = {previous: ~never}, dict[Expr, Value]()
    for node in sort_topologically([value]):
        if is_selected.keys().isdisjoint(node.args):
            continue
        if node.op != "where" or node.args[0] in is_selected:
            return {}
        condition, *branches = node.args
        is_selected[node] = where(condition, *(is_selected.get(branch, never) for branch in branches))
        if any(branch is previous for branch in branches):
            replacements[node] = substitute_nodes([x for x in branches if x is not previous], replacements)[0]
    is_uncovered = is_selected[value]
    operands = _list_compared_operands(is_uncovered)
    # T is a data time, or between two of them.
    has_negative_times = SOLVER_TIME in set(operands) and holds_somewhere(RECORD_TIME < 0)
    constant_count = 1 + sum(x.op == "constant" for x in operands)
    variable_count = 1 + len(operands) - constant_count
    if ((variable_count + 1) * (constant_count + 1)) ** variable_count > _MAX_CASE_COUNT:
        return {}
    for case in _iterate_cases(operands):
        (condition,) = substitute_nodes([is_uncovered], case)
        is_possible = has_negative_times or case.get(SOLVER_TIME, 0) >= 0
        if is_possible and (not has_only_items(condition) or holds_somewhere(condition)):
            return {}
    return replacements


def _list_compared_operands(condition: Expr) -> list[Expr]:
    """Return the operands of the comparisons in `condition`, except in those that the data determine."""
    operands, pending, visited = dict[Expr, None](), [condition], set[Expr]()
    while pending:
        if (node := pending.pop()) in visited or node.kind != "bool" or has_only_items(node):
            continue
        visited.add(node)
        operands |= {x: None for x in node.args if x.kind != "bool"}
        pending += node.args
    return list(operands)


def _iterate_cases(operands: Sequence[Expr]) -> Iterator[dict[Expr, float]]:
    """Yield values of the variable `operands` in every order among each other, the constant ones and 0.

    One that moves with T equals one that is independent of T only at single points, which are left out.
    """
    variables = [x for x in operands if x.op != "constant"]
    constants = sorted({0.0, *(float(x.data) for x in operands if x.op == "constant")})
    limits, count = [constants[0] - 1, *constants, constants[-1] + 1], len(variables)
    fractions = [(index + 1) / (count + 1) for index in range(count)]
    between = [low + (high - low) * x for low, high in itertools.pairwise(limits) for x in fractions]
    is_moving = [is_constant(rate, 1) for rate in compute_derivatives(variables, SOLVER_TIME)]
    is_static = [not find_leaves([x], "T", "A") for x in variables]
    for values in itertools.product(*([*between, *([] if x else constants)] for x in is_moving)):
        if set(itertools.compress(values, is_moving)).isdisjoint(itertools.compress(values, is_static)):
            yield dict(zip(variables, values, strict=True))
