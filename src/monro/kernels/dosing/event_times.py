"""The times of `mo.after`, at which each lane's rates change. `ActiveSchedules` stops at them as at its doses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from monro.compiler import Expr, Value, convert_to_expr, lane_any, substitute_nodes, where
from monro.kernels.clock import Clock
from monro.kernels.dose_timing import TIME_TOLERANCE
from monro.kernels.lowering import lower_condition, make_passed_symbol
from monro.kernels.workspace import TIME_SCALE, Workspace
from monro.models.dynamics import Dynamics

# A lane fails after this many events in one period. Updates can make an event repeat without advancing the time.
MAX_EVENT_COUNT = 100_000


class EventTimes:
    """The events of the lowered `dynamics`, and the updates of its carried variables at them.

    `evaluate_formulas` gives values at the clock's time. `update_rates(mask)` applies what changed in `mask`.
    While a steady state is being solved, the flags keep the values that they have at its row.
    """

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        dynamics: Dynamics,
        evaluate_formulas: Callable[[Sequence[Expr]], Sequence[Expr]],
        update_rates: Callable[[Expr], None],
    ) -> None:
        self._workspace, self._clock, self._update_rates = workspace, clock, update_rates
        conditions, self._evaluate_formulas = dynamics.event_conditions, evaluate_formulas
        self._updates = [
            {x.variable: x.formula for x in dynamics.updates if x.event is lower_condition(index)}
            for index in range(len(conditions))
        ]
        self._event_count = workspace.allocate_cell(differentiable=False) if any(self._updates) else None
        self._formulas = [condition.args[0] for condition in conditions]
        self._flags = [workspace.add_variable(make_passed_symbol(i), is_cached=True) for i in range(len(conditions))]
        self._times = [workspace.allocate_cell() for _ in conditions]

    def clear_times(self) -> None:
        for time in self._times:
            time.set(math.nan)
        if self._event_count:
            self._event_count.set(0.0)

    def update_times(self, symbol_values: Mapping[Expr, Value]) -> None:
        """Evaluate the times. An event whose time is unchanged keeps its flag, or its derivatives would count twice."""
        now = self._clock.time.get() - TIME_TOLERANCE * convert_to_expr(symbol_values[TIME_SCALE])
        times = substitute_nodes(self._formulas, symbol_values)
        for flag, cell, time in zip(self._flags, self._times, times, strict=True):
            flag.set(where(time == cell.get(), flag.get(), convert_to_expr(time < now)))
            cell.set(time)

    def iterate_pending_times(self) -> Iterator[Expr]:
        """Yield the time of each event, or infinity if it has passed."""
        for flag, time in zip(self._flags, self._times, strict=True):
            is_suspended = self._clock.is_solving_steady_state()
            if self._event_count:
                is_suspended |= self._event_count.get() > MAX_EVENT_COUNT
            yield where((flag.get() > 0) | is_suspended, math.inf, time.get())

    def apply_events(self, are_due: Sequence[Expr]) -> None:
        """Set each event's flag in the lanes of its mask in `are_due`."""
        workspace, has_event = self._workspace, convert_to_expr(False, "bool")
        for flag, updates, is_due in zip(self._flags, self._updates, are_due, strict=True):
            if self._event_count:
                is_due &= ~has_event  # An update can move the other events, so those wait for the next call.
            if updates:
                with workspace.f.emit_if(lane_any(is_due)):
                    values = [workspace.f.emit_value(x) for x in self._evaluate_formulas(list(updates.values()))]
                    for variable, value in zip(updates, values, strict=True):
                        workspace.variables[variable].set_where(is_due, value)
            flag.set_where(is_due, 1.0)
            has_event |= is_due
        if self._event_count:
            self._event_count.add(where(has_event, 1.0, 0.0))
            workspace.record_failure(self._event_count.get() > MAX_EVENT_COUNT)
        for time in self._times:
            workspace.record_failure(time.get() != time.get())
        with workspace.f.emit_if(lane_any(has_event)):
            self._update_rates(has_event)
