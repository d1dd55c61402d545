"""Nonlinear models against quadrature, and the failures that users of other programs have reported."""

import numpy as np
import pytest
from oracles import assert_matches, find_exact_fit, integrate_deviance, log_normal_density, make_normal_grid, make_table

import monro as mo

Z, LOG_WEIGHTS = make_normal_grid(241)
Z = Z[:, None, None]
TIMES = np.array([1.0, 4, 12, 24])


def predict_bolus(cl, v, times=TIMES):
    return 100 / v * np.exp(-cl / v * times)


def simulate_observations(seed, subject_count, compute_sd, times=TIMES, omega=0.3):
    rng = np.random.default_rng(seed)
    f = predict_bolus(np.exp(omega * rng.normal(size=(subject_count, 1))), 10, times)
    return f + compute_sd(f) * rng.normal(size=f.shape)


@mo.model
def additive(cl=mo.LogNormal(1), v=mo.Positive(10), a=mo.Positive(1)):
    return mo.observe.Normal(mo.pk(cl=cl, v=v), sd=a)


@mo.model
def proportional(cl=mo.LogNormal(1), v=mo.Positive(10), b=mo.Positive(0.3)):
    conc = mo.pk(cl=cl, v=v)
    return mo.observe.Normal(conc, sd=b * conc)


def find_exact_bolus_fit(y, compute_sd, start, times=TIMES):
    def compute_deviance(cl, v, *sd_parameters):
        f = predict_bolus(cl * np.exp(sd_parameters[-1] * Z), v, times)
        return integrate_deviance(log_normal_density(y, f, compute_sd(f, *sd_parameters[:-1])), LOG_WEIGHTS)

    return find_exact_fit(compute_deviance, {"cl": 1, "v": 10, **start, "sd(cl)": 0.3})


@pytest.mark.parametrize("volume", [3, 30])
def test_parameter_without_random_effect_converges_from_a_poor_start(volume):
    y = simulate_observations(1, 60, lambda f: 0.4)
    exact, fit = (
        find_exact_bolus_fit(y, lambda f, a: a, {"a": 0.4}),
        mo.fit(additive, make_table(y, TIMES, 100), start={"v": volume}),
    )
    assert_matches(fit, exact)
    assert fit.values["v"] == pytest.approx(exact.values["v"], abs=0.1 * exact.errors["v"])
    assert fit.estimates["v"].se == pytest.approx(exact.errors["v"], rel=0.1)


def test_iteration_limit_is_reported_and_an_unlimited_or_resumed_fit_converges():
    data = make_table(simulate_observations(2, 30, lambda f: 0.05), TIMES, 100)
    capped = mo.fit(additive, data, start={"cl": 20}, iterations=4)
    assert capped.verdict == "not arrived"
    assert len(capped.trace) == 4
    assert "Standard errors from the maximum" in capped.explanation
    assert "raise the limit" in capped.explanation
    for fit in (mo.fit(additive, data, start={"cl": 20}), capped.resume()):
        assert fit.arrived
        assert fit.values["a"] == pytest.approx(0.05, rel=0.15)


@pytest.mark.parametrize("omega", [0.05, 1])
def test_random_effect_variance_does_not_collapse_on_sparse_data(omega):
    times = np.array([2.0, 12])
    y = simulate_observations(3, 200, lambda f: 1.0, times, omega=0.4)
    fit = mo.fit(additive, make_table(y, times, 100), start={"sd(cl)": omega})
    assert_matches(fit, find_exact_bolus_fit(y, lambda f, a: a, {"a": 1}, times))


@pytest.mark.parametrize("clearance", [1, 200])
def test_fit_converges_from_a_start_where_predictions_underflow(clearance):
    y = simulate_observations(4, 32, lambda f: 0.15 * f)
    fit = mo.fit(proportional, make_table(y, TIMES, 100), start={"cl": clearance})
    assert_matches(fit, find_exact_bolus_fit(y, lambda f, b: b * f, {"b": 0.15}))


@pytest.mark.parametrize("combine", [lambda f, a, b: a + b * f, lambda f, a, b: np.sqrt(a**2 + (b * f) ** 2)])
def test_additive_term_of_a_combined_error_is_estimated(combine):
    @mo.model
    def combined(cl=mo.LogNormal(2), v=mo.Positive(5), a=mo.Positive(1), b=mo.Positive(0.3)):
        conc = mo.pk(cl=cl, v=v)
        return mo.observe.Normal(conc, sd=combine(conc, a, b))

    times = np.array([1.0, 4, 12, 24, 48])
    y = simulate_observations(5, 50, lambda f: combine(f, 0.2, 0.1), times)
    assert_matches(
        mo.fit(combined, make_table(y, times, 100)), find_exact_bolus_fit(y, combine, {"a": 0.2, "b": 0.1}, times)
    )


