"""Degenerate fits (boundaries, unidentified parameters, plateaus) get the correct verdict."""

import json

import numpy as np
import pytest
from oracles import (
    assert_matches,
    compute_linear_deviance,
    find_exact_fit,
    integrate_deviance,
    log_normal_density,
    make_normal_grid,
    make_table,
)
from scipy import special

import monro as mo

Z, LOG_WEIGHTS = make_normal_grid(161)
Z = Z[:, None, None]


def test_divergent_coefficient_is_on_the_boundary():
    @mo.model
    def arms(X, level=mo.Normal(0), effect=mo.Real(0)):
        return mo.observe.Bernoulli(logit=level + effect * X)

    arm = np.repeat([0.0, 1], 20)[:, None]
    y = np.random.default_rng(4).random((40, 4)) < 0.4 * (1 - arm)
    fit = mo.fit(arms, make_table(y * 1.0, np.arange(4.0), X=arm), method="newton")
    assert "effect" in fit.boundary
    assert -50 < fit.values["effect"] < -5
    assert np.isnan(fit.estimates["effect"].se)


def test_noise_free_data_have_no_maximum():
    @mo.model
    def decay(cl=mo.Positive(2), v=mo.Positive(5), a=mo.Positive(1)):
        return mo.observe.Normal(mo.pk(cl=cl, v=v), sd=a)

    times = np.array([0.5, 1, 2, 4, 8, 12])
    fit = mo.fit(decay, make_table(10 * np.exp(-0.1 * times)[None], times, 100))
    assert fit.verdict == "not arrived"
    assert "fits the data exactly" in fit.explanation


def test_change_point_with_zero_gradient_is_found():
    @mo.model
    def change_point_model(TIME, level=mo.Normal(5), change=mo.Real(2.2), step_size=mo.Real(1), a=mo.Positive(2)):
        return mo.observe.Normal(level + step_size * (TIME > change), sd=a)  # noqa: SIM300

    rng, times = np.random.default_rng(10), np.arange(10.0)
    y = 10 + rng.normal(size=(40, 1)) + 3 * (times > 4.5) + rng.normal(size=(40, 10))
    fit = mo.fit(change_point_model, make_table(y, times))
    assert (fit.verdict, fit.inseparable) == ("arrived", ())
    assert (fit.estimates["change"].low, fit.estimates["change"].high) == pytest.approx((4, 5), abs=0.1)
    assert fit.values["change"] == pytest.approx(4.5, abs=0.1)
    misplaced = mo.evaluate(
        change_point_model, fit.data, at=mo.fit(change_point_model.fixing("change"), fit.data).values
    )
    assert not misplaced.arrived
    assert "changes in change do not improve the fit" in misplaced.explanation


