"""The bootstrap on two cores: against one fit by nlmixr2, and from one worker to two."""

import json
import os
import tempfile
from pathlib import Path

from peer import MONRO_COMMAND, get_case_paths, measure_nlmixr2_process, run_process
from timing import measure_best_time, print_table

REPLICATE_COUNT = 200


def main():
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    import monro as mo

    with tempfile.TemporaryDirectory() as directory:
        fit_path = Path(directory, "warfarin.fit")
        mo.fit(*get_case_paths("warfarin_pk"), progress=False).save(fit_path)
        parallel_run, serial_run = (
            run_process(
                MONRO_COMMAND,
                "bootstrap",
                fit_path,
                "--replicates",
                REPLICATE_COUNT,
                "--workers",
                worker_count,
                "--json",
            )
            for worker_count in (2, 1)
        )
    parallel_result, serial_result = json.loads(parallel_run.output), json.loads(serial_run.output)
    peer_seconds = measure_nlmixr2_process("warfarin_pk")
    theophylline_fit = mo.fit(*get_case_paths("theophylline"), progress=False)
    jobs = {
        f"bootstrap, {REPLICATE_COUNT} replicates": lambda: mo.bootstrap(
            theophylline_fit, REPLICATE_COUNT, progress=False
        ),
        "profiles of all 7 parameters": lambda: mo.profile(theophylline_fit, progress=False),
        "search of WT on 3 parameters": lambda: mo.covariate_search(
            theophylline_fit, ["ka", "cl", "v"], "WT", progress=False
        ),
    }
    print_table(
        ["Job", "Figure", "Target"],
        [
            ["nlmixr2, one fit of warfarin_pk, s", peer_seconds, ""],
            [
                f"`monro bootstrap`, {REPLICATE_COUNT} replicates of it on two workers, s",
                parallel_run.seconds,
                f"under {peer_seconds:.3g}",
            ],
            ["The same on one worker, s", serial_run.seconds, ""],
            ["From one worker to two", f"{serial_run.seconds / parallel_run.seconds:.2f}x", "1.8x or more"],
            ["Replicates that arrived", parallel_result["arrived"], ""],
            ["The same numbers on one worker and two", parallel_result == serial_result, True],
            *([f"Theophylline from Python, {name}, s", measure_best_time(job, 1), ""] for name, job in jobs.items()),
        ],
    )


if __name__ == "__main__":
    main()
