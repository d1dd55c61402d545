"""Compiled: the search for one subject's mode, from its last one or from many starts."""

from __future__ import annotations

import math
from enum import IntEnum

from monro.compiler import Buffer, Expr, Index, Value, is_finite, maximum, minimum, where
from monro.compiler.linalg import emit_dot_product, emit_sum
from monro.population.objectives.modes import planes
from monro.population.objectives.modes.linearisation import compute_hessian, linearise_subject
from monro.population.objectives.modes.memory import (
    DISTANCE,
    IS_DEFINITE,
    IS_MULTIMODAL,
    IS_ON_KINK,
    LOG_DENSITY,
    PLANE_COUNT,
    ModeKernelBuilder,
    ModeRows,
    count_blocks,
    count_mode_rows,
    factorise_curvature,
    is_factorised,
    solve_rows,
    subroutine,
)


class Detail(IntEnum):
    """What is computed at the mode."""

    # The first derivatives alone.
    GRADIENT = 0
    # Also the Hessian over the effects.
    EFFECT_HESSIAN = 1
    # Also the second derivatives in an effect and any other active input, which the scores need.
    MODEL = 2


class Thoroughness(IntEnum):
    """Which subjects are searched from all starts, besides those for which the search from the last mode fails."""

    # None, and the search only corrects the prediction from the last mode.
    BRIEF = -2
    # Not even those, unless they are infeasible; and the search has few iterations. At an extreme theta the model may
    # be rounding noise, on which the ODE solver is slow and no search converges.
    ROUGH = -1
    NONE = 0
    MULTIMODAL = 1
    ALL = 2


# Further starts only locate their modes, and stop within this distance of the best mode so far.
_EXPLORATION, _EXPLORATION_TOLERANCE, _SAME_MODE_DISTANCE = -1, 0.03, 0.3
# A search that another will continue, from the step that it did not take.
_APPROACH = -2
# In conditional SDs: the tolerance at which the heights of modes are compared.
_LOCATION_TOLERANCE = 3e-3
_MAX_ITERATIONS, _MAX_EXPLORATION_ITERATIONS, _MAX_ROUGH_ITERATIONS, _MAX_BRIEF_ITERATIONS = 150, 40, 12, 3
# The most searches from the last mode, each from where the one before it ended.
_MAX_REPEATS = 2
# The longest step in any element of u, unless that element is already further from zero.
_MAX_STEP = 2.0
# A step has failed if it gains less than this fraction of what the slope predicts.
_MIN_GAIN_FRACTION = 0.1
# The Hessian is computed again if a step is not this much shorter than the one before it.
_MAX_CONTRACTION = 0.2
# A block of the Hessian costs about as much as this many of the gradient, in forward and in reverse mode.
_HESSIAN_BLOCK_COST, _REVERSE_BLOCK_COST = 2, 5
# In conditional SDs. A search that ends with a longer step has not found a mode.
MAX_DISTANCE = 0.03
# A mode replaces the best so far if its log density or log mass is higher by this.
MIN_IMPROVEMENT = 1e-3
# Another mode makes a subject multimodal unless its log density is lower by this.
_MAX_DEFICIT = 10.0


def _compute_log_density(builder: ModeKernelBuilder, position: Buffer) -> Expr:
    return builder.scratch.log_likelihood[0] - builder.compute_dot_product(position, position) / 2


def _linearise_at(builder: ModeKernelBuilder, position: Buffer) -> None:
    linearise_subject(builder, position, int(not builder.has_frozen_weights))


@subroutine
def _update_curvature(builder: ModeKernelBuilder) -> None:
    """Factorise the Gauss-Newton matrix plus all, half or none of the remainder: the first that is definite."""
    f, mode = builder.function, builder.mode
    with f.emit_for(3) as attempt:
        fraction = f.emit_value(where(attempt == 0, 1.0, where(attempt == 1, 0.5, 0.0)))
        builder.assign_rows(
            mode.curvature,
            lambda x, y: x + fraction * y,
            builder.scratch.gauss_newton,
            mode.remainder,
            row_count=builder.effect_count,
        )
        factorise_curvature(builder, mode.curvature)
        f.break_if(is_factorised(builder))


