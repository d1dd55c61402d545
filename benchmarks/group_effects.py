"""Random effects above the subject: agreement with lme4, or the intervals' coverage (`coverage COUNT`).

The first needs MONRO_R_PREFIX; see docs/benchmarks.md.
"""

# ruff: noqa: E402
from timing import pin_to_one_core, print_table

pin_to_one_core()

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import monro as mo

OPTIONS = {"threads": 1, "progress": False}


@mo.model
def mean(a=mo.Normal(0, 1, groups={"SITE": 1}), s=mo.Positive(1)):
    return mo.observe.Normal(a, sd=s)


@mo.model
def line(X, a=mo.Normal(0, 1, groups={"SITE": 1}), b=mo.Real(0), s=mo.Positive(1)):
    return mo.observe.Normal(a + b * X, sd=s)


@mo.model
def binomial(X, N, a=mo.Normal(0, 0, groups={"SITE": 1}), b=mo.Real(0)):
    return mo.observe.Binomial(logit=a + b * X, trials=N)


def compare_lme4() -> Iterator[list]:
    command = ["micromamba", "run", "-p", os.environ["MONRO_R_PREFIX"], "Rscript", Path(__file__).with_suffix(".R")]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for (name, result), model in zip(results.items(), (mean, line, line, binomial), strict=True):
        fit = mo.fit(model, pd.DataFrame(result["data"]), **OPTIONS)
        table, errors = fit.table, np.atleast_1d(result["errors"])
        distance = (np.abs(table.value - result["values"]) / table.se).max()
        ratio = np.abs(table.se[: len(errors)] / errors - 1).max()
        yield [name, fit.verdict, f"{fit.minus_2_log_likelihood:.3f}", f"{result['deviance']:.3f}", distance, ratio]


def measure_coverage(count: int) -> Iterator[list]:
    """X is a covariate of the site."""
    for site_count, subject_count, sd in [(6, 10, 1.0), (6, 10, 0.2), (40, 3, 0.7)]:
        subjects = np.arange(site_count * subject_count).repeat(2)
        design = pd.DataFrame({"ID": subjects, "TIME": 0.0, "SITE": subjects % site_count, "X": subjects % 2})
        model = line.starting_at({"sd(a|SITE)": sd})
        simulation = mo.simulate(model, design, replicates=count, threads=1)
        fits = [mo.fit(line, simulation.dataset(index), **OPTIONS) for index in range(count)]
        covered = [
            np.mean([x.estimates[label].low <= model.starts[label] <= x.estimates[label].high for x in fits])
            for label in ("a", "b", "sd(a|SITE)")
        ]
        counts = sum(x.arrived for x in fits), sum("sd(a|SITE)" in x.boundary for x in fits)
        yield [site_count, subject_count, sd, *counts, *covered]


if __name__ == "__main__":
    if sys.argv[1:2] == ["coverage"]:
        header = ["Sites", "Subjects each", "SD", "Arrived", "SD at 0", "Mean", "Site covariate", "SD between sites"]
        print_table(header, measure_coverage(int(sys.argv[2])))
    else:
        header = ["Data", "Verdict", "-2LL", "lme4's", "Largest distance, SE", "Largest relative difference in an SE"]
        print_table(header, compare_lme4())
