"""Compiled: one subject's approximate deviance, and its exact derivatives in the moment coordinates.

With the covariance matrix V = L L', the deviance is J + T at the mode of J, where T = log |I + A V|. J needs only its
explicit derivatives (the envelope theorem). T also changes with the mode, which one adjoint solve accounts for. With
the log-likelihood's gradient g and negated Hessian H, S = (1/V + A)^-1, t the gradient of T in the active inputs,
a = effects / V and w = (I + H V)^-1 t:

    d deviance / d means = -2 g + t - H V w, which is -2 a + w for the means of effects
    d deviance / d V = -a a' + (I + A V)^-1 A + (w a' + a w') / 2

No term divides a difference by V, so a variance may be arbitrarily small.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from monro.compiler import Buffer, Expr, Index, is_finite, lane_any, maximum, minimum, sqrt, where
from monro.compiler.linalg import emit_sum
from monro.population.objectives.modes import linearisation, reverse_mode
from monro.population.objectives.modes.finder import SearchArguments
from monro.population.objectives.modes.memory import (
    BLOCK_WIDTH,
    COMPONENT_COUNT,
    DISTANCE,
    IS_DEFINITE,
    LOG_DENSITY,
    MIXED,
    ModeKernelBuilder,
    T,
    count_blocks,
    factorise_curvature,
    index_lanes,
    is_factorised,
    multiply_matrices,
    solve_rows,
    substitute_forward,
)
from monro.population.objectives.modes.search import MAX_DISTANCE, Detail, apply_step, find_mode, linearise_at_zero

# The step of the differences of Hessians, in conditional SDs: a multiple of the search's tolerance, up to a limit.
_HESSIAN_STEP_RATIO, _MAX_HESSIAN_STEP = 100, 0.05
# The limit in reverse mode, where both sides have the same solver steps. A long step takes a curved ridge for a jump.
_MAX_REVERSE_HESSIAN_STEP = 0.003
# The elements of `OutputRows.value`. The second is 1 if A is the matrix that the method defines, and the third if
# the search found a mode.
LOG_LIKELIHOOD, IS_VALID, HAS_MODE = range(3)


class OutputRows(NamedTuple, Generic[T]):
    """The results for one subject. The scores need `Detail.MODEL`, and the rows after them that or a stored mode."""

    value: T
    mean_score: T
    covariance_score: T  # d rows
    covariance: T  # d rows: S
    gauss_newton: T  # n rows
    # With frozen weights, n rows: the information that the residual variances give about the active inputs.
    variance_information: T


def count_output_rows(d: Index, n: Index) -> OutputRows[Index]:
    return OutputRows(1, 1, d, d, n, n)


def emit_deviance_and_score(
    builder: ModeKernelBuilder, arguments: SearchArguments, output: Buffer, is_linearised: bool, uses_hessian: bool
) -> None:
    """Write `OutputRows`, for the log-likelihood."""
    f, scratch, mode, d = builder.function, builder.scratch, builder.mode, builder.effect_count
    rows = OutputRows(*builder.split_rows(output, count_output_rows(d, builder.active_count)))
    if is_linearised:
        _solve_linearised_model(builder)
    else:
        # A mode that is about to vanish has a singular Hessian, and so any mass by Laplace's approximation.
        find_mode(builder, *arguments, int(not uses_hessian))
    rows.value[LOG_LIKELIHOOD] = -math.inf
    with f.emit_if(mode.status[LOG_DENSITY] > -math.inf):
        # A mode on a kink need not have a definite Hessian on either side.
        matrix, is_valid = builder.get_row(scratch.matrices, d), f.create_variable(True, shared=True)
        if uses_hessian:
            builder.copy_rows(matrix, scratch.hessian, d)
            factorise_curvature(builder, matrix)
            is_valid.set(is_factorised(builder))
        with f.emit_if(~is_valid.get() | (not uses_hessian)):
            builder.copy_rows(matrix, scratch.gauss_newton, d)
            factorise_curvature(builder, matrix)
        rows.value[IS_VALID] = where(is_valid.get(), 1.0, 0.0)
        rows.value[HAS_MODE] = where(mode.status[DISTANCE] < MAX_DISTANCE, 1.0, 0.0)
        value = f.create_variable(mode.status[LOG_DENSITY] - builder.compute_log_determinant() / 2, shared=True)
        has_scores = arguments.detail == Detail.MODEL.value
        with f.emit_if(has_scores | (arguments.stores_model != 0)):
            _invert_curvature(builder, matrix, rows)
        with f.emit_if(has_scores):
            # Until `_complete_scores`, this row is t.
            gradient = rows.mean_score
            if uses_hessian:
                with f.emit_if(is_valid.get()):
                    max_step = _MAX_REVERSE_HESSIAN_STEP if builder.is_reverse_mode else _MAX_HESSIAN_STEP
                    step = minimum(_HESSIAN_STEP_RATIO * arguments.tolerance, max_step)
                    _differentiate_hessian(builder, gradient, step)
            else:
                _differentiate_expected_information(builder, gradient, rows.covariance, is_linearised)
            if not is_linearised:
                value.add(-builder.compute_dot_product(gradient, scratch.shift) / 2)
            _complete_scores(builder, rows, is_linearised)
        rows.value[LOG_LIKELIHOOD] = where(is_finite(value.get()), value.get(), -math.inf)


def _solve_linearised_model(builder: ModeKernelBuilder) -> None:
    """Leave what `find_mode` would for predictions that are linear in the effects."""
    scratch, mode = builder.scratch, builder.mode
    linearise_at_zero(builder)
    factorise_curvature(builder, scratch.gauss_newton)
    builder.multiply_vector(scratch.step, scratch.gradient, builder.prior.factor)
    solve_rows(builder, scratch.step, 1)
    apply_step(builder)
    builder.multiply_vector(scratch.mode_gradient, scratch.shift, scratch.gauss_newton)
    builder.assign_rows(scratch.mode_gradient, lambda x, y: x - y, scratch.gradient, scratch.mode_gradient)

    def compute_square(term: Index) -> Expr:
        residual = _compute_residual(builder, term)
        return scratch.term_weights[term] * residual * residual

    squares = emit_sum(builder.function, compute_square, builder.count_terms())
    log_density = (scratch.log_likelihood[1] - squares - builder.compute_dot_product(scratch.step, scratch.step)) / 2
    mode.status[LOG_DENSITY] = where(scratch.log_likelihood[0] > -math.inf, log_density, -math.inf)
    mode.status[DISTANCE], mode.status[IS_DEFINITE] = 0.0, 1.0


def _compute_residual(builder: ModeKernelBuilder, term: Index) -> Expr:
    """Return a term's value at the mode."""
    scratch = builder.scratch
    gradient = builder.get_row(scratch.term_gradients, term)
    return scratch.term_values[term] + builder.compute_dot_product(gradient, scratch.shift)


