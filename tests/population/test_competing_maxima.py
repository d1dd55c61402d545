"""Intervals cover a second maximum, and an exchanged image that is only a shoulder of the likelihood."""

import numpy as np
import pytest
from scipy import optimize, stats

import monro as mo
from monro.population.estimation.inference import Inference


@pytest.mark.parametrize("excess", [2.0, 4.0, 5.5])
def test_limit_is_the_quantile_of_a_likelihood_with_two_normal_peaks(excess):
    zero, limits, weight = np.zeros(1), np.array([[-1.96], [1.96]]), np.exp(-excess / 2)
    inference = Inference(zero, np.eye(1), zero + 1, limits, zero, zero, zero > 0, [], None)
    expected = optimize.brentq(lambda x: stats.norm.sf(x) + weight * stats.norm.sf(x, 8) - 0.025, 0, 20)
    assert inference.extend_limits(zero + 8, limits + 8, excess)[:, 0] == pytest.approx([-1.96, expected], abs=1e-3)


@mo.model
def two_compartments(
    lag=mo.LogNormal(0.5, 0.3),
    ka=mo.LogNormal(1.2, 0.3),
    cl=mo.LogNormal(3, 0.3),
    v=mo.LogNormal(15, 0.3),
    q=mo.LogNormal(5, 0.3),
    vp=mo.LogNormal(40, 0.3),
    a=mo.Positive(0.05),
    b=mo.Positive(0.1),
):
    conc = mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp, lag=lag)
    return mo.observe.Normal(conc, sd=a + b * conc)


def simulate_study(seed):
    times = np.array([0, 0.5, 1, 2, 4, 8, 23.5, 24, 47.5, 48, 49, 52, 72, 96])
    amounts = 100.0 * np.isin(times, [0, 24, 48])
    records = {"ID": np.repeat(np.arange(1, 61), 14), "TIME": np.tile(times, 60), "AMT": np.tile(amounts, 60)}
    return mo.simulate(two_compartments, records, seed=seed).dataset()


def test_interval_covers_a_shoulder_that_fits_as_well():
    data = simulate_study(seed=4186)
    fit = mo.fit(two_compartments, data, progress=False)
    on_shoulder = mo.fit(two_compartments.fixing({"ka": 1.0}), data, starts=0, progress=False)
    assert on_shoulder.minus_2_log_likelihood - fit.minus_2_log_likelihood < 3.84
    assert fit.estimates["ka"].value < 0.75 and fit.estimates["ka"].high > 1.0


def test_open_lower_limit_of_an_sd_is_not_mirrored_to_the_upper_one():
    data = simulate_study(seed=7096)
    estimate = mo.fit(two_compartments, data, progress=False).estimates["sd(ka)"]
    assert estimate.low == 0 and 0.3 < estimate.high < 1  # The true value is 0.3; the Wald limit is over 2.
