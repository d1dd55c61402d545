"""Compiled: multistart Gauss-Newton on one subject's effects, one start per lane.

The starts are far outside the proposal. If the conditional distribution is near normal, their first step leads back.
If its ridge curves, or it has another mode, they stay outside, and report their position and the local precision.
"""

import math

from monro.compiler import (
    FLOATS,
    LANE_INDEX,
    Buffer,
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    convert_to_expr,
    draw_bits,
    draw_normal,
    exp,
    floor,
    is_finite,
    lane_any,
    lane_max,
    maximum,
    minimum,
    sqrt,
    where,
)
from monro.compiler.linalg import emit_back_substitution, emit_cholesky, emit_forward_substitution
from monro.kernels import RECORD_DENSITIES
from monro.population.sampling.buffers import Size
from monro.population.sampling.differences import MAX_DERIVATIVE
from monro.population.sampling.draws import log_student_density
from monro.population.sampling.effect_windows import (
    compute_window_change,
    emit_baseline_copy,
    emit_member_loop,
    get_window,
)
from monro.population.sampling.kernel_builder import SamplerKernelBuilder

# The rows of a report: the log conditional density, the log mass of a normal with that peak and the local precision,
# and the log density of the proposal's Student. The point (d,) and the local precision (d, d) follow.
LOG_DENSITY_ROW, LOG_MASS_ROW, LOG_PROPOSAL_ROW, POINT_ROW = range(4)
_MAX_ITERATIONS = 12
# A lane stops when a step predicts a smaller increase in log density than the first of these, when it would stay
# further below the mode than the second, or after this many consecutive failed steps.
_MIN_INCREASE, _MAX_DEFICIT, _MAX_FAILURES = 0.1, 25.0, 3
# Lanes under this index start around the mode, from 4 to 26 times as far out as the proposal's draws.
_LANES_AROUND_MODE, _MIN_WIDTH, _LOG_WIDTH_PER_LANE = 18, 4.0, 0.11
# In prior SDs, for any one effect.
_MAX_START_OFFSET, _MAX_STEP = 3.5, 2.0


def count_report_rows(d: Size) -> Size:
    return POINT_ROW + d + d * d


class _LanePacking:
    """Moves the active lanes to the front, so that the others can hold `copy_count` - 1 more copies of them."""

    def __init__(self, builder: SamplerKernelBuilder, is_active: Expr) -> None:
        self._function, self._buffer = builder.function, builder.scratch.weights
        f, order = builder.function, builder.scratch.weighted_deviations
        self._buffer.lanes[0] = convert_to_expr(is_active, "float")
        active_count = f.create_variable(0, shared=True)
        with f.emit_for(f.lane_count) as lane:
            is_selected, count = self._buffer[lane] > 0, active_count.get()
            order[where(is_selected, count, f.lane_count - 1 - (lane - count))] = lane
            active_count.add(convert_to_expr(is_selected, "int"))
        self.active_count = active_count.get()
        self.copy_count = f.lane_count // self.active_count
        self.copy_indices = floor((LANE_INDEX + 0.5) / self.active_count)
        self._order = convert_to_expr(order.lanes[0], "int")
        originals = convert_to_expr(LANE_INDEX - self.copy_indices * self.active_count, "int")
        self._sources = convert_to_expr(order[originals], "int")

    def permute_lanes(self, value: Expr) -> Expr:
        self._buffer.lanes[0] = value
        return self._buffer[self._order]

    def permute_rows(self, rows: Buffer, count: Expr) -> None:
        with self._function.emit_for(count) as index:
            rows[index] = self.permute_lanes(rows[index])

    def replicate_lanes(self, value: Expr) -> Expr:
        """Return copies of the active lanes of `value`, one after another."""
        self._buffer.lanes[0] = value
        return self._buffer[self._sources]


