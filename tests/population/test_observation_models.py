"""Every observation model, fitted and compared with quadrature over SciPy's densities."""

import numpy as np
import pytest
from oracles import assert_matches, find_exact_fit, integrate_deviance, log_normal_density, make_normal_grid, make_table
from scipy import special, stats

import monro as mo

Z, LOG_WEIGHTS = make_normal_grid(81)
Z = Z[:, None, None]
TIMES = np.arange(5.0)
SUBJECT_COUNT = 60


def draw_predictors(seed):
    rng = np.random.default_rng(seed)
    return rng, 1.5 - 0.4 * TIMES + 0.6 * rng.normal(size=(SUBJECT_COUNT, 1))


def assert_fit_matches_quadrature(build_observation_model, log_density, y, truth=None, **columns):
    """The predictor is mean + slope * TIME; `build_observation_model` may use up to two more positive parameters."""
    names = list(truth or {})

    @mo.model
    def model(
        TIME,
        DV,
        mean=mo.Normal(1, sd=1),
        slope=mo.Real(0),
        s=mo.Positive(1, fixed="s" not in names),
        t=mo.Positive(2, fixed="t" not in names),
    ):
        return build_observation_model(mean + slope * TIME, DV, s, t)

    def compute_deviance(mean, slope, sd, *extra_parameters):
        return integrate_deviance(log_density(mean + slope * TIMES + sd * Z, *extra_parameters), LOG_WEIGHTS)

    exact = find_exact_fit(compute_deviance, {"mean": 1.5, "slope": -0.4, "sd(mean)": 0.6, **(truth or {})})
    for method in ("auto", "newton"):
        assert_matches(mo.fit(model, make_table(y, TIMES, **columns), method=method), exact)


def test_log_normal_errors():
    rng, x = draw_predictors(1)
    y = np.exp(x + 0.4 * rng.normal(size=x.shape))
    log_density = lambda x, s: stats.lognorm.logpdf(y, s, scale=np.exp(x))  # noqa: E731
    assert_fit_matches_quadrature(lambda x, dv, s, t: mo.observe.LogNormal(mo.exp(x), sd=s), log_density, y, {"s": 0.4})


def test_student_with_estimated_degrees_of_freedom():
    rng, x = draw_predictors(2)
    y = x + 0.5 * rng.standard_t(3, size=x.shape)
    log_density = lambda x, s, t: stats.t.logpdf(y, t, x, s)  # noqa: E731
    assert_fit_matches_quadrature(
        lambda x, dv, s, t: mo.observe.Student(x, sd=s, df=t), log_density, y, {"s": 0.5, "t": 3}
    )


def test_left_right_and_interval_censoring():
    rng, x = draw_predictors(3)
    uncensored = x + 0.5 * rng.normal(size=x.shape)
    censoring, y = (uncensored < 0.3) * 1 - (uncensored > 2), np.clip(uncensored, 0.3, 2)
    limit = np.where((censoring == 1) & (uncensored > -0.5) & (TIMES > 2), -0.5, np.nan)

    def log_density(x, s):
        interval_probability = special.ndtr((y - x) / s) - special.ndtr((np.nan_to_num(limit, nan=-np.inf) - x) / s)
        return np.select(
            [censoring == 1, censoring == -1],
            [np.log(interval_probability), special.log_ndtr((x - y) / s)],
            log_normal_density(y, x, s),
        )

    assert_fit_matches_quadrature(
        lambda x, dv, s, t: mo.observe.Normal(x, sd=s), log_density, y, {"s": 0.5}, CENS=censoring, LIMIT=limit
    )


def test_censoring_with_truncation_at_zero():
    rng, x = draw_predictors(4)
    uncensored = stats.truncnorm.rvs(-x / 0.5, np.inf, x, 0.5, random_state=rng)
    censoring, y = (uncensored < 0.3) * 1, np.maximum(uncensored, 0.3)

    def log_density(x, s):
        log_interval_probability = np.log(special.ndtr((x - 0) / s) - special.ndtr((x - y) / s))
        return np.where(censoring == 1, log_interval_probability, log_normal_density(y, x, s)) - special.log_ndtr(x / s)

    assert_fit_matches_quadrature(
        lambda x, dv, s, t: mo.observe.Normal(x, sd=s, truncated_below=0), log_density, y, {"s": 0.5}, CENS=censoring
    )


@pytest.mark.parametrize("keyword", ["p", "logit"])
@pytest.mark.parametrize("trials", [1, 6])
def test_bernoulli_and_binomial(keyword, trials):
    rng, x = draw_predictors(5)
    y = rng.binomial(trials, special.expit(2 * x - 1))

    def build_observation_model(x, dv, s, t):
        arguments = {keyword: mo.expit(2 * x - 1) if keyword == "p" else 2 * x - 1}
        return mo.observe.Bernoulli(**arguments) if trials == 1 else mo.observe.Binomial(**arguments, trials=trials)

    assert_fit_matches_quadrature(
        build_observation_model, lambda x: stats.binom.logpmf(y, trials, special.expit(2 * x - 1)), y
    )


@pytest.mark.parametrize("is_user_defined", [False, True])
def test_poisson_built_in_or_user_defined(is_user_defined):
    rng, x = draw_predictors(6)
    y = rng.poisson(np.exp(x))

    def build_observation_model(x, dv, s, t):
        return (
            mo.observe.LogDensity(dv * x - mo.exp(x) - mo.log_gamma(dv + 1))
            if is_user_defined
            else mo.observe.Poisson(mo.exp(x))
        )

    assert_fit_matches_quadrature(build_observation_model, lambda x: stats.poisson.logpmf(y, np.exp(x)), y)


