"""Doses with analytic solutions, and properties that hold for any regimen."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels.dosing_helpers import build_dataset, integrate_with_scipy, make_dose, make_samples, predict_rows, run_draws
from scipy.integrate import quad
from scipy.stats import gamma

import monro as mo


def build_one_compartment_model(closed_form=True, **dosing):
    """Return a model in which a bolus of 100 gives 10 exp(-0.1 t)."""

    @mo.model
    def model(cl=1, v=10):
        body = mo.state(**dosing)
        mo.ode({body: -cl / v * body}, closed_form=closed_form)
        return body / v

    return model


ANALYTIC_CASES = {
    "a sample above a dose is a trough": (
        {},
        [make_dose(0), make_samples(12), make_dose(12), make_samples(12)],
        [3.0119, 13.0119],
    ),
    "an ADDL dose comes before a sample": ({}, [make_dose(0, ADDL=2, II=12), make_samples(24)], [13.9191]),
    "a reset restarts the clock": (
        {},
        [make_dose(0), make_samples(2), make_dose(0, EVID=4), make_samples(2)],
        [8.1873, 8.1873],
    ),
    "a reset cancels pending doses": (
        {"lag": 1},
        [make_dose(0, ADDL=9, II=2, RATE=10), {"TIME": 4, "EVID": 3}, make_samples(4, 9)],
        [0, 0],
    ),
    "steady state with a lag": (
        {"lag": 3},
        [make_dose(0, SS=1, II=12), make_samples(0, 2, 4)],
        [5.8181, 4.7634, 12.9483],
    ),
    "steady state after a reset": (
        {"lag": 3},
        [make_dose(0, SS=1, II=12, EVID=4), make_samples(0, 2, 4)],
        [5.8181, 4.7634, 12.9483],
    ),
    "a lagged steady infusion": (
        {"lag": 3},
        [make_dose(0, SS=1, II=12, RATE=50), make_samples(0, 4, 5)],
        [6.4407, 9.0754, 12.9699],
    ),
    "F shortens an infusion with a data rate": (
        {"bioavailability": 0.5},
        [make_dose(0, RATE=50), make_samples(1, 2)],
        [4.7581, 4.3053],
    ),
    "F shortens an infusion with a model rate": (
        {"bioavailability": 0.5, "rate": 50},
        [make_dose(0, RATE=-1), make_samples(1, 2)],
        [4.7581, 4.3053],
    ),
    "F slows an infusion with a model duration": (
        {"bioavailability": 0.5, "duration": 2},
        [make_dose(0, RATE=-2), make_samples(1, 2)],
        [2.3791, 4.5317],
    ),
    "F slows an infusion with a data duration": (
        {"bioavailability": 0.5},
        [make_dose(0, DUR=2), make_samples(1, 2)],
        [2.3791, 4.5317],
    ),
    "zero-order input": (
        {"bioavailability": 0.5, "zero_order": 2},
        [make_dose(0), make_samples(1, 2)],
        [2.3791, 4.5317],
    ),
    "a constant-rate steady state stops, without F or lag": (
        {"bioavailability": 0.5, "lag": 3},
        [make_dose(0, 0, SS=1, RATE=5), make_samples(0, 10)],
        [5, 5 / np.e],
    ),
}


@pytest.mark.parametrize("closed_form", [True, False])
@pytest.mark.parametrize(("dosing", "rows", "expected"), ANALYTIC_CASES.values(), ids=ANALYTIC_CASES)
def test_predictions_match_analytic_solutions(dosing, rows, expected, closed_form):
    np.testing.assert_allclose(
        predict_rows(build_one_compartment_model(closed_form, **dosing), *rows), expected, atol=6e-5
    )


def test_addl_dose_precedes_simultaneous_sample_despite_rounding():
    actual = predict_rows(build_one_compartment_model(), make_dose(0, ADDL=3, II=0.1), make_samples(0.3))
    assert actual == pytest.approx(10 * np.exp(-0.01 * np.arange(4)).sum())


@pytest.mark.parametrize(
    ("rule", "rate", "expected"),
    [("previous", 0, 3.6788), ("next", 0, 1.3534), ("previous", 50, 4.0725), ("next", 50, 1.664)],
)
def test_covariate_between_rows_follows_convention(rule, rate, expected):
    @mo.model
    def model(CLEAR, v=10):
        return mo.pk(cl=CLEAR, v=v)

    actual = predict_rows(
        model, make_dose(0, CLEAR=1, RATE=rate), make_samples(10, CLEAR=2), covariates_between_rows=rule
    )
    assert actual == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(("start_time", "expected"), [(0, 6.0653), (None, 10), (7, 10)])
def test_start_time_sets_time_of_initial_values(start_time, expected):
    @mo.model(start_time=start_time)
    def model(x0=10):
        x = mo.state(initial=x0)
        mo.ode({x: -0.1 * x})
        return x

    assert predict_rows(model, make_samples(5)) == pytest.approx(expected, abs=6e-5)


def test_doses_match_states_by_shared_route_and_by_name():
    @mo.model
    def model(fraction=0.3):
        fast = mo.state("fast", adm=1, bioavailability=fraction)
        slow = mo.state("slow", adm=1, bioavailability=1 - fraction, lag=2)
        mo.ode({fast: -fast, slow: -0.1 * slow})
        return fast + slow

    assert predict_rows(model, make_dose(0, ADM=1), make_samples(3)) == pytest.approx(
        30 * np.exp(-3) + 70 * np.exp(-0.1)
    )
    assert predict_rows(model, make_dose(0, CMT="SLOW"), make_samples(3)) == pytest.approx(70 * np.exp(-0.1))


def test_time_after_dose_counts_addl_doses_and_not_lags():
    @mo.model
    def formula():
        return mo.time_after_dose

    @mo.model
    def equation(k=0.1):
        body = mo.state(lag=1)
        mo.ode({body: -k * mo.time_after_dose * body})
        return body

    rows = [
        make_samples(1),
        make_dose(2, ADDL=1, II=5),
        make_samples(3, 7, 8, 20),
        make_dose(30, SS=1, II=4),
        make_samples(30, 31),
    ]
    np.testing.assert_allclose(predict_rows(formula, *rows), [0, 1, 0, 1, 13, 0, 1])
    remaining = 100 * np.exp(-0.05 * (25 - 1) - 0.05 * 9) + 100 * np.exp(-0.05 * (9 - 1))
    assert predict_rows(equation, make_dose(0, ADDL=1, II=5), make_samples(8)) == pytest.approx(remaining, rel=1e-7)
    steady = 100 * np.exp(-0.05 * (9 - 1)) / (1 - np.exp(-0.05 * 25))
    assert predict_rows(equation, make_dose(0, SS=1, II=5), make_samples(3)) == pytest.approx(steady, rel=1e-7)


@pytest.mark.parametrize("transit", [0, 0.4, 3.7, 80])
def test_transit_absorption_sums_overlapping_doses(transit):
    @mo.model
    def model(n=mo.Real(1), mtt=5):
        return mo.pk(cl=1, v=10, transit=n, mtt=mtt, lag=0.5, bioavailability=0.8)

    def compute_single_dose(age):
        density = gamma(transit + 1, scale=5 / (transit + 1)).pdf
        return 8 * quad(lambda s: density(s) * np.exp(-0.1 * (age - s)), 0, age, points=[min(5, age)])[0]

    expected = [sum(compute_single_dose(t - 0.5 - 3 * k) for k in range(3) if t > 0.5 + 3 * k) for t in (5, 8, 100)]
    actual = predict_rows(model, make_dose(0, ADDL=2, II=3), make_samples(5, 8, 100), start={"n": transit})
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    steady = predict_rows(model, make_dose(0, SS=1, II=6), make_samples(1, 4), start={"n": transit})
    run_in = predict_rows(model, make_dose(-300, ADDL=50, II=6), make_samples(1, 4), start={"n": transit})
    np.testing.assert_allclose(steady, run_in, rtol=1e-6)


def build_two_compartment_model(closed_form):
    @mo.model
    def model(
        ka=mo.Positive(1.3), k=mo.Positive(0.3), lag=mo.Real(1), f=mo.Positive(0.7), duration=mo.Positive(2), rate=30
    ):
        dosing = {"lag": lag, "bioavailability": f, "duration": duration, "rate": rate}
        gut, body, tissue = mo.state(**dosing), mo.state(**dosing), mo.state()
        exchange = 0.4 * body - 0.25 * tissue
        mo.ode({gut: -ka * gut, body: ka * gut - k * body - exchange, tissue: exchange}, closed_form=closed_form)
        return body

    return model


CLOSED_FORM_MODEL, INTEGRATED_MODEL = build_two_compartment_model(True), build_two_compartment_model(False)
LAGS, DURATIONS = np.array([0, 0.7, 4, 13.25]), np.array([0.3, 2, 6, 15])
TIMES = [0.5, 3, 6, 11.5, 17, 24, 30.1, 48]
doses = st.builds(
    make_dose,
    st.integers(0, 100).map(lambda n: n / 4),
    st.sampled_from([20, 100]),
    CMT=st.sampled_from([1, 2]),
    RATE=st.sampled_from([0, 0, 7, 90, -1, -2]),
    II=st.sampled_from([3, 6, 12.5]),
    ADDL=st.integers(0, 3),
)
steady_doses = st.builds(
    lambda row, ss, evid: row | {"SS": ss, "EVID": evid}, doses, st.integers(0, 2), st.sampled_from([1, 1, 4])
)
# A second subject gives every data set the same features, so that each model is compiled once.
ALL_FEATURES_SUBJECT = [make_dose(0, ID=2, CMT=cmt, RATE=5, SS=1, II=9) for cmt in (1, 2)]


def predict_lanes(model, rows, times=TIMES):
    rows = sorted([*rows, *make_samples(*times)], key=lambda row: row["TIME"])
    output = run_draws(model, build_dataset(rows, ALL_FEATURES_SUBJECT), lag=LAGS, duration=DURATIONS)
    assert not output.failed.any()
    return output.recorded[:, 0]


def expand_additional_doses(row, first=0):
    return [row | {"TIME": row["TIME"] + k * row["II"], "ADDL": 0, "SS": 0} for k in range(first, row["ADDL"] + 1)]


@given(st.lists(doses, min_size=1, max_size=3), st.integers(0, 3))
def test_regimens_match_scipy(rows, lane):
    def compute_duration(row):
        available = 0.7 * row["AMT"]
        return {0: 0, -1: available / 30, -2: DURATIONS[lane]}.get(row["RATE"], available / max(row["RATE"], 1))

    matrix = np.array([[-1.3, 0, 0], [1.3, -0.7, 0.25], [0, 0.4, -0.25]])
    explicit_doses = [
        (x["TIME"] + LAGS[lane], x["CMT"] - 1, 0.7 * x["AMT"], compute_duration(x))
        for row in rows
        for x in expand_additional_doses(row)
    ]
    expected = integrate_with_scipy(lambda t, y: matrix @ y, [0, 0, 0], explicit_doses, TIMES)[:, 1]
    np.testing.assert_allclose(predict_lanes(CLOSED_FORM_MODEL, rows)[:, lane], expected, rtol=1e-8, atol=1e-10)


@given(st.lists(steady_doses, min_size=1, max_size=4))
def test_closed_form_equals_ode(rows):
    np.testing.assert_allclose(
        predict_lanes(INTEGRATED_MODEL, rows), predict_lanes(CLOSED_FORM_MODEL, rows), rtol=1e-7, atol=1e-9
    )


@given(st.lists(doses, min_size=1, max_size=4))
def test_addl_equals_explicit_doses(rows):
    explicit_doses = [x for row in rows for x in expand_additional_doses(row)]
    np.testing.assert_allclose(
        predict_lanes(CLOSED_FORM_MODEL, rows), predict_lanes(CLOSED_FORM_MODEL, explicit_doses), rtol=1e-10, atol=1e-12
    )


@given(doses, doses)
def test_steady_state_equals_long_run_in(first, second):
    first, second = first | {"TIME": 0, "SS": 1}, second | {"TIME": 0.25, "SS": 2}
    run_in = [
        row | {"TIME": row["TIME"] - 120 * row["II"], "ADDL": row["ADDL"] + 120, "SS": 0} for row in (first, second)
    ]
    np.testing.assert_allclose(
        predict_lanes(CLOSED_FORM_MODEL, [first, second]), predict_lanes(CLOSED_FORM_MODEL, run_in), rtol=1e-9
    )


@given(
    st.lists(steady_doses, min_size=1, max_size=3),
    st.floats(0.5, 50),
    st.sampled_from([CLOSED_FORM_MODEL, INTEGRATED_MODEL]),
)
def test_additional_evid_2_row_does_not_change_predictions(rows, time, model):
    np.testing.assert_array_equal(predict_lanes(model, [*rows, {"TIME": time, "EVID": 2}]), predict_lanes(model, rows))


@pytest.mark.parametrize("example", ["nmtest", "nmtest_ode"])
def test_dosing_scenarios_match_nonmem(example, project_root, shared_directory):
    case = json.loads((shared_directory / "reference/cases/nmtest.json").read_text())
    rows = pd.read_csv(shared_directory / "reference" / case["data"])
    actual = mo.predict(project_root / "examples" / f"{example}.py", rows)["PRED"].to_numpy()
    sampled = rows[rows.EVID == 0]
    is_exception = (sampled.ID.isin(case["exceptions"]["ids"]) & (sampled.TIME <= 45)).to_numpy()
    assert sampled.ID.nunique() == 54
    assert (np.abs(actual - sampled.CP) / np.maximum(sampled.CP.abs(), 1e-3))[~is_exception].max() < 1e-4

    # Where NONMEM departs from the infinite dose schedule, compare with a long finite one.
    exceptions = rows[rows.ID.isin(case["exceptions"]["ids"])]
    expected = [
        value for _, scenario in exceptions.groupby("ID", sort=False) for value in simulate_long_schedules(scenario)
    ]
    np.testing.assert_allclose(actual[sampled.ID.isin(exceptions.ID)], expected, rtol=1e-6)


def simulate_long_schedules(scenario, k=1.1 / 20):
    """Yield sums of exponentials over the central compartment's doses, with 100 earlier ones for each steady state."""
    schedules = []
    for row in scenario.itertuples():
        if row.EVID == 0:
            yield 50 * sum(compute_remaining_amount(row.TIME - starts, *size, k).sum() for starts, *size in schedules)
        else:
            assert (row.CMT, row.EVID) == (2, 1) and row.SS
            starts = row.TIME + row.LAGT + row.II * np.arange(-100, row.ADDL + 1)
            schedules = [*schedules * (row.SS == 2), (starts, row.AMT * row.BIOAV, row.RATE)]


def compute_remaining_amount(ages, amount, rate, k):
    ages = ages[ages >= 0]
    if not rate:
        return amount * np.exp(-k * ages)
    return rate / k * (np.exp(-k * np.maximum(ages - amount / rate, 0)) - np.exp(-k * ages))


def test_phenobarbital_matches_nonmem(shared_directory):
    @mo.model
    def pheno(WGT, APGR, t1=0.00469555, t2=0.984258, t3=0.15892):
        return mo.pk(cl=t1 * WGT, v=t2 * WGT * mo.where(APGR < 5, 1 + t3, 1))

    nonmem = pd.read_csv(shared_directory / "wild/results/nm_pheno_focei.tab", sep=r"\s+", skiprows=1)
    actual = mo.predict(pheno, shared_directory / "wild/nm_pheno.dta")["PRED"]
    np.testing.assert_allclose(actual, nonmem.PRED[nonmem.AMT == 0], rtol=6e-5)
