"""The sampler's gradients are exact where the likelihood is continuous, and differences where it may jump."""

import numpy as np
import pandas as pd
import pytest

import monro as mo
from monro.compiler import WorkerPool
from monro.kernels import EventTable
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import Problem
from monro.population.sampling.exact_gradients import may_jump
from monro.population.sampling.runtime import SamplerRuntime
from monro.population.sampling.sampler import SampleDetail, initialise_sampler

SUBJECT_COUNT, TIMES = 300, np.array([0.5, 1.0, 2.0, 4.0])


def test_gradients_of_a_large_study_equal_the_closed_form():
    @mo.model
    def decay(TIME, X, k=mo.LogNormal(0.4, sd=0.3), beta=mo.Real(0.2), a=mo.Positive(0.3)):
        return mo.observe.Normal(5 * mo.exp(-k * mo.exp(beta * X) * TIME), sd=a)

    generator, key = np.random.default_rng(3), RandomKey(1)
    x = generator.normal(size=(SUBJECT_COUNT, 1))
    dv = 5 * np.exp(-0.4 * TIMES) + 0.3 * generator.normal(size=(SUBJECT_COUNT, 4))
    columns = {"ID": np.arange(SUBJECT_COUNT)[:, None], "TIME": TIMES, "X": x, "DV": dv}
    table = pd.DataFrame({name: np.broadcast_to(values, dv.shape).ravel() for name, values in columns.items()})
    problem = Problem(EventTable(decay, mo.read(table)), WorkerPool(2))
    theta, settings = problem.parameterisation.initial_theta, problem.create_settings()
    sampler = initialise_sampler(SamplerRuntime(problem), problem.observed_subjects, theta, settings, key)
    (draw_batch,) = sampler.plan_importance_samples(
        np.ones(SUBJECT_COUNT, int), 1, SampleDetail.GRADIENTS, settings, key
    )
    batch = draw_batch()

    exponents = np.exp(batch.draws + 0.2 * x[:, :, None]) * TIMES[:, None]
    z = (dv[:, :, None] - 5 * np.exp(-exponents)) / 0.3
    in_log_rate = -(z / 0.3 * 5 * np.exp(-exponents) * exponents).sum(axis=1)
    expected = np.stack([in_log_rate, x * in_log_rate, (z**2 - 1).sum(axis=1)], axis=1)
    np.testing.assert_allclose(batch.gradients, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("build_endpoint", "expected"),
    [
        (lambda cl, x: mo.observe.Normal(mo.pk(cl=mo.where(x > 1, cl, 2 * cl), v=3), sd=1), False),
        (lambda cl, x: mo.observe.Normal(mo.pk(cl=mo.where(x > cl, cl, 2 * cl), v=3), sd=1), True),
        (lambda cl, x: mo.observe.Normal(mo.pk(cl=cl * x, v=3, lag=cl), sd=1), True),
        (lambda cl, x: mo.observe.Normal(mo.pk(ka=1, cl=x, v=3, transit=cl, mtt=cl), sd=1), False),
        (lambda cl, x: mo.observe.Normal(mo.pk(cl=cl * x, v=3), sd=1, truncated_below=cl), True),
    ],
)
def test_jumps_are_found_in_the_graph(build_endpoint, expected):
    @mo.model
    def model(X, cl=mo.LogNormal(0.4)):
        return build_endpoint(cl, X)

    table = pd.DataFrame({"ID": 1, "TIME": [0, 1], "AMT": [10, 0], "DV": [None, 2], "X": 2})
    assert may_jump(EventTable(model, mo.read(table))) == expected
