"""The observation models at the edges of their ranges, against mpmath, in NumPy and in compiled code."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
from lanes import map_lanes
from scipy import stats

import monro as mo
from monro.compiler import convert_to_expr, evaluate_graph, make_symbol
from monro.models.columns import CENSORED, DV, LIMIT, PREVIOUS, SD_FLOOR
from monro.population.simulation.generators import ColumnwiseGenerator

FIRST, SECOND, THIRD, BOUND = map(make_symbol, ("first", "second", "third", "bound"))
INF = math.inf


@pytest.fixture(autouse=True)
def use_high_precision():
    with mp.workdps(60):
        yield


def bind_columns(symbols, rows):
    return {SD_FLOOR: 0.0, PREVIOUS: 0.0} | dict(zip(symbols, np.array(rows, float).T, strict=True))


def create_evaluator(bindings):
    shape = np.broadcast_shapes(*map(np.shape, bindings.values()))
    return lambda value: np.broadcast_to(evaluate_graph([convert_to_expr(value)], bindings)[0], shape)


def assert_rows_match(actual, expected, rows, tolerance=1e-8):
    expected = np.array(expected, float)
    is_close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    assert not [(rows[i], actual[i], expected[i]) for i in np.flatnonzero(~is_close)]


def assert_log_likelihoods(model, symbols, rows, compute_expected, censored=False):
    """Also require information weights that are finite and not negative wherever the row is possible."""
    bindings, expected = bind_columns(symbols, rows), [compute_expected(*map(mp.mpf, row)) for row in rows]
    roots = [model.log_likelihood(censored), *(weight for _, weight in model.compute_information_terms(censored))]
    for actual, *weights in (map(create_evaluator(bindings), roots), map_lanes(roots, bindings)):
        assert_rows_match(actual, expected, rows)
        weights = np.array(weights)[:, np.isfinite(actual)]
        assert (weights >= 0).all() and np.isfinite(weights).all()


def assert_tails(model, symbols, rows, compute_expected):
    actual = model.log_tail_probabilities(create_evaluator(bind_columns(symbols, rows)), False)
    expected = np.array([compute_expected(*map(mp.mpf, row)) for row in rows], float).T
    for actual_tail, expected_tail in zip(actual, expected, strict=True):
        assert_rows_match(actual_tail, expected_tail, rows, 1e-7)


def log_power(exponent, base):
    return exponent * mp.log(base) if exponent else 0


def log_count_probability(count, mean, dispersion=0):
    if dispersion < 1e-100:
        return log_power(count, mean) - mean - mp.loggamma(count + 1)
    with mp.workdps(120):
        shape, odds = 1 / dispersion, dispersion * mean
        log_coefficient = mp.loggamma(count + shape) - mp.loggamma(shape) - mp.loggamma(count + 1)
        return log_coefficient + log_power(count, odds) - (count + shape) * mp.log1p(odds)


def log_binomial_probability(count, trials, p, complement):
    return mp.log(mp.binomial(trials, count)) + log_power(count, p) + log_power(trials - count, complement)


def compute_expit(logit):
    return 1 / (1 + mp.exp(-logit))


def list_counts(mean, sd):
    """Return small counts, and counts around and far from `mean`."""
    return {0, 1, 7, *(max(round(mean + z * sd), 0) for z in (-50, -2, 0, 1, 50))}


def test_poisson_and_negative_binomial_probabilities():
    means, dispersions = (0, 1e-200, 1e-9, 0.3, 12, 4e4, 1e9, 1e15), (0, 1e-300, 1e-31, 1e-14, 1e-8, 0.11, 3, 1e9, 1e50)
    rows = [(count, mean) for mean in means for count in list_counts(mean, mean**0.5)]
    assert_log_likelihoods(mo.observe.Poisson(FIRST), (DV, FIRST), rows, log_count_probability)
    rows = [(*row, dispersion) for row in rows for dispersion in dispersions]
    assert_log_likelihoods(mo.observe.NegativeBinomial(FIRST, SECOND), (DV, FIRST, SECOND), rows, log_count_probability)


def test_binomial_probabilities():
    logits = (-INF, -1e18, -800, -40, -0.4, 0, 25, 40, 800, INF)
    for trials in (1, THIRD):
        sizes = (1,) if trials is not THIRD else (0, 1, 20, 1e6, 1e14)
        pairs = [
            (count, size) for size in sizes for count in {size, *list_counts(0.4 * size, size**0.5)} if count <= size
        ]
        assert_log_likelihoods(
            mo.observe.Binomial(FIRST, trials=trials),
            (DV, THIRD, FIRST),
            [(*pair, p) for pair in pairs for p in (0, 1e-200, 1e-14, 0.4, 1 - 1e-14, 1)],
            lambda count, size, p: log_binomial_probability(count, size, p, 1 - p),
        )
        assert_log_likelihoods(
            mo.observe.Binomial(logit=FIRST, trials=trials),
            (DV, THIRD, FIRST),
            [(*pair, logit) for pair in pairs for logit in logits],
            lambda count, size, logit: log_binomial_probability(count, size, *map(compute_expit, (logit, -logit))),
        )


@pytest.mark.parametrize(
    "model",
    [
        mo.observe.Poisson(-0.1),
        mo.observe.NegativeBinomial(-5, 1),
        mo.observe.NegativeBinomial(5, -0.01),
        mo.observe.Bernoulli(1.1),
        mo.observe.Binomial(-0.1, trials=2),
        mo.observe.Binomial(1.1, trials=2),
        mo.observe.Student(0, 1, -3),
    ],
)
def test_arguments_outside_their_range_have_no_likelihood(model):
    assert np.isnan(create_evaluator({DV: np.arange(2.0), SD_FLOOR: 0})(model.log_density())).all()


def sum_tails(count, compute_log_probability, compute_ratio, max_count=INF):
    """Return the log tails by summation. `compute_ratio(k)` is P(k + 1) / P(k)."""

    def sum_tail(first, step):
        if not 0 <= first <= max_count or (log_first := compute_log_probability(first)) == -INF:
            return -INF
        total, term, k = 1.0, 1.0, float(first)
        while term > 1e-18 * total and 0 <= k + step <= max_count:
            term *= compute_ratio(k) if step > 0 else 1 / compute_ratio(k - 1)
            total, k = total + term, k + step
        return log_first + mp.log(total)

    # Sum the tail whose terms decrease, and obtain the other as the complement.
    step = 1 if count < max_count and compute_ratio(float(count)) < 1 else -1
    summed = sum_tail(count + step, step)
    other = mp.log(max(-mp.expm1(compute_log_probability(count)) - mp.exp(summed), 0))
    return (other if count else -INF, summed) if step > 0 else (summed, other if count < max_count else -INF)


def test_count_tail_probabilities():
    def compute_expected(count, mean, dispersion=0):
        rate, alpha = float(mean / (1 + dispersion * mean)), float(dispersion)
        return sum_tails(
            count, lambda k: log_count_probability(k, mean, dispersion), lambda k: rate * (1 + alpha * k) / (k + 1)
        )

    for means in ((1e-200, 1e-9, 0.3, 12, 2000), (3e7,)):
        rows = [
            (count, mean) for mean in means for count in {900, int(mean + 6 * mean**0.5), *list_counts(mean, mean**0.5)}
        ]
        assert_tails(mo.observe.Poisson(FIRST), (DV, FIRST), rows, compute_expected)
        dispersions = (0, 1e-30, 1e-14, 1e-8, *(0.01, 0.9) * (len(means) > 1))
        rows = [(*row, dispersion) for row in rows for dispersion in dispersions]
        assert_tails(mo.observe.NegativeBinomial(FIRST, SECOND), (DV, FIRST, SECOND), rows, compute_expected)


def test_binomial_tail_probabilities():
    def compute_expected(count, trials, logit):
        p, complement = compute_expit(logit), compute_expit(-logit)
        return sum_tails(
            count,
            lambda k: log_binomial_probability(k, trials, p, complement),
            lambda k: (trials - k) / (k + 1) * p / complement,
            trials,
        )

    pairs = [(0, 1), (1, 1), (0, 20), (9, 20), (20, 20), (3, 1e5), (40_100, 1e5), (99_990, 1e5)]
    rows = [(*pair, logit) for pair in pairs for logit in (-800, -40, -0.4, 3, 40, 800)]
    assert_tails(mo.observe.Binomial(logit=FIRST, trials=THIRD), (DV, THIRD, FIRST), rows, compute_expected)
    certain = create_evaluator({DV: np.array([0.0, 3, 0, 3]), FIRST: np.array([0.0, 0, 1, 1])})
    tails = mo.observe.Binomial(FIRST, trials=3).log_tail_probabilities(certain, False)
    np.testing.assert_array_equal(np.exp(tails), [[0, 1, 0, 0], [0, 0, 1, 0]])


def test_ordered_probabilities_and_tails():
    def compute_tails(level, predictor, gap):
        below = compute_expit([0, gap][int(level) - 1] - predictor) if level else 0
        return below, compute_expit(predictor - [0, gap][int(level)]) if level < 2 else 0

    def compute_expected(*row):
        with mp.workdps(500):
            return mp.log(1 - sum(compute_tails(*row)))

    model, symbols = mo.observe.Ordered(FIRST, [0, SECOND]), (DV, FIRST, SECOND)
    rows = list(itertools.product((0, 1, 2), (-INF, -900, -40, 0.3, 40, 900, INF), (1e-30, 1, 100)))
    assert_log_likelihoods(model, symbols, rows, compute_expected)
    assert_tails(model, symbols, rows, lambda *row: list(map(mp.log, compute_tails(*row))))


def test_event_probabilities_and_tails():
    rows, symbols = list(itertools.product((0, 1), (0, 1e-200, 1e-12, 0.5, 900, 1e30))), (DV, FIRST)
    single, repeated = (mo.observe.Event(FIRST, cumulative=FIRST, repeated=flag) for flag in (False, True))
    assert_log_likelihoods(single, symbols, rows, lambda dv, hazard: log_power(dv, hazard) - hazard)
    assert_log_likelihoods(
        single, symbols, rows, lambda dv, hazard: mp.log(-mp.expm1(-hazard)) if dv else -hazard, True
    )
    assert_log_likelihoods(repeated, symbols, [*rows, (1e12, 1e12)], log_count_probability, True)
    assert_tails(single, symbols, rows, lambda dv, hazard: (-hazard if dv else -INF, mp.log(-mp.expm1(-hazard))))


def compute_density(z, df):
    if df > 1e20:
        return mp.npdf(z)
    return mp.exp(-(df + 1) / 2 * mp.log1p(z * z / df)) / (mp.sqrt(df) * mp.beta(df / 2, 0.5))


def compute_survival(z, df):
    if z < 0:
        return 1 - compute_survival(-z, df)
    if z == INF or df > 1e20:
        return mp.ncdf(-z)
    if df < 1e3:
        return mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
    # mpmath's incomplete beta function is slow for a large df.
    scale, peak = (df + z * z) / (df * (1 + z)), compute_density(z, df)
    with mp.workdps(20):
        integral = mp.quad(
            lambda t: mp.exp(-(df + 1) / 2 * mp.log1p(t * scale * (2 * z + t * scale) / (df + z * z))), [0, 10, 80]
        )
    return peak * scale * integral


def compute_mass(low, high, df):
    if low + high < 0:
        low, high = -high, -low
    return compute_survival(low, df) - compute_survival(high, df) if low < high else mp.mpf(0)


def log_continuous_likelihood(dv, censoring, limit, centre, sd, df=INF, bound=-INF):
    def standardise(value):
        return (value - centre) / sd

    if censoring:
        low, high = sorted([dv, -censoring * INF if mp.isnan(limit) else limit])
        likelihood = compute_mass(standardise(max(low, bound)), standardise(high), df)
    else:
        likelihood = compute_density(standardise(dv), df) / sd * (dv >= bound)
    return mp.log(likelihood / compute_survival(standardise(bound), df))


CONTINUOUS_SYMBOLS = (DV, CENSORED, LIMIT, FIRST, SECOND, THIRD, BOUND)
# DV, CENS and LIMIT.
MEASURED_ROWS, CENSORED_ROWS = [(1, 0, math.nan)], [(1, 1, math.nan), (1, -1, math.nan), (1, 1, 0), (1, -1, 1.001)]


def assert_continuous_model(model, arguments, compute_expected=log_continuous_likelihood):
    for data_rows in (MEASURED_ROWS, CENSORED_ROWS):
        rows = [(*row, *values) for row in data_rows for values in arguments]
        assert_log_likelihoods(model, CONTINUOUS_SYMBOLS[: len(rows[0])], rows, compute_expected, bool(rows[0][1]))


def test_normal_probabilities():
    arguments = list(itertools.product((-1e18, -3e5, -40, 0.4, 1, 9, 1e6), (1e-12, 0.01, 1, 3e3, 1e9, 1e25)))
    assert_continuous_model(mo.observe.Normal(FIRST, SECOND), arguments)
    with mp.workdps(120):
        truncated = [(*values, INF, bound) for values in arguments for bound in (0, 0.999, 1.0005)]
        assert_continuous_model(mo.observe.Normal(FIRST, SECOND, truncated_below=BOUND), truncated)


def test_log_normal_probabilities():
    def compute_expected(dv, censoring, limit, centre, sd):
        # A prediction of 0 is the limit of small ones.
        if not centre:
            return 0 if censoring == 1 else -INF
        return log_continuous_likelihood(mp.log(dv), censoring, mp.log(limit), mp.log(centre), sd)

    arguments = list(itertools.product((0, 1e-200, 0.4, 1, 1e200), (1e-12, 0.2, 1e12)))
    for bound in (None, 0):
        assert_continuous_model(mo.observe.LogNormal(FIRST, SECOND, truncated_below=bound), arguments, compute_expected)


def test_student_probabilities():
    scales = [(-40, 1), (-0.8, 1), (1, 1), (2.7, 1), (4, 1), (0.3, 1e12)]
    arguments = [(*values, df) for values in scales for df in (1e-4, 0.5, 4, 200, 1e200, INF)]
    arguments += [(-1e18, 1, 3), (1e6, 1e-60, 0.5), *((*values, df) for values in scales[:4] for df in (1e7, 1e15))]
    assert_continuous_model(mo.observe.Student(FIRST, SECOND, THIRD), arguments)
    truncated = [(centre, 1, df, 0) for centre in (-60, 2) for df in (0.5, 30, INF)]
    assert_continuous_model(mo.observe.Student(FIRST, SECOND, THIRD, truncated_below=BOUND), truncated)
    far_tail = compute_survival(mp.mpf(1e200), mp.mpf(2))
    tails = mo.observe.Student(0, 1, 2).log_tail_probabilities(create_evaluator({DV: 1e200, SD_FLOOR: 0}), False)
    assert tails == pytest.approx((0, float(mp.log(far_tail))))


def draw_sample(model, size=4000):
    generator = ColumnwiseGenerator(np.random.default_rng(1).spawn(2))
    return model.draw_observations(create_evaluator({DV: np.ones((size // 2, 2)), SD_FLOOR: 0}), generator).ravel()


@pytest.mark.parametrize("centre", [1, -4.9, -5.1, -60, -1e9])
@pytest.mark.parametrize("df", [None, 0.5, 8, INF])
def test_truncated_draws_follow_the_conditional_distribution(centre, df):
    arguments = (centre, 1) if df is None else (centre, 1, df)
    draws = draw_sample((mo.observe.Normal if df is None else mo.observe.Student)(*arguments, truncated_below=0))
    probabilities, df = np.array([0.05, 0.3, 0.6, 0.95]), df or INF
    survivals = [compute_survival(mp.mpf(x) - centre, df) for x in (0, *np.quantile(draws, probabilities))]
    assert draws.min() >= 0
    np.testing.assert_allclose([float(1 - x / survivals[0]) for x in survivals[1:]], probabilities, atol=0.025)


@pytest.mark.parametrize("dispersion", [0, 1e-300, 1e-20])
def test_negative_binomial_draws_tend_to_poisson(dispersion):
    draws = draw_sample(mo.observe.NegativeBinomial(6, dispersion))
    np.testing.assert_allclose([(draws <= k).mean() for k in range(15)], stats.poisson.cdf(range(15), 6), atol=0.025)


@pytest.mark.parametrize(
    ("model", "mean", "variance"),
    [
        (mo.observe.Poisson(9e14), 9e14, 9e14),
        (mo.observe.Binomial(0.5, trials=9e14), 4.5e14, 2.25e14),
        (mo.observe.Student(3, 2, INF), 3, 4),
    ],
)
def test_draws_tend_to_normal(model, mean, variance):
    assert stats.kstest((draw_sample(model, 100_000) - mean) / variance**0.5, "norm").pvalue > 0.01


def test_degenerate_draws_are_constant():
    for model, expected in (
        (mo.observe.Poisson(0), 0),
        (mo.observe.NegativeBinomial(0, 2), 0),
        (mo.observe.Binomial(1, trials=7), 7),
        (mo.observe.Bernoulli(logit=-INF), 0),
        (mo.observe.Ordered(INF, [0, 1]), 2),
        (mo.observe.Ordered(-INF, [0, 1]), 0),
        (mo.observe.Normal(3, 0), 3),
        (mo.observe.LogNormal(0, 1, truncated_below=0), 0),
    ):
        assert (draw_sample(model, 50) == expected).all()
