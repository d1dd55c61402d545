"""Follows a formula between events, with whichever solvers the model has.

Between two events the formula is smooth, apart from its own conditions. That segment is divided into panels. The solver
gives the values at a panel's nodes, and the panel is shortened until their interpolant has converged. Integrals,
extremes and crossings are then those of the interpolant.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

from monro.compiler import Expr, Value, convert_to_expr, cos, find_symbols, is_finite, lane_any, where
from monro.kernels.clock import Clock
from monro.kernels.dose_timing import TIME_TOLERANCE
from monro.kernels.dosing.schedules import ActiveSchedules
from monro.kernels.exposure.polynomial import DEGREE, Interpolant, compute_coefficients, compute_mean
from monro.kernels.exposure.statistics import Panel, RunningStatistics
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.ode.time_dependence import list_max_steps
from monro.kernels.workspace import TIME_SCALE, Workspace, select_max, select_min

# A panel's error is bounded by the sum of these fractions: of the formula's range in the panel; of its magnitude there;
# and of its magnitude in the window, times the ratio of the window to the panel. The last lets a panel cross a jump.
_RANGE_TOLERANCE, _VALUE_TOLERANCE, _AREA_TOLERANCE = 1e-9, 1e-12, 1e-15
# A panel with a larger error, as a fraction of the magnitude in the window, has a jump and counts as a straight line.
_MAX_SMOOTH_ERROR = 1e-7
# As fractions of the window. Panels start short and grow by a bounded factor, to resolve a fast response to a dose.
_INITIAL_WIDTH, _MIN_WIDTH = 1e-5, 1e-13
_MIN_GROWTH, _MAX_GROWTH, _MIN_REDUCTION, _MAX_REDUCTION = 1.3, 8.0, 0.1, 0.5
# In one segment. A lane that exceeds either fails.
_MAX_PANEL_COUNT, _MAX_NON_FINITE_COUNT = 200_000, 200
# The last two coefficients, times these, bound the error of the interpolant and of its slope.
_VALUE_ERROR_FACTOR, _SLOPE_ERROR_FACTOR = 4.0, 20.0


class ExposureFormulas(NamedTuple):
    """All but `value` must be constant between events."""

    value: Expr
    threshold: Expr
    start: Expr
    end: Expr
    magnitude: Expr  # From an earlier run, in which it is infinite. That run computes only `STATISTICS.magnitude`.


class ExposureScanner:
    """Adds the subroutines that replace the step from one event to the next. The clock must not be shared."""

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        state_vector: StateVector,
        schedules: ActiveSchedules | None,
        formulas: ExposureFormulas,
    ) -> None:
        self._workspace, self._clock, self._state_vector = workspace, clock, state_vector
        self._schedules, self._formulas = schedules, formulas
        self._statistics, self._interpolant = RunningStatistics(workspace), Interpolant(workspace)
        self._step_time, self._stop_time = workspace.allocate_cell(), workspace.allocate_cell()
        self._is_frozen = workspace.allocate_cell(shared=True)
        self._first_value_slot = workspace.allocate_slots(DEGREE + 1)
        linear, adaptive = state_vector.linear_solver, state_vector.adaptive_solver
        state_cells = [
            *(linear.modal_amounts.values() if linear else ()),
            *(adaptive.amounts.values() if adaptive else ()),
        ]
        self._saved_cells = [(cell, workspace.allocate_cell()) for cell in (clock.time, *state_cells)]
        self._step_subroutine = workspace.add_subroutine("step_to_time")
        with workspace.open_subroutine(self._step_subroutine):
            with workspace.f.emit_if(self._is_frozen.get() == 0):
                if schedules:
                    schedules.step_to(self._step_time.get())
                else:
                    state_vector.advance_by(workspace.f.emit_value(self._step_time.get() - clock.time.get()))
            clock.time.set(self._step_time.get())
        self._scan_subroutine = workspace.add_subroutine("scan_segment")
        with workspace.open_subroutine(self._scan_subroutine):
            self._emit_segment(self._stop_time.get())

    def start_period(self, time: Expr) -> None:
        """Reset the statistics. In a part of the window before `time`, the states keep their initial values."""
        workspace = self._workspace
        start, magnitude = workspace.load_expressions([self._formulas.start, self._formulas.magnitude])
        workspace.record_failure(magnitude != magnitude)
        self._statistics.reset()
        self._is_frozen.set(1.0)
        self._clock.time.set(select_min(start, time))
        self.advance_to(time)
        self._is_frozen.set(0.0)

    def advance_to(self, time: Expr) -> None:
        """Advance the states and the clock. No event may occur before `time`."""
        self._stop_time.set(time)
        self._workspace.call_subroutine(self._scan_subroutine)

    def _step_to(self, time: Expr) -> None:
        self._step_time.set(time)
        self._workspace.call_subroutine(self._step_subroutine)

    def _evaluate_formula(self) -> Expr:
        states, symbols = self._state_vector.states, set(find_symbols([self._formulas.value]))
        amounts = self._state_vector.compute_amounts(i for i, state in enumerate(states) if state.symbol in symbols)
        bindings: dict[Expr, Value] = {states[i].symbol: amount for i, amount in amounts.items()}
        return self._workspace.load_expression(self._formulas.value, {**bindings, **self._clock.get_bindings()})

    def _emit_segment(self, stop_time: Expr) -> None:
        workspace, f, time = self._workspace, self._workspace.f, self._clock.time.get()
        start, end = workspace.load_expressions([self._formulas.start, self._formulas.end])
        left, right = select_max(start, time), f.emit_value(select_min(end, stop_time))
        # A dose that rounding moves across an end of the window must stay on its side.
        is_scanned = right - left > workspace.load_expression(2 * TIME_TOLERANCE * TIME_SCALE)
        is_scanned = f.emit_value(is_scanned & ~self._clock.is_solving_steady_state())
        with f.emit_if(lane_any(is_scanned)):
            self._step_to(where(is_scanned, left, time))
            self._statistics.add_point(left, self._evaluate_formula(), is_scanned)
            self._emit_panel_loop(right, end - start, is_scanned)
        self._step_to(stop_time)

    def _emit_panel_loop(self, right: Expr, window: Expr, is_scanned: Expr) -> None:
        workspace, f, states = self._workspace, self._workspace.f, self._state_vector.states
        limits = list_max_steps([self._formulas.value, *(state.derivative for state in states)], states)
        next_width, non_finite_count = f.create_variable(_INITIAL_WIDTH * window), f.create_variable(0.0)
        with f.emit_for(_MAX_PANEL_COUNT):
            time, proposed_width = self._clock.time.get(), next_width.get()
            is_active = f.emit_value(is_scanned & (time < right) & (workspace.failed.get() == 0))
            f.break_if(~lane_any(is_active))
            span = f.emit_value(select_max(abs(time), window))
            max_widths = workspace.load_expressions(limits, self._clock.get_bindings())
            width = select_max(reduce(lambda a, b: select_min(b, a), max_widths, proposed_width), 1e-15 * span)
            end_time = f.emit_value(where(is_active, select_min(time + width, right), time))
            for cell, saved in self._saved_cells:
                saved.set(cell.get())
            values = self._sample_nodes(time, end_time)
            error_ratio, is_accepted = self._process_panel(values, time, end_time - time, span, is_active)
            non_finite_count.add(where(is_accepted & ~is_finite(error_ratio), 1.0, 0.0))
            workspace.record_failure(non_finite_count.get() > _MAX_NON_FINITE_COUNT)
            factor = 0.8 * select_max(error_ratio, 1e-30) ** (-1 / (DEGREE - 1))
            growth = select_min(select_max(factor, _MIN_GROWTH), _MAX_GROWTH)
            reduction = where(
                is_finite(error_ratio), select_min(select_max(factor, _MIN_REDUCTION), _MAX_REDUCTION), _MIN_REDUCTION
            )
            new_width = (end_time - time) * where(is_accepted, where(is_finite(error_ratio), growth, 1.0), reduction)
            is_limited = is_accepted & (width < proposed_width)
            next_width.set(where(is_limited, select_max(new_width, _INITIAL_WIDTH * window), new_width))
            is_rejected = f.emit_value(is_active & ~is_accepted)
            with f.emit_if(lane_any(is_rejected)):
                for cell, saved in self._saved_cells:
                    cell.set_where(is_rejected, saved.get())
                if self._schedules:
                    self._schedules.invalidate_transit_responses()
        workspace.record_failure(is_scanned & (self._clock.time.get() < right))

    def _sample_nodes(self, start_time: Expr, end_time: Expr) -> list[Expr]:
        """Return the formula at each node, and leave the states at `end_time`."""
        workspace = self._workspace
        with workspace.f.emit_for(DEGREE + 1) as node:
            with workspace.f.emit_if(node > 0):
                fraction = 0.5 - 0.5 * cos(convert_to_expr(node) * (math.pi / DEGREE))
                self._step_to(where(node == DEGREE, end_time, start_time + (end_time - start_time) * fraction))
            workspace.get_buffer(self._first_value_slot).lanes[node] = self._evaluate_formula()
        return [workspace.get_buffer(self._first_value_slot).lanes[node] for node in range(DEGREE + 1)]

    def _process_panel(
        self, values: list[Expr], start_time: Expr, width: Expr, span: Expr, is_active: Expr
    ) -> tuple[Expr, Expr]:
        """Return the error divided by its tolerance, and the lanes in which the panel was added to the statistics."""
        workspace, f, statistics = self._workspace, self._workspace.f, self._statistics
        threshold, scale = workspace.load_expressions([self._formulas.threshold, self._formulas.magnitude])
        coefficients = [f.emit_value(x) for x in compute_coefficients(values)]
        lowest, highest = (f.emit_value(reduce(select, values)) for select in (select_min, select_max))
        magnitude, tail = select_max(highest, -lowest), f.emit_value(abs(coefficients[-2]) + abs(coefficients[-1]))
        is_valid = f.emit_value(is_finite(coefficients[0]))
        tolerance = _RANGE_TOLERANCE * (highest - lowest) + _VALUE_TOLERANCE * magnitude
        tolerance += _AREA_TOLERANCE * scale * (span / width) + 1e-300
        error_ratio = f.emit_value(where(is_valid, tail / tolerance, math.nan))
        is_accepted = f.emit_value(is_active & ((error_ratio <= 1) | (width <= _MIN_WIDTH * span)))
        statistics.magnitude.set_where(is_accepted & is_valid, select_max(magnitude, statistics.magnitude.get()))
        with f.emit_if(lane_any(is_accepted & (scale < math.inf))):
            statistics.add_minimum(values[-1], is_accepted)
            is_added = f.emit_value(is_accepted & is_valid)
            is_smooth = tail <= _MAX_SMOOTH_ERROR * select_max(scale, magnitude)
            line: list[Value] = [0.5 * (values[-1] + values[0]), 0.5 * (values[-1] - values[0]), *[0.0] * (DEGREE - 1)]
            coefficients = [where(is_smooth, x, y) for x, y in zip(coefficients, line, strict=True)]
            statistics.integral.add(where(is_added, width * compute_mean(coefficients), 0.0))
            noise = where(is_smooth, tail, 0.0) + 1e-15 * magnitude
            self._interpolant.set_coefficients(coefficients, _SLOPE_ERROR_FACTOR * noise)
            panel = Panel(start_time, width, f.emit_value(_VALUE_ERROR_FACTOR * noise))
            # If the nodes are on one side of the threshold, the interpolant must cross it by more than its error.
            margin = where(lowest > threshold, -panel.error, where(highest > threshold, 0.0, panel.error))
            statistics.add_panel(panel, self._interpolant, f.emit_value(threshold + margin), is_added)
        return error_ratio, is_accepted
