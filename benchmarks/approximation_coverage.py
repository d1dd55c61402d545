"""How often the solver's 95% intervals contain the root, and how often it flags a run, over 1,000 seeded runs each."""

import math
import random
from statistics import NormalDist

import numpy as np
from timing import print_table

from monro.approximation import Geometric, Power, solve

RUN_COUNT = 1000
DRIFT, NOISE_FACTOR = np.array([[1, 0.5], [-0.3, 2]]), np.linalg.cholesky([[1, 0.3], [0.3, 0.5]])
CONVERGING_TARGET, STALLING_TARGET = "at most 7%", "at least 99%"


def draw_linear(x, rng):
    return 100 - x + 10 * rng.gauss()


def draw_quantile_score(x, rng):
    return 0.9 - (rng.gauss() < x)


def draw_kinked(x, rng):
    return rng.gauss() - max(x, 4 * x)


def make_toxicity_function(target_probability):
    return lambda x, rng: (rng.random() < 0.5 + math.tanh(x / 2) / 2) - target_probability


def draw_vector(x, rng):
    return NOISE_FACTOR @ [rng.gauss(), rng.gauss()] - DRIFT @ (x - 1)


CASES = [
    ("Linear, default", draw_linear, 0.0, 100, {}, CONVERGING_TARGET),
    (
        "Linear, 1/n, last iterate",
        draw_linear,
        0.0,
        100,
        {"schedule": Power(1, 1), "average": False},
        CONVERGING_TARGET,
    ),
    (
        "Linear, (n + 1)^-0.7, last iterate",
        draw_linear,
        0.0,
        100,
        {"schedule": Power(1, 0.7, 1), "average": False},
        CONVERGING_TARGET,
    ),
    ("Linear, 0.1/n", draw_linear, 0.0, 100, {"schedule": Power(0.1, 1)}, STALLING_TARGET),
    ("Linear, 2^-n", draw_linear, 0.0, 100, {"schedule": Geometric()}, STALLING_TARGET),
    ("Dose with 20% toxicity, binary outcomes", make_toxicity_function(0.2), 5.0, -math.log(4), {}, CONVERGING_TARGET),
    ("90th percentile of a normal", draw_quantile_score, 0.0, NormalDist().inv_cdf(0.9), {}, CONVERGING_TARGET),
    ("Two coordinates, 500 steps", draw_vector, [10, -10], 1, {"steps": 500}, CONVERGING_TARGET),
    ("A kink at the root, slopes 1 and 4", draw_kinked, 3.0, 0, {}, CONVERGING_TARGET),
    ("Dose with 1% toxicity", make_toxicity_function(0.01), 0.0, -math.log(99), {}, CONVERGING_TARGET),
]


def measure_coverage(case_index, name, function, start, root, options, target):
    is_covered, is_flagged = [], []
    for run_index in range(RUN_COUNT):
        rng = random.Random(case_index * RUN_COUNT + run_index)
        solution = solve(lambda x, rng=rng: function(x, rng), start, **options)
        is_covered.append((solution.low <= root) & (root <= solution.high))
        is_flagged.append(not solution.arrival.arrived)
    return name, f"{np.mean(is_covered):.1%}", f"{np.mean(is_flagged):.1%}", target


if __name__ == "__main__":
    header = ["Problem", "Covered (target 93-97%)", "Flagged", "Target"]
    print_table(header, (measure_coverage(case_index, *case) for case_index, case in enumerate(CASES)))
