"""monro's deterministic routes beside the fastest program for each kind of model, with standard errors on both sides.

MONRO_R_PREFIX names a conda environment with nlme, lme4, glmmTMB, nlmixr2 and jsonlite; MONRO_PEER_PYTHON an
interpreter with mixedlm-rs; MONRO_REFERENCE the directory of the published data. Arguments select tables by name.
"""

# ruff: noqa: E402
from timing import pin_to_one_core, print_table

pin_to_one_core()

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from peer import get_case_paths, run_process
from scipy.special import expit, gammaln, xlogy

import monro as mo

DIRECTORY = Path(__file__).parent
SPEED_HEADER = [
    "Case",
    "Route",
    "monro, s",
    "Whole call, s",
    "Peer",
    "Peer, s",
    "Times faster (target)",
    "-2LL - peer's",
]
# Case -> lme4's formula and family, and monro's labels in the order of lme4's estimates.
REGRESSIONS = {
    "toenail": ("DV ~ TRT * TIME + (1 | ID)", "binomial", "intercept b_trt b_time b_trt_time sd(intercept)"),
    "epilepsy": (
        "DV ~ LBASE * TRT + LAGE + V4 + (1 | ID)",
        "poisson",
        "intercept b_lbase b_trt b_lage b_v4 b_lbase_trt sd(intercept)",
    ),
}
ODE_CASES = ["oral_1cpt_mm", "warfarin_pkpd", "nimotuzumab"]


class Study(NamedTuple):
    """A simulated regression. Half of its covariates are constant within a subject."""

    family: str
    subject_count: int
    visit_count: int
    covariate_count: int
    has_random_slope: bool = False


LARGE_STUDIES = [Study("gaussian", 5000, 8, 8, True), Study("binomial", 5000, 8, 8)]
OTHER_STUDIES = [
    Study("gaussian", 200, 5, 2),
    Study("gaussian", 50, 200, 4, True),
    Study("gaussian", 1000, 6, 30, True),
    Study("gaussian", 30000, 3, 2, True),
    Study("binomial", 300, 30, 2),
    Study("binomial", 10000, 3, 4),
    Study("binomial", 1000, 12, 4, True),
    Study("poisson", 2000, 4, 6),
]


class Timing(NamedTuple):
    fit: mo.Fit
    estimation_seconds: float
    call_seconds: float


def time_fit(model: mo.Model, data: mo.Dataset, repeat_count: int, **options: object) -> Timing:
    """Return median CPU seconds. Estimation is the part of the call that `Fit.seconds` does not count as compiling."""
    durations = []
    for _ in range(repeat_count):
        start = time.process_time()
        fit = mo.fit(model, data, threads=1, progress=False, **options)
        seconds = time.process_time() - start
        durations.append(
            (seconds * fit.seconds["estimate"] / (fit.seconds["estimate"] + fit.seconds["compile"]), seconds)
        )
    return Timing(fit, *map(statistics.median, zip(*durations, strict=True)))


def load_case(name: str) -> tuple[mo.Model, mo.Dataset]:
    model_path, data_path = get_case_paths(name)
    return mo.load_model(model_path), mo.read(data_path)


def get_peer_path(variable: str) -> str:
    return os.environ.get(variable) or sys.exit(f"Set {variable}; docs/benchmarks.md says how to install the peers.")


def run_r_peer(data_path: Path, method: str, repeat_count: int, *arguments: str) -> dict:
    prefix = ("micromamba", "run", "-p", get_peer_path("MONRO_R_PREFIX"), "Rscript", DIRECTORY / "specialists.R")
    output = run_process(*prefix, data_path, method, repeat_count, *arguments).output
    return json.loads(output.splitlines()[-1]) | {"name": method}


