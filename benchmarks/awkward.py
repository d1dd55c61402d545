"""How often a default fit of an awkward problem reaches the maximum, and how often "arrived" is false.

Each seed gives one problem: a model family with changed units, uncentred or collinear covariates, a cut-off, a sparse
design, misspecification and poor starts, drawn at random. The oracle is the best of several fits of its well-scaled
twin from the true values. An oral fit is compared on the flipped side only if it both started and ended there.
With `--method`, both sides use that method, and the problems that it does not accept are left out.
"""

import argparse
import json
import math
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from awkward_families import FAMILIES
from awkward_problems import Problem, draw_problem
from timing import print_table

import monro as mo

FIT_OPTIONS = {"threads": 1, "progress": False, "check_exact": False}
# With the sandwich, no time goes to the limits of intervals.
SCREENING_OPTIONS = {"starts": 0, "iterations": 5, "covariance": "sandwich"}
SCREENED_CUT_COUNT = 3
MAX_GAP = 2.0
MAX_ORACLE_MC_ERROR = 0.5


def compute_terminal_rate(values: dict[str, float], records: pd.DataFrame) -> float:
    """Return the slowest disposition rate of a PK model at the mean covariate effect."""
    effects = values["beta1"] * records["X1"] + values["beta2"] * records["X2"]
    effect = (effects + values["step"] * (records["AGE"] > values["cut"])).mean()
    with np.errstate(all="ignore"):
        k10 = np.exp(np.log(values["cl"]) + effect) / values["v"]
        if "q" not in values:
            return float(k10)
        k12, k21 = np.divide(values["q"], [values["v"], values["vp"]])
        rate_sum = k10 + k12 + k21
        return float(2 * k10 * k21 / (rate_sum + np.sqrt(rate_sum**2 - 4 * k10 * k21)))


def get_values(fit: mo.Fit) -> dict[str, float]:
    """Return the estimates and the fixed values."""
    return fit.model.starts | fit.values


def find_flip_flop_side(values: dict[str, float], records: pd.DataFrame) -> str:
    return "flipped" if "ka" in values and values["ka"] < compute_terminal_rate(values, records) else "ordinary"


def is_separable(fit: mo.Fit) -> bool:
    # The likelihood is constant in a cut-off between adjacent values of its covariate.
    return all(group == ("cut",) for group in fit.inseparable)


def screen_cuts(model: mo.Model, records: pd.DataFrame, seed: int, method: str) -> list[float]:
    """Return the cut-offs between adjacent ages that have the lowest -2LL after a few iterations."""
    ages, data = np.unique(records["AGE"]), mo.read(records)
    cuts = (ages[:-1] + ages[1:]) / 2
    options = SCREENING_OPTIONS | FIT_OPTIONS
    fits = [mo.fit(model.fixing({"cut": cut}), data, method=method, seed=seed, **options) for cut in cuts]
    return cuts[np.argsort([fit.minus_2_log_likelihood for fit in fits])[:SCREENED_CUT_COUNT]].tolist()


def compute_oracle(problem: Problem, seed: int, method: str) -> dict[str, dict]:
    """Return the twin's best fit on each side of the flip-flop."""
    model, records, truth = problem.twin_model, problem.twin_records, problem.twin_model.starts
    runs = [(model, {"starts": 0}), (model, {}), (model, {})]
    models_by_side = [model]
    if "ka" in truth:
        ratio = compute_terminal_rate(truth, records) / truth["ka"]
        models_by_side.append(
            model.starting_at({name: truth[name] * ratio for name in truth.keys() & {"ka", "v", "vp"}})
        )
        runs += [(models_by_side[-1], {"starts": 0}), (models_by_side[-1], {})]
    data = mo.read(records)
    if "cut-off" in problem.features:
        for side_model in models_by_side:
            cuts = screen_cuts(side_model, records, seed, method)
            runs += [(side_model.fixing({"cut": cut}), {"starts": 0}) for cut in cuts]
    fits = [
        mo.fit(run_model, data, method=method, seed=seed + 1000 * run_number, **options, **FIT_OPTIONS)
        for run_number, (run_model, options) in enumerate(runs, 1)
    ]
    precise_fits = [fit for fit in fits if fit.arrived or fit.minus_2_log_likelihood_error < MAX_ORACLE_MC_ERROR]
    oracle = {}
    for fit in sorted(precise_fits or fits, key=lambda fit: np.nan_to_num(fit.minus_2_log_likelihood, nan=math.inf)):
        summary = {
            "deviance": fit.minus_2_log_likelihood,
            "arrived": fit.arrived,
            "is_separable": is_separable(fit),
            "values": get_values(fit),
            "text": str(fit),
        }
        oracle.setdefault(find_flip_flop_side(get_values(fit), records), summary)
    return oracle


def format_values(values: dict[str, float]) -> str:
    return ", ".join(f"{label} {value:.6g}" for label, value in values.items())


