"""Every feature through Python and the command line, small and large, on one core, ranked by ratio to a baseline.

A baseline is a direct library call or a stated rate, and at least 10 ms. A command's baseline adds a cold import of the
libraries that it needs. Python is timed warm. Name features to run only those: `everything.py fit report`.
"""

# ruff: noqa: E402
from timing import compile_sources, measure_best_time, pin_to_one_core, print_table

pin_to_one_core()

import io
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from peer import MONRO_COMMAND, run_process

import monro as mo
from monro import allocation, approximation, stream
from monro.population.simulation.records import convert_to_table

MIN_BASELINE_SECONDS = 0.01
KERNEL_LIBRARIES = "numpy, llvmlite.binding"
TABLE_LIBRARIES = f"{KERNEL_LIBRARIES}, pandas"
TIMES = [0.4, 1.3, 2.7, 5, 9, 14, 23]

ORAL = "ka=mo.LogNormal(1.3), cl=mo.LogNormal(2.2), v=mo.LogNormal(19), b=mo.Positive(0.17)"
# Each kind of model: its parameters, its body, and the assumed cost of one observation's density in exp calls.
MODELS = {
    "closed form": (ORAL, "return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)", 3),
    "ODE": (
        f"{ORAL}, km=mo.Positive(2)",
        "gut, body = mo.state(cmt=1), mo.state(cmt=2); conc = body / v; "
        "mo.ode({gut: -ka * gut, body: ka * gut - cl * km * conc / (km + conc)}); "
        "return mo.observe.Normal(conc, sd=0.05 + b * conc)",
        30,
    ),
    "censored": (ORAL, "return mo.observe.Normal(mo.pk(ka=ka, cl=cl, v=v), sd=b)", 3),
    "occasions": (
        ORAL.replace("2.2", "2.2, between={'OCC': 0.2}"),
        "return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)",
        3,
    ),
    "steady infusion": (
        "cl=mo.LogNormal(2.2), v=mo.LogNormal(19), q=mo.Positive(6), v2=mo.Positive(40), b=mo.Positive(0.17)",
        "return mo.observe.LogNormal(mo.pk(cl=cl, v=v, q=q, vp=v2), sd=b)",
        3,
    ),
    "categories": (
        "TIME, a=mo.Normal(-1, sd=1), b=mo.Real(0.1), gap=mo.Positive(1.5)",
        "return mo.observe.Ordered(a + b * TIME, [0, gap])",
        3,
    ),
    "binary": ("TIME, a=mo.Normal(-1, sd=1), b=mo.Real(0.1)", "return mo.observe.Bernoulli(logit=a + b * TIME)", 3),
    "counts": ("TIME, a=mo.LogNormal(4), b=mo.Real(-0.05)", "return mo.observe.Poisson(a * mo.exp(b * TIME))", 3),
    "events": (
        "TIME, scale=mo.LogNormal(8, sd=0.5), shape=mo.Positive(1.2)",
        "return mo.observe.Event(cumulative=(TIME / scale) ** shape, repeated=True)",
        3,
    ),
}


@dataclass(frozen=True)
class Baseline:
    """The time that a task is compared with, and a description of what takes that time."""

    seconds: float
    basis: str


@dataclass(frozen=True)
class Task:
    """One job, as a Python `action`, as a `command` that imports `libraries`, or both."""

    name: str
    baseline: Baseline
    action: Callable[[], object] | None
    command: str = ""
    libraries: str = KERNEL_LIBRARIES


@cache
def measure_import_time(libraries: str) -> float:
    return min(run_process(sys.executable, "-c", f"import {libraries}").seconds for _ in range(3))


@cache
def measure_exp_time() -> float:
    values = np.linspace(-3, 3, 10_000)
    return measure_best_time(lambda: np.exp(values), 200) / len(values)


def compute_exp_baseline(count: float) -> Baseline:
    return Baseline(count * measure_exp_time(), f"{count / 1e6:,.0f} million np.exp")


