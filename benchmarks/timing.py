"""Timing and table output for all benchmarks."""

import compileall
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence


def pin_to_one_core() -> None:
    """Restrict this process and its children to one core. Call it before importing NumPy, so BLAS starts one thread."""
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def compile_sources() -> None:
    """Write monro's bytecode, as installation does. Without it, every cold run of a checkout would compile it."""
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("monro").origin), quiet=1)


def measure_best_time(action: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall-clock seconds of `repeats` calls, since timing noise is never negative."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start)
    return min(durations)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, one row as soon as it is available."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
