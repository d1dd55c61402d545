"""Fits of models with carried variables, switched compartments and event times, against quadrature by hand."""

import numpy as np
import pytest
from oracles import (
    assert_matches,
    find_exact_fit,
    integrate_deviance,
    log_normal_density,
    make_normal_grid,
    make_table,
)
from scipy import special

import monro as mo

NODES, LOG_WEIGHTS = make_normal_grid(81)
Z = NODES[:, None, None]


def fit_model(model, data, **options):
    return mo.fit(model, data, threads=1, progress=False, **options)


def simulate_study(model, design):
    """Return a simulated data set, and its DV as (subjects, observations)."""
    data = mo.simulate(model, design, seed=3, threads=1).dataset()
    return data, data.dv[data.observed].reshape(len(data.ids), -1)


def check_fit(model, data, compute_log_densities, route, **options):
    """Compare the fit with the exact maximum, and that with the values which the data were simulated at."""
    exact = find_exact_fit(lambda *x: integrate_deviance(compute_log_densities(*x), LOG_WEIGHTS), model.starts)
    fit = fit_model(model, data, **options)
    assert fit.route == route
    assert_matches(fit, exact)
    assert all(abs(exact.values[name] - value) < 3 * exact.errors[name] for name, value in model.starts.items())
    return fit


def shift_rows(y, initial):
    return np.column_stack([np.full(len(y), initial), y[:, :-1]])


@mo.model
def markov(DV, base=mo.Normal(-1.0, 0.8), persistence=mo.Real(2.0)):
    return mo.observe.Bernoulli(logit=base + persistence * mo.previous(DV, initial=0))


def test_markov_model_is_fitted_by_quadrature_and_survives_saving(tmp_path):
    data, y = simulate_study(markov, make_table(np.zeros((80, 10)), np.arange(10)))

    def compute_log_densities(base, persistence, sd):
        return special.log_expit((2 * y - 1) * (base + sd * Z + persistence * shift_rows(y, 0)))

    fit = check_fit(markov, data, compute_log_densities, "quadrature")
    fit.save(tmp_path / "markov.monro")
    assert mo.load(tmp_path / "markov.monro").model.structure() == markov.structure()


def test_linear_model_in_previous_and_baseline_values_has_a_closed_form():
    @mo.model
    def model(DV, WT, level=mo.Normal(2.0, 0.5), memory=mo.Real(0.5), slope=mo.Real(0.3), a=mo.Positive(1)):
        return mo.observe.Normal(level + memory * mo.previous(DV, 4) + slope * (WT - mo.baseline(WT)), sd=a)

    weights = np.random.default_rng(0).normal(70, 3, (40, 6))
    data, y = simulate_study(model, make_table(np.zeros((40, 6)), np.arange(6), WT=weights))

    def compute_log_densities(level, memory, slope, a, sd):
        return log_normal_density(y, level + sd * Z + memory * shift_rows(y, 4) + slope * (weights - weights[:, :1]), a)

    check_fit(model, data, compute_log_densities, "closed form")


def test_rate_that_depends_on_the_previous_amount():
    @mo.model
    def model(k=mo.LogNormal(0.1, 0.3), induction=mo.Positive(0.02), b=mo.Positive(0.1)):
        body = mo.state()
        mo.ode({body: -k * (1 + induction * mo.previous(body, initial=0)) * body})
        return mo.observe.LogNormal(body, sd=b)

    times = np.array([1, 2, 4, 7, 12])
    data, y = simulate_study(model, make_table(np.ones((30, 5)), times, dose=100))

    def compute_log_densities(k, induction, b, sd):
        amounts = [np.full(Z.shape, 100.0)]
        for duration in np.diff(times, prepend=0):
            amounts.append(amounts[-1] * np.exp(-k * np.exp(sd * Z) * (1 + induction * amounts[-1]) * duration))
        return log_normal_density(np.log(y), np.log(np.concatenate(amounts[1:], axis=2)), b) - np.log(y)

    check_fit(model, data, compute_log_densities, "focei", method="focei", check_exact=False)


def test_urine_collections_with_a_change_of_clearance_at_an_estimated_time():
    @mo.model
    def model(k=mo.LogNormal(0.1, 0.2), onset=mo.Positive(5), fraction=mo.Fraction(0.4), b=mo.Positive(0.2)):
        body, urine = mo.state(), mo.state(off=True)
        loss = k * (1 + mo.after(onset)) * body
        mo.ode({body: -loss, urine: fraction * loss})
        return mo.observe.LogNormal(urine, sd=b)

    starts, ends = np.array([0, 3, 8, 12]), np.array([3, 7, 12, 20])
    rows = [(0, 1, 100, 1)] + [x for a, b in zip(starts, ends, strict=True) for x in [(a, 2, 0, 2), (b, 0, 0, -2)]]
    design = dict(zip(["TIME", "EVID", "AMT", "CMT"], np.tile(rows, (30, 1)).T, strict=True))
    data, y = simulate_study(model, design | {"ID": np.repeat(np.arange(30), len(rows))})

    def compute_log_densities(k, onset, fraction, b, sd):
        first, last = (100 * np.exp(-k * np.exp(sd * Z) * (t + np.maximum(t - onset, 0))) for t in (starts, ends))
        return log_normal_density(np.log(y), np.log(fraction * (first - last)), b) - np.log(y)

    check_fit(model, data, compute_log_densities, "saem")


def test_additive_steady_state_with_a_baseline_matches_quadrature():
    @mo.model
    def endogenous(k=mo.LogNormal(0.2, 0.3), base=mo.Positive(30), b=mo.Positive(0.2)):
        body = mo.state(initial=base)
        mo.ode({body: k * (base - body)})
        return mo.observe.LogNormal(body, sd=b)

    times = np.array([9, 12, 23])
    rows = {"TIME": [0, 8, *times], "AMT": [100, 50, 0, 0, 0], "SS": [1, 2, 0, 0, 0], "II": [24, 24, 0, 0, 0]}
    design = {"ID": np.repeat(np.arange(30), 5)} | {name: values * 30 for name, values in rows.items()}
    data, y = simulate_study(endogenous, design)

    def compute_log_densities(k, base, b, sd):
        rates = k * np.exp(sd * Z)
        amounts = base + (100 * np.exp(-rates * times) + 50 * np.exp(-rates * (times - 8))) / -np.expm1(-24 * rates)
        return log_normal_density(np.log(y), np.log(amounts), b) - np.log(y)

    check_fit(endogenous, data, compute_log_densities, "saem")


def test_linearly_interpolated_rate_matches_quadrature():
    @mo.model
    def renal(GFR=mo.Covariate(interpolation="linear"), k=mo.LogNormal(0.1, 0.3), b=mo.Positive(0.2)):
        return mo.observe.LogNormal(mo.pk(cl=k * GFR, v=1), sd=b)

    times = np.array([2, 5, 10])
    rows = {"TIME": [0, *times], "AMT": [100, 0, 0, 0], "GFR": [0.5, None, None, 1.5]}
    data, y = simulate_study(renal, {"ID": np.repeat(np.arange(30), 4)} | {name: x * 30 for name, x in rows.items()})

    def compute_log_densities(k, b, sd):
        log_amounts = np.log(100) - k * np.exp(sd * Z) * (0.5 * times + 0.05 * times**2)
        return log_normal_density(np.log(y), log_amounts, b) - np.log(y)

    fit = check_fit(renal, data, compute_log_densities, "saem")
    with pytest.raises(mo.ModelError, match=r"Give fit\.fitted_model"):
        mo.predict(fit, data)
