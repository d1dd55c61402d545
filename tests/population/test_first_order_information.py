"""FO's information about parameters that change the slopes in the effects, and its distance to the exact maximum."""

import numpy as np
import pandas as pd
import pytest

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.approximate.objective import ApproximateObjective
from monro.population.problem.problem import Problem

OPTIONS = {"threads": 1, "progress": False}


@mo.model(correlated={("level", "rate"): 0.4})
def decay(TIME, level=mo.LogNormal(10, sd=0.4), rate=mo.LogNormal(0.3, sd=0.6), power=mo.Real(1.2)):
    return mo.observe.Normal(level * mo.exp(-((rate * TIME) ** power)), sd=0.5)


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_scoring_information_is_that_of_the_linearised_normal_distribution(batch_size, monkeypatch):
    monkeypatch.setattr("monro.population.objectives.approximate.slope_information._BATCH_SIZE", batch_size)
    designs = [np.array([1.0, 4]), np.array([0.5, 2, 3, 9]), np.array([6.0])]
    table = pd.DataFrame({"ID": np.repeat([1, 2, 3], [2, 4, 1]), "TIME": np.concatenate(designs), "DV": 5.0})
    problem = Problem(EventTable(decay, mo.read(table)), WorkerPool(1))
    objective = ApproximateObjective(problem, problem.observed_subjects, problem.create_settings(), "fo")
    theta, key = objective.coordinates.initial_theta, RandomKey(1)

    def compute_moments(x, times):
        exponent = (np.exp(x[1]) * times) ** x[2]
        means, correlation = np.exp(x[0] - exponent), np.tanh(x[5] / 2)
        slopes = np.column_stack([means, -means * x[2] * exponent]) * np.exp(x[3:5] / 2)
        return means, slopes @ np.array([[1, correlation], [correlation, 1]]) @ slopes.T + 0.25 * np.eye(len(times))

    expected = np.zeros((6, 6))
    for times in designs:
        precision = np.linalg.inv(compute_moments(theta, times)[1])
        moments = zip(*(compute_moments(theta + step, times) for step in 1e-20j * np.eye(6)), strict=True)
        means, covariances = (1e20 * np.imag(x) for x in moments)
        expected += means @ precision @ means.T
        expected += np.einsum("kij,lji->kl", precision @ covariances, precision @ covariances) / 2
    evaluation, _ = objective.evaluate(theta, objective.init(theta, key), Request("score"), key)
    np.testing.assert_allclose(evaluation.derivatives.scoring_information, expected, rtol=1e-8)


@mo.model
def with_sd(level=mo.LogNormal(10, sd=0.3), a=mo.Positive(1)):
    return mo.observe.Normal(level, sd=a)


@mo.model
def with_factor(
    level=mo.Positive(10), a=mo.Positive(1), s=mo.Positive(0.1), eta=mo.Normal(0, sd=1, fixed=True, fixed_sd=True)
):
    return mo.observe.Normal(level * mo.exp(s * eta), sd=a)


def test_a_factor_on_a_standard_effect_is_estimated_as_its_sd():
    data = mo.simulate(with_sd, pd.DataFrame({"ID": np.repeat(np.arange(30), 3), "TIME": 0.0}), seed=1).dataset()
    expected, fit = (mo.fit(x, data, method="fo", check_exact=False, **OPTIONS) for x in (with_sd, with_factor))
    assert fit.arrived
    assert fit.values["s"] == pytest.approx(expected.values["sd(level)"], rel=0.005)
    assert fit.estimates["s"].se == pytest.approx(expected.estimates["sd(level)"].se, rel=0.02)


@mo.model
def oral(
    ka=mo.LogNormal(1.2, sd=0.9),
    cl=mo.LogNormal(3, sd=0.7),
    v=mo.LogNormal(30, sd=0.5),
    b=mo.Positive(0.25),
    a=mo.Positive(0.05),
):
    conc = mo.pk(ka=ka, cl=cl, v=v)
    return mo.observe.Normal(conc, sd=mo.sqrt(a * a + (b * conc) ** 2))


def test_distance_from_far_estimates_is_to_the_maximum_of_the_default_method():
    """FOCE puts `a` at 0, from where the search for the exact maximum overshoots."""
    data = mo.simulate(oral, mo.regimen(300, times=[0.5, 2, 8, 24, 48], W=np.arange(40.0)), seed=3).dataset()
    exact, fit = mo.fit(oral, data, **OPTIONS), mo.fit(oral, data, method="foce", **OPTIONS)
    expected = {label: (x.value - fit.values[label]) / x.se for label, x in exact.estimates.items()}
    distance = fit.exact_distance
    assert distance.distances == pytest.approx(expected, abs=0.2, rel=0.1)
    assert distance.minus_2_log_likelihood - distance.decrease == pytest.approx(exact.minus_2_log_likelihood, abs=0.3)


@mo.model
def line(TIME, slope=mo.LogNormal(5, sd=0.3), a=mo.Positive(0.5), b=mo.Positive(0.1)):
    return mo.observe.Normal(slope * TIME, sd=mo.sqrt(a**2 + (b * slope * TIME) ** 2))


@pytest.mark.parametrize("method", ["fo", "newton"])
@pytest.mark.parametrize("first_time", [0, 1])
def test_an_unbounded_likelihood_does_not_arrive_where_its_derivatives_overflow(method, first_time):
    """At time 0 the prediction equals the observation, whose SD is `a`. Without that row, `a` has no effect."""
    rng, times = np.random.default_rng(1), np.arange(4.0) + first_time
    dv = 5 * times * rng.lognormal(0, 0.3, (12, 1)) * rng.normal(1, 0.1, (12, 4))
    table = pd.DataFrame({"ID": np.repeat(np.arange(12), 4), "TIME": np.tile(times, 12), "DV": dv.ravel()})
    fit = mo.fit(
        line.starting_at({"a": 1e-120}).fixing({"b": 0.1}), table, method=method, check_exact=False, starts=0, **OPTIONS
    )
    assert fit.arrived == bool(first_time)
