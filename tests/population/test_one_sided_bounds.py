"""Parameters with one finite bound, against least squares and the analysis of variance."""

import numpy as np
import pytest

import monro as mo
from monro.frontends.source import generate_model_file

SUBJECT_COUNT, SAMPLE_COUNT = 30, 4
GENERATOR = np.random.default_rng(3)
COVARIATE = GENERATOR.normal(size=SUBJECT_COUNT)
RESPONSES = 0.7 + 0.5 * GENERATOR.normal(size=(SUBJECT_COUNT, 1)) + 0.2 * GENERATOR.normal(size=(SUBJECT_COUNT, 4))
DATA = {
    "ID": np.repeat(np.arange(SUBJECT_COUNT), SAMPLE_COUNT),
    "TIME": np.tile(np.arange(SAMPLE_COUNT), SUBJECT_COUNT),
    "X": np.repeat(COVARIATE, SAMPLE_COUNT),
    "DV": RESPONSES.ravel(),
}


@mo.model
def above(level=mo.LogNormal(-2.0, low=-3), a=mo.Positive(1.0)):
    return mo.observe.Normal(mo.log(level + 3), sd=a)


@mo.model
def below(level=mo.LogNormal(9.0, high=10), a=mo.Positive(1.0)):
    return mo.observe.Normal(-mo.log(10 - level), sd=a)


def build_constant_model(declaration):
    @mo.model
    def constant(mean=declaration, a=mo.Positive(1.0)):
        return mo.observe.Normal(mean, sd=a)

    return constant


@pytest.mark.parametrize(
    ("model", "convert_mean"), [(above, lambda mean: np.exp(mean) - 3), (below, lambda mean: 10 - np.exp(-mean))]
)
def test_random_effect_matches_analysis_of_variance(model, convert_mean):
    fit, means = mo.fit(model, DATA, threads=1), RESPONSES.mean(axis=1)
    within = RESPONSES.var(axis=1, ddof=1).mean()
    level, mean_error = fit.estimates["level"], means.std() / SUBJECT_COUNT**0.5
    assert fit.arrived
    assert level.value == pytest.approx(convert_mean(means.mean()), abs=0.05 * level.se)
    assert level.se == pytest.approx(
        (convert_mean(means.mean() + 1e-6) - convert_mean(means.mean())) * 1e6 * mean_error, 0.02
    )
    assert level.low < level.value < level.high
    assert fit.values["sd(level)"] == pytest.approx((means.var() - within / SAMPLE_COUNT) ** 0.5, 0.01)
    assert np.corrcoef(fit.individuals["level"], means)[0, 1] > 0.8


@pytest.mark.parametrize(
    ("declaration", "bound"),
    [
        (mo.Real(-4.0, low=-5), None),
        (mo.Real(-40.0, high=2), None),
        (mo.Real(3.0, low=1.5), 1.5),
        (mo.Real(-3.0, high=-1), -1.0),
    ],
)
def test_fixed_effect_matches_constrained_least_squares(declaration, bound):
    model = build_constant_model(declaration)
    fit, expected = mo.fit(model, DATA, threads=1), RESPONSES.mean() if bound is None else bound
    variance = ((RESPONSES - expected) ** 2).mean()
    assert fit.arrived
    assert fit.boundary == (() if bound is None else ("mean",))
    assert not fit.inseparable
    assert fit.values["mean"] == pytest.approx(expected, abs=1e-3)
    assert fit.minus_2_log_likelihood == pytest.approx(RESPONSES.size * np.log(2 * np.pi * np.e * variance), abs=0.01)
    if bound == -1:
        assert mo.evaluate(model, DATA, at=fit.values, threads=1).arrived
        assert mo.fit(model, DATA, start=fit.values, threads=1).boundary == ("mean",)


@pytest.mark.parametrize("model", [above, below])
def test_written_covariate_model_shifts_the_normal_scale(model, tmp_path):
    extended = mo.add_covariates(model, DATA, {"level": ["X"]})
    (coefficient,) = set(extended.starts) - set(model.starts)
    extended = extended.starting_at({coefficient: 0.4})
    (path := tmp_path / "model.py").write_text(generate_model_file(extended).text)
    for candidate in (extended, mo.load_model(path)):
        assert np.polyfit(DATA["X"], mo.predict(candidate, DATA)["PRED"], 1)[0] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: mo.Real(1.0, low=2), "must be above 2"),
        (lambda: mo.LogNormal(3.0, high=3), "must be below 3"),
        (lambda: mo.Real(1.0, low=2, high=0), "low=2 must be below high=0"),
        (lambda: mo.LogNormal(1.0, low=0, high=2), "use mo.LogitNormal"),
    ],
)
def test_invalid_bounds_are_rejected(declare, message):
    with pytest.raises(mo.ModelError, match=message):
        declare()
