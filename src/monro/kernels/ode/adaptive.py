"""Adaptive integration of the nonlinear states. Each lane selects its step size and its method at every step."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce

from monro.compiler import (
    Expr,
    Value,
    compute_derivatives,
    convert_to_expr,
    detach,
    find_symbols,
    from_bits,
    is_constant,
    is_finite,
    lane_any,
    lane_max,
    lane_min,
    sort_topologically,
    substitute_nodes,
    sum_terms,
    to_bits,
    where,
)
from monro.kernels.clock import ALL_LANES, HAS_BEEN_DOSED, Clock
from monro.kernels.ode.linear import LinearOdeSolver
from monro.kernels.ode.sensitivities import StepAlignment, compute_derivative_error, find_switches
from monro.kernels.ode.steps import (
    CASH_KARP_NODES,
    ROSENBROCK_NODES,
    RightHandSide,
    compute_error_norm,
    take_cash_karp_step,
    take_rosenbrock_step,
)
from monro.kernels.ode.time_dependence import (
    TIME_RESOLUTION,
    differentiate_in_time,
    freeze_covariates,
    has_time_pulse,
    list_covariate_max_steps,
    list_frequencies,
    list_max_steps,
)
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import (
    MAX_DOSE,
    TIME_SCALE,
    TOLERANCE,
    Cell,
    StateValues,
    Workspace,
    clear_cells,
    load_cells,
    select_max,
    select_min,
)
from monro.models.columns import TIME
from monro.models.dynamics import State, time_after_dose

# The tolerance is relative down to these fractions of a state's peak, and of the largest dose or initial value.
_PEAK_FRACTION = 1e-5
_DOSE_FRACTION = 1e-12
# No equation depends on an integral, so its small early values need little relative accuracy.
_INTEGRAL_PEAK_FRACTION = 1e-2
# A depot's error adds to that of the state which it feeds, so it gets this fraction of that state's tolerance.
_DEPOT_FRACTION = 0.1
# In time constants of the fastest decay: a step is stiff if it and the time to the next event exceed these.
_MIN_STIFF_STEP, _MIN_STIFF_DURATION = 1.5, 4.0
# The first step of a pulse of unknown width, as a fraction of the subject's time scale.
_PULSE_STEP_FRACTION = 1e-4
# This many cycles of a periodic term get as many further steps as an interval without one, up to the second number.
_CYCLES_PER_STEP_LIMIT, _MAX_CYCLE_COUNT = 20, 20_000

_StepMethod = Callable[[RightHandSide], tuple[StateValues, StateValues]]


def _estimate_inverse_fifth_root(x: Expr) -> Expr:
    """Return a continuous approximation of x ** -0.2: a float's bits are approximately its logarithm."""
    bits, one = to_bits(x), to_bits(1.0)
    return from_bits((one + (one >> 3) + (one >> 4) + (one >> 6)) - ((bits >> 3) + (bits >> 4) + (bits >> 6)))


def _replace_non_finite(x: Expr) -> Expr:
    return where(is_finite(x), x, 0.0)


def _share_error_ratio(ratio: Expr, mask: Expr) -> Expr:
    """Return the largest finite `ratio` among the lanes of `mask`, in those lanes. The others keep their own."""
    is_shared = mask & is_finite(ratio)
    return where(is_shared, lane_max(where(is_shared, ratio, 0.0)), ratio)


def _limit_powers_before_dose(derivative: Expr) -> Expr:
    """Make powers of the time after dose finite before the first dose.

    The rate of Weibull absorption is infinite at 0, and its product with an empty depot must be 0.
    """
    powers = [
        node
        for node in sort_topologically([derivative])
        if node.op == "power" and time_after_dose in set(find_symbols(node.args[:1]))
    ]
    return substitute_nodes([derivative], {x: where(HAS_BEEN_DOSED | is_finite(x), x, 1e100) for x in powers})[0]


