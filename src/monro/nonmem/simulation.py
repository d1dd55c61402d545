"""The $SIMULATION step. The random numbers are monro's, and so differ from NONMEM's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monro.compiler import WorkerPool
from monro.data.columns import FloatArray, IntArray, find_run_starts
from monro.frontends.nonmem.autocorrelation import name_rate
from monro.frontends.nonmem.lowering import analyse_flow
from monro.frontends.nonmem.observations import validate_autocorrelation
from monro.frontends.nonmem.outputs import SIMULATED_DV
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.stream import StreamProblem
from monro.nonmem.variables import VariableEvaluator
from monro.population.simulation.generators import create_generator


@dataclass(frozen=True, eq=False)
class SimulatedStudy:
    items: dict[str, FloatArray]  # The data items that have changed, by label.
    variables: dict[str, FloatArray]  # With PRED, if it was requested.


class StudySimulator:
    """Simulates the problem with `index` in its stream, and records the variables `names`."""

    def __init__(self, problem: StreamProblem, index: int, names: Sequence[str]) -> None:
        specification, self._records = problem.specification, problem.records
        assert specification.simulation
        self._problem, self._index, self._request = problem, index, specification.simulation
        self._labels = [label for label in specification.layout.labels if label in specification.assigned_names]
        self._has_pred = "PRED" in names
        names = [*(name for name in names if name != "PRED"), *self._labels, "Y", SIMULATED_DV]
        self._evaluator = VariableEvaluator(problem, names, is_simulation=True)
        self._draws = self._evaluator.outputs.draws
        self._rate_evaluator = None
        if "CORRL2" in specification.assigned_names:
            numbers = validate_autocorrelation(specification, analyse_flow(specification, self._records, "simulation"))
            self._rate_evaluator = VariableEvaluator(problem, list(map(name_rate, numbers)), True) if numbers else None

    @cached_property
    def _typical_evaluator(self) -> VariableEvaluator:
        return VariableEvaluator(self._problem, ["Y"])

    @cached_property
    def _class_evaluator(self) -> VariableEvaluator | None:
        class_count = len(analyse_flow(self._problem.specification, self._records, "simulation").program.class_weights)
        return VariableEvaluator(self._problem, [f"P({k + 1})" for k in range(class_count)]) if class_count else None

    def simulate_study(self, values: ParameterValues, subproblem: int, workers: WorkerPool) -> SimulatedStudy:
        specification, records = self._problem.specification, self._records
        # A seed of -1 continues an earlier problem's sequence, for which the index of the problem stands.
        generators = [
            create_generator(max(source.seed, 0), "stream", self._index * (source.seed < 0), number, subproblem)
            for number, source in enumerate(self._request.sources)
        ]
        omega = values.omega[: specification.eta_count, : specification.eta_count]
        sigma = values.omega if specification.is_single_subject else values.sigma
        etas = _draw_normal(omega, int(records.is_first.sum()), generators[0])
        for number, heading in specification.levels.items():
            _, firsts, groups = np.unique(
                records.get_values(heading)[records.is_first], return_index=True, return_inverse=True
            )
            etas[:, number - 1] = etas[firsts[groups], number - 1]
        inputs: dict[str, FloatArray | float] = {"IREP": subproblem, "MIXNUM": 1, "MIXEST": 1}
        if self._class_evaluator:
            weights = self._class_evaluator.compute_variables(values, 0 * etas, inputs, workers)
            limits = np.cumsum([column[records.is_first] for column in weights.values()], axis=0)
            inputs["MIXNUM"] = inputs["MIXEST"] = 1.0 + (generators[0].random(len(etas)) > limits[:-1]).sum(axis=0)

        rates = self._rate_evaluator.compute_variables(values, etas, inputs, workers) if self._rate_evaluator else {}
        draws, vectors = {}, dict[tuple[str, int], FloatArray]()
        for column, kind, number, call_index in self._draws:
            if kind == "RANDOM":
                generator, is_uniform = (
                    generators[number - 1],
                    self._request.sources[number - 1].distribution == "UNIFORM",
                )
                draws[column] = (
                    generator.random(len(records)) if is_uniform else generator.standard_normal(len(records))
                )
                continue
            if (kind, call_index) not in vectors:
                # Its own generator keeps the draws independent of the variables that the tables list.
                source = self._request.sources[0]
                keys = self._index * (source.seed < 0), subproblem, call_index
                generator = create_generator(max(source.seed, 0), kind, *keys)
                vectors[kind, call_index] = _draw_normal(omega if kind == "ETA" else sigma, len(records), generator)
            draws[column] = vectors[kind, call_index][:, number - 1]
            if kind == "EPS":
                rate = rates.get(name_rate(number))
                draws[column] = draws[column][self._eps_rows] if rate is None else self._correlate(draws[column], rate)
        variables = self._evaluator.compute_variables(values, etas, inputs, workers, draws)

        items = {label: variables[label] for label in self._labels}
        for label in (label for label, heading in specification.layout.labels.items() if heading == "DV"):
            items[label] = np.where(
                records.is_observed, variables[SIMULATED_DV], items.get(label, records.get_values("DV"))
            )
        variables |= items
        if self._has_pred:
            variables["PRED"] = self._typical_evaluator.compute_variables(values, 0 * etas, inputs, workers)["Y"]
        return SimulatedStudy(items, variables)

    def _correlate(self, draws: FloatArray, rates: FloatArray) -> FloatArray:
        """Return the autoregressive series of CORRL2 on the observations, from independent `draws` of one variance."""
        records, rows = self._records, np.flatnonzero(self._records.is_observed)
        is_first = find_run_starts(np.cumsum(records.is_period_start)[rows])
        lags = np.abs(np.diff(records.get_values("TIME")[rows], prepend=0))
        correlations = np.where(is_first, 0, np.exp(-rates[rows] * lags))
        series, previous = draws.copy(), 0.0
        for row, correlation in zip(rows.tolist(), correlations, strict=True):
            previous = series[row] = correlation * previous + np.sqrt(1 - correlation**2) * draws[row]
        return series

    @cached_property
    def _eps_rows(self) -> IntArray:
        """The record whose EPS each record has: the first of its run of one L2."""
        records, rows = self._records, np.arange(len(self._records))
        if "L2" not in records:
            return rows
        return np.maximum.accumulate(rows * (find_run_starts(records.get_values("L2")) | records.is_first))


def _draw_normal(covariance: FloatArray, count: int, generator: np.random.Generator) -> FloatArray:
    draws = np.zeros((count, len(covariance)))
    if (is_random := covariance.diagonal() > 0).any():
        sds = np.sqrt(covariance.diagonal()[is_random])
        correlations = covariance[np.ix_(is_random, is_random)] / np.outer(sds, sds)
        # The symmetric root is unique, so the draws do not depend on the linear algebra library.
        eigenvalues, eigenvectors = np.linalg.eigh(correlations)
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
        draws[:, is_random] = generator.standard_normal((count, len(sds))) @ root * sds
    return draws
