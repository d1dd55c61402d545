"""The capabilities that other packages query instead of an observation model's class."""

from dataclasses import fields

import numpy as np
import pytest

from monro import observe
from monro.compiler import Expr, make_symbol
from monro.models.columns import DV, TIME
from monro.models.events import require_event

X, SD = make_symbol("x"), make_symbol("sd")
FLAGS = {
    "likelihood": "has_likelihood",
    "simulated": "can_be_simulated",
    "censored": "can_be_censored",
    "continuous": "is_continuous",
    "discrete": "is_discrete",
    "event": "is_time_to_event",
    "log": "is_log_scale",
    "additive": "is_additive_normal",
    "optional": "has_optional_prediction",
}
# Arguments are numbers where possible, to test their conversion to expressions.
CASES = [
    (observe.Normal(1, 2, truncated_below=0), "likelihood simulated censored continuous additive"),
    (observe.LogNormal(1, 2), "likelihood simulated censored continuous log"),
    (observe.Student(1, 2, 3), "likelihood simulated censored continuous"),
    (observe.Bernoulli(0.5), "likelihood simulated discrete"),
    (observe.Binomial(logit=0, trials=3), "likelihood simulated discrete"),
    (observe.Poisson(1), "likelihood simulated discrete"),
    (observe.NegativeBinomial(1, 2), "likelihood simulated discrete"),
    (observe.Ordered(1, [0, 1]), "likelihood simulated discrete"),
    (observe.Event(1, cumulative=TIME), "likelihood simulated censored event"),
    (observe.LogDensity(-1, predicted=2), "likelihood optional"),
    (observe.Prediction(X), ""),
]


def test_cases_cover_every_observation_model():
    assert {model.distribution_name for model, _ in CASES} == set(observe.__all__) - {"ObservationModel"}


@pytest.mark.parametrize(("model", "expected"), CASES)
def test_capability_flags(model, expected):
    assert {key for key, attribute in FLAGS.items() if getattr(model, attribute)} == set(expected.split())


@pytest.mark.parametrize("model", [model for model, _ in CASES])
def test_numeric_arguments_become_expressions(model):
    assert all(isinstance(getattr(model, field.name), Expr | tuple | bool | None) for field in fields(model))


def test_an_argument_that_depends_on_dv_prevents_simulation():
    assert not observe.Normal(X, sd=SD * DV).can_be_simulated


def test_gaussian_sd_requires_an_untruncated_normal_error():
    assert observe.Normal(X, SD).gaussian_sd is observe.LogNormal(X, SD).gaussian_sd is SD
    assert observe.Normal(X, SD, truncated_below=0).gaussian_sd is observe.Student(X, SD, 4).gaussian_sd is None


def test_structural_expressions_exclude_only_the_residual_error():
    assert set(observe.Normal(X, SD).structural_expressions) == {X}
    assert set(observe.NegativeBinomial(X, SD).structural_expressions) == {X, SD}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (observe.Ordered(X, [0, 1, 2], levels=[4, 3, 2, 1]), [4, 3, 2, 1]),
        (observe.Binomial(X, trials=2), [0, 1, 2]),
        (observe.Binomial(X, trials=3), []),
        (observe.Binomial(X, trials=SD), []),
        (observe.Poisson(X), []),
    ],
)
def test_list_categories(model, expected):
    assert model.list_categories(max_count=3) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (observe.Normal(X, SD), [1, 5]),
        (observe.LogNormal(X, SD), np.log([1, 5])),
        (observe.Ordered(X, [0], levels=[5, 1]), [1, 0]),
    ],
)
def test_convert_to_residual_scale(model, expected):
    np.testing.assert_array_equal(model.convert_to_residual_scale(np.array([1.0, 5])), expected)


def test_require_event_rejects_other_models():
    with pytest.raises(TypeError, match="not Poisson"):
        require_event(observe.Poisson(X))
