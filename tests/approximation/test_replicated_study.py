import math

import numpy as np
import pytest

from monro.approximation import (
    Constant,
    Custom,
    Geometric,
    Kesten,
    Linear,
    Power,
    WarmUp,
    exact_moments,
    replicate,
)
from monro.errors import InputError

VECTOR_PROBLEM = Linear([[1, 0.5], [-0.3, 2]], covariance=[[1, 0.3], [0.3, 0.5]])
SCHEDULES = [Power(1, 0.5), Power(), Power(2, 1), Power(0.5, 1), Power(0.25, 1), Constant(0.1), Geometric()]


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("schedule", [*SCHEDULES, Constant(1.5), WarmUp(20, Power()), Custom(lambda n: 1 / n)], ids=str)
def test_simulated_error_matches_theory_at_every_step(schedule, average):
    study = replicate(schedule, Linear(1, 2), 1000, 10_000, start_error=1, average=average, seed=3)
    assert np.all(np.abs(study.error - study.exact) < 4 * study.mc_error)
    assert np.all(study.mc_error < 0.008 * study.exact)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_simulated_covariance_matches_theory(schedule):
    runs = 10_000
    final = replicate(schedule, VECTOR_PROBLEM, 500, runs, start_error=[3, -2], seed=4).final
    exact = exact_moments(schedule, VECTOR_PROBLEM, 500, start_error=[3, -2])
    variances = np.diag(exact.variance)
    assert np.all(np.abs(final.mean(axis=0) - exact.mean) < 4 * np.sqrt(variances / runs))
    wishart_error = np.sqrt((np.outer(variances, variances) + exact.variance**2) / runs)
    assert np.all(np.abs(np.cov(final.T) - exact.variance) < 4 * wishart_error)


@pytest.mark.parametrize(
    ("schedule", "slope"),
    [(Power(1, 0.6), -0.3), (Power(2, 1), -0.5), (Power(0.25, 1), -0.25), (Constant(0.1), 0), (Kesten(), -0.35)],
)
def test_slope_and_final_error_match_the_limiting_rate(schedule, slope):
    study = replicate(schedule, Linear(), 10_000, 4000)
    assert study.slope == pytest.approx(slope, abs=0.02)
    assert study.error[-1] == pytest.approx(math.sqrt(study.rate.variance_at(10_000)), rel=0.05)


def test_slope_interval_has_nominal_coverage():
    studies = [replicate(Power(0.7, 1), Linear(), 100, 256, seed=seed) for seed in range(400)]
    coverage = np.mean([study.slope_interval[0] < study.exact_slope < study.slope_interval[1] for study in studies])
    assert coverage == pytest.approx(0.95, abs=0.035)


def test_compiled_kesten_rule_matches_the_stepper():
    schedule, problem = WarmUp(3, Kesten(Power(1.9, 0.1)), 1.2), Linear([[1, 0.2], [-0.1, 0.7]], 0)
    error, stepper = np.array([1.0, -2.0]), schedule.start()
    for _ in range(25):
        direction = -problem.drift @ error
        error = error + stepper.next(direction) * direction
    assert stepper.reversals > 3
    np.testing.assert_allclose(replicate(schedule, problem, 25, 10, start_error=[1, -2]).final[7], error, rtol=1e-9)


def test_run_depends_only_on_its_seed_and_index():
    small_study, large_study, other_seed = (
        replicate(Power(), Linear(), 100, runs, seed=seed).final for runs, seed in ((10, 1), (70, 1), (10, 2))
    )
    np.testing.assert_array_equal(small_study, large_study[:10])
    assert len({*large_study, *other_seed}) == 80


def test_divergence_error_names_the_step():
    with pytest.raises(InputError, match=r"diverged by step \d+"):
        replicate(Constant(3), Linear(), 2000)
