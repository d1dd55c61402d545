"""Transit absorption into linear states, in closed form.

A dose arrives at the rate of a gamma density g, with shape a and rate k. A mode with eigenvalue e then holds the
*response* F(t), the convolution of g with exp(e t). With x = (k + e) t, that is t g(t) exp(x) x^-a gamma(a, x), an
incomplete gamma function. The modal amounts less the responses follow the equations without transit absorption, so the
linear solver advances those. The end of a dose therefore needs no event: its last step adds its response permanently.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import or_
from typing import NamedTuple

from monro.compiler import Expr, FunctionBuilder, convert_to_expr, exp, lane_any, log, where
from monro.kernels.clock import ALL_LANES, Clock
from monro.kernels.dosing.incomplete_gamma import (
    GammaSum,
    add_continued_fraction,
    add_power_series,
    compute_series_limits,
    subtract_asymptotic_series,
)
from monro.kernels.ode.eigenmodes import compute_eigenmodes
from monro.kernels.ode.state_vector import StateVector
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import Cell, StateValues, Workspace, clear_cells, load_cells, select_max, select_min

# Tanh-sinh quadrature: the nodes on each side of the centre, their spacing, and the largest shape that they resolve.
_HALF_NODE_COUNT, _NODE_SPACING, _MAX_QUADRATURE_SHAPE = 128, 1 / 40, 1500.0


class TransitDose(NamedTuple):
    """One dose, which counts only in the lanes of `is_running`."""

    is_running: Expr
    amount: Expr
    shape: Expr
    rate: Expr
    log_normaliser: Expr
    duration: Expr
    start_time: Expr

    def compute_inflow(self, elapsed: Expr) -> Expr:
        elapsed = select_max(elapsed, 1e-300)
        log_density = self.log_normaliser + (self.shape - 1) * log(elapsed) - self.rate * elapsed
        return where(self.is_running, self.amount * exp(log_density), 0.0)


# Emits a loop over the doses into a state that have started and are not counted as ended, in the lanes of a mask.
DoseLoop = Callable[[int, Expr], AbstractContextManager[TransitDose]]


class TransitInflow:
    """The input rates of `states` for the adaptive solver: the gamma densities of all doses in transit, summed."""

    def __init__(self, workspace: Workspace, clock: Clock, states: list[int], emit_dose_loop: DoseLoop) -> None:
        self._workspace, self._clock, self._states, self._emit_dose_loop = workspace, clock, states, emit_dose_loop
        # By the number of offsets: the subroutine, and its cells for the offsets and for the rates.
        self._subroutines: dict[int, tuple[FunctionBuilder, list[Cell], list[dict[int, Cell]]]] = {}

    def compute_rates(self, offsets: Sequence[Expr]) -> list[StateValues]:
        """Return the rates at each of `offsets` after the clock's time. One loop over the doses serves them all."""
        if len(offsets) not in self._subroutines:
            self._add_subroutine(len(offsets))
        subroutine, offset_cells, rate_cells = self._subroutines[len(offsets)]
        for cell, offset in zip(offset_cells, offsets, strict=True):
            cell.set(offset)
        self._workspace.call_subroutine(subroutine)
        return list(map(load_cells, rate_cells))

    def _add_subroutine(self, offset_count: int) -> None:
        workspace = self._workspace
        offsets = [workspace.allocate_cell(differentiable=self._clock.differentiable) for _ in range(offset_count)]
        rates = [workspace.allocate_cells(self._states) for _ in offsets]
        subroutine = workspace.add_subroutine(f"compute_transit_rates_{offset_count}")
        with workspace.open_subroutine(subroutine):
            for cells in rates:
                clear_cells(cells)
            for state in self._states:
                with self._emit_dose_loop(state, ALL_LANES) as dose:
                    elapsed = self._clock.time.get() - dose.start_time
                    for offset, cells in zip(offsets, rates, strict=True):
                        cells[state].add(dose.compute_inflow(elapsed + offset.get()))
        self._subroutines[offset_count] = subroutine, offsets, rates


