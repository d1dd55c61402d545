"""The chain rule through linear predictors, against the derivative kernel and a closed-form information."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable, Tangents, compile_subject_kernel
from monro.optimisation.objective import NoiseReduction, Request
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.narrow_intervals import compute_covariate_scales
from monro.population.objectives.monte_carlo import MonteCarloObjective
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.problem import Problem
from monro.population.sampling.input_basis import find_input_basis
from monro.population.sampling.runtime import SamplerRuntime

SUBJECT_COUNT, GENERATOR = 30, np.random.default_rng(3)
COVARIATES = np.column_stack([GENERATOR.uniform(0.5, 2, (SUBJECT_COUNT, 2)), np.arange(SUBJECT_COUNT) % 2])
OBSERVATIONS = 1 + GENERATOR.normal(size=(SUBJECT_COUNT, 1)) + 0.5 * GENERATOR.normal(size=(SUBJECT_COUNT, 3))


def read_data():
    table = pd.DataFrame(np.repeat(COVARIATES, 3, axis=0), columns=["X", "Y", "SEX"])
    identifiers, times = np.repeat(np.arange(SUBJECT_COUNT), 3), np.tile([1.0, 2, 3], SUBJECT_COUNT)
    return mo.read(table.assign(ID=identifiers, TIME=times, DV=OBSERVATIONS.ravel()))


# A formula in (cl, v, beta, X, SEX, TIME), and whether beta is dependent. cl and v have the log scale.
FORMULAS = {
    "exponential": (lambda cl, v, beta, x, sex, t: cl * mo.exp(beta * x) * t + v, True),
    "power": (lambda cl, v, beta, x, sex, t: v - t * cl / mo.sqrt((x / 2) ** beta), True),
    "mu-referenced": (lambda cl, v, beta, x, sex, t: mo.exp(mo.log(cl) - x * beta / 3) + v * t, True),
    "category": (lambda cl, v, beta, x, sex, t: cl**x + t * mo.where(sex == 1, v * mo.exp(-beta), v), True),
    "shared": (lambda cl, v, beta, x, sex, t: mo.exp(-t * (cl * x**beta) ** 2) / (v * mo.exp(beta * sex)), True),
    "proportional": (lambda cl, v, beta, x, sex, t: cl * (1 + beta * x) * t + v, False),
    "additive": (lambda cl, v, beta, x, sex, t: (cl + beta * x) * t + v, False),
    "time-varying": (lambda cl, v, beta, x, sex, t: cl * mo.exp(beta * x * t) + v, False),
    "intercept used alone": (lambda cl, v, beta, x, sex, t: cl * mo.exp(beta * x) + v * t * mo.sin(cl), False),
    "conditional": (lambda cl, v, beta, x, sex, t: mo.where(t > 2, cl * mo.exp(beta * x), cl) + v, False),
    "power of zero": (lambda cl, v, beta, x, sex, t: cl * sex**beta + v * t, False),
}


@pytest.mark.parametrize(("formula", "is_dependent"), FORMULAS.values(), ids=FORMULAS)
def test_dependent_derivatives_are_combinations_of_the_independent_ones(formula, is_dependent):
    @mo.model
    def model(X, SEX, TIME, cl=mo.LogNormal(1), beta=mo.Real(0.3), v=mo.LogNormal(2)):
        return mo.observe.Normal(formula(cl, v, beta, X, SEX, TIME), sd=X + SEX)

    table = EventTable(model, read_data())
    parameterisation = Parameterisation(table)
    independent, dependent, weights = find_input_basis(table, parameterisation)
    assert dependent.tolist() == [2] * is_dependent
    if is_dependent:
        inputs = np.column_stack([[0.2, 0.4, -0.3], np.eye(3)[:, parameterisation.input_indices]])
        kernel = compile_subject_kernel(table, lane_count=1, tangents=Tangents(3))
        gradients = kernel.run_subjects(inputs[:, :, None]).log_likelihood[:, 1:]
        np.testing.assert_allclose(weights @ gradients[:, independent], gradients[:, dependent], atol=1e-12)


def test_covariate_of_a_logarithm_is_measured_by_its_moments():
    @mo.model
    def model(X, Y, SEX, cl=mo.LogNormal(1), mean=mo.Normal(1), bx=mo.Real(0), by=mo.Real(0), bs=mo.Real(0)):
        return mo.observe.Normal(cl * mo.exp(bx * X - 3 * bs * SEX) + mo.sin(mean + by * Y), sd=1)

    problem, x = Problem(EventTable(model, read_data()), WorkerPool(1)), COVARIATES[:, 0]
    with np.errstate(invalid="ignore"):
        scales = dict(zip(problem.parameterisation.names, compute_covariate_scales(problem), strict=True))
    # An indicator moves its category by the whole coefficient, however rare that is.
    expected = {"bx": (x**3).sum() / (x**2).sum(), "bs": 3}
    assert {name: scale for name, scale in scales.items() if scale < np.inf} == pytest.approx(expected)


def test_scores_and_information_of_dependent_inputs_match_the_closed_form():
    @mo.model
    def model(X, Y, SEX, mean=mo.Normal(1, sd=1), bx=mo.Real(0), by=mo.Real(0), bs=mo.Real(0), a=mo.Positive(0.5)):
        return mo.observe.Normal(mean + bx * X + by * Y + bs * SEX, sd=a)

    def compute_log_likelihoods(theta):
        covariance = np.exp(theta[5]) + np.exp(2 * theta[4]) * np.eye(3)
        return multivariate_normal(cov=covariance).logpdf(OBSERVATIONS - (theta[0] + COVARIATES @ theta[1:4])[:, None])

    def differentiate(function, theta):
        return np.array([function(theta + step) - function(theta - step) for step in 1e-4 * np.eye(6)]) / 2e-4

    problem, key = Problem(EventTable(model, read_data()), WorkerPool(1)), RandomKey(1)
    objective = MonteCarloObjective(SamplerRuntime(problem), problem.observed_subjects, problem.create_settings())
    assert len(objective.runtime.basis.independent) == 2
    theta = np.array([0.9, 0.2, -0.1, 0.3, np.log(0.55), np.log(0.8)])
    _, state = objective.evaluate(theta, objective.init(theta, key), Request("information"), key.derive_key(0))
    request = Request("information", noise_reduction=NoiseReduction(16, np.ones(SUBJECT_COUNT), 256, True))
    derivatives = objective.evaluate(theta, state, request, key.derive_key(1))[0].derivatives
    np.testing.assert_allclose(
        derivatives.scores[:, :4], differentiate(compute_log_likelihoods, theta)[:4].T, atol=0.01
    )
    expected = -differentiate(lambda x: differentiate(compute_log_likelihoods, x).sum(axis=1), theta)[:5, :5]
    scales = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(derivatives.observed_information[:5, :5] / scales, expected / scales, atol=0.02)
