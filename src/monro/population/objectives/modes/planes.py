"""Compiled: the Newton step, with a bundle of tangent planes where the log-likelihood is not smooth.

A lag time or an infusion's end that passes a sample makes a kink, and a mode can be on it. There each side's Newton
step crosses to the other. The step for the minimum of both sides' quadratic models goes to the kink, and along it.
This is the bundle Newton method of Luksan and Vlcek. A *plane* is a point that the search has evaluated.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from monro.compiler import Buffer, Expr, Index, maximum, minimum, sqrt, where
from monro.compiler.linalg import emit_sum
from monro.population.objectives.modes.memory import (
    DISTANCE,
    PLANE_COUNT,
    ModeKernelBuilder,
    subroutine,
    substitute_backward,
    substitute_forward,
)

# A plane is raised by this times its squared distance, so that a step to a kink that it predicts crosses that kink.
_LOCALITY_PENALTY = 0.1
_MAX_EXCHANGES = 60


class PlaneRows(NamedTuple):
    """One plane. The last two rows are for `scratch.position`, by the Hessian of `mode.curvature`."""

    scalars: Buffer  # Indexed by the constants below.
    position: Buffer
    gradient: Buffer
    moved_gradient: Buffer
    whitened_step: Buffer  # The plane's Newton step, times the transpose of `scratch.factor`.


# The log-likelihood; at `scratch.position`, the plane's height above it and its distance in conditional SDs; and the
# plane's weight in the step.
LOG_LIKELIHOOD, GAP, PLANE_DISTANCE, WEIGHT = range(4)
PLANE_ROW_COUNT = len(PlaneRows._fields)


def get_plane(builder: ModeKernelBuilder, index: Index) -> PlaneRows:
    first_row = builder.get_row(builder.scratch.planes, index * PLANE_ROW_COUNT)
    return PlaneRows(*builder.split_rows(first_row, (1,) * PLANE_ROW_COUNT))


def compute_weighted_mean(builder: ModeKernelBuilder, scalar_index: int, plane_count: Expr) -> Expr:
    def compute_term(index: Index) -> Expr:
        scalars = get_plane(builder, index).scalars
        return where(scalars[WEIGHT] > 0, scalars[WEIGHT] * scalars[scalar_index], 0.0)

    return emit_sum(builder.function, compute_term, plane_count)


def add_plane(builder: ModeKernelBuilder, plane_count: Expr, current: Expr) -> Expr:
    """Store the linearisation at `scratch.trial`, and return its index. It may replace any plane but the `current`."""
    f, scratch = builder.function, builder.scratch
    selected, max_priority = f.create_variable(plane_count, shared=True), f.create_variable(-math.inf, shared=True)
    with f.emit_if(plane_count == PLANE_COUNT), f.emit_for(PLANE_COUNT) as index:
        scalars = get_plane(builder, index).scalars
        priority = where(scalars[WEIGHT] > 0, -scalars[WEIGHT], scalars[PLANE_DISTANCE])
        with f.emit_if((index != current) & ~(priority <= max_priority.get())):
            selected.set(index)
            max_priority.set(priority)
    plane = get_plane(builder, plane_index := selected.get())
    plane.scalars[LOG_LIKELIHOOD], plane.scalars[PLANE_DISTANCE] = scratch.log_likelihood[0], 0.0
    builder.copy_rows(plane.position, scratch.trial)
    builder.copy_rows(plane.gradient, scratch.gradient)
    return plane_index


def _move_plane(builder: ModeKernelBuilder, plane: PlaneRows, current: Expr) -> None:
    """Compute the plane's rows and scalars for `scratch.position`."""
    position, (difference, shift, change, _) = builder.scratch.position, builder.vectors
    builder.assign_rows(difference, lambda x, y: x - y, position, plane.position)
    builder.multiply_vector(shift, difference, builder.prior.transposed_factor)
    builder.multiply_vector(change, shift, builder.mode.curvature)
    builder.assign_rows(plane.moved_gradient, lambda x, y: x - y, plane.gradient, change)
    curvature = builder.compute_dot_product(shift, change)
    squared_distance = abs(curvature + builder.compute_dot_product(difference, difference))
    gap = plane.scalars[LOG_LIKELIHOOD] - get_plane(builder, current).scalars[LOG_LIKELIHOOD]
    gap += builder.compute_dot_product(plane.gradient, shift) - curvature / 2
    plane.scalars[GAP] = abs(gap) + _LOCALITY_PENALTY * squared_distance
    plane.scalars[PLANE_DISTANCE] = sqrt(squared_distance)
    builder.multiply_vector(plane.whitened_step, plane.moved_gradient, builder.prior.factor)
    builder.assign_rows(plane.whitened_step, lambda x, y: x - y, plane.whitened_step, position)
    substitute_forward(builder, plane.whitened_step)