def run_mixedlm(data_path: Path, repeat_count: int, fixed_formula: str, random_formula: str) -> dict:
    prefix = (get_peer_path("MONRO_PEER_PYTHON"), DIRECTORY / "specialists_mixedlm.py")
    output = run_process(*prefix, data_path, repeat_count, fixed_formula, random_formula).output
    return json.loads(output) | {"name": "mixedlm-rs"}


def build_speed_row(case: str, timing: Timing, peer: dict, target: float) -> list:
    fit, ratio = timing.fit, peer["seconds"] / timing.estimation_seconds
    return [
        case,
        fit.route + ("" if fit.arrived else f" ({fit.verdict})"),
        timing.estimation_seconds,
        timing.call_seconds,
        peer["name"],
        float(peer["seconds"]),
        f"{ratio:.3g} ({target:g}{'' if ratio >= target else ', missed'})",
        f"{fit.minus_2_log_likelihood - peer['deviance']:+.3f}",
    ]


def simulate_study(study: Study) -> pd.DataFrame:
    rng = np.random.default_rng(study.subject_count)
    subject, visit = np.divmod(np.arange(study.subject_count * study.visit_count), study.visit_count)
    times = visit / (study.visit_count - 1)
    covariates = rng.normal(size=(len(subject), study.covariate_count)).round(4)
    covariates[:, ::2] = covariates[visit == 0][subject, ::2]
    intercepts, slopes = rng.multivariate_normal([-0.5, 0.8], [[1, 0.15], [0.15, 0.5]], study.subject_count)[subject].T
    predictor = intercepts + (slopes if study.has_random_slope else 0.8) * times
    predictor += covariates @ np.linspace(-0.4, 0.4, study.covariate_count)
    draw_observations = {
        "gaussian": lambda: rng.normal(predictor, 0.7),
        "binomial": lambda: rng.binomial(1, expit(predictor)),
        "poisson": lambda: rng.poisson(np.exp(predictor)),
    }[study.family]
    columns = {f"X{index}": column for index, column in enumerate(covariates.T)}
    return pd.DataFrame({"ID": subject + 1, "TIME": times, "DV": draw_observations(), **columns})


def format_model_source(study: Study) -> str:
    indices = range(study.covariate_count)
    predictor = " + ".join(["intercept + slope * TIME", *(f"b{index} * X{index}" for index in indices)])
    arguments = ["TIME", *(f"X{index}" for index in indices), *(f"b{index}=mo.Real(0)" for index in indices)]
    arguments += ["intercept=mo.Normal(0)", "slope=mo.Normal(0)" if study.has_random_slope else "slope=mo.Real(0)"]
    arguments += ["a=mo.Positive(1)"] * (study.family == "gaussian")
    observation_model = {
        "gaussian": f"Normal({predictor}, sd=a)",
        "binomial": f"Bernoulli(logit={predictor})",
        "poisson": f"Poisson(mo.exp({predictor}))",
    }[study.family]
    return (
        f"import monro as mo\n@mo.model(correlated={[('intercept', 'slope')] * study.has_random_slope})\n"
        f"def regression({', '.join(arguments)}):\n    return mo.observe.{observation_model}\n"
    )


def compare_study(study: Study) -> list:
    fixed_formula = " + ".join(["DV ~ TIME", *(f"X{index}" for index in range(study.covariate_count))])
    random_terms = "TIME" if study.has_random_slope else "1"
    with tempfile.TemporaryDirectory() as directory:
        model_path, data_path = Path(directory, "model.py"), Path(directory, "data.csv")
        model_path.write_text(format_model_source(study))
        simulate_study(study).to_csv(data_path, index=False)
        timing = time_fit(mo.load_model(model_path), mo.read(data_path), 3)
        if study.family == "gaussian":
            peer, target = run_mixedlm(data_path, 5, fixed_formula, f"~{random_terms}"), 2
        else:  # With no nodes, lme4 is at its fastest and least accurate.
            peer, target = (
                run_r_peer(data_path, "lme4:0", 3, f"{fixed_formula} + ({random_terms} | ID)", study.family),
                10,
            )
    shape = f"{study.subject_count:,} x {study.visit_count}, {study.covariate_count} covariates"
    return build_speed_row(f"{study.family}, {shape}" + ", random slope" * study.has_random_slope, timing, peer, target)


