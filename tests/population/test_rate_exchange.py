"""Maxima at which the absorption rate is exchanged with a disposition rate."""

import numpy as np
import pytest
from oracles import find_exact_fit, integrate_deviance, log_normal_density, make_normal_grid, make_table

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.population.estimation.rate_exchange import FlipFlopDetector
from monro.population.problem.problem import Problem

FIT_OPTIONS = {"threads": 1, "progress": False}
TIMES, DOSE = np.array([0.15, 0.4, 0.8, 1.5, 2.5, 4, 7, 12, 24, 40]), 250
TRUTH = {"ka": 4.0, "cl": 3.0, "v": 10.0, "q": 8.0, "vp": 40.0}


@mo.model
def one_compartment(ka=mo.LogNormal(1.3), cl=mo.LogNormal(3), v=mo.LogNormal(25), b=mo.Positive(0.2)):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v), sd=b)


@mo.model
def one_compartment_ode(ka=mo.LogNormal(1.3), cl=mo.LogNormal(3), v=mo.LogNormal(25), b=mo.Positive(0.2)):
    gut, body = mo.state(cmt=1), mo.state(cmt=2)
    mo.ode({gut: -ka * gut, body: ka * gut - cl / v * body})
    return mo.observe.LogNormal(body / v, sd=b)


@mo.model
def two_compartments(
    ka=mo.LogNormal(2.4),
    cl=mo.LogNormal(3),
    v=mo.LogNormal(14),
    q=mo.Positive(5),
    vp=mo.Positive(40),
    b=mo.Positive(0.2),
):
    return mo.observe.LogNormal(mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp), sd=b)


@mo.model
def two_compartments_ode(
    ka=mo.LogNormal(2.4),
    cl=mo.LogNormal(3),
    v=mo.LogNormal(14),
    q=mo.Positive(5),
    vp=mo.Positive(40),
    b=mo.Positive(0.2),
):
    tissue, body, gut = mo.state(cmt=3), mo.state(cmt=2), mo.state(cmt=1)
    flow = q * (body / v - tissue / vp)
    mo.ode({gut: -ka * gut, body: ka * gut - cl / v * body - flow, tissue: flow}, closed_form=False)
    return mo.observe.LogNormal(body / v, sd=b)


def compute_disposition_rates(cl, v, q=None, vp=None):
    if q is None:
        return [cl / v]
    total, product = (cl + q) / v + q / vp, cl / v * q / vp
    return [(total + sign * np.sqrt(total**2 - 4 * product)) / 2 for sign in (1, -1)]


def compute_curve(ka, cl, v, q=None, vp=None):
    """Return the concentrations at `TIMES`, by partial fractions."""
    rates, curve = [ka, *compute_disposition_rates(cl, v, q, vp)], 0
    for index, rate in enumerate(rates):
        coefficient = 1 if q is None else q / vp - rate
        for other in rates[:index] + rates[index + 1 :]:
            coefficient = coefficient / (other - rate)
        curve = curve + coefficient * np.exp(-rate * TIMES)
    return DOSE * ka / v * curve


def exchange_with_distribution(ka, cl, v, q, vp):
    """Return the parameters that have the same curve, with absorption at the faster disposition rate."""
    (alpha, beta), k21 = compute_disposition_rates(cl, v, q, vp), q / vp
    volume = v * alpha / ka
    k12 = ka + beta - k21 - cl / volume
    return {"ka": alpha, "cl": cl, "v": volume, "q": k12 * volume, "vp": k12 * volume / k21}


