"""Time a predictive check against nlmixr2's vpcSim, and measure the report's time and size, on one core.

nlmixr2 runs from the conda prefix in MONRO_R_PREFIX. Its time excludes compilation and covers only the
simulation; monro's also covers the bins, percentiles and bands. The data are simulated on the oral_2cpt design.
"""

# ruff: noqa: E402
from timing import measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import monro as mo

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
EXAMPLE_DIRECTORY = BENCHMARK_DIRECTORY.parent / "examples"
REPLICATE_COUNT = 500
PARAMETER_VALUES = {"ka": 0.91, "cl": 3.9, "v": 67, "q": 4.4, "vp": 48, "b": 0.2}
PARAMETER_VALUES |= {"sd(ka)": 0.33, "sd(cl)": 0.31, "sd(v)": 0.26, "sd(q)": 0.42, "sd(vp)": 0.28}


def build_oral_2cpt_design() -> pd.DataFrame:
    """120 subjects with 8 doses, the last at steady state, and 58 samples."""
    profile_times = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16, 20])
    dose_times, washout_times = np.array([0, *range(72, 217, 24)]), np.array([24, 36, 48, 60])
    sample_times = np.concatenate(
        [
            profile_times,
            washout_times,
            dose_times[1:] - 0.01,
            144 + profile_times,
            216 + profile_times,
            216 + washout_times,
            [288],
        ]
    )
    schedule = pd.DataFrame(
        {"TIME": [*dose_times, *sample_times], "EVID": [1] * len(dose_times) + [0] * len(sample_times)}
    )
    table = pd.DataFrame({"ID": range(1, 121), "AMT": [1e4, 3e4, 6e4, 12e4] * 30}).merge(schedule, how="cross")
    is_steady_state = (table.TIME == 216) * table.EVID
    return table.assign(
        AMT=table.AMT * table.EVID, CMT=2 - table.EVID, SS=is_steady_state, II=24 * is_steady_state
    ).sort_values(["ID", "TIME"])


def measure_vpc_sim(data_path: Path) -> float:
    if not (prefix := os.environ.get("MONRO_R_PREFIX")):
        print("nlmixr2 is skipped: set MONRO_R_PREFIX.\n")
        return float("nan")
    command = [
        "micromamba",
        "run",
        "-p",
        prefix,
        "Rscript",
        BENCHMARK_DIRECTORY / "checks.R",
        data_path,
        REPLICATE_COUNT,
        *PARAMETER_VALUES.values(),
    ]
    stdout = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    return float(stdout.split()[-1])


def measure_predictive_check(directory: Path) -> None:
    model = mo.load_model(EXAMPLE_DIRECTORY / "oral_2cpt.py").starting_at(PARAMETER_VALUES)
    mo.write_csv(
        mo.simulate(model, build_oral_2cpt_design()).records(), data_path := directory / "oral_2cpt.csv", missing="."
    )
    run_check = partial(mo.predictive_check, mo.evaluate(model, data_path), replicates=REPLICATE_COUNT, threads=1)
    first_seconds, best_seconds, peer_seconds = (
        measure_best_time(run_check, 1),
        measure_best_time(run_check),
        measure_vpc_sim(data_path),
    )
    header = ["Predictive check", "monro, s", "First call, s", "vpcSim, s", "Times faster", "Target"]
    print_table(
        header,
        [
            [
                f"oral_2cpt, {REPLICATE_COUNT} replicates",
                best_seconds,
                first_seconds,
                peer_seconds,
                peer_seconds / best_seconds,
                "20",
            ]
        ],
    )


def measure_reports(directory: Path) -> None:
    fit = mo.fit(EXAMPLE_DIRECTORY / "theophylline.py", EXAMPLE_DIRECTORY / "data/theophylline.csv", progress=False)
    fit_path, page_path, rows = directory / "run.fit", directory / "page.html", []
    for subject_count, target in ((12, "under 5 s"), (1000, ""), (10_000, "under 10 MB")):
        data = mo.simulate(fit, fit.data.take(np.arange(subject_count) % 12)).dataset()
        (fit if subject_count == 12 else mo.evaluate(fit.fitted_model, data)).save(fit_path)
        command = [sys.executable, "-c", "from monro.cli import main; main()", "report", fit_path, "--out", page_path]
        repeat_count = 2 if subject_count == 12 else 1
        process_seconds = measure_best_time(
            partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), repeat_count
        )
        call_seconds = measure_best_time(partial(mo.write_report, fit_path, page_path), repeat_count)
        rows.append([f"{subject_count:,}", process_seconds, call_seconds, page_path.stat().st_size / 1e6, target])
    print_table(["Theophylline report, subjects", "Whole process, s", "From Python, s", "Page, MB", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_predictive_check(Path(temporary_directory))
        measure_reports(Path(temporary_directory))
