"""Doses that act between rows: lags, infusions, transit absorption and ADDL.

Each dose row creates a schedule, whose dose k starts at origin + lag + k * interval. A schedule counts, in each lane,
the doses that have started and those that have ended. ADDL therefore needs no memory, infusions may overlap, and a
steady state is a schedule that began before dose 0. A dose that is due at a row's time is applied before the row.
`DoseTiming` splits a series whose formulas change into single doses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce

from monro.compiler import (
    Buffer,
    DualBuffer,
    Expr,
    Value,
    convert_to_expr,
    floor,
    is_finite,
    lane_any,
    lane_min,
    log,
    log_gamma,
    make_symbol,
    replace_value,
    sqrt,
    substitute_nodes,
    where,
)
from monro.kernels.clock import ALL_LANES, Clock
from monro.kernels.dose_timing import TIME_TOLERANCE
from monro.kernels.dosing.event_times import EventTimes
from monro.kernels.dosing.transit import LinearTransitSolver, TransitDose, TransitInflow
from monro.kernels.event_table import NO_STATE, DataFeatures
from monro.kernels.lowering import make_status_symbol
from monro.kernels.matching import MODEL_DURATION, MODEL_RATE
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import (
    ROW_TIME,
    TIME_SCALE,
    Workspace,
    clear_cells,
    select_max,
    select_min,
)
from monro.models.columns import TIME, Column
from monro.models.dynamics import State

# As a fraction of the subject's time scale. A shorter infusion is a bolus.
_MIN_DURATION = 1e-9
# A lane fails if a steady-state dose, or a dose in transit, lasts for more intervals than these.
_MAX_STEADY_STATE_OVERLAP = 1e5
_MAX_TRANSIT_OVERLAP = 500

_SHARED_FIELDS = ("target", "origin", "interval", "dose_count", "row")
# Shared if the clock is, except for a duration whose end is no event. `recorded_count` counts the doses without their
# lag, for the time after dose.
_TIMING_FIELDS = ("lag", "duration", "started_count", "ended_count", "recorded_count")
# The amount per dose, and the gamma density of transit absorption.
_PER_LANE_FIELDS = ("amount", "gamma_shape", "gamma_rate", "log_normaliser")
_FIELDS = (*_SHARED_FIELDS, *_TIMING_FIELDS, *_PER_LANE_FIELDS)
SLOTS_PER_SCHEDULE = len(_FIELDS)
_NO_EVENT = -1.0


def _identify_event(schedule_index: Expr, counter: str) -> Expr:
    return convert_to_expr(schedule_index * SLOTS_PER_SCHEDULE + _FIELDS.index(counter))


def has_end_events(states: Sequence[State], structure: OdeStructure, features: DataFeatures) -> bool:
    """Return whether the clock stops where a dose ends. Transit absorption in closed form alone does not need that."""
    transit_states = {i for i in features.dosed_states if i != NO_STATE and states[i].transit is not None}
    return bool(features.infused_states or features.entry_states) or transit_states.isdisjoint(structure.linear_states)


class DoseFormulas:
    """Evaluates dosing formulas for a dose at `time` that `row` defines."""

    def __init__(self, workspace: Workspace, features: DataFeatures, row: Expr, time: Expr) -> None:
        self._workspace, self._row = workspace, row
        self._bindings = {TIME: workspace.load_expression(ROW_TIME) if features.uses_row_time else time}
        self._replacements = {}
        for index, name in enumerate(features.dose_items):
            item, covariate = make_symbol(f"<dose item {index}>"), Column(name).symbol
            self._replacements[covariate] = where(is_finite(item), item, covariate)
            self._bindings[item] = workspace.read_table("dose_items", row * len(features.dose_items) + index)

    def evaluate_formula(self, formula: Expr | None) -> Expr:
        """Return the value of `formula`, or 0 for None."""
        (replaced,) = substitute_nodes([convert_to_expr(0.0 if formula is None else formula)], self._replacements)
        return self._workspace.load_expression(replaced, self._bindings)

    def compute_available_amount(self, state: State) -> Expr:
        """Return the row's AMT multiplied by the bioavailability of `state`."""
        amount = self._workspace.read_table("amount", self._row)
        return amount if state.bioavailability is None else amount * self.evaluate_formula(state.bioavailability)


