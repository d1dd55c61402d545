"""Transit absorption in closed form, against mpmath's confluent hypergeometric function and the ODE solver."""

import mpmath as mp
import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset, make_dose, make_samples, predict_rows, run_draws
from kernels.test_derivatives import check_predictions

import monro as mo
from monro.kernels import EventTable

TIMES = (0.001, 0.3, 1, 1.9, 2.2, 4, 9, 30)


@mo.model
def oral(ka=mo.Real(1.5), k=mo.Real(0.3), n=mo.Real(3), mtt=mo.Real(2)):
    return mo.pk(ka=ka, cl=k, v=1, transit=n, mtt=mtt)


def solve_oral(time, ka, k, n, mtt):
    def convolve(decay_rate):
        x = (n + 1) / mtt * time
        return x ** (n + 1) * mp.exp(-x) * mp.hyp1f1(1, n + 2, x - decay_rate * time) / mp.gamma(n + 2)

    return 100 * ka * (-mp.diff(convolve, k) if ka == k else (convolve(k) - convolve(ka)) / (ka - k))


def test_predictions_match_mpmath_in_every_expansion_and_lanes_are_independent():
    # These include ka equal to k, to the transit rate, and far above both.
    grid = np.meshgrid([0.3, 0.30001, 0.05, 2, 9, 400], [0, 0.4, 3, 17.5, 900])
    ka, n = (values.ravel() for values in grid)
    data = build_dataset(make_dose(0), make_samples(*TIMES))
    assert not EventTable(oral, data, "samples").uses_ode_solver
    actual = run_draws(oral, data, ka=ka, n=n).recorded[:, 0]
    with mp.workdps(40):
        expected = [
            [float(solve_oral(*map(mp.mpf, (time, x, 0.3, y, 2)))) for x, y in zip(ka, n, strict=True)]
            for time in TIMES
        ]
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)
    order = np.random.default_rng(0).permutation(len(ka))
    np.testing.assert_array_equal(run_draws(oral, data, ka=ka[order], n=n[order]).recorded[:, 0], actual[:, order])


@pytest.mark.parametrize("time", [7, 11.5, 60])
def test_doses_that_end_within_a_step_match_mpmath_and_lanes_are_independent(time):
    # With ka equal to k, the quadrature must resolve a density that is far narrower than the step.
    grid = np.meshgrid([0.3, 0.9, 1e3], [0.6, 40], [0.002, 0.25, 1.1, 9])
    ka, n, mtt = (values.ravel() for values in grid)
    data = build_dataset(make_dose(0, ADDL=2, II=5), make_samples(time))
    actual = run_draws(oral, data, ka=ka, n=n, mtt=mtt).recorded[0, 0]
    with mp.workdps(40):
        expected = [
            float(sum(solve_oral(*map(mp.mpf, (time - start, x, 0.3, y, z))) for start in (0, 5, 10) if time > start))
            for x, y, z in zip(ka, n, mtt, strict=True)
        ]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    order = np.random.default_rng(0).permutation(len(ka))
    permuted = run_draws(oral, data, ka=ka[order], n=n[order], mtt=mtt[order]).recorded[0, 0]
    np.testing.assert_array_equal(permuted, actual[order])


@pytest.mark.parametrize("start", [{}, {"n": 0.3, "ka": 20}, {"ka": 0.3001}, {"ka": 2}])
def test_derivatives_match_mpmath(start):
    check_predictions(oral.starting_at(start), [make_dose(0), make_samples(*TIMES[1:])], solve_oral)


def test_time_advances_in_an_integrated_state_beside_equal_eigenvalues():
    @mo.model
    def model(TIME, k=mo.Real(0.3)):
        depot, central, clock = mo.state(transit=3, mtt=2), mo.state(), mo.state()
        mo.ode({depot: -k * depot, central: k * (depot - central), clock: TIME * mo.exp(-clock)})
        return central + clock

    expected = [float(solve_oral(*map(mp.mpf, (time, 0.3, 0.3, 3, 2)))) + np.log1p(time**2 / 2) for time in (4, 30)]
    np.testing.assert_allclose(predict_rows(model, make_dose(0), make_samples(4, 30)), expected, rtol=1e-7)


def build_integrated_model(reads_depot):
    @mo.model
    def model(ka=mo.Real(20), k=mo.Real(0.3), n=mo.Real(2.5), mtt=mo.Real(2)):
        # The unit of the second state is far from that of the doses.
        depot, central = mo.state(cmt=1, transit=n, mtt=mtt), mo.state(cmt=2)
        mo.ode({depot: -ka * depot, central: 1e6 * ka * depot - k * central}, closed_form=False)
        return depot if reads_depot else 1e-6 * central

    return model


@pytest.mark.parametrize("reads_depot", [False, True])
def test_integrated_depot_meets_the_tolerance_in_whichever_state_is_read(reads_depot):
    def solve_exactly(time, ka, n):
        x = (n + 1) / 2 * time
        depot = 100 * x ** (n + 1) * mp.exp(-x) * mp.hyp1f1(1, n + 2, x - ka * time) / mp.gamma(n + 2)
        return depot if reads_depot else solve_oral(time, ka, 0.3, n, 2)

    ka, n = (values.ravel() for values in np.meshgrid([0.05, 2, 9, 400], [1.5, 6]))
    times = np.array([0.3, 1, 4, 6.1, 7, 12])
    data = build_dataset(make_dose(0, ADDL=1, II=6), make_samples(*times))
    actual = run_draws(build_integrated_model(reads_depot), data, tolerance=1e-6, ka=ka, n=n).recorded[:, 0]
    expected = [
        [
            float(sum(solve_exactly(time - start, *x) for start in (0, 6) if time > start))
            for x in zip(ka, n, strict=True)
        ]
        for time in times
    ]
    np.testing.assert_allclose(actual, expected, rtol=5e-6)


def test_derivatives_of_an_integrated_depot_match_mpmath():
    check_predictions(build_integrated_model(False), [make_dose(0), make_samples(0.3, 2.2, 30)], solve_oral)


def build_feedback_model(closed_form):
    """Two states have transit absorption. With negative `feedback`, the eigenvalues are complex."""

    @mo.model
    def model(WT, feedback=mo.Real(0)):
        a, b, c = mo.state(cmt=1, transit=2.5, mtt=3, lag=0.4), mo.state(cmt=2, transit=0.5, mtt=WT), mo.state(cmt=3)
        mo.ode({a: -a, b: a - 1.3 * b + feedback * c, c: 1.3 * b - (0.2 * WT + 1) * c}, closed_form=closed_form)
        return c

    return model


@pytest.mark.parametrize("feedback", [0.5, -0.9])
def test_overlapping_doses_with_changing_rates_match_the_ode_solver(feedback):
    parts = (
        make_dose(0, CMT=1, SS=1, II=4, ADDL=2, WT=1),
        make_samples(1, 2, WT=1),
        make_dose(2.5, CMT=2, WT=2),
        make_dose(3, CMT=3, RATE=20, WT=2),
        make_samples(3.5, 5, WT=3),
        make_samples(9, 40, WT=1),
    )
    assert not EventTable(build_feedback_model(True), build_dataset(*parts), "samples").uses_ode_solver
    actual, expected = (
        predict_rows(build_feedback_model(closed_form), *parts, start={"feedback": feedback}, tolerance=1e-10)
        for closed_form in (True, False)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-10)
