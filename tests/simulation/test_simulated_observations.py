"""Each observation model's draws and residuals, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import special, stats

import monro as mo
from monro.kernels import EventTable
from monro.population.diagnostics.residuals import compute_iwres
from monro.population.simulation.evaluator import ModelEvaluator

observe = mo.observe
LEVELS = [3, 1, 7]
ORDERED_PROBABILITIES = np.diff([0, *special.expit(np.array([-0.5, 1.0]) - 0.4), 1])
# With m = 10. The first two are the two forms of a combined error, whose SDs are 7 and 5.
CONTINUOUS = {
    "summed SDs": (lambda m: observe.Normal(m, sd=3 + 0.4 * m), stats.norm(10, 7)),
    "summed variances": (lambda m: observe.Normal(m, sd=mo.sqrt(9 + (0.4 * m) ** 2)), stats.norm(10, 5)),
    "log-normal": (lambda m: observe.LogNormal(m, sd=0.4), stats.lognorm(0.4, scale=10)),
    "student": (lambda m: observe.Student(m, sd=2, df=0.3 * m), stats.t(3, 10, 2)),
    "truncated": (lambda m: observe.Normal(m, sd=8, truncated_below=2), stats.truncnorm(-1, np.inf, 10, 8)),
}
DISCRETE = {
    "bernoulli": (lambda m: observe.Bernoulli(logit=m / 10), stats.bernoulli(special.expit(1))),
    "binomial": (lambda m: observe.Binomial(p=3 / m, trials=8), stats.binom(8, 0.3)),
    "poisson": (lambda m: observe.Poisson(m), stats.poisson(10)),
    "negative binomial": (lambda m: observe.NegativeBinomial(m, dispersion=0.5), stats.nbinom(2, 1 / 6)),
    "ordered": (
        lambda m: observe.Ordered(m / 25, [-0.5, 1.0], LEVELS),
        stats.rv_discrete(values=([0, 1, 2], ORDERED_PROBABILITIES)),
    ),
}


def make_constant_model(make_observation_model):
    @mo.model
    def constant(m=mo.Positive(10)):
        return make_observation_model(m)

    return constant


def compute_typical_iwres(model, data):
    evaluator = ModelEvaluator(EventTable(model, mo.read(data)), lane_count=1)
    arguments = evaluator.compute_arguments_at_effects(np.zeros((1, 0, 1)))[..., 0]
    with np.errstate(all="ignore"):
        return compute_iwres(evaluator, arguments, np.random.default_rng(0))


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_and_residuals_match_scipy(name):
    make_observation_model, expected = CONTINUOUS[name]
    data = mo.simulate(make_constant_model(make_observation_model), mo.regimen(times=range(20_000))).dataset()
    assert stats.kstest(data.dv, expected.cdf).statistic < 0.014
    np.testing.assert_allclose(
        compute_typical_iwres(make_constant_model(make_observation_model), data),
        stats.norm.ppf(expected.cdf(data.dv)),
        atol=1e-7,
    )


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_and_residuals_match_scipy(name):
    make_observation_model, expected = DISCRETE[name]
    data = mo.simulate(make_constant_model(make_observation_model), mo.regimen(times=range(20_000))).dataset()
    values = np.array([LEVELS.index(value) for value in data.dv]) if name == "ordered" else data.dv
    support = np.arange(80)
    assert np.abs((values[:, None] <= support).mean(axis=0) - expected.cdf(support)).max() < 0.014
    cdf_values = stats.norm.cdf(compute_typical_iwres(make_constant_model(make_observation_model), data))
    assert ((expected.cdf(values - 1) - 1e-9 <= cdf_values) & (cdf_values <= expected.cdf(values) + 1e-9)).all()
    assert stats.kstest(cdf_values, "uniform").statistic < 0.014


def test_iwres_is_accurate_in_extreme_tails():
    iwres = compute_typical_iwres(
        make_constant_model(CONTINUOUS["summed variances"][0]), {"ID": [1, 1], "TIME": [1, 2], "DV": [510, -290]}
    )
    np.testing.assert_allclose(iwres, [100, -60])


def test_censored_iwres_follows_truncated_normal():
    repeat_count = 3000
    data = {
        "ID": [1] * 3 * repeat_count,
        "TIME": range(3 * repeat_count),
        "DV": [5, 15, 5] * repeat_count,
        "CENS": [1, -1, 1] * repeat_count,
    }
    iwres = compute_typical_iwres(
        make_constant_model(CONTINUOUS["summed variances"][0]), data | {"LIMIT": [None, None, 0] * repeat_count}
    )
    for offset, bounds in enumerate([(-np.inf, -1), (1, np.inf), (-2, -1)]):
        assert stats.kstest(iwres[offset::3], stats.truncnorm(*bounds).cdf).statistic < 0.035


def test_replicates_are_censored_at_data_limits():
    model, row_count = make_constant_model(CONTINUOUS["summed variances"][0]), 10_000
    data = {
        "ID": [1] * row_count,
        "TIME": range(row_count),
        "DV": [5, 20] + [11] * (row_count - 2),
        "CENS": [1, -1] + [0] * (row_count - 2),
    }
    replicate = mo.simulate(model, data).dataset()
    assert set(replicate.dv[replicate.censored == 1]) == {5} and set(replicate.dv[replicate.censored == -1]) == {20}
    assert (replicate.censored == 1).mean() == pytest.approx(stats.norm.cdf(-1), abs=0.015)
    assert (replicate.censored == -1).mean() == pytest.approx(stats.norm.sf(2), abs=0.006)
    with_lloq_column = mo.simulate(model, mo.regimen(times=range(row_count), LOQ=10), lloq="LOQ").table
    assert with_lloq_column.CENS.mean() == pytest.approx(0.5, abs=0.02) and with_lloq_column.DV.min() == 10


def test_log_density_model_simulates_only_predictions():
    @mo.model
    def formula(DV, m=mo.Real(2)):
        return observe.LogDensity(-((DV - m) ** 2), predicted=m)

    with pytest.raises(mo.ModelError, match="residual=False"):
        mo.simulate(formula, mo.regimen(times=[1]))
    assert mo.simulate(formula, mo.regimen(times=[1]), residual=False).table.DV.tolist() == [2]


def test_invalid_subjects_are_redrawn_or_raise_model_error():
    @mo.model
    def counts(mean=mo.Normal(2, sd=1)):
        return observe.Poisson(mean)

    with pytest.warns(UserWarning, match="drawn again"):
        result = mo.simulate(counts, mo.regimen(times=[1], subjects=2000))
    assert result.individuals["mean"].min() > 0 and 25 < result.redrawn < 75
    with pytest.raises(mo.ModelError, match="impossible"):
        mo.simulate(counts, mo.regimen(times=[1], subjects=200), at={"mean": -1})
