"""The exact solution of the linear states.

They are stored as modal amounts, each of which decays exponentially. A degenerate lane, which has repeated or complex
eigenvalues, stores the amounts themselves and uses the matrix exponential.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction

from monro.compiler import (
    Expr,
    Value,
    convert_to_expr,
    exp,
    is_constant,
    is_finite,
    lane_any,
    replace_value,
    sum_terms,
    to_bits,
    where,
)
from monro.kernels.ode.eigenmodes import compute_eigenmodes
from monro.kernels.ode.matrix_exponential import MatrixExponential
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import Cell, StateValues, Workspace, clear_cells, load_cells, store_cells

_FACTOR_CACHE_SIZE = 32  # A power of two.


class LinearOdeSolver:
    """Over a duration t, a modal amount is multiplied by its decay, and gains its inflow times the decay's integral."""

    def __init__(self, workspace: Workspace, structure: OdeStructure, infusion_rates: Mapping[int, Cell]) -> None:
        self._workspace, self._structure = workspace, structure
        self._modes = compute_eigenmodes(structure, workspace.tangents.order)
        states = structure.linear_states
        self._infusion_rates = {i: cell for i, cell in infusion_rates.items() if i in states}
        inflow_states = [i for i in states if i in self._infusion_rates or i in structure.production]
        # The amounts and the inflows are consecutive: together they are the vector of `MatrixExponential`.
        vector_slot = workspace.slot_count
        self.modal_amounts, self._inflows = workspace.allocate_cells(states), workspace.allocate_cells(inflow_states)
        inflow_modes = {mode for mode, state in self._modes.left if state in inflow_states and structure.has_modes}
        self._modal_inflows = workspace.allocate_cells(mode for mode in states if mode in inflow_modes)
        self._exponential: MatrixExponential | None = None
        if not is_constant(self._modes.is_degenerate, False):
            self._exponential = MatrixExponential(workspace, structure, inflow_states, vector_slot)
        self.is_production_on: Callable[[], Expr] | None = None
        self._any_degenerate = workspace.allocate_cell(shared=True)
        self._cache_key_slot = workspace.allocate_slots(-(-_FACTOR_CACHE_SIZE // workspace.slot_size))

    def invalidate_cache(self) -> None:
        """Discard what was computed from the rate constants. Call this after they have changed."""
        workspace = self._workspace
        if self._exponential:
            self._exponential.invalidate_cache()
            self._any_degenerate.set(lane_any(workspace.load_expression(self._modes.is_degenerate)))
        with workspace.f.emit_for(-(-_FACTOR_CACHE_SIZE // workspace.lane_count)) as i:
            workspace.get_buffer(self._cache_key_slot).lanes[i] = -1.0
        self.update_inflows()

    def update_inflows(self) -> None:
        """Recompute each inflow as the current infusion rate plus the production rate."""
        infusion_rates, production = load_cells(self._infusion_rates), self._structure.production
        if self.is_production_on:
            production = {i: where(self.is_production_on(), x, 0.0) for i, x in production.items()}
        inflows = {i: infusion_rates.get(i, convert_to_expr(0.0)) + production.get(i, 0.0) for i in self._inflows}
        if self._exponential:
            store_cells(self._inflows, self._load_values(inflows))
        modal_inflows = self._transform_to_modes(inflows, self._modal_inflows)
        modal_inflows = {mode: where(self._modes.is_degenerate, 0.0, x) for mode, x in modal_inflows.items()}
        store_cells(self._modal_inflows, self._load_values(modal_inflows))

    def _load_values(self, expressions: Mapping[int, Value]) -> StateValues:
        return dict(zip(expressions, self._workspace.load_expressions(expressions.values()), strict=True))

    def _transform_to_modes(self, amounts: Mapping[int, Value], modes: Iterable[int]) -> StateValues:
        left = self._modes.left
        return self._load_values(
            {i: sum_terms(left[i, j] * x for j, x in amounts.items() if (i, j) in left) for i in modes}
        )

    def compute_amounts(self, states: Iterable[int], modal_amounts: StateValues | None = None) -> StateValues:
        """Return the amounts of `states` for these `modal_amounts`; by default, for the current ones."""
        modal_amounts = load_cells(self.modal_amounts) if modal_amounts is None else modal_amounts
        amounts = {}
        for state in states:
            terms = [x * modal_amounts[mode] for (i, mode), x in self._modes.right.items() if i == state]
            amount = sum_terms(terms)
            # The terms of an empty compartment cancel, and the result must be exactly zero despite rounding.
            # If they do, the last term is no larger than the others together.
            rounding_error = 2e-14 * sum_terms(map(abs, terms[:-1]))
            zero = replace_value(amount, 0.0) if self._workspace.tangents.count else 0.0
            amounts[state] = amount if len(terms) == 1 else where(abs(amount) < rounding_error, zero, amount)
        return self._load_values(amounts)

    def set_amounts(self, amounts: Mapping[int, Value]) -> None:
        modes = self.modal_amounts
        store_cells(modes, self._transform_to_modes({i: amounts[i] for i in modes}, modes))

    def add_amount(self, state: int, amount: Expr) -> None:
        modes = [mode for mode, j in self._modes.left if j == state]
        for mode, increment in self._transform_to_modes({state: amount}, modes).items():
            self.modal_amounts[mode].add(increment)

    def _integrate_decay(self, mode: int, duration: Expr, decay: Expr) -> Expr:
        """Return (decay - 1) / eigenvalue: the amount that a unit inflow adds to `mode` in `duration`."""
        eigenvalue = self._modes.eigenvalues[mode]
        exponent = eigenvalue * duration
        series = convert_to_expr(1 / 720)
        for n in range(5, 0, -1):
            series = 1 / math.factorial(n) + exponent * series
        return where(abs(exponent) < 0.01, duration * series, (decay - 1) * (1 / eigenvalue))

    def _compute_decays(self, duration: Expr) -> StateValues:
        return self._load_values({mode: exp(x * duration) for mode, x in self._modes.eigenvalues.items()})

    def _compute_integrals(self, duration: Expr, decays: StateValues) -> StateValues:
        return self._load_values({i: self._integrate_decay(i, duration, decays[i]) for i in self._modal_inflows})

    def _compute_factors(self, duration: Expr) -> tuple[StateValues, StateValues]:
        """Return the decay of every mode, and its integral for the modes that have an inflow."""
        decays = self._compute_decays(duration)
        return decays, self._compute_integrals(duration, decays)

    def _load_cached_factors(self, duration: Expr) -> tuple[StateValues, StateValues]:
        """Memoise `_compute_factors` in a small hash table: a design usually repeats a few durations between rows."""
        workspace = self._workspace
        factor_count = len(self.modal_amounts) + len(self._modal_inflows)
        bucket = ((to_bits(duration) >> 20) * 0x9E3779B97F4A7C15) >> (65 - _FACTOR_CACHE_SIZE.bit_length())
        keys = workspace.get_buffer(self._cache_key_slot)
        first_slot = workspace.allocate_slots(_FACTOR_CACHE_SIZE * factor_count)
        factors = workspace.view_slots(workspace.get_buffer(bucket * factor_count + first_slot))
        with workspace.f.emit_if(keys[bucket] != duration):
            keys[bucket] = duration
            decays, integrals = self._compute_factors(duration)
            for i, factor in enumerate([*decays.values(), *integrals.values()]):
                factors[i] = factor
        decays = {mode: factors[i] for i, mode in enumerate(self._modes.eigenvalues)}
        return decays, {mode: factors[i] for i, mode in enumerate(self._modal_inflows, len(decays))}

    def _apply_factors(self, decays: StateValues, integrals: StateValues) -> StateValues:
        decayed = {mode: cell.get() * decays[mode] for mode, cell in self.modal_amounts.items()}
        return decayed | {i: decayed[i] + cell.get() * integrals[i] for i, cell in self._modal_inflows.items()}

    def advance_by(self, duration: Expr, *, shared: bool) -> None:
        """Advance the states by `duration`. If it is `shared` by all lanes, its factors are cached."""
        if self._structure.has_modes:
            factors = self._load_cached_factors(duration) if shared else self._compute_factors(duration)
            store_cells(self.modal_amounts, self._apply_factors(*factors))
        if self._exponential:
            with self._workspace.f.emit_if(self._any_degenerate.get() > 0):
                is_degenerate = self._workspace.load_expression(self._modes.is_degenerate)
                for mode, cell in self._apply_exponential(where(is_degenerate, duration, 0.0)).items():
                    self.modal_amounts[mode].set(cell.get())

    def _apply_exponential(self, duration: Expr, *, is_tail: bool = False) -> dict[int, Cell]:
        """Return the cells that hold the amounts after `duration`, computed with the matrix exponential."""
        assert self._exponential is not None
        self._exponential.propagate_vector(duration, is_tail=is_tail)
        return self._exponential.amounts

    def compute_trajectory(
        self, duration: Expr, fractions: Sequence[Fraction | float]
    ) -> tuple[list[StateValues], StateValues]:
        """Return the forcing states at each of `fractions` of `duration`, and the modal amounts at the fraction 1.

        The states do not advance.
        """
        workspace, f, exponential = self._workspace, self._workspace.f, self._exponential
        if not exponential:
            *forcing, end = self._compute_modal_trajectory(duration, fractions)
            return forcing, end
        results = [workspace.allocate_cells(self._structure.forcing_states) for _ in fractions]
        results.append(workspace.allocate_cells(self.modal_amounts))
        is_degenerate = workspace.load_expression(self._modes.is_degenerate)
        if self._structure.has_modes:
            with f.emit_if(lane_any(~is_degenerate)):
                for cells, amounts in zip(results, self._compute_modal_trajectory(duration, fractions), strict=True):
                    store_cells(cells, amounts)
        with f.emit_if(self._any_degenerate.get() > 0):
            exponential.propagate_vector(where(is_degenerate, duration, 0.0), [float(x) for x in fractions if x != 1])
            forcing, end = exponential.load_node_amounts(), load_cells(exponential.amounts)
            forcing.insert(fractions.index(1), end)
            for cells, amounts in zip(results, [*forcing, end], strict=True):
                for state, cell in cells.items():
                    cell.set_where(is_degenerate, amounts[state])
        *forcing, end = map(load_cells, results)
        return forcing, end

    def _compute_modal_trajectory(self, duration: Expr, fractions: Sequence[Fraction | float]) -> list[StateValues]:
        """Return the forcing states at each of `fractions`, followed by the modal amounts at the fraction 1.

        The decays for all `Fraction` elements are integer powers of one exponential.
        """
        denominator = math.lcm(*(x.denominator for x in fractions if isinstance(x, Fraction)))
        base_decays = self._compute_decays(duration * (1 / denominator))
        trajectory = []
        for fraction in fractions:
            if isinstance(fraction, Fraction):
                decays = {mode: _compute_power(x, int(fraction * denominator)) for mode, x in base_decays.items()}
            else:
                decays = self._compute_decays(duration * fraction)
            trajectory.append(self._apply_factors(decays, self._compute_integrals(duration * float(fraction), decays)))
        forcing = [self.compute_amounts(self._structure.forcing_states, x) for x in trajectory]
        return [*forcing, trajectory[fractions.index(1)]]

    def solve_steady_state(self, interval: Expr, cycle_start: Mapping[int, Cell], excluded: Collection[int]) -> None:
        """Extrapolate the change since `cycle_start`, over one dosing `interval`, to infinitely many intervals."""
        workspace = self._workspace
        is_degenerate = workspace.load_expression(self._modes.is_degenerate)
        cells = {mode: cell for mode, cell in self.modal_amounts.items() if mode not in excluded}
        for mode, cell in cells.items():
            cell.add(-cycle_start[mode].get())
        if self._structure.has_modes:
            for mode, decay in self._compute_decays(interval).items():
                if mode in cells:
                    change = cells[mode].get()
                    eliminated_fraction = workspace.load_expression(
                        -self._modes.eigenvalues[mode] * self._integrate_decay(mode, interval, decay)
                    )
                    divergent_sum = where(is_degenerate | (change == 0), change, math.nan)
                    cells[mode].set(where(eliminated_fraction > 0, change / eliminated_fraction, divergent_sum))
        if self._exponential:
            with workspace.f.emit_if(self._any_degenerate.get() > 0):
                self._accumulate_cycles(where(is_degenerate, interval, 0.0), list(cells))
        for mode, cell in cells.items():
            cell.add(cycle_start[mode].get())
        workspace.record_failure(~is_finite(sum_terms(cell.get() for cell in cells.values())))

    def _accumulate_cycles(self, interval: Expr, modes: Sequence[int]) -> None:
        """Double the number of cycles in each iteration. Divergence exceeds the exponential's range and gives NaN."""
        f = self._workspace.f
        clear_cells(self._inflows)
        next_duration = f.create_variable(interval)
        with f.emit_loop():
            duration = next_duration.get()
            f.break_if(~lane_any(duration > 0))
            increments = load_cells(self._apply_exponential(duration, is_tail=True))
            totals = load_cells(self.modal_amounts)
            store_cells(self.modal_amounts, {i: totals[i] + where(duration > 0, increments[i], 0.0) for i in modes})
            is_significant = convert_to_expr(False, "bool")
            for i in modes:
                is_significant |= abs(increments[i]) > 1e-9 * abs(totals[i])
            next_duration.set(where(is_significant, 2 * duration, 0.0))
        self.update_inflows()


def _compute_power(base: Expr, exponent: int) -> Expr:
    """Return `base` to a positive `exponent` by repeated squaring. Interning shares the products between calls."""
    if exponent == 1:
        return base
    return _compute_power(base, exponent - 1) * base if exponent % 2 else _compute_power(base, exponent // 2) ** 2
