"""Carried variables and interpolated covariates in the event loop, against recursions and integrals written by hand."""

import mpmath as mp
import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset, make_dose, make_samples, predict_rows
from kernels.test_derivatives import MIXED, check_predictions

import monro as mo
from monro.frontends.source import generate_model_source
from monro.kernels import EventTable
from monro.population.result.influence import InfluenceAnalysis


def make_observations(*pairs, **columns):
    return [{"TIME": time, "DV": dv, **columns} for time, dv in pairs]


def test_updates_are_simultaneous_and_follow_their_rows():
    @mo.model
    def model(TIME, DV, WT):
        rows, doses, others, a, b = mo.carried(), mo.carried(reset=True), mo.carried(), mo.carried(1), mo.carried(2)
        mo.update({rows: rows + 1, a: b, b: a})
        mo.update({doses: doses + 1}, on="doses")
        mo.update({others: others + 1}, on="other")
        history = [rows, doses, others, a, mo.previous(DV, initial=9), mo.previous(WT), mo.baseline(WT)]
        return sum(x * 10**power for power, x in enumerate([mo.baseline(DV, initial=8), *history[::-1]]))

    predictions = predict_rows(
        model,
        make_dose(0, WT=5),
        make_observations((1, 3), WT=6),
        {"TIME": 2, "EVID": 2, "WT": 7},
        make_samples(3, WT=4),
        make_observations((4, 2), WT=1),
        {"TIME": 0, "EVID": 3, "WT": 2},
        make_observations((1, 0), WT=3),
        make_observations((0, 1), ID=2, WT=4),
    )
    assert predictions.tolist() == [11029558, 31123753, 41213453, 60312253, 19448]


def test_update_of_one_endpoint_skips_the_other():
    @mo.model
    def model(DV):
        return {"a": mo.previous(DV, 0, endpoint="b"), "b": mo.previous(DV, 0, on="observations")}

    rows = [{"TIME": time, "DV": time + 1, "DVID": label} for time, label in enumerate("abbaab")]
    assert predict_rows(model, rows).tolist() == [0, 1, 2, 3, 3, 5]


@pytest.mark.parametrize(("convention", "closed_form"), [("next", True), ("previous", False)])
def test_rate_and_dose_follow_amount_at_previous_row_with_exact_derivatives(convention, closed_form):
    @mo.model
    def model(k=mo.Real(0.2), slope=mo.Real(0.01), feedback=mo.Real(0.02)):
        last = mo.carried()
        body = mo.state(bioavailability=1 / (1 + feedback * last))
        mo.ode({body: -k * (1 + slope * last) * body}, closed_form=closed_form)
        mo.update({last: body})
        return body

    def solve_exactly(time, k, slope, feedback):
        amount, last, clock = 0, 0, 0
        # The additional dose, at 2, has no row.
        for event_time, dose, is_row in [(0, 100, 1), (1, 0, 1), (2, 100, 0), (3, 0, 1), (4, 50, 1), (6, 0, 1)]:
            if event_time <= time:
                amount = amount * mp.exp(-k * (1 + slope * last) * (event_time - clock)) + dose / (1 + feedback * last)
                last, clock = amount if is_row else last, event_time
        return amount

    parts = [make_dose(0, II=2, ADDL=1), make_samples(1, 3), make_dose(4, 50), make_samples(6)]
    check_predictions(model, parts, solve_exactly, variants=(MIXED,), covariates_between_rows=convention)


def test_retained_variable_of_nonmem_uses_next_row_and_amount_before_the_advance():
    # $PK: IF (NEWIND < 2) X = 0; X = X + WT * A(1); K = 0.1 + 1E-4 * X
    @mo.model
    def model(WT):
        retained, amount, body = mo.carried(), mo.carried(), mo.state()
        x = retained + WT * amount
        mo.ode({body: -(0.1 + 1e-4 * x) * body})
        mo.update({retained: x, amount: body})
        return body

    amount, x, expected = 100, 0, []
    for duration, weight in [(1, 2), (2, 2), (1, 5)]:
        x += weight * amount
        expected.append(amount := amount * np.exp(-(0.1 + 1e-4 * x) * duration))
    parts = make_dose(0, WT=1), make_samples(1, 3, WT=2), make_samples(4, WT=5)
    np.testing.assert_allclose(predict_rows(model, *parts, conventions="nonmem"), expected, rtol=1e-12)


@pytest.mark.parametrize("convention", ["previous", "next"])
def test_each_covariate_has_its_own_interpolation(convention):
    @mo.model
    def model(
        D,
        A=mo.Covariate(interpolation="previous"),
        B=mo.Covariate(interpolation="next"),
        C=mo.Covariate(interpolation="linear"),
        E=mo.Categorical(1, 3, 2, interpolation="next"),
    ):
        integrals = [mo.integral(x) for x in (A, B, C, D, E == 3)]
        return dict(zip("ABCDEabc", [*integrals, A, B, C], strict=True))

    rows = [
        {"TIME": time, "DVID": label, **dict.fromkeys("ABCDE", value)}
        for time, value in [(0, 1), (1, np.nan), (4, 3), (6, 2)]
        for label in "ABCDEabc"
    ]
    expected = {
        "A": [0, 1, 4, 10],
        "B": [0, 3, 12, 16],
        "C": [0, 1.25, 8, 13],
        "D": [0, 1, 4, 10] if convention == "previous" else [0, 1, 10, 14],
        "E": [0, 1, 4, 4],
        "a": [1, 1, 3, 2],
        "b": [1, 3, 3, 2],
        "c": [1, 1.5, 3, 2],
    }
    predictions = predict_rows(model, rows, covariates_between_rows=convention).reshape(4, -1).T
    np.testing.assert_allclose(predictions, list(expected.values()), atol=1e-9)


