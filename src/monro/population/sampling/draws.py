"""Compiled: drawing a subject's effects from an adapted proposal, weighting them, and resampling them.

The proposal is a mixture: half a normal and three eighths a Student, both at the adapted location and scale, and one
eighth the prior, which bounds the weights and finds other modes. For a subject that has local proposals, a Student at
each replaces the normal.
"""

import math
from collections.abc import Callable

from monro.approximation import update_estimate
from monro.compiler import (
    LANE_INDEX,
    Buffer,
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    convert_to_expr,
    draw_bits,
    draw_normal,
    draw_uniform,
    exp,
    extract_lane,
    lane_any,
    lane_max,
    lane_sum,
    log,
    log_gamma,
    maximum,
    minimum,
    softplus,
    sqrt,
    where,
)
from monro.compiler.linalg import emit_cholesky, emit_sum
from monro.population.sampling.buffers import LOCAL_PROPOSAL_COUNT, MAX_BLOCK_COUNT
from monro.population.sampling.kernel_builder import SamplerKernelBuilder

# Further than this from every centre (a squared distance, less the dimension), a draw is not worth a solver's time.
_MAX_EXCESS_DISTANCE = 100.0
# The largest weight of the running covariance in the proposal's; the Gauss-Newton covariance has the rest.
_MAX_MOMENT_WEIGHT = 0.8
# A running variance is clearly in excess beyond this many of its Monte Carlo errors.
_EXCESS_ERROR_COUNT = 2
# Keeps the exponential of a log density ratio finite.
_MAX_LOG_RATIO = 700


def _count_uniforms(d: Expr) -> Expr:
    """Return half the Student's degrees of freedom. They grow with d, or few draws would be at a normal's radius."""
    return maximum(d >> 2, 2)


def log_student_density(distance: Expr, d: Expr) -> Expr:
    """Return the log density of the standard Student, less the constant of a normal's."""
    half = convert_to_expr(_count_uniforms(d), "float")
    normaliser = log_gamma(half + d / 2) - log_gamma(half) - d / 2 * log(half)
    return normaliser - (half + d / 2) * log(1 + distance * (0.5 / half))


def add_proposal_update(module: ModuleBuilder) -> FunctionBuilder:
    builder = SamplerKernelBuilder(module, "update_proposal")
    emit_proposal(builder, builder.arrays.proposal, lambda j: j)
    return builder.function


def emit_proposal(
    builder: SamplerKernelBuilder, location_scale: Buffer, get_effect: Callable[[Index], Index], widens: bool = False
) -> None:
    """Write the proposal's location and scale, with the effect `get_effect(j)` as coordinate j.

    Running moments alone collapse above about ten effects, and the Gauss-Newton normal alone misses skew and second
    modes; so the moments are weighted by the effective draws behind them. With dozens of effects that weight is
    small, so `widens` also adds any part of a running variance that is clearly in excess.
    """
    f, d, n, arrays = builder.function, builder.effect_count, builder.active_count, builder.arrays
    effective_draws = arrays.moment_weights[1]
    location_weight = effective_draws / (effective_draws + 2 * d)
    scale_weight = _MAX_MOMENT_WEIGHT * effective_draws / (effective_draws + d * d)
    with f.emit_for(d) as j:
        location_scale[j] = update_estimate(arrays.mode[get_effect(j)], arrays.mean[get_effect(j)], location_weight)

    def compute_covariance(j: Index, k: Index) -> Expr:
        j, k = get_effect(j), get_effect(k)
        weighted_covariance = update_estimate(
            -arrays.swept[j * (n + 1) + k], arrays.covariance[j * d + k], scale_weight
        )
        if not widens:
            return weighted_covariance
        excess = arrays.covariance[j * d + k] - weighted_covariance * (
            1 + _EXCESS_ERROR_COUNT * sqrt(2 / maximum(effective_draws, 1))
        )
        return weighted_covariance + where(j == k, maximum(excess, 0), 0)

    def select_pivot(_: Index, pivot: Expr, variance: Expr) -> Expr:
        return maximum(pivot, 1e-12 * abs(variance), 1e-200)

    emit_cholesky(f, compute_covariance, location_scale + d, d, select_pivot=select_pivot)


