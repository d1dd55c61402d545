"""One problem of a run: its checks, and then its simulation, steps and tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from monro.compiler import WorkerPool
from monro.data.columns import FloatArray
from monro.errors import InputError
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.requests import EstimationStep
from monro.frontends.nonmem.stream import StreamProblem
from monro.nonmem import listing
from monro.nonmem.output_files import OutputFiles
from monro.nonmem.raw_files import StepPosition, iterate_raw_tables, parse_raw_format
from monro.nonmem.residuals import StepItems, list_required_variables
from monro.nonmem.simulation import SimulatedStudy, StudySimulator
from monro.nonmem.steps import RunOptions, StepResult, run_steps
from monro.nonmem.tables import Column, Table, plan_tables
from monro.nonmem.variables import VariableEvaluator

_UNUSED_STEP_OPTIONS = ("FILE", "ORDER", "NOLABEL", "NOTITLE", "SEED")


class ProblemRun:
    """The problem with `index` in its stream. Creating it raises for whatever can be refused before fitting."""

    def __init__(self, problem: StreamProblem, index: int, files: OutputFiles, warnings: list[str]) -> None:
        self.problem, self._index, self._files, self._warnings = problem, index, files, warnings
        specification = problem.specification
        self.notes, self.verdicts = list(specification.notes), list[str]()
        self.results: list[StepResult] = []  # Those of the last subproblem.
        self.steps = self._list_steps()
        self._tables = plan_tables(problem, not self.steps, self.notes, warnings)
        self._table_paths: dict[Table, Path] = {
            table: files.plan_table(table.request.options["FILE"], table.request.line, warnings)
            for table in self._tables
            if "FILE" in table.request.options
        }
        self._columns = [column for table in self._tables for column in table.all_columns]
        self._names = [column.name for column in self._columns if column.kind == "variable"]
        self._simulator = None
        if specification.simulation:
            has_pred = any(column.kind == "diagnostic" for column in self._columns)
            self._simulator = StudySimulator(problem, index, [] if self.steps else self._names + ["PRED"] * has_pred)

    def _list_steps(self) -> list[EstimationStep]:
        problem, specification = self.problem, self.problem.specification
        steps, simulation = list(specification.estimation_steps), specification.simulation
        if simulation and (not steps or "ONLYSIMULATION" in simulation.options):
            return []
        if not steps:  # NONMEM then evaluates the first-order objective.
            steps = [EstimationStep("fo", "ZERO", False, True, {}, specification.get_line("PROBLEM"))]
        for step in steps:
            problem.prepare_step(step)
            parse_raw_format(step)
        self.notes = list(problem.notes)
        options = {name: value for step in steps for name, value in step.options.items()}
        unused = [f"{name}={options[name]}" for name in _UNUSED_STEP_OPTIONS if name in options]
        unused += [f"MAXEVALS={x}" for x in [options.get("MAXEVALS", "0")] if x != "0"]
        if unused:
            self.notes.append(
                f"{steps[0].line.location}: these options of $ESTIMATION have no effect: {' '.join(unused)}."
            )
        if "MSFO" in options:
            self.notes.append(f"{steps[0].line.location}: no MSFO file is written; the .fit file has the estimates.")
        return steps

    def run_subproblems(
        self, values: ParameterValues, options: RunOptions, table_numbers: Iterator[int], workers: WorkerPool
    ) -> None:
        """Run the problem from `values`, and append its results to the files."""
        self._append_listing(listing.format_problem(self.problem, self._index + 1))
        for table, path in self._table_paths.items():
            if "FORWARD" not in table.request.options:
                self._files.clear_text(path)
        simulation = self.problem.specification.simulation
        for subproblem in range(1, simulation.subproblem_count + 1) if simulation else [0]:
            problem = self.problem
            if self._simulator:
                self._append_listing(listing.format_subproblem(self._index + 1, subproblem))
                study = self._simulator.simulate_study(values, subproblem, workers)
                self._validate_study(study, subproblem)
                if not self.steps:
                    self._write_tables(partial(self._get_simulated_column, study), subproblem)
                    continue
                problem = problem.replace_items(study.items)
            names = [*self._names, *self._list_mu_names()]
            if any(column.kind == "diagnostic" for column in self._columns):
                names += list_required_variables(problem.specification.eps_count)
            evaluator, self.results = VariableEvaluator(problem, names), []
            for result in run_steps(problem, self.steps, values, options):
                items = StepItems(result, evaluator, subproblem, workers)
                self._write_step(result, items, StepPosition(next(table_numbers), self._index + 1, subproblem))
                self.results.append(result)
            self.verdicts.append(next((x for x in self.results[::-1] if not x.step.is_evaluation), result).verdict)
            if result.has_objective:
                self._write_tables(partial(self._compute_column, problem, items), subproblem)
            elif self._tables:
                self._warnings.append(f"Problem {self._index + 1} has no tables, since it has no objective value.")

    def _append_listing(self, text: str) -> None:
        self._files.append_text(self._files.listing_path, text)

    def _validate_study(self, study: SimulatedStudy, subproblem: int) -> None:
        records = self.problem.records
        for label, column in study.items.items():
            if (is_invalid := ~np.isfinite(column)).any():
                raise self.problem.specification.get_line("SIMULATION").build_error(
                    f"In subproblem {subproblem}, the simulated {label} is {column[is_invalid][0]} on line "
                    f"{records.items.lines[is_invalid.argmax()]} of {records.items.source}. Check the formulas there."
                )

    def _list_mu_names(self) -> list[str]:
        specification = self.problem.specification
        names = [f"MU_{index + 1}" for index in range(specification.eta_count)]
        has_phi = any(step.method == "auto" for step in self.steps)
        return [name for name in names if has_phi and name in specification.assigned_names]

    def _compute_mus(self, items: StepItems, shape: tuple[int, ...]) -> FloatArray:
        mus = np.zeros(shape)
        for name in self._list_mu_names():
            mus[:, int(name.removeprefix("MU_")) - 1] = items.compute_variable(name)[self.problem.records.is_first]
        return mus

    def _write_step(self, result: StepResult, items: StepItems, position: StepPosition) -> None:
        specification, mus, iwres = self.problem.specification, None, None
        if result.has_objective and result.step.method == "auto" and result.step.options.get("PHITYPE") != "1":
            with suppress(InputError):  # The .phi file then has ETA in place of PHI.
                mus = self._compute_mus(items, result.etas.modes.shape)
        normal_endpoint_count = sum(x.is_additive_normal for x in result.model.observation_models)
        is_conditional = result.has_objective and result.reports_etas and specification.eta_count
        if is_conditional and result.is_normal.any() and 1 in (specification.eps_count, normal_endpoint_count):
            iwres = items.compute_iwres("means", result.step.has_interaction)
        for suffix, text in iterate_raw_tables(result, position, mus):
            self._files.append_text(self._files.get_path(suffix), text)
        self._append_listing(listing.format_step(result, position, iwres))
        if result.covariance_note:
            self._warnings.append(f"{specification.get_line('COVARIANCE').location}: {result.covariance_note}")

    def _write_tables(self, compute_column: Callable[[Table, Column], FloatArray], subproblem: int) -> None:
        for table in self._tables:
            text = table.format_text(partial(compute_column, table), self.problem.records.is_first, subproblem)
            self._files.append_text(self._table_paths.get(table, self._files.listing_path), text)

    def _compute_column(self, problem: StreamProblem, items: StepItems, table: Table, column: Column) -> FloatArray:
        """A column that fails must not cost the run its estimates."""
        try:
            if column.kind == "data":
                return problem.records.get_values(column.name)
            if column.kind == "variable":
                return items.compute_variable(column.name)
            if column.kind == "diagnostic":
                return items.compute_item(column.name, table.request.options)
        except (InputError, np.linalg.LinAlgError) as error:
            self._warnings.append(f"{table.request.line.location}: some columns of this table are NaN. {error}")
        return np.full(len(problem.records), np.nan)

    def _get_simulated_column(self, study: SimulatedStudy, table: Table, column: Column) -> FloatArray:
        """Without an objective there are no weighted residuals, for which NONMEM writes 0."""
        records, labels = self.problem.records, self.problem.specification.layout.labels
        items = {labels[label]: values for label, values in study.items.items()}
        if column.kind == "data":
            return items[column.name] if column.name in items else records.get_values(column.name)
        if column.kind == "variable" or column.name == "PRED":
            return study.variables[column.name]
        if column.kind == "diagnostic" and column.name == "RES":
            return np.where(records.is_observed, items.get("DV", 0) - study.variables["PRED"], 0)
        return np.full(len(records), 0.0 if column.kind == "diagnostic" else np.nan)
