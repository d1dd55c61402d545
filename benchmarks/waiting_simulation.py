"""Time a simulation, forecast or report for `waiting.py` as JSON: `waiting_simulation.py JOB THREADS DIRECTORY`.

The times are the shortest of the runs after the first, which compiles. The memory is the process's peak after that run.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import monro as mo

EXAMPLES = Path(__file__).parents[1] / "examples"
SPARSE_TIMES = [0.4, 1.3, 2.7, 5, 9, 14, 23]
RICH_TIMES = [0.25, 0.5, 1, 2, 4, 8, 12, 23.9, 47.9, 95.9, 144.5, 145, 146, 148, 152, 156, 168, 192, 216, 240]


@mo.model
def closed_form(
    ka=mo.LogNormal(1, 0.3), cl=mo.LogNormal(4, 0.3), v=mo.LogNormal(70, 0.3), q=4, vp=50, b=mo.Positive(0.1)
):
    conc = mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp)
    return mo.observe.Normal(conc, sd=b * conc)


@mo.model
def ode(ka=mo.LogNormal(1, 0.3), vmax=mo.LogNormal(1000, 0.3), v=mo.LogNormal(70, 0.3), km=250, b=mo.Positive(0.1)):
    gut, body = mo.state(), mo.state()
    conc = body / v
    mo.ode({gut: -ka * gut, body: ka * gut - vmax * conc / (km + conc)})
    return mo.observe.LogNormal(conc, sd=b)


@mo.model
def oral(ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), b=mo.Positive(0.17)):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


@mo.model
def covariates(WT, SEX=mo.Categorical("f", "m"), ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), s=0.2):
    conc = mo.pk(ka=ka, cl=cl * (WT / 70) ** 0.75 * mo.exp(SEX.effect(s)), v=v * WT / 70)
    return mo.observe.Normal(conc, sd=0.1 + 0.17 * conc)


@mo.model
def occasions(WT, ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2, between={"OCC": 0.2}), v=mo.LogNormal(19), b=0.17):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v * WT / 70), sd=b)


@mo.model
def endpoints(ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), e=mo.LogNormal(3), b=0.17):
    conc = mo.pk(ka=ka, cl=cl, v=v)
    return {"pk": mo.observe.LogNormal(conc, sd=b), "pd": mo.observe.Poisson(e * conc / (1 + conc))}


def draw_weights(subject_count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(45, 105, subject_count)


def build_daily_regimen(subject_count: int) -> mo.Dataset:
    return mo.regimen(20000, every=24, doses=7, times=RICH_TIMES, subjects=subject_count)


def build_occasion_data(subject_count: int, jitter: float = 0.0) -> mo.Dataset:
    times = np.outer(1 + jitter * np.random.default_rng(1).random(subject_count), [0, *SPARSE_TIMES]).ravel()
    subjects = np.repeat(np.arange(subject_count), len(SPARSE_TIMES) + 1)
    weights = draw_weights(subject_count)[subjects]
    return mo.read({"ID": subjects, "TIME": times, "AMT": 150.0 * (times == 0), "OCC": 1 + (times > 4), "WT": weights})


def create_job(name: str, threads: int, directory: Path) -> Callable[[], object]:
    """A job includes building its regimen and its table, but not reading a data set or fitting."""

    def create_simulation(source: object, build_design: Callable[[], object], **options: object) -> Callable:
        return lambda: mo.simulate(source, build_design(), threads=threads, **options).table

    def create_data_simulation(data: mo.Dataset) -> Callable:
        return create_simulation(occasions, lambda: data)

    def create_forecast(model: mo.Model, design: mo.Dataset, **options: object) -> Callable:
        data = mo.simulate(model, design, seed=len(design.ids)).dataset()
        return partial(mo.forecast, model, data, threads=threads, **options)

    def fit_theophylline() -> mo.Fit:
        return mo.fit(EXAMPLES / "theophylline.py", EXAMPLES / "data/theophylline.csv", threads=1, progress=False)

    sparse = partial(mo.regimen, 150, times=SPARSE_TIMES)
    per_kg = partial(mo.regimen, 2, per="WT", every=12, times=SPARSE_TIMES, SEX=np.tile(["f", "m"], 25_000))
    return {
        "subjects": lambda: create_simulation(closed_form, partial(build_daily_regimen, 100_000)),
        "few-subjects": lambda: create_simulation(closed_form, partial(build_daily_regimen, 1000)),
        "replicates": lambda: create_simulation(closed_form, partial(build_daily_regimen, 1), replicates=1000),
        "many-replicates": lambda: partial(
            mo.simulate, closed_form, build_daily_regimen(100), replicates=20_000, threads=threads
        ),
        "ode": lambda: create_simulation(ode, partial(build_daily_regimen, 30_000)),
        "covariates": lambda: create_simulation(covariates, partial(per_kg, WT=draw_weights(50_000))),
        "endpoints": lambda: create_simulation(endpoints, partial(sparse, subjects=50_000)),
        "occasions": lambda: create_data_simulation(build_occasion_data(50_000)),
        "distinct-times": lambda: create_data_simulation(build_occasion_data(50_000, jitter=0.1)),
        "uncertainty": lambda: create_simulation(fit_theophylline(), lambda: None, replicates=1000, uncertainty=True),
        "forecast": lambda: create_forecast(oral, sparse(subjects=1300)),
        "ode-forecast": lambda: create_forecast(ode, mo.regimen(20000, times=SPARSE_TIMES, subjects=100)),
        "occasion-forecast": lambda: create_forecast(occasions, build_occasion_data(300), times=range(24, 44)),
        "endpoint-forecast": lambda: create_forecast(endpoints, sparse(subjects=300)),
        "report": lambda: partial(mo.write_report, fit_theophylline(), directory / "report.html", threads=threads),
    }[name]()  # fmt: skip


def main() -> None:
    run_job = create_job(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    run_job()
    megabytes, durations = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, []
    while len(durations) < 20 and sum(seconds for seconds, _ in durations) < 1.5:
        start, wall_start = time.process_time(), time.perf_counter()
        run_job()
        durations.append((time.process_time() - start, time.perf_counter() - wall_start))
    seconds, wall_seconds = np.min(durations, axis=0)
    print(json.dumps({"seconds": seconds, "wall_seconds": wall_seconds, "megabytes": megabytes}))


if __name__ == "__main__":
    main()
