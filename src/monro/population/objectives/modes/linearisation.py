"""Compiled: the log-likelihood of one subject at one point, with its exact first and second derivatives.

The subject kernel with first derivatives has a direction in each lane. That with second derivatives, which costs three
times as much, has a pair of directions in each.
"""

from __future__ import annotations

import math

from monro.compiler import Buffer, Expr, Index, Value, is_finite, lane_any, log, minimum, where
from monro.compiler.linalg import emit_sum
from monro.kernels import SUBJECT_KERNEL_SIGNATURE
from monro.population.objectives.modes import reverse_mode
from monro.population.objectives.modes.memory import (
    ALONG_FIRST,
    ALONG_SECOND,
    BLOCK_WIDTH,
    COMPONENT_COUNT,
    MIXED,
    VALUE,
    ModeKernelBuilder,
    count_blocks,
    index_lanes,
    multiply_matrices,
    subroutine,
)

# A result of the kernel, such as the log-likelihood, followed by another: the failure flag, or a term's weight.
RESULT_PAIR_SIZE = 2 * COMPONENT_COUNT * BLOCK_WIDTH


def set_input(builder: ModeKernelBuilder, active_index: Index, value: Value, first: Value, second: Value) -> None:
    """Set an input of the subject kernel, and its derivatives along the `first` and `second` direction."""
    components = builder.scratch.inputs.lanes + builder.shared.input_indices[active_index] * COMPONENT_COUNT
    components[VALUE], components[ALONG_FIRST], components[ALONG_SECOND] = value, first, second


def run_subject_kernel(builder: ModeKernelBuilder, order: int, output: Buffer, record: Buffer | None) -> None:
    """Run the kernel whose derivatives have this `order`."""
    scratch, sizes = builder.scratch, builder.sizes
    builder.function.call_address(
        sizes.gradient_kernel if order == 1 else sizes.hessian_kernel,
        SUBJECT_KERNEL_SIGNATURE,
        event_table=builder.shared.event_table,
        subject=scratch.subject[0],
        lane_count=BLOCK_WIDTH,
        inputs=scratch.gradient_inputs if order == 1 else scratch.inputs,
        settings=builder.shared.settings + scratch.settings_offset[0],
        out=output,
        record=record or output,
        recording=int(record is not None),
        workspace=scratch.workspace,
    )


def _get_slot(builder: ModeKernelBuilder, block: Expr) -> tuple[Expr, Buffer, Buffer]:
    slot, scratch = block % builder.sizes.slot_count, builder.scratch
    return slot, scratch.outputs + slot * RESULT_PAIR_SIZE, scratch.records + slot * builder.sizes.record_size


@subroutine
def _run_block(builder: ModeKernelBuilder, block: Expr) -> None:
    f, scratch, (slot, output, record) = builder.function, builder.scratch, _get_slot(builder, block)
    with f.emit_if(scratch.slot_blocks[slot] != block):
        scratch.slot_blocks[slot] = block
        first, second = builder.shared.first_directions.lanes[block], builder.shared.second_directions.lanes[block]
        with f.emit_for(builder.active_count) as k:
            set_input(builder, k, scratch.point[k], where(first == k, 1.0, 0.0), where(second == k, 1.0, 0.0))
        run_subject_kernel(builder, 2, output, record)


def load_block(builder: ModeKernelBuilder, block: Expr) -> tuple[Buffer, Buffer]:
    """Return the kernel's output and record for `block` at `scratch.point`, which are computed unless cached."""
    _run_block(builder, block)
    return _get_slot(builder, block)[1:]


def get_term(record: Buffer, term: Index) -> Buffer:
    """Return the vectors of the components of a term's value. Those of its weight follow."""
    return (record + term * RESULT_PAIR_SIZE).lanes


def _replace_non_finite(value: Expr) -> Expr:
    return where(is_finite(value), value, 0.0)