def add_weighted_draws(module: ModuleBuilder) -> FunctionBuilder:
    """Fill `block_count` blocks with draws and their normalised weights, and write the scratch `summary`.

    With `is_markov`, the draws are independent and the first is the chain's state, so that choosing one by weight is a
    valid Markov step. Otherwise they are a randomly shifted lattice, folded so that neighbours are antithetic.
    """
    builder = SamplerKernelBuilder(module, "draw_weighted", {"key": int, "block_count": int, "is_markov": int})
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    block_count, proposal, local_count = f.scalars["block_count"], arrays.proposal, builder.count_local_proposals()
    log_volume, prior_log_volume = builder.log_determinant(proposal + d), builder.log_determinant(arrays.prior_factor)
    control_sum, max_log_weight = f.create_variable(0.0), f.create_variable(-math.inf)
    builder.reset_inputs()

    with f.emit_for(block_count) as block:
        _draw_block(builder, block, local_count)
        # Densities are relative to the adapted Student's, which is seldom far below any of the others.
        distance, prior_distance = builder.compute_distance(proposal), builder.compute_prior_distance()
        log_student = f.emit_value(log_student_density(distance, d) - log_volume)
        log_local = f.create_variable(where(local_count == 0, -distance / 2 - log_volume, -1e300))
        min_distance = f.create_variable(minimum(distance, prior_distance))
        with f.emit_for(local_count) as k:
            local_proposal = builder.get_local_proposal(k)
            local_distance = builder.compute_distance(local_proposal)
            log_density = log_student_density(local_distance, d) - builder.log_determinant(local_proposal + d)
            log_density -= math.log(LOCAL_PROPOSAL_COUNT)
            log_local.set(log_density + softplus(log_local.get() - log_density))
            min_distance.set(minimum(min_distance.get(), local_distance))
        is_skipped = min_distance.get() > d + _MAX_EXCESS_DISTANCE
        with f.emit_for(d) as j:
            builder.set_input(j, where(is_skipped, proposal[j], builder.get_input(j)))
        log_likelihood = where(is_skipped, -math.inf, builder.compute_log_likelihood())
        builder.count_draws()

        local_ratio, prior_ratio = log_local.get() - log_student, -prior_distance / 2 - prior_log_volume - log_student
        offset = maximum(maximum(local_ratio, prior_ratio) - _MAX_LOG_RATIO, 0)
        local_density = exp(local_ratio - offset)
        mixture_density = 0.5 * local_density + 0.375 + 0.125 * exp(prior_ratio - offset)
        log_weight = log_likelihood + (prior_ratio - offset) - log(mixture_density)
        log_weight = where(log_weight > -math.inf, log_weight, -math.inf)
        scratch.log_likelihoods.lanes[block], scratch.weights.lanes[block] = log_likelihood, log_weight
        control_sum.add(local_density / mixture_density)
        max_log_weight.set(maximum(max_log_weight.get(), log_weight))

    control_variate = lane_sum(control_sum.get()) / (block_count * f.lane_count)
    emit_weight_normalisation(builder, block_count, max_log_weight.get(), control_variate)
    return f


def emit_weight_normalisation(
    builder: SamplerKernelBuilder, block_count: Expr, max_log_weight: Expr, control_variate: Expr
) -> None:
    """Replace the scratch log weights by normalised weights, and write the `summary`."""
    f, scratch = builder.function, builder.scratch
    offset, weights = lane_max(max_log_weight), scratch.weights.lanes
    weight_sums, square_sums = f.create_variable(0.0), f.create_variable(0.0)
    with f.emit_for(block_count) as block:
        # When every draw is impossible, the first gets all the weight.
        weight = where(offset > -math.inf, exp(weights[block] - offset), (block == 0) & (LANE_INDEX == 0))
        weights[block] = weight
        weight_sums.add(weight)
        square_sums.add(weight * weight)
    total_weight, draw_count = lane_sum(weight_sums.get()), convert_to_expr(block_count * f.lane_count)
    with f.emit_for(block_count) as block:
        weights[block] = weights[block] * (1 / total_weight)
    scratch.summary[0] = offset + log(total_weight / draw_count)
    scratch.summary[1] = control_variate
    scratch.summary[2] = total_weight * total_weight / lane_sum(square_sums.get())
    scratch.summary[3] = block_count