def add_mode_search(module: ModuleBuilder, assign_groups: FunctionBuilder) -> FunctionBuilder:
    """Write a report for each start to a lane of `output`. One of the starts is the current mode."""
    builder = SamplerKernelBuilder(module, "search_subject_modes", {"key": int, "output": FLOATS})
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    report, step, gradient = f.buffers["output"].lanes, scratch.resampled.lanes, scratch.normals.lanes
    point, precision, factor = report + POINT_ROW, report + (POINT_ROW + d), scratch.lane_factor.lanes
    # Only the first effects count towards a distance, if `occasion_draws` covers the others.
    count = d - where(builder.count_local_proposals() == 0, convert_to_expr(arrays.covered_effect_count[0], "int"), 0)
    builder.call_function(assign_groups)
    _draw_starts(builder, point)
    report[LOG_DENSITY_ROW], report[LOG_MASS_ROW], report[LOG_PROPOSAL_ROW] = -math.inf, -math.inf, 0.0
    with f.emit_for(d) as j:
        step[j] = 0.0
    builder.reset_inputs()
    is_active, length, failure_count = f.create_variable(True), f.create_variable(1.0), f.create_variable(0.0)
    with f.emit_for(_MAX_ITERATIONS) as iteration:
        with f.emit_for(d) as j:
            builder.set_input(j, point[j] + length.get() * step[j])
        builder.compute_distance(arrays.proposal)
        distance = builder.compute_lane_sums(lambda j: scratch.whitened.lanes[j] ** 2, count)
        # Within three SDs of the mean of a chi-square, the proposal covers the point.
        is_active.set(is_active.get() & ((iteration == 0) | (distance > count + 3 * sqrt(2 * count))))
        f.break_if(~lane_any(is_active.get()))

        packing = _LanePacking(builder, is_active.get())
        packing.permute_rows(report, count_report_rows(d))
        packing.permute_rows(step, d)
        distance = packing.permute_lanes(distance)
        for variable in (length, failure_count):
            variable.set(packing.permute_lanes(variable.get()))
        is_active.set(packing.active_count > LANE_INDEX)
        log_density = _evaluate_lanes(builder, packing, report[LOG_DENSITY_ROW], gradient)
        is_improved = f.emit_value(is_active.get() & (log_density > report[LOG_DENSITY_ROW]))
        length.set(length.get() / 3)
        failure_count.set(where(is_improved, 0, failure_count.get() + 1))

        def store_if_improved(buffer: Buffer, index: Index, value: Expr) -> None:
            buffer[index] = where(is_improved, value, buffer[index])

        with f.emit_if(lane_any(is_improved)):
            _add_prior_gradient(builder, gradient)
            with f.emit_for(d) as j:
                store_if_improved(point, j, builder.get_input(j))
                with f.emit_for(j + 1) as k:
                    store_if_improved(precision, j * d + k, _compute_local_precision(builder, j, k))
            emit_cholesky(f, precision, factor, d, inverse_diagonal=True)
            store_if_improved(report, LOG_DENSITY_ROW, log_density)
            log_volume = builder.log_determinant(factor)
            store_if_improved(report, LOG_MASS_ROW, log_density + log_volume)
            # In the covered effects, the proposal is as good as the point's own normal.
            proposal_volume = where(count < d, log_volume, builder.log_determinant(arrays.proposal + d))
            store_if_improved(report, LOG_PROPOSAL_ROW, log_student_density(distance, count) - proposal_volume)

            # The gradient becomes the Newton step.
            increase = emit_forward_substitution(f, factor, gradient, d, inverse_diagonal=True) / 2
            emit_back_substitution(f, factor, gradient, d, inverse_diagonal=True)
            mode_log_density = lane_max(report[LOG_DENSITY_ROW])
            is_dominated = (iteration > 1) & (log_density + 2 * increase < mode_log_density - _MAX_DEFICIT)
            is_active.set(is_active.get() & ~(is_improved & ((increase < _MIN_INCREASE) | is_dominated)))
            step_norm = f.create_variable(_MAX_STEP)
            with f.emit_for(d) as j:
                store_if_improved(step, j, gradient[j])
                step_norm.set(maximum(step_norm.get(), abs(gradient[j]) * sqrt(arrays.prior_precision[j * d + j])))
            length.set(where(is_improved, _MAX_STEP / step_norm.get(), length.get()))
        is_active.set(is_active.get() & (report[LOG_DENSITY_ROW] > -math.inf) & (failure_count.get() < _MAX_FAILURES))
    return f


def _draw_starts(builder: SamplerKernelBuilder, point: Buffer) -> None:
    """Start at the mode and at any local proposals, then from a widened proposal, then from the prior."""
    f, d, arrays = builder.function, builder.effect_count, builder.arrays
    width = where(LANE_INDEX == 0, 0, _MIN_WIDTH * exp(convert_to_expr(LANE_INDEX) * _LOG_WIDTH_PER_LANE))
    sign = where((LANE_INDEX & 1) == 0, 1.0, -1.0)
    with f.emit_for(d) as j:
        builder.scratch.normals.lanes[j] = sign * draw_normal(draw_bits(f.scalars["key"], j, LANE_INDEX >> 1))
        max_offset = _MAX_START_OFFSET / sqrt(arrays.prior_precision[j * d + j])
        offset = width * builder.transform_normals(arrays.proposal + d, j)
        around_mode = arrays.mode[j] + minimum(maximum(offset, -max_offset), max_offset)
        from_prior = builder.compute_prior_draw(j)
        point[j] = where(LANE_INDEX < _LANES_AROUND_MODE, around_mode, from_prior)
        with f.emit_for(builder.count_local_proposals()) as k:
            point[j] = where(k + 1 == LANE_INDEX, builder.get_local_proposal(k)[j], point[j])


