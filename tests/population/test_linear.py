"""Linear mixed models, whose likelihood has a closed form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_matches, compute_linear_deviance, find_exact_fit, make_table
from scipy import linalg, optimize

import monro as mo
from monro.approximation import Constant, Geometric, Power, WarmUp

TIMES = np.arange(6.0)
X = np.column_stack([np.ones(6), TIMES])
TRUTH = {"b0": 10, "b1": 2, "a": 1, "sd(b0)": 2, "sd(b1)": 0.7, "corr(b0,b1)": 0.4}


@mo.model(correlated=[("b0", "b1")])
def growth(TIME, b0=mo.Normal(5, sd=1), b1=mo.Normal(1, sd=1), a=mo.Positive(3)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)


@mo.model
def independent(TIME, b0=mo.Normal(5, sd=1), b1=mo.Normal(1, sd=1), a=mo.Positive(3)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=a)


def compute_covariance(a, s0, s1, r):
    return X @ np.array([[s0 * s0, r * s0 * s1], [r * s0 * s1, s1 * s1]]) @ X.T + a * a * np.eye(6)


def simulate_observations(seed, subject_count=40, variance_components=(1, 2, 0.7, 0.4)):
    noise = np.random.default_rng(seed).normal(size=(subject_count, 6))
    return X @ [10, 2] + noise @ np.linalg.cholesky(compute_covariance(*variance_components)).T


def make_deviance_function(y):
    return lambda b0, b1, *variance_components: compute_linear_deviance(
        y, X @ [b0, b1], compute_covariance(*variance_components)
    )


@pytest.fixture(scope="module", params=["auto", "newton"])
def method(request):
    """The default takes the closed form, and SAEM must agree with it."""
    return request.param


@pytest.fixture(scope="module")
def case():
    y = simulate_observations(1)
    return make_table(y, TIMES), find_exact_fit(make_deviance_function(y), TRUTH), y


@pytest.mark.parametrize("seed", range(1, 6))
def test_default_fit_matches_the_exact_maximum(method, case, seed):
    assert_matches(mo.fit(growth, case[0], seed=seed, method=method), case[1])


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(25, 150), st.sampled_from([1e-4, 1.0, 1e5]))
def test_fit_matches_the_exact_maximum_for_random_data_and_units(method, seed, subject_count, unit):
    y = simulate_observations(seed, subject_count) * unit
    scaled = {name: value * (1 if "corr" in name else unit) for name, value in TRUTH.items()}
    start = {name: value * unit for name, value in growth.starts.items()}
    assert_matches(
        mo.fit(growth, make_table(y, TIMES), start=start, seed=seed, method=method),
        find_exact_fit(make_deviance_function(y), scaled),
    )


def test_reported_monte_carlo_errors_match_the_sd_between_seeds(case):
    fits = [mo.fit(growth, case[0], seed=seed, method="newton") for seed in range(40)]
    for name in ("a", "sd(b0)"):
        between_seed_sd = np.std([fit.estimates[name].value for fit in fits], ddof=1)
        assert 0.5 < between_seed_sd / np.mean([fit.estimates[name].mc_error for fit in fits]) < 1.6


def test_individual_estimates_and_criteria(method, case):
    data, _, y = case
    fit = mo.fit(growth, data, method=method)
    b0, b1, a, *_ = fit.values.values()
    omega = fit.effects.population
    conditional = np.linalg.inv(X.T @ X / a**2 + np.linalg.inv(omega))
    modes = (y - X @ [b0, b1]) @ X @ conditional / a**2
    sds = np.sqrt(conditional.diagonal())
    np.testing.assert_allclose(fit.individuals, modes + np.array([b0, b1]), atol=1e-3)
    assert np.abs((fit.effects.means - modes) / sds).max() < 0.15
    np.testing.assert_allclose(fit.effects.covariances.mean(axis=0), conditional, rtol=0.03)
    assert fit.shrinkage["b0"] == pytest.approx(1 - np.sqrt(np.mean(modes[:, 0] ** 2) / omega[0, 0]), abs=1e-3)
    assert fit.effects.contributions.sum() == pytest.approx(fit.minus_2_log_likelihood)
    assert (fit.aic, fit.bic) == pytest.approx(fit.minus_2_log_likelihood + 6 * np.array([2, np.log(40)]))
    assert list(fit.trace.phase.unique()) == ["explore", "approach"] * (method == "newton") + ["check"]
    estimate = fit.estimates["b1"]
    assert (estimate.low, estimate.high) == pytest.approx(b1 + np.array([-1.96, 1.96]) * estimate.se, rel=1e-4)


def test_evaluate_keeps_the_values_and_measures_the_distance_to_the_maximum(method, case):
    data, exact, y = case
    at = exact.values | {"b1": exact.values["b1"] + 0.8 * exact.errors["b1"]}
    evaluation = mo.evaluate(growth, data, at=at, method=method)
    assert evaluation.values == pytest.approx(at)
    assert evaluation.minus_2_log_likelihood == pytest.approx(make_deviance_function(y)(*at.values()), abs=0.05)
    assert evaluation.verdict == "not arrived"
    assert evaluation.estimates["b1"].distance == pytest.approx(-0.8, abs=0.15)
    assert mo.evaluate(growth, data, at=exact.values, method=method).arrived


@pytest.mark.parametrize("fixed_values", [{"b1": 1.5}, {"sd(b1)": 0.4}, {"corr(b0,b1)": -0.3}, {"a": 1.3, "b0": 9}])
def test_fit_with_fixed_values_matches_the_constrained_maximum(method, case, fixed_values):
    data, _, y = case
    free = {name: value for name, value in TRUTH.items() if name not in fixed_values}
    exact = find_exact_fit(
        lambda *x: make_deviance_function(y)(*(TRUTH | dict(zip(free, x, strict=True)) | fixed_values).values()), free
    )
    fit = mo.fit(growth.fixing(fixed_values), data, method=method)
    assert_matches(fit, exact)
    assert {name: fit.values[name] for name in fixed_values} == fixed_values
    assert set(fit.free) == set(free)


def test_fit_with_all_parameters_fixed_gives_the_likelihood(method, case):
    fit = mo.fit(growth.fixing(TRUTH), case[0], method=method)
    assert fit.minus_2_log_likelihood == pytest.approx(make_deviance_function(case[2])(*TRUTH.values()), abs=0.05)


def test_fit_without_random_effects_matches_the_linear_regression(method, case):
    @mo.model
    def pooled(TIME, b0=mo.Real(0), b1=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + b1 * TIME, sd=a)

    exact = find_exact_fit(
        lambda b0, b1, a: make_deviance_function(case[2])(b0, b1, a, 0, 0, 0), {"b0": 10, "b1": 2, "a": 3}
    )
    assert_matches(mo.fit(pooled, case[0], method=method), exact)


def test_correlation_block_of_three_effects(method):
    @mo.model(correlated=[("b0", "b1", "b2")])
    def quadratic(TIME, b0=mo.Normal(1), b1=mo.Normal(1), b2=mo.Normal(1), a=mo.Positive(1)):
        return mo.observe.Normal(b0 + b1 * TIME + b2 * (TIME - 2.5) ** 2, sd=a)

    design = np.column_stack([X, (TIMES - 2.5) ** 2])

    def compute_moments(b0, b1, b2, a, s0, s1, s2, r01, r02, r12):
        omega = np.array([[1, r01, r02], [r01, 1, r12], [r02, r12, 1]]) * np.outer([s0, s1, s2], [s0, s1, s2])
        return design @ [b0, b1, b2], design @ omega @ design.T + a * a * np.eye(6)

    truth = dict(zip(quadratic.starts, [3, 1, 0.5, 1, 2, 1, 0.5, 0.5, -0.4, 0.3], strict=True))
    y = np.random.default_rng(2).multivariate_normal(*compute_moments(*truth.values()), size=80)
    assert_matches(
        mo.fit(quadratic, make_table(y, TIMES), method=method),
        find_exact_fit(lambda *x: compute_linear_deviance(y, *compute_moments(*x)), truth),
    )


@pytest.mark.parametrize("occasion_count", [3, 40])
def test_variation_between_occasions(method, occasion_count):
    @mo.model
    def visits(level=mo.Normal(1, between={"VISIT": 1}), a=mo.Positive(1)):
        return mo.observe.Normal(level, sd=a)

    def compute_occasion_covariance(a, between, within):
        return (
            between**2
            + linalg.block_diag(*[np.full((2, 2), within**2)] * occasion_count)
            + a * a * np.eye(2 * occasion_count)
        )

    y = np.random.default_rng(3).multivariate_normal(
        np.full(2 * occasion_count, 5.0), compute_occasion_covariance(0.5, 1, 0.6), size=25
    )
    truth = {"level": 5, "a": 0.5, "sd(level)": 1, "sd(level|VISIT)": 0.6}
    exact = find_exact_fit(lambda level, *x: compute_linear_deviance(y, level, compute_occasion_covariance(*x)), truth)
    index = np.arange(2 * occasion_count)
    assert_matches(
        mo.fit(visits, make_table(y, index, VISIT=np.char.add("day ", (index // 2).astype(str))), method=method), exact
    )


def minimise_bounded_deviance(y, correlated):
    bounds = [(None, None)] * 2 + [(0.1, None), (0, None), (0, None), (-correlated, correlated)]
    objective = lambda x: make_deviance_function(y)(*x[:3], *np.sqrt(x[3:5]), x[5])  # noqa: E731
    return optimize.minimize(objective, [10, 2, 1, 3, 0.1, 0.1 * correlated], bounds=bounds, tol=1e-13)


@pytest.mark.parametrize("seed", range(8))
def test_variance_is_on_the_boundary_exactly_when_its_maximum_is_zero(method, seed):
    y = simulate_observations(seed, variance_components=(1, 2, 0, 0))
    exact, fit = minimise_bounded_deviance(y, 0), mo.fit(independent, make_table(y, TIMES), seed=seed, method=method)
    assert fit.arrived
    assert fit.minus_2_log_likelihood == pytest.approx(exact.fun, abs=0.15)
    assert fit.boundary == (("sd(b1)",) if exact.x[4] == 0 else ())
    assert fit.values["sd(b1)"] ** 2 == pytest.approx(exact.x[4], abs=0.003)
    assert np.isnan(fit.estimates["sd(b1)"].se) == (exact.x[4] == 0)


def test_correlation_of_one_is_on_the_boundary(method):
    y = simulate_observations(2, variance_components=(1, 2, 0.3, 1))
    exact, fit = minimise_bounded_deviance(y, 1), mo.fit(growth, make_table(y, TIMES), method=method)
    assert exact.x[5] == 1
    assert (fit.verdict, fit.boundary, fit.values["corr(b0,b1)"]) == ("arrived", ("corr(b0,b1)",), 1)
    assert fit.minus_2_log_likelihood == pytest.approx(exact.fun, abs=0.15)
    assert "On the boundary: corr(b0,b1)" in str(fit)


def test_one_observation_per_subject_confounds_the_two_variances(method):
    @mo.model
    def single(level=mo.Normal(1), a=mo.Positive(1)):
        return mo.observe.Normal(level, sd=a)

    y = np.random.default_rng(0).normal(5, 2, size=(200, 1))
    fit = mo.fit(single, make_table(y, 0.0), method=method)
    assert fit.inseparable == (("a", "sd(level)"),)
    assert np.hypot(fit.values["a"], fit.values["sd(level)"]) == pytest.approx(y.std(), rel=0.02)
    assert fit.estimates["level"].se == pytest.approx(y.std() / np.sqrt(200), rel=0.05)


class TestClassic:
    POOR_START = {"b0": 2, "b1": 4, "a": 4}  # noqa: RUF012

    def test_robbins_monro_gain_reaches_the_exact_maximum(self, case):
        fit = mo.fit(growth, case[0], method="classic", start=self.POOR_START)
        assert_matches(fit, case[1])

    def test_halving_gains_stall_and_the_convergence_check_keeps_the_estimates(self, case):
        fit = mo.fit(growth, case[0], method="classic", gain=Geometric(0.5, 0.5), start=self.POOR_START, iterations=60)
        assert (fit.verdict, fit.arrival.verdict) == ("not arrived", "stalled")
        last_iteration = fit.trace.query("phase == 'classic'").iloc[-1]
        assert fit.values == pytest.approx(last_iteration[list(fit.free)].to_dict())
        assert fit.trace.gain[:3].tolist() == [Geometric(0.5, 0.5)(k) for k in (1, 2, 3)]

    def test_partly_fixed_block_has_no_closed_form_m_step(self, case):
        with pytest.raises(mo.ModelError, match="default method"):
            mo.fit(growth.fixing(["sd(b1)"]), case[0], method="classic")

    def test_one_step_is_a_weighted_average_of_sufficient_statistics(self):
        """With many subjects, the drawn statistics are their exact conditional means."""
        y, gain = simulate_observations(5, subject_count=3000), 0.3
        start = {"b0": 8, "b1": 1.5, "a": 2, "sd(b0)": 1.5, "sd(b1)": 1}
        mean, omega = np.array([8, 1.5]), np.diag([1.5**2, 1])
        conditional = np.linalg.inv(X.T @ X / 4 + np.linalg.inv(omega))
        effects = mean + (y - X @ mean) @ X @ conditional / 4
        first_moment = (1 - gain) * mean + gain * effects.mean(axis=0)
        second_moment = (1 - gain) * (omega.diagonal() + mean**2) + gain * (
            (effects**2).mean(axis=0) + conditional.diagonal()
        )
        residual_variance = (1 - gain) * 4 + gain * (
            np.mean((y - effects @ X.T) ** 2) + np.trace(X @ conditional @ X.T) / 6
        )
        fit = mo.fit(independent, make_table(y, TIMES), method="classic", gain=gain, start=start, iterations=1)
        assert list(fit.values.values()) == pytest.approx(
            [*first_moment, residual_variance**0.5, *np.sqrt(second_moment - first_moment**2)], rel=0.006
        )

    @pytest.mark.parametrize("method", ["classic", "newton"])
    @pytest.mark.parametrize(
        "gain", [Constant(0.9), Power(0.02, 1), Power(1, 1.5), WarmUp(5, Geometric(1, 0.7)), lambda k: k**-2]
    )
    def test_no_schedule_yields_false_convergence(self, case, method, gain):
        data, exact, _ = case
        fit = mo.fit(growth, data, method=method, gain=gain, start=self.POOR_START, iterations=80)
        max_error = max(abs(fit.values[name] - value) / exact.errors[name] for name, value in exact.values.items())
        assert max_error < 0.25 if fit.arrived else max_error > 0.1
