"""How many replicates each subject gets."""

from __future__ import annotations

import math

import numpy as np

from monro.compiler import LANE_COUNT
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.random_key import RandomKey
from monro.optimisation.sample_size import FULL_BUDGET_FRACTION
from monro.population.objectives.likelihood import PooledLikelihood, estimate_likelihood
from monro.population.problem.problem import LikelihoodSettings
from monro.population.sampling.buffers import MAX_BLOCK_COUNT
from monro.population.sampling.sampler import Sampler

# Replicates come in multiples of the first of these; their variation gives every Monte Carlo error.
MIN_REPLICATES, MAX_REPLICATES = 4, 1024
# Above this many subjects, budgets per subject shrink and the target error of the deviance grows.
REFERENCE_SUBJECT_COUNT = 300
# A subject's variance is itself noisy, so this fraction of the mean over subjects is added to it.
_VARIANCE_SHRINKAGE = 0.3
# A count is rounded down if it exceeds a multiple of MIN_REPLICATES by less than this fraction of that.
_ROUNDING_ALLOWANCE = 0.2

# For a precise deviance: the fewest blocks per subject, or half as many above the given number of subjects.
_MIN_BLOCKS, _MAX_SUBJECTS_FOR_FULL_BLOCKS = 32, 2000
# Its budget is this many of the largest replicates per subject, or as many draws as the fit has taken if that is more.
# Where the budget shrinks with the subjects, an occasion that is sampled separately counts as one.
_DEVIANCE_BUDGET = 24
# The number of rounds, and the margin and limit of each round's variance reduction: one large weight can inflate a
# variance estimate many times.
_MAX_ROUNDS, _SAFETY_FACTOR, _MAX_REDUCTION = 5, 1.2, 6


def scale_replicate_budget(budget: float, subject_count: int) -> float:
    """Return the mean replicates per subject for a study of this size, which bounds the time of an iteration."""
    return max(MIN_REPLICATES, min(budget, budget * REFERENCE_SUBJECT_COUNT / subject_count))


def allocate_replicates(
    replicate_counts: IntArray, variances: Array, reduction_factor: float, max_mean_count: float
) -> IntArray:
    """Return counts that divide `variances.sum()` by `reduction_factor`, with more for noisy subjects (Neyman).

    `variances` were measured with `replicate_counts`. Before rounding, the mean count is at most `max_mean_count`.
    """
    counts = allocate_by_variance(variances * replicate_counts, variances.sum() / reduction_factor)
    counts *= min(1.0, max_mean_count / max(counts.mean(), 1e-9))
    multiples = np.clip(np.ceil(counts / MIN_REPLICATES - _ROUNDING_ALLOWANCE), 1, MAX_REPLICATES // MIN_REPLICATES)
    allocated: IntArray = MIN_REPLICATES * multiples.astype(np.int64)
    return allocated


def allocate_by_variance(unit_variances: Array, target_variance: float) -> Array:
    """Return the sample sizes at which the sum of `unit_variances` over those sizes is `target_variance`."""
    sds = np.sqrt(unit_variances + _VARIANCE_SHRINKAGE * unit_variances.mean() + 1e-300)
    sizes: Array = sds * (unit_variances / sds).sum() / (target_variance + 1e-300)
    return sizes


def estimate_likelihood_precisely(
    sampler: Sampler,
    target_error: float,
    settings: LikelihoodSettings,
    key: RandomKey,
    earlier: PooledLikelihood | None = None,
) -> PooledLikelihood:
    """Estimate the deviance to `target_error`, or as near as the budget allows.

    An `earlier` estimate for the same theta is included, unless the first new draws contradict it.
    """
    subject_count = len(sampler.subjects)
    min_blocks = _MIN_BLOCKS // (1 if subject_count <= _MAX_SUBJECTS_FOR_FULL_BLOCKS else 2)
    fit_blocks = sampler.runtime.count_draws()[0] / (LANE_COUNT * subject_count)
    sample_count = sampler.count_separate_samples()
    budget = max(MAX_BLOCK_COUNT * scale_replicate_budget(_DEVIANCE_BUDGET, sample_count), fit_blocks)
    if not (pooled := earlier):
        # The running moments are reported too, so they must come from the same draws.
        sampler.discount_history()
    for round_index in range(_MAX_ROUNDS):
        new_blocks = _plan_blocks(pooled, target_error, budget) if pooled else np.zeros(subject_count)
        missing_blocks = min_blocks - pooled.block_counts if pooled else min_blocks
        counts, block_count = _divide_into_replicates(np.maximum(new_blocks, missing_blocks))
        estimate = estimate_likelihood(sampler, counts, block_count, settings, key.derive_key(round_index))
        if earlier and not round_index and not earlier.estimate.is_consistent_with(estimate):
            return estimate_likelihood_precisely(sampler, target_error, settings, key.derive_key("without earlier"))
        latest = PooledLikelihood(estimate, counts * block_count)
        pooled = pooled.merge_sample(latest) if pooled else latest
        is_budget_used = pooled.block_counts.mean() > FULL_BUDGET_FRACTION * budget
        is_infeasible = not math.isfinite(estimate.log_likelihoods.sum())
        if pooled.estimate.deviance_error < target_error or is_budget_used or is_infeasible:
            break
    assert pooled
    return pooled


def _plan_blocks(pooled: PooledLikelihood, target_error: float, max_mean_count: float) -> Array:
    """Return the further blocks for each subject that bring `pooled` to `target_error`, or a step towards it."""
    variances, block_counts = pooled.estimate.variances, pooled.block_counts
    if pooled.estimate.deviance_error < target_error:
        return np.zeros(len(variances))
    target_variance = max((target_error / 2) ** 2 / _SAFETY_FACTOR, variances.sum() / _MAX_REDUCTION)
    counts = allocate_by_variance(variances * block_counts, 1 / (1 / target_variance - 1 / variances.sum()))
    return counts * min(1.0, max(max_mean_count - float(block_counts.mean()), 0) / max(counts.mean(), 1e-9))


def _divide_into_replicates(block_counts: Array) -> tuple[IntArray, int]:
    """Return replicate counts, and the blocks in each, that give the subjects about these `block_counts` in all."""
    block_count = choose_block_count(block_counts / MIN_REPLICATES)
    return np.clip(np.ceil(block_counts / block_count), MIN_REPLICATES, MAX_REPLICATES).astype(np.int64), block_count


def choose_block_count(block_counts: Array) -> int:
    """Return the largest lattice, in blocks, that is at most the median of `block_counts`.

    A larger lattice gains more than further small ones, but the quiet subjects get it too.
    """
    middle_counts = np.sort(block_counts)[[(len(block_counts) - 1) // 2, len(block_counts) // 2]]
    exponent = math.log2(max(middle_counts.mean(), 1))  # `np.median` would import `numpy.ma`.
    return min(1 << int(exponent), MAX_BLOCK_COUNT)
