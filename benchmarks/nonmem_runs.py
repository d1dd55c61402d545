"""Stored NONMEM runs, repeated by `monro run` from their initial values: objective, standard errors, tables and time.

Each run is a new process on one thread. They share a cache of compiled code that starts empty, so each compiles its
own model. See nonmem_streams.py for the runs.
"""

import argparse
import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from nonmem_streams import NONMEM_DIRECTORY, load_manifest
from timing import print_table

MAX_CPU_SECONDS = 120
TIMEOUT_RATIO = 5  # Of elapsed time, which a busy machine lengthens, to CPU time.
# Two runs end at the same point if their objectives differ by less than this; with Monte Carlo error, by the second.
SAME_POINT_DIFFERENCE, NOISY_SAME_POINT_DIFFERENCE = 0.1, 1.0
RANDOM_COLUMNS = ("NPD", "NPDE", "EPRED", "ERES")
PHARMPY_SCRIPT = """
import json, sys, warnings
from pharmpy.tools import read_modelfit_results
warnings.simplefilter("ignore")
FIELDS = '''ofv parameter_estimates standard_errors covariance_matrix individual_estimates individual_ofv predictions
    residuals minimization_successful estimation_runtime'''.split()
def list_fields(path):
    try:
        results = read_modelfit_results(path)
    except Exception:
        return []
    def has_value(name):
        try:
            import pandas
            return bool(pandas.notna(pandas.DataFrame([getattr(results, name)]) if name in ("ofv", *FIELDS[-2:])
                        else getattr(results, name)).to_numpy().any())
        except Exception:
            return False
    return list(filter(has_value, FIELDS))
print(json.dumps([list_fields(path) for path in sys.argv[1:]]))
"""


def get_copy_path(directory: Path, stored_path: str) -> Path:
    return directory / Path(stored_path).relative_to("runs")


def run_command(arguments: list[str | Path], cache_directory: Path, max_seconds: int = MAX_CPU_SECONDS) -> dict:
    """Return the JSON object of `monro run` in a new process, or its error, with its CPU time."""
    command = [sys.executable, "-c", "from monro.cli import main; main()", "run", "--json", "--threads", "1"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    try:
        process = subprocess.run(
            [*command, *arguments],
            env=os.environ | {"MONRO_CACHE_DIR": str(cache_directory)},
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds)),
            timeout=TIMEOUT_RATIO * max_seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        process = subprocess.CompletedProcess(command, -signal.SIGKILL, "", "")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = json.loads(process.stdout) if process.stdout else {"error": process.stderr.strip().rpartition("\n")[2]}
    result = {"error": "stopped"} if process.returncode < 0 else result
    result["cpu_seconds"] = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return result