def _draw_block(builder: SamplerKernelBuilder, block: Expr, local_count: Expr) -> None:
    """Draw one block from the mixture, into the scratch `draws` and the subject kernel's inputs."""
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    key, is_markov, block_count = f.scalars["key"], f.scalars["is_markov"] != 0, f.scalars["block_count"]
    # Eight blocks can share out their points by component, so that the prior's draws slow down only one of them.
    is_sorted = block < (block_count & -8)
    point = arrays.lattice_points.lanes[block + where(is_sorted, MAX_BLOCK_COUNT, 0)]
    lane_key = draw_bits(key, block * f.lane_count + LANE_INDEX)

    def draw_coordinate_bits(coordinate: Expr, is_antithetic: bool) -> Expr:
        bits = f.create_variable(0)
        with f.emit_if(is_markov):  # A branch, since 64-bit multiplication is slow in vectors.
            bits.set(draw_bits(lane_key, coordinate))
        with f.emit_else():
            shift = draw_bits(key, -2 - coordinate)
            position = (point if is_antithetic else point << 1) * arrays.lattice_generators[coordinate] + shift
            bits.set((position ^ -(position >> 63)) << 1)
        return bits.get()

    def transform_location_scale(location_scale: Buffer, j: Expr) -> Expr:
        return location_scale[j] + student_scale * builder.transform_normals(location_scale + d, j)

    # Eighths of the mixture: 0 to 3 are the normal or the local proposals, 4 to 6 the Student, and 7 the prior.
    component = where(is_markov, lane_key, point << 1) >> 61
    uniforms = draw_uniform(draw_coordinate_bits(d, False)), draw_uniform(draw_coordinate_bits(d + 1, False))
    product = f.create_variable(uniforms[0] * uniforms[1])
    with f.emit_for(2, _count_uniforms(d)) as index:
        product.set(product.get() * draw_uniform(draw_bits(lane_key, d + index)))
    student_scale = f.emit_value(
        where((component < 4) & (local_count == 0), 1, sqrt(-_count_uniforms(d) / log(product.get())))
    )
    is_chain_state = is_markov & (block == 0) & (LANE_INDEX == 0)
    draws, has_prior_draws = scratch.draws.lanes + block * d, f.emit_value(lane_any(component == 7))
    with f.emit_for(d) as j:
        scratch.normals.lanes[j] = draw_normal(draw_coordinate_bits(j, True))
        adapted = f.create_variable(transform_location_scale(arrays.proposal, j))
        with f.emit_for(local_count) as k:
            local = transform_location_scale(builder.get_local_proposal(k), j)
            adapted.set(where(component == k, local, adapted.get()))
        with f.emit_if(has_prior_draws):
            adapted.set(where(component == 7, builder.compute_prior_draw(j), adapted.get()))
        effect = where(is_chain_state, arrays.chain_state[j], adapted.get())
        draws[j] = effect
        builder.set_input(j, effect)


