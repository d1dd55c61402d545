"""Time to read and validate a data set, relative to pandas.read_csv."""

from timing import measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import subprocess  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
from functools import partial  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402

from monro.data import read  # noqa: E402

ROWS_PER_SUBJECT = 20
# Dialect name -> the options of DataFrame.to_csv and of pandas.read_csv.
DIALECTS = {
    "commas": ({}, {}),
    "semicolons, decimal commas": ({"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}),
    "spaces": ({"sep": " "}, {"sep": r"\s+"}),
}
# A child's peak memory starts at its parent's, so a small intermediate process starts it.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3))"
)


def generate_trial_table(row_count: int, rows_per_subject: int = ROWS_PER_SUBJECT) -> pd.DataFrame:
    rng = np.random.default_rng(1)
    subject, position = np.divmod(np.arange(row_count), rows_per_subject)
    is_dose = position % 10 == 0
    return pd.DataFrame(
        {
            "ID": subject + 1,
            "TIME": (2.4 * position + ~is_dose * rng.random(row_count)).round(2),
            "AMT": np.where(is_dose, 100, np.nan),
            "DV": np.where(is_dose, np.nan, rng.lognormal(1, 1, row_count).round(4)),
            "EVID": is_dose.astype(int),
            "MDV": is_dose.astype(int),
            "CMT": np.where(is_dose, 1, 2),
            "WT": rng.normal(70, 10, row_count).round(1)[subject],
            "SEX": rng.choice(["F", "M"], row_count)[subject],
        }
    )


def main() -> None:
    warm_results, cold_results = [], []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "trial.csv"
        for row_count in (200, 100_000, 1_000_000, 2_000_000):
            table = generate_trial_table(row_count)
            target = "at most 3" if row_count == 1_000_000 else ""
            for dialect, (write_options, pandas_options) in DIALECTS.items() if target else list(DIALECTS.items())[:1]:
                table.to_csv(path, index=False, na_rep=".", **write_options)
                assert read(path).observed.sum() == table["DV"].count()
                warm_results.append(
                    (f"{row_count:,}", dialect, *compare_in_process(path, row_count, target, **pandas_options))
                )
                if dialect == "commas":
                    cold_results.append((f"{row_count:,}", *compare_cold_processes(path), target))
        for rows_per_subject in (20, 8, 4):
            narrow = generate_trial_table(1_000_000, rows_per_subject)[["ID", "TIME", "AMT", "DV", "WT"]]
            narrow.to_csv(path, index=False, na_rep=".")
            name = f"five columns, {rows_per_subject} rows a subject"
            warm_results.append(("1,000,000", name, *compare_in_process(path, len(narrow), "at most 3")))
    print_table(("rows", "file", "pandas, s", "monro, s", "ratio", "target", "monro, ns a row"), warm_results)
    print_table(
        ("rows", "pandas, MB", "`monro data`, MB", "pandas, s", "`monro data`, s", "ratio", "target"), cold_results
    )


def compare_in_process(path: Path, row_count: int, target: str, **pandas_options: str) -> tuple[object, ...]:
    pandas_seconds, monro_seconds = (
        measure_best_time(partial(pd.read_csv, path, na_values=".", **pandas_options)),
        measure_best_time(partial(read, path)),
    )
    return pandas_seconds, monro_seconds, monro_seconds / pandas_seconds, target, 1e9 * monro_seconds / row_count


def compare_cold_processes(path: Path) -> tuple[object, ...]:
    commands = (
        [sys.executable, "-c", "import sys, pandas; pandas.read_csv(sys.argv[1], na_values='.')", path],
        [sys.executable, "-c", "from monro.cli import main; main()", "data", path, "--json"],
    )
    peak_megabytes = [
        round(float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command])))
        for command in commands
    ]
    pandas_seconds, monro_seconds = (
        measure_best_time(partial(subprocess.check_output, command), 2) for command in commands
    )
    return *peak_megabytes, pandas_seconds, monro_seconds, monro_seconds / pandas_seconds


if __name__ == "__main__":
    main()