def run_problem(seed: int, oracle: dict[str, dict] | None, method: str = "auto") -> dict | None:
    problem = draw_problem(seed)
    try:
        oracle = oracle or compute_oracle(problem, seed, method)
    except mo.InputError:
        if method == "auto":
            raise
        return None
    shift = problem.spelling.compute_deviance_shift(problem.twin_records)
    reference = min(oracle.values(), key=lambda summary: summary["deviance"])
    outcome = {"gap": math.nan, "is_falsely_inseparable": False, "notes": ""}
    start_time = time.process_time()
    try:
        fit = mo.fit(problem.model, problem.records, method=method, seed=seed, **FIT_OPTIONS)
    except Exception as error:  # One fault must not end a long study.
        fit_text = f"{type(error).__name__}: {' '.join(str(error).split())}"
        outcome |= {"verdict": "refused" if isinstance(error, mo.InputError) else "crashed", "notes": fit_text[:160]}
    else:
        fit_text, side = str(fit), find_flip_flop_side(get_values(fit), problem.records)
        start_side = find_flip_flop_side(problem.model.starts, problem.records)
        reference = oracle.get(side if side == start_side else "ordinary", reference)
        outcome |= {
            "verdict": fit.verdict,
            "gap": fit.minus_2_log_likelihood - shift - reference["deviance"],
            "is_falsely_inseparable": reference["is_separable"] and not is_separable(fit),
            "notes": f"boundary {list(fit.boundary)}, inseparable {list(fit.inseparable)}"
            + ", flipped" * (side == "flipped"),
        }
    details = [
        f"Starts: {format_values(problem.model.starts)}",
        f"Oracle in these units: -2LL {reference['deviance'] + shift:.2f} at "
        + format_values(problem.spelling.convert_values(reference["values"])),
        f"\nAwkward fit:\n{fit_text}",
        f"\nOracle's fit of the twin:\n{reference['text']}\n",
    ]
    return outcome | {
        "seed": seed,
        "family": problem.family_name,
        "features": ", ".join(problem.features),
        "seconds": time.process_time() - start_time,
        "oracle": oracle,
        "is_oracle_arrived": reference["arrived"],
        "details": "\n".join(details),
    }


def summarise_outcomes(label: str, outcomes: pd.DataFrame) -> list:
    is_reached, is_arrived = outcomes["gap"] <= MAX_GAP, outcomes["verdict"] == "arrived"
    return [
        label,
        len(outcomes),
        is_reached.sum(),
        is_arrived.sum(),
        (is_arrived & ~is_reached).sum(),
        outcomes["is_falsely_inseparable"].sum(),
        (outcomes["verdict"] == "refused").sum(),
        float(outcomes["seconds"].median()),
    ]


def print_summary(outcomes: pd.DataFrame) -> None:
    groups = {name: outcomes[outcomes["family"] == name] for name in FAMILIES} | {"Total": outcomes}
    header = ["Family", "Fits", "Reached", "Arrived", "Arrived over 2 above", "Falsely not separable", "Refused"]
    print()
    print_table(
        [*header, "Median CPU seconds"], (summarise_outcomes(*group) for group in groups.items() if len(group[1]))
    )
    print("Targets per 1,000 fits: at least 970 reached, and at most 2 arrived over 2 above the oracle.")
    masks = {
        "Reached but not arrived": (outcomes["gap"] <= MAX_GAP) & (outcomes["verdict"] != "arrived"),
        "Falsely not separable": outcomes["is_falsely_inseparable"],
        "Over 2 below the oracle": outcomes["gap"] < -MAX_GAP,
        "The oracle's fit did not arrive": ~outcomes["is_oracle_arrived"],
    }
    for label, mask in masks.items():
        print(f"{label}: {','.join(map(str, outcomes['seed'][mask])) or 'none'}")


def parse_seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def read_oracle_cache(path: Path | None) -> dict[int, dict]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {entry["seed"]: entry["oracle"] for entry in map(json.loads, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the first problem's seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument(
        "--seeds", type=parse_seeds, metavar="LIST", help="comma-separated; replaces --first and --count"
    )
    parser.add_argument("--method", default="auto", help="each method needs its own oracle cache")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each problem, its fit and the oracle's fit")
    parser.add_argument(
        "--oracle-cache",
        type=Path,
        metavar="FILE",
        help="a JSON-lines file of oracles by seed; delete it when the generator or mo.simulate's draws change",
    )
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    oracles, outcomes = read_oracle_cache(options.oracle_cache), []
    with ProcessPoolExecutor(options.workers) as pool:
        for outcome in filter(None, pool.map(run_problem, seeds, map(oracles.get, seeds), repeat(options.method))):
            outcomes.append(outcome)
            if options.oracle_cache and outcome["seed"] not in oracles:
                with options.oracle_cache.open("a") as cache_file:
                    cache_file.write(json.dumps({key: outcome[key] for key in ("seed", "oracle")}) + "\n")
            if options.verbose or not outcome["gap"] <= MAX_GAP:
                line = "{seed} {family} ({features}): {verdict}, gap {gap:.1f}, {notes}, {seconds:.2f} s"
                print((line + "\n{details}" * options.verbose).format_map(outcome), flush=True)
    print_summary(pd.DataFrame(outcomes))


if __name__ == "__main__":
    main()
