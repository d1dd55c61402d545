"""Runs the kernel of a `RowModel` on one table."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from monro.compiler import get_current_target
from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.closed_form.kernel_builder import Detail, compile_kernel, list_coordinate_inputs
from monro.population.objectives.closed_form.row_model import RowModel
from monro.population.objectives.closed_form.table import LANE_COUNT, LaneTable
from monro.population.problem.problem import Problem

# Fewer rows per lane take less time than it does to share them out.
_MIN_THREADED_ROWS = 1000


class Totals(NamedTuple):
    """Sums over the subjects, in the kernel's coordinates. The log-likelihood lacks its constant."""

    log_likelihood: Array
    score: Array
    # The scoring and the observed information.
    information: Array


class Evaluator:
    """A point is the `inputs` of `Parameterisation.compute_typical_inputs`, and a `factor` of the covariance matrix.

    `entries` (count, 2) has the row and the column of each entry of that matrix's lower triangle that may not be 0.
    """

    def __init__(self, problem: Problem, model: RowModel, entries: IntArray, table: LaneTable) -> None:
        self.entries = entries
        with problem.compilation.measure_block():
            kernel, fixed_size, size_per_row = compile_kernel(model, len(self.entries), get_current_target())
        self.model, self._workers, self._unit_count = model, problem.workers, table.unit_count
        self.coordinate_inputs = np.array(list_coordinate_inputs(model), np.int64)
        self.coordinate_count = len(self.coordinate_inputs) + len(self.entries)
        group_starts, self._group_weights = table.divide_blocks()
        self._row_count = table.values.shape[1]
        self._workspace_size = (1 + fixed_size + size_per_row * (table.max_row_count + len(model.slopes))) * LANE_COUNT
        self._kernel = kernel.bind_arguments(
            values=table.values,
            row_count=self._row_count,
            block_starts=table.block_starts,
            group_starts=group_starts,
            units=table.units,
            entries=self.entries,
        )

    def compute_total_values(self, inputs: Array, factors: Array) -> Array:
        """Return the sum of the log-likelihoods at each of several points."""
        return self._run_kernel(Detail.VALUES, inputs, factors, 1, 0)[0][:, 0]

    def compute_values(self, inputs: Array, factor: Array) -> Array:
        """Return each unit's log-likelihood."""
        return self._run_kernel(Detail.VALUES, inputs, factor, 1, 1)[1][:, 0]

    def compute_totals(self, inputs: Array, factors: Array) -> Totals:
        """Return the sums at one point or several."""
        return self._compute_derivatives(inputs, factors, 0)[0]

    def compute_derivatives(self, inputs: Array, factor: Array) -> tuple[Totals, Array, Array]:
        """Return the sums, each unit's log-likelihood, and each unit's score."""
        totals, results = self._compute_derivatives(inputs, factor, 1 + self.coordinate_count)
        return totals, results[:, 0], results[:, 1:]

    def _compute_derivatives(self, inputs: Array, factors: Array, result_width: int) -> tuple[Totals, Array]:
        size = self.coordinate_count
        totals, results = self._run_kernel(
            Detail.DERIVATIVES, inputs, factors, 1 + size + 2 * size * size, result_width
        )
        information = totals[..., 1 + size :].reshape(*inputs.shape[:-1], 2, size, size)
        return Totals(totals[..., 0], totals[..., 1 : 1 + size], information), results

    def compute_conditionals(self, inputs: Array, factor: Array) -> tuple[Array, Array, Array]:
        """Return each unit's conditional mean and covariance, and `Conditionals.input_information`."""
        d, input_count = len(factor), len(self.model.layout.active_inputs)
        totals, results = self._run_kernel(Detail.CONDITIONALS, inputs, factor, 1 + input_count, 1 + d + d * d)
        return results[:, 1 : 1 + d], results[:, 1 + d :].reshape(len(results), d, d), totals[1:]

    def _run_kernel(
        self, detail: Detail, inputs: Array, factors: Array, total_width: int, result_width: int
    ) -> tuple[Array, Array]:
        point_count, group_count = math.prod(inputs.shape[:-1]), len(self._group_weights)
        totals = np.empty((group_count, *inputs.shape[:-1], total_width))
        results = np.empty((self._unit_count + 1, result_width))
        inputs, factors = np.ascontiguousarray(inputs[..., : len(self.model.inputs)]), np.ascontiguousarray(factors)

        def run_tasks(first: int, stop: int) -> None:
            self._kernel(
                detail=detail,
                point_count=point_count,
                first=first,
                stop=stop,
                inputs=inputs,
                factors=factors,
                totals=totals,
                total_width=total_width,
                results=results,
                result_width=result_width,
                workspace=np.empty(self._workspace_size),
            )

        if point_count * self._row_count < _MIN_THREADED_ROWS:
            run_tasks(0, point_count * group_count)
        else:
            self._workers.run_chunks(run_tasks, point_count * group_count, (id(self._kernel), detail))
        return totals[0] if group_count == 1 else (totals.T * self._group_weights).T.sum(axis=0), results[:-1]
