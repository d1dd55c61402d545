"""Penalised fits, against SciPy's densities and conjugate formulas."""

from functools import cache

import numpy as np
import pytest
from linear_oracle import assert_matches_minimum, build_table, compute_deviance, minimise_objective
from scipy import stats

import monro as mo
from monro.frontends.source import generate_model_file

TIMES = np.arange(4.0)
DESIGN = np.column_stack([np.ones(4), TIMES])
TRUTH = {"b0": 2.0, "b1": 0.5, "s": 0.4, "sd(b0)": 0.8, "sd(b1)": 0.4, "corr(b0,b1)": 0.3}
PRIORS = [
    mo.NormalPrior({"b0": (2.4, 0.2), "b1": (0.4, 0.1)}, correlation=-0.5),
    mo.InverseWishartPrior({"sd(b1)": 0.3, "sd(b0)": 1.0}, df=12, correlation=0.5),
    mo.InverseWishartPrior({"s": 0.5}, df=20),
]


@mo.model(correlated=[("b0", "b1")])
def line(TIME, b0=mo.Normal(1), b1=mo.Normal(1), s=mo.Positive(1)):
    return mo.observe.Normal(b0 + b1 * TIME, sd=s)


@mo.model
def constant(mean=mo.Real(1), s=mo.Positive(1, fixed=True)):
    return mo.observe.Normal(mean, sd=s)


def build_omega(first_sd, second_sd, correlation):
    return np.outer(*[[first_sd, second_sd]] * 2) * [[1, correlation], [correlation, 1]]


def compute_moments(values, design=DESIGN):
    omega = build_omega(values["sd(b0)"], values["sd(b1)"], values["corr(b0,b1)"])
    return design @ [values["b0"], values["b1"]], design @ omega @ design.T + values["s"] ** 2 * np.eye(4)


def compute_penalty(values):
    """The inverse Wishart distribution with scale df * mode and df - n - 1 degrees of freedom has that mode."""
    omega, mode = build_omega(values["sd(b0)"], values["sd(b1)"], values["corr(b0,b1)"]), build_omega(1.0, 0.3, 0.5)
    if np.linalg.eigvalsh(omega)[0] <= 0:
        return np.inf
    terms = [
        (
            stats.multivariate_normal.logpdf,
            [values["b0"], values["b1"]],
            [2.4, 0.4],
            [2.4, 0.4],
            build_omega(0.2, 0.1, -0.5),
        ),
        (stats.invwishart.logpdf, omega, mode, 12 - 3, 12 * mode),
        (stats.invwishart.logpdf, values["s"] ** 2, 0.25, 20 - 2, 20 * 0.25),
    ]
    return sum(
        2 * (log_density(peak, *shape) - log_density(value, *shape)) for log_density, value, peak, *shape in terms
    )


RESPONSES = np.random.default_rng(2).multivariate_normal(*compute_moments(TRUTH), 15)
DATA, PENALISED = build_table(RESPONSES), line.with_priors(PRIORS)


def compute_objective(values):
    return compute_deviance(RESPONSES, *compute_moments(values)) + compute_penalty(values)


@cache
def find_expected_minimum():
    return minimise_objective(compute_objective, TRUTH)


@cache
def run_fit(method="auto"):
    return mo.fit(PENALISED, DATA, method=method, threads=1)


@pytest.mark.parametrize("method", ["auto", "quadrature", "newton", "focei"])
def test_fit_matches_penalised_maximum(method):
    fit = run_fit(method)
    assert_matches_minimum(fit, find_expected_minimum())
    assert fit.penalty == pytest.approx(compute_penalty(fit.values))
    expected = compute_deviance(RESPONSES, *compute_moments(fit.values))
    assert fit.minus_2_log_likelihood == pytest.approx(expected, abs=0.3 if method == "newton" else 1e-3)
    assert fit.effects.contributions.sum() == pytest.approx(fit.minus_2_log_likelihood)
    if fit.exact_distance:
        assert fit.exact_distance.minus_2_log_likelihood == pytest.approx(expected)
        assert fit.exact_distance.decrease < 0.02


