"""Run a control stream."""

from __future__ import annotations

import itertools
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from monro.compiler import WorkerPool
from monro.data.columns import FloatArray
from monro.formatting import escape_unprintable
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.stream import read_control_stream
from monro.keywords import guard_keywords
from monro.nonmem import listing
from monro.nonmem.elements import list_element_names
from monro.nonmem.output_files import OutputFiles
from monro.nonmem.problem_run import ProblemRun
from monro.nonmem.steps import RunOptions
from monro.population.result.fit import Fit
from monro.population.result.parts import NOT_ARRIVED
from monro.storage.schema import JsonObject
from monro.validation import validate_integer

SIMULATED = "simulated"


@dataclass(frozen=True, eq=False)
class ProblemResult:
    """The results of one problem of a control stream, after the last step of its last subproblem.

    Attributes
    ----------
    verdict
        `"arrived"`; `"not arrived"` if the last estimation of any subproblem did not; `"evaluated"` if no step
        estimates; or `"simulated"` if there is no step.
    objective
        The objective function value on NONMEM's scale. NaN without a step.
    theta
        THETA.
    omega
        The matrix OMEGA.
    sigma
        The matrix SIGMA.
    standard_errors
        Those of `$COVARIANCE`, by the names of the .ext file's columns: `"THETA1"`, `"OMEGA(2,1)"`.
    subjects
        The number of individual records, with or without observations.
    observations
        The number of observation records.
    fit
        The last step's result. In an evaluation without `$COVARIANCE`, its parameters are fixed. None without a step.
    """

    verdict: str
    objective: float
    theta: FloatArray
    omega: FloatArray
    sigma: FloatArray
    standard_errors: dict[str, float]
    subjects: int
    observations: int
    fit: Fit | None


@guard_keywords
@dataclass(frozen=True, eq=False, repr=False)
class StreamRun:
    """The result of `run_control_stream`. Printing it gives each problem's estimates.

    Attributes
    ----------
    problems
        The results of the stream's problems.
    files
        The files that were written.
    notes
        The options and records that were accepted and not used, each with its line.
    warnings
        Where an output differs from what the stream asked for.
    seconds
        The elapsed time.
    """

    problems: tuple[ProblemResult, ...]
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    seconds: float

    @property
    def verdict(self) -> str:
        """`"not arrived"` if that is any problem's verdict, and otherwise the first problem's."""
        return _combine_verdicts([problem.verdict for problem in self.problems])

    @property
    def objective(self) -> float:
        """The first problem's objective function value, on NONMEM's scale."""
        return self.problems[0].objective

    @property
    def fit(self) -> Fit | None:
        """The first problem's fit."""
        return self.problems[0].fit

    def summary(self) -> JsonObject:
        """Return the main results as JSON data.

        Returns
        -------
        dict
            What `monro run --json` prints: the first problem's results, and under `problems` those of each.
        """
        problems = [
            {
                name: getattr(problem, name)
                for name in ("verdict", "objective", "standard_errors", "subjects", "observations")
            }
            | {name: getattr(problem, name).tolist() for name in ("theta", "omega", "sigma")}
            for problem in self.problems
        ]
        return problems[0] | {
            "verdict": self.verdict,
            "seconds": self.seconds,
            "problems": problems,
            "files": list(map(str, self.files)),
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        paragraphs = []
        for number, problem in enumerate(self.problems, 1):
            paragraphs += [repr(problem.fit)] if problem.fit and problem.fit.free else []
            objective = f", objective function value {problem.objective:.3f}" if problem.fit else ""
            paragraphs.append(f"Problem {number}: {problem.verdict}{objective}.")
        return "\n\n".join([*paragraphs, escape_unprintable(f"Wrote {', '.join(map(str, self.files))}.")])


def _combine_verdicts(verdicts: list[str]) -> str:
    return NOT_ARRIVED if NOT_ARRIVED in verdicts else next(iter(verdicts), SIMULATED)


def run_control_stream(
    path: str | os.PathLike[str],
    *,
    evaluate: bool = False,
    output_directory: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    starts: int | None = None,
    seed: int = 1,
    threads: int | None = None,
    progress: bool = True,
) -> StreamRun:
    """Do what a NONMEM control stream says, and write NONMEM's output files and a saved fit.

    Parameters
    ----------
    path
        The control stream. The outputs are named after it.
    evaluate
        Whether every step only evaluates its objective at the initial values, without `$COVARIANCE`.
    output_directory
        Where the outputs are written. It is created if necessary. Default: the directory of the stream.
    overwrite
        Whether to replace outputs that monro did not write, such as NONMEM's. The stream and its data never are.
    starts
        The number of starts of each step, as in `fit`. By default, an approximate method first searches locally, as
        NONMEM does, and uses `fit`'s starts only if that does not end at a regular minimum.
    seed
        The seed of the estimation steps. `$SIMULATION` has its own.
    threads
        The number of threads. Default: one per core.
    progress
        Whether a fit that takes over two seconds shows a progress line on standard error.

    Returns
    -------
    StreamRun
        The results. A run that does not arrive is written and returned, not raised.

    Raises
    ------
    InputError
        If the stream or its data are invalid or not supported, or an output may not be written. No file has changed.
    """
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    options = RunOptions(bool(evaluate), starts, validate_integer("seed", seed, 0, 2**63 - 1), threads, progress)
    stream = read_control_stream(path := Path(path).expanduser())
    directory = path.parent if output_directory is None else Path(output_directory).expanduser()
    files = OutputFiles(directory, [path, *(x.specification.layout.find_path() for x in stream.problems)], overwrite)
    warnings: list[str] = []
    runs = [ProblemRun(problem, index, files, warnings) for index, problem in enumerate(stream.problems)]
    fit_paths = {k: files.plan_fit(k) for k, run in enumerate(runs) if run.steps}
    files.validate_paths()
    notes = tuple(dict.fromkeys([*stream.notes, *(note for run in runs for note in run.notes)]))

    results: list[ProblemResult] = []
    with files, WorkerPool(threads) as workers:
        files.append_text(files.listing_path, listing.format_opening(stream.text, notes))
        table_numbers = itertools.count(1)
        for run in runs:
            values = run.problem.initial_values
            if (source := run.problem.specification.initial_problem) is not None:
                values = ParameterValues(results[source].theta, results[source].omega, results[source].sigma)
            run.run_subproblems(values, options, table_numbers, workers)
            results.append(_build_result(run, values))
        for index, fit_path in fit_paths.items():
            runs[index].results[-1].fit.save(fit_path)
        warnings = list(dict.fromkeys(warnings))
        verdict, cpu_seconds = _combine_verdicts([x.verdict for x in results]), time.process_time() - start_cpu_time
        files.append_text(
            files.listing_path, listing.format_ending(verdict, warnings, files.format_checksums(), cpu_seconds)
        )
    paths = (*files.written_paths, *fit_paths.values())
    return StreamRun(tuple(results), paths, notes, tuple(warnings), time.perf_counter() - start_time)


def _build_result(run: ProblemRun, initial_values: ParameterValues) -> ProblemResult:
    records, last = run.problem.records, run.results[-1] if run.results else None
    values, errors = last.values if last else initial_values, {}
    if last and last.uncertainty:
        pairs = zip(list_element_names(values), last.uncertainty.standard_errors.tolist(), strict=True)
        errors = {name: error for name, error in pairs if error > 0}
    counts = int(records.is_first.sum()), int(records.is_observed.sum())
    objective = last.objective if last else math.nan
    return ProblemResult(
        _combine_verdicts(run.verdicts), objective, *values, errors, *counts, last.fit if last else None
    )