def measure_baseline(name: str, action: Callable[[], object], multiple: int = 1) -> Baseline:
    return Baseline(multiple * measure_best_time(action, 2), name if multiple == 1 else f"{multiple} x {name}")


def draw_scatter_plot(point_count: int) -> None:
    figure = Figure()
    figure.subplots().plot(*np.random.default_rng(0).random((2, point_count)), ".")
    figure.savefig(io.BytesIO())


def write_study(kind: str, subject_count: int) -> tuple[mo.Model, mo.Dataset]:
    """Write model.py and a data.csv simulated from it, and return both."""
    parameters, body, _ = MODELS[kind]
    source = f"import monro as mo\n@mo.model\ndef model({parameters}):\n    {body}\n"
    Path("model.py").write_text(source, encoding="utf-8")
    model = mo.load_model("model.py")
    dosing = {"dose": 150} if "cl=" in parameters else {}
    dosing |= {"every": 24, "steady": True, "duration": 1} if kind == "steady infusion" else {}
    design = mo.regimen(**dosing, times=TIMES, WT=np.linspace(45, 105, subject_count).round(1))
    if kind == "occasions":
        design = convert_to_table(design).assign(OCC=1 + (design.time > 4))
    simulated = mo.simulate(model, design, seed=subject_count, lloq=1.0 if kind == "censored" else None)
    mo.write_csv(simulated.records(), "data.csv")
    return model, mo.read("data.csv")


def fit_study(subject_count: int) -> tuple[mo.Fit, int]:
    """Return a fit and its observation count, and write it to run.fit."""
    fit = mo.fit(*write_study("closed form", subject_count), progress=False)
    fit.save("run.fit")
    return fit, subject_count * len(TIMES)


def generate_startup_tasks() -> Iterator[Task]:
    yield Task("--help", Baseline(0.3, "the target"), None, "--help", "")
    yield Task("example", Baseline(MIN_BASELINE_SECONDS, "10 ms"), None, "example first", "typer")
    (_, design), constants = write_study("closed form", 5), itertools.count(2)
    for kind in ("closed form", "ODE"):
        parameters, body, _ = MODELS[kind]

        def compile_new_model(parameters: str = parameters, body: str = body) -> None:
            source = f"import monro as mo\n@mo.model\ndef model({parameters}):\n    v *= {next(constants)}; {body}\n"
            Path("fresh.py").write_text(source, encoding="utf-8")
            mo.predict("fresh.py", design)

        yield Task(f"compile, {kind}", Baseline(0.1, "an imperceptible delay"), compile_new_model)


def generate_reading_tasks() -> Iterator[Task]:
    for subject_count in (37, 41_000):
        write_study("closed form", subject_count)
        baseline = measure_baseline("pandas.read_csv", lambda: pd.read_csv("data.csv"))
        yield Task(f"read, {subject_count:,} subjects", baseline, lambda: mo.read("data.csv"), "data data.csv", "numpy")
        baseline = measure_baseline("read_csv and to_csv", lambda: pd.read_csv("data.csv").to_csv())
        action = partial(mo.predict, "model.py", "data.csv")
        yield Task(
            f"predict, {subject_count:,} subjects", baseline, action, "predict model.py data.csv", TABLE_LIBRARIES
        )
    for suffix, subject_count, write, read_with_pandas, library in (
        ("parquet", 41_000, pd.DataFrame.to_parquet, pd.read_parquet, "pyarrow.parquet"),
        ("xlsx", 310, pd.DataFrame.to_excel, pd.read_excel, "openpyxl"),
    ):
        write_study("closed form", subject_count)
        write(pd.read_csv("data.csv", na_values="."), file := f"data.{suffix}", index=False)
        baseline = measure_baseline(f"pandas.{read_with_pandas.__name__}", partial(read_with_pandas, file))
        yield Task(
            f"read {suffix}, {subject_count:,} subjects",
            baseline,
            partial(mo.read, file),
            f"data {file}",
            f"numpy, {library}",
        )


