"""Closed forms against the matrix exponential, for typical, extreme and equal rate constants."""

import numpy as np
import pytest
from kernels.dosing_helpers import build_dataset, integrate_with_scipy, make_dose, make_samples, predict_rows, run_draws
from scipy.linalg import expm
from scipy.special import gammainc

import monro as mo
from monro.kernels.ode_structure import analyse_ode_system

TIMES = [0.01, 0.5, 2, 7, 23]
# Each flow is (source, target, rate index); the target None is elimination.
TOPOLOGIES = {
    "oral": [(0, 1, 0), (1, None, 1)],
    "oral, two compartments": [(0, 1, 0), (1, None, 1), (1, 2, 2), (2, 1, 3)],
    "oral, three compartments": [(0, 1, 0), (1, None, 1), (1, 2, 2), (2, 1, 3), (1, 3, 4), (3, 1, 5)],
    "a metabolite and urine": [(0, 1, 0), (1, 0, 1), (0, 2, 2), (2, 3, 3), (3, 2, 4), (2, 4, 5)],
    "a cycle, with complex modes": [(0, 1, 0), (1, 2, 1), (2, 0, 2), (2, None, 3)],
    "a chain with one rate": [(0, 1, 0), (1, 2, 0), (2, 3, 0), (3, 4, 0), (4, None, 1)],
    "a long chain into two compartments": [*((i, i + 1, 0) for i in range(9)), (9, None, 1), (9, 10, 2), (10, 9, 3)],
    "a chain with distinct rates": [*((i, i + 1, i) for i in range(5)), (5, None, 5)],
    "nine organs": [(0, None, 0), *((a, b, (a + 2 * b) % 6) for i in range(1, 9) for a, b in ((0, i), (i, 0)))],
}
ONE = mo.Positive(1)


def count_states(flows):
    return 1 + max(max(source, target or 0) for source, target, _ in flows)


def build_model(flows):
    @mo.model
    def model(k0=ONE, k1=ONE, k2=ONE, k3=ONE, k4=ONE, k5=ONE):
        rates, states = (k0, k1, k2, k3, k4, k5), [mo.state() for _ in range(count_states(flows))]
        derivatives = dict.fromkeys(states, 0)
        for source, target, rate in flows:
            derivatives[states[source]] -= rates[rate] * states[source]
            if target is not None:
                derivatives[states[target]] += rates[rate] * states[source]
        mo.ode(derivatives)
        return dict(enumerate(states, 1)) | {"unused": sum(rates)}

    return model


def build_rate_matrix(flows, rates):
    """Return the rate matrix, with an additional constant state that is infused into the first."""
    matrix = np.zeros((count_states(flows) + 1,) * 2)
    matrix[0, -1] = 1
    for source, target, rate in flows:
        matrix[source, source] -= rates[rate]
        if target is not None:
            matrix[target, source] += rates[rate]
    return matrix


def draw_rate_constants():
    rng = np.random.default_rng(4)
    nearly_equal = 0.5 + np.outer(10.0 ** -np.arange(1, 13, 0.5), rng.normal(size=6))
    some_equal = rng.choice([0.2, 0.5, 1.0], (32, 6))
    return np.vstack([np.exp(rng.normal(-1, 1, (32, 6))), np.exp(rng.normal(-1, 3, (96, 6))), nearly_equal, some_equal])


