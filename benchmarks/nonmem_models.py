"""Stored NONMEM runs with occasions, written with `between=`. A control stream has one ETA for each occasion instead.

See nonmem_streams.py for the runs.
"""

import math

from nonmem_streams import load_manifest, load_problem
from timing import print_table

import monro as mo
from monro import LogNormal, Positive


@mo.model(correlated=[("cl", "v"), ("cl|FA1", "v|FA1")])
def pheno(cl=LogNormal(1, between={"FA1": 1}), v=LogNormal(1, between={"FA1": 1}), b=Positive(1)):
    f = mo.pk(cl=cl, v=v)
    return mo.observe.Normal(f, sd=b * f)


@mo.model(correlated=[("cl", "v")])
def moxonidine(
    cl=LogNormal(1, between={"VISI": 1}),
    v=LogNormal(1),
    ka=LogNormal(1, between={"VISI": 1}),
    lag=Positive(1),
    a=Positive(1),
):
    f = mo.pk(ka=ka, cl=cl, v=v, lag=lag)
    return mo.observe.Normal(mo.log(mo.where(f > 0, f, 0.025)), sd=a)


# Run -> the model, the method, and each SD's or correlation's row and column in OMEGA.
RUNS = {
    "pheno_iov_focei": (pheno, "focei", {"sd(cl|FA1)": (3, 3), "sd(v|FA1)": (4, 4), "corr(cl,v|FA1)": (4, 3)}),
    "moxonidine_iov_foce": (moxonidine, "foce", {"sd(ka)": (3, 3), "sd(cl|VISI)": (4, 4), "sd(ka|VISI)": (6, 6)}),
}
COMMON_ELEMENTS = {"sd(cl)": (1, 1), "sd(v)": (2, 2), "corr(cl,v)": (2, 1)}


def compare_run(run: dict) -> list[object]:
    (model, method, elements), estimates = RUNS[run["name"]], run["estimates"]
    *thetas, residual = model.parameters
    values = {parameter.name: estimates[f"THETA{number}"] for number, parameter in enumerate(thetas, 1)}
    values[residual.name] = math.sqrt(estimates["SIGMA(1,1)"])
    for label, (row, column) in (COMMON_ELEMENTS | elements).items():
        row_sd, column_sd = (math.sqrt(estimates[f"OMEGA({x},{x})"]) for x in (row, column))
        correlation = min(estimates[f"OMEGA({row},{column})"] / (row_sd * column_sd), 1)
        values[label] = row_sd if row == column else correlation
    fit = mo.evaluate(model, load_problem(run).dataset, at=values, method=method, check_exact=False, threads=1)
    return [run["name"], f"{run['objective']:.3f}", f"{fit.nonmem_objective - run['objective']:+z.4f}"]


if __name__ == "__main__":
    manifest = load_manifest()
    print_table(["Run", "NONMEM's objective", "monro's minus NONMEM's"], (compare_run(manifest[x]) for x in RUNS))