def generate_fit_tasks() -> Iterator[Task]:
    for kind, subject_count in itertools.product(MODELS, (37, 1300)):
        model, data = write_study(kind, subject_count)
        baseline = compute_exp_baseline(
            2000 * MODELS[kind][2] * subject_count * len(TIMES)
        )  # 2,000 draws of each subject
        action = partial(mo.fit, model, data, progress=False)
        yield Task(f"fit, {kind}, {subject_count:,} subjects", baseline, action, "fit model.py data.csv")
        if kind == "closed form":
            command = "fit model.py data.csv --method classic"
            baseline = compute_exp_baseline(
                2000 * 32 * MODELS[kind][2] * subject_count * len(TIMES)
            )  # 2,000 iterations of 32 draws
            yield Task(
                f"fit, classic, {subject_count:,} subjects", baseline, partial(action, method="classic"), command
            )


def generate_check_tasks() -> Iterator[Task]:
    for subject_count in (37, 1300):
        fit, row_count = fit_study(subject_count)
        size_label = f"{subject_count:,} subjects"
        yield Task(
            f"standard errors, {size_label}",
            compute_exp_baseline(6000 * row_count),
            partial(mo.evaluate, fit.model, fit.data, at=fit.values),
        )
        baseline = measure_baseline(
            "np.savez_compressed",
            partial(np.savez_compressed, "baseline.npz", np.random.default_rng(0).random((row_count, 8))),
        )
        yield Task(f"save, {size_label}", baseline, partial(fit.save, "again.fit"))
        yield Task(f"load, {size_label}", baseline, lambda: mo.load("run.fit"), "show run.fit", "numpy")
        yield Task(f"resume, {size_label}", compute_exp_baseline(6000 * row_count), fit.resume, "resume run.fit")
        draw_baseline = measure_baseline(
            "1000 normals a row", partial(np.random.default_rng(0).standard_normal, 1000 * row_count)
        )
        yield Task(f"residuals, {size_label}", draw_baseline, lambda fit=fit: mo.residuals(mo.diagnose(fit)))
        yield Task(f"simulate 1000 times, {size_label}", draw_baseline, partial(mo.simulate, fit, replicates=1000))
        action = partial(mo.simulate, fit, replicates=1000, uncertainty=True)
        yield Task(f"simulate 1000 times with uncertainty, {size_label}", draw_baseline, action)
        action = partial(mo.simulate, *write_study("events", subject_count), replicates=20)
        yield Task(
            f"simulate events 20 times to a table, {size_label}",
            compute_exp_baseline(20 * 1000 * row_count),
            lambda simulate=action: simulate().table,
        )
        write_study("closed form", subject_count)
        yield Task(
            f"simulate 20 times to a table, {size_label}",
            Baseline(draw_baseline.seconds / 50, "20 normals a row"),
            lambda fit=fit: mo.simulate(fit, replicates=20).table,
        )
        baseline = measure_baseline("to_csv", pd.DataFrame(np.random.default_rng(0).random((row_count, 3))).to_csv, 20)
        yield Task(
            f"simulate 20 times to CSV, {size_label}",
            baseline,
            None,
            "simulate run.fit --replicates 20",
            TABLE_LIBRARIES,
        )
        action = partial(mo.forecast, fit, fit.data)
        yield Task(
            f"forecast, {size_label}",
            Baseline(2 * draw_baseline.seconds, "2000 normals a row"),
            action,
            "forecast run.fit data.csv",
            TABLE_LIBRARIES,
        )


def plot_predictive_check(diagnosis: object) -> None:
    mo.plots.predictive_check(mo.predictive_check(diagnosis)).savefig(io.BytesIO())