def test_prior_is_on_the_users_parameters_when_the_covariate_is_centred():
    design = np.column_stack([np.ones(4), TIMES + 20])
    responses = np.random.default_rng(2).multivariate_normal(*compute_moments(TRUTH, design), 15)
    expected = minimise_objective(
        lambda x: compute_deviance(responses, *compute_moments(x, design)) + compute_penalty(x), TRUTH
    )
    assert_matches_minimum(mo.fit(PENALISED, build_table(responses, TIME=TIMES + 20), threads=1), expected)


def test_profile_limits_are_on_the_penalised_objective():
    row = mo.profile(run_fit(), ["sd(b1)"], workers=1, progress=False).table.iloc[0]
    minimum, values, _ = find_expected_minimum()
    others = {label: value for label, value in values.items() if label != "sd(b1)"}
    constrained, _, _ = minimise_objective(lambda x: compute_objective(x | {"sd(b1)": row["high"]}), others)
    assert constrained - minimum == pytest.approx(3.84, abs=0.2)


def test_conjugate_mean_has_its_posterior_in_every_summary():
    # Sixteen observations of variance 1, and a prior that is worth 48.
    responses = stats.zscore(np.random.default_rng(1).normal(size=(16, 1)))
    model, table = constant.with_priors(mo.NormalPrior({"mean": (0.4, 48**-0.5)})), build_table(responses)
    fit = mo.fit(model, table, threads=1)
    estimate = fit.estimates["mean"]
    assert (estimate.value, estimate.se) == pytest.approx((0.3, 1 / 8), abs=1e-3)
    assert estimate.high - estimate.value == pytest.approx(1.96 / 8, rel=0.04)
    assert fit.aic - fit.minus_2_log_likelihood == pytest.approx(2 * 16 / 64)
    assert np.isnan(fit.bic)
    assert mo.fit(model, table, covariance="sandwich", threads=1).estimates["mean"].se == pytest.approx(1 / 8, 1e-3)
    assert mo.bootstrap(fit, 60, workers=1, progress=False).estimates["mean"]["se"] == pytest.approx(1 / 8, 0.25)
    (test,) = mo.compare(mo.fit(model.fixing({"mean": 0}), table, threads=1), fit).tests
    assert test["fall"] == pytest.approx((0.3 * 8) ** 2, abs=0.01)
    comparison = mo.compare(mo.fit(constant.fixing({"mean": 0}), table, threads=1), fit)
    assert not comparison.tests
    assert "different priors" in str(comparison)


def test_prior_that_disagrees_with_the_data_has_its_maximum_found():
    responses = np.random.default_rng(1).normal(size=(8, 1))

    @mo.model(priors=mo.NormalPrior({"mean": (30, 3)}))
    def spread(mean=mo.Real(0.1), s=mo.Positive(1)):
        return mo.observe.Normal(mean, sd=s)

    means = np.linspace(-1, 31, 10_000)
    profile = 8 * np.log(2 * np.pi * np.e * ((responses - means) ** 2).mean(axis=0)) + ((means - 30) / 3) ** 2
    assert (np.diff(np.sign(np.diff(profile))) > 0).sum() == 2
    assert mo.fit(spread, build_table(responses), threads=1).penalised_deviance == pytest.approx(
        profile.min(), abs=0.02
    )


def test_priors_from_one_study_approximate_the_pooled_fit():
    responses = np.random.default_rng(4).multivariate_normal(*compute_moments(TRUTH), 130)
    first, pooled = (mo.fit(line, build_table(rows), threads=1) for rows in (responses[:100], responses))
    model = line.with_priors(first.build_priors())
    assert mo.evaluate(model, first.data, at=first.values, threads=1).penalty == pytest.approx(0, abs=1e-9)
    second = mo.fit(model, build_table(responses[100:]), threads=1)
    for label, expected in pooled.estimates.items():
        assert second.values[label] == pytest.approx(expected.value, abs=0.4 * expected.se)
        assert second.estimates[label].se == pytest.approx(expected.se, rel=0.2)