def test_negative_binomial():
    rng, x = draw_predictors(7)
    y = rng.negative_binomial(2, 1 / (1 + 0.5 * np.exp(x)))
    log_density = lambda x, s: stats.nbinom.logpmf(y, 1 / s, 1 / (1 + s * np.exp(x)))  # noqa: E731
    assert_fit_matches_quadrature(
        lambda x, dv, s, t: mo.observe.NegativeBinomial(mo.exp(x), dispersion=s), log_density, y, {"s": 0.5}
    )


def test_ordered_categories():
    rng, x = draw_predictors(8)
    y = 1 + np.digitize(2 * x + rng.logistic(size=x.shape), [0, 1.2, 3])

    def log_density(x, s, t):
        edges = np.array([-np.inf, 0, s, s + t, np.inf])
        return np.log(special.expit(edges[y] - 2 * x) - special.expit(edges[y - 1] - 2 * x))

    assert_fit_matches_quadrature(
        lambda x, dv, s, t: mo.observe.Ordered(2 * x, [0, s, s + t], levels=[1, 2, 3, 4]),
        log_density,
        y,
        {"s": 1.2, "t": 1.8},
    )


def test_repeated_events_counted_between_visits():
    def compute_hazard_increment(x, slope):
        return np.exp(x) * (1 - np.exp(-slope)) / slope * (TIMES > 0)

    @mo.model
    def visits(TIME, mean=mo.Normal(1), slope=mo.Real(-0.1)):
        return mo.observe.Event(mo.exp(mean + slope * TIME), repeated=True, interval_censored=True)

    def compute_deviance(mean, slope, sd):
        return integrate_deviance(
            stats.poisson.logpmf(y, compute_hazard_increment(mean + slope * TIMES + sd * Z, slope)), LOG_WEIGHTS
        )

    rng, x = draw_predictors(9)
    y = rng.poisson(compute_hazard_increment(x, -0.4))
    assert_matches(
        mo.fit(visits, make_table(y, TIMES)),
        find_exact_fit(compute_deviance, {"mean": 1.5, "slope": -0.4, "sd(mean)": 0.6}),
    )


def test_repeated_events_at_exact_times():
    @mo.model
    def relapses(rate=mo.LogNormal(1)):
        return mo.observe.Event(rate, repeated=True)

    rng = np.random.default_rng(10)
    counts = rng.poisson(10 * 0.3 * np.exp(0.6 * rng.normal(size=SUBJECT_COUNT)))
    rows = [(i, t, t < 10) for i, n in enumerate(counts) for t in (*np.sort(rng.uniform(0, 10, n)), 10)]

    def compute_deviance(rate, sd):
        return integrate_deviance(
            counts[:, None] * np.log(rate * np.exp(sd * Z)) - 10 * rate * np.exp(sd * Z), LOG_WEIGHTS
        )

    data = dict(zip(("ID", "TIME", "DV"), np.array(rows, float).T, strict=True))
    assert_matches(mo.fit(relapses, data), find_exact_fit(compute_deviance, {"rate": 0.3, "sd(rate)": 0.6}))


def test_joint_model_with_exact_right_and_interval_censored_events():
    @mo.model
    def joint(cl=mo.LogNormal(2), a=mo.Positive(1), base=mo.Positive(0.1), link=mo.Positive(0.05)):
        conc = mo.pk(cl=cl, v=10)
        return {"drug": mo.observe.Normal(conc, sd=a), "death": mo.observe.Event(hazard=base + link * conc)}

    def compute_cumulative_hazard(t, cl, base, link):
        return base * t + link * 100 / cl * (1 - np.exp(-cl / 10 * t))

    rng, subject_count = np.random.default_rng(11), 150
    cl, days = np.exp(0.4 * rng.normal(size=(subject_count, 1))), np.linspace(1, 40, 391)
    y = 10 * np.exp(-cl / 10 * np.array([0.5, 0.9])) + 0.3 * rng.normal(size=(subject_count, 2))
    end_time = days[
        np.minimum(
            (compute_cumulative_hazard(days, cl, 0.01, 0.008) < rng.exponential(size=(subject_count, 1))).sum(axis=1),
            390,
        )
    ][:, None]
    has_died, is_interval_censored = end_time < 40, (end_time < 40) & (np.arange(subject_count)[:, None] % 3 == 0)

    def compute_deviance(cl, a, base, link, sd):
        individual_cl = cl * np.exp(sd * Z)
        cumulative_hazard, hazard = (
            compute_cumulative_hazard(end_time, individual_cl, base, link),
            base + link * 10 * np.exp(-individual_cl / 10 * end_time),
        )
        event_log_likelihood = np.where(
            is_interval_censored, np.log(-np.expm1(-cumulative_hazard)), has_died * np.log(hazard) - cumulative_hazard
        )
        drug_log_likelihood = log_normal_density(y, 10 * np.exp(-individual_cl / 10 * np.array([0.5, 0.9])), a)
        return integrate_deviance(np.concatenate([drug_log_likelihood, event_log_likelihood], axis=-1), LOG_WEIGHTS)

    times = np.column_stack([np.tile([0.5, 0.9], (subject_count, 1)), end_time])
    data = make_table(
        np.column_stack([y, has_died]),
        times,
        100,
        DVID=["drug", "drug", "death"],
        CENS=is_interval_censored * [0, 0, 1],
    )
    assert_matches(
        mo.fit(joint, data),
        find_exact_fit(compute_deviance, dict(zip(joint.starts, [1, 0.3, 0.01, 0.008, 0.4], strict=True))),
    )