def generate_report_tasks() -> Iterator[Task]:
    for subject_count in (37, 1300):
        fit, row_count = fit_study(subject_count)
        size_label, diagnosis = f"{subject_count:,} subjects", mo.diagnose(fit)
        baseline = measure_baseline("a scatter plot", partial(draw_scatter_plot, row_count))
        action = partial(plot_predictive_check, diagnosis)
        yield Task(f"plot a predictive check, {size_label}", baseline, action)
        plot_inputs = {
            "simulation": mo.simulate(fit, replicates=20),
            "forecast": mo.forecast(fit, fit.data.take(range(6))),
        }
        for name in sorted({*mo.plots.__all__} - {"predictive_check"}):
            plot = partial(getattr(mo.plots, name), plot_inputs.get(name, diagnosis))
            panel_count = len(plot().axes)
            plot_baseline = Baseline(panel_count * baseline.seconds, f"{panel_count} x a scatter plot")
            yield Task(f"plot {name}, {size_label}", plot_baseline, lambda plot=plot: plot().savefig(io.BytesIO()))
        baseline, action = (
            measure_baseline("a scatter plot", partial(draw_scatter_plot, row_count), 20),
            partial(mo.write_report, fit, "page.html"),
        )
        yield Task(f"report, {size_label}", baseline, action, "report run.fit", f"{TABLE_LIBRARIES}, matplotlib.figure")
        command = "report run.fit --tables tables"
        yield Task(
            f"report with residual tables, {size_label}",
            baseline,
            None,
            command,
            f"{TABLE_LIBRARIES}, matplotlib.figure",
        )


def generate_workflow_tasks() -> Iterator[Task]:
    for subject_count in (37, 310):
        fit, _ = fit_study(subject_count)
        restricted = mo.fit(fit.model.fixing({"b": 0.17}), fit.data, progress=False)
        restricted.save("restricted.fit")
        fit_seconds = measure_best_time(partial(mo.fit, fit.model, fit.data, progress=False), 2)
        for action, fit_count, command in (
            (partial(mo.compare, [fit, restricted]), 2, "compare run.fit restricted.fit"),
            (partial(mo.bootstrap, fit, 20), 20, "bootstrap run.fit --replicates 20"),
            (partial(mo.profile, fit, ["cl"]), 6, "profile run.fit cl"),
            (
                partial(mo.covariate_search, fit, ["cl", "v"], ["WT"]),
                2,
                "covariates run.fit --parameters cl,v --covariates WT",
            ),
            (partial(mo.multistart, fit, 8), 8, "multistart run.fit --starts 8"),
            (partial(mo.power, fit, replicates=10), 10, "power run.fit --replicates 10"),
        ):
            baseline = Baseline(fit_count * fit_seconds, f"{fit_count} fits")
            yield Task(f"{command.split()[0]}, {subject_count} subjects", baseline, action, command, TABLE_LIBRARIES)


def log_mixture_density(y, z=stream.Latent(2), w=mo.Fraction(0.5), high=mo.Real(3.0)):
    return np.log([w, 1 - w][z]) - (y - z * high) ** 2 / 2


def summarise_stream(create_estimator: Callable, values: np.ndarray) -> object:
    return create_estimator().partial_fit(values).summary()


