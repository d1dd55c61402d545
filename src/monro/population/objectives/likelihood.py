"""Importance-sampling estimates of each subject's likelihood, and the weights that pool its replicates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from monro.approximation import update_estimate
from monro.compiler import LANE_COUNT
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.random_key import RandomKey
from monro.population.problem.problem import LikelihoodSettings
from monro.population.sampling.sampler import SampleBatch, SampleDetail, Sampler

# Stands for the logarithm of zero, so that differences stay defined.
_MIN_LOG_WEIGHT = -1e300
# In Monte Carlo errors: two estimates of a deviance that differ by more contradict each other.
_MAX_DISCREPANCY = 3.5
_LANE_WEIGHTS = np.full(LANE_COUNT, 1 / LANE_COUNT)


@frozen_dataclass
class LikelihoodEstimate:
    """Per unit: the log-likelihood, its Monte Carlo variance and the effective sample size."""

    log_likelihoods: Array
    variances: Array
    effective_draws: Array

    @property
    def deviance_error(self) -> float:
        return 2 * float(np.sqrt(self.variances.sum()))

    def is_consistent_with(self, other: LikelihoodEstimate) -> bool:
        difference = 2 * float((self.log_likelihoods - other.log_likelihoods).sum())
        return abs(difference) <= _MAX_DISCREPANCY * math.hypot(self.deviance_error, other.deviance_error)


@frozen_dataclass
class PooledLikelihood:
    """An estimate, and the number of blocks behind each unit's."""

    estimate: LikelihoodEstimate
    block_counts: IntArray

    def merge_sample(self, other: PooledLikelihood) -> PooledLikelihood:
        """Pool with a later sample, with one weight for all the units: its share of the precision that was expected.

        A unit gets many further draws if it had a heavy one. A weight of its own would dilute its high estimates and
        keep its low ones, which biases the deviance by half its error.
        """
        first, second, block_counts = self.estimate, other.estimate, self.block_counts + other.block_counts
        variances = first.variances + 1e-300
        fraction = float(variances.sum() / (variances * block_counts / other.block_counts).sum())
        estimate = LikelihoodEstimate(
            update_estimate(first.log_likelihoods, second.log_likelihoods, fraction),
            (1 - fraction) ** 2 * first.variances + fraction**2 * second.variances,
            first.effective_draws + second.effective_draws,
        )
        return PooledLikelihood(estimate, block_counts)


def compute_lane_means(draws: Array) -> Array:
    """Return the means over the last axis. A matrix product is several times as fast as `mean` on so short an axis."""
    means: Array = draws.reshape(-1, LANE_COUNT) @ _LANE_WEIGHTS
    return means.reshape(draws.shape[:-1])


class ReplicatePool:
    """Combines a batch's replicates within each unit. The first axis of an array is the replicate or the unit."""

    def __init__(self, batch: SampleBatch) -> None:
        self._offsets, self.replicate_counts = batch.offsets[:-1], np.diff(batch.offsets)
        self._is_unreplicated = len(batch.log_mean_weights) == len(self.replicate_counts)
        if self._is_unreplicated:
            log_likelihoods = batch.log_mean_weights - np.log(batch.control_variates)
            self.estimate = LikelihoodEstimate(log_likelihoods, 1 / batch.effective_draws, batch.effective_draws)
            return
        log_weights = np.maximum(batch.log_mean_weights, _MIN_LOG_WEIGHT)
        offsets = np.maximum.reduceat(log_weights, self._offsets)
        weights = np.exp(log_weights - self.broadcast_to_replicates(offsets))
        weight_sums, control_sums = self._compute_sums(weights), self._compute_sums(batch.control_variates)
        self._weights = weights / self.broadcast_to_replicates(weight_sums)
        self._bessel_factors = self.replicate_counts / np.maximum(self.replicate_counts - 1, 1)
        controls = batch.control_variates / self.broadcast_to_replicates(control_sums)
        variances = self._compute_sums((self._weights - controls) ** 2) * self._bessel_factors
        # The logarithm of an unbiased estimate is too low by half its variance.
        log_likelihoods = offsets + np.log(weight_sums / control_sums) + variances / 2
        self.estimate = LikelihoodEstimate(
            np.where(offsets > _MIN_LOG_WEIGHT, log_likelihoods, -np.inf),
            variances,
            1 / self._compute_sums(self._weights**2 / batch.effective_draws),
        )

    def _compute_sums(self, values: Array) -> Array:
        return np.add.reduceat(values, self._offsets)

    def compute_means(self, values: Array) -> Array:
        """Return each unit's weighted mean over its replicates."""
        return values if self._is_unreplicated else self._compute_sums((values.T * self._weights).T)

    def broadcast_to_replicates(self, values: Array) -> Array:
        return values if self._is_unreplicated else np.repeat(values, self.replicate_counts, axis=0)

    def compute_draw_means(self, draws: Array) -> Array:
        """Return each unit's mean of `draws` (replicates, k, lanes), shaped to be subtracted from them."""
        return self.broadcast_to_replicates(self.compute_means(compute_lane_means(draws)))[:, :, None]

    def compute_unit_sums(self, weights: Array, values: Array) -> Array:
        """Return (sums, units, ...): each unit's sum of `values` under each row of `weights` (sums, replicates)."""
        size = int(np.gcd.reduce(self.replicate_counts))
        group_weights = weights.reshape(len(weights), -1, size).swapaxes(0, 1)
        sums = group_weights @ values.reshape(len(group_weights), size, values[0].size)
        if len(sums) > len(self._offsets):
            sums = np.add.reduceat(sums, self._offsets // size)
        return sums.swapaxes(0, 1).reshape(len(weights), len(sums), *values.shape[1:])

    def compute_sketch_weights(self, signs: Array) -> Array:
        """Return weights over the replicates: a row for the sum of the units' means, then a row per row of `signs`.

        Those give `signs @ compute_deviations(...)` of any values, without forming the deviations.
        """
        scales = signs * (self._weights * self.broadcast_to_replicates(np.sqrt(self._bessel_factors)))
        centred = scales - self.broadcast_to_replicates(self._compute_sums(scales.T)).T * self._weights
        return np.concatenate([self._weights[None], centred])

    def compute_deviations(self, values: Array, means: Array) -> Array:
        """Return rows whose squares sum to the Monte Carlo variance of `means`, which are those of `values`."""
        scales = self._weights * self.broadcast_to_replicates(np.sqrt(self._bessel_factors))
        deviations: Array = ((values - self.broadcast_to_replicates(means)).T * scales).T
        return deviations


def concatenate_likelihoods(estimates: Sequence[LikelihoodEstimate]) -> LikelihoodEstimate:
    if len(estimates) == 1:
        return estimates[0]
    return LikelihoodEstimate(
        np.concatenate([estimate.log_likelihoods for estimate in estimates]),
        np.concatenate([estimate.variances for estimate in estimates]),
        np.concatenate([estimate.effective_draws for estimate in estimates]),
    )


def estimate_likelihood(
    sampler: Sampler, replicate_counts: IntArray, block_count: int, settings: LikelihoodSettings, key: RandomKey
) -> LikelihoodEstimate:
    plan = sampler.plan_importance_samples(replicate_counts, block_count, SampleDetail.WEIGHTS, settings, key)
    return concatenate_likelihoods([ReplicatePool(draw_batch()).estimate for draw_batch in plan])
