"""The inputs whose derivatives follow exactly from those of others, by the chain rule through linear predictors.

In `cl * exp(beta * X)`, the derivative in beta is X times that in log(cl), for a subject whose X is constant. However
many coefficients a predictor has, they then need no pass through the event loop.

The graph proves this for all values of the inputs, which the sampled Jacobian of `problem.linear_predictors` cannot. It
shows a set of linear combinations of the inputs, the *predictors*, on which alone the likelihood depends.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from monro.compiler import (
    Expr,
    apply_operation,
    convert_to_expr,
    evaluate_graph,
    log,
    sort_topologically,
    substitute_nodes,
    where,
)
from monro.kernels import EventTable
from monro.optimisation.arrays import Array, IntArray
from monro.population.problem.parameterisation import Parameterisation

# A smaller relative residual is rounding.
_MAX_RESIDUAL = 1e-12


class InputBasis(NamedTuple):
    """Indices among the active inputs. The effects come first in `independent`."""

    independent: IntArray
    dependent: IntArray
    # (subjects, dependent, independent): the derivative in a dependent input, as a combination of the others.
    weights: Array


class _LinearForm(NamedTuple):
    """A node is a remainder plus the sum of coefficient * input; if `is_log`, a remainder times its exponential."""

    is_log: bool
    coefficients: dict[int, Expr]  # By active index. They are constant within a subject.

    def multiply_coefficients(self, factor: Expr | float) -> _LinearForm:
        return _LinearForm(self.is_log, {index: x * factor for index, x in self.coefficients.items()})


def _propagate_form(
    node: Expr, forms: Mapping[Expr, _LinearForm], constants: Collection[Expr]
) -> tuple[_LinearForm | None, list[Expr]]:
    """Return the form of `node`, and the operands whose forms it does not absorb."""
    op, args = node.op, node.args
    first, last = (forms.get(x) for x in (args[0], args[-1]))
    if first and op == "negative":
        return first.multiply_coefficients(1 if first.is_log else -1), []
    if first and op == ("log" if first.is_log else "exp"):
        return first._replace(is_log=not first.is_log), []
    if first and first.is_log and (op == "sqrt" or (op == "power" and args[1] in constants)):
        return first.multiply_coefficients(0.5 if op == "sqrt" else args[1]), []
    if first and not first.is_log and op in ("multiply", "divide") and args[1] in constants:
        return first.multiply_coefficients(apply_operation(op, 1.0, args[1])), []
    if last and not last.is_log and op in ("multiply", "power") and args[0] in constants:
        factor = args[0] if op == "multiply" else log(args[0])
        return last.multiply_coefficients(factor)._replace(is_log=op == "power"), []

    if op == "where" and args[0] in constants:
        is_log = any(forms[x].is_log for x in args[1:] if x in forms)
    elif op in ("add", "subtract", "multiply", "divide"):
        is_log = op in ("multiply", "divide")
    else:
        return None, list(args)
    merged = {x: forms[x].coefficients for x in args if x in forms and forms[x].is_log == is_log}
    a, b = (merged.get(x, {}) for x in args[-2:])
    coefficients, sign = {}, -1 if op in ("subtract", "divide") else 1
    for index in a | b:
        x, y = (convert_to_expr(operand.get(index, 0.0)) for operand in (a, b))
        coefficients[index] = where(args[0], x, y) if op == "where" else x + sign * y
    return _LinearForm(is_log, coefficients) if merged else None, [x for x in args if x not in merged]


def _find_predictors(roots: Sequence[Expr], inputs: Mapping[Expr, int], constants: set[Expr]) -> list[dict[int, Expr]]:
    """Return the coefficients of each predictor. `constants` has the symbols that are constant within a subject."""
    forms = {symbol: _LinearForm(False, {index: convert_to_expr(1.0)}) for symbol, index in inputs.items()}
    predictors = list(roots)
    for node in sort_topologically(roots):
        if node.op == "constant" or (node.args and all(x in constants for x in node.args)):
            constants.add(node)
        elif any(x in forms for x in node.args):
            form, remainder_operands = _propagate_form(node, forms, constants)
            predictors += remainder_operands
            if form:
                forms[node] = form
    return [forms[node].coefficients for node in dict.fromkeys(predictors) if node in forms]


def find_input_basis(event_table: EventTable, parameterisation: Parameterisation) -> InputBasis:
    """Return the active inputs that must be measured, and the weights that give the rest.

    An input is dependent if its coefficients are a combination of those of *intercepts*: earlier inputs whose own
    coefficients are the same for all subjects.
    """
    model, dataset = event_table.model, event_table.dataset
    d, n, subject_count = parameterisation.effect_count, parameterisation.active_count, len(dataset.ids)
    covariates = {}
    for column in model.columns:
        values = column.read_values(dataset)
        if (values == (first_values := values[dataset.starts[:-1]])[dataset.subject]).all():
            covariates[column.symbol] = first_values
    # An occasion's effect is part of a remainder. From here on, a parameter's symbol is its value on the normal scale.
    input_indices = parameterisation.input_indices.tolist()
    inputs = {model.parameters[i].symbol: j for j, i in enumerate(input_indices) if i < len(model.parameters)}
    predictors = []
    if n > d and covariates:
        roots = substitute_nodes(model.formulas, {p.symbol: p.convert_to_natural(p.symbol) for p in model.parameters})
        predictors = _find_predictors(roots, inputs, set(covariates))

    intercepts: dict[int, Array] = {}
    weights: dict[int, tuple[list[int], Array]] = {}
    for index in inputs.values() if predictors else ():
        coefficients = evaluate_graph([x.get(index, convert_to_expr(0.0)) for x in predictors], covariates)
        target = np.array(np.broadcast_arrays(*coefficients)).reshape(len(predictors), -1)
        if not np.isfinite(target).all():
            continue
        if index >= d and intercepts:
            design = np.column_stack(list(intercepts.values()))
            solution = np.linalg.pinv(design) @ target
            if (np.abs(design @ solution - target) <= _MAX_RESIDUAL * np.abs(target).max(axis=0)).all():
                weights[index] = list(intercepts), solution.T
                continue
        if (target == target[:, :1]).all():
            intercepts[index] = target[:, 0]

    independent = np.array([index for index in range(n) if index not in weights], np.int64)
    dense_weights = np.zeros((subject_count, len(weights), len(independent)))
    for row, (intercept_indices, solution) in enumerate(weights.values()):
        dense_weights[:, row, np.searchsorted(independent, intercept_indices)] = solution
    return InputBasis(independent, np.array(list(weights), np.int64), dense_weights)
