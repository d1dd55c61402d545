"""Prints the time of one estimation as JSON, for `waiting.py`. It runs with the release and in a peer's environment.

Usage: waiting_fit.py monro MODEL.py DATA THREADS, or waiting_fit.py pynlme THEOPHYLLINE.csv
"""

import json
import sys
import time
from collections.abc import Callable
from statistics import median

# A fit's time varies with its seed, so short fits are repeated.
MIN_TOTAL_SECONDS, MIN_FIRST_SECONDS = 5, 1


def prepare_monro_fit(model_path: str, data_path: str, threads: str) -> Callable[[int], dict]:
    import monro as mo

    model, data = mo.load_model(model_path), mo.read(data_path)

    def run_fit(seed: int) -> dict:
        summary = mo.fit(model, data, seed=seed, threads=int(threads)).summary()
        seconds = summary["seconds"]
        return {
            "estimation_fraction": seconds["estimate"] / (seconds["estimate"] + seconds["compile"]),
            "wall_seconds": seconds["estimate"],
            "minus_2_log_likelihood": summary["minus_2_log_likelihood"],
            "verdict": summary["verdict"],
        }

    return run_fit


def prepare_pynlme_fit(data_path: str) -> Callable[[int], dict]:
    import numpy as np
    import pandas as pd
    import pynlme

    rows = pd.read_csv(data_path)
    samples = rows.assign(DOSE=rows.groupby("ID").AMT.transform("max"))[rows.EVID == 0]
    arrays = samples[["TIME", "DOSE"]].to_numpy(float), samples.DV.to_numpy(float), samples.ID.to_numpy()

    def predict_concentration(parameters, predictors):
        (ka, cl, v), (times, doses) = np.moveaxis(parameters, -1, 0), predictors.T
        return doses * ka / (v * ka - cl) * (np.exp(-cl / v * times) - np.exp(-ka * times))

    def run_fit(seed: int) -> dict:
        options = {"param_transform": [1, 1, 1], "vectorization": "full", "approximation_type": "LME"}
        statistics = pynlme.fit_nlme(*arrays, None, predict_concentration, np.log([1.5, 2.7, 31]), **options)[2]
        return {"minus_2_log_likelihood": -2 * statistics.logl}

    return run_fit


def main() -> None:
    run_fit = {"monro": prepare_monro_fit, "pynlme": prepare_pynlme_fit}[sys.argv[1]](*sys.argv[2:])

    def measure_fit(seed: int) -> dict:
        start = time.process_time()
        run = run_fit(seed)
        return run | {"seconds": (time.process_time() - start) * run.get("estimation_fraction", 1)}

    # The first fit also imports and compiles, which distorts a short time.
    runs = [run for run in [measure_fit(1)] if run["seconds"] >= MIN_FIRST_SECONDS]
    while sum(run["seconds"] for run in runs) < MIN_TOTAL_SECONDS:
        runs.append(measure_fit(len(runs) + 1))
    medians = {name: median(run[name] for run in runs) for name in ("seconds", "wall_seconds") if name in runs[0]}
    print("\n" + json.dumps(runs[0] | medians))


if __name__ == "__main__":
    main()