def _is_near_best_mode(builder: ModeKernelBuilder) -> Expr:
    f, scratch, d, difference = builder.function, builder.scratch, builder.effect_count, builder.vectors[0]
    builder.assign_rows(difference, lambda x, y: x - y, scratch.trial, scratch.best_position)

    def compute_square(j: Index) -> Expr:
        column = scratch.best_factor + (j * d + j)
        element = emit_dot_product(f, column, difference + j, d - j, left_stride=d)
        return element * element

    return emit_sum(f, compute_square, d) < _SAME_MODE_DISTANCE**2


def _set_trial(builder: ModeKernelBuilder, length: Expr) -> Expr:
    """Move `scratch.trial` along the step, by `length` times the longest allowed, and return the fraction taken."""
    f, scratch = builder.function, builder.scratch
    ratio = f.create_variable(1.0, shared=True)
    with f.emit_for(builder.effect_count) as j:
        ratio.set(maximum(ratio.get(), abs(scratch.step[j]) / maximum(abs(scratch.position[j]), _MAX_STEP)))
    fraction = length / ratio.get()
    builder.assign_rows(scratch.trial, lambda x, y: x + fraction * y, scratch.position, scratch.step)
    return fraction


@subroutine
def _search_locally(builder: ModeKernelBuilder, tolerance: Value, detail: Index, max_iterations: Index) -> None:
    """Ascend from `scratch.trial` until the step is under `tolerance`, which is also the noise in the log density.

    Steps use the last Hessian's remainder while they contract quickly. An infeasible start gives the log density -inf.
    """
    f, scratch, status, sizes = builder.function, builder.scratch, builder.mode.status, builder.sizes
    length, slope, last_distance = (f.create_variable(x, shared=True) for x in (1.0, 0.0, math.inf))
    current, plane_count, uses_bundle, hessian_age = (f.create_variable(0, shared=True) for _ in range(4))
    is_slow, is_linearised = (f.create_variable(False, shared=True) for _ in range(2))
    # The iterations between two Hessians cost as much as one Hessian.
    hessian_cost = _HESSIAN_BLOCK_COST * count_blocks(sizes.effect_pair_count)
    if builder.is_reverse_mode:
        hessian_cost = _REVERSE_BLOCK_COST * count_blocks(builder.effect_count)
    hessian_interval = hessian_cost // maximum(count_blocks(builder.effect_count), 1)
    builder.select_directions(detail == Detail.MODEL.value)
    status[LOG_DENSITY], status[DISTANCE], status[IS_DEFINITE] = -math.inf, math.inf, 0.0
    with f.emit_for(max_iterations) as iteration:
        _linearise_at(builder, scratch.trial)
        log_density = f.emit_value(_compute_log_density(builder, scratch.trial))
        is_feasible, gain = log_density > -math.inf, f.emit_value(log_density - status[LOG_DENSITY])
        f.break_if(~is_feasible & (iteration == 0))
        is_linearised.set(gain > -tolerance)
        uses_bundle.set(where(is_feasible & (gain < _MIN_GAIN_FRACTION * slope.get()), 1, uses_bundle.get()))
        hessian_age.add(1)
        with f.emit_if(is_feasible):
            index = planes.add_plane(builder, plane_count.get(), current.get())
            plane_count.set(minimum(plane_count.get() + 1, PLANE_COUNT))
            current.set(where(is_linearised.get(), index, current.get()))
        with f.emit_if(is_linearised.get()):
            builder.copy_rows(scratch.position, scratch.trial)
            status[LOG_DENSITY] = log_density
            length.set(minimum(4 * length.get(), 1.0))
            with f.emit_if(is_slow.get() & (hessian_age.get() > hessian_interval)):
                compute_hessian(builder, sizes.effect_pair_count)
                hessian_age.set(0)
            _update_curvature(builder)
        with f.emit_else():
            vertex = slope.get() / (2 * (slope.get() - gain))
            length.set(length.get() * where(vertex > 0.1, minimum(vertex, 0.5), 0.1))
        planes.compute_step(builder, current.get(), plane_count.get(), uses_bundle.get())
        distance = status[DISTANCE]
        plane_distance = planes.compute_weighted_mean(builder, planes.PLANE_DISTANCE, plane_count.get())
        is_converged = (distance < tolerance) & (plane_distance < tolerance)
        fraction = _set_trial(builder, length.get())
        is_stalled = (length.get() < 1) & (fraction * distance < 1e-3 * tolerance)
        f.break_if(is_converged | is_stalled | ~(distance < math.inf))
        with f.emit_if(detail == _EXPLORATION):
            f.break_if(_is_near_best_mode(builder))
        is_slow.set(distance > _MAX_CONTRACTION * last_distance.get())
        last_distance.set(distance)
        slope.set(fraction * distance * distance)

    with f.emit_if((detail >= 0) & (status[LOG_DENSITY] > -math.inf)):
        # On a kink, the derivatives are those of the side with the larger weight.
        dominant = where(
            status[DISTANCE] < MAX_DISTANCE, planes.find_dominant_plane(builder, plane_count.get()), current.get()
        )
        with f.emit_if((dominant != current.get()) | ~is_linearised.get()):
            builder.copy_rows(scratch.position, planes.get_plane(builder, dominant).position)
            _linearise_at(builder, scratch.position)
        with f.emit_if(detail != Detail.GRADIENT.value):
            compute_hessian(builder, where(detail == Detail.MODEL.value, sizes.pair_count, sizes.effect_pair_count))
        _update_curvature(builder)
        planes.compute_step(builder, dominant, plane_count.get(), uses_bundle.get())
        own_step = planes.get_plane(builder, dominant).whitened_step
        is_long = builder.compute_dot_product(own_step, own_step) > MAX_DISTANCE**2
        status[IS_ON_KINK] = where(is_long & (status[DISTANCE] < MAX_DISTANCE), 1.0, 0.0)
        _finish_search(builder, plane_count.get(), tolerance, detail)