def compare_targets() -> Iterator[list]:
    paths = {name: get_case_paths(name)[1] for name in ("sleepstudy", "orange", "toenail")}
    for name, run_peer, target in (
        ("sleepstudy", lambda: run_mixedlm(paths["sleepstudy"], 21, "DV ~ TIME", "~TIME"), 2),
        ("orange", lambda: run_r_peer(paths["orange"], "nlme:orange", 21), 3),
        ("toenail", lambda: run_r_peer(paths["toenail"], "glmmTMB", 5, *REGRESSIONS["toenail"][:2]), 20),
    ):
        yield build_speed_row(name, time_fit(*load_case(name), 21), run_peer(), target)
    yield from map(compare_study, LARGE_STUDIES)


def compare_focei() -> Iterator[list]:
    for name in ("theophylline", "phenobarbital"):
        peer = run_r_peer(get_case_paths(name)[1], f"nlmixr2:{name}", 1) | {"name": "nlmixr2's FOCEI"}
        yield build_speed_row(name, time_fit(*load_case(name), 9, method="focei", check_exact=False), peer, 200)
        yield build_speed_row(f"{name}, with the exact check", time_fit(*load_case(name), 9, method="focei"), peer, 200)


def compare_with_saem() -> Iterator[list]:
    for name in ODE_CASES:
        saem = time_fit(*load_case(name), 1, method="newton")
        peer = {"name": "monro's SAEM", "seconds": saem.estimation_seconds, "deviance": saem.fit.minus_2_log_likelihood}
        yield build_speed_row(name, time_fit(*load_case(name), 1, method="focei", check_exact=False), peer, 1)


def compare_values() -> Iterator[list]:
    for name, (formula, family, labels) in REGRESSIONS.items():
        model, data = load_case(name)
        for method, peer_method in (("laplace", "glmmTMB"), ("laplace", "lme4:1"), ("quadrature", "lme4:50")):
            fit = mo.fit(model, data, method=method, check_exact=False, progress=False)
            peer = run_r_peer(get_case_paths(name)[1], peer_method, 1, formula, family)
            if method == "quadrature" and family == "poisson":
                # With more than one node, lme4 measures -2LL from the saturated model's.
                peer["deviance"] -= 2 * (xlogy(data.dv, data.dv) - data.dv - gammaln(data.dv + 1)).sum()
            values, errors = np.array([(fit.estimates[x].value, fit.estimates[x].se) for x in labels.split()]).T
            yield [
                name,
                method + ("" if fit.arrived else f" ({fit.verdict})"),
                peer_method,
                f"{fit.minus_2_log_likelihood:.3f}",
                f"{peer['deviance']:.3f}",
                f"{np.abs((values - peer['values']) / errors).max():.3f}",
                f"{np.abs(errors[:-1] / peer['errors'] - 1).max():.1%}",
            ]


TABLES = {
    "targets": (SPEED_HEADER, compare_targets),
    "shapes": (SPEED_HEADER, lambda: map(compare_study, OTHER_STUDIES)),
    "focei": (SPEED_HEADER, compare_focei),
    "odes": (SPEED_HEADER, compare_with_saem),
    "values": (
        ["Case", "Method", "Peer", "-2LL", "Peer's", "Worst estimate, SE", "Worst standard error"],
        compare_values,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"By default, all of {', '.join(TABLES)}.")
    os.environ["RAYON_NUM_THREADS"] = "1"
    print("Times are CPU seconds on one core. lme4:N has N quadrature nodes: 1 is Laplace, and 0 a cruder method.\n")
    for header, generate_rows in [TABLES[name] for name in parser.parse_args().tables or TABLES]:
        print_table(header, generate_rows())
