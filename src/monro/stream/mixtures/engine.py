"""The steps of EM on NumPy arrays, run by a family's compiled kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monro.approximation import update_estimate
from monro.compiler import allocate_aligned_zeros
from monro.stream.buffers import FloatArray
from monro.stream.mixtures.family import Completion, MixtureFamily
from monro.stream.mixtures.kernels import (
    LANE_COUNT,
    TOTALS_LAYOUT,
    build_window_layout,
    build_workspace_layout,
    compile_family_kernels,
)
from monro.stream.mixtures.rows import WeightedRows

# Makes an E-step on all the rows, at the parameters of the given statistics.
RunPass: TypeAlias = "Callable[[FloatArray], EMIterate]"


@dataclass(frozen=True)
class EMIterate:
    """Statistics, their parameters, and the results of an E-step there. See `TOTALS_LAYOUT` for the last three."""

    family: MixtureFamily
    statistics: FloatArray
    parameters: FloatArray
    expected_statistics: FloatArray
    objective: float
    ambiguity: float
    weight_sum: float

    @cached_property
    def gradient(self) -> FloatArray:
        return self.family.compute_gradient(self.parameters, self.expected_statistics)

    @property
    def values(self) -> FloatArray:
        return self.parameters[: self.family.value_layout.size]

    def pool_rows(self, other: EMIterate) -> EMIterate:
        """Return the E-step on the rows of both, which have the same parameters."""
        weight_sum = self.weight_sum + other.weight_sum
        gain = other.weight_sum / weight_sum
        return replace(
            self,
            expected_statistics=update_estimate(self.expected_statistics, other.expected_statistics, gain),
            objective=update_estimate(self.objective, other.objective, gain),
            ambiguity=update_estimate(self.ambiguity, other.ambiguity, gain),
            weight_sum=weight_sum,
        )


class EMEngine:
    """A family's kernels with their workspace. An instance is not thread-safe."""

    def __init__(self, family: MixtureFamily) -> None:
        self.family, self._kernels = family, compile_family_kernels(family)
        self._workspace = allocate_aligned_zeros(build_workspace_layout(family).size)

    def run_m_step(self, statistics: FloatArray, is_penalised: bool = True) -> FloatArray:
        parameters = np.zeros(self.family.parameter_layout.size)
        self._kernels["m_step"](statistics=statistics, parameters=parameters, penalty_weight=is_penalised)
        return parameters

    def run_e_step(self, statistics: FloatArray, chunks: Iterable[WeightedRows]) -> EMIterate:
        """Make one pass over `chunks`, of which there is at least one, at the parameters of `statistics`."""
        parameters = self.run_m_step(statistics)

        def process_chunk(rows: WeightedRows) -> EMIterate:
            expected, totals = statistics.copy(), np.empty(TOTALS_LAYOUT.size)
            self._kernels["e_step"](
                parameters=parameters, workspace=self._workspace, rows=rows.values, weights=rows.weights,
                row_count=len(rows), expected=expected, totals=totals,
            )  # fmt: skip
            return EMIterate(self.family, statistics, parameters, expected, *totals[:3].tolist())

        return reduce(EMIterate.pool_rows, map(process_chunk, chunks))

    def bind_rows(self, rows: WeightedRows) -> RunPass:
        return lambda statistics: self.run_e_step(statistics, [rows])

    def compute_posterior(self, parameters: FloatArray, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the responsibilities (latent values, rows), and the log-densities without the base measure."""
        block_count = -(-len(rows) // LANE_COUNT)
        output = np.empty((self.family.latent_count + 1, block_count * LANE_COUNT))
        self._kernels["classify_rows"](
            parameters=parameters, rows=rows, row_count=len(rows), workspace=self._workspace, output=output,
            block_count=block_count,
        )  # fmt: skip
        return output[:-1, : len(rows)], output[-1, : len(rows)]

    def prepare_row_posterior(self, parameters: FloatArray, row: FloatArray) -> tuple[Callable[[], None], FloatArray]:
        """Return a call that classifies the current content of `row`, and its output (latent values + 1, 1)."""
        output = np.empty((self.family.latent_count + 1, LANE_COUNT))
        call = self._kernels["classify_rows"].prepare_call(
            parameters=parameters, rows=row, row_count=1, workspace=self._workspace, output=output, block_count=1
        )
        return call, output[:, :1]

    def complete_rows(self, parameters: FloatArray, rows: FloatArray, latent: int) -> Completion:
        means, covariances = np.array(rows.T, order="C"), np.zeros((self.family.second_moment_count, len(rows)))
        self._kernels["complete_rows"](
            parameters=parameters, rows=rows, workspace=self._workspace, row_count=len(rows), latent=latent,
            output_count=len(rows), means=means, corrections=np.empty(len(rows)), covariance_sums=covariances,
            covariance_weights=np.ones(len(rows)),
        )  # fmt: skip
        return Completion(means.T, covariances.T, np.isnan(rows))

    def impute_rows(self, parameters: FloatArray, rows: WeightedRows, responsibilities: FloatArray) -> FloatArray:
        """Return the values, with each missing one replaced by its mean under the row's most probable component."""
        if not rows.has_missing_values:
            return rows.values
        values, labels = rows.values.copy(), responsibilities.argmax(axis=0)
        for latent in np.unique(labels).tolist():
            values[labels == latent] = self.complete_rows(parameters, values[labels == latent], latent).means
        return values

    def match_labels(self, reference: FloatArray, statistics: FloatArray, rows: WeightedRows) -> NDArray[np.intp]:
        """Return the order for `reorder_statistics` in which `statistics` labels the rows most like `reference`."""
        left, right = (self.compute_posterior(self.run_m_step(x), rows.values)[0] for x in (reference, statistics))
        agreement = left * rows.weights @ right.T
        order = np.empty(len(agreement), np.intp)
        for _ in order:  # Greedy, so that the pairs that agree most certainly keep their labels.
            old_label, new_label = divmod(int(agreement.argmax()), len(order))
            order[old_label], agreement[old_label], agreement[:, new_label] = new_label, -1, -1
        return order

    def relabel_statistics(
        self, statistics: FloatArray, reference: FloatArray | None, rows: WeightedRows
    ) -> FloatArray:
        """Return `statistics` with the labels of `reference`, or without one in the canonical order.

        The anchors of the result are its means.
        """
        family, parameters = self.family, self.run_m_step(statistics)
        if reference is None:
            order = family.select_label_order(parameters, self.compute_posterior(parameters, rows.values)[0])
        else:
            order = self.match_labels(reference, statistics, rows)
        return family.reorder_statistics(family.centre_statistics(statistics), order)

    def run_online_steps(
        self,
        statistics: FloatArray,
        rows: WeightedRows,
        gains: FloatArray,
        means: FloatArray,
        weight_sums: FloatArray,
        **integers: int,
    ) -> None:
        """Take one step per gain. The arguments are those of the kernel `online_steps`, and are updated in place."""
        self._kernels["online_steps"](
            statistics=statistics, parameters=np.zeros(self.family.parameter_layout.size), expected=statistics.copy(),
            workspace=self._workspace, rows=rows.values, weights=rows.weights, gains=gains, means=means,
            weight_sums=weight_sums, step_count=len(gains), **integers,
        )  # fmt: skip

    def run_batch_em(self, statistics: FloatArray, rows: WeightedRows, step_count: int) -> EMIterate:
        """Batch EM is online EM with gain 1 and the same rows at every step."""
        statistics, unused_means = statistics.copy(), np.zeros(build_window_layout(self.family).size)
        self.run_online_steps(
            statistics, rows, np.ones(step_count), unused_means, np.zeros(2), batch_size=len(rows), row_stride=0,
            previous_step_count=0, averaged_row_count=0,
        )  # fmt: skip
        return self.run_e_step(statistics, [rows])

    def apply_local_step(self, statistics: FloatArray, parameters: FloatArray, step: FloatArray) -> FloatArray | None:
        """Return the statistics after `step` in local coordinates; None if that leaves the parameter space."""
        changes = self.family.compute_value_changes(parameters, step[None])[0]
        return self.family.build_statistics(parameters[: self.family.value_layout.size] + changes, statistics)