def generate_stream_tasks() -> Iterator[Task]:
    rng = np.random.default_rng(0)
    for row_count in (3000, 700_000):
        x = rng.normal(size=(row_count, 3)) + 4 * rng.integers(3, size=(row_count, 1))
        mo.write_csv(pd.DataFrame(x.round(4), columns=list("xyz")), "rows.csv")
        baseline = measure_baseline("x.T @ x", lambda x=x: x.T @ x, 30)
        action = partial(summarise_stream, partial(stream.OnlineGaussianMixture, 3, random_state=0), x)
        yield Task(f"mixture, {row_count:,} rows", baseline, action)
        baseline = measure_baseline("pandas.read_csv", lambda: pd.read_csv("rows.csv"))
        yield Task(f"mixture, {row_count:,} rows", baseline, None, "stream rows.csv -k 3 --save rows.state")
        yield Task(f"resume a mixture, {row_count:,} rows", baseline, None, "stream rows.csv --resume rows.state")
        baseline = measure_baseline("np.savez_compressed", partial(np.savez_compressed, "baseline.npz", x[:16_384]))
        yield Task(
            f"load and save a stream, {row_count:,} rows",
            baseline,
            lambda: stream.load("rows.state").save("again.state"),
        )
        counts = rng.poisson(2 + 5 * rng.integers(3, size=(row_count, 1)), (row_count, 3)).astype(float)
        received = 1j ** rng.integers(4, size=row_count) + 0.3 * rng.standard_t(4, 2 * row_count).view(complex)
        for name, create_estimator, values in (
            ("Poisson mixture", partial(stream.OnlinePoissonMixture, 3, random_state=0), counts),
            ("blind channel", partial(stream.BlindChannel, random_state=0), received),
            ("recursive estimator", partial(stream.RecursiveEstimator, log_mixture_density), x[:, 0].clip(max=6)),
        ):
            action = partial(summarise_stream, create_estimator, values)
            yield Task(f"{name}, {row_count:,} rows", compute_exp_baseline(100 * row_count), action)
        signal = x[:, 0].copy()
        for kind, passes in ((partial(stream.LMS, step=1e-4), 2), (stream.NormalisedLMS, 2), (stream.RLS, 12)):
            baseline = measure_baseline("np.convolve", partial(np.convolve, signal, np.ones(12)), passes)
            yield Task(
                f"{type(kind(12)).__name__}, {row_count:,} rows", baseline, partial(kind(12).run, signal, signal)
            )


def generate_trial_tasks() -> Iterator[Task]:
    rng = np.random.default_rng(0)
    for patients in (70, 900):
        design, options = allocation.Design("dbcd", patients), f"--rule dbcd --patients {patients}"
        baseline = measure_baseline("2 uniforms a patient", partial(rng.random, 2000 * patients), 10)
        action = partial(allocation.evaluate, design, [0.65, 0.45], runs=10_000)
        yield Task(f"10,000 trials of {patients}", baseline, action, f"trial {options} --rates 0.65 0.45 --runs 10000")
    for patients in (40, 170):
        action = partial(allocation.evaluate, allocation.Design("dbcd", patients), [0.65, 0.45])
        command = f"trial --rule dbcd --patients {patients} --rates 0.65 0.45 --exact"
        baseline = compute_exp_baseline(patients**4 / 24 * 4)  # Four transitions from each table of counts.
        yield Task(f"exact trials of {patients}", baseline, action, command)
    baseline = measure_baseline("2 uniforms a patient", partial(rng.random, 2 * 5000 * 200), 200)
    action = partial(allocation.sample_size, "dbcd", [0.65, 0.45])
    yield Task("a trial's size", baseline, action, "trial --rule dbcd --power 0.8 --rates 0.65 0.45")
    command = "trial --rule dbcd --patients 70 --rates 0.65 0.45 --report trial.html"
    baseline = measure_baseline("a scatter plot", partial(draw_scatter_plot, 1000), 20)
    yield Task("a trial's report", baseline, None, command, f"{KERNEL_LIBRARIES}, matplotlib.figure")
    run_process(MONRO_COMMAND, "live", "start", "open.sqlite", "--rule", "dbcd", "--patients", 20)
    yield Task(
        "enrol a patient", measure_baseline("a synced write", write_synced_block), None, "live enrol open.sqlite P1"
    )
    yield Task(
        "record an outcome",
        measure_baseline("a synced write", write_synced_block),
        None,
        "live record open.sqlite P1 1",
    )
    for patients in (20, 130):  # Every step waits for the disk.
        design = allocation.Design("dbcd", patients)
        names = (f"trial-{patients}-{number}.sqlite" for number in itertools.count())

        def run_live_trial(design: allocation.Design = design, names: Iterator[str] = names) -> None:
            trial = allocation.Trial.start(next(names), design)
            for number in range(design.patients):
                trial.enrol(f"P{number}")
                trial.record(f"P{number}", bool(rng.random() < 0.5))

        yield Task(
            f"live trial of {patients}",
            measure_baseline("a synced write", write_synced_block, 2 * patients),
            run_live_trial,
        )
        file = f"trial-{patients}-0.sqlite"
        baseline = measure_baseline("2 uniforms a patient", partial(rng.random, 2000 * patients), 10)
        yield Task(f"analyse a trial of {patients}", baseline, allocation.Trial(file).analyse, f"live analyse {file}")
        arms = np.resize(["A", "B"], patients)
        pd.DataFrame({"ARM": arms, "OUTCOME": rng.integers(2, size=patients)}).to_csv("trial.csv", index=False)
        action = partial(allocation.analyse_table, allocation.Design("fair", patients), "trial.csv")
        command = f"analyse-trial trial.csv --rule fair --patients {patients}"
        yield Task(f"analyse a table of {patients}", baseline, action, command)
        yield Task(
            f"verify a trial of {patients}",
            Baseline(patients * 1e-5, "10 us a patient"),
            allocation.Trial(file).verify,
            f"live verify {file}",
        )


