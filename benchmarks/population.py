"""monro's default fit beside nlmixr2's SAEM, both as cold processes on one core. All cases take half an hour."""

import argparse
import json
import os
from statistics import median

from peer import MONRO_COMMAND, get_case_paths, measure_nlmixr2_times, run_process
from timing import compile_sources, pin_to_one_core, print_table

# The minimum speed-up for the complete process, and for estimation alone.
TARGETS = {
    "theophylline": (6, 150),
    "phenobarbital": (None, 150),
    "warfarin_pk": (None, 150),
    "oral_2cpt": (100, 200),
    "mavoglurant": (None, 150),
    "oral_1cpt_mm": (100, 200),
    "warfarin_pkpd": (None, 200),
    "nimotuzumab": (None, 200),
}


def measure_monro_fit(case: str) -> dict[str, float]:
    """Return the median times and the maximum memory over seeds 1 to 5."""
    runs = [
        run_process(MONRO_COMMAND, "fit", *get_case_paths(case), "--json", "--threads", 1, "--seed", seed)
        for seed in range(1, 6)
    ]
    seconds = [json.loads(run.output)["seconds"] for run in runs]
    medians = {name: median(timing[name] for timing in seconds) for name in seconds[0]}
    return medians | {"process": median(run.seconds for run in runs), "megabytes": max(run.megabytes for run in runs)}


def compare_with_nlmixr2(case: str) -> list[object]:
    peer_process_seconds, peer_saem_seconds = measure_nlmixr2_times(case)
    measured, (process_target, estimate_target) = measure_monro_fit(case), TARGETS[case]
    return [
        case,
        peer_process_seconds,
        measured["process"],
        f"{peer_process_seconds / measured['process']:.0f}x" + (f" ({process_target})" if process_target else ""),
        peer_saem_seconds,
        measured["estimate"],
        f"{peer_saem_seconds / measured['estimate']:.0f}x ({estimate_target})",
        measured["compile"],
        f"{measured['kernel'] / measured['estimate']:.0%}",
        round(measured["megabytes"]),
    ]


def compare_thread_counts(case: str) -> list[object]:
    """Return medians over pairs of consecutive runs, since the machine's speed drifts."""

    def measure_estimation(seed: int, threads: int) -> float:
        result = run_process(
            MONRO_COMMAND, "fit", *get_case_paths(case), "--json", "--threads", threads, "--seed", seed
        )
        return json.loads(result.output)["seconds"]["estimate"]

    pairs = [(measure_estimation(seed, 1), measure_estimation(seed, 2)) for seed in range(1, 11)]
    return [case, *map(median, zip(*pairs, strict=True)), median(serial / parallel for serial, parallel in pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(TARGETS))
    parser.add_argument("--threads", action="store_true", help="compare two threads with one instead")
    options = parser.parse_args()
    compile_sources()
    if options.threads:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        print_table(["Case", "One thread, s", "Two, s", "Speed-up"], map(compare_thread_counts, options.cases))
        return
    pin_to_one_core()
    header = [
        "Case",
        "nlmixr2 process, s",
        "monro process, s",
        "Ratio (target)",
        "nlmixr2 SAEM, s",
        "monro estimation, s",
    ]
    print_table(
        [*header, "Ratio (target)", "Compile, s", "In kernels", "Peak MB"], map(compare_with_nlmixr2, options.cases)
    )


if __name__ == "__main__":
    main()
