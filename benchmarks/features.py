"""The cost of each modelling feature: its fit beside the same fit without it, and its growth with the data.

Arguments select rows by a part of their name. To add a row, write a function that returns a `Comparison` for a number
of subjects and of samples per subject, and decorate it with `register_feature`. The last column compares the
estimates from 4x the subjects with the model's starting values, at which the data should be simulated.
"""

# ruff: noqa: E402
from timing import pin_to_one_core, print_table

pin_to_one_core()

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

import monro as mo

HEADER = [
    "Feature",
    "Route",
    "With, s",
    "Without, s",
    "Ratio (target 3)",
    "4x subjects",
    "4x rows",
    "Arrived",
    "Largest error, SE",
]
SUBJECT_COUNT, SAMPLE_COUNT, GROWTH = 100, 8, 4


class Comparison(NamedTuple):
    """Both models are fitted to `data`, unless there is `baseline_data`. The ratio is per class of a mixture."""

    model: mo.Model
    baseline: mo.Model
    data: object
    baseline_data: object = None
    class_count: int = 1


FEATURES: dict[str, Callable[[int, int], Comparison]] = {}


def register_feature(name: str) -> Callable:
    return lambda build_comparison: FEATURES.setdefault(name, build_comparison)


def build_design(subject_count: int, sample_count: int, occasion_count: int = 1) -> pd.DataFrame:
    """Return a dose of 100 at the start of each occasion (OCC) of 48 h, with `sample_count` samples per subject."""
    times = np.append(0, np.geomspace(0.5, 24, sample_count // occasion_count))
    rows = [
        (subject, 48 * occasion + offset, 100 * (offset == 0), occasion + 1)
        for subject in range(1, subject_count + 1)
        for occasion in range(occasion_count)
        for offset in times
    ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "OCC"])


def simulate_data(model: mo.Model, design: pd.DataFrame) -> mo.Dataset:
    return mo.simulate(model, design, seed=1, threads=1).dataset()


@mo.model
def oral(ka=mo.LogNormal(1.0, 0.3), cl=mo.LogNormal(2.0, 0.3), v=mo.LogNormal(20.0, 0.3), b=mo.Positive(0.15)):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


def measure_fit(model: mo.Model, data: object) -> tuple[float, mo.Fit]:
    """Return the CPU seconds of a default fit, without compilation, and the fit."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    fit = mo.fit(model, data, threads=1, progress=False)
    cpu_fraction = (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)
    return fit.seconds["estimate"] * cpu_fraction, fit


def measure_feature(name: str) -> list[object]:
    comparison = FEATURES[name](SUBJECT_COUNT, SAMPLE_COUNT)
    baseline_data = comparison.data if comparison.baseline_data is None else comparison.baseline_data
    # The first of two fits also pays for imports.
    seconds, fit = min((measure_fit(comparison.model, comparison.data) for _ in range(2)), key=lambda x: x[0])
    baseline_seconds = min(measure_fit(comparison.baseline, baseline_data)[0] for _ in range(2))
    larger = [
        FEATURES[name](GROWTH * SUBJECT_COUNT, SAMPLE_COUNT),
        FEATURES[name](SUBJECT_COUNT, GROWTH * SAMPLE_COUNT),
    ]
    results = [measure_fit(other.model, other.data) for other in larger]
    ratio = seconds / baseline_seconds / comparison.class_count
    arrived_count = fit.arrived + sum(other.arrived for _, other in results)
    growths = [other_seconds / seconds for other_seconds, _ in results]
    truth, largest = larger[0].model.starts, results[0][1]
    errors = [abs(x.value - truth[label]) / x.se for label, x in largest.estimates.items() if x.se > 0]
    return [name, fit.route, seconds, baseline_seconds, ratio, *growths, f"{arrived_count} of 3", max(errors)]


@register_feature("Correlated effects")
def compare_correlated_effects(subject_count: int, sample_count: int) -> Comparison:
    @mo.model(correlated={("cl", "v"): 0.5})
    def model(ka=mo.LogNormal(1.0, 0.3), cl=mo.LogNormal(2.0, 0.3), v=mo.LogNormal(20.0, 0.3), b=mo.Positive(0.15)):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)

    return Comparison(model, oral, simulate_data(model, build_design(subject_count, sample_count)))


def define_oral(compute_factor: Callable, WT: object = mo.Covariate(interpolation="previous")) -> mo.Model:
    """Return `oral` with its clearance multiplied by `compute_factor(DV, WT, beta)`."""

    @mo.model
    def model(
        DV,
        WT=WT,
        ka=mo.LogNormal(1, 0.3),
        cl=mo.LogNormal(2, 0.3),
        v=mo.LogNormal(20, 0.3),
        beta=mo.Real(0.4),
        b=mo.Positive(0.15),
    ):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl * compute_factor(DV, WT, beta), v=v), sd=b)

    return model


def build_weights(subject_count: int, sample_count: int) -> pd.DataFrame:
    """Return `build_design` with a relative weight that differs on every row."""
    design = build_design(subject_count, sample_count)
    return design.assign(WT=np.random.default_rng(0).lognormal(0, 0.3, len(design)))


def compare_with_weight(model: mo.Model, subject_count: int, sample_count: int) -> Comparison:
    """The baseline has as many parameters, with an ordinary covariate on clearance, and its own data."""
    baseline, design = define_oral(lambda _, WT, beta: WT**beta), build_weights(subject_count, sample_count)
    return Comparison(model, baseline, simulate_data(model, design), simulate_data(baseline, design))


@register_feature("Rows: previous DV in a Markov model")
def compare_markov_model(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(DV, base=mo.Normal(-1, 0.8), beta=mo.Real(2)):
        return mo.observe.Bernoulli(logit=base + beta * mo.previous(DV, initial=0))

    @mo.model
    def baseline(WT, base=mo.Normal(-1, 0.8), beta=mo.Real(2)):
        return mo.observe.Bernoulli(logit=base + beta * WT)

    design = build_weights(subject_count, sample_count)
    return Comparison(model, baseline, simulate_data(model, design), simulate_data(baseline, design))


@register_feature("Rows: carried variable in a rate")
def compare_carried_rate(subject_count: int, sample_count: int) -> Comparison:
    model = define_oral(lambda DV, _, beta: mo.previous(DV, initial=1) ** beta)
    return compare_with_weight(model, subject_count, sample_count)


@register_feature("Rows: linear interpolation in a rate")
def compare_linear_interpolation(subject_count: int, sample_count: int) -> Comparison:
    model = define_oral(lambda _, WT, beta: WT**beta, mo.Covariate(interpolation="linear"))
    return compare_with_weight(model, subject_count, sample_count)


@register_feature("Rows: event at an estimated time")
def compare_event_time(subject_count: int, sample_count: int) -> Comparison:
    model = define_oral(lambda _, WT, beta: 1 + mo.after(15 * beta))
    return compare_with_weight(model, subject_count, sample_count)


@register_feature("Rows: urine collections")
def compare_urine_collections(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(cl=mo.LogNormal(2.0, 0.3), v=mo.LogNormal(20.0, 0.3), fe=mo.Fraction(0.4), b=mo.Positive(0.15)):
        plasma, urine = mo.pk(cl=cl, v=v), mo.state(2)
        mo.ode({urine: fe * cl * plasma})
        return {1: mo.observe.LogNormal(plasma, sd=b), 2: mo.observe.LogNormal(urine, sd=b)}

    design = build_design(subject_count, sample_count)
    is_urine = (design.groupby("ID").cumcount() % 2 == 0) & (design["AMT"] == 0)
    cumulative = design.assign(EVID=(design["AMT"] > 0).astype(int), CMT=1 + is_urine)
    emptied = cumulative.assign(CMT=np.where(is_urine, -2, 1))
    collections = pd.concat([emptied, cumulative[is_urine].assign(EVID=2)]).sort_index(kind="stable")
    return Comparison(model, model, simulate_data(model, collections), simulate_data(model, cumulative))


def predict_oral(ka, cl, v, b):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


def build_correlated_oral(**options: object) -> mo.Model:
    @mo.model(**options)
    def model(ka=mo.LogNormal(1.0, 0.3), cl=mo.LogNormal(2.0, 0.3), v=mo.LogNormal(20.0, 0.3), b=mo.Positive(0.15)):
        return predict_oral(ka, cl, v, b)

    return model


@register_feature("One-sided bounds")
def compare_one_sided_bounds(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(
        ka=mo.LogNormal(1.0, 0.3, low=0.2),
        cl=mo.LogNormal(2.0, 0.3),
        v=mo.LogNormal(20.0, 0.1, high=80),
        b=mo.Positive(0.15),
    ):
        return predict_oral(ka, cl, v, b)

    return Comparison(model, oral, simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Structural zeros")
def compare_structural_zeros(subject_count: int, sample_count: int) -> Comparison:
    model = build_correlated_oral(correlated={("ka", "cl"): 0.4, ("ka", "v"): 0.4})
    return Comparison(model, oral, simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Shared SD and correlation")
def compare_shared_values(subject_count: int, sample_count: int) -> Comparison:
    model = build_correlated_oral(correlated={("ka", "cl", "v"): 0.4}, shared=["sd(ka,cl,v)", "corr(ka,cl,v)"])
    return Comparison(model, oral, simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Correlated occasion effects")
def compare_correlated_occasions(subject_count: int, sample_count: int) -> Comparison:
    def periods(
        ka=mo.LogNormal(1.0, 0.3),
        cl=mo.LogNormal(2.0, 0.3, between={"OCC": 0.2}),
        v=mo.LogNormal(20.0, 0.3, between={"OCC": 0.2}),
        b=mo.Positive(0.15),
    ):
        return predict_oral(ka, cl, v, b)

    model = mo.model(correlated={("cl|OCC", "v|OCC"): 0.5})(periods)
    return Comparison(model, mo.model(periods), simulate_data(model, build_design(subject_count, sample_count, 2)))


@register_feature("Priors")
def compare_priors(subject_count: int, sample_count: int) -> Comparison:
    priors = [
        mo.NormalPrior({"cl": (2.2, 0.2), "v": (19.0, 2.0)}, correlation=0.3),
        mo.InverseWishartPrior({"sd(cl)": 0.25, "sd(v)": 0.35}, df=20),
        mo.InverseWishartPrior({"b": 0.15}, df=50),
    ]
    return Comparison(oral.with_priors(priors), oral, simulate_data(oral, build_design(subject_count, sample_count)))


@register_feature("Priors, linear model")
def compare_linear_priors(subject_count: int, sample_count: int) -> Comparison:
    @mo.model(correlated=[("b0", "b1")])
    def line(TIME, b0=mo.Normal(2.0, 1.0), b1=mo.Normal(0.5, 0.2), a=mo.Positive(0.5)):
        return mo.observe.Normal(b0 + b1 * TIME, sd=a)

    priors = [mo.NormalPrior({"b1": (0.45, 0.05)}), mo.InverseWishartPrior({"sd(b0)": 1.0, "sd(b1)": 0.25}, df=20)]
    design = build_design(subject_count, sample_count).query("AMT == 0")[["ID", "TIME"]]
    return Comparison(line.with_priors(priors), line, simulate_data(line, design))


@register_feature("Autoregressive errors")
def compare_autoregression(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(
        ka=mo.LogNormal(1.0, 0.3),
        cl=mo.LogNormal(2.0, 0.3),
        v=mo.LogNormal(20.0, 0.3),
        b=mo.Positive(0.15),
        tau=mo.Positive(2.0),
    ):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b, error=mo.error_term(correlation_time=tau))

    return Comparison(model, oral, simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Autoregressive errors, linear model")
def compare_linear_autoregression(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(TIME, b0=mo.Normal(2.0, 1.0), b1=mo.Normal(0.5, 0.2), a=mo.Positive(0.5), tau=mo.Positive(2.0)):
        return mo.observe.Normal(b0 + b1 * TIME, sd=a, error=mo.error_term(correlation_time=tau))

    @mo.model
    def baseline(TIME, b0=mo.Normal(2.0, 1.0), b1=mo.Normal(0.5, 0.2), a=mo.Positive(0.5)):
        return mo.observe.Normal(b0 + b1 * TIME, sd=a)

    design = build_design(subject_count, sample_count).query("AMT == 0")[["ID", "TIME"]]
    return Comparison(model, baseline, simulate_data(model, design))


@register_feature("Correlated residuals (L2)")
def compare_sample_correlation(subject_count: int, sample_count: int) -> Comparison:
    def observe_pair(ka, cl, v, b, errors):
        f = mo.pk(ka=ka, cl=cl, v=v)
        return {k: mo.observe.Normal(x, sd=b * x, error=errors[k]) for k, x in enumerate([f, f / (2 + f)])}

    ka, cl, v = mo.LogNormal(1.0, 0.3), mo.LogNormal(2.0, 0.3), mo.LogNormal(20.0, 0.3)

    @mo.model
    def model(TIME, ka=ka, cl=cl, v=v, b=mo.Positive(0.15), r=mo.Fraction(0.6, low=-1)):
        return observe_pair(ka, cl, v, b, mo.correlated_errors(r, within=TIME))

    @mo.model
    def baseline(ka=ka, cl=cl, v=v, b=mo.Positive(0.15)):
        return observe_pair(ka, cl, v, b, (None, None))

    return Comparison(model, baseline, simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Competing risks and dropout")
def compare_terminal_events(subject_count: int, sample_count: int) -> Comparison:
    def build_model(terminal: bool) -> mo.Model:
        @mo.model
        def model(TIME, cl=mo.LogNormal(2.0, 0.3), v=mo.LogNormal(20.0, 0.3), b=mo.Positive(0.15), h=mo.Positive(0.01)):
            f = mo.pk(ka=1, cl=cl, v=v)
            hazards = {2: {"hazard": h * f}, 3: {"cumulative": h * TIME}}
            events = {label: mo.observe.Event(**hazard, terminal=terminal) for label, hazard in hazards.items()}
            return {1: mo.observe.LogNormal(f, sd=b), **events}

        return model

    model = build_model(True)
    return Comparison(model, build_model(False), simulate_data(model, build_design(subject_count, sample_count)))


@register_feature("Mixture, oral")
def compare_oral_mixture(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def model(
        ka=mo.LogNormal(1.0, 0.3),
        cl=mo.LogNormal(2.0, 0.3),
        v=mo.LogNormal(20.0, 0.3),
        b=mo.Positive(0.15),
        ratio=mo.Positive(0.25),
        p=mo.Fraction(0.3),
    ):
        group = mo.mixture(slow=p, fast=1 - p)
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl * group.select(slow=ratio, fast=1), v=v), sd=b)

    design = build_design(subject_count, sample_count)
    return Comparison(model, oral, simulate_data(model, design), simulate_data(oral, design), class_count=2)


@register_feature("Mixture, linear")
def compare_linear_mixture(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def baseline(TIME, base=mo.Normal(10, 2), slope=mo.Real(0.3), a=mo.Positive(1)):
        return mo.observe.Normal(base + slope * TIME, sd=a)

    @mo.model
    def model(TIME, base=mo.Normal(10, 2), slope=mo.Real(0.3), a=mo.Positive(1), p=mo.Fraction(0.3)):
        group = mo.mixture(stable=p, progressing=1 - p)
        return mo.observe.Normal(base + group.select(stable=0, progressing=slope) * TIME, sd=a)

    design = build_design(subject_count, sample_count).query("AMT == 0")[["ID", "TIME"]]
    return Comparison(model, baseline, simulate_data(model, design), simulate_data(baseline, design), class_count=2)


def compare_groups(model: mo.Model, design: pd.DataFrame, site_size: int) -> Comparison:
    """There are four sites in a study, so the groups grow with the subjects."""
    design = design.assign(SITE=(design.ID - 1) // site_size, STUDY=(design.ID - 1) // (4 * site_size))
    baseline = model.fixing({label: 0 for label in model.starts if "|" in label})
    return Comparison(model, baseline, simulate_data(model, design))


def declare_oral_groups(cl_groups: dict[str, float], v_groups: dict[str, float] | None = None) -> mo.Model:
    @mo.model
    def model(
        ka=mo.LogNormal(1.0, 0.3),
        cl=mo.LogNormal(2.0, 0.3, groups=cl_groups),
        v=mo.LogNormal(20.0, 0.3, groups=v_groups),
        b=mo.Positive(0.15),
    ):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)

    return model


@register_feature("Groups, sites of 20")
def compare_large_groups(subject_count: int, sample_count: int) -> Comparison:
    return compare_groups(declare_oral_groups({"SITE": 0.4}), build_design(subject_count, sample_count), 20)


@register_feature("Groups, sites of 3 within studies")
def compare_nested_groups(subject_count: int, sample_count: int) -> Comparison:
    model = declare_oral_groups({"SITE": 0.3, "STUDY": 0.4})
    return compare_groups(model, build_design(subject_count, sample_count), 3)


@register_feature("Groups, on two parameters")
def compare_two_group_effects(subject_count: int, sample_count: int) -> Comparison:
    model = declare_oral_groups({"SITE": 0.4}, {"SITE": 0.3})
    return compare_groups(model, build_design(subject_count, sample_count), 10)


@register_feature("Groups, linear model")
def compare_linear_groups(subject_count: int, sample_count: int) -> Comparison:
    @mo.model
    def line(TIME, b0=mo.Normal(2.0, 1.0, groups={"SITE": 1.0}), b1=mo.Normal(0.5, 0.2), a=mo.Positive(0.5)):
        return mo.observe.Normal(b0 + b1 * TIME, sd=a)

    return compare_groups(line, build_design(subject_count, sample_count).query("AMT == 0")[["ID", "TIME"]], 10)


if __name__ == "__main__":
    selected = [name for name in FEATURES if any(part.lower() in name.lower() for part in sys.argv[1:] or [""])]
    print_table(HEADER, map(measure_feature, selected))