def test_correlation_is_not_driven_to_one():
    @mo.model(correlated=[("cl", "v")])
    def correlated_bolus(cl=mo.LogNormal(2), v=mo.LogNormal(5), b=mo.Positive(0.3)):
        conc = mo.pk(cl=cl, v=v)
        return mo.observe.Normal(conc, sd=b * conc)

    rng, times = np.random.default_rng(6), np.array([1.0, 6, 12])
    cl, v = (np.exp(rng.multivariate_normal([0, 0], [[0.09, 0.045], [0.045, 0.09]], 100)) * [1, 10]).T[:, :, None]
    y = predict_bolus(cl, v, times) * (1 + 0.2 * rng.normal(size=(100, 3)))
    z, log_weights = make_normal_grid(45)
    z1, z2 = (x.reshape(-1, 1, 1) for x in np.meshgrid(z, z))

    def compute_deviance(cl, v, b, s1, s2, r):
        f = predict_bolus(cl * np.exp(s1 * z1), v * np.exp(s2 * (r * z1 + np.sqrt(1 - r * r) * z2)), times)
        return integrate_deviance(log_normal_density(y, f, b * f), np.add.outer(log_weights, log_weights).ravel())

    exact = find_exact_fit(
        compute_deviance, dict(zip(correlated_bolus.starts, [1, 10, 0.2, 0.3, 0.3, 0.5], strict=True))
    )
    for seed in range(10):
        assert_matches(mo.fit(correlated_bolus, make_table(y, times, 100), seed=seed), exact)


def test_emax_parameters_on_a_ridge():
    @mo.model
    def emax(C, e0=mo.LogNormal(7.5), top=mo.Positive(30), c50=mo.Positive(4.5), a=mo.Positive(3)):
        return mo.observe.Normal(e0 + top * C / (c50 + C), sd=a)

    rng, levels = np.random.default_rng(7), np.array([0, 0.5, 1, 2, 4])
    y = 5 * np.exp(0.3 * rng.normal(size=(80, 1))) + 20 * levels / (3 + levels) + 2 * rng.normal(size=(80, 5))

    def compute_deviance(e0, top, c50, a, sd):
        return integrate_deviance(
            log_normal_density(y, e0 * np.exp(sd * Z) + top * levels / (c50 + levels), a), LOG_WEIGHTS
        )

    exact = find_exact_fit(compute_deviance, dict(zip(emax.starts, [5, 20, 3, 2, 0.3], strict=True)))
    for seed in range(10):
        assert_matches(mo.fit(emax, make_table(y, np.arange(5), C=levels), seed=seed), exact)


def test_time_varying_covariates():
    @mo.model
    def time_varying(
        WT, NOISE, cl=mo.LogNormal(2), v=mo.Positive(5), weight=mo.Real(0), noise=mo.Real(0), a=mo.Positive(1)
    ):
        return mo.observe.Normal(mo.pk(cl=cl * (WT / 70) ** weight * NOISE**noise, v=v), sd=a)

    rng = np.random.default_rng(8)
    wt, noise_covariate = rng.uniform(40, 120, (50, 4)), rng.uniform(0.5, 2, (50, 4))

    def predict_concentration(cl, v, weight, noise):
        # A row's value applies until the next row; the dose row has the first sample's.
        rates = cl * ((wt / 70) ** weight * noise_covariate**noise)[:, [0, 0, 1, 2]] / v
        return 100 / v * np.exp(-np.cumsum(rates * np.diff(TIMES, prepend=0), axis=-1))

    def compute_deviance(cl, v, weight, noise, a, sd):
        return integrate_deviance(
            log_normal_density(y, predict_concentration(cl * np.exp(sd * Z), v, weight, noise), a), LOG_WEIGHTS
        )

    y = predict_concentration(np.exp(0.3 * rng.normal(size=(50, 1))), 10, 0.75, 0) + 0.25 * rng.normal(size=(50, 4))
    fit = mo.fit(time_varying, make_table(y, TIMES, 100, WT=wt, NOISE=noise_covariate))
    assert_matches(
        fit, find_exact_fit(compute_deviance, dict(zip(time_varying.starts, [1, 10, 0.75, 0, 0.25, 0.3], strict=True)))
    )