class AdaptiveOdeSolver:
    """Integrates `amounts`. The states `steady_state_excluded` are constant while a steady state is being solved.

    `output_symbols` are those that are read outside the equations. Transit absorption sets `compute_transit_rates`, a
    function from offsets to the clock's time to the input rates, and `max_step_size`.
    """

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        states: Sequence[State],
        structure: OdeStructure,
        linear_solver: LinearOdeSolver | None,
        infusion_rates: Mapping[int, Cell],
        steady_state_excluded: Collection[int],
        output_symbols: Collection[Expr],
    ) -> None:
        self._workspace, self._clock, self._states, self._structure = workspace, clock, states, structure
        integrated_states = structure.integrated_states
        self._forcing_solver = linear_solver if structure.forcing_states else None
        self._infusion_rates = infusion_rates
        self._steady_state_excluded = steady_state_excluded
        self.amounts = workspace.allocate_cells(integrated_states)
        self._peaks = workspace.allocate_cells(integrated_states, differentiable=False)
        self._step_size = workspace.allocate_cell(differentiable=False)
        self._switches = find_switches([states[i].derivative for i in integrated_states], workspace, clock, states)
        self._elapsed = workspace.allocate_cell(differentiable=bool(self._switches))
        self._trial_amounts = workspace.allocate_cells(integrated_states)
        self._trial_errors = workspace.allocate_cells(integrated_states)
        self._trial_modal_amounts = workspace.allocate_cells(structure.linear_states if self._forcing_solver else ())
        self._inverse_tolerance = workspace.allocate_cell(differentiable=False)
        self.compute_transit_rates: Callable[[Sequence[Expr]], list[StateValues]] | None = None
        self.max_step_size: Cell | None = None

        self._equations = {i: _limit_powers_before_dose(states[i].derivative) for i in integrated_states}
        equations = list(self._equations.values())
        used_symbols = set(find_symbols(equations))
        self._uses_time = TIME in used_symbols or time_after_dose in used_symbols
        self._jacobian = {
            (i, j): entry
            for j in integrated_states
            for i, entry in zip(integrated_states, compute_derivatives(equations, states[j].symbol), strict=True)
            if not is_constant(entry, 0)
        }
        # The states with transit absorption that act only through first-order flows.
        self._depots = [
            j
            for j in integrated_states
            if states[j].transit is not None
            and states[j].symbol not in output_symbols
            and (j, j) in self._jacobian
            and not any(workspace.is_time_varying(x) for key, x in self._jacobian.items() if key[1] == j)
        ]
        max_amount = reduce(select_max, (abs(state.initial) for state in states), MAX_DOSE)
        self._amount_scale = where(max_amount > 0, max_amount, 1.0)
        # A hazard often has such a term, and is no input that follows a dose.
        inputs = [x for i, x in self._equations.items() if structure.reachability[:, i].any()]
        self._may_follow_doses = time_after_dose in used_symbols or has_time_pulse(freeze_covariates(inputs), states)
        self._covariate_limits = list_covariate_max_steps(inputs, states) if has_time_pulse(inputs, states) else []
        self._upstream_states = [
            j
            for j in structure.linear_states
            if j in structure.forcing_states or structure.reachability[list(structure.forcing_states), j].any()
        ]
        self._initial_step_size = self._choose_initial_step_size()

    def _choose_initial_step_size(self) -> Expr:
        structure, upstream_states = self._structure, self._upstream_states
        decay_rates = (abs(structure.matrix.get((j, j), convert_to_expr(0))) for j in upstream_states)
        max_decay_rate = reduce(select_max, decay_rates, 1 / TIME_SCALE)
        step_size = 5 * TOLERANCE**0.2 / max_decay_rate if upstream_states else TIME_SCALE
        return select_min(step_size, _PULSE_STEP_FRACTION * TIME_SCALE) if self._may_follow_doses else step_size

    def reset_controller(self) -> None:
        """Reset the peaks, the step size and the tolerance, at the start of a period."""
        clear_cells(self._peaks)
        self.reset_step_size(ALL_LANES)
        self.set_tolerance_factor(1.0)

    def reset_step_size(self, mask: Expr) -> None:
        self._step_size.set_where(mask, self._workspace.load_expression(self._initial_step_size))

    def limit_step_size(self, mask: Expr) -> None:
        """A dose excites fast linear modes, or a formula in the time after dose, which a long step would miss."""
        if self._initial_step_size is not TIME_SCALE:
            initial_step_size = self._workspace.load_expression(self._initial_step_size)
            self._step_size.set_where(mask, select_min(initial_step_size, self._step_size.get()))

    def follow_rate_change(self, mask: Expr, invariant_symbols: Collection[Expr]) -> None:
        """Limit the step after a change in any symbols but `invariant_symbols`, if it can start a fast transient."""
        structure, states = self._structure, self._upstream_states
        rates = [x for (i, _), x in structure.matrix.items() if i in states]
        rates += [x for i, x in structure.production.items() if i in states]
        if self._may_follow_doses or not set(find_symbols(rates)) <= set(invariant_symbols):
            self.limit_step_size(mask)

    def set_tolerance_factor(self, factor: Value) -> None:
        """Use `factor` times the requested tolerance from now on."""
        self._inverse_tolerance.set(1 / select_max(factor * self._workspace.load_expression(TOLERANCE), 1e-13))

    def compute_error_floor(self, state: int) -> Expr:
        """Return the magnitude of `state` below which its tolerance is absolute, not relative.

        An error in a depot matters only in the states that it flows into. Relative accuracy in the depot itself would
        spend most steps on the onset and the tail of each dose.
        """
        floor = self._compute_peak_floor(state)
        if state not in self._depots:
            return floor
        limit = self._peaks[state].get()
        for target in (i for i, j in self._jacobian if j == state != i):
            outflow_ratio = select_max(-self._jacobian[state, state] / abs(self._jacobian[target, state]), 0.0)
            target_scale = abs(self.amounts[target].get()) + self._compute_peak_floor(target)
            limit = select_min(detach(self._workspace.load_expression(outflow_ratio) * target_scale), limit)
        return select_max(_DEPOT_FRACTION * limit, floor)

    def _compute_peak_floor(self, state: int) -> Expr:
        fraction = _PEAK_FRACTION if self._structure.reachability[:, state].any() else _INTEGRAL_PEAK_FRACTION
        return fraction * self._peaks[state].get() + self._workspace.load_expression(
            _DOSE_FRACTION * self._amount_scale
        )

    def _compute_forcing_amounts(self, modal_amounts: StateValues | None = None) -> StateValues:
        solver = self._forcing_solver
        return solver.compute_amounts(self._structure.forcing_states, modal_amounts) if solver else {}

    def _compute_bindings(self, offset: Expr, forcing_amounts: StateValues) -> dict[Expr, Value]:
        """Return the values of the time symbols at the clock's time + `offset`, and of the forcing states."""
        bindings: dict[Expr, Value] = dict(self._clock.get_bindings(offset)) if self._uses_time else {}
        return bindings | {self._states[i].symbol: x for i, x in forcing_amounts.items()}

    def _compute_inflows(self, offsets: Sequence[Expr]) -> list[StateValues]:
        transit_rates = self.compute_transit_rates(offsets) if self.compute_transit_rates else [{}] * len(offsets)
        infusion_rates = load_cells(self._infusion_rates)
        return [infusion_rates | rates for rates in transit_rates]

    def _evaluate_formulas(
        self, formulas: Sequence[Expr], amounts: StateValues, bindings: Mapping[Expr, Value]
    ) -> list[Expr]:
        state_bindings = {self._states[i].symbol: x for i, x in amounts.items()}
        return self._workspace.load_expressions(formulas, {**bindings, **state_bindings})

    def _evaluate_equations(
        self, amounts: StateValues, bindings: Mapping[Expr, Value], inflows: StateValues
    ) -> StateValues:
        values = self._evaluate_formulas(list(self._equations.values()), amounts, bindings)
        derivatives = {i: x + inflows.get(i, 0.0) for i, x in zip(self._equations, values, strict=True)}
        return {i: self._apply_exclusion(i, x) for i, x in derivatives.items()}

    def _apply_exclusion(self, state: int, derivative: Expr) -> Expr:
        """Return `derivative`, or 0 while a steady state from which `state` is excluded is being solved."""
        if state in self._steady_state_excluded:
            return where(self._clock.is_solving_steady_state(), 0.0, derivative)
        return derivative

    def advance_by(self, duration: Expr) -> None:
        """Integrate over `duration`. If there are forcing states, all linear states advance as well."""
        workspace, f = self._workspace, self._workspace.f
        self._elapsed.set(0.0)
        attempt_count = f.create_variable(0.0, shared=True)
        alignment = StepAlignment(workspace) if self._clock.differentiable or self._switches else None
        # With adjoints, the lanes are near one point. Common steps keep the solver's error out of their differences.
        shares_steps = workspace.tangents.has_adjoints
        with f.use_fast_power(), f.emit_loop():
            elapsed, proposed_step = self._elapsed.get(), self._step_size.get()
            remaining = duration - elapsed
            is_active = (alignment.get_unfinished_lanes() if alignment else remaining > 0) & (
                workspace.failed.get() == 0
            )
            f.break_if(~lane_any(is_active))
            if shares_steps:
                proposed_step = where(is_active, lane_min(where(is_active, proposed_step, math.inf)), proposed_step)
            start = load_cells(self.amounts)
            bindings = self._compute_bindings(elapsed, self._compute_forcing_amounts())
            derivatives = self._evaluate_equations(start, bindings, *self._compute_inflows([elapsed]))
            if self._uses_time:  # A Weibull hazard is infinite at time 0, but integrable.
                derivatives = {i: _replace_non_finite(x) for i, x in derivatives.items()}
            step = detach(reduce(select_min, self._list_step_limits(bindings), select_min(proposed_step, remaining)))
            if alignment:
                step = alignment.choose_step(
                    step, remaining, self._compute_switch_offsets(start, derivatives, bindings)
                )
            step = f.emit_value(where(is_active, step, 0.0))
            derivatives = {i: f.emit_value(x) for i, x in derivatives.items()}
            stiff_threshold = self._try_step(start, derivatives, step, remaining, is_active, bindings)
            is_minimal_step = step <= TIME_RESOLUTION * (abs(self._clock.time.get()) + elapsed)
            error_ratio = self._compute_error_ratio(start, bindings, is_minimal_step)
            if shares_steps:
                error_ratio = _share_error_ratio(error_ratio, is_active & (step > 0))
            is_accepted, is_last = is_active & (error_ratio <= 1), ~(step < remaining)
            is_controlled = is_active
            if alignment:
                crossings = self._find_crossings(start, bindings, elapsed + step)
                is_deferred, is_last = alignment.update_lanes(is_accepted, step, remaining, crossings)
                is_accepted, is_controlled = is_accepted & ~is_deferred, is_active & ~is_deferred & (step > 0)
            self._accept_trial(is_accepted)
            self._elapsed.set(where(is_accepted, where(is_last, duration, elapsed + step), elapsed))

            # The next step size is continuous in this one, also as a step that ends at an event shrinks to zero.
            # It at most doubles, because an error estimate is unreliable where it changes sign.
            optimal_step = step * (0.85 * _estimate_inverse_fifth_root(select_max(1e-10, select_min(error_ratio, 1e5))))
            next_step = select_max(
                select_min(optimal_step, select_max(2 * step, proposed_step)), proposed_step - 100 * step
            )
            # The error of a step across a fast transient hardly decreases until the step is as short as the transient.
            retry_step = select_min(optimal_step, select_max(0.2 * step, stiff_threshold))
            self._step_size.set(where(is_controlled, where(is_accepted, next_step, retry_step), proposed_step))
            with f.emit_if(attempt_count.get() > 12):
                has_underflow = optimal_step < 1e-14 * where(is_finite(error_ratio), elapsed, duration)
                exceeds_limit = attempt_count.get() > self._compute_step_limit(duration)
                workspace.record_failure((is_controlled & has_underflow & ~is_accepted) | (is_active & exceeds_limit))
            attempt_count.add(1.0)

    def _compute_step_limit(self, duration: Expr) -> Expr:
        """A periodic term needs steps in each of its cycles, however regular the solution is."""
        limit = self._workspace.load_expression(200 * TOLERANCE**-0.3)
        if frequencies := list_frequencies(list(self._equations.values())):
            cycle_count = select_min(detach(duration) * reduce(select_max, frequencies), _MAX_CYCLE_COUNT)
            limit *= 1 + cycle_count / _CYCLES_PER_STEP_LIMIT
        return limit

    def _compute_switch_offsets(
        self, start: StateValues, derivatives: StateValues, bindings: Mapping[Expr, Value]
    ) -> list[Expr]:
        """Return, for each switch, the step of length 0 after which its argument has no first derivatives."""
        rates, offsets = dict(derivatives), []
        if self._switches and self._forcing_solver:
            start = start | self._forcing_solver.compute_amounts(self._structure.linear_states)
            inflows = load_cells(self._infusion_rates)
            rates |= {i: self._states[i].derivative + inflows.get(i, 0.0) for i in self._structure.forcing_states}
        for _, argument in self._switches:
            terms = (compute_derivatives([argument], self._states[i].symbol)[0] * x for i, x in rates.items())
            offset = (detach(argument) - argument) / (differentiate_in_time(argument) + sum_terms(terms))
            offsets += self._evaluate_formulas([offset], start, bindings)
        return offsets

    def _find_crossings(self, start: StateValues, bindings: Mapping[Expr, Value], end_offset: Expr) -> list[Expr]:
        """Return, for each switch, the lanes in which its branch differs between the two ends of the trial step."""
        if not (branches := [switch.branch for switch in self._switches]):
            return []
        end_amounts = self._compute_forcing_amounts(load_cells(self._trial_modal_amounts))
        end_bindings = self._compute_bindings(end_offset, end_amounts)
        after = self._evaluate_formulas(branches, load_cells(self._trial_amounts), end_bindings)
        return [a != b for a, b in zip(self._evaluate_formulas(branches, start, bindings), after, strict=True)]

    def _accept_trial(self, mask: Expr) -> None:
        for i, cell in self.amounts.items():
            cell.set_where(mask, self._trial_amounts[i].get())
        if self._forcing_solver:
            for mode, cell in self._forcing_solver.modal_amounts.items():
                cell.set_where(mask, self._trial_modal_amounts[mode].get())

    def _list_step_limits(self, bindings: Mapping[Expr, Value]) -> list[Expr]:
        """A step must not skip a dose in transit, or anything brief that the equations do in time."""
        limits = [self.max_step_size.get()] if self.max_step_size else []
        formulas = list_max_steps(list(self._equations.values()), self._states) if self._uses_time else []
        # A covariate that stays at 0 gives NaN, which is no limit.
        min_step = _PULSE_STEP_FRACTION * TIME_SCALE
        formulas += [select_max(min_step, select_min(x, math.inf)) for x in self._covariate_limits]
        return limits + [self._workspace.load_expression(formula, bindings) for formula in formulas]

    def _try_step(
        self,
        start: StateValues,
        derivatives: StateValues,
        step_size: Expr,
        remaining_time: Expr,
        is_active: Expr,
        bindings: Mapping[Expr, Value],
    ) -> Value:
        """Store a trial step. Return the step size above which a step is stiff, or inf where this one was not."""
        f = self._workspace.f
        take_explicit_step = partial(take_cash_karp_step, start, derivatives, step_size)

        def take_stiff_step(right_hand_side: RightHandSide) -> tuple[StateValues, StateValues]:
            entries = self._evaluate_formulas(list(self._jacobian.values()), start, bindings)
            jacobian = {
                (i, j): self._apply_exclusion(i, _replace_non_finite(x))
                for (i, j), x in zip(self._jacobian, entries, strict=True)
            }
            is_time_dependent = bool(bindings) or self.compute_transit_rates is not None
            return take_rosenbrock_step(start, derivatives, step_size, right_hand_side, jacobian, is_time_dependent)

        # The eigenvalues sum to the trace, so a fast decay always appears on the diagonal.
        decay_rates = self._evaluate_formulas([-x for (i, j), x in self._jacobian.items() if i == j], start, bindings)
        if not decay_rates:
            self._store_trial(take_explicit_step, CASH_KARP_NODES, step_size, None)
            return math.inf
        max_rate = reduce(select_max, decay_rates)
        is_stiff = f.emit_value(
            (step_size * max_rate > _MIN_STIFF_STEP) & (remaining_time * max_rate > _MIN_STIFF_DURATION)
        )
        with f.emit_if(lane_any(is_active & ~is_stiff)):
            self._store_trial(take_explicit_step, CASH_KARP_NODES, step_size, None)
        stiff_threshold = f.create_variable(math.inf)
        with f.emit_if(lane_any(is_stiff)):
            self._store_trial(take_stiff_step, ROSENBROCK_NODES, step_size, is_stiff)
            stiff_threshold.set(where(is_stiff, _MIN_STIFF_STEP / max_rate, math.inf))
        return stiff_threshold.get()

    def _store_trial(
        self, method: _StepMethod, nodes: Sequence[Fraction | float], step_size: Expr, mask: Expr | None
    ) -> None:
        """Store the result of one step of `method` in the lanes of `mask`, or in all lanes."""
        trajectory: list[StateValues] = [{}] * len(nodes)
        modal_end: StateValues = {}
        if self._forcing_solver:
            trajectory, modal_end = self._forcing_solver.compute_trajectory(step_size, nodes)
        elapsed = self._elapsed.get()
        offsets = [elapsed + step_size * float(node) for node in nodes]
        bindings = [self._compute_bindings(*pair) for pair in zip(offsets, trajectory, strict=True)]
        inflows = self._compute_inflows(offsets)
        end, errors = method(lambda node, amounts: self._evaluate_equations(amounts, bindings[node], inflows[node]))
        for cells, values in (
            (self._trial_amounts, end),
            (self._trial_errors, errors),
            (self._trial_modal_amounts, modal_end),
        ):
            for i, x in values.items():
                cells[i].set(x if mask is None else where(mask, x, cells[i].get()))

    def _compute_error_ratio(self, start: StateValues, bindings: Mapping[Expr, Value], is_minimal_step: Expr) -> Expr:
        """Return the trial's error divided by the tolerance. Also update the peaks, and clip overshoots below zero.

        No step is short enough for a relative tolerance on a state that a discontinuity starts from zero. A minimal
        step, which is at the resolution of the clock, therefore has an absolute tolerance.
        """
        workspace = self._workspace
        relative_errors, scales = [], {}
        for i, previous in start.items():
            trial, error = self._trial_amounts[i].get(), abs(self._trial_errors[i].get())
            # Even a rejected trial predicts the state's magnitude, unless its error is large.
            magnitude = select_max(abs(previous), abs(trial))
            self._peaks[i].set(select_max(where(error < 0.1 * magnitude, magnitude, 0.0), self._peaks[i].get()))
            if (i, i) in self._jacobian:
                # Saturated elimination is constant until the state is almost zero, and all stages can miss that.
                at_zero = substitute_nodes([self._equations[i]], {self._states[i].symbol: 0.0})
                derivative_at_zero = self._evaluate_formulas(at_zero, start, bindings)[0]
                is_overshoot = (trial < 0) & (previous > 0) & (derivative_at_zero >= 0)
                error = where(is_overshoot, error - trial, error)
                self._trial_amounts[i].set(where(is_overshoot, 0.0, trial))
            absolute_floor = self._peaks[i].get() + workspace.load_expression(1e-3 * self._amount_scale)
            error_floor = where(is_minimal_step, absolute_floor, self.compute_error_floor(i))
            scales[i] = magnitude + error_floor
            relative_errors.append(error / scales[i])
        error = detach(compute_error_norm(relative_errors))
        if workspace.tangents.count:
            cells = self.amounts, self._trial_amounts, self._trial_errors
            error = select_max(where(is_minimal_step, 0.0, compute_derivative_error(workspace, cells, scales)), error)
        return workspace.f.emit_value(error * self._inverse_tolerance.get())
