"""Switched compartments, event times and additive steady states, against closed forms and SciPy."""

import mpmath as mp
import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset as build_data
from kernels.dosing_helpers import integrate_with_scipy, make_dose, make_samples, predict_rows, run_draws
from kernels.test_derivatives import MIXED, check_predictions

import monro as mo
from monro.kernels import EventTable


def make_switch(time, compartment):
    return {"TIME": time, "EVID": 2, "CMT": compartment}


def build_urine_model(closed_form=True):
    @mo.model
    def model(k=mo.Real(0.2), fraction=mo.Real(0.4)):
        body, urine = mo.state(), mo.state(off=True)
        mo.ode({body: -k * body, urine: fraction * k * body}, closed_form=closed_form)
        return {1: body, 2: urine}

    return model


@pytest.mark.parametrize(("convention", "closed_form"), [("next", True), ("previous", False)])
def test_urine_is_collected_from_switching_on_to_the_negative_cmt(closed_form, convention):
    parts = [make_dose(0, CMT=1), make_switch(1, 2), make_samples(2, CMT=2), make_samples(3, CMT=-2)]
    parts += [make_switch(3, 2), make_samples(5, CMT=-2), make_switch(7, 2), make_samples(8, CMT=-2)]

    def solve_exactly(time, k, fraction):
        return 100 * fraction * (mp.exp(-k * {2: 1, 3: 1, 5: 3, 8: 7}[time]) - mp.exp(-k * time))

    check_predictions(build_urine_model(closed_form), parts, solve_exactly, covariates_between_rows=convention)


def test_emptied_depot_loses_its_running_infusion_and_is_switched_on_by_a_dose():
    model = mo.model(lambda ka=mo.Real(0.5): mo.pk(ka=ka, cl=2, v=10, q=1, vp=20))
    parts = [make_dose(0, CMT=1, RATE=25), make_switch(1, -1), make_samples(2, CMT=2), make_dose(3, CMT=1)]

    def compute_derivatives(_, x):
        return np.array([[-0.5, 0, 0], [0.5, -0.3, 0.05], [0, 0.1, -0.05]]) @ x

    emptied = integrate_with_scipy(compute_derivatives, [0, 0, 0], [(0, 0, 100, 4)], [1])[0] * [0, 1, 1]
    expected = integrate_with_scipy(compute_derivatives, emptied, [(3, 0, 100, 0)], [2, 6], start_time=1)[:, 1] / 10
    np.testing.assert_allclose(predict_rows(model, *parts, make_samples(6, CMT=2)), expected, rtol=1e-8)


def test_compartment_that_is_off_takes_no_inflow_and_a_reset_restores_it():
    model = mo.model(lambda ka=mo.Real(1): mo.pk(ka=ka, cl=2, v=10))
    parts = [make_dose(0, CMT=1), make_switch(1, -2), make_switch(2, 2), make_samples(3, CMT=-2)]
    parts += [make_dose(0, CMT=1, EVID=4), make_samples(1, CMT=2)]
    response = 10 / 0.8 * (np.exp(-0.2) - np.exp(-1))
    np.testing.assert_allclose(predict_rows(model, *parts), [np.exp(-2) * response, response], rtol=1e-10)


@pytest.mark.parametrize(("conventions", "rate"), [("monolix", 0), ("nonmem", 50)])
def test_additional_dose_switches_its_compartment_on(conventions, rate):
    @mo.model
    def model(WT):
        body = mo.state(lag=WT / 100 if rate else None)
        mo.ode({body: 3 - 0.2 * body})
        return body

    # The dose at time 12 precedes its row, which discards it.
    parts = [make_dose(0, II=4, ADDL=4, RATE=rate, WT=50), make_switch(1, -1), make_samples(3, 7)]
    parts += [make_switch(9, -1), make_switch(12, -1), make_samples(13, 19, WT=60)]
    parts = [{"WT": 50} | row for part in parts for row in (part if isinstance(part, list) else [part])]
    dose = (0.5, 0, 100, 2) if rate else (0, 0, 100, 0)
    expected = integrate_with_scipy(lambda _, x: 3 - 0.2 * x, [0], [dose], [3])[0, 0]
    actual = predict_rows(model, *parts, conventions=conventions)
    np.testing.assert_allclose(actual, [0, expected, 0, expected], rtol=1e-7)


def test_simulated_records_keep_their_switches():
    parts = [make_dose(0, CMT=1), make_switch(0, 2), make_samples(1, CMT=-2), make_switch(2, 2), make_samples(3, CMT=2)]
    records = mo.simulate(build_urine_model(), build_data(*parts), residual=False).records()
    assert mo.read(records).compartment_switches.tolist() == [0, 2, -2, 2, 0]


