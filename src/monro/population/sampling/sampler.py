"""Each subject's Markov chain and adapted proposal, under one or several starts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from monro.compiler import LANE_COUNT, PointerTable
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import LikelihoodSettings
from monro.population.sampling.buffers import LOCAL_PROPOSAL_COUNT, SamplerArrays, get_start_shapes, get_unit_shapes
from monro.population.sampling.mode_search import count_report_rows
from monro.population.sampling.runtime import SamplerRuntime

_ADAPTED_ARRAYS = (
    "chain_state",
    "mode",
    "mean",
    "covariance",
    "moment_weights",
    "swept",
    "gauss_newton",
    "faded_row_counts",
    "occasion_span",
    "covered_effect_count",
)
# Results are handed over in batches of about this many numbers, so that work on them stays in the cache.
_BATCH_SIZE = 120_000
_MIN_BATCH_REPLICATES, _MIN_BATCH_REPORTS = 64, 4
# NumPy's work on the units is in slices of about a millisecond. A unit counts as its matrix's size plus an overhead.
_SLICE_SIZE, _UNIT_OVERHEAD, _MIN_SLICE_UNITS = 30_000, 40, 16

Result = TypeVar("Result")


class ChainUpdate(NamedTuple):
    """Work on every unit, in the order of the fields."""

    # Gauss-Newton steps from the mode.
    newton_steps: int = 0
    markov_steps: int = 0
    # How many of the Markov steps are preceded by a redraw of one coordinate from the prior.
    redraw_steps: int = 0
    # Multiplies the weight of the running moments at each Markov step.
    forgetting_factor: float = 1.0
    # Whether to end with a linearisation at the chain's state, which makes `swept` hold a draw of the score.
    linearises_state: bool = False


class SampleDetail(IntEnum):
    """What an importance sample returns, each level including those before it."""

    WEIGHTS = 0
    DRAWS = 1
    GRADIENTS = 2


@frozen_dataclass
class SampleBatch:
    """Independent importance samples: replicates `offsets[i]` to `offsets[i + 1]` belong to the i-th of `units`."""

    units: slice
    offsets: IntArray
    log_mean_weights: Array
    control_variates: Array  # has mean 1, and follows the weight where the conditional distribution is normal
    effective_draws: Array
    draws: Array  # (replicates, d, lanes), resampled
    gradients: Array  # (replicates, n, lanes)
    second_differences: Array  # (replicates, directions, directions)


class Sampler:
    """The mutable state of sampling. Every method that draws takes its settings and its key as arguments."""

    def __init__(
        self,
        runtime: SamplerRuntime,
        subjects: IntArray,
        thetas: Array,
        difference_steps: Array | None = None,
        has_effects_only: bool = False,
    ) -> None:
        """`thetas` has one row per start. Every chain begins at its population's centre.

        With `has_effects_only`, no other input is active: such a sampler gives weights and draws, but no derivatives.
        """
        self.runtime, self.problem, self.subjects, self.start_count = runtime, runtime.problem, subjects, len(thetas)
        self.parameterisation, event_table = runtime.problem.parameterisation, runtime.problem.event_table
        d = self.parameterisation.effect_count
        n = d if has_effects_only else self.parameterisation.active_count
        self.unit_count = len(thetas) * len(subjects)
        start_shapes, unit_shapes = get_start_shapes(d, event_table.input_count), get_unit_shapes(d, n)
        self.arrays: SamplerArrays[IntArray, Array] = SamplerArrays(
            sizes=np.concatenate([[d, n], runtime.sizes[2:]]) if has_effects_only else runtime.sizes,
            event_table=event_table.pointer_table.addresses,
            row_starts=event_table.row_starts,
            input_indices=self.parameterisation.input_indices[:n],
            basis_order=runtime.basis_order,
            occasion_rows=runtime.occasion_rows,
            segments=runtime.segments,
            prior_starts=runtime.prior_starts,
            lattice_generators=runtime.lattice_generators,
            lattice_points=runtime.lattice_points,
            subject_index=np.tile(subjects, self.start_count),
            start_index=np.repeat(np.arange(self.start_count), len(subjects)),
            stream_index=np.arange(self.unit_count),
            local_proposal_index=np.full(self.unit_count, -1),
            settings=np.zeros(1 + len(self.problem.typical_magnitudes)),
            basis_weights=runtime.basis.weights,
            local_proposals=np.zeros((0, LOCAL_PROPOSAL_COUNT, d + 1, d)),
            difference_steps=runtime.create_difference_steps() if difference_steps is None else difference_steps.copy(),
            fixed_effect_step_fraction=runtime.fixed_effect_step_fraction,
            **{name: np.zeros((self.start_count, *shape)) for name, shape in start_shapes.items()},
            **{name: np.zeros((self.unit_count, *shape)) for name, shape in unit_shapes.items()},
        )
        # Where the modes of all the subjects were last searched.
        self.mode_search_thetas: Array = np.empty(0)
        arrays, self._pointers = self.arrays, PointerTable(self.arrays)
        runtime.register_draw_counts(arrays.draw_counts)
        self._set_population(thetas)
        arrays.chain_state[:] = arrays.mode[:] = arrays.mean[:] = self.prior_means[arrays.start_index]
        arrays.swept[:, :d, :d] = -self.parameterisation.compute_covariance(thetas)[arrays.start_index]

    @property
    def theta(self) -> Array:
        """The first start's."""
        theta: Array = self.thetas[0]
        return theta

    def count_separate_samples(self) -> int:
        """Return the number of separate importance samples in one replicate of all the units; see `occasion_draws`."""
        arrays = self.arrays
        if not len(arrays.segments):
            return self.unit_count
        counts = arrays.segments[arrays.subject_index, 0, self.parameterisation.effect_count]
        return int(np.where((arrays.occasion_span > 0) & (arrays.local_proposal_index < 0), counts, 1).sum())

    def split_by_start(self, array: Array) -> Array:
        """Return a per-unit `array` with the axes (starts, subjects, ...)."""
        return array.reshape(self.start_count, len(self.subjects), *array.shape[1:])

    def copy_start(self, start_index: int = 0) -> Sampler:
        """Return an independent sampler with one start."""
        return self.select_starts(np.array([start_index]))

    def copy_to_points(self, thetas: Array, max_log_change: float = np.inf) -> Sampler:
        """For a single start: return an effects-only copy moved to each of `thetas`, with common random numbers.

        The effects compensate linearly for the other inputs, but for no more than `max_log_change` in a logarithm.
        """
        sampler = self.select_starts(np.zeros(len(thetas), np.int64), has_effects_only=True)
        sampler.arrays.stream_index[:] %= len(self.subjects)
        input_changes = self.parameterisation.compute_typical_inputs(thetas) - self.arrays.typical_inputs
        logs = [index for index, p in enumerate(self.parameterisation.model.parameters) if p.scale != "identity"]
        input_changes[:, logs] = np.clip(input_changes[:, logs], -max_log_change, max_log_change)
        sampler._shift_effects(self._compute_compensation(input_changes))
        sampler.move_with_proposals(thetas)
        return sampler

    def select_starts(self, start_indices: IntArray, has_effects_only: bool = False) -> Sampler:
        """Return an independent sampler with these starts."""
        source, thetas = self.arrays, self.thetas[start_indices]
        sampler = Sampler(self.runtime, self.subjects, thetas, source.difference_steps, has_effects_only)
        for name in _ADAPTED_ARRAYS:
            target = getattr(sampler.arrays, name)
            values = self.split_by_start(getattr(source, name)[:, *map(slice, target.shape[1:])])
            # With the default mode, NumPy would make a temporary copy.
            np.take(values, start_indices, axis=0, out=sampler.split_by_start(target), mode="wrap")
        if len(source.local_proposals):
            indices = source.local_proposal_index.reshape(self.start_count, -1)[start_indices].ravel()
            sampler.add_local_proposals(np.flatnonzero(indices >= 0), source.local_proposals[indices[indices >= 0]])
        return sampler

    def _set_population(self, thetas: Array) -> None:
        arrays, parameterisation = self.arrays, self.parameterisation
        self.thetas = thetas.reshape(self.start_count, len(parameterisation.names))
        covariance = parameterisation.compute_covariance(self.thetas)
        arrays.typical_inputs[:] = parameterisation.compute_typical_inputs(self.thetas)
        arrays.prior_factor[:] = np.linalg.cholesky(covariance)
        # A direct inverse of a nearly singular matrix is too inconsistent with its factor to give a density.
        inverse_factor = np.linalg.inv(arrays.prior_factor)
        arrays.prior_precision[:] = inverse_factor.mT @ inverse_factor
        self.prior_means = arrays.typical_inputs[:, parameterisation.input_indices[: parameterisation.effect_count]]

    def move_population(self, thetas: Array) -> None:
        """Change theta, and shift the effects to compensate for the change in fixed-effect-only parameters."""
        previous_inputs = self.arrays.typical_inputs.copy()
        self._set_population(thetas)
        self._shift_effects(self._compute_compensation(self.arrays.typical_inputs - previous_inputs))

    def compensate_covariates(self, input_changes: Array) -> None:
        """Shift the effects for a change in the covariates that acts as `input_changes` (units, n) would."""
        arrays, d = self.arrays, self.parameterisation.effect_count
        self._shift_effects((arrays.swept[:, :d, :d] @ arrays.gauss_newton[:, :d] @ input_changes[:, :, None])[:, :, 0])

    def _compute_compensation(self, input_changes: Array) -> Array:
        """Return each unit's shift in its effects, for a row of changes in the kernel's inputs per start."""
        d = self.parameterisation.effect_count
        changes = input_changes[:, None, self.arrays.input_indices[d:], None]
        shifts: Array = -(self.split_by_start(self.arrays.swept)[:, :, :d, d:-1] @ changes)
        return shifts.reshape(len(changes) * len(self.subjects), d)

    def move_with_proposals(self, thetas: Array) -> None:
        """As `move_population`, with each proposal also following the prior as far as its data allow."""
        arrays, d = self.arrays, self.parameterisation.effect_count
        old_means, old_precision = self.prior_means[:, None], arrays.prior_precision.copy()
        self.move_population(thetas)
        means, precisions = self.split_by_start(arrays.mean), np.array([old_precision, arrays.prior_precision])
        gradients = (self.prior_means[:, None] - means) @ arrays.prior_precision - (old_means - means) @ old_precision
        shifts = gradients.reshape(self.unit_count, d)

        def move_units(units: slice) -> None:
            unit_precisions = arrays.gauss_newton[units, :d, :d] + precisions[:, arrays.start_index[units]]
            old_factor, factor = np.linalg.cholesky(unit_precisions * (1 + 1e-12 * np.eye(d)))
            inverse_factor, mean = np.linalg.inv(factor), arrays.mean[units]
            # This takes the old Gauss-Newton covariance to the new one, also where a nearly singular prior has rotated.
            transform, covariance = inverse_factor.mT @ old_factor.mT, inverse_factor.mT @ inverse_factor
            for positions in (arrays.chain_state[units], arrays.mode[units]):
                positions[:] = mean + (transform @ (positions - mean)[:, :, None])[:, :, 0]
            shifts[units] = (covariance @ shifts[units, :, None])[:, :, 0]
            arrays.covariance[units] = transform @ arrays.covariance[units] @ transform.mT
            arrays.swept[units, :d, :d] = -covariance

        self.map_units(move_units)
        self._shift_effects(shifts)

    def map_units(self, function: Callable[[slice], Result]) -> list[Result]:
        """Return `function` of consecutive slices of the units, which it receives on several threads."""
        size = max(_SLICE_SIZE // (_UNIT_OVERHEAD + self.arrays.swept.shape[1] ** 2), _MIN_SLICE_UNITS)
        slices = [slice(first, first + size) for first in range(0, max(self.unit_count, 1), size)]
        return list(self.problem.workers.map_items(function, slices))

    def _shift_effects(self, shifts: Array) -> None:
        self.arrays.mode[:] += shifts
        self.shift_proposals(shifts)

    def shift_proposals(self, shifts: Array) -> None:
        """Move each unit's chain and proposals by its row of `shifts`."""
        arrays = self.arrays
        for positions in (arrays.chain_state, arrays.mean):
            positions += shifts
        if len(arrays.local_proposals):
            units = np.flatnonzero(arrays.local_proposal_index >= 0)
            arrays.local_proposals[arrays.local_proposal_index[units], :, 0] += shifts[units, None]

    def rescale_difference_steps(self) -> None:
        self.runtime.rescale_difference_steps(self.arrays.difference_steps, self.arrays.gauss_newton)

    def discount_history(self) -> None:
        """Keep the running moments as a proposal, but give them the weight of two blocks at most."""
        np.minimum(self.arrays.moment_weights[:, 0], 2, out=self.arrays.moment_weights[:, 0])

    def add_local_proposals(self, units: IntArray, local_proposals: Array) -> None:
        """Give `units` these local proposals, in place of any that they have."""
        arrays = self.arrays
        arrays.local_proposal_index[units] = len(arrays.local_proposals) + np.arange(len(units))
        self.arrays = arrays._replace(local_proposals=np.concatenate([arrays.local_proposals, local_proposals]))
        self._pointers = PointerTable(self.arrays)

    def advance_chains(self, update: ChainUpdate, settings: LikelihoodSettings, key: RandomKey) -> None:
        cost_key = update._replace(forgetting_factor=0)
        self._run_kernel("advance_chains", range(self.unit_count), settings, key, cost_key, **update._asdict())

    def plan_importance_samples(
        self,
        replicate_counts: IntArray,
        block_count: int,
        detail: SampleDetail,
        settings: LikelihoodSettings,
        key: RandomKey,
        directions: Array | None = None,
        difference_interval: int = 0,
        is_final: bool = False,
    ) -> list[Callable[[], SampleBatch]]:
        """Return a function for each batch of units, which draws their samples and adapts their proposals.

        A unit gets `replicate_counts[unit]` samples of `block_count` blocks. The functions may run on separate threads.
        Every `difference_interval`-th replicate also takes second differences along `directions` (units, count, n).
        With `is_final`, the sampler will not be used again, so each unit's last replicate adapts nothing.
        """
        d, n = self.parameterisation.effect_count, self.parameterisation.active_count
        if detail == SampleDetail.GRADIENTS:
            self.runtime.prepare_gradients()
        replicate_size = 3 + LANE_COUNT * (d + n) * (detail > SampleDetail.WEIGHTS)
        replicate_size += len(self.parameterisation.distinct_moments) ** 2 * (directions is not None)
        direction_count = 0 if directions is None else directions.shape[1]
        ends = np.cumsum(replicate_counts)
        batch_ends = np.arange(0, ends[-1], max(_BATCH_SIZE // replicate_size, _MIN_BATCH_REPLICATES))[1:]

        def draw_batch(first: int, stop: int) -> SampleBatch:
            offsets = np.zeros(stop - first + 1, np.int64)
            np.cumsum(replicate_counts[first:stop], out=offsets[1:])
            count = int(offsets[-1])
            summaries, samples = np.empty((count, 3)), np.empty((count if detail else 0, d + n, LANE_COUNT))
            differences = np.zeros((count if difference_interval else 0, direction_count, direction_count))
            self._run_kernel(
                "draw_importance_samples",
                range(first, stop),
                settings,
                key,
                (block_count, detail, difference_interval, (count // (stop - first)).bit_length()),
                block_count=block_count,
                detail=detail,
                difference_interval=difference_interval,
                direction_count=direction_count,
                is_final=is_final,
                first_unit=first,
                offsets=offsets,
                summaries=summaries,
                samples=samples,
                directions=differences if directions is None else directions[first:stop],
                second_differences=differences,
            )
            log_weights, controls, effective_draws = summaries.T
            draws, gradients = samples[:, :d], samples[:, d:]
            return SampleBatch(
                slice(first, stop), offsets, log_weights, controls, effective_draws, draws, gradients, differences
            )

        limits = sorted({0, *np.searchsorted(ends, batch_ends, "right").tolist(), len(ends)})
        return [partial(draw_batch, first, stop) for first, stop in pairwise(limits)]

    def draw_weighted_samples(
        self, units: range, block_count: int, settings: LikelihoodSettings, key: RandomKey
    ) -> tuple[Array, Array]:
        """Return (units, d + 1, draws), the draws and then their weights, which sum to 1; and the log mean weights.

        No proposal adapts, so threads may call this for separate `units`.
        """
        samples = np.empty((len(units), self.parameterisation.effect_count + 1, block_count * LANE_COUNT))
        log_means = np.empty(len(units))
        self._run_kernel(
            "draw_weighted_samples", units, settings, key, block_count,
            block_count=block_count, first_unit=units.start, samples=samples, log_mean_weights=log_means,
        )  # fmt: skip
        return samples, log_means

    def search_modes(
        self, is_selected: Mask, settings: LikelihoodSettings, key: RandomKey
    ) -> Iterator[tuple[IntArray, Array]]:
        """Yield batches of the selected units, with their reports (units, rows, lanes); see `mode_search`."""
        row_count, flags = count_report_rows(self.parameterisation.effect_count), is_selected.astype(np.int64)
        batch_size = max(_BATCH_SIZE // (row_count * LANE_COUNT), _MIN_BATCH_REPORTS)
        for first in range(0, len(is_selected), batch_size):
            mask = is_selected[first : first + batch_size]
            if mask.any():
                units, reports = range(first, first + len(mask)), np.empty((len(mask), row_count, LANE_COUNT))
                cost_key = int(mask.sum()).bit_length()
                self._run_kernel(
                    "search_modes", units, settings, key, cost_key, first_unit=first, is_selected=flags, reports=reports
                )
                yield first + np.flatnonzero(mask), reports[mask]

    def _run_kernel(
        self,
        name: str,
        units: range,
        settings: LikelihoodSettings,
        key: RandomKey,
        cost_key: Hashable,
        **arguments: float | Array | IntArray,
    ) -> None:
        self.arrays.settings[0] = settings.ode_tolerance
        self.arrays.settings[1:] = settings.sd_floor * self.problem.typical_magnitudes
        kernel, get_scratch = self.runtime.kernels[name], self.runtime.get_scratch

        def process_chunk(first: int, stop: int) -> None:
            first, stop = units.start + first, units.start + stop
            kernel(first=first, stop=stop, arrays=self._pointers, scratch=get_scratch(), key=key.bits, **arguments)

        self.problem.workers.run_chunks(process_chunk, len(units), (name, cost_key))


def initialise_sampler(
    runtime: SamplerRuntime,
    subjects: IntArray,
    theta: Array,
    settings: LikelihoodSettings,
    key: RandomKey,
    difference_steps: Array | None = None,
) -> Sampler:
    """Return new chains, brought from the population's centre to their subjects' conditional distributions."""
    sampler = Sampler(runtime, subjects, theta[None], difference_steps)
    sampler.advance_chains(ChainUpdate(0, 2, 1, forgetting_factor=0.0), settings, key.derive_key("prior"))
    sampler.advance_chains(ChainUpdate(3, 1, 1, forgetting_factor=0.0), settings, key.derive_key("mode"))
    sampler.rescale_difference_steps()
    sampler.advance_chains(ChainUpdate(1, 2, 1, forgetting_factor=0.3), settings, key.derive_key("moments"))
    return sampler
