"""Compiled: derivatives of a subject's log-likelihood, by finite differences across lanes and calls."""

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
    exp,
    extract_lane,
    is_finite,
    lane_any,
    lane_max,
    lane_min,
    lane_sum,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from monro.kernels import RECORD_DENSITIES
from monro.population.sampling.buffers import DIFFERENCE_LANES
from monro.population.sampling.effect_windows import (
    compute_window_change,
    emit_baseline_copy,
    emit_member_loop,
    emit_window_measurement,
)
from monro.population.sampling.exact_gradients import add_exact_gradients
from monro.population.sampling.kernel_builder import SamplerKernelBuilder

# A larger derivative has overflowed or crossed a singularity, and is dropped.
MAX_DERIVATIVE = 1e100
# The step of a gradient, in conditional SDs: far above a solver's error, and wide enough to notice a kink or a jump.
# Where the data say nothing, it is limited to a multiple of the Jacobian's step.
_GRADIENT_STEP, _MAX_GRADIENT_STEP_RATIO = 0.02, 2e3
# The line search: its lanes, its longest nominal step in prior SDs, and the lane that takes that step.
_SEARCH_LANE_COUNT, _MAX_SEARCH_STEP, _FULL_STEP_LANE = 16, 3.0, 5
# Its steps range from 1.6 of that, for a steep exponential, to 1/400. These multiply a lane's offset and its square.
_STEP_DECAYS = 0.3, 0.03
# A second difference over this margin plus this multiple of the lanes' mean has crossed a jump, which is no curvature.
_OUTLIER_MARGIN, _OUTLIER_RATIO = 0.02, 5


def add_linearisation(module: ModuleBuilder) -> FunctionBuilder:
    """Compute the Gauss-Newton approximation of the subject at `point`, and eliminate the effects from it.

    With A the Gauss-Newton matrix of the active inputs, g their gradient (the prior's included), P the prior precision
    and C the inverse of A + P over the effects, the sweep operator leaves in `swept`

        effects' rows:            -C     C A        C g, the Newton step
        fixed-effect-only rows:   A C    A - ACA    g - A C g, the score when the effects follow
    """
    builder = SamplerKernelBuilder(module, "linearise_subject", {"point": FLOATS})
    f, arrays, scratch, point = builder.function, builder.arrays, builder.scratch, builder.function.buffers["point"]
    d, n, swept = builder.effect_count, builder.active_count, arrays.swept
    block_count = (n + DIFFERENCE_LANES - 1) // DIFFERENCE_LANES
    stride, term_count = block_count * DIFFERENCE_LANES + 1, builder.count_information_terms()
    builder.reset_inputs()
    with f.emit_for(block_count) as block:
        first = block * DIFFERENCE_LANES
        steps, base_lane = (arrays.difference_steps + first).lanes[0], minimum(n - first, DIFFERENCE_LANES)
        with f.emit_for(n) as j:
            base = where(j < d, point[minimum(j, maximum(d - 1, 0))], builder.get_typical_input(j))
            builder.set_input(j, base + where((first + LANE_INDEX == j) & (base_lane > LANE_INDEX), steps, 0))
        log_likelihood = builder.compute_log_likelihood(recording=1, lane_count=base_lane + 1)
        arrays.is_feasible[0] = is_finite(extract_lane(log_likelihood, base_lane))
        change, inverse_steps = log_likelihood - extract_lane(log_likelihood, base_lane), 1 / steps
        (scratch.gradient + first).lanes[0] = where(is_finite(change), change * inverse_steps, 0)
        with f.emit_for(term_count) as term:
            pair = scratch.record + 2 * term * f.lane_count
            derivative = (pair.lanes[0] - pair[base_lane]) * inverse_steps * sqrt(pair[f.lane_count + base_lane])
            is_valid = is_finite(change) & (abs(derivative) < MAX_DERIVATIVE)
            (scratch.jacobian + term * stride + first).lanes[0] = where(is_valid, derivative, 0)

    with f.emit_for(n) as j:
        with f.emit_for(block_count) as block:

            def compute_product(term: Index) -> Expr:
                row = scratch.jacobian + term * stride
                return row[j] * (row + block * DIFFERENCE_LANES).lanes[0]

            products = builder.compute_lane_sums(compute_product, term_count)
            (scratch.gram_row + block * DIFFERENCE_LANES).lanes[0] = products
        with f.emit_for(n) as k:
            swept[j * (n + 1) + k] = arrays.gauss_newton[j * n + k] = scratch.gram_row[k]
        swept[j * (n + 1) + n] = scratch.gradient[j]
    with f.emit_for(d) as j, f.emit_for(d) as k:
        row, precision = swept + j * (n + 1), arrays.prior_precision[j * d + k]
        row[k] = row[k] + precision
        row[n] = row[n] - precision * (point[k] - builder.get_typical_input(k))
    emit_window_measurement(builder, stride)
    _eliminate_effects(builder)
    return f


