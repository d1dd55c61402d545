"""The covariate search's error rates, and the bootstrap's agreement with the information matrix."""

import itertools

import loky
import numpy as np
from scipy import stats
from timing import print_table

import monro as mo

STUDY_COUNT, SUBJECT_COUNT, BACKWARD_LEVEL = 100, 80, 0.01
PARAMETERS, COVARIATES = ("ka", "cl", "v"), ("WT", "CRCL", "AGE", "SEX")
TRUE_EFFECTS = {("cl", "CRCL"): 0.6, ("v", "WT"): 0.9}
BOOTSTRAP_SUBJECT_COUNT, REPLICATE_COUNT = 500, 400


@mo.model
def oral(ka=mo.LogNormal(1.2, sd=0.4), cl=mo.LogNormal(3, sd=0.25), v=mo.LogNormal(30, sd=0.2), b=mo.Positive(0.15)):
    conc = mo.pk(ka=ka, cl=cl, v=v)
    return mo.observe.Normal(conc, sd=b * conc)


def build_design(subject_count):
    """Return a design with confounded covariates: CRCL correlates with WT and AGE, and WT with SEX."""
    rng = np.random.default_rng(1)
    sex, age = rng.integers(2, size=subject_count), rng.uniform(20, 80, subject_count)
    weight = 66 * np.exp(0.12 * sex + 0.17 * rng.normal(size=subject_count))
    clearance = 90 * (weight / 70) ** 0.5 * (age / 50) ** -0.3 * np.exp(0.27 * rng.normal(size=subject_count))
    return mo.regimen(300, times=[0.5, 1, 2, 4, 8, 24], WT=weight, CRCL=clearance, AGE=age, SEX=sex)


def run_search(seed):
    design = build_design(SUBJECT_COUNT)
    truth = mo.add_covariates(oral, design, dict(TRUE_EFFECTS.keys()))
    values = {
        f"beta_{parameter}_{covariate}": coefficient for (parameter, covariate), coefficient in TRUE_EFFECTS.items()
    }
    data = mo.simulate(truth, design, at=values, seed=seed, threads=1).dataset()
    base = mo.fit(oral, data, seed=seed, threads=1, progress=False)
    result = mo.covariate_search(
        base, PARAMETERS, COVARIATES, backward=BACKWARD_LEVEL, seed=seed, workers=1, progress=False
    )
    return set(result.effects), len(result.steps), sum(row["verdict"] != "arrived" for row in result.steps)


def main():
    pool = loky.get_reusable_executor(env={"OPENBLAS_NUM_THREADS": "1"})
    selections, test_counts, unconverged_counts = zip(*pool.map(run_search, range(STUDY_COUNT)), strict=True)
    null_candidate_count = STUDY_COUNT * len(set(itertools.product(PARAMETERS, COVARIATES)) - set(TRUE_EFFECTS))
    false_positive_count = sum(len(selection - set(TRUE_EFFECTS)) for selection in selections)
    low, high = stats.binom.interval(0.95, null_candidate_count, BACKWARD_LEVEL)
    print_table(
        [f"{STUDY_COUNT} studies of {SUBJECT_COUNT} subjects", "Figure", "Target"],
        [
            ["Both true effects found", sum(selection >= set(TRUE_EFFECTS) for selection in selections), "90 or more"],
            [
                f"False effects kept, of {null_candidate_count}",
                false_positive_count,
                f"about {BACKWARD_LEVEL * null_candidate_count:g} ({low:g} to {high:g})",
            ],
            [f"Tests whose fit did not arrive, of {sum(test_counts)}", sum(unconverged_counts), ""],
        ],
    )
    fit = mo.fit(oral, mo.simulate(oral, build_design(BOOTSTRAP_SUBJECT_COUNT)).dataset(), progress=False)
    result = mo.bootstrap(fit, REPLICATE_COUNT, executor=pool, progress=False)
    print_table(
        [
            f"{BOOTSTRAP_SUBJECT_COUNT} subjects, {result.arrived} of {REPLICATE_COUNT} arrived",
            "Bootstrap SE",
            "Information SE",
            "Ratio",
        ],
        [
            [name, estimate["se"], se, f"{estimate['se'] / se:.2f} ± {estimate['se_error'] / se:.2f}"]
            for name, estimate in result.estimates.items()
            for se in [estimate["se_information"]]
        ],
    )


if __name__ == "__main__":
    main()