CLEARANCE_FORMULAS = {
    "power": lambda tv, beta, eta, WT, LWT: tv * (WT / 70) ** beta * mo.exp(eta),
    "inside exp": lambda tv, beta, eta, WT, LWT: np.exp(np.log(tv) + beta * np.log(WT / 70) + eta),
    "column": lambda tv, beta, eta, WT, LWT: tv * np.exp(beta * LWT + eta),
    "not mu-referenced": lambda tv, beta, eta, WT, LWT: tv * (WT / 70) ** beta * (1 + eta),
}


@pytest.mark.parametrize("formula_name", CLEARANCE_FORMULAS)
def test_equivalent_formulas_give_the_same_fit(formula_name):
    formula = CLEARANCE_FORMULAS[formula_name]

    @mo.model
    def covariate_model(
        WT, LWT, tv=mo.Positive(2), beta=mo.Real(0), eta=mo.Normal(0, sd=0.3, fixed=True), a=mo.Positive(1)
    ):
        return mo.observe.Normal(mo.pk(cl=formula(tv, beta, eta, WT, LWT), v=40), sd=a)

    rng = np.random.default_rng(9)
    wt = rng.uniform(35, 120, (50, 1))
    y = predict_bolus(4 * (wt / 70) ** 0.75 * np.exp(0.2 * rng.normal(size=(50, 1))), 40) + 0.08 * rng.normal(
        size=(50, 4)
    )

    def compute_deviance(tv, beta, a, sd):
        effect = 1 + sd * Z if formula_name == "not mu-referenced" else np.exp(sd * Z)
        return integrate_deviance(
            log_normal_density(y, predict_bolus(tv * (wt / 70) ** beta * effect, 40), a), LOG_WEIGHTS
        )

    exact = find_exact_fit(compute_deviance, {"tv": 4, "beta": 0.75, "a": 0.08, "sd(eta)": 0.2})
    assert_matches(mo.fit(covariate_model, make_table(y, TIMES, 100, WT=wt, LWT=np.log(wt / 70))), exact)


def test_logit_normal_parameter_and_categorical_covariate():
    @mo.model
    def formulations(
        FORM=mo.Categorical("tablet", "syrup", "patch"),
        f=mo.LogitNormal(0.3),
        syrup=mo.Real(0),
        patch=mo.Real(0),
        a=mo.Positive(1),
    ):
        return mo.observe.Normal(mo.pk(cl=mo.exp(FORM.effect(syrup, patch)), v=10, bioavailability=f), sd=a)

    rng, form = np.random.default_rng(10), np.arange(60)[:, None] % 3

    def predict_concentration(logit, syrup, patch):
        return predict_bolus(np.exp(np.array([0, syrup, patch])[form]), 10) / (1 + np.exp(-logit))

    def compute_deviance(f, syrup, patch, a, sd):
        return integrate_deviance(
            log_normal_density(y, predict_concentration(np.log(f / (1 - f)) + sd * Z, syrup, patch), a), LOG_WEIGHTS
        )

    y = predict_concentration(1 + 0.8 * rng.normal(size=(60, 1)), 0.4, -0.3) + 0.5 * rng.normal(size=(60, 4))
    fit = mo.fit(formulations, make_table(y, TIMES, 100, FORM=np.array(["tablet", "Syrup", "patch"])[form]))
    assert_matches(
        fit, find_exact_fit(compute_deviance, dict(zip(formulations.starts, [0.7, 0.4, -0.3, 0.5, 0.8], strict=True)))
    )


def test_discontinuous_likelihood():
    """A lagged bolus into the sampled compartment makes the prediction a discontinuous function of the lag."""

    @mo.model
    def lagged(lag=mo.LogNormal(1), v=mo.Positive(5), a=mo.Positive(1)):
        return mo.observe.Normal(mo.pk(cl=2, v=v, lag=lag), sd=a)

    rng, times = np.random.default_rng(11), np.array([1.0, 2, 3, 6])
    y = np.where(times > (lag := 2 * np.exp(0.4 * rng.normal(size=(60, 1)))), predict_bolus(2, 10, times - lag), 0)
    y += 0.8 * rng.normal(size=y.shape)
    # Gauss-Legendre nodes between the jumps, on the scale of the log lag.
    nodes, weights = np.polynomial.legendre.leggauss(30)
    edges = np.log([0.05, *times, 40])
    half_widths = np.diff(edges)[:, None] / 2
    log_lags, log_weights = (
        (edges[:-1, None] + half_widths * (1 + nodes)).ravel(),
        np.log(half_widths * weights).ravel(),
    )

    def compute_deviance(lag, v, a, sd):
        elapsed_time = times - np.exp(log_lags)[:, None, None]
        f = np.where(elapsed_time > 0, predict_bolus(2, v, elapsed_time), 0)
        return integrate_deviance(
            log_normal_density(y, f, a), log_weights + log_normal_density(log_lags, np.log(lag), sd)
        )

    exact = find_exact_fit(compute_deviance, dict(zip(lagged.starts, [2, 10, 0.8, 0.4], strict=True)))
    for seed in range(3):
        assert_matches(mo.fit(lagged, make_table(y, times, 100), seed=seed), exact)


