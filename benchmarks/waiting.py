"""The jobs that users wait for, each beside its target: a speed-up over a peer or the release, measured in one run.

Times are CPU seconds on one thread. A row whose baseline is not given shows monro's time alone. MONRO_CPU applies to
both versions of monro, and MONRO_REFERENCE names the directory of the reference data.
"""

import argparse
import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import waiting_studies as studies
from peer import ROOT, get_case_paths
from population import TARGETS
from timing import print_table

BENCHMARK_DIRECTORY = ROOT / "benchmarks"
THEOPHYLLINE = ROOT / "examples/theophylline.py", ROOT / "examples/data/theophylline.csv"
SIMULATION_SCRIPT = BENCHMARK_DIRECTORY / "waiting_simulation.py"
MONRO = [sys.executable, "-c", "from monro.cli import main; main()"]


@dataclass(frozen=True)
class Row:
    """`target` is the minimum of `baseline_seconds / seconds`. A time is None if it was not measured."""

    job: str
    seconds: float | None
    baseline: str
    baseline_seconds: float | None
    target: float | None
    note: str = ""

    @property
    def speed_up(self) -> float | None:
        return self.baseline_seconds / self.seconds if self.seconds and self.baseline_seconds else None

    def format_cells(self) -> list[object]:
        is_met = "" if None in (self.speed_up, self.target) else "yes" if self.speed_up >= self.target else "no"
        cells = self.job, self.seconds, self.baseline, self.baseline_seconds, self.speed_up, self.target, is_met
        return [*("" if cell is None else cell for cell in cells), self.note]


@dataclass(frozen=True)
class Runner:
    """Runs processes in a temporary `directory`, with a cache of machine code that starts empty."""

    options: argparse.Namespace
    directory: Path

    def run_process(self, *command: object, checkout: Path = ROOT, **variables: str) -> tuple[float, str]:
        """Return the CPU seconds and the output of `command`, which imports monro from `checkout`."""
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (checkout / "src", BENCHMARK_DIRECTORY)))
        environment |= {"MONRO_CACHE_DIR": str(self.directory), **variables}
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        process = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=environment, timeout=self.options.timeout
        )
        if process.returncode not in (0, 1) or not process.stdout:  # Status 1 is that of a fit that did not arrive.
            raise RuntimeError(f"{command} ended with status {process.returncode}:\n{process.stderr}")
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start, process.stdout

    def compare_processes(
        self, job: str, run: Callable[[int], float], baseline: str, run_baseline: Callable | None, target: float | None
    ) -> Row:
        """Return the medians of alternate runs, after one that fills the caches. The argument is the run's index."""
        indices = range(self.options.repeats + 1)
        seconds, baseline_seconds = zip(*[(run(i), run_baseline and run_baseline(i)) for i in indices][1:], strict=True)
        return Row(job, median(seconds), baseline, run_baseline and median(baseline_seconds), target)

    def compare_commands(self, job: str, get_command: Callable[[int], list], target: float | None, **variables) -> Row:
        """Compare a whole process with the release's."""

        def run(index: int, checkout: Path = ROOT) -> float:
            return self.run_process(*get_command(index), checkout=checkout, **variables)[0]

        release = self.options.release
        return self.compare_processes(job, run, "release", release and (lambda index: run(index, release)), target)

    def measure_estimation(self, *arguments: object, python: object = sys.executable, checkout: Path = ROOT) -> dict:
        """Return the output of `waiting_fit.py`. After a timeout, the seconds are None."""
        try:
            output = self.run_process(python, BENCHMARK_DIRECTORY / "waiting_fit.py", *arguments, checkout=checkout)[1]
        except subprocess.TimeoutExpired:
            return {"seconds": None, "wall_seconds": None, "verdict": f"timeout after {self.options.timeout:g} s"}
        return json.loads(output.splitlines()[-1])

    def compare_estimation(self, job: str, paths: studies.StudyPaths, target: float | None) -> Row:
        """Compare an estimation, without reading and compiling, with the release's."""
        checkouts = filter(None, (ROOT, self.options.release))
        fits = [self.measure_estimation("monro", *paths, 1, checkout=checkout) for checkout in checkouts]
        return Row(
            job, fits[0]["seconds"], "release", fits[1]["seconds"] if fits[1:] else None, target, describe_fits(fits)
        )


