"""Sampling one occasion at a time, against a normal closed form with carry-over, and against nested quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.likelihood import estimate_likelihood
from monro.population.problem.problem import Problem
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import initialise_sampler

KEY, OCCASION_COUNT = RandomKey(2), 8
OCCASION_COVARIANCE = np.array([[0.25, 0.12], [0.12, 0.16]])


@mo.model(correlated={("f|OCC", "g|OCC"): 0.6})
def linear(K, f=mo.Normal(5, sd=0.5, between={"OCC": 0.5}), g=mo.Normal(1, sd=0, between={"OCC": 0.4}), a=0.4):
    return mo.observe.Normal(g + mo.pk(cl=K, v=1, bioavailability=f), sd=a)


@mo.model
def square(x=mo.Normal(1.2, sd=0.3, between={"OCC": 0.8}), a=mo.Positive(0.5)):
    """Each occasion's conditional distribution has a mode at either root."""
    return mo.observe.Normal(x**2, sd=a)


def create_sampler(model, records):
    problem = Problem(EventTable(model, mo.read(records)), WorkerPool(1))
    theta, settings = problem.parameterisation.initial_theta, problem.create_settings()
    return initialise_sampler(SamplerRuntime(problem), problem.observed_subjects, theta, settings, KEY)


def estimate_with_replicates(sampler, replicate_count, block_count=16):
    counts = np.full(sampler.unit_count, replicate_count)
    return estimate_likelihood(sampler, counts, block_count, sampler.problem.create_settings(), KEY)


def simulate_linear_study(rates):
    """Return the records and the exact log-likelihoods. Later subjects have fewer occasions, and one has no sample."""
    generator, frames, log_likelihoods = np.random.default_rng(3), [], []
    for index, rate in enumerate(rates):
        dose_times = np.arange(OCCASION_COUNT - index % 3)
        times = np.delete((dose_times[:, None] + [0.1, 0.5]).ravel(), [4, 5])
        ages = times[:, None] - dose_times
        amounts = np.exp(-rate * np.abs(ages)) * (ages > 0)
        design = np.stack([amounts, (ages > 0) & (ages < 1)], axis=2).reshape(len(times), -1)
        covariance = design @ np.kron(np.eye(len(dose_times)), OCCASION_COVARIANCE) @ design.T
        covariance += 0.25 * np.outer(amounts.sum(axis=1), amounts.sum(axis=1)) + 0.16 * np.eye(len(times))
        distribution = multivariate_normal(1 + 5 * amounts.sum(axis=1), covariance)
        log_likelihoods.append(distribution.logpdf(observations := distribution.rvs(random_state=generator)))
        doses = pd.DataFrame({"TIME": dose_times, "AMT": 1})
        rows = pd.concat([doses, pd.DataFrame({"TIME": times, "AMT": 0, "DV": observations})])
        frames.append(rows.sort_values("TIME").assign(ID=index, K=rate, OCC=lambda x: x.TIME // 1))
    return pd.concat(frames, ignore_index=True), np.array(log_likelihoods)


def simulate_square_study(subject_count, occasion_count):
    generator = np.random.default_rng(5)
    roots = generator.normal(generator.normal(1.2, 0.3, (subject_count, 1)), 0.8, (subject_count, occasion_count))
    observations = generator.normal(roots**2, 0.5)
    subjects, occasions = np.indices(roots.shape).reshape(2, -1)
    return pd.DataFrame({"ID": subjects, "TIME": occasions, "OCC": occasions, "DV": observations.ravel()}), observations


def integrate_square_model(observations, mean=1.2, a=0.5, between=0.3, within=0.8):
    """Return each subject's log-likelihood, by the trapezoidal rule over its mean and each occasion's root."""
    means, roots = np.arange(-3, 4, 0.06), np.arange(-5, 6, 0.03)
    occasions = norm.pdf(observations[:, :, None], roots**2, a) @ norm.pdf(roots[:, None], means, within) * 0.03
    return logsumexp(np.log(occasions).sum(axis=1) + norm.logpdf(means, mean, between), axis=1) + np.log(0.06)


@pytest.mark.parametrize(("span", "block_count"), [(1, 16), (2, 64), (3, 4)])
def test_the_estimate_is_unbiased_even_if_the_span_ignores_carry_over(span, block_count):
    records, expected = simulate_linear_study([30, 4, 2.5, 1.5] * 3)
    sampler = create_sampler(linear, records)
    assert (sampler.arrays.occasion_span == 0).mean() > 0.8, "a normal distribution is sampled jointly"
    sampler.arrays.occasion_span[:] = span
    estimate = estimate_with_replicates(sampler, 100, block_count)
    errors = estimate.log_likelihoods - expected
    assert estimate.variances.max() < 0.04**2
    assert (np.abs(errors) < 4 * np.sqrt(estimate.variances)).all()
    assert abs(errors.sum()) < 3 * np.sqrt(estimate.variances.sum())


def test_bimodal_occasions_are_sampled_separately_with_a_calibrated_error():
    records, observations = simulate_square_study(60, 20)
    sampler, expected = create_sampler(square, records), integrate_square_model(observations)
    assert (sampler.arrays.occasion_span == 1).all()
    joint_sampler = sampler.copy_start()
    joint_sampler.arrays.occasion_span[:] = 0
    estimate_with_replicates(sampler, 8, 64)  # adapts the proposals
    estimate, joint_estimate = (estimate_with_replicates(x, 32) for x in (sampler, joint_sampler))
    errors = estimate.log_likelihoods - expected
    assert 0.6 < np.sqrt((errors**2).sum() / estimate.variances.sum()) < 1.5
    assert 5 * np.abs(errors).mean() < np.abs(joint_estimate.log_likelihoods - expected).mean()


def test_a_fit_with_bimodal_occasions_reaches_the_exact_maximum():
    records, observations = simulate_square_study(30, 8)
    start, bounds = [1.2, 0.5, 0.3, 0.8], [(0.1, 2)] * 4
    optimum = minimize(lambda x: -2 * integrate_square_model(observations, *x).sum(), start, bounds=bounds)
    fit = mo.fit(square, records, threads=1, progress=False)
    estimates = [fit.estimates[label] for label in ("x", "a", "sd(x)", "sd(x|OCC)")]
    assert fit.arrived
    assert abs(fit.minus_2_log_likelihood - optimum.fun) < 3.5 * fit.minus_2_log_likelihood_error
    for estimate, expected in zip(estimates, optimum.x, strict=True):
        assert abs(estimate.value - expected) < 0.2 * estimate.se
