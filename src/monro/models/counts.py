"""Log probabilities and tail probabilities of counts, accurate for any count and up to the edges of each parameter.

The probabilities have Loader's saddle-point form, in which no two terms of the size of `count * log(count)` cancel.
"""

from __future__ import annotations

import math

import numpy as np

from monro.compiler import (
    Expr,
    Value,
    compute_beta_fraction,
    compute_ratio_divergence,
    compute_stirling_error,
    convert_to_expr,
    log1p,
    log_scaled_factorial,
    maximum,
    where,
)
from monro.models.observation_model import FloatArray, RowEvaluator

# With this dispersion, a negative binomial count equals a Poisson count to rounding error.
MIN_DISPERSION = 1e-50
# Smaller tail probabilities lose precision to underflow.
_MIN_TAIL_PROBABILITY = 1e-250
# SciPy's Poisson distribution function is inaccurate in the tails of larger counts.
_MAX_GAMMA_COUNT = 1e5


def _compute_half_deviance(count: Expr, mean: Expr) -> Expr:
    """Return `count * log(count / mean) + mean - count`."""
    deviance = where((count == 0) | (mean == math.inf), mean, count * compute_ratio_divergence(mean * (1 / count)))
    return where(mean >= 0, deviance, math.nan)


def log_poisson_probability(count: Expr, mean: Expr) -> Expr:
    """Return the log probability of `count`; NaN for a negative `mean`."""
    return -_compute_half_deviance(count, mean) - log_scaled_factorial(count)


def log_binomial_probability(successes: Expr, trials: Expr, p: Expr, complement: Expr) -> Expr:
    """Return the log probability of `successes`. `complement` is 1 - p; the result is NaN if either is negative."""
    failures = trials - successes
    log_coefficient = log_scaled_factorial(trials) - log_scaled_factorial(successes) - log_scaled_factorial(failures)
    deviance = _compute_half_deviance(successes, trials * p) + _compute_half_deviance(failures, trials * complement)
    return log_coefficient - deviance


def log_negative_binomial_probability(count: Expr, mean: Expr, dispersion: Expr) -> Expr:
    """Return the log probability of `count`; NaN for a negative `mean` or `dispersion`."""
    dispersion = limit_dispersion(dispersion)
    shape, shrinkage = 1 / dispersion, 1 / (1 + dispersion * mean)
    # The conditional mean of the gamma-distributed factor on `mean`. The first form is the more accurate near 1.
    offset = dispersion * (count - mean) * shrinkage
    factor = where(offset > -0.5, 1 + offset, (1 + dispersion * count) * shrinkage)
    log_coefficient = compute_stirling_error(count + shape, shape / (count + shape)) - compute_stirling_error(shape)
    log_mixing = log_coefficient - shape * compute_ratio_divergence(factor)
    return where(mean >= 0, log_poisson_probability(count, factor * mean) + log_mixing, math.nan)


def limit_dispersion(dispersion: Value) -> Expr:
    """Return `dispersion` with a finite reciprocal, or NaN if it is negative."""
    return where(convert_to_expr(dispersion) >= 0, maximum(dispersion, MIN_DISPERSION), math.nan)


def log_binomial_tails(
    evaluate: RowEvaluator, successes: Expr, trials: Expr, p: Expr, complement: Expr
) -> tuple[FloatArray, FloatArray]:
    """Return log P(N < successes) and log P(N > successes)."""

    def log_upper_tail(count: Expr, p: Expr, complement: Expr) -> FloatArray:
        a, b, odds = count + 1, trials - count, p / complement
        tail = _compute_incomplete_beta(evaluate(a), evaluate(b), evaluate(odds))
        log_first = log_binomial_probability(a, trials, p, complement)
        return _log_tail(evaluate, tail, b <= 0, log_first, compute_beta_fraction(a, b, odds))

    return log_upper_tail(trials - successes, complement, p), log_upper_tail(successes, p, complement)


def log_count_tails(
    evaluate: RowEvaluator, count: Expr, mean: Expr, dispersion: Value = 0.0
) -> tuple[FloatArray, FloatArray]:
    """Return log P(N < count) and log P(N > count) for a negative binomial count, or by default a Poisson count."""
    from scipy.special import pdtr, pdtrc

    dispersion = limit_dispersion(dispersion)
    shape, odds, counts = 1 / dispersion, dispersion * mean, evaluate(count)
    if np.all(evaluate(dispersion) == MIN_DISPERSION) and np.all(counts < _MAX_GAMMA_COUNT):
        below, above = pdtr(counts - 1, evaluate(mean)), pdtrc(counts, evaluate(mean))
    else:
        below = _compute_incomplete_beta(evaluate(shape), counts, evaluate(1 / odds))
        above = _compute_incomplete_beta(counts + 1, evaluate(shape), evaluate(odds))
    log_previous = log_negative_binomial_probability(count - 1, mean, dispersion) + log1p(dispersion * (count - 1))
    log_next = log_negative_binomial_probability(count + 1, mean, dispersion) + log1p(odds)
    return (
        _log_tail(evaluate, below, count == 0, log_previous, compute_beta_fraction(shape, count, 1 / odds)),
        _log_tail(evaluate, above, mean == 0, log_next, compute_beta_fraction(count + 1, shape, odds)),
    )


def _compute_incomplete_beta(a: FloatArray, b: FloatArray, odds: FloatArray) -> FloatArray:
    """Return I_x(a, b) at x = odds / (1 + odds), from whichever of x and 1 - x is smaller and so has no rounding."""
    from scipy.special import betainc, betaincc

    probability, is_small = np.empty(odds.shape), odds <= 1
    probability[is_small] = betainc(a[is_small], b[is_small], odds[is_small] / (1 + odds[is_small]))
    probability[~is_small] = betaincc(b[~is_small], a[~is_small], 1 / (1 + odds[~is_small]))
    return probability


def _log_tail(
    evaluate: RowEvaluator, tail: FloatArray, is_empty: Expr, log_leading: Expr, fraction: Expr
) -> FloatArray:
    """Return log(tail), or where `tail` underflows, `log_leading - log(fraction)`."""
    is_nonempty = evaluate(is_empty) == 0
    with np.errstate(divide="ignore", invalid="ignore"):
        log_tail: FloatArray = np.log(np.where(is_nonempty, tail, 0))
        if (has_underflow := is_nonempty & (tail < _MIN_TAIL_PROBABILITY)).any():
            far_tail = np.fmax(evaluate(log_leading) - np.log(evaluate(fraction)), -np.inf)
            log_tail = np.where(has_underflow, far_tail, log_tail)
    return log_tail