def add_moment_update(module: ModuleBuilder) -> FunctionBuilder:
    """Add the draws' weighted moments to the running ones, whose weight is first multiplied by `forgetting_factor`.

    `weight` is that of the new moments, in blocks of a joint sample.
    """
    builder = SamplerKernelBuilder(module, "update_moments", {"weight": int, "forgetting_factor": float})
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    block_count, forgetting_factor = convert_to_expr(scratch.summary[3], "int"), f.scalars["forgetting_factor"]
    draws, weights, weighted_deviations = scratch.draws.lanes, scratch.weights.lanes, scratch.weighted_deviations.lanes
    latest_mean, latest_covariance = arrays.latest_moments, arrays.latest_moments + d
    total_blocks = forgetting_factor * arrays.moment_weights[0] + f.scalars["weight"]
    gain = f.scalars["weight"] / total_blocks
    # One effective draw says nothing about a covariance.
    effective_draws = forgetting_factor * arrays.moment_weights[1] + scratch.summary[2] - 0.999
    arrays.moment_weights[0], arrays.moment_weights[1] = total_blocks, effective_draws
    with f.emit_for(d) as j:
        latest_mean[j] = lane_sum(builder.compute_lane_sums(lambda b: weights[b] * draws[b * d + j], block_count))
        with f.emit_for(block_count) as block:
            weighted_deviations[block] = weights[block] * (draws[block * d + j] - latest_mean[j])
        with f.emit_for(j + 1) as k:
            mean_j, mean_k = latest_mean[j], latest_mean[k]

            def compute_product(b: Index) -> Expr:
                return weighted_deviations[b] * (draws[b * d + k] - mean_k)

            moment = lane_sum(builder.compute_lane_sums(compute_product, block_count))
            latest_covariance[j * d + k] = latest_covariance[k * d + j] = moment
            mean_shift = (1 - gain) * (mean_j - arrays.mean[j]) * (mean_k - arrays.mean[k])
            covariance = update_estimate(arrays.covariance[j * d + k], moment + mean_shift, gain)
            arrays.covariance[j * d + k] = arrays.covariance[k * d + j] = covariance
    with f.emit_for(d) as j:
        arrays.mean[j] = update_estimate(arrays.mean[j], latest_mean[j], gain)
    return f


def add_resampling(module: ModuleBuilder) -> FunctionBuilder:
    """Choose one draw per lane by systematic resampling. Rotating the lanes makes each one unbiased by itself."""
    builder = SamplerKernelBuilder(module, "resample_draws", {"key": int, "block_count": int})
    f, d, scratch, lane_count = builder.function, builder.effect_count, builder.scratch, module.lane_count
    bits = draw_bits(f.scalars["key"], -1)
    strata = convert_to_expr((LANE_INDEX + bits) & (lane_count - 1))
    quantiles = (strata + draw_uniform(bits)) * ((1 - 1e-12) / lane_count)
    count_below, cumulative = f.create_variable(0), f.create_variable(0.0, shared=True)
    with f.emit_for(f.scalars["block_count"] * lane_count - 1) as index:
        cumulative.add(scratch.weights[index])
        count_below.set(where(cumulative.get() < quantiles, count_below.get() + 1, count_below.get()))
    selected = count_below.get()
    first_effect = (selected >> (lane_count.bit_length() - 1)) * (d * lane_count) + (selected & (lane_count - 1))
    with f.emit_for(d) as j:
        scratch.resampled.lanes[j] = (scratch.draws + j * lane_count)[first_effect]
    scratch.resampled.lanes[d] = scratch.log_likelihoods[selected]
    return f


def add_coordinate_redraw(module: ModuleBuilder, resample: FunctionBuilder) -> FunctionBuilder:
    """A Markov step that redraws one coordinate of the chain's state from the prior: it crosses between modes."""
    builder = SamplerKernelBuilder(module, "redraw_coordinate", {"key": int})
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    key = f.scalars["key"]
    coordinate = (draw_bits(key, -2) >> 1) % d
    precision = arrays.prior_precision + coordinate * d
    prior_score = emit_sum(f, lambda k: precision[k] * (arrays.chain_state[k] - builder.get_typical_input(k)), d)
    variance = 1 / precision[coordinate]
    move = where(LANE_INDEX == 0, 0, sqrt(variance) * draw_normal(draw_bits(key, LANE_INDEX)) - variance * prior_score)
    builder.reset_inputs()
    with f.emit_for(d) as j:
        effect = arrays.chain_state[j] + where(j == coordinate, move, 0)
        scratch.draws.lanes[j] = effect
        builder.set_input(j, effect)
    log_likelihood = builder.compute_log_likelihood()
    offset = lane_max(log_likelihood)
    with f.emit_if(offset > -math.inf):
        weight = exp(log_likelihood - offset)
        scratch.weights.lanes[0] = weight / lane_sum(weight)
        builder.call_function(resample, key=key, block_count=1)
        update_chain_state(builder)
    return f


def update_chain_state(builder: SamplerKernelBuilder) -> None:
    """Make the first resampled draw the chain's state."""
    with builder.function.emit_for(builder.effect_count) as j:
        builder.arrays.chain_state[j] = extract_lane(builder.scratch.resampled.lanes[j], 0)