def _finish_search(builder: ModeKernelBuilder, plane_count: Expr, tolerance: Value, detail: Index) -> None:
    """Take the last step without evaluating it, and leave the exact Hessian, with any kinks, factorised."""
    f, scratch, mode, d = builder.function, builder.scratch, builder.mode, builder.effect_count
    distance, change = mode.status[DISTANCE], builder.vectors[0]
    is_mode = distance < MAX_DISTANCE
    gain = distance * distance / 2 + planes.compute_weighted_mean(builder, planes.GAP, plane_count)
    mode.status[LOG_DENSITY] = _compute_log_density(builder, scratch.position) + where(is_mode, gain, 0.0)
    builder.assign_rows(scratch.step, lambda x: where(is_mode, x, 0.0), scratch.step)
    planes.combine_planes(builder, plane_count, where(is_mode, 1 / tolerance, 0.0))
    apply_step(builder)
    builder.multiply_vector(change, scratch.shift, mode.curvature)
    builder.assign_rows(scratch.mode_gradient, lambda x, y: x - y, scratch.mode_gradient, change)
    mode.status[IS_DEFINITE] = 1.0
    with f.emit_if(detail != Detail.GRADIENT.value):
        builder.assign_rows(mode.curvature, lambda x, y: x + y, scratch.hessian, scratch.matrices, row_count=d)
        factorise_curvature(builder, mode.curvature)
        mode.status[IS_DEFINITE] = where(is_factorised(builder), 1.0, 0.0)
        with f.emit_if(mode.status[IS_DEFINITE] == 0):
            builder.assign_rows(mode.curvature, lambda x, y: x + y, scratch.gauss_newton, scratch.matrices, row_count=d)
            factorise_curvature(builder, mode.curvature)


def apply_step(builder: ModeKernelBuilder) -> None:
    """Add `scratch.step` to the position, and compute `scratch.shift` and `mode.effects`."""
    scratch = builder.scratch
    builder.multiply_vector(scratch.shift, scratch.step, builder.prior.transposed_factor)
    builder.assign_rows(scratch.position, lambda x, y: x + y, scratch.position, scratch.step)
    builder.multiply_vector(builder.mode.effects, scratch.position, builder.prior.transposed_factor)


def _predict_start(builder: ModeKernelBuilder, last: ModeRows[Buffer], change_in_means: Buffer) -> None:
    """Set `scratch.trial` to the mode of the `last` quadratic model under the current prior."""
    gradient, trial = builder.vectors[0], builder.scratch.trial
    with builder.function.emit_for(builder.effect_count) as j:
        coupling = builder.get_row(last.coupling, j)
        gradient[j] = last.offset[j] - emit_dot_product(
            builder.function, coupling, change_in_means, builder.active_count
        )
    builder.multiply_vector(trial, gradient, builder.prior.factor)
    factorise_curvature(builder, last.curvature)
    solve_rows(builder, trial, 1)