def test_coefficient_of_an_absent_category_keeps_its_starting_value():
    @mo.model
    def groups(G=mo.Categorical("a", "b", "c"), level=mo.Normal(1), b=mo.Real(0), c=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(level + G.effect(b, c), sd=a)

    rng = np.random.default_rng(1)
    y = rng.normal(size=(30, 1)) + rng.normal(size=(30, 4))
    fit = mo.fit(groups, make_table(y, np.arange(4), G=np.array(["a", "b"] * 15)[:, None]))
    assert (fit.verdict, fit.inseparable) == ("arrived", (("c",),))
    assert abs(fit.values["c"]) < 1e-6


def test_cutpoints_around_a_rare_category_match_quadrature():
    @mo.model
    def grades(TIME, e=mo.Normal(0, fixed=True), b=mo.Real(0), c1=mo.Real(-1), c2=mo.Real(0), c3=mo.Real(1)):
        return mo.observe.Ordered(e + b * TIME, [c1, c2, c3])

    rng, times = np.random.default_rng(6), np.arange(5.0)
    y = np.digitize(0.3 * times + rng.normal(size=(80, 1)) + rng.logistic(size=(80, 5)), [-1, 1, 1.05])

    def compute_deviance(b, c1, c2, gap, sd):
        edges, x = np.array([-np.inf, c1, c2, c2 + gap, np.inf]), b * times + sd * Z
        return integrate_deviance(np.log(special.expit(edges[y + 1] - x) - special.expit(edges[y] - x)), LOG_WEIGHTS)

    exact = find_exact_fit(compute_deviance, {"b": 0.3, "c1": -1, "c2": 1, "gap": 0.03, "sd(e)": 1})
    del exact.values["gap"]
    assert_matches(mo.fit(grades, make_table(y, times)), exact)


def test_ode_tolerance_is_tightened_for_very_low_concentrations():
    @mo.model
    def bolus(cl=mo.LogNormal(1), v=mo.Positive(20), b=mo.Positive(0.5)):
        body = mo.state(cmt=1)
        mo.ode({body: -cl / v * body}, closed_form=False)
        return mo.observe.LogNormal(body / v, sd=b)

    rng, times = np.random.default_rng(2), np.array([1, 4, 12, 24, 48, 72.0])
    log_y = np.log(10) - 0.2 * np.exp(0.3 * rng.normal(size=(30, 1))) * times + 0.2 * rng.normal(size=(30, 6))
    z, log_weights = make_normal_grid(1201)

    def compute_deviance(cl, v, b, sd):
        means = np.log(100 / v) - cl * np.exp(sd * z[:, None, None]) / v * times
        return integrate_deviance(log_normal_density(log_y, means, b) - log_y, log_weights)

    exact = find_exact_fit(compute_deviance, dict(zip(bolus.starts, [2, 10, 0.2, 0.3], strict=True)))
    assert_matches(mo.fit(bolus, make_table(np.exp(log_y), times, 100)), exact)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--start cl=1 --fix cl=3", {"cl": 3}),
        ("--fix ka --fix v=30", {"ka": 1.5, "v": 30}),
        ("--start ka=1 --fix cl=3 v=30", {"cl": 3, "v": 30}),
    ],
)
def test_fix_option_fixes_values(run_cli, project_root, options, expected):
    files = project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv"
    result = run_cli("fit", *files, *options.split(), "--json")
    summary = json.loads(result.stdout)
    assert {name: summary["estimates"][name]["value"] for name in summary["fixed"]} == expected


@pytest.mark.parametrize("seed", range(1, 9))
def test_one_observation_per_occasion_confounds_occasion_and_residual_sd(seed):
    @mo.model
    def level(b=mo.Normal(0, between={"OCC": 1}), a=mo.Positive(1)):
        return mo.observe.Normal(b, sd=a)

    rng, times = np.random.default_rng(4), np.arange(6.0)
    y = 3000 + 400 * rng.normal(size=(30, 1)) + 190 * rng.normal(size=(30, 6))
    fit = mo.fit(level, make_table(y, times, OCC=times), seed=seed)
    assert fit.inseparable == (("a", "sd(b|OCC)"),)
    assert np.hypot(fit.values["a"], fit.values["sd(b|OCC)"]) == pytest.approx(y.var(1, ddof=1).mean() ** 0.5, rel=0.02)


def test_unidentified_sd_is_not_reported_as_zero():
    """The term is a hundredth of the noise, so the likelihood is nearly equal at SDs of 0 and 1."""

    @mo.model
    def negligible_slope(TIME, level=mo.Normal(5), slope=mo.LogNormal(0.003, fixed=True), a=mo.Positive(1)):
        return mo.observe.Normal(level + slope * TIME, sd=a)

    rng = np.random.default_rng(3)
    fit = mo.fit(negligible_slope, make_table(5 + rng.normal(size=(40, 1)) + rng.normal(size=(40, 4)), np.arange(4.0)))
    assert (fit.verdict, fit.boundary, fit.inseparable) == ("arrived", (), (("sd(slope)",),))


@pytest.mark.parametrize("sd", [1e-6, 1e-12])
def test_fit_from_a_tiny_starting_sd_reaches_the_maximum(sd):
    @mo.model
    def line(TIME, slope=mo.Normal(1, sd), level=mo.Normal(5, 1), a=mo.Positive(1)):
        return mo.observe.Normal(level + slope * TIME, sd=a)

    rng, times = np.random.default_rng(0), np.arange(4.0)
    y = 5 + rng.normal(size=(40, 1)) + rng.normal(1, 0.4, (40, 1)) * times + rng.normal(size=(40, 4))

    def compute_deviance(slope, level, a, sd_slope, sd_level):
        covariance = sd_slope**2 * np.outer(times, times) + sd_level**2 + a**2 * np.eye(4)
        return compute_linear_deviance(y, level + slope * times, covariance)

    exact = find_exact_fit(compute_deviance, line.starts | {"sd(slope)": 0.4})
    assert_matches(mo.fit(line, make_table(y, times), starts=0), exact)


