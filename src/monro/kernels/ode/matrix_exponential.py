"""The matrix exponential, for linear systems without well-separated real eigenvalues.

The cost of the series grows with the duration times the fastest rate. Stiff systems and long regimens therefore use
squaring: level k holds the dense exp(A * unit * 2**k), which is computed when it is first needed. A duration is a sum
of levels and a remainder, for which a few terms of the series suffice.
"""

import math
from collections.abc import Sequence

from monro.compiler import (
    FLOATS,
    Buffer,
    DualBuffer,
    Expr,
    Value,
    convert_to_expr,
    floor,
    from_bits,
    lane_any,
    sum_terms,
    to_bits,
    where,
)
from monro.kernels.ode.uniformisation import UniformisedSeries
from monro.kernels.ode_structure import OdeStructure
from monro.kernels.workspace import TIME_SCALE, StateValues, Workspace, load_cells, select_max, store_cells

# Each squaring doubles the rounding error of a slow decay, which is about 3e-5 at the last accurate level.
_SQUARING_LEVEL_COUNT, _ACCURATE_LEVEL_COUNT = 48, 38
_PARTIAL_SUM_COUNT = 4  # Of a dot product, to shorten its dependency chain.
# Typical counts, for the estimated cost of squaring.
_REMAINDER_TERM_COUNT, _COMPUTED_LEVEL_COUNT, _APPLIED_LEVEL_COUNT = 12, 8, 4