@pytest.mark.parametrize(
    "model",
    [one_compartment, one_compartment_ode, two_compartments, two_compartments_ode],
    ids=["one", "one as ODE", "two", "two as ODE"],
)
def test_images_have_the_same_curve_with_the_rates_exchanged(model):
    starts = {name: model.starts[name] for name in TRUTH if name in model.starts}
    dataset = mo.read(make_table(np.ones((2, len(TIMES))), TIMES, DOSE))
    with WorkerPool(1) as workers, np.errstate(all="ignore"):
        problem = Problem(EventTable(model, dataset), workers)
        images = FlipFlopDetector(problem).construct_images(problem.parameterisation.initial_theta)
    ka, *disposition = starts.values()
    rates = compute_disposition_rates(*disposition)
    values = [[problem.parameterisation.build_model(image).starts[name] for name in starts] for image in images]
    # With two compartments, the terminal rate's image would need a negative clearance between them.
    assert [image[0] for image in values] == pytest.approx(rates[:1], rel=0.01)
    for image in values:
        np.testing.assert_allclose(compute_curve(*image), compute_curve(*starts.values()), rtol=0.01)
        assert compute_disposition_rates(*image[1:]) == pytest.approx([ka, *rates[1:]], rel=0.01)


def make_deviance_function(y):
    """Return -2LL by quadrature, as a function of (ka, cl, v, ..., b, sd(v))."""
    z, log_weights = make_normal_grid(81)

    def compute_deviance(ka, cl, v, *others):
        *peripheral, b, sd = others
        curves = compute_curve(ka, cl, v * np.exp(sd * z[:, None, None]), *peripheral)
        return integrate_deviance(log_normal_density(np.log(y), np.log(curves), b) - np.log(y), log_weights)

    return compute_deviance


def simulate_concentrations(seed, values):
    rng = np.random.default_rng(seed)
    curves = compute_curve(**values | {"v": values["v"] * np.exp(0.25 * rng.normal(size=(24, 1)))})
    return curves * np.exp(0.15 * rng.normal(size=curves.shape))


@pytest.mark.parametrize("starts", [1, 8])
def test_fit_started_at_the_distribution_image_reaches_the_best_maximum(starts):
    y, image, variances = (
        simulate_concentrations(301, TRUTH),
        exchange_with_distribution(**TRUTH),
        {"b": 0.15, "sd(v)": 0.25},
    )
    best, other = (find_exact_fit(make_deviance_function(y), values | variances) for values in (TRUTH, image))
    assert other.deviance > best.deviance + 5
    model = two_compartments.fixing({"sd(ka)": 0, "sd(cl)": 0})
    fit = mo.fit(model, make_table(y, TIMES, DOSE), start=other.values, starts=starts, **FIT_OPTIONS)
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(best.deviance, abs=0.5)
    assert fit.values["ka"] == pytest.approx(best.values["ka"], abs=0.25 * best.errors["ka"])


@pytest.mark.parametrize("starts", [1, 8])
@pytest.mark.parametrize("side", [0, 1], ids=["fast absorption", "slow absorption"])
def test_start_selects_the_flip_flop_side_and_the_other_side_has_its_deviance(side, starts):
    """With an effect on the volume alone, the two sides differ in likelihood."""
    rng, variances = np.random.default_rng(302), {"b": 0.15, "sd(v)": 0.05}
    fast, slow = {"ka": 0.25, "cl": 3, "v": 30}, {"ka": 0.1, "cl": 3, "v": 12}
    y = compute_curve(0.25, 3, 30 * np.exp(0.05 * rng.normal(size=(24, 1)))) * np.exp(0.15 * rng.normal(size=(24, 10)))
    maxima = [find_exact_fit(make_deviance_function(y), values | variances) for values in (fast, slow)]
    chosen, other = maxima[side], maxima[1 - side]
    model = one_compartment.fixing({"sd(ka)": 0, "sd(cl)": 0})
    fit = mo.fit(model, make_table(y, TIMES, DOSE), start=(fast, slow)[side], starts=starts, **FIT_OPTIONS)
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(chosen.deviance, abs=0.5), (maxima, fit)
    (reported,) = (maximum for maximum in fit.other_maxima if maximum.mirrored)
    assert reported.excess == pytest.approx(other.deviance - chosen.deviance, abs=0.7)
    assert reported.values["ka"] == pytest.approx(other.values["ka"], abs=other.errors["ka"])