def test_ode_fit_matches_its_closed_form():
    """Second-order elimination: C = 1 / (1 / C0 + k t)."""

    @mo.model
    def quadratic(k=mo.LogNormal(0.1), v=mo.Positive(5), a=mo.Positive(1)):
        body = mo.state(cmt=1)
        mo.ode({body: -k * body**2 / v})
        return mo.observe.Normal(body / v, sd=a)

    def compute_deviance(k, v, a, sd):
        return integrate_deviance(log_normal_density(y, 1 / (v / 100 + k * np.exp(sd * Z) * TIMES), a), LOG_WEIGHTS)

    rng = np.random.default_rng(12)
    y = 1 / (0.1 + 0.02 * np.exp(0.3 * rng.normal(size=(40, 1))) * TIMES) + 0.3 * rng.normal(size=(40, 4))
    exact = find_exact_fit(compute_deviance, dict(zip(quadratic.starts, [0.02, 10, 0.3, 0.3], strict=True)))
    assert_matches(mo.fit(quadratic, make_table(y, TIMES, 100)), exact)


def test_variation_between_occasions_in_a_nonlinear_model():
    @mo.model
    def periods(cl=mo.LogNormal(2, between={"OCC": 0.4}), a=mo.Positive(1)):
        return mo.observe.Normal(mo.pk(cl=cl, v=10), sd=a)

    rng, times = np.random.default_rng(13), np.array([4.0, 12])
    effects = 0.3 * rng.normal(size=(30, 1, 1)) + 0.2 * rng.normal(size=(30, 3, 1))
    y = predict_bolus(np.exp(effects), 10, times) + 0.4 * rng.normal(size=(30, 3, 2))
    z, log_weights = make_normal_grid(61)
    log_clearances = np.linspace(-2.5, 2.5, 251)

    def compute_deviance(cl, a, between, within):
        data = np.exp(
            log_normal_density(y, predict_bolus(np.exp(log_clearances)[:, None, None, None], 10, times), a).sum(axis=-1)
        )
        kernel = np.exp(log_normal_density(log_clearances, np.log(cl) + between * z[:, None], within)) * (
            log_clearances[1] - log_clearances[0]
        )
        return integrate_deviance(np.log(np.tensordot(kernel, data, 1) + 1e-300), log_weights)

    data = make_table(y.reshape(90, 2), times, 100, OCC=np.arange(90)[:, None] % 3)
    data |= {"ID": (data["ID"] - 1) // 3, "EVID": 4 * (data["AMT"] > 0)}
    assert_matches(
        mo.fit(periods, data),
        find_exact_fit(compute_deviance, dict(zip(periods.starts, [1, 0.4, 0.3, 0.2], strict=True))),
    )


def test_solver_failures_are_counted_and_do_not_bias_the_fit():
    """The state diverges within the observed times if k > 1/4, which draws in the tail reach."""

    @mo.model
    def divergent_growth(k=mo.LogNormal(0.1), a=mo.Positive(1)):
        amount = mo.state(initial=1)
        mo.ode({amount: k * amount**2})
        return mo.observe.Normal(amount, sd=a)

    rng, times = np.random.default_rng(14), np.arange(5.0)
    y = 1 / (1 - 0.1 * np.exp(0.3 * rng.normal(size=(30, 1))) * times) + 0.15 * rng.normal(size=(30, 5))
    log_rates = np.linspace(-6, np.log(0.249), 3000)

    def compute_deviance(k, a, sd):
        log_weights = log_normal_density(log_rates, np.log(k), sd) + np.log(log_rates[1] - log_rates[0])
        return integrate_deviance(
            log_normal_density(y, 1 / (1 - np.exp(log_rates)[:, None, None] * times), a), log_weights
        )

    fit = mo.fit(divergent_growth, make_table(y, times))
    assert_matches(fit, find_exact_fit(compute_deviance, {"k": 0.1, "a": 0.15, "sd(k)": 0.3}))
    assert 0 < fit.failed_draws < fit.draws / 5
    assert "The solver failed on" in str(fit)


def test_fraction_converges_to_its_upper_bound():
    @mo.model
    def bioavailability_model(cl=mo.LogNormal(1), f=mo.Fraction(0.5), a=mo.Positive(1)):
        return mo.observe.Normal(mo.pk(cl=cl, v=10.3, bioavailability=f), sd=a)

    y = simulate_observations(15, 40, lambda f: 0.4)

    def compute_deviance(cl, a, sd):
        return integrate_deviance(log_normal_density(y, predict_bolus(cl * np.exp(sd * Z), 10.3), a), LOG_WEIGHTS)

    fit = mo.fit(bioavailability_model, make_table(y, TIMES, 100))
    assert_matches(fit, find_exact_fit(compute_deviance, {"cl": 1, "a": 0.4, "sd(cl)": 0.3}))
    assert (fit.boundary, fit.values["f"]) == (("f",), 1)


def test_residual_error_term_converges_to_zero():
    @mo.model
    def combined(cl=mo.LogNormal(1), v=mo.Positive(10), a=mo.Positive(1), b=mo.Positive(0.3)):
        conc = mo.pk(cl=cl, v=v)
        return mo.observe.Normal(conc, sd=mo.sqrt(a**2 + (b * conc) ** 2))

    y = simulate_observations(16, 50, lambda f: 0.6 - 0.04 * f)
    fit = mo.fit(combined, make_table(y, TIMES, 100))
    assert_matches(fit, find_exact_bolus_fit(y, lambda f, a: a, {"a": 0.4}))
    assert (fit.boundary, fit.values["b"]) == (("b",), 0)


class TestTheophylline:
    @pytest.fixture
    def paths(self, project_root):
        return project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv"

    @pytest.mark.parametrize("seed", range(6))
    def test_bioavailability_is_confounded_with_clearance_and_volume(self, paths, seed):
        @mo.model
        def oral(ka=mo.LogNormal(1.5), cl=mo.LogNormal(2), v=mo.LogNormal(25), f=mo.Fraction(0.7), a=mo.Positive(1)):
            return mo.observe.Normal(mo.pk(ka=ka, cl=cl, v=v, bioavailability=f), sd=a)

        fit, baseline = mo.fit(oral, paths[1], seed=seed), mo.fit(*paths)
        assert fit.arrived
        assert fit.inseparable == (("cl", "v", "f"),)
        assert [name for name, estimate in fit.estimates.items() if np.isnan(estimate.se)] == ["cl", "v", "f"]
        assert fit.values["cl"] / fit.values["f"] == pytest.approx(baseline.values["cl"], rel=0.01)
        assert fit.estimates["ka"].se == pytest.approx(baseline.estimates["ka"].se, rel=0.05)
        assert "cannot separate cl, v, f" in str(fit)

    def test_start_selects_the_flip_flop_solution_and_the_other_is_reported(self, paths):
        fast_absorption = mo.fit(*paths, start={"ka": 0.4, "v": 12}, starts=40)
        slow_absorption = mo.fit(*paths, start={"ka": 0.1, "v": 2})
        assert fast_absorption.values["ka"] > 1 > slow_absorption.values["ka"]
        other = next(other for other in fast_absorption.other_maxima if other.mirrored)
        assert other.excess == pytest.approx(
            slow_absorption.minus_2_log_likelihood - fast_absorption.minus_2_log_likelihood, abs=0.5
        )
        assert "flip-flop" in str(fast_absorption)


def test_multistart_selects_the_best_maximum_and_reports_the_others():
    @mo.model
    def wave(TIME, speed=mo.Positive(1.7), level=mo.Normal(0), a=mo.Positive(1)):
        return mo.observe.Normal(level + mo.sin(speed * TIME), sd=a)

    rng, times = np.random.default_rng(17), np.linspace(0, 6, 13)
    data = make_table(rng.normal(size=(20, 1)) + np.sin(0.5 * times) + 0.3 * rng.normal(size=(20, 13)), times)
    single_start, fit = mo.fit(wave, data, starts=1), mo.fit(wave, data, starts=15)
    assert single_start.minus_2_log_likelihood > fit.minus_2_log_likelihood + 100
    assert fit.values["speed"] == pytest.approx(0.5, abs=0.03)
    assert fit.other_maxima
    assert "different maximum" in str(fit)


def test_seeded_fit_is_bit_identical_for_any_thread_count():
    data = make_table(simulate_observations(18, 700, lambda f: 0.15 * f), TIMES, 100)
    fits = [mo.fit(proportional, data, seed=7, threads=threads) for threads in (1, 2, 5)]
    distinct_results = {
        (f.table.to_numpy().tobytes(), f.effects.means.tobytes(), f.minus_2_log_likelihood) for f in fits
    }
    assert len(distinct_results) == 1
    assert mo.fit(proportional, data, seed=8).values != fits[0].values