def _store_model(builder: ModeKernelBuilder) -> None:
    """Complete `ModeRows`."""
    f, scratch, mode, d = builder.function, builder.scratch, builder.mode, builder.effect_count
    builder.multiply_vector(mode.offset, mode.effects, mode.curvature)
    builder.assign_rows(mode.offset, lambda x, y: x + y, mode.offset, scratch.mode_gradient)
    if not builder.has_frozen_weights:
        builder.copy_rows(mode.coupling, mode.curvature, d)
        return
    term_count = builder.count_terms()
    with f.emit_for(term_count) as term:
        residual, weight_gradient = scratch.term_values[term], builder.get_row(scratch.weight_gradients, term)
        builder.assign_rows(builder.get_row(scratch.term_rows, term), lambda x: residual * x, weight_gradient)
    builder.sum_outer_products(mode.coupling, scratch.term_gradients, scratch.term_rows, d)
    builder.assign_rows(mode.coupling, lambda x, y: x + y, mode.coupling, mode.curvature, row_count=d)


def _compute_log_mass(builder: ModeKernelBuilder) -> Expr:
    """Return the log integral of the Gauss-Newton model at the mode just found; NaN if the search found none."""
    f, status = builder.function, builder.mode.status
    log_mass = f.create_variable(math.nan, shared=True)
    with f.emit_if((status[LOG_DENSITY] > -math.inf) & (status[DISTANCE] < MAX_DISTANCE)):
        factorise_curvature(builder, builder.scratch.gauss_newton)
        log_mass.set(status[LOG_DENSITY] - builder.compute_log_determinant() / 2)
    return log_mass.get()


def _search_all_starts(
    builder: ModeKernelBuilder, last: ModeRows[Buffer], tolerance: Expr, max_iterations: Expr, compares_masses: Index
) -> None:
    """Set `scratch.trial` to the best of the mode just found and those from `shared.starts`."""
    f, scratch, status, d = builder.function, builder.scratch, builder.mode.status, builder.effect_count
    best, has_moved = f.create_variable(-math.inf, shared=True), f.create_variable(False, shared=True)
    best_mass = f.create_variable(math.nan, shared=True)
    status[IS_MULTIMODAL] = 0.0
    builder.assign_rows(scratch.best_position, lambda: 0.0)
    with f.emit_for(d * d) as index:
        scratch.best_factor[index] = math.inf
    with f.emit_for(builder.sizes.start_count + 1) as start_index:
        mass_gain = (mass := _compute_log_mass(builder)) - best_mass.get()
        gain = where((compares_masses != 0) & is_finite(mass_gain), mass_gain, status[LOG_DENSITY] - best.get())
        with f.emit_if(gain > MIN_IMPROVEMENT):
            best.set(status[LOG_DENSITY])
            best_mass.set(mass)
            has_moved.set(start_index > 0)
            builder.copy_rows(scratch.best_position, scratch.position)
            with f.emit_for(d * d) as index:
                scratch.best_factor[index] = scratch.factor[index]
        f.break_if(start_index == builder.sizes.start_count)
        start = builder.get_row(builder.shared.starts, start_index)
        builder.assign_rows(scratch.trial, lambda x, y: where(x == x, x, y), start, scratch.best_position)
        builder.assign_rows(builder.mode.remainder, lambda: 0.0, row_count=d)
        scratch.settings_offset[0] = builder.sizes.settings_count
        _search_locally(builder, _EXPLORATION_TOLERANCE, _EXPLORATION, max_iterations)
        scratch.settings_offset[0] = 0
        with f.emit_if((status[LOG_DENSITY] > best.get() - _MAX_DEFICIT) & ~_is_near_best_mode(builder)):
            builder.copy_rows(scratch.trial, scratch.position)
            _search_locally(builder, maximum(tolerance, _LOCATION_TOLERANCE), Detail.GRADIENT.value, max_iterations)
            status[IS_MULTIMODAL] = 1.0
        with f.emit_else():
            status[LOG_DENSITY] = -math.inf
    builder.copy_rows(scratch.trial, scratch.best_position)
    builder.assign_rows(builder.mode.remainder, lambda x: where(has_moved.get(), 0.0, x), last.remainder, row_count=d)


def linearise_at_zero(builder: ModeKernelBuilder) -> None:
    builder.assign_rows(builder.scratch.position, lambda: 0.0)
    linearise_subject(builder, builder.scratch.position, 1)