def _invert_curvature(builder: ModeKernelBuilder, matrix: Buffer, rows: OutputRows[Buffer]) -> None:
    """Write S to `rows.covariance` and (I + A V)^-1 A to `rows.covariance_score`, for the factorised A, `matrix`."""
    d, prior, whitened = builder.effect_count, builder.prior, builder.scratch.matrices
    builder.copy_rows(whitened, prior.factor, d)
    solve_rows(builder, whitened, d)
    builder.multiply_rows(rows.covariance, whitened, d, prior.transposed_factor)
    builder.multiply_rows(whitened, matrix, d, prior.factor)
    solve_rows(builder, whitened, d)
    builder.multiply_rows(rows.covariance_score, whitened, d, prior.inverse_factor)
    builder.copy_rows(rows.gauss_newton, builder.scratch.gauss_newton, builder.active_count)


def _differentiate_expected_information(
    builder: ModeKernelBuilder, gradient: Buffer, covariance: Buffer, is_linearised: bool
) -> None:
    """Write t to `gradient`, for A = the sum of weight * grad(value) grad(value)' over the terms.

    For a linearised model, add what the change in the slopes does to J.
    """
    f, scratch, term_count = builder.function, builder.scratch, builder.count_terms()
    builder.multiply_rows(scratch.term_rows, scratch.term_gradients, term_count, covariance)
    with f.emit_for(term_count) as term:
        # Each row becomes the coefficients of the value's second derivatives.
        row, weight = builder.get_row(scratch.term_rows, term), scratch.term_weights[term]
        variance = builder.compute_dot_product(row, builder.get_row(scratch.term_gradients, term))
        scratch.term_variances[term] = variance
        if is_linearised:
            residual = _compute_residual(builder, term)
            builder.assign_rows(row, lambda x, y: 2 * weight * (x + residual * y), row, scratch.shift)
        else:
            builder.assign_rows(row, lambda x: 2 * weight * x, row)
    if not builder.has_frozen_weights:
        multiply_matrices(builder, gradient, scratch.term_variances, 0, 1, scratch.weight_gradients, 1, term_count)
    if builder.is_reverse_mode:
        reverse_mode.add_term_curvatures(builder, gradient)
    else:
        _add_term_curvatures(builder, gradient)


