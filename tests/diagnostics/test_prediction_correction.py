"""The corrected predictive check, with censoring and on additive scales."""

import numpy as np
import pytest
from scipy import stats

import monro as mo
from monro.population.diagnostics.quantiles import compute_row_quantiles

PROBABILITIES = np.array([0.1, 0.5, 0.9])
DOSES, TIMES = np.resize([25.0, 100, 400], 90), [1, 4, 8, 16]


def compute_censored_quantiles(values, lower, upper):
    cens = (values < lower).astype(np.int8) - (values > upper)
    limits = np.array(np.broadcast_arrays(lower, upper), float)
    return compute_row_quantiles(np.clip(values, lower, upper), cens, limits, PROBABILITIES)


@pytest.mark.parametrize("sign", [1, -1])
def test_quantiles_match_kaplan_meier(sign):
    values, limit = np.random.default_rng(1).normal(size=(1, 2001)), np.resize([-3, -1.5, 0.5], 2001)
    sample = stats.CensoredData.right_censored(-np.maximum(values[0], limit), values[0] < limit)
    cdf = stats.ecdf(sample).cdf
    expected = -sign * cdf.quantiles[np.searchsorted(cdf.probabilities, 1 - PROBABILITIES[::sign])]
    limits = (limit, np.inf) if sign > 0 else (-np.inf, -limit)
    actual, is_undetermined = compute_censored_quantiles(sign * values, *limits)
    np.testing.assert_allclose(actual[0], expected, atol=0.01)
    assert not is_undetermined.any()


@pytest.mark.parametrize(("lower", "upper"), [([-2, -1, -3], [1, 3, 2]), ([0.1, -2, -3], [3, 2, -0.2])])
def test_quantiles_are_unbiased_with_limits_on_both_sides(lower, upper):
    values = np.random.default_rng(1).normal(size=(100, 600))
    actual, _ = compute_censored_quantiles(values, np.resize(lower, 600), np.resize(upper, 600))
    np.testing.assert_allclose(actual.mean(axis=0), stats.norm.ppf(PROBABILITIES), atol=0.03)


def test_corrected_percentiles_are_those_before_censoring():
    @mo.model
    def bolus(cl=mo.LogNormal(3, sd=0.2), v=mo.LogNormal(30, sd=0.2), b=mo.Positive(0.15)):
        return mo.observe.LogNormal(mo.pk(cl=cl, v=v), sd=b)

    doses = np.tile(DOSES, 3)
    simulation = mo.simulate(bolus, mo.regimen(1, per="DOSE", DOSE=doses, times=TIMES), lloq=0.7)
    expected = np.quantile(simulation.dv.reshape(-1, 4) * 100 / doses[:, None], PROBABILITIES, axis=0)
    check = mo.predictive_check(mo.evaluate(bolus, simulation.dataset(), threads=1), corrected=True, replicates=200)
    panel = check.panels[0]
    is_drawn = ~np.isnan(panel.observed)
    assert is_drawn[:, :3].all() and not is_drawn[0, 3] and not check.flagged
    np.testing.assert_allclose(panel.observed[is_drawn], expected[is_drawn], rtol=0.08)
    np.testing.assert_allclose(panel.median[is_drawn], expected[is_drawn], rtol=0.12)


@pytest.mark.parametrize(
    ("predict", "is_additive"),
    [
        (lambda dose, time, k, level: mo.log(1000 * mo.pk(cl=30 * k, v=30)) + level / 1e3, True),
        (lambda dose, time, k, level: np.log10(1000 * mo.pk(cl=level * k, v=level)), True),
        (lambda dose, time, k, level: mo.log(1000 * dose / level) - k * time, True),
        (lambda dose, time, k, level: mo.log(mo.pk(cl=level * k, v=level)), True),
        (lambda dose, time, k, level: level + dose / 10 + k * time, True),
        (lambda dose, time, k, level: mo.pk(cl=level * k, v=level), False),
        (lambda dose, time, k, level: level * dose * (mo.exp(-k * time) - mo.exp(-2 * time)), False),
        (lambda dose, time, k, level: mo.exp(mo.log(dose / level) - k * time), False),
    ],
)
def test_correction_shifts_on_additive_scale_and_scales_otherwise(predict, is_additive):
    @mo.model
    def model(DOSE, TIME, k=mo.LogNormal(0.1, sd=0.2), level=mo.Normal(30, sd=3), a=mo.Positive(0.2)):
        return mo.observe.Normal(predict(DOSE, TIME, k, level), sd=a)

    data = mo.simulate(model, mo.regimen(1, per="DOSE", DOSE=DOSES[:30], times=TIMES), threads=1).dataset()
    check = mo.predictive_check(mo.evaluate(model, data, threads=1), corrected=True, replicates=100, threads=1)
    dv, pred = data.dv[data.observed].reshape(-1, 4), mo.predict(model, data)["PRED"].to_numpy().reshape(-1, 4)
    corrected = dv + pred[1] - pred if is_additive else dv * pred[1] / pred
    np.testing.assert_allclose(check.panels[0].observed, np.quantile(corrected, PROBABILITIES, axis=0), rtol=1e-6)