class DoseSchedule:
    """The workspace slots of one schedule, indexed by the names in `_FIELDS`."""

    def __init__(self, workspace: Workspace, memory: Buffer, clock: Clock, is_end_an_event: bool) -> None:
        self._workspace, self._memory = workspace, memory
        timing_fields = tuple(field for field in _TIMING_FIELDS if is_end_an_event or field != "duration")
        self._shared_fields = _SHARED_FIELDS + timing_fields * clock.shared
        self._differentiable_fields = _PER_LANE_FIELDS + ("lag", "duration") * clock.differentiable

    def _locate_field(self, field: str) -> tuple[Buffer | DualBuffer, int]:
        return self._workspace.locate_slot(
            self._memory, _FIELDS.index(field), field in self._shared_fields, field in self._differentiable_fields
        )

    def __getitem__(self, field: str) -> Expr:
        memory, index = self._locate_field(field)
        return memory[index]

    def __setitem__(self, field: str, value: Value) -> None:
        memory, index = self._locate_field(field)
        memory[index] = value


def _compute_start_time(schedule: DoseSchedule, dose_index: Expr) -> Expr:
    return schedule["origin"] + dose_index * schedule["interval"] + schedule["lag"]


class ActiveSchedules:
    """The schedules that have pending events, oldest first. They occupy the negative slots of the workspace.

    Simultaneous events can have different derivatives of their times. A differentiable clock therefore advances to each
    event separately, if only by a duration of 0, and an event is identified by its schedule's index and its counter.
    """

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        state_vector: StateVector,
        structure: OdeStructure,
        features: DataFeatures,
        event_times: EventTimes | None,
    ) -> None:
        self._event_times = event_times
        self._workspace, self._clock, self._state_vector, self._features = workspace, clock, state_vector, features
        self._schedule_count = workspace.allocate_cell(shared=True)
        self._suspended_count = workspace.allocate_cell(shared=True)
        self._next_event_time = workspace.allocate_cell(shared=clock.shared, differentiable=clock.differentiable)
        self._next_event, self._reached_event = (workspace.allocate_cell(differentiable=False) for _ in range(2))
        self._target_states = [i for i in features.dosed_states if i != NO_STATE]
        self._transit_states = [i for i in self._target_states if state_vector.states[i].transit is not None]
        self._has_durations = bool(features.infused_states or self._transit_states)
        self._has_end_events = has_end_events(state_vector.states, structure, features)
        self._max_step_size = None
        solver = state_vector.adaptive_solver
        self._linear_transit: LinearTransitSolver | None = None
        if set(self._transit_states).intersection(structure.linear_states):
            self._linear_transit = LinearTransitSolver(
                workspace, clock, state_vector, structure, self._transit_states, self._emit_transit_dose_loop
            )
        elif solver and self._transit_states:
            inflow = TransitInflow(workspace, clock, self._transit_states, self._emit_transit_dose_loop)
            solver.compute_transit_rates = inflow.compute_rates
            solver.max_step_size = self._max_step_size = workspace.allocate_cell(differentiable=False)

    def _get_schedule(self, index: Expr) -> DoseSchedule:
        memory = self._workspace.get_buffer((-1 - index) * SLOTS_PER_SCHEDULE)
        return DoseSchedule(self._workspace, memory, self._clock, self._has_end_events)

    @contextmanager
    def _emit_schedule_loop(self) -> Iterator[tuple[Expr, DoseSchedule]]:
        first = convert_to_expr(self._suspended_count.get(), "int")
        with self._workspace.f.emit_for(first, self._schedule_count.get()) as index:
            yield index, self._get_schedule(index)

    def _emit_if_target(self, schedule: DoseSchedule, state: int) -> AbstractContextManager[None]:
        return self._workspace.f.emit_if(len(self._features.dosed_states) == 1 or schedule["target"] == state)

    def _invalidate_next_event(self) -> None:
        self._next_event_time.set(-math.inf)

    def clear_schedules(self) -> None:
        self._schedule_count.set(0.0)
        self.resume_schedules()

    def suspend_schedules(self, is_retained: Expr) -> None:
        """Ignore the current schedules until `resume_schedules` if `is_retained`, and otherwise delete them."""
        self._schedule_count.set_where(~is_retained, 0.0)
        self._suspended_count.set(self._schedule_count.get())
        self._invalidate_next_event()

    def resume_schedules(self) -> None:
        self._suspended_count.set(0.0)
        self._invalidate_next_event()

    def apply_row_changes(self, time: Expr) -> None:
        """After a cache update, cancel the doses given by `time` into compartments that are off."""
        f = self._workspace.f
        for state in sorted({*self._features.switched_states} & {*self._target_states}):
            is_off = self._workspace.load_expression(make_status_symbol(state)) == 0
            with (
                self._emit_schedule_loop() as (_, schedule),
                f.emit_if(is_off & (schedule["target"] == state) & (schedule["origin"] <= time)),
            ):
                schedule["amount"], schedule["dose_count"] = 0.0, 0.0
        if self._event_times or self._features.switched_states:
            self._invalidate_next_event()

    def add_schedule(self, target: int, row: Expr, time: Expr) -> None:
        """Append the schedule of the dose in `row` into state `target`. Lanes with an invalid lag or duration fail."""
        workspace, clock = self._workspace, self._clock
        schedule = self._get_schedule(convert_to_expr(self._schedule_count.get(), "int"))
        self._schedule_count.add(1.0)
        interval, dose_count = workspace.read_table("interval", row), workspace.read_table("dose_count", row)
        schedule["target"], schedule["origin"] = target, time
        schedule["interval"], schedule["dose_count"] = interval, dose_count
        if target in self._features.entry_states:
            schedule["row"] = row
        lag = duration = convert_to_expr(0.0)
        if target != NO_STATE:
            lag, duration, per_lane_fields = self._resolve_dose(schedule, target, row, time)
            for field, value in per_lane_fields.items():
                schedule[field] = value
        lag, duration = self._validate_timing(schedule, target, lag, duration, ALL_LANES)
        started_count: Value = 0.0
        ended_count: Value = 0.0
        if self._features.has_steady_state:
            # The clock is one interval before `time`. Doses due by then count as applied; counts can be negative.
            offset = workspace.load_expression(TIME_TOLERANCE * TIME_SCALE) - lag
            is_steady_state = clock.is_solving_steady_state()
            started_count = where(is_steady_state, floor(offset / interval), 0.0)
            ended_count = where(is_steady_state, floor((offset - duration) / interval), 0.0)
            ended_count = lane_min(ended_count) if clock.shared else ended_count
        schedule["lag"], schedule["started_count"] = lag, started_count
        if self._has_durations:
            schedule["duration"], schedule["ended_count"] = duration, ended_count
        if clock.tracks_doses:
            schedule["recorded_count"] = 0.0
        self._invalidate_next_event()

    def _validate_timing(
        self, schedule: DoseSchedule, target: int, lag: Expr, duration: Expr, mask: Expr
    ) -> tuple[Expr, Expr]:
        """Return `lag` and `duration`, or 0 where they are invalid. Those lanes fail if they are in `mask`."""
        workspace, clock, interval = self._workspace, self._clock, schedule["interval"]

        def is_valid_delay(delay: Expr) -> Expr:
            is_valid = (delay >= 0) & is_finite(delay)
            if self._features.has_steady_state:
                is_valid &= ~clock.is_solving_steady_state() | (delay < _MAX_STEADY_STATE_OVERLAP * interval)
            return is_valid

        is_valid = is_valid_delay(lag) & (duration >= 0) & is_valid_delay(lag + duration)
        if target in self._transit_states:
            has_few_doses = (schedule["dose_count"] <= _MAX_TRANSIT_OVERLAP) & ~clock.is_solving_steady_state()
            is_valid &= has_few_doses | (duration < _MAX_TRANSIT_OVERLAP * interval)
        workspace.record_failure(mask & ~is_valid)
        is_infusion = is_valid & (duration > workspace.load_expression(_MIN_DURATION * TIME_SCALE))
        return where(is_valid_delay(lag), lag, 0.0), where(is_infusion, duration, 0.0)

    def _resolve_entering_dose(self, schedule: DoseSchedule, is_starting: Expr) -> None:
        """Evaluate the formulas again in the lanes where a dose starts, unless it overlaps one of the same schedule."""
        mask, row = is_starting, convert_to_expr(schedule["row"], "int")
        if self._has_durations:
            mask &= schedule["started_count"] - 1 == schedule["ended_count"]
        for target in self._features.entry_states:
            with self._emit_if_target(schedule, target), self._workspace.f.emit_if(lane_any(mask)):
                _, duration, fields = self._resolve_dose(schedule, target, row, schedule["origin"])
                if self._has_durations:
                    _, fields["duration"] = self._validate_timing(schedule, target, schedule["lag"], duration, mask)
                for field, value in fields.items():
                    schedule[field] = where(mask, value, schedule[field])

    def _resolve_dose(
        self, schedule: DoseSchedule, target: int, row: Expr, time: Expr
    ) -> tuple[Expr, Expr, dict[str, Expr]]:
        """Return the lag, the duration and the per-lane fields of the doses of `schedule`."""
        workspace, state = self._workspace, self._state_vector.states[target]
        formulas, fields = DoseFormulas(workspace, self._features, row, time), {}
        evaluate_formula, amount = formulas.evaluate_formula, formulas.compute_available_amount(state)
        lag, duration = evaluate_formula(state.lag), convert_to_expr(0.0)
        if state.transit is not None and state.mtt is not None:
            shape = where(state.transit >= 0, state.transit, math.nan) + 1
            transit_rate = shape / state.mtt
            fields["gamma_shape"], fields["gamma_rate"] = evaluate_formula(shape), evaluate_formula(transit_rate)
            fields["log_normaliser"] = evaluate_formula(shape * log(transit_rate) - log_gamma(shape))
            # Less than 1e-12 of the dose is absorbed after this time. A mean transit time of 0 gives a bolus.
            duration = evaluate_formula((shape + 7.5 * sqrt(shape) + 20) / transit_rate)
        elif target in self._features.infused_states:
            rate, row_duration = workspace.read_table("rate", row), workspace.read_table("duration", row)
            duration = where(row_duration > 0, row_duration, evaluate_formula(state.zero_order))
            if state.duration is not None:
                duration = where(rate == MODEL_DURATION, evaluate_formula(state.duration), duration)
            has_rate = (rate > 0) | (rate == MODEL_RATE)
            if state.rate is not None:
                rate = where(rate == MODEL_RATE, evaluate_formula(state.rate), rate)
            duration = where(has_rate, amount / rate, duration)
            if self._features.has_steady_state:
                is_constant_rate, interval = schedule["dose_count"] == 0, schedule["interval"]
                amount, lag = where(is_constant_rate, rate * interval, amount), where(is_constant_rate, 0.0, lag)
                duration = where(is_constant_rate, interval, duration)
        return lag, duration, fields | {"amount": amount}

    def rewind_schedules(self, mask: Expr) -> None:
        """Move the schedules back by one interval in the lanes of `mask`."""
        counters = {
            "started_count": True,
            "ended_count": self._has_durations,
            "recorded_count": self._clock.tracks_doses,
        }
        with self._emit_schedule_loop() as (_, schedule):
            for counter, is_used in counters.items():
                if is_used:
                    schedule[counter] = schedule[counter] - convert_to_expr(mask)
        self._invalidate_next_event()

    def step_to(self, time: Expr) -> None:
        """Advance the states and the clock. No event may occur before `time`."""
        f = self._workspace.f
        if self._linear_transit:
            self._linear_transit.advance_to(f.emit_value(time))
        else:
            self._state_vector.advance_by(f.emit_value(time - self._clock.time.get()))
            self._clock.time.set(time)

    def advance_to(self, stop_time: Expr, step_to: Callable[[Expr], None]) -> None:
        """Call `step_to` with the time of each lane's next event, until all lanes are at `stop_time`."""
        f, clock = self._workspace.f, self._clock
        if clock.differentiable:
            self._reached_event.set(_NO_EVENT)
        with f.emit_loop():
            time, tolerance = clock.time.get(), self._workspace.load_expression(TIME_TOLERANCE * TIME_SCALE)
            due_time = time + tolerance
            is_at_event = clock.differentiable and self._reached_event.get() != _NO_EVENT
            is_due = (self._next_event_time.get() <= due_time) | is_at_event
            with f.emit_if(lane_any(is_due)):
                self._apply_due_events(due_time)
                self.invalidate_transit_responses()
            next_event_time = self._next_event_time.get()
            f.break_if(~lane_any((time < stop_time) | (next_event_time <= due_time) | is_at_event))
            next_time = select_max(select_min(next_event_time, stop_time), time)
            if clock.differentiable:
                reaches_event = next_event_time <= next_time + tolerance
                self._reached_event.set(where(reaches_event, self._next_event.get(), _NO_EVENT))
                next_time = replace_value(where(reaches_event, next_event_time, 0.0), next_time)
            step_to(next_time)

    def _apply_due_events(self, due_time: Expr) -> None:
        """Apply the events up to `due_time`, find the next event, and delete the schedules that have finished."""
        workspace, f, state_vector = self._workspace, self._workspace.f, self._state_vector
        clear_cells(state_vector.infusion_rates)
        if self._max_step_size:
            self._max_step_size.set(math.inf)
        self._next_event_time.set(math.inf)
        if self._event_times:
            self._apply_model_events(self._event_times, due_time)
        retained_count = f.create_variable(convert_to_expr(self._suspended_count.get(), "int"), shared=True)
        with self._emit_schedule_loop() as (index, schedule):
            event_times = self._update_schedule(schedule, index, due_time)
            for counter, event_time in event_times.items():
                self._update_next_event(event_time, _identify_event(retained_count.get(), counter))
            next_event_time = reduce(select_min, event_times.values())
            may_rewind = self._features.has_steady_state and self._clock.is_solving_steady_state()
            is_pending = next_event_time < math.inf
            if not self._has_end_events:
                is_pending |= schedule["ended_count"] < schedule["started_count"]
            with f.emit_if(lane_any(is_pending) | may_rewind):
                with f.emit_if(retained_count.get() < index), f.emit_for(SLOTS_PER_SCHEDULE) as slot:
                    slots = workspace.view_slots(workspace.memory)
                    value = slots[slot - (index + 1) * SLOTS_PER_SCHEDULE]
                    slots[slot - (retained_count.get() + 1) * SLOTS_PER_SCHEDULE] = value
                retained_count.add(1)
        self._schedule_count.set(retained_count.get())
        if state_vector.linear_solver and state_vector.infusion_rates:
            state_vector.linear_solver.update_inflows()

    def _apply_model_events(self, event_times: EventTimes, due_time: Expr) -> None:
        """The identifiers of these events count down from `_NO_EVENT`."""
        event_times.apply_events(
            [
                self._reached_event.get() == _NO_EVENT - number if self._clock.differentiable else time <= due_time
                for number, time in enumerate(event_times.iterate_pending_times(), 1)
            ]
        )
        for number, time in enumerate(event_times.iterate_pending_times(), 1):
            self._update_next_event(time, convert_to_expr(_NO_EVENT - number))

    def invalidate_transit_responses(self) -> None:
        """Call this after the clock, the rate constants or the doses in transit have changed."""
        if self._linear_transit:
            self._linear_transit.invalidate_responses()

    def _update_next_event(self, time: Expr, event: Expr) -> None:
        earliest_time = self._next_event_time.get()
        is_earlier = time < earliest_time
        if self._clock.differentiable:  # Simultaneous events keep their order despite rounding.
            is_earlier = time + self._workspace.load_expression(TIME_TOLERANCE * TIME_SCALE) < earliest_time
            self._next_event.set_where(is_earlier, event)
        self._next_event_time.set(where(is_earlier, time, earliest_time))

    def _update_schedule(self, schedule: DoseSchedule, index: Expr, due_time: Expr) -> dict[str, Expr]:
        """Apply at most one due event per counter, add the infusion rate, and return each counter's next time."""
        state_vector, event_times = self._state_vector, {}
        origin, interval, dose_count = schedule["origin"], schedule["interval"], schedule["dose_count"]

        def advance_counter(field: str, delay: Value, max_count: Expr) -> tuple[Expr, Expr]:
            """Return whether this counter's event is due, and the new count."""
            previous_count = schedule[field]
            is_due = (previous_count < max_count) & (origin + previous_count * interval + delay <= due_time)
            if self._clock.differentiable:
                is_due = self._reached_event.get() == _identify_event(index, field)
            schedule[field] = count = where(is_due, previous_count + 1, previous_count)
            event_times[field] = where(count < max_count, origin + count * interval + delay, math.inf)
            return is_due, count

        lag = schedule["lag"]
        is_starting, started_count = advance_counter("started_count", lag, dose_count)
        state_vector.limit_step_size(is_starting)
        if self._features.entry_states:
            self._resolve_entering_dose(schedule, is_starting)
        is_bolus = is_starting
        if self._has_durations:
            duration = schedule["duration"]
            if self._has_end_events:
                is_stopping, ended_count = advance_counter("ended_count", lag + duration, started_count)
                state_vector.limit_step_size(is_stopping)
            else:
                ended_count = schedule["ended_count"]
                # The transit solver already ignores this dose, by the same test.
                is_running = self._clock.time.get() - _compute_start_time(schedule, ended_count) < duration
                is_running = lane_any(is_running) if self._clock.shared else is_running
                schedule["ended_count"] = where(is_running, ended_count, select_min(ended_count + 1, started_count))
            is_bolus, is_running = is_starting & (duration == 0), (started_count > ended_count) & (duration > 0)
        if self._clock.tracks_doses:
            is_due, recorded_count = advance_counter("recorded_count", 0.0, dose_count)
            self._clock.record_dose(origin + (recorded_count - 1) * interval, is_due)
        for state in self._target_states:
            with self._emit_if_target(schedule, state):
                amount = schedule["amount"]
                state_vector.add_amount(state, where(is_bolus, amount, 0.0))
                if state in state_vector.infusion_rates:
                    infusion_rate = amount * ((started_count - ended_count) / duration)
                    state_vector.infusion_rates[state].add(where(is_running, infusion_rate, 0.0))
                if state in self._transit_states and self._max_step_size:
                    density_width = 2 * sqrt(schedule["gamma_shape"]) / schedule["gamma_rate"]
                    self._max_step_size.set_where(is_running, select_min(density_width, self._max_step_size.get()))
        return event_times

    @contextmanager
    def _emit_transit_dose_loop(self, state: int, mask: Expr) -> Iterator[TransitDose]:
        """Emit a loop over the doses in transit into `state`, in the lanes of `mask`."""
        f = self._workspace.f
        with self._emit_schedule_loop() as (_, schedule), self._emit_if_target(schedule, state):
            dose_index = f.create_variable(schedule["ended_count"], shared=self._clock.shared)
            with f.emit_loop():
                is_started = dose_index.get() < schedule["started_count"]
                f.break_if(~lane_any(is_started))
                duration, start_time = schedule["duration"], _compute_start_time(schedule, dose_index.get())
                amount, shape, rate, log_normaliser = (schedule[field] for field in _PER_LANE_FIELDS)
                is_running = mask & is_started & (duration > 0)
                yield TransitDose(is_running, amount, shape, rate, log_normaliser, duration, start_time)
                dose_index.add(1.0)
