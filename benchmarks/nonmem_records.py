"""Stored NONMEM runs with retained variables, urine, MTIME and a varying covariate: predictions and objectives.

MONRO_NONMEM names the directory of the runs and their manifest.json. Arguments select runs by a part of their name.
"""

import json
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from nonmem_streams import NONMEM_DIRECTORY
from timing import print_table

import monro as mo
from monro import LogNormal, Normal, Positive, Real
from monro.kernels import EventTable, compile_subject_kernel

MANIFEST = {run["name"]: run for run in json.loads((NONMEM_DIRECTORY / "manifest.json").read_text())["runs"]}


class Comparison(NamedTuple):
    """`columns` has monro's and NONMEM's values on the sample rows, by the name in NONMEM's table."""

    columns: dict[str, tuple[np.ndarray, pd.Series]]
    evaluation: mo.Fit | None = None


def read_data(run: dict, names: str, **options: object) -> mo.Dataset:
    return mo.read(NONMEM_DIRECTORY / run["data"], names=names.split(), conventions="nonmem", **options)


def read_table(run: dict, name: str) -> pd.DataFrame:
    return pd.read_csv((NONMEM_DIRECTORY / run["outputs"]["ext"]).with_name(name), sep=r"\s+", skiprows=1)


def get_thetas(run: dict) -> list[float]:
    return [value for name, value in run["estimates"].items() if name.startswith("THETA")]


def get_sds(run: dict, matrix: str, *numbers: int) -> list[float]:
    return [math.sqrt(run["estimates"][f"{matrix}({number},{number})"]) for number in numbers]


def record_samples(model: mo.Model, data: mo.Dataset, select: Callable, **individual: pd.Series) -> np.ndarray:
    """Return `select(observation model)` on the samples. `individual` has parameters' values on every row."""
    values = [np.broadcast_to(individual.get(x.name, x.start), len(data))[data.starts[:-1]] for x in model.parameters]
    inputs = np.column_stack([x.convert_to_normal(value) for x, value in zip(model.parameters, values, strict=True)])
    kernel = compile_subject_kernel(EventTable(model, data), lambda x, _: [select(x)], lane_count=1)
    return kernel.run_subjects(inputs[..., None], tolerance=1e-9).recorded.ravel()


def evaluate_model(model: mo.Model, data: mo.Dataset, method: str = "auto") -> mo.Fit:
    return mo.evaluate(model, data, method=method, check_exact=False, threads=1)


def compare_pheno_retained_focei(run: dict) -> Comparison:
    thetas, (cl_sd, v_sd), (b_start,) = get_thetas(run), get_sds(run, "OMEGA", 1, 2), get_sds(run, "SIGMA", 1)

    @mo.model
    def model(
        WGT,
        APGR,
        cl=LogNormal(thetas[0], cl_sd),
        v=LogNormal(thetas[1], v_sd),
        apgar=Real(thetas[2]),
        b=Positive(b_start),
    ):
        f = mo.pk(cl=cl * WGT, v=v * WGT * (1 + apgar * (APGR < 5)))
        return mo.observe.Normal(f, sd=b * f)

    data, table = read_data(run, "ID TIME AMT WGT APGR DV FA1 FA2"), read_table(run, "sdtab1")
    time_after_dose = mo.model(lambda TIME: TIME - mo.previous(TIME, on="doses"))
    models = {"PRED": model, "TAD": time_after_dose}
    columns = {name: (mo.predict(x, data)["PRED"], table[name][data.observed]) for name, x in models.items()}
    return Comparison(columns, evaluate_model(model, data, "focei"))


def compare_markov_retained_laplace(run: dict) -> Comparison:
    t, (slope_sd,) = [math.nan, *get_thetas(run)], get_sds(run, "OMEGA", 1)

    @mo.model
    def model(
        DV,
        PTS,
        FRMU,
        BAAG,
        AGE,
        BWT,
        slope=LogNormal(t[11], slope_sd),
        first0=Real(t[12]),
        step0=Real(t[13]),
        first1=Real(t[14]),
        step1=Real(t[15]),
        first2=Real(t[16]),
    ):
        cl, v, kd = mo.exp(t[1]) * (AGE / 60) ** t[9], mo.exp(t[2]) * (BWT / 75) ** t[10], mo.exp(t[3])
        ka = mo.exp(t[4] + t[5] * (PTS == 0) + t[8] * (FRMU == 1))
        gut, body = mo.state(bioavailability=mo.exp((FRMU == 1) * (t[6] + t[7] * (PTS == 0)))), mo.state()
        total = body / 0.4213 / v
        free_sites = BAAG - total + kd
        unbound = (mo.sqrt(free_sites**2 + 4 * total * kd) - free_sites) / 2
        mo.ode({gut: -ka * gut, body: ka * gut - 0.4213 * cl * unbound})
        last = mo.previous(DV, initial=0)
        first = mo.where(last == 0, first0, mo.where(last == 1, first1, first2))
        step = mo.where(last == 0, step0, mo.where(last == 1, step1, t[17]))
        return mo.observe.Ordered(slope * unbound, [-first, -first - step])

    data = read_data(run, "C STUDY COHORT PTNM ID TIME EVID AMT DV MDV CMT FRMU BAAG AGE BWT PTS", comment="C")
    table = read_table(run, "weekly_disc.OUT.txt")
    columns = {
        name: (record_samples(model, data, lambda x: mo.exp(x.log_density()), **values), table[name][data.observed])
        for name, values in {"PRED": {}, "Y": {"slope": t[11] * np.exp(table["ETA1"])}}.items()
    }
    return Comparison(columns, evaluate_model(model, data, "laplace"))


