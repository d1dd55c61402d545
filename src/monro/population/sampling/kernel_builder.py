"""What every compiled function of the sampler is built from.

The code is the same for every model: sizes are read at run time, and the subject kernel is called by its address.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from monro.compiler import (
    INTS,
    LANE_COUNT,
    LANE_INDEX,
    Buffer,
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    Value,
    is_finite,
    lane_sum,
    log,
    where,
)
from monro.compiler.linalg import emit_dot_product, emit_forward_substitution, emit_sum
from monro.kernels import SUBJECT_KERNEL_SIGNATURE
from monro.population.sampling.buffers import (
    INTEGER_ARRAY_COUNT,
    LOCAL_PROPOSAL_COUNT,
    SamplerArrays,
    ScratchArrays,
    get_start_shapes,
    get_unit_shapes,
)

_UNIT_SIGNATURE: dict[str, type] = {"arrays": INTS, "scratch": INTS, "unit": int}


class SamplerKernelBuilder:
    """A function of one unit, with `arrays` already offset to that unit and its start."""

    def __init__(self, module: ModuleBuilder, name: str, signature: Mapping[str, type] | None = None) -> None:
        f = self.function = module.add_function(name, **_UNIT_SIGNATURE, **(signature or {}))
        buffers = {
            field: f.buffers["arrays"].load_buffer(index, "int" if index < INTEGER_ARRAY_COUNT else "float")
            for index, field in enumerate(SamplerArrays._fields)
        }
        self.scratch = ScratchArrays(*map(f.buffers["scratch"].load_buffer, range(len(ScratchArrays._fields))))
        sizes, self.unit = buffers["sizes"], f.scalars["unit"]
        self.effect_count, self.active_count, self.independent_count = sizes[0], sizes[1], sizes[5]
        self.input_count, self._record_width, self._kernel_address = sizes[2], sizes[3], sizes[4]
        self.span_address, self.occasion_draw_address, self.tangent_kernel_address = sizes[6], sizes[7], sizes[8]
        self.subject, start = buffers["subject_index"][self.unit], buffers["start_index"][self.unit]
        for index, shapes in (
            (start, get_start_shapes(self.effect_count, self.input_count)),
            (self.unit, get_unit_shapes(self.effect_count, self.active_count)),
        ):
            for field, shape in shapes.items():
                buffers[field] += index * math.prod(shape)
        self.arrays = SamplerArrays(**buffers)

    def call_function(self, callee: FunctionBuilder, **arguments: Value | Buffer) -> None:
        """Call another function of the sampler for the same unit."""
        f = self.function
        f.call_function(callee, arrays=f.buffers["arrays"], scratch=f.buffers["scratch"], unit=self.unit, **arguments)

    def call_address(self, address: Expr, signature: Mapping[str, type], **arguments: Value) -> None:
        """As `call_function`, for a function of another module that was built with `signature`."""
        f = self.function
        buffers = {name: f.buffers[name] for name in ("arrays", "scratch")}
        f.call_address(address, {**_UNIT_SIGNATURE, **signature}, unit=self.unit, **buffers, **arguments)

    def count_rows(self) -> Expr:
        return self.arrays.row_starts[self.subject + 1] - self.arrays.row_starts[self.subject]

    def count_row_terms(self) -> Expr:
        """Return the number of recorded pairs per row: a value, and the information about it."""
        return self._record_width // 2

    def count_information_terms(self) -> Expr:
        return self.count_rows() * self.count_row_terms()

    def count_local_proposals(self) -> Expr:
        return where(self.arrays.local_proposal_index[self.unit] < 0, 0, LOCAL_PROPOSAL_COUNT)

    def get_local_proposal(self, index: Expr) -> Buffer:
        d, row = self.effect_count, self.arrays.local_proposal_index[self.unit]
        return self.arrays.local_proposals + (row * LOCAL_PROPOSAL_COUNT + index) * (d * (d + 1))

    def get_typical_input(self, active_index: Index) -> Expr:
        return self.arrays.typical_inputs[self.arrays.input_indices[active_index]]

    def get_input(self, active_index: Index) -> Expr:
        return self.scratch.lane_inputs.lanes[self.arrays.input_indices[active_index]]

    def set_input(self, active_index: Index, value: Value) -> None:
        self.scratch.lane_inputs.lanes[self.arrays.input_indices[active_index]] = value

    def reset_inputs(self) -> None:
        """Set the subject kernel's inputs, in every lane, to those of a typical subject."""
        with self.function.emit_for(self.input_count) as index:
            self.scratch.lane_inputs.lanes[index] = self.arrays.typical_inputs[index]

    def compute_log_likelihood(self, recording: Value = 0, lane_count: Value = LANE_COUNT) -> Expr:
        """Run the subject kernel on the current inputs. A lane that fails in any way gives minus infinity.

        So do the lanes from `lane_count` on, which are skipped where the processor takes the lanes in passes.
        """
        scratch = self.scratch
        self.function.call_address(
            self._kernel_address,
            SUBJECT_KERNEL_SIGNATURE,
            event_table=self.arrays.event_table,
            subject=self.subject,
            lane_count=lane_count,
            inputs=scratch.lane_inputs,
            settings=self.arrays.settings,
            out=scratch.output,
            record=scratch.record,
            recording=recording,
            workspace=scratch.kernel_workspace,
        )
        value = scratch.output.lanes[0]
        return where(is_finite(value) & (scratch.output.lanes[1] == 0) & (lane_count > LANE_INDEX), value, -math.inf)

    def count_draws(self) -> None:
        """Add the block that was just evaluated to the unit's `draw_counts`."""
        counts = self.arrays.draw_counts
        counts[0] = counts[0] + self.function.lane_count
        counts[1] = counts[1] + lane_sum(self.scratch.output.lanes[1])

    def compute_lane_sums(self, compute_term: Callable[[Index], Value], count: Index) -> Expr:
        """Return, in each lane, the sum of `compute_term(index)` for the first `count` indices."""
        return emit_sum(self.function, compute_term, count, shared=False)

    def transform_normals(self, factor: Buffer, j: Expr) -> Expr:
        """Return coordinate j of the Cholesky `factor` times the scratch normals."""
        return emit_dot_product(self.function, factor + j * self.effect_count, self.scratch.normals.lanes, j + 1)

    def compute_prior_draw(self, j: Expr) -> Expr:
        """Return coordinate j of the draw from the prior that the scratch normals give."""
        first = self.arrays.prior_starts[j]
        row, normals = self.arrays.prior_factor + (j * self.effect_count + first), self.scratch.normals.lanes + first
        return self.get_typical_input(j) + emit_dot_product(self.function, row, normals, j + 1 - first)

    def compute_distance(self, location_scale: Buffer) -> Expr:
        """Return the squared Mahalanobis distance of the current effects from a location-scale's centre."""
        return emit_forward_substitution(
            self.function,
            location_scale + self.effect_count,
            self.scratch.whitened.lanes,
            self.effect_count,
            right_hand_side=lambda j: self.get_input(j) - location_scale[j],
        )

    def compute_prior_distance(self) -> Expr:
        """Return the squared Mahalanobis distance of the current effects from the population's centre."""
        d, deviations = self.effect_count, self.scratch.whitened.lanes
        with self.function.emit_for(d) as j:
            deviations[j] = self.get_input(j) - self.get_typical_input(j)

        def compute_row_term(j: Index) -> Expr:
            row, deviation = self.arrays.prior_precision + j * d, deviations[j]
            first = self.arrays.prior_starts[j]
            return deviation * (
                2 * emit_dot_product(self.function, row + first, deviations + first, j - first) + row[j] * deviation
            )

        return self.compute_lane_sums(compute_row_term, d)

    def log_determinant(self, factor: Buffer) -> Expr:
        """Return the logarithm of the determinant of a Cholesky `factor` (d, d)."""
        d = self.effect_count
        return emit_sum(self.function, lambda j: log(factor[j * d + j]), d, shared=factor.stride == 1)