def execute_run(run: dict, directory: Path) -> dict:
    """Run a copy of the stream. An earlier result in `directory` is reused."""
    if (result_path := directory / f"{run['name']}.json").exists():
        return json.loads(result_path.read_text())
    for stored_path in (run["control_stream"], run["data"]):
        (path := get_copy_path(directory, stored_path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(NONMEM_DIRECTORY / stored_path, path)
    result = run_command([get_copy_path(directory, run["control_stream"])], directory / "cache")
    result_path.write_text(json.dumps(result))
    return result


def read_nonmem_seconds(run: dict) -> float:
    """Return the sum of the times that the listing records for its steps."""
    text = (NONMEM_DIRECTORY / run["outputs"]["lst"]).read_text("latin-1") if "lst" in run["outputs"] else ""
    return sum(map(float, re.findall(r"Elapsed \w+ +time in seconds: *([\d.]+)", text)))


def read_table(path: Path) -> np.ndarray:
    rows = [line.replace(",", " ").split() for line in path.read_text().splitlines()]
    return np.array(
        [[re.sub(r"(?<=\d)(?=[+-]\d)", "E", x) for x in row] for row in rows if re.match(r"[-\d]", row[0])], float
    )


def compare_tables(run: dict, directory: Path) -> str:
    """Return the largest difference of a column, as a fraction of the column's root mean square, with its heading."""
    differences = []
    for table in run["tables"]:
        expected, actual = (
            read_table(NONMEM_DIRECTORY / table["path"]),
            read_table(get_copy_path(directory, table["path"])),
        )
        if expected.shape != actual.shape:
            return f"shape {actual.shape}, not {expected.shape}"
        errors = np.sqrt(((actual - expected) ** 2).mean(axis=0) / np.maximum((expected**2).mean(axis=0), 1e-6))
        headings = table["columns"] or map(str, range(len(errors)))
        differences += [
            x for x in zip(np.nan_to_num(errors, nan=np.inf), headings, strict=True) if x[1] not in RANDOM_COLUMNS
        ]
    return "{:.1%} ({})".format(*max(differences)) if differences else ""


def has_same_estimates(result: dict, expected: dict[str, float], errors: dict[str, float]) -> bool:
    """Return whether each estimate is within 0.25 of NONMEM's standard errors, or else each THETA within 1%."""
    actual = {f"THETA{index + 1}": value for index, value in enumerate(result["theta"])}
    limits = {name: 0.01 * abs(value) for name, value in actual.items()}
    for kind in ("omega", "sigma"):
        actual |= {
            f"{kind.upper()}({i + 1},{j + 1})": x for (i, j), x in np.ndenumerate(result[kind] or np.empty((0, 0)))
        }
    limits |= {name: 0.25 * error for name, error in errors.items() if error and name in actual}
    return all(abs(actual[name] - expected.get(name, actual[name])) <= limit for name, limit in limits.items())


def compare_run(run: dict, directory: Path, totals: dict[str, list]) -> list[object]:
    result, method = execute_run(run, directory), (run["estimation_methods"] or [""])[-1]
    if result.get("error") == "stopped":
        result |= {"verdict": "stopped at its time limit", "objective": None, "standard_errors": {}}
    elif "error" in result:
        return [run["name"], method, f"refused: {result['error'].rpartition(': ')[2]}", *[""] * 6]
    difference = errors = tables = ratio = ""
    expected_errors = (run["steps"][-1].get("standard_errors") or {}) if run["steps"] else {}
    is_given_point = result["verdict"] in ("evaluated", "simulated")
    is_same_point = is_given_point and "$SIM" not in run["features"]
    # SAEM's objective is not a likelihood, ITS reports FOCE's, and simulated data differ.
    if run["objective"] is not None and method not in ("SAEM", "ITS") and not is_given_point:
        change = result["objective"] - run["objective"] if result["objective"] is not None else np.inf
        totals["objective"].append(change <= 0.1)
        difference = f"{change:+z.3f}" + " (missed)" * (change > 0.1)
        is_same_point = abs(change) < (NOISY_SAME_POINT_DIFFERENCE if "IMP" in method else SAME_POINT_DIFFERENCE)
        is_same_point = is_same_point and has_same_estimates(result, run["estimates"] or {}, expected_errors)
    ratios = {x: y / expected_errors[x] - 1 for x, y in result["standard_errors"].items() if expected_errors.get(x)}
    if is_same_point and ratios:
        name = max(ratios, key=lambda x: abs(ratios[x]))
        totals["errors"].append(abs(ratios[name]) <= 0.05)
        errors = f"{ratios[name]:+.1%} ({name})"
    if is_same_point:
        tables = compare_tables(run, directory)
    totals["seconds"].append(result["cpu_seconds"])
    if (nonmem_seconds := read_nonmem_seconds(run)) > 10:
        totals["ratio"].append(ratio := nonmem_seconds / result["cpu_seconds"])
    times = result["cpu_seconds"], f"{nonmem_seconds:.1f}" * bool(nonmem_seconds), ratio
    return [run["name"], method, result["verdict"], difference, errors, tables, *times]


def compare_pharmpy(runs: list[dict], directory: Path, python: str) -> None:
    paths = [
        path
        for x in runs
        for path in (NONMEM_DIRECTORY / x["control_stream"], get_copy_path(directory, x["control_stream"]))
    ]
    output = subprocess.run([python, "-c", PHARMPY_SCRIPT, *paths], capture_output=True, text=True, check=True).stdout
    fields = json.loads(output.splitlines()[-1])
    rows = [
        [run["name"], len(expected), len(actual), " ".join(sorted(set(expected) - set(actual)))]
        for run, expected, actual in zip(runs, fields[::2], fields[1::2], strict=True)
        if expected
    ]
    print_table(["Run", "Results that Pharmpy reads from NONMEM", "From monro", "Missing"], rows)


def main(arguments: argparse.Namespace, directory: Path) -> None:
    runs = [run for name, run in load_manifest().items() if any(part in name for part in arguments.names)]
    totals: dict[str, list] = {"objective": [], "errors": [], "seconds": [], "ratio": []}
    header = ["Run", "Last step", "Verdict", "Objective less NONMEM's", "Largest difference in an SE", "In a table"]
    print_table([*header, "CPU s", "NONMEM's s", "Ratio"], (compare_run(run, directory, totals) for run in runs))
    print(f"Objective at most 0.1 above NONMEM's: {sum(totals['objective'])} of {len(totals['objective'])}.")
    print(f"Every standard error within 5%: {sum(totals['errors'])} of {len(totals['errors'])}.")
    print(
        f"Median ratio on {len(totals['ratio'])} runs over 10 s: {statistics.median(totals['ratio'] or [np.nan]):.1f}."
    )
    print(f"Longest run: {max(totals['seconds'], default=0):.1f} CPU s.\n")
    if arguments.pharmpy:
        compare_pharmpy(runs, directory, arguments.pharmpy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[""])
    parser.add_argument(
        "--directory", type=Path, help="Keep the copies and their results here, and reuse earlier ones."
    )
    parser.add_argument(
        "--pharmpy", metavar="PYTHON", help="An interpreter with pharmpy-core, which reads the results."
    )
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parsed, parsed.directory or Path(temporary_directory))
