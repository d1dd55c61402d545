"""Speed of the replicated study against a minimal Numba loop, the solver's overhead, and `monro gain`."""

from timing import measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import itertools  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import numba  # noqa: E402
import numpy as np  # noqa: E402

from monro.approximation import Kesten, Linear, Power, replicate, solve  # noqa: E402


@numba.njit(fastmath=True)
def run_baseline_loop(gains, runs, generator):
    errors = np.zeros(runs)
    for gain in gains:
        for run in range(runs):
            errors[run] += gain * (generator.standard_normal() - errors[run])
    return errors


def measure_study(steps, runs):
    schedule, million_updates = Power(), steps * runs / 1e6
    monro_rate = million_updates / measure_best_time(lambda: replicate(schedule, Linear(), steps, runs))
    baseline_rate = million_updates / measure_best_time(
        lambda: run_baseline_loop(schedule.compute_gains(steps), runs, np.random.default_rng(0))
    )
    return f"{runs:,} runs of {steps:,} steps", round(monro_rate), round(baseline_rate), "100, or half of Numba"


def measure_solver(name, dimension, steps, **options):
    """Return a row with the solver's overhead per call: its total time minus that of as many direct calls."""
    noise = np.random.default_rng(0).standard_normal((100_003, dimension))
    draws = itertools.cycle(noise[:, 0].tolist() if dimension == 1 else list(noise))
    start, call_counts = 0.0 if dimension == 1 else np.zeros(dimension), []

    def draw_direction(x):
        return 3.0 - x + next(draws)

    total_seconds = measure_best_time(
        lambda: call_counts.append(solve(draw_direction, start, steps=steps, **options).calls)
    )
    function_seconds = measure_best_time(lambda: [draw_direction(start) for _ in range(min(call_counts))])
    return name, f"{steps:,}", 1e6 * (total_seconds - function_seconds) / min(call_counts), "under 10"


def measure_command(steps):
    command = [Path(sys.executable).with_name("monro"), "gain", "--steps", str(steps), "--json"]
    return f"monro gain --steps {steps}", measure_best_time(
        lambda: subprocess.run(command, check=True, capture_output=True)
    )


if __name__ == "__main__":
    start_time = time.perf_counter()
    replicate(Power(), Linear(), 10, 10)
    first_study_seconds = time.perf_counter() - start_time
    print_table(
        ["Replicated study", "monro, million updates/s", "minimal Numba loop", "Target"],
        [measure_study(2000, 1000), measure_study(10_000, 20_000), measure_study(1_000_000, 128)],
    )
    print_table(
        ["Solver", "Steps", "Added per call, microseconds", "Target"],
        [
            measure_solver("scalar", 1, 2000),
            measure_solver("scalar", 1, 200_000),
            measure_solver("5 coordinates", 5, 2000),
            measure_solver("5 coordinates", 5, 50_000),
            measure_solver("5 coordinates, bounds, Kesten", 5, 50_000, schedule=Kesten(), bounds=(-9, 9)),
        ],
    )
    rows = [
        ("first study (imports and compiling)", first_study_seconds),
        measure_command(2000),
        measure_command(10_000_000),
    ]
    print_table(["Start to finish", "Seconds"], rows)
