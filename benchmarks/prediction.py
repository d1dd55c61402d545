"""Prediction beside rxode2 on one core, and the cost of one draw in the subject kernel.

rxode2 runs from the conda prefix given as --r-prefix or in MONRO_R_PREFIX. Each program has its default tolerance.
"""

from timing import measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import argparse  # noqa: E402
import os  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
import time  # noqa: E402
from functools import partial  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402

import monro as mo  # noqa: E402
from monro.kernels import EventTable, compile_subject_kernel  # noqa: E402

SUBJECT_COUNTS = (100, 10_000)
SAMPLE_TIMES = (0.25, 0.5, 1, 2, 4, 8, 12, 23.9, 47.9, 95.9, 144.5, 145, 146, 148, 152, 156, 168, 192, 216, 240)

MODELS_SOURCE = """
import monro as mo

@mo.model
def closed(WT, ka=1, cl=4, v=70, q=4, vp=50):
    return mo.pk(ka=ka, cl=cl * (WT / 70) ** 0.75, v=v * WT / 70, q=q, vp=vp)

@mo.model
def ode(WT, ka=1, vmax=1000, km=250, v=70):
    gut, body = mo.state(), mo.state()
    conc = body / (v * WT / 70)
    mo.ode({gut: -ka * gut, body: ka * gut - vmax * conc / (km + conc)})
    return conc
"""

RXODE2_SCRIPT = """
suppressMessages(library(rxode2)); setRxThreads(1); data.table::setDTthreads(1)
arguments <- commandArgs(TRUE)
code <- list(
  closed = "ka = 1; cl = 4 * (WT / 70)^0.75; v = WT; q = 4; vp = 50; conc = linCmt()",
  ode = "conc = body / WT; d/dt(gut) = -gut; d/dt(body) = gut - 1000 * conc / (250 + conc)")
model <- rxode2(code[[arguments[1]]])
rows <- as.data.frame(data.table::fread(arguments[2]))
solve <- function() rxSolve(model, rows, cores = 1, returnType = "data.frame")
data.table::fwrite(solve()[c("id", "time", "conc")], arguments[3])
process_seconds <- proc.time()[["elapsed"]]
cat(process_seconds, min(replicate(3, {start <- Sys.time(); solve(); as.numeric(Sys.time() - start, units = "secs")})))
"""


def build_trial_table(subject_count: int) -> pd.DataFrame:
    """Return seven daily doses and twenty samples, at times that differ a little between subjects."""
    rng = np.random.default_rng(1)
    times = np.array([*range(0, 145, 24), *SAMPLE_TIMES], float)
    is_dose = np.arange(len(times)) < 7
    order = np.argsort(times)
    times, is_dose = times[order], is_dose[order]
    actual_times = times + ~is_dose * rng.uniform(-0.05, 0.05, (subject_count, len(times))).round(3)
    return pd.DataFrame(
        {
            "ID": np.repeat(np.arange(1, subject_count + 1), len(times)),
            "TIME": actual_times.round(3).ravel(),
            "AMT": np.tile(20_000.0 * is_dose, subject_count),
            "EVID": np.tile(is_dose.astype(int), subject_count),
            "WT": np.repeat(rng.uniform(45, 110, subject_count).round(1), len(times)),
        }
    )


def compare_with_rxode2(directory: Path, r_prefix: str | None) -> None:
    (directory / "models.py").write_text(MODELS_SOURCE)
    (directory / "peer.R").write_text(RXODE2_SCRIPT)
    data_path, peer_output_path, table_rows = directory / "data.csv", directory / "peer.csv", []
    for subject_count in SUBJECT_COUNTS:
        rows = build_trial_table(subject_count)
        rows.to_csv(data_path, index=False)
        for name in ("closed", "ode"):
            source = f"{directory / 'models.py'}:{name}"
            predict = partial(mo.predict, mo.load_model(source), rows, threads=1)
            predictions, seconds = predict()["PRED"], measure_best_time(predict)
            command = [sys.executable, "-c", "from monro.cli import main; main()", "predict", source, data_path]
            process_seconds = measure_best_time(
                partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), 2
            )
            peer_process_seconds = peer_seconds = max_difference = float("nan")
            if r_prefix:
                rscript = ["micromamba", "run", "-p", r_prefix, "Rscript"]
                command = [*rscript, directory / "peer.R", name, data_path, peer_output_path]
                peer_stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                peer_process_seconds, peer_seconds = map(float, peer_stdout.split()[-2:])
                max_difference = float(np.abs(pd.read_csv(peer_output_path)["conc"] / predictions - 1).max())
            target = "5" if subject_count == SUBJECT_COUNTS[-1] else ""
            in_process = [seconds, peer_seconds, peer_seconds / seconds, target]
            table_rows.append([name, subject_count, *in_process, process_seconds, peer_process_seconds, max_difference])
    header = ["Model", "Subjects", "Table to table, s", "rxode2, s", "Times faster", "Target"]
    print_table([*header, "Whole process, s", "rxode2, s", "Largest relative difference"], table_rows)


def measure_kernel_cost(directory: Path) -> None:
    table_rows = []
    for name in ("closed", "ode"):
        model = mo.load_model(f"{directory / 'models.py'}:{name}")
        event_table = EventTable(model, mo.read(build_trial_table(100)), "samples")
        start = time.perf_counter()
        kernel = compile_subject_kernel(
            event_table, lambda observation_model, censored: [observation_model.prediction], with_likelihood=False
        )
        compile_seconds = time.perf_counter() - start
        multipliers = np.exp(0.3 * np.random.default_rng(1).normal(size=(100, len(model.parameters), 320)))
        inputs = multipliers * [[parameter.start] for parameter in model.parameters]
        table_rows.append(
            [name, compile_seconds, measure_best_time(partial(kernel.run_subjects, inputs), 5) / 32_000 * 1e9]
        )
    print_table(["Model, 27 rows, 32 lanes", "Compile, s", "Per draw, ns"], table_rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--r-prefix", default=os.environ.get("MONRO_R_PREFIX"))
    r_prefix = parser.parse_args().r_prefix
    if not r_prefix:
        print("rxode2 is skipped: give --r-prefix or set MONRO_R_PREFIX.\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_with_rxode2(Path(temporary_directory), r_prefix)
        measure_kernel_cost(Path(temporary_directory))
