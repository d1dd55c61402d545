"""The derivatives of an adaptive solution: their error, and their jumps where an equation switches between branches.

The solver's steps are differentiated as they are, which applies the same method to the sensitivity equations.
Step sizes have no derivatives, except where a step must end at a time that has them. Such a step may have length 0: its
stages then give the Taylor series of the solution in that time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from monro.compiler import (
    Expr,
    convert_to_expr,
    find_symbols,
    is_finite,
    sort_topologically,
    where,
)
from monro.kernels.clock import Clock
from monro.kernels.ode.steps import compute_error_norm
from monro.kernels.workspace import Cell, StateValues, Workspace, select_max
from monro.models.dynamics import State

# The tolerance of a derivative, as a multiple of the value's. Where both are smooth, the value alone sets the steps.
DERIVATIVE_TOLERANCE_RATIO = 10.0


class Switch(NamedTuple):
    """The value of `branch` changes where the smooth function `argument` crosses a constant."""

    branch: Expr
    argument: Expr


def find_switches(
    equations: Iterable[Expr], workspace: Workspace, clock: Clock, states: Sequence[State]
) -> list[Switch]:
    """Return the time-varying switches at which a derivative of the solution can jump."""
    switches: dict[Expr, Switch] = {}
    for node in sort_topologically(equations) if workspace.tangents.count else ():
        branch = node
        if workspace.tangents.order > 1 and node.op in ("absolute", "minimum", "maximum"):
            branch = node.args[0] < (0 if node.op == "absolute" else node.args[1])
        if branch.op in ("less", "less_equal", "floor") and workspace.is_time_varying(branch):
            switches[branch] = Switch(branch, branch.args[0] - (0 if branch.op == "floor" else branch.args[1]))
    state_symbols = {state.symbol for state in states}
    has_variable_time = clock.differentiable or any(
        workspace.depends_on_parameters(branch) or state_symbols.intersection(find_symbols([branch]))
        for branch in switches
    )
    return list(switches.values()) if has_variable_time else []


def compute_derivative_error(
    workspace: Workspace, cells: Sequence[Mapping[int, Cell]], value_scales: StateValues
) -> Expr:
    """Return the largest scaled error of any derivative. `cells` has a step's start, its end and its error."""
    f, (start, end, errors) = workspace.f, cells
    max_error = f.create_variable(0.0)
    with f.emit_for(1, workspace.tangents.component_count) as component:
        relative_errors = []
        for i, value_scale in value_scales.items():
            magnitude = select_max(abs(start[i].get_component(component)), abs(end[i].get_component(component)))
            relative_errors.append(abs(errors[i].get_component(component)) / (magnitude + value_scale))
        max_error.set(select_max(compute_error_norm(relative_errors), max_error.get()))
    return max_error.get() * (1 / DERIVATIVE_TOLERANCE_RATIO)


class StepAlignment:
    """Gives each step's end the derivatives of the switch or the event that it is at, for one call of the solver.

    A step that crosses a switch is short, because of its error. It is deferred, and steps of length 0 first make the
    derivatives of the switch's argument zero, by one Newton iteration per order. The step is then taken again. Of
    switches that are crossed at the same time, only the last is aligned.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._order, self._is_unfinished = workspace.tangents.order, workspace.f.create_variable(1.0)
        # Counts down the steps of length 0, and then the deferred step.
        self._pending_count, self._switch_index = workspace.f.create_variable(0.0), workspace.f.create_variable(0.0)

    def get_unfinished_lanes(self) -> Expr:
        return self._is_unfinished.get() > 0

    def choose_step(self, step: Expr, remaining: Expr, switch_offsets: Sequence[Expr]) -> Expr:
        """Return `step` with its derivatives. `switch_offsets` has the Newton step of each switch."""
        pending_count = self._pending_count.get()
        step = where((step < remaining) | (pending_count > 0), step, remaining)
        for index, offset in enumerate(switch_offsets):
            is_selected = (pending_count > 1) & (self._switch_index.get() == index)
            step = where(is_selected, where(is_finite(offset), offset, 0.0), step)
        return step

    def update_lanes(
        self, is_acceptable: Expr, step: Expr, remaining: Expr, crossings: Sequence[Expr]
    ) -> tuple[Expr, Expr]:
        """Return the lanes whose step is deferred, and those whose step is the last.

        `crossings` has, for each switch, the lanes in which the step crosses it.
        """
        pending_count, is_deferred = self._pending_count.get(), convert_to_expr(False, "bool")
        for index, is_crossed in enumerate(crossings):
            is_first_crossing = is_acceptable & is_crossed & (pending_count == 0) & (step > 0)
            self._switch_index.set(where(is_first_crossing, index, self._switch_index.get()))
            is_deferred |= is_first_crossing
        self._pending_count.set(where(is_deferred, self._order + 1, select_max(pending_count - 1, 0)))
        is_last = ~(step < remaining) & (pending_count == 0) & ~is_deferred
        # The value does not need a last step of length 0, so that one is not retried.
        self._is_unfinished.set(where(is_last & (is_acceptable | (step <= 0)), 0.0, self._is_unfinished.get()))
        return is_deferred, is_last