def describe_fits(fits: list[dict]) -> str:
    """Return each fit's -2LL, or its verdict if it did not arrive, since a faster fit must reach the same maximum."""
    return " against ".join(
        f"-2LL {fit['minus_2_log_likelihood']:.1f}" if fit["verdict"] == "arrived" else fit["verdict"] for fit in fits
    )


def measure_repeated_process(runner: Runner) -> Iterator[Row]:
    def run_nlme(index: int) -> float:
        return runner.run_process(runner.options.rscript, BENCHMARK_DIRECTORY / "waiting_nlme.R", THEOPHYLLINE[1])[0]

    def run_monro(index: int) -> float:
        return runner.run_process(*MONRO, "fit", *THEOPHYLLINE, "--threads", 1)[0]

    job = "`monro fit` of theophylline, whole process, run before"
    yield runner.compare_processes(job, run_monro, "nlme", runner.options.rscript and run_nlme, 1.5)


def measure_new_model(runner: Runner) -> Iterator[Row]:
    def get_command(index: int) -> list[object]:
        model_path = runner.directory / f"new_model_{index}.py"
        model_path.write_text(THEOPHYLLINE[0].read_text().replace("sd=a)", f"sd=a * {1.001 + index / 1000})"))
        return [*MONRO, "fit", model_path, THEOPHYLLINE[1], "--threads", 1]

    yield runner.compare_commands("`monro fit`, whole process, a model never seen", get_command, 2.5)


def measure_other_processes(runner: Runner) -> Iterator[Row]:
    model, data = THEOPHYLLINE
    script = f"import monro as mo; print(mo.fit(mo.load_model({str(model)!r}), {str(data)!r}, threads=1))"
    for job, command in {
        "`monro --help`": [*MONRO, "--help"],
        "`monro data`": [*MONRO, "data", data],
        "`monro predict`": [*MONRO, "predict", model, data],
        "`monro stream`": [*MONRO, "stream", data, "-k", 2, "--columns", "TIME,WT"],
        "`monro trial`": [*MONRO, "trial", "--rule", "dbcd", "--rates", 0.7, 0.5, "--patients", 50, "--threads", 1],
        "`import monro` and a fit": [sys.executable, "-c", script],
    }.items():
        yield runner.compare_commands(f"{job}, whole process, run before", lambda _, command=command: command, None)
    command = [*MONRO, "fit", model, data, "--threads", 1]
    yield runner.compare_commands("`monro fit` without the cache", lambda _: command, None, MONRO_NO_CACHE="1")


def measure_theophylline(runner: Runner) -> Iterator[Row]:
    fits = [runner.measure_estimation("monro", *THEOPHYLLINE, 1)]
    if python := runner.options.peer_python:
        fits.append(runner.measure_estimation("pynlme", THEOPHYLLINE[1], python=python))
    yield Row("Estimation: theophylline", fits[0]["seconds"], "pynlme", python and fits[1]["seconds"], 2.5)


def measure_reference_fits(runner: Runner) -> Iterator[Row]:
    rows = []
    for case in [case for case in TARGETS if case != "theophylline"]:
        model_path, data_path = get_case_paths(case)
        # The present examples use building blocks that the release lacks.
        model_path = (runner.options.release or ROOT) / model_path.relative_to(ROOT)
        rows.append(runner.compare_estimation(f"Estimation: {case}", (model_path, data_path), 1))
        yield rows[-1]
    if all(row.speed_up for row in rows):
        seconds, release_seconds = map(
            geometric_mean, zip(*[(r.seconds, r.baseline_seconds) for r in rows], strict=True)
        )
        yield Row("Estimation: geometric mean of these seven", seconds, "release", release_seconds, 2)


def measure_designs(runner: Runner) -> Iterator[Row]:
    for name in ("one compartment, sparse", "two compartments, lag"):
        yield runner.compare_estimation(f"Design: {name}", studies.write_design_study(runner.directory, name, 1), 3)


def measure_nonlinear_odes(runner: Runner) -> Iterator[Row]:
    for count in runner.options.sizes or (10, 20):
        paths = studies.write_chain_study(runner.directory, count, is_saturable=True)
        yield runner.compare_estimation(f"Nonlinear ODE, {count} states", paths, 5)


