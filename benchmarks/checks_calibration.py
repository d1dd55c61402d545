"""Measure the NPDE's distribution, the bands' coverage and the model check's size and power on simulated data sets."""

# ruff: noqa: E402
from timing import pin_to_one_core, print_table

pin_to_one_core()

import numpy as np

import monro as mo

DATA_SET_COUNT, REPLICATE_COUNT = 200, 399


@mo.model
def one_compartment(cl=mo.LogNormal(2, sd=0.3), v=mo.LogNormal(10, sd=0.2), a=mo.Positive(0.1), b=mo.Positive(0.15)):
    conc = mo.pk(cl=cl, v=v)
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def two_compartments(cl=mo.LogNormal(2, sd=0.3), v=mo.LogNormal(10, sd=0.2), a=mo.Positive(0.1), b=mo.Positive(0.15)):
    conc = mo.pk(cl=cl, v=v, q=3, vp=15)
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def binary(TIME, level=mo.Normal(-1, sd=1.5), slope=mo.Real(0.1)):
    return mo.observe.Bernoulli(logit=level + slope * TIME)


@mo.model
def counts(TIME, rate=mo.LogNormal(8, sd=0.5), slope=mo.Real(-0.05)):
    return mo.observe.Poisson(rate * mo.exp(slope * TIME))


@mo.model
def event(TIME, scale=mo.LogNormal(15, sd=0.3), shape=mo.Positive(1.5, fixed=True)):
    return mo.observe.Event(cumulative=(TIME / scale) ** shape)


def measure_calibration(name, true_model, fitted_model=None, lloq=None, data_set_count=DATA_SET_COUNT):
    design = mo.regimen(1, per="DOSE", DOSE=[100, 400] * 20, times=[0.5, 2, 4, 8, 12, 18])
    studies = mo.simulate(true_model, design, replicates=data_set_count, lloq=lloq)
    npde, coverages, flagged = [], [], []
    for replicate in range(data_set_count):
        data = studies.dataset(replicate)
        fit = mo.fit(fitted_model, data, starts=0, progress=False) if fitted_model else mo.evaluate(true_model, data)
        diagnosis = mo.diagnose(fit, replicates=REPLICATE_COUNT, seed=replicate)
        table = mo.predictive_check(diagnosis).table.dropna(subset="observed")
        npde += diagnosis.npde.tolist()
        coverages.append(1 - table.outside[table.high > table.low].mean())
        flagged.append(diagnosis.findings[0].flagged)
    npde_statistics = f"{np.mean(npde):.3f}", f"{np.std(npde):.3f}", f"{np.mean(np.abs(npde) > 1.96):.1%}"
    return [name, *npde_statistics, f"{np.mean(coverages):.1%}", f"{sum(flagged)} of {data_set_count}"]


if __name__ == "__main__":
    cases = [
        ("One compartment, true values", one_compartment),
        ("The same, censored below 2", one_compartment, None, 2.0),
        ("Binary, true values", binary),
        ("Counts, true values", counts),
        ("Time to event, true values", event, None, None, 100),
        ("One compartment, fitted", one_compartment, one_compartment, None, 100),
        ("Two compartments fitted with one", two_compartments, one_compartment, None, 50),
    ]
    header = ["Data and model", "NPDE mean", "SD", "Beyond 1.96", "Inside 95% bands", "Flagged"]
    print_table(header, (measure_calibration(*case) for case in cases))
