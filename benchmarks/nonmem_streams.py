"""Stored NONMEM runs, read from their control streams: PRED and the objective at NONMEM's estimates.

MONRO_NONMEM names the directory of the runs and their manifest.json. Arguments select runs by a part of their name.
"""

import argparse
import json
import os
import re
import time
from pathlib import Path

import numpy as np
from peer import ROOT
from timing import print_table

import monro as mo
from monro.compiler import WorkerPool
from monro.frontends.nonmem import ParameterValues, StreamProblem, read_control_stream
from monro.kernels import EventTable
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.routes import iterate_routes
from monro.population.problem.problem import Problem

NONMEM_DIRECTORY = Path(os.environ.get("MONRO_NONMEM", ROOT.parent / "shared/nonmem"))
SAMPLING_ITERATION_COUNT = 10


def load_manifest() -> dict[str, dict]:
    return {run["name"]: run for run in json.loads((NONMEM_DIRECTORY / "manifest.json").read_text())["runs"]}


def load_problem(run: dict) -> StreamProblem:
    return read_control_stream(NONMEM_DIRECTORY / run["control_stream"]).problems[0]


def convert_estimates(problem: StreamProblem, estimates: dict[str, float] | None) -> dict[str, float]:
    """Return values that are named as in an .ext file by the model's labels. The others are the initial values."""
    theta, omega, sigma = (array.copy() for array in problem.initial_values)
    for name, value in (estimates or {}).items():
        indices = [int(number) - 1 for number in re.findall(r"\d+", name)]
        array = {"THETA": theta, "OMEGA": omega, "SIGMA": sigma}[name[:5]]
        if max(indices) < len(array):  # The others belong to a prior.
            array[tuple(indices)] = array[tuple(indices[::-1])] = value
    return problem.parameter_map.convert_to_model(ParameterValues(theta, omega, sigma))


def read_column(run: dict, names: tuple[str, ...], record_count: int) -> list[str] | None:
    """Return the cells of one of `names` from the first table that has it on every record."""
    for table in run["tables"]:
        if table["row_count"] >= record_count and (name := next((x for x in names if x in table["columns"]), None)):
            rows = [
                line.replace(",", " ").split() for line in (NONMEM_DIRECTORY / table["path"]).read_text().splitlines()
            ]
            return [row[table["columns"].index(name)] for row in rows if not row[0][0].isalpha()][:record_count]
    return None


def compare_predictions(run: dict, problem: StreamProblem, values: dict[str, float]) -> str:
    """Return the largest error, in units of what the printed digits of PRED and of the THETAs leave open."""
    # Without random effects, a simulation's CP is the population prediction.
    names = ("PRED",) if run["estimation_methods"] or problem.model.free else ("CP",)
    if (cells := read_column(run, names, len(problem.records))) is None:
        return ""
    cells = [cells[row] for row in np.flatnonzero(problem.records.is_sample)]
    expected = np.array(cells, float)
    mantissas, exponents = zip(*((*cell.upper().split("E"), "0")[:2] for cell in cells), strict=True)
    tolerances = 10.0 ** (np.array(exponents, int) - [len(x.partition(".")[2]) for x in mantissas]) / 2

    def predict(changes: dict[str, float]) -> np.ndarray:
        return mo.predict(
            problem.model, problem.dataset, start=values | changes, tolerance=1e-10, threads=1
        ).PRED.values

    predicted, digit_count = predict({}), 3 if "listing" in (run["estimates_source"] or "") else 6
    for label in set(problem.parameter_map.theta_labels.values()) & set(problem.model.free):
        rounding = 10.0 ** (np.floor(np.log10(abs(values[label]) or 1e-300)) + 1 - digit_count) / 2
        tolerances += np.abs(predict({label: values[label] - rounding}) - predicted)
    is_compared = (expected != 0) | problem.records.is_observed[problem.records.is_sample]
    errors = np.abs(predicted - expected)[is_compared]
    ratio = (errors / tolerances[is_compared]).max()
    relative = (errors / np.maximum(np.abs(expected[is_compared]), 1e-6 * np.abs(expected).max())).max()
    return f"{ratio:.2f}" if ratio <= 1.001 else f"{ratio:.3g} (relative {relative:.0e})"


def compute_objective(model: mo.Model, problem: StreamProblem, method: str) -> float:
    """Return the objective as `mo.evaluate` does, without the cost of the standard errors where they are many."""
    if method == "auto" or model.priors:
        return mo.evaluate(model, problem.dataset, method=method, check_exact=False, threads=1).nonmem_objective
    with WorkerPool(1) as workers:
        route = next(iterate_routes(Problem(EventTable(model, problem.dataset), workers), method))
        theta, key = route.problem.parameterisation.initial_theta, RandomKey(1)
        objective = route.create_objective(route.problem.observed_subjects, route.problem.create_settings())
        state = route.search_modes(objective, theta, objective.init(theta, key), key)
        return objective.evaluate(theta, state, Request("value"), key)[0].deviance + problem.objective_offset


def compute_sampling_sd(run: dict) -> float:
    """Return the SD of NONMEM's objective over the last iterations of its importance sampling."""
    table = (NONMEM_DIRECTORY / run["outputs"]["ext"]).read_text().rpartition("TABLE NO.")[2]
    rows = [line.replace(",", " ").split() for line in table.splitlines()[2:]]
    return float(np.std([float(row[-1]) for row in rows if int(row[0]) > 0][-SAMPLING_ITERATION_COUNT:], ddof=1))


def compare_objective(run: dict, problem: StreamProblem) -> list[str]:
    steps = problem.specification.estimation_steps
    if run["objective"] is None or not steps or problem.specification.simulation:
        return ["", "", ""]
    problem, model, method = problem.prepare_step(steps[-1])
    values = convert_estimates(problem, run["estimates"])
    if steps[-1].nonmem_method == "SAEM":
        return ["SAEM", "not a likelihood", ""]
    method = "focei" if steps[-1].nonmem_method == "ITS" else method  # ITS reports the objective of FOCEI.
    difference = compute_objective(model.starting_at(values), problem, method) - run["objective"]
    tolerance = 0.1 if method == "laplace" or "$DES" in run["features"] else 0.01
    remark = " (missed)" * (not abs(difference) <= tolerance)
    if method == "auto":
        remark = f" (NONMEM's SD {compute_sampling_sd(run):.2f})"
    return [
        steps[-1].nonmem_method if method == "auto" else method,
        f"{run['objective']:.3f}",
        f"{difference:+z.4f}{remark}",
    ]


def compare_run(run: dict) -> list[object]:
    try:
        start_time = time.process_time()
        problem = load_problem(run)
        values = convert_estimates(problem, run["estimates"])
        seconds = time.process_time() - start_time
        return [
            run["name"],
            seconds,
            compare_predictions(run, problem, values),
            *compare_objective(run, problem),
        ]
    except mo.InputError as error:
        return [run["name"], "", "", "", "", f"refused: {str(error).partition(': ')[2]}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[""])
    names = parser.parse_args().names
    print("PRED is right to its printed digits if its error is at most 1. Objectives are monro's minus NONMEM's.\n")
    print_table(
        ["Run", "Reading, CPU s", "PRED error", "Method", "NONMEM's objective", "Difference"],
        (compare_run(run) for name, run in load_manifest().items() if any(part in name for part in names)),
    )