class MatrixExponential:
    """Propagates the vector in `source_slot`, which has the layout of `UniformisedSeries`."""

    def __init__(
        self, workspace: Workspace, structure: OdeStructure, inflow_states: Sequence[int], source_slot: int
    ) -> None:
        self._workspace, self._source_slot = workspace, source_slot
        self._series = series = UniformisedSeries(workspace, structure, inflow_states)
        self._dimension = series.dimension
        # Rounded up to a power of two, so that round durations need few levels and leave no remainder.
        max_rate = select_max(series.max_rate, 1 / TIME_SCALE)
        self._inverse_unit = from_bits((to_bits(4 * max_rate) + 2**52) & -(2**52))
        # Arguments of the subroutines, which can differ between lanes.
        self._duration, self._mask = workspace.allocate_cell(), workspace.allocate_cell(differentiable=False)
        self._cached_level_count, self._excess_cost = (workspace.allocate_cell(shared=True) for _ in range(2))
        self._target_slot = workspace.slot_count
        self.amounts = workspace.allocate_cells(structure.linear_states)
        workspace.allocate_slots(len(inflow_states))
        self._node_slot = workspace.slot_count
        # The last row is for the end of the duration.
        self._node_amounts = [
            workspace.allocate_cells(structure.forcing_states) for _ in range(len(series.fractions) + 1)
        ]
        self._levels_slot = workspace.allocate_slots(_SQUARING_LEVEL_COUNT * self._dimension**2)
        self._product = workspace.add_subroutine("apply_level", level=int, source=FLOATS, target=FLOATS)
        with workspace.open_subroutine(self._product):
            self._emit_product(*(workspace.view_slots(self._product.buffers[name]) for name in ("source", "target")))
        self._propagation = workspace.add_subroutine("propagate_vector", node_count=int, max_unit_count=float)
        with workspace.open_subroutine(self._propagation):
            self._emit_propagation()
        # They load the rates from the workspace, so models with the same compartments have the same code.
        workspace.separate_subroutines(series.subroutine, self._product, self._propagation)

    def invalidate_cache(self) -> None:
        self._cached_level_count.set(0.0)
        self._excess_cost.set(0.0)

    def propagate_vector(self, duration: Value, fractions: Sequence[float] = (), *, is_tail: bool = False) -> None:
        """Set `amounts` to exp(A * duration) @ source; to NaN if `duration` exceeds the accurate squaring levels.

        The tail of a sum over cycles may use all the levels, since its terms have decayed by then.

        `load_node_amounts` then gives the forcing states at each of `fractions` of `duration`.
        """
        self._duration.set(duration)
        for index, cell in enumerate(self._series.fractions):
            cell.set(fractions[index] if index < len(fractions) else 1.0)
        max_unit_count = 2.0 ** (_SQUARING_LEVEL_COUNT if is_tail else _ACCURATE_LEVEL_COUNT)
        self._workspace.call_subroutine(self._propagation, node_count=len(fractions), max_unit_count=max_unit_count)

    def load_node_amounts(self) -> list[StateValues]:
        return [load_cells(cells) for cells in self._node_amounts[:-1]]

    def _choose_squaring(self, duration: Expr, interval_count: Expr, node_count: Expr) -> Expr:
        """Return whether to use the levels: once the series' excess cost, in terms, would have paid for them."""
        series = self._series
        remainder_cost = series.min_term_count + _REMAINDER_TERM_COUNT
        product_cost = self._dimension**2 / series.operations_per_term
        setup_cost = self._dimension * (remainder_cost + _COMPUTED_LEVEL_COUNT * product_cost)
        solution_count = convert_to_expr(node_count + 1)
        call_cost = solution_count * (remainder_cost + _APPLIED_LEVEL_COUNT * product_cost)
        series_count = where(interval_count > 1, interval_count * solution_count, 1.0)
        excess_cost = series_count * series.estimate_cost(duration / interval_count) - call_cost
        self._excess_cost.add(select_max(excess_cost, 0.0))
        is_paid = (self._excess_cost.get() > setup_cost) | (self._cached_level_count.get() > 0)
        return is_paid & (excess_cost > 0)

    def _emit_propagation(self) -> None:
        """One series gives all nodes. With levels or several intervals, each node is solved separately."""
        workspace, f, series = self._workspace, self._workspace.f, self._series
        source, target = workspace.get_buffer(self._source_slot), workspace.get_buffer(self._target_slot)
        node_count, interval_count = f.scalars["node_count"], series.count_intervals(self._duration.get())
        uses_levels = f.emit_value(self._choose_squaring(self._duration.get(), interval_count, node_count))
        with f.emit_if(uses_levels | (interval_count > 1)), f.emit_for(node_count + 1) as node:
            fraction = convert_to_expr(1.0)
            for index, cell in enumerate(series.fractions):
                fraction = where(node == index, cell.get(), fraction)
            with f.emit_for(self._dimension) as i:
                workspace.view_slots(target)[i] = workspace.view_slots(source)[i]
            with f.emit_if(uses_levels):
                self._apply_levels(self._duration.get() * fraction, target)
            with f.emit_else():
                series.duration.set(self._duration.get() * (fraction / interval_count))
                with f.emit_for(interval_count):
                    series.apply(target, target)
            row = workspace.view_slots(workspace.get_buffer(node * len(series.forcing_indices) + self._node_slot))
            for index, state in enumerate(series.forcing_indices):
                row[index] = self.amounts[state].get()
        with f.emit_else():
            series.duration.set(self._duration.get())
            series.apply(source, target)
            for cells, amounts in zip(self._node_amounts, series.compute_node_amounts(), strict=False):
                store_cells(cells, amounts)

    def _get_column(self, level: Value, column: Value) -> Buffer:
        first_slot = (convert_to_expr(level, "int") * self._dimension + column) * self._dimension + self._levels_slot
        return self._workspace.get_buffer(first_slot)

    def _emit_product(self, source: DualBuffer, target: DualBuffer) -> None:
        """Write level @ source in the lanes of the mask, and the source in the others. The two vectors may alias."""
        workspace, f, dimension = self._workspace, self._workspace.f, self._dimension
        matrix = workspace.view_slots(self._get_column(f.scalars["level"], 0))
        vector, mask = [source[j] for j in range(dimension)], self._mask.get() > 0
        with f.emit_for(dimension) as i:
            row, partial_sums = matrix + i, [convert_to_expr(0.0)] * _PARTIAL_SUM_COUNT
            for j, x in enumerate(vector):
                index = j % _PARTIAL_SUM_COUNT
                partial_sums[index] = f.emit_value(partial_sums[index] + row[j * dimension] * x)
            target[i] = where(mask, sum_terms(partial_sums), source[i])

    def _apply_levels(self, duration: Expr, vector: Buffer) -> None:
        """Apply the series to the remainder, and then the level of each binary digit of duration // unit."""
        workspace, f = self._workspace, self._workspace.f
        inverse_unit, unit = workspace.load_expressions([self._inverse_unit, 1 / self._inverse_unit])
        unit_count = floor(duration * inverse_unit)
        is_in_range = unit_count < f.scalars["max_unit_count"]
        remainder = where(duration == 0, duration, where(is_in_range, duration - unit_count * unit, math.nan))
        self._series.duration.set(remainder)
        # A duration of 0 can have derivatives.
        with f.emit_if(workspace.tangents.count > 0 or lane_any(remainder != 0)):
            self._series.apply(vector, vector)
        remaining_digits = f.create_variable(where(is_in_range, unit_count, 0.0))
        with f.emit_for(_SQUARING_LEVEL_COUNT) as level:
            digits = remaining_digits.get()
            f.break_if(~lane_any(digits > 0))
            with f.emit_if(convert_to_expr(level) == self._cached_level_count.get()):
                self._compute_level(level)
            higher_digits = floor(0.5 * digits)
            remaining_digits.set(higher_digits)
            with f.emit_if(lane_any(digits > 2 * higher_digits)):
                self._mask.set(digits - 2 * higher_digits)
                workspace.call_subroutine(self._product, level=level, source=vector, target=vector)

    def _compute_level(self, level: Expr) -> None:
        workspace, f = self._workspace, self._workspace.f
        self._cached_level_count.add(1.0)
        self._series.duration.set(workspace.load_expression(1 / self._inverse_unit))
        self._mask.set(1.0)
        with f.emit_for(self._dimension) as j:
            column = self._get_column(level, j)
            with f.emit_if(level == 0):
                with f.emit_for(self._dimension) as i:
                    workspace.view_slots(column)[i] = convert_to_expr(i == j)
                self._series.apply(column, column)
            with f.emit_else():
                source = self._get_column(level - 1, j)
                workspace.call_subroutine(self._product, level=level - 1, source=source, target=column)
