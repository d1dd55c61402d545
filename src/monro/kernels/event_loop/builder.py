"""Emits the loop over one subject's events. It is the same for formulas, closed forms and ODEs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from monro.compiler import (
    ADJOINT_HEADER_SIZE,
    Buffer,
    DualBuffer,
    Expr,
    FunctionBuilder,
    ModuleBuilder,
    Tangents,
    apply_operation,
    convert_to_expr,
    find_symbols,
    minimum,
    sort_topologically,
    where,
)
from monro.kernels.clock import ALL_LANES, Clock
from monro.kernels.dose_timing import list_timing_formulas
from monro.kernels.dosing.event_times import EventTimes
from monro.kernels.dosing.schedules import (
    SLOTS_PER_SCHEDULE,
    ActiveSchedules,
    DoseFormulas,
    has_end_events,
)
from monro.kernels.dosing.steady_state import SteadyStateSolver
from monro.kernels.event_loop.cache import CacheUpdater, list_shared_symbols
from monro.kernels.event_loop.carried import initialise_variables, is_one_of, update_variables
from monro.kernels.event_loop.interface import SUBJECT_KERNEL_SIGNATURE
from monro.kernels.event_loop.observations import ObservationAccumulator
from monro.kernels.event_table import (
    BEGIN_STEADY_STATE,
    DOSE,
    END_CYCLE,
    NO_STATE,
    OBSERVE,
    START_PERIOD,
    UPDATE_ADDITIONAL,
    UPDATE_CARRIED,
    UPDATE_COVARIATES,
    UPDATE_INTERVAL,
    DataFeatures,
)
from monro.kernels.lowering import lower_dynamics, lower_formula, make_status_symbol
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.ode_structure import analyse_ode_system
from monro.kernels.row_updates import group_updates, list_source_endpoints
from monro.kernels.workspace import Workspace, load_event_array, select_max
from monro.models import Model
from monro.models.carried_variables import ADDITIONAL_DOSE, OBSERVATION_ROW
from monro.models.dynamics import time_after_dose
from monro.models.expression_tree import collect_expressions
from monro.models.mixture import CLASS_INDEX

if TYPE_CHECKING:
    from monro.kernels.exposure.scanner import ExposureFormulas, ExposureScanner

ALIGNMENT_PADDING = 8  # The floats by which a workspace may advance to a cache line.


def _replace_divisions(model: Model, roots: Sequence[Expr]) -> list[Expr]:
    """Turn amount / volume into amount * (1 / volume), so that the workspace caches the reciprocal."""
    state_dependent = {state.symbol for state in model.dynamics.states}
    invariant = {parameter.symbol for parameter in model.parameters} | {column.symbol for column in model.columns}
    results: dict[Expr, Expr] = {}
    for node in sort_topologically(roots):
        args = [results[a] for a in node.args]
        if node.op == "constant" or (args and all(a in invariant for a in node.args)):
            invariant.add(node)
        elif any(a in state_dependent for a in node.args):
            state_dependent.add(node)
        if node.op == "divide" and node.args[0] in state_dependent and node.args[1] in invariant:
            results[node] = args[0] * (1 / args[1])
        else:
            results[node] = apply_operation(node.op, *args) if args else node
    return [results[root] for root in roots]


class EventLoopBuilder:
    """Adds `function`, which has `SUBJECT_KERNEL_SIGNATURE`, to `module`.

    `outputs` has, for each of `features.sample_types`, the log density and then the expressions to record. A row of the
    kernel's arrays has `pass_count` times the module's lanes, which the kernel processes in that many passes.
    `slot_count` is the size of the workspace, without the dose schedules.

    A kernel that `is_resumable` returns before each update that uses an observation, and continues from there at the
    next call, with the DV and CENS in `out`. Each pass has its own workspace, which starts as zeros.

    With `exposure`, which excludes tangents, `outputs` may use the symbols of `exposure.statistics.STATISTICS`.
    """

    def __init__(
        self,
        module: ModuleBuilder,
        model: Model,
        features: DataFeatures,
        outputs: Sequence[Sequence[Expr]],
        record_width: int,
        pass_count: int,
        tangents: Tangents,
        is_resumable: bool,
        exposure: ExposureFormulas | None = None,
    ) -> None:
        self._is_resumable = is_resumable
        self._model, self._features, self._pass_count = model, features, pass_count
        self._outputs = [_replace_divisions(model, expressions) for expressions in outputs]
        f = module.add_function("run_pass", **SUBJECT_KERNEL_SIGNATURE)
        parameter_symbols = {CLASS_INDEX, *(parameter.symbol for parameter in model.parameters)}
        # The dose schedules come first, at negative slots, because their number depends on the data.
        memory = (f.buffers["workspace"] + ADJOINT_HEADER_SIZE * tangents.has_adjoints).advance_to_cache_line()
        schedule_capacity = load_event_array(f.buffers["event_table"], "schedule_capacity")[0]
        memory += schedule_capacity * (SLOTS_PER_SCHEDULE * module.lane_count * tangents.component_count)
        workspace = Workspace(module, f, memory, list_shared_symbols(model, features), parameter_symbols, tangents)
        if not is_resumable:
            workspace.failed.set(0.0)

        dynamics = lower_dynamics(model, features.switched_states)
        structure = analyse_ode_system(dynamics)
        self._dynamics = dynamics = dynamics.select_carried(chain(*outputs, exposure or ()))
        state_inputs = set(find_symbols(dynamics.state_formulas))
        for variable in dynamics.carried:
            workspace.add_variable(variable.symbol, is_cached=variable.symbol in state_inputs)
        self._has_cached_variables = not state_inputs.isdisjoint(workspace.variables)
        derivatives = _replace_divisions(model, [state.derivative for state in dynamics.states])
        states = [replace(state, derivative=x) for state, x in zip(dynamics.states, derivatives, strict=True)]
        dosed_states = [i for i in features.dosed_states if i != NO_STATE]
        timing_formulas = [
            formula for i in dosed_states for formula in list_timing_formulas(states[i], i in features.infused_states)
        ]
        has_variable_timing = bool(dynamics.event_conditions) or any(
            map(workspace.depends_on_parameters, timing_formulas)
        )
        transit_formulas = [x for i in dosed_states for x in (states[i].transit, states[i].mtt) if x is not None]
        has_per_lane_timing = has_variable_timing or (
            has_end_events(states, structure, features) and any(map(workspace.depends_on_parameters, transit_formulas))
        )
        # Lanes also diverge in time when they need different numbers of cycles to converge to a steady state.
        repeats_cycles = features.has_steady_state and bool(structure.integrated_states)
        tracks_doses = time_after_dose in set(find_symbols(model.formulas))
        clock = Clock(
            workspace,
            shared=not (has_per_lane_timing or repeats_cycles or exposure),
            differentiable=has_variable_timing and tangents.count > 0,
            tracks_doses=tracks_doses,
        )
        self._event_times = None
        if dynamics.event_conditions:
            self._event_times = EventTimes(workspace, clock, dynamics, self._evaluate_at_event, self._apply_event)
        row_formulas = collect_expressions((model.observation_models, dynamics.updates))
        output_symbols = set(find_symbols(chain(*outputs, exposure or (), row_formulas)))
        state_vector = StateVector(workspace, clock, states, structure, features, output_symbols)
        self._workspace, self._clock, self._state_vector = workspace, clock, state_vector
        self._schedules = (
            ActiveSchedules(workspace, clock, state_vector, structure, features, self._event_times)
            if features.has_schedules
            else None
        )
        self._steady_state = (
            SteadyStateSolver(workspace, clock, state_vector, self._schedules, features)
            if features.has_steady_state
            else None
        )
        self._scanner = self._create_scanner(exposure) if exposure else None
        self._observations = ObservationAccumulator(
            workspace, clock, state_vector, model.observation_models, record_width, pass_count, is_resumable
        )
        self._cache = CacheUpdater(workspace, model, features, pass_count)

        self._emit_event_loop()
        log_likelihood, failed = self._observations.compute_log_likelihood(), workspace.failed.get()
        out = DualBuffer(f.buffers["out"], f.tape, pass_count)
        out[0], out[1] = log_likelihood, failed
        f.tape.end_block()
        self._cache.emit_subroutine(self._event_times)
        self.slot_count, self.adjoints = workspace.slot_count, workspace.adjoints
        self.function = self._add_entry_function(module, f)

    def _create_scanner(self, exposure: ExposureFormulas) -> ExposureScanner:
        from monro.kernels.exposure.scanner import ExposureScanner

        (value,) = _replace_divisions(self._model, [lower_formula(self._model, exposure.value)])
        formulas = exposure._replace(value=value)
        return ExposureScanner(self._workspace, self._clock, self._state_vector, self._schedules, formulas)

    def compute_pass_stride(self, event_table: Buffer) -> Expr:
        """Return the distance between the workspaces of consecutive passes, which is 0 if they share one."""
        slot_count = self.slot_count + load_event_array(event_table, "schedule_capacity")[0] * SLOTS_PER_SCHEDULE
        return (slot_count * self._workspace.slot_size + ALIGNMENT_PADDING) * int(self._is_resumable)

    def _add_entry_function(self, module: ModuleBuilder, pass_function: FunctionBuilder) -> FunctionBuilder:
        f = module.add_function("run_subject", **SUBJECT_KERNEL_SIGNATURE)
        with f.emit_for(minimum((f.scalars["lane_count"] - 1) // f.lane_count + 1, self._pass_count)) as pass_index:
            offset_buffers = {name: f.buffers[name].lanes + pass_index for name in ("inputs", "out", "record")}
            stride = self.compute_pass_stride(f.buffers["event_table"])
            offset_buffers["workspace"] = f.buffers["workspace"] + pass_index * stride
            f.call_function(pass_function, **f.scalars, **f.buffers | offset_buffers)
        return f

    def _emit_event_loop(self) -> None:
        workspace, f = self._workspace, self._workspace.f
        subject = f.scalars["subject"]
        first, stop = workspace.read_table("event_starts", subject), workspace.read_table("event_starts", subject + 1)
        columns = [load_event_array(workspace.event_table, name) for name in ("action", "advance_time", "time", "row")]
        finished_count = workspace.allocate_cell(shared=True) if self._is_resumable else None
        start = first + convert_to_expr(finished_count.get(), "int") if finished_count else first
        next_index = f.create_variable(start, shared=True)
        with f.emit_loop():
            index = next_index.get()
            f.break_if(index >= stop)
            action, advance_time, time, row = (column[index] for column in columns)
            if self._is_resumable:
                source_types = [OBSERVATION_ROW + endpoint for endpoint in list_source_endpoints(self._model)]
                is_source = is_one_of(workspace.read_table("row_type", row), source_types)
                f.break_if((action == UPDATE_CARRIED) & (index > start) & is_source)
            next_index.set(index + 1)
            with f.emit_if(action != START_PERIOD):
                self._advance_to(advance_time)
            with f.emit_if(action >= OBSERVE):
                self._emit_sample_actions(action, row, time)
            with f.emit_else():
                self._emit_state_actions(action, row, advance_time, time, index == first)
                if self._steady_state:
                    with f.emit_if(action == END_CYCLE):
                        must_repeat = self._steady_state.evaluate_cycle(row, time)
                        next_index.set(index + 1 - convert_to_expr(must_repeat, "int"))
        if finished_count:
            finished_count.set(next_index.get() - first)
        with f.emit_if(stop > first):
            self._state_vector.check_finite()

    def _advance_to(self, stop_time: Expr) -> None:
        if self._schedules:
            self._schedules.advance_to(
                stop_time, self._scanner.advance_to if self._scanner else self._schedules.step_to
            )
        elif self._scanner:
            self._scanner.advance_to(select_max(stop_time, self._clock.time.get()))
        elif self._state_vector.states:
            duration = stop_time - self._clock.time.get()
            with self._workspace.f.emit_if(duration > 0):
                self._state_vector.advance_by(duration)
                self._clock.time.set(stop_time)

    def _emit_sample_actions(self, action: Expr, row: Expr, time: Expr) -> None:
        workspace, features = self._workspace, self._features
        for (endpoint, censored), (log_density, *recorded) in zip(features.sample_types, self._outputs, strict=True):
            with workspace.f.emit_if(len(self._outputs) == 1 or action == OBSERVE + 2 * endpoint + censored):
                is_observed = (
                    workspace.read_table("observed", row) > 0 if features.has_unobserved_samples else ALL_LANES
                )
                self._observations.add_sample(endpoint, log_density, recorded, row, time, is_observed)

    def _emit_state_actions(
        self, action: Expr, row: Expr, advance_time: Expr, time: Expr, is_first_event: Expr
    ) -> None:
        f = self._workspace.f
        for target in self._features.dosed_states:
            with f.emit_if(action == DOSE + target):
                self._apply_dose(target, row, time)
        with f.emit_if(action == START_PERIOD):
            self._start_period(row, time, is_first_event)
        if self._features.has_varying_covariates:
            with f.emit_if((action == UPDATE_COVARIATES) | (action == UPDATE_INTERVAL)):
                first_row = where(action == UPDATE_INTERVAL, row - 1, row)
                self._cache.set_time(advance_time)
                self._update_rates(partial(self._cache.update_cache, first_row, row), ALL_LANES)
                if self._schedules:
                    self._schedules.apply_row_changes(advance_time)
        if groups := group_updates(self._model, self._dynamics):
            with f.emit_if((action == UPDATE_CARRIED) | (action == UPDATE_ADDITIONAL)):
                row_type = where(action == UPDATE_CARRIED, self._workspace.read_table("row_type", row), ADDITIONAL_DOSE)
                evaluate_formulas = partial(self._observations.evaluate_update, row=row, time=time)
                update_variables(self._workspace, groups, self._model.columns, row, row_type, evaluate_formulas)
        if self._steady_state:
            with f.emit_if(action == BEGIN_STEADY_STATE):
                self._steady_state.initialise_cycles(row, time)

    def _start_period(self, row: Expr, time: Expr, is_first_event: Expr) -> None:
        self._clock.reset_time(time)
        if self._dynamics.carried:
            self._cache.update_cache(row, row)
            initialise_variables(self._workspace, self._dynamics, row, is_first_event)
        if self._event_times:
            self._event_times.clear_times()
        if self._event_times or self._has_cached_variables or not self._dynamics.carried:
            self._cache.update_cache(row, row)
        self._state_vector.reset_states(time)
        if self._schedules:
            self._schedules.clear_schedules()
        self._observations.reset_carried_states(row, time)
        if self._scanner:
            self._scanner.start_period(time)

    def _evaluate_at_event(self, formulas: Sequence[Expr]) -> list[Expr]:
        return self._observations.evaluate_update(formulas, convert_to_expr(0, "int"), self._clock.time.get())

    def _apply_event(self, mask: Expr) -> None:
        self._update_rates(self._cache.repeat_update, mask)

    def _update_rates(self, update_cache: Callable[[], None], mask: Expr) -> None:
        """Call `update_cache`, which changes the rates in the lanes of `mask`, and empty the states that are off."""
        workspace, state_vector = self._workspace, self._state_vector
        # The eigenvectors change with the rates, so the amounts must be computed first.
        amounts = {i: workspace.f.emit_value(x) for i, x in state_vector.compute_amounts().items()}
        update_cache()
        state_vector.invalidate_cache()
        for i in self._features.switched_states:
            amounts[i] = where(workspace.load_expression(make_status_symbol(i)) > 0, amounts[i], 0.0)
        state_vector.set_amounts(amounts)
        if self._schedules:
            self._schedules.invalidate_transit_responses()
        if state_vector.adaptive_solver:
            invariant_symbols = [CLASS_INDEX, *(p.symbol for p in self._model.parameters if not p.between)]
            state_vector.adaptive_solver.follow_rate_change(mask, invariant_symbols)

    def _apply_dose(self, target: int, row: Expr, time: Expr) -> None:
        if self._schedules:
            self._schedules.add_schedule(target, row, time)
            return
        self._clock.record_dose(time)
        if target != NO_STATE:
            formulas = DoseFormulas(self._workspace, self._features, row, time)
            self._state_vector.add_amount(target, formulas.compute_available_amount(self._state_vector.states[target]))
            self._state_vector.limit_step_size(ALL_LANES)
