"""What all the samplers of one problem share: machine code, constant tables, scratch memory and the draw count."""

from __future__ import annotations

import threading

import numpy as np

from monro.compiler import LANE_COUNT, PointerTable, allocate_aligned_zeros, get_current_target
from monro.kernels import SubjectKernel, Tangents, compile_subject_kernel
from monro.optimisation.arrays import Array
from monro.population.problem.problem import Problem
from monro.population.sampling.buffers import CANDIDATE_COUNT, DIFFERENCE_LANES, MAX_BLOCK_COUNT, ScratchArrays
from monro.population.sampling.effect_windows import find_occasion_rows
from monro.population.sampling.entry_points import compile_occasion_sampler, compile_sampler
from monro.population.sampling.exact_gradients import may_jump
from monro.population.sampling.input_basis import find_input_basis
from monro.population.sampling.occasion_segments import find_segments

# A rank-1 lattice for 32 to 2,048 points, found one coordinate at a time by minimising the weighted P2 error.
_LATTICE_GENERATORS = (
    *(873, 327, 561, 635, 189, 107, 813, 913, 859, 609, 355, 665, 909, 201, 903, 989, 727, 373, 275, 39, 977, 9),
    *(545, 193, 225, 179, 597, 443, 499, 399, 343, 613, 693, 533, 65, 649, 523, 515, 283, 1007, 381, 351, 999, 841),
    *(173, 935, 79, 765, 593, 57, 59, 77, 245, 483, 973, 1009, 821, 731, 251, 791, 621, 811, 393, 539),
)
_MAX_DEFAULT_BLOCK_COUNT = 16
# The Jacobian's step, relative to the input's scale.
_RELATIVE_STEP = 1e-5
# The scale of an unbounded input is this many of a subject's standard errors, within these factors of its magnitude.
_SCALE_IN_ERRORS, _MIN_SCALE_RATIO, _MAX_SCALE_RATIO = 10, 1e-8, 1e4
# The noise of a one-sided difference passes for missing information, so its step is as short as a solver allows.
_ODE_STEP_FRACTION, _EXACT_STEP_FRACTION = 0.4, 0.05
# With more occasions, differences are faster than the derivative kernel, because one call serves several.
_MAX_TANGENT_OCCASIONS = 3


