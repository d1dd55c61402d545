"""Timing of nlmixr2 and monro as separate processes, on the reference cases.

MONRO_R_PREFIX names a conda environment with nlmixr2, and MONRO_REFERENCE the directory of cases, data and R scripts.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REFERENCE_DIRECTORY = Path(os.environ.get("MONRO_REFERENCE", ROOT.parent / "shared/reference"))
MONRO_COMMAND = Path(sys.executable).with_name("monro")


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    megabytes: float
    output: str


def run_process(*command: object) -> ProcessResult:
    """Run a cold process, and return its wall-clock time, peak memory and standard output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode and not (process.returncode == 1 and command[0] == MONRO_COMMAND):
            raise RuntimeError(f"{command} ended with status {process.returncode}:\n{errors.read()}")
        return ProcessResult(seconds, usage.ru_maxrss / 1024, output.read())


def get_case_paths(case: str) -> tuple[Path, Path]:
    """Return the paths of a reference case's model and data."""
    return ROOT / f"examples/{case}.py", REFERENCE_DIRECTORY / f"data/{case}.csv"


def measure_nlmixr2_times(case: str) -> tuple[float, float]:
    """Return the seconds of the complete R process, and of its SAEM step alone."""
    if "MONRO_R_PREFIX" not in os.environ:
        sys.exit("Set MONRO_R_PREFIX to an environment with nlmixr2; docs/benchmarks.md says how to make one.")
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "out.json")
        script = REFERENCE_DIRECTORY / f"nlmixr2/{case}.R"
        result = run_process(
            "micromamba",
            "run",
            "-p",
            os.environ["MONRO_R_PREFIX"],
            "Rscript",
            script,
            get_case_paths(case)[1],
            output_path,
        )
        return result.seconds, json.loads(output_path.read_text())["fit_time"]["saem"]


def measure_nlmixr2_process(case: str) -> float:
    """Return the seconds of one fit, including process start-up."""
    return measure_nlmixr2_times(case)[0]
