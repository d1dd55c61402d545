"""A residual SD that passes through zero on the data."""

import numpy as np
import pytest
from oracles import make_table

import monro as mo

TIMES = np.arange(0, 13.0, 2)


def fit_line(compute_sd, predictions, true_sds, a, effect_sd=1):
    intercept = predictions[:, 0].mean()

    @mo.model
    def line(TIME, b0=mo.Normal(intercept, sd=effect_sd), slope=mo.Real(-1), a=a, b=mo.Positive(0.1)):
        f = b0 + slope * TIME
        return mo.observe.Normal(f, sd=compute_sd(a, b, f))

    y = predictions + true_sds * np.random.default_rng(2).normal(size=predictions.shape)
    return mo.fit(line, make_table(y, TIMES), threads=1, progress=False)


def draw_predictions(intercept, slope):
    return np.random.default_rng(1).normal(intercept, 1, (30, 1)) + slope * TIMES


@pytest.mark.parametrize("compute_sd", [lambda a, b, f: a + b * f, lambda a, b, f: mo.sqrt((b * f + a) ** 2)])
def test_sd_that_changes_sign_does_not_arrive(compute_sd):
    predictions = draw_predictions(15, -4)
    fit = fit_line(compute_sd, predictions, 0.05 + np.abs(1 + 0.1 * predictions), mo.Positive(1))
    assert not fit.arrived
    assert all(text in fit.explanation for text in ("SD changes sign", "line ", "rows in all", "a + b * abs(f)"))


def test_sd_that_touches_zero_names_the_rows():
    @mo.model
    def line(TIME, slope=mo.Real(-1), a=mo.Positive(1.2001), b=mo.Positive(0.1)):
        return mo.observe.Normal(slope * TIME, sd=a + b * (slope * TIME))

    explanation = mo.evaluate(line, make_table(-np.tile(TIMES, (2, 1)), TIMES), threads=1).explanation
    assert "almost zero at the table, line 8 (subject 1) and line 15." in explanation


@pytest.mark.parametrize(
    ("compute_sd", "intercept", "a"),
    [
        (lambda a, b, f: a + b * abs(f), 5, mo.Positive(1)),
        (lambda a, b, f: a + 1 + b * f, 5, mo.Positive(1)),
        (lambda a, b, f: b * f - a, -5, mo.Positive(1)),
        (lambda a, b, f: b * f, -5, 1.0),
    ],
)
def test_sd_of_constant_sign_arrives(compute_sd, intercept, a):
    predictions = draw_predictions(intercept, -1)
    assert fit_line(compute_sd, predictions, compute_sd(1, 0.1, predictions), a).arrived


def test_proportional_error_arrives_for_subjects_of_opposite_signs():
    predictions = np.resize([-40.0, 40.0], (30, 1)) + draw_predictions(0, -1)
    assert fit_line(lambda a, b, f: b * f, predictions, 0.1 * predictions, 1.0, effect_sd=40).arrived