class SamplerRuntime:
    """Nothing here that changes has any effect on a result."""

    def __init__(self, problem: Problem) -> None:
        with problem.compilation.measure_block():
            self.problem, self.kernels = problem, compile_sampler(get_current_target())
        event_table, kernel = problem.event_table, problem.subject_kernel
        d, n = problem.parameterisation.effect_count, problem.parameterisation.active_count
        # Enough draws that resampling one block of them, for gradients at one call per input, wastes little.
        self.block_count: int = min(2 ** max(d - 1, 0).bit_length(), _MAX_DEFAULT_BLOCK_COUNT)
        self.basis = find_input_basis(event_table, problem.parameterisation)
        self.basis_order = np.concatenate([self.basis.independent, self.basis.dependent])
        self.occasion_rows = find_occasion_rows(problem)
        self.segments, occasion_addresses = find_segments(problem, self.occasion_rows), [0, 0]
        if len(self.segments):
            with problem.compilation.measure_block():
                kernels = compile_occasion_sampler(get_current_target())
            occasion_addresses = [kernels[name].address for name in ("measure_span", "draw_occasions")]
        rows, columns = problem.parameterisation.entry_rows, problem.parameterisation.entry_columns
        self.prior_starts = columns[np.searchsorted(rows, np.arange(d))]
        self._tangent_kernel: SubjectKernel | None = None
        self.may_jump = may_jump(event_table)
        self._needs_tangent_kernel = not problem.has_cheap_draws and n > 0 and not self.may_jump
        self._needs_tangent_kernel &= all(
            len(x) <= _MAX_TANGENT_OCCASIONS for x in event_table.occasion_inputs.values()
        )
        kernel_sizes = event_table.input_count, kernel.record_width, kernel.kernel.address
        self.sizes = np.array([d, n, *kernel_sizes, len(self.basis.independent), *occasion_addresses, 0], np.int64)
        repetitions = np.arange(d + 2) // len(_LATTICE_GENERATORS)
        self.lattice_generators = np.resize(_LATTICE_GENERATORS, d + 2) + 2 * repetitions
        indices, bits = np.arange(MAX_BLOCK_COUNT * LANE_COUNT), np.arange(11)[:, None]
        # Bits 1 to 3 select the mixture's component. In the second table they change between blocks, not lanes.
        exchanged = (indices ^ (indices >> 4)) & 0b1110
        indices = np.append(indices, indices ^ exchanged ^ (exchanged << 4))
        # With the bits reversed, every power of two of the first points is a lattice.
        self.lattice_points = (((indices >> bits) & 1) << (63 - bits)).sum(axis=0)
        fraction = _ODE_STEP_FRACTION if event_table.uses_ode_solver else _EXACT_STEP_FRACTION
        self.fixed_effect_step_fraction = np.array([fraction])

        parameters = problem.parameterisation.active_parameters
        self._unbounded = np.flatnonzero([p.scale == "identity" for p in parameters])
        self._magnitudes = np.array([max(abs(p.start), p.sd) or 1.0 for p in parameters])[self._unbounded]
        self._thread_local = threading.local()
        self._draw_counts: list[Array] = []

    def prepare_gradients(self) -> None:
        """Compile the derivative kernel, unless differences must count a jump or the fit is shorter than compiling."""
        if self._needs_tangent_kernel and self._tangent_kernel is None:
            with self.problem.compilation.measure_block():
                tangents = Tangents(len(self.basis.independent))
                self._tangent_kernel = compile_subject_kernel(self.problem.event_table, tangents=tangents)
            self.sizes[-1], self._thread_local = self._tangent_kernel.kernel.address, threading.local()

    def create_difference_steps(self) -> Array:
        """Return the Jacobian's steps for use before there is any information, padded by one block."""
        steps = np.full(self.problem.parameterisation.active_count + LANE_COUNT, _RELATIVE_STEP)
        steps[self._unbounded] *= self._magnitudes
        return steps

    def rescale_difference_steps(self, steps: Array, gauss_newton: Array) -> None:
        """Update `steps` in place. An unbounded input has no natural unit, so it takes one from its information."""
        if len(unbounded := self._unbounded):
            scales = _SCALE_IN_ERRORS / np.sqrt(gauss_newton[:, unbounded, unbounded].mean(axis=0) + 1e-300)
            limits = _MIN_SCALE_RATIO * self._magnitudes, _MAX_SCALE_RATIO * self._magnitudes
            steps[unbounded] = _RELATIVE_STEP * np.clip(scales, *limits)

    def register_draw_counts(self, draw_counts: Array) -> None:
        """Include a sampler's counters, (units, 2), in `count_draws`."""
        self._draw_counts.append(draw_counts)

    def count_draws(self) -> tuple[int, int]:
        """Return the number of draws so far, and of those on which the solver failed."""
        draw_count, failure_count = sum((counts.sum(axis=0) for counts in self._draw_counts), np.zeros(2))
        return int(draw_count), int(failure_count)

    def get_scratch(self) -> PointerTable:
        """Return the calling thread's working memory."""
        scratch: PointerTable | None = getattr(self._thread_local, "scratch", None)
        if scratch is None:
            scratch = self._thread_local.scratch = self._allocate_scratch()
        return scratch

    def _allocate_scratch(self) -> PointerTable:
        problem = self.problem
        d, n = problem.parameterisation.effect_count, problem.parameterisation.active_count
        row_count = int(problem.observation_counts.max())
        record_size = row_count * problem.subject_kernel.record_width
        row_size = -(-n // DIFFERENCE_LANES) * DIFFERENCE_LANES + LANE_COUNT
        tangent_size = self._tangent_kernel.tangents.component_count * LANE_COUNT if self._tangent_kernel else 0
        candidate_size = CANDIDATE_COUNT * (d + 2) * LANE_COUNT
        sizes = ScratchArrays(
            lane_inputs=problem.event_table.input_count * LANE_COUNT,
            output=(3 + 2 * row_count) * LANE_COUNT,  # The mode search reads past the last row.
            record=record_size * LANE_COUNT,
            kernel_workspace=max(x.workspace_size for x in (problem.subject_kernel, self._tangent_kernel) if x),
            tangent_inputs=problem.event_table.input_count * tangent_size,
            tangent_output=2 * tangent_size,
            summary=4,
            normals=n * LANE_COUNT,
            whitened=d * LANE_COUNT,
            draws=max(MAX_BLOCK_COUNT * d, n) * LANE_COUNT,
            log_likelihoods=MAX_BLOCK_COUNT * LANE_COUNT,
            weights=MAX_BLOCK_COUNT * LANE_COUNT,
            weighted_deviations=MAX_BLOCK_COUNT * LANE_COUNT,
            resampled=(d + 1) * LANE_COUNT,
            jacobian=record_size // 2 * row_size,
            gram_row=row_size,
            gradient=row_size,
            effect_groups=d,
            group_sizes=d,
            group_stops=d,
            baseline_densities=2 * row_count * LANE_COUNT,
            ranked_proposal=(d + 1) * d,
            candidates=candidate_size,
            candidate_densities=candidate_size,
            candidate_weights=candidate_size,
            segment_densities=(d + 2) * LANE_COUNT,
            segment_controls=(d + 2) * LANE_COUNT,
            lane_jacobian=record_size // 2 * (d + 2) * LANE_COUNT,
            lane_factor=d * d * LANE_COUNT,
        )
        return PointerTable([allocate_aligned_zeros(size + 8) for size in sizes])