def compare_urine_output_compartment_imp(run: dict) -> Comparison:
    names = ("cl", "v", "renal")

    @mo.model(correlated=[names])
    def model(UVOL, cl=LogNormal(1), v=LogNormal(1), renal=LogNormal(1), b=Positive(1), b_urine=Positive(1)):
        plasma, urine = mo.pk(cl=cl, v=v), mo.state(2, off=True)
        mo.ode({urine: renal * plasma})
        return {
            1: mo.observe.Normal(plasma, sd=b * plasma),
            2: mo.observe.Normal(urine / UVOL, sd=b_urine * urine / UVOL),
        }

    sds = get_sds(run, "OMEGA", 1, 2, 3)
    correlations = [run["estimates"][f"OMEGA({i + 1},{j + 1})"] / sds[i] / sds[j] for i, j in [(1, 0), (2, 0), (2, 1)]]
    values = [*np.exp(get_thetas(run)), *get_sds(run, "SIGMA", 1, 2), *sds, *correlations]
    model = model.starting_at(dict(zip(model.starts, values, strict=True)))
    data, table = read_data(run, "ID TIME AMT RATE DV MDV EVID CMT UVOL"), read_table(run, "urine.tab")
    predictions = record_samples(model, data, lambda x: x.prediction, cl=table["CL"], v=table["V"], renal=table["CLR"])
    return Comparison({"IPRE": (predictions, table["IPRE"][data.observed])}, evaluate_model(model, data))


def compare_mtime_saem(run: dict) -> Comparison:
    t, (v_sd, cl_sd) = [math.nan, *get_thetas(run)], get_sds(run, "OMEGA", 2, 3)
    (b_start,) = get_sds(run, "SIGMA", 1)

    @mo.model
    def model(
        DOSE2,
        log_ka=Real(t[1]),
        log_v=Normal(t[2], v_sd),
        log_cl=Normal(t[3], cl_sd),
        log_vp=Real(t[4]),
        log_q=Real(t[5]),
        b=Positive(b_start),
    ):
        cl = mo.exp(log_cl + t[7] * mo.after(t[6]))
        f = mo.pk(ka=mo.exp(log_ka * DOSE2**-0.05), cl=cl, v=mo.exp(log_v), q=mo.exp(log_q), vp=mo.exp(log_vp))
        return mo.observe.Normal(f, sd=b * f)

    names = "ROW ID NOMTIME TIME EVID CMT AMT DV FLAG STUDY BLQ CYCLE DOSE2 PART PROFDAY PROFTIME WEIGHTB eff0"
    data = read_data(run, names, ignore=["FLAG!=0", "DOSE2<30"])
    table, etas = read_table(run, "xgxr236_res.txt"), read_table(run, "xgxr236_etas.txt")
    individual = {"log_v": t[2] + etas["ETA2"], "log_cl": t[3] + etas["ETA3"]}
    columns = {
        name: (record_samples(model, data, lambda x: x.prediction, **values), table[name][data.observed])
        for name, values in {"PRED": {}, "IPRED": individual}.items()
    }
    return Comparison(columns, evaluate_model(model, data))


def compare_time_varying_covariate_simulation(run: dict) -> Comparison:
    @mo.model
    def model(WT=mo.Covariate(interpolation="next")):
        return 1000 * mo.pk(ka=1.5, cl=1.1 * (WT / 70) ** 0.75, v=20)

    # The model's own interpolation gives NONMEM's result without NONMEM's conventions for the data.
    data = mo.read(NONMEM_DIRECTORY / run["data"])
    return Comparison({"CP": (mo.predict(model, data)["PRED"], read_table(run, "TAB")["CP"][data.evid == 0])})


def compare_run(name: str) -> list[object]:
    columns, evaluation = globals()[f"compare_{name}"](MANIFEST[name])
    errors = {
        column: np.max(np.abs(np.asarray(actual) - expected) / np.maximum(np.abs(expected), 1e-9))
        for column, (actual, expected) in columns.items()
    }
    row = [name, ", ".join(f"{column} {error:.0e}" for column, error in errors.items())]
    if evaluation is None:
        return [*row, "", ""]
    difference = evaluation.nonmem_objective - MANIFEST[name]["objective"]
    return [*row, f"{MANIFEST[name]['objective']:.3f}", f"{difference:+z.4f} by {evaluation.route}"]


if __name__ == "__main__":
    names = [
        name for name in MANIFEST if f"compare_{name}" in globals() and any(x in name for x in sys.argv[1:] or [""])
    ]
    print(
        "NONMEM's tables have five significant digits, and its objectives by IMP have a Monte Carlo error near 0.4.\n"
    )
    print_table(["Run", "Largest relative error", "NONMEM's OFV", "monro's minus it"], map(compare_run, names))
