"""Log densities and censored probabilities of the observation models, against SciPy and reference values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import monro as mo
from monro.compiler import evaluate_graph
from monro.models.columns import CENSORED, DV, LIMIT, SD_FLOOR


def compute_log_likelihood(model, dv, censored=0, limit=np.nan):
    row = {DV: dv, CENSORED: censored, LIMIT: limit, SD_FLOOR: 0}
    return float(evaluate_graph([model.log_likelihood(bool(censored))], row)[0])


def test_reference_values():
    normal, truncated = mo.observe.Normal(0.5, sd=0.5), mo.observe.Normal(0.5, sd=0.5, truncated_below=0)
    assert compute_log_likelihood(normal, 1) == pytest.approx(-0.72579, abs=1e-5)
    assert compute_log_likelihood(normal, 1, 1) == pytest.approx(-0.17275, abs=1e-5)
    assert compute_log_likelihood(normal, 1, 1, limit=0) == pytest.approx(-0.38172, abs=1e-5)
    assert compute_log_likelihood(truncated, 1, 1) == pytest.approx(-0.20896, abs=1e-5)
    assert compute_log_likelihood(mo.observe.LogNormal(5, sd=0.2), 5) == pytest.approx(-0.91894, abs=1e-5)


@given(st.floats(0.01, 60), st.floats(0.5, 20), st.floats(0.2, 3), st.floats(0.7, 300), st.floats(0.05, 0.9))
def test_continuous_models_match_scipy(y, centre, sd, df, lower_fraction):
    for model, exact in (
        (mo.observe.Normal(centre, sd), stats.norm(centre, sd)),
        (mo.observe.LogNormal(centre, sd), stats.lognorm(sd, scale=centre)),
        (mo.observe.Student(centre, sd, df), stats.t(df, centre, sd)),
    ):
        low = lower_fraction * y
        rows = {DV: [y, y, y, low], CENSORED: [1, -1, 1, -1], LIMIT: [np.nan, np.nan, low, y], SD_FLOOR: 0}
        [actual] = evaluate_graph([model.log_likelihood(True)], {key: np.array(rows[key], float) for key in rows})
        assert actual[:2] == pytest.approx([exact.logcdf(y), exact.logsf(y)], rel=1e-7, abs=1e-9)
        assert compute_log_likelihood(model, y) == pytest.approx(exact.logpdf(y), rel=1e-7, abs=1e-9)
        mass = exact.cdf(y) - exact.cdf(low) if low < centre else exact.sf(low) - exact.sf(y)
        if mass > 1e-250:
            assert actual[2:] == pytest.approx([np.log(mass)] * 2, rel=1e-6, abs=1e-9)


@given(st.integers(0, 300), st.floats(0.01, 200), st.floats(0.01, 5), st.floats(0.001, 0.999))
def test_count_models_match_scipy(y, mean, dispersion, p):
    for model, exact in (
        (mo.observe.Poisson(mean), stats.poisson(mean)),
        (mo.observe.NegativeBinomial(mean, dispersion), stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))),
        (mo.observe.Binomial(p, trials=300), stats.binom(300, p)),
        (mo.observe.Binomial(logit=mo.logit(p), trials=300), stats.binom(300, p)),
    ):
        assert compute_log_likelihood(model, y) == pytest.approx(exact.logpmf(y), rel=1e-9, abs=1e-9)


@given(st.floats(-30, 30), st.lists(st.floats(0.01, 4), min_size=1, max_size=5))
def test_ordered_probabilities_accumulate_to_the_logistic_cdf(predictor, increments):
    cutpoints = np.cumsum(increments)
    model = mo.observe.Ordered(predictor, cutpoints.tolist())
    probabilities = np.exp([compute_log_likelihood(model, level) for level in range(len(cutpoints) + 1)])
    np.testing.assert_allclose(probabilities.cumsum(), [*stats.logistic.cdf(cutpoints - predictor), 1], rtol=1e-9)
