"""Occasions that are differentiated together, against the exact derivatives and likelihood of a linear model."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import Problem
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import SampleDetail, initialise_sampler

OCCASION_COUNT = 12


@mo.model
def doses(K, SLOPE, f=mo.Normal(5, sd=0.5, between={"OCC": 0.5}), a=mo.Positive(0.4)):
    """The predictions are linear in the effects, and an occasion's dose fades at the rate K."""
    amount = mo.pk(cl=K, v=1, bioavailability=f)
    return mo.observe.Normal(amount, sd=a + SLOPE * amount)


def simulate_study(rates, slope=0.0):
    """Return the records, and each subject's design (rows, 1 + occasions) and observations. Designs are unbalanced."""
    generator, frames, subjects = np.random.default_rng(3), [], []
    for index, rate in enumerate(rates):
        dose_times = np.arange(OCCASION_COUNT - index % 5)
        times = np.delete((dose_times[:, None] + [0.1, 0.5]).ravel(), [4, 5])  # The third occasion has no sample.
        ages = times[:, None] - np.arange(OCCASION_COUNT)
        design = np.exp(-rate * np.abs(ages)) * (ages > 0)
        design = np.column_stack([design.sum(axis=1), design])
        effects = generator.normal(0, 0.5, 1 + OCCASION_COUNT) + 5 * np.eye(1 + OCCASION_COUNT)[0]
        subjects.append((design, generator.normal(design @ effects, 0.4)))
        rows = pd.concat([pd.DataFrame({"TIME": dose_times, "AMT": 1}), pd.DataFrame({"TIME": times, "AMT": 0})])
        rows["DV"] = np.append(dose_times * np.nan, subjects[-1][1])
        frames.append(rows.sort_values("TIME").assign(ID=index, K=rate, SLOPE=slope, OCC=lambda x: x.TIME // 1))
    return pd.concat(frames, ignore_index=True), subjects


@pytest.mark.parametrize("slope", [0, 0.1])
def test_grouped_gradients_match_the_exact_ones_however_slowly_occasions_fade(slope):
    records, subjects = simulate_study([30, 4, 2, 0.01], slope)
    problem = Problem(EventTable(doses, mo.read(records)), WorkerPool(1))
    theta, settings, key = problem.parameterisation.initial_theta, problem.create_settings(), RandomKey(1)
    sampler = initialise_sampler(SamplerRuntime(problem), problem.observed_subjects, theta, settings, key)
    faded_counts = sampler.arrays.faded_row_counts[:, 1]
    assert faded_counts[0] > faded_counts[1] > faded_counts[2] > faded_counts[3] == 0
    (draw_batch,) = sampler.plan_importance_samples(np.ones(4, np.int64), 8, SampleDetail.GRADIENTS, settings, key)
    batch = draw_batch()
    for (design, observations), draws, gradients in zip(subjects, batch.draws, batch.gradients, strict=True):
        predictions = design @ draws
        sds = 0.4 + slope * predictions
        residuals = (observations[:, None] - predictions) / sds
        expected = design.T @ ((residuals + slope * (residuals**2 - 1)) / sds)
        # A one-sided difference errs by up to a hundredth of the root of the curvature, unless that is constant.
        tolerances = (0.02 if slope else 0.003) * np.sqrt(design.T**2 @ sds**-2 + 4)
        assert (np.abs(gradients[:-1] - expected) < tolerances).all()


def test_an_effect_that_switches_a_dose_does_not_fade_where_its_derivative_does():
    @mo.model
    def switched(K, x=mo.Normal(1, sd=0, between={"OCC": 0.5}), a=mo.Positive(0.4)):
        return mo.observe.Normal(x + mo.pk(cl=K, v=1, bioavailability=mo.where(x > 0.8, 5, 4)), sd=a)

    problem = Problem(EventTable(switched, mo.read(simulate_study([0.01])[0])), WorkerPool(1))
    theta, settings = problem.parameterisation.initial_theta, problem.create_settings()
    sampler = initialise_sampler(SamplerRuntime(problem), problem.observed_subjects, theta, settings, RandomKey(1))
    assert not sampler.arrays.faded_row_counts.any()


def test_fit_with_many_occasions_matches_the_exact_likelihood():
    records, subjects = simulate_study([30, 4, 2, 0.5] * 6)

    def compute_deviance(values):
        f, a, between, within = values
        variances = np.append(between**2, np.full(OCCASION_COUNT, within**2))
        return -2 * sum(
            multivariate_normal.logpdf(y, f * design[:, 0], design * variances @ design.T + a**2 * np.eye(len(y)))
            for design, y in subjects
        )

    optimum = minimize(compute_deviance, [5, 0.4, 0.5, 0.5])
    steps = 1e-3 * np.eye(4)
    hessian = [
        [sum(i * j * compute_deviance(optimum.x + i * u + j * v) for i in (-1, 1) for j in (-1, 1)) for u in steps]
        for v in steps
    ]
    standard_errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 8e-6)))
    fit = mo.fit(doses.starting_at({"f": 4, "a": 1}), records, method="newton", seed=1, threads=1)
    estimates = [fit.estimates[name] for name in ("f", "a", "sd(f)", "sd(f|OCC)")]
    assert fit.arrived
    assert (np.abs([x.value for x in estimates] - optimum.x) < 0.1 * standard_errors).all()
    np.testing.assert_allclose([x.se for x in estimates], standard_errors, rtol=0.05)
    assert abs(fit.minus_2_log_likelihood - optimum.fun) < 4 * fit.minus_2_log_likelihood_error + 0.02
