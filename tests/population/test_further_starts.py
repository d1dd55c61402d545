"""Starts that are constructed from the data, or from a maximum with an idle compartment."""

import numpy as np
import pytest
from oracles import make_table

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.random_key import RandomKey
from monro.population.estimation import multistart
from monro.population.estimation.pooled_search import is_dominated_by_noise, search_pooled_starts
from monro.population.estimation.restart_points import draw_active_starts, list_small_sd_starts
from monro.population.problem.problem import Problem
from monro.population.sampling.runtime import SamplerRuntime

TIMES = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])


@mo.model
def oral_lag(
    lag=mo.Positive(0.3),
    ka=mo.LogNormal(1),
    cl=mo.LogNormal(2),
    v=mo.LogNormal(30),
    a=mo.Positive(0.05),
    b=mo.Positive(0.15),
):
    conc = mo.pk(ka=ka, cl=cl, v=v, lag=lag)
    return mo.observe.Normal(conc, sd=a + b * conc)


@mo.model
def two_compartments(
    cl=mo.LogNormal(2), v=mo.LogNormal(30), q=mo.Positive(1e-6), vp=mo.Positive(1e8), a=mo.Positive(0.3)
):
    return mo.observe.Normal(mo.pk(cl=cl, v=v, q=q, vp=vp), sd=a)


@pytest.fixture
def workers():
    with WorkerPool(1) as pool, np.errstate(all="ignore"):
        yield pool


def create_oral_problem(workers, dv_factor):
    rng, times = np.random.default_rng(701), np.maximum(TIMES - 0.4, 0)
    levels = 100 / 30 / 0.93 * rng.lognormal(0, 0.2, (20, 1)) * (np.exp(-0.07 * times) - np.exp(-times))
    y = dv_factor * rng.normal(levels, 0.05 + 0.15 * levels)
    return Problem(EventTable(oral_lag, mo.read(make_table(y, TIMES, 100))), workers)


def test_search_recovers_the_clearance_after_a_change_of_unit(workers):
    problem = create_oral_problem(workers, 1e6)
    thetas = search_pooled_starts(SamplerRuntime(problem), problem.observed_subjects, 12, RandomKey(1))
    # The clearance is the same on both sides of the flip-flop.
    clearances = np.exp(thetas[:, problem.parameterisation.names.index("cl")])
    assert (np.abs(np.log(clearances / 2.1e-6)) < 0.7).sum() >= 10


@pytest.mark.parametrize(("b", "is_expected"), [(0.15, False), (1e6, True)])
def test_residual_sd_over_the_predictions_is_detected(workers, b, is_expected):
    problem = create_oral_problem(workers, 1)
    theta = problem.parameterisation.initial_theta.copy()
    theta[problem.parameterisation.names.index("b")] = np.log(b)
    assert is_dominated_by_noise(problem, theta) == is_expected


def test_starts_for_an_idle_compartment_have_rates_that_the_samples_can_show(workers):
    y = np.random.default_rng(702).normal(100 / 30 * np.exp(-TIMES / 15), 0.3, (20, len(TIMES)))
    problem = Problem(EventTable(two_compartments, mo.read(make_table(y, TIMES, 100))), workers)
    theta, is_idle = problem.parameterisation.initial_theta, np.isin(problem.parameterisation.names, ["q", "vp"])
    starts = np.array(draw_active_starts(problem, theta, np.where(is_idle, np.inf, 0.1), np.random.default_rng(1)))
    q, vp = np.exp(starts[:, is_idle]).T
    assert len(starts) == 4 and (starts[:, ~is_idle] == theta[~is_idle]).all()
    assert (q / vp > 0.1 / TIMES.max()).all() and (q / vp < 10 / TIMES.min()).all()
    assert not draw_active_starts(problem, theta, np.full(len(theta), 0.1), np.random.default_rng(1))


@pytest.mark.parametrize("has_additive_noise", [False, True])
def test_lower_additive_sd_is_tried_only_if_the_small_observations_are_not_noise(workers, has_additive_noise):
    rng = np.random.default_rng(703)
    y = 3 * np.exp(-rng.lognormal(-1, 0.5, (60, 1)) * TIMES) * rng.lognormal(0, 0.1, (60, len(TIMES)))
    y += has_additive_noise * rng.normal(0, 0.05, y.shape)
    model = oral_lag.starting_at({"cl": 11, "lag": 0.01})
    problem = Problem(EventTable(model, mo.read(make_table(y, TIMES, 100))), workers)
    starts = list_small_sd_starts(problem, problem.parameterisation.initial_theta)
    if has_additive_noise:
        assert not starts
    else:
        assert np.exp(starts[0][problem.parameterisation.names.index("a")]) < 3 * y.min()


def test_start_is_optimised_directly_if_annealing_leads_far_from_it(monkeypatch):
    """With twenty occasions, annealing takes every start towards an infinite ka. Here that bias is imposed."""

    @mo.model
    def transit(cl=mo.LogNormal(19, 0.3), mtt=mo.LogNormal(1, 0.3), ka=mo.Positive(1.5), n=mo.Positive(5)):
        conc = mo.pk(ka=ka, cl=cl, v=53, transit=n, mtt=mtt)
        return mo.observe.Normal(conc, sd=0.01 + 0.03 * conc)

    def run_biased_annealing(sampler, traces, key, run_annealing=multistart.run_annealed_em):
        sampler.move_population(sampler.thetas * [1, 0, 0, 0, 1, 1] + np.log([1, 1.7, 300, 5, 1, 1]))
        return run_annealing(sampler, traces, key)

    data = mo.simulate(transit, mo.regimen(450, times=[0.75, 1.5, 3, 8], subjects=40), seed=1).dataset()
    expected = mo.fit(transit, data, starts=0, method="newton")
    monkeypatch.setattr(multistart, "run_annealed_em", run_biased_annealing)
    fit = mo.fit(transit, data, method="newton")
    assert fit.minus_2_log_likelihood == pytest.approx(expected.minus_2_log_likelihood, abs=0.5)
    assert fit.values["ka"] == pytest.approx(1.5, rel=0.2)
