"""Reusing the draws of a check after a short step: in the next check, and in the final deviance."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.approximation import update_estimate
from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array
from monro.optimisation.objective import Derivatives, Evaluation, MonteCarloError
from monro.optimisation.quadratic import compute_whitening
from monro.population.objectives.likelihood import LikelihoodEstimate, PooledLikelihood

# Limits on extrapolation: the step's squared length in conditional standard errors, which excludes a move along a
# curved ridge; and the increase in log-likelihood that the score's noise predicts.
_MAX_SQUARED_STEP, _MAX_SPURIOUS_INCREASE = 2.0, 0.05
# The error of a quadratic extrapolation, relative to its second-order term.
_TRUNCATION_ERROR = 0.3
# The largest and the smallest useful weight of the earlier draws in a check.
_MAX_WEIGHT, _MIN_WEIGHT = 0.7, 0.1


def _unpack_check(check: Evaluation) -> tuple[Derivatives, MonteCarloError, Array, Array, Array]:
    """Also return the observed information, and the deviations of the score and of that information."""
    derivatives, error = check.derivatives, check.mc_error
    assert derivatives and derivatives.observed_information is not None
    assert error and error.score_deviations is not None and error.information_deviations is not None
    return derivatives, error, derivatives.observed_information, error.score_deviations, error.information_deviations


def extrapolate_likelihood(check: Evaluation, step: Array) -> PooledLikelihood | None:
    """Return the estimate after `step` from an evaluation of the order "information"; None if `step` is too long."""
    derivatives, mc_error, information, deviations, _ = _unpack_check(check)
    counts = mc_error.replicate_counts
    # A Newton step also follows the score's noise, along which the log-likelihood only seems to increase.
    spurious_increase = float(((deviations @ compute_whitening(derivatives.scoring_information)[0]) ** 2).sum())
    is_short = np.abs(information.diagonal()) @ step**2 < _MAX_SQUARED_STEP
    if not (is_short and spurious_increase < _MAX_SPURIOUS_INCREASE and np.isfinite(check.deviance)):
        return None
    # The second-order terms are small, and are shared equally among the units.
    quadratic_term = float(step @ information @ step) / 2
    shared_term = (quadratic_term + spurious_increase * step.any()) / len(counts)
    variances = np.add.reduceat((deviations @ step) ** 2, np.cumsum(counts) - counts)
    variances += mc_error.log_likelihood_variances + (_TRUNCATION_ERROR * quadratic_term) ** 2 / len(counts)
    log_likelihoods = check.log_likelihoods + derivatives.scores @ step - shared_term
    estimate = LikelihoodEstimate(log_likelihoods, variances, mc_error.effective_sample_sizes)
    return PooledLikelihood(estimate, counts * (mc_error.draws_per_replicate // LANE_COUNT))


def plan_pooled_precision(earlier: MonteCarloError, step: Array, factor: float, max_offsets: Array) -> float | None:
    """Return the precision, relative to `earlier`, of a sample after `step` that is to be pooled with it.

    The pool has at least `factor` times that precision. Return None if a sample of its own would be no larger.
    """
    max_weight = min(_MAX_WEIGHT, float((max_offsets / (np.abs(earlier.information_offset + step) + 1e-300)).min()))
    if max_weight < _MIN_WEIGHT or (precision := max(factor - 1, 1 / max_weight - 1)) > factor:
        return None
    return precision


def pool_checks(earlier: Evaluation, likelihood: PooledLikelihood, step: Array, latest: Evaluation) -> Evaluation:
    """Return `latest` with the draws of `earlier` included, unless their deviances contradict each other.

    `step` leads from `earlier` to `latest`, and `likelihood` is `extrapolate_likelihood(earlier, step)`.
    """
    old, old_error, old_information, old_deviations, old_sketches = _unpack_check(earlier)
    new, new_error, new_information, new_deviations, new_sketches = _unpack_check(latest)
    old_counts, new_counts = old_error.replicate_counts, new_error.replicate_counts
    estimate = LikelihoodEstimate(
        latest.log_likelihoods, new_error.log_likelihood_variances, new_error.effective_sample_sizes
    )
    if not likelihood.estimate.is_consistent_with(estimate):
        return latest
    block_counts = new_counts * (new_error.draws_per_replicate // LANE_COUNT)
    estimate = likelihood.merge_sample(PooledLikelihood(estimate, block_counts)).estimate
    # The information is known only in total, so all the units have one weight.
    weight = float(old_counts.sum() / (old_counts.sum() + new_counts.sum()))
    moved_scores = old.scores - (old_information + new_information) @ step / (2 * len(old_counts))
    derivatives = replace(
        new,
        scores=update_estimate(new.scores, moved_scores, weight),
        observed_information=update_estimate(new_information, old_information, weight),
    )
    units = np.tile(np.arange(len(old_counts)), 2).repeat(np.concatenate([old_counts, new_counts]))
    deviations = np.concatenate([weight * old_deviations, (1 - weight) * new_deviations])
    mc_error = MonteCarloError(
        log_likelihood_variances=estimate.variances,
        effective_sample_sizes=estimate.effective_draws,
        replicate_counts=old_counts + new_counts,
        draws_per_replicate=new_error.draws_per_replicate,
        score_deviations=deviations[np.argsort(units, kind="stable")],
        # Both are sums under independent random signs, and so is this.
        information_deviations=update_estimate(new_sketches, old_sketches, weight),
        reused_replicates=float(old_counts.mean()),
        information_offset=weight * (old_error.information_offset + step),
    )
    return Evaluation(estimate.log_likelihoods, derivatives, mc_error)