@pytest.mark.parametrize("flows", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_every_topology_matches_matrix_exponential(flows):
    state_count, model, rates = count_states(flows), build_model(flows), draw_rate_constants()
    assert not analyse_ode_system(model.dynamics).integrated_states
    sample_rows = [row for time in TIMES for i in range(state_count) for row in make_samples(time, DVID=i + 1)]
    regimens = [[make_dose(0)], [make_dose(0, 240, RATE=10)], [make_dose(0, SS=1, II=24)]]
    data = build_dataset(
        *([row | {"ID": subject} for row in rows + sample_rows] for subject, rows in enumerate(regimens))
    )
    output = run_draws(model, data, **{f"k{i}": rates[:, i] for i in range(6)})
    assert not output.failed.any()
    identity, source_states = np.eye(state_count + 1), sorted({source for source, _, _ in flows})
    for actual, lane_rates in zip(output.recorded[:, 0].T, rates, strict=True):
        matrix, steady = build_rate_matrix(flows, lane_rates), np.zeros(state_count + 1)
        cycle = (identity - expm(24 * matrix))[np.ix_(source_states, source_states)]
        steady[source_states] = np.linalg.solve(cycle, 100 * identity[0, source_states])
        starts = (100 * identity[0], 10 * identity[-1], steady)
        expected = np.array([[(expm(time * matrix) @ start)[:state_count] for time in TIMES] for start in starts])
        actual = actual.reshape(expected.shape)
        np.testing.assert_allclose(actual[:2], expected[:2], rtol=1e-7, atol=1e-9)
        # The condition number of a steady state grows with the accumulation ratio.
        np.testing.assert_allclose(actual[2], expected[2], rtol=1e-8 * max(steady.sum() / 100, 10), atol=1e-9)


@pytest.mark.parametrize("third_compartment", [{}, {"q2": 3.0, "vp2": 50.0}])
def test_instant_exchange_merges_two_compartments(third_compartment):
    @mo.model
    def model(cl=mo.Positive(2), v=mo.Positive(20), q=ONE):
        return mo.pk(ka=1.0, cl=cl, v=v, q=q, vp=7.0, **third_compartment)

    q2, data = third_compartment.get("q2", 0), build_dataset(make_dose(0), make_samples(*TIMES))
    matrix = np.array([[-1, 0, 0], [1, -(2 + q2) / 27, q2 / 50], [0, q2 / 27, -q2 / 50]])
    expected = np.array([100 * expm(time * matrix)[1, 0] / 27 for time in TIMES])
    actual = run_draws(model, data, q=np.geomspace(1e14, 1e80, 8)).recorded[:, 0]
    np.testing.assert_allclose(actual / expected[:, None], 1, rtol=1e-9)


def test_exchange_too_fast_for_the_matrix_exponential_fails_before_it_is_inaccurate():
    flows = [(0, None, 0), (0, 1, 1), (1, 0, 1), (0, 2, 2), (2, 0, 3), (0, 3, 4), (3, 0, 5)]
    rates = {"k0": 0.1, "k1": np.geomspace(1e6, 1e13, 32), "k2": 0.3, "k3": 0.1, "k4": 0.2, "k5": 0.02}
    output = run_draws(build_model(flows), build_dataset(make_dose(0), make_samples(24, DVID=1)), **rates)
    merged = np.array([[-0.3, 0.1, 0.02], [0.15, -0.1, 0], [0.1, 0, -0.02]])
    is_solved = ~output.failed.ravel().astype(bool)
    assert is_solved[rates["k1"] < 1e9].all()
    np.testing.assert_allclose(output.recorded[0, 0, is_solved], 50 * expm(24 * merged)[0, 0], rtol=1e-4)


def build_chain_model(transit_count, compute_elimination, rate_step=0.0):
    """Return a model of the last state of a chain. Transfer i has the rate ktr * (1 + i * rate_step)."""

    @mo.model
    def model(ktr=ONE):
        states = [mo.state() for _ in range(transit_count + 1)]
        transfers = [ktr * (1 + i * rate_step) * state for i, state in enumerate(states[:-1])]
        flows = [0, *transfers, compute_elimination(states[-1])]
        mo.ode({state: flows[i] - flows[i + 1] for i, state in enumerate(states)})
        return states[-1]

    return model


@pytest.mark.parametrize("transit_count", [4, 40])
def test_chain_has_small_relative_error_from_first_arrival_to_washout(transit_count):
    times, rates = np.array([0.01, 0.3, 2, 9, 50, 400])[:, None], np.geomspace(0.3, 3000, 32)
    data = build_dataset(make_dose(0), make_samples(*times.ravel()))
    actual = run_draws(build_chain_model(transit_count, lambda x: 0.2 * x), data, ktr=rates).recorded[:, 0]
    arrived = (rates / (rates - 0.2)) ** transit_count * gammainc(transit_count, (rates - 0.2) * times)
    np.testing.assert_allclose(actual, 100 * np.exp(-0.2 * times) * arrived, rtol=1e-8)


def test_oscillator_has_no_cancellation_over_many_periods():
    @mo.model
    def model(k=ONE):
        position, velocity = mo.state(initial=1), mo.state()
        mo.ode({position: velocity, velocity: -k * k * position})
        return position

    times, rates = np.array([0, 0.1, 3, 40, 90])[:, None], np.array([0.1, 1, 2])
    actual = run_draws(model, build_dataset(make_samples(*times.ravel())), k=rates).recorded[:, 0]
    np.testing.assert_allclose(actual, np.cos(rates * times), atol=1e-11)


@pytest.mark.parametrize(("rate_step", "duration"), [(0, 0), (0, 3), (0.1, 0)])
def test_chain_stays_exact_when_it_forces_saturable_elimination(rate_step, duration):
    model, rates = build_chain_model(10, lambda x: 9 * x / (5 + x), rate_step), np.array([0.5, 6, 200])
    assert analyse_ode_system(model.dynamics).integrated_states == (10,)
    dose, times = make_dose(0, RATE=duration and 100 / duration, ADDL=2, II=12), [0.5, 2, 7, 23, 25, 40]
    actual = run_draws(model, build_dataset(dose, make_samples(*times)), ktr=rates).recorded[:, 0]
    for lane, rate in enumerate(rates):

        def compute_derivatives(t, y, rate=rate):
            return -np.diff([0, *(rate * (1 + rate_step * np.arange(10)) * y[:-1]), 9 * y[-1] / (5 + y[-1])])

        doses = [(time, 0, 100, duration) for time in (0, 12, 24)]
        expected = integrate_with_scipy(compute_derivatives, np.zeros(11), doses, times, "LSODA")[:, -1]
        np.testing.assert_allclose(actual[:, lane], expected, rtol=1e-7, atol=1e-10)


def test_pk_compartment_numbers_match_nonmem():
    @mo.model
    def model(ka=1.1, cl=2, v=10, q=3, vp=25, q2=0.5, vp2=80):
        return mo.pk(ka=ka, cl=cl, v=v, q=q, vp=vp, q2=q2, vp2=vp2)

    matrix = build_rate_matrix(TOPOLOGIES["oral, three compartments"], [1.1, 0.2, 0.3, 3 / 25, 0.05, 0.5 / 80])
    for number in range(4):
        expected = [10 * expm(time * matrix)[1, number] for time in TIMES]
        np.testing.assert_allclose(
            predict_rows(model, make_dose(0, CMT=number + 1), make_samples(*TIMES)), expected, rtol=1e-9
        )


def test_compartments_with_zero_clearance_have_no_effect():
    @mo.model
    def model(q=mo.Real(0), q2=mo.Real(0)):
        return mo.pk(cl=1, v=10, q=q, vp=20, q2=q2, vp2=20)

    expected = 10 * np.exp(-0.1 * np.array(TIMES)) / (1 - np.exp(-2.4))
    np.testing.assert_allclose(
        predict_rows(model, make_dose(0, SS=1, II=24), make_samples(*TIMES)), expected, rtol=1e-12
    )


def test_empty_compartment_is_exactly_zero():
    rates = {f"k{i}": draw_rate_constants()[:, i] for i in range(6)}
    data = build_dataset(make_dose(0, 320), make_samples(0, DVID=2), make_samples(0, DVID=3))
    assert not run_draws(build_model(TOPOLOGIES["oral, two compartments"]), data, **rates).recorded.any()


def test_production_and_auc_are_exact_and_steady_state_excludes_auc():
    @mo.model
    def model(production=2, k=0.1):
        body = mo.state(initial=production / k)
        mo.ode({body: production - k * body})
        return {1: body, 2: mo.integral(body)}

    peak = 100 / (1 - np.exp(-1.2))
    actual = predict_rows(
        model, make_samples(0, DVID=1), make_dose(3, SS=1, II=12), make_samples(8, DVID=1), make_samples(8, DVID=2)
    )
    np.testing.assert_allclose(actual, [20, 20 + peak * np.exp(-0.5), 160 + 10 * peak * (1 - np.exp(-0.5))], rtol=1e-12)


@pytest.mark.parametrize("closed_form", [True, False])
def test_steady_state_preserves_states_unconnected_to_doses(closed_form):
    @mo.model
    def model(k=0.1):
        body, tumour, source = mo.state(), mo.state(initial=3), mo.state(initial=2)
        mo.ode({body: source - k * body, tumour: 0.05 * tumour, source: 0}, closed_form=closed_form)
        return {1: body, 2: tumour}

    actual = predict_rows(
        model, make_samples(0, DVID=2), make_dose(3, SS=1, II=12), make_samples(8, DVID=1), make_samples(8, DVID=2)
    )
    np.testing.assert_allclose(actual, [3, 20 + 100 * np.exp(-0.5) / (1 - np.exp(-1.2)), 3 * np.exp(0.4)], rtol=1e-7)


def test_condition_on_amount_is_not_classified_as_linear():
    @mo.model
    def model(k=0.1):
        body = mo.state()
        mo.ode({body: -mo.where(body > 50, 2 * k, k) * body})
        return body

    assert predict_rows(model, make_dose(0), make_samples(10)) == pytest.approx(
        50 * np.exp(-0.1 * (10 - np.log(2) / 0.2)), rel=1e-6
    )


def test_linear_states_force_integrated_effect_also_with_equal_rates():
    @mo.model
    def model(ka=ONE, kout=ONE):
        conc, effect = mo.pk(ka=ka, cl=2, v=10), mo.state(initial=5)
        mo.ode({effect: 5 * kout * (1 - conc**1.5 / (8 + conc**1.5)) - kout * effect})
        return effect

    assert analyse_ode_system(model.dynamics).integrated_states == (2,)
    ka, kout = np.array([1.5, 0.2, 0.2000001, 0.2, 30]), np.array([0.3, 0.3, 0.3, 900, 900])
    actual = run_draws(
        model, build_dataset(make_dose(0), make_dose(0, RATE=20), make_samples(*TIMES)), ka=ka, kout=kout
    ).recorded[:, 0]
    for lane_rates, (a, k) in enumerate(zip(ka, kout, strict=True)):

        def compute_derivatives(t, y, a=a, k=k):
            power = abs(y[1] / 10) ** 1.5
            return np.array([-a * y[0], a * y[0] - 0.2 * y[1], 5 * k * (1 - power / (8 + power)) - k * y[2]])

        expected = integrate_with_scipy(
            compute_derivatives, [0, 0, 5], [(0, 0, 100, 0), (0, 0, 100, 5)], TIMES, "LSODA"
        )[:, 2]
        np.testing.assert_allclose(actual[:, lane_rates], expected, rtol=1e-7)


def test_amounts_are_preserved_when_covariate_changes():
    @mo.model
    def model(CLEAR, ka=ONE):
        return mo.pk(ka=ka, cl=CLEAR, v=10)

    flows = TOPOLOGIES["oral"]
    data = build_dataset(make_dose(0, CLEAR=1), {"TIME": 2, "EVID": 2, "CLEAR": 5}, make_samples(5, CLEAR=3))
    expected = [
        10 * (expm(3 * build_rate_matrix(flows, [a, 0.5])) @ expm(2 * build_rate_matrix(flows, [a, 0.1])))[1, 0]
        for a in (0.1, 0.5, 2)
    ]
    np.testing.assert_allclose(run_draws(model, data, ka=[0.1, 0.5, 2]).recorded.ravel(), expected, rtol=1e-12)
