"""How often a default fit finds the best maximum from a poor start, and the coverage of its intervals.

Each parameter starts at twice or half its true value. The best -2LL known for a data set is the lowest of that fit, a
local optimisation from the true values, and two fits with twelve starts (around the true values and the poor start).
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from designs import STUDY_DESIGNS
from timing import print_table

import monro as mo


def simulate_problem(design_name: str, seed: int) -> tuple[mo.Model, mo.Dataset, dict[str, float]]:
    study = STUDY_DESIGNS[design_name]
    data = mo.simulate(study.model, study.build_records(seed), seed=seed, threads=1).dataset()
    rng = np.random.default_rng([seed, 1])
    return study.model, data, {key: value * rng.choice([0.5, 2]) for key, value in study.model.starts.items()}


def run_replicate(design_name: str, seed: int, long_run_count: int = 2) -> dict:
    model, data, start = simulate_problem(design_name, seed)
    fit_options = {"threads": 1, "progress": False}
    fit = mo.fit(model, data, start=start, seed=seed, **fit_options)
    reference_options = [{"starts": 0}, {"starts": 12}, {"starts": 12, "start": start}][: 1 + long_run_count]
    reference_fits = [
        mo.fit(model, data, seed=seed + 1000 * run_number, **options, **fit_options)
        for run_number, options in enumerate(reference_options, 1)
    ]
    estimates, truth = fit.estimates.values(), np.array(list(model.starts.values()))
    low, value, high = np.array([(estimate.low, estimate.value, estimate.high) for estimate in estimates]).T
    excess_deviance = fit.minus_2_log_likelihood - min(
        candidate.minus_2_log_likelihood for candidate in (fit, *reference_fits)
    )
    if excess_deviance > 2:
        print(f"{design_name}, data set {seed}: {fit.verdict}, {excess_deviance:.1f} above the best", file=sys.stderr)
    return {
        "excess_deviance": excess_deviance,
        "arrived": fit.arrived,
        "seconds": fit.seconds["estimate"],
        "error": value / truth - 1,
        "covered": np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high)),
    }


def summarise_replicates(design_name: str, replicates: list[dict]) -> list:
    columns = {key: np.array([replicate[key] for replicate in replicates]) for key in replicates[0]}
    is_near_best, names = columns["excess_deviance"] <= 2, list(STUDY_DESIGNS[design_name].model.starts)
    bias, coverage = np.median(columns["error"], axis=0), np.nanmean(columns["covered"], axis=0)
    worst_bias_index, worst_coverage_index = np.abs(bias).argmax(), coverage.argmin()
    return [
        design_name,
        f"{is_near_best.sum()} of {len(is_near_best)}",
        columns["arrived"].sum(),
        (columns["arrived"] & ~is_near_best).sum(),
        f"{np.median(np.abs(bias)):.1%}; {bias[worst_bias_index]:+.0%} for {names[worst_bias_index]}",
        f"{np.nanmean(columns['covered']):.1%}; {coverage[worst_coverage_index]:.0%} for {names[worst_coverage_index]}",
        f"{np.isnan(columns['covered']).mean():.1%}",
        float(np.median(columns["seconds"])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--first", type=int, default=1001, help="the first data set's seed")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--long-runs", type=int, default=2, choices=range(3), help="reference fits with twelve starts")
    parser.add_argument("designs", nargs="*", default=list(STUDY_DESIGNS))
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.sets)
    with ProcessPoolExecutor(options.workers) as pool:
        run = partial(run_replicate, long_run_count=options.long_runs)
        rows = (
            summarise_replicates(design_name, list(pool.map(run, [design_name] * len(seeds), seeds)))
            for design_name in options.designs
        )
        header = [
            "Design",
            "Within 2 of the best",
            "Arrived",
            "Arrived but not within 2",
            "Median bias: typical; worst",
        ]
        print_table([*header, "Coverage: all; worst", "No interval", "Median seconds"], rows)


if __name__ == "__main__":
    main()
