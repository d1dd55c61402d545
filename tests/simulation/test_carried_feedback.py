"""Simulations and forecasts in which carried variables follow the simulated observations."""

import numpy as np
import pandas as pd
import pytest
from oracles import make_table
from scipy import stats

import monro as mo
from monro.population.diagnostics.individual_profiles import compute_individual_profiles


@mo.model
def chain(DV, stay=mo.Fraction(0.9), start=mo.Fraction(0.2)):
    return mo.observe.Bernoulli(mo.where(mo.previous(DV, initial=0) == 1, stay, start))


@mo.model
def titration(DV, k=mo.LogNormal(0.1, 0.3), b=mo.Positive(0.2)):
    body = mo.state(bioavailability=mo.where(mo.previous(DV, initial=0) > 50, 0.5, 1))
    mo.ode({body: -k * body})
    return mo.observe.LogNormal(body, sd=b)


def test_dose_follows_the_last_simulated_and_censored_concentration():
    design = mo.regimen(dose=100, every=8, doses=4, times=[7, 15, 23, 31], subjects=5)
    simulation = mo.simulate(titration, design, replicates=40, lloq=45, threads=1)
    rates, dv = simulation.individuals["k"].to_numpy(), simulation.dv.reshape(-1, 4)
    amounts = np.zeros(len(rates))
    for visit, predictions in enumerate(simulation.ipred.reshape(-1, 4).T):
        dose = np.where(dv[:, visit - 1] > 50, 50, 100) if visit else 100
        amounts = (amounts * np.exp(-rates) + dose) * np.exp(-7 * rates)
        np.testing.assert_allclose(predictions, amounts, rtol=1e-10)


def test_update_sees_the_limit_of_a_censored_value():
    model = mo.model(lambda DV, a=mo.Positive(1): mo.observe.Normal(mo.previous(DV, initial=0), sd=a))
    simulation = mo.simulate(model, make_table(np.zeros((3000, 2)), [0, 1]), lloq=0.5, threads=1)
    np.testing.assert_array_equal(simulation.ipred[0, 1::2], np.maximum(simulation.dv[0, ::2], 0.5))


def test_forecast_continues_the_chain_from_the_last_observation():
    @mo.model
    def walk(DV, a=mo.Positive(1)):
        return mo.observe.Normal(mo.previous(DV, initial=0), sd=a)

    table = mo.forecast(walk, {"ID": [1, 1], "TIME": [0, 2], "DV": [3, 5]}, times=[1, 2, 3, 4, 5], draws=4000)
    np.testing.assert_allclose(table["IPRED"], [0, 3, 3, 5, 5, 5], atol=0.1)
    np.testing.assert_allclose(table["DV_HIGH"][3:], 5 + stats.norm.ppf(0.95) * np.sqrt([1, 2, 3]), atol=0.15)


def test_predictive_check_and_profiles_follow_the_right_observations():
    data = mo.simulate(chain, make_table(np.zeros((60, 6)), np.arange(6)), threads=1).dataset()
    diagnosis = mo.diagnose(mo.evaluate(chain, data, threads=1), replicates=100, threads=1)
    expected = 2 / 3 * (1 - 0.7 ** np.arange(1, 7))
    np.testing.assert_allclose(diagnosis.simulation.dv.reshape(-1, 6).mean(axis=0), expected, atol=0.025)
    y = data.dv.reshape(-1, 6)
    np.testing.assert_allclose(diagnosis.pred.reshape(-1, 6)[:, 1:], np.where(y[:, :-1], 0.9, 0.2))
    subject = np.ptp(y[:, :-1], axis=1).argmax()
    profile = compute_individual_profiles(diagnosis, np.array([subject]), 0)
    is_between = profile.time % 1 > 0
    expected = np.where(y[subject, profile.time[is_between].astype(int)], 0.9, 0.2)
    np.testing.assert_allclose(profile.ipred[is_between], expected)


def test_hazard_follows_the_simulated_marker_and_an_interpolated_covariate():
    @mo.model
    def model(DV, X=mo.Covariate(interpolation="linear"), rate=mo.Positive(0.5)):
        hazard = rate * X * mo.previous(DV, initial=0, endpoint="marker")
        return {"marker": mo.observe.Bernoulli(0.5), "event": mo.observe.Event(hazard)}

    design = pd.DataFrame({"TIME": [0, 4], "DVID": ["marker", "event"], "X": [0, 4]})
    design = pd.concat([design.assign(ID=subject) for subject in range(400)])
    records = mo.simulate(model, design, threads=1).records().query("MDV == 0")
    has_marker, events = records["DV"].to_numpy()[::2] == 1, records[1::2]
    assert not events["DV"][~has_marker].any()
    assert stats.kstest(events["TIME"][has_marker], stats.weibull_min(2, scale=2).cdf).pvalue > 0.01
    np.testing.assert_allclose(events["X"], events["TIME"])


def test_count_of_earlier_events_cannot_be_simulated():
    model = mo.model(lambda DV, h=mo.Positive(1): mo.observe.Event(h * (1 + mo.previous(DV, 0)), repeated=True))
    with pytest.raises(mo.ModelError, match="counts at fixed visits"):
        mo.simulate(model, {"ID": [1], "TIME": [1]})


@pytest.mark.parametrize("on", ["rows", "observations"])
def test_update_on_the_rows_of_repeated_events_cannot_be_simulated(on):
    model = mo.model(lambda TIME: mo.observe.Event(1 + TIME - mo.previous(TIME, 0, on=on), repeated=True))
    with pytest.raises(mo.ModelError, match="updated on the rows of an event endpoint"):
        mo.simulate(model, {"ID": [1], "TIME": [1]})


@pytest.mark.parametrize("interpolation", ["linear", "next"])
def test_simulated_events_have_the_hazard_that_their_data_set_gives(interpolation):
    @mo.model
    def model(X=mo.Covariate(interpolation=interpolation), rate=mo.Positive(0.5)):
        return mo.observe.Event(rate * X * (1 - mo.previous(1, 0, on="observations")), terminal=True)

    design = {"ID": np.repeat(np.arange(200), 2), "TIME": [0, 4] * 200, "X": [0, 2] * 200}
    data = mo.simulate(model, design, threads=1).dataset()
    times, has_event = data.time[data.observed], data.dv[data.observed]
    hazards, integrals = (times / 4, times**2 / 8) if interpolation == "linear" else (np.ones(200), times)
    expected = -2 * (has_event * np.log(hazards) - integrals).sum()
    assert mo.evaluate(model, data, threads=1).minus_2_log_likelihood == pytest.approx(expected, abs=1e-3)
    assert abs(has_event.sum() - integrals.sum()) < 3 * np.sqrt(integrals.sum())