def _eliminate_effects(builder: SamplerKernelBuilder) -> None:
    f, d, n, arrays = builder.function, builder.effect_count, builder.active_count, builder.arrays
    with f.emit_for(d) as pivot:
        pivot_row = arrays.swept + pivot * (n + 1)
        # Rounding can cancel a pivot when the data outweigh the prior by sixteen digits.
        min_pivot = 1e-12 * (arrays.gauss_newton[pivot * (n + 1)] + arrays.prior_precision[pivot * d + pivot])
        inverse = 1 / maximum(pivot_row[pivot], min_pivot)
        with f.emit_for(n) as j, f.emit_if(j != pivot):
            row = arrays.swept + j * (n + 1)
            factor = row[pivot] * inverse
            with f.emit_for(n + 1) as k:
                row[k] = row[k] - factor * pivot_row[k]
            row[pivot] = factor
        with f.emit_for(n + 1) as k:
            pivot_row[k] = pivot_row[k] * inverse
        pivot_row[pivot] = -inverse


def add_line_search(module: ModuleBuilder) -> FunctionBuilder:
    """Move the mode to the best of: itself, the mean, the chain's state, and 13 Newton steps from `point`."""
    builder = SamplerKernelBuilder(module, "run_line_search", {"point": FLOATS})
    f, d, n, arrays = builder.function, builder.effect_count, builder.active_count, builder.arrays
    candidates, step_norm = builder.scratch.draws, f.create_variable(_MAX_SEARCH_STEP, shared=True)
    with f.emit_for(d) as j:
        standardised = abs(arrays.swept[j * (n + 1) + n]) * sqrt(arrays.prior_precision[j * d + j])
        step_norm.set(maximum(step_norm.get(), standardised))
    offsets = convert_to_expr(minimum(LANE_INDEX, _SEARCH_LANE_COUNT - 1)) - _FULL_STEP_LANE
    lengths = exp(-offsets * (_STEP_DECAYS[0] + _STEP_DECAYS[1] * offsets)) * _MAX_SEARCH_STEP / step_norm.get()
    builder.reset_inputs()
    with f.emit_for(d) as j:
        effect = f.buffers["point"][j] + lengths * arrays.swept[j * (n + 1) + n]
        for lane, position in enumerate((arrays.mode, arrays.mean, arrays.chain_state)):
            effect = where(lane == LANE_INDEX, position[j], effect)
        candidates.lanes[j] = effect
        builder.set_input(j, effect)
    log_density = builder.compute_log_likelihood(lane_count=_SEARCH_LANE_COUNT) - builder.compute_prior_distance() / 2
    log_density = where(log_density > -math.inf, log_density, -math.inf)
    best_lane = lane_min(where(log_density == lane_max(log_density), LANE_INDEX, _SEARCH_LANE_COUNT - 1))
    with f.emit_for(d) as j:
        arrays.mode[j] = candidates[j * f.lane_count + best_lane]
    return f


def _load_resampled(builder: SamplerKernelBuilder) -> Expr:
    """Make the resampled draws the subject kernel's inputs, and return their log-likelihoods."""
    builder.reset_inputs()
    with builder.function.emit_for(builder.effect_count) as j:
        builder.set_input(j, builder.scratch.resampled.lanes[j])
    return builder.scratch.resampled.lanes[builder.effect_count]


def add_gradients(module: ModuleBuilder, assign_groups: FunctionBuilder) -> FunctionBuilder:
    """Write the log-likelihood's gradient at each resampled draw to `output` (n blocks).

    The derivatives in the independent inputs are exact, or take a call for each group or other input; the rest
    follow by the chain rule.

    For a difference, each lane steps up or down at random, which cancels a one-sided difference's bias. It passes
    through tanh (Barker's rule), so that a jump in the likelihood adds to the mean what Stein's identity needs.
    """
    exact_gradients = add_exact_gradients(module)
    builder = SamplerKernelBuilder(module, "compute_gradients", {"key": int, "output": FLOATS})
    f, n, arrays = builder.function, builder.active_count, builder.arrays
    base, m, output = _load_resampled(builder), builder.independent_count, f.buffers["output"].lanes
    with f.emit_if(builder.tangent_kernel_address != 0):
        builder.call_function(exact_gradients, output=f.buffers["output"])
    with f.emit_else():
        builder.call_function(assign_groups)
        _emit_differences(builder, base, output)
    with f.emit_for(n - m) as index:
        weights = arrays.basis_weights + (builder.subject * (n - m) + index) * m
        gradient = builder.compute_lane_sums(lambda k: weights[k] * output[arrays.basis_order[k]], m)
        output[arrays.basis_order[m + index]] = gradient
    return f


