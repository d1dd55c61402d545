"""Compiled: one subject's second derivatives in reverse mode. A lane has one direction, and gets all active inputs.

The cost of a block is independent of the number of inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from monro.compiler import (
    FLOATS,
    LANE_INDEX,
    Buffer,
    Expr,
    Index,
    Value,
    is_finite,
    minimum,
    where,
)
from monro.kernels import SUBJECT_KERNEL_SIGNATURE
from monro.population.objectives.modes.memory import BLOCK_WIDTH, ModeKernelBuilder, count_blocks, index_lanes

# A reverse block costs one block of pairs, and one more for this many states, whose records leave the CPU's cache.
_STATES_PER_BLOCK_COST = 4


def prefers_reverse_mode(effect_count: int, active_count: int, state_count: int, differentiates_hessian: bool) -> bool:
    """Compare the costs of one subject's scores. Differences of Hessians are also more accurate in reverse mode."""
    d, n = effect_count, active_count
    reverse_cost = 2 * count_blocks(d) * (1 + state_count / _STATES_PER_BLOCK_COST)
    return d > 0 and (differentiates_hessian or count_blocks(d * n - d * (d - 1) // 2) > reverse_cost)


def _run_block(
    builder: ModeKernelBuilder,
    lane_count: Expr,
    compute_input: Callable[[Expr], tuple[Value, Value]],
    likelihood_seed: Callable[[Buffer], Value] | None,
    term_seed: Callable[[Expr], tuple[Value, Value]] | None,
) -> None:
    """Leave in `scratch.inputs` the gradient of a weighted sum of results, and its derivative in each lane's direction.

    Lanes beyond `lane_count` may be left 0. `compute_input` gives an active input and its direction. The weight of the
    log-likelihood is `likelihood_seed` of the kernel's output; `term_seed` gives that of a term, with its derivative.
    """
    f, scratch, sizes = builder.function, builder.scratch, builder.sizes
    inputs, output, record = scratch.inputs.lanes, scratch.extra_output.lanes, scratch.gradient_record.lanes
    with f.emit_for(2 * sizes.input_count) as index:
        inputs[index] = scratch.gradient_inputs.lanes[index]
    with f.emit_for(builder.active_count) as k:
        row = inputs + 2 * builder.shared.input_indices[k]
        row[0], row[1] = compute_input(k)
    f.call_address(
        sizes.hessian_kernel,
        SUBJECT_KERNEL_SIGNATURE,
        event_table=builder.shared.event_table,
        subject=scratch.subject[0],
        lane_count=lane_count,
        inputs=inputs,
        settings=builder.shared.settings + scratch.settings_offset[0],
        out=output,
        record=record,
        recording=int(term_seed is not None),
        workspace=scratch.adjoint_memory,
    )
    output[0] = likelihood_seed(output) if likelihood_seed else 0.0
    output[1] = output[2] = output[3] = 0.0
    if term_seed:
        with f.emit_for(builder.count_terms()) as term:
            row = record + 4 * term
            row[0], row[1], row[2], row[3] = *term_seed(term), 0.0, 0.0
    with f.emit_for(2 * sizes.input_count) as index:
        inputs[index] = 0.0
    f.call_address(sizes.reverse_kernel, {"memory": FLOATS}, memory=scratch.adjoint_memory)


def _get_result(builder: ModeKernelBuilder, active_index: Index) -> Buffer:
    """Return each lane's second derivative in its direction and an active input, after a block."""
    return builder.scratch.inputs + (2 * builder.shared.input_indices[active_index] + 1) * BLOCK_WIDTH


def _select_effects(builder: ModeKernelBuilder, block: Expr) -> Callable[[Expr], tuple[Value, Value]]:
    is_effect = index_lanes(block) < builder.effect_count
    return lambda k: (builder.scratch.point[k], where(is_effect & (index_lanes(block) == k), 1.0, 0.0))


def fill_hessian(builder: ModeKernelBuilder) -> None:
    """Write `scratch.hessian`, for all the active inputs, at the last linearisation."""
    f, scratch, d, hessian = builder.function, builder.scratch, builder.effect_count, builder.scratch.hessian
    with f.emit_for(count_blocks(d)) as block:

        def weight_residual(term: Expr) -> tuple[Value, Value]:
            weight, gradient = scratch.term_weights[term], builder.get_row(scratch.term_gradients, term)
            return weight * scratch.term_values[term], weight * gradient.lanes[block]

        seeds = (None, weight_residual) if builder.has_frozen_weights else (lambda _: -1.0, None)
        _run_block(builder, d - block * BLOCK_WIDTH, _select_effects(builder, block), *seeds)
        with f.emit_for(builder.active_count) as k, f.emit_for(minimum(d - block * BLOCK_WIDTH, BLOCK_WIDTH)) as lane:
            builder.get_row(hessian, block * BLOCK_WIDTH + lane)[k] = _get_result(builder, k)[lane]
    # Each lane has its own solver steps.
    with f.emit_for(d) as j, f.emit_for(j) as k:
        lower, upper = builder.get_row(hessian, j) + k, builder.get_row(hessian, k) + j
        lower[0] = upper[0] = (lower[0] + upper[0]) / 2


def add_term_curvatures(builder: ModeKernelBuilder, gradient: Buffer) -> None:
    """Add to `gradient` the sum of each term's Hessian times that term's row of `scratch.term_rows`."""
    f, scratch = builder.function, builder.scratch
    with f.emit_for(count_blocks(builder.effect_count)) as block:

        def select_coefficients(term: Expr) -> tuple[Value, Value]:
            return builder.get_row(scratch.term_rows, term).lanes[block], 0.0

        lane_count = builder.effect_count - block * BLOCK_WIDTH
        _run_block(builder, lane_count, _select_effects(builder, block), None, select_coefficients)
        with f.emit_for(builder.active_count) as k, f.emit_for(BLOCK_WIDTH) as lane:
            gradient[k] += _get_result(builder, k)[lane]


def multiply_shifted_hessians(builder: ModeKernelBuilder, out: Buffer, axes: Buffer, axis: Expr, step: Expr) -> None:
    """Write two rows: H c at the point + and - `step` c, for the column c of `axes`; inf where the likelihood fails.

    Call this for each `axis` in order, since one block serves several.
    """
    f, d, first_lane = builder.function, builder.effect_count, 2 * axis % BLOCK_WIDTH

    def compute_input(k: Expr) -> tuple[Value, Value]:
        columns = minimum(axis + (LANE_INDEX >> 1), d - 1)
        direction = where(k < d, builder.get_row(axes, minimum(k, d - 1))[columns], 0.0)
        return builder.scratch.point[k] + where((LANE_INDEX & 1) == 0, step, -step) * direction, direction

    with f.emit_if(first_lane == 0):
        _run_block(
            builder, 2 * (d - axis), compute_input, lambda output: where(is_finite(output[0]), -1.0, math.nan), None
        )
    builder.assign_rows(out, lambda: 0.0, row_count=2)
    with f.emit_for(2) as side, f.emit_for(builder.active_count) as k:
        product = _get_result(builder, k)[first_lane + side]
        builder.get_row(out, side)[k] = where(is_finite(product), product, math.inf)