def _add_term_curvatures(builder: ModeKernelBuilder, gradient: Buffer) -> None:
    """Add to `gradient` the sum of each term's Hessian times that term's row of `scratch.term_rows`."""
    f, scratch, d, term_count = builder.function, builder.scratch, builder.effect_count, builder.count_terms()
    pair_count, (to_second, to_first, _, _) = builder.sizes.pair_count, builder.vectors
    with f.emit_for(count_blocks(pair_count)) as block:
        _, record = linearisation.load_block(builder, block)
        first, second = builder.shared.first_directions.lanes[block], builder.shared.second_directions.lanes[block]
        first_sums, second_sums = f.create_variable(0.0), f.create_variable(0.0)
        with f.emit_for(term_count) as term:
            row, derivative = builder.get_row(scratch.term_rows, term), linearisation.get_term(record, term)[MIXED]
            first_sums.add(row[first] * derivative)
            second_sums.add(row[second] * derivative)
        is_pair = index_lanes(block) < pair_count
        to_second.lanes[0] = where(is_pair, first_sums.get(), 0.0)
        to_first.lanes[0] = where(is_pair & (second < d) & (first != second), second_sums.get(), 0.0)
        with f.emit_for(BLOCK_WIDTH) as lane:
            gradient[builder.shared.second_directions[block * BLOCK_WIDTH + lane]] += to_second[lane]
            gradient[builder.shared.first_directions[block * BLOCK_WIDTH + lane]] += to_first[lane]


def _differentiate_hessian(builder: ModeKernelBuilder, gradient: Buffer, step: Expr) -> None:
    """Add t to `gradient`, for the factorised A = H. With S = the sum of c c', t is the sum of d (H c) / d c.

    The differences are central, unless the Hessian jumps on one side: then they are those of the other.
    """
    f, scratch, d = builder.function, builder.scratch, builder.effect_count
    axes, (direction, product, forward, backward) = scratch.matrices, builder.vectors
    builder.copy_rows(axes, builder.prior.factor, d)
    with f.emit_for(d) as j:
        substitute_forward(builder, builder.get_row(axes, j))
    with f.emit_for(d) as axis:
        builder.assign_rows(direction, lambda: 0.0)
        with f.emit_for(d) as j:
            direction[j] = builder.get_row(axes, j)[axis]
        builder.multiply_vector(product, direction, scratch.hessian)
        if builder.is_reverse_mode:
            reverse_mode.multiply_shifted_hessians(builder, forward, axes, axis, step)
        else:
            _multiply_shifted_hessians(builder, forward, direction, step)
        builder.assign_rows(forward, lambda x, y: (x - y) / step, forward, product)
        builder.assign_rows(backward, lambda x, y: (y - x) / step, backward, product)
        slopes = [builder.compute_dot_product(row, direction) for row in (forward, backward)]
        is_smooth = abs(slopes[0] - slopes[1]) < 1 + abs(slopes[0] + slopes[1]) / 2
        is_forward = (abs(slopes[0]) < abs(slopes[1])) | ~is_finite(slopes[1])
        builder.assign_rows(
            gradient,
            lambda total, x, y: total + where(is_smooth, (x + y) / 2, where(is_forward, x, y)),
            gradient,
            forward,
            backward,
        )


