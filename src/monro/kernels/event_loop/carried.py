"""The actions on carried variables: their initial values, and their updates after a row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_

from monro.compiler import Expr, substitute_nodes, where
from monro.kernels.event_loop.observations import make_sd_floor_symbol
from monro.kernels.workspace import Workspace
from monro.models.carried_variables import ADDITIONAL_DOSE, OBSERVATION_ROW, Update
from monro.models.columns import SD_FLOOR, TIME, Column
from monro.models.dynamics import Dynamics


def is_one_of(row_type: Expr, row_types: Sequence[int]) -> Expr:
    return reduce(or_, (row_type == x for x in row_types))


def initialise_variables(workspace: Workspace, dynamics: Dynamics, row: Expr, is_first_row: Expr) -> None:
    """At the start of a period, set the variables that start there. The cache must have the covariates of `row`."""
    variables, bindings = dynamics.carried, {TIME: workspace.read_table("row_time", row)}
    values = workspace.load_expressions((variable.initial for variable in variables), bindings)
    for variable, value in zip(variables, values, strict=True):
        cell = workspace.variables[variable.symbol]
        cell.set(value if variable.reset else where(is_first_row, value, cell.get()))


def update_variables(
    workspace: Workspace,
    groups: Mapping[int, Mapping[Expr, Update]],
    columns: Sequence[Column],
    row: Expr,
    row_type: Expr,
    evaluate_formulas: Callable[[Sequence[Expr]], Sequence[Expr]],
) -> None:
    """Apply the updates for `row_type`. Types with equal updates share their code."""
    types_by_formulas: dict[tuple[tuple[Expr, ...], tuple[Expr, ...]], list[int]] = {}
    for key, updates in groups.items():
        sd_floor = make_sd_floor_symbol(key - OBSERVATION_ROW) if key >= OBSERVATION_ROW else 0.0
        formulas = substitute_nodes([update.formula for update in updates.values()], {SD_FLOOR: sd_floor})
        types_by_formulas.setdefault((tuple(updates), tuple(formulas)), []).append(key)
    for (variables, new_values), row_types in types_by_formulas.items():
        with workspace.f.emit_if(is_one_of(row_type, row_types)):
            # At an additional dose, the cache has the columns of a later row than the dose's.
            row_values = {
                column.symbol: workspace.read_table("covariates", row * len(columns) + index)
                for index, column in enumerate(columns if ADDITIONAL_DOSE in row_types else ())
            }
            values = [workspace.f.emit_value(x) for x in evaluate_formulas(substitute_nodes(new_values, row_values))]
            for variable, value in zip(variables, values, strict=True):
                workspace.variables[variable].set(value)