def measure_linear_odes(runner: Runner) -> Iterator[Row]:
    for count in runner.options.sizes or (20,):
        paths = studies.write_chain_study(runner.directory, count, is_saturable=False)
        yield runner.compare_estimation(f"Linear ODE, {count} states", paths, 10)


def measure_correlated_effects(runner: Runner) -> Iterator[Row]:
    for count in runner.options.sizes or (16,):
        paths = studies.write_correlated_study(runner.directory, count)
        yield runner.compare_estimation(f"{count} correlated effects", paths, 6)


def measure_covariates(runner: Runner) -> Iterator[Row]:
    for count in runner.options.sizes or (40,):
        paths = studies.write_covariate_study(runner.directory, count)
        yield runner.compare_estimation(f"{count} covariate coefficients", paths, 4)


def measure_occasions(runner: Runner) -> Iterator[Row]:
    """The baseline is one minute, and the note gives the time per occasion, which linear growth keeps constant."""
    for count in runner.options.sizes or (2, 5, 10, 20):
        fit = runner.measure_estimation("monro", *studies.write_occasion_study(runner.directory, count), 1)
        note = (f"{fit['seconds'] / count:.3g} s per occasion; " if fit["seconds"] else "") + describe_fits([fit])
        yield Row(f"Transit absorption, 250 subjects, {count} occasions", fit["seconds"], "one minute", 60, 1, note)
        if not fit["seconds"]:
            return


def measure_threads(runner: Runner) -> Iterator[Row]:
    for job, paths in {
        "nonlinear ODE, 20 states": studies.write_chain_study(runner.directory, 20, is_saturable=True),
        "16 correlated effects": studies.write_correlated_study(runner.directory, 16),
        "40 covariate coefficients": studies.write_covariate_study(runner.directory, 40),
        "two compartments, lag": studies.write_design_study(runner.directory, "two compartments, lag", 1),
        "oral_1cpt_mm": get_case_paths("oral_1cpt_mm"),
        "5 occasions": studies.write_occasion_study(runner.directory, 5),
    }.items():
        parallel, serial = (runner.measure_estimation("monro", *paths, threads)["wall_seconds"] for threads in (2, 1))
        yield Row(f"Two threads, wall clock: {job}", parallel, "one thread", serial, 1.8)


def compare_jobs(runner: Runner, name: str, description: str, target: float | None) -> Row:
    """Compare a job of `waiting_simulation.py` with the release's."""
    results = [
        json.loads(
            runner.run_process(sys.executable, SIMULATION_SCRIPT, name, 1, runner.directory, checkout=checkout)[1]
        )
        for checkout in filter(None, (runner.options.release, ROOT))
    ]
    note = " against ".join(f"{result['megabytes']:,.0f} MB" for result in results[::-1])
    return Row(
        description, results[-1]["seconds"], "release", results[0]["seconds"] if results[1:] else None, target, note
    )


def measure_simulation(runner: Runner) -> Iterator[Row]:
    yield (row := compare_jobs(runner, "subjects", "Simulate 100,000 subjects, closed form, in 400 MB", 4))
    if rscript := runner.options.rscript:
        search_path = os.pathsep.join([str(Path(rscript).parent), os.environ["PATH"]])  # It has R's compilers.
        output = runner.run_process(rscript, BENCHMARK_DIRECTORY / "waiting_rxode2.R", PATH=search_path)[1]
        yield Row(row.job, row.seconds, "rxode2", float(output.split()[-1]), 2)
    replicates = compare_jobs(runner, "replicates", "One subject, 1,000 replicates", None)
    subjects = compare_jobs(runner, "few-subjects", "1,000 subjects", None)
    yield from (replicates, subjects, Row(replicates.job, replicates.seconds, subjects.job, subjects.seconds, 0.5))
    yield compare_jobs(runner, "forecast", "Forecast 1,300 subjects", 5)


