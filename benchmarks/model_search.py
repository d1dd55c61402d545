"""How often `monro search` finds the true model of a simulated study, and how long it takes.

    python benchmarks/model_search.py FIRST_SEED COUNT [RESULTS.jsonl]

Each study's result is appended to the file as it finishes, and a repeated run continues from there. Seeds below 2193
were used in development.
"""

import json
import statistics
import sys
import time
from pathlib import Path

from search_studies import simulate_study

import monro as mo
from monro.population.workflows.criteria import compute_corrected_bic


def run_study(seed: int) -> dict:
    study, start = simulate_study(seed), time.process_time()
    result = mo.search_models(study.data, workers=1, progress=False)
    seconds = time.process_time() - start
    true_fit = mo.fit(study.model, study.data, starts=0, threads=1, progress=False)
    selected = {key: result.best[key] for key in study.structure}
    return {
        "seed": seed,
        "study": study.description,
        "selected": " ".join(map(str, selected.values())),
        "is_true_structure": selected == study.structure,
        "excess": round(result.bicc - compute_corrected_bic(true_fit), 2),
        "arrived": result.sound,
        "true_fit_arrived": true_fit.arrived,
        "has_logarithm_note": any("logarithm" in note for note in result.assumptions),
        "seconds": round(seconds, 1),
    }


def main() -> None:
    first_seed, count = map(int, sys.argv[1:3])
    path = Path(sys.argv[3] if len(sys.argv) > 3 else "model_search.jsonl")
    rows = {row["seed"]: row for row in map(json.loads, path.read_text().splitlines())} if path.exists() else {}
    for seed in range(first_seed, first_seed + count):
        if seed not in rows:
            rows[seed] = run_study(seed)
            with path.open("a") as file:
                print(json.dumps(rows[seed]), file=file)
            print(*rows[seed].values(), sep="; ", flush=True)
    results = [rows[seed] for seed in range(first_seed, first_seed + count)]
    seconds = [row["seconds"] for row in results]
    print(f"True structure: {sum(row['is_true_structure'] for row in results)} of {count} (target 90%)")
    print(f"Arrived, with BICc within 2: {sum(x['arrived'] and x['excess'] <= 2 for x in results)} (target 98%)")
    print(
        f"CPU seconds: median {statistics.median(seconds):.1f}, mean {statistics.mean(seconds):.1f}, max {max(seconds)}"
    )


if __name__ == "__main__":
    main()
