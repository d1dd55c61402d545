"""Valid but unusual models get the exact answer, and those that an observation model cannot represent are rejected."""

import numpy as np
import pytest
from oracles import (
    assert_matches,
    compute_linear_deviance,
    find_exact_fit,
    integrate_deviance,
    make_normal_grid,
    make_table,
)
from scipy import special

import monro as mo
from monro.errors import DataError, ModelError

TIMES = np.arange(5.0)


def test_crossed_cutpoints_do_not_increase_the_likelihood():
    @mo.model
    def scores(TIME, e=mo.Normal(0, fixed=True), b=mo.Real(0), c1=mo.Real(-1), c2=mo.Real(0), c3=mo.Real(1)):
        return mo.observe.Ordered(e + b * TIME, [c1, c2, c3], levels=[0, 1, 1.5, 2])

    rng = np.random.default_rng(6)
    y = np.digitize(0.3 * TIMES + rng.normal(size=(80, 1)) + rng.logistic(size=(80, 5)), [-1, 1])
    z, log_weights = make_normal_grid(81)

    def compute_deviance(b, c1, c2, sd):
        edges, x = np.array([-np.inf, c1, c2, np.inf]), b * TIMES + sd * z[:, None, None]
        return integrate_deviance(np.log(special.expit(edges[y + 1] - x) - special.expit(edges[y] - x)), log_weights)

    crossed = mo.evaluate(scores, make_table(y, TIMES), at={"b": 0.3, "c1": -1, "c2": 1, "c3": 0, "sd(e)": 1})
    assert crossed.minus_2_log_likelihood == pytest.approx(compute_deviance(0.3, -1, 1, 1), abs=0.5)


@pytest.mark.parametrize(("trials", "message"), [(5.5, "line 2.*column N holds 5.5"), (5, "line 5.*holds 7.*column N")])
def test_column_of_trials_is_validated(trials, message):
    @mo.model
    def successes(N, b=mo.Normal(0)):
        return mo.observe.Binomial(logit=b, trials=N)

    with pytest.raises(DataError, match=message):
        mo.fit(successes, make_table(np.array([[1, 2], [3, 7.0]]), TIMES[:2], N=trials))


def simulate_event_data(is_time_varying):
    rng = np.random.default_rng(0)
    event_times, x = rng.exponential(10, (100, 1)), rng.integers(0, 2, (100, 3)) * 1.0
    times, dv = event_times * [0, 0.5, 1], np.tile([0.0, 0, 1], (100, 1))
    x = x if is_time_varying else np.repeat(x[:, :1], 3, axis=1)

    def compute_deviance(rate, b):
        hazard = rate * np.exp(b * x)
        return -2 * (np.log(hazard[:, 2]).sum() - (hazard[:, :2] * np.diff(times)).sum())

    return make_table(dv, times, X=x), find_exact_fit(compute_deviance, {"rate": 0.1, "b": 0.1})


def test_time_varying_covariate_requires_the_hazard_argument():
    @mo.model
    def cumulative(TIME, X, rate=mo.Positive(1), b=mo.Real(0)):
        return mo.observe.Event(cumulative=rate * mo.exp(b * X) * TIME)

    @mo.model
    def hazard(X, rate=mo.Positive(1), b=mo.Real(0)):
        return mo.observe.Event(rate * mo.exp(b * X))

    data, exact = simulate_event_data(is_time_varying=False)
    assert_matches(mo.fit(cumulative, data), exact)
    data, exact = simulate_event_data(is_time_varying=True)
    assert_matches(mo.fit(hazard, data), exact)
    with pytest.raises(DataError, match=r"line \d+.*column X changes.*hazard="):
        mo.fit(cumulative, data)


def test_cumulative_hazard_rejects_states_and_occasion_effects():
    def build_event_with_state(TIME, h=mo.Positive(1)):
        return mo.observe.Event(cumulative=h * TIME + mo.pk(cl=1, v=1))

    def build_event_with_occasions(TIME, h=mo.LogNormal(1, between={"OCC": 0.3})):
        return mo.observe.Event(cumulative=h * TIME, repeated=True)

    for function in (build_event_with_state, build_event_with_occasions):
        with pytest.raises(ModelError, match="ive hazard="):
            mo.model(function)


@mo.model(correlated={("b0", "b1", "b2"): 0.2})
def curve(TIME, b0=mo.Normal(5, between={"OCC": 1}), b1=mo.Normal(1), b2=mo.Normal(0), a=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * TIME + b2 * TIME**2, sd=a)


def test_sd_fixed_at_zero_removes_its_random_effect():
    reduced = curve.fixing({"corr(b2,b0)": 0.1, "sd( b1 )": 0})
    assert {name: x for name, x in reduced.starts.items() if "corr" in name} == {"corr(b0,b2)": 0.1}
    assert reduced.fixed == {"corr(b0,b2)"}

    rng = np.random.default_rng(1)
    y = 10 + rng.normal(size=(30, 1)) + TIMES + rng.normal(size=(30, 5))
    fit = mo.fit(curve.fixing({"sd(b1)": 0, "sd(b2)": 0, "sd(b0|OCC)": 0, "b2": 0}), make_table(y, TIMES))
    exact = find_exact_fit(
        lambda b0, b1, a, sd: compute_linear_deviance(y, b0 + b1 * TIMES, sd**2 + a**2 * np.eye(5)),
        {"b0": 10, "b1": 1, "a": 1, "sd(b0)": 1},
    )
    assert_matches(fit, exact)
    assert len(fit.free) == 4


def test_sd_set_to_zero_in_a_simulation_and_a_forecast():
    at = {"sd(b0)": 0, "sd(b0|OCC)": 0}
    data = make_table(np.full((50, 2), 7.0), [0, 2], OCC=1)
    predictions = mo.simulate(curve, data, at=at).ipred.reshape(50, 2)
    assert predictions[:, 0] == pytest.approx(5) and predictions[:, 1].std() > 2
    forecast = mo.forecast(curve, data, at=at, draws=200)
    assert forecast.IPRED[forecast.TIME == 0].to_numpy() == pytest.approx(5)
