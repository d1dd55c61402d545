"""Mixtures of subpopulations, against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_matches, find_exact_fit, log_normal_density, make_normal_grid, make_table
from scipy import special, stats

import monro as mo

OPTIONS = {"threads": 1, "progress": False}
TIMES = np.arange(4.0)
SUBJECT_COUNT = 80


@mo.model
def slopes(
    TIME,
    WT,
    base=mo.Normal(8, sd=2),
    low=mo.Real(1),
    high=mo.Real(1),
    intercept=mo.Real(0),
    beta=mo.Real(0),
    low_sd=mo.Positive(1),
    high_sd=mo.Positive(1),
):
    p = mo.expit(intercept + beta * WT)
    group = mo.mixture(low=p, high=1 - p)
    return mo.observe.Normal(base + group.select(low=low, high=high) * TIME, sd=group.select(low=low_sd, high=high_sd))


def compute_slope_terms(y, weights, base, low, high, intercept, beta, low_sd, high_sd, base_sd, times=TIMES):
    """Return the log of probability times likelihood, as (classes, subjects)."""
    logit = intercept + beta * weights
    return np.array(
        [
            special.log_expit(sign * logit)
            + stats.multivariate_normal(base + slope * times, base_sd**2 + sd**2 * np.eye(len(times))).logpdf(y)
            for sign, slope, sd in ((1, low, low_sd), (-1, high, high_sd))
        ]
    )


@pytest.fixture(scope="module")
def slope_study():
    """The observations, the weights, their table, and the exact fit."""
    rng = np.random.default_rng(2)
    weights = rng.normal(70, 12, SUBJECT_COUNT)
    is_low = (rng.random(SUBJECT_COUNT) < special.expit(-6 + 0.08 * weights))[:, None]
    y = rng.normal(10, 2, (SUBJECT_COUNT, 1)) + np.where(is_low, 0.5, 1.8) * TIMES
    y += np.where(is_low, 0.7, 1.1) * rng.normal(size=y.shape)
    truth = {"base": 10, "low": 0.5, "high": 1.8, "intercept": -6, "beta": 0.08, "low_sd": 0.7, "high_sd": 1.1}
    exact = find_exact_fit(
        lambda *values: -2 * special.logsumexp(compute_slope_terms(y, weights, *values), axis=0).sum(),
        truth | {"sd(base)": 2},
    )
    return y, weights, make_table(y, TIMES, WT=weights[:, None]), exact


@pytest.fixture(scope="module")
def slope_fit(slope_study):
    return mo.fit(slopes, slope_study[2], **OPTIONS)


@pytest.mark.parametrize(
    ("method", "route"), [("auto", "closed form"), ("quadrature", "quadrature"), ("newton", "saem"), ("focei", "focei")]
)
def test_fit_from_identical_classes_matches_closed_form(slope_study, method, route):
    y, weights, table, exact = slope_study
    fit = mo.fit(slopes, table, method=method, check_exact=False, **OPTIONS)
    assert_matches(fit, exact)
    assert (fit.route, fit.unsupported_classes) == (route, [])
    assert all(other.excess > 1 for other in fit.other_maxima)
    expected = special.softmax(compute_slope_terms(y, weights, *(fit.values[x] for x in exact.values)), axis=0)
    np.testing.assert_allclose(fit.classes["p(low)"], expected[0], atol=0.01)
    if route != "saem":
        assert {x: fit.estimates[x].se for x in exact.errors} == pytest.approx(exact.errors, rel=0.01)


def test_identical_classes_separate_without_further_starts(slope_study):
    assert_matches(mo.fit(slopes, slope_study[2], starts=0, **OPTIONS), slope_study[3])


def test_names_follow_the_starting_values(slope_study):
    fit = mo.fit(slopes, slope_study[2], start={"low": 6, "high": 5}, **OPTIONS)
    exact = slope_study[3].values
    assert [fit.values[x] for x in ("low", "high", "beta")] == pytest.approx(
        [exact["high"], exact["low"], -exact["beta"]], rel=0.01
    )


def test_workflows_keep_the_names(slope_fit):
    replicates = mo.bootstrap(slope_fit, 8, workers=1, progress=False).summary()["estimates"]
    assert replicates["low"]["high"] < 1 < replicates["high"]["low"]
    search = mo.multistart(slope_fit, 5, spread=200, workers=1, progress=False)
    assert any(start["low"] > start["high"] for start in search.origins)
    assert [maximum["is_fit"] for maximum in search.maxima if maximum["excess"] < 0.5] == [True]


def test_saved_fit_round_trips(slope_fit, tmp_path):
    slope_fit.save(tmp_path / "a.fit")
    loaded = mo.load(tmp_path / "a.fit")
    assert (str(loaded), loaded.class_removals) == (str(slope_fit), slope_fit.class_removals)
    assert loaded.model.structure() == slopes.structure()
    pd.testing.assert_frame_equal(loaded.classes, slope_fit.classes)


def test_predictions_use_the_prior_and_the_posterior(slope_study, slope_fit):
    _, weights, table, _ = slope_study
    values = slope_fit.values
    p = special.expit(values["intercept"] + values["beta"] * weights)[:, None]
    expected = (values["base"] + (p * values["low"] + (1 - p) * values["high"]) * TIMES).ravel()
    np.testing.assert_allclose(mo.predict(slope_fit.fitted_model, table)["PRED"], expected)
    residuals = mo.residuals(slope_fit, replicates=100, threads=1)
    np.testing.assert_allclose(residuals["PRED"], expected)
    class_slopes = residuals["MIXCLASS"].map(values).astype(float)
    individual = np.repeat(slope_fit.individuals["base"].to_numpy(), len(TIMES)) + class_slopes * residuals["TIME"]
    np.testing.assert_allclose(residuals["IPRED"], individual)
    assert residuals[["CWRES", "NPDE"]].std().tolist() == pytest.approx([1, 1], abs=0.1)


def test_forecast_is_a_mixture_of_conditional_distributions():
    values = {"base": 10, "low": 0.5, "high": 1.8, "intercept": -6, "beta": 0.08, "low_sd": 0.7, "high_sd": 1.1}
    y, times, variances = np.array([[10.0, 11.4]]), TIMES[:2], np.array([0.7, 1.1]) ** 2
    posteriors = special.softmax(compute_slope_terms(y, 70.0, *values.values(), 2, times))
    precisions, class_slopes = 1 / 4 + 2 / variances, np.array([0.5, 1.8])
    means = 10 + (y - 10 - class_slopes[:, None] * times).sum(axis=1) / variances / precisions + 5 * class_slopes
    table = make_table(y, times, WT=70.0)
    row = mo.forecast(slopes, table, times=[5], at=values, draws=4000, threads=1).iloc[-1]
    levels = [posteriors @ stats.norm.cdf(row[x], means, precisions**-0.5) for x in ("LOW", "IPRED", "HIGH")]
    assert levels == pytest.approx([0.05, 0.5, 0.95], abs=0.02)


def test_three_simulated_classes_are_recovered():
    @mo.model
    def model(TIME, down=mo.Real(-1), flat=mo.Normal(0.5, sd=0.2), up=mo.Real(2), a=mo.Real(0.5), b=mo.Real(-0.5)):
        group = mo.mixture(down=1, flat=mo.exp(a), up=mo.exp(b))
        return mo.observe.Normal(group.select(down=down, flat=flat, up=up) * TIME, sd=0.5)

    design = {"ID": np.repeat(np.arange(700), len(TIMES)), "TIME": np.tile(TIMES, 700)}
    simulation = mo.simulate(model, design, threads=1)
    fit = mo.fit(model, simulation.dataset(), start={"down": 0, "flat": 0, "up": 0, "a": 0, "b": 0}, **OPTIONS)
    assert fit.arrived
    assert all(abs(fit.values[x] - start) < 3 * fit.estimates[x].se for x, start in model.starts.items())
    means = simulation.summary(by="MIXCLASS").query("TIME == 1").set_index("MIXCLASS")["MEAN"]
    assert means.to_dict() == pytest.approx({"down": -1, "flat": 0.5, "up": 2}, abs=0.15)
    simulated = simulation.table.groupby("ID", sort=False)["MIXCLASS"].first().to_numpy()
    assert (fit.classes["MIXCLASS"].to_numpy() == simulated).mean() > 0.98


@pytest.mark.parametrize("method", ["auto", "newton"])
def test_class_in_which_most_subjects_are_impossible_matches_quadrature(method):
    @mo.model
    def model(rate=mo.LogNormal(1), p=mo.Fraction(0.5)):
        return mo.observe.Poisson(mo.where(mo.mixture(never=p, active=1 - p) == "never", 0, rate))

    rng, (nodes, log_weights) = np.random.default_rng(3), make_normal_grid(61)
    y = rng.poisson(rng.lognormal(0, 0.6, (100, 1)) * (rng.random((100, 1)) > 0.3), (100, len(TIMES)))

    def compute_deviance(rate, p, sd):
        log_densities = stats.poisson.logpmf(y, rate * np.exp(sd * nodes)[:, None, None]).sum(axis=2)
        active = np.exp(special.logsumexp(log_densities + log_weights[:, None], axis=0))
        return -2 * np.log(p * ~y.any(axis=1) + (1 - p) * active).sum()

    exact = find_exact_fit(compute_deviance, {"rate": 1, "p": 0.3, "sd(rate)": 0.6})
    assert_matches(mo.fit(model, make_table(y, TIMES), method=method, **OPTIONS), exact)


def test_clearance_ratio_matches_quadrature():
    @mo.model
    def model(cl=mo.LogNormal(1), ratio=mo.Positive(0.8), v=mo.Positive(8), p=mo.Fraction(0.5), a=mo.Positive(1)):
        group = mo.mixture(fast=1 - p, slow=p)
        return mo.observe.Normal(mo.pk(cl=cl * group.select(fast=1, slow=ratio), v=v), sd=a)

    rng, times, (nodes, log_weights) = np.random.default_rng(4), np.array([1.0, 4, 10]), make_normal_grid(81)
    clearances = rng.lognormal(0.7, 0.25, (60, 1)) * np.where(rng.random((60, 1)) < 0.3, 0.3, 1)
    y = 10 * np.exp(-clearances / 10 * times) + 0.4 * rng.normal(size=(60, 3))

    def compute_deviance(cl, ratio, v, p, a, sd):
        rates = np.outer([1, ratio], cl / v * np.exp(sd * nodes))[:, :, None, None]
        log_densities = log_normal_density(y, 100 / v * np.exp(-rates * times), a).sum(axis=3)
        joint = log_densities + log_weights[:, None] + np.log([1 - p, p])[:, None, None]
        return -2 * special.logsumexp(joint, axis=(0, 1)).sum()

    exact = find_exact_fit(compute_deviance, {"cl": 2, "ratio": 0.3, "v": 10, "p": 0.3, "a": 0.4, "sd(cl)": 0.25})
    assert_matches(mo.fit(model, make_table(y, times, dose=100), **OPTIONS), exact)


@mo.model
def levels(low=mo.Real(-0.5), high=mo.Real(0.5), p=mo.Fraction(0.5), a=mo.Positive(1)):
    return mo.observe.Normal(mo.mixture(low=p, high=1 - p).select(low=low, high=high), sd=a)


def test_needless_mixture_is_reported_and_gets_no_chi_square_test():
    @mo.model
    def single(low=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(low, sd=a)

    y = np.random.default_rng(5).normal(size=(60, len(TIMES)))
    fit, single_fit = (mo.fit(model, make_table(y, TIMES), **OPTIONS) for model in (levels, single))
    assert "do not support 2 classes" in fit.explanation or "is empty" in fit.explanation
    single_deviance = -2 * log_normal_density(y, y.mean(), y.std()).sum()
    increase = min(removal.increase for removal in fit.class_removals)
    assert increase == pytest.approx(single_deviance - fit.minus_2_log_likelihood, abs=0.1)
    comparison = mo.compare(single_fit, fit, nested=True)
    assert not comparison.tests
    assert "number of classes" in str(comparison).replace("\n", " ")


@pytest.mark.parametrize(("prior_mean", "excesses"), [(-8, []), (8, [-3.2]), (25, None)])
def test_slight_asymmetry_exchanges_no_names_and_widens_no_interval(prior_mean, excesses):
    y = np.random.default_rng(7).normal(np.repeat([-1, 1], 20)[:, None], 0.3, (40, len(TIMES)))
    # The penalty at low = -1 exceeds that at low = 1 by 0.4 times the prior's mean.
    model = levels.with_priors(mo.NormalPrior({"low": (prior_mean, 10**0.5)}))
    fit = mo.fit(model, make_table(y, TIMES), **OPTIONS)
    estimate, expected = fit.estimates["low"], 1 if excesses is None else -1
    assert [estimate.low, estimate.high] == pytest.approx([expected] * 2, abs=0.2)
    assert [x.excess for x in fit.other_maxima if x.excess < 0] == pytest.approx(excesses or [], abs=0.3)
    assert ("names exchanged" in " ".join(str(fit).split())) == bool(excesses)


def test_empty_class_is_reported():
    y = np.random.default_rng(6).normal(size=(40, len(TIMES)))
    fit = mo.fit(levels.fixing({"low": -20}), make_table(y, TIMES), **OPTIONS)
    assert (fit.verdict, fit.boundary) == ("arrived", ("p",))
    assert "The class low is empty" in fit.explanation
    assert fit.minus_2_log_likelihood == pytest.approx(-2 * log_normal_density(y, y.mean(), y.std()).sum(), abs=0.05)


def test_invalid_declarations_are_refused():
    def with_random_probability(p=mo.LogitNormal(0.5)):
        return mo.observe.Normal(mo.mixture(a=p, b=1 - p).number, sd=1)

    def with_unused_class(p=mo.Fraction(0.5)):
        mo.mixture(a=p, b=1 - p)
        return mo.observe.Normal(p, sd=1)

    def with_unknown_name(p=mo.Fraction(0.5)):
        return mo.observe.Normal(mo.mixture(a=p, b=1 - p).select(a=1, c=2), sd=1)

    def with_selected_distribution(p=mo.Fraction(0.5)):
        return mo.mixture(a=p, b=1 - p).select(a=mo.observe.Poisson(1), b=mo.observe.Poisson(2))

    for function, message in (
        (with_selected_distribution, "Select the arguments"),
        (with_random_probability, "class a depends on p"),
        (with_unused_class, "No formula depends on the class"),
        (with_unknown_name, r"each of \['a', 'b'\]"),
    ):
        with pytest.raises(mo.ModelError, match=message):
            mo.model(function)


def test_invalid_fits_are_refused(slope_study):
    @mo.model
    def excessive(p=mo.Real(1.5)):
        return mo.observe.Normal(mo.mixture(a=p, b=1 - p).number, sd=1)

    table = slope_study[2]
    with pytest.raises(mo.ModelError, match=r"probabilities are a 1\.5, b -0\.5"):
        mo.fit(excessive, table, **OPTIONS)
    with pytest.raises(mo.DataError, match=r"line 3.*WT.*baseline"):
        mo.fit(slopes, table | {"WT": table["WT"] + table["TIME"]}, **OPTIONS)
    with pytest.raises(mo.ModelError, match='"classic" cannot fit a mixture'):
        mo.fit(slopes, table, method="classic", **OPTIONS)
