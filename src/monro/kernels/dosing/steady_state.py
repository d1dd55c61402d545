"""Steady state. The event loop itself runs one dosing interval, so lags, infusions and transit need no special case.

The linear states are solved from that one cycle. The integrated states repeat it until they converge, and then until
their derivatives do, one order at a time: only then do the changes of that order decrease geometrically.
"""

from __future__ import annotations

from collections.abc import Callable

from monro.compiler import Expr, Index, convert_to_expr, is_finite, lane_any, sqrt, sum_terms, where
from monro.kernels.clock import ALL_LANES, Clock
from monro.kernels.dosing.schedules import ActiveSchedules
from monro.kernels.event_table import DataFeatures
from monro.kernels.ode.adaptive import AdaptiveOdeSolver
from monro.kernels.ode.sensitivities import DERIVATIVE_TOLERANCE_RATIO
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.workspace import TOLERANCE, Workspace, clear_cells, load_cells, select_max, store_cells

MAX_CYCLE_COUNT = 5000
_ADDITIVE = 2  # The value of SS that adds to the current amounts.
# After this many cycles in which the change per cycle does not decrease, the amounts are taken to diverge.
_MAX_STALLED_CYCLE_COUNT = 20
# The error of one cycle, as a multiple of the tolerance, if an equation is discontinuous.
_MAX_SOLVER_ERROR = 100