def _solve_dual_problem(builder: ModeKernelBuilder, plane_count: Expr) -> None:
    """Minimise |step|² / 2 plus the mean gap over the weights, by exchanges between the two most unequal planes."""
    f, step, difference = builder.function, builder.scratch.step, builder.vectors[0]
    with f.emit_for(_MAX_EXCHANGES):
        receiver, donor = f.create_variable(0, shared=True), f.create_variable(0, shared=True)
        lowest, highest = f.create_variable(math.inf, shared=True), f.create_variable(-math.inf, shared=True)
        with f.emit_for(plane_count) as index:
            plane = get_plane(builder, index)
            slope = builder.compute_dot_product(plane.whitened_step, step) + plane.scalars[GAP]
            with f.emit_if(slope < lowest.get()):
                receiver.set(index)
                lowest.set(slope)
            with f.emit_if((plane.scalars[WEIGHT] > 0) & (slope > highest.get())):
                donor.set(index)
                highest.set(slope)
        excess = highest.get() - lowest.get()
        f.break_if(~(excess > 1e-15 + 1e-6 * builder.compute_dot_product(step, step)))
        source, target = get_plane(builder, donor.get()), get_plane(builder, receiver.get())
        builder.assign_rows(difference, lambda x, y: x - y, target.whitened_step, source.whitened_step)
        squared_length = maximum(builder.compute_dot_product(difference, difference), 1e-300)
        amount = minimum(excess / squared_length, source.scalars[WEIGHT])
        source.scalars[WEIGHT] -= amount
        target.scalars[WEIGHT] += amount
        builder.assign_rows(step, lambda x, y: x + amount * y, step, difference)


@subroutine
def compute_step(builder: ModeKernelBuilder, current: Expr, plane_count: Expr, uses_bundle: Index) -> None:
    """Write the Newton step from the `current` plane to `scratch.step`, and its length to `mode.status`."""
    f, step = builder.function, builder.scratch.step
    with f.emit_for(plane_count) as index:
        plane = get_plane(builder, index)
        plane.scalars[WEIGHT] = where(index == current, 1.0, 0.0)
        # Without the bundle, this is the plane's age, so that the oldest is replaced.
        plane.scalars[PLANE_DISTANCE] += 1
        with f.emit_if((index == current) | (uses_bundle != 0)):
            _move_plane(builder, plane, current)
    builder.copy_rows(step, get_plane(builder, current).whitened_step)
    with f.emit_if(uses_bundle != 0):
        _solve_dual_problem(builder, plane_count)
    builder.mode.status[DISTANCE] = sqrt(builder.compute_dot_product(step, step))
    substitute_backward(builder, step)


def find_dominant_plane(builder: ModeKernelBuilder, plane_count: Expr) -> Expr:
    """Return a plane on the side of a kink that has the most weight: that whose own step is the shortest."""
    f = builder.function
    dominant, shortest = f.create_variable(0, shared=True), f.create_variable(math.inf, shared=True)
    with f.emit_for(plane_count) as index:
        plane = get_plane(builder, index)
        squared_length = builder.compute_dot_product(plane.whitened_step, plane.whitened_step)
        with f.emit_if((plane.scalars[WEIGHT] > 0) & (squared_length < shortest.get())):
            dominant.set(index)
            shortest.set(squared_length)
    return dominant.get()


def combine_planes(builder: ModeKernelBuilder, plane_count: Expr, stiffness: Expr) -> None:
    """Write the planes' weighted mean gradient to `scratch.mode_gradient`, and their kinks to `scratch.matrices`.

    A kink is a curvature of `stiffness` times the gradients' covariance, which keeps the mode on it as theta changes.
    """
    f, d, mean, kinks = builder.function, builder.effect_count, builder.scratch.mode_gradient, builder.scratch.matrices
    builder.assign_rows(mean, lambda: 0.0)
    builder.assign_rows(kinks, lambda: 0.0, row_count=d)
    with f.emit_for(plane_count) as index:
        plane = get_plane(builder, index)
        with f.emit_if((weight := plane.scalars[WEIGHT]) > 0):
            builder.assign_rows(mean, lambda x, y: x + weight * y, mean, plane.moved_gradient)
    with f.emit_for(plane_count) as index:
        plane, deviation = get_plane(builder, index), builder.vectors[0]
        with f.emit_if(((weight := plane.scalars[WEIGHT]) > 0) & (weight < 1)):
            builder.assign_rows(deviation, lambda x, y: x - y, plane.moved_gradient, mean)
            with f.emit_for(d) as j:
                row, factor = builder.get_row(kinks, j), stiffness * weight * deviation[j]
                builder.assign_rows(row, lambda x, y: x + factor * y, row, deviation)