@subroutine
def find_mode(
    builder: ModeKernelBuilder,
    last_mode: Buffer,
    last_means: Buffer,
    tolerance: Expr,
    detail: Expr,
    thoroughness: Expr,
    stores_model: Expr,
    compares_masses: Index,
) -> None:
    """Search from the prediction by `last_mode`, and from all starts as `thoroughness` says.

    The best of several modes is the highest; or, if it `compares_masses`, that whose Gauss-Newton model has the largest
    integral. An objective that is this integral then has no jump where the best mode changes.

    This leaves the linearisation within `scratch.shift` of the mode, and `mode.curvature` factorised.
    """
    f, scratch, mode, d = builder.function, builder.scratch, builder.mode, builder.effect_count
    last, change_in_means = ModeRows(*builder.split_rows(last_mode, count_mode_rows(d))), builder.vectors[1]
    is_rough, is_brief = thoroughness <= Thoroughness.ROUGH.value, thoroughness == Thoroughness.BRIEF.value
    max_iterations = where(is_brief, _MAX_BRIEF_ITERATIONS, where(is_rough, _MAX_ROUGH_ITERATIONS, _MAX_ITERATIONS))
    if builder.has_frozen_weights:
        linearise_at_zero(builder)
    builder.assign_rows(change_in_means, lambda x, y: x - y, builder.prior.means, last_means)
    _predict_start(builder, last, change_in_means)
    builder.copy_rows(mode.remainder, last.remainder, d)
    min_thoroughness = where(last.status[IS_MULTIMODAL] > 0, Thoroughness.MULTIMODAL.value, Thoroughness.ALL.value)
    # A search that all the starts will follow has only to locate its mode.
    is_thorough = f.emit_value((d > 0) & (thoroughness >= min_thoroughness))
    first_tolerance = where(is_thorough, maximum(tolerance, _LOCATION_TOLERANCE), tolerance)
    first_detail = where(is_thorough, Detail.GRADIENT.value, detail)
    if builder.is_reverse_mode:
        # The other inputs have at least as many blocks as the effects, and only the last iteration needs them.
        has_many_inputs = count_blocks(builder.active_count) >= 2 * count_blocks(d)
        with f.emit_if((first_detail == Detail.MODEL.value) & has_many_inputs):
            _search_locally(builder, tolerance, _APPROACH, max_iterations)
    with f.emit_for(_MAX_REPEATS):
        _search_locally(builder, first_tolerance, first_detail, max_iterations)
        # Along a flat ridge, the new Hessian can show that the step was longer than the last one's said.
        distance = mode.status[DISTANCE]
        f.break_if(is_rough | ~(distance > first_tolerance) | (mode.status[LOG_DENSITY] == -math.inf))
        builder.copy_rows(scratch.trial, scratch.position)
    with f.emit_if(mode.status[LOG_DENSITY] == -math.inf):
        # The subject's own parameters stay as they were.
        with f.emit_for(d) as j:
            change_in_means[j] = last.effects[j] + last_means[j] - builder.prior.means[j]
        with f.emit_for(d) as j:
            scratch.trial[j] = builder.compute_dot_product(
                builder.get_row(builder.prior.inverse_factor, j), change_in_means
            )
        _search_locally(builder, first_tolerance, first_detail, max_iterations)
    mode.status[IS_MULTIMODAL] = last.status[IS_MULTIMODAL]
    # A subject that had no mode before would fail again from every start.
    has_failed = ~(mode.status[DISTANCE] < MAX_DISTANCE) & (last.status[DISTANCE] < MAX_DISTANCE) & ~is_rough
    has_failed |= (mode.status[LOG_DENSITY] == -math.inf) & ~is_brief
    with f.emit_if(is_thorough | ((d > 0) & has_failed)):
        exploration_iterations = minimum(max_iterations, _MAX_EXPLORATION_ITERATIONS)
        _search_all_starts(builder, last, tolerance, exploration_iterations, compares_masses)
        _search_locally(builder, tolerance, detail, max_iterations)
        # A second mode that has vanished here can return near the theta at which all the subjects were searched.
        was_multimodal = where(thoroughness == Thoroughness.ALL.value, 0.0, last.status[IS_MULTIMODAL])
        mode.status[IS_MULTIMODAL] = maximum(mode.status[IS_MULTIMODAL], was_multimodal)
    with f.emit_if((stores_model != 0) & (mode.status[LOG_DENSITY] > -math.inf)):
        _store_model(builder)
    with f.emit_else():
        builder.copy_rows(mode.effects, last.effects, where(mode.status[LOG_DENSITY] > -math.inf, 0, 2 + 3 * d))