def test_priors_are_saved_and_written(tmp_path):
    run_fit().save(tmp_path / "fit")
    loaded = mo.load(tmp_path / "fit")
    assert (loaded.model.priors, loaded.penalty, loaded.aic) == (PENALISED.priors, run_fit().penalty, run_fit().aic)
    assert f"penalty {loaded.penalty:.2f}" in str(loaded)
    model = line.with_priors([*PRIORS, *loaded.build_priors()])
    (path := tmp_path / "model.py").write_text(generate_model_file(model).text)
    assert mo.load_model(path).priors == model.priors


def test_nonmem_objective_has_the_terms_of_nwpri():
    fit = run_fit()
    values, mode = fit.values, build_omega(1.0, 0.3, 0.5)
    omega, offsets = build_omega(*list(values.values())[3:]), np.array([values["b0"] - 2.4, values["b1"] - 0.4])
    terms = offsets @ np.linalg.solve(build_omega(0.2, 0.1, -0.5), offsets)
    terms += 12 * (np.linalg.slogdet(omega)[1] + np.trace(np.linalg.solve(omega, mode)))
    terms += 20 * (np.log(values["s"] ** 2) + 0.25 / values["s"] ** 2)
    assert fit.nonmem_objective == pytest.approx(fit.minus_2_log_likelihood - 60 * np.log(2 * np.pi) + terms)


def test_prior_on_correlated_residuals_pools_the_covariance_matrices():
    @mo.model(priors=mo.InverseWishartPrior({"a": 0.7, "c": 0.8}, df=40, correlation=0.1, correlation_parameters="r"))
    def assays(TIME, a=mo.Positive(1), c=mo.Positive(1), r=mo.Fraction(0.2, low=-1)):
        first, second = mo.correlated_errors(r, within=TIME)
        return {1: mo.observe.Normal(0, sd=a, error=first), 2: mo.observe.Normal(0, sd=c, error=second)}

    pairs = np.random.default_rng(3).multivariate_normal([0, 0], build_omega(0.5, 1, 0.7), 30)
    data = {"ID": np.repeat(np.arange(30), 2), "TIME": [1] * 60, "DVID": [1, 2] * 30, "DV": pairs.ravel()}
    values = mo.fit(assays, data, threads=1, progress=False, starts=0).values
    expected = (pairs.T @ pairs + 40 * build_omega(0.7, 0.8, 0.1)) / (30 + 40)
    np.testing.assert_allclose(build_omega(values["a"], values["c"], values["r"]), expected, atol=3e-3)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: mo.NormalPrior({"b0": 2.0}), r"must be a pair \(centre, SD\)"),
        (lambda: mo.NormalPrior({"b0": (2.0, 0)}), "SD 0, but it must be positive"),
        (lambda: mo.NormalPrior({"b0": (2, 1), "b1": (2, 1)}, correlation=1), "not positive definite"),
        (lambda: mo.NormalPrior({"b0": (2, 1), "b1": (2, 1)}, correlation=[[4, 1], [1, 4]]), "1 on its diagonal"),
        (lambda: mo.InverseWishartPrior({"s": 1}, df=0), "df must be positive"),
        (lambda: line.with_priors(mo.NormalPrior({"b2": (2, 1)})), "has no parameter 'b2'"),
        (lambda: line.with_priors(mo.LogNormalPrior({"b0": (2, 1)})), r"b0 is declared on \(-inf, inf\)"),
        (lambda: line.with_priors(mo.InverseWishartPrior({"b0": 1}, df=3)), "b0 may be negative"),
        (lambda: mo.model(lambda v=mo.LogNormal(1): v).with_priors(mo.InverseWishartPrior({"v": 1}, df=3)), "'sd.v.'"),
        (lambda: line.with_priors({"b0": (2, 1)}), "is not a prior"),
        (lambda: PENALISED.fixing({"sd(b0)": 0}), r"sd\(b0\) has a prior"),
        (lambda: mo.fit(PENALISED, DATA, method="classic"), "cannot take priors"),
    ],
)
def test_invalid_priors_are_rejected(declare, message):
    with pytest.raises(mo.ModelError, match=message):
        declare()