def write_synced_block() -> None:
    with open("synced", "wb") as file:
        file.write(bytes(4096))
        os.fsync(file.fileno())


def generate_gain_tasks() -> Iterator[Task]:
    for steps in (700, 3_000_000):
        action = partial(approximation.exact_moments, approximation.Power(0.8, 0.7), approximation.Linear(), steps)
        yield Task(
            f"exact error of {steps:,} steps",
            compute_exp_baseline(10 * steps),
            action,
            f"gain --steps {steps}",
            "numpy, rich.table",
        )


FEATURES = {
    "starting": generate_startup_tasks,
    "reading": generate_reading_tasks,
    "fit": generate_fit_tasks,
    "checks": generate_check_tasks,
    "report": generate_report_tasks,
    "workflows": generate_workflow_tasks,
    "streams": generate_stream_tasks,
    "trials": generate_trial_tasks,
    "gains": generate_gain_tasks,
}


def measure_warm_time(action: Callable[[], object]) -> float:
    """Return the best time of a few calls. A long action runs once, since warm-up hardly affects it."""
    first_seconds = measure_best_time(action, 1)
    return (
        first_seconds
        if first_seconds > 2
        else min(first_seconds, measure_best_time(action, 1 if first_seconds > 0.2 else 3))
    )


def measure_task(task: Task) -> Iterator[tuple]:
    baseline, basis = max((task.baseline.seconds, task.baseline.basis), (MIN_BASELINE_SECONDS, "10 ms"))
    if task.action:
        with redirect_stderr(io.StringIO()):
            seconds = measure_warm_time(task.action)
        yield task.name, "Python", seconds, baseline, basis, seconds / baseline
    if task.command:
        seconds = run_process(MONRO_COMMAND, *task.command.split()).seconds
        if task.libraries:
            baseline, basis = baseline + measure_import_time(task.libraries), f"{basis}; import {task.libraries}"
        yield task.name, "command", seconds, baseline, basis, seconds / baseline


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(FEATURES):
        sys.exit(f"There is no feature {min(unknown)!r}. Choose from: {', '.join(FEATURES)}.")
    compile_sources()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        results = [row for name in sys.argv[1:] or FEATURES for task in FEATURES[name]() for row in measure_task(task)]
    print_table(
        ["Job", "Through", "Seconds", "Baseline, s", "Basis", "Ratio"], sorted(results, key=lambda row: -row[-1])
    )


if __name__ == "__main__":
    main()