@subroutine
def linearise_subject(builder: ModeKernelBuilder, position: Buffer, updates_weights: Index) -> None:
    """Compute the linearisation of `ScratchArrays`, without `hessian`. An invalid `log_likelihood` is -inf."""
    f, scratch, d, stride = builder.function, builder.scratch, builder.effect_count, builder.stride
    term_count, is_valid = builder.count_terms(), f.create_variable(True, shared=True)
    builder.multiply_vector(scratch.point, position, builder.prior.transposed_factor)
    builder.assign_rows(scratch.point, lambda effects, means: effects + means, scratch.point, builder.prior.means)
    with f.emit_for(builder.sizes.slot_count) as slot:
        scratch.slot_blocks[slot] = -1
    with f.emit_for(scratch.gradient_block_count[0]) as block:
        output, record = scratch.extra_output, scratch.gradient_record
        with f.emit_for(builder.active_count) as k:
            components = scratch.gradient_inputs.lanes + 2 * builder.shared.input_indices[k]
            components[0], components[1] = scratch.point[k], where(index_lanes(block) == k, 1.0, 0.0)
        run_subject_kernel(builder, 1, output, record)
        is_valid.set(is_valid.get() & ~lane_any(output.lanes[2] != 0))
        scratch.log_likelihood[0], scratch.gradient.lanes[block] = output[0], output.lanes[1]
        with f.emit_for(term_count) as term:
            value, weight = record + term * (4 * BLOCK_WIDTH), record + (2 * term + 1) * (2 * BLOCK_WIDTH)
            scratch.term_values[term] = value[0]
            builder.get_row(scratch.term_gradients, term).lanes[block] = _replace_non_finite(value.lanes[1])
            with f.emit_if(updates_weights != 0):
                scratch.term_weights[term] = weight[0] if builder.has_frozen_weights else _replace_non_finite(weight[0])
                builder.get_row(scratch.weight_gradients, term).lanes[block] = weight.lanes[1]

    weights, values = scratch.term_weights, scratch.term_values
    with f.emit_for(term_count) as term:
        precision, gradient = weights[term], builder.get_row(scratch.term_gradients, term)
        builder.assign_rows(builder.get_row(scratch.term_rows, term), lambda x: precision * x, gradient)
    row_count = minimum(builder.active_count, scratch.gradient_block_count[0] * BLOCK_WIDTH)
    builder.sum_outer_products(scratch.gauss_newton, scratch.term_gradients, scratch.term_rows, row_count)
    if builder.has_frozen_weights:
        with f.emit_if(updates_weights != 0):
            scratch.log_likelihood[1] = emit_sum(
                f, lambda j: log(where(builder.is_precision_term(j), weights[j], 1.0)), term_count
            )
        squares = emit_sum(f, lambda j: weights[j] * values[j] * values[j], term_count)
        scratch.log_likelihood[0] = (scratch.log_likelihood[1] - squares) / 2
        multiply_matrices(builder, scratch.gradient, values, 0, 1, scratch.term_rows, 1, term_count)
        builder.assign_rows(scratch.gradient, lambda x: -x, scratch.gradient)
    total = scratch.log_likelihood[0] + emit_sum(
        f, lambda j: scratch.gradient[j] + scratch.gauss_newton[j * stride + j], d
    )
    scratch.log_likelihood[0] = where(is_valid.get() & is_finite(total), scratch.log_likelihood[0], -math.inf)


@subroutine
def compute_hessian(builder: ModeKernelBuilder, pair_count: Expr) -> None:
    """Compute `scratch.hessian` for the first `pair_count` pairs at the last linearisation, and `mode.remainder`."""
    scratch, d, hessian = builder.scratch, builder.effect_count, builder.scratch.hessian
    builder.copy_rows(hessian, scratch.gauss_newton, d)
    if builder.is_reverse_mode:
        reverse_mode.fill_hessian(builder)
    else:
        _fill_hessian(builder, pair_count)
    builder.assign_rows(
        builder.mode.remainder, lambda x, y: _replace_non_finite(x - y), hessian, scratch.gauss_newton, row_count=d
    )


def _fill_hessian(builder: ModeKernelBuilder, pair_count: Expr) -> None:
    f, scratch, d, hessian = builder.function, builder.scratch, builder.effect_count, builder.scratch.hessian
    with f.emit_for(count_blocks(pair_count)) as block:
        output, record = load_block(builder, block)

        def compute_residual_curvature(term: Index) -> Expr:
            x = get_term(record, term)
            return scratch.term_weights[term] * (x[ALONG_FIRST] * x[ALONG_SECOND] + x[VALUE] * x[MIXED])

        entries = builder.vectors[0]
        if builder.has_frozen_weights:
            entries.lanes[0] = emit_sum(f, compute_residual_curvature, builder.count_terms(), shared=False)
        else:
            entries.lanes[0] = -output.lanes[MIXED]
        with f.emit_for(BLOCK_WIDTH) as lane:
            pair = block * BLOCK_WIDTH + lane
            first, second = builder.shared.first_directions[pair], builder.shared.second_directions[pair]
            builder.get_row(hessian, first)[second] = entries[lane]
            with f.emit_if(second < d):
                builder.get_row(hessian, second)[first] = entries[lane]