def _get_jacobian_row(builder: SamplerKernelBuilder, term: Index) -> Buffer:
    """Return an information term's d derivatives, followed by its value and the root of its information."""
    return builder.scratch.lane_jacobian.lanes + term * (builder.effect_count + 2)


def _evaluate_lanes(
    builder: SamplerKernelBuilder, packing: _LanePacking, previous_log_density: Expr, gradient: Buffer
) -> Expr:
    """Return the log conditional density at the inputs, which are packed first.

    If it exceeds `previous_log_density` in an active lane, also compute the likelihood's `gradient` and the Jacobian.
    Those take a run of the model for each group of effects, and a call makes as many runs as its lanes have room for.
    """
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    origin, group_count = scratch.draws.lanes, f.create_variable(0, shared=True)
    with f.emit_for(d) as j:
        origin[j] = packing.replicate_lanes(builder.get_input(j))
        group_count.add(convert_to_expr(scratch.group_sizes[j] > 0, "int"))
    has_windows = group_count.get() < d
    baseline, log_density = f.create_variable(0.0), f.create_variable(0.0)
    # Run 0 is at the origin.
    with f.emit_for(1 + group_count.get()) as run:
        with f.emit_if(run % packing.copy_count == 0):
            with f.emit_for(d) as j:
                is_perturbed = scratch.effect_groups[j] + 1 == run + packing.copy_indices
                builder.set_input(j, origin[j] + where(is_perturbed, arrays.difference_steps[j], 0))
            recording = where(has_windows, RECORD_DENSITIES, 1)
            lane_count = minimum(1 + group_count.get() - run, packing.copy_count) * packing.active_count
            scratch.log_likelihoods.lanes[0] = builder.compute_log_likelihood(recording, lane_count)
        first_lane = run % packing.copy_count * packing.active_count
        log_likelihood, record = (scratch.log_likelihoods + first_lane).lanes[0], (scratch.record + first_lane).lanes
        with f.emit_if(run == 0):
            baseline.set(log_likelihood)
            log_density.set(log_likelihood - builder.compute_prior_distance() / 2)
            f.break_if(~lane_any((packing.active_count > LANE_INDEX) & (log_density.get() > previous_log_density)))
            with f.emit_for(builder.count_information_terms()) as term:
                row = _get_jacobian_row(builder, term)
                row[d], row[d + 1] = record[2 * term], sqrt(record[2 * term + 1])
            with f.emit_if(has_windows):
                emit_baseline_copy(builder)
        with f.emit_else(), emit_member_loop(builder, run - 1) as j:
            change, inverse_step = f.create_variable(log_likelihood - baseline.get()), 1 / arrays.difference_steps[j]
            with f.emit_if(scratch.group_sizes[run - 1] > 1):
                change.set(where(is_finite(change.get()), compute_window_change(builder, j, first_lane), 0.0))
            gradient[j] = where(is_finite(change.get()), change.get() * inverse_step, 0)
            with f.emit_for(*(x * builder.count_row_terms() for x in get_window(builder, j))) as term:
                row = _get_jacobian_row(builder, term)
                derivative = (record[2 * term] - row[d]) * inverse_step * row[d + 1]
                row[j] = where(abs(derivative) < MAX_DERIVATIVE, derivative, 0)
    with f.emit_for(d) as j:
        builder.set_input(j, origin[j])
    return log_density.get()


def _add_prior_gradient(builder: SamplerKernelBuilder, gradient: Buffer) -> None:
    f, d, arrays = builder.function, builder.effect_count, builder.arrays
    with f.emit_for(d) as j:
        gradient[j] = gradient[j] - builder.compute_lane_sums(
            lambda k: arrays.prior_precision[j * d + k] * (builder.get_input(k) - builder.get_typical_input(k)), d
        )


def _compute_local_precision(builder: SamplerKernelBuilder, j: Expr, k: Expr) -> Expr:
    (first_j, stop_j), (first_k, stop_k) = get_window(builder, j), get_window(builder, k)
    first, stop = (x * builder.count_row_terms() for x in (maximum(first_j, first_k), minimum(stop_j, stop_k)))

    def compute_product(index: Index) -> Expr:
        row = _get_jacobian_row(builder, first + index)
        return row[j] * row[k]

    gauss_newton = builder.compute_lane_sums(compute_product, stop - first)
    # Rounding can cancel a pivot when the data outweigh the prior by sixteen digits.
    return gauss_newton * where(j == k, 1 + 1e-10, 1) + builder.arrays.prior_precision[j * builder.effect_count + k]