def _emit_differences(builder: SamplerKernelBuilder, base: Expr, output: Buffer) -> None:
    """Write the derivatives in the independent inputs, given the log-likelihood `base` at the resampled draws."""
    f, arrays, scratch = builder.function, builder.arrays, builder.scratch
    d, n = builder.effect_count, builder.active_count

    def compute_step(j: Expr) -> Expr:
        prior_precision = where(j < d, arrays.prior_precision[where(j < d, j * d + j, 0)], 0)
        length = _GRADIENT_STEP / sqrt(arrays.gauss_newton[j * (n + 1)] + prior_precision)
        length = minimum(length, _MAX_GRADIENT_STEP_RATIO * arrays.difference_steps[j])
        length *= where(j < d, 1, arrays.fixed_effect_step_fraction[0])
        return where((draw_bits(f.scalars["key"], -3 - j) >> LANE_INDEX) & 1, length, -length)

    def store_derivative(j: Expr, step: Expr, change: Expr) -> None:
        derivative = 2 * tanh(change / 2) / step + step * arrays.gauss_newton[j * (n + 1)] / 2
        output[j] = where(is_finite(derivative), derivative, 0)

    has_baseline = f.create_variable(False, shared=True)
    with f.emit_for(d) as group, f.emit_if(scratch.group_sizes[group] > 1):
        with f.emit_if(~has_baseline.get()):
            builder.compute_log_likelihood(RECORD_DENSITIES)
            emit_baseline_copy(builder)
            has_baseline.set(True)
        with emit_member_loop(builder, group) as j:
            output[j] = step = compute_step(j)
            builder.set_input(j, scratch.resampled.lanes[j] + step)
        # A failure does not show which effect caused it, so each then gets its own call.
        with f.emit_if(lane_any(~is_finite(builder.compute_log_likelihood(RECORD_DENSITIES)))):
            scratch.group_sizes[group] = 1.0
        with emit_member_loop(builder, group) as j:
            store_derivative(j, output[j], compute_window_change(builder, j))
            builder.set_input(j, scratch.resampled.lanes[j])
    with f.emit_for(builder.independent_count) as index:
        j = arrays.basis_order[index]
        group = convert_to_expr(scratch.effect_groups[where(j < d, j, 0)], "int")
        with f.emit_if((j >= d) | (scratch.group_sizes[group] == 1)):
            value, step = builder.get_input(j), f.emit_value(compute_step(j))
            builder.set_input(j, value + step)
            store_derivative(j, step, builder.compute_log_likelihood() - base)
            builder.set_input(j, value)


def add_second_differences(module: ModuleBuilder) -> FunctionBuilder:
    """Write the log-likelihood's mean second differences along `directions` (q, n) to `output` (q, q)."""
    signature = {"direction_count": int, "directions": FLOATS, "output": FLOATS}
    builder = SamplerKernelBuilder(module, "compute_second_differences", signature)
    f, n, q = builder.function, builder.active_count, builder.function.scalars["direction_count"]
    directions, output = f.buffers["directions"], f.buffers["output"]
    origin, first_differences = builder.scratch.draws.lanes, builder.scratch.normals.lanes
    base = _load_resampled(builder)
    with f.emit_for(n) as k:
        origin[k] = builder.get_input(k)
    # Lanes take opposite signs in pairs, so the third-order error of the mixed differences cancels.
    sign = where((LANE_INDEX & 1) == 0, 1.0, -1.0)
    with f.emit_for(q) as i, f.emit_for(i + 2) as call_index:
        # Along i forwards and then backwards; after that, along i together with each earlier direction j.
        j, is_backward = maximum(call_index - 2, 0), call_index == 1
        along_i, along_j = where(is_backward, -sign, sign), where(call_index < 2, 0, sign)
        with f.emit_for(n) as k:
            builder.set_input(k, origin[k] + (along_i * directions[i * n + k] + along_j * directions[j * n + k]))
        change = builder.compute_log_likelihood() - base
        with f.emit_if(call_index == 0):
            first_differences[i] = change
        with f.emit_else():
            mixed = change - first_differences[i] - first_differences[j]
            second = where(is_backward, change + first_differences[i], mixed)
            mean_magnitude = lane_sum(where(abs(second) < 1, abs(second), 0.1)) / f.lane_count
            is_inlier = abs(second) < _OUTLIER_MARGIN + _OUTLIER_RATIO * mean_magnitude
            column = where(is_backward, i, j)
            output[i * q + column] = output[column * q + i] = lane_sum(where(is_inlier, second, 0)) / f.lane_count
    return f