def measure_other_simulations(runner: Runner) -> Iterator[Row]:
    for name, description in {
        "ode": "Simulate 30,000 subjects, ODE",
        "covariates": "Simulate 50,000 subjects with covariates and doses per kg",
        "endpoints": "Simulate 50,000 subjects with two endpoints",
        "occasions": "Simulate a data set of 50,000 subjects with occasions",
        "distinct-times": "The same, with different times for every subject",
        "uncertainty": "Simulate 1,000 replicates of theophylline with uncertainty",
        "ode-forecast": "Forecast 100 subjects, ODE",
        "occasion-forecast": "Forecast 300 subjects with occasions, at 20 more times",
        "endpoint-forecast": "Forecast 300 subjects with two endpoints",
    }.items():
        yield compare_jobs(runner, name, description, None)
    command = [*MONRO, "simulate", *THEOPHYLLINE, "--replicates", 3000, "--threads", 1]
    yield runner.compare_commands("`monro simulate` of 3,000 replicates as CSV, whole process", lambda _: command, None)


def measure_simulation_threads(runner: Runner) -> Iterator[Row]:
    for name, description in {"many-replicates": "20,000 replicates of 100 subjects", "forecast": "forecast"}.items():
        parallel, serial = (
            json.loads(runner.run_process(sys.executable, SIMULATION_SCRIPT, name, threads, runner.directory)[1])
            for threads in (2, 1)
        )
        job = f"Two threads, wall clock: {description}"
        yield Row(job, parallel["wall_seconds"], "one thread", serial["wall_seconds"], 1.8)


def measure_report(runner: Runner) -> Iterator[Row]:
    fit_path, checkout = runner.directory / "theophylline.fit", runner.options.release or ROOT
    runner.run_process(*MONRO, "fit", *THEOPHYLLINE, "--save", fit_path, "--threads", 1, checkout=checkout)
    command = [*MONRO, "report", fit_path, "--threads", 1]
    yield runner.compare_commands("`monro report` of theophylline, whole process, run before", lambda _: command, 2)
    yield compare_jobs(runner, "report", "`write_report` of theophylline, after the imports", 2)


ROWS: dict[str, Callable[[Runner], Iterator[Row]]] = {
    "process": measure_repeated_process,
    "new-model": measure_new_model,
    "commands": measure_other_processes,
    "theophylline": measure_theophylline,
    "reference": measure_reference_fits,
    "designs": measure_designs,
    "nonlinear-ode": measure_nonlinear_odes,
    "linear-ode": measure_linear_odes,
    "correlated": measure_correlated_effects,
    "covariates": measure_covariates,
    "occasions": measure_occasions,
    "threads": measure_threads,
    "simulation": measure_simulation,
    "other-simulations": measure_other_simulations,
    "simulation-threads": measure_simulation_threads,
    "report": measure_report,
}


def measure_rows(runner: Runner, name: str) -> Iterator[Row]:
    """On Linux, the jobs of one thread all run on one core: the cores of a virtual machine can differ by half."""
    if "threads" in name or not hasattr(os, "sched_setaffinity"):
        yield from ROWS[name](runner)
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield from ROWS[name](runner)
    os.sched_setaffinity(0, cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--release", type=Path, help="a checkout of the release")
    parser.add_argument("--rscript", help="the Rscript program of an R that has nlme and rxode2")
    parser.add_argument("--peer-python", help="the Python program of an environment that has pynlme and pandas")
    parser.add_argument(
        "--sizes", type=int, nargs="+", help="other numbers of states, effects, covariates or occasions"
    )
    parser.add_argument("--repeats", type=int, default=7, help="runs of each whole process")
    parser.add_argument("--timeout", type=float, default=150, help="wall-clock seconds for one process")
    options = parser.parse_args()
    if unknown_names := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown_names[0]!r}; the rows are {', '.join(ROWS)}")
    for checkout in filter(None, (ROOT, options.release)):
        if not (checkout / "src/monro").is_dir():
            parser.error(f"{checkout} is not a checkout of monro: it has no src/monro")
        compileall.compile_dir(checkout / "src", quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        runner = Runner(options, Path(directory))
        print_table(
            ["Job", "monro, s", "Baseline", "Baseline, s", "Speed-up", "Target", "Met", "Note"],
            (row.format_cells() for name in options.rows or ROWS for row in measure_rows(runner, name)),
        )


if __name__ == "__main__":
    main()