class SteadyStateSolver:
    """Emits the actions BEGIN_STEADY_STATE and END_CYCLE."""

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        state_vector: StateVector,
        schedules: ActiveSchedules | None,
        features: DataFeatures,
    ) -> None:
        self._workspace, self._clock, self._state_vector, self._schedules = workspace, clock, state_vector, schedules
        linear_solver, adaptive_solver = state_vector.linear_solver, state_vector.adaptive_solver
        self._saved_amounts = workspace.allocate_cells(range(len(state_vector.states)))
        self._initial_modal_amounts = workspace.allocate_cells(linear_solver.modal_amounts if linear_solver else ())
        self._cycle_count = workspace.allocate_cell(shared=True)
        integrated_states = adaptive_solver.amounts if adaptive_solver else ()
        iterated_states = [i for i in integrated_states if i not in state_vector.steady_state_excluded]
        self._cycle_start = workspace.allocate_cells(iterated_states)
        self._previous_change = workspace.allocate_cells(iterated_states)
        self._previous_ratio, self._max_ratio, self._stalled_cycle_count, self._converged_order_count = (
            workspace.allocate_cell(differentiable=False) for _ in range(4)
        )
        # SS 2 adds the response to its doses alone, since the saved amounts already contain any baseline.
        self._baseline_solver = linear_solver if features.has_additive_steady_state else None
        if self._baseline_solver:
            self._baseline_solver.is_production_on = lambda: clock.steady_state_flag.get() != _ADDITIVE

    def initialise_cycles(self, row: Expr, time: Expr) -> None:
        """Save the amounts that outlast the dose in `row`, and go to the initial values one interval before `time`."""
        state_vector, excluded = self._state_vector, self._state_vector.steady_state_excluded
        is_additive, amounts = (
            self._workspace.read_table("steady_state", row) == _ADDITIVE,
            state_vector.compute_amounts(),
        )
        store_cells(
            self._saved_amounts, {i: x if i in excluded else where(is_additive, x, 0.0) for i, x in amounts.items()}
        )
        initial_amounts = state_vector.compute_initial_amounts(time)
        self._clock.steady_state_flag.set(self._workspace.read_table("steady_state", row))
        if self._baseline_solver:
            initial_amounts = {
                i: x if i in excluded else where(is_additive, 0.0, x) for i, x in initial_amounts.items()
            }
            self._baseline_solver.update_inflows()
        state_vector.set_amounts(initial_amounts)
        if state_vector.linear_solver:
            store_cells(self._initial_modal_amounts, load_cells(state_vector.linear_solver.modal_amounts))
        if self._schedules:
            self._schedules.suspend_schedules(is_additive)
        self._cycle_count.set(0.0)
        self._move_to_cycle_start(row, time, ALL_LANES)
        if self._cycle_start:
            store_cells(self._cycle_start, {i: initial_amounts[i] for i in self._cycle_start})
            clear_cells(self._previous_change)
            for cell in (self._previous_ratio, self._max_ratio, self._stalled_cycle_count, self._converged_order_count):
                cell.set(0.0)

    def _move_to_cycle_start(self, row: Expr, time: Expr, mask: Expr) -> None:
        start_time = time - self._workspace.read_table("interval", row)
        self._clock.time.set_where(mask, start_time)
        self._clock.record_dose(start_time, mask)
        if self._state_vector.adaptive_solver:
            # Every cycle is then the same function of its initial amounts.
            self._state_vector.adaptive_solver.reset_step_size(mask)

    def evaluate_cycle(self, row: Expr, time: Expr) -> Expr:
        """Return whether another cycle is needed. If not, the states are left at the steady state."""
        workspace, state_vector = self._workspace, self._state_vector
        excluded, adaptive_solver = state_vector.steady_state_excluded, state_vector.adaptive_solver
        if state_vector.linear_solver:
            with workspace.f.emit_if(self._cycle_count.get() == 0):
                interval = workspace.read_table("interval", row)
                state_vector.linear_solver.solve_steady_state(interval, self._initial_modal_amounts, excluded)
        self._cycle_count.add(1.0)
        must_repeat = convert_to_expr(False, "bool")
        if adaptive_solver and self._schedules and self._cycle_start:
            is_active = self._update_fixed_point(adaptive_solver)
            self._move_to_cycle_start(row, time, is_active)
            self._schedules.rewind_schedules(is_active)
            must_repeat = lane_any(is_active)
        with workspace.f.emit_if(~must_repeat):
            steady_amounts, saved_amounts = state_vector.compute_amounts(), load_cells(self._saved_amounts)
            state_vector.set_amounts(
                {i: x if i in excluded else x + steady_amounts[i] for i, x in saved_amounts.items()}
            )
            self._clock.steady_state_flag.set(0.0)
            if self._baseline_solver:
                self._baseline_solver.update_inflows()
            self._clock.record_dose(time)
            if self._schedules:
                self._schedules.resume_schedules()
            if adaptive_solver:
                adaptive_solver.set_tolerance_factor(1.0)
        return must_repeat

    def _sum_changes(self, solver: AdaptiveOdeSolver, compute_term: Callable[[Expr, Expr], Expr]) -> Expr:
        """Sum a function of the current and the previous relative change, up to the first unconverged order."""
        f, tangents = self._workspace.f, self._workspace.tangents
        scales = {i: abs(solver.amounts[i].get_component(0)) + solver.compute_error_floor(i) for i in self._cycle_start}

        def sum_states(component: Index) -> Expr:
            terms = []
            for i, start in self._cycle_start.items():
                amount = solver.amounts[i].get_component(component)
                is_derivative = isinstance(component, Expr)
                weight = 1 / (DERIVATIVE_TOLERANCE_RATIO * (abs(amount) + scales[i]) if is_derivative else scales[i])
                current, previous = (
                    amount - start.get_component(component),
                    self._previous_change[i].get_component(component),
                )
                terms.append(compute_term(current * weight, previous * weight))
            return sum_terms(terms)

        total = f.create_variable(sum_states(0))
        if tangents.count:
            with f.emit_for(1, tangents.component_count) as component:
                is_included = self._converged_order_count.get() > (component > tangents.count)
                term = sum_states(component)
                total.add(where(is_included & is_finite(term), term, 0.0))
        return total.get()

    def _update_fixed_point(self, solver: AdaptiveOdeSolver) -> Expr:
        """Return the lanes that have not converged. Where the changes decrease geometrically, extrapolate (Aitken)."""
        workspace = self._workspace
        amounts = load_cells({i: solver.amounts[i] for i in self._cycle_start})
        changes = {i: x - self._cycle_start[i].get() for i, x in amounts.items()}
        norm = sqrt(self._sum_changes(solver, lambda a, _: a * a))
        ratio = self._sum_changes(solver, lambda a, b: a * b) / self._sum_changes(solver, lambda _, b: b * b)
        is_geometric = (ratio > 0) & (ratio < 1) & (abs(ratio - self._previous_ratio.get()) < 0.1 * (1 - ratio))
        # Several slow modes, or an oscillating one, also rotate the change. Those lanes are not extrapolated.
        orthogonal_norm = sqrt(self._sum_changes(solver, lambda a, b: (a - ratio * b) ** 2))
        is_geometric &= orthogonal_norm < 0.2 * (1 - ratio) * norm
        self._stalled_cycle_count.add(abs(ratio - 1) + orthogonal_norm / norm < 1e-6)
        # Fast modes dominate just after an extrapolation, so the remaining distance uses the largest ratio so far.
        max_ratio = select_max(where(is_geometric, ratio, 0.0), self._max_ratio.get())
        max_norm = workspace.load_expression(TOLERANCE) * (1 - select_max(where(ratio < 1, ratio, 0.0), max_ratio))
        is_converged = (self._cycle_count.get() > 2) & (norm <= max_norm) & (~(ratio >= 1) | (norm < 0.01 * max_norm))
        # A small change that reverses the previous one, after many cycles, is the solver's error.
        is_small = norm < workspace.load_expression(_MAX_SOLVER_ERROR * TOLERANCE)
        is_converged |= is_small & (ratio < -0.9) & (self._cycle_count.get() > _MAX_STALLED_CYCLE_COUNT)
        self._converged_order_count.add(is_converged)
        is_active = self._converged_order_count.get() <= workspace.tangents.order
        is_divergent = (max_ratio > 1 - 1e-7) | (self._stalled_cycle_count.get() > _MAX_STALLED_CYCLE_COUNT)
        workspace.record_failure(is_active & ((self._cycle_count.get() >= MAX_CYCLE_COUNT) | is_divergent))
        is_active = workspace.f.emit_value(is_active & (workspace.failed.get() == 0))
        is_extrapolated = is_active & is_geometric
        for i, amount in amounts.items():
            limit = amount + changes[i] * (ratio / (1 - ratio))
            next_amount = where(is_extrapolated, where(limit * amount < 0, 0.1 * amount, limit), amount)
            solver.amounts[i].set(next_amount)
            self._cycle_start[i].set(next_amount)
            self._previous_change[i].set(where(is_extrapolated, 0.0, changes[i]))
        self._previous_ratio.set(ratio)
        self._max_ratio.set(max_ratio)
        solver.set_tolerance_factor(1 - max_ratio)  # The error of one cycle is amplified by 1 / (1 - ratio).
        return is_active