class LinearTransitSolver:
    """Adds the doses in transit into `states` to the linear solver's modal amounts."""

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        state_vector: StateVector,
        structure: OdeStructure,
        states: list[int],
        emit_dose_loop: DoseLoop,
    ) -> None:
        assert state_vector.linear_solver is not None
        self._workspace, self._clock, self._state_vector, self._states = workspace, clock, state_vector, states
        self._linear_solver, self._emit_dose_loop = state_vector.linear_solver, emit_dose_loop
        self._modes = compute_eigenmodes(structure, workspace.tangents.order)
        # Per mode, at the clock's time: the summed responses to the doses that were in transit at `_step_start`, and to
        # those that still are.
        fed_modes = dict.fromkeys(mode for mode, state in self._modes.left if state in states)
        self._step_responses, self._running_responses = (workspace.allocate_cells(fed_modes) for _ in range(2))
        self._step_start = workspace.allocate_cell(shared=clock.shared, differentiable=False)
        self._is_outdated = workspace.allocate_cell(shared=True)
        self._subroutine = workspace.add_subroutine("compute_transit_responses")
        with workspace.open_subroutine(self._subroutine):
            self._emit_responses()

    def invalidate_responses(self) -> None:
        """Call this after the clock, the doses in transit or the rate constants have changed."""
        self._is_outdated.set(1.0)

    def advance_to(self, time: Expr) -> None:
        """Advance the states and the clock. No dose may start before `time`."""
        workspace, f, clock = self._workspace, self._workspace.f, self._clock
        duration = f.emit_value(time - clock.time.get())
        # A lane that waits for the others must not gather rounding errors.
        is_moving = ALL_LANES if clock.differentiable or clock.shared else duration > 0

        def add_responses(responses: dict[int, Cell], sign: int) -> None:
            for mode, response in load_cells(responses).items():
                self._linear_solver.modal_amounts[mode].add(where(is_moving, sign * response, 0.0))

        self._step_start.set(clock.time.get())
        with f.emit_if(self._is_outdated.get() > 0):
            self._is_outdated.set(0.0)
            workspace.call_subroutine(self._subroutine)
        add_responses(self._running_responses, -1)
        if self._state_vector.adaptive_solver:
            self._state_vector.adaptive_solver.advance_by(duration)
        with f.emit_if(lane_any(workspace.load_expression(self._modes.is_degenerate))):
            self._advance_by_quadrature(duration)
        with f.emit_else():
            self._linear_solver.advance_by(duration, shared=clock.shared)
        clock.time.set(time)
        workspace.call_subroutine(self._subroutine)
        add_responses(self._step_responses, 1)

    def _advance_by_quadrature(self, duration: Expr) -> None:
        """Advance the linear states. A lane that is degenerate, and so has no modes, gets a bolus at each node.

        There is one rule for each segment between the ends of doses. Its nodes cluster at both limits, which resolves
        the density's power at its start and a fast decay before the end.
        """
        workspace, f = self._workspace, self._workspace.f
        is_degenerate = f.emit_value(workspace.load_expression(self._modes.is_degenerate))
        # The segment's limits, as offsets from the clock's time.
        start, stop = workspace.allocate_cell(), workspace.allocate_cell()

        @contextmanager
        def emit_segment_doses(state: int) -> Iterator[tuple[TransitDose, Expr]]:
            with self._emit_dose_loop(state, is_degenerate) as dose:
                elapsed = self._clock.time.get() - dose.start_time
                yield dose._replace(is_running=dose.is_running & (dose.duration - elapsed > start.get())), elapsed

        start.set(0.0)
        with f.emit_loop():
            stop.set(duration)
            for state in self._states:
                with emit_segment_doses(state) as (dose, elapsed):
                    workspace.record_failure(dose.is_running & (dose.shape > _MAX_QUADRATURE_SHAPE))
                    stop.set_where(dose.is_running, select_min(dose.duration - elapsed, stop.get()))
            length, fraction = f.emit_value(stop.get() - start.get()), f.create_variable(0.0, shared=True)
            with f.emit_for(2 * _HALF_NODE_COUNT + 1) as node:
                position, weight = _compute_node(node)
                step_fraction = where(is_degenerate, position - fraction.get(), convert_to_expr(node == 0))
                fraction.set(position)
                self._linear_solver.advance_by(f.emit_value(length * step_fraction), shared=False)
                for state in self._states:
                    with emit_segment_doses(state) as (dose, elapsed), f.emit_if(lane_any(dose.is_running)):
                        inflow = dose.compute_inflow(elapsed + start.get() + length * position)
                        self._linear_solver.add_amount(state, weight * length * inflow)
            start.set(stop.get())
            f.break_if(~lane_any(stop.get() < duration))

    def _emit_responses(self) -> None:
        workspace, f, modes = self._workspace, self._workspace.f, self._modes
        clear_cells(self._step_responses)
        clear_cells(self._running_responses)
        for state in self._states:
            with self._emit_dose_loop(state, ~workspace.load_expression(modes.is_degenerate)) as dose:
                elapsed = self._clock.time.get() - dose.start_time
                is_running = dose.is_running & (self._step_start.get() - dose.start_time < dose.duration)
                if not self._clock.differentiable:  # A response of 0 can have a derivative in time.
                    is_running &= elapsed > 0
                with f.emit_if(lane_any(is_running)):
                    fed_modes = [mode for mode, column in modes.left if column == state]
                    responses = self._compute_responses(dose._replace(is_running=is_running), elapsed, fed_modes)
                    for mode, response in zip(fed_modes, responses, strict=True):
                        amount = where(is_running, workspace.load_expression(modes.left[mode, state]) * response, 0.0)
                        self._step_responses[mode].add(amount)
                        self._running_responses[mode].add(where(elapsed < dose.duration, amount, 0.0))

    def _compute_responses(self, dose: TransitDose, elapsed: Expr, modes: Sequence[int]) -> list[Expr]:
        """Return F times the dose's amount for each of `modes`."""
        workspace, f, a = self._workspace, self._workspace.f, dose.shape
        scale = f.emit_value(elapsed * dose.compute_inflow(elapsed))
        eigenvalues = workspace.load_expressions(self._modes.eigenvalues[mode] for mode in modes)
        arguments = [(dose.rate + eigenvalue) * elapsed for eigenvalue in eigenvalues]
        (low, high), totals = compute_series_limits(workspace, a), workspace.allocate_cells(modes)
        clear_cells(totals)

        def list_sums(is_in_range: Callable[[Expr], Expr]) -> list[GammaSum]:
            pairs = zip(arguments, totals.values(), strict=True)
            return [GammaSum(dose.is_running & is_in_range(x), x, scale, total) for x, total in pairs]

        sums = list_sums(lambda x: ~((x < low) | (x > high)))
        with f.emit_if(lane_any(reduce(or_, (s.mask for s in sums)))):
            add_power_series(workspace, a, sums)
        sums = list_sums(lambda x: x > high)
        with f.emit_if(lane_any(reduce(or_, (s.mask for s in sums)))):
            for s, eigenvalue in zip(sums, eigenvalues, strict=True):
                with f.emit_if(lane_any(s.mask)):
                    # The response once the whole dose has arrived, extrapolated back.
                    complete = dose.amount * exp(eigenvalue * elapsed - a * log(1 + eigenvalue / dose.rate))
                    s.total.add(where(s.mask, complete, 0.0))
            subtract_asymptotic_series(workspace, a, sums)
        for s in list_sums(lambda x: x < low):
            with f.emit_if(lane_any(s.mask)):
                add_continued_fraction(workspace, a, s)
        return list(load_cells(totals).values())


def _compute_node(index: Expr) -> tuple[Expr, Expr]:
    """Return the position and the weight of a tanh-sinh node on the unit interval. The last position rounds to 1."""
    growth = exp((convert_to_expr(index, "float") - _HALF_NODE_COUNT) * _NODE_SPACING)
    odds = exp(1.6 * (1 / growth - growth))
    position = 1 / (1 + odds)
    return position, 1.6 * _NODE_SPACING * (growth + 1 / growth) * odds * position**2