def _multiply_shifted_hessians(builder: ModeKernelBuilder, out: Buffer, direction: Buffer, step: Expr) -> None:
    """Write two rows: H `direction` at the point + and - `step` times `direction`; inf where the likelihood fails."""
    f, scratch, output = builder.function, builder.scratch, builder.scratch.extra_output
    with f.emit_for(2) as side, f.emit_for(scratch.gradient_block_count[0]) as block:
        with f.emit_for(builder.active_count) as k:
            value = scratch.point[k] + where(side == 0, step, -step) * direction[k]
            linearisation.set_input(builder, k, value, direction[k], where(index_lanes(block) == k, 1.0, 0.0))
        linearisation.run_subject_kernel(builder, 2, output, None)
        has_failed = lane_any(output.lanes[COMPONENT_COUNT] != 0) | ~is_finite(output[0])
        builder.get_row(out, side).lanes[block] = where(has_failed, math.inf, -output.lanes[MIXED])


def _complete_scores(builder: ModeKernelBuilder, rows: OutputRows[Buffer], is_linearised: bool) -> None:
    """Turn t and (I + A V)^-1 A into the log-likelihood's scores."""
    f, scratch, d, prior, score = (
        builder.function,
        builder.scratch,
        builder.effect_count,
        builder.prior,
        rows.mean_score,
    )
    prior_score, adjoint, scaled_adjoint, temporary = builder.vectors
    builder.multiply_vector(prior_score, scratch.position, prior.inverse_factor)
    if is_linearised:
        builder.assign_rows(adjoint, lambda: 0.0)
        builder.assign_rows(scaled_adjoint, lambda: 0.0)
    else:
        factorise_curvature(builder, builder.mode.curvature)
        builder.multiply_vector(temporary, score, prior.factor)
        solve_rows(builder, temporary, 1)
        builder.multiply_vector(adjoint, temporary, prior.inverse_factor)
        builder.multiply_vector(scaled_adjoint, temporary, prior.transposed_factor)
        builder.multiply_vector(temporary, scaled_adjoint, builder.mode.curvature)
        builder.assign_rows(score, lambda x, y: x - y, score, temporary)
    with f.emit_for(builder.stride // BLOCK_WIDTH) as block:
        is_effect = index_lanes(block) < d
        gradient = where(is_effect, prior_score.lanes[block], scratch.mode_gradient.lanes[block])
        total = score.lanes[block] if is_linearised else where(is_effect, adjoint.lanes[block], score.lanes[block])
        score.lanes[block] = gradient - total / 2
    with f.emit_for(d) as j:
        row, a_j, w_j = builder.get_row(rows.covariance_score, j), prior_score[j], adjoint[j]
        builder.assign_rows(row, lambda x, a, w: (a_j * a - x) / 2 - (w_j * a + a_j * w) / 4, row, prior_score, adjoint)
    if builder.has_frozen_weights:
        _add_weight_scores(builder, rows, scaled_adjoint)


def _add_weight_scores(builder: ModeKernelBuilder, rows: OutputRows[Buffer], scaled_adjoint: Buffer) -> None:
    """Add the scores through the frozen weights, which depend on the means alone, and write their information."""
    f, scratch, term_count = builder.function, builder.scratch, builder.count_terms()
    with f.emit_for(term_count) as term:
        weight, variance = scratch.term_weights[term], scratch.term_variances[term]
        residual, gradient = _compute_residual(builder, term), builder.get_row(scratch.weight_gradients, term)
        mode_change = builder.compute_dot_product(builder.get_row(scratch.term_gradients, term), scaled_adjoint)
        reciprocal = where(builder.is_precision_term(term), 1 / weight, 0.0)
        slope = (reciprocal - variance - residual * (residual - mode_change)) / 2
        builder.assign_rows(rows.mean_score, lambda x, y: x + slope * y, rows.mean_score, gradient)
        # The effects absorb the fraction `weight * variance` of the residual.
        scale = sqrt(maximum(1 - weight * variance, 1e-3) / 2) * reciprocal
        builder.assign_rows(builder.get_row(scratch.term_rows, term), lambda x: scale * x, gradient)
    builder.sum_outer_products(rows.variance_information, scratch.term_rows, scratch.term_rows, builder.active_count)
