"""Benchmarks of trial simulation against a minimal Numba loop, exact evaluation, memory, threads and live enrolment."""

# ruff: noqa: B023, E402, NPY002

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from timing import measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import numba
import numpy as np

from monro.allocation import Design, Scenario, Trial, analyse, evaluate, sample_size

RATES = (0.7, 0.5)


@numba.njit
def simulate_with_numba(runs, patients, burn_in, first_rate, second_rate):
    """DBCD(2) with the RSIHR target. It computes only the mean share: no tests, no errors and no fair coin."""
    proportion_sum = 0.0
    for _ in range(runs):
        first_size = second_size = first_successes = second_successes = 0.0
        for patient in range(patients):
            if patient < 2 * burn_in:
                probability = (burn_in - first_size) / (2 * burn_in - patient)
            else:
                a, b = (
                    np.sqrt((first_successes + 0.5) / (first_size + 1)),
                    np.sqrt((second_successes + 0.5) / (second_size + 1)),
                )
                a, b = a * a * a * second_size * second_size, b * b * b * first_size * first_size
                probability = a / (a + b)
            if np.random.random() < probability:
                first_size += 1
                first_successes += np.random.random() < first_rate
            else:
                second_size += 1
                second_successes += np.random.random() < second_rate
        proportion_sum += first_size / patients
    return proportion_sum / runs


def run_command(*options):
    program = [sys.executable, "-c", "from monro.cli import main; main()"]
    return json.loads(subprocess.run([*program, *map(str, options), "--json"], capture_output=True, check=True).stdout)


def run_trial_command(patients, *options):
    return run_command("trial", "--rule", "dbcd", "--rates", *RATES, "--patients", patients, *options)


def measure_dbcd_throughput():
    simulate_with_numba(1, 200, 10, *RATES)
    rows = []
    for patients, runs in ((200, 10_000), (200, 1_000_000), (4000, 20_000)):
        design, numba_run_count = Design("dbcd", patients), min(runs, 20_000_000 // patients)
        numba_throughput = numba_run_count / measure_best_time(
            lambda: simulate_with_numba(numba_run_count, patients, 10, *RATES)
        )
        api_throughput = runs / measure_best_time(lambda: evaluate(design, RATES, runs))
        command_throughput = runs / measure_best_time(lambda: run_trial_command(patients, "--runs", runs), 2)
        result = evaluate(design, RATES, numba_run_count)
        assert (
            abs(simulate_with_numba(numba_run_count, patients, 10, *RATES) - result.share[0])
            < 7 * result.mc_error.share[0]
        )
        target = "150,000, or 0.67x Numba" if patients == 200 else ""
        rows.append(
            [
                patients,
                f"{runs:,}",
                *(f"{x:,.0f}" for x in (api_throughput, command_throughput, numba_throughput)),
                f"{api_throughput / numba_throughput:.1f}x",
                target,
            ]
        )
    print("DBCD trials a second on one core. monro's times include compiling, and as many fair-coin trials again.\n")
    print_table(["Patients", "Runs", "monro", "Command", "Minimal Numba loop", "monro / Numba", "Target"], rows)


def measure_rule_throughput():
    cases = [(rule, Scenario(RATES)) for rule in ("erade", "step-size", "rpw", "drop-the-loser", "thompson")]
    cases += [("dbcd", Scenario(RATES, delay=20)), ("dbcd", Scenario(means=[0, 1, 2], sds=1))]
    rows = []
    for rule, scenario in cases:
        design = Design(rule, 200, scenario.arm_count, "binary" if scenario.is_binary else "normal")
        seconds = measure_best_time(lambda: evaluate(design, scenario, 200_000), 2)
        rows.append([rule, scenario, f"{200_000 / seconds:,.0f}"])
    print_table(["Rule, 200 patients", "Scenario", "Trials a second"], rows)


def measure_job_times():
    design, rng = Design("dbcd", 200), np.random.default_rng(0)
    arms, outcomes = np.arange(200) % 2, rng.integers(2, size=200)
    jobs = [
        ("Exact DBCD, 200 patients, with the fair coin", lambda: evaluate(design, RATES), "about 1"),
        ("The same as a command, with the null line", lambda: run_trial_command(200, "--exact"), "about 1"),
        ("Exact Thompson, 200 patients", lambda: evaluate(Design("thompson", 200), RATES), ""),
        ("Exact DBCD, 400 patients", lambda: evaluate(Design("dbcd", 400), RATES), ""),
        ("Sample size for the re-randomisation test", lambda: sample_size("dbcd", RATES), ""),
        ("Analysis of 200 patients, 99,999 reruns", lambda: analyse(design, arms, outcomes), ""),
    ]
    rows = [[name, measure_best_time(job, 2), target] for name, job, target in jobs]
    with tempfile.TemporaryDirectory() as directory:
        trial, start = Trial.start(Path(directory, "trial"), Design("dbcd", 1000)), time.perf_counter()
        for patient in range(300):
            trial.record(trial.enrol(patient).patient, patient % 2)
        rows.append(["Live action in Python, on disk", (time.perf_counter() - start) / 600, ""])
        rows.append(
            [
                "Live enrolment as a command",
                measure_best_time(lambda: run_command("live", "enrol", trial.path, os.urandom(4).hex())),
                "",
            ]
        )
    print_table(["Job", "Seconds", "Target"], rows)


def check_invariants():
    design, peaks = Design("dbcd", 200), []
    for runs in (30_000, 3_000_000):
        tracemalloc.start()
        evaluate(design, RATES, runs)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()
    single_thread, *multi_thread = (evaluate(design, RATES, 100_001, threads=threads) for threads in (1, 2, 5))
    rows = [
        ["Peak allocation at 30,000 and 3,000,000 runs", " and ".join(peaks), "the same"],
        [
            "Results on 1, 2 and 5 threads",
            "identical" if multi_thread == [single_thread, single_thread] else "DIFFERENT",
            "identical",
        ],
    ]
    print_table(["Check", "Result", "Target"], rows)


if __name__ == "__main__":
    measure_dbcd_throughput()
    measure_rule_throughput()
    measure_job_times()
    check_invariants()