def test_urine_is_collected_at_steady_state():
    parts = [make_dose(0, CMT=1, SS=1, II=4), make_switch(0, 2), make_samples(4, CMT=-2)]
    np.testing.assert_allclose(predict_rows(build_urine_model(), *parts), [40], rtol=1e-10)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([make_samples(1, CMT=2, DV=1)], "line 3.*is off"),
        ([make_switch(1, -3), make_samples(1, CMT=1)], "model's are 1, 2"),
        ([make_dose(1, CMT=-1), make_samples(1, CMT=1)], "separate row"),
    ],
)
def test_impossible_switch_is_rejected(parts, message):
    with pytest.raises(mo.DataError, match=message):
        predict_rows(build_urine_model(), make_dose(0, CMT=1), *parts)


@pytest.mark.parametrize("closed_form", [True, False])
def test_rate_changes_in_a_window_with_exact_derivatives(closed_form):
    @mo.model
    def model(k=mo.Real(0.2), extra=mo.Real(0.5), start=mo.Real(1.5), width=mo.Real(2), lag=mo.Real(0.3)):
        body = mo.state(lag=lag)
        is_open = mo.after(start) & ~mo.after(start + width)
        mo.ode({body: -(k + extra * is_open) * body}, closed_form=closed_form)
        return body

    def solve_exactly(time, k, extra, start, width, lag):
        return 100 * mp.exp(-k * (time - lag) - extra * min(max(time - start, 0), width))

    parts = [make_dose(0), make_samples(1, 2, 3, 5)]
    assert EventTable(model, build_data(*parts)).uses_ode_solver != closed_form
    check_predictions(model, parts, solve_exactly, variants=(MIXED,))


def test_event_at_the_time_of_a_row_counts_once_in_the_derivatives():
    @mo.model
    def model(WT, k=mo.Real(0.2), start=mo.Real(2)):
        body = mo.state()
        mo.ode({body: -k * (1 + mo.after(start)) * body})
        return body * WT / WT

    parts = [make_dose(0, WT=1), {"TIME": 2, "EVID": 2, "WT": 2}, make_samples(3, WT=3)]
    check_predictions(model, parts, lambda time, k, start: 100 * mp.exp(-k * (2 * time - start)))


def test_bile_is_released_after_each_dose_at_each_lanes_own_time():
    @mo.model
    def model(TIME, delay=mo.Real(2)):
        gut, body, bile = mo.state(transit=0, mtt=0), mo.state(), mo.state()
        meal = mo.previous(TIME, on="doses") + delay
        release = mo.where(mo.after(meal) & ~mo.after(meal + 1), 3, 0) * bile
        mo.ode({gut: release - gut, body: gut - 0.5 * body, bile: 0.3 * body - release})
        return body

    times, delays = [1, 3, 5, 9, 11, 15], np.linspace(0.5, 5, 4)
    data = build_data(make_dose(0), make_samples(*times[:3]), make_dose(8), make_samples(*times[3:]))
    predictions = run_draws(model, data, delay=delays).recorded[:, 0]
    for delay, actual in zip(delays, predictions.T, strict=True):

        def compute_derivatives(time, x, delay=delay):
            release = 3 * x[2] * (delay < time % 8 < delay + 1)
            return np.array([release - x[0], x[0] - 0.5 * x[1], 0.3 * x[1] - release])

        doses = [(0, 0, 100, 0), (8, 0, 100, 0), *((delay + x, 0, 0, 0) for x in (0, 1, 8, 9))]
        np.testing.assert_allclose(actual, integrate_with_scipy(compute_derivatives, [0] * 3, doses, times)[:, 1], 1e-6)


def test_steady_state_has_the_rates_of_its_row():
    model = mo.model(lambda start=mo.Real(2): mo.pk(cl=1 + mo.after(start), v=10))
    predictions = predict_rows(
        model, make_dose(0, SS=1, II=4), make_samples(3), make_dose(4, SS=1, II=4), make_samples(5)
    )
    np.testing.assert_allclose(predictions, [10 * np.exp(-0.4) / -np.expm1(-0.4), 10 * np.exp(-0.2) / -np.expm1(-0.8)])


@pytest.mark.parametrize("rate", [0, 50])
def test_additive_steady_state_counts_the_baseline_once(rate):
    @mo.model
    def model(k=mo.Real(0.2), base=mo.Real(30)):
        body = mo.state(initial=base)
        mo.ode({body: k * (base - body)})
        return body

    def solve_exactly(time, k, base):
        infusion_factor = mp.expm1(k * 100 / rate) / (k * 100 / rate) if rate else 1
        return base + infusion_factor * sum(100 * mp.exp(-k * (time - x)) / -mp.expm1(-k * 24) for x in (0, 8))

    parts = [make_dose(0, SS=1, II=24, RATE=rate), make_dose(8, SS=2, II=24, RATE=rate), make_samples(11, 20)]
    check_predictions(model, parts, solve_exactly)