def test_sd_on_a_likelihood_plateau_reaches_the_maximum_at_a_large_value():
    """At these late times only subjects with a low ka carry information on it, and only if sd(ka) is large."""

    @mo.model
    def late_samples(ka=mo.LogNormal(1.5, 0.3), v=mo.LogNormal(20, 0.3), k=mo.Positive(0.1), b=mo.Positive(0.2)):
        return mo.observe.LogNormal(mo.pk(ka=ka, cl=k * v, v=v), sd=b)

    def log_concentrations(ka, v, k):
        return np.log(100 / v * ka / (ka - k) * (np.exp(-k * times) - np.exp(-ka * times)))

    rng, times = np.random.default_rng(34), np.array([3, 6, 12, 24.0])
    v = 20 * np.exp(0.3 * rng.normal(size=(40, 1)))
    y = log_concentrations(1.5 * np.exp(0.6 * rng.normal(size=(40, 1))), v, 0.1) + 0.2 * rng.normal(size=(40, 4))

    def compute_deviance(ka, v, k, b, sd_ka, sd_v):
        cholesky_factor = np.linalg.cholesky(b**2 * np.eye(4) + sd_v**2)
        whitened = (y - log_concentrations(ka * np.exp(sd_ka * Z), v, k)) @ np.linalg.inv(cholesky_factor).T
        return integrate_deviance(
            log_normal_density(whitened, 0, 1) - np.log(cholesky_factor.diagonal()) - y, LOG_WEIGHTS
        )

    exact = find_exact_fit(compute_deviance, late_samples.starts | {"ka": 3.5, "sd(ka)": 1.0})
    deviance_errors = [
        mo.fit(late_samples, make_table(np.exp(y), times, 100), seed=s).minus_2_log_likelihood - exact.deviance
        for s in range(6)
    ]
    assert np.abs(deviance_errors).max() < 0.5


@pytest.mark.parametrize("seed", [2, 4])
def test_zeros_before_a_lag_do_not_displace_the_regular_maximum(project_root, shared_directory, seed):
    """Each zero makes the likelihood unbounded as the additive SD falls, and some starts end there."""
    model = mo.load_model(project_root / "examples/warfarin_pk.py")
    data, options = (
        mo.read(shared_directory / "reference/data/warfarin_pk.csv"),
        {"method": "focei", "check_exact": False},
    )
    signs = np.random.default_rng(seed).choice([-1, 1], len(model.parameters)) if seed > 2 else np.ones(8)
    start = {p.name: p.start * 4.0**sign for p, sign in zip(model.parameters, signs, strict=True)}
    fit, reference = mo.fit(model, data, start=start, seed=seed, **options), mo.fit(model, data, starts=0, **options)
    assert fit.arrived and fit.minus_2_log_likelihood == pytest.approx(reference.minus_2_log_likelihood, abs=0.1)
    assert all(other.excess > 0 for other in fit.other_maxima)


def test_a_sparse_design_that_the_effects_can_fit_exactly_keeps_its_maximum():
    @mo.model
    def oral(
        ka=mo.LogNormal(1, 0.8), v=mo.LogNormal(8, 0.8), cl=mo.LogNormal(1, 0.8), a=mo.Positive(0.2), b=mo.Positive(0.1)
    ):
        conc = mo.pk(ka=ka, cl=cl, v=v)
        return mo.observe.Normal(conc, sd=a + b * conc)

    for seed in range(1, 7):
        data = mo.simulate(oral, mo.regimen(100, times=[1, 4, 16], subjects=20), seed=seed).dataset()
        fit, local = mo.fit(oral, data, threads=1), mo.fit(oral, data, starts=0, threads=1)
        assert fit.minus_2_log_likelihood < local.minus_2_log_likelihood + 1
