"""The values of a stream's variables on every record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from monro.compiler import WorkerPool
from monro.data.columns import FloatArray, TableColumn
from monro.errors import ModelError
from monro.frontends.nonmem.outputs import OutputModel
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.stream import StreamProblem
from monro.kernels import EventTable, SubjectKernel, compile_subject_kernel

# The ODE solver's relative tolerance. Tables have five digits by default, and often more.
TABLE_TOLERANCE = 1e-9


class VariableEvaluator:
    """Evaluates the variables `names`. With `is_simulation`, ICALL is 4."""

    def __init__(self, problem: StreamProblem, names: Sequence[str], is_simulation: bool = False) -> None:
        self._problem, self._names, self._is_simulation = problem, list(dict.fromkeys(names)), is_simulation

    @cached_property
    def outputs(self) -> OutputModel:
        return self._problem.lower_outputs(self._names, is_simulation=self._is_simulation)

    def _build_kernel(self, draws: Mapping[str, FloatArray]) -> SubjectKernel:
        dataset, formulas = self.outputs.dataset, list(self.outputs.formulas.values())
        dataset = replace(dataset, columns={**dataset.columns, **{x: TableColumn(y) for x, y in draws.items()}})
        table = EventTable(self.outputs.model, dataset, np.arange(len(dataset)))
        return compile_subject_kernel(table, lambda *_: formulas, with_likelihood=False, lane_count=1)

    @cached_property
    def _kernel(self) -> SubjectKernel:
        return self._build_kernel({})

    def compute_variables(
        self,
        values: ParameterValues,
        etas: FloatArray,
        inputs: Mapping[str, FloatArray | float],
        workers: WorkerPool,
        draws: Mapping[str, FloatArray] | None = None,
    ) -> dict[str, FloatArray]:
        """Return name -> its value on each record, given (subjects, ETAs) `etas`.

        `inputs` has MIXNUM, MIXEST and IREP, and `draws` the columns of random numbers.
        """
        model = self.outputs.model
        known = {**inputs, **{f"THETA{number}": x for number, x in enumerate(values.theta.tolist(), 1)}}
        known |= {f"ETA{number}": column for number, column in enumerate(etas.T, 1)}
        for prefix, matrix in (("OMEGA", values.omega), ("SIGMA", values.sigma)):
            known |= {f"{prefix}{row + 1}_{column + 1}": float(x) for (row, column), x in np.ndenumerate(matrix)}
        kernel_inputs = np.empty((len(etas), len(model.parameters), 1))
        for index, parameter in enumerate(model.parameters):
            kernel_inputs[:, index, 0] = known[parameter.name]
        kernel = self._build_kernel(draws) if draws else self._kernel
        recorded = kernel.run_subjects(kernel_inputs, tolerance=TABLE_TOLERANCE, workers=workers).recorded
        return dict(zip(self.outputs.formulas, recorded[:, :, 0].T, strict=True))


def find_unavailable_variables(problem: StreamProblem, names: Sequence[str], is_simulation: bool) -> dict[str, str]:
    """Return name -> the reason, for each of `names` that cannot be evaluated."""
    with suppress(ModelError):
        problem.lower_outputs(names, is_simulation=is_simulation)
        return {}
    reasons = {}
    for name in names:
        try:
            problem.lower_outputs([name], is_simulation=is_simulation)
        except ModelError as error:
            reasons[name] = str(error)
    return reasons