def test_effect_that_acts_only_through_an_update_is_influential_from_the_next_row():
    model = mo.model(lambda DV, weight=mo.Normal(1): mo.observe.Normal(mo.previous(weight * DV, 0), sd=1))
    data = build_dataset(make_observations((0, 1), (1, 2)), make_observations((0, 1), ID=2))
    assert InfluenceAnalysis(EventTable(model, data)).find_influential_effects(["weight"]).tolist() == [[True], [False]]


def test_written_model_keeps_its_interpolation():
    @mo.model
    def model(WT=mo.Covariate(interpolation="linear"), SEX=mo.Categorical("f", "m", interpolation="next")):
        return mo.integral(WT * (SEX == "m"))

    source = generate_model_source(model, [])
    assert 'WT=mo.Covariate(interpolation="linear")' in source
    assert 'SEX=mo.Categorical("f", "m", interpolation="next")' in source
    assert [x.interpolation for x in mo.Model.from_dict(model.to_dict()).columns] == ["linear", "next"]


def define_model(body):
    return mo.model(lambda DV, TIME, WT, a=mo.Real(1): body(DV, TIME, WT) + a)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda DV, TIME, WT: mo.previous(DV), "initial=0"),
        (lambda DV, TIME, WT: mo.carried(DV), "not DV"),
        (lambda DV, TIME, WT: mo.carried() + DV, "never updated"),
        (lambda DV, TIME, WT: mo.update({WT: 1}), "not a carried variable"),
        (lambda DV, TIME, WT: mo.previous(DV, 0, on="doses"), "no DV"),
        (lambda DV, TIME, WT: mo.previous(WT, on="dose"), "give one of"),
        (lambda DV, TIME, WT: mo.previous(DV, 0, endpoint="pk"), "omit endpoint="),
        (lambda DV, TIME, WT: mo.after(TIME + 1), "mo.previous"),
        (lambda DV, TIME, WT: mo.Categorical(1, 2, interpolation="linear"), "for categories"),
    ],
)
def test_invalid_declaration_is_rejected(body, message):
    with pytest.raises(mo.ModelError, match=message):
        define_model(body)


def test_previous_dv_needs_an_endpoint_if_there_are_several():
    with pytest.raises(mo.ModelError, match="several endpoints"):
        mo.model(lambda DV: {"a": mo.previous(DV, 0), "b": 1})


@pytest.mark.parametrize("convention", ["previous", "next"])
def test_additional_doses_update_a_variable_as_their_rows_would(convention):
    @mo.model
    def model(TIME, AMT):
        total = mo.carried()
        mo.update({total: total + AMT}, on="doses")
        is_fed = mo.after(mo.previous(TIME, on="doses") + 1.5)
        return total + mo.pk(cl=1 + total / 100 + is_fed, v=10, bioavailability=100 / (100 + total))

    series = [make_dose(0, II=2, ADDL=3), make_samples(1, 4, 9)]
    rows = [make_dose(0), make_samples(1), make_dose(2), make_dose(4), make_samples(4), make_dose(6), make_samples(9)]
    actual, expected = (predict_rows(model, *parts, covariates_between_rows=convention) for parts in (series, rows))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    np.testing.assert_allclose(actual[0], 100 + 10 * np.exp(-0.2))


def test_event_repeats_if_its_update_moves_it_and_fails_if_time_does_not_advance():
    def predict_counts(period):
        @mo.model
        def model(period=mo.Positive(period)):
            time, count = mo.carried(1), mo.carried()
            mo.update({time: time + period, count: count + 1}, on=mo.after(time))
            return mo.integral(count)

        return mo.predict(model, build_dataset(make_samples(0, 2, 6)), threads=1).PRED

    np.testing.assert_allclose(predict_counts(2), [0, 1, 5 + 3 + 1])
    with pytest.raises(mo.ModelError, match="cannot be solved"):
        predict_counts(1e-12)


def test_data_that_cannot_update_a_variable_are_rejected():
    meals = define_model(lambda DV, TIME, WT: mo.pk(cl=1 + mo.after(mo.previous(TIME, on="doses") + 1), v=1))
    with pytest.raises(mo.DataError, match=r"SS.*as rows"):
        predict_rows(meals, make_dose(0, II=2, SS=1), make_samples(5))
    with pytest.raises(mo.DataError, match="decreases from 2 to 1"):
        predict_rows(define_model(lambda DV, TIME, WT: mo.previous(DV, 0)), make_observations((2, 0), (1, 0)))
    with pytest.raises(mo.DataError, match="use simulate"):
        mo.predict(define_model(lambda DV, TIME, WT: mo.previous(DV, 0)), build_dataset(make_samples(1, 2)))


@pytest.mark.parametrize("argument", ["cl", "bioavailability"])
def test_steady_state_is_rejected_if_its_earlier_doses_would_change_it(argument):
    def predict_steady_state(compute_output):
        model = mo.model(lambda AMT: compute_output(1 + mo.previous(AMT, 0, on="doses") / 100))
        return predict_rows(model, make_dose(0, II=2, SS=1), make_samples(1))

    with pytest.raises(mo.DataError, match=r"SS.*with ADDL"):
        predict_steady_state(lambda factor: mo.pk(**{"cl": 1, "v": 1, argument: factor}))
    exposure = predict_steady_state(lambda factor: mo.integral(factor * mo.pk(cl=1, v=1)))
    np.testing.assert_allclose(exposure, [200 * np.expm1(-1) / np.expm1(-2)], rtol=1e-6)
